"""Keeps the work of threads, pools and queues with the trial that it is done for.

A thread does not inherit context variables, so aes carries its own along: those whose names begin with `aes_`.
Another library's would change what the agent does. One that marks a running event loop is wrong in a new thread.

A job in a plain queue carries nothing. A worker's calls go on the tape of the trial that started it, so other trials
that give it jobs cannot see what was done for them. `QueueUsers` finds those trials.
"""

import functools
import sys
import traceback
import weakref
from contextvars import Context, copy_context
from typing import Any

from aes.capture.current import SERVED_QUEUES, TAPE_CONTEXT, Function, TapeContext, around, assigned, current, in_trials
from aes.capture.kernel.owners import call_for_current_tape
from aes.capture.tape import Tape
from aes.core.errors import Abort, Miss
from aes.core.imports import project_line, user_traceback
from aes.core.problem import Problem, ProblemKind
from aes.core.text import clip

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
"""Their jobs carry their trials along, so their queues need no watching."""


@around
def wrap_start(real: Any, thread: Any) -> None:
    if in_trial() and thread.ident is None:
        run = _with_trial(thread.run)
        context = current()
        unfinished = context.tape.group.unfinished if context else set()

        def run_in_trial() -> None:
            try:
                run()
            except Abort:
                pass  # The tape has the reason, and the report gives it.
            except Exception as error:
                if context and not context.tape.is_stale:
                    _report_crash(context, error, is_daemon=thread.daemon)
                raise
            finally:
                vars(thread).pop("run", None)  # A thread that is kept must not keep the tape.
                unfinished.discard(thread)

        thread.run = run_in_trial
        unfinished.add(thread)
    real(thread)


def _report_crash(context: TapeContext, error: Exception, *, is_daemon: bool) -> None:
    """Report that a trial's thread crashed. A library's own background thread, such as an exporter's, only warns."""
    tape = context.tape
    root = tape.rules.settings.root
    frames = traceback.walk_tb(error.__traceback__)
    is_the_projects = any(project_line(frame.f_code.co_filename, line, root) for frame, line in frames)
    if not context.is_agents or (is_daemon and (tape.closed or not is_the_projects)):
        tape.warn(f"A background thread ended with {type(error).__name__}.")
    elif tape.closed:
        tape.report_late(f"an error ({type(error).__name__})")
    else:
        message = f"a thread of the agent raised {type(error).__name__}: {clip(str(error), 500)}".removesuffix(": ")
        tape.report(Problem(ProblemKind.CRASH, message, traceback=user_traceback(error, root)))


@around
def wrap_submit(real: Any, pool: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not in_trial():
        return real(pool, function, *args, **kwargs)
    # Workers that start now will serve other trials too, so they must not inherit this one.
    future = Context().run(real, pool, _with_trial(function), *args, **kwargs)
    if context := current():
        context.tape.group.unfinished.add(future)
        Context().run(future.add_done_callback, context.tape.group.unfinished.discard)
    return future


def _defer(parameter: str, real: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method whose first argument, named `parameter`, is called later in a thread that trials share."""
    if in_trial():
        function = _with_trial(args[0] if args else kwargs.pop(parameter))
        args = (functools.partial(call_in_worker, function), *args[1:])
    return real(owner, *args, **kwargs)


wrap_add_done_callback = around(functools.partial(_defer, "fn"))
wrap_pool_method = around(functools.partial(_defer, "func"))


def call_in_worker(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and raise `Miss` in place of `Abort`, which would end a worker that serves other trials too."""
    try:
        return function(*args, **kwargs)
    except Abort as abort:
        raise Miss(*abort.args) from None


def in_trial() -> bool:
    """Whether this code runs in a trial. That includes a marked tool, where no tape is current."""
    return TAPE_CONTEXT in copy_context()


def _with_trial(function: Function) -> Function:
    """Return a function that runs with aes's context variables as they are now."""
    ours = {variable: value for variable, value in copy_context().items() if variable.name.startswith("aes_")}

    def call(*args: Any, **kwargs: Any) -> Any:
        with assigned(ours):
            return call_for_current_tape(function, *args, **kwargs)

    return call


class QueueUsers:
    """The trials that put jobs in one queue, and those that take them out."""

    def __init__(self) -> None:
        self._producers: weakref.WeakKeyDictionary[Tape, None] = weakref.WeakKeyDictionary()
        self._consumers: weakref.WeakKeyDictionary[Tape, None] = weakref.WeakKeyDictionary()

    def note_put(self, tape: Tape) -> None:
        self._producers[tape] = None

    def note_get(self, tape: Tape) -> None:
        self._consumers[tape] = None
        if self not in (served := SERVED_QUEUES.get()):
            SERVED_QUEUES.set(served | {self})

    def dependent_trials(self) -> list[Tape]:
        """Return the running trials that only put jobs in. One that also takes them is using the queue as a pool."""
        tapes = (reference() for reference in self._producers.keyrefs())
        return [tape for tape in tapes if tape and tape not in self._consumers and not tape.closed]


def subclass_simple_queue(real: Any, module: Any) -> type:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")
        return real() if caller in _POOLS else real.__new__(cls)

    return type(real.__name__, (real,), {"__new__": new, "__module__": module.__name__})


def _use_queue(note: Function, context: TapeContext, real: Any, queue: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Note that the trial uses a queue, and call the real method.

    This is a plain function even for a coroutine: `wait_for` runs that in a task whose context is lost.
    """
    state = vars(queue)
    note(state.get("_aes_users") or state.setdefault("_aes_users", QueueUsers()), context.tape)
    return real(queue, *args, **kwargs)


_CONNECTIONS = QueueUsers()


@in_trials
def wrap_accept(context: TapeContext, real: Any, listener: Any) -> Any:
    """Note that a server, like a queue's worker, does others' jobs. Under pytest it may then serve later tests."""
    SERVED_QUEUES.set(SERVED_QUEUES.get() | {_CONNECTIONS})
    return real(listener)


wrap_put = in_trials(functools.partial(_use_queue, QueueUsers.note_put))
wrap_get = in_trials(functools.partial(_use_queue, QueueUsers.note_get))
