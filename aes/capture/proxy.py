"""A trial's own stand-in for the providers, on loopback, for agents that run in another process."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from http.client import responses
from typing import Any
from urllib.parse import unquote

import h11

from aes.capture.http import HttpCall, going_out, httpx, pause, start
from aes.data.exchange import Channel, Ending
from aes.data.text import dumps
from aes.errors import Abort
from aes.redaction.secrets import PLACEHOLDER_KEY
from aes.replay.current import Track
from aes.replay.tape import Tape

MOST_REQUEST_BYTES = 256 * 2**20

_PROVIDERS = {
    "openai/v1": ("https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE"), "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", ("ANTHROPIC_BASE_URL",), "ANTHROPIC_API_KEY"),
}
"""For each path of the proxy: the provider's address, the variables that override it, and its key's."""
_OF_ONE_HOP = frozenset(("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"))


@contextlib.asynccontextmanager
async def proxied(tape: Tape, env: Mapping[str, str] | None = None) -> AsyncIterator[dict[str, str]]:
    """Yields the variables that send a process's model calls through the tape.

    `env` is what that process gets beside aes's own environment. A base URL in either is where live calls go.
    """
    around = {**os.environ, **(env or {})}
    proxy = _Proxy(Track(tape, Channel.AGENT))
    server = await asyncio.start_server(proxy.accept, "127.0.0.1", 0)
    address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/{proxy.token}"
    variables: dict[str, str] = {}
    for path, (default, names, key) in _PROVIDERS.items():
        proxy.providers[path] = next(filter(None, map(around.get, names)), default).rstrip("/")
        variables |= dict.fromkeys(names, f"{address}/{path}")
        if tape.replays(Channel.AGENT):  # Even where there is a real key: a call that skips the proxy must fail.
            variables[key] = PLACEHOLDER_KEY
        elif key in around:
            variables[key] = around[key]
    if any(name.lower() in ("http_proxy", "all_proxy") for name in around):
        direct = around.get("no_proxy") or around.get("NO_PROXY")
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1" if direct else "127.0.0.1")
    try:
        yield variables
    finally:
        server.close()
        await proxy.close()


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class _Peer:
    """One connection from the agent. It carries one request, so its end says that the agent has hung up."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._http = reader, writer, h11.Connection(h11.SERVER)

    async def event(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                await self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self._http.receive_data(await self._reader.read(2**16))
        return event

    async def content(self) -> bytes:
        content = bytearray()
        while isinstance(event := await self.event(), h11.Data):
            content += event.data
            if len(content) > MOST_REQUEST_BYTES:
                raise _Refusal(413, f"aes takes requests of up to {MOST_REQUEST_BYTES // 2**20} MB")
        return bytes(content)

    async def hung_up(self) -> None:
        with contextlib.suppress(OSError):
            while await self._reader.read(2**16):
                pass

    async def send(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")
        await self._writer.drain()

    async def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        kept = [(name.encode(), value.encode()) for name, value in headers if name not in _OF_ONE_HOP]
        reason = responses.get(status, "")
        await self.send(h11.Response(status_code=status, reason=reason, headers=[*kept, (b"connection", b"close")]))

    async def refuse(self, status: int, message: str) -> None:
        await self.begin(status, [("content-type", "application/json"), ("x-should-retry", "false")])
        await self.send(h11.Data(dumps({"error": {"type": "aes_proxy", "message": message}}).encode()))
        await self.send(h11.EndOfMessage())


class _Proxy:
    def __init__(self, track: Track) -> None:
        self.token = secrets.token_hex(16)
        self.providers: dict[str, str] = {}
        self._track = track
        self._tasks: set[asyncio.Task[None]] = set()
        self._unfinished: list[HttpCall] = []

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(_Peer(reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        # A socket does not show how far its reader has come. One that waited until the trial was stopped wanted more.
        for call in self._unfinished if self._track.tape.closed else ():
            call.read_too_far()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, peer: _Peer) -> None:
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                if isinstance(request := await peer.event(), h11.Request):
                    await self._answer(peer, request)
            except _Refusal as refusal:
                await peer.refuse(refusal.status, refusal.message)
            except Abort as abort:
                await peer.refuse(400, str(abort))

    def _url(self, target: str) -> str:
        token, _, rest = target.removeprefix("/").partition("/")
        if secrets.compare_digest(token, self.token) and ".." not in unquote(rest.partition("?")[0]).split("/"):
            for path, provider in self.providers.items():
                if rest.startswith(f"{path}/"):
                    return provider + rest.removeprefix(path)
        raise _Refusal(404, "aes serves only the paths under OPENAI_BASE_URL and ANTHROPIC_BASE_URL")

    async def _answer(self, peer: _Peer, request: h11.Request) -> None:
        method, url = request.method.decode(), self._url(request.target.decode())
        content = await peer.content()
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        headers = {name: value for name, value in headers.items() if name not in _OF_ONE_HOP}
        headers["accept-encoding"] = "identity"  # The agent may know an encoding that aes cannot undo.
        call = start(self._track, method, url, headers.items(), content, to_provider=True)
        if call and call.reply:
            await self._play(peer, call)
            return
        racing = [
            asyncio.create_task(job) for job in (_forward(peer, call, method, url, headers, content), peer.hung_up())
        ]
        try:
            await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in racing:
                task.cancel()
            if call:
                call.abandon()
            await asyncio.gather(*racing, return_exceptions=True)  # The tape has a failure; the agent is cut off.

    async def _play(self, peer: _Peer, call: HttpCall) -> None:
        assert call.reply
        if call.reply.status:
            headers, chunks = call.served()
            await peer.begin(call.reply.status, headers)
            for chunk in chunks:
                await peer.send(h11.Data(chunk))
        if call.reply.ending is Ending.WHOLE:
            await peer.send(h11.EndOfMessage())
        elif call.reply.ending is not Ending.LOST:
            self._unfinished.append(call)
            await peer.hung_up()
            if not self._track.tape.closed:
                self._unfinished.remove(call)


async def _forward(
    peer: _Peer, call: HttpCall | None, method: str, url: str, headers: Mapping[str, str], content: bytes
) -> None:
    await pause(call)
    encoded = {name: value.encode("latin-1") for name, value in headers.items()}
    with going_out(call):
        async with httpx().AsyncClient(timeout=None) as client:  # The agent and the trial have their own limits.
            response = await client.send(httpx().Request(method, url, headers=encoded, content=content), stream=True)
            if call:
                call.begin(response.status_code, response.headers.multi_items())
            # An agent that has hung up is no fault of the provider's.
            with contextlib.suppress(ConnectionError):
                await peer.begin(response.status_code, response.headers.multi_items())
                async for chunk in response.aiter_raw():
                    if call:
                        call.feed(chunk)
                    await peer.send(h11.Data(chunk))
                if call:
                    call.end()
                await peer.send(h11.EndOfMessage())
