"""The OpenTelemetry spans of one turn."""

import functools
from contextvars import ContextVar
from typing import Any

from aes.core.text import jsonable
from aes.core.transcript import Span

_WATCHING: ContextVar["Watch | None"] = ContextVar("aes_spans", default=None)


class Watch:
    """Collects the spans that start in this context. They are read last, as a span may be renamed at any time."""

    def __init__(self) -> None:
        _patch()
        self.started: list[Any] = []
        self._token = _WATCHING.set(self)

    def end(self) -> tuple[Span, ...]:
        _WATCHING.reset(self._token)
        started = list(self.started)
        names = {span.context.span_id: span.name for span in started}
        return tuple(_read(span, names) for span in started)


@functools.cache
def _patch() -> None:
    """Watch the SDK's spans themselves: a processor would miss those of a provider that is not the global one."""
    from opentelemetry import trace
    from opentelemetry.sdk import trace as sdk

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(sdk.TracerProvider())
    start = sdk.Span.start

    def start_watched(span: Any, *args: Any, **kwargs: Any) -> None:
        start(span, *args, **kwargs)
        if watch := _WATCHING.get():
            watch.started.append(span)

    sdk.Span.start = start_watched  # type: ignore[method-assign, assignment]


def _read(span: Any, names: dict[int, str]) -> Span:
    parent = names.get(span.parent.span_id, "") if span.parent else ""
    return Span(span.name, jsonable(dict(span.attributes)), span.status.status_code.name.lower(), parent)
