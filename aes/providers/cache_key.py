"""A request as its provider's prompt cache reads it: in parts, in order, and without what the cache ignores."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct

from aes.core.exchange import Request
from aes.core.fields import listed
from aes.core.text import as_text, quick_dumps, without
from aes.providers.api import Api, text_at

TOOLS = "the tools"
SYSTEM = "the system prompt"
HISTORY = "the history"
_SECTIONS = {
    **dict.fromkeys(("tools", "functions", "toolConfig", "mcp_servers"), TOOLS),
    **dict.fromkeys(("system", "instructions", "systemInstruction", "system_instruction"), SYSTEM),
    **dict.fromkeys(("messages", "input", "contents", "prompt", "inputText"), HISTORY),
}
_ITEM_LABELS = ("id", "status")
"""Some APIs give these to each message. No model reads them."""
_AS_WRITTEN = ("properties", "input", "args", "arguments", "response", "result", "json")
"""Under these keys is the user's own data, in which every key and its order count."""


class CachePart(Struct, frozen=True):
    section: str
    """In words: `TOOLS`, `SYSTEM`, `HISTORY`, the model, or an option's name."""
    place: str
    """In the request, such as `messages[2]`."""
    text: str
    opens_message: bool = False
    """It holds a message's role and tool calls, and the parts after it hold the content."""


def cache_parts(api: Api, request: Request) -> list[CachePart]:
    """Split a request into the parts that a prompt cache compares. Raises one of `UNREADABLE`."""
    parts = [CachePart("the model", "model", api.model(request))]
    for field in api.cached_fields:
        value = request.body.get(field)
        section = _SECTIONS.get(field, f"`{field}`")
        if isinstance(value, str) and section is SYSTEM:
            parts.append(CachePart(section, field, value))
        elif isinstance(value, str) and section is HISTORY:
            parts += _item_parts(section, field, {"role": "user", "content": value}, api.cache_markers)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                parts += _item_parts(section, f"{field}[{index}]", item, api.cache_markers)
        elif value is not None:
            parts.append(CachePart(section, field, quick_dumps(_normalised(value, api.cache_markers))))
    return parts


def stored_history(api: Api, request: Request) -> str:
    """The id of the earlier messages that the provider holds, where a request names them and does not send them."""
    named = text_at(request.body, *api.stored_history_fields)
    return as_text(named.get("id") if isinstance(named, dict) else named)


def _item_parts(section: str, place: str, item: Any, markers: Collection[str]) -> list[CachePart]:
    """The parts of one item of a list. A message has one for each block, as a later call may add blocks to it."""
    plain = _normalised(item, markers)
    if section is not HISTORY or not isinstance(plain, dict):
        return [CachePart(section, place, as_text(plain))] if plain else []
    if plain.get("role") in ("system", "developer"):
        section = SYSTEM
    left_out = (*_ITEM_LABELS, "type") if "role" in plain else _ITEM_LABELS
    head = without(plain, *left_out, "content", "parts")
    blocks = listed(text_at(plain, "content", "parts") or [])
    opening = CachePart(section, place, as_text(head), opens_message=True)
    return [opening, *(CachePart(section, place, as_text(block)) for block in blocks)]


def _normalised(value: Any, markers: Collection[str]) -> Any:
    """The value without cache markers and empty fields. A lone text block becomes text, as a marker needs a block."""
    if isinstance(value, list):
        items = [plain for item in value if (plain := _normalised(item, markers)) != {}]
        return items[0] if len(items) == 1 and isinstance(items[0], str) else items
    if not isinstance(value, dict):
        return value
    fields = {
        key: item if key in _AS_WRITTEN else _normalised(item, markers)
        for key, item in sorted(value.items())
        if key not in markers and item not in (None, [], "")
    }
    return fields["text"] if fields.keys() - {"type"} == {"text"} else fields
