import json

import pytest
from msgspec.structs import replace

from aes import providers
from aes.capture.http import reply_body
from aes.core.exchange import Exchange, Reply, Request
from aes.providers import breakage
from tests.provider import Raw, Say, spoken

MESSAGES = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
CLAUDE = MESSAGES | {"anthropic_version": "1"}
INPUT = {"model": "m", "input": "hi"}
STREAM = {"stream": True}
CALLS = [
    # The path, the body, whether it streams, and whether arguments come as text.
    ("/v1/chat/completions", MESSAGES, False, True),
    ("/v1/chat/completions", MESSAGES | STREAM, True, True),
    ("/v1/responses", INPUT, False, True),
    ("/v1/responses", INPUT | STREAM, True, True),
    ("/v1/messages", MESSAGES, False, False),
    ("/v1/messages", MESSAGES | STREAM, True, True),
    ("/model/claude/invoke-with-response-stream", CLAUDE, True, True),
    ("/model/m/converse", CONVERSE, False, False),
    ("/model/m/converse-stream", CONVERSE, True, True),
    ("/v1beta/models/m:generateContent", CONTENTS, False, False),
    ("/v1beta/models/m:streamGenerateContent", CONTENTS, True, False),
    ("/v1beta/interactions", INPUT, False, False),
    ("/v1beta/interactions", INPUT | STREAM, True, True),
    ("/api/chat", MESSAGES | {"stream": False}, False, False),
    ("/api/chat", MESSAGES | STREAM, True, False),
]


def responses_reply(streams):
    item = {"type": "function_call", "call_id": "c", "name": "find", "arguments": '{"q": "lamp"}'}
    whole = {"status": "completed", "output": [item]}
    events = [
        {"type": "response.created", "response": {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": item["arguments"]},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    sent = [f"data: {json.dumps(event)}\n\n" for event in events]
    return Raw(sent, headers={"content-type": "text/event-stream"}) if streams else Raw(whole)


def recorded(path, body, streams):
    say = Say("Let me look that up.", [("find", {"q": "lamp"})])
    raw = responses_reply(streams) if path.endswith("responses") else spoken(path, body, say)
    pieces = raw.body if streams else [json.dumps(raw.body)]
    content = b"".join(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    headers = {"content-type": "application/json"} | raw.headers
    request = Request(method="POST", url=f"http://host{path}", api=providers.recognise(path, body, False), body=body)
    return Exchange(
        request=request, reply=Reply(200, headers, **reply_body(content, headers["content-type"], whole=True))
    )


@pytest.mark.parametrize(("path", "body", "streams", "has_text_arguments"), CALLS)
def test_a_broken_reply_reads_as_what_it_is_meant_to_be(path, body, streams, has_text_arguments):
    exchange = recorded(path, body, streams)

    def read(broken):
        reply = broken(exchange)
        return reply and providers.read_call(replace(exchange, reply=reply))

    empty = read(breakage.empty_answer)
    assert (empty.text, empty.tool_calls, empty.error, empty.unread) == ("", (), "", False)
    assert [(call.name, call.arguments) for call in read(breakage.unknown_tool).tool_calls] == [
        ("no_such_tool", {"q": "lamp"})
    ]
    bad = read(breakage.bad_arguments)
    assert (bad and bad.tool_calls[0].arguments) == ('{"q": "lamp"' if has_text_arguments else None)
    cut = read(breakage.cut_stream)
    assert bool(cut and cut.error) == streams
    assert exchange == recorded(path, body, streams)
