"""Which tape the running code belongs to. `@aes.tool` imports this in production, so it stays light."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from aes.capture.tape import Tape
    from aes.core.exchange import Channel, Request
    from aes.core.problem import Problem
    from aes.core.transcript import ToolRun


class TapeContext(Struct, frozen=True):
    """Where calls go: a tape, and whose calls they are."""

    tape: "Tape"
    channel: "Channel"


TAPE_CONTEXT: ContextVar[TapeContext | None] = ContextVar("aes_tape_context")
"""Unset outside trials, and None inside a call that is already being recorded."""
_fallback: list[TapeContext] = []


def current() -> TapeContext | None:
    """Return where a call made now belongs. None means that aes leaves it alone."""
    return TAPE_CONTEXT.get(_fallback[-1] if _fallback else None)


class use_tape:
    """Send the calls made inside to this tape. With None, aes leaves them alone."""

    __slots__ = ("_context", "_token")

    def __init__(self, context: TapeContext | None) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._token = TAPE_CONTEXT.set(self._context)

    def __exit__(self, *error: object) -> None:
        TAPE_CONTEXT.reset(self._token)


@contextmanager
def use_tape_by_default(context: TapeContext) -> Iterator[None]:
    """Catch the calls of threads that belong to no trial. Only for a process that aes owns."""
    _fallback.append(context)
    try:
        yield
    finally:
        _fallback.remove(context)


@contextmanager
def assigned(values: Mapping[ContextVar[Any], Any]) -> Iterator[None]:
    """Give context variables these values, and their old ones back afterwards."""
    with ExitStack() as stack:
        for variable, value in values.items():
            stack.callback(variable.reset, variable.set(value))
        yield


class MarkedCall(Protocol):
    """A call of a marked tool that is really running. No tape is current inside it, so it takes a tape's reports."""

    heads: "dict[int, Request]"
    """For the network guard: the requests whose bodies may still follow, by their connections' ids."""

    def report(self, problem: "Problem") -> None: ...

    def note_tool_run(self, run: "ToolRun") -> None: ...

    def note_model_call(self, address: str, *, is_chat: bool) -> None: ...

    def context_for_processes(self) -> TapeContext | None: ...


MARKED_CALL: ContextVar[MarkedCall | None] = ContextVar("aes_marked_call", default=None)
