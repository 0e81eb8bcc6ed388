"""Gemini's generateContent, on Google AI and Vertex AI."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers.api import Api, Service, json_reply, unfinished
from aes.providers.events import Json
from aes.providers.prices import UNPRICED
from aes.providers.prompt import (
    OfferedTool,
    Prompt,
    PromptMessage,
    arguments_of,
    attachments_of,
    distinct_calls,
    parts_in_call_order,
    prompt_of,
    provider_call,
    text_of,
)
from aes.providers.strands import Piece, pieces_at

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
    sign_in_urls=r"https://(oauth2|sts)\.googleapis\.com/(v1/)?token$|https://iamcredentials\.googleapis\.com/"
    r"|http://(metadata\.google\.internal|169\.254\.169\.254)(/computeMetadata/|/?$)",
    offline={"NO_GCE_CHECK": "true"},
)
_ON_VERTEX = re.compile(r"/v1\w*/projects/([^/]+)/locations/[^/]+/(publishers|endpoints|interactions)\b")
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII")
_FAILED_CALL = re.compile(r"MALFORMED_|UNEXPECTED_TOOL_CALL|TOO_MANY_TOOL_CALLS")
_CALL_PARTS = ("functionCall", "toolCall")
_SOURCE_TOOLS = {"web": "google_search", "maps": "google_maps", "retrievedContext": "file_search"}
_STATUSES = {429: "RESOURCE_EXHAUSTED", 500: "INTERNAL", 503: "UNAVAILABLE"}
_GROUNDING = ("groundingMetadata", "urlContextMetadata")


class Gemini(Api):
    name = "gemini"
    endpoint = re.compile(
        r"/(?:models|tunedModels|endpoints)/(?P<model>[^/]+):(generateContent|streamGenerateContent)$"
    )
    services = (GOOGLE_AI, VERTEX)
    undecoded_paths = re.compile(
        r":((stream|batch)?[gG]enerate(Content|Text|Answer|Message)|rawPredict|streamRawPredict)$|BidiGenerateContent"
        r"|/reasoningEngines/[^/]+:(query|streamQuery)$"
    )
    housekeeping_paths = re.compile(
        r":(countTokens|computeTokens|cancel)$|/v1\w*/(.+/)?(cachedContents|fileSearchStores|corpora|auth_tokens)\b"
    )
    transient_errors = frozenset(("internal", "unavailable", "resource_exhausted", "deadline_exceeded"))
    data_keys = frozenset(("args", "response"))
    cached_fields = ("cachedContent", "cached_content", "systemInstruction", "system_instruction", "tools", "contents")

    def accepts(self, body: Json) -> bool:
        return "contents" in body

    def implied_needs(self, request: Request) -> dict[str, str]:
        found = _ON_VERTEX.search(request.url)
        return {"GOOGLE_CLOUD_PROJECT": found[1], "GOOGLE_APPLICATION_CREDENTIALS": ""} if found else {}

    def read_prompt(self, request: Request) -> Prompt:
        options = _fields(request.body)
        instruction = options.pop("systemInstruction", None) or {}
        system = [instruction] if isinstance(instruction, str) else [text_of([part]) for part in _parts(instruction)]
        messages = self.read_messages(_listed(options.pop("contents")))
        tools = {
            function["name"]: OfferedTool(
                function.get("description") or "",
                function.get("parametersJsonSchema") or _json_schema(function.get("parameters")),
            )
            for tool in _listed(options.pop("tools", None))
            for function in map(_fields, _fields(tool).get("functionDeclarations") or ())
        }
        options |= _fields(options.pop("generationConfig", None) or {})
        return prompt_of(self.model(request), system, messages, tools, options)

    def wrote(self, message: Json) -> bool:
        return "parts" in message

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        read = []
        for content in messages:
            parts = _parts(content)
            results = [part["functionResponse"] for part in parts if part.get("functionResponse")]
            for result in results:
                read.append(PromptMessage("tool", result.get("response"), result.get("id") or "", result["name"]))
            if len(results) < len(parts):
                role = "assistant" if content.get("role") == "model" else "user"
                read.append(
                    PromptMessage(
                        role, text_of(parts), tool_calls=tuple(_tool_calls(parts)), attachments=attachments_of(parts)
                    )
                )
        return read

    def with_results_in_order(self, body: Json) -> Json:
        contents = body["contents"]
        return body | {"contents": parts_in_call_order(contents, "parts", _answered_call, self.read_messages(contents))}

    def gather(self, request: Request, events: list[Json]) -> Json:
        body: Json = {}
        candidates: dict[int, Json] = {}
        for event in events:
            body |= event
            for piece in event.get("candidates") or ():
                candidate = candidates.setdefault(piece.get("index") or 0, {"content": {"parts": []}})
                candidate["content"]["parts"] += _parts(piece.get("content"))
                candidate["finishReason"] = _stop(piece) or _stop(candidate)
                for key in _GROUNDING:
                    candidate[key] = candidate.get(key, {}) | (piece.get(key) or {})
        ended = bool(candidates) and all(map(_stop, candidates.values()))
        gathered = [candidates[index] for index in sorted(candidates)]
        return body | {"candidates": gathered, "cut": not (ended or _block_reason(body))}

    def has_answer(self, body: Json) -> bool:
        candidates = body.get("candidates") or []
        answered = [_stop(candidate) or _parts(candidate.get("content")) for candidate in candidates]
        return bool(_block_reason(body)) or (bool(answered) and all(answered))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        candidates = body.get("candidates") or [{}]
        parts = _parts(candidates[0].get("content"))
        stop = _stop(candidates[0])
        every_part = [part for candidate in candidates for part in _parts(candidate.get("content"))]
        return ModelCall(
            model=body.get("modelVersion") or self.model(request),
            text=text_of([part for part in parts if not part.get("thought")]),
            reasoning=text_of([part for part in parts if part.get("thought")]),
            refusal=str(_block_reason(body) or (stop if _BLOCKED.search(stop) else "")),
            tool_calls=distinct_calls(map(_candidate_calls, candidates)),
            usage=_usage(body.get("usageMetadata") or {}),
            stop_reason=stop,
            unread=any(map(_is_unknown_call, every_part)),
            warning=unfinished(stop) if _FAILED_CALL.match(stop) else "",
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        usage = body.get("usageMetadata") or {}
        candidates = body.get("candidates") or []
        ran = [call for candidate in candidates for call in _candidate_calls(candidate) if call.by_provider]
        searches = [call for call in ran if call.name == "google_search"]
        # Before Gemini 3 a search is billed once for each prompt, and since then for each query.
        by_prompt = re.search(r"gemini-[12]\b", str(body.get("modelVersion") or self.model(request)))
        queries = sum(len(call.arguments.get("queries") or [""]) for call in searches)
        written = {kind: _tokens_of(usage.get("candidatesTokensDetails"), kind) for kind in ("AUDIO", "IMAGE")}
        has_media = any("inlineData" in part for candidate in candidates for part in _parts(candidate.get("content")))
        uncounted_media = has_media and not any(written.values())
        return {
            "input_audio_tokens": _tokens_of(usage.get("promptTokensDetails"), "AUDIO"),
            "output_audio_tokens": written["AUDIO"],
            "output_image_tokens": written["IMAGE"],
            "web_searches": min(queries, 1) if by_prompt else queries,
            UNPRICED: uncounted_media or any(call.name == "google_maps" for call in ran),
        }

    def pieces(self, event: Json) -> Iterator[Piece]:
        for candidate in event.get("candidates") or ():
            for part in _listed((candidate.get("content") or {}).get("parts")):
                yield from pieces_at((candidate.get("index") or 0, bool(part.get("thought"))), part, "text")

    def failure(self, status: int, message: str) -> Reply:
        return google_failure(status, message)

    def emptied(self, event: Json) -> Json | None:
        for candidate in event.get("candidates") or ():
            candidate["content"] = {"role": "model"}
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        for candidate in event.get("candidates") or ():
            yield from (part["functionCall"] for part in _parts(candidate.get("content")) if "functionCall" in part)


def google_failure(status: int, message: str) -> Reply:
    return json_reply(status, {"error": {"code": status, "message": message, "status": _STATUSES[status]}})


def _fields(message: Json) -> Json:
    """The API takes a field's name in either spelling."""
    return {to_camel(name) if "_" in name else name: value for name, value in message.items()}


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _parts(content: Json | None) -> list[Json]:
    return [_fields(part) for part in _listed((content or {}).get("parts"))]


def _stop(candidate: Json) -> str:
    reason = str(candidate.get("finishReason") or "")
    return "" if reason == "FINISH_REASON_UNSPECIFIED" else reason


def _block_reason(body: Json) -> Any:
    return (body.get("promptFeedback") or {}).get("blockReason")


def _answered_call(part: Json) -> str:
    result = _fields(part).get("functionResponse") or {}
    return result.get("id") or result.get("name") or ""


def _json_schema(schema: Json | None) -> Json | None:
    """Gemini's own kind of schema spells types in capitals, allows null with a flag, and may quote its counts."""
    if schema is None:
        return None
    fields = _fields(schema)
    kind = str(fields.pop("type", "")).lower()
    if kind in ("string", "number", "integer", "boolean", "array", "object", "null"):
        fields["type"] = [kind, "null"] if fields.get("nullable") and kind != "null" else kind
    for name, value in fields.items():
        if name == "properties":
            fields[name] = {key: _json_schema(inner) for key, inner in value.items()}
        elif name == "items":
            fields[name] = _json_schema(value)
        elif name == "anyOf":
            fields[name] = [_json_schema(inner) for inner in value]
        elif name.endswith(("Items", "Length", "Properties")) and isinstance(value, str):
            fields[name] = int(value)
    return fields


def _is_unknown_call(part: Json) -> bool:
    """Arguments that are streamed by JSON path are not decoded."""
    if (call := part.get("functionCall")) is not None:
        return bool(call.get("partialArgs") or call.get("willContinue"))
    return any(key.endswith(("Call", "Use", "Action")) and key not in _CALL_PARTS for key in part)


def _tool_calls(parts: list[Json]) -> list[ToolCall]:
    calls = []
    code_results = iter([part["codeExecutionResult"] for part in parts if part.get("codeExecutionResult")])
    responses = {part["toolResponse"].get("id"): part["toolResponse"] for part in parts if part.get("toolResponse")}
    for part in parts:
        if (call := part.get("functionCall")) and not _is_unknown_call(part):
            calls.append(ToolCall(call["name"], arguments_of(call.get("args")), id=call.get("id") or ""))
        elif code := part.get("executableCode"):
            calls.append(provider_call("code_execution", code, next(code_results, None)))
        elif call := part.get("toolCall"):
            name = re.sub(r"^(google_search)_.*", r"\1", call["toolType"].lower())
            result = responses.get(call.get("id"), {}).get("response")
            calls.append(provider_call(name, call.get("args") or {}, result, call.get("id") or ""))
    return calls


def _candidate_calls(candidate: Json) -> list[ToolCall]:
    """Most tools that Google runs show only in an answer's sources."""
    calls = _tool_calls(_parts(candidate.get("content")))
    grounding = candidate.get("groundingMetadata") or {}
    pages = (candidate.get("urlContextMetadata") or {}).get("urlMetadata")
    queries = {"web": grounding.get("webSearchQueries"), "retrievedContext": grounding.get("retrievalQueries")}
    grounded = []
    for kind, tool in _SOURCE_TOOLS.items():
        sources = [chunk[kind] for chunk in grounding.get("groundingChunks") or () if kind in chunk]
        are_fetched_pages = kind == "web" and pages
        if queries.get(kind) or (sources and not are_fetched_pages):
            grounded.append(provider_call(tool, {"queries": queries.get(kind) or []}, sources or None))
    if pages:
        grounded.append(provider_call("url_context", {"urls": [page.get("retrievedUrl") for page in pages]}, pages))
    shown = {call.name for call in calls if call.by_provider}
    return [call for call in grounded if call.name not in shown] + calls


def _tokens_of(details: list[Json] | None, modality: str) -> int:
    return sum(entry.get("tokenCount") or 0 for entry in details or () if entry.get("modality") == modality)


def _usage(usage: Json) -> Usage:
    if "promptTokenCount" not in usage:
        return Usage(calls=1)
    thoughts = usage.get("thoughtsTokenCount") or 0  # The API leaves out any count that is zero.
    return Usage(
        input_tokens=usage["promptTokenCount"] + (usage.get("toolUsePromptTokenCount") or 0),
        output_tokens=(usage.get("candidatesTokenCount") or 0) + thoughts,
        cache_read_tokens=usage.get("cachedContentTokenCount") or 0,
        reasoning_tokens=thoughts,
        calls=1,
    )
