"""Watching the running trials: their time, and an async agent that would stall them all by blocking the loop."""

import asyncio
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path
from typing import Any, Protocol

from aes.replay.current import Abort

STOPPING = threading.Event()
"""The process was told to stop, so no agent may keep the loop from doing that."""
_TICK = 0.05
_INTERRUPT = getattr(signal, "SIGUSR2", None)


class Watched(Protocol):
    def check(self) -> None:
        """Called on the event loop, several times a second."""

    def note_blocking(self, seconds: float, place: str) -> bool:
        """Is told for how long, and where, its task blocked. True asks for the task to be interrupted."""


class Watchdog:
    def __init__(self, root: Path) -> None:
        self.stalled = 0.0
        """Seconds in all for which the loop stood still. They count against no other trial's deadline."""
        self.may_interrupt = False
        self._root = root
        self.watched: dict[Any, Watched] = {}
        """For each task that holds a conversation."""
        self._doomed: Any = None
        self._ticking: asyncio.AbstractEventLoop | None = None

    def add(self, task: asyncio.Task[None], watched: Watched) -> None:
        """One timer serves all trials: setting one for each would cost more than a quick agent does."""
        self.watched[task] = watched
        if self._ticking is not (loop := task.get_loop()):
            self._ticking = loop
            loop.call_later(_TICK, self._tick, loop, context=Context())

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        for watched in list(self.watched.values()):
            watched.check()
        if self.watched:
            loop.call_later(_TICK, self._tick, loop)
        else:
            self._ticking = None

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        if self.may_interrupt and _INTERRUPT:
            signal.signal(_INTERRUPT, self._interrupt)
        arguments = (asyncio.get_running_loop(), threading.get_ident(), stop)
        Context().run(threading.Thread(target=self._watch, args=arguments, name="aes-watchdog", daemon=True).start)
        try:
            yield
        finally:
            stop.set()

    def _watch(self, loop: asyncio.AbstractEventLoop, thread: int, stop: threading.Event) -> None:
        answered, since = threading.Event(), time.monotonic()
        answered.set()
        while not stop.wait(_TICK):
            task, now = asyncio.current_task(loop), time.monotonic()
            if answered.is_set():
                answered.clear()
                loop.call_soon_threadsafe(answered.set)
            elif task:
                self.stalled += now - since
                watched, place = self.watched.get(task), self._place(thread)
                overdue = watched and place and (watched.note_blocking(now - since, place) or STOPPING.is_set())
                if overdue and self.may_interrupt and _INTERRUPT:
                    self._doomed = task
                    signal.pthread_kill(thread, _INTERRUPT)
            since = now

    def _interrupt(self, number: int, frame: object) -> None:
        if self._doomed is asyncio.current_task():
            raise Abort("the trial's time is up")

    def _place(self, thread: int) -> str:
        """The project's innermost line. Empty while a library is imported, which happens only once."""
        frames = [
            (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._current_frames()[thread])
        ]
        if any(name.startswith("<frozen importlib") for name, _ in frames):
            return ""
        own = Path(__file__).parents[2]
        for name, line in frames:
            path = Path(name)
            if path.is_relative_to(self._root) and "site-packages" not in path.parts and not path.is_relative_to(own):
                return f"{path.relative_to(self._root).as_posix()}:{line}"
        return ""
