"""What a request asks of a model, in terms that belong to no provider."""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from aes.core.transcript import ToolCall

_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "inlineData", "fileData"), "file"),
}


class PromptMessage(Struct, frozen=True):
    role: str
    """user, assistant or tool. Outside a `Prompt`, also system."""
    content: Any
    """Text where it is text; a tool's result may be any JSON."""
    call_id: str = ""
    tool: str = ""
    """For a tool's result, the tool's name."""
    tool_calls: tuple[ToolCall, ...] = ()
    """For an assistant's message, the tools that it asked for."""
    attachments: tuple[str, ...] = ()
    """The kind of each part that is not text: image, audio, video or file."""


class OfferedTool(Struct, frozen=True):
    description: str
    parameters: Any


class Prompt(Struct, frozen=True):
    model: str = ""
    system: str = ""
    messages: tuple[PromptMessage, ...] = ()
    tools: dict[str, OfferedTool] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """The rest of the request, such as the temperature."""


def prompt_of(
    model: str,
    instructions: Iterable[str],
    messages: list[PromptMessage],
    tools: dict[str, OfferedTool],
    options: dict[str, Any],
) -> Prompt:
    """A prompt whose system text is the instructions, and then the system messages."""
    system = [*instructions, *[message.content for message in messages if message.role == "system"]]
    conversation = tuple([message for message in with_tool_names(messages) if message.role != "system"])
    return Prompt(model, "\n\n".join(system), conversation, tools, options)


def with_tool_names(messages: list[PromptMessage]) -> list[PromptMessage]:
    """Most APIs give a result only the id of its call."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        for call in message.tool_calls:
            names[call.id] = call.name
        if message.role == "tool" and not message.tool:
            message = replace(message, tool=names.get(message.call_id, ""))
        named.append(message)
    return named


def in_call_order(items: list[Any], answered_call: Callable[[Any], str], messages: list[PromptMessage]) -> list[Any]:
    """Sort each run of results by where `messages` ask for them.

    `answered_call` gives the id of the call that an item answers, or failing that its tool's name; and an empty
    string for an item that is no result. Results that these do not tell apart keep their order. Where the provider
    holds the calls, their ids came from it, and so are the same in every replay: those results are sorted by id.
    """
    calls = [call for message in messages for call in message.tool_calls]
    places = {name: place for place, call in enumerate(calls) for name in (call.name, call.id) if name}
    ordered = []
    for _, run in itertools.groupby(items, lambda item: bool(answered_call(item))):
        ordered += sorted(run, key=lambda item: (places.get(answered_call(item), len(calls)), answered_call(item)))
    return ordered


def parts_in_call_order(
    items: list[Any], key: str, answered_call: Callable[[Any], str], messages: list[PromptMessage]
) -> list[Any]:
    """The same where results are parts of a message, under `key`. They may share a message, or each have one."""

    def ordered(item: Any) -> Any:
        is_list = isinstance(item.get(key), list)
        return item | {key: in_call_order(item[key], answered_call, messages)} if is_list else item

    def first_answered(item: Any) -> str:
        parts = item.get(key)
        only_results = isinstance(parts, list) and parts and all(map(answered_call, parts))
        return answered_call(parts[0]) if only_results else ""

    return in_call_order([ordered(item) for item in items], first_answered, messages)


def text_of(content: Any) -> str:
    """The text in a message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)
    return content or ""


def attachments_of(content: Any) -> tuple[str, ...]:
    """The kinds of the files in a message's content. An API names one by a part's `type`, or by its only key."""
    if not isinstance(content, list):
        return ()
    kinds = []
    for part in content:
        names = [str(part.get("type")), *part] if isinstance(part, dict) else []
        kinds += [_ATTACHMENTS[name] for name in names if name in _ATTACHMENTS][:1]
    return tuple(kinds)


def result_of(content: Any) -> Any:
    """A tool's result: text where it is all text, and otherwise as it was sent."""
    is_text = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
    return text_of(content) if is_text else content


def arguments_of(raw: Any) -> Any:
    """A tool call's arguments, parsed. Text that is not JSON stays text."""
    if not isinstance(raw, str):
        return {} if raw is None else raw
    try:
        return json.loads(raw or "{}")
    except (ValueError, RecursionError):
        return raw


def provider_call(name: str, arguments: Any, result: Any = None, call_id: str = "") -> ToolCall:
    """A call of a tool that the provider runs itself. A result of None means that the reply shows none."""
    return ToolCall(name, arguments, result, call_id, answered=result is not None, by_provider=True)


def distinct_calls(alternatives: Iterable[list[ToolCall]]) -> tuple[ToolCall, ...]:
    """The calls of several answers to one request. The agent may act on any, and a call in two counts once."""
    calls: list[ToolCall] = []
    for alternative in alternatives:
        known = [(call.name, call.arguments) for call in calls]
        calls += [call for call in alternative if (call.name, call.arguments) not in known]
    return tuple(calls)
