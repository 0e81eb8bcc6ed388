"""Decoders for model APIs.

A decoder is a module with `ENDPOINT`, `accepts`, `read_prompt` and `read_reply`. It may take the API's shapes
for granted: traffic that it cannot read is still recorded and replayed, and the transcript says what it lacks.
"""

import re
from typing import Any, Protocol

from msgspec.structs import replace

from aes.data.exchange import Exchange, Kind, Reply, Request
from aes.data.text import as_text
from aes.data.transcript import NO_USAGE, ModelCall, Usage
from aes.providers import anthropic_messages, gemini, openai_chat, openai_embeddings, openai_responses
from aes.providers.prompt import Prompt


class Decoder(Protocol):
    ENDPOINT: re.Pattern[str]
    """Finds the part of a URL's path that is the same on every server of this API."""

    def accepts(self, body: dict[str, Any]) -> bool:
        """Whether this is a request for a model, and not for another service with a path like it."""

    def read_prompt(self, request: Request) -> Prompt: ...

    def read_reply(self, request: Request, reply: Reply) -> ModelCall | None:
        """None where the answer is still to come."""


DECODERS: dict[str, Decoder] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "openai-embeddings": openai_embeddings,
    "anthropic-messages": anthropic_messages,
    "gemini": gemini,
}

OTHER = "other"
"""An endpoint of a model API that no decoder reads, such as files or moderations."""
HIDDEN_TOOL_CALLS = "aes cannot read this response, which may call tools"
"""The error of a model call whose tool calls are missing from the transcript."""

_OTHER_ENDPOINT = re.compile(r"(?<=/v1)/.*")
_COUNTS = [name for name in Usage.__struct_fields__ if name.endswith("_tokens")]
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
_TOOL_CALL = re.compile(rb'(?i)(tool|function)[-_]?(call|use)(s|[-_]start)?"(?!\s*:\s*(null|\[\s*\]))')


def recognise(path: str, body: object, from_model_sdk: bool) -> str:
    """The name of the model API that a request is for, or an empty string."""
    if isinstance(body, dict):
        for name, decoder in DECODERS.items():
            if decoder.ENDPOINT.search(path) and decoder.accepts(body):
                return name
    if from_model_sdk and body is None and openai_responses.is_fetch(path):
        return "openai-responses"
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
        call = call and _checked(call)
    except _UNREADABLE:
        error = HIDDEN_TOOL_CALLS if _may_call_tools(reply) else "aes cannot read this response"
        call = ModelCall(error=error, usage=Usage(calls=1))
    if call is None:
        return None
    usage = call.usage if exchange.cost is None else replace(call.usage, cost=exchange.cost)
    return replace(call, usage=usage, seconds=exchange.seconds)


def _checked(call: ModelCall) -> ModelCall:
    """Decoders pass on what a server sent. A count that is no count was not reported."""
    for text in (call.text, *[tool.name for tool in call.tool_calls]):
        if not isinstance(text, str):
            raise TypeError("not text")
    for name in ("model", "reasoning", "refusal", "stop_reason"):
        if not isinstance(text := getattr(call, name), str):
            call = replace(call, **{name: as_text(text)})
    if any(not isinstance(tool.id, str) for tool in call.tool_calls):
        call = replace(call, tool_calls=tuple(replace(tool, id=as_text(tool.id)) for tool in call.tool_calls))
    for name in _COUNTS:
        if (n := getattr(call.usage, name)) is not None and (type(n) is not int or n < 0):
            mended = int(n) if type(n) is float and n >= 0 and n.is_integer() else getattr(NO_USAGE, name)
            call = replace(call, usage=replace(call.usage, **{name: mended}))
    return call


def read_unknown_call(exchange: Exchange) -> ModelCall | None:
    """A stand-in for the answer of a model API that has no decoder, where it may call tools."""
    request, reply = exchange.request, exchange.reply
    if request.kind is not Kind.HTTP or request.api in DECODERS or not 200 <= reply.status < 300:
        return None
    keys = request.body.keys() if isinstance(request.body, dict) else set()
    offers_tools = keys & {"tools", "toolConfig"} and keys & {"messages", "message", "input", "inputs", "contents"}
    if (offers_tools and _may_call_tools(reply)) or (request.api and not reply.base64 and _may_call_tools(reply)):
        return ModelCall(error=HIDDEN_TOOL_CALLS, usage=Usage(calls=1), seconds=exchange.seconds)
    return None


def _may_call_tools(reply: Reply) -> bool:
    return bool(reply.base64 or _TOOL_CALL.search(b"".join(reply.chunks())))
