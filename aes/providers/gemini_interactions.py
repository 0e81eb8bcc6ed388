"""Gemini's Interactions API, whose conversations are lists of typed steps."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

from aes.core.exchange import Request
from aes.core.text import JsonObject, without
from aes.core.transcript import Message, ModelCall, ToolCall
from aes.providers.api import (
    UNPRICED,
    Charges,
    Prompt,
    StreamedPart,
    agent_call,
    arguments_of,
    attachments_of,
    blocks_of,
    filled,
    has_any,
    list_at,
    may_be_tool_call,
    object_at,
    offered_tools,
    prompt_of,
    provider_call,
    result_of,
    text_at,
    text_of,
    values_at,
    with_type,
)
from aes.providers.gemini import GoogleApi, google_usage, tokens_of

_ROLES = {"user_input": "user", "model_output": "assistant", "system_input": "system"}
_UNFINISHED = ("queued", "in_progress")
_ANSWERED = ("completed", "requires_action", "incomplete", "idle", "requires_continuation", "budget_exceeded")


class GeminiInteractions(GoogleApi):
    name = "gemini-interactions"
    good_stops = ("completed", "requires_action", "idle")
    endpoint = re.compile(r"/interactions(/[^/:]+)?$")
    last_event = re.compile(r'"event_type": ?"interaction\.completed?"')
    history_path = "input"
    cached_fields = ("system_instruction", "tools", "input")
    stored_history_fields = ("previous_interaction_id",)
    streamed_answer = r"(step\.content|delta)\.text"
    streamed_texts = (r"delta\.arguments", r"delta\.content\.text")
    part_keys = ("index",)
    empty_answer: ClassVar[JsonObject] = {
        **{path: [] for path in ("steps", "outputs", "interaction.steps", "interaction.outputs")},
        **dict.fromkeys(("status", "interaction.status"), "completed"),
    }

    def accepts(self, body: JsonObject) -> bool:
        """Whether the body names a model, or an agent such as `deep-research-…`. Help desks have `interactions` too."""
        names_model = isinstance(body.get("model"), str) or bool(re.search(r"\w-\w+-", str(body.get("agent"))))
        return names_model and has_any(body, "input", "previous_interaction_id")

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """Whether the request fetches an interaction, which is how the answer to a background request arrives."""
        is_googles = re.search(r"/v1(alpha|beta)1?(/projects/.+)?/interactions/[^/]+$|/interactions/v1_[^/]+$", path)
        return body is None and bool(is_googles)

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        rest = without(body, "model", "system_instruction", "input", "tools", "generation_config")
        return prompt_of(
            model=body.get("model", ""),
            system=filter(None, [body.get("system_instruction")]),
            messages=self.read_messages(blocks_of(body.get("input"))),
            tools=offered_tools(body.get("tools")),
            options=rest | object_at(body, "generation_config"),
        )

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        for step in messages:
            kind = step.get("type") or ""
            content = step.get("content")
            if "role" in step:  # The API's first form had turns, each with a list of contents.
                role = "assistant" if step["role"] == "model" else step["role"]
                for inner in self.read_messages(blocks_of(content)):
                    yield Message(role, inner.content) if inner.role == "user" else inner
            elif kind in _ROLES:
                yield Message(_ROLES[kind], text_of(content), attachments=attachments_of(content))
            elif kind == "text":
                yield Message("user", step["text"])
            elif kind == "function_result":
                yield Message("tool", result_of(step.get("result")), self.answered_call(step), step.get("name") or "")
            elif kind.endswith("_call"):
                yield Message("assistant", tool_calls=(_tool_call(step, messages),))

    def answered_call(self, item: JsonObject) -> str:
        return (item.get("call_id") or "") if item.get("type") == "function_result" else ""

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        body: JsonObject = {}
        steps: dict[int, StreamedPart] = defaultdict(StreamedPart)
        for event in events:
            kind = event.get("event_type") or ""
            if event.get("error"):
                body["error"] = event["error"]
            elif "interaction" in event:
                body |= filled(event["interaction"])
            elif kind == "interaction.status_update":
                body |= filled(event, "status", "usage")
            elif kind in ("step.start", "content.start"):
                steps[event["index"]].start |= event.get("step") or event["content"]
            elif kind in ("step.delta", "content.delta"):
                steps[event["index"]].deltas[event["delta"].get("type") or ""].append(event["delta"])
        streamed = list(map(_assembled, steps.values()))
        return body | {"steps": streamed or _output(body), "cut": body.get("status") not in _ANSWERED}

    def error(self, body: JsonObject) -> Any:
        if body.get("error") or body.get("status") not in ("failed", "cancelled"):
            return body.get("error")
        errors = [*list_at(body, "errors"), *values_at(_output(body), "error")]
        return errors[0] if errors else f'the interaction has the status "{body["status"]}"'

    def is_pending(self, request: Request, body: JsonObject) -> bool:
        in_background = request.body is None or request.body.get("background")
        return bool(in_background) and body.get("status") in _UNFINISHED and "cut" not in body

    def has_answer(self, body: JsonObject) -> bool:
        return body.get("status") in _ANSWERED and bool(_output(body) or body.get("usage"))

    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        steps = _output(body)
        said = [text_of(step.get("content") or [step]) for step in with_type(steps, "model_output", "text")]
        thoughts = [text_of(step.get("summary")) for step in with_type(steps, "thought")]
        calls = tuple(_tool_call(step, steps) for step in steps if step["type"].endswith("_call"))
        unknown = [step for step in steps if not step["type"].endswith(("_call", "_result"))]
        status = body.get("status") or ""
        lacks_its_calls = status == "requires_action" and not calls
        # An agent of Google's runs tools that its steps need not show.
        is_agent = "agent" in body or has_any(request.body, "agent")
        return ModelCall(
            model=body.get("model") or self.model(request),
            text="".join(said),
            reasoning="\n\n".join(filter(None, thoughts)),
            tool_calls=calls,
            usage=google_usage(
                body.get("usage"),
                prompt="total_input_tokens",
                tool_use="total_tool_use_tokens",
                output="total_output_tokens",
                thoughts="total_thought_tokens",
                cached="total_cached_tokens",
            ),
            stop_reason=status,
            unread=is_agent or lacks_its_calls or any(map(may_be_tool_call, unknown)),
        )

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        usage = object_at(body, "usage")
        grounding = {entry["type"]: entry.get("count") or 0 for entry in list_at(usage, "grounding_tool_count")}
        searches = len(with_type(_output(body), "google_search_call"))
        written = usage.get("output_tokens_by_modality")
        return {
            "input_audio_tokens": tokens_of(usage.get("input_tokens_by_modality"), "audio"),
            "output_audio_tokens": tokens_of(written, "audio"),
            "output_image_tokens": tokens_of(written, "image"),
            "web_searches": grounding.pop("google_search", searches),
            UNPRICED: any(grounding.values()) or tokens_of(written, "video"),
        }


def _output(body: JsonObject) -> list[JsonObject]:
    """The steps since the last input: a fetched interaction repeats that input."""
    steps: list[JsonObject] = text_at(body, "steps", "outputs") or []
    inputs = [place for place, step in enumerate(steps) if step.get("type") == "user_input"]
    return steps[inputs[-1] + 1 :] if inputs else steps


def _tool_call(step: JsonObject, steps: list[JsonObject]) -> ToolCall:
    if step["type"] == "function_call":
        return agent_call(step["name"], step.get("arguments"), step.get("id"))
    result = next((other.get("result") for other in steps if other.get("call_id") == (step.get("id") or "")), None)
    name = step.get("name") or step["type"].removesuffix("_call")
    return provider_call(name, arguments_of(step.get("arguments")), result, step.get("id"))


def _assembled(streamed: StreamedPart) -> JsonObject:
    step: JsonObject = {"type": "model_output", **streamed.start}
    for kind, deltas in streamed.deltas.items():
        if kind.endswith(("_call", "_result")):
            step |= {key: value for delta in deltas for key, value in delta.items()}
    if texts := streamed.deltas["text"]:
        step["content"] = [*list_at(step, "content"), *texts]
    if thoughts := streamed.deltas["thought_summary"]:
        step["summary"] = [*list_at(step, "summary"), *values_at(thoughts, "content")]
    if arguments := streamed.deltas["arguments_delta"]:
        step["arguments"] = "".join(values_at(arguments, "arguments"))
    return step
