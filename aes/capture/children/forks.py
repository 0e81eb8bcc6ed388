"""Python processes that a trial starts: forks, `multiprocessing`, and process pools.

A process works for the trial that started it. A pool's worker works for the trial that gave it the job at hand,
however many trials share the pool.
"""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aes.capture import patches
from aes.capture.children.starts import may_be_replaced, starters_track
from aes.capture.current import TAPE_CONTEXT, TapeContext, current, use_tape, use_tape_by_default
from aes.capture.marks import MARKED_CALL
from aes.core.errors import Abort, Miss
from aes.core.exchange import Channel

if TYPE_CHECKING:
    from aes.capture.parent import ParentAddress
    from aes.capture.proxy.route import Route

_for_life = contextlib.ExitStack()
_started: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _address(track: TapeContext, *, for_job: bool = False) -> tuple["ParentAddress", "Route | None"]:
    """How another process reaches this track. A process that is itself a child passes its own address on."""
    from aes.capture import proxy
    from aes.capture.parent import ParentLink

    if isinstance(track.tape.policy, ParentLink):
        return track.tape.policy.address, None
    route = proxy.route_for_jobs(track) if for_job else proxy.open_route(track)
    return proxy.address_of(route), route


def _track_to(address: "ParentAddress") -> TapeContext:
    from aes.capture.parent import ParentLink
    from aes.capture.tape import Tape
    from aes.recording.lookup import Rules

    patches.install()
    may_be_replaced()
    return TapeContext(Tape(Rules(address.settings), ParentLink(address)), Channel.AGENT)


def _work_for(address: "ParentAddress") -> None:
    """In the new process: every call of every thread goes to the parent."""
    track = _track_to(address)
    TAPE_CONTEXT.set(track)
    MARKED_CALL.set(None)
    _for_life.enter_context(use_tape_by_default(track))


def wrap_fork(real: Any, module: Any) -> Any:
    @functools.wraps(real)
    def fork() -> Any:
        track = starters_track()
        if track is None:
            return real()
        address, route = _address(track)
        result = real()
        pid = result[0] if isinstance(result, tuple) else result
        if not pid:
            _work_for(address)
        elif route:
            route.started(pid)
        return result

    return fork


class _Introduction:
    """Travels with a process that starts from a new interpreter. Unpickling it there calls `_work_for`."""

    def __init__(self, track: TapeContext) -> None:
        self._track = track
        self.route: Route | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        address, self.route = _address(self._track)
        return _work_for, (address,)


def wrap_process_start(real: Any, module: Any) -> Any:
    @functools.wraps(real)
    def start(process: Any) -> None:
        track = starters_track()
        if track is None:
            real(process)
            return
        introduction = _Introduction(track)
        # It comes first, as unpickling the target imports the user's module, which may make calls.
        process.__dict__ = {"_aes_introduction": introduction, **vars(process)}
        try:
            real(process)
        finally:
            del process._aes_introduction
        _end_at_exit(process)
        if introduction.route:
            introduction.route.started(process.pid)

    return start


def _end_at_exit(process: Any) -> None:
    """A pool that the agent never shuts down would keep aes from exiting: `multiprocessing` waits for its workers."""
    atexit.unregister(_end_started)
    atexit.register(_end_started, os.getpid())  # Exit functions run last first, so this comes before that wait.
    _started.add(process)


def _end_started(owner: int) -> None:
    for process in list(_started) if os.getpid() == owner else ():
        with contextlib.suppress(ValueError):  # It has been closed.
            process.kill()


class _Job:
    """A function that takes its trial along to a pool's worker. With no address, aes leaves it alone."""

    def __init__(self, function: Callable[..., Any], address: "ParentAddress | None") -> None:
        self._function = function
        self._address = address

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with use_tape(_track_to(self._address) if self._address else None):
                return self._function(*args, **kwargs)
        except Abort as abort:  # It would end a worker that serves other trials too.
            raise Miss(*abort.args) from None


def wrap_pool_method(real: Any, module: Any) -> Any:
    """For a method of a pool, whose first argument is called in a worker."""
    threads_only = getattr(module, "ThreadPool", ())

    @functools.wraps(real)
    def method(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        track = starters_track()
        is_in_marked_tool = current() is None and TAPE_CONTEXT.get(False) is None
        if isinstance(pool, threads_only) or not (track or is_in_marked_tool):
            return real(pool, *args, **kwargs)
        address = _address(track, for_job=True)[0] if track else None
        function = args[0] if args else kwargs.pop("func")
        return real(pool, _Job(function, address), *args[1:], **kwargs)

    return method
