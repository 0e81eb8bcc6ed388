"""A session's end of the kernel's guard: starting or joining the supervisor, and putting its reports on tapes."""

import contextlib
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import Context
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aes import providers
from aes.capture import guard
from aes.capture.current import TAPE_CONTEXT, TapeContext
from aes.capture.http import is_local
from aes.capture.kernel import table
from aes.capture.kernel.owners import OWNERS, call_for_current_tape, counted, owner_for
from aes.capture.kernel.table import IN_DOUBT, LIVE, REPLAYING, REPORTS, UNGUARDED, UNKNOWN
from aes.capture.tape import Tape, TapeGroup
from aes.core import threads
from aes.core.exchange import Channel
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.settings import Settings

_SUPERVISOR = """\
import _socket, os, select, sys
os.closerange(3, 1024)
os.chdir("/")
channel = _socket.socket(fileno=0)
for _, _, data in channel.recvmsg(1, _socket.CMSG_LEN(4))[1]:
    listener = int.from_bytes(data, sys.byteorder)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    if waiting.poll()[0][1] & select.POLLIN:
        sys.path.append(sys.argv[1])
        from aes.capture.kernel.supervisor import serve
        serve(listener, channel.detach())
os._exit(0)
"""
"""Most replays make no connection, so the supervisor imports nothing until one does."""
_OLLAMA_PORT = 11434
_PROXY_VARIABLE = re.compile(rb"(?:^|\0)AES_PROXY=([^\0]*)")
_SECONDS_TO_WAIT = 5.0
_LOST = Problem(ProblemKind.HARNESS, "the process that guards the network has ended. Do not kill aes's children")
_WITHOUT = (
    "Only Python's sockets and the proxy were guarded, so native code and programs that ignore the proxy could reach "
    "the network unseen. The kernel's guard was off: {}."
)
_PARTLY = (
    "The kernel's guard may not look at sockets here, so native code could reach a local HTTP service unseen, unless "
    "it is a provider's base URL. In Docker, add --cap-add SYS_PTRACE."
)
_link: "_Link | None" = None


def start(group: TapeGroup) -> str:
    """Guard this process and all that it starts, for good. Return a warning if the guard is off, or sees less."""
    global _link
    try:
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        if "AES_PROXY" in os.environ:
            raise OSError("this aes runs in a trial of another")
        _link = _Link(group)
    except OSError as error:
        return _WITHOUT.format(f"Linux refused it ({error.strerror})" if error.errno else error)
    threads.AROUND_JOBS[:] = [call_for_current_tape]
    return "" if _link.sees_sockets else _PARTLY


def guard_name() -> str:
    return "kernel" if _link else "python"


def running(tape: Tape) -> counted:
    """Return the context in which a trial runs. Connections of unknown owner are judged by which trials do."""
    return counted(REPLAYING if tape.replays(Channel.AGENT) else LIVE)


def settle() -> None:
    """Wait until each connection that has been judged is on its tape."""
    if _link and OWNERS.cells[REPORTS] > _link.reports:
        with _link.reported:
            _link.reported.wait_for(lambda: not _link or OWNERS.cells[REPORTS] <= _link.reports, _SECONDS_TO_WAIT)


class _Link:
    def __init__(self, group: TapeGroup) -> None:
        """Raises `OSError` where the kernel refuses."""
        from aes.capture.kernel import seccomp

        seccomp.check_machine()
        self._group = group
        self.reports = 0
        self.reported = threading.Condition()
        settings = group.rules.settings
        is_offline = bool(group.shared and group.shared.replays(Channel.AGENT))
        hello = [os.getpid(), is_offline, [host.lower() for host in settings.allow_hosts], [*_model_ports(settings)]]
        with open(seccomp.memory_file(), "rb", buffering=0) as memory:
            os.ftruncate(memory.fileno(), table.BYTES)
            cells = table.open_table(memory.fileno())
            if supervisor := seccomp.find_supervisor():
                self._channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._channel.connect(table.address_of(supervisor))
                table.send(self._channel, hello, [memory.fileno()])
                table.receive(self._channel)
            else:
                supervisor = self._start_supervisor()
                table.send(self._channel, hello, [memory.fileno()])
            copies = seccomp.copy_descriptor(os.getpid(), memory.fileno())
        self.sees_sockets = bool(copies)
        _close(copies)
        seccomp.let_read(supervisor)
        OWNERS.cells = cells
        self._channel.settimeout(None)
        os.register_at_fork(after_in_child=self._channel.close)  # The supervisor must notice when this process ends.
        Context().run(table.in_background, self._listen)

    def _start_supervisor(self) -> int:
        """Start it before the filter is installed, so that it is not under that itself. Return its process id."""
        from aes.capture.kernel import seccomp

        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        isolated = "-P" if "PYTHONHOME" in os.environ else "-I"  # Some builds cannot start without that variable.
        command = [sys.executable, isolated, "-S", "-B", "-c", _SUPERVISOR, str(Path(__file__).parents[2])]
        # It may outlive aes, so it holds none of aes's pipes, and Ctrl-C does not reach it.
        nowhere = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
        with theirs:
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *nowhere]
            supervisor = os.posix_spawn(sys.executable, command, os.environ, file_actions=actions, setpgroup=0)
        try:
            listener = seccomp.install_filter()
        except OSError:
            self._channel.close()
            os.waitpid(supervisor, 0)
            raise
        socket.send_fds(self._channel, [b"."], [listener])
        os.close(listener)
        return supervisor

    def _listen(self) -> None:
        TAPE_CONTEXT.set(None)
        with contextlib.suppress(OSError), contextlib.ExitStack() as ending:
            ending.callback(self._group.report_to_all, _LOST)  # However this ends, no later trial may pass unwatched.
            ending.callback(self._group.inherited.append, _LOST)
            while True:
                message, _ = table.receive(self._channel)
                if "call" in message:
                    self._answer(**message)
                    continue
                self._report(**message)
                with self.reported:
                    self.reports += 1
                    self.reported.notify_all()

    def _report(self, owner: int, what: str, host: str, port: int) -> None:
        """Report traffic to its trial. If that is not known, report it to all that may have made it."""
        own = OWNERS.tapes.get(owner)
        tapes = [own] if own else [*self._group.running] or [*filter(None, [self._group.shared])]
        for tape in tapes:
            if owner == IN_DOUBT:
                tape.must_run_alone = True
            elif what:
                guard.report_unrecordable(TapeContext(tape, Channel.AGENT), what, host, port, guard.NATIVE_REMEDY)
            elif not host:
                reason = "a process that aes may not look into made a connection"
                tape.report(unseen_model_call(reason, "Start it from a fixture"))
            else:
                reason = f"the agent uses a container engine ({host}), and aes cannot see a container's connections"
                tape.report(unseen_model_call(reason, "Give the case a workspace with `isolation` instead"))

    def _answer(self, call: list[int], lineage: list[int]) -> None:
        """Tell the supervisor whose process makes a call, and what the call is."""
        from aes.capture.kernel import seccomp

        asked = seccomp.Call(*call)
        copies = seccomp.copy_descriptor(lineage[0], asked.descriptor)
        table.send(self._channel, [asked.id, self._owner_of(lineage), asked.address().hex()], copies)
        _close(copies)

    def _owner_of(self, lineage: list[int]) -> int:
        """Return a process's owner, from its id and its ancestors'. Only an orphan's do not end at this process."""
        from aes.capture import proxy

        *processes, top = lineage
        is_descendant = top == os.getpid()
        limit = time.monotonic() + _SECONDS_TO_WAIT
        starting = OWNERS.starting.copy()
        while starting & OWNERS.starting and time.monotonic() < limit:  # It may connect before its id is noted.
            time.sleep(0.001)
        for process in processes if is_descendant else lineage:
            if route := proxy.find_route(process, _proxy_of(process) or OWNERS.started.get(process, "")):
                if route.is_for_container:  # The process only asks the engine to run the agent.
                    return UNGUARDED
                # A pool's worker outlives the trial that started it, and takes later trials' jobs.
                is_reused = route.context.tape.closed and any(tape.has_children for tape in list(self._group.running))
                return UNKNOWN if is_reused else owner_for(route.context)
        # A child that Python did not start is native code's.
        return UNKNOWN if is_descendant and processes[-1] not in OWNERS.started else UNGUARDED


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _proxy_of(process: int) -> str:
    with contextlib.suppress(OSError):
        if found := _PROXY_VARIABLE.search(Path(f"/proc/{process}/environ").read_bytes()):
            return found[1].decode(errors="replace")
    return ""


def _model_ports(settings: Settings) -> Iterator[Any]:
    """Yield the ports of local model servers. A connection to one is a model call, even if nothing listens there."""
    yield _OLLAMA_PORT
    names = (name for service in providers.SERVICES for name in (*service.base_url_variables, *service.addresses))
    for url in filter(None, (*map(os.environ.get, names), *(model.base_url for model in settings.models.values()))):
        with contextlib.suppress(ValueError):
            parts = urlsplit(url if "//" in url else f"//{url}")
            if is_local(parts.hostname or ""):
                yield parts.port
