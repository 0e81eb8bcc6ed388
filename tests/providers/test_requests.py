"""What a request is for, and what it asks."""

import pytest

from aes import providers
from aes.core.exchange import Request
from tests.provider import Say, aws_frame, aws_stream
from tests.providers.traffic import CLAUDE_ON_BEDROCK, EVERY_FORM, MESSAGES, WHOLE, decode, exchange

GATEWAY = "http://127.0.0.1:1"
TOOLS = [{"type": "function", "function": {"name": "refund"}}]


def request_to(url, body, method="POST"):
    return Request(method=method, url=url if "://" in url else GATEWAY + url, body=body)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/conversations", {"model": "m", "inputs": "hi"}),
        ("/v1/conversations", {"agent_id": "ag_1", "inputs": "hi"}),
        ("/v1/conversations/conv_1", {"inputs": [{"tool_call_id": "1", "result": "ok"}]}),
        ("/openai/threads/thread_1/runs?api-version=1", {"assistant_id": "asst_1"}),
        ("/v1/threads/runs", {"assistant_id": "asst_1"}),
        ("/v1/threads/thread_1/runs/run_1/submit_tool_outputs", {"tool_outputs": []}),
        ("/agents/A/agentAliases/B/sessions/C/text", {"inputText": "hi"}),
        ("/agents/session-1", {"foundationModel": "m", "inputText": "hi"}),
        ("/v2/chat", {"model": "command", "messages": MESSAGES}),
        ("/v1/chat", {"model": "command", "message": "hi"}),
        ("/v1/completions", {"model": "m", "prompt": "hi"}),
        ("/v1/agents/sessions", {"agent_id": "agent_1"}),
        ("/v1/agents/sessions/sess_1/events", {"events": []}),
        ("/v1/sessions", {"agent": "agent_1", "initial_events": [{"type": "user.message"}]}),
        ("/v1/agents/completions", {"agent_id": "ag_1", "messages": MESSAGES}),
        ("/v1/messages/batches", {"requests": []}),
        ("/v1internal:streamGenerateContent", {"model": "m", "request": {}}),
        ("/v1/models/meta/llama/predictions", {"input": {"prompt": "hi"}}),
        ("/v2/models/llama/generate", {"text_input": "hi"}),
        ("/endpoints/mine/invocations", {"inputs": "hi"}),
        ("/serve", {"messages": MESSAGES, "tools": TOOLS}),
        ("/serve", {"messages": MESSAGES, "max_tokens": 9}),
        ("/v1/chat/completions", "not JSON"),
        ("https://api.openai.com/v1/something/new", {"ask": "hi"}),
    ],
)
def test_a_call_that_no_decoder_reads_is_known_by_its_look(url, body):
    assert providers.is_model_call(request_to(url, body))
    call = decode(request_to(url, body).url, body, {"anything": "at all"})
    assert (call.unread, call.error) == (True, "")


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/cars", {"model": "Golf"}),
        ("/cars", {"model": "Golf", "tools": ["jack"], "messages": [{"text": "Sold"}]}),
        ("/v1/models/churn:predict", {"instances": [[1, 2]]}),
        ("/v1/videos", {"content": "How to return an order"}),
        ("/tickets", {"subject": "A refund", "messages": MESSAGES}),
        ("/v1/conversations", {"customer": 7}),
        ("/crm/interactions", {"agent": "ann", "input": "called back"}),
        ("https://api.openai.com/v1/conversations", {"items": MESSAGES}),
        ("https://api.openai.com/v1/conversations/conv_1/items", {"items": MESSAGES}),
        ("https://api.openai.com/v1/files", [{"name": "file"}]),
        ("https://api.openai.com/v1/moderations", {"model": "m", "input": "hi"}),
        ("https://api.openai.com/v1/vector_stores/vs_1/search", {"query": "hi"}),
        ("https://api.openai.com/v1/threads/thread_1/messages", MESSAGES[0]),
        ("/v1/assistants", {"model": "m", "tools": TOOLS}),
        ("/v1/responses/input_tokens", {"model": "m", "input": "hi"}),
        ("/v1/messages/count_tokens?beta=true", WHOLE["claude"][1]),
        ("/v1beta/models/m:countTokens", {"model": "m", "contents": ["hi"]}),
        ("/v1beta/cachedContents", {"model": "m", "contents": ["hi"]}),
        ("https://generativelanguage.googleapis.com/upload/v1beta/files", {}),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/model/m/count-tokens", {"input": {}}),
        ("/api/create", {"model": "m", "messages": MESSAGES}),
        ("/tokenize", {"model": "m", "prompt": "hi"}),
    ],
)
def test_housekeeping_and_a_tools_rest_call_are_no_model_calls(url, body):
    assert not providers.is_model_call(request_to(url, body))
    assert decode(request_to(url, body).url, body, {"ok": True}) is None


def test_a_list_of_models_is_no_model_call_but_a_socket_to_one_is():
    assert not providers.is_model_call(request_to("https://api.openai.com/v1/models", None, "GET"))
    assert providers.is_model_call(request_to("ws://127.0.0.1:1/v1/responses", None, "GET"))


@pytest.mark.parametrize(
    "reply",
    [
        {"usage": {"prompt_tokens": 450_000, "completion_tokens": 2}},
        {"usage": {"tokens": {"input_tokens": 450_000, "output_tokens": 2}}},
        [{"type": "message.output.delta"}, {"type": "done", "usage": {"input_tokens": 450_000, "output_tokens": 2}}],
    ],
)
@pytest.mark.parametrize("body", [{"model": "m", "inputs": "hi"}, {"q": "hi"}], ids=["by request", "by reply"])
def test_tokens_that_are_plainly_reported_count_without_a_decoder(body, reply):
    call = decode("/v1/conversations", body, reply)
    assert (call.unread, call.usage.input_tokens, call.usage.output_tokens) == (True, 450_000, 2)


def test_an_exception_in_a_bedrock_agents_stream_is_an_error():
    path = "/agents/A/agentAliases/B/sessions/C/text"
    frames = [aws_frame("chunk", {"bytes": "aGk="}), aws_frame("badGatewayException", {"message": "no"}, "exception")]
    assert decode(path, {"inputText": "hi"}, aws_stream(frames[:1])).error == ""
    assert decode(path, {"inputText": "hi"}, aws_stream(frames)).error == "no"


@pytest.mark.parametrize("name", EVERY_FORM)
def test_another_model_is_named_where_its_api_wants_it(name):
    path, body = EVERY_FORM[name]
    request = exchange(f"{GATEWAY}{path}?alt=sse", body, "").request
    changed = providers.with_model(request, "other")
    assert providers.DECODERS[request.api].model(changed) == "other"
    assert changed.url == request.url.replace("/m/", "/other/").replace("/m:", "/other:")
    assert changed.body.keys() == body.keys()


@pytest.mark.parametrize(
    ("path", "body", "wanted"),
    [
        ("/openai/deployments/d/chat/completions", WHOLE["chat"][1], "/openai/deployments/a%3A0/chat/completions"),
        ("/model/arn%3Aaws%3Aprofile%2Fp/converse", {"messages": []}, "/model/a%3A0/converse"),
        ("/v1/projects/p/models/c@1:rawPredict", CLAUDE_ON_BEDROCK, "/v1/projects/p/models/a%3A0:rawPredict"),
    ],
)
def test_a_model_in_a_url_is_replaced_whole_and_escaped(path, body, wanted):
    assert providers.with_model(request_to(path, body), "a:0").url == GATEWAY + wanted


def test_an_embedding_keeps_its_model():
    request = request_to("/v1/embeddings", {"model": "small", "input": "hi"})
    assert providers.with_model(request, "other") == request


def conversation(api, order):
    """A question, two parallel calls, and their results in this order."""
    results = {"a": "sunny", "b": "wet"}
    arguments = {"n": 1}
    match api:
        case "openai-chat":
            calls = [{"id": name, "function": {"name": name, "arguments": '{"n": 1}'}} for name in results]
            answers = [{"role": "tool", "tool_call_id": name, "content": results[name]} for name in order]
            return "messages", [*MESSAGES, {"role": "assistant", "tool_calls": calls}, *answers]
        case "ollama":
            calls = [{"function": {"name": name, "arguments": arguments}} for name in results]
            answers = [{"role": "tool", "tool_name": name, "content": results[name]} for name in order]
            return "messages", [*MESSAGES, {"role": "assistant", "tool_calls": calls}, *answers]
        case "openai-responses":
            calls = [{"type": "function_call", "call_id": n, "name": n, "arguments": '{"n": 1}'} for n in results]
            answers = [{"type": "function_call_output", "call_id": name, "output": results[name]} for name in order]
            return "input", [*MESSAGES, *calls, *answers]
        case "anthropic-messages":
            calls = [{"type": "tool_use", "id": name, "name": name, "input": arguments} for name in results]
            answers = [{"type": "tool_result", "tool_use_id": name, "content": results[name]} for name in order]
            each_alone = [{"role": "user", "content": [answer]} for answer in answers]
            return "messages", [*MESSAGES, {"role": "assistant", "content": calls}, *each_alone]
        case "bedrock-converse":
            calls = [{"toolUse": {"toolUseId": name, "name": name, "input": arguments}} for name in results]
            answers = [{"toolResult": {"toolUseId": name, "content": [{"text": results[name]}]}} for name in order]
            contents = [("user", [{"text": "hi"}]), ("assistant", calls), ("user", answers)]
            return "messages", [{"role": role, "content": content} for role, content in contents]
        case "gemini":
            calls = [{"functionCall": {"name": name, "args": arguments}} for name in results]
            answers = [{"function_response": {"name": name, "response": results[name]}} for name in order]
            contents = [("user", [{"text": "hi"}]), ("model", calls), ("user", answers)]
            return "contents", [{"role": role, "parts": parts} for role, parts in contents]
    calls = [{"type": "function_call", "id": name, "name": name, "arguments": arguments} for name in results]
    answers = [{"type": "function_result", "call_id": name, "result": results[name]} for name in order]
    return "input", [{"type": "user_input", "content": [{"type": "text", "text": "hi"}]}, *calls, *answers]


def messages_of(api, field, messages):
    prompt = providers.read_prompt(Request(api=api, body={"model": "m", field: messages}))
    return prompt and prompt.messages


CHAT_APIS = [name for name, api in providers.DECODERS.items() if api.is_chat and name != "bedrock-invoke"]


@pytest.mark.parametrize("api", CHAT_APIS)
def test_any_apis_messages_are_read_with_their_calls_and_results(api):
    messages = messages_of(api, *conversation(api, "ba"))
    calls = [(call.name, call.arguments) for message in messages for call in message.tool_calls]
    assert (messages[0].role, messages[0].content) == ("user", "hi")
    assert calls == [("a", {"n": 1}), ("b", {"n": 1})]
    assert [(message.tool, message.content) for message in messages[-2:]] == [("b", "wet"), ("a", "sunny")]


@pytest.mark.parametrize(
    ("message", "kinds"),
    [
        ({"content": [{"type": "image_url"}, {"type": "input_audio"}, {"type": "file"}]}, ("image", "audio", "file")),
        ({"content": [{"type": "text", "text": "hi"}, {"type": "document"}]}, ("file",)),
        ({"content": [{"text": "hi"}, {"image": {}}]}, ("image",)),
        ({"content": "hi", "images": ["AAAA"]}, ("image",)),
        ({"parts": [{"inline_data": {"mime_type": "video/mp4"}}, {"fileData": {"fileUri": "u"}}]}, ("file", "file")),
    ],
)
def test_parts_that_are_not_text_are_named_by_kind(message, kinds):
    api, field = ("gemini", "contents") if "parts" in message else ("openai-chat", "messages")
    assert messages_of(api, field, [{"role": "user"} | message])[0].attachments == kinds


def test_a_request_with_something_other_than_messages_has_no_prompt():
    assert messages_of("openai-chat", "messages", [{"text": "hi"}, 7]) is None


@pytest.mark.parametrize("api", CHAT_APIS)
def test_results_of_parallel_tools_compare_the_same_in_any_order(api):
    first, second = (dict([conversation(api, order)]) for order in ("ab", "ba"))
    assert first != second
    assert providers.comparable_body(api, second) == providers.comparable_body(api, first) == first


def test_results_that_nothing_tells_apart_keep_their_order():
    calls = [{"id": "same", "function": {"name": "a"}}] * 2
    results = [{"role": "tool", "tool_call_id": "same", "content": text} for text in ("2", "1")]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    assert providers.comparable_body("openai-chat", body) == body


@pytest.mark.parametrize("api", ["openai-responses", "gemini-interactions"])
def test_results_for_calls_that_the_provider_holds_compare_the_same_in_any_order(api):
    first, second = ({"input": conversation(api, order)[1][-2:]} for order in ("ab", "ba"))
    assert providers.comparable_body(api, first) == providers.comparable_body(api, second)


def test_replay_matches_results_that_finish_in_another_order_but_not_swapped_ones(project):
    project.agent("""
        import os, openai

        def run(message):
            create = openai.OpenAI().chat.completions.create
            messages = [{"role": "user", "content": message}]
            asked = create(model="m", messages=messages).choices[0].message
            calls = asked.tool_calls[:: -1 if os.environ.get("LATE") else 1]
            names = [call.function.name for call in (asked.tool_calls if message == "swapped" else calls)]
            results = [{"role": "tool", "tool_call_id": call.id, "content": name} for call, name in zip(calls, names)]
            return create(model="m", messages=[*messages, asked, *results]).choices[0].message.content
    """)
    project.provider.script = lambda seen: (
        "done" if b"tool_call_id" in seen.content else Say("", [("a", {}), ("b", {})])
    )
    project.cases(*({"id": way, "input": way, "expect": {"equals": "done"}} for way in ("reordered", "swapped")))
    assert project.record().code == 0
    assert project.replay(env={"LATE": "1"}).statuses == {"reordered": "passed", "swapped": "stale"}
