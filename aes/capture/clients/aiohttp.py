"""The adapter for aiohttp. As the innermost middleware, it sees each hop of a redirect as the user's own left it."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from http.client import responses
from types import SimpleNamespace
from typing import Any, cast

from aes.capture.current import Function, current
from aes.capture.http import LOST, ChangedRequest, HttpCall, PlayedResponse, respond_async, start, without_encoding
from aes.capture.patches import private_attribute
from aes.core.errors import AesError


def wrap_request(real: Any, aiohttp: Any) -> Any:
    capture = _Middleware(aiohttp)

    async def request(session: Any, *args: Any, **options: Any) -> Any:
        # Any other connector may call an app in this process. If it opens a socket, the guard notices.
        if current() and isinstance(session.connector, aiohttp.TCPConnector | aiohttp.UnixConnector | None):
            if not hasattr(aiohttp, "ClientMiddlewareType"):
                raise AesError(f"aes cannot capture calls made with aiohttp {aiohttp.__version__}. Use 3.12 or newer.")
            of_session = private_attribute(session, "_middlewares")
            theirs = of_session if options.get("middlewares") is None else options["middlewares"]
            options["middlewares"] = (
                *(theirs or ()),
                functools.partial(capture, timeout=_timeout_of(session, options)),
            )
        return await real(session, *args, **options)

    return request


def _timeout_of(session: Any, options: Any) -> Any:
    """Return the shorter of a request's limits on the whole call and on each read. A bare number is the first."""
    limits = options.get("timeout", session.timeout)
    return min(filter(None, (limits.total, limits.sock_read)), default=None) if hasattr(limits, "total") else limits


class _Middleware:
    def __init__(self, aiohttp: Any) -> None:
        self._aiohttp = aiohttp
        self._reader = type("StreamReader", (_PullingReader, aiohttp.StreamReader), {})

    async def __call__(self, request: Any, handler: Function, timeout: Any) -> Any:
        context = current()
        if context is None or "upgrade" in request.headers:  # A WebSocket is left to the guard.
            return await handler(request)

        async def send(change: ChangedRequest | None) -> Any:
            if change:
                request.url = type(request.url)(change.url, encoded=True)
                request.compress = None
                request.chunked = None
                request.headers.clear()
                request.headers.update(change.headers)
                await request.update_body(change.content)
            return await handler(request)

        content = await request.body.as_bytes() if hasattr(request.body, "as_bytes") else request.body or b""
        # With `compress`, the body is compressed only as it is written.
        headers = without_encoding(request.headers.items()) if request.compress else request.headers.items()
        call = start(context, request.method, str(request.url), headers, bytes(content), timeout)
        return await respond_async(call, play=lambda call: self._play(call, request), send=send, tee=self._tee)

    def _tee(self, call: HttpCall, response: Any) -> Any:
        real = response.content
        headers = response.headers.items()
        is_decoded = getattr(real, "total_compressed_bytes", 0) is not None and "content-encoding" in response.headers
        call.begin(response.status, without_encoding(headers) if is_decoded else headers)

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
        return response

    def _play(self, call: HttpCall, request: Any) -> Any:
        from multidict import CIMultiDict, CIMultiDictProxy

        played = PlayedResponse(call, self._lost)
        left = iter(played.chunks)

        async def pull() -> bytes:
            if not (chunk := next(left, b"")):
                await played.wait_for_more()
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
        response.status = played.status
        response.reason = responses.get(response.status, "")
        response._headers = CIMultiDictProxy(CIMultiDict(played.headers))
        response._raw_headers = tuple((name.encode(), value.encode(errors="replace")) for name, value in played.headers)
        # No line is too long here: the live reader let it through.
        response.content = self._reader(pull, played.close, max([2**16, *map(len, played.chunks)]))
        return response

    def _lost(self, name: str) -> Exception:
        if name == "TimeoutError":
            return TimeoutError(LOST)
        known = name.endswith(("TimeoutError", "ServerDisconnectedError", "ClientPayloadError", "ClientOSError"))
        return cast(Exception, getattr(self._aiohttp, name if known else "", self._aiohttp.ClientConnectionError)(LOST))


class _PullingReader:
    """A mixin for aiohttp's reader, which then asks for the next chunk where it would wait for one."""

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
        """Report that the response was closed, which is when aiohttp calls this."""
        self._on_close()
        super().set_exception(*args)  # type: ignore[misc]
