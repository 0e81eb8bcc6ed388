"""What a model answered, whether that is a whole answer, and what it cost."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from aes.core.exchange import Ending, Exchange, Kind, Reply, Request
from aes.core.text import as_text, dumps, loads
from aes.core.transcript import NO_USAGE, ModelCall, Usage
from aes.providers import undecoded
from aes.providers.api import NO_ANSWER, UNREADABLE, Api
from aes.providers.events import Json, Malformed, is_whole_event, rewrite_events
from aes.providers.prices import price
from aes.providers.registry import DECODERS, TRANSIENT_ERRORS
from aes.providers.requests import decoder_of, is_housekeeping, is_model_call
from aes.providers.strands import ChangeStrand, Piece, change_strands, change_tokens, likely_pieces

CUT_SHORT = "the stream ended before its answer did"
"""The error of an answer that is well formed as far as it goes."""
_COUNTS = [name for name in Usage.__struct_fields__ if name.endswith("_tokens")]
_UNCOUNTED = Usage(calls=1)
_SWITCHING_PROTOCOLS = 101
_TOOL_CALL = re.compile(rb'(?i)(tool|function)[-_]?(call|use)(s|[-_]start)?"(?!\s*:\s*(null|\[\s*\]))')


def read_call(exchange: Exchange) -> ModelCall | None:
    """What the model answered. None where this is no call of a model, or its answer is still to come.

    `error` is empty only on positive evidence of a whole answer. It is set for a stream that the agent closed
    early too, with all that had arrived: `reply.ending` tells the two apart. Never raises.
    """
    request = exchange.request
    reply = exchange.reply
    if not (is_model_call(request) or _reports_tokens(request, reply)):
        return None
    if reply.status == _SWITCHING_PROTOCOLS:
        return ModelCall(usage=_UNCOUNTED, unread=True, seconds=exchange.seconds)
    if not 200 <= reply.status < 300:
        return ModelCall(error=f"HTTP {reply.status}" if reply.status else "no response", seconds=exchange.seconds)
    call = _read_reply(request, reply)
    if call is None:
        return None
    if reply.ending is Ending.LOST:
        call = replace(call, error="the connection was lost during the answer", transient=True)
    if call.tool_calls and request.api not in DECODERS:
        call = replace(call, tool_calls=tuple(replace(tool, newly_read=True) for tool in call.tool_calls))
    usage = call.usage if exchange.cost is None else replace(call.usage, cost=exchange.cost)
    return replace(call, usage=usage, seconds=exchange.seconds)


def read_screening(exchange: Exchange) -> ModelCall | None:
    """As `read_call`, for a moderation or a guardrail, of which only `error` is read. None for any other call."""
    request = exchange.request
    path = urlsplit(request.url).path
    if request.method != "POST" or not any(api.screening_paths.search(path) for api in DECODERS.values()):
        return None
    if not 200 <= exchange.reply.status < 300:
        return ModelCall(error=f"HTTP {exchange.reply.status}")
    return _read_reply(request, exchange.reply)


def _reports_tokens(request: Request, reply: Reply) -> bool:
    """A service that bills input and output tokens ran a model, whatever the request looked like."""
    if request.kind is not Kind.HTTP or request.method != "POST" or not 200 <= reply.status < 300:
        return False
    fields = reply.json if isinstance(reply.json, dict) else "".join(reply.text)
    if "usage" not in fields:
        return False
    try:
        usage = undecoded.plain_usage(undecoded.read_events(reply))
    except UNREADABLE:
        return False
    return None not in (usage.input_tokens, usage.output_tokens) and not is_housekeeping(request)


def _read_reply(request: Request, reply: Reply) -> ModelCall | None:
    decoder = decoder_of(request)
    try:
        if decoder is None or decoder.is_foreign(request, reply):
            events = undecoded.read_events(reply)
            return _with_error(_checked(undecoded.read_call(request.body, events)), undecoded.error_in(events))
        body = decoder.read_body(request, reply)
        if decoder.is_pending(request, body):
            return None
        error = decoder.error(body) or _lack(decoder, body)
    except (*UNREADABLE, RecursionError) as failure:
        words = str(failure) if isinstance(failure, Malformed) else "the response is not in the form of its API"
        may_call_tools = bool(reply.base64 or _TOOL_CALL.search(b"".join(reply.chunks())))
        return ModelCall(error=words, usage=_UNCOUNTED, unread=may_call_tools)
    try:
        call = _checked(decoder.read_answer(request, body))
    except UNREADABLE:
        call = _checked(undecoded.read_call(request.body, [body]))
    return _with_error(call, error)


def _lack(decoder: Api, body: Json) -> str:
    """Why a body that reports no error is still no whole answer."""
    if body.get("cut"):
        return CUT_SHORT
    with contextlib.suppress(*UNREADABLE):
        if decoder.has_answer(body):
            return ""
    return NO_ANSWER


def _with_error(call: ModelCall, error: Any) -> ModelCall:
    if not error:
        return call
    if not isinstance(error, dict):
        return replace(call, error=as_text(error))
    labels = [str(error.get(key)).lower() for key in ("type", "code", "status", "status_code")]
    message = as_text(error.get("message") or error)
    return replace(call, error=message, transient=not TRANSIENT_ERRORS.isdisjoint(labels))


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
        number = getattr(call.usage, name)
        if number is not None and (type(number) is not int or number < 0):
            is_whole_number = type(number) is float and number >= 0 and number.is_integer()
            mended = int(number) if is_whole_number else getattr(NO_USAGE, name)
            call = replace(call, usage=replace(call.usage, **{name: mended}))
    has_said_something = bool(call.text) or not all(tool.by_provider for tool in call.tool_calls)
    if has_said_something and call.usage.input_tokens == call.usage.output_tokens == 0:  # A server that does not count.
        call = replace(call, usage=_UNCOUNTED)
    return call


def cost_of(exchange: Exchange) -> float | None:
    """What a live call cost in US dollars. None where any part of its bill is unknown, or it ran no model."""
    call = read_call(exchange)
    decoder = decoder_of(exchange.request)
    if call is None or decoder is None or call.unread:
        return None
    try:
        extras = decoder.extra_charges(exchange.request, decoder.read_body(exchange.request, exchange.reply))
    except UNREADABLE:
        return None
    return price(call.model, call.usage, exchange.request.url, extras)


def is_finished(events: list[str]) -> bool:
    """Whether server-sent events reached a model's last one, after which SDKs close a stream without reading on."""
    if not events or not is_whole_event(events[-1]):
        return False
    return any(api.last_event.search(events[-1]) for api in DECODERS.values())


def rewrite_reply(
    request: Request, reply: Reply, change_strand: ChangeStrand, change_value: Callable[[Any], Any]
) -> Reply | None:
    """A reply whose text is changed as a client would join it, and which a client can still read.

    `change_strand` gets the pieces of each text that is spelled out over several places: an answer, reasoning,
    a tool's arguments, the tokens of log probabilities. `change_value` then gets each event's JSON, and any text
    that is not JSON. Headers are left alone. None where the body is neither a stream nor a model's JSON.
    """
    decoder = decoder_of(request)

    def change(events: list[Any]) -> list[Any]:
        if decoder:
            change_strands(_known_pieces(decoder, events), change_strand)
        change_tokens(events, change_strand)
        # The rest may as well be rows as pieces, and two addresses that are joined would read as one.
        events = [change_value(event) for event in events]
        if len(events) > 1:
            change_strands(likely_pieces(events), change_strand)
        return events

    if streamed := rewrite_events(reply, change, change_value):
        return streamed
    if reply.base64 or not is_model_call(request):
        return None
    text = dumps(reply.json) if reply.layout else "".join(reply.text)
    try:
        whole = loads(text)  # A copy, as events are changed in place.
    except (ValueError, RecursionError):
        return None
    before = dumps(whole)
    changed = change(whole) if isinstance(whole, list) else change([whole])[0]
    if dumps(changed) == before:
        return reply
    return replace(reply, layout=reply.layout or "spaced", json=changed, text=[])


def _known_pieces(decoder: Api, events: list[Any]) -> Iterator[Piece]:
    for event in events:
        with contextlib.suppress(*UNREADABLE):
            for piece in decoder.pieces(event):
                hash(piece.strand)  # An index may be any JSON.
                yield piece
