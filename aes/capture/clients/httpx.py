"""The adapter for httpx and httpx2. It wraps the transports that open sockets.

Any other is code under test, such as an app behind a test client or a layer that retries. It runs in replay too, and
the calls that it makes are captured in their turn.
"""

import functools
import gc
import inspect
import os
import time
from types import SimpleNamespace
from typing import Any

from msgspec import Struct

from aes.capture.current import Function, TapeContext, current, in_trials
from aes.capture.http import LOST, ChangedRequest, HttpCall, PlayedResponse, TeedBody, respond, respond_async, start
from aes.core.exchange import TIMED_OUT

_OTHER_REMOTE_TRANSPORTS = (
    "httpx_aiohttp.",
    "httpx_curl_cffi.",
    "httpx_socks.",
    "litellm.llms.custom_httpx.",
    "pyreqwest.",
)
"""The modules of other libraries' transports that open sockets."""
_MOST_LAYERS = 4
_LARGE_REQUEST = 50_000
_WORTH_COLLECTING = 8_000_000
"""Bytes."""
_WORK_FOR_A_COLLECTION = 20
"""A collection takes longer in a larger process, so the next waits until so many times as much work is done."""


def wrap_transport_for_url(real: Any, httpx: Any) -> Any:
    def transport_for_url(client: Any, url: Any) -> Any:
        context = current()
        transport = real(client, url)
        if context and (_is_remote(httpx, transport) or _was_recorded_above(httpx, transport, context)):
            return _TapedTransport(httpx, transport, context)
        return transport

    return transport_for_url


def wrap_handle_request(real: Any, httpx: Any) -> Any:
    """Record the call of a plain transport that another one holds or inherits from."""

    def handle(transport: Any, request: Any) -> Any:
        context = current()
        if context is None:
            return real(transport, request)
        inner = SimpleNamespace(**{real.__name__: functools.partial(real, transport)})
        return getattr(_TapedTransport(httpx, inner, context), real.__name__)(request)

    async def handle_async(transport: Any, request: Any) -> Any:
        return await handle(transport, request)

    return handle_async if inspect.iscoroutinefunction(real) else handle


def _is_remote(httpx: Any, transport: Any) -> bool:
    kind = type(transport)
    is_plain = kind in (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
    return is_plain or f"{kind.__module__}.".startswith(_OTHER_REMOTE_TRANSPORTS)


def _was_recorded_above(httpx: Any, transport: Any, context: TapeContext) -> bool:
    """Whether the take holds requests as they were before this transport's layers changed them, as older ones do."""
    take = context.tape.recorded
    if not (context.replays and take.at) or take.saw_transports:
        return False
    layers = [transport]
    for _ in range(_MOST_LAYERS):
        held = (value for layer in layers for value in getattr(layer, "__dict__", {}).values())
        layers += [value for value in held if isinstance(value, httpx.BaseTransport | httpx.AsyncBaseTransport)]
    plain = httpx.HTTPTransport | httpx.AsyncHTTPTransport
    has_app = any(isinstance(layer, httpx.ASGITransport | httpx.WSGITransport) for layer in layers)
    return not has_app and any(isinstance(layer, plain) or _is_remote(httpx, layer) for layer in layers)


@in_trials
def wrap_create_ssl_context(context: TapeContext, real: Any, /, **options: Any) -> Any:
    """Reuse one default SSL context. Loading certificates is slow, and many agents build a client for each call."""
    trust_env = options.get("trust_env", True)
    if options != {"verify": True, "cert": None, "trust_env": trust_env}:
        return real(**options)
    return _default_ssl_context(real, trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _default_ssl_context(create: Function, trust_env: bool, *variables: str | None) -> Any:
    return create(trust_env=trust_env)


class _RequestCollector(Struct):
    """Frees large requests soon after they are sent.

    An httpx response refers to itself, and holds its request. Only the cycle collector frees the two, and it counts
    objects, not bytes: it would let hundreds of copies of a long conversation gather.
    """

    _bytes: int = 0
    _not_before: float = 0.0

    def add(self, size: int) -> None:
        self._bytes += size
        began = time.process_time()
        if self._bytes >= _WORTH_COLLECTING and gc.isenabled() and began >= self._not_before:
            self._bytes = 0
            gc.collect()
            self._not_before = began + (time.process_time() - began) * _WORK_FOR_A_COLLECTION


_COLLECTOR = _RequestCollector()


class _TapedTransport(Struct, eq=False):
    _httpx: Any
    _real: Any
    _context: TapeContext

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def handle_request(self, request: Any) -> Any:
        if "upgrade" in request.headers:  # A WebSocket cannot be recorded, so it is left to the guard.
            return self._real.handle_request(request)
        return self._handle(request, request.read(), respond, self._real.handle_request)

    async def handle_async_request(self, request: Any) -> Any:
        if "upgrade" in request.headers:
            return await self._real.handle_async_request(request)
        return await self._handle(request, await request.aread(), respond_async, self._real.handle_async_request)

    def _handle(self, request: Any, content: bytes, respond: Function, send: Function) -> Any:
        if len(content) >= _LARGE_REQUEST:
            _COLLECTOR.add(len(content))
        timeout = request.extensions.get("timeout", {}).get("read")
        return respond(
            start(self._context, request.method, str(request.url), request.headers.multi_items(), content, timeout),
            play=lambda call: self._play(call, request),
            send=lambda change: send(self._changed(request, change) if change else request),
            tee=self._tee,
        )

    def _changed(self, request: Any, change: ChangedRequest) -> Any:
        headers = {name: value.encode(request.headers.encoding) for name, value in change.headers.items()}
        return self._httpx.Request(
            request.method, change.url, headers=headers, content=change.content, extensions=request.extensions
        )

    def _play(self, call: HttpCall, request: Any) -> Any:
        played = _as_stream(PlayedResponse, self._httpx)(call, lambda name: self._lost(name, request))
        headers = [(name, value.encode(errors="replace")) for name, value in played.headers]
        return self._httpx.Response(played.status, headers=headers, stream=played)

    def _lost(self, name: str, request: Any) -> Any:
        kind: Any = getattr(self._httpx, "ReadTimeout" if name == TIMED_OUT else name, None)
        is_known = isinstance(kind, type) and issubclass(kind, self._httpx.TransportError)
        return (kind if is_known else self._httpx.ReadError)(LOST, request=request)

    def _tee(self, call: HttpCall, response: Any) -> Any:
        headers = response.headers.multi_items()
        try:
            content = response.content
        except self._httpx.ResponseNotRead:
            call.begin(response.status_code, headers)
            response.stream = _as_stream(TeedBody, self._httpx)(call, response.stream)
        else:  # The transport has read and decoded it, so the stream holds nothing more.
            call.begin(response.status_code, [pair for pair in headers if pair[0] != "content-encoding"])
            call.feed(content)
            call.end()
        return response


@functools.cache
def _as_stream(body: type, httpx: Any) -> Any:
    """Return a subclass that httpx accepts as a response's stream."""
    return type(body.__name__, (body, httpx.SyncByteStream, httpx.AsyncByteStream), {})
