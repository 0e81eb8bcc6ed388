"""The process that judges each connection of a process tree. It ends when the tree's last process has.

Only native code and other programs are judged here, as `capture.guard` has judged Python's own sockets. A report is
sent before its call is answered, so it is on its way when the trial ends.
"""

import contextlib
import errno
import fnmatch
import os
import queue
import re
import select
import socket
import struct
import threading
from collections.abc import Callable

from aes.capture.kernel import seccomp, table
from aes.capture.kernel.seccomp import Call
from aes.capture.kernel.table import (
    IN_DOUBT,
    LIVE,
    PROXY_PORT,
    REPLAYING,
    REPORTS,
    UNGUARDED,
    UNGUARDED_BLOCKS,
    UNKNOWN,
)

_DNS_PORT, _OTLP_GRPC_PORT = 53, 4317
_LOCAL = re.compile(r"(::ffff:)?(127\.[\d.]+|0\.0\.0\.0)|::1?")
_CONTAINER_ENGINE = re.compile(r".*/(docker|podman|containerd)\.sock")
_HTTP = re.compile(rb"[A-Z]{3,10} \S+ HTTP/\d|[A-Z]{3,10} /\S{999}|\x16\x03.*(\x08http/1\.1|\x00\x03\x02h2)", re.DOTALL)
"""The first bytes of a request, or of a TLS handshake that offers HTTP."""
_REFUSED = -errno.ECONNREFUSED
_SECONDS_TO_ANSWER = 10
"""For a session. Native code may hold its interpreter's lock while it waits for the very child that connects."""
_CHUNK = 2**16
_Answer = tuple[int, bytes, list[int]]
"""A caller's owner, the address that it gave, and perhaps a copy of its socket."""
_sessions: dict[int, "_Session"] = {}
"""By process id."""


def serve(listener: int, first: int) -> None:
    """Answer the filter's calls. `first` is the channel to the session that started this process."""
    _Session(socket.socket(fileno=first))
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(table.address_of(os.getpid()))
    door.listen()
    table.in_background(_admit, door)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while not waiting.poll()[0][1] & select.POLLHUP:
        with contextlib.suppress(OSError):
            call = seccomp.receive(listener)
            if call.descriptor == seccomp.ASKS_FOR_SUPERVISOR:
                seccomp.answer(listener, call, os.getpid())
            elif _is_plainly_harmless(call):
                seccomp.answer(listener, call, None)
            else:
                table.in_background(_answer, listener, call)


def _admit(door: socket.socket) -> None:
    while True:
        channel, _ = door.accept()
        _, user, _ = struct.unpack("iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        with contextlib.suppress(OSError):
            if user == os.geteuid():
                _Session(channel)
                table.send(channel, "joined")


def _is_plainly_harmless(call: Call) -> bool:
    """Whether the call can pass with no need to know whose it is. Nearly all can."""
    if any(session.cells[table.owner_cell(call.thread)] == UNGUARDED for session in list(_sessions.values())):
        return True
    address = call.address()
    return _leads_nowhere(*seccomp.parse_address(address)) if address else call.protocol() == "NETLINK"


def _leads_nowhere(host: str, port: int) -> bool:
    """Whether an address is that of a name server, a proxy of aes's, or a Unix socket that starts no container."""
    if not port:
        return not _CONTAINER_ENGINE.fullmatch(host)
    proxies = (session.cells[PROXY_PORT] for session in list(_sessions.values()))
    return port == _DNS_PORT or bool(_LOCAL.fullmatch(host) and port in proxies)


def _answer(listener: int, call: Call) -> None:
    result: int | None = _REFUSED  # A fault in here must not let the call out, nor leave it waiting.
    try:
        result = _judge(call)
    finally:
        seccomp.answer(listener, call, result)


def _judge(call: Call) -> int | None:
    """Find the session that the caller works for, and return its answer. An orphan may be any session's."""
    sessions = _sessions.copy()
    lineage = _lineage(call.thread, sessions)
    nearest = sessions.get(lineage[-1])
    for session in [nearest] if nearest else sessions.values():
        owner, address, copies = session.look_into(call, lineage)
        with socket.socket(fileno=copies[0]) if copies else contextlib.nullcontext() as copy:
            if owner != UNGUARDED:
                return session.judge(call, owner, address, copy)
    return None


def _lineage(thread: int, sessions: dict[int, "_Session"]) -> list[int]:
    """Return the ids of a thread's process and of its ancestors, as far as a session."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        while thread and not (found and found[-1] in sessions):
            with open(f"/proc/{thread}/status", "rb") as status:
                process, thread = map(int, re.findall(rb"^(?:Tgid|PPid):\s*(\d+)", status.read(), re.MULTILINE))
            found.append(process)
    return found or [thread]


class _Session:
    """A process of aes's that runs trials."""

    def __init__(self, channel: socket.socket) -> None:
        hello, (memory,) = table.receive(channel)
        self.cells = table.open_table(memory)
        os.close(memory)
        self._channel = channel
        self._pid, self._is_offline, self._allow_hosts, self._model_ports = hello
        self._allowed: set[tuple[str, int]] = set()
        self._not_http: set[tuple[str, int]] = set()
        self._reached_unguarded: set[tuple[str, int]] = set()
        self._questions: dict[int, queue.SimpleQueue[_Answer]] = {}
        self._lock = threading.Lock()
        _sessions[self._pid] = self
        table.in_background(self._listen)

    def _listen(self) -> None:
        with self._channel, contextlib.suppress(OSError):
            while True:
                (number, owner, address), copies = table.receive(self._channel)
                self._questions.pop(number).put((owner, bytes.fromhex(address), copies))
        if _sessions.get(self._pid) is self:
            del _sessions[self._pid]
        for question in list(self._questions.values()):
            question.put((UNGUARDED, b"", []))

    def look_into(self, call: Call, lineage: list[int]) -> _Answer:
        """Return whose call it is. Only the session knows its children, and under Yama only it may read them."""
        owner = UNKNOWN
        if lineage != [self._pid]:
            answers = self._questions[call.id] = queue.SimpleQueue()
            try:
                table.send(self._channel, {"call": call, "lineage": lineage})
                return answers.get(timeout=_SECONDS_TO_ANSWER)
            except OSError:
                return UNGUARDED, b"", []
            except queue.Empty:
                pass
        elif owner := self.cells[table.owner_cell(call.thread)]:
            owner = UNGUARDED if self.cells[table.blocks_cell(call.thread)] else owner
        return owner, call.address(), seccomp.copy_descriptor(lineage[0], call.descriptor)

    def judge(self, call: Call, owner: int, address: bytes, copy: socket.socket | None) -> int | None:
        """Return the result of a trial's call, or None to let it be made."""
        given, port = seccomp.parse_address(address)
        host = given.removeprefix("::ffff:")
        place = (host, port)
        protocol = call.protocol()
        owner = owner or self._likely_owner(place)
        if (address and _leads_nowhere(host, port)) or owner == UNGUARDED:
            return None
        if not port:
            if host or not protocol.startswith("UNIX"):
                self._report(owner, "", host, port)
            return None
        refuses = self._refuses(owner)
        is_local = _LOCAL.fullmatch(host)
        is_datagram = protocol.startswith("UDP")
        is_private = is_local and (is_datagram or place in self._not_http or _has_own_network(call.thread))
        if is_private or self._allows(host, port):
            return None
        if is_local and port not in (*self._model_ports, _OTLP_GRPC_PORT):
            return self._relay(copy, given, port, lambda first: self._may_send(first, owner, place)) if copy else None
        # Neither is worth a red trial: a resolver connects a datagram socket only to rank addresses.
        if not is_datagram and port != _OTLP_GRPC_PORT:
            self._report(owner, "a connection", host, port)
        return _REFUSED if refuses else None

    def _refuses(self, owner: int) -> bool:
        if owner != UNKNOWN:
            return bool(owner % 2)
        return not self.cells[LIVE] and bool(self.cells[REPLAYING] or self._is_offline)

    def _likely_owner(self, place: tuple[str, int]) -> int:
        """Return `UNGUARDED` if a call of unknown owner passes as that of a fixture, a check or a marked tool.

        While a replayed agent runs beside one, only a place may pass that was reached when none did. Beside a live
        trial all pass, and the check replay then decides.
        """
        blocks = self.cells[UNGUARDED_BLOCKS]
        if blocks and blocks >= self.cells[REPLAYING]:
            self._reached_unguarded.add(place)
        if not (blocks and (self.cells[LIVE] or place in self._reached_unguarded)):
            return UNKNOWN
        return IN_DOUBT if self.cells[REPLAYING] > 1 else UNGUARDED

    def _allows(self, host: str, port: int) -> bool:
        """Whether `allow_hosts` has this address, or a name that leads to it. A pattern cannot be looked up."""
        for entry in self._allow_hosts if (host, port) not in self._allowed else ():
            name, _, ports = entry.partition(":")
            if any(fnmatch.fnmatchcase(form, entry) for form in (host, f"{host}:{port}")):
                return True
            if "*" not in name and fnmatch.fnmatchcase(str(port), ports or "*"):
                with contextlib.suppress(OSError, UnicodeError):
                    self._allowed.update((str(found[4][0]), port) for found in socket.getaddrinfo(name, port))
        return (host, port) in self._allowed

    def _report(self, owner: int, what: str, host: str, port: int) -> None:
        """Tell the session of traffic that no tape holds. `what` is empty where aes cannot see where it leads."""
        with self._lock, contextlib.suppress(OSError):
            table.send(self._channel, {"owner": owner, "what": what, "host": host, "port": port})
            self.cells[REPORTS] += 1

    def _may_send(self, first: bytes, owner: int, place: tuple[str, int]) -> bool:
        if not _HTTP.match(first):
            self._not_http.add(place)
            return True
        refuses = self._refuses(owner)
        self._report(owner, "an HTTP request", *place)
        return not refuses

    def _relay(self, client: socket.socket, host: str, port: int, may_send: Callable[[bytes], bool]) -> int | None:
        """Connect the caller's socket to a local service through this process, which then sees its first bytes."""
        with contextlib.suppress(OSError):
            client.getpeername()
            return None  # A program may call `connect` again, to learn whether it has finished.
        try:
            server = socket.create_connection((host, port))
            family = socket.AF_INET if "." in host else socket.AF_INET6
            with socket.create_server((host.removeprefix("::ffff:"), 0), family=family) as door:
                result = client.connect_ex((host, door.getsockname()[1]))
                if result in (0, errno.EINPROGRESS):
                    door.settimeout(_SECONDS_TO_ANSWER)
                    table.in_background(_join, door.accept()[0], server, may_send)
        except OSError as error:
            return -(error.errno or errno.ETIMEDOUT)
        return -result


def _has_own_network(thread: int) -> bool:
    """Whether the caller is in a sandbox, whose loopback is not this machine's."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{thread}/ns/net") != os.readlink("/proc/self/ns/net")
    return False


def _join(client: socket.socket, server: socket.socket, may_send: Callable[[bytes], bool]) -> None:
    """Pass bytes both ways, unless the client's first are refused. The server may speak first."""
    replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
    replies.start()
    with client, server:
        with contextlib.suppress(OSError):
            first = client.recv(_CHUNK, socket.MSG_PEEK)
            if first and not may_send(first):
                server.shutdown(socket.SHUT_RDWR)
        _copy(client, server)
        replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(_CHUNK):
            target.sendall(chunk)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
