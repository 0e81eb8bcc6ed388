"""Capturing what an agent prints, to keep it with its trial and out of aes's own output."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TextIO

from msgspec import Struct

from aes.core.debugger import TERMINAL
from aes.core.text import clip

MOST_CHARACTERS = 100_000


class Printed(Struct):
    """What one trial has printed."""

    pieces: list[str]
    size: int = 0

    def add(self, text: str) -> None:
        if self.size < MOST_CHARACTERS:
            self.pieces.append(text)
        self.size += len(text)

    def text(self) -> str:
        return clip("".join(self.pieces), MOST_CHARACTERS - 1)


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
        if TERMINAL.is_in_use:
            self._real.write(text)
        return len(text)


@contextmanager
def captured() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Capture output. What belongs to no trial, such as a child process's, goes to standard error.

    Yields a function whose context turns the capture off, for aes's own output.
    """
    stdout = sys.stdout
    stderr = sys.stderr
    real = os.dup(1)
    routed: Any = _Routed(stderr)

    def switch(*, on: bool) -> None:
        with suppress(OSError):
            stdout.flush()
        os.dup2(2 if on else real, 1)
        sys.stdout, sys.stderr = (routed, routed) if on else (stdout, stderr)

    @contextmanager
    def aside() -> Iterator[None]:
        switch(on=False)
        yield
        switch(on=True)

    switch(on=True)
    try:
        yield aside
    finally:
        switch(on=False)
        os.close(real)
