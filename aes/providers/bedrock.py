"""Amazon Bedrock: Converse, and InvokeModel for the models whose own API aes does not read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers.api import Api, Service, json_reply, unfinished
from aes.providers.events import Json, Malformed, read_content
from aes.providers.openai_chat import OpenAIChat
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

BEDROCK = Service(
    hosts=r"bedrock-runtime(-fips)?\.[\w-]+\.amazonaws\.com",
    other_hosts=r".+\.amazonaws\.com",
    keys=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    settings=dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME"), "us-east-1"),
    sdk_module="botocore",
    sdk_needs=("AWS_DEFAULT_REGION",),
    sign_in_urls=r"https://(portal\.sso|oidc)\.[\w-]+\.amazonaws\.com/|http://169\.254\.(169\.254/latest|170\.2)/",
    offline={"AWS_EC2_METADATA_DISABLED": "true"},
)
_REGION = re.compile(r"https://[^/]*\.([a-z]{2}(?:-[a-z]+)+-\d)\.amazonaws\.com/")
_REFUSALS = ("guardrail_intervened", "content_filtered")
_EXCEPTIONS = {429: "ThrottlingException", 500: "InternalServerException", 503: "ServiceUnavailableException"}
_STREAM_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop")


class BedrockConverse(Api):
    name = "bedrock-converse"
    endpoint = re.compile(r"/model/(?P<model>.+)/converse(-stream)?$")
    services = (BEDROCK,)
    undecoded_paths = re.compile(
        r"/agentAliases/[^/]+/sessions/[^/]+/text$|^/flows/[^/]+/aliases/[^/]+$|^/retrieveAndGenerate(Stream)?$"
        r"|^/(runtimes|endpoints)/.+/invocations(-response-stream)?$|^/async-invoke$"
        r"|/model/.+/invoke(-with-\w+-stream)?$"
    )
    housekeeping_paths = re.compile(r"/model/.+/count-tokens$|^/guardrail(-checks)?/")
    screening_paths = re.compile(r"^/guardrail(-checks)?/")
    transient_errors = frozenset(
        (
            *("internalserverexception", "modelstreamerrorexception", "modeltimeoutexception"),
            *("throttlingexception", "serviceunavailableexception"),
        )
    )
    id_keys = frozenset(("toolUseId",))
    data_keys = frozenset(("input", "json"))
    cached_fields = ("toolConfig", "system", "messages")
    cache_markers = frozenset(("cachePoint",))

    def accepts(self, body: Json) -> bool:
        return True  # With a stored prompt, even the messages may be missing.

    def implied_needs(self, request: Request) -> dict[str, str]:
        found = _REGION.match(request.url)
        return {"AWS_DEFAULT_REGION": found[1]} if found else {}

    def signing_keys(self, headers: Mapping[str, str]) -> tuple[str, ...]:
        is_signed = headers.get("authorization", "").startswith("AWS4-")
        return ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if is_signed else ()

    def read_prompt(self, request: Request) -> Prompt:
        options = dict(request.body)
        system = [block["text"] for block in options.pop("system", None) or () if "text" in block]
        messages = self.read_messages(options.pop("messages", None) or [])
        config = dict(options.pop("toolConfig", None) or {})
        specs = [tool.get("toolSpec") or tool.get("systemTool") for tool in config.pop("tools", ())]
        tools = {
            spec["name"]: OfferedTool(spec.get("description") or "", (spec.get("inputSchema") or {}).get("json"))
            for spec in filter(None, specs)
        }
        sampling = options.pop("inferenceConfig", None) or {}
        return prompt_of(self.model(request), system, messages, tools, options | config | sampling)

    def wrote(self, message: Json) -> bool:
        content = message.get("content")
        return isinstance(content, list) and any("toolUse" in block or "toolResult" in block for block in content)

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        read = []
        for message in messages:
            blocks = message.get("content") or []
            results = [block["toolResult"] for block in blocks if "toolResult" in block and message["role"] == "user"]
            read += [PromptMessage("tool", _result(result), result.get("toolUseId") or "") for result in results]
            if len(results) < len(blocks):
                read.append(
                    PromptMessage(
                        message["role"],
                        _text(blocks),
                        tool_calls=_tool_calls(blocks),
                        attachments=attachments_of(blocks),
                    )
                )
        return read

    def with_results_in_order(self, body: Json) -> Json:
        messages = body["messages"]
        ordered = parts_in_call_order(messages, "content", _answered_call, self.read_messages(messages))
        return body | {"messages": ordered}

    def gather(self, request: Request, events: list[Json]) -> Json:
        body: Json = {}
        blocks: dict[int, _StreamedBlock] = defaultdict(_StreamedBlock)
        for event in events:
            if start := event.get("contentBlockStart"):
                blocks[start.get("contentBlockIndex", 0)].start(start.get("start") or {})
            elif delta := event.get("contentBlockDelta"):
                blocks[delta.get("contentBlockIndex", 0)].add(delta["delta"])
            elif event.get("error"):
                body["error"] = event["error"]
            else:
                body |= event.get("messageStop") or event.get("metadata") or {}
        message = {"content": [block.whole() for block in blocks.values()]}
        return body | {"output": {"message": message}, "cut": not body.get("stopReason")}

    def has_answer(self, body: Json) -> bool:
        blocks = body["output"]["message"]["content"]
        return isinstance(blocks, list) and bool(blocks or body.get("stopReason"))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        blocks = body["output"]["message"]["content"]
        thoughts = [block["reasoningContent"].get("reasoningText") for block in blocks if "reasoningContent" in block]
        calls = _tool_calls(blocks)
        stop = body.get("stopReason") or ""
        other_kinds = [key for block in blocks for key in block if key not in ("toolUse", "toolResult")]
        has_unknown_call = any(re.search(r"(?i)tool|call", kind) for kind in other_kinds)
        return ModelCall(
            model=self.model(request),
            text=_text(blocks),
            reasoning="\n\n".join(thought["text"] for thought in thoughts if thought),
            refusal=stop if stop in _REFUSALS else "",
            tool_calls=calls,
            usage=_usage(body.get("usage") or {}),
            stop_reason=stop,
            unread=has_unknown_call or (stop == "tool_use" and not calls),
            warning=unfinished(stop) if "malformed" in stop else "",
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        caches = (body.get("usage") or {}).get("cacheDetails") or ()
        blocks = body["output"]["message"]["content"]
        ran_tools = any(call.by_provider for call in _tool_calls(blocks))
        has_media = any(kind in block for block in blocks for kind in ("image", "audio", "video"))
        has_other_rates = (body.get("serviceTier") or {}).get("type") == "priority"
        return {
            "cache_write_1h_tokens": sum(cache["inputTokens"] for cache in caches if cache["ttl"] == "1h"),
            UNPRICED: ran_tools or has_media or has_other_rates or "guardrailConfig" in request.body,
        }

    def pieces(self, event: Json) -> Iterator[Piece]:
        change = event.get("contentBlockDelta") or {}
        delta = change.get("delta") or {}
        yield from pieces_at("answer", delta, "text")
        yield from pieces_at(change.get("contentBlockIndex"), delta.get("reasoningContent"), "text")
        yield from pieces_at(change.get("contentBlockIndex"), delta.get("toolUse"), "input")

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"message": message}, {"x-amzn-errortype": _EXCEPTIONS[status]})

    def emptied(self, event: Json) -> Json | None:
        if any(kind.startswith("contentBlock") for kind in event):
            return None
        if "output" in event:
            event["output"]["message"]["content"] = []
        if (ending := event.get("messageStop", event)).get("stopReason"):
            ending["stopReason"] = "end_turn"
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        blocks = [
            *event.get("output", {}).get("message", {}).get("content", ()),
            event.get("contentBlockStart", {}).get("start") or {},
            event.get("contentBlockDelta", {}).get("delta") or {},
        ]
        return (block["toolUse"] for block in blocks if "toolUse" in block)


def _text(blocks: list[Json]) -> str:
    return "".join(text_of((block.get("citationsContent") or {}).get("content") or [block]) for block in blocks)


def _result(result: Json) -> Any:
    content = result.get("content") or []
    return content[0]["json"] if len(content) == 1 and "json" in content[0] else result_of(content)


def _answered_call(block: Json) -> str:
    return (block.get("toolResult") or {}).get("toolUseId") or ""


def _tool_calls(blocks: list[Json]) -> tuple[ToolCall, ...]:
    results = {_answered_call(block): _result(block["toolResult"]) for block in blocks if "toolResult" in block}
    calls = []
    for use in [block["toolUse"] for block in blocks if "toolUse" in block]:
        call_id = use.get("toolUseId") or ""
        arguments = arguments_of(use.get("input"))
        if use.get("type") == "server_tool_use":
            calls.append(provider_call(use["name"], arguments, results.get(call_id), call_id))
        else:
            calls.append(ToolCall(use["name"], arguments, id=call_id))
    return tuple(calls)


def _usage(usage: Json) -> Usage:
    """Nova's InvokeModel spells the cache's counts with `Count`."""
    read = usage.get("cacheReadInputTokens") or usage.get("cacheReadInputTokenCount") or 0
    written = usage.get("cacheWriteInputTokens") or usage.get("cacheWriteInputTokenCount") or 0
    fresh = usage.get("inputTokens")
    return Usage(None if fresh is None else fresh + read + written, usage.get("outputTokens"), read, written, calls=1)


class _StreamedBlock:
    def __init__(self) -> None:
        self._block: Json = {}
        self._pieces: dict[str, list[Any]] = defaultdict(list)

    def start(self, block: Json) -> None:
        self._block |= block

    def add(self, delta: Json) -> None:
        for kind, piece in delta.items():
            self._pieces[kind].append(piece)

    def whole(self) -> Json:
        block = dict(self._block)
        for kind, pieces in self._pieces.items():
            if kind == "text":
                block[kind] = "".join(pieces)
            elif kind == "reasoningContent":
                block[kind] = {"reasoningText": {"text": text_of(pieces)}}
            elif kind == "toolUse":
                block[kind] = block.get(kind, {}) | {"input": "".join(piece["input"] for piece in pieces)}
            elif kind == "toolResult":
                block[kind] = block.get(kind, {}) | {"content": [part for piece in pieces for part in piece]}
            else:
                block[kind] = pieces
        return block


_CONVERSE = BedrockConverse()
_CHAT = OpenAIChat()
_COMPLETION_LISTS = ("results", "outputs", "generations")
_COMPLETION_TEXTS = ("generation", "outputText", "completion")
_COMPLETION_STOPS = ("stop_reason", "completionReason", "finish_reason")
_WITHOUT_WORDS = ("embedding", "embeddings", "images", "artifacts")
_METRICS = "amazon-bedrock-invocationMetrics"


class BedrockInvoke(Api):
    """The body is each model's own. Nova's is like Converse, many are like OpenAI's chat, and some complete text.

    Claude's is read by `anthropic_messages`. Any other stays unread.
    """

    name = "bedrock-invoke"
    endpoint = re.compile(r"/model/(?P<model>.+)/invoke(-with-response-stream)?$")
    id_keys = _CONVERSE.id_keys | _CHAT.id_keys
    cached_fields = ("toolConfig", "tools", "system", "messages", "prompt", "inputText")
    cache_markers = _CONVERSE.cache_markers

    def accepts(self, body: Json) -> bool:
        return True

    def read_prompt(self, request: Request) -> Prompt:
        if dialect := _dialect_of_request(request.body):
            return replace(dialect.read_prompt(request), model=self.model(request))
        options = dict(request.body)
        text = options.pop("prompt", None) or options.pop("inputText", None)
        messages = (PromptMessage("user", text),) if text else ()
        return Prompt(self.model(request), messages=messages, options=options)

    def with_results_in_order(self, body: Json) -> Json:
        dialect = _dialect_of_request(body)
        return dialect.with_results_in_order(body) if dialect else body

    def is_foreign(self, request: Request, reply: Reply) -> bool:
        try:
            content = read_content(reply)
        except Malformed:
            return False
        first = content[0] if content and isinstance(content, list) else content or {}
        keys = ("output", "choices", *_STREAM_EVENTS, *_COMPLETION_LISTS, *_COMPLETION_TEXTS, *_WITHOUT_WORDS)
        return not any(key in first for key in keys)

    def gather(self, request: Request, events: list[Json]) -> Json:
        metrics = {key: event[key] for event in events for key in (_METRICS, "error") if event.get(key)}
        if any(key in event for event in events for key in _STREAM_EVENTS):
            return _CONVERSE.gather(request, events)
        if any("choices" in event for event in events):
            return _CHAT.gather(request, events) | metrics
        completions = [_completion(event) for event in events]
        stop = next(filter(None, map(_completion_stop, completions)), "")
        text = "".join(map(_completion_text, completions))
        return {"generation": text, "stop_reason": stop, "cut": not stop} | metrics

    def error(self, body: Json) -> Any:
        return _CHAT.error(body)

    def has_answer(self, body: Json) -> bool:
        if dialect := _dialect_of_reply(body):
            return dialect.has_answer(body)
        completion = _completion(body)
        has_words = bool(_completion_stop(completion) or _completion_text(completion))
        return has_words or any(map(body.get, (*_WITHOUT_WORDS, "results")))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        completion = _completion(body)
        if dialect := _dialect_of_reply(body):
            call = dialect.read_answer(request, body)
        else:
            given = body.get("prompt_token_count", body.get("inputTextTokenCount"))
            output = completion.get("generation_token_count", completion.get("tokenCount"))
            usage = Usage(given, 0 if "embedding" in body else output, calls=1)
            call = ModelCall(text=_completion_text(completion), usage=usage, stop_reason=_completion_stop(completion))
        if metrics := body.get(_METRICS):
            call = replace(call, usage=Usage(metrics.get("inputTokenCount"), metrics.get("outputTokenCount"), calls=1))
        return replace(call, model=self.model(request))

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        dialect = _dialect_of_reply(body)
        return dialect.extra_charges(request, body) if dialect else {}

    def pieces(self, event: Json) -> Iterator[Piece]:
        yield from _CONVERSE.pieces(event)
        yield from _CHAT.pieces(event)
        yield from pieces_at("completion", _completion(event), *_COMPLETION_TEXTS, "text")

    def failure(self, status: int, message: str) -> Reply:
        return _CONVERSE.failure(status, message)

    def emptied(self, event: Json) -> Json | None:
        return (_CHAT if "choices" in event else _CONVERSE).emptied(event)

    def call_parts(self, event: Json) -> Iterator[Json]:
        return (_CHAT if "choices" in event else _CONVERSE).call_parts(event)


def _dialect_of_request(body: Json) -> Api | None:
    if not body.get("messages"):
        return None
    content = body["messages"][0].get("content")
    has_untyped_blocks = isinstance(content, list) and not any("type" in block for block in content)
    return _CONVERSE if has_untyped_blocks else _CHAT


def _dialect_of_reply(body: Json) -> Api | None:
    if "output" in body:
        return _CONVERSE
    choices = body.get("choices")
    return _CHAT if choices and "text" not in choices[0] else None


def _completion(body: Json) -> Json:
    """The part of a body that holds completed text. Some models list several."""
    return next((body[key][0] for key in (*_COMPLETION_LISTS, "choices") if body.get(key)), body)


def _completion_text(completion: Json) -> str:
    return next(filter(None, map(completion.get, (*_COMPLETION_TEXTS, "text"))), "")


def _completion_stop(completion: Json) -> str:
    return next(filter(None, map(completion.get, _COMPLETION_STOPS)), "")
