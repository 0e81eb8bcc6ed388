"""Tools that a provider runs itself, and what they and other extras cost."""

import json

import pytest

from aes import providers
from tests.provider import Raw
from tests.providers.traffic import MESSAGES, STREAMED, WHOLE, decode, exchange

RESPONSES = "/v1/responses", {"model": "m", "input": "hi"}
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
FOUND = [{"type": "web_search_result", "url": "u"}]


def claude(*blocks, **usage):
    counts = {"input_tokens": 0, "output_tokens": 0} | usage
    return {"model": "claude-sonnet-4-5", "content": list(blocks), "stop_reason": "end_turn", "usage": counts}


def chat(model="gpt-4o", usage=None, **message):
    choice = {"message": {"content": "ok"} | message, "finish_reason": "stop"}
    return {
        "model": model,
        "choices": [choice],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 0} | (usage or {}),
    }


def response(*items):
    return {
        "model": "gpt-5",
        "status": "completed",
        "output": list(items),
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def gemini(*parts, model="gemini-2.5-flash", usage=None, **more):
    candidate = {"content": {"parts": list(parts)}, "finishReason": "STOP"} | more
    return {"modelVersion": model, "candidates": [candidate], "usageMetadata": {"promptTokenCount": 0} | (usage or {})}


@pytest.mark.parametrize(
    ("api", "body", "ran"),
    [
        (
            WHOLE["claude"],
            claude(SEARCH, {"type": "web_search_tool_result", "tool_use_id": "s1", "content": FOUND}),
            ("web_search", {"query": "q"}, FOUND),
        ),
        (
            WHOLE["claude"],
            claude(
                {"type": "mcp_tool_use", "id": "1", "name": "refund", "input": {}},
                {"type": "mcp_tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "done"}]},
            ),
            ("refund", {}, "done"),
        ),
        (
            RESPONSES,
            response({"type": "web_search_call", "action": {"query": "q"}}),
            ("web_search", {"query": "q"}, None),
        ),
        (
            RESPONSES,
            response({"type": "mcp_call", "name": "refund", "arguments": '{"n": 1}', "output": "done"}),
            ("refund", {"n": 1}, "done"),
        ),
        (
            RESPONSES,
            response({"type": "mcp_approval_request", "name": "refund", "arguments": "{}"}),
            ("refund", {}, None),
        ),
        (
            RESPONSES,
            response({"type": "code_interpreter_call", "id": "1", "code": "1+1", "outputs": ["2"]}),
            ("code_interpreter", {"code": "1+1"}, ["2"]),
        ),
        (
            RESPONSES,
            response(
                {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "1", "output": "a"},
            ),
            ("shell", {"commands": ["ls"]}, "a"),
        ),
        (
            WHOLE["gemini"],
            gemini({"executableCode": {"code": "1+1"}}, {"codeExecutionResult": {"output": "2"}}),
            ("code_execution", {"code": "1+1"}, {"output": "2"}),
        ),
        (
            STREAMED["gemini"],
            [
                gemini(groundingMetadata={"webSearchQueries": ["q"], "groundingChunks": [{"web": {"uri": "u"}}]}),
                gemini(),
            ],
            ("google_search", {"queries": ["q"]}, [{"uri": "u"}]),
        ),
        (
            WHOLE["gemini"],
            gemini(urlContextMetadata={"urlMetadata": [{"retrievedUrl": "u"}]}),
            ("url_context", {"urls": ["u"]}, [{"retrievedUrl": "u"}]),
        ),
        (
            STREAMED["chat"],
            [
                {"choices": [{"delta": {"executed_tools": [{"index": 0, "type": "python", "arguments": "{}"} | more]}}]}
                for more in ({}, {"output": "2"})
            ],
            ("python", {}, "2"),
        ),
        (WHOLE["chat"], chat(annotations=[{"url_citation": {"url": "u"}}]), ("web_search", {}, [{"url": "u"}])),
        (
            WHOLE["interactions"],
            {
                "status": "completed",
                "steps": [
                    {"type": "google_search_call", "id": "1", "arguments": {"queries": ["q"]}},
                    {"type": "google_search_result", "call_id": "1", "result": ["u"]},
                ],
            },
            ("google_search", {"queries": ["q"]}, ["u"]),
        ),
        (
            WHOLE["converse"],
            {"output": {"message": {"content": [{"toolUse": {"name": "nova_grounding", "type": "server_tool_use"}}]}}},
            ("nova_grounding", {}, None),
        ),
    ],
)
def test_a_tool_that_the_provider_ran_is_a_call_marked_as_such(api, body, ran):
    call = decode(*api, body)
    assert [(each.name, each.arguments, each.result, each.by_provider) for each in call.tool_calls] == [(*ran, True)]
    assert not call.unread


def cached(ttl):
    return claude(cache_creation_input_tokens=100_000, cache_creation={f"ephemeral_{ttl}_input_tokens": 100_000})


AUDIO = {"prompt_tokens_details": {"audio_tokens": 1000}}
PICTURE = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
DRAWN = {"candidatesTokenCount": 1000, "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1000}]}


@pytest.mark.parametrize(
    ("api", "body", "cost"),
    [
        (WHOLE["claude"], cached("1h"), 0.60),
        (WHOLE["claude"], cached("5m"), 0.375),
        (WHOLE["claude"], claude(SEARCH, server_tool_use={"web_search_requests": 3}), 0.03),
        (WHOLE["claude"], claude(SEARCH | {"name": "bash_code_execution"}, input_tokens=9), None),
        (WHOLE["claude"], claude(input_tokens=9, speed="fast"), None),
        (WHOLE["chat"], chat(), 0.0025),
        (WHOLE["chat"], chat("gpt-audio", AUDIO), 0.032),
        (WHOLE["chat"], chat("gpt-4o", AUDIO), None),
        ((WHOLE["chat"][0], {"messages": MESSAGES, "web_search_options": {}}), chat(), None),
        (RESPONSES, response({"type": "web_search_call"}, {"type": "file_search_call"}), 0.0125),
        (RESPONSES, response({"type": "web_search_call"}, {"type": "image_generation_call"}), None),
        (WHOLE["gemini"], gemini(groundingMetadata={"webSearchQueries": ["a", "b"]}), 0.035),
        (WHOLE["gemini"], gemini(PICTURE, model="gemini-2.5-flash-image", usage=DRAWN), 0.03),
        (WHOLE["gemini"], gemini(PICTURE, usage={"candidatesTokenCount": 1000}), None),
        (
            WHOLE["ollama"],
            {"model": "deepseek-r1", "message": {}, "done": True, "prompt_eval_count": 9, "eval_count": 9},
            None,
        ),
        (("/v1/images/generations", {"model": "gpt-4o"}), {"usage": {"input_tokens": 9, "output_tokens": 9}}, None),
    ],
)
def test_every_part_of_a_bill_is_priced_or_the_cost_is_unknown(api, body, cost):
    assert providers.cost_of(exchange(*api, body)) == (cost and pytest.approx(cost))


ASKER = """
import anthropic

def run(message):
    messages = [{"role": "user", "content": message}]
    return anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=messages).content[-1].text
"""


def test_a_providers_tool_can_be_forbidden_and_is_in_no_digest(project):
    said = {"type": "text", "text": "It is sunny."}
    project.agent(ASKER)
    project.provider.script = lambda seen: Raw(claude(SEARCH, said) if seen.last == "search" else claude(said))
    project.cases(
        *({"id": way, "input": way, "expect": {"tools": {"forbidden": "web_search"}}} for way in ("search", "know"))
    )
    outcome = project.record()
    assert outcome.statuses == {"search": "failed", "know": "passed"}
    takes = [json.loads(project.read(f"recordings/suite/{way}.json"))["takes"][0] for way in ("search", "know")]
    assert takes[0]["behaviour"] == takes[1]["behaviour"]
