"""Telling the supervisor whose work each thread and process of this session is doing.

Where the kernel's guard is off, all of this does nothing.
"""

import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

from aes.capture.current import TapeContext, current
from aes.capture.kernel.table import UNGUARDED, UNGUARDED_BLOCKS, UNKNOWN, blocks_cell, owner_cell

if TYPE_CHECKING:
    from aes.capture.tape import Tape


class _Owners:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.cells: Any = defaultdict(int)
        """The session's table, once it has one."""
        self.lock = threading.RLock()
        self.tapes: MutableMapping[int, Tape] = weakref.WeakValueDictionary()
        """By their numbers as owners."""
        self.started: dict[int, str] = {}
        """For each process that `subprocess` started, the address of the proxy that it was given, if any."""
        self.starting: set[object] = set()


OWNERS = _Owners()
_even_numbers = itertools.count(2, 2)
if hasattr(os, "register_at_fork"):  # A fork shares its parent's table, and must not write to it.
    os.register_at_fork(after_in_child=OWNERS.reset)


def owner_for(context: TapeContext | None) -> int:
    """Return the number under which the supervisor reports the connections made for this tape."""
    if context is None or not context.is_agents or "*" in context.tape.rules.settings.allow_hosts:
        return UNGUARDED
    if context.tape.policy.is_shared:
        return UNKNOWN
    owner = next(_even_numbers) + context.serves_tools
    OWNERS.tapes[owner] = context.tape
    return owner


def call_as(owner: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, during which this thread's connections are the owner's."""
    cells, cell = OWNERS.cells, owner_cell(threading.get_native_id())
    before, cells[cell] = cells[cell], owner
    try:
        return function(*args, **kwargs)
    finally:
        if cells is OWNERS.cells:  # Otherwise this is a fork.
            cells[cell] = before


def call_for_current_tape(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that has this thread to itself. On an event loop's thread, trials take turns."""
    return call_as(owner_for(current()), function, *args, **kwargs)


class counted:
    """Add one to each of these cells until the block ends."""

    def __init__(self, *cells: int) -> None:
        self._cells = cells
        self._table = OWNERS.cells

    def __enter__(self) -> None:
        self._add(1)

    def __exit__(self, *error: object) -> None:
        self._add(-1)

    def _add(self, step: int) -> None:
        with OWNERS.lock:
            for cell in self._cells if self._table is OWNERS.cells else ():
                self._table[cell] += step


def unguarded() -> counted:
    """Return a context in which native code keeps its reach: a fixture's, a check's, a marked tool's or a client's."""
    return counted(UNGUARDED_BLOCKS, blocks_cell(threading.get_native_id()))
