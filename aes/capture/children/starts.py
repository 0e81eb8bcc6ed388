"""Programs that a trial starts, with `subprocess`, asyncio, `os.system`, `posix_spawn` or `exec`.

Each gets a route of its own, added to whatever environment its starter chose. The proxy is imported only then.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from aes.capture.children import pipes
from aes.capture.current import TAPE_CONTEXT, TapeContext, current, use_tape
from aes.capture.marks import MARKED_CALL, track_for_processes
from aes.core.errors import AesError
from aes.core.problem import Problem, ProblemKind

if TYPE_CHECKING:
    from aes.capture.proxy.route import Route

_PASSES_ON = (
    *("subprocess", "asyncio", "os", "multiprocessing"),
    *("aes.capture", "aes.agents.python", "aes.core.threads"),
)
"""Modules that start a process only because their caller asks."""
_NOT_THE_AGENT = ("aes", "platform", "uuid", "ctypes")
"""Modules whose processes are their own. The standard library asks programs such as `uname` about the machine."""
_is_a_fork = False


def starters_track() -> TapeContext | None:
    """Where the calls of a process that starts now belong. None where aes leaves it alone.

    Raises `Abort` in a trial that has missed and ended, so that no loop starts its program again and again.
    """
    track = track_for_processes()
    if track is None or _is_started_for_itself():
        return None
    if track.tape.closed and track.tape.is_stale:
        raise track.tape.refuse_late("a process")
    return track


def _is_started_for_itself() -> bool:
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module == "asyncio.events":  # The bottom of a task's stack.
            return False
        if not _is_among(module, _PASSES_ON):
            return _is_among(module, _NOT_THE_AGENT)
        frame = frame.f_back
    return False


def _is_among(module: str, names: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in names)


def _start(
    track: TapeContext, environment: Mapping[Any, Any] | None, start: Callable[[dict[str, str]], int]
) -> tuple[int, "Route | None"]:
    """`start` takes the whole environment, and returns the id of the process. Only aes's own process has routes."""
    from aes.capture import proxy
    from aes.capture.parent import ParentLink

    chosen = os.environ if environment is None else environment
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in chosen.items()}
    with _left_alone():
        if isinstance(track.tape.policy, ParentLink):
            return start(given | track.tape.policy.variables_for(given)), None
        route = proxy.open_route(track, given)
        pid = start(given | proxy.variables_for(route))
    route.started(pid)
    return pid, route


@contextlib.contextmanager
def _left_alone() -> Iterator[None]:
    """One way to start a process may call another, and the process must get only one route."""
    call = MARKED_CALL.set(None)
    try:
        with use_tape(None):
            yield
    finally:
        MARKED_CALL.reset(call)


def wrap_popen(real: Any, module: Any) -> Any:
    signature = inspect.signature(real)

    @functools.wraps(real)
    def __init__(process: Any, *args: Any, **kwargs: Any) -> None:
        track = starters_track()
        if track is None:
            real(process, *args, **kwargs)
            return
        bound = signature.bind(process, *args, **kwargs)

        def start(environment: dict[str, str]) -> int:
            bound.arguments["env"] = environment
            real(*bound.args, **bound.kwargs)
            return int(process.pid)

        _, route = _start(track, bound.arguments.get("env"), start)
        if route and process.stdin:
            pipes.watch(process.stdin, route)

    return __init__


def wrap_system(real: Callable[[Any], int], module: Any) -> Any:
    @functools.wraps(real)
    def system(command: Any) -> int:
        if starters_track() is None:
            return real(command)
        import subprocess

        code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
        if sys.platform == "win32":
            return code
        return code << 8 if code >= 0 else -code  # As `wait` reports it.

    return system


def wrap_spawn(real: Callable[..., int], module: Any) -> Any:
    @functools.wraps(real)
    def spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        track = starters_track()
        if track is None:
            return real(path, argv, env, **options)
        pid, _ = _start(track, env, lambda environment: real(path, argv, environment, **options))
        return pid

    return spawn


def wrap_exec(real: Any, module: Any) -> Any:
    """In a fork, `exec` starts a program. In aes's own process it would end the run, perhaps with exit code 0."""
    with_environment = module.execve  # Still the real one: the table has it after `execv`.

    @functools.wraps(real)
    def execute(path: Any, argv: Any, *rest: Any, **named: Any) -> Any:
        track = current()
        if _is_in_trial() and not _is_a_fork:
            reason = "the agent called os.exec, which would put another program in aes's place. Use subprocess.run."
            if track:
                track.tape.report(Problem(ProblemKind.HARNESS, reason))
            raise AesError(reason)
        if track is None:
            return real(path, argv, *rest, **named)
        chosen = rest[0] if rest else named.get("env")
        return _start(track, chosen, lambda environment: with_environment(path, argv, environment))

    return execute


def _is_in_trial() -> bool:
    """Also inside a marked tool, where no tape is current."""
    return current() is not None or TAPE_CONTEXT in copy_context()


def _note_fork() -> None:
    if _is_in_trial():
        may_be_replaced()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def may_be_replaced() -> None:
    """This process is a child of a trial, so `exec` is no harm."""
    global _is_a_fork
    _is_a_fork = True
