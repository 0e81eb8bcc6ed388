"""Setting up the interpreter of a process that aes owns."""

import asyncio
import gc
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from aes.data.result import Source
from aes.runtime import threads

T = TypeVar("T")


def tune_interpreter(source: Source) -> None:
    """Once everything is loaded: collect less often, and switch threads less often."""
    gc.freeze()
    gc.set_threshold(10_000, 10, 50)
    gc.enable()
    sys.setswitchinterval(0.05)
    if source is Source.REPLAY:  # Its latencies are the recorded ones.
        threads.allow_waiting(0.5)


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.run`, this does not wait at the end for a task that ignores its cancellation."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop.run_until_complete(work)
