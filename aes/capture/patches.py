"""The table of every name in another library that aes replaces, and of every private name that it uses.

`install` applies the table to each module when it is imported. A name or module that is gone raises `AesError`,
since calls would otherwise go unrecorded. A patch is never undone, and does nothing outside a trial.
"""

import functools
import importlib.machinery
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

from aes.core.errors import AesError
from aes.core.imports import IMPORTED, own, variables_of


class Patch(NamedTuple):
    """Some names in one module of another library, and what aes does with them."""

    module: str
    names: str
    """Separated by spaces. `Class().name` is an attribute of instances, which is read with `private_attribute`."""
    by: str
    """`module:function` is called with the real object and its module, and returns the replacement.

    `current` has decorators that make such a function. The replacement, unless it is a class, gets the real one's name.

    A module alone replaces or uses the names itself, when it needs to, and the table only checks that they exist.
    """
    why: str
    since: tuple[int, ...] = ()
    """The first version of the library that has the names."""
    until: tuple[int, ...] = ()
    """The first version that no longer has them."""
    optional: bool = False
    """The names may be absent, as on some platforms, and no call goes unrecorded without them."""

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


# fmt: off
PATCHES = (
    # HTTP clients
    *(patch for httpx in ("httpx", "httpx2") for patch in (
        Patch(httpx, "Client._transport_for_url AsyncClient._transport_for_url",
              "aes.capture.clients.httpx:wrap_transport_for_url", "Records the calls of a remote transport."),
        Patch(httpx, "HTTPTransport.handle_request AsyncHTTPTransport.handle_async_request",
              "aes.capture.clients.httpx:wrap_handle_request", "Records calls below any other transport."),
        Patch(f"{httpx}._transports.default", "create_ssl_context",
              "aes.capture.clients.httpx:wrap_create_ssl_context", "Loads the certificates once for all clients."),
    )),
    Patch("aiohttp", "ClientSession._request",
          "aes.capture.clients.aiohttp:wrap_request", "Adds the middleware that records calls."),
    Patch("aiohttp", "ClientSession()._middlewares",
          "aes.capture.clients.aiohttp", "Keeps the session's own middlewares ahead of that one."),
    Patch("aiohttp", "ClientResponse._headers ClientResponse._raw_headers",
          "aes.capture.clients.aiohttp", "Fills in a replayed response.", since=(3, 12)),
    Patch("aiohttp", "StreamReader._wait",
          "aes.capture.clients.aiohttp", "A subclass fetches the next chunk where the reader would wait for it."),
    Patch("aiohttp.base_protocol", "BaseProtocol._reading_paused",
          "aes.capture.clients.aiohttp", "That reader's stand-in for a protocol has it too.", optional=True),
    Patch("http.client", "HTTPConnection.putrequest",
          "aes.capture.clients.http_client:wrap_putrequest", "Begins to hold a request back."),
    Patch("http.client", "HTTPConnection.send",
          "aes.capture.clients.http_client:wrap_send", "Records the request once it is whole."),
    Patch("http.client", "HTTPConnection.getresponse",
          "aes.capture.clients.http_client:wrap_getresponse", "Records or replays the response."),
    Patch("http.client", "HTTPConnection.connect HTTPSConnection.connect",
          "aes.capture.clients.http_client:wrap_connect", "Opens no connection in replay.", optional=True),
    Patch("http.client", "HTTPConnection()._tunnel_host HTTPConnection()._tunnel_port",
          "aes.capture.clients.http_client", "Tells where a request through a proxy goes."),
    Patch("urllib.request", "AbstractHTTPHandler.do_open",
          "aes.capture.clients.http_client:wrap_urllib_open", "Records calls, below redirects and handlers."),
    Patch("urllib.request", "proxy_bypass_environment",
          "aes.capture.proxy", "Applies a child's NO_PROXY. The function is undocumented."),
    Patch("urllib3", "HTTPConnectionPool._make_request",
          "aes.capture.clients.http_client:wrap_urllib3_request", "Records each attempt of requests and botocore."),
    Patch("urllib3", "HTTPSConnectionPool._prepare_proxy",
          "aes.capture.clients.http_client:wrap_urllib3_tunnel", "Opens a proxy's tunnel only for a live call."),
    Patch("urllib3", "HTTPResponse()._original_response",
          "aes.capture.clients.http_client", "Records a body as it is read."),

    # DSPy, which has its own copy of lm15
    *(patch for lm15, since in (("lm15", (0, 9)), ("dspy._vendor.lm15", (3, 4))) for patch in (
        Patch(f"{lm15}.transports._sync", "StdlibTransport.stream",
              "aes.capture.clients.lm15:wrap_stream", "Records blocking calls.", since),
        Patch(f"{lm15}.transports._async", "StdlibAsyncTransport._do_stream",
              "aes.capture.clients.lm15:wrap_stream", "Records async calls.", since),
    )),
    Patch("dspy.clients.cache", "Cache.get Cache.put",
          "aes.capture.clients.lm15:wrap_cache", "Turns the cache off in a trial.", since=(2, 6, 20)),

    # Signing in
    Patch("openai.auth._workload", "WorkloadIdentityAuth._get_subject_token",
          "aes.capture.http:wrap_identity_token", "Needs no machine's identity in replay.", optional=True),

    # MCP
    Patch("mcp.client.stdio", "stdio_client",
          "aes.capture.mcp:wrap_transport", "Records messages, and starts no server in replay.", since=(1,)),
    Patch("mcp.client.sse", "sse_client",
          "aes.capture.mcp:wrap_transport", "Records messages, and reaches no server in replay.", since=(1,)),
    Patch("mcp.client.streamable_http", "streamable_http_client",
          "aes.capture.mcp:wrap_transport", "The same, for streamable HTTP.", since=(1, 24)),
    Patch("mcp.client.streamable_http", "streamablehttp_client",
          "aes.capture.mcp:wrap_transport", "That transport's older name.", since=(1, 8), until=(2,)),

    # The network guard
    Patch("_socket", "getaddrinfo",
          "aes.capture.guard:wrap_look_up", "Checks look-ups, also where `socket`'s was imported by name."),
    Patch("socket", "gethostbyname gethostbyname_ex gethostbyaddr",
          "aes.capture.guard:wrap_look_up", "Checks look-ups."),
    Patch("socket", "socket.connect socket.connect_ex socket.sendto",
          "aes.capture.guard:wrap_connect", "Checks where a socket leads."),
    Patch("socket", "socket.bind", "aes.capture.guard:wrap_bind", "Notes the services that the project runs itself."),
    Patch("socket", "socket.send socket.sendall", "aes.capture.guard:wrap_send", "Notices HTTP that no adapter took."),
    Patch("socket", "socket.sendmsg", "aes.capture.guard:wrap_sendmsg", "Does both.", optional=True),
    Patch("ssl", "SSLSocket.send SSLSocket.write SSLObject.write",
          "aes.capture.guard:wrap_send", "Notices HTTP before it is encrypted."),
    Patch("asyncio.windows_events", "IocpProactor.connect IocpProactor.sendto",
          "aes.capture.guard:wrap_overlapped_connect", "Checks where `ConnectEx` leads."),
    Patch("asyncio.windows_events", "IocpProactor.send",
          "aes.capture.guard:wrap_overlapped_send", "Notices HTTP that no adapter took."),

    # Threads and queues
    Patch("threading", "Thread.start", "aes.capture.threads:wrap_start", "Carries the trial into a thread."),
    Patch("socket", "socket.accept", "aes.capture.threads:wrap_accept", "Tells a server's thread from a late one."),
    Patch("concurrent.futures.thread", "ThreadPoolExecutor.submit",
          "aes.capture.threads:wrap_submit", "Carries the trial into a job."),
    Patch("concurrent.futures", "Future.add_done_callback",
          "aes.capture.threads:wrap_add_done_callback", "Carries the trial into a callback."),
    Patch("multiprocessing.pool", "ThreadPool.apply_async ThreadPool._map_async ThreadPool.imap "
          "ThreadPool.imap_unordered", "aes.capture.threads:wrap_pool_method", "Carries the trial into a job."),
    Patch("queue", "SimpleQueue",
          "aes.capture.threads:subclass_simple_queue", "The class is written in C, so only a subclass can be patched."),
    Patch("queue", "Queue.put Queue.put_nowait SimpleQueue.put SimpleQueue.put_nowait",
          "aes.capture.threads:wrap_put", "Notes which trials give jobs to a worker."),
    Patch("queue", "Queue.get Queue.get_nowait SimpleQueue.get SimpleQueue.get_nowait",
          "aes.capture.threads:wrap_get", "Notes which trial's worker takes them."),
    Patch("asyncio.queues", "Queue.put Queue.put_nowait", "aes.capture.threads:wrap_put", "As for `queue`."),
    Patch("asyncio.queues", "Queue.get Queue.get_nowait", "aes.capture.threads:wrap_get", "As for `queue`."),

    # Child processes
    Patch("subprocess", "Popen.__init__",
          "aes.capture.children:wrap_popen", "Sends a program's traffic through the proxy."),
    Patch("os", "system", "aes.capture.children:wrap_system", "The same, for a shell command."),
    Patch("os", "posix_spawn posix_spawnp",
          "aes.capture.children:wrap_spawn", "The same, for a spawned program.", optional=True),
    Patch("os", "execv execve",
          "aes.capture.children:wrap_exec", "The same in a fork; refused elsewhere. Other kinds call these."),
    Patch("os", "fork forkpty",
          "aes.capture.children:wrap_fork", "Sends a fork's calls to its trial.", optional=True),
    Patch("multiprocessing.process", "BaseProcess.start",
          "aes.capture.children:wrap_process_start", "Sends a new interpreter's calls to its trial."),
    Patch("multiprocessing.pool", "Pool.apply_async Pool._map_async Pool.imap Pool.imap_unordered",
          "aes.capture.children:wrap_pool_method", "Sends a job's calls to its trial."),
    Patch("concurrent.futures.process", "ProcessPoolExecutor.submit",
          "aes.capture.children:wrap_pool_method", "Sends a job's calls to its trial."),
    Patch("asyncio.unix_events", "_UnixWritePipeTransport.write",
          "aes.capture.children:wrap_transport_write", "Notices a write to another trial's process."),

    # Replaced only where a setting, a check or a command asks for it
    Patch("random", "__all__", "aes.core.seeded_random", "Its functions draw from the trial's own generator."),
    Patch("time_machine", "Traveller.time_ns",
          "aes.core.wall_clock", "Gives each trial its own wall clock.", since=(3,)),
    Patch("time", "sleep monotonic perf_counter", "aes.commands.faults.policy", "Skips the back-off after a fault."),
    Patch("asyncio", "sleep BaseEventLoop.time BaseEventLoop.call_at",
          "aes.commands.faults.policy", "The same, and fires the timers that the skipped time passes."),
    Patch("opentelemetry.sdk.trace", "Span.start", "aes.runner.spans", "Collects the spans of any provider."),
    Patch("sys", "stdout stderr", "aes.runner", "Files what an agent prints under its trial."),
    Patch("pdb", "set_trace", "aes.core.debugger", "Opens the debugger on the real terminal."),
    Patch("os", "_exit", "aes.cli", "Keeps an agent from choosing the exit code."),
    Patch("os", "environ.__class__", "aes.runner.warm", "Notes the variables that a preloaded library reads."),
    Patch("builtins", "__import__", "aes.runner.warm", "Notes which preloaded libraries a fork imports again."),
    Patch("importlib", "import_module", "aes.runner.warm", "The same."),

    # Private names that are only used
    Patch("atexit", "_run_exitfuncs", "aes.cli", "Runs the exit functions without waiting for a hung thread."),
    Patch("sys", "_getframe", "aes", "Tells which module reads a clock, draws a number or makes a queue."),
    Patch("asyncio", "_get_running_loop _set_running_loop",
          "aes.core.threads", "Sets aside a loop that a plain `def` leaves running on the main thread."),
    Patch("sys", "_current_frames", "aes.runner", "Finds the line at which an agent hangs."),
    Patch("os", "environ._data", "aes.redaction", "Tells quickly whether a variable changed.", optional=True),
    Patch("langchain_core.tools", "BaseTool._run BaseTool._arun",
          "aes.capture", "The methods that are recorded where a setting names such a tool.", optional=True),
    Patch("_pytest.fixtures", "fixture",
          "aes.agents", "Tells pytest's fixtures from aes's by their type's package.", optional=True),
)
# fmt: on

_WATCHED = {name for patch in PATCHES for name in (patch.module, patch.library)}
"""Each library's top module is watched too, since a module that has moved is never imported."""
FAILURES: set[str] = set()
"""The message of each name that was found to be gone. An agent may swallow the error, so every tape reports these."""
_replaced: set[tuple[Any, str]] = set()
"""Owners and names. One class may be reached through two modules, as after `httpx2.alias_httpx()`."""


@functools.cache
def install() -> None:
    """Patch the modules that are already imported, and each of the others when it is. Raises `AesError`."""
    # The wrappers' own modules import watched ones, such as `ssl`, which cannot be patched until those have loaded.
    _patch_imported()
    sys.meta_path.insert(0, _PatchingFinder())
    _patch_imported()


def private_attribute(instance: Any, name: str) -> Any:
    """Return a private attribute of another library's object. Raises `AesError` if it is gone."""
    if not hasattr(instance, name):
        raise _gone(*next((patch, path) for patch in PATCHES for path in patch.names.split() if path.endswith(name)))
    return getattr(instance, name)


def _patch_imported() -> None:
    for name in sorted(_WATCHED):
        if sys.modules.get(name):
            _patch_module(name)


def _patch_module(name: str) -> None:
    module = sys.modules[name]
    for patch in PATCHES:
        if patch.module == name:
            for path in patch.names.split():
                _apply(patch, module, path)
        elif patch.library == name:
            _check_exists(patch, module)


def _apply(patch: Patch, module: ModuleType, path: str) -> None:
    """Check one name of a row, and replace it if the row has a function for that."""
    *owners, name = path.partition("()")[0].split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        real = getattr(owner, name)
    except AttributeError:
        if _is_expected(patch):
            raise _gone(patch, path) from None
        return
    if ":" in patch.by and (owner, name) not in _replaced:
        replacement = own(patch.by)(real, module)
        if not isinstance(replacement, type):
            functools.update_wrapper(replacement, real)
        setattr(owner, name, replacement)
        _replaced.add((owner, name))
        if patch.library == "mcp":  # Its functions are used by name, and a host may have imported them already.
            for variables in map(variables_of, list(sys.modules.values())):
                variables.update({key: replacement for key, value in variables.copy().items() if value is real})


def _check_exists(patch: Patch, library: ModuleType) -> None:
    """Look for the module that a row patches, without importing it."""
    if ":" not in patch.by or patch.module in sys.modules:
        return
    folders = getattr(library, "__path__", None)
    for part in patch.module.split(".")[1:]:
        spec = importlib.machinery.PathFinder.find_spec(part, folders or [])
        folders = spec.submodule_search_locations if spec else None
    if spec is None and _is_expected(patch):
        raise _gone(patch)


def _is_expected(patch: Patch) -> bool:
    """Whether the library that was imported should have the row's names."""
    if patch.optional:
        return False
    if not patch.since:
        return True
    # A folder of the user's own, named `mcp` for instance, has no version.
    version = tuple(map(int, re.findall(r"\d+", _version(patch))))
    return patch.since <= version and not (patch.until and patch.until <= version)


def _version(patch: Patch) -> str:
    """The version of the package that was installed where the row's library was imported from, if any."""
    from importlib import metadata

    folders = [str(Path(folder).parent) for folder in getattr(sys.modules[patch.library], "__path__", ())]
    return next((package.version for package in metadata.distributions(name=patch.library, path=folders)), "")


def _gone(patch: Patch, path: str = "") -> AesError:
    """Note that one of a row's names, or else its module, is gone. Return the error to raise."""
    library = patch.library
    version = _version(patch)
    if library in sys.stdlib_module_names:
        library = "Python"
        version = platform.python_version()
    installed = f"{library} {version}" if version else f"this version of {library}"
    missing = f"{patch.module}.{path.replace('()', '')}" if path else f"the module {patch.module}"
    message = f"aes cannot work with {installed}: {missing} is gone. Upgrade aes, or use an older version of {library}."
    FAILURES.add(message)
    return AesError(message)


class _PatchingFinder:
    """Finds a watched module as the interpreter would, and has it patched once it has run.

    wrapt's post-import hooks fire only once. A module that is imported again, after its patch raised an error or a
    test restored `sys.modules`, would be left unpatched.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        IMPORTED.note_search(name, sys._getframe(1))
        if name not in _WATCHED:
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

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch_module(self._name)
