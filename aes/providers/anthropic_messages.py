"""Anthropic messages, also as Vertex AI and Bedrock serve them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers import claude_code
from aes.providers.api import Api, Service, json_reply, may_be_tool_call, unfinished
from aes.providers.events import Json
from aes.providers.prices import UNPRICED
from aes.providers.prompt import (
    OfferedTool,
    Prompt,
    PromptMessage,
    arguments_of,
    attachments_of,
    parts_in_call_order,
    prompt_of,
    provider_call,
    result_of,
    text_of,
)
from aes.providers.strands import Piece, pieces_at

ANTHROPIC = Service(
    hosts=r"api\.anthropic\.com",
    keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    base_url="https://api.anthropic.com",
    base_url_variables=("ANTHROPIC_BASE_URL",),
    proxy_path="anthropic",
    versioned_paths=("/messages", "/models", "/files", "/skills"),
)
_CLOUDS = Service(
    keys=("ANTHROPIC_FOUNDRY_API_KEY",),
    settings={"CLOUD_ML_REGION": "global"},
    addresses={"ANTHROPIC_VERTEX_PROJECT_ID": "replay", "ANTHROPIC_FOUNDRY_RESOURCE": "replay"},
)
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_PROVIDER_CALLS = ("server_tool_use", "mcp_tool_use")
_NO_CALLS = ("text", "thinking", "redacted_thinking", "compaction", "fallback", "mcp_tool_listing")
_ERROR_TYPES = {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_PAUSED = unfinished("pause_turn") + " An agent is meant to send that answer back, for the model to go on."


class AnthropicMessages(Api):
    name = "anthropic-messages"
    endpoint = re.compile(
        r"/messages$"
        r"|/models?/(?P<model>(?<=s/)[^/]+(?=:)|(?<=l/).+(?=/))"
        r"(:rawPredict|:streamRawPredict|/invoke|/invoke-with-response-stream)$"
    )
    services = (ANTHROPIC, _CLOUDS)
    undecoded_paths = re.compile(r"/v1/(complete|messages/batches|sessions/sesn_[^/]+/events)$")
    housekeeping_paths = re.compile(
        r"/count_tokens$|/count-tokens:rawPredict$|^/api/(?!v\d)\w+_(logging|cli|code)/|/oauth/"
        r"|/v1/(environments|vaults|sessions$|memory_stores)"
    )
    last_event = re.compile(r'"type": ?"message_stop"')
    transient_errors = frozenset(("api_error", "overloaded_error", "rate_limit_error", "timeout_error"))
    id_keys = frozenset(("id", "tool_use_id"))
    data_keys = frozenset(("metadata", "input"))
    credential_fields = ("tools", "mcp_servers")
    cached_fields = ("tools", "mcp_servers", "system", "tool_choice", "thinking", "output_config", "messages")

    def accepts(self, body: Json) -> bool:
        messages = body.get("messages")
        return (
            ("model" in body or "anthropic_version" in body)
            and isinstance(messages, list)
            and all(isinstance(message, dict) and "role" in message for message in messages)
        )

    def read_prompt(self, request: Request) -> Prompt:
        options = dict(request.body)
        system = [text_of([block]) for block in _blocks(options.pop("system", None))]
        messages = self.read_messages(options.pop("messages"))
        tools = {
            tool.get("name") or tool["type"]: OfferedTool(tool.get("description") or "", tool.get("input_schema"))
            for tool in options.pop("tools", None) or ()
        }
        return prompt_of(options.pop("model", ""), system, messages, tools, options)

    def wrote(self, message: Json) -> bool:
        kinds = ("tool_use", "tool_result", *_PROVIDER_CALLS)
        return any(block.get("type") in kinds for block in _blocks(message.get("content")))

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        read = []
        for message in messages:
            blocks = _blocks(message.get("content"))
            results = [block for block in blocks if block.get("type") == "tool_result"]
            for block in results:
                read.append(PromptMessage("tool", result_of(block.get("content", "")), _answered_call(block)))
            if len(results) < len(blocks) or message["role"] == "system":
                read.append(
                    PromptMessage(
                        message["role"],
                        text_of(blocks),
                        tool_calls=_tool_calls(blocks),
                        attachments=attachments_of(blocks),
                    )
                )
        return read

    def without_run_details(self, body: Json) -> Json:
        return claude_code.without_run_details(body)

    def with_results_in_order(self, body: Json) -> Json:
        messages = body["messages"]
        ordered = parts_in_call_order(messages, "content", _answered_call, self.read_messages(messages))
        return body | {"messages": ordered}

    def gather(self, request: Request, events: list[Json]) -> Json:
        body: Json = {}
        usage: Json = {}
        blocks: list[tuple[Json, dict[str, list[str]]]] = []
        deltas: dict[int, dict[str, list[str]]] = {}
        open_blocks = set()
        stopped = False
        for event in events:
            match event.get("type"):
                case "message_start":
                    body |= event["message"]
                    blocks += [(block, {}) for block in body.get("content") or ()]
                    # The output is counted at the end: a stream that stops short of that has no figure.
                    usage = (body.get("usage") or {}) | {"output_tokens": None}
                case "content_block_start":
                    block = event["content_block"]
                    deltas[event["index"]] = defaultdict(list)
                    blocks.append((block, deltas[event["index"]]))
                    open_blocks.add(event["index"])
                    if block["type"] == "fallback":
                        body["model"] = block["to"]["model"]
                case "content_block_delta" if field := _DELTAS.get(event["delta"]["type"]):
                    deltas[event["index"]][field].append(event["delta"][field])
                case "content_block_stop":
                    open_blocks.discard(event.get("index"))
                case "message_delta":
                    body |= event["delta"]
                    usage |= {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
                    stopped = stopped or bool(body.get("stop_reason"))
                case "message_stop":
                    stopped = stopped or not open_blocks
                case _ if event.get("error"):
                    body["error"] = event["error"]
        content = [_joined(block, pieces) for block, pieces in blocks]
        return body | {"content": content, "usage": usage, "cut": not stopped}

    def has_answer(self, body: Json) -> bool:
        return isinstance(body.get("content"), list) and bool(body["content"] or body.get("stop_reason"))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        blocks = body.get("content") or []
        begun = [
            ToolCall(block["name"], arguments_of(block["partial_json"]), id=block["tool_use_id"])
            for block in body.get("incomplete_content") or ()
            if block["type"] == "incomplete_tool_use"
        ]
        calls = (*_tool_calls(blocks), *begun)
        stop = body.get("stop_reason") or ""
        explanation = (body.get("stop_details") or {}).get("explanation")
        return ModelCall(
            model=body.get("model") or self.model(request),
            text=text_of([block for block in blocks if block["type"] == "text"]),
            reasoning="\n\n".join(block["thinking"] for block in blocks if block.get("thinking")),
            refusal=(explanation or stop) if stop == "refusal" else "",
            tool_calls=calls,
            usage=_usage(body.get("usage") or {}),
            stop_reason=stop,
            unread=any(map(_is_unknown_call, blocks)) or (stop == "tool_use" and not calls),
            warning=_PAUSED if stop == "pause_turn" else "",
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        usage = body.get("usage") or {}
        ran = [call.name for call in _tool_calls(body["content"]) if call.by_provider]
        searches = (usage.get("server_tool_use") or {}).get("web_search_requests")
        caches = [part.get("cache_creation") or {} for part in _billed_parts(usage)]
        # A container is billed by the hour, and an advisor at another model's rates.
        has_other_bill = any(name.endswith(("code_execution", "advisor")) for name in ran)
        has_other_rates = usage.get("speed") == "fast" or usage.get("inference_geo") == "us"
        return {
            "cache_write_1h_tokens": sum(cache.get("ephemeral_1h_input_tokens") or 0 for cache in caches),
            "web_searches": ran.count("web_search") if searches is None else searches,
            UNPRICED: has_other_bill or has_other_rates,
        }

    def pieces(self, event: Json) -> Iterator[Piece]:
        for holder in (event.get("content_block"), event.get("delta")):
            yield from pieces_at(None, holder, "text")  # Citations cut an answer into many blocks.
            yield from pieces_at(event.get("index"), holder, "thinking", "partial_json")

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"type": "error", "error": {"type": _ERROR_TYPES[status], "message": message}})

    def emptied(self, event: Json) -> Json | None:
        if "index" in event:
            return None
        if "content" in event:
            event["content"] = []
        if (ending := event.get("delta", event)).get("stop_reason"):
            ending["stop_reason"] = "end_turn"
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        parts = [*(event.get("content") or ()), event.get("content_block") or {}, event.get("delta") or {}]
        return (part for part in parts if part.get("type") in ("tool_use", "input_json_delta"))


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _answered_call(block: Json) -> str:
    return (block.get("tool_use_id") or "") if block.get("type") == "tool_result" else ""


def _is_provider_result(block: Json) -> bool:
    return str(block.get("type")).endswith("_tool_result")


def _is_unknown_call(block: Json) -> bool:
    is_known = block["type"] in ("tool_use", *_PROVIDER_CALLS, *_NO_CALLS) or _is_provider_result(block)
    return not is_known and may_be_tool_call(block)


def _tool_calls(blocks: list[Json]) -> tuple[ToolCall, ...]:
    calls = []
    for block in blocks:
        if block.get("type") == "tool_use":
            calls.append(ToolCall(block["name"], arguments_of(block.get("input")), id=block.get("id") or ""))
        elif block.get("type") in _PROVIDER_CALLS:
            call_id = block.get("id") or ""
            answers = [other for other in blocks if _is_provider_result(other) and other.get("tool_use_id") == call_id]
            result = result_of(answers[0].get("content")) if answers else None
            calls.append(provider_call(block["name"], arguments_of(block.get("input")), result, call_id))
    return tuple(calls)


def _billed_parts(usage: Json) -> list[Json]:
    """Compacting the context is billed, but left out of the totals."""
    return [usage, *[part for part in usage.get("iterations") or () if part.get("type") == "compaction"]]


def _usage(usage: Json) -> Usage:
    parts = _billed_parts(usage)

    def total(name: str) -> int:
        return sum([part.get(name) or 0 for part in parts])

    read = total("cache_read_input_tokens")
    written = total("cache_creation_input_tokens")
    return Usage(
        input_tokens=None if usage.get("input_tokens") is None else total("input_tokens") + read + written,
        output_tokens=None if usage.get("output_tokens") is None else total("output_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
        calls=1,
    )


def _joined(block: Json, deltas: dict[str, list[str]]) -> Json:
    whole = block | {field: (block.get(field) or "") + "".join(pieces) for field, pieces in deltas.items()}
    return whole | {"input": whole["partial_json"]} if whole.get("partial_json") else whole
