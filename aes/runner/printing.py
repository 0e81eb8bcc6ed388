"""Capturing what an agent prints, to keep it with its trial and out of aes's own output."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TextIO

from msgspec import Struct

from aes.core.debugger import TERMINAL

MOST_CHARACTERS = 100_000


PRINTED: ContextVar[io.StringIO | None] = ContextVar("aes_printed", default=None)
"""What the current trial has printed. Nothing is added once that is `MOST_CHARACTERS` long."""


class _Routed(Struct, eq=False, dict=True, weakref=True):
    _real: TextIO

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def write(self, text: str) -> int:
        printed = PRINTED.get()
        if printed and printed.tell() < MOST_CHARACTERS:
            printed.write(text)
        return self._real.write(text) if printed is None or TERMINAL.is_in_use else len(text)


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
