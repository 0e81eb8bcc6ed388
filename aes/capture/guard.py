"""The network guard, for what no interceptor took: refused in replay, and never saved from a live trial.

A call that an interceptor makes has no current tape, so it passes. So does a local service, until the
bytes sent to it prove to be HTTP.
"""

import contextlib
import functools
import ipaddress
import json
import re
import socket
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from aes import providers
from aes.capture.current import TapeContext, current
from aes.capture.marks import MARKED_CALL, MarkedCall
from aes.core.errors import Miss
from aes.core.exchange import Channel, Request
from aes.core.result import Drift
from aes.core.transcript import unseen_model_call
from aes.core.unwinding import past_handlers
from aes.recording.drift import address

_HTTP = re.compile(rb"[A-Z]{3,10} \S+ HTTP/\d\.\d\r?\n")
_HTTP_REQUEST = "an HTTP request"
_DNS_PORT = 53
_names_of: dict[str, set[str]] = {}
"""For each address, the names that trials found it under, since `allow_hosts` holds names."""


def is_local(host: str) -> bool:
    if address := _as_address(host):
        return address.is_loopback or address.is_unspecified
    return host.lower().rstrip(".") in ("", "localhost", socket.gethostname().lower())


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _text(host: Any) -> str:
    return host.decode(errors="replace") if isinstance(host, bytes | bytearray) else str(host or "")


def refuse_unrecordable(track: TapeContext, what: str, host: str, port: Any) -> None:
    """For traffic that no recording can hold. In replay this raises, and a live trial goes on but is not saved."""
    tape = track.tape
    channel = track.channel
    names = sorted(_names_of.get(host, ()))
    # Where the port is not known yet, the connection itself is held to it.
    ports: list[Any] = [port] if port else [entry.rpartition(":")[2] for entry in tape.rules.settings.allow_hosts]
    if any(tape.rules.allows(name, number) for name in (host, *names) for number in ports):
        return
    name = names[0] if names and not is_local(host) else host
    place = f"{name}:{port}" if port else name
    remedy = "Mark the tool that makes it with @aes.tool, or list the host in allow_hosts."
    if what == _HTTP_REQUEST:
        remedy += ' If an SDK makes it, run the agent as a command ("cmd:…"), whose traffic takes aes\'s proxy.'
    if not tape.replays(channel):
        tape.warn(f"aes cannot record {what} to {place}, so replay will refuse it. {remedy}")
        tape.refuse_saving(f"{what} to {place} cannot be recorded. {remedy}")
        return
    if tape.closed:
        raise past_handlers(tape.refuse_late(f"{what} to {place}"))
    error = tape.miss(channel, Drift(f"{what} to {place} was refused, since aes cannot record it. {remedy}"))
    raise ConnectionRefusedError(str(error)) if isinstance(error, Miss) else past_handlers(error)


def _check_address(sock: Any, address: Any) -> None:
    track = current()
    if track is None or sock.family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple):
        return
    host = _text(address[0])
    port = address[1]
    is_here = any(is_local(name) for name in (host, *_names_of.get(host, ())))
    if port == _DNS_PORT or not is_here:
        refuse_unrecordable(track, "a connection", host, port)


def _check_data(sock: Any, data: Any = b"", *flags: Any) -> None:
    """Every write is looked at, since a connection may be older than the trial that uses it."""
    track = current()
    tool = None if track else MARKED_CALL.get()
    if not (track or tool):
        return
    try:
        if not _HTTP.match(data):
            if tool and (request := tool.take_request(sock)):
                _look_for_model_call(tool, sock, request, bytes(data))
            return
        # TLS in memory, as asyncio has it, knows only the name that it asked for.
        peer = sock.getpeername() if hasattr(sock, "getpeername") else (sock.server_hostname, None)
    except (TypeError, OSError):  # The real call has its own words for these.
        return
    host, port = peer[:2] if isinstance(peer, tuple) else ("localhost", None)
    if track:
        note_model_call(track, _text(host), bytes(data[:4096]))
        refuse_unrecordable(track, _HTTP_REQUEST, _text(host), port)
    elif tool:
        head, _, content = bytes(data).partition(b"\r\n\r\n")
        _look_for_model_call(tool, sock, _request_of(_text(host), head), content)


def _look_for_model_call(tool: MarkedCall, sock: Any, request: Request, content: bytes) -> None:
    """In what a marked tool sends. Where the head does not tell, the body may, which often comes in the next write."""
    with contextlib.suppress(ValueError, RecursionError):
        request = replace(request, body=json.loads(content))
    if providers.may_be_model_call(request):
        is_chat = providers.is_chat(request) or not providers.is_model_call(request)
        if content or request.method != "POST":
            tool.note_model_call(address(request), is_chat=is_chat)
            return
    if not content:
        tool.keep_request(sock, request)


def _request_of(host: str, head: bytes) -> Request:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    scheme = "ws" if b"websocket" in head.lower() else "http"
    name = min(_names_of.get(host, {host}))
    origin = f"{scheme}://{f'[{name}]' if ':' in name else name}"
    return Request(method=method, url=target if target.startswith("http://") else origin + target)


def note_model_call(track: TapeContext, host: str, head: bytes) -> None:
    """Only the head of such a request can be read, as with a WebSocket. What follows may be a whole conversation."""
    request = _request_of(host, head)
    if track.channel is Channel.AGENT and providers.may_be_model_call(request):
        reason = f"a model is called at {address(request)} over a connection that aes cannot read"
        track.tape.note_blind_spot(unseen_model_call(reason, "Have the SDK use plain HTTP"))


def _guard(owner: Any, name: str, check: Callable[..., None]) -> None:
    if (real := getattr(owner, name, None)) is None:  # Not every platform has them all.
        return

    @functools.wraps(real)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        check(*args, *kwargs.values())
        return real(*args, **kwargs)

    setattr(owner, name, guarded)


def _guard_look_up(owner: Any, name: str, addresses: Callable[[Any], list[str]]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
        track = current()
        text = _text(host)
        if track is None or (_as_address(text) and name != "gethostbyaddr"):
            return real(host, *args, **kwargs)
        if not is_local(text):
            refuse_unrecordable(track, "a connection", text, _text(args[0]) if args else None)
        found = real(host, *args, **kwargs)
        for each in addresses(found) if text else ():
            _names_of[each] = _names_of.get(each, set()) | {text}
        return found

    setattr(owner, name, look_up)


def patch_sockets(module: Any) -> None:
    # The inner one, which also serves a library that has imported `getaddrinfo` by name.
    _guard_look_up(module._socket, "getaddrinfo", lambda found: [entry[4][0] for entry in found])
    _guard_look_up(module, "gethostbyname", lambda found: [found])
    _guard_look_up(module, "gethostbyname_ex", lambda found: found[2])
    _guard_look_up(module, "gethostbyaddr", lambda found: [])
    for name in ("connect", "connect_ex", "sendto"):
        _guard(module.socket, name, lambda sock, *args: _check_address(sock, args[-1] if args else None))
    for name in ("send", "sendall"):
        _guard(module.socket, name, _check_data)
    _guard(module.socket, "sendmsg", _check_message)


def patch_tls(ssl: Any) -> None:
    for owner, name in ((ssl.SSLSocket, "send"), (ssl.SSLSocket, "write"), (ssl.SSLObject, "write")):
        _guard(owner, name, _check_data)


def _check_message(sock: Any, buffers: Any = (), *more: Any) -> None:
    _check_address(sock, more[2] if len(more) > 2 else None)
    with contextlib.suppress(TypeError, IndexError):  # An iterator cannot be looked at and still be sent.
        _check_data(sock, buffers[0])
