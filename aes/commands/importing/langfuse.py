"""Langfuse's downloads of a trace or a session, its exports of traces and observations, and its API's pages."""

from collections.abc import Iterator, Sequence
from typing import Any

from aes.commands.importing import messages
from aes.commands.importing.entries import Entry, Findings
from aes.commands.importing.traces import Span, Work, add_traces, tool_call

NAME = "Langfuse exports of traces, sessions and observations (JSON, JSON Lines, CSV)"

_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_WORK = {"TOOL": Work.TOOL} | dict.fromkeys(_OTHER_TYPES, Work.OTHER)
"""Any type that is not here counts as a `GENERATION`, whose output must be read."""
_HOLDERS = ("trace", "traces", "observations", "data")


def recognises(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _fields(value)
    held = (item for key in _HOLDERS for item in _listed(fields.get(key))[:1])
    return _is_observation(fields) or _is_trace(fields) or any(map(recognises, held))


def read(entries: Sequence[Entry], findings: Findings) -> None:
    spans = []
    for entry in entries:
        spans += _spans(entry, findings)
    add_traces(spans, findings)


def _fields(row: dict[Any, Any]) -> dict[str, Any]:
    """The pages and the API write `traceId`, and the exports to storage `trace_id`."""
    return {str(key).replace("_", "").lower(): value for key, value in row.items()}


def _listed(value: Any) -> list[dict[str, Any]]:
    """A list of observations may hold only their ids."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _is_observation(fields: dict[str, Any]) -> bool:
    return {"traceid", "type", "starttime"} <= fields.keys()


def _is_trace(fields: dict[str, Any]) -> bool:
    has_langfuses_keys = not fields.keys().isdisjoint(("observations", "htmlpath", "bookmarked"))
    return {"id", "timestamp"} <= fields.keys() and has_langfuses_keys


def _spans(entry: Entry, findings: Findings) -> list[Span]:
    """The entry's own span, and those of all that it holds."""
    spans: list[Span] = []
    needs = "is not a Langfuse trace or observation with an `id`, `input` and `output`."
    with findings.reading(entry, needs, "an item" if entry.place else ""):
        spans += _own_span(entry)
        for held in _held(entry):
            spans += _spans(held, findings)
    return spans


def _held(entry: Entry) -> Iterator[Entry]:
    spellings = _fields({key: key for key in entry.value})
    for key in (spellings[holder] for holder in _HOLDERS if holder in spellings):
        parts = entry.items(key) if isinstance(entry.value[key], list) else [entry.part(key)]
        yield from (part for part in parts if isinstance(part.value, dict))


def _own_span(entry: Entry) -> Iterator[Span]:
    fields = _fields(entry.value)
    if _is_observation(fields):
        yield _observation(fields, entry)
    elif _is_trace(fields):
        yield Span(
            entry=entry,
            trace=str(fields["id"]),
            session=str(fields.get("sessionid") or ""),
            id="",  # Observations without a parent are then inside it.
            start=str(fields["timestamp"]),
            prompt=messages.read_prompt(fields.get("input")),
            reply=messages.read_reply(_logged(fields.get("output"))),
        )
    elif fields.keys().isdisjoint(_HOLDERS):
        raise ValueError("neither a trace nor an observation")


def _observation(fields: dict[str, Any], entry: Entry) -> Span:
    span = Span(
        entry=entry,
        trace=str(fields["traceid"]),
        session=str(fields.get("sessionid") or ""),
        id=str(fields["id"]),
        parent=str(fields.get("parentobservationid") or ""),
        start=str(fields["starttime"]),
        work=_WORK.get(str(fields["type"]).strip().upper(), Work.MODEL),
        failed=fields.get("level") == "ERROR",
    )
    given = _logged(fields.get("input"))
    returned = _logged(fields.get("output"))
    attributes = _attributes(fields)
    if span.work is Work.TOOL or "gen_ai.tool.name" in attributes:
        span.work = Work.TOOL
        name = str(attributes.get("gen_ai.tool.name") or fields["name"])
        span.reply = tool_call(name, given, returned, attributes.get("gen_ai.tool.call.id"))
    else:
        span.prompt = messages.read_prompt(_without_tool_definitions(messages.parsed(given)))
        span.reply = messages.read_reply(returned)
    return span


def _logged(value: Any) -> Any:
    """None where nothing was logged, however a table spells that."""
    return None if value in ("", "null") else value


def _attributes(fields: dict[str, Any]) -> dict[str, Any]:
    """Those of the OpenTelemetry span that an observation was made from."""
    metadata = messages.parsed(fields.get("metadata"))
    attributes = messages.parsed(metadata.get("attributes")) if isinstance(metadata, dict) else None
    return attributes if isinstance(attributes, dict) else {}


def _without_tool_definitions(prompt: Any) -> Any:
    """Langfuse's LangChain handler appends each tool that was offered, as if it were a tool's message."""

    def is_definition(message: Any) -> bool:
        content = message.get("content") if isinstance(message, dict) and message.get("role") == "tool" else None
        return isinstance(content, dict) and not content.keys().isdisjoint(("function", "input_schema"))

    return [message for message in prompt if not is_definition(message)] if isinstance(prompt, list) else prompt
