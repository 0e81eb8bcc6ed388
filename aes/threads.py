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
Outcome = tuple[Any, BaseException | None]


def _start(target: Callable[[], None]) -> None:
    contextvars.Context().run(threading.Thread(target=target, name="aes-worker", daemon=True).start)


class _Pool:
    """While any job waits, one thread is on its way to it. So no job ever waits for another to end."""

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
            if self._summoned or not self._jobs:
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
            while job := self._next(bell):
                if not self._summoned:
                    self._summon()
                job()
            bell.acquire()

    def _next(self, bell: threading.Lock) -> Job | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._idle.append(bell)
            return None


_pool = _Pool()
_finished: dict[asyncio.AbstractEventLoop, list[tuple["asyncio.Future[Outcome]", Outcome]]] = {}
_handing_back = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def _settle(loop: asyncio.AbstractEventLoop) -> None:
    with _handing_back:
        batch = _finished.pop(loop)
    for done, outcome in batch:
        if not done.done():
            done.set_result(outcome)


async def run(function: Callable[[], Any], submit: Callable[[Job], None] = _pool.submit) -> Any:
    """Call the function on another thread, in the caller's context."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[Outcome] = loop.create_future()
    context = contextvars.copy_context()

    def job() -> None:
        try:
            outcome: Outcome = context.run(function), None
        except BaseException as raised:
            outcome = None, raised
        with _handing_back:
            batch = _finished.setdefault(loop, [])
            batch.append((done, outcome))
            first = len(batch) == 1
        if first:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
                loop.call_soon_threadsafe(_settle, loop, context=contextvars.Context())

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
