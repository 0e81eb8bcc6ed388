"""A trial's own wall clock. Monotonic clocks are left alone.

time-machine sends every reading of the time, however its function was imported, to one method. Here that method
answers by the trial that asks.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta

from aes.core.errors import AesError

_KEEPS_REAL_TIME = (
    *("aes", "logging", "filelock", "opentelemetry"),
    *("ssl", "urllib3", "cryptography", "OpenSSL"),
    *("botocore", "aiobotocore", "google.auth", "google.oauth2", "azure", "msal", "jwt", "jose", "oauthlib", "authlib"),
)
"""Modules that keep records, check certificates or sign requests."""
_PREFIXES = tuple(f"{name}." for name in _KEEPS_REAL_TIME)
_SHIFT: ContextVar[int] = ContextVar("aes_clock_shift", default=0)
"""In nanoseconds."""


class _Travel:
    """In force for as long as any trial needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trials = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._trials:
                self._start()
            self._trials += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._trials -= 1
            if not self._trials:
                self._stack.close()

    def _start(self) -> None:
        import time_machine

        try:
            traveller = self._stack.enter_context(time_machine.travel(time.time()))
        except RuntimeError as error:
            raise AesError(f'clock = "recorded" cannot be used here: {error}') from None
        real_time = time_machine.escape_hatch.time.time_ns

        def time_ns() -> int:
            shift = _SHIFT.get()
            return real_time() + (shift if shift and not _caller_keeps_real_time() else 0)

        traveller.time_ns = time_ns  # type: ignore[method-assign]


_travel = _Travel()


@contextmanager
def starting_at(moment: datetime) -> Iterator[None]:
    """Inside this, and in the tasks and threads that begin there, the wall clock runs on from the moment."""
    with _travel:
        token = _SHIFT.set(int(moment.timestamp() * 10**9) - time.time_ns())
        try:
            yield
        finally:
            _SHIFT.reset(token)


def move_on(seconds: float) -> None:
    """Inside `starting_at`, let time pass for the calling task or thread."""
    _SHIFT.set(_SHIFT.get() + int(seconds * 10**9))


def as_the_agent_reads(moment: datetime) -> datetime:
    """A real moment, by the clock of the current trial."""
    return moment + timedelta(microseconds=_SHIFT.get() // 1000)


def _caller_keeps_real_time() -> bool:
    """The time is read in C, perhaps with no Python code above."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") == "time_machine":
        frame = frame.f_back
    return frame is None or f"{frame.f_globals.get('__name__')}.".startswith(_PREFIXES)
