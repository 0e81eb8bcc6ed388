"""A child's connection to the proxy."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterable
from http.client import responses
from typing import Any

import h11

from aes.core.text import dumps

MOST_REQUEST_BYTES = 256 * 2**20
OF_ONE_HOP = frozenset(
    (
        *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"),
        *("proxy-authorization", "proxy-connection", "http2-settings"),
    )
)
_CHUNK = 2**16


class Refusal(Exception):
    """The proxy's own answer to a request that it does not take."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


class Peer:
    """It carries one request, perhaps inside a tunnel, so its end says that the child has hung up."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER)

    async def request(self) -> h11.Request | None:
        """The head of the next request. None where the child hung up first."""
        event = await self._event()
        return event if isinstance(event, h11.Request) else None

    async def content(self) -> bytes:
        content = bytearray()
        while isinstance(event := await self._event(), h11.Data):
            content += event.data
            if len(content) > MOST_REQUEST_BYTES:
                raise Refusal(413, f"aes takes requests of up to {MOST_REQUEST_BYTES // 2**20} MB")
        return bytes(content)

    async def hung_up(self) -> None:
        with contextlib.suppress(OSError):
            while await self._reader.read(_CHUNK):
                pass

    async def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        kept = [(name.encode(), value.encode()) for name, value in headers if name not in OF_ONE_HOP]
        reason = responses.get(status, "")
        await self._send(h11.Response(status_code=status, reason=reason, headers=[*kept, (b"connection", b"close")]))

    async def feed(self, chunk: bytes) -> None:
        await self._send(h11.Data(chunk))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def answer(self, status: int, value: Any) -> None:
        headers = [("content-type", "application/json"), ("x-should-retry", "false")]
        if status == 407:  # git sends no credentials until it is asked.
            headers.append(("proxy-authenticate", 'Basic realm="aes"'))
        await self.begin(status, headers)
        await self.feed(dumps(value).encode(errors="backslashreplace"))
        await self.end()

    async def refuse(self, status: int, message: str) -> None:
        await self.answer(status, {"error": {"type": "aes_proxy", "message": message}})

    def accept_tunnel(self) -> None:
        """Answer a CONNECT. Nothing more is read until `enter_tunnel` or `join`."""
        self._transport.pause_reading()
        self._writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._http = h11.Connection(h11.SERVER)

    async def peek(self) -> bytes:
        """The first bytes in the tunnel, which stay unread: TLS must get them from the socket itself."""
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        with self._writer.get_extra_info("socket").dup() as twin:
            loop.add_reader(twin, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(twin)
            return bytes(twin.recv(16, socket.MSG_PEEK))

    async def enter_tunnel(self, tls: ssl.SSLContext | None) -> None:
        if tls:
            await self._writer.start_tls(tls)
        else:
            self._transport.resume_reading()

    async def join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass bytes both ways, unread, until the other side ends."""
        self._transport.resume_reading()
        writer.write(self._http.trailing_data[0])
        sending = asyncio.create_task(_copy(self._reader, writer))
        try:
            await _copy(reader, self._writer)
        finally:
            sending.cancel()
            writer.close()

    def close(self) -> None:
        _end_output(self._writer)  # A fork may hold a copy of the socket, which closing alone would leave open.
        self._writer.close()

    @property
    def _transport(self) -> Any:
        return self._writer.transport

    async def _event(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                await self._send(h11.InformationalResponse(status_code=100, headers=[]))
            self._http.receive_data(await self._reader.read(_CHUNK))
        return event

    async def _send(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")
        await self._writer.drain()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while chunk := await reader.read(_CHUNK):
            writer.write(chunk)
            await writer.drain()
    _end_output(writer)
    if not writer.can_write_eof():
        writer.close()


def _end_output(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        if not writer.is_closing() and writer.can_write_eof():
            writer.write_eof()
