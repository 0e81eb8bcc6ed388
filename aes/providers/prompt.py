"""What a request asks of a model, in terms that belong to no provider."""

import json
from typing import Any

from msgspec import Struct, field


class PromptMessage(Struct, frozen=True):
    role: str
    """user, assistant or tool."""
    content: Any
    """Text where it is text; a tool's result may be any JSON."""
    call_id: str = ""
    tool: str = ""
    """For a tool's result, the tool's name."""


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


def text_of(content: Any) -> str:
    """The text in a message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)
    return content or ""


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
