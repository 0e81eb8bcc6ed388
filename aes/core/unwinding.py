"""Raising `Abort` again in user code that swallows it, such as a retry loop with a bare `except:`."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from aes.core.errors import Abort

_CALLERS_OF_AGENTS = ("aes.core.threads", "aes.runner.trial", "asyncio.events")


def reraised_if_swallowed(error: BaseException) -> BaseException:
    """Return the error, to be raised at once. An `Abort` that the user's code swallows is raised there again.

    That is done on the first line after the handler, so `finally` and `with` blocks still clean up. Libraries are
    left alone: one that catches everything may be serving other trials.
    """
    frames = list(_users_frames()) if isinstance(error, Abort) else []
    if not frames:
        return error
    outermost = frames[-1]
    earlier = sys.gettrace()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and sys.exception() is None:
            raise Abort(*error.args)  # This also ends the tracing.
        if event == "return":
            frame.f_trace = None
            if frame is outermost:
                sys.settrace(earlier)
            return None
        return trace

    for frame in frames:
        frame.f_trace = trace
    sys.settrace(lambda *event: None)  # A frame's own function is called only while its thread has one.
    return error


def _users_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))) not in _CALLERS_OF_AGENTS:
        package = module.partition(".")[0]
        is_library = package in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename
        if package not in ("aes", "__main__") and not is_library:
            yield frame
        frame = frame.f_back
