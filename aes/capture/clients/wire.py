"""Responses of `http.client`, on which both urllib and urllib3 stand.

Theirs stays the real class, and reads from a file that aes fills. So every way of reading works as it does live.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPResponse, IncompleteRead, RemoteDisconnected, responses
from types import SimpleNamespace
from typing import Any

from aes.capture.http import LOST, HttpCall
from aes.core.exchange import Ending


def whole_body(body: Any) -> bytes:
    """A request's body, from any form that these libraries take. A file or an iterator is used up."""
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, str):
        return body.encode()
    try:
        return bytes(memoryview(body or b""))
    except TypeError:
        return b"".join(map(whole_body, body))


def as_text(headers: Iterable[tuple[Any, Any]]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    return [(text(name), text(value)) for name, value in headers]


def lost(name: str) -> Exception:
    """The exception with which `http.client` lost a connection, from its name."""
    if name == "IncompleteRead":
        return IncompleteRead(b"")
    kinds: dict[str, type[Exception]] = {"TimeoutError": TimeoutError, "RemoteDisconnected": RemoteDisconnected}
    return kinds.get(name, ConnectionResetError)(LOST)


def played(call: HttpCall, method: str, error: Exception) -> HTTPResponse:
    """The recorded response. `error` is raised where its connection was lost."""
    assert call.reply
    status = call.reply.status
    if not status:
        call.check_whole(error)
    headers, chunks = call.served()
    chunked = "content-length" not in dict(headers) and method != "HEAD"
    lines = [f"HTTP/1.1 {status} {responses.get(status, '')}", *(f"{name}: {value}" for name, value in headers)]
    if chunked:
        lines.append("transfer-encoding: chunked")

    def pieces() -> Iterator[bytes]:
        yield "\r\n".join([*lines, "", ""]).encode("latin-1", "replace")
        yield from map(_framed, chunks) if chunked else chunks
        call.check_whole(error)
        yield _framed(b"")

    socket: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(_PiecewiseFile(pieces(), lambda: None)))
    response = HTTPResponse(socket, method=method)
    response.begin()
    return response


def tee(call: HttpCall, response: HTTPResponse) -> None:
    """Record a response whose body is still unread, as it is read."""
    call.begin(response.status, response.getheaders())
    if response.length == 0:
        call.end()
        return
    # The twin takes over the socket and undoes the chunking, which is then done again for the response.
    twin = HTTPResponse.__new__(HTTPResponse)
    vars(twin).update(vars(response))

    def pieces() -> Iterator[bytes]:
        with call.reading():
            while chunk := twin.read1(2**16):
                call.feed(chunk)
                yield _framed(chunk) if twin.chunked else chunk
                call.want_more()
        call.end(Ending.LOST if twin.length else Ending.WHOLE, IncompleteRead(b""))
        if twin.chunked:
            yield _framed(b"")

    def close() -> None:
        call.abandon()
        twin.close()

    response.fp = io.BufferedReader(_PiecewiseFile(pieces(), close))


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
