"""Linux's user notifications, through ctypes: libseccomp may be absent. See seccomp_unotify(2).

This is no sandbox. It notices what an ordinary program does, and a hostile one could change an address once read.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import socket
import struct
from typing import NamedTuple

_MACHINES = {
    # The audit architecture, and the numbers of seccomp, connect, sendto and memfd_create.
    "x86_64": (0xC000003E, 317, 42, 44, 319),
    "aarch64": (0xC00000B7, 277, 203, 206, 279),
}
_IO_URING_SETUP, _PIDFD_OPEN, _PIDFD_GETFD = 425, 434, 438
_OLDEST_LINUX = (5, 8)
"""The first to tell a listener that the filter's last process has ended."""
_GET_DUMPABLE, _SET_NO_NEW_PRIVS, _SET_PTRACER = 3, 38, 0x59616D61
_SET_MODE_FILTER = 1
_FLAGS = 1 | 4 | 8 | 16
"""Every thread, with speculation left as it is, and a listener."""
_WAIT_KILLABLE = 32
"""Since Linux 5.19: no handled signal interrupts a call that the supervisor has begun to judge."""
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_LARGEST_ADDRESS = 128
ASKS_FOR_SUPERVISOR = 0x7AE5_0AE5
"""A descriptor that cannot exist. Under the filter, `connect` on it returns the supervisor's process id."""

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *args: int) -> int:
    """Call the C library with word-sized arguments. Raises `OSError`."""
    result: int = getattr(_libc, function)(*map(ctypes.c_long, args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def check_machine() -> None:
    """Raise `OSError`, with the reason, where the filter is known not to work."""
    system = os.uname()
    if system.machine not in _MACHINES or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise OSError("it needs a 64-bit Python on x86-64 or arm64")
    if tuple(map(int, re.findall(r"\d+", system.release)[:2])) < _OLDEST_LINUX:
        raise OSError("it needs Linux {}.{} or newer".format(*_OLDEST_LINUX))
    may_be_read = _call("prctl", _GET_DUMPABLE, 0, 0, 0, 0) == 1
    with contextlib.suppress(FileNotFoundError), open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
        may_be_read &= int(scope.read()) < 2
    if not may_be_read or os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("no process may read another's memory here")


def install_filter() -> int:
    """Filter this process and all that it starts, for good. Return the listener's descriptor, or raise `OSError`."""
    architecture, seccomp, connect, sendto, _ = _MACHINES[os.uname().machine]
    # A jump gives the number of instructions to skip if equal, and then if not.
    instructions = (
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 8, architecture),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 5, 0, connect),
        (_JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP),  # Its connections would pass unseen. Programs do without it.
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
        (_JUMP_IF_EQUAL, 0, 3, sendto),
        (_LOAD, 0, 0, 56),  # The length of its address, which is 0 for a plain `send`.
        (_JUMP_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with contextlib.suppress(OSError):
        return _call("syscall", seccomp, _SET_MODE_FILTER, _FLAGS | _WAIT_KILLABLE, ctypes.addressof(program))
    return _call("syscall", seccomp, _SET_MODE_FILTER, _FLAGS, ctypes.addressof(program))


def find_supervisor() -> int | None:
    """Return the process id of the supervisor that this process is under already."""
    with contextlib.suppress(OSError):
        return _call("connect", ASKS_FOR_SUPERVISOR, 0, 0)
    return None


def let_read(pid: int) -> None:
    """Let a process read this one's memory, which Yama otherwise allows only to ancestors."""
    with contextlib.suppress(OSError):  # There is no Yama.
        _call("prctl", _SET_PTRACER, pid, 0, 0, 0)


def memory_file() -> int:
    """Return the descriptor of a file in memory. A Python that was built for an old glibc has no `os.memfd_create`."""
    name = ctypes.create_string_buffer(b"aes-guard")
    return _call("syscall", _MACHINES[os.uname().machine][4], ctypes.addressof(name), 0)


def copy_descriptor(pid: int, descriptor: int) -> list[int]:
    """Return a list with a copy of another process's descriptor. It is empty where that is forbidden, as in Docker."""
    with contextlib.suppress(OSError), open(_call("syscall", _PIDFD_OPEN, pid, 0), "rb", buffering=0) as process:
        return [_call("syscall", _PIDFD_GETFD, process.fileno(), descriptor, 0)]
    return []


class Call(NamedTuple):
    """A `connect`, or a `sendto` with an address, for which a thread waits."""

    id: int
    thread: int
    descriptor: int
    pointer: int
    length: int

    def address(self) -> bytes:
        """Return the caller's `sockaddr`. It is empty where its memory may not be read."""
        with contextlib.suppress(OSError, OverflowError), open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), min(self.length, _LARGEST_ADDRESS), self.pointer)
        return b""

    def protocol(self) -> str:
        """Return the kind of socket as the kernel names it, such as `TCPv6` or `UDP`. Empty where that is hidden."""
        with contextlib.suppress(OSError):
            name = os.getxattr(f"/proc/{self.thread}/fd/{self.descriptor}", "system.sockprotoname")
            return name.rstrip(b"\0").decode()
        return ""


def receive(listener: int) -> Call:
    """Return the next call. Raises `OSError` if its thread has stopped waiting."""
    notification = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, notification)
    number, thread, _, syscall, _, _, descriptor, *args = _NOTIFICATION.unpack(notification)
    pointer, length = args[:2] if syscall == _MACHINES[os.uname().machine][2] else args[3:]
    return Call(number, thread, descriptor & 0xFFFFFFFF, pointer, length & 0xFFFFFFFF)


def answer(listener: int, call: Call, result: int | None) -> None:
    """End a call with this result, which is a negated `errno` for a failure. With None the kernel makes the call."""
    value, error = max(result or 0, 0), min(result or 0, 0)
    with contextlib.suppress(OSError):  # Its thread has stopped waiting.
        fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", call.id, value, error, result is None))


def parse_address(address: bytes) -> tuple[str, int]:
    """Return a host and a port, or a Unix socket's path and 0. For any other address the host is empty."""
    family = int.from_bytes(address[:2], "little")
    port = int.from_bytes(address[2:4])
    if family == socket.AF_UNIX:
        return address[2:].partition(b"\0")[0].decode(errors="replace"), 0
    if family == socket.AF_INET and len(address) >= 8:
        return socket.inet_ntop(family, address[4:8]), port
    if family == socket.AF_INET6 and len(address) >= 24:
        return socket.inet_ntop(family, address[8:24]), port
    return "", 0
