"""Decoders for model APIs.

A decoder is a module with `ENDPOINT`, `read_prompt` and `read_reply`. It may take the API's shapes for
granted: traffic that it cannot read is still recorded and replayed, and only missing from the transcript.
"""

import re
from dataclasses import replace
from typing import Protocol

from aes.data.exchange import Exchange, Kind, Reply, Request
from aes.data.transcript import ModelCall, Usage
from aes.providers import openai_chat
from aes.providers.prompt import Prompt


class Decoder(Protocol):
    ENDPOINT: re.Pattern[str]
    """Finds the part of a URL's path that is the same on every server of this API."""

    def read_prompt(self, request: Request) -> Prompt: ...
    def read_reply(self, request: Request, reply: Reply) -> ModelCall: ...


DECODERS: dict[str, Decoder] = {"openai-chat": openai_chat}

OTHER = "other"
"""An endpoint of a model API that no decoder reads, such as files or moderations."""
_OTHER_ENDPOINT = re.compile(r"(?<=/v1)/.*")
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)


def recognise(path: str, body: object, from_model_sdk: bool) -> str:
    """The name of the model API that a request is for, or an empty string."""
    for name, decoder in DECODERS.items():
        if decoder.ENDPOINT.search(path) and isinstance(body, dict):
            return name
    return OTHER if from_model_sdk and _OTHER_ENDPOINT.search(path) else ""


def endpoint(api: str, path: str) -> str:
    """The path without the part that a base URL sets."""
    match = (DECODERS[api].ENDPOINT if api in DECODERS else _OTHER_ENDPOINT).search(path)
    return match[0] if match else path


def read_prompt(request: Request) -> Prompt | None:
    try:
        return DECODERS[request.api].read_prompt(request)
    except _UNREADABLE:
        return None


def read_call(exchange: Exchange) -> ModelCall | None:
    """What the model answered, or None where this is no call of a model."""
    request, reply = exchange.request, exchange.reply
    if request.kind is not Kind.HTTP or request.api not in DECODERS:
        return None
    if not 200 <= reply.status < 300:
        return ModelCall(error=f"HTTP {reply.status}" if reply.status else "no response", seconds=exchange.seconds)
    try:
        call = DECODERS[request.api].read_reply(request, reply)
    except _UNREADABLE:
        call = ModelCall(error="aes cannot read this response", usage=Usage(calls=1))
    usage = call.usage if exchange.cost is None else replace(call.usage, cost=exchange.cost)
    return replace(call, usage=usage, seconds=exchange.seconds)
