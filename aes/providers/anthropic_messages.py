"""Anthropic messages, also as Vertex AI and Bedrock serve them."""

import re
from collections import defaultdict
from typing import Any

from aes.data.exchange import Reply, Request
from aes.data.transcript import ModelCall, ToolCall, Usage
from aes.providers.events import read_body
from aes.providers.failure import with_error
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage, arguments_of, result_of, text_of

ENDPOINT = re.compile(r"/messages$|/models/[^/]+:(rawPredict|streamRawPredict)$|/model/.+/invoke$")
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def accepts(body: dict[str, Any]) -> bool:
    messages = body.get("messages")
    return (
        ("model" in body or "anthropic_version" in body)
        and isinstance(messages, list)
        and all(isinstance(message, dict) and "role" in message for message in messages)
    )


def read_prompt(request: Request) -> Prompt:
    options = dict(request.body)
    system = [text_of([block]) for block in _blocks(options.pop("system", None))]
    messages = []
    names: dict[str, str] = {}
    for message in options.pop("messages"):
        blocks = _blocks(message.get("content"))
        if message["role"] == "system":
            system.append(text_of(blocks))
            continue
        names |= {block.get("id") or "": block["name"] for block in blocks if block.get("type") == "tool_use"}
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for block in results:
            call_id = block.get("tool_use_id") or ""
            messages.append(PromptMessage("tool", result_of(block.get("content", "")), call_id, names.get(call_id, "")))
        if len(results) < len(blocks):
            messages.append(PromptMessage(message["role"], text_of(blocks)))
    tools = {
        tool.get("name") or tool["type"]: OfferedTool(tool.get("description") or "", tool.get("input_schema"))
        for tool in options.pop("tools", None) or ()
    }
    return Prompt(options.pop("model", ""), "\n\n".join(system), tuple(messages), tools, options)


def _blocks(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def read_reply(request: Request, reply: Reply) -> ModelCall:
    body = read_body(reply, _gather)
    blocks = (body.get("content") if body.get("error") else body["content"]) or []
    calls = [
        ToolCall(block["name"], arguments_of(block.get("input")), id=block.get("id") or "")
        for block in blocks
        if block["type"] == "tool_use"
    ]
    calls += [
        ToolCall(block["name"], arguments_of(block["partial_json"]), id=block["tool_use_id"])
        for block in body.get("incomplete_content") or ()
        if block["type"] == "incomplete_tool_use"
    ]
    stop = body.get("stop_reason") or ""
    call = ModelCall(
        model=body.get("model") or request.body.get("model", ""),
        text=text_of([block for block in blocks if block["type"] == "text"]),
        reasoning="\n\n".join(block["thinking"] for block in blocks if block.get("thinking")),
        refusal=((body.get("stop_details") or {}).get("explanation") or stop) if stop == "refusal" else "",
        tool_calls=tuple(calls),
        usage=_usage(body.get("usage") or {}),
        stop_reason=stop,
    )
    return with_error(call, body.get("error"))


def _usage(usage: dict[str, Any]) -> Usage:
    # Compacting the context is billed, but left out of the totals.
    parts = [usage, *(part for part in usage.get("iterations") or () if part.get("type") == "compaction")]
    fresh, output, read, written = (
        sum(part.get(name) or 0 for part in parts)
        for name in ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )
    return Usage(
        input_tokens=None if usage.get("input_tokens") is None else fresh + read + written,
        output_tokens=None if usage.get("output_tokens") is None else output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
        calls=1,
    )


def _gather(events: list[dict[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    blocks: list[tuple[dict[str, Any], dict[str, list[str]]]] = []
    deltas: dict[int, dict[str, list[str]]] = {}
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
                if block["type"] == "fallback":
                    body["model"] = block["to"]["model"]
            case "content_block_delta" if field := _DELTAS.get(event["delta"]["type"]):
                deltas[event["index"]][field].append(event["delta"][field])
            case "message_delta":
                body |= event["delta"]
                usage |= {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
            case _ if event.get("error"):
                body["error"] = event["error"]
    if not body and not blocks:
        raise ValueError("no message")
    return body | {"content": [_joined(*block) for block in blocks], "usage": usage}


def _joined(block: dict[str, Any], deltas: dict[str, list[str]]) -> dict[str, Any]:
    whole = block | {field: (block.get(field) or "") + "".join(pieces) for field, pieces in deltas.items()}
    return whole | {"input": whole.get("partial_json") or block.get("input")}
