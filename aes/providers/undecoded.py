"""Model calls whose answers aes does not decode: those of unknown APIs, and those for images, speech or ranking.

Only their errors and token counts are read, under the names that many APIs share.
"""

import re
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, Usage
from aes.providers.api import UNPRICED, Api, text_at
from aes.providers.events import DONE, NO_ANSWER, Json, Malformed, read_content

_MODEL_KEYS = ("model", "model_id", "modelId", "model_name", "modelName", "foundationModel")
_AGENT_KEYS = ("agent_id", "assistant_id", "agent")
_INPUT_KEYS = ("input", "inputs", "prompt", "contents", "inputText")
_TOOL_KEYS = ("tools", "toolConfig", "functions")
_SAMPLING_KEYS = ("max_tokens", "maxTokens", "max_new_tokens", "n_predict", "top_p", "inferenceConfig")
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
    if not isinstance(body, dict):
        return False
    names_model = any(isinstance(body.get(key), str) for key in _MODEL_KEYS)
    has_input = any(body.get(key) for key in _INPUT_KEYS) or _is_conversation(body.get("messages"))
    offers_tools = any(_are_tools(body.get(key)) for key in _TOOL_KEYS)
    if names_model and (has_input or offers_tools):
        return True
    says_something = has_input or bool(body.get("message") or body.get("messages"))
    sets_sampling = not body.keys().isdisjoint(_SAMPLING_KEYS)
    if says_something and (offers_tools or sets_sampling):
        return True
    names_agent = not body.keys().isdisjoint(_AGENT_KEYS)
    return bool(_CONVERSATION_PATH.search(path)) and (has_input or names_model or (names_agent and says_something))


def _is_conversation(messages: Any) -> bool:
    return isinstance(messages, list) and any(
        isinstance(message, dict) and str(message.get("role")).lower() in _ROLES for message in messages
    )


def _are_tools(tools: Any) -> bool:
    """Whether these are tool definitions for a model, and not another service's field of the same name."""
    if isinstance(tools, dict):
        tools = tools.get("tools")
    marks = ("function", "parameters", "input_schema", "parameter_definitions", "toolSpec", "functionDeclarations")
    return isinstance(tools, list) and any(
        isinstance(tool, dict) and (not tool.keys().isdisjoint(marks) or tool.keys() == {"type"}) for tool in tools
    )


def read_events(reply: Reply) -> list[Json]:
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
    events = [event for event in (content if isinstance(content, list) else [content]) if event and event is not DONE]
    if not events:
        raise Malformed(NO_ANSWER)
    return events


def read_call(request_body: Any, events: list[Json]) -> ModelCall:
    body = request_body if isinstance(request_body, dict) else {}
    model = next((body[key] for key in _MODEL_KEYS if isinstance(body.get(key), str)), "")
    return ModelCall(model=model, usage=plain_usage(events), unread=True)


def error_in(events: list[Json]) -> Any:
    for event in events:
        kind = str(text_at(event, "type", "object"))
        if error := text_at(event, "error", "last_error") or (kind.endswith("error") and event):
            return error
        says_it_failed = event.get("success") is False or event.get("status") in ("error", "failed")
        if says_it_failed or event.get("errors") or list(event) == ["detail"]:
            return event
    return None


def plain_usage(events: list[Json]) -> Usage:
    """The last counts that the events report under names that many APIs share."""
    for event in reversed(events):
        if counts := _counts(event):
            given = next((counts[name] for name in _INPUT_COUNTS if name in counts), None)
            output = next((counts[name] for name in _OUTPUT_COUNTS if name in counts), None)
            if given is None and output is None:  # All that is known is a lower limit.
                given = counts["total_tokens"]
            return Usage(given, output, calls=1)
    return Usage(calls=1)


def _counts(holder: Json) -> Json | None:
    if not holder.keys().isdisjoint((*_INPUT_COUNTS, *_OUTPUT_COUNTS, "total_tokens")):
        return holder
    inner = (holder[place] for place in _USAGE_PLACES if isinstance(holder.get(place), dict))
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

    def accepts(self, body: Json) -> bool:
        is_googles = isinstance(body.get("content"), dict) or "requests" in body or "instances" in body
        return is_googles or "model" in body or "prompt" in body

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """An upload is a list of parts."""
        parts = body if isinstance(body, list) else []
        return any(isinstance(part, dict) and part.get("name") in ("model", "image", "file") for part in parts)

    def read_body(self, request: Request, reply: Reply) -> Json:
        # A recording of silence has an empty transcription.
        is_silence = "/audio/trans" in request.url and not (reply.text or reply.layout)
        return {"events": [] if is_silence else read_events(reply)}

    def error(self, body: Json) -> Any:
        return error_in(body["events"])

    def has_answer(self, body: Json) -> bool:
        return True

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        return ModelCall(self.model(request), usage=plain_usage(body["events"]))

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        return {UNPRICED: 1}
