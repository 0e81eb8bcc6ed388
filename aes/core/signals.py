"""Signal handlers that a forked process does not inherit.

A fork that kept them would outlive `terminate()`, and whoever waits for its end would wait for ever.
"""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

STOPPING = threading.Event()
"""The process was told to stop, so no agent may keep it from doing that."""
_usual: dict[int, Any] = {}
"""The handlers that have been replaced."""
_forking = threading.local()


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send these signals to the handler inside the block. A fork gets the handlers that were there before."""
    before = {number: signal.signal(number, handler) for number in numbers}
    outermost = before.keys() - _usual.keys()
    _usual.update({number: before[number] for number in outermost})
    try:
        yield
    finally:
        for number, usual in before.items():
            signal.signal(number, usual)
        for number in outermost:
            _usual.pop(number, None)


@contextlib.contextmanager
def noting_ctrl_c(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have Ctrl-C set `STOPPING` too, and end this loop even if an agent swallows the `KeyboardInterrupt`.

    SIGTERM does the same, so that a cancelled job leaves no copy of the project behind.
    """

    def stop(number: int, frame: object) -> None:
        STOPPING.set()
        loop.call_soon_threadsafe(signal.default_int_handler, number, None)
        raise KeyboardInterrupt

    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    with handled([number for number in usual if signal.getsignal(number) is usual[number]], stop):
        yield


def _block_signals() -> None:
    """Block signals during a fork. One that came before the child had its old handlers back would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_usual))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    while _usual:
        signal.signal(*_usual.popitem())
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers)
