"""A reply is an answer only on positive evidence."""

import json

import pytest
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Ending
from tests.provider import Raw, Say, aws_chunks, aws_frame, aws_stream, spoken
from tests.providers.traffic import EVERY_FORM, MESSAGES, STREAMED, WHOLE, chunks_of, decode, exchange, stream

SAY = Say("It is done now.", [("refund", {"order": 7})])
RESPONSES = "/v1/responses", {"model": "m", "input": "hi"}
LLAMA = "/model/meta.llama/invoke", {"prompt": "hi"}
ENDPOINTS = EVERY_FORM | {
    "responses": RESPONSES,
    "embeddings": ("/v1/embeddings", {"model": "m", "input": "hi"}),
    "ollama embeddings": ("/api/embed", {"model": "m", "input": "hi"}),
    "images": ("/v1/images/generations", {"model": "m", "prompt": "a cat"}),
    "llama": LLAMA,
    "no decoder": ("/v1/conversations", {"model": "m", "inputs": "hi"}),
}
EVIDENT_FAILURES = [
    "",
    " \n",
    "{}",
    "[]",
    "<!DOCTYPE html><title>Sign in</title>",
    "\ufeff<html><body>Blocked by policy</body></html>",
    '{"error": "upstream failed"}',
    '{"error": {"message": "upstream failed"}}',
    'data: {"error": {"message": "upstream failed"}}\n\n',
    "event: error\ndata: upstream failed\n\n",
    "data: [DONE]\n\n",
    '{"id": "1", "cho',
]
NO_ANSWERS = [
    "OK",
    "null",
    b"\xff\xfe\x00",
    ": keep-alive\n\n",
    '{"detail": "Not authenticated"}',
    '{"message": "Forbidden"}',
    '{"choices": [], "content": [], "candidates": [], "output": [], "data": []}',
    '{"choices": [{"message": {}}], "candidates": [{}], "output": {"message": {"content": []}}}',
    '{"usage": {"prompt_tokens": 1}, "usageMetadata": {"promptTokenCount": 1}}',
    '{"status": "completed"}',
]


def answer(call):
    return call.text, [(each.name, each.arguments) for each in call.tool_calls]


@pytest.mark.parametrize("name", EVERY_FORM)
def test_every_api_gives_the_same_whole_answer(name):
    call = decode(*EVERY_FORM[name], spoken(*EVERY_FORM[name], SAY))
    assert (answer(call), call.error, call.unread) == ((SAY.text, SAY.calls), "", False)
    assert (call.usage.input_tokens, call.usage.output_tokens) == (10, 5)


@pytest.mark.parametrize("name", ENDPOINTS)
def test_an_evident_failure_under_200_is_an_error(name):
    assert [body for body in EVIDENT_FAILURES if not decode(*ENDPOINTS[name], body).error] == []


@pytest.mark.parametrize("name", [*EVERY_FORM, "responses", "embeddings", "ollama embeddings"])
def test_a_body_without_an_answer_is_an_error(name):
    assert [body for body in NO_ANSWERS if not decode(*ENDPOINTS[name], body).error] == []


@pytest.mark.parametrize("name", EVERY_FORM)
def test_a_reply_cut_at_any_byte_is_an_error_or_still_the_whole_answer(name):
    path, request = EVERY_FORM[name]
    raw = spoken(path, request, SAY)
    content = b"".join(chunks_of(raw))
    for end in range(0, len(content), 7):
        call = decode(path, request, Raw(content[:end], headers=raw.headers))
        assert call.error or answer(call) == (SAY.text, SAY.calls), content[:end]
        assert call.error or end > len(content) * 0.6


@pytest.mark.parametrize("name", STREAMED)
def test_a_stream_that_ends_cleanly_after_any_early_event_is_an_error(name):
    raw = spoken(*STREAMED[name], SAY)
    for events in range(1, len(raw.body) - 1):
        assert decode(*STREAMED[name], Raw(raw.body[:events], headers=raw.headers)).error


@pytest.mark.parametrize(
    ("name", "last"), [("chat", "data: [DONE]\n\n"), ("claude", 'data: {"type": "message_stop"}\n\n')]
)
def test_a_last_event_that_a_gateway_adds_to_a_broken_stream_proves_nothing(name, last):
    raw = spoken(*STREAMED[name], SAY)
    assert decode(*STREAMED[name], Raw([*raw.body[:3], last], headers=raw.headers)).error


@pytest.mark.parametrize(("arguments", "is_error"), [('{"order": ', True), ('{"order": 7}', False)])
def test_a_server_that_gives_no_finish_reason_must_end_its_arguments(arguments, is_error):
    delta = {"tool_calls": [{"function": {"name": "refund", "arguments": arguments}}]}
    events = [{"choices": [{"delta": delta}]}, {"choices": [], "usage": {"prompt_tokens": 1}}]
    assert bool(decode(*STREAMED["chat"], stream(events) + "data: [DONE]\n\n").error) is is_error


@pytest.mark.parametrize(
    ("name", "failure", "transient"),
    [
        ("chat", 'data: {"choices": [{"delta": {}, "finish_reason": "error"}]}\n\n', False),
        ("claude", 'event: error\ndata: {"type": "overloaded_error", "message": "busy"}\n\n', True),
        ("converse", aws_frame("throttlingException", {"message": "busy"}, "exception"), True),
        ("invoke", aws_frame("validationException", {"message": "no"}, "exception"), False),
        ("ollama", '{"error": "the model runner stopped"}\n', False),
        ("interactions", 'data: {"event_type": "error", "error": {"code": "unavailable"}}\n\n', True),
    ],
)
def test_an_error_counts_even_after_the_answer(name, failure, transient):
    raw = spoken(*STREAMED[name], SAY)
    call = decode(*STREAMED[name], Raw([*raw.body, failure], headers=raw.headers))
    assert (bool(call.error), call.transient, call.text) == (True, transient, SAY.text)


@pytest.mark.parametrize("name", ["chat", "claude", "interactions"])
def test_a_whole_body_is_no_answer_to_an_sdk_that_awaits_events(name):
    assert "a stream was asked for" in decode(*STREAMED[name], spoken(*WHOLE[name], SAY)).error


def test_a_frame_with_a_wrong_checksum_ends_its_stream():
    frames = spoken(*STREAMED["converse"], SAY).body
    frames[2] = frames[2].replace(b"text", b"test")
    assert decode(*STREAMED["converse"], aws_stream(frames)).error


def test_every_choice_of_a_stream_must_end():
    events = [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}, {"index": 1, "delta": {"content": "a"}}]}
    ]
    assert decode(*STREAMED["chat"], events).error


def test_a_lost_connection_is_an_error_whatever_had_arrived():
    whole = exchange(*STREAMED["chat"], spoken(*STREAMED["chat"], SAY))
    assert providers.read_call(replace(whole, reply=replace(whole.reply, ending=Ending.LOST))).error


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (WHOLE["chat"], {"choices": [{"message": {"content": None}, "finish_reason": "length"}]}),
        (WHOLE["chat"], {"choices": [{"finish_reason": "content_filter"}]}),
        (WHOLE["claude"], {"content": [], "stop_reason": "max_tokens"}),
        (WHOLE["gemini"], {"candidates": [{"content": {"role": "model"}, "finishReason": "MAX_TOKENS"}]}),
        (WHOLE["converse"], {"output": {"message": {"content": []}}, "stopReason": "max_tokens"}),
        (WHOLE["ollama"], {"message": {"content": ""}, "done": True, "done_reason": "length"}),
        (RESPONSES, {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": []}),
        (RESPONSES, [{"type": "response.incomplete", "response": {"output": []}}]),
        (WHOLE["gemini"], {"candidates": [{"finishReason": "PUP_LIMITED_DISABLED"}]}),
    ],
)
def test_an_empty_answer_with_a_stop_reason_that_is_not_good_is_an_error(api, body):
    assert decode(*api, body).error == providers.NOTHING_WRITTEN


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (WHOLE["chat"], {"choices": [{"message": {"content": "from a server with no finish reason"}}]}),
        (WHOLE["claude"], {"content": [], "stop_reason": "end_turn"}),
        (ENDPOINTS["images"], {"data": [{"b64_json": "AAAA"}]}),
        (("/v1/audio/speech", {"model": "m", "input": "hi"}), b"\xff\xfb\x90"),
    ],
)
def test_an_answer_that_finished_with_no_words_is_whole(api, body):
    call = decode(*api, body)
    assert (call.error, call.unread) == ("", False)


@pytest.mark.parametrize("status", ["failed", "cancelled", "in_progress"])
def test_a_response_that_did_not_complete_is_an_error(status):
    said = {"type": "message", "content": [{"type": "output_text", "text": "It is"}]}
    assert decode(*RESPONSES, {"status": status, "output": [said]}).error


def test_a_response_stream_that_only_began_is_not_taken_for_a_background_one():
    began = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    assert decode(*RESPONSES, began).error


@pytest.mark.parametrize("api", [RESPONSES, WHOLE["interactions"]])
def test_a_background_answer_that_is_still_to_come_is_no_call_yet(api):
    path, request = api
    assert decode(path, request | {"background": True}, {"status": "in_progress", "output": []}) is None


def test_a_paused_turn_is_whole_with_a_warning_that_names_it():
    call = decode(*WHOLE["claude"], {"content": [{"type": "text", "text": "Let me look"}], "stop_reason": "pause_turn"})
    assert call.error == ""
    assert "pause_turn" in call.warning


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (WHOLE["claude"], {"content": [{"type": "skill_invocation", "name": "refund"}], "stop_reason": "end_turn"}),
        (WHOLE["claude"], {"content": [{"type": "text", "text": "ok"}], "stop_reason": "tool_use"}),
        (WHOLE["chat"], {"choices": [{"message": {"content": [{"type": "tool_use", "name": "refund"}]}}]}),
        (WHOLE["chat"], {"choices": [{"message": {"content": "ok"}, "finish_reason": "tool_calls"}]}),
        (WHOLE["gemini"], {"candidates": [{"content": {"parts": [{"functionCall": {"partialArgs": [{}]}}]}}]}),
        (WHOLE["converse"], {"output": {"message": {"content": [{"toolBatch": []}]}}, "stopReason": "end_turn"}),
        (WHOLE["interactions"], {"status": "completed", "steps": [{"type": "handoff", "name": "refunds"}]}),
        (RESPONSES, {"status": "completed", "output": [{"type": "delegation", "arguments": "{}"}]}),
        (LLAMA, {"text": "ok", "tool_calls": [{"name": "refund"}], "finish_reason": "COMPLETE"}),
        (("/api/chat", {"model": "m", "messages": MESSAGES}), {"reply": "from a server that is not Ollama"}),
    ],
)
def test_an_answer_with_a_part_that_may_call_a_tool_is_whole_but_unread(api, body):
    call = decode(*api, body)
    assert (call.error, call.unread) == ("", True)


NOVA = {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 3, "outputTokenCount": 2}}


@pytest.mark.parametrize(
    ("request_body", "events"),
    [
        ({"prompt": "hi"}, [{"generation": "a"}, {"generation": "b", "stop_reason": "stop"} | METRICS]),
        ({"inputText": "hi"}, [{"outputText": "a"}, {"outputText": "b", "completionReason": "FINISH"} | METRICS]),
        (
            {"prompt": "hi"},
            [{"outputs": [{"text": "a"}]}, {"outputs": [{"text": "b", "stop_reason": "stop"}]} | METRICS],
        ),
        (
            {"messages": MESSAGES},
            [{"choices": [{"delta": {"content": "ab"}}]}, {"choices": [{"finish_reason": "stop"}]} | METRICS],
        ),
        (
            NOVA,
            [
                {"contentBlockDelta": {"delta": {"text": "ab"}}},
                {"messageStop": {"stopReason": "end_turn"}},
                {"metadata": {"usage": {"inputTokens": 3, "outputTokens": 2}}},
            ],
        ),
    ],
    ids=["llama", "titan", "mistral", "chat", "nova"],
)
def test_bedrock_streams_of_other_makers_are_whole_only_with_their_end(request_body, events):
    path = "/model/m/invoke-with-response-stream"
    call = decode(path, request_body, aws_chunks(events))
    assert (call.text, call.error, call.unread, call.usage.input_tokens) == ("ab", "", False, 3)
    assert decode(path, request_body, aws_chunks(events[:1])).error


def test_a_line_of_json_may_hold_a_line_separator():
    lines = [{"message": {"content": "a\u2028b"}, "done": False}, {"message": {}, "done": True}]
    body = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    assert decode(*STREAMED["ollama"], body).text == "a\u2028b"
