"""LangChain's messages, as `dumpd`, `messages_to_dict` and `model_dump` write them."""

import re
from typing import Any

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}


def as_message(value: dict[str, Any]) -> dict[str, Any] | None:
    """The same message with a `role`, or None where this is none of LangChain's."""
    if value.get("type") == "constructor" and isinstance(value.get("id"), list) and value["id"]:
        kind = value["id"][-1]
        fields = value.get("kwargs")
    else:
        kind = value.get("type")
        fields = value["data"] if isinstance(value.get("data"), dict) else value
    kind = re.sub("Message(Chunk)?$", "", str(kind)).lower()
    if kind not in _ROLES or not isinstance(fields, dict) or "content" not in fields:
        return None
    return fields | {"role": _ROLES[kind] or fields.get("role")}


def tool_calls(message: dict[str, Any]) -> list[Any]:
    """The calls that LangChain keeps beside `tool_calls`: those that it could not parse, and the provider's own."""
    calls = list(message.get("invalid_tool_calls") or ())
    if calls or message.get("tool_calls"):
        return calls
    raw = message.get("additional_kwargs") or {}
    if raw.get("function_call"):
        return [raw["function_call"]]
    return list(raw.get("tool_calls") or message.get("tool_call_chunks") or ())


def hides_calls(message: dict[str, Any]) -> bool:
    """Whether the provider ran tools of its own, which LangChain lists apart."""
    return bool((message.get("additional_kwargs") or {}).get("tool_outputs"))
