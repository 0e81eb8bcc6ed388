"""A trial's time limit, and the watchdog that enforces it even while the user's code holds the main thread."""

import asyncio
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.capture.current import assigned
from aes.capture.tape import Tape
from aes.core.debugger import TERMINAL
from aes.core.errors import Abort
from aes.core.imports import project_line
from aes.core.signals import STOPPING
from aes.core.threads import IS_OVERDUE, MAIN_THREAD, MainJob
from aes.core.unwinding import reraised_if_swallowed

_TICK = 0.05
_GRACE = 3.0
"""Seconds for an agent that is stopped to clean up."""
_LONGEST_UNSTOPPABLE = 30.0
"""Seconds after which aes gives up on native code that does not return to Python."""
_LEAST_TO_CLOSE = 10.0
_WORTH_A_WARNING = 0.25


class Deadline(Struct):
    """One trial's time limit. Its clock runs only inside a `with` block, so only the agent's own time counts."""

    seconds: float
    _tape: Tape
    _watchdog: "Watchdog"
    expired: bool = False
    _used: float = 0.0
    _blocked: float = 0.0
    """Seconds for which this trial held up the event loop. They are not counted against other trials."""
    _zero: float | None = None
    _is_closing: bool = False
    _over: asyncio.Future[None] | None = None

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work in a task of its own, until it ends, the time is up, or it goes on after a miss."""
        with assigned({IS_OVERDUE: self._must_be_interrupted}):
            task = asyncio.create_task(work)
        self._over = over = task.get_loop().create_future()
        self._watchdog.add(task, self)
        try:
            await over
        finally:
            if not task.done():
                self._tape.stop()
                task.cancel()
                await asyncio.wait([task], timeout=_GRACE)
        if task.done() and not task.cancelled():
            task.result()

    def __enter__(self) -> None:
        self._zero = self._clock() - self._used

    def __exit__(self, *error: object) -> None:
        assert self._zero is not None
        self._used = self._clock() - self._zero
        self._zero = None
        self.expired = self.expired or self._used > self.seconds

    def start_closing(self) -> None:
        """Give the agent its whole time again, to close."""
        self._is_closing = True
        self._zero = self._clock() + max(_LEAST_TO_CLOSE - self.seconds, 0)

    def stop_clock(self) -> None:
        self._zero = None

    def check(self) -> None:
        """End `watch` if the agent must stop. The watchdog calls this on the event loop, several times a second."""
        if self._goes_on_after_a_miss():
            self.end_watch()
        elif self._is_out_of_time():
            self.expired = True
            self.end_watch()

    def end_watch(self) -> None:
        if self._over and not self._over.done():
            self._over.set_result(None)

    def note_blocking(self, seconds: float, place: str) -> bool:
        """Count time for which an async agent blocks the event loop at this line. Say whether to interrupt it."""
        self._blocked += seconds
        if self._blocked > _WORTH_A_WARNING:
            self._tape.warn(
                f"An async agent blocks the event loop at {place}, so other cases wait, and their latency includes "
                "that. Await an async call there, or make the agent a plain `def`."
            )
        return self._blocked > self.seconds or self._goes_on_after_a_miss() or STOPPING.is_set()

    def _must_be_interrupted(self) -> bool:
        return self._is_out_of_time() or self._goes_on_after_a_miss() or STOPPING.is_set()

    def _is_out_of_time(self) -> bool:
        zero = self._zero  # Another thread may stop the clock meanwhile.
        return zero is not None and self._clock() - zero > self.seconds

    def _goes_on_after_a_miss(self) -> bool:
        return self._zero is not None and self._tape.must_stop and not self._is_closing

    def _clock(self) -> float:
        if not self._watchdog.keeps_time:
            return 0.0
        return time.monotonic() - self._tape.waited - self._watchdog.stalled + self._blocked


class Watchdog:
    """A thread that has the event loop check all deadlines, and watches for code that keeps it from doing so.

    With `may_interrupt`, it stops such code by a signal once its time is up. Without `keeps_time`, no trial's time
    runs. Time at a debugger's prompt never counts.
    """

    def __init__(self, root: Path, *, may_interrupt: bool, keeps_time: bool = True) -> None:
        self.keeps_time = keeps_time
        self.can_interrupt = may_interrupt and hasattr(signal, "SIGUSR2")
        self.stalled = 0.0
        """Seconds in all for which an async agent or a debugger held the loop. They count only against that agent."""
        self.before_exit: Callable[[], None] = lambda: None
        """Is called if native code holds the main thread for so long that the process must end."""
        self._root = root
        self._deadlines: dict[Any, Deadline] = {}
        """By the task that holds each conversation."""
        self._target: MainJob | asyncio.Task[Any] | None = None
        """What the signal is meant for. It may have ended by the time that the signal arrives."""

    def add(self, task: asyncio.Task[None], deadline: Deadline) -> None:
        """Watch a trial. A timer of its own would cost more than a quick agent does."""
        self._deadlines[task] = deadline
        task.add_done_callback(lambda ended: self._deadlines.pop(ended).end_watch())

    def _check_deadlines(self, answered: threading.Event) -> None:
        answered.set()
        for deadline in list(self._deadlines.values()):
            deadline.check()

    @contextmanager
    def running(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Watch the calling thread, which runs this loop."""
        stop = threading.Event()
        if self.can_interrupt:
            signal.signal(signal.SIGUSR2, self._on_interrupt)
        arguments = (loop, threading.get_ident(), stop)
        Context().run(threading.Thread(target=self._watch, args=arguments, name="aes-watchdog", daemon=True).start)
        try:
            yield
        finally:
            stop.set()

    def _watch(self, loop: asyncio.AbstractEventLoop, thread: int, stop: threading.Event) -> None:
        answered = threading.Event()
        answered.set()
        since = time.monotonic()
        while not stop.wait(_TICK):
            now = time.monotonic()
            if TERMINAL.is_at_prompt:
                self.stalled += now - since
            elif answered.is_set():
                answered.clear()
                loop.call_soon_threadsafe(self._check_deadlines, answered)
            elif job := MAIN_THREAD.running:
                self._check_job(job, now - since, thread)
            elif self.keeps_time and (task := asyncio.current_task(loop)):
                self._check_task(task, now - since, thread)
            since = now

    def _check_job(self, job: MainJob, seconds: float, thread: int) -> None:
        """Interrupt blocking code on the main thread once it is overdue, and again whenever its grace has passed."""
        if not job.is_overdue():
            return
        job.seconds_overdue += seconds
        # An import that is interrupted would begin again in the next trial, and use up that one's time too.
        may_import_on = job.seconds_overdue < _LONGEST_UNSTOPPABLE / 2 and _is_importing(thread)
        if job.seconds_overdue >= job.next_interrupt and (STOPPING.is_set() or not may_import_on):
            job.next_interrupt = job.seconds_overdue + _GRACE
            self._interrupt(job, thread)
        if job.seconds_overdue > _LONGEST_UNSTOPPABLE:
            print(
                f"The agent's time is up at {self._place(thread)}, in native code that aes cannot interrupt. So aes "
                "ends this process. Give that call a timeout, or set `concurrency = 2` to run the agent on a thread.",
                file=sys.__stderr__,
                flush=True,
            )
            try:
                self.before_exit()
            finally:  # This exits with 1.
                faulthandler.dump_traceback_later(_TICK, exit=True, file=os.open(os.devnull, os.O_WRONLY))
                time.sleep(_GRACE)

    def _check_task(self, task: asyncio.Task[Any], seconds: float, thread: int) -> None:
        """Interrupt an async agent that blocks the event loop past its deadline."""
        self.stalled += seconds
        deadline = self._deadlines.get(task)
        place = self._place(thread)
        if deadline and place and deadline.note_blocking(seconds, place):
            self._interrupt(task, thread)

    def _interrupt(self, target: MainJob | asyncio.Task[Any], thread: int) -> None:
        if self.can_interrupt:
            self._target = target
            signal.pthread_kill(thread, signal.SIGUSR2)

    def _on_interrupt(self, number: int, frame: object) -> None:
        target = self._target
        running = asyncio.current_task(target.get_loop()) if isinstance(target, asyncio.Task) else MAIN_THREAD.running
        if target is not None and target is running:
            raise reraised_if_swallowed(Abort("the trial's time is up"))

    def _place(self, thread: int) -> str:
        """Return the project's innermost line. It is empty while a library is imported, which happens only once."""
        frames = () if _is_importing(thread) else traceback.walk_stack(sys._current_frames()[thread])
        return next(
            filter(None, (project_line(each.f_code.co_filename, line, self._root) for each, line in frames)), ""
        )


def _is_importing(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames)
