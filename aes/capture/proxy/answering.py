"""One request of a child: from the tape, or from the world and onto the tape."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11
from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.capture import guard
from aes.capture.current import TapeContext
from aes.capture.http import HttpCall, going_out, pause, request_of, start
from aes.capture.proxy import upstream
from aes.capture.proxy.peer import OF_ONE_HOP, Peer
from aes.capture.proxy.route import Route
from aes.capture.tape import SECONDS_AFTER_A_MISS
from aes.core.exchange import Ending

_OLDER_TAKE = (
    "A child process used the network. The recording is older than the capture of child processes, so that traffic "
    "went out. Record it with: aes record --all"
)


class _ChildRequest(Struct, frozen=True):
    route: Route
    method: str
    url: str
    headers: list[tuple[str, str]]
    content: bytes
    to_base_url: bool


def target_of(url: SplitResult) -> str:
    return url._replace(scheme="", netloc="").geturl() or "/"


def _is_older_take(track: TapeContext) -> bool:
    """Whether the take was recorded when aes let child processes' traffic go by."""
    tape = track.tape
    return tape.replays(track.channel) and tape is not tape.group.shared and tape.recorded.predates_children


def let_out_unrecorded(route: Route, what: str, url: SplitResult) -> None:
    """For traffic that no recording can hold. Raises where it must not go out."""
    if _is_older_take(route.track):
        route.track.tape.warn(_OLDER_TAKE)
    else:
        guard.refuse_unrecordable(route.track, what, url.hostname or "", upstream.port_of(url))


async def answer(peer: Peer, route: Route, head: h11.Request, url: str, *, to_base_url: bool) -> None:
    content = await peer.content()
    headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
    if dict(headers).get("upgrade", "").lower() == "websocket":
        await _pass_websocket(peer, route, urlsplit(url), headers)
        return
    headers = [(name, value) for name, value in headers if name not in OF_ONE_HOP and name != "accept-encoding"]
    headers.append(("accept-encoding", "identity"))  # The child may know an encoding that aes cannot undo.
    request = _ChildRequest(route, head.method.decode(), url, headers, content, to_base_url)
    call = _put_on_tape(request)
    if call and call.reply:
        await _play(peer, route, call)
        return
    try:
        await _until_either(_forward(peer, request, call), peer.hung_up())
    finally:
        if call:
            call.abandon()


def _put_on_tape(request: _ChildRequest) -> HttpCall | None:
    route = request.route
    track = route.track
    parts = (request.method, request.url, request.headers, request.content)
    if providers.is_model_call(request_of(*parts, to_provider=request.to_base_url)):
        route.note_model_call()
    elif not request.to_base_url and _is_older_take(track):
        url = urlsplit(request.url)
        if not track.tape.rules.allows(url.hostname or "", upstream.port_of(url)):
            track.tape.warn(_OLDER_TAKE)
        return None
    try:
        return start(track, *parts, to_provider=request.to_base_url)
    finally:
        if (
            track.tape.is_stale and track.tape is not track.tape.group.shared
        ):  # It may retry for ever, and block its starter.
            asyncio.get_running_loop().call_later(SECONDS_AFTER_A_MISS, route.end_process)


async def _pass_websocket(peer: Peer, route: Route, url: SplitResult, headers: list[tuple[str, str]]) -> None:
    kept = [f"{name}: {value}" for name, value in headers if name != "host" and not name.startswith("proxy-")]
    head = "\r\n".join([f"GET {target_of(url)} HTTP/1.1", f"host: {url.netloc}", *kept, "", ""]).encode("latin-1")
    guard.note_model_call(route.track, url.hostname or "", head)
    let_out_unrecorded(route, "a child process's WebSocket", url)
    reader, writer = await upstream.connect(url, route.environment, tls=url.scheme == "https")
    writer.write(head)
    await peer.join(reader, writer)


async def _play(peer: Peer, route: Route, call: HttpCall) -> None:
    assert call.reply
    if call.reply.status:
        headers, chunks = call.served()
        await peer.begin(call.reply.status, headers)
        for chunk in chunks:
            await peer.feed(chunk)
    if call.reply.ending is Ending.WHOLE:
        await peer.end()
    elif call.reply.ending is not Ending.LOST:
        route.begin_waiting(call)
        await peer.hung_up()
        route.end_waiting(call)


async def _forward(peer: Peer, request: _ChildRequest, call: HttpCall | None) -> None:
    await pause(call)
    if call and (change := call.change):
        request = replace(request, url=change.url, headers=list(change.headers.items()), content=change.content)
    with going_out(call):
        response = await upstream.send(
            request.method, request.url, request.headers, request.content, request.route.environment
        )
        async with contextlib.aclosing(response):
            if call:
                call.begin(response.status_code, response.headers.multi_items())
            with contextlib.suppress(ConnectionError):  # A child that has hung up is no fault of the provider's.
                await peer.begin(response.status_code, response.headers.multi_items())
                async for chunk in response.aiter_raw():
                    if call:
                        call.feed(chunk)
                    await peer.feed(chunk)
                if call:
                    call.end()
                await peer.end()


async def _until_either(*jobs: Coroutine[Any, Any, None]) -> None:
    """A job's failure is dropped: the tape has it, and the child is cut off as the provider cut aes off."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
