"""Noticing a worker that one trial started, and that other trials hand jobs to through a queue.

Its calls go on the tape of the trial that started it, so the others cannot see what was done for them. A trial
that also takes from the queue is no such customer: it borrows from a pool, and puts back.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from aes.capture.current import current
from aes.capture.tape import Tape

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
"""Their jobs take their trials along, so their queues need no watching."""


class _Users:
    """The trials that use one queue."""

    def __init__(self) -> None:
        self.putting: weakref.WeakKeyDictionary[Tape, None] = weakref.WeakKeyDictionary()
        self.taking: weakref.WeakKeyDictionary[Tape, None] = weakref.WeakKeyDictionary()

    def customers(self) -> list[Tape]:
        tapes = (reference() for reference in self.putting.keyrefs())
        return [tape for tape in tapes if tape and tape not in self.taking and not tape.closed]


_SERVED: ContextVar[frozenset[_Users]] = ContextVar("aes_queues_served", default=frozenset())
"""The queues from which the running thread or task has taken."""


def customers() -> set[Tape]:
    """The running trials for which the caller may be working, beside its own."""
    return {tape for users in _SERVED.get() for tape in users.customers()}


def patch(module: Any) -> None:
    """For `queue` and `asyncio.queues`."""
    _watch(module.Queue)


def patch_simple(module: Any) -> None:
    """`queue.SimpleQueue` is written in C, so a subclass takes its place."""
    real = module.SimpleQueue

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        maker = sys._getframe(1).f_globals.get("__name__")
        return real() if maker in _POOLS else real.__new__(cls)

    module.SimpleQueue = type(real.__name__, (real,), {"__new__": new, "__module__": module.__name__})
    _watch(module.SimpleQueue)


def _watch(queue_class: type) -> None:
    for name in ("put", "put_nowait"):
        setattr(queue_class, name, _noting(getattr(queue_class, name), _note_put))
    for name in ("get", "get_nowait"):
        setattr(queue_class, name, _noting(getattr(queue_class, name), _note_get))


def _note_put(users: _Users, tape: Tape) -> None:
    users.putting[tape] = None


def _note_get(users: _Users, tape: Tape) -> None:
    users.taking[tape] = None
    if users not in (served := _SERVED.get()):
        _SERVED.set(served | {users})


def _noting(real: Callable[..., Any], note: Callable[[_Users, Tape], None]) -> Callable[..., Any]:
    """A plain function even for a coroutine: `wait_for` runs that in another task, whose context is lost."""

    @functools.wraps(real)
    def method(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        if track := current():
            state = vars(queue)
            note(state.get("_aes_users") or state.setdefault("_aes_users", _Users()), track.tape)
        return real(queue, *args, **kwargs)

    return method
