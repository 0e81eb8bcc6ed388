"""Showing on standard error how far a slow command has got.

One thread does that for the whole process, so work that counts nothing, or blocks the event loop, shows too. A terminal
gets one line, which any other output removes. A pipe gets a line now and then.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

QUIET_SECONDS = 2.0
THREAD_NAME = "aes-progress"
"""The thread takes no lock that others use, so a fork loses nothing with it."""
_ended = threading.Event()


@dataclass(eq=False)
class Step:
    title: str
    total: int
    done: int = 0
    not_passed: int = 0

    def advance(self, status: str = "passed") -> None:
        self.done += 1
        self.not_passed += status not in ("passed", "skipped")

    def __str__(self) -> str:
        failures = f", {self.not_passed:,} not passed" if self.not_passed else ""
        total = f" of {self.total:,}" if self.done <= self.total else ""  # A search's total is an estimate.
        return f"{self.title}: {self.done:,}{total}{failures}"


_steps: list[Step] = []
_shown: list[str] = []
"""The line that is on the terminal, if any."""


@contextlib.contextmanager
def progress(total: int, title: str) -> Iterator[Callable[..., None]]:
    """Count a step of so many items, and yield its `advance`. Of steps inside each other, the outermost shows."""
    _steps.append(step := Step(title, total))
    try:
        yield step.advance
    finally:
        _steps.remove(step)


def show_progress() -> None:
    """Begin to show progress, in a process of aes's own."""
    if is_terminal := os.isatty(2):
        for stream in (sys.stdout.buffer, sys.stderr.buffer):
            stream.write = functools.partial(_write_over, stream.write)  # type: ignore[method-assign]
    threading.Thread(target=_report, args=(is_terminal,), name=THREAD_NAME, daemon=True).start()
    atexit.register(end_progress)


def end_progress() -> None:
    """Show no more, since the command has ended or waits for a person."""
    _ended.set()
    _write_over(len, b"")


def _report(is_terminal: bool) -> None:
    started, pause = monotonic(), QUIET_SECONDS
    while not _ended.wait(pause):
        step = next((step for step in _steps[:] if step.total), "Working")
        line = f"{step} ({monotonic() - started:.0f} s)"
        with contextlib.suppress(OSError):
            # On a terminal, the line is cut and not wrapped, and the cursor goes back to its start.
            os.write(2, (f"\x1b[?7l{line}\x1b[K\x1b[?7h\r" if is_terminal else f"{line}\n").encode())
        _shown[:] = [line] if is_terminal else []
        pause = 0.2 if is_terminal else 10


def _write_over(write: Callable[[Any], int], data: Any) -> int:
    with contextlib.suppress(IndexError, OSError):
        _shown.pop()
        os.write(2, b"\x1b[K")
    return write(data)
