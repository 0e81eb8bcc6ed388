"""What the tapes of one session know of each other."""

from typing import Generic, TypeVar

from aes.core.result import Key

T = TypeVar("T")
"""A tape."""


class TapeGroup(Generic[T]):
    """The tapes of one session: the project-wide one, and those of the trials that are running."""

    def __init__(self) -> None:
        self._shared: T | None = None
        self._running: set[T] = set()
        self._late_calls: dict[Key, str] = {}

    @property
    def shared(self) -> T | None:
        return self._shared

    @property
    def running(self) -> list[T]:
        return list(self._running)

    @property
    def late_calls(self) -> dict[Key, str]:
        """For each case whose threads called after it had ended, the first such call."""
        return dict(self._late_calls)

    def share(self, tape: T) -> None:
        self._shared = tape

    def add(self, tape: T) -> None:
        self._running.add(tape)

    def remove(self, tape: T) -> None:
        self._running.discard(tape)

    def note_late_call(self, key: Key, what: str) -> None:
        self._late_calls.setdefault(key, what)
