"""How a copy of aes, in a fork or in a process pool's worker, reaches its trial's tape.

Such a process has aes's patches, but the tape is in its parent. So it hands each call to the parent's proxy.
"""

import base64
import json
from collections.abc import Iterable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, to_builtins

from aes.capture.current import use_tape
from aes.capture.policy import Action, Refuse, Search, Send, TapePolicy
from aes.core.errors import Abort, Miss
from aes.core.exchange import Channel, Ending, Reply, Request
from aes.core.problem import Problem, ProblemKind, unseen_tool_call
from aes.core.text import Variables
from aes.recording import drift
from aes.settings import Settings

Headers = Iterable[tuple[str, str]]

ENVIRONMENT = "environment"
"""The proxy's path, after a token, that opens a route for a program and returns its variables."""
PROBLEM = "problem"
"""The proxy's path, after a token, that reports a problem."""
TOOL = "tool"
"""The proxy's path, after a token, at which a program asks whether a marked tool may run."""
_FRAMING = ("content-length", "transfer-encoding", "connection")


class ParentAddress(Struct, frozen=True):
    """All that another process needs to work for a trial. It can be pickled."""

    port: int
    token: str
    settings: Settings
    replays: bool
    serves_tools: bool
    given: tuple[str, ...]
    """The tools whose results the case gives."""


class ParentLink(TapePolicy):
    """The policy of a tape in another process. It passes every call and problem on to the trial's own tape."""

    def __init__(self, address: ParentAddress) -> None:
        super().__init__()
        self.address = address
        if address.replays:
            self.live_channels = frozenset()

    def relay(self, method: str, url: str, headers: Headers, content: bytes) -> Reply:
        """Return the reply to an HTTP request, once all of it has come."""
        sent = {name: value for name, value in headers if name.lower() not in _FRAMING}
        sent["Proxy-Authorization"] = basic_login(f"aes:{self.address.token}")
        return _ask(self.address.port, method, url, content, sent.items())

    def variables_for(self, environment: Variables) -> dict[str, str]:
        """Return what to add to the environment of a program that this process starts."""
        return dict(_post(self.address.port, self.address.token, ENVIRONMENT, dict(environment)))

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        """Only HTTP can be relayed. A marked tool or an MCP call runs unrecorded when live, and never in replay."""
        reason = f"{drift.describe(request)} is made in another process, where aes cannot record it. Use a thread."
        if self.address.serves_tools or request.url in self.address.given:
            return Refuse(reason)
        self.on_problem(Problem(ProblemKind.UNRECORDABLE, reason))
        self.on_problem(unseen_tool_call("a tool is called in another process", "Call it in a thread"))
        return Send()

    def on_tool_run(self, name: str) -> None:
        self.on_problem(unseen_tool_call(f"{name} is called in another process", "Call it in a thread", name))

    def on_problem(self, problem: Problem) -> None:
        _post(self.address.port, self.address.token, PROBLEM, to_builtins(problem))


def ask_to_run_tool(proxy_url: str, name: str) -> None:
    """In a program that a trial started: tell the trial of a marked tool's call. Raises `Miss` if it must not run."""
    proxy = urlsplit(proxy_url)
    if refusal := _post(proxy.port or 0, proxy.password or "", TOOL, name):
        raise Miss(refusal)


def _post(port: int, token: str, path: str, value: Any) -> Any:
    reply = _ask(port, "POST", f"/{token}/{path}", json.dumps(value).encode())
    if reply.ending is Ending.LOST:
        raise Abort("aes has ended")
    return json.loads(base64.b64decode(reply.base64))


def _ask(port: int, method: str, target: str, content: bytes, headers: Headers = ()) -> Reply:
    """Send a request to the proxy, and return its reply. If the connection breaks, the reply says so."""
    from http.client import HTTPConnection, HTTPException

    try:
        with use_tape(None), closing(HTTPConnection("127.0.0.1", port, timeout=None)) as connection:
            connection.request(method, target, content or None, dict(headers))
            response = connection.getresponse()
            body = base64.b64encode(response.read()).decode()
    except (OSError, HTTPException):
        return Reply(ending=Ending.LOST)
    kept = {name.lower(): value for name, value in response.getheaders() if name.lower() not in _FRAMING}
    return Reply(response.status, kept, base64=body)


def basic_login(credentials: str) -> str:
    """Return the value of a header that logs in as `user:password`."""
    return "Basic " + base64.b64encode(credentials.encode()).decode()
