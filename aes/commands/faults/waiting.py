"""Back-off that costs no real time. A trial's first sleep after a broken reply moves its clocks on instead.

Every other sleep is real, as it may be a poll or a heartbeat. So is the time that aes and the event loop read.
"""

import asyncio
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from aes.runtime import wall_clock


class BackOff:
    """One trial's skipped time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._sleeps_due = 0

    def expect(self) -> None:
        """A call has failed, so a sleep may follow."""
        self._sleeps_due += 1

    def end(self) -> None:
        """A call has gone well."""
        self._sleeps_due = 0

    def skips(self, seconds: float) -> bool:
        if not self._sleeps_due or not 0 < seconds < math.inf:
            return False
        self._sleeps_due -= 1
        self.seconds += seconds
        return True


_BACK_OFF: ContextVar[BackOff | None] = ContextVar("aes_back_off", default=None)


@contextmanager
def skipping(back_off: BackOff) -> Iterator[None]:
    """Surrounds a trial."""
    token = _BACK_OFF.set(back_off)
    try:
        with wall_clock.starting_at(datetime.now()):
            yield
    finally:
        _BACK_OFF.reset(token)


def _left_of(seconds: float) -> float:
    back_off = _BACK_OFF.get()
    if not (back_off and back_off.skips(seconds)):
        return seconds
    wall_clock.move_on(seconds)
    return 0


# These are objects, as a function would become a method in `class Limiter: clock = time.monotonic`.


class _Sleep:
    def __init__(self, real: Callable[[float], None]) -> None:
        self._real = real

    def __call__(self, seconds: float, /) -> None:
        self._real(_left_of(seconds))


class _Clock:
    def __init__(self, real: Callable[[], float]) -> None:
        self._real = real

    def __call__(self) -> float:
        back_off = _BACK_OFF.get()
        if not (back_off and back_off.seconds) or sys._getframe(1).f_globals.get("__name__", "").startswith("aes."):
            return self._real()
        return self._real() + back_off.seconds


@functools.cache
def install() -> None:
    """Call it before the agent is imported, which may take these functions by name. It is never undone."""
    real_sleep = asyncio.sleep
    real_monotonic = time.monotonic

    @functools.wraps(real_sleep)
    async def sleep(delay: float, result: Any = None) -> Any:
        return await real_sleep(_left_of(delay), result)

    replacements = [
        (asyncio, "sleep", sleep),
        (asyncio.BaseEventLoop, "time", lambda loop: real_monotonic()),
        (time, "sleep", _Sleep(time.sleep)),
        *((time, name, _Clock(getattr(time, name))) for name in ("monotonic", "perf_counter")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
