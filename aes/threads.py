"""Threads for users' blocking code.

The standard pools join their threads at exit and cannot give one up, so one hung agent would hang the
run. These are daemons, and one that is still busy when its time is up is left behind.

Passing the interpreter between threads costs more than a quick agent does. So jobs are handed over, and
results handed back, in batches, and one thread runs them all unless a job makes it wait.
"""

import asyncio
import contextlib
import contextvars
import inspect
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

Job = Callable[[], None]
Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]
"""Who waits for a job, and what the job returned or raised."""


def _start(target: Callable[[], None]) -> None:
    contextvars.Context().run(threading.Thread(target=target, name="aes-worker", daemon=True).start)


class _Pool:
    """While any job or outcome waits, one thread is on its way to it. So neither ever waits for a job to end."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._idle: list[threading.Lock] = []
        self._summoned = False
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if not self._summoned:
            self._summon()

    def _summon(self) -> None:
        with self._lock:
            if self._summoned:
                return
            self._summoned = True
            bell = self._idle.pop() if self._idle else None
        if bell:
            bell.release()
        else:
            _start(self._serve)

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._summoned = False
            _hand_back()
            while job := self._next(bell):
                if not self._summoned and (self._jobs or _finished):
                    self._summon()
                job()
            _hand_back()
            bell.acquire()

    def _next(self, bell: threading.Lock) -> Job | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._idle.append(bell)
            return None


_pool = _Pool()
_finished: deque[Outcome] = deque()
if hasattr(os, "register_at_fork"):  # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def _hand_back() -> None:
    batches: dict[asyncio.AbstractEventLoop, list[Outcome]] = {}
    with contextlib.suppress(IndexError):  # Another thread took the last one.
        while _finished:
            outcome = _finished.popleft()
            batches.setdefault(outcome[0].get_loop(), []).append(outcome)
    for loop, batch in batches.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
            loop.call_soon_threadsafe(_settle, batch, context=contextvars.Context())


def _settle(batch: list[Outcome]) -> None:
    for done, value, error in batch:
        if not done.done():
            done.set_result((value, error))


async def run(function: Callable[[], Any], submit: Callable[[Job], None] = _pool.submit) -> Any:
    """Call the function on another thread, in the caller's context."""
    done: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.Future(loop=asyncio.get_running_loop())
    context = contextvars.copy_context()

    def job() -> None:
        try:
            _finished.append((done, context.run(function), None))
        except BaseException as raised:
            _finished.append((done, None, raised))

    submit(job)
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
            _hand_back()

    _pool.submit(serve)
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
