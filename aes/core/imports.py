"""Importing what settings name as `module:name` or `path.py:name`, and tracebacks of the user's own code."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from aes.core.errors import AesError, suggestion

_AES_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{Path(traceback.__file__).parent}{os.sep}"
_HIDDEN_FRAMES = (_AES_FOLDER, "<frozen importlib", importlib.__file__, "<aes")
_IMPORT_MACHINERY = {"<frozen importlib._bootstrap>", "import_module", "__import__"}


def is_library(file: str) -> bool:
    """Whether a module's file is an installed package's, the interpreter's or aes's own."""
    is_installed = f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file
    return is_installed or file.startswith((_AES_FOLDER, _STANDARD_LIBRARY))


def variables_of(module: Any) -> dict[str, Any]:
    """Return the variables of what `sys.modules` holds, if that is a module. A lazy one is not made to load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def module_files(names: Iterable[str]) -> dict[str, str]:
    """Return the file of each of these imported modules that has one."""
    files = {name: variables_of(sys.modules.get(name)).get("__file__") for name in names}
    return {name: file for name, file in files.items() if isinstance(file, str)}


class _ImportedModules:
    """Tells the libraries' modules from the user's, and looks at each only once.

    An SDK has thousands, and a fork of the warm parent must copy every page of memory that it touches.
    """

    def __init__(self) -> None:
        self._seen: tuple[int, object] = (0, self)
        """How many modules there were, and the last of them."""
        self._libraries: list[str] = []
        self._own: list[str] = []
        self.has_loaded = False
        """Whether the project has been imported, so that any further import is one that only some cases may make."""
        self.asked_for: dict[str, bool] = {}
        """The modules that the user's own code was the first to import, each with `has_loaded` at the time."""
        self._lock = threading.RLock()

    def libraries(self) -> list[str]:
        """Return the names of the libraries' modules, in the order of their import, without any `__main__`."""
        with self._lock:
            self._catch_up()
            return self._libraries

    def own(self) -> list[dict[str, Any]]:
        """Return the variables of each module that has a `__file__`, and is no library's."""
        with self._lock:
            self._catch_up()
            return [each for name in self._own if (each := variables_of(sys.modules.get(name))).get("__file__")]

    def note_search(self, name: str, frame: FrameType | None) -> None:
        """Note whether it is the user's code that looks for a module. `frame` is the caller of a finder."""
        while frame and frame.f_code.co_name != "_find_spec":  # One finder may ask another.
            frame = frame.f_back
        while frame and not _IMPORT_MACHINERY.isdisjoint((frame.f_code.co_filename, frame.f_code.co_name)):
            frame = frame.f_back
        if frame and not is_library(str(frame.f_globals.get("__file__", _AES_FOLDER))):
            self.asked_for[name] = self.has_loaded

    def _catch_up(self) -> None:
        count, last = self._seen
        new: list[str] = []
        with contextlib.suppress(RuntimeError):  # Another thread is importing.
            new += itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0) + 1)
        if not new or sys.modules.get(new.pop()) is not last:  # One was removed or has moved, so all are looked at.
            count, new, self._libraries, self._own = 0, list(sys.modules)[::-1], [], []
        for name, file in module_files(reversed(new)).items():
            if not is_library(file):
                self._own.append(name)
            elif "__main__" not in name:
                self._libraries.append(name)
        self._seen = count + len(new), sys.modules.get(new[0], self) if new else last


IMPORTED = _ImportedModules()


def load_module(name: str, root: Path) -> ModuleType:
    """Import a module by name or path. What the module itself raises passes through."""
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    if name.endswith(".py"):
        return _load_file(root / name, root)
    if not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise AesError(f'"{name}" is not a module name. Write it like app.agent or app/agent.py.')
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_itself_missing = f"{name}.".startswith(f"{error.name}.")  # And not something that it imports.
        if is_itself_missing:
            raise AesError(f'no module "{name}" in {root}. Check the name and the project root.') from None
        raise


def load_object(reference: str, root: Path) -> Any:
    """The object that `module:name` or `path.py:name` names. Raises `AesError` where there is none."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise AesError(f'"{reference}" names no object. Write it like app.agent:run or app/agent.py:run.')
    found: Any = load_module(module, root)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key, None))]
            raise AesError(f'"{module}" has no "{name}". {suggestion(part, names)}'.strip())
        found = getattr(found, part)
    return found


@functools.cache
def own(reference: str) -> Any:
    """Import one of aes's own objects by `module:name`. Tables name objects this way to import them lazily."""
    return pkgutil.resolve_name(reference)


def signature(function: Any) -> inspect.Signature:
    """Return the signature of the user's function. An annotation that names something undefined does not raise."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def user_traceback(error: BaseException, root: Path) -> str:
    """The traceback without aes's own frames, with paths relative to the project."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HIDDEN_FRAMES)]
    text = "".join(report.format())
    return text.replace(f'File "{os.path.join(root, "")}', 'File "').rstrip()


def project_line(filename: str, line: int, root: Path) -> str:
    """Return `file:line` for the project's own code, and "" for a library's, the interpreter's or aes's."""
    if is_library(filename):
        return ""
    path = Path(filename)
    return f"{path.relative_to(root).as_posix()}:{line}" if path.is_relative_to(root) else ""


def _load_file(path: Path, root: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise AesError(f"no file {path}. Paths are relative to the project root, {root}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    parts = path.relative_to(root).with_suffix("").parts if path.is_relative_to(root) else (path.stem,)
    name = ".".join(part.replace(".", "_") for part in parts)
    # Two files may share a name, and one may share it with an installed module.
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
