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
import json
import re
import threading
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec import Struct

from aes import providers
from aes.capture.current import TapeContext, use_tape
from aes.capture.parent import ParentLink
from aes.capture.policy import USE_A_VARIANT
from aes.capture.tape import Tape
from aes.capture.threads import SERVED_QUEUES
from aes.core.errors import Miss
from aes.core.exchange import GIVEN_UP, LAYOUTS, Channel, Ending, Exchange, Reply, Request, lay_out
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.providers.calls import signing_keys
from aes.providers.events import split_events
from aes.recording.drift import address
from aes.recording.lookup import Rules

Headers = Iterable[tuple[str, str]]

_KEPT_HEADERS = frozenset(
    (
        *("content-type", "content-disposition", "content-range", "location", "link", "etag", "last-modified"),
        *("retry-after", "retry-after-ms", "x-should-retry", "mcp-session-id", "x-amzn-errortype"),
    )
)
_JSON = {"content-type": "application/json"}
LOST = "the connection was lost (as played by aes)"
_BODY_HEADERS = frozenset(
    ("content-length", "content-encoding", "transfer-encoding", "content-md5", "content-digest", "digest")
)
_OTLP_ENDPOINT = re.compile(r"POST .*/v1/(traces|metrics|logs)")
_TELEMETRY_ENDPOINT = re.compile(
    r"""POST\ .*/(v1/traces/ingest | api/public/(ingestion|otel/.*) | runs/(batch|multipart))
    | POST\ \w+://[^/]*\.sentry\.io/api/\d+/envelope/
    | POST\ \w+://[^/]*\.posthog\.com/(batch/? | capture/? | i/.*)
    | (GET|POST|PATCH)\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/(info|runs)
    | PATCH\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/runs/[^/]+
    """,
    re.VERBOSE,
)


class ChangedRequest(Struct, frozen=True):
    """The request that goes out in place of the client's request. Its host is the same, and it is not compressed."""

    url: str
    headers: dict[str, str]
    content: bytes

    def target_like(self, target: str) -> str:
        """Return the request line's target in the form of the client's own: a path, or for a proxy the whole URL."""
        parts = urlsplit(self.url)
        return parts._replace(scheme="", netloc="").geturl() if target.startswith("/") else self.url


class HttpCall:
    """A request that is on a tape.

    If `reply` is set, the adapter serves it. Otherwise it waits `delay` seconds, makes the real call inside
    `going_out`, and reports with `begin`, `feed` and `end`. Any thread may end a call, and only the first end counts.
    If `change` is set, the tape has that request, and it must go out in place of the client's.
    """

    def __init__(
        self, context: TapeContext, exchange: Exchange | None, reply: Reply | None, change: ChangedRequest | None = None
    ) -> None:
        self.reply = reply
        self.change = change
        self.delay = 0.0
        self._context = context
        self._exchange = exchange
        self._is_head = bool(exchange and exchange.request.method == "HEAD")
        if reply is None:
            assert exchange
            self.delay = context.tape.wait_for_turn() if exchange.request.api else 0.0
            self._started = time.monotonic() + self.delay
            self._ending = threading.RLock()
            self._status = 0
            self._headers: dict[str, str] = {}
            self._chunks: list[bytes] = []
            self._wants_more = False
            context.tape.call_began(self.abandon)

    def served(self) -> tuple[list[tuple[str, str]], list[bytes]]:
        """Return the headers and the chunks of the reply, with a content length that fits them."""
        assert self.reply
        headers = dict(self.reply.headers)
        chunks = self.reply.chunks()
        if self.reply.status in (408, 409, 429) or self.reply.status >= 500:
            # The client makes the same attempts as it did, without the waiting.
            headers["retry-after-ms"] = "1"
            if "retry-after" in headers:
                headers["retry-after"] = "0"
        if self.reply.ending is Ending.WHOLE and not self.reply.streamed and not self._is_head:
            headers["content-length"] = str(sum(map(len, chunks)))
        return list(headers.items()), chunks

    def read_too_far(self) -> BaseException:
        """Report that the client reads on where the recorded one had stopped, and return the error to raise."""
        drift = Drift("a response is read further than it was when it was recorded")
        return self._context.tape.refuse(self._context.channel, drift)

    def begin(self, status: int, headers: Headers) -> None:
        pairs = [(name.lower(), value) for name, value in headers]
        self._context.tape.rules.secrets.read_headers(pair for pair in pairs if pair[0] == "set-cookie")
        self._status = status
        self._headers = dict(pairs)

    def feed(self, chunk: bytes) -> None:
        """Record bytes of the body, still encoded as the headers given to `begin` say."""
        self._wants_more = False
        if self._exchange:
            self._chunks.append(chunk)

    def want_more(self) -> None:
        """Note that the client waits for the next chunk. If it closes the response now, it gave up waiting."""
        self._wants_more = True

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
        exchange.seconds = round(max(time.monotonic() - self._started, 0), 3)
        content = b"".join(self._chunks)
        self._chunks = []
        bodiless = self._status in (204, 304) or (self._status and self._is_head)
        if bodiless or self._headers.get("content-length") == str(len(content)):
            ending = Ending.WHOLE
        kept = _KEPT_HEADERS.union(name.lower() for name in tape.rules.settings.keep_headers)
        if self._is_head:
            kept |= {"content-length"}
        why_undecoded = ""
        try:
            content = decompress(content, self._headers.get("content-encoding", ""))
        except ValueError as failure:
            kept |= {"content-encoding"}
            why_undecoded = str(failure)
        body = reply_body(content, self._headers.get("content-type", ""), whole=ending is Ending.WHOLE)
        if why_undecoded and "base64" in body:
            host = urlsplit(exchange.request.url).hostname
            message = f"aes cannot read a reply from {host} ({why_undecoded}), so it cannot hide the secrets in it"
            remedy = "Ask for gzip with Accept-Encoding, or list the host in allow_hosts."
            tape.report(Problem(ProblemKind.UNRECORDABLE, message, remedy))
        if ending is Ending.CLOSED and providers.is_finished(body.get("text", [])):
            ending = Ending.WHOLE
        cause = type(error).__name__ if error and ending is Ending.LOST else ""
        exchange.reply = Reply(
            status=self._status,
            headers={name: value for name, value in sorted(self._headers.items()) if name in kept},
            ending=ending,
            error=GIVEN_UP if ending is Ending.CLOSED and self._wants_more else cause,
            **body,
        )
        exchange.cost = providers.cost_of(exchange)


class PlayedResponse:
    """A recorded reply for a client to read. Iterating over it, blocking or async, gives the chunks of its body.

    `lost` takes the name of the recorded error, and returns what this client raises when its connection is lost.
    If the reply has no status, creating this raises at once.
    """

    def __init__(self, call: HttpCall, lost: Callable[[str], Exception]) -> None:
        assert call.reply
        self.status = call.reply.status
        self._given_up = call.reply.given_up
        self._lost = lost(call.reply.error) if call.reply.ending is Ending.LOST else None
        # httpx's response refers to itself, so it outlasts the trial. Through the call it would keep the recording.
        self._unfinished = None if call.reply.ending is Ending.WHOLE else call
        if not self.status:
            self._check_whole()
        self.headers, self.chunks = call.served()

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


def respond(
    call: HttpCall | None,
    *,
    play: Callable[[HttpCall], Any],
    send: Callable[[ChangedRequest | None], Any],
    tee: Callable[[HttpCall, Any], Any],
) -> Any:
    """Return the client's response to a call that `start` returned, by an adapter's three steps.

    `play` builds a response from the recorded reply. `send` makes the real call, with the changed request if there is
    one. `tee` takes the real response, and returns one that is recorded as it is read.
    """
    if call and call.reply:
        return play(call)
    if call and call.delay:
        time.sleep(call.delay)
    with going_out(call):
        return tee(call, send(call.change)) if call else send(None)


async def respond_async(
    call: HttpCall | None,
    *,
    play: Callable[[HttpCall], Any],
    send: Callable[[ChangedRequest | None], Awaitable[Any]],
    tee: Callable[[HttpCall, Any], Any],
) -> Any:
    """Do as `respond` does, for an async client."""
    await pause(call)
    if call and call.reply:
        return play(call)
    with going_out(call):
        return tee(call, await send(call.change)) if call else await send(None)


async def pause(call: HttpCall | None) -> None:
    """Wait for the call's delay. This always yields to the loop, or timeouts could never fire in replay."""
    await asyncio.sleep(call.delay if call else 0)
    if call and call.reply and call.reply.ending is Ending.CANCELLED:
        await asyncio.Future()  # As when it was recorded, no answer comes before the caller gives up.


@contextlib.contextmanager
def going_out(call: HttpCall | None) -> Iterator[None]:
    """Surround the real call, so that no lower layer records it again and the guard lets it pass."""
    with use_tape(None), call.reading() if call else contextlib.nullcontext():
        yield


@functools.cache
def httpx() -> Any:
    """Return the library for aes's own requests: whichever of httpx2 and httpx the installed SDKs brought."""
    return importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")


def start(
    context: TapeContext, method: str, url: str, headers: Headers, content: bytes, *, to_provider: bool = False
) -> HttpCall | None:
    """Put a request on the tape. None means that it goes out unrecorded, inside `going_out`.

    The first request that the tape refuses gets a reply with status 400. A later one raises `Abort`.
    `to_provider` says that the address is a model provider's, whatever the request looks like.
    """
    tape = context.tape
    rules = tape.rules
    if isinstance(tape.policy, ParentLink):
        return HttpCall(context, None, tape.policy.relay(method, url, headers, content))
    if allows_url(rules, url):
        _, body = request_body(content, "")
        _note_unseen(tape, Request(method=method.upper(), url=url, body=body), context.channel, "allow_hosts")
        return None
    named = {name.lower(): value for name, value in headers}
    if _is_telemetry(method, url, named):
        return HttpCall(context, None, Reply(200, _JSON, text=["{}"])) if tape.replays(context.channel) else None
    rules.secrets.read_headers(named.items())
    rules.secrets.variables.update(signing_keys(named))  # These are never sent, but replay needs stand-ins.
    request = request_of(method, url, named.items(), content, to_provider=to_provider)
    _note_for_dependent_trials(tape, request)
    if tape.group.shared and rules.is_shared(url):
        _note_unseen(tape, request, context.channel, "shared_requests")
        context = TapeContext(tape.group.shared, Channel.AGENT)
    try:
        exchange, answered = context.tape.play(context.channel, request)
        is_changed = not answered and exchange.request != request
        change = _changed_request(context, exchange.request, named) if is_changed else None
    except Miss as miss:
        # SDKs retry a transport's exception, and take their time over it. They do not retry this.
        error = json.dumps({"error": {"type": "aes_replay_miss", "message": str(miss)}})
        return HttpCall(context, None, Reply(400, _JSON | {"x-should-retry": "false"}, text=[error]))
    return HttpCall(context, exchange, exchange.reply if answered else None, change)


def allows_url(rules: Rules, url: str) -> bool:
    """Whether `allow_hosts` names the URL's host. A URL that cannot be parsed is not allowed."""
    if not rules.settings.allow_hosts:
        return False
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return False
    return parts.hostname is not None and rules.allows(parts.hostname, port)


def _is_telemetry(method: str, url: str, headers: dict[str, str]) -> bool:
    """Whether an exporter makes the call. Exporters batch many trials' data, so their calls are never recorded.

    Only their own endpoints count: an agent may well read from the same services, or post to a path like theirs.
    """
    endpoint = f"{method.upper()} {url.partition('?')[0]}"
    is_otlp = "protobuf" in headers.get("content-type", "") and _OTLP_ENDPOINT.fullmatch(endpoint)
    return bool(is_otlp or _TELEMETRY_ENDPOINT.fullmatch(endpoint) or "OTel-OTLP" in headers.get("user-agent", ""))


def _changed_request(context: TapeContext, request: Request, headers: dict[str, str]) -> ChangedRequest:
    """Encode a request that the tape has changed. Raises `Miss` or `Abort` where a signature covers the old one."""
    if signing_keys(headers):
        reason = f"the request to {address(request)} is signed, so aes cannot change its model. {USE_A_VARIANT}"
        raise context.tape.refuse(context.channel, Drift(reason))
    content = json.dumps(request.body, separators=(",", ":")).encode()
    kept = {name: value for name, value in headers.items() if name not in _BODY_HEADERS}
    return ChangedRequest(request.url, kept | {"content-length": str(len(content))}, content)


def request_of(method: str, url: str, headers: Headers, content: bytes, *, to_provider: bool) -> Request:
    """Return the request as a tape takes it. The headers' names are in lower case."""
    named = dict(headers)
    if encodings := named.get("content-encoding"):
        with contextlib.suppress(ValueError):
            content = decompress(content, encodings)
    form, body = request_body(content, named.get("content-type", ""))
    api = providers.recognise(urlsplit(url).path, body, to_provider or "x-stainless-lang" in named)
    return Request(method=method.upper(), url=url, api=api, form=form, body=body)


def _note_for_dependent_trials(tape: Tape, request: Request) -> None:
    """If the caller is a queue's worker, tell the other trials that gave it jobs that they cannot see this call."""
    dependents = {each for queue in SERVED_QUEUES.get() for each in queue.dependent_trials()} - {tape}
    if dependents and providers.is_model_call(request):
        reason = "a worker that another trial started took a job from this one's queue, and called a model"
        remedy = "Start a worker in each trial, or use a ThreadPoolExecutor"
        for dependent in dependents:
            dependent.report(unseen_model_call(reason, remedy, is_chat=providers.is_chat(request)))


def _note_unseen(tape: Tape, request: Request, channel: Channel, setting: str) -> None:
    """Report a blind spot if a request that a setting keeps off the trial's tape is a model call."""
    if channel is Channel.AGENT and providers.is_model_call(request):
        reason = f"{setting} keeps a model call to {address(request)} out of the transcript"
        tape.report(unseen_model_call(reason, f"Take it out of {setting}", is_chat=providers.is_chat(request)))


def without_encoding(headers: Headers) -> list[tuple[str, str]]:
    """Return the headers that are still true of a body once it is decompressed."""
    return [pair for pair in headers if pair[0].lower() not in ("content-encoding", "content-length")]


def decompress(content: bytes, encodings: str) -> bytes:
    """Undo a Content-Encoding, as far as the bytes go. Raises `ValueError` where that cannot be done."""
    for encoding in reversed(encodings.lower().replace(",", " ").split()):
        try:
            if encoding in ("gzip", "x-gzip", "deflate"):
                content = _inflate(content, encoding)
            elif encoding == "br":
                content = _first_installed("brotli", "brotlicffi").Decompressor().process(content)
            elif encoding == "zstd":
                content = _undo_zstd(content)
            elif encoding != "identity":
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


def _undo_zstd(content: bytes) -> bytes:
    """Decompress every frame. A stream has one for each flush."""
    library = _first_installed("zstandard", "compression.zstd", "backports.zstd")
    frames = []
    while content:
        frame = library.ZstdDecompressor()
        if library.__name__ == "zstandard":
            frame = frame.decompressobj()
        frames.append(frame.decompress(content))
        content = frame.unused_data
    return b"".join(frames)


def _inflate(content: bytes, encoding: str) -> bytes:
    """Decompress gzip or deflate. Some servers send `deflate` with no header, and gzip may have many members."""
    has_header = encoding != "deflate" or content[:1] == b"\x78"
    whole = b""
    while content:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
        whole += stream.decompress(content)
        content = stream.unused_data
    return whole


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
        pairs = parse_qs(text, keep_blank_values=True, errors="backslashreplace")
        return "form", {name: values[0] if len(values) == 1 else values for name, values in pairs.items()}
    return "text", text


def _not_json(word: str) -> None:
    raise ValueError(word)


_strict_json = json.JSONDecoder(parse_constant=_not_json).decode
"""NaN equals nothing and no JSON file can hold it, so a body that has one is kept as text."""


def _parts(content: bytes, content_type: str) -> list[dict[str, Any]]:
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


def reply_body(content: bytes, content_type: str, *, whole: bool) -> dict[str, Any]:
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
