"""The command line: arguments in, exit code out.

`group.py` hands the arguments to the `command` of the module with the command's name. Those modules import the rest
of aes only when they run, which keeps `--help` quick.
"""

import atexit
import contextlib
import io
import os
import sys
from typing import NoReturn

from aes.cli.overview import OVERVIEW


def main() -> NoReturn:
    """Run the command in `sys.argv`, and end the process."""
    _settle_encodings()
    ending = _Ending()
    os._exit = ending.asked_by_user
    code = _exit_code()
    ending.decide(code)
    # An agent's hung thread must not keep the process alive, so the wait for threads is skipped. Python has no public
    # way to run the exit functions without that wait.
    atexit._run_exitfuncs()
    ending.now(code)


def _settle_encodings() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe has no encoding of its own, and a locale of plain ASCII is one that was never set.
            has_its_own = stream.isatty() and stream.encoding.lower() not in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding=stream.encoding if has_its_own else "utf-8", errors="backslashreplace")


class _Ending:
    """An agent that ends the process must not choose its exit code: 0 would be green."""

    def __init__(self) -> None:
        self._code: int | None = None
        self._real = os._exit
        self._pid = os.getpid()

    def decide(self, code: int) -> None:
        self._code = code

    def asked_by_user(self, status: int) -> NoReturn:
        if os.getpid() != self._pid:
            self._real(status)
        if self._code is None:
            os.write(2, b"The agent ended aes with os._exit. Raise an exception there, or run with --workers 2.\n")
        self.now(1 if self._code is None else self._code)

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
