"""Breaks a recorded reply for `aes faults`, in a way that the provider's SDK takes for real.

A function returns None where its fault cannot happen to the reply.
"""

import base64
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from aes.core.exchange import Ending, Exchange, Reply, Request
from aes.core.fields import last_key
from aes.core.text import JsonObject, walk
from aes.providers.api import UNREADABLE, Api, as_object
from aes.providers.calls import DECODERS, decoder_of, read_call
from aes.providers.events import DROPPED, read_content, rewrite_events, rewrite_json

UNKNOWN_TOOL = "no_such_tool"
_MESSAGES = {429: "Rate limit reached.", 500: "Internal server error.", 503: "The service is unavailable."}
_ARGUMENT_KEYS = ("arguments", "partial_json", "input", "delta")
_CALL_KINDS = re.compile(
    r"function|custom|function_?[cC]all|toolUse|tool_use|custom_tool_call"
    r"|input_json_delta|arguments_delta|response\.function_call_arguments\..*"
)
"""The keys and the types of the objects that hold the name of a tool that the agent is to run, or its arguments."""
_NO_CALLS_UNDER = {"tools", "tool_choice", "metadata", "input", "args", "arguments"}
"""A reply repeats its request's fields there, or holds a call's own data."""


def failure(request: Request, status: int) -> Reply:
    """The provider's error reply. `status` is 429, 500 or 503. An unknown server is taken to copy OpenAI."""
    return (decoder_of(request) or DECODERS["openai-chat"]).failure(status, _MESSAGES[status])


def cut_stream(recorded: Exchange) -> Reply | None:
    """Return the reply with its connection lost half-way through. None if it is no stream."""
    reply = recorded.reply
    try:
        is_stream = isinstance(read_content(reply), list)
    except UNREADABLE:
        is_stream = reply.streamed
    if not is_stream:
        return None
    lost = Reply(reply.status, reply.headers, ending=Ending.LOST, error="RemoteProtocolError")
    if len(reply.text) > 1:
        return replace(lost, text=reply.text[: len(reply.text) // 2])
    content = b"".join(reply.chunks())
    return replace(lost, base64=base64.b64encode(content[: len(content) // 2]).decode())


def empty_answer(recorded: Exchange) -> Reply | None:
    """Return the reply as a whole answer with no words and no tool call. None if it cannot be made one."""
    reply = _altered(recorded, lambda api, event: api.without_answer(event))
    call = reply and read_call(replace(recorded, reply=reply))
    return reply if call and not (call.text or call.tool_calls or call.error) else None


def bad_arguments(recorded: Exchange) -> Reply | None:
    """Return the reply with its tool calls' closing braces removed. None where an API gives arguments as data."""
    return _with_calls_changed(recorded, _ARGUMENT_KEYS, lambda arguments: arguments.replace("}", ""))


def unknown_tool(recorded: Exchange) -> Reply | None:
    """Return the reply with its tool calls renamed to a tool that was never offered. None if it has no call."""
    return _with_calls_changed(recorded, ("name",), lambda name: UNKNOWN_TOOL)


def _with_calls_changed(recorded: Exchange, keys: tuple[str, ...], change: Callable[[str], str]) -> Reply | None:
    """The reply with the text under these keys changed, in each call of a tool that the agent is to run."""

    def alter(api: Api, event: JsonObject) -> JsonObject:
        for place, part in walk(event):
            kinds = (last_key(place), str(as_object(part).get("type")))
            if isinstance(part, dict) and any(map(_CALL_KINDS.fullmatch, kinds)) and _NO_CALLS_UNDER.isdisjoint(place):
                part |= {key: change(part[key]) for key in keys if part.get(key) and isinstance(part[key], str)}
        return event

    call = read_call(recorded)
    calls_a_tool = call and any(not tool.by_provider for tool in call.tool_calls)
    return _altered(recorded, alter) if calls_a_tool else None


def _altered(recorded: Exchange, alter: Callable[[Api, JsonObject], JsonObject | None]) -> Reply | None:
    """The reply with each of its events altered, or its whole body. None where that changes nothing."""
    api = decoder_of(recorded.request)
    if api is None:
        return None

    def change(events: list[Any]) -> list[Any]:
        return [(alter(api, event) or DROPPED) if isinstance(event, dict) else event for event in events]

    reply = recorded.reply
    try:
        altered = rewrite_events(reply, change, str) or rewrite_json(reply, read_content(reply), change)
    except UNREADABLE:
        return None
    return None if altered is reply else altered
