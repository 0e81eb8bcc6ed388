"""Which tape the running code belongs to. `@aes.tool` imports this in production, so it stays light."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from aes.capture.tape import Tape
    from aes.core.exchange import Channel


class Track(Struct, frozen=True):
    """Where calls go: a tape, and whose calls they are."""

    tape: "Tape"
    channel: "Channel"


TRACK: ContextVar[Track | None] = ContextVar("aes_track")
"""Unset outside trials, and None inside a call that is already being recorded."""
_fallback: list[Track] = []


def current() -> Track | None:
    """Where a call made now belongs. None means that aes leaves it alone."""
    return TRACK.get(_fallback[-1] if _fallback else None)


class on:
    """Send the calls made inside to this track, or let them pass untouched."""

    __slots__ = ("_token", "_track")

    def __init__(self, track: Track | None) -> None:
        self._track = track

    def __enter__(self) -> None:
        self._token = TRACK.set(self._track)

    def __exit__(self, *error: object) -> None:
        TRACK.reset(self._token)


@contextmanager
def by_default(track: Track) -> Iterator[None]:
    """Catch the calls of threads that belong to no trial. Only for a process that aes owns."""
    _fallback.append(track)
    try:
        yield
    finally:
        _fallback.remove(track)
