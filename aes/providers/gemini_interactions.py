"""Gemini's Interactions API, whose conversations are lists of typed steps."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall, ToolCall, Usage
from aes.providers.api import Api, may_be_tool_call, unfinished
from aes.providers.events import Json
from aes.providers.gemini import google_failure
from aes.providers.prices import UNPRICED
from aes.providers.prompt import (
    OfferedTool,
    Prompt,
    PromptMessage,
    arguments_of,
    attachments_of,
    in_call_order,
    prompt_of,
    provider_call,
    result_of,
    text_of,
)
from aes.providers.strands import Piece, pieces_at

_ROLES = {"user_input": "user", "model_output": "assistant", "system_input": "system"}
_UNFINISHED = ("queued", "in_progress")
_PAUSED = ("requires_continuation", "budget_exceeded")
_ANSWERED = ("completed", "requires_action", "incomplete", "idle", *_PAUSED)


class GeminiInteractions(Api):
    name = "gemini-interactions"
    endpoint = re.compile(r"/interactions(/[^/:]+)?$")
    last_event = re.compile(r'"event_type": ?"interaction\.completed?"')
    id_keys = frozenset(("id", "call_id"))
    data_keys = frozenset(("arguments", "result"))
    credential_fields = ("tools", "environment", "webhook_config")
    cached_fields = ("system_instruction", "tools", "input")
    stored_history_fields = ("previous_interaction_id",)

    def accepts(self, body: Json) -> bool:
        """Help desks have `interactions` and agents too, but none that is called `deep-research-…`."""
        names_model = isinstance(body.get("model"), str) or bool(re.search(r"\w-\w+-", str(body.get("agent"))))
        return names_model and not body.keys().isdisjoint(("input", "previous_interaction_id"))

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """The answer to a background request arrives as the interaction is fetched."""
        is_googles = re.search(r"/v1(alpha|beta)1?(/projects/.+)?/interactions/[^/]+$|/interactions/v1_[^/]+$", path)
        return body is None and bool(is_googles)

    def read_prompt(self, request: Request) -> Prompt:
        options = dict(request.body)
        system = filter(None, [options.pop("system_instruction", None)])
        messages = self.read_messages(_steps(options.pop("input", None)))
        tools = {
            tool.get("name") or tool["type"]: OfferedTool(tool.get("description") or "", tool.get("parameters"))
            for tool in options.pop("tools", None) or ()
        }
        sampling = options.pop("generation_config", None) or {}
        model = options.pop("model", "")
        return prompt_of(model, system, messages, tools, options | sampling)

    def wrote(self, message: Json) -> bool:
        return message.get("type") in (*_ROLES, "function_result")

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        read = []
        for step in messages:
            kind = step.get("type") or ""
            if "role" in step:  # The API's first form had turns, each with a list of contents.
                role = "assistant" if step["role"] == "model" else step["role"]
                inner = self.read_messages(_steps(step.get("content")))
                read += [PromptMessage(role, each.content) if each.role == "user" else each for each in inner]
            elif kind in _ROLES:
                content = step.get("content")
                read.append(PromptMessage(_ROLES[kind], text_of(content), attachments=attachments_of(content)))
            elif kind == "text":
                read.append(PromptMessage("user", step["text"]))
            elif kind == "function_result":
                call_id = step.get("call_id") or ""
                read.append(PromptMessage("tool", result_of(step.get("result")), call_id, step.get("name") or ""))
            elif kind.endswith("_call"):
                read.append(PromptMessage("assistant", "", tool_calls=(_tool_call(step, messages),)))
        return read

    def with_results_in_order(self, body: Json) -> Json:
        if not isinstance(steps := body.get("input"), list):
            return body
        return body | {"input": in_call_order(steps, _answered_call, self.read_messages(steps))}

    def gather(self, request: Request, events: list[Json]) -> Json:
        body: Json = {}
        steps: dict[int, _StreamedStep] = defaultdict(_StreamedStep)
        for event in events:
            kind = event.get("event_type") or ""
            if event.get("error"):
                body["error"] = event["error"]
            elif "interaction" in event:
                body |= {key: value for key, value in event["interaction"].items() if value}
            elif kind == "interaction.status_update":
                body |= {key: event[key] for key in ("status", "usage") if event.get(key)}
            elif kind in ("step.start", "content.start"):
                steps[event["index"]].start(event.get("step") or event["content"])
            elif kind in ("step.delta", "content.delta"):
                steps[event["index"]].add(event["delta"])
        streamed = [step.whole() for step in steps.values()]
        return body | {"steps": streamed or _output(body), "cut": body.get("status") not in _ANSWERED}

    def error(self, body: Json) -> Any:
        if body.get("error"):
            return body["error"]
        errors = [*(body.get("errors") or ()), *[step["error"] for step in _output(body) if step.get("error")]]
        if body.get("status") in ("failed", "cancelled"):
            return errors[0] if errors else f'the interaction has the status "{body["status"]}"'
        return None

    def is_pending(self, request: Request, body: Json) -> bool:
        in_background = request.body is None or request.body.get("background")
        return bool(in_background) and body.get("status") in _UNFINISHED and "cut" not in body

    def has_answer(self, body: Json) -> bool:
        return body.get("status") in _ANSWERED and bool(_output(body) or body.get("usage"))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        steps = _output(body)
        said = [text_of(step.get("content") or [step]) for step in steps if step["type"] in ("model_output", "text")]
        thoughts = [text_of(step.get("summary")) for step in steps if step["type"] == "thought"]
        calls = tuple(_tool_call(step, steps) for step in steps if step["type"].endswith("_call"))
        unknown = [step for step in steps if not step["type"].endswith(("_call", "_result"))]
        status = body.get("status") or ""
        lacks_its_calls = status == "requires_action" and not calls
        # An agent of Google's runs tools that its steps need not show.
        is_agent = "agent" in body or "agent" in (request.body or {})
        return ModelCall(
            model=body.get("model") or self.model(request),
            text="".join(said),
            reasoning="\n\n".join(filter(None, thoughts)),
            tool_calls=calls,
            usage=_usage(body.get("usage") or {}),
            stop_reason=status,
            unread=is_agent or lacks_its_calls or any(map(may_be_tool_call, unknown)),
            warning=unfinished(status) if status in _PAUSED else "",
        )

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        usage = body.get("usage") or {}
        grounding = {entry["type"]: entry.get("count") or 0 for entry in usage.get("grounding_tool_count") or ()}
        searches = sum(step["type"] == "google_search_call" for step in _output(body))
        return {
            "input_audio_tokens": _tokens_of(usage.get("input_tokens_by_modality"), "audio"),
            "output_audio_tokens": _tokens_of(usage.get("output_tokens_by_modality"), "audio"),
            "output_image_tokens": _tokens_of(usage.get("output_tokens_by_modality"), "image"),
            "web_searches": grounding.pop("google_search", searches),
            UNPRICED: any(grounding.values()) or _tokens_of(usage.get("output_tokens_by_modality"), "video"),
        }

    def pieces(self, event: Json) -> Iterator[Piece]:
        delta = event.get("delta") or {}
        for part in (event.get("step") or {}).get("content") or ():
            yield from pieces_at("answer", part, "text")
        yield from pieces_at("answer", delta, "text")
        yield from pieces_at(event.get("index"), delta, "arguments")
        yield from pieces_at(event.get("index"), delta.get("content"), "text")

    def failure(self, status: int, message: str) -> Reply:
        return google_failure(status, message)

    def emptied(self, event: Json) -> Json | None:
        if "index" in event:
            return None
        interaction = event.get("interaction", event)
        interaction |= {key: [] for key in ("steps", "outputs") if key in interaction}
        if interaction.get("status") == "requires_action":
            interaction["status"] = "completed"
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        streamed = [event[key] for key in ("step", "content", "delta") if key in event]
        parts = [*_output(event.get("interaction", event)), *streamed]
        return (part for part in parts if part.get("type") in ("function_call", "arguments_delta"))


def _steps(given: Any) -> list[Json]:
    """An input is text, one step or a list of them."""
    if isinstance(given, str):
        return [{"type": "text", "text": given}]
    return [given] if isinstance(given, dict) else given or []


def _output(body: Json) -> list[Json]:
    """The steps since the last input: a fetched interaction repeats that input."""
    steps: list[Json] = body.get("steps") or body.get("outputs") or []
    inputs = [place for place, step in enumerate(steps) if step.get("type") == "user_input"]
    return steps[inputs[-1] + 1 :] if inputs else steps


def _answered_call(step: Json) -> str:
    return (step.get("call_id") or "") if step.get("type") == "function_result" else ""


def _tool_call(step: Json, steps: list[Json]) -> ToolCall:
    call_id = step.get("id") or ""
    arguments = arguments_of(step.get("arguments"))
    if step["type"] == "function_call":
        return ToolCall(step["name"], arguments, id=call_id)
    result = next((other.get("result") for other in steps if other.get("call_id") == call_id), None)
    return provider_call(step.get("name") or step["type"].removesuffix("_call"), arguments, result, call_id)


def _tokens_of(details: list[Json] | None, modality: str) -> int:
    return sum(entry.get("tokens") or 0 for entry in details or () if entry.get("modality") == modality)


def _usage(usage: Json) -> Usage:
    if "total_input_tokens" not in usage:
        return Usage(calls=1)
    thoughts = usage.get("total_thought_tokens") or 0
    return Usage(
        input_tokens=usage["total_input_tokens"] + (usage.get("total_tool_use_tokens") or 0),
        output_tokens=(usage.get("total_output_tokens") or 0) + thoughts,
        cache_read_tokens=usage.get("total_cached_tokens") or 0,
        reasoning_tokens=thoughts,
        calls=1,
    )


class _StreamedStep:
    def __init__(self) -> None:
        self._step: Json = {"type": "model_output"}
        self._pieces: dict[str, list[Any]] = defaultdict(list)

    def start(self, step: Json) -> None:
        self._step |= step

    def add(self, delta: Json) -> None:
        kind = delta.get("type") or ""
        if kind == "text":
            self._pieces["content"].append(delta)
        elif kind == "thought_summary":
            self._pieces["summary"].append(delta.get("content") or {})
        elif kind == "arguments_delta":
            self._pieces["arguments"].append(delta.get("arguments") or "")
        elif kind.endswith(("_call", "_result")):
            self._step |= delta

    def whole(self) -> Json:
        step = dict(self._step)
        for key, pieces in self._pieces.items():
            step[key] = "".join(pieces) if key == "arguments" else [*(step.get(key) or ()), *pieces]
        return step
