"""`@aes.tool`, and the same for functions that `recorded_tools` names. Light enough for production."""

import functools
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from aes.errors import AesError
from aes.replay.current import current

F = TypeVar("F", bound=Callable[..., Any])
_names: set[str] = set()


def tools_in_sight() -> Collection[str]:
    """The names of the functions that cannot run in a trial without aes seeing it."""
    return _names


def tool(function: F) -> F:
    """Mark a function that must not run again in replay, such as a database write.

    Its arguments are matched, and its result or exception comes back from the recording. Outside aes
    it is called as usual.
    """
    if getattr(function, "_aes_tool", False):
        return function
    if isinstance(function, classmethod | staticmethod):
        return cast(F, type(function)(tool(function.__func__)))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (track := current()) is None:
            return function(*args, **kwargs)
        from aes.capture.tools import ToolUse

        return ToolUse.of(track, function, args, kwargs).run(lambda: function(*args, **kwargs))

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        if (track := current()) is None:
            return await function(*args, **kwargs)
        from aes.capture.tools import ToolUse

        return await ToolUse.of(track, function, args, kwargs).run_async(lambda: function(*args, **kwargs))

    async def streaming(*args: Any, **kwargs: Any) -> Any:
        if (track := current()) is None:
            async for item in function(*args, **kwargs):
                yield item
            return
        from aes.capture.tools import ToolUse

        async def gather() -> list[Any]:
            return [item async for item in function(*args, **kwargs)]

        for item in await ToolUse.of(track, function, args, kwargs).run_async(gather):
            yield item

    wrapper: Any = blocking
    if inspect.isasyncgenfunction(function):
        wrapper = streaming
    elif inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        wrapper = awaiting
    wrapper = functools.wraps(function)(wrapper)
    wrapper._aes_tool = True
    _names.add(getattr(function, "__name__", type(function).__name__))
    return cast(F, wrapper)


def mark_in_place(target: Any, name: str) -> None:
    """Make a function a recorded tool by swapping its code.

    Replacing the module's attribute would miss the references that a table of tools or a framework's
    decorator took at import, and the real function would then run in replay.
    """
    for attribute in ("__func__", "func", "function", "fn", "coroutine", "__wrapped__"):
        if not isinstance(target, types.FunctionType):
            target = getattr(target, attribute, None) or target
    if not isinstance(target, types.FunctionType):
        raise AesError(f'"{name}" is a {type(target).__name__}, not a function. Name the function that it calls.')
    if getattr(target, "_aes_tool", False):
        return
    original = types.FunctionType(
        target.__code__, target.__globals__, target.__name__, target.__defaults__, target.__closure__
    )
    original.__kwdefaults__ = target.__kwdefaults__
    original.__annotations__ = target.__annotations__
    original.__dict__.update(target.__dict__)
    target.__code__ = _forwarding_code(target)
    target.__defaults__ = None
    target.__kwdefaults__ = {"_aes_tool": tool(original)}
    target.__dict__.update(__wrapped__=original, _aes_tool=True)


def _forwarding_code(target: types.FunctionType) -> types.CodeType:
    """Code of the target's kind that passes all its arguments to the one named `_aes_tool`."""
    call = "_aes_tool(*args, **kwargs)"
    keyword = "async def"
    if inspect.isasyncgenfunction(target):
        body = f"async for item in {call}: yield item"
    elif inspect.iscoroutinefunction(target):
        body = f"return await {call}"
    else:
        keyword = "def"
        body = f"return {call}"
    # New code must close over as many variables as the old.
    cells = "".join(f"cell{number}, " for number in range(len(target.__code__.co_freevars)))
    source = f"def outer({cells}):\n {keyword} inner(*args, _aes_tool, **kwargs):\n  if False: ({cells})\n  {body}"
    outer = compile(source, "<aes>", "exec").co_consts[0]
    return next(code for code in outer.co_consts if isinstance(code, types.CodeType))
