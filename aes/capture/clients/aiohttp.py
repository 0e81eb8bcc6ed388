"""aiohttp, as the innermost client middleware: it sees each hop of a redirect, as the user's own left it."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from http.client import responses
from types import SimpleNamespace
from typing import Any

from aes.capture.current import current
from aes.capture.hooks import seam
from aes.capture.http import LOST, ChangedRequest, HttpCall, going_out, pause, start
from aes.core.errors import AesError


def patch(aiohttp: Any) -> None:
    real = seam(aiohttp.ClientSession, "_request")
    seam(aiohttp.StreamReader, "_wait")
    capture = _Middleware(aiohttp)

    @functools.wraps(real)
    async def request(session: Any, *args: Any, **options: Any) -> Any:
        if current() is not None:
            if not hasattr(session, "_middlewares"):
                raise AesError(f"aes cannot capture calls made with aiohttp {aiohttp.__version__}. Use 3.12 or newer.")
            theirs = session._middlewares if options.get("middlewares") is None else options["middlewares"]
            options["middlewares"] = (*(theirs or ()), capture)
        return await real(session, *args, **options)

    aiohttp.ClientSession._request = request


class _Middleware:
    def __init__(self, aiohttp: Any) -> None:
        self._aiohttp = aiohttp
        self._reader = type("StreamReader", (_PullingReader, aiohttp.StreamReader), {})

    async def __call__(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        track = current()
        if track is None or "upgrade" in request.headers:  # A WebSocket cannot be recorded, so it is left to the guard.
            return await send(request)
        content = await request.body.as_bytes() if hasattr(request.body, "as_bytes") else request.body or b""
        # With `compress`, the body is compressed only as it is written.
        headers = _without_encoding(request.headers) if request.compress else request.headers.items()
        call = start(track, request.method, str(request.url), headers, bytes(content))
        await pause(call)
        if call and call.reply:
            return self._played(call, request)
        if call and (change := call.take_change()):
            await _apply(change, request)
        with going_out(call):
            response = await send(request)
        if call:
            self._tee(call, response)
        return response

    def _tee(self, call: HttpCall, response: Any) -> None:
        real = response.content
        undone = getattr(real, "total_compressed_bytes", 0) is not None and "content-encoding" in response.headers
        call.begin(response.status, _without_encoding(response.headers) if undone else response.headers.items())

        async def pull() -> bytes:
            call.want_more()
            try:
                chunk: bytes = await real.readany()
            except Exception:  # Not a cancellation, after which the reader may come back.
                with call.reading():
                    raise
            call.feed(chunk)
            if real.at_eof():
                call.end()
            return chunk

        if real.at_eof():
            call.end()
        else:
            response.content = self._reader(pull, call.abandon, real.get_read_buffer_limits()[0])

    def _played(self, call: HttpCall, request: Any) -> Any:
        from multidict import CIMultiDict, CIMultiDictProxy

        assert call.reply
        lost = self._lost(call.reply.error)
        if not call.reply.status:
            call.check_whole(lost)
        headers, chunks = call.served()
        left = iter(chunks)

        async def pull() -> bytes:
            if not (chunk := next(left, b"")):
                await call.await_more(lost)
            return chunk

        options = dict.fromkeys(("writer", "continue100", "timer"))
        if "stream_writer" in inspect.signature(self._aiohttp.ClientResponse).parameters:
            options["stream_writer"] = SimpleNamespace(output_size=0)
        response = request.response_class(
            request.method,
            request.original_url,
            request_info=request.request_info,
            traces=[],
            loop=asyncio.get_running_loop(),
            session=request.session,
            **options,
        )
        response.version = self._aiohttp.HttpVersion11
        response.status = call.reply.status
        response.reason = responses.get(response.status, "")
        response._headers = CIMultiDictProxy(CIMultiDict(headers))
        response._raw_headers = tuple((name.encode(), value.encode(errors="replace")) for name, value in headers)
        # No line is too long here: the live reader let it through.
        response.content = self._reader(pull, lambda: None, max([2**16, *map(len, chunks)]))
        return response

    def _lost(self, name: str) -> Exception:
        if name == "TimeoutError":
            return TimeoutError(LOST)
        plain = ("ServerDisconnectedError", "ClientPayloadError", "ClientOSError")
        known = name in plain or name.endswith("TimeoutError")
        error: Exception = getattr(self._aiohttp, name if known else "", self._aiohttp.ClientConnectionError)(LOST)
        return error


async def _apply(change: ChangedRequest, request: Any) -> None:
    request.url = type(request.url)(change.url, encoded=True)
    request.compress = None
    request.chunked = None
    request.headers.clear()
    request.headers.update(change.headers)
    await request.update_body(change.content)


def _without_encoding(headers: Any) -> list[tuple[str, str]]:
    return [pair for pair in headers.items() if pair[0].lower() not in ("content-encoding", "content-length")]


class _PullingReader:
    """Mixed into aiohttp's reader, so that it asks for the next chunk where it would wait for one."""

    feed_data: Callable[[bytes], object]
    feed_eof: Callable[[], None]

    def __init__(self, pull: Callable[[], Awaitable[bytes]], on_close: Callable[[], None], limit: int) -> None:
        no_flow_control = SimpleNamespace(
            pause_reading=lambda: None, resume_reading=lambda **options: None, _reading_paused=False
        )
        super().__init__(no_flow_control, limit, loop=asyncio.get_running_loop())  # type: ignore[call-arg]
        self._pull = pull
        self._on_close = on_close

    async def _wait(self, func_name: str) -> None:
        if chunk := await self._pull():
            self.feed_data(chunk)
        else:
            self.feed_eof()

    async def wait_eof(self) -> None:
        while not self.is_eof():  # type: ignore[attr-defined]
            await self._wait("wait_eof")

    def set_exception(self, *args: Any) -> None:
        """How a response tells its reader that it is closed."""
        self._on_close()
        super().set_exception(*args)  # type: ignore[misc]
