"""Amazon Bedrock: Converse, and InvokeModel for the models whose own API aes does not read."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec.structs import replace

from aes.core.exchange import Reply, Request
from aes.core.text import JsonObject, without
from aes.core.transcript import Message, ModelCall, ToolCall, Usage
from aes.providers.api import (
    UNPRICED,
    Api,
    Charges,
    Prompt,
    Service,
    StreamedPart,
    agent_call,
    as_object,
    attachments_of,
    count_at,
    dig,
    filled,
    has_any,
    json_reply,
    list_at,
    object_at,
    offered_tools,
    prompt_of,
    provider_call,
    result_of,
    text_at,
    text_of,
    values_at,
)
from aes.providers.events import Malformed, read_content
from aes.providers.openai_chat import OpenAIChat

BEDROCK = Service(
    hosts=r"bedrock-runtime(-fips)?\.[\w-]+\.amazonaws\.com",
    other_hosts=r".+\.amazonaws\.com",
    keys=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    settings=dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME"), "us-east-1"),
    variables_in_url=r"^https://[^/]*\.(?P<AWS_DEFAULT_REGION>[a-z]{2}(-[a-z]+)+-\d)\.amazonaws\.com/",
    sdk_module="botocore",
    sdk_needs=("AWS_DEFAULT_REGION",),
    sign_in_urls=r"https://(portal\.sso|oidc)\.[\w-]+\.amazonaws\.com/|http://169\.254\.(169\.254/latest|170\.2)/",
    offline={"AWS_EC2_METADATA_DISABLED": "true"},
)
_REFUSALS = ("guardrail_intervened", "content_filtered")
_EXCEPTIONS = {429: "ThrottlingException", 500: "InternalServerException", 503: "ServiceUnavailableException"}
_STREAM_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop")


class _BedrockApi(Api):
    cache_markers = ("cachePoint",)
    labels: ClassVar[JsonObject] = {"requestMetadata": dict[str, str]}
    counted_headers = ("x-amzn-bedrock-guardrailidentifier", "x-amzn-bedrock-guardrailversion")
    streamed_answer = r"contentBlockDelta\.delta\.text"
    streamed_texts: tuple[str, ...] = (r".*\.delta\.reasoningContent\.text", r".*\.delta\.toolUse\.input")
    part_keys = ("contentBlockStart", "contentBlockDelta", "contentBlockStop")
    empty_answer: ClassVar[JsonObject] = {
        "output.message.content": [],
        "stopReason": "end_turn",
        "messageStop.stopReason": "end_turn",
        **OpenAIChat.empty_answer,  # For InvokeModel.
    }

    def accepts(self, body: JsonObject) -> bool:
        return True  # With a stored prompt, even the messages may be missing.

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"message": message}, {"x-amzn-errortype": _EXCEPTIONS[status]})


class BedrockConverse(_BedrockApi):
    name = "bedrock-converse"
    good_stops = ("end_turn", "stop_sequence", "tool_use")
    endpoint = re.compile(r"/model/(?P<model>.+)/converse(-stream)?$")
    services = (BEDROCK,)
    history_path = "messages.content"
    cached_fields = ("toolConfig", "system", "messages")

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        config = object_at(body, "toolConfig")
        specs = [text_at(tool, "toolSpec", "systemTool") for tool in config.get("tools", ())]
        rest = without(body, "system", "messages", "toolConfig", "inferenceConfig")
        return prompt_of(
            model=self.model(request),
            system=[block["text"] for block in list_at(body, "system") if "text" in block],
            messages=self.read_messages(list_at(body, "messages")),
            tools=offered_tools(filter(None, specs), "inputSchema.json"),
            options=rest | without(config, "tools") | object_at(body, "inferenceConfig"),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        for message in messages:
            blocks = list_at(message, "content")
            results = [block["toolResult"] for block in blocks if "toolResult" in block and message["role"] == "user"]
            for result in results:
                yield Message("tool", _result(result), result.get("toolUseId") or "")
            if len(results) < len(blocks):
                yield Message(
                    message["role"], _text(blocks), tool_calls=_tool_calls(blocks), attachments=attachments_of(blocks)
                )

    def answered_call(self, item: JsonObject) -> str:
        return dig(item, "toolResult.toolUseId") or ""

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        body: JsonObject = {}
        blocks: dict[int, StreamedPart] = defaultdict(StreamedPart)
        for event in events:
            if start := event.get("contentBlockStart"):
                blocks[start.get("contentBlockIndex", 0)].start |= object_at(start, "start")
            elif delta := event.get("contentBlockDelta"):
                for kind, piece in delta["delta"].items():
                    blocks[delta.get("contentBlockIndex", 0)].deltas[kind].append(piece)
            elif event.get("error"):
                body["error"] = event["error"]
            else:
                body |= text_at(event, "messageStop", "metadata") or {}
        message = {"content": list(map(_assembled, blocks.values()))}
        return body | {"output": {"message": message}, "cut": not body.get("stopReason")}

    def has_answer(self, body: JsonObject) -> bool:
        blocks = body["output"]["message"]["content"]
        return isinstance(blocks, list) and bool(blocks or body.get("stopReason"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        blocks = body["output"]["message"]["content"]
        thoughts = values_at(values_at(blocks, "reasoningContent"), "reasoningText")
        calls = _tool_calls(blocks)
        stop = body.get("stopReason") or ""
        other_kinds = [kind for block in blocks for kind in without(block, "toolUse", "toolResult")]
        has_unknown_call = any(re.search(r"(?i)tool|call", kind) for kind in other_kinds)
        return ModelCall(
            model=self.model(request),
            text=_text(blocks),
            reasoning="\n\n".join(thought["text"] for thought in thoughts),
            refusal=stop if stop in _REFUSALS else "",
            tool_calls=calls,
            usage=_usage(object_at(body, "usage")),
            stop_reason=stop,
            unread=has_unknown_call or (stop == "tool_use" and not calls),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        caches = dig(body, "usage.cacheDetails") or ()
        blocks = body["output"]["message"]["content"]
        ran_tools = any(call.by_provider for call in _tool_calls(blocks))
        has_media = any(has_any(block, "image", "audio", "video") for block in blocks)
        return {
            "cache_write_1h_tokens": sum(cache["inputTokens"] for cache in caches if cache["ttl"] == "1h"),
            UNPRICED: ran_tools or has_media or "guardrailConfig" in request.body,
        }


def _text(blocks: list[JsonObject]) -> str:
    return "".join(text_of(dig(block, "citationsContent.content") or [block]) for block in blocks)


def _result(result: JsonObject) -> Any:
    content = list_at(result, "content")
    return content[0]["json"] if len(content) == 1 and "json" in content[0] else result_of(content)


def _tool_calls(blocks: list[JsonObject]) -> tuple[ToolCall, ...]:
    return tuple(_tool_call(block["toolUse"], blocks) for block in blocks if "toolUse" in block)


def _tool_call(use: JsonObject, blocks: list[JsonObject]) -> ToolCall:
    call = agent_call(use["name"], use.get("input"), use.get("toolUseId"))
    if use.get("type") != "server_tool_use":
        return call
    results = [_result(block["toolResult"]) for block in blocks if dig(block, "toolResult.toolUseId") == call.id]
    return provider_call(call.name, call.arguments, results[-1] if results else None, call.id)


def _usage(usage: JsonObject) -> Usage:
    # Nova's InvokeModel spells the cache's counts with `Count`.
    read = count_at(usage, "cacheReadInputTokens", "cacheReadInputTokenCount")
    written = count_at(usage, "cacheWriteInputTokens", "cacheWriteInputTokenCount")
    fresh = usage.get("inputTokens")
    return Usage(None if fresh is None else fresh + read + written, usage.get("outputTokens"), read, written, calls=1)


def _assembled(streamed: StreamedPart) -> JsonObject:
    block = dict(streamed.start)
    for kind, pieces in streamed.deltas.items():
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
_COMPLETION_TEXTS = ("generation", "outputText", "completion", "text")
_COMPLETION_STOPS = ("stop_reason", "completionReason", "finish_reason")
_WITHOUT_WORDS = ("embedding", "embeddings", "images", "artifacts")
_METRICS = "amazon-bedrock-invocationMetrics"


class BedrockInvoke(_BedrockApi):
    """InvokeModel, whose body has each model's own form.

    Nova's is like Converse, many are like OpenAI's chat, and some complete text. Claude's is read by
    `anthropic_messages`. Any other stays unread.
    """

    name = "bedrock-invoke"
    good_stops = (*_CHAT.good_stops, "finish", "finished", "complete", "stop_criteria_met")
    endpoint = re.compile(r"/model/(?P<model>.+)/invoke(-with-response-stream)?$")
    cached_fields = ("toolConfig", "tools", "system", "messages", "prompt", "inputText")
    streamed_texts = (
        *_CONVERSE.streamed_texts,
        *_CHAT.streamed_texts,
        rf"(\w+\.)?({'|'.join(_COMPLETION_TEXTS)})",
    )

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        if dialect := _dialect_of_request(body):
            return replace(dialect.read_prompt(request, body), model=self.model(request))
        options = dict(body)
        text = options.pop("prompt", None) or options.pop("inputText", None)
        return Prompt(self.model(request), messages=(Message("user", text),) if text else (), options=options)

    def comparable(self, body: JsonObject) -> JsonObject:
        dialect = _dialect_of_request(body)
        return dialect.comparable(body) if dialect else body

    def is_other_api(self, request: Request, reply: Reply) -> bool:
        try:
            content = read_content(reply)
        except Malformed:
            return False
        first = as_object(content[0] if content and isinstance(content, list) else content)
        keys = ("output", "choices", *_STREAM_EVENTS, *_COMPLETION_LISTS, *_COMPLETION_TEXTS, *_WITHOUT_WORDS)
        return not has_any(without(first, "text"), *keys)  # Too many other forms have a `text`.

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        if any(has_any(event, *_STREAM_EVENTS) for event in events):
            return _CONVERSE.assemble(request, events)
        metrics = {key: event[key] for event in events for key in (_METRICS, "error") if event.get(key)}
        if any("choices" in event for event in events):
            return _CHAT.assemble(request, events) | metrics
        completions = list(map(_completion, events))
        stop = next(filter(None, (text_at(each, *_COMPLETION_STOPS) for each in completions)), "")
        text = "".join(text_at(each, *_COMPLETION_TEXTS) for each in completions)
        return {"generation": text, "stop_reason": stop, "cut": not stop} | metrics

    def error(self, body: JsonObject) -> Any:
        return _CHAT.error(body)

    def has_answer(self, body: JsonObject) -> bool:
        if dialect := _dialect_of_reply(body):
            return dialect.has_answer(body)
        words = text_at(_completion(body), *_COMPLETION_STOPS, *_COMPLETION_TEXTS)
        return bool(words or filled(body, *_WITHOUT_WORDS, "results"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        completion = _completion(body)
        if dialect := _dialect_of_reply(body):
            call = dialect.read_answer(request, body)
        else:
            given = body.get("prompt_token_count", body.get("inputTextTokenCount"))
            output = completion.get("generation_token_count", completion.get("tokenCount"))
            usage = Usage(given, 0 if "embedding" in body else output, calls=1)
            call = ModelCall(
                text=text_at(completion, *_COMPLETION_TEXTS),
                usage=usage,
                stop_reason=text_at(completion, *_COMPLETION_STOPS),
            )
        if metrics := body.get(_METRICS):
            call = replace(call, usage=Usage(metrics.get("inputTokenCount"), metrics.get("outputTokenCount"), calls=1))
        return replace(call, model=self.model(request))

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        dialect = _dialect_of_reply(body)
        return dialect.extra_charges(request, body) if dialect else {}


def _dialect_of_request(body: JsonObject) -> Api | None:
    if not body.get("messages"):
        return None
    content = body["messages"][0].get("content")
    has_untyped_blocks = isinstance(content, list) and not any("type" in block for block in content)
    return _CONVERSE if has_untyped_blocks else _CHAT


def _dialect_of_reply(body: JsonObject) -> Api | None:
    if "output" in body:
        return _CONVERSE
    choices = body.get("choices")
    return _CHAT if choices and "text" not in choices[0] else None


def _completion(body: JsonObject) -> JsonObject:
    """The part of a body that holds completed text. Some models list several."""
    listed = text_at(body, *_COMPLETION_LISTS, "choices")
    return listed[0] if listed else body
