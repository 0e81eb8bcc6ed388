"""A call of a watched tool, which really runs and is only listed."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from aes.capture.arguments import comparable
from aes.core.transcript import ToolCall, ToolRun
from aes.core.values import plain

_RUNNING: ContextVar[tuple[str, Any] | None] = ContextVar("aes_running_tool", default=None)
"""The name and the function of the innermost tool that is running."""


@contextmanager
def running(name: str, function: Any) -> Iterator[None]:
    token = _RUNNING.set((name, function))
    try:
        yield
    finally:
        _RUNNING.reset(token)


def is_handed_on(name: str, function: Any) -> bool:
    """Whether this call only goes on with one that is running, as when a tool's async method calls its sync one."""
    outer = _RUNNING.get()
    return outer is not None and outer[0] == name and outer[1] is not function


class WatchedUse:
    """`note` is told of the call as it begins, so that one which never ends is listed too.

    `learn` reads the arguments and the result for credentials, before the agent can pass them on.
    """

    keeps_items = False

    def __init__(
        self,
        function: Any,
        name: str,
        arguments: dict[str, Any],
        note: Callable[[ToolRun], None],
        learn: Callable[[Any], None],
    ) -> None:
        self._function = function
        self._learn = learn
        self._run = ToolRun(ToolCall(name, {key: _shown(value) for key, value in arguments.items()}, watched=True))
        learn(self._run.call.arguments)
        note(self._run)

    def run(self, live: Callable[[], Any]) -> Any:
        with self._watching():
            return self._answered(live())

    async def run_async(self, live: Callable[[], Awaitable[Any]]) -> Any:
        with self._watching():
            return self._answered(await live())

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            with running(self._run.call.name, self._function):
                yield
        except Exception as error:
            self._answered(f"{type(error).__name__}: {error}")
            raise

    def _answered(self, result: Any) -> Any:
        if not isinstance(result, Iterator | Awaitable):
            self._run.call = replace(self._run.call, result=_shown(result), answered=True)
            self._learn(self._run.call.result)
        return result


def _shown(value: Any) -> Any:
    """As JSON data, and as it is now. Looking must never break the tool."""
    try:
        return plain(comparable({"value": value})["value"])
    except Exception:
        return f"({type(value).__name__})"
