"""Hooks in the libraries through which agents reach the world.

Each is put in once, when its library is imported, and does nothing unless a tape is current.
"""

import functools
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

from aes.core.errors import AesError
from aes.core.imports import own

PATCHES = {
    "threading": ["threads:patch_threads"],
    "concurrent.futures.thread": ["threads:patch_executor"],
    "concurrent.futures.process": ["children.forks:patch_executor"],
    "multiprocessing.pool": ["threads:patch_pool", "children.forks:patch_pool"],
    "multiprocessing.process": ["children.forks:patch_process"],
    "queue": ["queues:patch", "queues:patch_simple"],
    "asyncio.queues": ["queues:patch"],
    "asyncio.unix_events": ["children.pipes:patch_transports"],
    "os": ["children.starts:patch_os", "children.forks:patch_os"],
    "subprocess": ["children.starts:patch_subprocess"],
    "socket": ["guard:patch_sockets"],
    "ssl": ["guard:patch_tls"],
    "http.client": ["clients.http_client:patch"],
    "urllib.request": ["clients.urllib:patch"],
    "urllib3": ["clients.urllib3:patch"],
    "aiohttp": ["clients.aiohttp:patch"],
    "httpx": ["clients.httpx:patch"],
    "httpx2": ["clients.httpx:patch"],
    "lm15.transports._sync": ["clients.lm15:patch_sync"],
    "lm15.transports._async": ["clients.lm15:patch_async"],
    "dspy._vendor.lm15.transports._sync": ["clients.lm15:patch_sync"],
    "dspy._vendor.lm15.transports._async": ["clients.lm15:patch_async"],
    "dspy.clients.cache": ["clients.lm15:patch_cache"],
    "mcp.client.stdio": ["mcp:patch"],
    "mcp.client.sse": ["mcp:patch"],
    "mcp.client.streamable_http": ["mcp:patch"],
}
"""For each module, the functions of this package that are called with it."""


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
    own(f"aes.capture.{patch}")(module)


def _patch(name: str, module: ModuleType) -> None:
    for patch in PATCHES[name]:
        _apply(patch, module)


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
