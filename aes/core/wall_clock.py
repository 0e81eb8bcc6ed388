"""Gives each trial its own wall clock. Monotonic clocks are left alone.

time-machine sends every reading of the time, however its function was imported, to one method. aes replaces that
method with one that adds the current trial's offset.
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
_OFFSET: ContextVar[int] = ContextVar("aes_clock_offset", default=0)
"""In nanoseconds."""


class _ClockPatch:
    """Keeps time-machine running for as long as any trial needs it."""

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
            offset = _OFFSET.get()
            return real_time() + (offset if offset and not _caller_keeps_real_time() else 0)

        traveller.time_ns = time_ns  # type: ignore[method-assign]


_clock_patch = _ClockPatch()


@contextmanager
def starting_at(moment: datetime) -> Iterator[None]:
    """Run the wall clock from a moment, in this block and in the tasks and threads that it starts."""
    with _clock_patch:
        token = _OFFSET.set(int(moment.timestamp() * 10**9) - time.time_ns())
        try:
            yield
        finally:
            _OFFSET.reset(token)


def advance(seconds: float) -> None:
    """Move the calling task's or thread's clock forward. Call this inside `starting_at`."""
    _OFFSET.set(_OFFSET.get() + int(seconds * 10**9))


def in_trial_time(moment: datetime) -> datetime:
    """Return what the current trial's clock shows at a real moment."""
    return moment + timedelta(microseconds=_OFFSET.get() // 1000)


def _caller_keeps_real_time() -> bool:
    """Whether the code that reads the clock must see the real time. C code with no Python caller must."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") == "time_machine":
        frame = frame.f_back
    return frame is None or f"{frame.f_globals.get('__name__')}.".startswith(_PREFIXES)
