"""httpx and httpx2, at the point where a client picks a transport, so that layered ones are covered."""

import functools
import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aes.capture.current import TapeContext, current
from aes.capture.hooks import seam
from aes.capture.http import LOST, HttpCall, going_out, pause, start
from aes.core.exchange import TIMED_OUT, Ending, Reply
from aes.core.garbage import GARBAGE


def patch(httpx: Any) -> None:
    bases = (httpx.SyncByteStream, httpx.AsyncByteStream)
    streams: dict[type, Any] = {kind: type(kind.__name__, (kind, *bases), {}) for kind in (_PlayedStream, _TeedStream)}

    def choosing(real: Any) -> Any:
        def choose(client: Any, url: Any) -> Any:
            track = current()
            transport = real(client, url)
            # An app called in the same process is code under test, and its own calls are captured.
            if track is None or isinstance(transport, httpx.ASGITransport | httpx.WSGITransport):
                return transport
            return _TapedTransport(httpx, streams, transport, track)

        return choose

    for client in (httpx.Client, httpx.AsyncClient):
        client._transport_for_url = choosing(seam(client, "_transport_for_url"))
    _share_certificates(httpx._transports.default)


def _share_certificates(transports: Any) -> None:
    """Loading them is nearly all that a new client costs, and many agents build one for each call."""
    real = getattr(transports, "create_ssl_context", None)
    if real is None:  # Only speed is lost.
        return

    @functools.cache
    def usual(trust_env: bool, *variables: str | None) -> Any:
        return real(trust_env=trust_env)

    def create(**options: Any) -> Any:
        trust_env = options.get("trust_env", True)
        if current() is None or options != {"verify": True, "cert": None, "trust_env": trust_env}:
            return real(**options)
        return usual(trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    transports.create_ssl_context = create


class _TapedTransport:
    def __init__(self, httpx: Any, streams: dict[type, Any], real: Any, track: TapeContext) -> None:
        self._httpx = httpx
        self._streams = streams
        self._real = real
        self._track = track

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def handle_request(self, request: Any) -> Any:
        if "upgrade" in request.headers:  # A WebSocket cannot be recorded, so it is left to the guard.
            return self._real.handle_request(request)
        call = self._start(request, request.read())
        if call and call.reply:
            return self._played(call, request)
        if call and call.delay:
            time.sleep(call.delay)
        request = self._to_send(call, request)
        with going_out(call):
            return self._teed(call, self._real.handle_request(request))

    async def handle_async_request(self, request: Any) -> Any:
        if "upgrade" in request.headers:
            return await self._real.handle_async_request(request)
        call = self._start(request, await request.aread())
        await pause(call)
        if call and call.reply:
            return self._played(call, request)
        request = self._to_send(call, request)
        with going_out(call):
            return self._teed(call, await self._real.handle_async_request(request))

    def _start(self, request: Any, content: bytes) -> HttpCall | None:
        GARBAGE.expect(len(content))
        return start(self._track, request.method, str(request.url), request.headers.multi_items(), content)

    def _to_send(self, call: HttpCall | None, request: Any) -> Any:
        change = call.take_change() if call else None
        if change is None:
            return request
        headers = {name: value.encode(request.headers.encoding) for name, value in change.headers.items()}
        return self._httpx.Request(
            request.method, change.url, headers=headers, content=change.content, extensions=request.extensions
        )

    def _played(self, call: HttpCall, request: Any) -> Any:
        assert call.reply
        lost = None if call.reply.status and call.reply.ending is Ending.WHOLE else self._loss(call.reply, request)
        if lost and not call.reply.status:
            call.check_whole(lost)
        headers, chunks = call.served()
        encoded = [(name, value.encode(errors="replace")) for name, value in headers]
        # httpx's response refers to itself, so it outlasts the trial. Through the call it would keep the recording.
        stream = self._streams[_PlayedStream](chunks, (call, lost) if lost else None)
        return self._httpx.Response(call.reply.status, headers=encoded, stream=stream)

    def _loss(self, reply: Reply, request: Any) -> Exception:
        """What the client raised when the connection was lost."""
        kind = getattr(self._httpx, "ReadTimeout" if reply.error == TIMED_OUT else reply.error, None)
        if not (isinstance(kind, type) and issubclass(kind, self._httpx.TransportError)):
            kind = self._httpx.ReadError
        lost: Exception = kind(LOST, request=request)
        return lost

    def _teed(self, call: HttpCall | None, response: Any) -> Any:
        if call is None:
            return response
        headers = response.headers.multi_items()
        if hasattr(response, "_content"):  # Read and decoded already: a tee would see nothing.
            call.begin(response.status_code, [pair for pair in headers if pair[0] != "content-encoding"])
            call.feed(response.content)
            call.end()
        else:
            call.begin(response.status_code, headers)
            response.stream = self._streams[_TeedStream](call, response.stream)
        return response


class _PlayedStream:
    def __init__(self, chunks: list[bytes], cut: tuple[HttpCall, Exception] | None) -> None:
        """`cut` is for a reply that is not whole: its call, and what a lost connection raises."""
        self._chunks = chunks
        self._cut = cut

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        if self._cut:
            call, lost = self._cut
            call.check_whole(lost)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk
        if self._cut:
            call, lost = self._cut
            await call.await_more(lost)


class _TeedStream:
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
