"""The adapters for `http.client`, and for urllib and urllib3, which are built on it.

urllib and urllib3 are captured at a single attempt, so redirects and retries stay above the tape. That covers requests
and botocore. Their calls then pass through `http.client` with no tape current.

All three read a real `HTTPResponse`, from a file that aes fills. So every way of reading works as it does live.
"""

import copy
import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPResponse, IncompleteRead, RemoteDisconnected, responses
from types import SimpleNamespace
from typing import Any
from urllib.error import URLError

from aes.capture.current import TapeContext, around, current, in_trials, use_tape
from aes.capture.http import (
    LOST,
    ChangedRequest,
    HeaderList,
    HttpCall,
    Lost,
    PlayedResponse,
    full_url,
    head_bytes,
    respond,
    start,
)
from aes.capture.patches import private_attribute
from aes.core.exchange import TIMED_OUT, Ending
from aes.core.text import JsonObject


@in_trials
def wrap_urllib_open(
    context: TapeContext, real: Any, /, handler: Any, http_class: Any, req: Any, **options: Any
) -> Any:
    def play(call: HttpCall) -> Any:
        response: Any = _play(call, req.get_method(), _lost)
        response.url = req.full_url
        response.msg = response.reason
        return response

    def send(change: ChangedRequest | None) -> Any:
        return real(handler, http_class, _changed_urllib_request(req, change) if change else req, **options)

    content = _whole_body(req.data)
    if not isinstance(req.data, bytes | str | None):
        req.data = content
    call = start(context, req.get_method(), req.full_url, _as_text(req.header_items()), content, req.timeout)
    return respond(call, play=play, send=send, tee=_tee)


def _changed_urllib_request(original: Any, change: ChangedRequest) -> Any:
    """Return a copy, as the caller may send its own again. Setting `full_url` would undo the choice of a proxy."""
    request = copy.copy(original)
    request.headers = dict(change.headers)
    request.unredirected_hdrs = {}
    request.data = change.content
    request.selector = change.target_like(original.selector)
    return request


@in_trials
def wrap_urllib3_tunnel(context: TapeContext, real: Any, pool: Any, conn: Any) -> None:
    """Put off opening a proxy's tunnel until the call is known to be live."""
    conn.aes_open_tunnel = real


@in_trials
def wrap_urllib3_request(
    context: TapeContext, real: Any, /, pool: Any, conn: Any, method: str, url: str, **options: Any
) -> Any:
    urllib3 = sys.modules["urllib3"]
    is_version_1 = urllib3.__version__.startswith("1.")  # There the method returns `http.client`'s own response.
    open_tunnel = vars(conn).pop("aes_open_tunnel", None)

    def play(call: HttpCall) -> Any:
        response = _play(call, method, lambda name: _urllib3_error(urllib3, call, pool, conn, url))
        return response if is_version_1 else _urllib3_response(urllib3, response, pool, method, url, options)

    def send(change: ChangedRequest | None) -> Any:
        if open_tunnel:
            open_tunnel(pool, conn)
        sent = options.copy()
        if not is_version_1:
            sent["preload_content"] = False
        if change:
            sent.update(body=change.content, headers=change.headers, chunked=False)
        return real(pool, conn, method, change.target_like(url) if change else url, **sent)

    def tee(call: HttpCall, live: Any) -> Any:
        _tee(call, live if is_version_1 else private_attribute(live, "_original_response"))
        return live

    content = _whole_body(options.get("body"))
    if not isinstance(options.get("body"), bytes | str | None):
        options["body"] = content
    headers = _as_text((options.get("headers") or {}).items())
    limits = options.get("timeout")
    timeout = (limits.total or limits.read_timeout) if isinstance(limits, urllib3.Timeout) else limits
    call = start(context, method, full_url(pool.scheme, pool.host, pool.port, url), headers, content, timeout)
    response = respond(call, play=play, send=send, tee=tee)
    if not call.reply and not is_version_1 and options.get("preload_content", True):
        response.read(cache_content=True)
    return response


def _urllib3_error(urllib3: Any, call: HttpCall, pool: Any, conn: Any, url: str) -> Exception:
    """Return an error of the kind that was recorded, since a retry policy counts each kind apart."""
    assert call.reply
    name = call.reply.error.replace("NameResolution", "NewConnection")
    if name == TIMED_OUT and not call.reply.status:  # During a body, urllib3 translates it by itself.
        name = "ReadTimeoutError"
    arguments = {
        "ReadTimeoutError": (pool, url),
        "ConnectTimeoutError": (conn,),
        "NewConnectionError": (conn,),
        "SSLError": (),
    }
    return getattr(urllib3.exceptions, name)(*arguments[name], LOST) if name in arguments else _lost(name)


def _urllib3_response(urllib3: Any, response: Any, pool: Any, method: str, url: str, options: JsonObject) -> Any:
    passed_on = ("retries", "preload_content", "decode_content", "enforce_content_length")
    return urllib3.HTTPResponse(
        body=response,
        original_response=response,
        headers=response.getheaders(),
        status=response.status,
        version=response.version,
        reason=response.reason,
        request_method=method,
        request_url=url,
        pool=pool,
        connection=options.get("response_conn"),
        **{name: options[name] for name in passed_on if name in options},
    )


@around
def wrap_putrequest(real: Any, /, connection: Any, *args: Any, **kwargs: Any) -> None:
    real(connection, *args, **kwargs)
    context = current()
    connection._aes_request = _HeldRequest(context, connection) if context else None


@around
def wrap_send(real: Any, connection: Any, data: Any) -> None:
    held = getattr(connection, "_aes_request", None)
    if held and held.is_open:
        held.add(data, real)
    else:
        real(connection, data)


@around
def wrap_getresponse(real: Any, connection: Any) -> Any:
    held = vars(connection).pop("_aes_request", None)
    return held.response(real) if held else real(connection)


@in_trials
def wrap_connect(context: TapeContext, real: Any, connection: Any) -> None:
    """Open a connection ahead of its request, except in replay. There, a request that goes out connects itself."""
    if getattr(type(connection).connect, "__wrapped__", None) != real:  # A subclass goes on to use the socket.
        real(connection)
    elif not context.replays:
        with use_tape(None):
            real(connection)


class _HeldRequest:
    """A request that is written to `http.client` in pieces. They are held back until it is whole."""

    def __init__(self, context: TapeContext, connection: Any) -> None:
        import h11

        self.is_open = True
        self._context = context
        self._connection = connection
        self._parser = h11.Connection(h11.SERVER)
        self._written: list[bytes] = []
        self._content: list[bytes] = []
        self._call: HttpCall | None = None

    def add(self, data: Any, send: Any) -> None:
        """Hold one more piece. `send` is the connection's real method."""
        import h11

        self._send = send
        piece = _whole_body(data)
        if not piece:
            return
        self._written.append(piece)
        self._parser.receive_data(piece)
        try:
            while self.is_open and (event := self._parser.next_event()) is not h11.NEED_DATA:
                match event:
                    case h11.Request() if b"upgrade" in dict(event.headers):  # A WebSocket is left to the guard.
                        self._release()
                    case h11.Request():
                        self._head = event
                    case h11.Data():
                        self._content.append(event.data)
                    case _:
                        self._start()
        except h11.ProtocolError:
            self._release()

    def response(self, getresponse: Any) -> Any:
        call = self._call
        if self.is_open and self._written:  # The caller stopped short of the length that it gave.
            self._release()
        if call is None:
            return getresponse(self._connection)
        if call.reply:
            self._connection.close()  # That makes it ready for another request.
            return _play(call, self._head.method.decode(), _lost)
        with call.going_out():
            return _tee(call, getresponse(self._connection))

    def _start(self) -> None:
        self.is_open = False
        connection = self._connection
        method = self._head.method.decode()
        target = self._head.target.decode()
        host = private_attribute(connection, "_tunnel_host") or connection.host
        port = private_attribute(connection, "_tunnel_port") or connection.port
        url = full_url("https" if connection.default_port == 443 else "http", host, port, target)
        headers = _as_text(self._head.headers)
        call = self._call = start(self._context, method, url, headers, b"".join(self._content), connection.timeout)
        if call.reply:
            return
        time.sleep(call.delay)
        if change := call.change:
            head = head_bytes(f"{method} {change.target_like(target)} HTTP/1.1", change.headers.items())
            self._written = [head, change.content]
        with call.going_out():
            self._release()

    def _release(self) -> None:
        """Send what was held, and hold nothing more."""
        self.is_open = False
        self._send(self._connection, b"".join(self._written))


def _whole_body(body: Any) -> bytes:
    """Return a request's body as bytes, from any form that these libraries take. A file or an iterator is used up."""
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, str):
        return body.encode()
    try:
        return bytes(memoryview(body or b""))
    except TypeError:
        return b"".join(map(_whole_body, body))


def _as_text(headers: Iterable[Any]) -> HeaderList:
    def text(value: Any) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    return [(text(name), text(value)) for name, value in headers]


def _lost(name: str) -> Exception:
    """Return the exception of this name with which `http.client` or urllib loses a connection."""
    if name == "IncompleteRead":
        return IncompleteRead(b"")
    kinds: dict[str, Lost] = {
        "TimeoutError": TimeoutError,
        "RemoteDisconnected": RemoteDisconnected,
        "URLError": URLError,
    }
    return kinds.get(name, ConnectionResetError)(LOST)


def _play(call: HttpCall, method: str, lost: Lost) -> HTTPResponse:
    """Return the recorded response."""
    played = PlayedResponse(call, lost)
    is_chunked = "content-length" not in dict(played.headers) and method != "HEAD"
    headers = [*played.headers, ("transfer-encoding", "chunked")] if is_chunked else played.headers

    def pieces() -> Iterator[bytes]:
        yield head_bytes(f"HTTP/1.1 {played.status} {responses.get(played.status, '')}", headers)
        yield from map(_framed, played) if is_chunked else played
        yield _framed(b"")

    socket: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(_PiecewiseFile(pieces(), played.close)))
    response = HTTPResponse(socket, method=method)
    response.begin()
    return response


def _tee(call: HttpCall, response: HTTPResponse) -> HTTPResponse:
    """Record a response whose body is still unread, as it is read."""
    call.begin(response.status, response.getheaders())
    if response.length == 0:
        call.end()
        return response
    # A copy takes over the socket and undoes the chunking, which is then done again for the response.
    source = HTTPResponse.__new__(HTTPResponse)
    vars(source).update(vars(response))

    def pieces() -> Iterator[bytes]:
        with call.reading():
            while chunk := source.read1(2**16):
                call.feed(chunk)
                yield _framed(chunk) if source.chunked else chunk
                call.want_more()
        call.end(Ending.LOST if source.length else Ending.WHOLE, IncompleteRead(b""))
        if source.chunked:
            yield _framed(b"")

    def close() -> None:
        call.abandon()
        source.close()

    response.fp = io.BufferedReader(_PiecewiseFile(pieces(), close))
    return response


def _framed(chunk: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(chunk), chunk)


class _PiecewiseFile(io.RawIOBase):
    """A file that takes the next piece only when its reader has used up the last."""

    def __init__(self, pieces: Iterator[bytes], on_close: Callable[[], None]) -> None:
        self._pieces = pieces
        self._on_close = on_close
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(left))
        buffer[:size] = left[:size]
        self._left = left[size:]
        return size

    def close(self) -> None:
        self._on_close()
        super().close()
