"""The adapter for lm15, the socket transport that DSPy carries. It also turns off DSPy's cache of answers."""

import dataclasses
import importlib
from http.client import responses
from typing import Any

from aes.capture.current import current, in_trials
from aes.capture.http import (
    LOST,
    ChangedRequest,
    HeaderList,
    HttpCall,
    PlayedResponse,
    TeedBody,
    respond,
    respond_async,
    start,
    without_encoding,
)


def wrap_stream(real: Any, module: Any) -> Any:
    """Wrap either transport's method. For the async one, the wrapper returns an awaitable."""
    is_async = module.__name__.endswith("async")
    transports = importlib.import_module(module.__package__)

    def response(status: int, headers: HeaderList, body: PlayedResponse | TeedBody) -> Any:
        head = {"status": status, "reason": responses.get(status, ""), "headers": headers, "http_version": "HTTP/1.1"}
        if is_async:
            return module.AsyncTransportResponse(**head, chunks=aiter(body), release=lambda consumed: body.aclose())
        return module.TransportResponse(**head, chunks=iter(body), release=lambda consumed: body.close())

    def play(call: HttpCall) -> Any:
        played = PlayedResponse(call, lambda name: getattr(transports, name, transports.ReadError)(LOST))
        return response(played.status, played.headers, played)

    def tee(call: HttpCall, live: Any) -> Any:
        # The transport has undone any compression.
        call.begin(live.status, without_encoding(live.headers) if live.header("content-encoding") else live.headers)
        return response(live.status, live.headers, TeedBody(call, live))

    def stream(transport: Any, request: Any) -> Any:
        if (context := current()) is None:
            return real(transport, request)
        return (respond_async if is_async else respond)(
            start(context, request.method, request.url, request.headers, request.body),
            play=play,
            send=lambda change: real(transport, _changed(request, change) if change else request),
            tee=tee,
        )

    return stream


def _changed(request: Any, change: ChangedRequest) -> Any:
    return dataclasses.replace(request, url=change.url, headers=list(change.headers.items()), body=change.content)


@in_trials
def wrap_cache(*args: Any, **kwargs: Any) -> None:
    """Skip DSPy's cache in a trial. A cached answer would be on no tape, and its recording would be empty."""
