"""OpenAI chat completions, and the servers that copy them."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from msgspec import Struct, field

from aes.data.exchange import Reply, Request
from aes.data.text import as_text
from aes.data.transcript import ModelCall, ToolCall, Usage
from aes.providers.events import read_body
from aes.providers.failure import with_error
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage, arguments_of, result_of, text_of

ENDPOINT = re.compile(r"(/deployments/[^/]+)?/chat/completions$")


def accepts(body: dict[str, Any]) -> bool:
    return isinstance(body.get("messages"), list)


def read_prompt(request: Request) -> Prompt:
    options = {name: value for name, value in request.body.items() if name not in ("tools", "functions")}
    system, messages = [], []
    names: dict[str, str] = {}
    for message in options.pop("messages"):
        role, content = message["role"], message.get("content")
        if role in ("system", "developer"):
            system.append(text_of(content))
        elif role in ("tool", "function"):
            call_id = message.get("tool_call_id") or ""
            tool = message.get("name") or names.get(call_id, "")
            messages.append(PromptMessage("tool", result_of(content), call_id, tool))
        else:
            for call in _calls(message):
                names[call.get("id") or ""] = _inner(call).get("name", "")
            messages.append(PromptMessage(role, text_of(content)))
    return Prompt(options.pop("model", ""), "\n\n".join(system), tuple(messages), _offered(request.body), options)


def _offered(body: dict[str, Any]) -> dict[str, OfferedTool]:
    tools = map(_inner, [*(body.get("tools") or ()), *(body.get("functions") or ())])
    return {t.get("name") or t["type"]: OfferedTool(t.get("description") or "", t.get("parameters")) for t in tools}


def _inner(tool: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool, or of its call, that has the name."""
    return tool.get("function") or tool.get("custom") or tool


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])


def read_reply(request: Request, reply: Reply) -> ModelCall:
    body = read_body(reply, lambda events: _gather(events, _offered(request.body)))
    choices = (body.get("choices") if body.get("error") else body["choices"]) or [{"message": {}}]
    message, stop = choices[0]["message"], choices[0].get("finish_reason") or ""
    calls = [_tool_call(call) for call in _calls(message)]
    for choice in choices[1:]:  # The agent may act on any choice.
        known = [(call.name, call.arguments) for call in calls]
        calls += [c for c in map(_tool_call, _calls(choice["message"])) if (c.name, c.arguments) not in known]
    call = ModelCall(
        model=body.get("model") or request.body.get("model", ""),
        text=_text(message),
        reasoning=_reasoning(message),
        refusal=message.get("refusal") or (stop if stop == "content_filter" else ""),
        tool_calls=tuple(calls),
        usage=_usage(body.get("usage") or {}),
        stop_reason=stop,
    )
    return with_error(call, body.get("error") or choices[0].get("error"))


def _text(message: dict[str, Any]) -> str:
    return text_of(message.get("content")) or (message.get("audio") or {}).get("transcript") or ""


def _reasoning(message: dict[str, Any]) -> str:
    """OpenAI shows none. Other servers each have their own place for it."""
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        return as_text(reasoning)
    if not isinstance(parts := message.get("content"), list):
        return ""
    return "".join(text_of(part.get("thinking")) for part in parts if isinstance(part, dict))


def _tool_call(call: dict[str, Any]) -> ToolCall:
    inner = _inner(call)
    arguments = inner.get("input", "") if call.get("custom") else arguments_of(inner.get("arguments"))
    if not inner["name"]:
        raise ValueError("a tool call has no name")
    return ToolCall(inner["name"], arguments, id=call.get("id") or "")


def _usage(usage: dict[str, Any]) -> Usage:
    given, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    cache = usage.get("prompt_tokens_details") or {}
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    if given is not None and output is not None and usage.get("total_tokens") == given + output + reasoning:
        output += reasoning  # Some servers count it beside the completion.
    read = cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
    return Usage(given, output, read, cache.get("cache_write_tokens") or 0, reasoning, calls=1)


class _StreamedCall(Struct):
    custom: bool
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def is_followed_by(self, call_id: str, name: str, piece: str, offered: Collection[str]) -> bool:
        """Whether a delta starts another call. Some servers give all calls one index, or one id, or none."""
        if not (name and self.name):
            return False
        if call_id and self.id and call_id != self.id:
            return True
        if name != self.name:  # It may be the rest of a name that comes in pieces.
            return bool(self.pieces) or (self.name in offered and self.name + name not in offered)
        return piece.startswith("{") and bool(self.pieces) and isinstance(arguments_of("".join(self.pieces)), dict)

    def whole(self) -> dict[str, Any]:
        kind, key = ("custom", "input") if self.custom else ("function", "arguments")
        return {"id": self.id, kind: {"name": self.name, key: "".join(self.pieces)}}


class _StreamedChoice:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: list[_StreamedCall] = []
        self._open: dict[int | None, _StreamedCall] = {}
        self._ending: dict[str, Any] = {}

    def add(self, choice: dict[str, Any], offered: Collection[str]) -> None:
        for key in ("finish_reason", "error"):
            if choice.get(key):
                self._ending[key] = choice[key]
        delta = (choice["delta"] if "delta" in choice else choice.get("message")) or {}
        if len(delta) == 1 and type(text := delta.get("content")) is str:  # Nearly every event of a stream.
            self._texts["content"].append(text)
            return
        self._texts["content"].append(_text(delta))
        self._texts["reasoning"].append(_reasoning(delta))
        self._texts["refusal"].append(delta.get("refusal") or "")
        for part in _calls(delta):
            inner, call_id, call = _inner(part), part.get("id") or "", self._open.get(part.get("index"))
            name, piece = inner.get("name") or "", as_text(inner.get("arguments") or inner.get("input") or "")
            if not (call_id or name or piece):
                continue
            if call is None or call.is_followed_by(call_id, name, piece, offered):
                call = self._open[part.get("index")] = _StreamedCall(bool(part.get("custom")))
                self._calls.append(call)
            call.id = call.id or call_id
            call.name += name if name != call.name else ""
            call.pieces += [piece] if piece else []

    def whole(self) -> dict[str, Any]:
        texts = {key: "".join(pieces) for key, pieces in self._texts.items()}
        return self._ending | {"message": texts | {"tool_calls": [call.whole() for call in self._calls]}}


def _gather(events: list[dict[str, Any]], offered: Collection[str]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    choices: dict[int, _StreamedChoice] = defaultdict(_StreamedChoice)
    for event in events:
        if event.get("error"):
            body["error"] = event["error"]
        else:
            if model := event.get("model"):
                body["model"] = model
            if usage := (event.get("x_groq") or event).get("usage") or event.get("usage"):
                body["usage"] = usage
        for choice in event.get("choices") or ():
            choices[choice.get("index") or 0].add(choice, offered)
    return body | ({"choices": [choices[index].whole() for index in sorted(choices)]} if choices else {})
