"""A trial's time limit, which only the agent's own time counts against."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from aes.replay.tape import Tape
from aes.runner.trial.watchdog import Watchdog

_GRACE = 3.0
"""Seconds for an agent that is cancelled to clean up, before it is left behind."""
_LEAST_TO_CLOSE = 10.0
_WORTH_A_WARNING = 0.25


class Deadline:
    def __init__(self, seconds: float, tape: Tape, watchdog: Watchdog) -> None:
        self.seconds = seconds
        self.expired = False
        self._tape, self._watchdog = tape, watchdog
        self._used = 0.0
        self._blocked = 0.0
        """Seconds for which this trial itself held up the event loop. They excuse only the others."""
        self._zero: float | None = None

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work in a task of its own, until it calls `end` or the time is up."""
        loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = asyncio.Future(loop=loop)
        task = self._task = asyncio.Task(work, loop=loop)
        self._watchdog.add(task, self)
        try:
            await self._over
        finally:
            if not task.done():
                self._tape.close()
                task.cancel()
                await asyncio.wait([task], timeout=_GRACE)
        if task.done() and not task.cancelled():
            task.result()

    def end(self) -> None:
        """The last thing that the work does."""
        self._watchdog.watched.pop(self._task, None)
        self._wake()

    def __enter__(self) -> None:
        """The clock runs inside a `with` block."""
        self._zero = self._clock() - self._used

    def __exit__(self, *error: object) -> None:
        assert self._zero is not None
        self._used, self._zero = self._clock() - self._zero, None
        self.expired = self.expired or self._used > self.seconds

    def start_closing(self) -> None:
        """An agent has its time again to close."""
        self._zero = self._clock() + max(_LEAST_TO_CLOSE - self.seconds, 0)

    def check(self) -> None:
        if self._task.done():  # Cancelled before it began.
            self.end()
        elif self._zero is not None and self._clock() - self._zero > self.seconds:
            self.expired = True
            self._wake()

    def note_blocking(self, seconds: float, place: str) -> bool:
        self._blocked += seconds
        if self._blocked > _WORTH_A_WARNING:
            self._tape.warn(
                f"An async agent blocks the event loop at {place}, so other cases wait, and their latency includes "
                "that. Await an async call there, or make the agent a plain `def`."
            )
        return self._blocked > self.seconds

    def _clock(self) -> float:
        return time.monotonic() - self._tape.waited - self._watchdog.stalled + self._blocked

    def _wake(self) -> None:
        if not self._over.done():
            self._over.set_result(None)
