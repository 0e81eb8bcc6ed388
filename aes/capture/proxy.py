"""The proxy through which other processes' calls reach their trials' tapes. Start with `open_route`.

One serves the whole run, from a thread of its own, as an agent may block the event loop while it waits for a child.
It listens on loopback, and serves only callers that hold a route's token. They come in two ways: to a provider's
base URL, which has the token in its path, or as to any HTTP proxy, with the token as the password.
"""

import asyncio
import base64
import contextlib
import functools
import json
import os
import re
import socket
import ssl
import threading
import urllib.request
from contextvars import Context
from http.client import responses
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import h11
from msgspec import convert

from aes import providers
from aes.capture import guard
from aes.capture.current import TAPE_CONTEXT, TapeContext, use_tape
from aes.capture.http import (
    DEFAULT_PORTS,
    HeaderList,
    HttpCall,
    allows_url,
    head_bytes,
    httpx,
    port_of,
    request_of,
    start,
    target_of,
)
from aes.capture.kernel.owners import OWNERS
from aes.capture.kernel.table import PROXY_PORT
from aes.capture.parent import ENVIRONMENT, PROBLEM, TOOL, Headers, basic_login
from aes.capture.routes import Route, bundles_in, provider_url, server_context
from aes.capture.tape import SECONDS_AFTER_A_MISS
from aes.core.errors import Abort
from aes.core.exchange import Ending, Reply
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.core.text import Variables, dumps
from aes.providers.calls import MODEL_HOSTS

_SECONDS_TO_SPEAK = 10.0
"""For a client in a tunnel. One that stays silent waits for the server to speak first, so it is no HTTP client."""
_ANY_URL = "to/"
"""The path, after a token, under which the hook for Node names a whole URL."""
_TLS_HANDSHAKE = b"\x16"
_HTTP_METHOD = re.compile(rb"[A-Z]{3,10} ")
MOST_REQUEST_BYTES = 256 * 2**20
_HOP_BY_HOP = frozenset(
    (
        *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"),
        *("proxy-authorization", "proxy-connection", "http2-settings"),
    )
)
_CHUNK = 2**16
_Request = tuple[str, str, HeaderList, bytes]
"""A method, a URL, headers and content."""
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_routes: dict[str, Route] = {}
"""By token. A route stays after its trial, so that a late call is reported against the right case."""
_tasks: set[asyncio.Task[None]] = set()
_lock = threading.Lock()


def open_route(context: TapeContext, given: Variables | None = None) -> Route:
    """Return a route for a process that is about to start. It closes when its trial ends.

    `given` is the environment that the process would have had, by default aes's own.
    """
    with _lock, use_tape(None):
        route = Route(context, dict(os.environ) if given is None else given, _listen(os.getpid()))
    OWNERS.cells[PROXY_PORT] = route.port
    context.tape.rules.secrets.read_variables(route.environment)
    context.tape.routes.append(route)
    _routes[route.token] = route
    return route


def find_route(pid: int, proxy_url: str) -> Route | None:
    """Return a process's route, by the value of `AES_PROXY` that it was given, or else by its id."""
    token = proxy_url.rpartition("@")[0].rpartition(":")[2]
    return _routes.get(token) or next((route for route in list(_routes.values()) if route.pid == pid), None)


def route_for_jobs(context: TapeContext) -> Route:
    """Return the route for all the jobs that a trial gives to process pools."""
    opened = (route for route in context.tape.routes if route.is_for_jobs and route.context.channel is context.channel)
    route: Route = next(opened, None) or open_route(context)  # Two threads may both open one, which does no harm.
    route.is_for_jobs = True
    return route


@functools.cache
def _listen(pid: int) -> int:
    """Start the proxy, and return its port. A fork has none of its parent's threads, so each process has its own."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(_serve(_Client(reader, writer)))
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)

    def run() -> None:
        TAPE_CONTEXT.set(None)
        loop = asyncio.SelectorEventLoop()
        loop.run_until_complete(asyncio.start_server(accept, sock=listener, backlog=1024))
        loop.run_forever()

    Context().run(threading.Thread(target=run, name="aes-proxy", daemon=True).start)
    return int(listener.getsockname()[1])


# Whose request it is, and what it asks for


class _Refusal(Exception):
    """The status and message with which the proxy answers a request that it does not take."""


async def _serve(client: "_Client") -> None:
    with contextlib.closing(client), contextlib.suppress(OSError, EOFError, h11.ProtocolError):
        try:
            await _dispatch(client)
        except (_Refusal, Abort) as error:
            status, message = error.args if isinstance(error, _Refusal) else (400, str(error))
            await client.answer(status, {"error": {"type": "aes_proxy", "message": message}})


async def _dispatch(client: "_Client") -> None:
    await client.read_head()
    if client.target.startswith("/"):
        await _serve_path(client, client.target)
    elif client.method == "CONNECT":
        await _serve_tunnel(client, _route_of(client), _parse(f"https://{client.target}"))
    else:
        await _serve_url(client, _route_of(client), _parse(client.target))


def _route_of(client: "_Client") -> Route:
    credentials = dict(client.headers).get("proxy-authorization", "").partition(" ")[2]
    with contextlib.suppress(ValueError, KeyError):
        return _routes[base64.b64decode(credentials).decode().partition(":")[2]]
    raise _Refusal(407, "aes serves only the processes of its trials")


def _parse(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise _Refusal(400, "aes takes requests for http and https URLs")


def _is_proxy(url: SplitResult, route: Route) -> bool:
    """Whether a URL is the proxy's own. A client may well send a request for a base URL through its HTTP proxy."""
    return url.hostname == "127.0.0.1" and url.port == route.port


async def _serve_url(client: "_Client", route: Route, url: SplitResult) -> None:
    if _is_proxy(url, route):
        await _serve_path(client, target_of(url))
    else:
        await _answer(client, route, url.geturl())


async def _serve_path(client: "_Client", target: str) -> None:
    """Serve a request to the proxy's own address, whose path starts with a route's token."""
    token, _, path = target.removeprefix("/").partition("/")
    route = _routes.get(token)
    if route and path == ENVIRONMENT:
        await client.answer(200, open_route(route.context, json.loads(await client.content())).variables())
    elif route and path == PROBLEM:
        _report_for_child(route.context, convert(json.loads(await client.content()), Problem))
        await client.answer(200, None)
    elif route and path == TOOL:
        await client.answer(200, _refusal_of_tool(route.context, json.loads(await client.content())))
    elif route and path.startswith(_ANY_URL):
        await _answer(client, route, _parse(path.removeprefix(_ANY_URL)).geturl())
    elif route and (url := provider_url(path, route.environment)):
        await _answer(client, route, url, to_provider=True)
    else:
        raise _Refusal(404, "aes serves only the paths under the base URLs that it sets")


def _report_for_child(context: TapeContext, problem: Problem) -> None:
    """Report a problem that a `ParentLink` met in another process."""
    match problem.kind:
        case ProblemKind.MISS | ProblemKind.UNRECORDABLE if context.tape.closed:
            context.tape.report_late("a call in another process")
        case ProblemKind.MISS:
            context.tape.refuse(context.channel, *problem.drift)
        case _:
            context.tape.report(problem)


def _refusal_of_tool(context: TapeContext, name: str) -> str:
    """Report that a program calls a marked tool. Return why it must not run, or nothing in a live trial."""
    reason = (
        f"the marked tool `{name}` is called in another program, where aes cannot record it. Name the Python function "
        'as the agent, such as "agent:run", or take the mark off to let the tool run in replay.'
    )
    if context.serves_tools:
        _report_for_child(context, Problem(ProblemKind.MISS, reason, drift=(Drift(reason),)))
        return reason
    context.tape.report(Problem(ProblemKind.UNRECORDABLE, reason))
    return ""


async def _serve_tunnel(client: "_Client", route: Route, place: SplitResult) -> None:
    """Serve a CONNECT. A tunnel to an allowed host is passed on unread. Any other is opened, and must hold HTTP."""
    context = route.context
    client.accept_tunnel()
    if not _is_proxy(place, route) and allows_url(context.tape.rules, place.geturl()):
        if context.is_agents and MODEL_HOSTS.fullmatch(place.hostname or ""):
            reason = f"allow_hosts keeps a child process's calls to {place.hostname} out of the transcript"
            context.tape.report(unseen_model_call(reason, "Take it out of allow_hosts"))
    else:
        first = await client.peek()
        is_tls = first.startswith(_TLS_HANDSHAKE)
        if is_tls or _HTTP_METHOD.match(first):
            await _read_tunnel(client, route, place, is_tls=is_tls)
            return
        if not first:
            return
        guard.refuse_unrecordable(route.context, "a child process's connection", place.hostname or "", port_of(place))
    await client.join(*await _connect(place, route.environment, tls=False))


async def _read_tunnel(client: "_Client", route: Route, place: SplitResult, *, is_tls: bool) -> None:
    try:
        await client.enter_tunnel(server_context(place.hostname or "") if is_tls else None)
    except ssl.SSLError:
        route.context.tape.report(
            Problem(
                ProblemKind.HARNESS,
                f"a child process did not trust aes's certificate for {place.hostname}, so its call failed. "
                f'Make it read SSL_CERT_FILE, or set allow_hosts = ["{place.hostname}"].',
            )
        )
        return
    await client.read_head()
    scheme = "https" if is_tls else "http"
    netloc = place.netloc.removesuffix(f":{DEFAULT_PORTS[scheme]}")
    await _serve_url(client, route, _parse(f"{scheme}://{netloc}{client.target}"))


# Answering one request: from the tape, or from the network and onto the tape


async def _answer(client: "_Client", route: Route, url: str, *, to_provider: bool = False) -> None:
    content = await client.content()
    if dict(client.headers).get("upgrade", "").lower() == "websocket":
        await _pass_websocket(client, route, urlsplit(url))
        return
    headers = [(name, value) for name, value in client.headers if name not in (*_HOP_BY_HOP, "accept-encoding")]
    headers.append(("accept-encoding", "identity"))  # The child may know an encoding that aes cannot undo.
    request = (client.method, url, headers, content)
    call = _put_on_tape(route, request, to_provider=to_provider)
    if call.reply:
        await _play(client, route, call, call.reply)
        return
    # A failure is dropped: the tape has it, and the child is cut off as the provider cut aes off.
    jobs = [asyncio.create_task(job) for job in (_forward(client, route, request, call), client.wait_for_hang_up())]
    try:
        await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        call.abandon()


def _put_on_tape(route: Route, request: _Request, *, to_provider: bool) -> HttpCall:
    method, url, headers, content = request
    context = route.context
    tape = context.tape
    if providers.is_model_call(request_of(method, url, dict(headers), content, to_provider=to_provider)):
        route.note_model_call()
    try:
        return start(context, *request, to_provider=to_provider)
    finally:
        # The child may retry for ever, and block its starter.
        if tape.is_stale and not tape.policy.is_shared:
            asyncio.get_running_loop().call_later(SECONDS_AFTER_A_MISS, route.end_process)


async def _pass_websocket(client: "_Client", route: Route, url: SplitResult) -> None:
    kept = [(name, value) for name, value in client.headers if name != "host" and not name.startswith("proxy-")]
    head = head_bytes(f"GET {target_of(url)} HTTP/1.1", [("host", url.netloc), *kept])
    guard.note_model_call(route.context, url.hostname or "", head)
    guard.refuse_unrecordable(route.context, "a child process's WebSocket", url.hostname or "", port_of(url))
    reader, writer = await _connect(url, route.environment, tls=url.scheme == "https")
    writer.write(head)
    await client.join(reader, writer)


async def _play(client: "_Client", route: Route, call: HttpCall, reply: Reply) -> None:
    """Send a recorded reply, and end it as it ended when it was recorded."""
    if reply.status:
        headers, chunks = call.served(reply)
        await client.begin(reply.status, headers)
        for chunk in chunks:
            await client.send(h11.Data(chunk))
    if reply.ending is Ending.WHOLE:
        await client.send(h11.EndOfMessage())
    elif reply.ending is not Ending.LOST:
        route.awaited.append(call)
        await client.wait_for_hang_up()
        if not route.context.tape.closed:
            route.awaited.remove(call)


async def _forward(client: "_Client", route: Route, request: _Request, call: HttpCall) -> None:
    """Make the real call, with no time limit: the child and the trial have theirs."""
    method, url, headers, content = request
    await call.pause()
    if change := call.change:
        url, headers, content = change.url, list(change.headers.items()), change.content
    with call.going_out():
        transport = _transport(_users_proxy(urlsplit(url), route.environment), bundles_in(route.environment))
        encoded = [(name, value.encode("latin-1")) for name, value in headers]
        response = await transport.handle_async_request(httpx().Request(method, url, headers=encoded, content=content))
        async with contextlib.aclosing(response):
            head = (response.status_code, response.headers.multi_items())
            call.begin(*head)
            with contextlib.suppress(ConnectionError):  # A child that has hung up is no fault of the provider's.
                await client.begin(*head)
                async for chunk in response.aiter_raw():
                    call.feed(chunk)
                    await client.send(h11.Data(chunk))
                call.end()
                await client.send(h11.EndOfMessage())


# Real connections. They go the way that the child's own environment says, through the user's proxy if there is one.


async def _connect(url: SplitResult, environment: Variables, *, tls: bool) -> _Streams:
    """Open a connection to the URL's host. Raises `OSError`."""
    if proxy := _users_proxy(url, environment):
        reader, writer = await _open_tunnel(urlsplit(proxy), url, environment)
    else:
        reader, writer = await asyncio.open_connection(url.hostname, port_of(url))
    if tls:
        await writer.start_tls(_trusting(bundles_in(environment)), server_hostname=url.hostname)
    return reader, writer


async def _open_tunnel(proxy: SplitResult, url: SplitResult, environment: Variables) -> _Streams:
    tls = _trusting(bundles_in(environment)) if proxy.scheme == "https" else None
    reader, writer = await asyncio.open_connection(proxy.hostname, port_of(proxy), ssl=tls)
    place = url.netloc if url.port else f"{url.netloc}:{port_of(url)}"
    headers = {"Host": place}
    if proxy.username:
        headers["Proxy-Authorization"] = basic_login(unquote(f"{proxy.username}:{proxy.password or ''}"))
    writer.write(head_bytes(f"CONNECT {place} HTTP/1.1", headers.items()))
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.partition(b" ")[2].startswith(b"2"):
        writer.close()
        raise ConnectionRefusedError(f"the proxy at {proxy.hostname} refused a tunnel to {place}")
    return reader, writer


def _users_proxy(url: SplitResult, environment: Variables) -> str | None:
    def setting(name: str) -> str:
        return environment.get(f"{name}_proxy") or environment.get(f"{name.upper()}_PROXY", "")

    proxy = setting(url.scheme) or setting("all")
    is_exempt = urllib.request.proxy_bypass_environment(url.netloc, {"no": setting("no")})  # type: ignore[attr-defined]
    if not proxy or is_exempt:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _transport(proxy: str | None, bundles: tuple[str, ...]) -> Any:
    """Return a transport that keeps no connection, since one that the server had closed would fail a child's call."""
    limits = httpx().Limits(max_connections=None, max_keepalive_connections=0)
    return httpx().AsyncHTTPTransport(proxy=proxy, verify=_trusting(bundles), limits=limits)


@functools.cache
def _trusting(bundles: tuple[str, ...]) -> ssl.SSLContext:
    context: ssl.SSLContext = httpx().create_ssl_context()
    for bundle in bundles:
        context.load_verify_locations(bundle)
    return context


# The child's side


class _Client:
    """A child's connection. It carries one request, perhaps in a tunnel, so its end means that the child hung up."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._transport: Any = writer.transport
        self._http = h11.Connection(h11.SERVER)

    async def read_head(self) -> None:
        """Read a request's `method`, `target` and `headers`. Raises `EOFError` if the child has sent none."""
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise EOFError
        self.method = head.method.decode()
        self.target = head.target.decode()
        self.headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]

    async def content(self) -> bytes:
        content = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            content += event.data
            if len(content) > MOST_REQUEST_BYTES:
                raise _Refusal(413, f"aes takes requests of up to {MOST_REQUEST_BYTES // 2**20} MB")
        return bytes(content)

    async def wait_for_hang_up(self) -> None:
        with contextlib.suppress(OSError):
            while await self._reader.read(_CHUNK):
                pass

    async def begin(self, status: int, headers: Headers) -> None:
        kept = [(name.encode(), value.encode()) for name, value in headers if name not in _HOP_BY_HOP]
        reason = responses.get(status, "")
        await self.send(h11.Response(status_code=status, reason=reason, headers=[*kept, (b"connection", b"close")]))

    async def answer(self, status: int, value: Any) -> None:
        headers = [("content-type", "application/json"), ("x-should-retry", "false")]
        if status == 407:  # git sends no credentials until it is asked.
            headers.append(("proxy-authenticate", 'Basic realm="aes"'))
        await self.begin(status, headers)
        await self.send(h11.Data(dumps(value).encode(errors="backslashreplace")), h11.EndOfMessage())

    def accept_tunnel(self) -> None:
        """Answer a CONNECT. Nothing more is read until `enter_tunnel` or `join`."""
        self._transport.pause_reading()
        self._writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._http = h11.Connection(h11.SERVER)

    async def peek(self) -> bytes:
        """Return the first bytes in the tunnel. They stay unread, as TLS must get them from the socket itself.

        For a child that stays silent, it is `?`.
        """
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        with self._writer.get_extra_info("socket").dup() as twin:
            loop.add_reader(twin, readable.set)
            try:
                await asyncio.wait_for(readable.wait(), _SECONDS_TO_SPEAK)
            except TimeoutError:
                return b"?"
            finally:
                loop.remove_reader(twin)
            return bytes(twin.recv(16, socket.MSG_PEEK))

    async def enter_tunnel(self, tls: ssl.SSLContext | None) -> None:
        if tls:
            await self._writer.start_tls(tls)
        else:
            self._transport.resume_reading()

    async def join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass bytes both ways, unread, until the other side ends."""
        self._transport.resume_reading()
        writer.write(self._http.trailing_data[0])
        sending = asyncio.create_task(_copy(self._reader, writer))
        try:
            await _copy(reader, self._writer)
        finally:
            sending.cancel()
            writer.close()

    def close(self) -> None:
        _end_output(self._writer)  # A fork may hold a copy of the socket, which closing alone would leave open.
        self._writer.close()

    async def _next_event(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                await self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self._http.receive_data(await self._reader.read(_CHUNK))
        return event

    async def send(self, *events: h11.Event) -> None:
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        await self._writer.drain()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while chunk := await reader.read(_CHUNK):
            writer.write(chunk)
            await writer.drain()
    _end_output(writer)
    if not writer.can_write_eof():
        writer.close()


def _end_output(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        if not writer.is_closing() and writer.can_write_eof():
            writer.write_eof()
