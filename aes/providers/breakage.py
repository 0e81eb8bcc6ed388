"""A recorded reply as it would have been, had something gone wrong. The provider's SDK takes it for the real thing.

Each function that may give None does so where that cannot happen to this reply.
"""

import base64
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from aes.core.exchange import Ending, Exchange, Reply, Request
from aes.core.text import dumps, loads
from aes.providers.api import UNREADABLE, Api
from aes.providers.events import DROPPED, Json, read_content, rewrite_events
from aes.providers.registry import DECODERS
from aes.providers.replies import read_call
from aes.providers.requests import decoder_of

UNKNOWN_TOOL = "no_such_tool"
_MESSAGES = {429: "Rate limit reached.", 500: "Internal server error.", 503: "The service is unavailable."}
_ARGUMENT_KEYS = ("arguments", "partial_json", "input", "delta")


def failure(request: Request, status: int) -> Reply:
    """`status` is 429, 500 or 503. A server that aes does not know is taken to copy OpenAI."""
    return (decoder_of(request) or DECODERS["openai-chat"]).failure(status, _MESSAGES[status])


def cut_stream(recorded: Exchange) -> Reply | None:
    """The connection is lost half-way through the stream."""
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
    """A whole answer, with no words and no tool call in it."""
    reply = _altered(recorded, lambda api, event: api.emptied(event))
    call = reply and read_call(replace(recorded, reply=reply))
    return reply if call and not (call.text or call.tool_calls or call.error) else None


def bad_arguments(recorded: Exchange) -> Reply | None:
    """The tool calls' arguments lack their closing braces. That cannot happen where an API gives them as data."""

    def alter(api: Api, event: Json) -> Json:
        for part in api.call_parts(event):
            part |= {key: part[key].replace("}", "") for key in _ARGUMENT_KEYS if isinstance(part.get(key), str)}
        return event

    return _altered(recorded, alter) if _calls_a_tool(recorded) else None


def unknown_tool(recorded: Exchange) -> Reply | None:
    """The tool calls are of a tool that was never offered."""

    def alter(api: Api, event: Json) -> Json:
        for part in api.call_parts(event):
            if part.get("name"):
                part["name"] = UNKNOWN_TOOL
        return event

    return _altered(recorded, alter) if _calls_a_tool(recorded) else None


def _calls_a_tool(recorded: Exchange) -> bool:
    call = read_call(recorded)
    return bool(call and any(not tool.by_provider for tool in call.tool_calls))


def _altered(recorded: Exchange, alter: Callable[[Api, Json], Json | None]) -> Reply | None:
    """The reply with each of its events altered, or its whole body. None where that changes nothing."""
    api = decoder_of(recorded.request)
    if api is None:
        return None

    def change(events: list[Any]) -> list[Any]:
        return [(alter(api, event) or DROPPED) if isinstance(event, dict) else event for event in events]

    reply = recorded.reply
    try:
        if streamed := rewrite_events(reply, change, str):
            return None if streamed is reply else streamed
        before = read_content(reply)
        whole = loads(dumps(before))
        after = change(whole) if isinstance(whole, list) else change([whole])[0]
    except UNREADABLE:
        return None
    return None if after == before else replace(reply, layout=reply.layout or "spaced", json=after, text=[])
