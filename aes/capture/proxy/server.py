"""The proxy's connections: whose each is, and what it asks for."""

import asyncio
import base64
import contextlib
import json
import re
import socket
import ssl
import threading
from collections.abc import Mapping
from contextvars import Context
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11
from msgspec import convert

from aes.capture.current import TAPE_CONTEXT, TapeContext, use_tape
from aes.capture.parent import NOTICES
from aes.capture.proxy import environment, upstream
from aes.capture.proxy.answering import answer, let_out_unrecorded, target_of
from aes.capture.proxy.certificates import Authority
from aes.capture.proxy.peer import Peer, Refusal
from aes.capture.proxy.route import Route
from aes.capture.proxy.trial import TrialRoutes
from aes.core.errors import Abort
from aes.core.exchange import Channel
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.providers.calls import MODEL_HOSTS

_SECONDS_TO_SPEAK = 10.0
"""For a client in a tunnel. One that stays silent waits for the server to speak first, so it is no HTTP client."""
_ANY_URL = "to/"
"""The path, after a token, under which the hook for Node names a whole URL."""
_TLS_HANDSHAKE = b"\x16"
_HTTP_METHOD = re.compile(rb"[A-Z]{3,10} ")
_UNTRUSTED = (
    "a child process did not trust aes's certificate for {0}, so its call failed. "
    'Make it read SSL_CERT_FILE, or set allow_hosts = ["{0}"].'
)


class Proxy:
    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self._authority = Authority()
        self._routes: dict[str, Route] = {}
        """By token. A route stays after its trial, so that a late call is laid at the right case's door."""
        self._tasks: set[asyncio.Task[None]] = set()
        Context().run(threading.Thread(target=self._run, name="aes-proxy", daemon=True).start)

    def open_route(self, track: TapeContext, given: Mapping[str, str]) -> Route:
        route = Route(track, given)
        track.tape.rules.secrets.read_variables(given)
        track.tape.children(TrialRoutes).routes.append(route)
        self._routes[route.token] = route
        return route

    def variables_for(self, route: Route) -> dict[str, str]:
        with use_tape(None):
            return environment.variables_for(route, f"127.0.0.1:{self.port}", self._authority.bundle(route.environment))

    def _run(self) -> None:
        TAPE_CONTEXT.set(None)
        loop = asyncio.SelectorEventLoop()
        loop.run_until_complete(asyncio.start_server(self._accept, sock=self._listener, backlog=1024))
        loop.run_forever()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(self._serve(Peer(reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, peer: Peer) -> None:
        with contextlib.closing(peer), contextlib.suppress(OSError, EOFError, h11.ProtocolError):
            try:
                if head := await peer.request():
                    await self._dispatch(peer, head)
            except Refusal as refusal:
                await peer.refuse(refusal.status, refusal.message)
            except Abort as abort:
                await peer.refuse(400, str(abort))

    async def _dispatch(self, peer: Peer, head: h11.Request) -> None:
        target = head.target.decode()
        if target.startswith("/"):
            await self._take_at_base_url(peer, head, target)
            return
        route = self._route_of(head)
        if head.method == b"CONNECT":
            await self._take_tunnel(peer, route, _parsed(f"https://{target}"))
        else:
            await self._take(peer, route, head, _parsed(target))

    def _route_of(self, head: h11.Request) -> Route:
        credentials = dict(head.headers).get(b"proxy-authorization", b"").partition(b" ")[2]
        with contextlib.suppress(ValueError, KeyError):
            return self._routes[base64.b64decode(credentials).decode().partition(":")[2]]
        raise Refusal(407, "aes serves only the processes of its trials")

    def _is_own(self, url: SplitResult) -> bool:
        """A client may well send a request for a base URL through the proxy that it was given."""
        return url.hostname == "127.0.0.1" and url.port == self.port

    async def _take(self, peer: Peer, route: Route, head: h11.Request, url: SplitResult) -> None:
        if self._is_own(url):
            await self._take_at_base_url(peer, head, target_of(url))
        else:
            await answer(peer, route, head, url.geturl(), to_base_url=False)

    async def _take_at_base_url(self, peer: Peer, head: h11.Request, target: str) -> None:
        token, _, path = target.removeprefix("/").partition("/")
        route = self._routes.get(token)
        if route and path == NOTICES:
            await peer.answer(200, self._take_notice(route.track, *json.loads(await peer.content())))
        elif route and path.startswith(_ANY_URL):
            await answer(peer, route, head, _parsed(path.removeprefix(_ANY_URL)).geturl(), to_base_url=False)
        elif route and (url := environment.provider_url(path, route.environment)):
            await answer(peer, route, head, url, to_base_url=True)
        else:
            raise Refusal(404, "aes serves only the paths under the base URLs that it sets")

    async def _take_tunnel(self, peer: Peer, route: Route, place: SplitResult) -> None:
        """A tunnel to an allowed host is passed on unread. Any other is opened, and must hold HTTP."""
        host = place.hostname or ""
        port = upstream.port_of(place)
        peer.accept_tunnel()
        if not self._is_own(place) and route.track.tape.rules.allows(host, port):
            _note_allowed_tunnel(route.track, host)
            await peer.join(*await upstream.connect(place, route.environment, tls=False))
            return
        try:
            first = await asyncio.wait_for(peer.peek(), _SECONDS_TO_SPEAK)
        except TimeoutError:
            first = b"?"
        if not first:
            return
        is_tls = first.startswith(_TLS_HANDSHAKE)
        if not is_tls and not _HTTP_METHOD.match(first):
            let_out_unrecorded(route, "a child process's connection", place)
            await peer.join(*await upstream.connect(place, route.environment, tls=False))
            return
        try:
            await peer.enter_tunnel(self._authority.context_for(host) if is_tls else None)
        except ssl.SSLError:
            route.track.tape.report(Problem(ProblemKind.HARNESS, _UNTRUSTED.format(host)))
            return
        if head := await peer.request():
            scheme = "https" if is_tls else "http"
            usual_port = ":443" if is_tls else ":80"
            url = f"{scheme}://{place.netloc.removesuffix(usual_port)}{head.target.decode()}"
            await self._take(peer, route, head, _parsed(url))

    def _take_notice(self, track: TapeContext, subject: str, value: Any) -> Any:
        """Take what a `ParentLink` sends from another process."""
        tape = track.tape
        if subject == "environment":
            return self.variables_for(self.open_route(track, value))
        problem = convert(value, Problem)
        if tape.closed and problem.kind in (ProblemKind.MISS, ProblemKind.UNRECORDABLE):
            tape.report_late("a call in another process")
        elif problem.kind is ProblemKind.MISS:
            tape.refuse(track.channel, *problem.drift)
        else:
            tape.report(problem)
        return None


def _parsed(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise Refusal(400, "aes takes requests for http and https URLs")


def _note_allowed_tunnel(track: TapeContext, host: str) -> None:
    if track.channel is Channel.AGENT and MODEL_HOSTS.fullmatch(host):
        reason = f"allow_hosts keeps a child process's calls to {host} out of the transcript"
        track.tape.report(unseen_model_call(reason, "Take it out of allow_hosts"))
