"""Gemini's generateContent, on Google AI and Vertex AI."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from pydantic.alias_generators import to_camel

from aes.core.exchange import Reply, Request
from aes.core.fields import listed
from aes.core.text import JsonObject, without
from aes.core.transcript import Message, ModelCall, OfferedTool, ToolCall, Usage
from aes.providers.api import (
    UNPRICED,
    Api,
    Charges,
    Prompt,
    Service,
    agent_call,
    attachments_of,
    blocks_of,
    count_at,
    dig,
    distinct_calls,
    json_reply,
    list_at,
    object_at,
    prompt_of,
    provider_call,
    text_at,
    text_of,
    values_at,
)

GOOGLE_AI = Service(hosts=r"generativelanguage\.googleapis\.com", keys=("GEMINI_API_KEY", "GOOGLE_API_KEY"))
VERTEX = Service(
    settings={
        "GOOGLE_GENAI_USE_VERTEXAI": "true",
        "GOOGLE_GENAI_USE_ENTERPRISE": "true",
        "GOOGLE_CLOUD_LOCATION": "global",
        "VERTEXAI_LOCATION": "global",
    },
    addresses={
        "GOOGLE_CLOUD_PROJECT": "replay",
        "VERTEXAI_PROJECT": "replay",
        "GOOGLE_APPLICATION_CREDENTIALS": str(Path(__file__).with_name("google_placeholder.json")),
    },
    variables_in_url=r"/v1\w*/projects/(?P<GOOGLE_CLOUD_PROJECT>[^/]+)/locations/[^/]+"
    r"/(publishers|endpoints|interactions)\b(?P<GOOGLE_APPLICATION_CREDENTIALS>)",
    sign_in_urls=r"https://(oauth2|sts)\.googleapis\.com/(v1/)?token$|https://iamcredentials\.googleapis\.com/"
    r"|http://(metadata\.google\.internal|169\.254\.169\.254)(/computeMetadata/|/?$)",
    offline={"NO_GCE_CHECK": "true"},
)
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII")
_BLOCK_REASON = "promptFeedback.blockReason"
_SOURCE_TOOLS = {"web": "google_search", "maps": "google_maps", "retrievedContext": "file_search"}
_STATUSES = {429: "RESOURCE_EXHAUSTED", 500: "INTERNAL", 503: "UNAVAILABLE"}


class GoogleApi(Api):
    """What Google's model APIs have in common."""

    def failure(self, status: int, message: str) -> Reply:
        return json_reply(status, {"error": {"code": status, "message": message, "status": _STATUSES[status]}})


class Gemini(GoogleApi):
    name = "gemini"
    good_stops = ("stop",)
    endpoint = re.compile(
        r"/(?:models|tunedModels|endpoints)/(?P<model>[^/]+):(generateContent|streamGenerateContent)$"
    )
    services = (GOOGLE_AI, VERTEX)
    history_path = "contents.parts"
    cached_fields = ("cachedContent", "cached_content", "systemInstruction", "system_instruction", "tools", "contents")
    defaults: ClassVar[JsonObject] = {
        "generationConfig.responseMimeType": "text/plain",
        "generationConfig.candidateCount": 1,
        "generationConfig.stopSequences": [],
        "generationConfig": {},
        "safetySettings": [],
        "tools": [],
    }
    labels: ClassVar[JsonObject] = {"labels": dict[str, str]}
    billing_fields = ("serviceTier", "store")
    streamed_texts = (r"candidates\.content\.parts\.text",)
    empty_answer: ClassVar[JsonObject] = {"candidates.content": {"role": "model"}}

    def accepts(self, body: JsonObject) -> bool:
        return "contents" in body

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        body = camel_keys(body)
        instruction = object_at(body, "systemInstruction")
        system = blocks_of(instruction) if isinstance(instruction, str) else _parts(instruction, "parts")
        tools = map(camel_keys, listed(list_at(body, "tools")))
        functions = [camel_keys(function) for tool in tools for function in list_at(tool, "functionDeclarations")]
        rest = without(body, "systemInstruction", "contents", "tools", "generationConfig")
        return prompt_of(
            model=self.model(request),
            system=[text_of([part]) for part in system],
            messages=self.read_messages(listed(body["contents"] or [])),
            tools={function["name"]: _offered_tool(function) for function in functions},
            options=rest | camel_keys(object_at(body, "generationConfig")),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        for content in messages:
            parts = _parts(content, "parts")
            results = values_at(parts, "functionResponse")
            for result in results:
                yield Message("tool", result.get("response"), result.get("id") or "", result["name"])
            if len(results) < len(parts):
                role = "assistant" if content.get("role") == "model" else "user"
                yield Message(
                    role, text_of(parts), tool_calls=tuple(_tool_calls(parts)), attachments=attachments_of(parts)
                )

    def answered_call(self, item: JsonObject) -> str:
        return str(text_at(camel_keys(item), "functionResponse.id", "functionResponse.name"))

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        body: JsonObject = {}
        candidates: dict[int, JsonObject] = {}
        for event in events:
            body |= event
            for piece in list_at(event, "candidates"):
                candidate = candidates.setdefault(piece.get("index") or 0, {"content": {"parts": []}})
                candidate["content"]["parts"] += _parts(piece)
                candidate["finishReason"] = _stop(piece) or _stop(candidate)
                for key in ("groundingMetadata", "urlContextMetadata"):
                    candidate[key] = candidate.get(key, {}) | object_at(piece, key)
        ended = bool(candidates) and all(map(_stop, candidates.values()))
        gathered = [candidates[index] for index in sorted(candidates)]
        return body | {"candidates": gathered, "cut": not (ended or dig(body, _BLOCK_REASON))}

    def has_answer(self, body: JsonObject) -> bool:
        answered = [_stop(candidate) or _parts(candidate) for candidate in list_at(body, "candidates")]
        return bool(dig(body, _BLOCK_REASON)) or (bool(answered) and all(answered))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        candidates = body.get("candidates") or [{}]
        parts = _parts(candidates[0])
        stop = _stop(candidates[0])
        refusal = dig(body, _BLOCK_REASON) or (stop if _BLOCKED.search(stop) else "")
        return ModelCall(
            model=body.get("modelVersion") or self.model(request),
            text=text_of([part for part in parts if not part.get("thought")]),
            reasoning=text_of([part for part in parts if part.get("thought")]),
            refusal=str(refusal),
            tool_calls=distinct_calls(map(_candidate_calls, candidates)),
            usage=google_usage(
                body.get("usageMetadata"),
                prompt="promptTokenCount",
                tool_use="toolUsePromptTokenCount",
                output="candidatesTokenCount",
                thoughts="thoughtsTokenCount",
                cached="cachedContentTokenCount",
            ),
            stop_reason=stop or str(refusal),
            unread=any(map(_is_unknown_call, _every_part(body))),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        ran = [call for each in list_at(body, "candidates") for call in _candidate_calls(each) if call.by_provider]
        # Before Gemini 3 a search is billed once for each prompt, and since then for each query.
        by_prompt = re.search(r"gemini-[12]\b", str(body.get("modelVersion") or self.model(request)))
        queries = sum(len(call.arguments.get("queries") or [""]) for call in ran if call.name == "google_search")
        audio_tokens = tokens_of(dig(body, "usageMetadata.candidatesTokensDetails"), "audio")
        image_tokens = tokens_of(dig(body, "usageMetadata.candidatesTokensDetails"), "image")
        has_media = any("inlineData" in part for part in _every_part(body))
        uncounted_media = has_media and not (audio_tokens or image_tokens)
        return {
            "input_audio_tokens": tokens_of(dig(body, "usageMetadata.promptTokensDetails"), "audio"),
            "output_audio_tokens": audio_tokens,
            "output_image_tokens": image_tokens,
            "web_searches": min(queries, 1) if by_prompt else queries,
            UNPRICED: uncounted_media or any(call.name == "google_maps" for call in ran),
        }


def camel_keys(message: JsonObject) -> JsonObject:
    """The object with its keys in camel case. Protobuf's JSON may also spell them in snake case."""
    return {to_camel(name) if "_" in name else name: value for name, value in message.items()}


def _parts(holder: JsonObject, path: str = "content.parts") -> list[JsonObject]:
    """The parts of a candidate answer, or those at another path."""
    return list(map(camel_keys, listed(dig(holder, path) or [])))


def _every_part(body: JsonObject) -> list[JsonObject]:
    """The parts of all the answers in a body or an event."""
    return [part for candidate in list_at(body, "candidates") for part in _parts(candidate)]


def _stop(candidate: JsonObject) -> str:
    reason = str(candidate.get("finishReason") or "")
    return "" if reason == "FINISH_REASON_UNSPECIFIED" else reason


def _offered_tool(function: JsonObject) -> OfferedTool:
    schema = function.get("parametersJsonSchema") or _json_schema(function.get("parameters"))
    return OfferedTool(function.get("description") or "", schema)


def _json_schema(schema: JsonObject | None) -> JsonObject | None:
    """Convert Gemini's own schema, which has types in capitals, a flag for null and quoted counts, to JSON Schema."""
    if schema is None:
        return None
    fields = camel_keys(schema)
    kind = str(fields.pop("type", "")).lower()
    if kind in ("string", "number", "integer", "boolean", "array", "object", "null"):
        fields["type"] = [kind, "null"] if fields.get("nullable") and kind != "null" else kind
    for name, value in fields.items():
        if name == "properties":
            fields[name] = {key: _json_schema(inner) for key, inner in value.items()}
        elif name == "items":
            fields[name] = _json_schema(value)
        elif name == "anyOf":
            fields[name] = list(map(_json_schema, value))
        elif name.endswith(("Items", "Length", "Properties")) and isinstance(value, str):
            fields[name] = int(value)
    return fields


def _is_unknown_call(part: JsonObject) -> bool:
    """Whether a part may be a call that is not decoded, such as one whose arguments are streamed by JSON path."""
    if (call := part.get("functionCall")) is not None:
        return bool(call.get("partialArgs") or call.get("willContinue"))
    return any(key.endswith(("Call", "Use", "Action")) and key not in ("functionCall", "toolCall") for key in part)


def _tool_calls(parts: list[JsonObject]) -> Iterator[ToolCall]:
    code_results = iter(values_at(parts, "codeExecutionResult"))
    responses = {response.get("id"): response for response in values_at(parts, "toolResponse")}
    for part in parts:
        if (call := part.get("functionCall")) and not _is_unknown_call(part):
            yield agent_call(call["name"], call.get("args"), call.get("id"))
        elif code := part.get("executableCode"):
            yield provider_call("code_execution", code, next(code_results, None))
        elif call := part.get("toolCall"):
            name = re.sub(r"^(google_search)_.*", r"\1", call["toolType"].lower())
            result = responses.get(call.get("id"), {}).get("response")
            yield provider_call(name, object_at(call, "args"), result, call.get("id"))


def _candidate_calls(candidate: JsonObject) -> list[ToolCall]:
    """All tool calls of an answer. Most tools that Google runs show only in its sources."""
    calls = list(_tool_calls(_parts(candidate)))
    grounding = object_at(candidate, "groundingMetadata")
    pages = dig(candidate, "urlContextMetadata.urlMetadata")
    queries = {"web": grounding.get("webSearchQueries"), "retrievedContext": grounding.get("retrievalQueries")}
    grounded = []
    for kind, tool in _SOURCE_TOOLS.items():
        sources = [chunk[kind] for chunk in list_at(grounding, "groundingChunks") if kind in chunk]
        are_fetched_pages = kind == "web" and pages
        if queries.get(kind) or (sources and not are_fetched_pages):
            grounded.append(provider_call(tool, {"queries": list_at(queries, kind)}, sources or None))
    if pages:
        grounded.append(provider_call("url_context", {"urls": [page.get("retrievedUrl") for page in pages]}, pages))
    shown = {call.name for call in calls if call.by_provider}
    return [call for call in grounded if call.name not in shown] + calls


def tokens_of(entries: list[JsonObject] | None, modality: str) -> int:
    """The tokens of one modality, from a list of counts. Google's APIs differ in how they spell it."""
    own = [entry for entry in entries or () if str(entry.get("modality")).lower() == modality]
    return sum(count_at(entry, "tokenCount", "tokens") for entry in own)


def google_usage(
    usage: JsonObject | None, *, prompt: str, tool_use: str, output: str, thoughts: str, cached: str
) -> Usage:
    """Read token counts by the names that an API gives them. Google counts tool use and thoughts apart."""
    if not usage or prompt not in usage:
        return Usage(calls=1)
    return Usage(
        input_tokens=usage[prompt] + count_at(usage, tool_use),
        output_tokens=count_at(usage, output) + count_at(usage, thoughts),
        cache_read_tokens=count_at(usage, cached),
        reasoning_tokens=count_at(usage, thoughts),
        calls=1,
    )
