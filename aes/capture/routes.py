"""Routes: how one child process reaches its trial's tape through the proxy, and what its end says about the trial.

A program follows its route because of the variables that it is given. They name base URLs, an HTTP proxy, and a
throwaway certificate authority with which the proxy reads HTTPS. The authority's key is never written down, and only
the children of this process are told to trust it.
"""

import asyncio
import contextlib
import functools
import json
import os
import secrets
import ssl
import threading
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from aes import providers
from aes.capture.current import TapeContext, use_tape
from aes.capture.guard import placeholders_for
from aes.capture.http import HttpCall
from aes.capture.tape import Tape
from aes.core.exchange import agent_requests
from aes.core.files import own_folder
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.text import Variables, digest
from aes.providers.api import Service

NODE_HOOK = str(Path(__file__).with_name("node.cjs"))
_SERVED = [service for service in providers.SERVICES if service.proxy_path]
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "AES_PROXY")
_WAYS_AROUND = ("NO_PROXY", "ALL_PROXY", "no_proxy", "all_proxy")
_DEFAULTS = {
    # Its metrics, update checks and feature flags differ in every run, so no recording of them would replay.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "PIP_CERT",
    "DENO_CERT",
)
"""Each names a file of the authorities that some kind of program trusts."""
_SECONDS_TO_EXIT = 10.0
"""For a process that has called a model, once the agent has answered."""
_SHARED = unseen_model_call(
    "a process that another trial started took input from this one, and called a model", "Start one in each trial"
)
_certificates_lock = threading.Lock()


@dataclass(eq=False)
class Route:
    """Links one process to a tape. The proxy at `port` puts each request that carries `token` on `context`."""

    context: TapeContext
    environment: Variables
    """What the process would have had without aes. It says where live calls go."""
    port: int
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    pid: int | None = None
    """Whoever starts the process sets this, unless it ends the process itself."""
    is_for_container: bool = False
    is_for_jobs: bool = False
    called_a_model: bool = False
    awaited: list[HttpCall] = field(default_factory=list)
    """Unfinished replies of which the process has all that was recorded, and on which it has not hung up."""
    _has_outlived: bool = False
    _dependent_trials: set[weakref.ref[Tape]] = field(default_factory=set)

    def variables(self) -> dict[str, str]:
        """Return what to add to a program's environment, so that its traffic takes this route."""
        given = self.environment
        address = f"127.0.0.1:{self.port}"
        variables = {name: given.get(name, value) for name, value in _DEFAULTS.items()}
        for service in _SERVED:
            base_url = f"http://{address}/{self.token}/{service.proxy_path}"
            variables |= dict.fromkeys(service.base_url_variables, base_url)
            variables |= {name: given[name] for name in service.keys if name in given}  # A container inherits none.
        variables |= dict.fromkeys(_PROXIES, f"http://aes:{self.token}@{address}") | dict.fromkeys(_WAYS_AROUND, "")
        with _certificates_lock, use_tape(None):
            variables |= dict.fromkeys(BUNDLE_VARIABLES, _write_bundle(bundles_in(given), os.getpid()))
        variables["NODE_OPTIONS"] = node_options(given, NODE_HOOK)
        if self.context.replays:  # A call that goes around the proxy must fail.
            variables |= placeholders_for(given, self.context.tape.rules)
        return variables

    @property
    def is_running(self) -> bool:
        if self.pid:
            import psutil

            with contextlib.suppress(psutil.Error):
                return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        return False

    def note_writer(self, tape: Tape) -> None:
        """Note that a trial writes to the process, so that a model call which follows may be made for it."""
        if tape is not self.context.tape:
            self._dependent_trials.add(weakref.ref(tape))

    def note_model_call(self) -> None:
        """Note that the process calls a model, and report that to each trial whose call it could wrongly be."""
        self.called_a_model = True
        for reference in self._dependent_trials.copy():
            if (tape := reference()) and not tape.closed:
                tape.report(_SHARED)
        if self._has_outlived and (shared := self.context.tape.group.shared):  # Any running trial may have asked.
            shared.report(_outlives("belongs to an earlier trial"))
        if self.pid and not self.is_running:
            self.context.tape.report(_outlives("has left the process that started it"))

    def end_process(self) -> None:
        """Kill the process and all that it started."""
        if self.pid:
            import psutil

            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self.pid)
                for member in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.Error):
                        member.kill()

    def close(self, closed: Tape) -> None:
        """End the route with its trial. Later requests go to the tape `closed`, which refuses and reports them."""
        tape = self.context.tape
        was_cut_short = tape.closed or tape.is_stale
        if tape.closed:  # A socket does not show how far its reader has come. One that waited this long wanted more.
            for call in self.awaited:
                call.read_too_far()
        if self.called_a_model and self.is_running:
            if was_cut_short:
                self.end_process()
            else:
                tape.report(_outlives("outlives its trial"))
        self._has_outlived = self.pid is not None and not was_cut_short
        self.context = TapeContext(closed, self.context.channel)
        self.environment = os.environ  # A route is kept for the whole run, so it must stay small.
        self.pid = None


def _outlives(how: str) -> Problem:
    message = (
        f"a process that the agent started called a model, and {how}. Other trials could use it, so aes cannot "
        "tell whose calls it makes. Start one in each trial, and wait for its end before the agent returns or in its "
        "`close`."
    )
    return Problem(ProblemKind.HARNESS, message)


async def close_routes(tape: Tape) -> None:
    """Wait a while for a trial's processes that have called a model, and close every route."""
    limit = time.monotonic() + _SECONDS_TO_EXIT
    try:
        while not (tape.closed or tape.is_stale) and time.monotonic() < limit:
            if not any(route.called_a_model and route.is_running for route in tape.routes):
                break
            await asyncio.sleep(0.05)
    finally:
        closed = tape.closed_tape()
        for route in tape.routes:
            route.close(closed)
    saw_a_model = any(map(providers.is_model_call, agent_requests(tape.exchanges)))
    is_agents = any(route.context.is_agents for route in tape.routes)
    if is_agents and not (saw_a_model or tape.is_stale or tape.answers_only):
        tape.warn(
            "The agent started a process, and aes saw no model call. If that process calls a model, it ignores the "
            "base URLs and HTTPS_PROXY, so that call is not recorded and no check sees it."
        )


def node_options(given: Variables, hook: str) -> str:
    """Return the options that Node had, and the one that loads the hook from this path."""
    return f"--require {json.dumps(hook, ensure_ascii=False)} {given.get('NODE_OPTIONS', '')}".strip()


def provider_url(path: str, environment: Variables) -> str | None:
    """Return where a request to one of the base URLs goes. `path` is what follows the token, query included."""
    if ".." in unquote(path.partition("?")[0]).split("/"):
        return None
    for service in _SERVED:
        if path == service.proxy_path or path.startswith(f"{service.proxy_path}/"):
            base = next(filter(None, map(environment.get, service.base_url_variables)), service.base_url)
            return _joined(service, base.rstrip("/"), path.removeprefix(service.proxy_path))
    return None


def _joined(service: Service, base: str, rest: str) -> str:
    """Join a base URL and a path. Some SDKs expect the base to end with the API's version, and others add that."""
    if base.endswith("/v1") and rest.startswith("/v1/") and service.versioned_paths:
        return base + rest.removeprefix("/v1")
    if not urlsplit(base).path and rest.startswith(service.versioned_paths):
        return f"{base}/v1{rest}"
    return base + rest


def bundles_in(environment: Variables) -> tuple[str, ...]:
    """Return the files of authorities that a process with this environment would trust."""
    paths = {os.path.abspath(environment[name]) for name in BUNDLE_VARIABLES if environment.get(name)}
    return tuple(sorted(filter(os.path.isfile, paths)))


@functools.cache
def server_context(host: str) -> ssl.SSLContext:
    """Return the TLS settings with which the proxy speaks as this host."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with _certificates_lock:
        _authority().issue_cert(host).configure_cert(context)
    return context


@functools.cache
def _authority() -> Any:
    import trustme

    return trustme.CA(organization_name="aes", path_length=0)


@functools.cache
def _write_bundle(theirs: tuple[str, ...], owner: int) -> str:
    """Return the path of a file with aes's authority, and the usual ones, which allowed hosts still need."""
    import certifi

    sources = {ssl.get_default_verify_paths().cafile or certifi.where(), *theirs}
    path = own_folder() / f"authorities-{digest(repr(theirs))}.pem"
    path.write_bytes(b"\n".join([_authority().cert_pem.bytes(), *(Path(source).read_bytes() for source in sources)]))
    return str(path)
