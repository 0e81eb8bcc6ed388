"""Threads for users' blocking code.

The standard pools join their threads at exit and cannot give one up, so one hung agent would hang the
run. These are daemons, and one that is still busy when its time is up is left behind.

Passing the interpreter between threads costs more than a quick agent does. So jobs are handed over, and
results handed back, in batches, and one thread runs them all unless that keeps them waiting.
"""

import asyncio
import contextlib
import inspect
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from typing import Any

Job = Callable[[], None]
Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]
"""Who waits for a job, and what the job returned or raised."""
_LEAST_PATIENCE = 0.002
_SPAN = 0.06
"""Seconds. Over a shorter time, the process's CPU clock is too coarse."""


class _Pool:
    """One thread works through the jobs. If any still waits when patience runs out, each gets a thread."""

    def __init__(self) -> None:
        self.finished: deque[Outcome] = deque()
        self.most_wait = 0.0
        self._patient = False
        self._jobs: deque[Job] = deque()
        self._threads = 0
        self._idle: list[threading.Lock] = []
        self._summoned = False
        self._hurried = False
        """While this holds and any job or outcome waits, one more thread is on its way."""
        self._lock = threading.Lock()
        self._timers: dict[asyncio.AbstractEventLoop, asyncio.TimerHandle] = {}
        self._judged = time.monotonic(), time.process_time(), False

    def submit(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        self._jobs.append(job)
        if first := loop not in self._timers:
            self._wait(loop, 0.0)
        if not self._summoned and ((first and not self._patient) or len(self._idle) == self._threads):
            self._summon()

    def hand_back(self) -> None:
        batches: dict[asyncio.AbstractEventLoop, list[Outcome]] = {}
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            while self.finished:
                outcome = self.finished.popleft()
                batches.setdefault(outcome[0].get_loop(), []).append(outcome)
        for loop, batch in batches.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
                loop.call_soon_threadsafe(self._settle, loop, batch, context=Context())

    def _settle(self, loop: asyncio.AbstractEventLoop, batch: list[Outcome]) -> None:
        if loop in self._timers and not (self._jobs or self.finished):
            self._timers.pop(loop).cancel()
        for done, value, error in batch:
            if not done.done():
                done.set_result((value, error))

    def _wait(self, loop: asyncio.AbstractEventLoop, waited: float) -> None:
        self._patient = waited < self.most_wait and self._is_busy()
        patience = _SPAN if self._patient else _LEAST_PATIENCE
        self._timers[loop] = loop.call_later(patience, self._hurry, loop, waited + patience, context=Context())

    def _hurry(self, loop: asyncio.AbstractEventLoop, waited: float) -> None:
        del self._timers[loop]
        if self._patient:
            self._wait(loop, waited)
            return
        with self._lock:
            waiting = self._hurried = bool(self._jobs or self.finished)
        if waiting:
            self._summon()

    def _is_busy(self) -> bool:
        """More threads would not help a process that is computing all the while."""
        wall, cpu, busy = self._judged
        if (passed := time.monotonic() - wall) >= _SPAN:
            busy = time.process_time() - cpu > 0.7 * passed
            self._judged = time.monotonic(), time.process_time(), busy
        return busy

    def _summon(self) -> None:
        with self._lock:
            if self._summoned:
                return
            self._summoned = True
            bell = self._idle.pop() if self._idle else None
            self._threads += bell is None
        if bell:
            bell.release()
        else:
            Context().run(threading.Thread(target=self._serve, name="aes-worker", daemon=True).start)

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._summoned = False
            self.hand_back()
            while job := self._next(bell):
                if self._hurried and (self._jobs or self.finished):
                    self._summon()
                job()
            self.hand_back()
            bell.acquire()

    def _next(self, bell: threading.Lock) -> Job | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._idle.append(bell)
            self._hurried = False
            return None


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def allow_waiting(seconds: float) -> None:
    """Let jobs that only compute wait this long for each other. Not for a run that measures their latency."""
    _pool.most_wait = seconds


async def run(function: Callable[[], Any], submit: Callable[[Job], None] | None = None) -> Any:
    """Call the function on another thread, in the caller's context."""
    done: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.Future(loop=asyncio.get_running_loop())
    context = copy_context()

    def job() -> None:
        try:
            _pool.finished.append((done, context.run(function), None))
        except BaseException as raised:
            _pool.finished.append((done, None, raised))

    if submit:
        submit(job)
    else:
        _pool.submit(job, done.get_loop())
    value, error = await done
    if error is not None:
        raise error
    return value


@contextlib.contextmanager
def one_thread() -> Iterator[Callable[[Job], None]]:
    """A `submit` for `run` that keeps to one thread, as objects such as SQLite connections require."""
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def serve() -> None:
        while job := jobs.get():
            job()
            _pool.hand_back()

    _pool.submit(serve, asyncio.get_running_loop())
    try:
        yield jobs.put
    finally:
        jobs.put(None)


def is_async(function: Any) -> bool:
    """Whether calling this only starts work for the event loop."""
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    value = function(*args, **kwargs) if is_async(function) else await run(lambda: function(*args, **kwargs))
    return await value if inspect.isawaitable(value) else value
