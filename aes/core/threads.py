"""Threads for users' blocking code.

The standard pools join their threads at exit and cannot give one up, so one hung agent would hang the
run. These are daemons, and one that is still busy when its time is up is left behind.

Passing the interpreter between threads costs more than a quick agent does. So one thread works through
the jobs and hands their results back together, unless that keeps any of them waiting. In a replay, which
times nothing, they may wait a little longer while the process is busy: that saves a tenth of its CPU time.
"""

import asyncio
import contextlib
import inspect
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, copy_context
from typing import Any

Job = Callable[[], None]
Outcome = tuple[Any, BaseException | None]
"""What a function returned or raised. It travels as a future's result, since a future refuses some exceptions."""

_PATIENCE = 0.002
"""The seconds for which a job may wait behind others."""
_LOAD_SPAN = 0.025
"""The seconds over which the load is taken. Over fewer, the process's CPU clock is too coarse."""
_BUSY = 0.7


class _Load:
    def __init__(self) -> None:
        self._wall = time.monotonic()
        self._cpu = time.process_time()
        self._was_busy = False

    def is_busy(self) -> bool:
        """Whether the process has lately been computing all the while, so that more threads would not help it."""
        wall = time.monotonic()
        if wall - self._wall >= _LOAD_SPAN:
            cpu = time.process_time()
            self._was_busy = cpu - self._cpu > _BUSY * (wall - self._wall)
            self._wall = wall
            self._cpu = cpu
        return self._was_busy


class _Pool:
    """Whatever a thread does, no job and no outcome waits longer than it takes a timer to call `_hurry`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: deque[Job] = deque()
        self._finished: deque[tuple[asyncio.Future[Outcome], Outcome]] = deque()
        self._timers: dict[asyncio.AbstractEventLoop, asyncio.TimerHandle] = {}
        self._lock = threading.Lock()
        self._awake = 0
        self._waking = 0
        """Of the threads that are awake, those that have yet to get the interpreter."""
        self._sleeping: list[threading.Lock] = []
        """For each idle thread, the lock that wakes it when released."""
        self._load = _Load()
        self._longest_wait = 0.0

    def allow_waiting(self, seconds: float) -> None:
        self._longest_wait = seconds

    def submit(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        self._jobs.append(job)
        starts_a_batch = loop not in self._timers
        if starts_a_batch:
            self._set_timer(loop, time.monotonic() + self._longest_wait)
        with self._lock:
            needs_a_thread = starts_a_batch or not self._awake
        if needs_a_thread:
            self._add_thread()

    def finish(self, waiter: asyncio.Future[Outcome], outcome: Outcome) -> None:
        """Keep an outcome for the next `hand_back`."""
        self._finished.append((waiter, outcome))

    def hand_back(self) -> None:
        batches: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Outcome], Outcome]]] = {}
        with self._lock:
            while self._finished:
                waiter, outcome = self._finished.popleft()
                batches.setdefault(waiter.get_loop(), []).append((waiter, outcome))
        for loop, batch in batches.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
                loop.call_soon_threadsafe(self._settle, loop, batch, context=Context())

    def _settle(self, loop: asyncio.AbstractEventLoop, batch: list[tuple[asyncio.Future[Outcome], Outcome]]) -> None:
        if loop in self._timers and not self._jobs and not self._finished:
            self._timers.pop(loop).cancel()
        for waiter, outcome in batch:
            if not waiter.done():
                waiter.set_result(outcome)

    def _set_timer(self, loop: asyncio.AbstractEventLoop, latest: float) -> None:
        """While the process is busy, the batch is left alone until the time `latest`."""
        if time.monotonic() + _LOAD_SPAN <= latest and self._load.is_busy():
            self._timers[loop] = loop.call_later(_LOAD_SPAN, self._set_timer, loop, latest, context=Context())
        else:
            self._timers[loop] = loop.call_later(_PATIENCE, self._hurry, loop, context=Context())

    def _hurry(self, loop: asyncio.AbstractEventLoop) -> None:
        """Patience has run out: each job that still waits gets a thread of its own."""
        del self._timers[loop]
        if self._waking and self._jobs:  # It was the loop that kept them waiting, and more threads would not help.
            self._timers[loop] = loop.call_later(_PATIENCE, self._hurry, loop, context=Context())
        else:
            for _ in range(len(self._jobs)):
                self._add_thread()
        self.hand_back()

    def _add_thread(self) -> None:
        with self._lock:
            self._awake += 1
            self._waking += 1
            sleeper = self._sleeping.pop() if self._sleeping else None
        if sleeper:
            sleeper.release()
        else:
            thread = threading.Thread(target=self._serve, name="aes-worker", daemon=True)
            Context().run(thread.start)  # The thread outlives the trial that needed it, and must not belong to it.

    def _serve(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            with self._lock:
                self._waking -= 1
            while job := self._next_job(alarm):
                job()
            self.hand_back()
            alarm.acquire()

    def _next_job(self, alarm: threading.Lock) -> Job | None:
        """None where there is none, and then the calling thread counts as asleep."""
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._awake -= 1
            self._sleeping.append(alarm)
            return None


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=_pool.reset)


def allow_waiting(seconds: float) -> None:
    """Let jobs that only compute wait this long for each other. Not for a run that measures their latency."""
    _pool.allow_waiting(seconds)


async def run(function: Callable[[], Any], submit: Callable[[Job], None] | None = None) -> Any:
    """Call the function on another thread, in the caller's context. Cancelling this does not stop the function."""
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[Outcome] = loop.create_future()
    context = copy_context()

    def job() -> None:
        try:
            _pool.finish(waiter, (context.run(function), None))
        except BaseException as raised:
            _pool.finish(waiter, (None, raised))

    if submit:
        submit(job)
    else:
        _pool.submit(job, loop)
    value, error = await waiter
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
    return await call_with(None, function, *args, **kwargs)


async def call_with(
    submit: Callable[[Job], None] | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """As `call`, with the `submit` that `run` takes."""
    value = function(*args, **kwargs) if is_async(function) else await run(lambda: function(*args, **kwargs), submit)
    return await value if inspect.isawaitable(value) else value


async def to_its_end(cleaning: Coroutine[Any, Any, None]) -> None:
    """Await a teardown, which goes on even if Ctrl-C comes meanwhile."""
    task = asyncio.ensure_future(cleaning)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
