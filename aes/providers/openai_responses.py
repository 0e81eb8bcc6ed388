"""The OpenAI Responses API."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from aes.core.exchange import Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers.api import Api, may_be_tool_call
from aes.providers.events import Json
from aes.providers.prices import UNPRICED
from aes.providers.prompt import (
    OfferedTool,
    Prompt,
    PromptMessage,
    arguments_of,
    attachments_of,
    in_call_order,
    prompt_of,
    provider_call,
    result_of,
    text_of,
)
from aes.providers.strands import Piece, pieces_at

_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "created_by")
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


class OpenAIResponses(Api):
    name = "openai-responses"
    endpoint = re.compile(r"/responses(/compact|/resp_[^/]+)?$")
    housekeeping_paths = re.compile(r"/responses/input_tokens$|/conversations/[^/]+/items(/[^/]+)?$")
    last_event = re.compile(r'"type": ?"response\.(completed|incomplete|failed)"')
    transient_errors = frozenset(("server_error", "rate_limit_exceeded", "vector_store_timeout"))
    volatile_fields = ("prompt_cache_key",)
    id_keys = frozenset(("id", "call_id"))
    cached_fields = ("reasoning", "tools", "parallel_tool_calls", "text", "prompt", "instructions", "input")
    cache_markers = frozenset(("prompt_cache_breakpoint",))
    stored_history_fields = ("previous_response_id", "conversation")

    def accepts(self, body: Json) -> bool:
        if isinstance(prompt := body.get("prompt"), dict):  # A stored prompt brings its own model and input.
            return str(prompt.get("id")).startswith("pmpt_") or "model" in body
        has_input = isinstance(body.get("input"), str | list)
        continues = "previous_response_id" in body or "conversation" in body
        return isinstance(body.get("model"), str) and (has_input or continues)

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """The answer to a background request arrives as the response is fetched."""
        return from_model_sdk and body is None and path.rpartition("/responses/")[2].startswith("resp_")

    def read_prompt(self, request: Request) -> Prompt:
        options = dict(request.body)
        instructions = text_of(options.pop("instructions", None))
        given = options.pop("input", None) or []
        messages = self.read_messages([{"role": "user", "content": given}] if isinstance(given, str) else given)
        messages = [message for message in messages if message.content or message.role != "system"]
        tools = dict(_offered(options.pop("tools", None) or []))
        return prompt_of(options.pop("model", ""), filter(None, [instructions]), messages, tools, options)

    def wrote(self, message: Json) -> bool:
        return "role" not in message and str(message.get("type")).endswith(("_call", "_output", "reasoning"))

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        read = []
        for item in messages:
            call_id = item.get("call_id") or ""
            if "role" in item:
                role = "system" if item["role"] == "developer" else item["role"]
                content = item.get("content")
                read.append(PromptMessage(role, text_of(content), attachments=attachments_of(content)))
            elif _is_output(item):
                read.append(PromptMessage("tool", result_of(item.get("output")), call_id or item.get("id") or ""))
            elif call_id:
                read.append(PromptMessage("assistant", "", tool_calls=(_tool_call(item),)))
            elif _is_call(item):
                read.append(PromptMessage("assistant", "", tool_calls=(_hosted_call(item, {}),)))
        return read

    def with_results_in_order(self, body: Json) -> Json:
        if not isinstance(items := body.get("input"), list):
            return body
        return body | {"input": in_call_order(items, _answered_call, self.read_messages(items))}

    def gather(self, request: Request, events: list[Json]) -> Json:
        """The last event repeats the whole response, but a stream may stop before it, and some leave it empty."""
        body: Json = {"cut": True}
        items: list[tuple[Json, dict[str, list[str]]]] = []
        unfinished: dict[int | None, int] = {}
        for event in events:
            kind = event.get("type") or ""
            index = event.get("output_index")
            if isinstance(event.get("response"), dict):
                body |= {key: value for key, value in event["response"].items() if value}
                if kind in _LAST_EVENTS:
                    status = event["response"].get("status") or kind.removeprefix("response.")
                    body |= {"cut": False, "status": status}
            elif kind == "error" or event.get("error"):
                body["error"] = event.get("error") or event
            elif kind == "response.output_item.done" and index in unfinished:
                items[unfinished.pop(index)] = (event["item"], {})
            elif kind in ("response.output_item.added", "response.output_item.done"):
                if kind.endswith("added"):
                    unfinished[index] = len(items)
                items.append((event["item"], defaultdict(list)))
            elif kind in _DELTAS and index in unfinished:
                items[unfinished[index]][1][_DELTAS[kind]].append(event["delta"])
        output = body.get("output") or []
        repeated = {item.get("call_id") for item in output} | {None}
        streamed = [_joined(item, deltas) for item, deltas in items]
        left_out = [item for item in streamed if not output or item.get("call_id") not in repeated]
        return body | {"output": [*output, *left_out]}

    def error(self, body: Json) -> Any:
        if not body.get("error") and body.get("status") in ("failed", "cancelled"):
            return f'the response has the status "{body["status"]}"'
        return body.get("error")

    def is_pending(self, request: Request, body: Json) -> bool:
        if "cut" in body or body.get("status") not in _UNFINISHED:
            return False
        in_background = request.body is None or request.body.get("background") or body["status"] == "queued"
        items = body.get("output") or []
        return bool(in_background) and not any(_is_for_the_agent(item, {}) for item in items)

    def has_answer(self, body: Json) -> bool:
        if not isinstance(body.get("output"), list):
            return False
        if body.get("status") in _UNFINISHED:  # The agent may act on a call while the rest is still to come.
            return bool(body.get("background"))
        return bool(body.get("status") or body["output"])

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        items = body.get("output") or []
        said = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
        thoughts = [
            part.get("text")
            for item in items
            if item["type"] == "reasoning"
            for part in item.get("content") or item.get("summary") or ()
        ]
        outputs = {item.get("call_id"): item for item in items if _is_output(item)}
        calls = [
            _tool_call(item) if _is_for_the_agent(item, outputs) else _hosted_call(item, outputs)
            for item in items
            if _is_call(item)
        ]
        unknown = [item for item in items if not (_is_call(item) or _is_output(item) or item["type"] in _NO_CALLS)]
        stopped_by = (body.get("incomplete_details") or {}).get("reason") or ""
        refusal = "".join(part.get("refusal") or "" for part in said)
        return ModelCall(
            model=body.get("model") or (request.body or {}).get("model", ""),
            text=text_of([part for part in said if part.get("type") != "reasoning_text"]),
            reasoning="\n\n".join(filter(None, thoughts)),
            refusal=refusal or (stopped_by if stopped_by == "content_filter" else ""),
            tool_calls=tuple(calls),
            usage=_usage(body.get("usage") or {}),
            stop_reason=stopped_by or body.get("status") or "",
            unread=any(map(may_be_tool_call, unknown)),
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        items = body["output"]
        kinds = Counter(item["type"] for item in items)
        ran_a_container = kinds["code_interpreter_call"] or kinds["shell_call_output"]
        usage = body.get("usage") or {}
        return {
            "web_searches": kinds["web_search_call"],
            "storage_searches": kinds["file_search_call"],
            "input_audio_tokens": (usage.get("input_tokens_details") or {}).get("audio_tokens") or 0,
            "output_audio_tokens": (usage.get("output_tokens_details") or {}).get("audio_tokens") or 0,
            UNPRICED: bool(ran_a_container or kinds["image_generation_call"] or body.get("service_tier") == "priority"),
        }

    def pieces(self, event: Json) -> Iterator[Piece]:
        yield from pieces_at((event.get("type"), event.get("output_index")), event, "delta")

    def emptied(self, event: Json) -> Json | None:
        if "output_index" in event:
            return None
        event.get("response", event)["output"] = []
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        kind = event.get("type") or ""
        if kind.startswith("response.function_call_arguments."):
            yield event
        items = [event["item"]] if "item" in event else event.get("response", event).get("output") or ()
        yield from (item for item in items if item["type"] in ("function_call", "custom_tool_call"))


def _offered(tools: list[Json]) -> Iterator[tuple[str, OfferedTool]]:
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from _offered(tool["tools"])
        else:
            yield _name(tool), OfferedTool(tool.get("description") or "", tool.get("parameters"))


def _name(item: Json) -> str:
    """A built-in tool, such as `shell`, is named by its type."""
    return str(item.get("name") or item["type"].removesuffix("_call"))


def _is_call(item: Json) -> bool:
    """By its ending, so that a kind of tool added to the API later is not lost."""
    kind = item.get("type") or ""
    return kind.endswith("_call") or kind in _CALLS_BY_ANOTHER_NAME


def _is_output(item: Json) -> bool:
    return (item.get("type") or "").endswith("_output")


def _answered_call(item: Json) -> str:
    return str(item.get("call_id") or "") if _is_output(item) else ""


def _is_for_the_agent(item: Json, outputs: dict[Any, Json]) -> bool:
    """Whether an item is a call that awaits the agent's answer."""
    if item["type"] in ("function_call", "custom_tool_call"):
        return True
    is_hosted = item["type"] in _HOSTED or item.get("execution") == "server"
    awaits_answer = item.get("call_id") is not None and item["call_id"] not in outputs
    return item["type"].endswith("_call") and awaits_answer and not is_hosted


def _arguments(item: Json, left_out: tuple[str, ...]) -> Any:
    if item.get("type") == "custom_tool_call":
        return item.get("input")
    if item.get("type") == "function_call" or "arguments" in item:
        return arguments_of(item.get("arguments"))
    rest = {key: value for key, value in item.items() if key not in left_out}
    return item.get("action") or item.get("operation") or rest


def _tool_call(item: Json) -> ToolCall:
    return ToolCall(_name(item), _arguments(item, _BOOKKEEPING), id=item.get("call_id") or "")


def _hosted_call(item: Json, outputs: dict[Any, Json]) -> ToolCall:
    answer = outputs.get(item["call_id"], item) if item.get("call_id") else item
    result = next((answer[key] for key in _RESULT_KEYS if answer.get(key) is not None), None)
    if item["type"] == "image_generation_call" and result:
        result = "(an image)"
    # A call that was approved first is the same call when it runs.
    call_id = item.get("approval_request_id") or item.get("call_id") or item.get("id") or ""
    return provider_call(_name(item), _arguments(item, _BOOKKEEPING + _RESULT_KEYS), result, call_id)


def _usage(usage: Json) -> Usage:
    cache = usage.get("input_tokens_details") or {}
    return Usage(
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
        cache_read_tokens=cache.get("cached_tokens") or 0,
        cache_write_tokens=cache.get("cache_write_tokens") or 0,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
        calls=1,
    )


def _joined(item: Json, deltas: dict[str, list[str]]) -> Json:
    fields = {field: "".join(pieces) for field, pieces in deltas.items()}
    return item | ({"content": [fields]} if fields and item["type"] in ("message", "reasoning") else fields)
