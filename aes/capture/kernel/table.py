"""The memory in which a session tells the supervisor what its threads are doing, and the messages between the two.

The supervisor reads it only when something connects, so keeping it up to date takes no system call.
"""

import json
import mmap
import os
import socket
import threading
from typing import Any

UNKNOWN, UNGUARDED, IN_DOUBT = 0, -1, -2
"""Owners. Any other is a number for a trial, which is odd if the trial's connections are refused.

A call is `IN_DOUBT` if it may be one trial's fixture's, or another's agent's. It passes, and both run again alone.
"""
REPLAYING, LIVE, UNGUARDED_BLOCKS, PROXY_PORT, REPORTS = range(5)
"""Cells: how many trials of each kind and `unguarded` blocks are running, and how many reports have been sent."""
_FIRST_THREAD_CELL = 8
_MOST_THREAD_IDS = 2**22
BYTES = 4 * (_FIRST_THREAD_CELL + 2 * _MOST_THREAD_IDS)
"""Only the pages that are used take up memory."""
_LARGEST_MESSAGE = 2**16


def owner_cell(thread: int) -> int:
    return _FIRST_THREAD_CELL + 2 * thread


def blocks_cell(thread: int) -> int:
    """Return the cell that counts the `unguarded` blocks of one thread."""
    return owner_cell(thread) + 1


def address_of(supervisor: int) -> str:
    """Return where later sessions reach a supervisor. Containers that share a network may reuse its process id."""
    return f"\0aes-supervisor-{os.readlink('/proc/self/ns/pid')}-{supervisor}"


def open_table(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, BYTES)).cast("i")


def send(channel: socket.socket, message: Any, descriptors: list[int] | None = None) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], descriptors or [])


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and its descriptors. Raises `OSError` once the other end has closed."""
    data, descriptors, _, _ = socket.recv_fds(channel, _LARGEST_MESSAGE, 1)
    if not data:
        raise ConnectionResetError
    return json.loads(data), descriptors


def in_background(function: Any, *args: Any) -> None:
    threading.Thread(target=function, args=args, name="aes-guard", daemon=True).start()
