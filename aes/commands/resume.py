"""Whether an unfinished run may be taken up again."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import Run, RunInfo
from aes.history.runs import find_run
from aes.settings import Settings

_NOT_THE_PROJECTS = ("__pycache__", "node_modules")


def run_to_resume(settings: Settings, now: RunInfo, cases: Sequence[Case], reports: Collection[Path]) -> Run:
    """The latest run, if it is unfinished and its results still hold. Call this once the agents are imported."""
    run = find_run("latest", settings)
    then = run.info
    if then.complete:
        raise AesError("the latest run finished, so there is nothing to resume. Leave out --resume.")
    asked = [info.settings | {"source": info.source, "concurrency": None} for info in (then, now)]
    if differing := [name for name, value in asked[1].items() if asked[0].get(name) != value]:
        raise AesError(f"the latest run had another {differing[0]}. Resume it with the command that began it.")
    began = datetime.fromisoformat(then.started).timestamp() + 1
    _refuse_changes(_code(settings, cases), began)
    # The agent may have written any of the other files itself.
    ended = datetime.fromisoformat(then.ended).timestamp() if then.ended else began
    _refuse_changes((path for path in _other_files(settings) if path not in reports), ended)
    return run


def _refuse_changes(files: Iterable[Path], since: float) -> None:
    for path in files:
        with contextlib.suppress(OSError):
            found = path.stat()
            if found.st_mtime > since and found.st_size:
                raise AesError(f"{shown(path)} has changed since that run, so its results may not hold. Run anew.")


def _code(settings: Settings, cases: Sequence[Case]) -> Iterator[Path]:
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {name for name in modules if isinstance(name, str) and name.startswith(str(settings.root))}
    return map(Path, filter(None, {*files, settings.file, *(case.file for case in cases)}))


def _other_files(settings: Settings) -> Iterator[Path]:
    """Any of them may be a prompt, a command agent's script or a module that is imported late."""
    database = settings.database_path
    for folder, folders, names in os.walk(settings.root):
        if "pyvenv.cfg" in names or Path(folder) == settings.recordings_path:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_THE_PROJECTS]
        paths = (Path(folder, name) for name in names if not name.endswith(".log"))
        yield from (path for path in paths if not str(path).startswith(str(database)))
