"""The network guard: keeps traffic that aes cannot record from passing unnoticed.

It checks sockets. Traffic that no adapter took is refused in replay, and keeps a live trial's take from being saved.
An adapter's own call has no current tape, so it passes. So does a local service, unless what is sent to it is HTTP.

Native code and some programs bypass Python's sockets, and only `kernel` sees those. So that they fail where that is off
too, a replay has placeholders in place of providers' keys.
"""

import contextlib
import functools
import json
import os
import re
import socket
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from aes import providers
from aes.capture.current import (
    MARKED_CALL,
    OWN_PORTS,
    Function,
    MarkedCall,
    TapeContext,
    around,
    current,
    in_project,
    in_trials,
)
from aes.capture.http import allows_url, as_address, full_url, is_local
from aes.capture.kernel.owners import call_as
from aes.capture.kernel.table import UNGUARDED
from aes.core.errors import Abort, Miss
from aes.core.exchange import Request
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.core.text import Variables, walk
from aes.core.unwinding import reraised_if_swallowed
from aes.providers.api import Service
from aes.providers.environment import PLACEHOLDER_KEY
from aes.recording.drift import address
from aes.recording.lookup import Rules
from aes.redaction.secrets import looks_secret

_HTTP = re.compile(rb"[A-Z]{3,10} \S+ HTTP/\d\.\d\r?\n")
_HTTP_REQUEST = "an HTTP request"
_REMEDY = "Mark the tool that makes it with @aes.tool, or list the host in allow_hosts."
_AS_A_COMMAND = 'If an SDK makes it, run the agent as a command ("cmd:…"), whose traffic takes aes\'s proxy.'
NATIVE_REMEDY = f"It comes from native code, or a program that ignores its proxy variables. {_REMEDY} {_AS_A_COMMAND}"
_DNS_PORT = 53
_names_of: dict[str, set[str]] = {}
"""For each address, the names that trials found it under, since `allow_hosts` holds names."""


def _text(host: Any) -> str:
    return host.decode(errors="replace") if isinstance(host, bytes | bytearray) else str(host or "")


def refuse_unrecordable(context: TapeContext, what: str, host: str, port: Any) -> None:
    """Report traffic that no recording can hold, unless its host is allowed.

    Where tools answer from a take, this raises `ConnectionRefusedError` or `Abort`. Any other trial goes on,
    but its take is not saved.
    """
    remedy = f"{_REMEDY} {_AS_A_COMMAND}" if what == _HTTP_REQUEST else _REMEDY
    if error := report_unrecordable(context, what, host, port, remedy):
        raise ConnectionRefusedError(str(error)) if isinstance(error, Miss) else reraised_if_swallowed(error)


def report_unrecordable(context: TapeContext, what: str, host: str, port: Any, remedy: str) -> BaseException | None:
    """Do as `refuse_unrecordable` does, but return the `Miss` or `Abort`."""
    tape = context.tape
    names = sorted(_names_of.get(host, ()))
    # Where the port is not known yet, it is checked when the socket connects.
    ports: list[Any] = [port] if port else [entry.rpartition(":")[2] for entry in tape.rules.settings.allow_hosts]
    if any(tape.rules.allows(name, number) for name in (host, *names) for number in ports):
        return None
    name = names[0] if names and not is_local(host) else host
    place = f"{name}:{port}" if port else name
    if not context.serves_tools:
        tape.warn(f"aes cannot record {what} to {place}, so replay will refuse it. {remedy}")
        tape.report(Problem(ProblemKind.UNRECORDABLE, f"{what} to {place} cannot be recorded. {remedy}"))
        return None
    if tape.closed:
        tape.report_late(f"{what} to {place}")
        return Abort(f"aes refused {what} to {place}: its trial has ended")
    return tape.refuse(context.channel, Drift(f"{what} to {place} was refused, since aes cannot record it. {remedy}"))


def _check_address(sock: Any, *args: Any) -> None:
    """Refuse a connection to another machine, or to a name server. The address is the last argument."""
    context = current()
    match args:
        case [*_, (given, port, *_)] if context and sock.family in (socket.AF_INET, socket.AF_INET6):
            host = _text(given)
            is_here = any(map(is_local, (host, *_names_of.get(host, ()))))
            if port == _DNS_PORT or not is_here:
                refuse_unrecordable(context, "a connection", host, port)


def _check_data(sock: Any, data: Any = b"", *flags: Any) -> None:
    """Refuse a write that begins an HTTP request. Each is checked, as a connection may be older than its trial."""
    context = current()
    tool = None if context else MARKED_CALL.get()
    if not (context or tool):
        return
    try:
        if not _HTTP.match(data):
            if tool and (request := tool.heads.pop(id(sock), None)):
                _look_for_model_call(tool, sock, request, bytes(data))
            return
        # TLS in memory, as asyncio has it, knows only the name that it asked for.
        peer = sock.getpeername() if hasattr(sock, "getpeername") else (sock.server_hostname, None)
    except (TypeError, OSError):  # The real call raises these itself.
        return
    host, port = peer[:2] if isinstance(peer, tuple) else ("localhost", None)
    host = _text(host)
    if context:
        note_model_call(context, host, bytes(data[:4096]))
        refuse_unrecordable(context, _HTTP_REQUEST, host, port)
    elif tool:
        head, _, content = bytes(data).partition(b"\r\n\r\n")
        _look_for_model_call(tool, sock, _request_of(host, head), content)


def _look_for_model_call(tool: MarkedCall, sock: Any, request: Request, content: bytes) -> None:
    """Tell a marked tool if it sends a model call. Only the body may show that, and it often comes in a later write."""
    with contextlib.suppress(ValueError, RecursionError):
        request = replace(request, body=json.loads(content))
    if providers.may_be_model_call(request) and (content or request.method != "POST"):
        is_chat = providers.is_chat(request) or not providers.is_model_call(request)
        tool.note_model_call(address(request), is_chat=is_chat)
    elif not content:
        tool.heads[id(sock)] = request


def _request_of(host: str, head: bytes) -> Request:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    scheme = "ws" if b"websocket" in head.lower() else "http"
    name = min(_names_of.get(host, {host}))
    return Request(method=method, url=full_url(scheme, name, None, target))


def note_model_call(context: TapeContext, host: str, head: bytes) -> None:
    """Report a blind spot if the head of a request that aes cannot read on, such as a WebSocket's, is for a model."""
    request = _request_of(host, head)
    if context.is_agents and providers.may_be_model_call(request):
        reason = f"a model is called at {address(request)} over a connection that aes cannot read"
        context.tape.report(unseen_model_call(reason, "Have the SDK use plain HTTP"))


def _checked(check: Function, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    check(*args, *kwargs.values())
    return real(*args, **kwargs)


@around
def wrap_connect(real: Any, /, *args: Any) -> Any:
    _check_address(*args)
    return call_as(UNGUARDED, real, *args)  # It has been judged here, where its trial is known.


@around
def wrap_bind(real: Any, sock: Any, address: Any, /) -> None:
    """Note the ports that the project's code takes. uvloop listens without Python's method, but binds with it."""
    real(sock, address)
    if sock.family in (socket.AF_INET, socket.AF_INET6) and in_project():
        OWN_PORTS.setdefault(sock.getsockname()[1], bool(address[1]))


@in_trials
def wrap_look_up(context: TapeContext, real: Any, /, host: Any, *args: Any, **kwargs: Any) -> Any:
    """Check a look-up of a name or an address, and note the addresses that a name leads to."""
    name = _text(host)
    is_reverse = real.__name__ == "gethostbyaddr"
    is_address = not is_reverse and as_address(name)
    if not (is_address or is_local(name)):
        refuse_unrecordable(context, "a connection", name, _text(args[0]) if args else None)
    found = real(host, *args, **kwargs)
    for _, each in walk(found) if name and not (is_address or is_reverse) else ():
        if isinstance(each, str) and as_address(each):
            _names_of[each] = _names_of.get(each, set()) | {name}
    return found


def _check_message(sock: Any, buffers: Any = (), *more: Any) -> None:
    _check_address(sock, *more[2:])
    with contextlib.suppress(TypeError, IndexError):  # An iterator cannot be looked at and still be sent.
        _check_data(sock, buffers[0])


wrap_send = around(functools.partial(_checked, _check_data))
wrap_sendmsg = around(functools.partial(_checked, _check_message))
# On Windows, asyncio goes round the socket's own methods.
wrap_overlapped_connect = around(functools.partial(_checked, lambda proactor, *args: _check_address(*args)))
wrap_overlapped_send = around(functools.partial(_checked, lambda proactor, *args: _check_data(*args)))


def placeholders_for(environment: Variables, rules: Rules) -> dict[str, str]:
    """Return placeholders for the variables that hold a provider's key, under any name, unless its host is allowed."""
    names = _withheld_names(environment, rules)
    keys = {source[name].strip() for source in (environment, os.environ) for name in names if name in source}
    hidden = {name: PLACEHOLDER_KEY for name in names if environment.get(name)}
    for key in filter(looks_secret, keys):
        for name, value in environment.items():
            if key in value and name not in names:
                hidden[name] = hidden.get(name, value).replace(key, PLACEHOLDER_KEY)
    return hidden


@contextlib.contextmanager
def keys_withheld(rules: Rules) -> Iterator[None]:
    """Replace providers' keys in aes's own environment with placeholders, until the block ends."""
    rules.secrets.read_environment()  # An agent may find the same key in a file, and it must still be hidden.
    placeholders = placeholders_for(os.environ, rules)
    real = {name: os.environ[name] for name in placeholders}
    os.environ.update(placeholders)
    try:
        yield
    finally:
        os.environ.update(real)


def _withheld_names(environment: Variables, rules: Rules) -> set[str]:
    names = set(providers.KEY_VARIABLES)
    needed: set[str] = set()
    for service in providers.SERVICES:
        if rules.settings.allow_hosts and _is_allowed(service, environment, rules):
            needed.update(service.keys)
    for model in rules.settings.models.values():
        if model.api_key_env:
            names.add(model.api_key_env)
            if allows_url(rules, model.base_url or ""):
                needed.add(model.api_key_env)
    return names - needed


def _is_allowed(service: Service, environment: Variables, rules: Rules) -> bool:
    """Whether `allow_hosts` names a host that takes the service's keys."""
    addresses = [environment.get(name, "") for name in (*service.base_url_variables, *service.addresses)]
    if any(allows_url(rules, address) for address in (service.base_url, *addresses)):
        return True
    hosts = "|".join(filter(None, (service.hosts, service.other_hosts)))
    # A pattern in the setting is tried with a word in place of each star.
    samples = [entry.partition(":")[0].lower().replace("*", "api") for entry in rules.settings.allow_hosts]
    return bool(hosts) and any(re.fullmatch(hosts, sample) for sample in samples)
