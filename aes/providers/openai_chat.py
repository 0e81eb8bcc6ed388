"""OpenAI chat completions, and the servers that copy them."""

import re
from typing import Any

from aes.data.exchange import Reply, Request
from aes.data.transcript import ModelCall, ToolCall, Usage
from aes.providers.events import events, json_body
from aes.providers.prompt import OfferedTool, Prompt, PromptMessage, arguments_of, text_of

ENDPOINT = re.compile(r"(/deployments/[^/]+)?/chat/completions$")


def read_prompt(request: Request) -> Prompt:
    options = dict(request.body)
    system, messages, names = [], [], {}
    for message in options.pop("messages"):
        role, text = message["role"], text_of(message.get("content"))
        if role in ("system", "developer"):
            system.append(text)
            continue
        for call in message.get("tool_calls") or ():
            names[call.get("id")] = call["function"]["name"]
        call_id = message.get("tool_call_id") or ""
        messages.append(PromptMessage(role, text, call_id, names.get(call_id, "")))
    functions = [tool["function"] for tool in options.pop("tools", None) or () if "function" in tool]
    tools = {f["name"]: OfferedTool(f.get("description") or "", f.get("parameters")) for f in functions}
    return Prompt(options.pop("model", ""), "\n\n".join(system), tuple(messages), tools, options)


def read_reply(request: Request, reply: Reply) -> ModelCall:
    body = _gather(reply) if reply.streamed else json_body(reply)
    choice = body["choices"][0]
    message, usage = choice["message"], body.get("usage") or {}
    return ModelCall(
        model=body.get("model") or request.body.get("model", ""),
        text=text_of(message.get("content")),
        tool_calls=tuple(
            ToolCall(c["function"]["name"], arguments_of(c["function"].get("arguments")), id=c.get("id") or "")
            for c in message.get("tool_calls") or ()
        ),
        usage=Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), calls=1),
        stop_reason=choice.get("finish_reason") or "",
    )


def _gather(reply: Reply) -> dict[str, Any]:
    """A stream as the body that the same call would have had unstreamed."""
    body: dict[str, Any] = {}
    text: list[str] = []
    calls: dict[int, dict[str, Any]] = {}
    stop = None
    for event in events(reply):
        body |= {key: event[key] for key in ("model", "usage") if event.get(key)}
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            delta, stop = choice.get("delta") or {}, choice.get("finish_reason") or stop
            text.append(delta.get("content") or "")
            for part in delta.get("tool_calls") or ():
                call = calls.setdefault(part.get("index", 0), {"function": {"name": "", "arguments": ""}})
                function = part.get("function") or {}
                call["id"] = part.get("id") or call.get("id")
                call["function"]["name"] = function.get("name") or call["function"]["name"]
                call["function"]["arguments"] += function.get("arguments") or ""
    message = {"content": "".join(text), "tool_calls": list(calls.values())}
    return body | {"choices": [{"message": message, "finish_reason": stop}]}
