"""OpenAI's chat completions and embeddings, and the servers that copy them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

from aes.core.exchange import Request
from aes.core.text import JsonObject, as_text, without
from aes.core.transcript import Message, ModelCall, OfferedTools, ToolCall, Usage
from aes.providers.api import (
    UNPRICED,
    Api,
    Charges,
    Prompt,
    Service,
    StreamedPart,
    arguments_of,
    attachments_of,
    count_at,
    distinct_calls,
    filled,
    list_at,
    may_be_tool_call,
    object_at,
    objects_in,
    offered_tools,
    prompt_of,
    provider_call,
    result_of,
    text_at,
    text_of,
    usage_at,
    values_at,
)
from aes.providers.events import DONE

OPENAI = Service(
    hosts=r"(\w+\.)?api\.openai\.com",
    keys=("OPENAI_API_KEY",),
    base_url="https://api.openai.com/v1",
    base_url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    proxy_path="openai/v1",
    sign_in_urls=r"https://(mtls\.)?auth\.openai\.com/oauth/token$",
)
_MANAGED_IDENTITY = {"IDENTITY_ENDPOINT": "https://sign-in.invalid/token", "IDENTITY_HEADER": "replay"}
"""With these, azure-identity asks this address for a token, and neither the metadata server nor `az`."""
AZURE = Service(
    hosts=r".+\.openai\.azure\.com",
    keys=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_API_KEY"),
    settings=dict.fromkeys(("OPENAI_API_VERSION", "AZURE_OPENAI_API_VERSION", "AZURE_API_VERSION"), "2024-10-21"),
    addresses=dict.fromkeys(("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"), "https://replay.invalid") | _MANAGED_IDENTITY,
    sdk_module="azure.identity",
    sdk_needs=tuple(_MANAGED_IDENTITY),
    sign_in_urls=r"https://sign-in\.invalid/|https://login\.microsoftonline\.com/"
    r"|http://169\.254\.169\.254/metadata/identity/",
)
_COMPATIBLE = (
    Service(hosts=r"api\.groq\.com", keys=("GROQ_API_KEY",)),
    Service(hosts=r"(api|codestral)\.mistral\.ai", keys=("MISTRAL_API_KEY",)),
    Service(hosts=r"openrouter\.ai", keys=("OPENROUTER_API_KEY",)),
    Service(hosts=r"api\.deepseek\.com", keys=("DEEPSEEK_API_KEY",)),
    Service(hosts=r"api\.x\.ai", keys=("XAI_API_KEY",)),
    Service(hosts=r"api\.together\.(ai|xyz)", keys=("TOGETHER_API_KEY",)),
    Service(hosts=r"api\.fireworks\.ai", keys=("FIREWORKS_API_KEY",)),
    Service(hosts=r"api\.cerebras\.ai", keys=("CEREBRAS_API_KEY",)),
    Service(hosts=r"api\.perplexity\.ai", keys=("PERPLEXITY_API_KEY",)),
    Service(hosts=r"api\.cohere\.(ai|com)", keys=("CO_API_KEY", "COHERE_API_KEY")),
)
_FAILED_STOPS = ("error", "abort", "insufficient_system_resource", "network_error")
_SOURCES = ("search_results", "citations")
"""Where servers that search the web for every answer list what they found."""


_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class OpenAIApi(Api):
    """What requests to OpenAI's chat completions and responses have in common."""

    labels: ClassVar[JsonObject] = {
        "user": str,
        "safety_identifier": Annotated[str, Meta(max_length=128)],
        "metadata": Annotated[dict[_Key, _Value], Meta(max_length=16)],
    }
    billing_fields: tuple[str, ...] = ("service_tier", "prompt_cache_options", "prompt_cache_retention")
    accepts_null = True
    counted_headers = ("openai-beta",)


class OpenAIChat(OpenAIApi):
    name = "openai-chat"
    good_stops = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use")
    endpoint = re.compile(r"(/deployments/(?P<model>[^/]+))?/chat/completions$")
    services = (OPENAI, AZURE, *_COMPATIBLE)
    last_event = re.compile(r"data: ?\[DONE\]")
    cached_fields = (
        "reasoning_effort",
        "verbosity",
        "tools",
        "functions",
        "parallel_tool_calls",
        "response_format",
        "messages",
    )
    cache_markers = ("cache_control", "prompt_cache_breakpoint")
    defaults: ClassVar[JsonObject] = {
        "stream": False,
        "tool_choice": "auto",
        "tools.function.strict": False,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "service_tier": "auto",
    }
    billing_fields = (*OpenAIApi.billing_fields, "store", "prediction")
    streamed_texts = (
        r"choices\.\w+\.content(\.text)?",
        r"choices\.\w+\.reasoning",
        r"choices\.\w+\.reasoning_content",
        r"choices\.\w+\.refusal",
        r"choices\.\w+\.audio\.transcript",
        r"choices\.\w+\.(tool_calls|function_call)(\.function|\.custom)?\.(arguments|input)",
    )
    empty_answer: ClassVar[JsonObject] = {
        "choices.message": {"role": "assistant", "content": ""},
        "choices.delta": {"role": "assistant", "content": ""},
        "choices.finish_reason": "stop",
    }

    def accepts(self, body: JsonObject) -> bool:
        return isinstance(body.get("messages"), list)

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        return prompt_of(
            model=body.get("model", ""),
            messages=self.read_messages(body["messages"]),
            tools=chat_tools(body),
            options=without(body, "model", "messages", "tools", "functions"),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        return map(_read_message, messages)

    def answered_call(self, item: JsonObject) -> str:
        return str(item.get("tool_call_id") or text_at(item, "name", "tool_name")) if item["role"] == "tool" else ""

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        offered = chat_tools(request.body)
        body: JsonObject = {}
        choices: dict[int, _StreamedChoice] = defaultdict(_StreamedChoice)
        for event in events:
            if event.get("error"):
                body["error"] = event["error"]
            else:
                if model := event.get("model"):
                    body["model"] = model
                if usage := (event.get("x_groq") or event).get("usage") or event.get("usage"):
                    body["usage"] = usage
            for choice in event.get("choices") or ():
                choices[choice.get("index") or 0].add(choice, offered)
        for event in events[:1] + events[-3:]:
            body |= filled(event, *_SOURCES, "service_tier")
        body["choices"] = [choices[index].whole() for index in sorted(choices)]
        body["cut"] = not _has_ended(body, said_done=bool(events) and events[-1] is DONE)
        return body

    def error(self, body: JsonObject) -> Any:
        if body.get("error"):
            return body["error"]
        for choice in list_at(body, "choices"):
            if choice.get("error"):
                return choice["error"]
            if (stop := choice.get("finish_reason")) in _FAILED_STOPS:
                return {"type": stop, "message": f'the answer ended with the finish reason "{stop}"'}
        return None

    def has_answer(self, body: JsonObject) -> bool:
        return bool(body.get("choices")) and all(map(_is_answer, body["choices"]))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        choices = body.get("choices") or [{}]
        messages = [object_at(choice, "message") for choice in choices]
        stop = choices[0].get("finish_reason") or ""
        asked = distinct_calls([list(map(_tool_call, _calls(message))) for message in messages])
        if not all(call.name for call in asked):
            raise ValueError("a tool call has no name")
        lacks_its_calls = stop in ("tool_calls", "function_call") and not asked
        return ModelCall(
            model=body.get("model") or request.body.get("model", ""),
            text=_text(messages[0]),
            reasoning=_reasoning(messages[0]),
            refusal=messages[0].get("refusal") or (stop if stop == "content_filter" else ""),
            tool_calls=(*_provider_calls(body, messages[0]), *asked),
            usage=usage_at(body.get("usage"), "prompt_tokens", "completion_tokens"),
            stop_reason=stop,
            unread=lacks_its_calls or any(map(_has_unknown_call, messages)),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        message = body["choices"][0]["message"]
        audio_tokens = count_at(body, "usage.completion_tokens_details.audio_tokens")
        image_tokens = count_at(body, "usage.completion_tokens_details.image_tokens")
        # No server says how many searches it bills, and each has rates of its own.
        searched = "web_search_options" in request.body or _provider_calls(body, message)
        uncounted_media = (message.get("images") and not image_tokens) or (message.get("audio") and not audio_tokens)
        return {
            "input_audio_tokens": count_at(body, "usage.prompt_tokens_details.audio_tokens"),
            "output_audio_tokens": audio_tokens,
            "output_image_tokens": image_tokens,
            UNPRICED: bool(searched or uncounted_media),
        }


class OpenAIEmbeddings(Api):
    name = "openai-embeddings"
    endpoint = re.compile(r"(/deployments/(?P<model>[^/]+))?/embeddings$")
    is_chat = False

    def accepts(self, body: JsonObject) -> bool:
        return "model" in body and "input" in body

    def has_answer(self, body: JsonObject) -> bool:
        return bool(text_at(body, "data", "embeddings", "embedding"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        usage = object_at(body, "usage")
        tokens = Usage(usage.get("prompt_tokens", usage.get("total_tokens")), 0, calls=1)
        return ModelCall(body.get("model") or request.body["model"], usage=tokens)

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        return {}


def chat_tools(body: JsonObject) -> OfferedTools:
    """The tools that a request offers, in the present form and in the older `functions`."""
    return offered_tools(map(_inner, (*list_at(body, "tools"), *list_at(body, "functions"))))


def _inner(tool: JsonObject) -> JsonObject:
    """The part of a tool definition or a tool call that holds the name."""
    return tool.get("function") or tool.get("custom") or tool


def _calls(message: JsonObject) -> list[JsonObject]:
    return message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])


def _tool_call(call: JsonObject) -> ToolCall:
    inner = _inner(call)
    arguments = inner.get("input", "") if call.get("custom") else arguments_of(inner.get("arguments"))
    return ToolCall(inner.get("name") or "", arguments, id=call.get("id") or "")


def _read_message(message: JsonObject) -> Message:
    role = message["role"]
    content = message.get("content")
    if role in ("system", "developer"):
        return Message("system", text_of(content))
    if role in ("tool", "function"):
        return Message(
            "tool",
            result_of(content),
            message.get("tool_call_id") or "",
            message.get("name") or message.get("tool_name") or "",
        )
    calls = tuple(map(_tool_call, _calls(message)))
    attachments = attachments_of(content)
    if isinstance(images := message.get("images"), list):  # As Ollama has them.
        attachments += ("image",) * len(images)
    return Message(role, text_of(content), tool_calls=calls, attachments=attachments)


def _is_answer(choice: JsonObject) -> bool:
    message = choice.get("message")
    if not isinstance(message, dict):
        return choice.get("finish_reason") == "content_filter"
    return bool(choice.get("finish_reason") or text_at(message, "content", "refusal") or _calls(message))


def _has_ended(body: JsonObject, said_done: bool) -> bool:
    """Whether a stream's answer is complete.

    A few servers give no finish reason. `[DONE]` alone proves nothing, as gateways send it after a failure too.
    """
    if all(choice.get("finish_reason") for choice in body["choices"]):
        return bool(body["choices"])
    calls = [call for choice in body["choices"] for call in _calls(choice["message"]) if "function" in call]
    arguments_are_whole = not any(isinstance(_tool_call(call).arguments, str) for call in calls)
    return said_done and bool(body.get("usage")) and arguments_are_whole


def _content_parts(message: JsonObject) -> list[JsonObject]:
    return objects_in(message.get("content"))


def _has_unknown_call(message: JsonObject) -> bool:
    return bool(message.get("unknown_call")) or any(map(may_be_tool_call, _content_parts(message)))


def _text(message: JsonObject) -> str:
    return text_of(message.get("content")) or text_at(message, "audio.transcript")


def _reasoning(message: JsonObject) -> str:
    """The model's reasoning. OpenAI shows none, and other servers each have their own place for it."""
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        return as_text(reasoning)
    return "".join([text_of(part.get("thinking")) for part in _content_parts(message)])


def _provider_calls(body: JsonObject, message: JsonObject) -> list[ToolCall]:
    """The tools that the server ran. Groq lists them, and others show a search only by its sources."""
    # A stream gives each tool twice: as it starts, and with its output.
    ran = {tool.get("index", place): tool for place, tool in enumerate(list_at(message, "executed_tools"))}
    if ran:
        return [
            provider_call(tool.get("name") or tool["type"], arguments_of(tool.get("arguments")), tool.get("output"))
            for tool in ran.values()
        ]
    sources = values_at(list_at(message, "annotations"), "url_citation") or text_at(body, *_SOURCES)
    return [provider_call("web_search", {}, sources)] if sources else []


def _delta(choice: JsonObject) -> JsonObject:
    return (choice["delta"] if "delta" in choice else choice.get("message")) or {}


class _StreamedCall(Struct):
    """One tool call, put together from a stream's deltas."""

    custom: bool
    id: str = ""
    name: str = ""
    pieces: list[str] = []

    def is_followed_by(self, call_id: str, name: str, piece: str, offered: Collection[str]) -> bool:
        """Whether a delta starts another call. Some servers give all calls one index, or one id, or none."""
        if not (name and self.name):
            return False
        if call_id and self.id and call_id != self.id:
            return True
        if name != self.name:  # It may be the rest of a name that comes in pieces.
            return bool(self.pieces) or (self.name in offered and self.name + name not in offered)
        return piece.startswith("{") and bool(self.pieces) and isinstance(arguments_of("".join(self.pieces)), dict)

    def whole(self) -> JsonObject:
        kind, key = ("custom", "input") if self.custom else ("function", "arguments")
        return {"id": self.id, kind: {"name": self.name, key: "".join(self.pieces)}}


class _StreamedChoice(StreamedPart):
    """One choice, put together from a stream's deltas. `start` gets its finish reason and its error."""

    calls: list[_StreamedCall] = field(default_factory=list)
    open_calls: dict[int | None, _StreamedCall] = field(default_factory=dict)
    others: JsonObject = field(default_factory=dict)
    """The fields of its message that are neither text nor tool calls."""

    def add(self, choice: JsonObject, offered: Collection[str]) -> None:
        for key in ("finish_reason", "error"):
            if choice.get(key):
                self.start[key] = choice[key]
        delta = _delta(choice)
        if len(delta) == 1 and type(text := delta.get("content")) is str:  # Nearly every event of a stream.
            self.deltas["content"].append(text)
            return
        self.deltas["content"].append(_text(delta))
        self.deltas["reasoning"].append(_reasoning(delta))
        self.deltas["refusal"].append(delta.get("refusal") or "")
        for key in ("executed_tools", "annotations", "images"):
            if delta.get(key):
                self.others.setdefault(key, []).extend(delta[key])
        if delta.get("audio"):
            self.others["audio"] = {"transcript": ""}
        if _has_unknown_call(delta):
            self.others["unknown_call"] = True
        for part in _calls(delta):
            self._add_call(part, offered)

    def _add_call(self, part: JsonObject, offered: Collection[str]) -> None:
        inner = _inner(part)
        call_id = part.get("id") or ""
        name = inner.get("name") or ""
        piece = as_text(text_at(inner, "arguments", "input"))
        if not (call_id or name or piece):
            return
        call = self.open_calls.get(part.get("index"))
        if call is None or call.is_followed_by(call_id, name, piece, offered):
            call = self.open_calls[part.get("index")] = _StreamedCall(bool(part.get("custom")))
            self.calls.append(call)
        call.id = call.id or call_id
        if name != call.name:
            call.name += name
        if piece:
            call.pieces.append(piece)

    def whole(self) -> JsonObject:
        texts = {key: "".join(pieces) for key, pieces in self.deltas.items()}
        calls = [call.whole() for call in self.calls]
        return self.start | {"message": texts | self.others | {"tool_calls": calls}}
