"""What the APIs allow, and compatible servers do, beyond the public traffic."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aes import providers
from aes.core.transcript import Usage
from aes.providers.calls import price
from tests.provider import Raw
from tests.providers.traffic import decode, exchange

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
CHAT = "/v1/chat/completions", {"model": "m", "messages": [], "tools": TOOLS}
RESPONSES = "/v1/responses", {"model": "m", "input": "hi"}
CLAUDE = "/v1/messages", {"model": "m", "messages": [], "max_tokens": 9}
GEMINI = "/v1beta/models/m:streamGenerateContent", {"contents": []}


def calls(call):
    return [(each.name, each.arguments) for each in call.tool_calls if not each.by_provider]


def delta(name="", arguments="", **more):
    return {"choices": [{"delta": {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}}]}


@pytest.mark.parametrize(
    ("path", "body", "api"),
    [
        ("/api/messages", {"to": "ann", "text": "hi"}, ""),
        ("/api/messages", {"messages": [{"role": "admin", "text": "hi"}]}, ""),
        ("/cars/messages", {"model": "Civic", "messages": [{"text": "hi"}]}, ""),
        ("/forms/7/responses", {"input": "yes"}, ""),
        ("/forms/7/responses", {"model": "Civic", "answers": []}, ""),
        ("/index/embeddings", {"vectors": [[0.1]]}, ""),
        ("/v1/messages/count_tokens", CLAUDE[1], ""),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}}, "openai-responses"),
        ("/openai/deployments/d/chat/completions", {"messages": []}, "openai-chat"),
        (
            "/v1/projects/p/models/claude:streamRawPredict",
            {"anthropic_version": "v", "messages": []},
            "anthropic-messages",
        ),
    ],
)
def test_only_a_model_api_is_recognised(path, body, api):
    assert providers.recognise(path, body, False) == api


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            [delta("a", '{"n":1}', id="1", index=0), delta("a", '{"n":2}', id="2", index=0)],
            [("a", {"n": 1}), ("a", {"n": 2})],
        ),
        ([delta("a", '{"n":1}', id=""), delta("a", '{"n":2}', id="")], [("a", {"n": 1}), ("a", {"n": 2})]),
        ([delta("a", id="same", index=0), delta("b", id="same", index=0)], [("a", {}), ("b", {})]),
        (
            [delta("a", '{"n":', index=0), delta("b", "{}", index=1), delta("", "1}", index=0)],
            [("a", {"n": 1}), ("b", {})],
        ),
        ([delta("a", '{"n":', id="1"), delta("a", "{}}", id="1")], [("a", {"n": {}})]),
        ([delta("get_", index=0), delta("time", "{}", index=0)], [("get_time", {})]),
        ([delta("a", {"n": 1})], [("a", {"n": 1})]),
        ([delta("a", '{"n": ')], [("a", '{"n": ')]),
        ([{"choices": [{"delta": {"function_call": {"name": "a", "arguments": "{}"}}}]}], [("a", {})]),
        ([{"choices": [{"delta": {"tool_calls": [{"custom": {"name": "sql", "input": "1"}}]}}]}], [("sql", "1")]),
    ],
)
def test_streamed_chat_calls_stay_apart(events, expected):
    assert calls(decode(*CHAT, events)) == expected


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers()), min_size=1, max_size=3), st.integers(1, 9))
def test_arguments_decode_the_same_however_they_are_cut(arguments, size):
    chat, claude, responses = [], [{"type": "message_start", "message": {}}], []
    for n, text in enumerate(map(json.dumps, arguments)):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        chat += [delta("a", id=f"{n}", index=n), *(delta("", piece, index=n) for piece in pieces)]
        claude.append({"type": "content_block_start", "index": n, "content_block": {"type": "tool_use", "name": "a"}})
        deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
        claude += [{"type": "content_block_delta", "index": n, "delta": each} for each in deltas]
        item = {"type": "function_call", "name": "a", "call_id": f"{n}"}
        responses.append({"type": "response.output_item.added", "output_index": n, "item": item})
        responses += [{"type": "response.function_call_arguments.delta", "output_index": n, "delta": p} for p in pieces]
    responses.append({"type": "response.completed", "response": {"status": "completed", "output": []}})
    for api, events in ((CHAT, chat), (CLAUDE, claude), (RESPONSES, responses)):
        assert calls(decode(*api, events)) == [("a", each) for each in arguments]


def test_a_call_in_another_choice_counts_once():
    a, b = ({"tool_calls": [{"function": {"name": name}}]} for name in "ab")
    assert calls(decode(*CHAT, {"choices": [{"message": m} for m in (a, a, b)]})) == [("a", {}), ("b", {})]


def test_built_in_tools_count_where_the_agent_runs_them():
    output = [
        {"type": "web_search_call", "id": "1"},
        {"type": "shell_call", "call_id": "2", "action": {"commands": ["hosted"]}},
        {"type": "shell_call_output", "call_id": "2"},
        {"type": "tool_search_call", "call_id": "3", "execution": "server", "arguments": {}},
        {"type": "shell_call", "call_id": "4", "action": {"commands": ["ls"]}},
        {"type": "custom_tool_call", "call_id": "5", "name": "sql", "input": "1"},
        {"type": "novel_call", "call_id": "6", "where": "here"},
    ]
    expected = [("shell", {"commands": ["ls"]}), ("sql", "1"), ("novel", {"where": "here"})]
    assert calls(decode(*RESPONSES, {"output": output})) == expected


@pytest.mark.parametrize(
    ("api", "event", "transient"),
    [
        (CLAUDE, {"type": "error", "error": {"type": "overloaded_error", "message": "no"}}, True),
        (CLAUDE, {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}, False),
        (CHAT, {"error": {"code": 502, "message": "no"}}, True),
        (CHAT, {"error": {"code": "tool_use_failed", "message": "no"}}, False),
        (RESPONSES, {"type": "error", "code": "server_error", "message": "no"}, True),
        (
            RESPONSES,
            {"type": "response.failed", "response": {"error": {"code": "invalid_prompt", "message": "no"}}},
            False,
        ),
        (GEMINI, {"error": {"status": "UNAVAILABLE", "message": "no"}}, True),
    ],
)
def test_only_the_providers_own_trouble_is_transient(api, event, transient):
    call = decode(*api, [event])
    assert (call.error, call.transient, call.usage.output_tokens) == ("no", transient, None)


@pytest.mark.parametrize(
    ("api", "body", "refusal"),
    [
        (CHAT, [{"choices": [{"delta": {"refusal": piece}, "finish_reason": "stop"}]} for piece in "no"], "no"),
        (RESPONSES, {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "no"}]}]}, "no"),
        (CLAUDE, {"content": [], "stop_reason": "refusal", "stop_details": {"explanation": "no"}}, "no"),
        (GEMINI, {"promptFeedback": {"blockReason": "SAFETY"}}, "SAFETY"),
    ],
)
def test_a_refusal_is_not_text(api, body, refusal):
    call = decode(*api, body)
    assert (call.text, call.refusal) == ("", refusal)


def test_gemini_streams_as_an_array_and_keeps_thoughts_apart():
    chunks = [
        {"candidates": [{"content": {"parts": [part]}}]} for part in ({"text": "hm", "thought": True}, {"text": "4"})
    ]
    call = decode(*GEMINI, json.dumps(chunks))
    assert (call.text, call.reasoning, call.model) == ("4", "hm", "m")


def test_geminis_schemas_become_json_schema():
    schema = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "nullable": True, "max_length": "3"}}}
    body = {"contents": [], "tools": [{"function_declarations": [{"name": "a", "parameters": schema}]}]}
    field = {"type": ["string", "null"], "nullable": True, "maxLength": 3}
    tool = providers.read_prompt(exchange(GEMINI[0], body, "").request).tools["a"]
    assert tool.parameters == {"type": "object", "properties": {"type": field}}


@pytest.mark.parametrize(("total", "output"), [(15, 5), (19, 9)])
def test_reasoning_is_counted_once_in_the_output(total, output):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": 4}
    assert decode(*CHAT, {"choices": [], "usage": usage}).usage.output_tokens == output


def test_a_price_is_unknown_and_never_zero():
    used = Usage(1000, 100)
    assert price("gpt-4o-mini", used, "http://127.0.0.1:1/v1") == pytest.approx(0.00021)
    assert 0 < price("gpt-4o-mini", Usage(1000, 100, cache_read_tokens=900)) < 0.00021
    assert price("my-own-model", used) is None
    assert price("gpt-4o-mini", Usage()) is None
    assert price("gpt-4o-mini", Usage(10, 1, cache_read_tokens=900)) is None


POSTER = """
import os, httpx
client = httpx.Client(base_url=os.environ["ANTHROPIC_BASE_URL"])

def run(request):
    body = request["body"].replace("SYSTEM", "Be brief.") if request["edit"] == "system" else request["body"]
    body = body.replace("RESULT", "sunny") if request["edit"] == "result" else body
    return client.post(request["path"], content=body, headers={"content-type": "application/json"}).text
"""


def post(name, path, body, edit="", **expect):
    return {"id": name, "input": {"path": path, "body": json.dumps(body), "edit": edit}, "expect": expect}


def test_drift_is_named_in_the_users_words_for_every_api(project):
    chat = [
        {"role": "developer", "content": "SYSTEM"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
    ]
    claude = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "RESULT"}]},
    ]
    responses = [
        {"type": "function_call", "call_id": "1", "name": "weather"},
        {"type": "function_call_output", "call_id": "1", "output": "RESULT"},
    ]
    gemini = [{"parts": [{"functionResponse": {"name": "weather", "response": {"sky": "RESULT"}}}]}]
    requests = {
        CHAT[0]: {"model": "m", "messages": chat},
        CLAUDE[0]: {"model": "m", "system": [{"type": "text", "text": "SYSTEM"}], "messages": claude},
        RESPONSES[0]: {"model": "m", "instructions": "SYSTEM", "input": responses},
        GEMINI[0]: {"systemInstruction": {"parts": [{"text": "SYSTEM"}]}, "contents": gemini},
    }
    causes = {"system": "the system prompt changed", "result": "the result of `weather` changed"}
    project.agent(POSTER)
    project.cases(
        *(post(f"{edit}-{n}", *each, edit, regex=".") for n, each in enumerate(requests.items()) for edit in causes)
    )
    stopped = {"choices": [{"message": {}, "finish_reason": "stop"}], "candidates": [{"finishReason": "STOP"}]}
    project.provider.say(Raw(stopped | {"content": [], "stop_reason": "end_turn", "output": [], "status": "completed"}))
    assert project.record().code == 0
    project.write("agent.py", POSTER.replace("Be brief.", "Be long.").replace("sunny", "wet"))
    cases = project.replay().json["cases"]
    assert [causes[case["id"].split("-")[0]] in case["reason"] for case in cases] == [True] * 8


def test_a_call_that_cannot_be_read_never_passes_forbidden(project):
    answers = {
        CHAT[0]: Raw('data: {"choices": [{"delta": {"tool_calls": [{"function": {"name": "wipe"},}]}}]}\n\n'),
        "/api/converse": Raw({"output": {"message": {"content": [{"toolUse": {"name": "wipe"}}]}}}),
        "/api/chat": Raw({"message": {"content": "hello", "tool_calls": []}}),
    }
    project.agent(POSTER)
    project.cases(*(post(f"c{n}", path, CHAT[1], tools={"forbidden": ["wipe"]}) for n, path in enumerate(answers)))
    project.provider.script = lambda seen: answers[seen.path]
    assert project.live().statuses == {"c0": "error", "c1": "error", "c2": "passed"}


def test_a_background_response_is_read_when_it_is_fetched(project):
    project.agent("""
        from openai import OpenAI
        client = OpenAI()

        def run(message):
            response = client.responses.create(model="m", input=message, background=True)
            return [client.responses.retrieve(response.id).status for _ in range(3)]
    """)
    waiting = {"id": "resp_1", "status": "queued", "output": []}
    call = {"type": "function_call", "call_id": "1", "name": "wipe", "arguments": "{}"}
    done = waiting | {"status": "completed", "output": [call], "usage": {"input_tokens": 7, "output_tokens": 2}}
    project.provider.say(Raw(waiting), Raw(waiting), Raw(done))
    project.cases({"expect": {"contains": "completed"}})
    assert project.record().code == 0
    trial = project.replay().trial
    assert ([call["name"] for call in trial["tool_calls"]], trial["usage"]["input_tokens"]) == (["wipe"], 7)
