"""The OpenAI Responses API."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from aes.core.exchange import Request
from aes.core.text import JsonObject, without
from aes.core.transcript import Message, ModelCall, ToolCall
from aes.providers.api import (
    UNPRICED,
    Charges,
    Prompt,
    StreamedPart,
    arguments_of,
    attachments_of,
    count_at,
    filled,
    first_value,
    has_any,
    list_at,
    may_be_tool_call,
    offered_tools,
    prompt_of,
    provider_call,
    result_of,
    text_at,
    text_of,
    usage_at,
    values_at,
    with_type,
)
from aes.providers.openai_chat import OpenAIApi

_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "created_by")
"""The fields of a built-in tool's call that are not its arguments."""
_AGENTS_CALLS = ("function_call", "custom_tool_call")
_HOSTED = ("clock_call", "code_interpreter_call", "file_search_call", "web_search_call", "mcp_call")
_RESULT_KEYS = ("output", "outputs", "results", "result", "error")
_CALLS_BY_ANOTHER_NAME = ("mcp_approval_request", "program")
_NO_CALLS = ("message", "reasoning", "compaction", "mcp_list_tools", "additional_tools", "mcp_approval_response")
_UNFINISHED = ("queued", "in_progress")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "text",
    "response.reasoning_summary_text.delta": "text",
    "response.function_call_arguments.delta": "arguments",
    "response.mcp_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
    "response.code_interpreter_call_code.delta": "code",
}


class OpenAIResponses(OpenAIApi):
    name = "openai-responses"
    good_stops = ("completed", "steered", *_UNFINISHED)
    endpoint = re.compile(r"/responses(/compact|/resp_[^/]+)?$")
    last_event = re.compile(r'"type": ?"response\.(completed|incomplete|failed)"')
    history_path = "input"
    cached_fields = ("reasoning", "tools", "parallel_tool_calls", "text", "prompt", "instructions", "input")
    cache_markers = ("prompt_cache_breakpoint",)
    stored_history_fields = ("previous_response_id", "conversation")
    defaults: ClassVar[JsonObject] = {
        "stream": False,
        "background": False,
        "store": True,
        "truncation": "disabled",
        "text.format": {"type": "text"},
        "text": {},
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "include": [],
        "tools": [],
        "service_tier": "auto",
    }
    streamed_texts = ("delta",)
    part_keys = ("output_index",)
    empty_answer: ClassVar[JsonObject] = {"output": [], "response.output": []}

    def accepts(self, body: JsonObject) -> bool:
        if isinstance(prompt := body.get("prompt"), dict):  # A stored prompt brings its own model and input.
            return str(prompt.get("id")).startswith("pmpt_") or "model" in body
        has_input = isinstance(body.get("input"), str | list)
        return isinstance(body.get("model"), str) and (has_input or has_any(body, *self.stored_history_fields))

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """Whether the request fetches a response, which is how the answer to a background request arrives."""
        return from_model_sdk and body is None and path.rpartition("/responses/")[2].startswith("resp_")

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        given = list_at(body, "input")
        messages = self.read_messages([{"role": "user", "content": given}] if isinstance(given, str) else given)
        return prompt_of(
            model=body.get("model", ""),
            system=filter(None, [text_of(body.get("instructions"))]),
            messages=[message for message in messages if message.content or message.role != "system"],
            tools=offered_tools(_without_namespaces(list_at(body, "tools"))),
            options=without(body, "model", "instructions", "input", "tools"),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        for item in messages:
            if "role" in item:
                role = "system" if item["role"] == "developer" else item["role"]
                yield Message(role, text_of(item.get("content")), attachments=attachments_of(item.get("content")))
            elif _is_output(item):
                yield Message("tool", result_of(item.get("output")), text_at(item, "call_id", "id"))
            elif item.get("call_id"):
                yield Message("assistant", tool_calls=(_tool_call(item),))
            elif _is_call(item):
                yield Message("assistant", tool_calls=(_hosted_call(item, {}),))

    def answered_call(self, item: JsonObject) -> str:
        return str(item.get("call_id") or "") if _is_output(item) else ""

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        """Build the response from its events. The last repeats it whole, but that one may be missing or empty."""
        body: JsonObject = {"cut": True}
        items: list[StreamedPart] = []
        unfinished: dict[int | None, int] = {}
        for event in events:
            kind = event.get("type") or ""
            index = event.get("output_index")
            if isinstance(response := event.get("response"), dict):
                body |= filled(response)
                if kind in _LAST_EVENTS:
                    status = response.get("status") or kind.removeprefix("response.")
                    body |= {"cut": False, "status": status}
            elif kind == "error" or event.get("error"):
                body["error"] = event.get("error") or event
            elif kind == "response.output_item.done" and index in unfinished:
                items[unfinished.pop(index)] = StreamedPart(event["item"])
            elif kind in ("response.output_item.added", "response.output_item.done"):
                if kind.endswith("added"):
                    unfinished[index] = len(items)
                items.append(StreamedPart(event["item"]))
            elif kind in _DELTAS and index in unfinished:
                items[unfinished[index]].deltas[_DELTAS[kind]].append(event["delta"])
        output = list_at(body, "output")
        repeated = {item.get("call_id") for item in output} | {None}
        left_out = [item for item in map(_assembled, items) if not output or item.get("call_id") not in repeated]
        return body | {"output": [*output, *left_out]}

    def error(self, body: JsonObject) -> Any:
        if not body.get("error") and body.get("status") in ("failed", "cancelled"):
            return f'the response has the status "{body["status"]}"'
        return body.get("error")

    def is_pending(self, request: Request, body: JsonObject) -> bool:
        if "cut" in body or body.get("status") not in _UNFINISHED:
            return False
        in_background = request.body is None or request.body.get("background") or body["status"] == "queued"
        return bool(in_background) and not any(_is_for_the_agent(item, {}) for item in list_at(body, "output"))

    def has_answer(self, body: JsonObject) -> bool:
        if not isinstance(body.get("output"), list):
            return False
        if body.get("status") in _UNFINISHED:  # The agent may act on a call while the rest is still to come.
            return bool(body.get("background"))
        return bool(body.get("status") or body["output"])

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        items = list_at(body, "output")
        said = [part for item in with_type(items, "message") for part in list_at(item, "content")]
        thoughts = [part for item in with_type(items, "reasoning") for part in text_at(item, "content", "summary")]
        outputs = {item.get("call_id"): item for item in items if _is_output(item)}
        calls = [
            _tool_call(item) if _is_for_the_agent(item, outputs) else _hosted_call(item, outputs)
            for item in items
            if _is_call(item)
        ]
        unknown = [item for item in items if not (_is_call(item) or _is_output(item) or item["type"] in _NO_CALLS)]
        stopped_by = text_at(body, "incomplete_details.reason")
        refusal = "".join(values_at(said, "refusal"))
        return ModelCall(
            model=body.get("model") or self.model(request),
            text=text_of([part for part in said if part.get("type") != "reasoning_text"]),
            reasoning="\n\n".join(values_at(thoughts, "text")),
            refusal=refusal or (stopped_by if stopped_by == "content_filter" else ""),
            tool_calls=tuple(calls),
            usage=usage_at(body.get("usage"), "input_tokens", "output_tokens"),
            stop_reason=stopped_by or body.get("status") or "",
            unread=any(map(may_be_tool_call, unknown)),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        kinds = Counter(item["type"] for item in body["output"])
        ran_a_container = kinds["code_interpreter_call"] or kinds["shell_call_output"]
        return {
            "web_searches": kinds["web_search_call"],
            "storage_searches": kinds["file_search_call"],
            "input_audio_tokens": count_at(body, "usage.input_tokens_details.audio_tokens"),
            "output_audio_tokens": count_at(body, "usage.output_tokens_details.audio_tokens"),
            UNPRICED: bool(ran_a_container or kinds["image_generation_call"]),
        }


def _without_namespaces(tools: list[JsonObject]) -> Iterator[JsonObject]:
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from _without_namespaces(tool["tools"])
        else:
            yield tool


def _name(item: JsonObject) -> str:
    """A tool's name. A built-in one, such as `shell`, is named by its type."""
    return str(item.get("name") or item["type"].removesuffix("_call"))


def _is_call(item: JsonObject) -> bool:
    """Whether an item is a tool call. The ending of its type decides, so that tools added to the API later count."""
    kind = item.get("type") or ""
    return kind.endswith("_call") or kind in _CALLS_BY_ANOTHER_NAME


def _is_output(item: JsonObject) -> bool:
    return (item.get("type") or "").endswith("_output")


def _is_for_the_agent(item: JsonObject, outputs: dict[Any, JsonObject]) -> bool:
    """Whether an item is a call that awaits the agent's answer."""
    if item["type"] in _AGENTS_CALLS:
        return True
    is_hosted = item["type"] in _HOSTED or item.get("execution") == "server"
    awaits_answer = item.get("call_id") is not None and item["call_id"] not in outputs
    return item["type"].endswith("_call") and awaits_answer and not is_hosted


def _arguments(item: JsonObject, left_out: tuple[str, ...]) -> Any:
    if item.get("type") == "custom_tool_call":
        return item.get("input")
    if item.get("type") == "function_call" or "arguments" in item:
        return arguments_of(item.get("arguments"))
    return text_at(item, "action", "operation") or without(item, *left_out)


def _tool_call(item: JsonObject) -> ToolCall:
    return ToolCall(_name(item), _arguments(item, _BOOKKEEPING), id=item.get("call_id") or "")


def _hosted_call(item: JsonObject, outputs: dict[Any, JsonObject]) -> ToolCall:
    answer = outputs.get(item["call_id"], item) if item.get("call_id") else item
    result = first_value(answer, *_RESULT_KEYS)
    if item["type"] == "image_generation_call" and result:
        result = "(an image)"
    # A call that was approved first is the same call when it runs.
    call_id = text_at(item, "approval_request_id", "call_id", "id")
    return provider_call(_name(item), _arguments(item, _BOOKKEEPING + _RESULT_KEYS), result, call_id)


def _assembled(item: StreamedPart) -> JsonObject:
    fields = {field: "".join(pieces) for field, pieces in item.deltas.items()}
    return item.start | ({"content": [fields]} if fields and item.start["type"] in ("message", "reasoning") else fields)
