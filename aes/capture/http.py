"""Puts an HTTP call on a tape. The adapters in `clients`, and the proxy, all go through this module.

`start` makes a request into an `HttpCall`, and `respond` plays its recorded reply or records the real one. The last
part of the file turns bodies into what a recording stores.
"""

import asyncio
import base64
import codecs
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import ipaddress
import json
import math
import socket
import threading
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec
from msgspec import Struct

from aes import providers
from aes.capture.current import OWN_PORTS, OWN_PROCESSES, Function, TapeContext, in_trials, served_trials, use_tape
from aes.capture.kernel.owners import unguarded
from aes.capture.offered_tools import WATCH
from aes.capture.parent import Headers, ParentLink
from aes.capture.policy import USE_A_VARIANT
from aes.capture.tape import Tape
from aes.capture.telemetry import is_telemetry
from aes.core.errors import Miss
from aes.core.exchange import GIVEN_UP, LAYOUTS, Channel, Ending, Exchange, Reply, Request, lay_out
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.core.text import JsonObject, without
from aes.core.values import MOST_RECORDED_BYTES
from aes.providers.calls import signing_keys
from aes.providers.environment import PLACEHOLDER_KEY
from aes.providers.events import split_events
from aes.recording.drift import address
from aes.recording.headers import sent_with
from aes.recording.lookup import Rules
from aes.recording.match import query_fields

HeaderList = list[tuple[str, str]]
HeadersByName = dict[str, str]
"""The names are in lower case."""
Lost = Callable[[str], Exception]
"""Takes the name of a recorded error, and returns what a client raises when its connection is lost in that way."""

_KEPT_HEADERS = frozenset(
    (
        *("content-type", "content-disposition", "content-range", "location", "link", "etag", "last-modified"),
        *("retry-after", "retry-after-ms", "x-should-retry", "mcp-session-id", "x-amzn-errortype"),
        *("x-goog-upload-url", "x-goog-upload-status"),
    )
)
_JSON = {"content-type": "application/json"}
LOST = "the connection was lost (as played by aes)"
_BODY_HEADERS = frozenset(
    ("content-length", "content-encoding", "transfer-encoding", "content-md5", "content-digest", "digest")
)
_FIRST_FREE_PORT = 32768
"""Systems hand out free ports from this number up."""


class ChangedRequest(Struct, frozen=True):
    """The request that goes out in place of the client's request. Its host is the same, and it is not compressed."""

    url: str
    headers: HeadersByName
    content: bytes

    def target_like(self, target: str) -> str:
        """Return the request line's target in the form of the client's own: a path, or for a proxy the whole URL."""
        return target_of(urlsplit(self.url)) if target.startswith("/") else self.url


class HttpCall:
    """A request that a trial makes.

    If `reply` is set, the adapter serves it. Otherwise it waits `delay` seconds, makes the real call inside
    `going_out`, and reports with `begin`, `feed` and `end`. Any thread may end a call, and only the first end counts.
    If `change` is set, the tape has that request, and it must go out in place of the client's.

    A call with neither an exchange nor a reply goes out unrecorded, and what is reported of it is dropped.
    """

    def __init__(
        self,
        context: TapeContext,
        exchange: Exchange | None = None,
        reply: Reply | None = None,
        change: ChangedRequest | None = None,
        timeout: float | None = None,
    ) -> None:
        self.reply = reply
        self.change = change
        self.delay = 0.0
        self.is_recorded = exchange is not None
        self._context = context
        self._exchange = exchange
        self._is_head = exchange and exchange.request.method == "HEAD"
        self._ending = threading.RLock()
        self._status = 0
        self._headers: HeadersByName = {}
        self._chunks: list[bytes] = []
        self._size = 0
        self._wants_more = False
        self._timeout = timeout
        self._waiting_since = self._longest_wait = 0.0
        if exchange and not reply:
            self.delay = context.tape.wait_for_turn() if exchange.request.api else 0.0
            self._started = self._waiting_since = time.monotonic() + self.delay
            context.tape.call_began(self.abandon)

    def served(self, reply: Reply) -> tuple[HeaderList, list[bytes]]:
        """Return the headers and the chunks of the call's reply, with a content length that fits them."""
        headers = dict(reply.headers)
        chunks = reply.chunks()
        if reply.ending is Ending.WHOLE and not reply.streamed and not self._is_head:
            headers["content-length"] = str(sum(map(len, chunks)))
        return list(headers.items()), chunks

    async def pause(self) -> None:
        """Wait for the call's delay. This always yields to the loop, or timeouts could never fire in replay."""
        await asyncio.sleep(self.delay)
        if self.reply and self.reply.ending is Ending.CANCELLED:
            await asyncio.Future()  # As when it was recorded, no answer comes before the caller gives up.

    @contextlib.contextmanager
    def going_out(self) -> Iterator[None]:
        """Turn capture off for the real call, so that no lower layer records it again and the guard lets it pass."""
        with use_tape(None), unguarded(), self.reading():
            yield

    def read_too_far(self) -> BaseException:
        """Report that the client reads on where the recorded one had stopped, and return the error to raise."""
        drift = Drift("a response is read further than it was when it was recorded")
        return self._context.tape.refuse(self._context.channel, drift)

    def begin(self, status: int, headers: Headers) -> None:
        pairs = [(name.lower(), value) for name, value in headers]
        if self.is_recorded:
            self._context.tape.rules.secrets.read_headers(pair for pair in pairs if pair[0] == "set-cookie")
        self._end_wait()
        self._status = status
        self._headers = dict(pairs)

    def feed(self, chunk: bytes) -> None:
        """Record bytes of the body, still encoded as the headers given to `begin` say."""
        if self._wants_more:
            self._end_wait()
        self._wants_more = False
        self._size += len(chunk)
        if self._exchange and self._size <= MOST_RECORDED_BYTES:
            self._chunks.append(chunk)
        else:
            self._chunks.clear()

    def want_more(self) -> None:
        """Note that the client waits for the next chunk. If it closes the response now, it gave up waiting."""
        self._wants_more = True
        self._waiting_since = time.monotonic()

    def _end_wait(self) -> None:
        self._longest_wait = max(self._longest_wait, time.monotonic() - self._waiting_since)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """End the call as lost if the block raises an error, and abandon it if the block is cancelled."""
        try:
            yield
        except Exception as error:
            self.end(Ending.LOST, error)
            raise
        except BaseException:
            self.abandon()
            raise

    def end(self, ending: Ending = Ending.WHOLE, error: BaseException | None = None) -> None:
        """Put the reply on the tape. Only the first ending counts, so an adapter may report a close after the end."""
        with self._ending:  # The trial may end in one thread as the call does in another.
            exchange = self._exchange
            self._exchange = None
            if exchange:
                try:
                    self._record(exchange, ending, error)
                finally:
                    self._context.tape.call_ended(self.abandon, exchange)

    def abandon(self) -> None:
        """End the call because the client has closed or cancelled it."""
        self.end(Ending.CLOSED if self._status else Ending.CANCELLED)

    def _record(self, exchange: Exchange, ending: Ending, error: BaseException | None) -> None:
        tape = self._context.tape
        headers = self._headers
        exchange.seconds = round(max(time.monotonic() - self._started, 0), 3)
        # Connecting and sending are part of the first wait, and may have had time limits of their own.
        exchange.wait = min(round(self._longest_wait, 2), self._timeout or math.inf)
        content = b"".join(self._chunks)
        self._chunks = []
        bodiless = self._status in (204, 304) or (self._status and self._is_head)
        if bodiless or headers.get("content-length") == str(self._size):
            ending = Ending.WHOLE
        kept = _KEPT_HEADERS.union(name.lower() for name in tape.rules.settings.keep_headers)
        if self._is_head:
            kept |= {"content-length"}
        why_undecoded = ""
        try:
            content = decompress(content, headers.get("content-encoding", ""))
        except ValueError as failure:
            kept |= {"content-encoding"}
            why_undecoded = str(failure)
        host = urlsplit(exchange.request.url).hostname
        if max(self._size, len(content)) > MOST_RECORDED_BYTES:
            content = b""
            message = f"a reply from {host} is over the limit of {MOST_RECORDED_BYTES // 2**20} MB"
            remedy = "Mark the tool that downloads it with @aes.tool, or list the host in allow_hosts."
            tape.report(Problem(ProblemKind.UNRECORDABLE, message, remedy))
        body = reply_body(content, headers.get("content-type", ""), whole=ending is Ending.WHOLE)
        if why_undecoded and "base64" in body:
            message = f"aes cannot read a reply from {host} ({why_undecoded}), so it cannot hide the secrets in it"
            remedy = "Ask for gzip with Accept-Encoding, or list the host in allow_hosts."
            tape.report(Problem(ProblemKind.UNRECORDABLE, message, remedy))
        if ending is Ending.CLOSED and providers.is_finished(body.get("text", [])):
            ending = Ending.WHOLE
        cause = type(error).__name__ if error and ending is Ending.LOST else ""
        if ending is Ending.CLOSED and self._wants_more:
            cause = GIVEN_UP
        stored = {name: headers[name] for name in sorted(kept) if name in headers}
        exchange.reply = Reply(self._status, stored, ending=ending, error=cause, **body)
        exchange.cost = providers.cost_of(exchange)


class PlayedResponse:
    """A recorded reply for a client to read. Iterating over it, blocking or async, gives the chunks of its body.

    If the reply has no status, creating this raises at once.
    """

    def __init__(self, call: HttpCall, lost: Lost) -> None:
        reply = call.reply
        assert reply
        self.status = reply.status
        self._given_up = reply.given_up
        self._lost = lost(reply.error) if reply.ending is Ending.LOST else None
        # httpx's response refers to itself, so it outlasts the trial. Through the call it would keep the recording.
        self._unfinished = None if reply.ending is Ending.WHOLE else call
        if not self.status:
            self._check_whole()
        self.headers, self.chunks = call.served(reply)

    def __iter__(self) -> Iterator[bytes]:
        yield from self.chunks
        self._check_whole()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks:
            yield chunk
        await self.wait_for_more()

    async def wait_for_more(self) -> None:
        """Return if the body ended after its chunks. If the recorded client gave up waiting there, wait for ever."""
        if self._unfinished and self._given_up:
            await asyncio.Future()
        self._check_whole()

    def close(self) -> None:
        """Do nothing, as no connection is open."""

    async def aclose(self) -> None:
        """Do nothing, as no connection is open."""

    def _check_whole(self) -> None:
        if self._unfinished:
            raise self._lost or self._unfinished.read_too_far()


class TeedBody:
    """The body of a real response, which is recorded as the client iterates over it."""

    def __init__(self, call: HttpCall, real: Any) -> None:
        self._call = call
        self._real = real

    def __iter__(self) -> Iterator[bytes]:
        self._call.want_more()
        with self._call.reading():
            for chunk in self._real:
                self._call.feed(chunk)
                yield chunk
                self._call.want_more()
        self._call.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._call.want_more()
        with self._call.reading():
            async for chunk in self._real:
                self._call.feed(chunk)
                yield chunk
                self._call.want_more()
        self._call.end()

    def close(self) -> None:
        self._call.abandon()
        self._real.close()

    async def aclose(self) -> None:
        self._call.abandon()
        await self._real.aclose()


Play = Callable[[HttpCall], Any]
"""Builds a client's response from the recorded reply."""
Send = Callable[[ChangedRequest | None], Any]
"""Makes the real call, with the changed request if there is one. For an async client it returns an awaitable."""
Tee = Callable[[HttpCall, Any], Any]
"""Takes the real response, and returns one that is recorded as it is read."""


def respond(call: HttpCall, *, play: Play, send: Send, tee: Tee) -> Any:
    """Return the client's response to a call that `start` returned, by an adapter's three steps."""
    if call.reply:
        return play(call)
    if call.delay:
        time.sleep(call.delay)
    with call.going_out():
        response = send(call.change)
        return tee(call, response) if call.is_recorded else response


async def respond_async(call: HttpCall, *, play: Play, send: Send, tee: Tee) -> Any:
    """Do as `respond` does, for an async client."""
    await call.pause()
    if call.reply:
        return play(call)
    with call.going_out():
        response = await send(call.change)
        return tee(call, response) if call.is_recorded else response


@functools.cache
def httpx() -> Any:
    """Return the library for aes's own requests: whichever of httpx2 and httpx the installed SDKs brought."""
    return importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")


def start(
    context: TapeContext,
    method: str,
    url: str,
    headers: Headers,
    content: bytes,
    timeout: Any = None,
    *,
    to_provider: bool = False,
) -> HttpCall:
    """Put a request on the tape, unless it is telemetry or its host is allowed.

    The first request that the tape refuses gets a reply with status 400. A later one raises `Abort`.
    `timeout` is the seconds for which the client waits for the server's next bytes, where it is a number.
    `to_provider` says that the address is a model provider's, whatever the request looks like.
    """
    tape = context.tape
    rules = tape.rules
    if isinstance(tape.policy, ParentLink):
        return HttpCall(context, reply=tape.policy.relay(method, url, headers, content))
    if allows_url(rules, url):
        _, body = request_body(content, "")
        _note_unseen(context, Request(method=method.upper(), url=url, body=body), "allow_hosts")
        return HttpCall(context)
    named = {name.lower(): value for name, value in headers}
    if is_telemetry(method, url, named, content) and not _holds(tape, url):
        return HttpCall(context, reply=Reply(200, _JSON, text=["{}"]) if context.replays else None)
    rules.secrets.read_headers(named.items())
    rules.secrets.variables.update(signing_keys(named))  # These are never sent, but replay needs stand-ins.
    request = request_of(method, url, named, content, to_provider=to_provider)
    check_is_remote(context, request)
    _note_for_dependent_trials(tape, request)
    if context.is_agents and (watch := WATCH.get()):
        watch.note_request(request)
    if tape.group.shared and (rules.is_shared(url) or tape.group.shared.lookup.is_cached(request)):
        _note_unseen(context, request, "shared_requests")
        context = TapeContext(tape.group.shared, Channel.AGENT)
    elif tape.policy.is_shared and providers.is_chat(request):
        context = TapeContext(tape.group.caller_of(request) or tape, Channel.AGENT)
    sent = sent_with(request, named, timeout if isinstance(timeout, int | float) else _declared_timeout(named))
    try:
        exchange, answered = context.tape.play(context.channel, request, sent)
        is_changed = not answered and exchange.request != request
        change = _changed_request(context, exchange.request, named) if is_changed else None
    except Miss as miss:
        # SDKs retry a transport's exception, and take their time over it. They do not retry this.
        error = json.dumps({"error": {"type": "aes_replay_miss", "message": str(miss)}})
        return HttpCall(context, reply=Reply(400, _JSON | {"x-should-retry": "false"}, text=[error]))
    return HttpCall(context, exchange, exchange.reply if answered else None, change, sent.timeout)


def _declared_timeout(headers: HeadersByName) -> float | None:
    """Return the timeout that a model's SDK names in a header, which is how that of another process is known."""
    declared = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout") or ""
    return float(declared) if declared.replace(".", "", 1).isdecimal() else None


@in_trials
def wrap_identity_token(context: TapeContext, real: Function, auth: Any) -> Any:
    """Stand in for the machine's proof of identity in replay. While recording, a sign-in may be live at any time."""
    return PLACEHOLDER_KEY if (context.tape.group.shared or context.tape).replays(Channel.AGENT) else real(auth)


def allows_url(rules: Rules, url: str) -> bool:
    """Whether `allow_hosts` names the URL's host. A URL that cannot be parsed is not allowed."""
    if not rules.settings.allow_hosts:
        return False
    try:
        parts = urlsplit(url)
        return parts.hostname is not None and rules.allows(parts.hostname, port_of(parts))
    except ValueError:
        return False


def _holds(tape: Tape, url: str) -> bool:
    """Whether the trial's own take has a call to this URL, as it is older than the rule that drops such calls."""
    is_own_replay = tape.replays(Channel.AGENT) and not tape.policy.is_shared
    return is_own_replay and any(exchange.request.url == url for exchange in tape.recorded.exchanges)


def check_is_remote(context: TapeContext, request: Request) -> None:
    """Report a call of a service that the project's own code runs. Replaying it would leave that code unrun.

    A child that serves a model is a provider, so it is remote.
    """
    if not (OWN_PORTS or OWN_PROCESSES):
        return
    with contextlib.suppress(ValueError):
        parts = urlsplit(request.url)
        port = port_of(parts)
        if is_local(parts.hostname or "") and (port in OWN_PORTS or (not request.api and port in _ports_of_children())):
            is_fixed = OWN_PORTS.get(port, port < _FIRST_FREE_PORT)
            place = parts.netloc if is_fixed else parts.hostname
            reason = (
                f"the agent calls a service of its own at {parts.netloc}, whose code would not run in replay. "
                f'Let the call through with allow_hosts = ["{place}"], or call the app with a test client.'
            )
            kind = ProblemKind.MISS if context.replays else ProblemKind.UNRECORDABLE
            context.tape.report(Problem(kind, reason))


def _ports_of_children() -> Iterator[int]:
    """Yield the ports on which the project's processes, and their children, listen."""
    import psutil

    for pid in list(OWN_PROCESSES):
        if not psutil.pid_exists(pid):
            OWN_PROCESSES.discard(pid)
        with contextlib.suppress(psutil.Error):
            for process in (child := psutil.Process(pid), *child.children(recursive=True)):
                yield from (each.laddr[1] for each in process.net_connections("tcp") if each.status == "LISTEN")


def _changed_request(context: TapeContext, request: Request, headers: HeadersByName) -> ChangedRequest:
    """Encode a request that the tape has changed. Raises `Miss` or `Abort` where a signature covers the old one."""
    if signing_keys(headers):
        reason = f"the request to {address(request)} is signed, so aes cannot change its model. {USE_A_VARIANT}"
        raise context.tape.refuse(context.channel, Drift(reason))
    content = json.dumps(request.body, separators=(",", ":")).encode()
    kept = without(headers, *_BODY_HEADERS)
    return ChangedRequest(request.url, kept | {"content-length": str(len(content))}, content)


def request_of(method: str, url: str, headers: HeadersByName, content: bytes, *, to_provider: bool) -> Request:
    """Return the request as a tape takes it."""
    with contextlib.suppress(ValueError):
        content = decompress(content, headers.get("content-encoding", ""))
    form, body = request_body(content, headers.get("content-type", ""))
    api = providers.recognise(urlsplit(url).path, body, to_provider or "x-stainless-lang" in headers)
    return Request(method=method.upper(), url=url, api=api, form=form, body=body)


def _note_for_dependent_trials(tape: Tape, request: Request) -> None:
    """If the caller is a queue's worker, tell the other trials that gave it jobs that they cannot see this call."""
    for dependent in served_trials() - {tape}:
        if providers.is_model_call(request) and not tape.policy.is_shared:
            reason = "a worker that another trial started took a job from this one's queue, and called a model"
            remedy = "Start a worker in each trial, or use a ThreadPoolExecutor"
            dependent.report(unseen_model_call(reason, remedy, is_chat=providers.is_chat(request)))


def _note_unseen(context: TapeContext, request: Request, setting: str) -> None:
    """Report a blind spot if a request that a setting keeps off the trial's tape is a model call."""
    if context.is_agents and providers.is_model_call(request):
        reason = f"{setting} keeps a model call to {address(request)} out of the transcript"
        context.tape.report(unseen_model_call(reason, f"Take it out of {setting}", is_chat=providers.is_chat(request)))


# URLs and heads

DEFAULT_PORTS = {"http": 80, "https": 443}


@functools.lru_cache(maxsize=256)
def is_local(host: str) -> bool:
    """Whether a name or an address is this machine's."""
    if address := as_address(host):
        return address.is_loopback or address.is_unspecified
    return host.lower().rstrip(".") in ("", "localhost", socket.gethostname().lower())


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def port_of(url: SplitResult) -> int:
    return url.port or DEFAULT_PORTS.get(url.scheme, 80)


def target_of(url: SplitResult) -> str:
    """Return the path and the query, as a request line has them."""
    return url._replace(scheme="", netloc="").geturl() or "/"


def full_url(scheme: str, host: str, port: int | None, target: str) -> str:
    """Return the URL that a request line's target stands for, without a port that is the scheme's default."""
    if not target.startswith("/"):  # A request to a proxy names the whole URL.
        return target
    place = f"[{host}]" if ":" in host else host
    if port not in (None, DEFAULT_PORTS.get(scheme)):
        place += f":{port}"
    return f"{scheme}://{place}{target}"


def head_bytes(first_line: str, headers: Headers) -> bytes:
    """Return the head of an HTTP/1.1 request or response."""
    lines = [first_line, *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1", "replace")


# Bodies


def without_encoding(headers: Headers) -> HeaderList:
    """Return the headers that are still true of a body once it is decompressed."""
    return [pair for pair in headers if pair[0].lower() not in ("content-encoding", "content-length")]


def decompress(content: bytes, encodings: str) -> bytes:
    """Undo a Content-Encoding, as far as the bytes go. Raises `ValueError` where that cannot be done."""
    for encoding in reversed(encodings.lower().replace(",", " ").split()):
        try:
            match encoding:
                case "deflate" if content[:1] != b"\x78":  # Some servers send it with no header.
                    content = _undo_frames(content, lambda: zlib.decompressobj(-zlib.MAX_WBITS))
                case "gzip" | "x-gzip" | "deflate":
                    content = _undo_frames(content, lambda: zlib.decompressobj(zlib.MAX_WBITS | 32))
                case "br":
                    content = _first_installed("brotli", "brotlicffi").Decompressor().process(content)
                case "zstd":
                    content = _undo_frames(content, _zstd_frame)
                case _ if encoding != "identity":
                    raise LookupError("unknown encoding")
        except Exception as error:
            raise ValueError(f"cannot undo {encoding}: {error}") from error
    return content


def _first_installed(*modules: str) -> Any:
    """Import the first of these that is installed. A client that asks for an encoding has one of its libraries."""
    for module in modules:
        with contextlib.suppress(ImportError):
            return importlib.import_module(module)
    raise LookupError(f"the package {modules[0]} is not installed")


def _zstd_frame() -> Any:
    decompressor = _first_installed("zstandard", "compression.zstd", "backports.zstd").ZstdDecompressor()
    return decompressor.decompressobj() if hasattr(decompressor, "decompressobj") else decompressor


def _undo_frames(content: bytes, new_decompressor: Function) -> bytes:
    """Decompress every frame. A zstd stream has one for each flush, and gzip may have many members."""
    frames = []
    while content:
        decompressor = new_decompressor()
        frames.append(decompressor.decompress(content))
        content = decompressor.unused_data
    return b"".join(frames)


def request_body(content: bytes, content_type: str) -> tuple[str, Any]:
    """Return a request's `form` and `body`. Binary data need only be recognised, so its digest stands for it."""
    if not content:
        return "none", None
    if content_type.lower().startswith("multipart/") and (parts := _parts(content, content_type)):
        return "multipart", parts
    if content[:1] in (b"{", b"["):
        # Quicker, with no copy as text. The standard parser accepts more.
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            return "json", msgspec.json.decode(content)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return "binary", {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    if text.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(ValueError, RecursionError):
            return "json", _strict_json(text)
    if "x-www-form-urlencoded" in content_type and "=" in text:
        return "form", query_fields(text)
    return "text", text


_strict_json = json.JSONDecoder(parse_constant=int).decode
"""NaN equals nothing and no JSON file can hold it, so `int` refuses it, and the body is kept as text."""


def _parts(content: bytes, content_type: str) -> list[JsonObject]:
    """Return a multipart body's parts without their random boundary, or none if it is not well formed.

    Only the heads go to the email parser: it would take an uploaded message apart, and is slow on large files.
    """
    import email.parser
    import email.utils

    parse = email.parser.HeaderParser().parsestr
    boundary = parse(f"Content-Type: {content_type}").get_boundary("")
    _, *pieces = (b"\r\n" + content).split(f"\r\n--{boundary}".encode())
    if not (boundary and pieces and pieces.pop().rstrip() == b"--"):
        return []
    parts = []
    for piece in pieces:
        head, _, data = piece.partition(b"\r\n\r\n")
        headers = parse(head.decode(errors="backslashreplace").lstrip())
        name = headers.get_param("name", "", header="content-disposition")
        parts.append(
            {
                "name": email.utils.collapse_rfc2231_value(name),
                "filename": headers.get_filename(),
                "type": headers.get_content_type(),
                "content": request_body(data, "")[1],
            }
        )
    return parts


def reply_body(content: bytes, content_type: str, *, whole: bool) -> JsonObject:
    """Return the fields of a `Reply` that give back exactly these bytes, in the most readable form."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(content, final=whole)
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(content).decode()}
    if "event-stream" in content_type:
        return {"text": split_events(text)}
    if text[:1] in ("{", "["):
        with contextlib.suppress(ValueError, RecursionError):
            value = _strict_json(text)
            ending = " newline" if text.endswith("\n") else ""
            for layout in (spacing + escapes + ending for spacing in LAYOUTS for escapes in ("", " ascii")):
                if lay_out(value, layout) == text:
                    return {"layout": layout, "json": value}
    return {"text": text.splitlines(keepends=True)}
