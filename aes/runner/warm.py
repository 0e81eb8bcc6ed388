"""Starting worker processes: as forks of a warm parent where that is safe, and otherwise as new interpreters.

The warm parent has imported aes and the libraries that the last run used, and none of the project's own modules. A fork
must behave as a new interpreter would. So the parent takes only libraries whose import leaves no trace, and a fork
gives way to a new interpreter if the project would import one of them otherwise, or no longer imports it.
"""

import atexit
import builtins
import contextlib
import functools
import gc
import importlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from aes.capture import patches
from aes.capture.current import TapeContext, use_tape, use_tape_by_default
from aes.capture.policy import Replay
from aes.capture.tape import Tape
from aes.core import progress
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.files import scratch_folder, write_text
from aes.core.imports import IMPORTED, is_library, own
from aes.core.processes import end_group
from aes.core.text import Variables
from aes.recording.lookup import Rules
from aes.recording.take import Take
from aes.settings import Settings

_USED = "libraries.txt"
"""In `.aes/`: the libraries' modules that the last run imported, in order."""
_ASKED_FOR = "!"
"""In that list, it ends the name of a module that the project's own code imported as it was loaded."""
_UNFIT = "libraries-not-preloaded.txt"
"""In `.aes/`: the package at which the parent stops, since importing it left a trace."""
_ALL = "*"
_read_variables: dict[str, str | None] = {}
"""In the parent and its forks: the variables that libraries read as they were imported. `_ALL` is the list of names."""
_preloaded: set[str] = set()
_not_yet_imported: set[str] = set()
"""In a fork: the preloaded modules that the project's code imported last time, and has yet to import."""
_at_fork: list[object] = []
"""In a fork: the folders of `sys.path` and the filters of warnings with which the libraries were imported."""
_Environ: Any = type(os.environ)


class NeedsNewInterpreter(AesError):
    """A fork of the warm parent found that it differs from a new process, so that its results are not to be used."""


class _ForksEnviron(_Environ):  # type: ignore[misc]
    """A fork's variables. One that is set and then put back may have been meant for an import in between."""

    was_outdated = False

    def __setitem__(self, name: str, value: str) -> None:
        _ForksEnviron.was_outdated |= _read_variables.get(name, value) != value
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        _ForksEnviron.was_outdated |= _read_variables.get(name) is not None
        super().__delitem__(name)


class Launcher:
    """Starts workers in the folder, and with the variables, that this process had when the launcher was made.

    A worker runs the function that `entry` names. Its standard output is the descriptor `output`, or else a pipe.
    """

    def __init__(self, folder: Path, entry: str = "aes.runner.workers:serve", output: int | None = None) -> None:
        self._folder, self._entry, self._output = folder, entry, output
        self._environment = dict(os.environ)
        self._channel: socket.socket | None = None
        self._lock = threading.Lock()

    def start_parent(self, root: Path, *, by_forking: bool = False) -> None:
        """Start the warm parent, or have the one that runs catch up with the list of libraries.

        `by_forking` is quicker, but only for a process with none of the project in it. Linux alone has a parent:
        Windows cannot fork, and macOS's own libraries do not survive it.
        """
        with contextlib.suppress(OSError):  # The parent has given up.
            if sys.platform != "linux" or (self._channel and self._channel.send(b".")):
                return
        self._channel, theirs = socket.socketpair()
        with theirs:
            if not (by_forking and _has_one_thread()):
                streams = {"stdin": theirs, "stdout": self._output or 2}
                self._parent = self._start_python(f"{__name__}:serve_forks", {}, str(root), self._entry, **streams)
                pid = self._parent.pid
            elif not (pid := os.fork()):
                os.setsid()
                self._channel.close()
                os.dup2(theirs.fileno(), 0)
                os.dup2(2, 1)
                theirs.close()
                serve_forks(str(root), self._entry)
        self._parent_id = pid
        atexit.register(self.stop_parent)
        self._channel.send(b".")

    def stop_parent(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None
            end_group(self._parent_id)

    def start_worker(self, variables: Variables, *, may_fork: bool) -> "subprocess.Popen[bytes] | Fork":
        """Start a worker in a session of its own. `variables` are added to its environment."""
        if self._channel and may_fork and not variables:
            with self._lock, contextlib.suppress(OSError, ValueError):  # The parent has given up.
                return Fork(self._channel, self._output)
        return self._start_python(self._entry, variables, stdin=subprocess.PIPE, stdout=self._output or subprocess.PIPE)

    def _start_python(self, entry: str, variables: Variables, *args: str, **streams: Any) -> subprocess.Popen[bytes]:
        code = f"import gc, pkgutil, sys; gc.disable(); pkgutil.resolve_name({entry!r})(*sys.argv[1:])"
        env = {**self._environment, **variables}
        with use_tape(None):
            command = [sys.executable, "-P", "-c", code, *args]
            return subprocess.Popen(command, cwd=self._folder, env=env, start_new_session=True, **streams)


@functools.cache
def launcher() -> Launcher:
    """Return this process's launcher. Call it first before the project's code runs, which may change variables."""
    return Launcher(Path.cwd())


class Fork:
    """A worker that the warm parent has forked, with as much of `Popen`'s interface as workers need."""

    def __init__(self, channel: socket.socket, output: int | None) -> None:
        (inbox, stdin), (stdout, outbox) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self._status, reporter = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with reporter, os.fdopen(inbox), os.fdopen(outbox, "w"):
            socket.send_fds(channel, [b"."], [inbox, output or outbox, reporter.fileno()])
        self.pid = int(self._status.recv(16))
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self._status.settimeout(timeout)
            self.returncode = int(self._status.recv(16) or -signal.SIGKILL)
        return self.returncode


def note_libraries(root: Path) -> None:
    """List the libraries that this process has imported, for the warm parent of this run and the next.

    A submodule that a trial imported is left out: in a fork, its package would have it without that import.
    """
    late = tuple(f"{name}." for name, is_late in list(IMPORTED.asked_for.items()) if is_late and "." in name)
    names = (name for name in IMPORTED.libraries() if not (late and f"{name}.".startswith(late)))
    _write_list(root, _USED, [name if IMPORTED.asked_for.get(name, True) else name + _ASKED_FOR for name in names])


def differs_from_new_process(root: Path, *, is_loaded: bool = False) -> bool:
    """Whether this is a fork in which the project's code so far has met other libraries than a new process has.

    Once the project `is_loaded`, a module that it did not import again counts too, as it may rely on that unawares.
    """
    folders = {str(root), *(os.path.abspath(folder) for folder in sys.path if folder not in _at_fork)}
    files = (f"{folder}/{name}{end}" for folder in folders for name in _preloaded for end in (".py", "/__init__.py"))
    is_hidden = any(os.path.exists(file) and not is_library(file) for file in files)
    has_other_variables = any(os.environ.get(name) != value for name, value in _read_variables.items())
    is_stricter = _preloaded and any(each[0] == "error" and each not in _at_fork for each in warnings.filters)
    has_leftovers = is_loaded and _not_yet_imported
    return bool(is_hidden or has_other_variables or _ForksEnviron.was_outdated or is_stricter or has_leftovers)


def _follow_imports() -> None:
    """In a fork, tick off each module that is imported again. No finder hears of one that is there already."""
    real_import, real_import_module = builtins.__import__, importlib.import_module

    def tick_off(name: str, inner: Iterable[str] | None = None) -> None:
        if _not_yet_imported:
            packages = itertools.accumulate(name.split("."), "{}.{}".format)
            _not_yet_imported.difference_update(packages, (f"{name}.{each}" for each in inner or ()))

    def __import__(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        tick_off("" if level else name, fromlist)
        return real_import(name, globals, locals, fromlist, level)

    def import_module(name: str, package: str | None = None) -> Any:
        tick_off(name)
        return real_import_module(name, package)

    builtins.__import__, importlib.import_module = __import__, import_module


def serve_forks(root: str, entry: str) -> NoReturn:
    """Run as the warm parent. Each byte of its input asks it to catch up, and to fork if pipes come with it."""
    try:
        gc.disable()
        channel = socket.socket(fileno=os.dup(0))
        patches.install()
        own(entry)
        while channel.recv(1, socket.MSG_PEEK) and _preload(Path(root)):
            gc.freeze()
            if (pipes := socket.recv_fds(channel, 1, 3)[1]) and not os.fork():
                channel.close()
                _run_worker(entry, *pipes)
            for pipe in pipes:
                os.close(pipe)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    finally:
        os._exit(0)


def _run_worker(entry: str, inbox: int, outbox: int, status: int) -> NoReturn:
    """Fork once more for the worker, and report its group and its exit code, which only a parent can learn."""
    os.setsid()
    os.write(status, b"%d" % os.getpid())
    if pid := os.fork():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.close(inbox)
        os.close(outbox)
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.dup2(inbox, 0)
    os.dup2(outbox, 1)
    for pipe in (inbox, outbox, status):
        os.close(pipe)
    os.environ.__class__ = _ForksEnviron
    _at_fork[:] = [*sys.path, *warnings.filters]
    _follow_imports()
    own(entry)()
    os._exit(0)


def _preload(root: Path) -> bool:
    """Import the listed libraries, offline. Return False if one left a trace, so that this process is of no use."""
    unfit = _read_list(root, _UNFIT)
    tape = Tape(Rules(Settings.model_validate({"root": root})), Replay(Take()))
    offline = TapeContext(tape, Channel.AGENT)
    variables, own_modules = dict(os.environ), len(IMPORTED.own())
    # aes's own modules come last. The adapter of a library is imported by its patch, and cannot be imported before it.
    for entry in sorted(_read_list(root, _USED), key=lambda entry: entry.startswith("aes.")):
        name = entry.removesuffix(_ASKED_FOR)
        if (package := name.partition(".")[0]) in unfit:
            break
        if name != entry:
            IMPORTED.asked_for[name] = False
            _not_yet_imported.add(name)
        if name in sys.modules:
            continue
        _preloaded.add(package)
        with use_tape_by_default(offline), _noting_reads(variables), contextlib.suppress(ImportError):
            importlib.import_module(name)
        is_inert = not tape.problems and _has_one_thread() and _ALL not in _read_variables and os.environ == variables
        if not (is_inert and len(IMPORTED.own()) == own_modules):
            _write_list(root, _UNFIT, [package])
            return False
    return True


@contextlib.contextmanager
def _noting_reads(variables: Variables) -> Iterator[None]:
    class Noting(_Environ):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            _read_variables[name] = variables.get(name)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            _read_variables[_ALL] = None
            return super().__iter__()

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = _Environ


def _has_one_thread() -> bool:
    """Whether a fork would lose no thread, not even one of native code."""
    with contextlib.suppress(OSError):
        idle = sum(thread.name == progress.THREAD_NAME for thread in threading.enumerate())
        return len(os.listdir("/proc/self/task")) - idle == 1
    return False


def _read_list(root: Path, name: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return (root / ".aes" / name).read_text("utf-8").split()
    return []


def _write_list(root: Path, name: str, items: list[str]) -> None:
    with contextlib.suppress(OSError, AesError):  # Without it, workers only start more slowly.
        write_text(scratch_folder(root) / name, "\n".join(items))
