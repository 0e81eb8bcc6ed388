"""lm15, the socket transport that DSPy carries, and DSPy's cache of answers."""

import dataclasses
import functools
import importlib
import time
from collections.abc import AsyncIterator, Iterator
from http.client import responses
from typing import Any

from aes.capture.current import TapeContext, current
from aes.capture.hooks import seam
from aes.capture.http import LOST, HttpCall, going_out, pause, start


def patch_sync(module: Any) -> None:
    transport = seam(module, "StdlibTransport")
    real = seam(transport, "stream")

    @functools.wraps(real)
    def stream(self: Any, request: Any) -> Any:
        track = current()
        if track is None:
            return real(self, request)
        call = _start(track, request)
        if call and call.reply:
            head, chunks, lost = _recorded(module, call)
            return module.TransportResponse(**head, chunks=_played(call, chunks, lost), release=lambda consumed: None)
        time.sleep(call.delay if call else 0)
        request = _to_send(call, request)
        with going_out(call):
            live = real(self, request)
        if call is None:
            return live

        def release(consumed: bool) -> None:
            call.abandon()
            live.close()

        return module.TransportResponse(**_begin(call, live), chunks=_teed(call, live), release=release)

    transport.stream = stream


def patch_async(module: Any) -> None:
    transport = seam(module, "StdlibAsyncTransport")
    real = seam(transport, "_do_stream")

    @functools.wraps(real)
    async def stream(self: Any, request: Any) -> Any:
        track = current()
        if track is None:
            return await real(self, request)
        call = _start(track, request)
        await pause(call)
        if call and call.reply:
            head, chunks, lost = _recorded(module, call)
            return module.AsyncTransportResponse(**head, chunks=_played_async(call, chunks, lost), release=_nothing)
        request = _to_send(call, request)
        with going_out(call):
            live = await real(self, request)
        if call is None:
            return live

        async def release(consumed: bool) -> None:
            call.abandon()
            await live.aclose()

        return module.AsyncTransportResponse(**_begin(call, live), chunks=_teed_async(call, live), release=release)

    transport._do_stream = stream


def patch_cache(module: Any) -> None:
    """A trial neither reads nor fills it. An answer from there would be on no tape, and its recording empty."""
    for name in ("get", "put"):
        setattr(module.Cache, name, _only_outside_trials(seam(module.Cache, name)))


def _only_outside_trials(real: Any) -> Any:
    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return None if current() else real(*args, **kwargs)

    return method


def _start(track: TapeContext, request: Any) -> HttpCall | None:
    return start(track, request.method, request.url, request.headers, request.body)


def _to_send(call: HttpCall | None, request: Any) -> Any:
    change = call.take_change() if call else None
    if change is None:
        return request
    return dataclasses.replace(request, url=change.url, headers=list(change.headers.items()), body=change.content)


def _head(status: int, headers: list[tuple[str, str]]) -> dict[str, Any]:
    return {"status": status, "reason": responses.get(status, ""), "headers": headers, "http_version": "HTTP/1.1"}


def _recorded(module: Any, call: HttpCall) -> tuple[dict[str, Any], list[bytes], Exception]:
    """The reply's head and chunks, and what to raise where its connection was lost."""
    assert call.reply
    errors = importlib.import_module("._exceptions", module.__package__)
    lost = getattr(errors, call.reply.error, errors.ReadError)(LOST)
    if not call.reply.status:
        call.check_whole(lost)
    headers, chunks = call.served()
    return _head(call.reply.status, headers), chunks, lost


def _begin(call: HttpCall, live: Any) -> dict[str, Any]:
    """The transport has undone any compression."""
    undone = ("content-encoding", "content-length") if live.header("content-encoding") else ()
    call.begin(live.status, [pair for pair in live.headers if pair[0].lower() not in undone])
    return _head(live.status, live.headers)


def _played(call: HttpCall, chunks: list[bytes], lost: Exception) -> Iterator[bytes]:
    yield from chunks
    call.check_whole(lost)


async def _played_async(call: HttpCall, chunks: list[bytes], lost: Exception) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
    await call.await_more(lost)


def _teed(call: HttpCall, live: Any) -> Iterator[bytes]:
    call.want_more()
    with call.reading():
        for chunk in live:
            call.feed(chunk)
            yield chunk
            call.want_more()
    call.end()


async def _teed_async(call: HttpCall, live: Any) -> AsyncIterator[bytes]:
    call.want_more()
    with call.reading():
        async for chunk in live:
            call.feed(chunk)
            yield chunk
            call.want_more()
    call.end()


async def _nothing(consumed: bool) -> None:
    pass
