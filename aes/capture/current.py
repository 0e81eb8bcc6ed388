"""Which tape the running code belongs to. `@aes.tool` imports this in production, so it stays light."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from aes.capture.tape import Tape
    from aes.core.exchange import Channel


class TapeContext(Struct, frozen=True):
    """Where calls go: a tape, and whose calls they are."""

    tape: "Tape"
    channel: "Channel"


TAPE_CONTEXT: ContextVar[TapeContext | None] = ContextVar("aes_track")
"""Unset outside trials, and None inside a call that is already being recorded."""
_fallback: list[TapeContext] = []


def current() -> TapeContext | None:
    """Where a call made now belongs. None means that aes leaves it alone."""
    return TAPE_CONTEXT.get(_fallback[-1] if _fallback else None)


class use_tape:
    """Send the calls made inside to this track, or let them pass untouched."""

    __slots__ = ("_token", "_track")

    def __init__(self, track: TapeContext | None) -> None:
        self._track = track

    def __enter__(self) -> None:
        self._token = TAPE_CONTEXT.set(self._track)

    def __exit__(self, *error: object) -> None:
        TAPE_CONTEXT.reset(self._token)


@contextmanager
def use_tape_by_default(track: TapeContext) -> Iterator[None]:
    """Catch the calls of threads that belong to no trial. Only for a process that aes owns."""
    _fallback.append(track)
    try:
        yield
    finally:
        _fallback.remove(track)
