"""Keeps a Python process to a copy of the project, and notes where it reads the checkout all the same.

This file is also the `sitecustomize` of the programs that an agent starts there. They may run on any Python, so it
imports only the standard library.
"""

from __future__ import annotations

import contextlib
import filecmp
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any


class Redirect:
    """An import finder that takes the modules under `source` from `target`, however they were found.

    So an editable install, `PYTHONPATH` or an absolute path leads there too. The paths in `shared` are left alone.
    """

    def __init__(self, source: str, target: str, shared: Sequence[str] = ()) -> None:
        self._source = source
        self._target = target
        self._shared = shared

    def moved(self, path: str) -> str:
        """Return the counterpart of an absolute path under `source`, and any other text as it is."""
        real = os.path.realpath(path) if os.path.isabs(path) else ""
        is_moved = _is_within(real, [self._source]) and not _is_within(real, self._shared)
        return self._target + real[len(self._source) :] if is_moved else path

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        folders = [self.moved(os.path.abspath(folder)) for folder in (sys.path if path is None else path)]
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        specs = (each.find_spec(name, folders if each is importlib.machinery.PathFinder else path) for each in later)
        spec = next(filter(None, specs), None)
        if spec is None or not spec.origin or self.moved(spec.origin) == spec.origin:
            return spec
        if not os.path.exists(self.moved(spec.origin)):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return importlib.util.spec_from_file_location(name, self.moved(spec.origin))


def install(
    checkout: str,
    copy: str,
    shared: Sequence[str],
    wrong: Sequence[str],
    log: str,
    is_agents: Callable[[], bool] = lambda: True,
) -> Redirect:
    """Redirect imports to the copy, and add to the file `log` each file of another version that the agent opens.

    That is one of the checkout's that differs from the copy's, or one under a path in `wrong`. This is never undone.
    """
    redirect = Redirect(checkout, copy, shared)
    seen = set()

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "sqlite3.connect") or isinstance(args[0], int) or not is_agents():
            return
        path = os.path.realpath(os.fsdecode(args[0]))
        if path in seen or (event == "open" and args[2] & os.O_WRONLY):
            return
        seen.add(path)
        is_own = True
        with contextlib.suppress(OSError):
            counterpart = redirect.moved(path)
            if counterpart != path and os.path.isfile(path):
                is_own = os.path.isfile(counterpart) and filecmp.cmp(path, counterpart, shallow=False)
        if not is_own or _is_within(path, wrong):
            with open(log, "ab") as file:
                file.write(os.fsencode(path) + b"\n")

    sys.meta_path.insert(0, redirect)
    sys.addaudithook(on_event)
    return redirect


def import_next_sitecustomize() -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(f"{path}{os.sep}".startswith(f"{folder}{os.sep}") for folder in folders)
