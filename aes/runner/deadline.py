"""A trial's time limit, which only the agent's own time counts against."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

_GRACE = 3.0
"""Seconds for an agent that is cancelled to clean up, before it is left behind."""


class Deadline:
    def __init__(self, seconds: float, excused: Callable[[], float]) -> None:
        self.seconds = seconds
        self.expired = False
        self.blocked = 0.0
        """Seconds for which this trial itself held up the event loop. They excuse only the others."""
        self._used = 0.0
        self._excused = excused
        self._loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()

    async def watch(self, work: Coroutine[Any, Any, None], on_stop: Callable[[], None]) -> None:
        """Run the work in a task of its own, until it ends or the time is up."""
        task = self._loop.create_task(work)
        task.add_done_callback(self._wake)
        try:
            await self._over
        finally:
            if not task.done():
                on_stop()
                task.cancel()
                await asyncio.wait([task], timeout=_GRACE)
        if task.done() and not task.cancelled():
            task.result()

    def __enter__(self) -> None:
        """The clock runs inside a `with` block."""
        self._zero = self._clock() - self._used
        self._alarm = self._loop.call_later(self.seconds - self._used, self._ring)

    def __exit__(self, *error: object) -> None:
        self._alarm.cancel()
        self._used = self._clock() - self._zero
        # An async agent that blocks the loop keeps the alarm from ringing.
        self.expired = self.expired or self._used > self.seconds

    def _clock(self) -> float:
        return time.monotonic() - self._excused() + self.blocked

    def _ring(self) -> None:
        if (left := self.seconds - (self._clock() - self._zero)) > 0:
            self._alarm = self._loop.call_later(left, self._ring)
        else:
            self.expired = True
            self._wake()

    def _wake(self, _: object = None) -> None:
        if not self._over.done():
            self._over.set_result(None)
