"""Back-off that costs no real time. A trial's first sleep after a broken reply moves its clocks on instead.

Every other sleep is real, as it may be a poll or a heartbeat. So is the time of an event loop, which trials share.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any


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
        if not self._sleeps_due or not seconds > 0:
            return False
        self._sleeps_due -= 1
        self.seconds += seconds
        return True


BACK_OFF: ContextVar[BackOff | None] = ContextVar("aes_back_off", default=None)


def _left_of(seconds: float) -> float:
    back_off = BACK_OFF.get()
    return 0 if back_off and back_off.skips(seconds) else seconds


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
        back_off = BACK_OFF.get()
        return self._real() + back_off.seconds if back_off else self._real()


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
