"""Ollama's own API: chat, generate and embeddings. It streams lines of JSON."""

import re
from collections.abc import Iterator

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers.api import Api, Service, json_reply
from aes.providers.events import Json
from aes.providers.openai_chat import OpenAIChat, offered_tools
from aes.providers.prices import UNPRICED
from aes.providers.prompt import Prompt, PromptMessage, arguments_of, prompt_of
from aes.providers.strands import Piece, pieces_at

OLLAMA = Service(
    keys=("OLLAMA_API_KEY",),
    addresses=dict.fromkeys(("OLLAMA_HOST", "OLLAMA_API_BASE"), "http://127.0.0.1:11434"),
)
_CHAT = OpenAIChat()
"""Messages and tools are written as for OpenAI's chat."""
_OWN_FIELDS = re.compile(rb'"done"\s*:|"message"\s*:\s*\{')


class Ollama(Api):
    name = "ollama"
    endpoint = re.compile(r"/api/(chat|generate)$")
    services = (OLLAMA,)
    housekeeping_paths = re.compile(r"/api/(show|pull|push|create|copy|delete|web_search|web_fetch)$")
    id_keys = _CHAT.id_keys
    data_keys = frozenset(("arguments",))
    cached_fields = ("system", "tools", "messages", "prompt")

    def accepts(self, body: Json) -> bool:
        messages = body.get("messages")
        is_chat = isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
        return isinstance(body.get("model"), str) and (is_chat or isinstance(body.get("prompt"), str))

    def read_prompt(self, request: Request) -> Prompt:
        options = {name: value for name, value in request.body.items() if name != "tools"}
        messages = self.read_messages(options.pop("messages", None) or [])
        if "prompt" in options:
            messages.append(PromptMessage("user", options.pop("prompt")))
        system = filter(None, [options.pop("system", None)])
        sampling = options.pop("options", None) or {}
        model = options.pop("model")
        return prompt_of(model, system, messages, offered_tools(request.body), options | sampling)

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        return _CHAT.read_messages(messages)

    def with_results_in_order(self, body: Json) -> Json:
        return _CHAT.with_results_in_order(body)

    def is_foreign(self, request: Request, reply: Reply) -> bool:
        """Many a web application has an `/api/chat` of its own. Ollama's clients always say whether to stream."""
        return "stream" not in request.body and not _OWN_FIELDS.search(b"".join(reply.chunks()))

    def gather(self, request: Request, events: list[Json]) -> Json:
        body: Json = {}
        for event in events:
            body |= event
        said = [_said(event) for event in events]
        message = {
            "content": "".join(part.get("content") or part.get("response") or "" for part in said),
            "thinking": "".join(part.get("thinking") or "" for part in said),
            "tool_calls": [call for part in said for call in part.get("tool_calls") or ()],
        }
        return body | {"message": message, "cut": body.get("done") is not True}

    def read_body(self, request: Request, reply: Reply) -> Json:
        """A stream of one line is a whole JSON document too."""
        body = super().read_body(request, reply)
        return body | {"cut": True} if body.get("done") is False else body

    def has_answer(self, body: Json) -> bool:
        said = _said(body)
        if body.get("done"):
            return "message" in body or "response" in body
        return bool(said.get("content") or said.get("response") or said.get("tool_calls"))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        said = _said(body)
        calls = [
            ToolCall(call["function"]["name"], arguments_of(call["function"].get("arguments")), id=call.get("id") or "")
            for call in said.get("tool_calls") or ()
        ]
        return ModelCall(
            model=body.get("model") or request.body["model"],
            text=said.get("content") or said.get("response") or "",
            reasoning=said.get("thinking") or "",
            tool_calls=tuple(calls),
            usage=Usage(body.get("prompt_eval_count"), body.get("eval_count"), calls=1),
            stop_reason=body.get("done_reason") or "",
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        """The maker's price for a model of the same name does not apply."""
        return {UNPRICED: 1}

    def pieces(self, event: Json) -> Iterator[Piece]:
        yield from pieces_at(None, _said(event), "content", "response", "thinking")

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"error": message})

    def emptied(self, event: Json) -> Json | None:
        return event | ({"message": {"role": "assistant", "content": ""}} if "message" in event else {"response": ""})

    def call_parts(self, event: Json) -> Iterator[Json]:
        return (call["function"] for call in _said(event).get("tool_calls") or ())


def _said(body: Json) -> Json:
    """`chat` answers in a message, and `generate` in the body itself."""
    return body.get("message") or body


class OllamaEmbeddings(Api):
    name = "ollama-embeddings"
    endpoint = re.compile(r"/api/embed(dings)?$")
    is_chat = False

    def accepts(self, body: Json) -> bool:
        return "model" in body and ("input" in body or "prompt" in body)

    def has_answer(self, body: Json) -> bool:
        return bool(body.get("embeddings") or body.get("embedding"))

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"error": message})

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        return ModelCall(self.model(request), usage=Usage(body.get("prompt_eval_count"), 0, calls=1))

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        return {UNPRICED: 1}
