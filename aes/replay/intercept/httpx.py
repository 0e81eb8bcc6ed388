"""httpx and httpx2, at the point where a client picks a transport, so that layered ones are covered."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aes.data.exchange import Ending
from aes.replay.current import Track, current, on
from aes.replay.http import Call, start
from aes.replay.intercept import seam


def patch(httpx: Any) -> None:
    bases = (httpx.SyncByteStream, httpx.AsyncByteStream)
    streams = {kind: type(kind.__name__, (kind, *bases), {}) for kind in (_Played, _Teed)}
    for client in (httpx.Client, httpx.AsyncClient):

        def choose(self: Any, url: Any, real: Any = seam(client, "_transport_for_url")) -> Any:
            track, transport = current(), real(self, url)
            # An app called in the same process is code under test, and its own calls are captured.
            if track is None or isinstance(transport, httpx.ASGITransport | httpx.WSGITransport):
                return transport
            return _Transport(httpx, streams, transport, track)

        client._transport_for_url = choose


class _Transport:
    def __init__(self, httpx: Any, streams: dict[type, Any], real: Any, track: Track) -> None:
        self._httpx, self._streams, self._real, self._track = httpx, streams, real, track

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def handle_request(self, request: Any) -> Any:
        call = self._start(request, request.read())
        if call and call.reply:
            return self._played(call, request)
        if call and call.delay:
            time.sleep(call.delay)
        try:
            with on(None):
                return self._teed(call, self._real.handle_request(request))
        except BaseException as error:
            _failed(call, error, Ending.CANCELLED)
            raise

    async def handle_async_request(self, request: Any) -> Any:
        call = self._start(request, await request.aread())
        await asyncio.sleep(call.delay if call else 0)  # Without a pause, timeouts could never fire.
        if call and call.reply:
            if call.reply.ending is Ending.CANCELLED:
                await asyncio.Future()  # As when it was recorded, no answer comes before the caller gives up.
            return self._played(call, request)
        try:
            with on(None):
                return self._teed(call, await self._real.handle_async_request(request))
        except BaseException as error:
            _failed(call, error, Ending.CANCELLED)
            raise

    def _start(self, request: Any, content: bytes) -> Call | None:
        return start(self._track, request.method, str(request.url), request.headers.multi_items(), content)

    def _played(self, call: Call, request: Any) -> Any:
        assert call.reply
        kind = getattr(self._httpx, call.reply.error, None)
        if not (isinstance(kind, type) and issubclass(kind, self._httpx.TransportError)):
            kind = self._httpx.ReadError
        lost = kind("the connection was lost when this call was recorded", request=request)
        if not call.reply.status:
            raise lost if call.reply.ending is Ending.LOST else call.read_too_far()
        headers, chunks = call.served()
        stream = self._streams[_Played](call, chunks, lost)
        return self._httpx.Response(call.reply.status, headers=headers, stream=stream)

    def _teed(self, call: Call | None, response: Any) -> Any:
        if call is None:
            return response
        headers = response.headers.multi_items()
        if hasattr(response, "_content"):  # Read and decoded already: a tee would see nothing.
            call.begin(response.status_code, [pair for pair in headers if pair[0] != "content-encoding"])
            call.feed(response.content)
            call.end()
        else:
            call.begin(response.status_code, headers)
            response.stream = self._streams[_Teed](call, response.stream)
        return response


def _failed(call: Call | None, error: BaseException, given_up: Ending) -> None:
    if call:
        call.end(Ending.LOST if isinstance(error, Exception) else given_up, error)


class _Played:
    def __init__(self, call: Call, chunks: list[bytes], lost: Exception) -> None:
        self._call, self._chunks, self._lost = call, chunks, lost

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        assert self._call.reply
        if self._call.reply.ending is not Ending.WHOLE:
            raise self._lost if self._call.reply.ending is Ending.LOST else self._call.read_too_far()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class _Teed:
    def __init__(self, call: Call, real: Any) -> None:
        self._call, self._real = call, real

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._real:
                self._call.feed(chunk)
                yield chunk
        except BaseException as error:
            _failed(self._call, error, Ending.CLOSED)
            raise
        self._call.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._real:
                self._call.feed(chunk)
                yield chunk
        except BaseException as error:
            _failed(self._call, error, Ending.CLOSED)
            raise
        self._call.end()

    def close(self) -> None:
        self._call.end(Ending.CLOSED)
        self._real.close()

    async def aclose(self) -> None:
        self._call.end(Ending.CLOSED)
        await self._real.aclose()
