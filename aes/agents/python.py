"""Agents that are Python functions, classes or generators."""

import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from msgspec.structs import replace

from aes.agents.base import Agent, Conversation, History, Respond, TrialContext
from aes.capture.current import assigned
from aes.core import threads
from aes.core.errors import AesError, suggestion
from aes.core.fixtures import RESERVED, Submit
from aes.core.imports import signature
from aes.core.text import JsonObject, jsonable
from aes.core.transcript import Response, ToolCall
from aes.core.values import MOST_PIECES, MOST_RECORDED_BYTES

_TEXT_NAMES = ("prompt", "message", "query", "question", "text")


class PythonAgent(Agent):
    """A function, a callable object, or a class that is built once for each conversation.

    It may name any of `fixtures` as parameters. `arguments` go to the class. Raises `AesError` if aes cannot call it.
    """

    def __init__(self, target: Any, fixtures: Sequence[str], arguments: JsonObject | None = None) -> None:
        name = getattr(target, "__name__", type(target).__name__)
        self._target = target
        self._arguments = arguments or {}
        self._is_class = inspect.isclass(target)
        kind = target if self._is_class else type(target)
        if not any("__call__" in vars(base) for base in kind.__mro__):
            raise AesError(f"the agent {name} cannot be called. Name a function, or a class with __call__.")
        method = target.__call__ if self._is_class else target
        self.is_async = threads.is_async(method)
        self._built_with = _extra_parameters(target, 0, name, fixtures, self._arguments) if self._is_class else []
        input_position = 1 if self._is_class else 0
        self._called_with = _extra_parameters(method, input_position + 1, name, fixtures)
        self._takes_text = _takes_text(method, input_position)

    def open(self, trial: TrialContext) -> Conversation:
        if self._is_class:
            return self._open_instance(trial)
        return nullcontext(partial(self._answer, trial, self._target, trial.fixtures.thread))

    @asynccontextmanager
    async def _open_instance(self, trial: TrialContext) -> AsyncIterator[Respond]:
        needs_own_thread = not (self.is_async or trial.fixtures.thread)
        with threads.one_thread() if needs_own_thread else nullcontext(trial.fixtures.thread) as thread:
            arguments = _extra_arguments(self._built_with, trial, []) | copy.deepcopy(self._arguments)
            agent = await self._run(lambda: self._target(**arguments), thread)
            try:
                yield partial(self._answer, trial, agent, thread)
            finally:
                close = getattr(agent, "close", None)
                # After a timeout, which closes the tape, the agent's thread is still busy.
                if callable(close) and not trial.tape.closed:
                    closing = await self._run(close, thread)
                    if inspect.isawaitable(closing):
                        await closing

    async def _answer(
        self, trial: TrialContext, agent: Any, thread: Submit | None, message: Any, history: History
    ) -> Response:
        extras = _extra_arguments(self._called_with, trial, history)
        if self._takes_text:
            message = trial.case.prefer_text(message)
        value = await self._run(lambda: _drained(agent(copy.deepcopy(message), **extras)), thread)
        if type(value) is str:
            return Response(value)
        if inspect.isawaitable(value):
            value = _drained(await value)
        if isinstance(value, AsyncIterator):
            answer = _Streamed()
            async for piece in value:
                answer.add(piece)
            value = "".join(answer.pieces)
        response = value if isinstance(value, Response) else Response(value)
        return dataclasses.replace(response, output=_as_data(response.output))

    async def _run(self, function: Callable[[], Any], thread: Submit | None) -> Any:
        """Call an async agent's code here, and any other in the given thread, or else in a free one."""
        return function() if self.is_async else await threads.run(function, thread)


async def _execute_tool(trial: TrialContext, name: str, arguments: JsonObject) -> Any:
    """Run one of the trial's tools, and log the call."""
    calls = trial.notes.tool_calls
    position = len(calls)
    call = ToolCall(name, jsonable(arguments))
    calls.append(call)
    if name not in trial.tools:
        hint = suggestion(name, trial.tools) or "List it under `tools` in the settings."
        raise AesError(f'there is no tool "{name}". {hint}')
    with assigned({threads.ON_MAIN_THREAD: False}):  # Its caller is async, and may run several or give one up.
        result = await threads.call(trial.tools[name], **arguments)
    if position < len(calls) and calls[position] is call:  # Otherwise its turn has ended without it.
        calls[position] = replace(call, result=jsonable(result), answered=True)
    return result


def _signature(function: Any) -> inspect.Signature:
    """Return the signature. A built-in that has none is taken to accept anything."""
    try:
        return signature(function)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def _extra_parameters(
    function: Any, positional: int, name: str, fixtures: Sequence[str], others: Iterable[str] = ()
) -> list[str]:
    """Return the extra parameters that a function names. It must be callable with those and its input alone."""
    given = _signature(function)
    names = [each for each in list(given.parameters)[positional:] if each in (*RESERVED, *fixtures)]
    try:
        given.bind(*[None] * positional, **dict.fromkeys([*names, *others]))
    except TypeError as error:
        takes = (
            "An agent takes the case's input" if positional else "A class takes the keys of its agent file's `config`"
        )
        raise AesError(
            f"aes cannot call {name}{given}: {error}. {takes}, and may also name {', '.join(RESERVED)}, "
            f"and what `fixtures` lists: {', '.join(fixtures) or 'here, nothing'}."
        ) from None
    return names


def _takes_text(function: Any, position: int) -> bool:
    """Whether the input parameter is annotated as `str`, or has no annotation and a name that suggests text."""
    parameters = list(_signature(function).parameters.values())
    if position >= len(parameters):
        return False
    first = parameters[position]
    return first.name in _TEXT_NAMES if first.annotation is first.empty else first.annotation in (str, "str")


def _extra_arguments(names: list[str], trial: TrialContext, history: History) -> JsonObject:
    """Return the values of the extra parameters. Data is copied, so that no trial changes it for the next."""
    if not names:
        return {}
    available = {
        **trial.fixtures.values,
        "history": copy.deepcopy(history),
        "workspace": trial.workspace.path if trial.workspace else None,
        "context": copy.deepcopy(trial.case.context),
        "transcript": trial.notes,
        "execute_tool": lambda name, /, **arguments: _execute_tool(trial, name, arguments),
    }
    return {name: available[name] for name in names}


def _as_data(value: Any) -> Any:
    """Return an answer as JSON data. It is never an object's address or base64, on which a forbidding check passes."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, BaseException):
        raise AesError(f"it returned an exception in place of an answer: {value!r}")
    kind: Any = type(value)
    data = jsonable(value)
    if isinstance(data, str) and kind.__str__ is object.__str__ and data.startswith("<"):
        raise AesError(f"it returned a {kind.__name__}. Return text, JSON data, a pydantic model or aes.Response.")
    return data


def _drained(value: Any) -> Any:
    """Join the pieces of a generator, and return any other value as it is."""
    if type(value) is str or not isinstance(value, Iterator):
        return value
    answer = _Streamed()
    for piece in value:
        answer.add(piece)
    return "".join(answer.pieces)


class _Streamed:
    """The text that an agent has yielded so far."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._size = 0

    def add(self, piece: Any) -> None:
        if piece is not None and not isinstance(piece, str):
            raise AesError(f"it yielded a {type(piece).__name__}. An agent that streams must yield text.")
        self.pieces.append(piece or "")
        self._size += len(self.pieces[-1])
        if self._size > MOST_RECORDED_BYTES or len(self.pieces) > MOST_PIECES:
            limit = f"{MOST_RECORDED_BYTES // 2**20} MB or {MOST_PIECES:,} pieces"
            raise AesError(f"it yielded more than the limit of {limit}. Look for a loop that never ends.")
