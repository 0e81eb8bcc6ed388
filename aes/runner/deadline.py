"""A trial's time limit, and the watchdog that keeps it even when an async agent blocks the event loop."""

import asyncio
import signal
import sys
import threading
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path
from typing import Any

from aes.capture.tape import Tape
from aes.core.debugger import TERMINAL
from aes.core.errors import Abort
from aes.core.imports import project_line
from aes.core.unwinding import past_handlers

STOPPING = threading.Event()
"""The process was told to stop, so no agent may keep the loop from doing that."""
_TICK = 0.05
_INTERRUPT = getattr(signal, "SIGUSR2", None)
_GRACE = 3.0
"""Seconds for an agent that is cancelled to clean up, before it is left behind."""
_LEAST_TO_CLOSE = 10.0
_WORTH_A_WARNING = 0.25


class Deadline:
    """Only the agent's own time counts against it."""

    def __init__(self, seconds: float, tape: Tape, watchdog: "Watchdog") -> None:
        self.seconds = seconds
        self.expired = False
        self._tape = tape
        self._watchdog = watchdog
        self._used = 0.0
        self._blocked = 0.0
        """Seconds for which this trial itself held up the event loop. They excuse only the others."""
        self._zero: float | None = None
        self._is_closing = False

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work in a task of its own, until it calls `end`, the time is up, or it goes on after a miss."""
        loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = asyncio.Future(loop=loop)
        task = self._task = asyncio.Task(work, loop=loop)
        self._watchdog.add(task, self)
        try:
            await self._over
        finally:
            if not task.done():
                self._tape.stop()
                task.cancel()
                await asyncio.wait([task], timeout=_GRACE)
        if task.done() and not task.cancelled():
            task.result()

    def end(self) -> None:
        """The last thing that the work does."""
        self._watchdog.remove(self._task)
        self._wake()

    def __enter__(self) -> None:
        """The clock runs inside a `with` block."""
        self._zero = self._clock() - self._used

    def __exit__(self, *error: object) -> None:
        assert self._zero is not None
        self._used = self._clock() - self._zero
        self._zero = None
        self.expired = self.expired or self._used > self.seconds

    def start_closing(self) -> None:
        """An agent has its time again to close."""
        self._is_closing = True
        self._zero = self._clock() + max(_LEAST_TO_CLOSE - self.seconds, 0)

    def stop_clock(self) -> None:
        """What follows is aes's own work."""
        self._zero = None

    def check(self) -> None:
        """Called on the event loop, several times a second."""
        if self._task.done():  # Cancelled before it began.
            self.end()
        elif self._zero is not None and self._tape.must_stop and not self._is_closing:
            self._wake()
        elif self._zero is not None and self._clock() - self._zero > self.seconds:
            self.expired = True
            self._wake()

    def note_blocking(self, seconds: float, place: str) -> bool:
        """Is told for how long, and where, its task blocked. True asks for the task to be interrupted."""
        self._blocked += seconds
        if self._blocked > _WORTH_A_WARNING:
            self._tape.warn(
                f"An async agent blocks the event loop at {place}, so other cases wait, and their latency includes "
                "that. Await an async call there, or make the agent a plain `def`."
            )
        return self._blocked > self.seconds or (self._tape.must_stop and not self._is_closing)

    def _clock(self) -> float:
        if not self._watchdog.keeps_time:
            return 0.0
        return TERMINAL.clock() - self._tape.waited - self._watchdog.stalled + self._blocked

    def _wake(self) -> None:
        if not self._over.done():
            self._over.set_result(None)


class Watchdog:
    """`may_interrupt` lets it use a signal to stop a task that blocks the loop past its deadline.

    Without `keeps_time`, no trial's time runs. Time at a debugger's prompt never counts.
    """

    def __init__(self, root: Path, *, may_interrupt: bool, keeps_time: bool = True) -> None:
        self.keeps_time = keeps_time
        self.stalled = 0.0
        """Seconds in all for which the loop stood still. They count against no other trial's deadline."""
        self._may_interrupt = may_interrupt
        self._root = root
        self._deadlines: dict[Any, Deadline] = {}
        """For each task that holds a conversation."""
        self._doomed: Any = None
        self._ticking: asyncio.AbstractEventLoop | None = None

    def add(self, task: asyncio.Task[None], deadline: Deadline) -> None:
        """One timer serves all trials: setting one for each would cost more than a quick agent does."""
        self._deadlines[task] = deadline
        if self._ticking is not (loop := task.get_loop()):
            self._ticking = loop
            loop.call_later(_TICK, self._tick, loop, context=Context())

    def remove(self, task: asyncio.Task[None]) -> None:
        self._deadlines.pop(task, None)

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        for deadline in list(self._deadlines.values()):
            deadline.check()
        if self._deadlines:
            loop.call_later(_TICK, self._tick, loop)
        else:
            self._ticking = None

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        if self._may_interrupt and _INTERRUPT:
            signal.signal(_INTERRUPT, self._interrupt)
        arguments = (asyncio.get_running_loop(), threading.get_ident(), stop)
        Context().run(threading.Thread(target=self._watch, args=arguments, name="aes-watchdog", daemon=True).start)
        try:
            yield
        finally:
            stop.set()

    def _watch(self, loop: asyncio.AbstractEventLoop, thread: int, stop: threading.Event) -> None:
        answered = threading.Event()
        since = TERMINAL.clock()
        answered.set()
        while not stop.wait(_TICK):
            task = asyncio.current_task(loop)
            now = TERMINAL.clock()
            if answered.is_set():
                answered.clear()
                loop.call_soon_threadsafe(answered.set)
            elif task and self.keeps_time and not TERMINAL.is_at_prompt:
                self.stalled += now - since
                deadline = self._deadlines.get(task)
                place = self._place(thread)
                overdue = deadline and place and (deadline.note_blocking(now - since, place) or STOPPING.is_set())
                if overdue and self._may_interrupt and _INTERRUPT:
                    self._doomed = task
                    signal.pthread_kill(thread, _INTERRUPT)
            since = now

    def _interrupt(self, number: int, frame: object) -> None:
        if self._doomed is asyncio.current_task():
            raise past_handlers(Abort("the trial's time is up"))

    def _place(self, thread: int) -> str:
        """The project's innermost line. Empty while a library is imported, which happens only once."""
        frames = [
            (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._current_frames()[thread])
        ]
        if any(name.startswith("<frozen importlib") for name, _ in frames):
            return ""
        return next(filter(None, (project_line(name, line, self._root) for name, line in frames)), "")
