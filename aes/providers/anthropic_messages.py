"""Anthropic messages, also as Vertex AI and Bedrock serve them."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from aes.core.exchange import Reply, Request
from aes.core.text import JsonObject, map_strings, without
from aes.core.transcript import Message, ModelCall, ToolCall, Usage
from aes.providers.api import (
    UNPRICED,
    Api,
    Charges,
    Prompt,
    Service,
    StreamedPart,
    agent_call,
    all_have,
    as_object,
    attachments_of,
    blocks_of,
    count_at,
    dig,
    has_any,
    json_reply,
    list_at,
    may_be_tool_call,
    object_at,
    offered_tools,
    prompt_of,
    provider_call,
    result_of,
    text_of,
    values_at,
    with_type,
)

ANTHROPIC = Service(
    hosts=r"api\.anthropic\.com",
    keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    base_url="https://api.anthropic.com",
    base_url_variables=("ANTHROPIC_BASE_URL",),
    proxy_path="anthropic",
    versioned_paths=("/messages", "/models", "/files", "/skills"),
    sign_in_urls=r"https://api\.anthropic\.com/v1/oauth/token$",
    keyless=r"/v1/messages\b",
)
_CLOUDS = Service(
    keys=("ANTHROPIC_FOUNDRY_API_KEY",),
    settings={"CLOUD_ML_REGION": "global"},
    addresses={"ANTHROPIC_VERTEX_PROJECT_ID": "replay", "ANTHROPIC_FOUNDRY_RESOURCE": "replay"},
)
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
"""The agent runs the first kind, and Anthropic the others."""
_NO_CALLS = ("text", "thinking", "redacted_thinking", "compaction", "fallback", "mcp_tool_listing")
_ERROR_TYPES = {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}

# What Claude Code, which the Claude Agent SDK runs, writes into a request about the run and the machine.
_CLAUDE_CODE_USER = re.compile(r'"session_id"\s*:|_session_[0-9a-f-]{36}')
_MACHINE = re.compile(r"(?m)^( - (?:Platform|Shell|OS Version): ).*$")
_NOTES_FOLDER = re.compile(r"(?<=/\.claude/projects/)[\w-]+")
"""Its name is the working folder's path, with dashes, which is not recognised as that path."""


class AnthropicMessages(Api):
    name = "anthropic-messages"
    good_stops = ("end_turn", "stop_sequence", "tool_use", "compaction")
    endpoint = re.compile(
        r"/messages$"
        r"|/models?/(?P<model>(?<=s/)[^/]+(?=:)|(?<=l/).+(?=/))"
        r"(:rawPredict|:streamRawPredict|/invoke|/invoke-with-response-stream)$"
    )
    services = (ANTHROPIC, _CLOUDS)
    last_event = re.compile(r'"type": ?"message_stop"')
    history_path = "messages.content"
    cached_fields = ("tools", "mcp_servers", "system", "tool_choice", "thinking", "output_config", "messages")
    defaults: ClassVar[JsonObject] = {
        "stream": False,
        "tool_choice.disable_parallel_tool_use": False,
        "tool_choice": {"type": "auto"},
        "tools.type": "custom",
        "cache_control.ttl": "5m",
        "service_tier": "auto",
        "stop_sequences": [],
        "metadata": {},
        # The API refuses null in its other fields.
        **dict.fromkeys(("cache_control", "container", "inference_geo")),
    }
    labels: ClassVar[JsonObject] = {"metadata.user_id": str | None}
    billing_fields = ("cache_control", "service_tier", "speed")
    counted_headers = ("anthropic-beta", "anthropic-version")
    streamed_answer = r"(content_block|delta)\.text"  # Citations cut an answer into many blocks.
    streamed_texts = (r"(content_block|delta)\.thinking", r"(content_block|delta)\.partial_json")
    part_keys = ("index",)
    empty_answer: ClassVar[JsonObject] = {"content": [], "stop_reason": "end_turn", "delta.stop_reason": "end_turn"}

    def accepts(self, body: JsonObject) -> bool:
        return has_any(body, "model", "anthropic_version") and all_have(body.get("messages"), "role")

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        return prompt_of(
            model=body.get("model", ""),
            system=[text_of([block]) for block in blocks_of(body.get("system"))],
            messages=self.read_messages(body["messages"]),
            tools=offered_tools(body.get("tools"), "input_schema"),
            options=without(body, "model", "system", "messages", "tools"),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        for message in messages:
            blocks = blocks_of(message.get("content"))
            results = with_type(blocks, "tool_result")
            for block in results:
                yield Message("tool", result_of(block.get("content", "")), self.answered_call(block))
            if len(results) < len(blocks) or message["role"] == "system":
                yield Message(
                    message["role"], text_of(blocks), tool_calls=_tool_calls(blocks), attachments=attachments_of(blocks)
                )

    def answered_call(self, item: JsonObject) -> str:
        return (item.get("tool_use_id") or "") if item.get("type") == "tool_result" else ""

    def comparable(self, body: JsonObject) -> JsonObject:
        """As `Api.comparable`, and without Claude Code's description of the machine."""
        metadata = as_object(body.get("metadata"))
        if _CLAUDE_CODE_USER.search(str(metadata.get("user_id"))):
            body = map_strings(body, _without_machine)
        return super().comparable(body)

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        body: JsonObject = {}
        usage: JsonObject = {}
        blocks: list[StreamedPart] = []
        by_index: dict[int, StreamedPart] = {}
        open_blocks = set()
        stopped = False
        for event in events:
            match event.get("type"):
                case "message_start":
                    body |= event["message"]
                    blocks += map(StreamedPart, list_at(body, "content"))
                    # The output is counted at the end: a stream that stops short of that has no figure.
                    usage = object_at(body, "usage") | {"output_tokens": None}
                case "content_block_start":
                    block = by_index[event["index"]] = StreamedPart(event["content_block"])
                    blocks.append(block)
                    open_blocks.add(event["index"])
                    if block.start["type"] == "fallback":
                        body["model"] = block.start["to"]["model"]
                case "content_block_delta" if field := _DELTAS.get(event["delta"]["type"]):
                    by_index[event["index"]].deltas[field].append(event["delta"][field])
                case "content_block_stop":
                    open_blocks.discard(event.get("index"))
                case "message_delta":
                    body |= event["delta"]
                    usage |= {name: value for name, value in object_at(event, "usage").items() if value is not None}
                    stopped = stopped or bool(body.get("stop_reason"))
                case "message_stop":
                    stopped = stopped or not open_blocks
                case _ if event.get("error"):
                    body["error"] = event["error"]
        return body | {"content": list(map(_assembled, blocks)), "usage": usage, "cut": not stopped}

    def has_answer(self, body: JsonObject) -> bool:
        return isinstance(body.get("content"), list) and bool(body["content"] or body.get("stop_reason"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        blocks = list_at(body, "content")
        begun = [
            agent_call(block["name"], block["partial_json"], block["tool_use_id"])
            for block in list_at(body, "incomplete_content")
            if block["type"] == "incomplete_tool_use"
        ]
        calls = (*_tool_calls(blocks), *begun)
        stop = body.get("stop_reason") or ""
        return ModelCall(
            model=body.get("model") or self.model(request),
            text=text_of(with_type(blocks, "text")),
            reasoning="\n\n".join(values_at(blocks, "thinking")),
            refusal=(dig(body, "stop_details.explanation") or stop) if stop == "refusal" else "",
            tool_calls=calls,
            usage=_usage(object_at(body, "usage")),
            stop_reason=stop,
            unread=any(map(_is_unknown_call, blocks)) or (stop == "tool_use" and not calls),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        usage = object_at(body, "usage")
        ran = [call.name for call in _tool_calls(body["content"]) if call.by_provider]
        searches = dig(usage, "server_tool_use.web_search_requests")
        # A container is billed by the hour, and an advisor at another model's rates.
        has_other_bill = any(name.endswith(("code_execution", "advisor")) for name in ran)
        return {
            "cache_write_1h_tokens": _billed(usage, "cache_creation.ephemeral_1h_input_tokens"),
            "web_searches": ran.count("web_search") if searches is None else searches,
            UNPRICED: has_other_bill,
        }

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"type": "error", "error": {"type": _ERROR_TYPES[status], "message": message}})


def _without_machine(text: str) -> str:
    text = _NOTES_FOLDER.sub("", text)
    return _MACHINE.sub(r"\1", text) if "# Environment\n" in text else text


def _is_provider_result(block: JsonObject) -> bool:
    return str(block.get("type")).endswith("_tool_result")


def _is_unknown_call(block: JsonObject) -> bool:
    is_known = block["type"] in _CALLS + _NO_CALLS or _is_provider_result(block)
    return not is_known and may_be_tool_call(block)


def _tool_calls(blocks: list[JsonObject]) -> tuple[ToolCall, ...]:
    return tuple([_tool_call(block, blocks) for block in blocks if block.get("type") in _CALLS])


def _tool_call(block: JsonObject, blocks: list[JsonObject]) -> ToolCall:
    call = agent_call(block["name"], block.get("input"), block.get("id"))
    if block["type"] == "tool_use":
        return call
    answers = [other for other in blocks if _is_provider_result(other) and other.get("tool_use_id") == call.id]
    return provider_call(call.name, call.arguments, result_of(answers[0].get("content")) if answers else None, call.id)


def _billed(usage: JsonObject, path: str) -> Any:
    """Return a token count plus that of compacting the context, which is billed but left out of the totals."""
    compactions = with_type(list_at(usage, "iterations"), "compaction")
    return sum(count_at(part, path) for part in (usage, *compactions))


def _usage(usage: JsonObject) -> Usage:
    read = _billed(usage, "cache_read_input_tokens")
    written = _billed(usage, "cache_creation_input_tokens")
    return Usage(
        input_tokens=None if usage.get("input_tokens") is None else _billed(usage, "input_tokens") + read + written,
        output_tokens=None if usage.get("output_tokens") is None else _billed(usage, "output_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count_at(usage, "output_tokens_details.thinking_tokens"),
        calls=1,
    )


def _assembled(block: StreamedPart) -> JsonObject:
    whole = block.start | {key: (block.start.get(key) or "") + "".join(texts) for key, texts in block.deltas.items()}
    return whole | {"input": whole["partial_json"]} if whole.get("partial_json") else whole
