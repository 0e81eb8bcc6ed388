"""`@aes.tool`, and the wrapper through which every marked or watched tool is called. Light enough for production."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aes.capture.current import current
from aes.capture.marks import MARKED_CALL, Mark

if TYPE_CHECKING:
    from aes.capture.tools import ToolUse
    from aes.capture.watching import WatchedUse

F = TypeVar("F", bound=Callable[..., Any])
_names: dict[str, str] = {}


def observed_tools() -> Mapping[str, str]:
    """The names of the tools that cannot run in this process, in a trial, without aes seeing it.

    Each leads to the name of the tool's function, under which a take of the first release holds its calls.
    """
    return _names


def bring_in_sight(function_name: str, known_as: str = "") -> None:
    _names[known_as or function_name] = function_name


def tool(function: F) -> F:
    """Mark a function that must not run again in replay, such as a database write.

    Its arguments are matched, and its result or exception comes back from the recording. Outside aes
    it is called as usual.
    """
    if getattr(function, "_aes_tool", False):
        return function
    if isinstance(function, classmethod | staticmethod):
        return cast(F, type(function)(tool(function.__func__)))
    wrapper = intercepted(function, lambda args: Mark(recorded=True))
    wrapper._aes_tool = True
    bring_in_sight(getattr(function, "__name__", type(function).__name__))
    return cast(F, wrapper)


def intercepted(function: Callable[..., Any], mark_for: Callable[[tuple[Any, ...]], Mark]) -> Any:
    """A function of the same kind, whose calls in a trial are dealt with as `mark_for` says of their arguments."""

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ToolUse | WatchedUse | None":
        if current() is None and MARKED_CALL.get() is None:
            return None
        from aes.capture.tools import begin_use

        return begin_use(function, mark_for(args), args, kwargs)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (use := begin(args, kwargs)) is None:
            return function(*args, **kwargs)
        return use.run(lambda: function(*args, **kwargs))

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        if (use := begin(args, kwargs)) is None:
            return await function(*args, **kwargs)
        return await use.run_async(lambda: function(*args, **kwargs))

    async def streaming(*args: Any, **kwargs: Any) -> Any:
        use = begin(args, kwargs)
        if use is None or not use.keeps_items:
            async for item in function(*args, **kwargs):
                yield item
            return

        async def gather() -> list[Any]:
            return [item async for item in function(*args, **kwargs)]

        for item in await use.run_async(gather):
            yield item

    wrapper: Any = blocking
    if inspect.isasyncgenfunction(function):
        wrapper = streaming
    elif inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        wrapper = awaiting
    return functools.wraps(function)(wrapper)
