"""Python's debugger, in a process whose output is captured and whose trials run side by side against a clock.

A process has one terminal, so this state is the process's: one prompt is open at a time, and its time is counted.
"""

import contextlib
import inspect
import pdb
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, TextIO

from aes.core.progress import end_progress


class _Terminal:
    def __init__(self) -> None:
        self.output: TextIO = sys.stderr
        self.is_in_use = False
        """A person is debugging, and wants to see what the agent prints."""
        self._turn = threading.RLock()
        self._pause: tuple[float, float | None] = (0.0, None)
        """The seconds spent at earlier prompts, and when the open one began. Other threads read both at once."""

    @property
    def is_at_prompt(self) -> bool:
        return self._pause[1] is not None

    def clock(self) -> float:
        """A monotonic clock that stands still while a prompt is open."""
        earlier, opened = self._pause
        return (time.monotonic() if opened is None else opened) - earlier

    @contextlib.contextmanager
    def prompt(self) -> Iterator[None]:
        with self._turn:
            earlier, opened = self._pause
            if opened is not None:  # A debugger inside the debugger.
                yield
                return
            self.is_in_use = True
            end_progress()
            opened = time.monotonic()
            self._pause = (earlier, opened)
            try:
                yield
            finally:
                self._pause = (earlier + time.monotonic() - opened, None)

    @contextlib.contextmanager
    def attached(self, *, in_use: bool) -> Iterator[None]:
        """Inside, `breakpoint()` and `pdb.set_trace()` talk to what is now standard error, whatever replaces it."""
        self.output = sys.stderr
        self.is_in_use = in_use
        usual = pdb.set_trace
        pdb.set_trace = _set_trace
        try:
            yield
        finally:
            pdb.set_trace = usual


TERMINAL = _Terminal()


class _Debugger(pdb.Pdb):
    def __init__(self, introduction: str | None) -> None:
        super().__init__(stdin=sys.stdin, stdout=TERMINAL.output, nosigint=True)
        self._introduction = introduction

    def interaction(self, frame: Any, traceback: Any) -> None:
        with TERMINAL.prompt():
            if self._introduction:
                self.message(self._introduction)
                self._introduction = None
            super().interaction(frame, traceback)

    def do_quit(self, arg: str) -> bool | None:
        """End the whole run, as Ctrl-C does."""
        signal.raise_signal(signal.SIGINT)
        return super().do_quit(arg)

    do_q = do_quit
    do_exit = do_quit

    def do_EOF(self, arg: str) -> bool | None:
        """End only this trial, since nobody is there to type."""
        self.message("")
        return super().do_quit(arg)


def _set_trace(*, header: str | None = None, **newer_options: Any) -> None:
    own = inspect.currentframe()
    _Debugger(header).set_trace(own and own.f_back)


def examine(place: TracebackType | FrameType | None, introduction: str) -> None:
    """Open the debugger where an error was raised, or in a running frame. Return when the user goes on."""
    debugger = _Debugger(introduction)
    debugger.reset()
    if isinstance(place, FrameType):
        debugger.interaction(place, None)
    else:
        debugger.interaction(None, place)
