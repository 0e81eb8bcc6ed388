"""Gemini's generateContent, on Google AI and Vertex AI."""

import re
from typing import Any
from urllib.parse import unquote

from pydantic.alias_generators import to_camel

from aes.data.exchange import Reply, Request
from aes.data.transcript import ModelCall, ToolCall, Usage
from aes.providers.events import read_body
from aes.providers.failure import with_error
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage, arguments_of, text_of

ENDPOINT = re.compile(r"/(?:models|tunedModels|endpoints)/([^/]+):(generateContent|streamGenerateContent)$")
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII")


def accepts(body: dict[str, Any]) -> bool:
    return "contents" in body


def read_prompt(request: Request) -> Prompt:
    options = _fields(request.body)
    instruction = options.pop("systemInstruction", None) or {}
    system = instruction if isinstance(instruction, str) else "\n\n".join(text_of([p]) for p in _parts(instruction))
    messages = []
    for content in _listed(options.pop("contents")):
        parts = _parts(content)
        results = [part["functionResponse"] for part in parts if part.get("functionResponse")]
        messages += [PromptMessage("tool", r.get("response"), r.get("id") or "", r["name"]) for r in results]
        if len(results) < len(parts):
            messages.append(PromptMessage("assistant" if content.get("role") == "model" else "user", text_of(parts)))
    tools = {
        function["name"]: OfferedTool(
            function.get("description") or "",
            function.get("parametersJsonSchema") or _json_schema(function.get("parameters")),
        )
        for tool in _listed(options.pop("tools", None))
        for function in map(_fields, _fields(tool).get("functionDeclarations") or ())
    }
    options |= _fields(options.pop("generationConfig", None) or {})
    return Prompt(_model(request), system, tuple(messages), tools, options)


def _fields(message: dict[str, Any]) -> dict[str, Any]:
    """The API takes a field's name in either spelling."""
    return {to_camel(name) if "_" in name else name: value for name, value in message.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _parts(content: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [_fields(part) for part in _listed((content or {}).get("parts"))]


def _model(request: Request) -> str:
    match = ENDPOINT.search(unquote(request.url.partition("?")[0]))
    return match[1] if match else ""


def _json_schema(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """Gemini's own kind of schema spells types in capitals, allows null with a flag, and may quote its counts."""
    if schema is None:
        return None
    fields = _fields(schema)
    kind = str(fields.pop("type", "")).lower()
    if kind in ("string", "number", "integer", "boolean", "array", "object", "null"):
        fields["type"] = [kind, "null"] if fields.get("nullable") and kind != "null" else kind
    for name, value in fields.items():
        if name == "properties":
            fields[name] = {key: _json_schema(inner) for key, inner in value.items()}
        elif name == "items":
            fields[name] = _json_schema(value)
        elif name == "anyOf":
            fields[name] = [_json_schema(inner) for inner in value]
        elif name.endswith(("Items", "Length", "Properties")) and isinstance(value, str):
            fields[name] = int(value)
    return fields


def read_reply(request: Request, reply: Reply) -> ModelCall:
    body = read_body(reply, _gather)
    if not body.keys() & {"candidates", "promptFeedback", "usageMetadata", "error"}:
        raise ValueError("no candidates")
    candidates = body.get("candidates") or [{}]
    parts, stop = _parts(candidates[0].get("content")), candidates[0].get("finishReason") or ""
    calls = _tool_calls(parts)
    for candidate in candidates[1:]:  # The agent may act on any candidate.
        known = [(call.name, call.arguments) for call in calls]
        calls += [c for c in _tool_calls(_parts(candidate.get("content"))) if (c.name, c.arguments) not in known]
    blocked = (body.get("promptFeedback") or {}).get("blockReason") or (stop if _BLOCKED.search(str(stop)) else "")
    call = ModelCall(
        model=body.get("modelVersion") or _model(request),
        text=text_of([part for part in parts if not part.get("thought")]),
        reasoning=text_of([part for part in parts if part.get("thought")]),
        refusal=str(blocked),
        tool_calls=tuple(calls),
        usage=_usage(body.get("usageMetadata") or {}),
        stop_reason=str(stop),
    )
    return with_error(call, body.get("error"))


def _tool_calls(parts: list[dict[str, Any]]) -> list[ToolCall]:
    calls = [part["functionCall"] for part in parts if part.get("functionCall")]
    if any(call.get("partialArgs") for call in calls):
        raise ValueError("arguments that are streamed by JSON path are not decoded")
    return [ToolCall(call["name"], arguments_of(call.get("args")), id=call.get("id") or "") for call in calls]


def _usage(usage: dict[str, Any]) -> Usage:
    if "promptTokenCount" not in usage:
        return Usage(calls=1)
    thoughts = usage.get("thoughtsTokenCount") or 0  # The API leaves out any count that is zero.
    return Usage(
        input_tokens=usage["promptTokenCount"] + (usage.get("toolUsePromptTokenCount") or 0),
        output_tokens=(usage.get("candidatesTokenCount") or 0) + thoughts,
        cache_read_tokens=usage.get("cachedContentTokenCount") or 0,
        reasoning_tokens=thoughts,
        calls=1,
    )


def _gather(events: list[dict[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    candidates: dict[int, dict[str, Any]] = {}
    for event in events:
        body |= event
        for piece in event.get("candidates") or ():
            candidate = candidates.setdefault(piece.get("index") or 0, {"content": {"parts": []}})
            candidate["content"]["parts"] += _parts(piece.get("content"))
            candidate["finishReason"] = piece.get("finishReason") or candidate.get("finishReason")
    return body | ({"candidates": [candidates[index] for index in sorted(candidates)]} if candidates else {})
