"""The OpenAI Responses API."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from aes.data.exchange import Reply, Request
from aes.data.transcript import ModelCall, ToolCall, Usage
from aes.providers.events import read_body
from aes.providers.failure import with_error
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage, arguments_of, result_of, text_of

ENDPOINT = re.compile(r"/responses(/compact|/resp_[^/]+)?$")
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "created_by")
_HOSTED = ("clock_call", "code_interpreter_call", "file_search_call", "web_search_call", "mcp_call")
_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "text",
    "response.reasoning_summary_text.delta": "text",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}


def accepts(body: dict[str, Any]) -> bool:
    if isinstance(prompt := body.get("prompt"), dict):  # A stored prompt brings its own model and input.
        return str(prompt.get("id")).startswith("pmpt_") or "model" in body
    return isinstance(body.get("model"), str) and (
        isinstance(body.get("input"), str | list) or "previous_response_id" in body or "conversation" in body
    )


def is_fetch(path: str) -> bool:
    """Whether the path is that of one response: this is how the answer to a background request arrives."""
    return path.rpartition("/responses/")[2].startswith("resp_") and bool(ENDPOINT.search(path))


def read_prompt(request: Request) -> Prompt:
    options = dict(request.body)
    system, items = [text_of(options.pop("instructions", None))], options.pop("input", None) or []
    messages = []
    names: dict[str, str] = {}
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        call_id = item.get("call_id") or ""
        if item.get("role") in ("system", "developer"):
            system.append(text_of(item.get("content")))
        elif "role" in item:
            messages.append(PromptMessage(item["role"], text_of(item.get("content"))))
        elif (item.get("type") or "").endswith("_output"):
            call_id = call_id or item.get("id") or ""
            messages.append(PromptMessage("tool", result_of(item.get("output")), call_id, names.get(call_id, "")))
        elif call_id:
            names[call_id] = _name(item)
    tools = dict(_offered(options.pop("tools", None) or []))
    return Prompt(options.pop("model", ""), "\n\n".join(filter(None, system)), tuple(messages), tools, options)


def _offered(tools: list[dict[str, Any]]) -> Iterator[tuple[str, OfferedTool]]:
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from _offered(tool["tools"])
        else:
            yield _name(tool), OfferedTool(tool.get("description") or "", tool.get("parameters"))


def _name(item: dict[str, Any]) -> str:
    """A built-in tool, such as `shell`, is named by its type."""
    return str(item.get("name") or item["type"].removesuffix("_call"))


def read_reply(request: Request, reply: Reply) -> ModelCall | None:
    body = read_body(reply, _gather)
    if request.method == "DELETE" or (body.get("status") in ("queued", "in_progress") and not body.get("output")):
        return None
    items = (body.get("output") if body.get("error") else body["output"]) or []
    said = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
    thoughts = [
        part.get("text")
        for item in items
        if item["type"] == "reasoning"
        for part in item.get("content") or item.get("summary") or ()
    ]
    run_by_provider = {item.get("call_id") for item in items if item["type"].endswith("_output")}
    cut_short = (body.get("incomplete_details") or {}).get("reason") or ""
    call = ModelCall(
        model=body.get("model") or (request.body or {}).get("model", ""),
        text=text_of([part for part in said if part.get("type") != "reasoning_text"]),
        reasoning="\n\n".join(filter(None, thoughts)),
        refusal="".join(part.get("refusal") or "" for part in said) or cut_short * (cut_short == "content_filter"),
        tool_calls=tuple(_tool_call(item) for item in items if _is_for_the_agent(item, run_by_provider)),
        usage=_usage(body.get("usage") or {}),
        stop_reason=cut_short or body.get("status") or "",
    )
    return with_error(call, body.get("error"))


def _is_for_the_agent(item: dict[str, Any], run_by_provider: set[str | None]) -> bool:
    """Any call that awaits an answer counts, so that a kind of tool added to the API later is not lost."""
    if item["type"] in ("function_call", "custom_tool_call"):
        return True
    return (
        item["type"].endswith("_call")
        and item["type"] not in _HOSTED
        and item.get("execution") != "server"
        and item.get("call_id") not in {None, *run_by_provider}
    )


def _tool_call(item: dict[str, Any]) -> ToolCall:
    if item["type"] == "custom_tool_call":
        arguments = item.get("input")
    elif item["type"] == "function_call" or "arguments" in item:
        arguments = arguments_of(item.get("arguments"))
    else:
        rest = {key: value for key, value in item.items() if key not in _BOOKKEEPING}
        arguments = item.get("action") or item.get("operation") or rest
    return ToolCall(_name(item), arguments, id=item.get("call_id") or "")


def _usage(usage: dict[str, Any]) -> Usage:
    cache = usage.get("input_tokens_details") or {}
    return Usage(
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
        cache_read_tokens=cache.get("cached_tokens") or 0,
        cache_write_tokens=cache.get("cache_write_tokens") or 0,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
        calls=1,
    )


def _gather(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The last event repeats the whole response, but a stream may stop before it, and some servers leave it empty."""
    body: dict[str, Any] = {}
    items: list[tuple[dict[str, Any], dict[str, list[str]]]] = []
    unfinished: dict[int | None, int] = {}
    for event in events:
        kind, index = event.get("type") or "", event.get("output_index")
        if isinstance(event.get("response"), dict):
            body |= {key: value for key, value in event["response"].items() if value}
        elif kind == "error" or event.get("error"):
            body["error"] = event.get("error") or event
        elif kind == "response.output_item.done" and index in unfinished:
            items[unfinished.pop(index)] = event["item"], {}
        elif kind in ("response.output_item.added", "response.output_item.done"):
            if kind.endswith("added"):
                unfinished[index] = len(items)
            items.append((event["item"], defaultdict(list)))
        elif kind in _DELTAS and index in unfinished:
            items[unfinished[index]][1][_DELTAS[kind]].append(event["delta"])
    if not body and not items:
        raise ValueError("no response")
    streamed, output = [_joined(*item) for item in items], body.get("output") or []
    repeated = {item.get("call_id") for item in output} | {None}
    return body | {"output": [*output, *(i for i in streamed if not output or i.get("call_id") not in repeated)]}


def _joined(item: dict[str, Any], deltas: dict[str, list[str]]) -> dict[str, Any]:
    fields = {field: "".join(pieces) for field, pieces in deltas.items()}
    return item | ({"content": [fields]} if fields and item["type"] in ("message", "reasoning") else fields)
