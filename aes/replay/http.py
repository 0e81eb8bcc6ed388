"""One HTTP call on its way through a tape. Every interceptor, and the proxy, is an adapter to this."""

import contextlib
import json
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from aes import providers
from aes.data.exchange import Channel, Ending, Exchange, Reply, Request
from aes.data.result import Drift
from aes.providers.events import is_finished
from aes.providers.prices import price
from aes.replay.bodies import decompress, reply_body, request_body
from aes.replay.current import Miss, Track

Headers = Iterable[tuple[str, str]]

_KEPT_HEADERS = frozenset(
    (
        *(
            "content-type",
            "content-disposition",
            "content-range",
            "location",
            "link",
            "etag",
            "last-modified",
        ),
        *("retry-after", "retry-after-ms", "x-should-retry", "mcp-session-id", "x-amzn-errortype"),
    )
)
_JSON = {"content-type": "application/json"}


class Call:
    """If `reply` is set, the adapter serves it. Otherwise it waits `delay` seconds, makes the real call
    inside `on(None)`, and reports with `begin`, `feed` and `end`."""

    def __init__(self, track: Track, exchange: Exchange | None, reply: Reply | None) -> None:
        self.reply = reply
        self.delay = 0.0
        self._track, self._exchange = track, exchange
        if reply is None:
            assert exchange
            self.delay = track.tape.wait_for_turn() if exchange.request.api else 0.0
            self._started = time.monotonic() + self.delay
            self._status = 0
            self._headers: dict[str, str] = {}
            self._chunks: list[bytes] = []
            track.tape.in_flight.append(self._abandon)

    def served(self) -> tuple[list[tuple[str, str]], list[bytes]]:
        """The headers and the chunks of the reply, true to each other."""
        assert self.reply
        headers, chunks = dict(self.reply.headers), self.reply.chunks()
        if self.reply.status in (408, 409, 429) or self.reply.status >= 500:
            # The client makes the same attempts as it did, without the waiting.
            headers["retry-after-ms"] = "1"
            if "retry-after" in headers:
                headers["retry-after"] = "0"
        if self.reply.ending is Ending.WHOLE and not self.reply.streamed:
            headers["content-length"] = str(sum(map(len, chunks)))
        return list(headers.items()), chunks

    def read_too_far(self) -> BaseException:
        """What to raise when the client reads on where the recorded one had stopped."""
        tape, channel = self._track
        return tape.miss(channel, Drift("a response is read further than it was when it was recorded"))

    def begin(self, status: int, headers: Headers) -> None:
        pairs = [(name.lower(), value) for name, value in headers]
        self._track.tape.rules.secrets.read_headers(pair for pair in pairs if pair[0] == "set-cookie")
        self._status, self._headers = status, dict(pairs)

    def feed(self, chunk: bytes) -> None:
        """Bytes of the body, still encoded as the headers given to `begin` say."""
        self._chunks.append(chunk)

    def end(self, ending: Ending = Ending.WHOLE, error: BaseException | None = None) -> None:
        """Only the first ending counts, so an adapter may report a close after the end."""
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        tape = self._track.tape
        tape.in_flight.remove(self._abandon)
        exchange.seconds = round(max(time.monotonic() - self._started, 0), 3)
        content = b"".join(self._chunks)
        if self._headers.get("content-length") == str(len(content)) or self._status in (204, 304):
            ending = Ending.WHOLE
        kept = _KEPT_HEADERS.union(name.lower() for name in tape.rules.settings.keep_headers)
        try:
            content = decompress(content, self._headers.get("content-encoding", ""))
        except ValueError:
            kept |= {"content-encoding"}
        body = reply_body(content, self._headers.get("content-type", ""), whole=ending is Ending.WHOLE)
        if ending is Ending.CLOSED and is_finished(body.get("text", [])):
            ending = Ending.WHOLE
        exchange.reply = Reply(
            status=self._status,
            headers={name: value for name, value in sorted(self._headers.items()) if name in kept},
            ending=ending,
            error=type(error).__name__ if error and ending is Ending.LOST else "",
            **body,
        )
        if answer := providers.read_call(exchange):
            exchange.cost = price(answer.model, answer.usage, exchange.request.url)

    def _abandon(self) -> None:
        self.end(Ending.CLOSED if self._status else Ending.CANCELLED)


def start(track: Track, method: str, url: str, headers: Headers, content: bytes) -> Call | None:
    """Put a request on the tape. None means that it goes out unrecorded, inside `on(None)`."""
    tape, channel = track
    rules, parts = tape.rules, urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if rules.settings.allow_hosts and rules.allows(parts.hostname or "", port):
        return None
    if rules.is_telemetry(url):
        return Call(track, None, Reply(200, _JSON, text=["{}"])) if tape.replays(channel) else None
    if rules.shared and rules.is_shared(url):
        track = Track(rules.shared, Channel.AGENT)
    named = {name.lower(): value for name, value in headers}
    rules.secrets.read_headers(named.items())
    with contextlib.suppress(ValueError):
        content = decompress(content, named.get("content-encoding", ""))
    form, body = request_body(content, named.get("content-type", ""))
    api = providers.recognise(parts.path, body, "x-stainless-lang" in named)
    request = Request(method=method.upper(), url=url, api=api, form=form, body=body)
    try:
        exchange, answered = track.tape.play(track.channel, request)
    except Miss as miss:
        # SDKs retry a transport's exception, and take their time over it. They do not retry this.
        error = json.dumps({"error": {"type": "aes_replay_miss", "message": str(miss)}})
        return Call(track, None, Reply(400, _JSON | {"x-should-retry": "false"}, text=[error]))
    return Call(track, exchange, exchange.reply if answered else None)
