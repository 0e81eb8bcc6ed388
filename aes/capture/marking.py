"""`@aes.tool`, and the wrapper through which every marked or watched tool is called.

Users import this in production, so it loads `tools`, which does the work, only in a trial.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from aes.capture.current import MARKED_CALL, Args, ByName, Function, current

F = TypeVar("F", bound=Function)

OBSERVED_TOOLS: dict[str, tuple[str, ...]] = {}
"""The names of the tools that cannot run in this process, in a trial, without aes seeing it.

Each leads to the names of the tool's function and class, under which older takes may hold its calls.
"""


def tool(function: F) -> F:
    """Mark a function that must not run again in replay, such as a database write.

    Its arguments are matched, and its result or exception comes back from the recording. Outside aes
    it is called as usual.
    """
    if getattr(function, "_aes_tool", False):
        return function
    if isinstance(function, classmethod | staticmethod):
        return cast(F, type(function)(tool(function.__func__)))
    wrapper = intercepted(function, lambda args: {"recorded": True})
    wrapper._aes_tool = True
    name = getattr(function, "__name__", type(function).__name__)
    OBSERVED_TOOLS[name] = (name,)
    return cast(F, wrapper)


def intercepted(function: Function, options_for: Callable[[Args], ByName]) -> Any:
    """Return a function of the same kind, whose calls in a trial go through `tools.begin_call`.

    `options_for` takes a call's positional arguments, and returns the options of `begin_call`.
    """

    def begin(args: Args, kwargs: ByName) -> Any:
        if current() is None and MARKED_CALL.get() is None:
            # A trial started this program, and it is no aes with fixtures and tapes of its own.
            if (proxy := os.environ.get("AES_PROXY")) and "aes.runner" not in sys.modules:
                from aes.capture.parent import ask_to_run_tool

                ask_to_run_tool(proxy, getattr(function, "__name__", type(function).__name__))
            return None
        from aes.capture.tools import begin_call

        return begin_call(function, args, kwargs, **options_for(args))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        call = begin(args, kwargs)
        return call.run(partial(function, *args, **kwargs)) if call else function(*args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        call = begin(args, kwargs)
        return await (call.run_async(partial(function, *args, **kwargs)) if call else function(*args, **kwargs))

    async def streaming(*args: Any, **kwargs: Any) -> Any:
        async def gather() -> list[Any]:
            return [item async for item in function(*args, **kwargs)]

        call = begin(args, kwargs)
        if call and call.is_recorded:
            for item in await call.run_async(gather):
                yield item
        else:
            async for item in function(*args, **kwargs):
                yield item

    if inspect.isasyncgenfunction(function):
        return functools.wraps(function)(streaming)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return functools.wraps(function)(awaiting if is_async else blocking)
