"""Noticing the processes that a trial starts, and giving each a route through the proxy.

A program gets its route as variables, added to whatever environment its starter chose. A copy of aes, as in a fork or
a process pool, gets a `ParentAddress`. A process works for the trial that started it. A pool's worker works for the
trial that gave it the job at hand, however many trials share the pool.

`patches` lists the `wrap_` functions. The proxy is imported only when a process starts.
"""

import atexit
import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from aes.capture import patches
from aes.capture.current import (
    MARKED_CALL,
    OWN_PROCESSES,
    TAPE_CONTEXT,
    Function,
    TapeContext,
    around,
    assigned,
    current,
    in_project,
    in_trials,
    use_tape,
    use_tape_by_default,
)
from aes.capture.kernel.owners import OWNERS
from aes.capture.offered_tools import WATCH
from aes.capture.parent import ParentAddress, ParentLink
from aes.capture.tape import Tape
from aes.capture.threads import call_in_worker, in_trial
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.problem import Problem, ProblemKind
from aes.core.text import Variables
from aes.recording.lookup import Rules

if TYPE_CHECKING:
    from aes.capture.routes import Route

_PASSES_ON = (
    "subprocess.",
    "asyncio.",
    "os.",
    "multiprocessing.",
    "aes.capture.",
    "aes.agents.python.",
    "aes.core.threads.",
)
"""Modules that start a process only because their caller asks."""
_NOT_THE_AGENT = ("aes.", "platform.", "uuid.", "ctypes.")
"""Modules whose processes are their own. The standard library asks programs such as `uname` about the machine."""
_is_child = False
"""Whether a trial started this process, so that `exec` does no harm."""
_until_exit = contextlib.ExitStack()
_started: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _process_context() -> TapeContext | None:
    """Return the current tape, or inside a marked tool, the one for that tool's processes."""
    call = MARKED_CALL.get()
    return current() or (call.context_for_processes() if call else None)


def _context_for_new_process() -> TapeContext | None:
    """Return where the calls of a process that starts now belong. None where aes leaves it alone.

    Raises `Abort` in a trial that has missed and ended, so that no loop starts its program again and again.
    """
    context = _process_context()
    if context is None or _is_started_for_itself():
        return None
    if context.tape.closed and context.tape.is_stale:
        raise context.tape.refuse_late("a process")
    return context


def _is_started_for_itself() -> bool:
    """Whether aes or the standard library starts the process, and not the agent."""
    frame = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__")) != "asyncio.events":  # The bottom of a task's stack.
        if not f"{module}.".startswith(_PASSES_ON):
            return f"{module}.".startswith(_NOT_THE_AGENT)
        frame = frame.f_back
    return False


_for_trials = functools.partial(in_trials, find_context=_context_for_new_process)


# Programs


def _start_program(
    context: TapeContext, environment: Any, start: Callable[[Variables], int]
) -> tuple[int, "Route | None"]:
    """Call `start` with the whole environment, for the process's id. Only aes's first process has routes."""
    from aes.capture import proxy

    chosen = os.environ if environment is None else environment
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in chosen.items()}
    # One way to start a process may call another, and the process must get only one route.
    with assigned({TAPE_CONTEXT: None, MARKED_CALL: None}):
        if isinstance(context.tape.policy, ParentLink):
            return start(given | context.tape.policy.variables_for(given)), None
        route = proxy.open_route(context, given)
        route.pid = start(given | route.variables())
    return route.pid, route


@around
def wrap_popen(real: Any, process: Any, /, *args: Any, **kwargs: Any) -> None:
    """Start a program. The kernel's guard is told of each, so that it knows which ones native code started."""
    OWNERS.starting.add(id(process))
    try:
        if context := _context_for_new_process():
            _popen_with_route(context, real, process, *args, **kwargs)
        else:
            real(process, *args, **kwargs)
        OWNERS.started[process.pid] = (kwargs.get("env") or {}).get("AES_PROXY", "")
        if in_project():
            OWN_PROCESSES.add(process.pid)
    finally:
        OWNERS.starting.discard(id(process))


def _popen_with_route(context: TapeContext, real: Any, process: Any, /, *args: Any, **kwargs: Any) -> None:
    bound = inspect.signature(real).bind(process, *args, **kwargs)

    def start(environment: Variables) -> int:
        bound.arguments["env"] = environment
        real(*bound.args, **bound.kwargs)
        return int(process.pid)

    _, route = _start_program(context, bound.arguments.get("env"), start)
    if route and process.stdin:
        process.stdin._aes_route = route
        # A pipe that is dropped must still close at once, or its process waits for ever.
        process.stdin.write = functools.partial(_write_to_pipe, weakref.ref(process.stdin))


def _write_to_pipe(reference: Callable[[], Any], data: Any) -> Any:
    pipe = reference()
    _note_writer(pipe)
    return type(pipe).write(pipe, data)


@around
def wrap_transport_write(real: Any, transport: Any, data: Any) -> Any:
    """Note which trial writes to an asyncio pipe, which is written through its descriptor and not its file."""
    _note_writer(transport.get_extra_info("pipe"))
    return real(transport, data)


def _note_writer(pipe: Any) -> None:
    """Tell a process's route which trial writes to its standard input, since another trial may have started it."""
    if hasattr(pipe, "_aes_route") and (context := _process_context()):
        pipe._aes_route.note_writer(context.tape)


@_for_trials
def wrap_system(context: TapeContext, real: Any, /, command: Any) -> int:
    import subprocess

    code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
    if sys.platform == "win32":
        return code
    return code << 8 if code >= 0 else -code  # As `wait` reports it.


@_for_trials
def wrap_spawn(context: TapeContext, real: Any, path: Any, argv: Any, env: Any, /, **options: Any) -> int:
    return _start_program(context, env, lambda environment: real(path, argv, environment, **options))[0]


def wrap_exec(real: Any, module: Any) -> Any:
    """Wrap `os.exec*` to give the program a route in a fork, and to refuse it in aes's own process.

    There it would end the run, perhaps with exit code 0.
    """
    with_environment = module.execve  # Still the real one: the table has it after `execv`.

    def execute(path: Any, argv: Any, *rest: Any, **named: Any) -> Any:
        context = current()
        if _is_in_trial() and not _is_child:
            reason = "the agent called os.exec, which would put another program in aes's place. Use subprocess.run."
            if context:
                context.tape.report(Problem(ProblemKind.HARNESS, reason))
            raise AesError(reason)
        if context is None:
            return real(path, argv, *rest, **named)
        chosen = rest[0] if rest else named.get("env")
        return _start_program(context, chosen, lambda environment: with_environment(path, argv, environment))

    return execute


def _is_in_trial() -> bool:
    """Whether this code runs in a trial, or in a thread whose calls go on the shared tape."""
    return current() is not None or in_trial()


def _note_child(*, is_child: bool) -> None:
    global _is_child
    _is_child |= is_child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _note_child(is_child=_is_in_trial()))


# Copies of aes


def _address_of(context: TapeContext, *, for_jobs: bool = False) -> tuple[ParentAddress, "Route | None"]:
    """Return how another process reaches this tape. A process that is itself a child passes its own address on."""
    from aes.capture import proxy

    tape = context.tape
    if isinstance(tape.policy, ParentLink):
        return tape.policy.address, None
    route = proxy.route_for_jobs(context) if for_jobs else proxy.open_route(context)
    given = tuple(watch.given) if (watch := WATCH.get()) else ()
    return ParentAddress(
        route.port, route.token, tape.rules.settings, context.replays, context.serves_tools, given
    ), route


def _link_to(address: ParentAddress) -> TapeContext:
    """In another process: return a tape that passes everything on to the trial's own."""
    patches.install()
    _note_child(is_child=True)
    return TapeContext(Tape(Rules(address.settings), ParentLink(address)), Channel.AGENT)


def _send_calls_to(address: ParentAddress) -> None:
    """In a new process: send every call of every thread to the parent."""
    context = _link_to(address)
    TAPE_CONTEXT.set(context)
    MARKED_CALL.set(None)
    _until_exit.enter_context(use_tape_by_default(context))


@_for_trials
def wrap_fork(context: TapeContext, real: Any) -> Any:
    address, route = _address_of(context)
    result = real()
    pid = result[0] if isinstance(result, tuple) else result
    if not pid:
        _send_calls_to(address)
    elif route:
        route.pid = pid
    return result


class _ChildSetup(Struct):
    """An object that is pickled with a spawned process. Unpickling it there calls `_send_calls_to`."""

    context: TapeContext
    route: "Route | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        address, self.route = _address_of(self.context)
        return _send_calls_to, (address,)


@_for_trials
def wrap_process_start(context: TapeContext, real: Any, process: Any) -> None:
    setup = _ChildSetup(context)
    # It comes first, as unpickling the target imports the user's module, which may make calls.
    process.__dict__ = {"_aes_introduction": setup, **vars(process)}
    try:
        real(process)
    finally:
        del process._aes_introduction
    if setup.route:
        setup.route.pid = process.pid
    _started.add(process)
    atexit.unregister(_kill_started)
    atexit.register(_kill_started, os.getpid())  # Exit functions run last first, so this comes before the wait.


def _kill_started(owner: int) -> None:
    """Kill the workers of any pool that the agent never shut down, since `multiprocessing` waits for them at exit."""
    for process in list(_started) if os.getpid() == owner else ():
        with contextlib.suppress(ValueError):  # It has been closed.
            process.kill()


@around
def wrap_pool_method(real: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a process pool's method, so that the job in its first argument sends its calls to this trial."""
    from multiprocessing.pool import ThreadPool

    context = _context_for_new_process()
    is_in_marked_tool = TAPE_CONTEXT.get(False) is None
    if isinstance(pool, ThreadPool) or not (context or is_in_marked_tool):
        return real(pool, *args, **kwargs)
    address = _address_of(context, for_jobs=True)[0] if context else None
    function = args[0] if args else kwargs.pop("func")
    return real(pool, functools.partial(_run_job, address, function), *args[1:], **kwargs)


def _run_job(address: ParentAddress | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """In a pool's worker: call a function for the trial at this address, or with no tape."""
    with use_tape(_link_to(address) if address else None):
        return call_in_worker(function, *args, **kwargs)
