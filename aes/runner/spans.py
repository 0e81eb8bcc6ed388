"""The OpenTelemetry spans of one turn."""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from msgspec import Struct, field

from aes.data.text import jsonable
from aes.data.transcript import Span
from aes.judge.plan import Plan


class _Collected(Struct):
    spans: list[Span] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    """By span id, for naming parents."""


_COLLECTED: ContextVar[_Collected | None] = ContextVar("aes_spans", default=None)


def collected(plan: Plan) -> AbstractContextManager[list[Span]]:
    """The list fills as the agent's spans start, and each is brought up to date when it ends."""
    return _collecting() if "spans" in [planned.judge for planned in plan] else nullcontext([])


@contextmanager
def _collecting() -> Iterator[list[Span]]:
    _watch()
    turn = _Collected()
    token = _COLLECTED.set(turn)
    try:
        yield turn.spans
    finally:
        _COLLECTED.reset(token)


@functools.cache
def _watch() -> None:
    """Watch the SDK's spans themselves: a processor would miss those of a provider that is not the global one."""
    from opentelemetry import trace
    from opentelemetry.sdk import trace as sdk

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(sdk.TracerProvider())
    start, end, lock = sdk.Span.start, sdk.Span.end, threading.Lock()
    places: weakref.WeakKeyDictionary[Any, tuple[_Collected, int]] = weakref.WeakKeyDictionary()

    def started(span: Any, *args: Any, **kwargs: Any) -> None:
        start(span, *args, **kwargs)
        if turn := _COLLECTED.get():
            with lock:
                places[span] = turn, len(turn.spans)
                turn.names[span.context.span_id] = span.name
                turn.spans.append(_read(span, turn))

    def ended(span: Any, *args: Any, **kwargs: Any) -> None:
        end(span, *args, **kwargs)
        if place := places.pop(span, None):
            turn, index = place
            turn.spans[index] = _read(span, turn)

    sdk.Span.start, sdk.Span.end = started, ended  # type: ignore[method-assign, assignment]


def _read(span: Any, turn: _Collected) -> Span:
    parent = turn.names.get(span.parent.span_id, "") if span.parent else ""
    return Span(span.name, jsonable(dict(span.attributes)), span.status.status_code.name.lower(), parent)
