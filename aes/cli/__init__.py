"""The command line: arguments in, exit code out."""

import atexit
import contextlib
import io
import os
import sys
from typing import NoReturn

from aes.cli.overview import OVERVIEW


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe has no encoding of its own, and a locale of plain ASCII is one that was never set.
            own = stream.isatty() and stream.encoding.lower() not in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding=stream.encoding if own else "utf-8", errors="backslashreplace")
    leave = _Exit()
    os._exit = leave.asked_by_user
    leave.code = _exit_code()
    # An agent's hung thread must not keep the process alive, so the wait for threads is skipped.
    atexit._run_exitfuncs()
    leave.now(leave.code)


class _Exit:
    """An agent that ends the process must not choose its exit code: 0 would be green."""

    def __init__(self) -> None:
        self.code: int | None = None
        self._real, self._pid = os._exit, os.getpid()

    def asked_by_user(self, status: int) -> NoReturn:
        if os.getpid() != self._pid:
            self._real(status)
        if self.code is None:
            os.write(2, b"The agent ended aes with os._exit. Raise an exception there, or run with --workers 2.\n")
        self.now(1 if self.code is None else self.code)

    def now(self, code: int) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self._real(code)


def _exit_code() -> int:
    if sys.argv[1:] in (["--help"], ["-h"]):
        with contextlib.suppress(BrokenPipeError):
            print(OVERVIEW)
        return 0
    from aes.cli.group import exit_code

    return exit_code()
