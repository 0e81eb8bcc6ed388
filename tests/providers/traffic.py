"""Exchanges made from a request's body and a response's text."""

import json
from urllib.parse import urlsplit

from aes import providers
from aes.capture.bodies import reply_body
from aes.data.exchange import Exchange, Reply, Request


def stream(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def exchange(url, request, body, content_type="application/json", status=200):
    """A list as `body` is a stream of events."""
    if isinstance(body, list):
        body, content_type = stream(body), "text/event-stream"
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    api = providers.recognise(urlsplit(url).path, request, False)
    reply = Reply(status, {"content-type": content_type}, **reply_body(content, content_type, whole=True))
    return Exchange(request=Request(method="POST", url=url, api=api, body=request), reply=reply)


def decode(*args):
    return providers.read_call(exchange(*args))
