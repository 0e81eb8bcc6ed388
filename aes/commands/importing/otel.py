"""OpenTelemetry spans in OTLP JSON, by the GenAI semantic conventions in their present and their older forms."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_camel

from aes.commands.importing import messages
from aes.commands.importing.conversation import Step
from aes.commands.importing.entries import Entry, Findings
from aes.commands.importing.traces import Span, Work, add_traces, tool_call

NAME = "OpenTelemetry GenAI spans (OTLP JSON)"

_PROMPTS = ("gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request", "ai.prompt", "input.value")
_REPLIES = ("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response", "output.value")
_TOOL_NAMES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_TOOL_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "gcp.vertex.agent.tool_call_args",
    "ai.toolCall.args",
    "tool_arguments",
    "input.value",
)
_TOOL_RESULTS = (
    "gen_ai.tool.call.result",
    "gcp.vertex.agent.tool_response",
    "ai.toolCall.result",
    "tool_response",
    "output.value",
)
_KINDS = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "llm.request.type")
_MODEL_KINDS = {"chat", "text_completion", "generate_content", "completion", "llm"}
_OTHER_KINDS = {"invoke_agent", "create_agent", "invoke_workflow", "embeddings", "embedding", "retrieval", "agent"}
_SIGNS_OF_A_MODEL = ("gen_ai.request.model", "gen_ai.response.model", "gen_ai.usage.output_tokens", "llm.model_name")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans")
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def recognises(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("resourceSpans", "resource_spans", "batches"))


def read(entries: Sequence[Entry], findings: Findings) -> None:
    spans = []
    for entry in entries:
        with findings.reading(entry, "is not OTLP JSON: it needs `resourceSpans`, with `scopeSpans` and `spans`."):
            for written in _written_spans(entry):
                with findings.reading(written, "needs a `traceId`, a `spanId` and a list of `attributes`.", "a span"):
                    spans.append(_span(_fields(written.value), written))
    add_traces(spans, findings)


def _fields(message: dict[str, Any]) -> dict[str, Any]:
    """Protobuf's JSON may spell a field's name in either way."""
    return {to_camel(key) if "_" in key else key: value for key, value in message.items()}


def _written_spans(export: Entry) -> Iterator[Entry]:
    for resource in export.items("resourceSpans", "resource_spans", "batches"):
        for scope in resource.items(*_SCOPES):
            yield from scope.items("spans")


def _attributes(pairs: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(typed: dict[str, Any]) -> Any:
    for kind, value in _fields(typed).items():
        if kind == "arrayValue":
            return [_value(item) for item in value.get("values") or ()]
        if kind == "kvlistValue":
            return _attributes(value.get("values"))
        return int(value) if kind == "intValue" else value
    return None


def _span(written: dict[str, Any], entry: Entry) -> Span:
    attributes = _attributes(written.get("attributes"))
    events = [(event.get("name"), _attributes(event.get("attributes"))) for event in written.get("events") or ()]
    for _, details in events:  # Content may be on an event in place of the span.
        attributes = {key: details[key] for key in (*_PROMPTS, *_REPLIES) if key in details} | attributes
    span = Span(
        entry=entry,
        trace=str(written["traceId"]),
        session=str(_first(attributes, ("gen_ai.conversation.id", "session.id")) or ""),
        id=str(written["spanId"]),
        parent=str(written.get("parentSpanId") or ""),
        start=str(written.get("startTimeUnixNano", "")).zfill(20),
        work=_work(attributes),
        failed=(written.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR"),
    )
    if span.work is Work.TOOL:
        name = str(_first(attributes, _TOOL_NAMES) or written["name"])
        call_id = _first(attributes, ("gen_ai.tool.call.id", "ai.toolCall.id"))
        span.reply = tool_call(name, _first(attributes, _TOOL_ARGUMENTS), _first(attributes, _TOOL_RESULTS), call_id)
    else:
        prompt = _numbered(attributes, "gen_ai.prompt") or _first(attributes, _PROMPTS) or _event_messages(events)
        reply = _numbered(attributes, "gen_ai.completion") or _first(attributes, _REPLIES)
        span.prompt = messages.read_prompt(prompt)
        span.reply = messages.read_reply(reply) or _event_choices(events)
    return span


def _first(attributes: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((attributes[key] for key in keys if attributes.get(key) is not None), None)


def _work(attributes: dict[str, Any]) -> Work:
    kinds = {str(attributes[key]).lower() for key in _KINDS if key in attributes}
    if kinds & _MODEL_KINDS:
        return Work.MODEL
    if kinds & {"execute_tool", "tool"} or "gen_ai.tool.name" in attributes or "ai.toolCall.name" in attributes:
        return Work.TOOL
    has_a_model = any(key in attributes for key in (*_SIGNS_OF_A_MODEL, "gen_ai.completion.0.role"))
    return Work.MODEL if has_a_model and not kinds & _OTHER_KINDS else Work.OTHER


def _numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """Messages from attributes such as `gen_ai.prompt.2.role` and `gen_ai.prompt.2.tool_calls.0.name`."""
    items: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        number, _, rest = key.removeprefix(f"{prefix}.").partition(".")
        if key.startswith(f"{prefix}.") and number.isdecimal():
            items.setdefault(int(number), {})[rest.removeprefix("function.")] = value
    return [_nested(items[number], prefix) for number in sorted(items)]


def _nested(flat: dict[str, Any], prefix: str) -> dict[str, Any]:
    if prefix == "tool_calls":
        return flat
    message = {key: value for key, value in flat.items() if not key.startswith("tool_calls.")}
    return _with_parts({"role": None, **message, "tool_calls": _numbered(flat, "tool_calls")})


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """An attribute holds only text, so content in parts comes as JSON."""
    parts = messages.parsed(message.get("content"))
    is_parts = isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)
    return message | {"content": parts} if is_parts else message


def _event_messages(events: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    return [
        _with_parts({"role": _EVENT_ROLES[name], "tool_call_id": details.get("id"), **details})
        for name, details in events
        if name in _EVENT_ROLES
    ]


def _event_choices(events: list[tuple[str, dict[str, Any]]]) -> list[Step]:
    steps = []
    for name, details in events:
        if name == "gen_ai.choice" and (said := messages.parsed(details.get("message", details.get("content")))):
            message = said if isinstance(said, dict) else {"content": said}
            steps += messages.read_message({"finish_reason": details.get("finish_reason"), **message}, "assistant")
    return steps
