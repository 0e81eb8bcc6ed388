"""Skips an agent's back-off. A trial's first sleep after a broken reply advances its clocks, and takes no real time.

Every other sleep is real, as it may be a poll or a heartbeat. So is the time that aes and the event loop read.
Trials share that loop, so the agent's timers, such as that of `asyncio.timeout`, are fired early instead.
"""

import asyncio
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from datetime import datetime
from types import FrameType
from typing import Any

from aes.core import wall_clock

_ROUNDS_TO_CANCEL = 10
"""A timer's cancellation reaches the sleeper through a few tasks, each of which takes a round of the loop."""


class _Timer:
    """A timer that the agent has set, and that skipped time may bring forward."""

    def __init__(self, handle: asyncio.TimerHandle, fire: Callable[[], object], skipped_before: float) -> None:
        self.handle = handle
        self.fire = fire
        self.due = handle.when() + skipped_before
        """When it fires, by the trial's clock."""


class BackOff:
    """The time that one trial has skipped, and the sleeps that it may still skip."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._sleeps_due = 0
        self._timers: dict[asyncio.AbstractEventLoop, list[_Timer]] = {}

    def expect(self) -> None:
        """Note that a call has failed, so that one more sleep is skipped."""
        self._sleeps_due += 1

    def end(self) -> None:
        """Note that a call has succeeded, so that later sleeps are real."""
        self._sleeps_due = 0

    def skips(self, seconds: float) -> bool:
        if not self._sleeps_due or not 0 < seconds < math.inf:
            return False
        self._sleeps_due -= 1
        return True

    def advance(self, seconds: float) -> None:
        self.seconds += seconds
        wall_clock.advance(seconds)

    def watch(self, loop: asyncio.AbstractEventLoop, handle: asyncio.TimerHandle, fire: Callable[[], object]) -> None:
        self._timers[loop] = [*self._pending(loop), _Timer(handle, fire, self.seconds)]

    async def pass_time(self, seconds: float) -> None:
        """Skip a sleep, and fire each timer that falls within it. A timer may cancel the rest of the sleep."""
        loop = asyncio.get_running_loop()
        end = loop.time() + self.seconds + seconds
        for timer in sorted(self._pending(loop), key=lambda timer: timer.due):
            if timer.due <= end and _is_pending(timer.handle, loop):
                step = min(max(timer.due - loop.time() - self.seconds, 0), seconds)
                self.advance(step)
                seconds -= step
                timer.handle.cancel()
                timer.fire()
                for _ in range(_ROUNDS_TO_CANCEL):
                    await asyncio.sleep(0)
        self.advance(seconds)

    def _pending(self, loop: asyncio.AbstractEventLoop) -> list[_Timer]:
        return [timer for timer in self._timers.get(loop, ()) if _is_pending(timer.handle, loop)]


def _is_pending(handle: asyncio.TimerHandle, loop: asyncio.AbstractEventLoop) -> bool:
    return not handle.cancelled() and handle.when() > loop.time()


_BACK_OFF: ContextVar[BackOff | None] = ContextVar("aes_back_off", default=None)


@contextmanager
def skipping(back_off: BackOff) -> Iterator[None]:
    """Skip back-off in the trial that runs in this block."""
    token = _BACK_OFF.set(back_off)
    try:
        with wall_clock.starting_at(datetime.now()):
            yield
    finally:
        _BACK_OFF.reset(token)


def _is_agents_timer(frame: FrameType | None) -> bool:
    """Whether the agent or its libraries set a timer, other than to sleep."""
    while frame and frame.f_globals.get("__name__", "").startswith("asyncio."):
        if frame.f_code.co_name == "sleep":
            return False
        frame = frame.f_back
    return frame is not None and not frame.f_globals.get("__name__", "").startswith("aes.")


# These are objects, as a function would become a method in `class Limiter: clock = time.monotonic`.


class _Sleep:
    def __init__(self, real: Callable[[float], None]) -> None:
        self._real = real

    def __call__(self, seconds: float, /) -> None:
        back_off = _BACK_OFF.get()
        if back_off and back_off.skips(seconds):
            back_off.advance(seconds)
            seconds = 0
        self._real(seconds)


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
    """Replace the sleeps and clocks, for good. Call this before importing the agent, which may take them by name."""
    real_sleep = asyncio.sleep
    real_monotonic = time.monotonic
    real_call_at: Callable[..., asyncio.TimerHandle] = asyncio.BaseEventLoop.call_at

    @functools.wraps(real_sleep)
    async def sleep(delay: float, result: Any = None) -> Any:
        back_off = _BACK_OFF.get()
        if back_off and back_off.skips(delay):
            await back_off.pass_time(delay)
            delay = 0
        return await real_sleep(delay, result)

    def call_at(
        loop: asyncio.BaseEventLoop, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = real_call_at(loop, when, callback, *args, context=context)
        if (back_off := _BACK_OFF.get()) and _is_agents_timer(sys._getframe(1)):
            own_context = copy_context() if context is None else context
            back_off.watch(loop, handle, functools.partial(loop.call_soon, callback, *args, context=own_context))
        return handle

    replacements = [
        (asyncio, "sleep", sleep),
        (asyncio.BaseEventLoop, "time", lambda loop: real_monotonic()),
        (asyncio.BaseEventLoop, "call_at", call_at),
        (time, "sleep", _Sleep(time.sleep)),
        *((time, name, _Clock(getattr(time, name))) for name in ("monotonic", "perf_counter")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
