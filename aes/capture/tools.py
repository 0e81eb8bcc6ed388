"""A call of a recorded tool."""

import ast
import asyncio
import contextlib
import functools
import inspect
import textwrap
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from aes.capture.arguments import comparable, is_users
from aes.data import values
from aes.data.exchange import Ending, Kind, Reply, Request
from aes.data.result import Drift
from aes.data.text import digest
from aes.errors import Abort
from aes.replay.current import Track, on

_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_RUN_CONTEXTS = frozenset(("RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime"))
"""What frameworks pass to a tool beside its arguments. Each holds the whole run."""


class ToolUse:
    """One call of a marked tool. Making one puts it on the tape, and raises `Miss` or `Abort` if that refuses it.

    `run` or `run_async` then gives the recorded outcome, or calls the tool and keeps its outcome.
    """

    def __init__(self, track: Track, name: str, arguments: dict[str, Any], code: str = "") -> None:
        self._track = track
        self._name = name
        try:
            body = {"arguments": comparable(arguments), "code": code}
        except values.Unrecordable as error:
            track.tape.refuse_saving(f"an argument of tool `{name}` cannot be compared: {error}.")
            body = {"arguments": {}, "code": code}
        self._exchange, self._answered = track.tape.play(track.channel, Request(Kind.TOOL, url=name, body=body))
        self._started = time.monotonic()

    @classmethod
    def of(cls, track: Track, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        while isinstance(function, functools.partial):
            args = (*function.args, *args)
            kwargs = function.keywords | kwargs
            function = function.func
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {
            name: value
            for name, value in bound.arguments.items()
            if name not in ("self", "cls") and type(value).__name__ not in _RUN_CONTEXTS
        }
        return cls(track, _name(function), arguments, _code(function))

    def run(self, live: Callable[[], Any]) -> Any:
        if self._answered:
            return self._replayed()
        try:
            with on(None):
                result = live()
                if isinstance(result, Iterator):
                    return iter(self._keep("items", list(result)))
        except Exception as error:
            self._keep("raises", error)
            raise
        return self._keep("result", result)

    async def run_async(self, live: Callable[[], Awaitable[Any]]) -> Any:
        await asyncio.sleep(0)
        if self._answered:
            if self._exchange.reply.ending is Ending.CANCELLED:
                await asyncio.Future()  # As when it was recorded, it does not end before the caller gives up.
            return self._replayed()
        try:
            with on(None):
                result = await live()
        except Exception as error:
            self._keep("raises", error)
            raise
        return self._keep("result", result)

    def _keep(self, outcome: str, value: Any) -> Any:
        self._exchange.seconds = round(time.monotonic() - self._started, 3)
        try:
            self._exchange.reply = Reply(json={outcome: values.encode(value)})
        except (values.Unrecordable, RecursionError) as error:
            self._track.tape.refuse_saving(f"the result of tool `{self._name}` cannot be recorded: {error}.")
        return value

    def _replayed(self) -> Any:
        try:
            ((outcome, data),) = (self._exchange.reply.json or {"unfinished": None}).items()
            value = values.decode(data)
        except (values.Unrecordable, LookupError, ValueError, TypeError) as error:
            drift = Drift(f"the result of tool `{self._name}` cannot be restored: {error}")
            raise self._track.tape.miss(self._track.channel, drift) from None
        if outcome == "unfinished":
            raise Abort(f"tool `{self._name}` had not returned when the recorded trial ended")
        if outcome == "raises":
            raise value
        return iter(value) if outcome == "items" else value


def _name(function: Any) -> str:
    """A wrapper that only passes its arguments on goes by the name of what it wraps."""
    inner = inspect.unwrap(function)
    code = getattr(inner, "__code__", None)
    only_passes_on = code is not None and not code.co_argcount and code.co_flags & _PASSES_ON
    if inner is function and only_passes_on:
        held = _enclosed(inner)
        if len(held) == 1 and held[0] is not inner:
            return _name(held[0])
    return getattr(function, "__name__", type(function).__name__)


def _code(function: Any) -> str:
    """Also that of the functions which it encloses, as a decorator does that has no `functools.wraps`."""
    inner = inspect.unwrap(function)
    layers = [inner if hasattr(inner, "__name__") else type(inner).__call__]
    for layer in layers:
        layers += [held for held in _enclosed(layer) if held not in layers]
    own = filter(is_users, layers[1:])
    return _code_digest(layers[0]) + "".join(f" {layer.__name__}:{_code_digest(layer)}" for layer in own)


def _enclosed(function: Any) -> list[Any]:
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if inspect.isfunction(cell.cell_contents):
                found.append(inspect.unwrap(cell.cell_contents))
    return found


@functools.cache
def _code_digest(function: Any) -> str:
    """The same for any formatting, comments and docstring, and on every version of Python."""
    try:
        lines = inspect.getsource(function)
    except (OSError, TypeError):
        return ""
    try:
        # Unlike dedenting, a block around the source leaves its multi-line strings alone.
        tree: Any = ast.parse(f"if 1:\n{lines}").body[0] if lines[0].isspace() else ast.parse(lines)
    except SyntaxError:  # A lambda in the middle of a longer statement.
        return digest("".join(textwrap.dedent(lines).split()))
    node = tree.body[0]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        statements = node.body if ast.get_docstring(node) is None else node.body[1:]
        return digest(repr(_outline(statements)))
    return digest(repr(_outline(node)))


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, ast.JoinedStr):  # Some versions of Python put empty texts between its parts.
        return ["JoinedStr", *(_outline(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, ast.AST):  # Later versions add fields, which are empty in code that earlier ones can read.
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        return [type(node).__name__, fields]
    return node
