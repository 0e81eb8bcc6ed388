"""Threads for users' blocking code.

The standard pools join their threads at exit and cannot give one up, so one hung agent would hang the
run. These are daemons, and one that is still busy when its time is up is left behind.
"""

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

_idle: list["Worker"] = []


class Worker:
    """One thread, held for a whole trial, as objects such as SQLite connections require."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy = False
        thread = threading.Thread(target=self._serve, name="aes-worker", daemon=True)
        contextvars.Context().run(thread.start)

    @classmethod
    def borrow(cls) -> "Worker":
        try:
            return _idle.pop()
        except IndexError:
            return cls()

    def release(self) -> None:
        if not self._busy:
            _idle.append(self)

    async def run(self, function: Callable[[], Any]) -> Any:
        """Call the function on this thread, in the caller's context."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
        context = contextvars.copy_context()

        def settle(value: Any, error: BaseException | None) -> None:
            if not done.done():
                done.set_result((value, error))

        def job() -> None:
            value, error = None, None
            try:
                value = context.run(function)
            except BaseException as raised:
                error = raised
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
                loop.call_soon_threadsafe(settle, value, error)

        self._busy = True
        self._jobs.put(job)
        value, error = await done
        self._busy = False
        if error is not None:
            raise error
        return value

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


def is_async(function: Any) -> bool:
    """Whether calling this only starts work for the event loop."""
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if is_async(function):
        value = function(*args, **kwargs)
    else:
        worker = Worker.borrow()
        try:
            value = await worker.run(lambda: function(*args, **kwargs))
        finally:
            worker.release()
    return await value if inspect.isawaitable(value) else value
