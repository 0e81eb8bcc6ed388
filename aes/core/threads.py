"""Running users' blocking code from the event loop: on the main thread, or on threads of aes's own.

Inside `ON_MAIN_THREAD`, the loop is stopped while the code runs, so the code finds what a plain script would: objects
made at import, signals, and no running loop. The watchdog interrupts it when its time is up.

Elsewhere it runs on daemon threads, and one that is still busy when its time is up is left behind. The standard pools
cannot do that. Passing the interpreter between threads costs more than a quick agent does, so one thread works through
the jobs and hands their results back together. Another stands by, and takes over as soon as a job blocks.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextvars import Context, ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import Struct, field

from aes.core.imports import is_library
from aes.core.signals import STOPPING

T = TypeVar("T")
Job = Callable[[], None]
Outcome = tuple[Any, BaseException | None]
"""What a function returned or raised. It travels as a future's result, since a future refuses some exceptions."""

_Outcomes = dict["asyncio.Future[Outcome]", Outcome]
ON_MAIN_THREAD: ContextVar[bool] = ContextVar("on_main_thread", default=False)
"""Whether `run` uses the main thread. Set it only inside `MAIN_THREAD.complete`."""
IS_OVERDUE: ContextVar[Callable[[], bool]] = ContextVar("is_overdue", default=lambda: False)
"""Tells the watchdog's thread whether the time is up for code that `run` starts now."""
AROUND_JOBS: list[Callable[[Callable[[], Any]], Any]] = []
"""Each is given the function of every job, in the job's thread and context, and calls it."""


class MainJob(Struct):
    """A call that runs on the main thread, for a task that awaits it."""

    call: Callable[[], Any]
    waiter: "asyncio.Future[Outcome]"
    is_overdue: Callable[[], bool]
    seconds_overdue: float = 0.0
    next_interrupt: float = 0.0
    """The watchdog counts the first, and interrupts the job when it reaches the second."""


class _MainThread(Struct):
    """Runs an event loop, and stops it for each job."""

    running: MainJob | None = None
    waiting: deque[MainJob] = field(default_factory=deque)

    def complete(self, loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> T:
        """Run the loop until the work is done. Unlike `asyncio.run`, this waits for no other task."""
        task = asyncio.ensure_future(work, loop=loop)
        task.add_done_callback(lambda _: loop.stop())
        while not task.done():
            # A job may leave a loop of its own marked as running, as Playwright's sync API does, and need it again.
            users_loop = asyncio._get_running_loop()
            asyncio._set_running_loop(None)
            try:
                loop.run_forever()
            finally:
                asyncio._set_running_loop(users_loop)
            while self.waiting:
                self._run(self.waiting.popleft())
        return task.result()

    def _run(self, job: MainJob) -> None:
        process = os.getpid()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            self.running = job
            outcome: Outcome = (job.call(), None)
            self.running = None  # Inside the `try`, since the watchdog's signal may come until this is done.
        except BaseException as error:
            self.running = None
            if isinstance(error, KeyboardInterrupt) and STOPPING.is_set():
                raise
            outcome = (None, error)
        if os.getpid() != process:  # The job forked, and its child must not go on as a second aes.
            ended = outcome[1]
            os._exit(ended.code if isinstance(ended, SystemExit) and isinstance(ended.code, int) else 0)
        for number, handler in handlers.items():  # The job may have set its own, and aes must stay stoppable.
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        # An overdue job gives no outcome, like a thread that is left behind. Its task's own time limit then ends it.
        if not job.seconds_overdue:
            _settle({job.waiter: outcome})


MAIN_THREAD = _MainThread()


class _WorkerThreads:
    """A pool of daemon threads that grows so that one is always idle. So no job waits for another that blocks."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._finished: dict[asyncio.AbstractEventLoop, _Outcomes] = {}
        self._lock = threading.Lock()
        self._idle = 0

    def submit(self, job: Job) -> None:
        self._jobs.put(job)
        self._keep_one_idle()

    def finish(self, waiter: asyncio.Future[Outcome], outcome: Outcome) -> None:
        """Hand an outcome back to its loop. That is a job behind the waiting ones, so theirs may go with it."""
        loop = waiter.get_loop()
        with self._lock:
            if loop not in self._finished:
                self._jobs.put(functools.partial(self._hand_back, loop))
            self._finished.setdefault(loop, {})[waiter] = outcome

    def _hand_back(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            outcomes = self._finished.pop(loop)
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
            loop.call_soon_threadsafe(_settle, outcomes, context=Context())

    def _keep_one_idle(self, taken: int = 0) -> None:
        with self._lock:
            needs_a_thread = self._idle == taken
            self._idle += needs_a_thread - taken
        if needs_a_thread:  # It outlives the trial that needed it, and must not belong to it.
            Context().run(threading.Thread(target=self._serve, name="aes-worker", daemon=True).start)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            self._keep_one_idle(taken=1)
            job()
            del job  # An idle thread must not keep a trial in memory.
            with self._lock:
                self._idle += 1


def _settle(outcomes: _Outcomes) -> None:
    for waiter, outcome in outcomes.items():
        if not waiter.done():
            waiter.set_result(outcome)


_workers = _WorkerThreads()
if hasattr(os, "register_at_fork"):  # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=functools.partial(_WorkerThreads.__init__, _workers))


async def run(function: Callable[[], Any], submit: Callable[[Job], None] | None = None) -> Any:
    """Call a blocking function in the caller's context. Cancelling this does not stop the function.

    `submit` is from `one_thread`.
    """
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[Outcome] = loop.create_future()
    context = copy_context()
    for around in AROUND_JOBS:
        function = functools.partial(around, function)

    def job() -> None:
        try:
            _workers.finish(waiter, (context.run(function), None))
        except BaseException as raised:
            _workers.finish(waiter, (None, raised))

    if ON_MAIN_THREAD.get():
        context.run(ON_MAIN_THREAD.set, False)  # The function may run an event loop of its own.
        call = functools.partial(context.run, function)
        MAIN_THREAD.waiting.append(MainJob(call, waiter, IS_OVERDUE.get()))
        loop.stop()
    else:
        (submit or _workers.submit)(job)
    value, error = await waiter
    if error is not None:
        raise error
    return value


@contextlib.contextmanager
def one_thread() -> Iterator[Callable[[Job], None]]:
    """Yield a `submit` for `run` that keeps to one thread, as objects such as SQLite connections require."""
    jobs: SimpleQueue[Job | None] = SimpleQueue()

    def serve() -> None:
        while job := jobs.get():
            job()

    if not ON_MAIN_THREAD.get():
        _workers.submit(serve)
    try:
        yield jobs.put
    finally:
        jobs.put(None)


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """As `asyncio.timeout`, and it also holds for code that `run` puts on the main thread."""
    end = time.monotonic() + seconds
    outer = IS_OVERDUE.get()
    token = IS_OVERDUE.set(lambda: time.monotonic() > end or outer())
    try:
        async with asyncio.timeout(seconds) as limit:
            yield limit
    finally:
        IS_OVERDUE.reset(token)


def may_go_on(work: object, seconds: float) -> bool:
    """Whether to wait so long for a thread or a pool's job. Not for a daemon that is a library's own, or is idle."""
    if not (isinstance(work, threading.Thread) and work.daemon and work.ident):
        return True
    frames = [frame for frame, _ in traceback.walk_stack(top)] if (top := sys._current_frames().get(work.ident)) else []
    if frames and frames[0].f_globals.get("__name__") in ("threading", "selectors"):
        wait = frames[0].f_locals.get("timeout", 0)
        if wait is None or not 0 <= wait <= seconds:
            return False
    files = (frame.f_code.co_filename for frame in frames)
    return isinstance(work, threading.Timer) or not all(map(is_library, files))


def is_async(function: Any) -> bool:
    """Whether this is a coroutine function, an async generator function, or an object that is called as one."""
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
