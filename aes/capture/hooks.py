"""Hooks in the libraries through which agents reach the world.

Each is put in once, when its library is imported, and does nothing unless a tape is current.
"""

import functools
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

from aes.errors import AesError
from aes.runtime.imports import own

PATCHES = {
    "threading": "aes.capture.threads:patch_threads",
    "concurrent.futures.thread": "aes.capture.threads:patch_executor",
    "multiprocessing.pool": "aes.capture.threads:patch_pool",
    "socket": "aes.capture.guard:patch_sockets",
    "ssl": "aes.capture.guard:patch_tls",
    "urllib.request": "aes.capture.clients.urllib:patch",
    "urllib3": "aes.capture.clients.urllib3:patch",
    "aiohttp": "aes.capture.clients.aiohttp:patch",
    "httpx": "aes.capture.clients.httpx:patch",
    "httpx2": "aes.capture.clients.httpx:patch",
    "mcp.client.stdio": "aes.capture.mcp:patch",
    "mcp.client.sse": "aes.capture.mcp:patch",
    "mcp.client.streamable_http": "aes.capture.mcp:patch",
}
"""For each module, the function that is called with it."""


def seam(owner: Any, name: str) -> Any:
    """A library's private name. If it is gone, calls would go unseen, so that is fatal."""
    if not hasattr(owner, name):
        library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        raise AesError(
            f"aes cannot capture calls made with this version of {library}: "
            f"{owner.__name__}.{name} is gone. Upgrade aes, or pin an older version of that library."
        )
    return getattr(owner, name)


@functools.cache
def install() -> None:
    """Patch the libraries that are imported, and each of the others as it is. This is never undone."""
    loaded = [name for name in PATCHES if sys.modules.get(name)]
    sys.meta_path.insert(0, _PatchingFinder())
    for name in loaded:
        _patch(name, sys.modules[name])


@functools.cache  # One module may go by two names.
def _apply(patch: str, module: ModuleType) -> None:
    own(patch)(module)


def _patch(name: str, module: ModuleType) -> None:
    _apply(PATCHES[name], module)


class _PatchingFinder:
    """Finds a module as the interpreter would, and has it patched once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in PATCHES:
            return None
        # Only the finders after this one: another hook ahead of it may be the one that is asking.
        later = (f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec"))
        spec = next((spec for finder in later if (spec := finder.find_spec(name, path, target))), None)
        if spec and spec.loader:
            spec.loader = cast(Any, _PatchingLoader(spec.loader, name))
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch(self._name, sys.modules[self._name])
