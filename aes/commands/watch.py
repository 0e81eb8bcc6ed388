"""`aes run --watch`: the process that watches files, and the replay that it starts for each change.

Each replay has a process of its own, so it sees the project as a new `aes run` would.
"""

import atexit
import contextlib
import importlib.util
import os
import pickle
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import watchfiles

from aes.commands.options import Flags, echo, read_settings, say
from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.imports import IMPORTED, is_library
from aes.core.processes import end_group
from aes.core.progress import end_progress
from aes.core.result import Source
from aes.runner import warm
from aes.runner.options import SessionOptions

_WRITING_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "sqlite3.connect")
_NEEDS_NEW_INTERPRETER = 3
"""The exit code of a fork that found that it differs from a new process."""
_MOST_IN_A_ROW = 3
"""Replays with no quiet moment between them. aes cannot tell who changed a file, unless the replay's process did."""
_SKIPPED_FOLDERS = {*watchfiles.DefaultFilter.ignore_dirs, ".aes", ".ruff_cache"}


def watch(root: Path, flags: Flags) -> NoReturn:
    """Replay now and after each change, until Ctrl-C."""
    end_progress()
    launcher = warm.Launcher(Path.cwd(), "aes.cli:serve_watch", output=1)
    read: set[str] = set()
    changed: set[str] = set()
    outputs: set[str] = set()  # What the agent's child processes or native code seem to write.
    changes = _changes(places := _places(root))
    in_a_row = 0
    while True:
        for file in changed:  # Bytecode is taken for fresh if its source has the same size and second.
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(file))
        if any(map(os.path.isdir, changed & places)):  # It was replaced, and the old one's watch has ended.
            changes = _changes(places)
        if any(map(is_library, changed)):
            launcher.stop_parent()
        launcher.start_parent(root)
        now_read, written = _replay_in_new_process(launcher, flags)
        launcher.start_parent(root)  # It imports what this replay used, before the next one needs that.
        read.update(filter(os.path.isfile, now_read))
        now = _places(root)
        now |= {file for file in read if os.path.dirname(file) not in now}
        later = changes if now == places else _changes(now)  # The old one ends last, so that no change is missed.
        changed, changes, places = next(changes) - written - outputs, later, now
        in_a_row += 1
        if changed and in_a_row < _MOST_IN_A_ROW:
            continue
        if changed:
            echo(f"{shown(Path(min(changed)))} changed during this replay. If you did that, save it again.", err=True)
        outputs |= changed - read
        say(flags, None, "\nWatching for changes. Ctrl-C stops.")
        changed = next(changes) - written - outputs or next(filter(None, changes))
        outputs -= changed
        in_a_row = 0
        say(flags, None, f"\n{shown(Path(min(changed)))} changed.")


def _places(root: Path) -> set[str]:
    """Return the project's folders, and those that packages are installed in."""
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    for folder, inner, _ in os.walk(root):
        folders.add(folder)
        inner[:] = (name for name in {*inner} - _SKIPPED_FOLDERS if not is_library(os.path.join(folder, name, "")))
    return set(map(os.path.realpath, filter(os.path.isdir, folders)))


def _changes(places: set[str]) -> Iterator[set[str]]:
    """Watch files and folders. Each step gives the paths that changed since the last, or none after a quiet moment."""
    is_no_scratch = watchfiles.DefaultFilter(ignore_dirs=())

    def matters(change: watchfiles.Change, path: str) -> bool:
        folder, name = os.path.split(path)
        return (folder in places or path in places) and name not in _SKIPPED_FOLDERS and is_no_scratch(change, path)

    folders = filter(os.path.isdir, {place if os.path.isdir(place) else os.path.dirname(place) for place in places})
    pace: dict[str, Any] = {"step": 15, "rust_timeout": 60, "yield_on_timeout": True}
    batches = watchfiles.watch(*folders, watch_filter=None, recursive=False, ignore_permission_denied=True, **pace)
    changes = ({path for change, path in batch if matters(change, path)} for batch in batches)
    try:
        next(changes)  # Only this begins to watch.
    except OSError as error:
        raise AesError(f"cannot watch the files: {error}. Set WATCHFILES_FORCE_POLLING=1 to do without.") from None
    return changes


def _replay_in_new_process(launcher: warm.Launcher, flags: Flags) -> tuple[set[str], set[str]]:
    """Have `replay` run, and return the files that it only read and those that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "files")
        for may_fork in (True, False):
            process = launcher.start_worker({}, may_fork=may_fork)
            assert process.stdin
            try:
                with process.stdin:
                    pickle.dump((flags, answer), process.stdin)
                if process.wait() != _NEEDS_NEW_INTERPRETER:
                    break
                launcher.stop_parent()  # It may hold a library that the project no longer imports.
            except KeyboardInterrupt:
                if sys.platform != "win32":  # There it has had the Ctrl-C too.
                    os.killpg(process.pid, signal.SIGINT)
                with contextlib.suppress(TimeoutError, subprocess.TimeoutExpired):
                    process.wait(10)
                raise
            finally:
                end_group(process.pid)
        return pickle.loads(answer.read_bytes()) if answer.exists() else (set(), set())


def replay() -> int:
    """Be one replay's process. Its input holds the flags, and where to list the files that it has used."""
    from aes.commands.running import run_and_report

    flags, answer = pickle.load(sys.stdin.buffer)
    read: set[str] = set()
    written = {"/dev/stdout", "/dev/stderr"}

    def note_file(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" or event in _WRITING_EVENTS:
            files = read if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR) else written
            paths = args[: 2 if event == "os.rename" else 1]
            files.update(os.path.abspath(os.fsdecode(path)) for path in paths if not isinstance(path, int))

    def list_files() -> None:
        used = {*read, *(variables["__file__"] for variables in IMPORTED.own())} - written
        sources = {os.path.realpath(file) for file in used if not is_library(file) and ".aes" not in Path(file).parts}
        answer.write_bytes(pickle.dumps((sources, set(map(os.path.realpath, set(written))))))

    atexit.register(list_files)
    sys.addaudithook(note_file)
    settings = read_settings(flags)
    atexit.register(warm.note_libraries, settings.root)
    with contextlib.suppress(warm.NeedsNewInterpreter):
        return run_and_report(SessionOptions(settings, Source.REPLAY), flags | {"stale_exit_code": 1})
    return _NEEDS_NEW_INTERPRETER
