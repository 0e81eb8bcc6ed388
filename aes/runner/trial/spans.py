"""The OpenTelemetry spans of one turn."""

import functools
import threading
import weakref
from contextvars import ContextVar
from typing import Any

from aes.data.text import jsonable
from aes.data.transcript import Span

_WATCHING: ContextVar["Watch | None"] = ContextVar("aes_spans", default=None)


class Watch:
    """Collects the spans that start in this context. Each is brought up to date when it ends."""

    def __init__(self) -> None:
        _patch()
        self.spans: list[Span] = []
        self.names: dict[int, str] = {}
        """By span id, for naming parents."""
        self._token = _WATCHING.set(self)

    def end(self) -> tuple[Span, ...]:
        _WATCHING.reset(self._token)
        return tuple(self.spans)


@functools.cache
def _patch() -> None:
    """Watch the SDK's spans themselves: a processor would miss those of a provider that is not the global one."""
    from opentelemetry import trace
    from opentelemetry.sdk import trace as sdk

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(sdk.TracerProvider())
    start, end, lock = sdk.Span.start, sdk.Span.end, threading.Lock()
    places: weakref.WeakKeyDictionary[Any, tuple[Watch, int]] = weakref.WeakKeyDictionary()

    def started(span: Any, *args: Any, **kwargs: Any) -> None:
        start(span, *args, **kwargs)
        if turn := _WATCHING.get():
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


def _read(span: Any, turn: Watch) -> Span:
    parent = turn.names.get(span.parent.span_id, "") if span.parent else ""
    return Span(span.name, jsonable(dict(span.attributes)), span.status.status_code.name.lower(), parent)
