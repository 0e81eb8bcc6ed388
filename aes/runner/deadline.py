"""A trial's time limit, which only the agent's own time counts against."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

_GRACE = 3.0
"""Seconds for an agent that is cancelled to clean up, before it is left behind."""


class Deadline:
    def __init__(self, seconds: float, excused: Callable[[], float]) -> None:
        self.seconds = seconds
        self.expired = False
        self._used = 0.0
        self._excused = excused
        self._loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()

    async def watch(self, work: Coroutine[Any, Any, None], on_stop: Callable[[], None]) -> None:
        """Run the work in a task of its own, until it ends or the time is up."""
        task = self._loop.create_task(work)
        task.add_done_callback(lambda _: self._wake())
        try:
            await self._over
        finally:
            if not task.done():
                on_stop()
                task.cancel()
                await asyncio.wait([task], timeout=_GRACE)
        if task.done() and not task.cancelled():
            task.result()

    @contextmanager
    def running(self) -> Iterator[None]:
        started, excused = time.monotonic(), self._excused()

        def used() -> float:
            return self._used + time.monotonic() - started - (self._excused() - excused)

        def ring() -> None:
            nonlocal alarm
            if (left := self.seconds - used()) > 0:
                alarm = self._loop.call_later(left, ring)
            else:
                self.expired = True
                self._wake()

        alarm = self._loop.call_later(self.seconds - self._used, ring)
        try:
            yield
        finally:
            alarm.cancel()
            self._used = used()
            # An async agent that blocks the loop keeps the alarm from ringing.
            self.expired = self.expired or self._used > self.seconds

    def _wake(self) -> None:
        if not self._over.done():
            self._over.set_result(None)
