"""What an agent prints is kept with its trial, and out of aes's own output."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

from aes.data.text import clip

MOST_CHARACTERS = 100_000


class Printed:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def add(self, text: str) -> None:
        if self._size < MOST_CHARACTERS:
            self._pieces.append(text)
        self._size += len(text)

    def text(self) -> str:
        return clip("".join(self._pieces), MOST_CHARACTERS - 1)


PRINTED: ContextVar[Printed | None] = ContextVar("aes_printed", default=None)


class _Routed:
    def __init__(self, real: TextIO) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def write(self, text: str) -> int:
        if (printed := PRINTED.get()) is None:
            return self._real.write(text)
        printed.add(text)
        return len(text)


@contextmanager
def captured() -> Iterator[None]:
    """What no trial claims, such as a child process's output, goes to standard error."""
    routed: Any = _Routed(sys.stderr)
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(routed), redirect_stderr(routed):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)
