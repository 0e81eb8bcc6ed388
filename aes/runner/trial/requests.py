"""What each model call was sent, kept as what is new in it, so that a transcript grows no faster than its talk."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from aes.core.attachments import without_binary
from aes.core.text import as_text
from aes.core.transcript import SentMessage, SentRequest, SentTool, ToolCall
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage

T = TypeVar("T")


class _EarlierCall(Struct, frozen=True):
    number: int
    opening: str
    messages: tuple[PromptMessage, ...]


class RequestLog:
    """The requests of one trial. Their system prompts, tools and options are each kept once, and named by place."""

    def __init__(self) -> None:
        self._calls = 0
        self._options: list[dict[str, Any]] = []
        self._tool_lists: list[dict[str, OfferedTool]] = []
        self._previous: _EarlierCall | None = None
        self._latest_by_opening: dict[str, _EarlierCall] = {}
        """The latest call of each conversation. An agent's calls may take turns with its sub-agents'."""

    def add(self, prompt: Prompt | None, system: int | None) -> SentRequest | None:
        """Call it for each model call, with None where the request was not read. `system` is its prompt's place."""
        self._calls += 1
        if prompt is None:
            return None
        opening = as_text(prompt.messages[0].content) if prompt.messages else ""
        earlier = self._latest_by_opening.get(opening, self._previous)
        messages = _as_changes(prompt.messages, earlier.messages if earlier else ())
        continues = 0
        if earlier and any(isinstance(message, tuple) for message in messages):
            continues = earlier.number
            del self._latest_by_opening[earlier.opening]
        self._previous = _EarlierCall(self._calls, opening, prompt.messages)
        self._latest_by_opening[opening] = self._previous
        return SentRequest(
            options=_place_in(self._options, {"model": prompt.model, **prompt.options}),
            system=system,
            tools=_place_in(self._tool_lists, prompt.tools) if prompt.tools else None,
            continues=continues,
            messages=messages,
        )

    def options(self) -> tuple[dict[str, Any], ...]:
        return tuple(map(without_binary, self._options)) if self._options else ()

    def tool_lists(self, schemas: Mapping[str, Any]) -> tuple[dict[str, SentTool], ...]:
        """A tool's parameters are left out where they are those in `schemas`, which the transcript has already."""
        if not self._tool_lists:
            return ()
        return tuple(
            {as_text(name): _sent_tool(tool, schemas.get(name)) for name, tool in tools.items()}
            for tools in self._tool_lists
        )


def _place_in(known: list[T], value: T) -> int:
    """The value's index in the list, to which it is added if it is new."""
    for index in reversed(range(len(known))):
        if known[index] == value:
            return index
    known.append(value)
    return len(known) - 1


def _as_changes(
    messages: Sequence[PromptMessage], earlier: Sequence[PromptMessage]
) -> tuple[SentMessage | tuple[int, int], ...]:
    """The messages, with each stretch that the earlier request had too as its start and end there."""
    changes: list[SentMessage | tuple[int, int]] = []
    position = 0
    if earlier and messages[: len(earlier)] == earlier:
        position = len(earlier)
        changes.append((0, position))
    # Otherwise the agent has dropped or rewritten some of its history.
    for message in messages[position:]:
        try:
            found = earlier.index(message, position)
        except ValueError:
            changes.append(_sent_message(message))
            continue
        position = found + 1
        last = changes[-1] if changes else None
        if isinstance(last, tuple) and last[1] == found:
            changes[-1] = (last[0], position)
        else:
            changes.append((found, position))
    return tuple(changes)


def _sent_message(message: PromptMessage) -> SentMessage:
    return SentMessage(
        role=as_text(message.role),
        content=without_binary(message.content),
        tool=as_text(message.tool),
        tool_calls=tuple(ToolCall(as_text(call.name), without_binary(call.arguments)) for call in message.tool_calls),
        attachments=message.attachments,
    )


def _sent_tool(tool: OfferedTool, known_schema: Any) -> SentTool:
    parameters = None if tool.parameters == known_schema else tool.parameters or {}
    return SentTool(as_text(tool.description), parameters)
