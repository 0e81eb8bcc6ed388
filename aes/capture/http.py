"""One HTTP call on its way through a tape. Every interceptor, and the proxy, is an adapter to this."""

import asyncio
import contextlib
import functools
import importlib.util
import json
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from aes import providers
from aes.capture import queues
from aes.capture.bodies import decompress, reply_body, request_body
from aes.capture.current import TapeContext, use_tape
from aes.capture.parent import ParentTape
from aes.capture.policy import USE_A_VARIANT
from aes.capture.tape import Tape
from aes.capture.telemetry import is_telemetry
from aes.core.errors import Miss
from aes.core.exchange import GIVEN_UP, Channel, Ending, Exchange, Reply, Request
from aes.core.result import Drift
from aes.core.transcript import unseen_model_call
from aes.providers.environment import signing_keys
from aes.recording.drift import address

Headers = Iterable[tuple[str, str]]

_KEPT_HEADERS = frozenset(
    (
        *("content-type", "content-disposition", "content-range", "location", "link", "etag", "last-modified"),
        *("retry-after", "retry-after-ms", "x-should-retry", "mcp-session-id", "x-amzn-errortype"),
    )
)
_JSON = {"content-type": "application/json"}
LOST = "the connection was lost (as played by aes)"
_OF_THE_OLD_BODY = frozenset(
    ("content-length", "content-encoding", "transfer-encoding", "content-md5", "content-digest", "digest")
)


class ChangedRequest(Struct, frozen=True):
    """What goes out in place of the client's request. The host is the same, and the body is never compressed."""

    url: str
    headers: dict[str, str]
    content: bytes

    def target_like(self, target: str) -> str:
        """For the request line: the whole URL where the client's had that, as for a proxy, and else the path."""
        parts = urlsplit(self.url)
        return parts._replace(scheme="", netloc="").geturl() if target.startswith("/") else self.url


class HttpCall:
    """A request that is on a tape.

    If `reply` is set, the adapter serves it. Otherwise it waits `delay` seconds, makes the real call inside
    `going_out`, and reports with `begin`, `feed` and `end`. Any thread may end a call, and only the first end counts.
    Where `take_change` gives a request, the adapter sends that in place of its own.
    """

    def __init__(
        self, track: TapeContext, exchange: Exchange | None, reply: Reply | None, change: ChangedRequest | None = None
    ) -> None:
        self.reply = reply
        self._change = change
        self.delay = 0.0
        self._track = track
        self._exchange = exchange
        self._is_head = bool(exchange and exchange.request.method == "HEAD")
        if reply is None:
            assert exchange
            self.delay = track.tape.wait_for_turn() if exchange.request.api else 0.0
            self._started = time.monotonic() + self.delay
            self._ending = threading.RLock()
            self._status = 0
            self._headers: dict[str, str] = {}
            self._chunks: list[bytes] = []
            self._wants_more = False
            track.tape.call_began(self.abandon)

    def take_change(self) -> ChangedRequest | None:
        change = self._change
        self._change = None
        return change

    def check_change_was_taken(self) -> None:
        """The tape has the changed request, so the client's own must never go out."""
        if self._change:
            drift = Drift(f"aes cannot change a request that this HTTP library sends. {USE_A_VARIANT}")
            raise self._track.tape.miss(self._track.channel, drift)

    def served(self) -> tuple[list[tuple[str, str]], list[bytes]]:
        """The headers and the chunks of the reply, true to each other."""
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

    def check_whole(self, lost: BaseException) -> None:
        """For a client that wants more than the reply holds: raises, unless the reply had ended there.

        Also for one with no status, which holds nothing at all.
        """
        assert self.reply
        if self.reply.ending is not Ending.WHOLE:
            raise lost if self.reply.ending is Ending.LOST else self.read_too_far()

    async def await_more(self, lost: BaseException) -> None:
        """As `check_whole`, for an async client. Where the recorded one gave up waiting, so must this one."""
        assert self.reply
        if self.reply.given_up:
            await asyncio.Future()
        self.check_whole(lost)

    def read_too_far(self) -> BaseException:
        """What to raise when the client reads on where the recorded one had stopped."""
        drift = Drift("a response is read further than it was when it was recorded")
        return self._track.tape.miss(self._track.channel, drift)

    def begin(self, status: int, headers: Headers) -> None:
        pairs = [(name.lower(), value) for name, value in headers]
        self._track.tape.rules.secrets.read_headers(pair for pair in pairs if pair[0] == "set-cookie")
        self._status = status
        self._headers = dict(pairs)

    def feed(self, chunk: bytes) -> None:
        """Bytes of the body, still encoded as the headers given to `begin` say."""
        self._wants_more = False
        if self._exchange:
            self._chunks.append(chunk)

    def want_more(self) -> None:
        """The caller has used up what was fed, and waits. To leave now is to give up, not to stop reading."""
        self._wants_more = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Notes a failure of the real call."""
        try:
            yield
        except Exception as error:
            self.end(Ending.LOST, error)
            raise
        except BaseException:
            self.abandon()
            raise

    def end(self, ending: Ending = Ending.WHOLE, error: BaseException | None = None) -> None:
        """Only the first ending counts, so an adapter may report a close after the end."""
        with self._ending:  # The trial may end in one thread as the call does in another.
            exchange = self._exchange
            self._exchange = None
            if exchange:
                try:
                    self._keep(exchange, ending, error)
                finally:
                    self._track.tape.call_ended(self.abandon, exchange)

    def abandon(self) -> None:
        """The caller wants no more of this call."""
        self.end(Ending.CLOSED if self._status else Ending.CANCELLED)

    def _keep(self, exchange: Exchange, ending: Ending, error: BaseException | None) -> None:
        tape = self._track.tape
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
            tape.refuse_saving(
                f"aes cannot read a reply from {urlsplit(exchange.request.url).hostname} ({why_undecoded}), so it "
                "cannot hide the secrets in it. Ask for gzip with Accept-Encoding, or list the host in allow_hosts."
            )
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


@functools.cache
def httpx() -> Any:
    """The library for aes's own requests: whichever of the two the installed SDKs brought."""
    return importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")


async def pause(call: HttpCall | None) -> None:
    """What an async adapter awaits first. It always yields, or timeouts could never fire in replay."""
    await asyncio.sleep(call.delay if call else 0)
    if call and call.reply and call.reply.ending is Ending.CANCELLED:
        await asyncio.Future()  # As when it was recorded, no answer comes before the caller gives up.


@contextlib.contextmanager
def going_out(call: HttpCall | None) -> Iterator[None]:
    """Surrounds the real call, so that no lower layer records it again and the guard lets it pass."""
    with use_tape(None), call.reading() if call else contextlib.nullcontext():
        if call:
            call.check_change_was_taken()
        yield


def start(
    track: TapeContext, method: str, url: str, headers: Headers, content: bytes, *, to_provider: bool = False
) -> HttpCall | None:
    """Put a request on the tape. None means that it goes out unrecorded, inside `going_out`.

    The first request that the tape refuses gets a reply with status 400. A later one raises `Abort`.
    `to_provider` says that the address is a model provider's, whatever the request looks like.
    """
    tape = track.tape
    rules = tape.rules
    parts = urlsplit(url)
    if isinstance(tape, ParentTape):
        return HttpCall(track, None, tape.relay(method, url, headers, content))
    if rules.settings.allow_hosts:
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if rules.allows(parts.hostname or "", port):
            _, body = request_body(content, "")
            _note_unseen(tape, Request(method=method.upper(), url=url, body=body), track.channel, "allow_hosts")
            return None
    named = {name.lower(): value for name, value in headers}
    if is_telemetry(method, url, named):
        return HttpCall(track, None, Reply(200, _JSON, text=["{}"])) if tape.replays(track.channel) else None
    rules.secrets.read_headers(named.items())
    rules.secrets.variables.update(signing_keys(named))  # These are never sent, but replay needs stand-ins.
    request = request_of(method, url, named.items(), content, to_provider=to_provider)
    _note_for_customers(tape, request)
    if tape.shared and rules.is_shared(url):
        _note_unseen(tape, request, track.channel, "shared_requests")
        track = TapeContext(tape.shared, Channel.AGENT)
    try:
        exchange, answered = track.tape.play(track.channel, request)
        is_changed = not answered and exchange.request != request
        change = _on_the_wire(track, exchange.request, named) if is_changed else None
    except Miss as miss:
        # SDKs retry a transport's exception, and take their time over it. They do not retry this.
        error = json.dumps({"error": {"type": "aes_replay_miss", "message": str(miss)}})
        return HttpCall(track, None, Reply(400, _JSON | {"x-should-retry": "false"}, text=[error]))
    return HttpCall(track, exchange, exchange.reply if answered else None, change)


def _on_the_wire(track: TapeContext, request: Request, headers: dict[str, str]) -> ChangedRequest:
    """A request that the tape has changed. Raises `Miss` or `Abort` where a signature covers the old one."""
    if signing_keys(headers):
        reason = f"the request to {address(request)} is signed, so aes cannot change its model. {USE_A_VARIANT}"
        raise track.tape.miss(track.channel, Drift(reason))
    content = json.dumps(request.body, separators=(",", ":")).encode()
    kept = {name: value for name, value in headers.items() if name not in _OF_THE_OLD_BODY}
    return ChangedRequest(request.url, kept | {"content-length": str(len(content))}, content)


def request_of(method: str, url: str, headers: Headers, content: bytes, *, to_provider: bool) -> Request:
    """The request as a tape takes it. The headers' names are in lower case."""
    named = dict(headers)
    if encodings := named.get("content-encoding"):
        with contextlib.suppress(ValueError):
            content = decompress(content, encodings)
    form, body = request_body(content, named.get("content-type", ""))
    api = providers.recognise(urlsplit(url).path, body, to_provider or "x-stainless-lang" in named)
    return Request(method=method.upper(), url=url, api=api, form=form, body=body)


def _note_for_customers(tape: Tape, request: Request) -> None:
    """The caller may be a worker, which makes this call for another trial than its own."""
    customers = queues.customers() - {tape}
    if customers and providers.is_model_call(request):
        reason = "a worker that another trial started took a job from this one's queue, and called a model"
        remedy = "Start a worker in each trial, or use a ThreadPoolExecutor"
        for customer in customers:
            customer.note_blind_spot(unseen_model_call(reason, remedy, is_chat=providers.is_chat(request)))


def _note_unseen(tape: Tape, request: Request, channel: Channel, setting: str) -> None:
    """A setting keeps this request off the trial's tape. If it asks a model, the transcript lacks that."""
    if channel is Channel.AGENT and providers.is_model_call(request):
        reason = f"{setting} keeps a model call to {address(request)} out of the transcript"
        tape.note_blind_spot(unseen_model_call(reason, f"Take it out of {setting}", is_chat=providers.is_chat(request)))
