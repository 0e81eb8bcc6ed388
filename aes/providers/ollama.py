"""Ollama's own API: chat, generate and embeddings. It streams lines of JSON."""

import re
from typing import ClassVar

from aes.core.exchange import Reply, Request
from aes.core.text import JsonObject, without
from aes.core.transcript import Message, ModelCall, Usage
from aes.providers.api import (
    Api,
    Prompt,
    Service,
    agent_call,
    all_have,
    has_any,
    json_reply,
    list_at,
    object_at,
    prompt_of,
    text_at,
    values_at,
)
from aes.providers.openai_chat import OpenAIChat, chat_tools

OLLAMA = Service(
    keys=("OLLAMA_API_KEY",),
    addresses=dict.fromkeys(("OLLAMA_HOST", "OLLAMA_API_BASE"), "http://127.0.0.1:11434"),
)
_CHAT = OpenAIChat()
"""Messages and tools are written as for OpenAI's chat."""
_OWN_FIELDS = re.compile(rb'"done"\s*:|"message"\s*:\s*\{')


class _OllamaApi(Api):
    """What Ollama's APIs have in common. They stay unpriced: a model's maker does not bill for them."""

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"error": message})


class Ollama(_OllamaApi):
    name = "ollama"
    good_stops = ("stop", "load", "unload")
    endpoint = re.compile(r"/api/(chat|generate)$")
    services = (OLLAMA,)
    cached_fields = ("system", "tools", "messages", "prompt")
    streamed_texts = (r"message\.content|response", r"(message\.)?thinking")
    empty_answer: ClassVar[JsonObject] = {"message": {"role": "assistant", "content": ""}, "response": ""}

    def accepts(self, body: JsonObject) -> bool:
        has_input = all_have(body.get("messages"), "role") or isinstance(body.get("prompt"), str)
        return isinstance(body.get("model"), str) and has_input

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        messages = list(_CHAT.read_messages(list_at(body, "messages")))
        if "prompt" in body:
            messages.append(Message("user", body["prompt"]))
        return prompt_of(
            model=body["model"],
            system=filter(None, [body.get("system")]),
            messages=messages,
            tools=chat_tools(body),
            options=without(body, "model", "system", "messages", "prompt", "tools", "options")
            | object_at(body, "options"),
        )

    def comparable(self, body: JsonObject) -> JsonObject:
        return _CHAT.comparable(body)

    def is_other_api(self, request: Request, reply: Reply) -> bool:
        """Whether this is a web application's own `/api/chat`. Ollama's clients always say whether to stream."""
        return "stream" not in request.body and not _OWN_FIELDS.search(b"".join(reply.chunks()))

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        body = {key: value for event in events for key, value in event.items()}
        said = list(map(_answer_part, events))
        message = {
            "content": "".join(text_at(part, "content", "response") for part in said),
            "thinking": "".join(values_at(said, "thinking")),
            "tool_calls": [call for part in said for call in list_at(part, "tool_calls")],
        }
        return body | {"message": message, "cut": body.get("done") is not True}

    def read_body(self, request: Request, reply: Reply) -> JsonObject:
        """Read the body, and mark it as cut if it is not done: a stream cut after one line is valid JSON too."""
        body = super().read_body(request, reply)
        return body | {"cut": True} if body.get("done") is False else body

    def has_answer(self, body: JsonObject) -> bool:
        if body.get("done"):
            return has_any(body, "message", "response")
        return bool(text_at(_answer_part(body), "content", "response", "tool_calls"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        said = _answer_part(body)
        calls = [
            agent_call(call["function"]["name"], call["function"].get("arguments"), call.get("id"))
            for call in list_at(said, "tool_calls")
        ]
        return ModelCall(
            model=body.get("model") or request.body["model"],
            text=text_at(said, "content", "response"),
            reasoning=said.get("thinking") or "",
            tool_calls=tuple(calls),
            usage=Usage(body.get("prompt_eval_count"), body.get("eval_count"), calls=1),
            stop_reason=body.get("done_reason") or "",
        )


def _answer_part(body: JsonObject) -> JsonObject:
    """The object that holds the answer: `message` for `chat`, and the body itself for `generate`."""
    return body.get("message") or body


class OllamaEmbeddings(_OllamaApi):
    name = "ollama-embeddings"
    endpoint = re.compile(r"/api/embed(dings)?$")
    is_chat = False

    def accepts(self, body: JsonObject) -> bool:
        return "model" in body and has_any(body, "input", "prompt")

    def has_answer(self, body: JsonObject) -> bool:
        return bool(text_at(body, "embeddings", "embedding"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        return ModelCall(self.model(request), usage=Usage(body.get("prompt_eval_count"), 0, calls=1))
