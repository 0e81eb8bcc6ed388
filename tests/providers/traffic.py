"""Exchanges made from a request's body and a response's text."""

import json
from urllib.parse import urlsplit

from aes import providers
from aes.capture.http import reply_body
from aes.core.exchange import Exchange, Reply, Request
from tests.provider import Raw


def stream(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def chunks_of(raw):
    body = json.dumps(raw.body) if isinstance(raw.body, dict) else raw.body
    return [
        piece.encode() if isinstance(piece, str) else piece for piece in (body if isinstance(body, list) else [body])
    ]


def exchange(url, request, body, content_type="application/json", status=200):
    """A list as `body` is a stream of events. A `Raw` answer of the scripted provider brings its own type."""
    if isinstance(body, Raw):
        content_type = body.headers.get("content-type", content_type)
        body = b"".join(chunks_of(body))
    if isinstance(body, list):
        body, content_type = stream(body), "text/event-stream"
    content = chunks_of(Raw(body))[0]
    api = providers.recognise(urlsplit(url).path, request, False)
    reply = Reply(status, {"content-type": content_type}, **reply_body(content, content_type, whole=True))
    return Exchange(request=Request(method="POST", url=url, api=api, body=request), reply=reply)


def decode(*args):
    return providers.read_call(exchange(*args))


MESSAGES = [{"role": "user", "content": "hi"}]
BLOCKS = [{"role": "user", "content": [{"text": "hi"}]}]
CLAUDE_ON_BEDROCK = {"anthropic_version": "v", "messages": MESSAGES}
WHOLE = {
    "chat": ("/v1/chat/completions", {"model": "m", "messages": MESSAGES}),
    "claude": ("/v1/messages", {"model": "m", "messages": MESSAGES}),
    "gemini": ("/v1beta/models/m:generateContent", {"contents": []}),
    "interactions": ("/v1beta/interactions", {"model": "m", "input": "hi"}),
    "converse": ("/model/m/converse", {"messages": BLOCKS}),
    "invoke": ("/model/m/invoke", CLAUDE_ON_BEDROCK),
    "ollama": ("/api/chat", {"model": "m", "messages": MESSAGES, "stream": False}),
}
"""A path and a request for each API that the scripted provider speaks."""
STREAMED = {name: (path, body | {"stream": True}) for name, (path, body) in WHOLE.items()} | {
    "gemini": ("/v1beta/models/m:streamGenerateContent", {"contents": []}),
    "converse": ("/model/m/converse-stream", {"messages": BLOCKS}),
    "invoke": ("/model/m/invoke-with-response-stream", CLAUDE_ON_BEDROCK),
}
EVERY_FORM = WHOLE | {f"{name} stream": each for name, each in STREAMED.items()}
