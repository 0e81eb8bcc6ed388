"""Model calls whose answers aes does not decode: those of unknown APIs, and those for images, speech or ranking.

Only their errors and token counts are read, under the names that many APIs share.
"""

import re
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.fields import listed
from aes.core.text import JsonObject
from aes.core.transcript import ModelCall, Usage
from aes.providers.api import Api, as_object, filled, has_any, objects_in, text_at, with_total
from aes.providers.events import DONE, NO_ANSWER, Malformed, read_content

_MODEL_KEYS = ("model", "model_id", "modelId", "model_name", "modelName", "foundationModel")
_ROLES = ("system", "developer", "user", "assistant", "human", "model")
_CONVERSATION_PATH = re.compile(r"/v\d\w*/(conversations(/[^/]+(/restart)?)?|chat)$")
"""Mistral and Cohere run a model here. OpenAI only stores items, and so may any help desk."""
_ERROR_IN_WORDS = re.compile(
    r"(\d{3}:? )?(error|unauthorized|forbidden|not found|too many requests|rate limit exceeded|internal server error"
    r"|bad gateway|service unavailable|gateway time-?out|no healthy upstream)(:|[.!]?\s*$)|upstream connect error"
)
"""How a gateway that answers 200 in plain text says that it failed."""

_USAGE_PLACES = ("usage", "usageMetadata", "token_usage", "meta", "tokens", "billed_units", "response", "delta")
_INPUT_COUNTS = ("input_tokens", "prompt_tokens", "inputTokens", "promptTokenCount", "total_input_tokens")
_OUTPUT_COUNTS = ("output_tokens", "completion_tokens", "outputTokens", "candidatesTokenCount", "total_output_tokens")


def asks_a_model(path: str, body: Any) -> bool:
    """Whether a request's body looks like a question to a model."""
    body = as_object(body)
    names_model = bool(_models_named(body))
    is_conversation = any(str(message.get("role")).lower() in _ROLES for message in objects_in(body.get("messages")))
    has_input = is_conversation or bool(filled(body, "input", "inputs", "prompt", "contents", "inputText"))
    offers_tools = any(_are_tools(body.get(key)) for key in ("tools", "toolConfig", "functions"))
    if names_model and (has_input or offers_tools):
        return True
    says_something = has_input or bool(filled(body, "message", "messages"))
    sets_sampling = has_any(body, "max_tokens", "maxTokens", "max_new_tokens", "n_predict", "top_p", "inferenceConfig")
    if says_something and (offers_tools or sets_sampling):
        return True
    names_agent = has_any(body, "agent_id", "assistant_id", "agent")
    return bool(_CONVERSATION_PATH.search(path)) and (has_input or names_model or (names_agent and says_something))


def _models_named(body: JsonObject) -> list[str]:
    return [name for name in map(body.get, _MODEL_KEYS) if isinstance(name, str)]


def _are_tools(tools: Any) -> bool:
    """Whether these are tool definitions for a model, and not another service's field of the same name."""
    tools = as_object(tools).get("tools", tools)
    marks = ("function", "parameters", "input_schema", "parameter_definitions", "toolSpec", "functionDeclarations")
    return any(has_any(tool, *marks) or list(tool) == ["type"] for tool in objects_in(tools))


def read_events(reply: Reply) -> list[JsonObject]:
    """The JSON objects of a reply in any form. Raises `Malformed` only where it is evidently no answer."""
    try:
        content = read_content(reply)
    except Malformed:
        start = "".join(reply.text).lstrip("\ufeff \t\r\n")[:40].lower()
        is_empty = not (start or reply.base64 or reply.json)
        is_page = start.startswith("<") and ("html" in start or "html" in reply.headers.get("content-type", ""))
        if is_empty or is_page or start.startswith("{") or _ERROR_IN_WORDS.match(start):
            raise
        return []  # Plain text and audio are answers too.
    events = [event for event in listed(content) if event and event is not DONE]
    if not events:
        raise Malformed(NO_ANSWER)
    return events


def read_call(request_body: Any, events: list[JsonObject]) -> ModelCall:
    models = _models_named(as_object(request_body))
    return ModelCall(model=models[0] if models else "", usage=plain_usage(events), unread=True)


def error_in(events: list[JsonObject]) -> Any:
    for event in events:
        kind = str(text_at(event, "type", "object"))
        if error := text_at(event, "error", "last_error") or (kind.endswith("error") and event):
            return error
        says_it_failed = event.get("success") is False or event.get("status") in ("error", "failed")
        if says_it_failed or event.get("errors") or list(event) == ["detail"]:
            return event
    return None


def plain_usage(events: list[JsonObject]) -> Usage:
    """The last counts that the events report under names that many APIs share."""
    for event in reversed(events):
        if counts := _counts(event):
            given = next((counts[name] for name in _INPUT_COUNTS if name in counts), None)
            output = next((counts[name] for name in _OUTPUT_COUNTS if name in counts), None)
            if given is None and output is None:  # All that is known is a lower limit.
                given = counts["total_tokens"]
            total = text_at(counts, "total_tokens", "totalTokens", "totalTokenCount")
            return with_total(Usage(given, output, calls=1), total)
    return Usage(calls=1)


def _counts(holder: JsonObject) -> JsonObject | None:
    """The object, this or one inside it, that holds counts of tokens."""
    if has_any(holder, *_INPUT_COUNTS, *_OUTPUT_COUNTS, "total_tokens"):
        return holder
    inner = objects_in(list(map(holder.get, _USAGE_PLACES)))
    return next(filter(None, map(_counts, inner)), None)


class Media(Api):
    """Images, speech, ranking, and embeddings in other forms than OpenAI's. These models can call no tool."""

    name = "media"
    endpoint = re.compile(
        r"(/deployments/[^/]+)?/(images/(generations|edits|variations)|audio/(speech|transcriptions|translations))$"
        r"|(?<=/v\d)/(rerank|embed|ocr|videos)$"
        r"|/models/(?P<model>[^/]*(imagen|veo|embedding)[^/]*):(embedContent|batchEmbedContents|predict\w*)$"
    )
    is_chat = False

    def accepts(self, body: JsonObject) -> bool:
        """Whether the body has a media request's fields. Google's have `content`, `requests` or `instances`."""
        return isinstance(body.get("content"), dict) or has_any(body, "requests", "instances", "model", "prompt")

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """Whether the body is a multipart upload with a model, an image or a file."""
        return any(part.get("name") in ("model", "image", "file") for part in objects_in(body))

    def read_body(self, request: Request, reply: Reply) -> JsonObject:
        # A recording of silence has an empty transcription.
        is_silence = "/audio/trans" in request.url and not (reply.text or reply.layout)
        return {"events": [] if is_silence else read_events(reply)}

    def error(self, body: JsonObject) -> Any:
        return error_in(body["events"])

    def has_answer(self, body: JsonObject) -> bool:
        return True

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        return ModelCall(self.model(request), usage=plain_usage(body["events"]))
