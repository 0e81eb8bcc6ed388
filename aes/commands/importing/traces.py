"""The sources that log traces: OpenTelemetry and Langfuse. A trace is a turn, and a session is a conversation.

Each source reads its format into `Span`s, and `_add_traces` turns those into conversations.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from aes.commands.importing.conversation import (
    NAMELESS_CALL,
    Conversation,
    LeftOut,
    LoggedTurn,
    Step,
    Steps,
    Unread,
    first_text,
    of_type,
    parse_json,
    read_message,
    read_prompt,
    read_reply,
    split_at_last_user_message,
    user_messages,
    with_role,
)
from aes.commands.importing.entries import Entry, ImportResult
from aes.core.fields import as_list
from aes.core.text import JsonObject
from aes.core.transcript import Message, ToolCall
from aes.providers.api import as_object, dig, first_value, has_any, list_at, object_at, objects_in
from aes.providers.gemini import camel_keys

_BEFORE_A_TOOLS_NAME = re.compile(r"^(execute_tool|running tool:)\s+")


class SpanKind(Enum):
    MODEL = auto()
    TOOL = auto()
    OTHER = auto()
    """The agent's own run, or any step of it."""


class Span(Struct, kw_only=True):
    entry: Entry
    trace: str
    session: str = ""
    id: str
    parent: str = ""
    start: str = ""
    """Sorts in the order of time."""
    kind: SpanKind = SpanKind.OTHER
    failed: bool = False
    prompt: Steps = []
    reply: Steps = []
    """Empty where it was not logged. For a tool, this holds its call."""


def _by_name(arguments: Any, parameters: Any) -> Any:
    """A call's arguments, where a tracer logged them as Python's `args` and `kwargs`. None if some have no name."""
    keys = as_object(arguments).keys() - {"sanitize_inputs_outputs"}
    if keys not in ({"kwargs"}, {"args", "kwargs"}) or not isinstance(arguments["kwargs"], dict):
        return arguments
    positional = as_list(arguments.get("args"))
    schema = as_object(parse_json(parameters))
    names = [name for name in schema.get("properties", schema) if name not in arguments["kwargs"]]
    if len(positional) == 1 and as_object(positional[0]) and positional[0].keys() <= set(names or positional[0]):
        return positional[0] | arguments["kwargs"]
    return dict(zip(names, positional, strict=False)) | arguments["kwargs"] if len(positional) <= len(names) else None


def _tool_reply(name: str, arguments: Any, result: Any, call_id: str, parameters: Any = None) -> Steps:
    """Return the steps for a tool's span. Arguments or a result that are None were not logged."""
    name = _BEFORE_A_TOOLS_NAME.sub("", name)
    if name.startswith("(merged"):  # Google ADK adds this span to those of calls that ran together.
        return []
    if not name:
        return [NAMELESS_CALL]
    return [ToolCall(name, _by_name(parse_json(arguments), parameters), result, call_id, result is not None)]


def _add_traces(spans: Iterable[Span], imported: ImportResult) -> None:
    traces: dict[str, dict[str, Span]] = defaultdict(dict)
    for span in sorted(spans, key=lambda span: span.start):
        traces[span.trace][span.id] = span
    sessions = defaultdict(list)
    for trace_id, by_id in traces.items():
        trace = _Trace(by_id)
        if any(span.kind is not SpanKind.OTHER or span.prompt for span in trace.spans):
            session = next((span.session for span in trace.spans if span.session), trace_id)
            sessions[session].append(trace)
    for name, in_order in sessions.items():
        conversation = Conversation(name)
        # What happened before the user's first message belongs to its turn.
        first = next((trace for trace in in_order if trace.opening), in_order[0])
        for trace in [first, *(trace for trace in in_order if trace is not first)]:
            trace.add_to(conversation)
        if imported.lost_entries and conversation.turns:
            conversation.add([Unread("an entry that was skipped, and may belong to this trace")])
        imported.add(conversation, in_order[0].spans[0].entry, f"the trace or session {name}")


class _Trace:
    """The spans of one trace, in the order of time."""

    def __init__(self, by_id: dict[str, Span]) -> None:
        self._by_id = by_id
        self.spans = list(by_id.values())
        self._model_calls = [span for span in self.spans if span.kind is SpanKind.MODEL]
        self._tool_steps = [step for span in self.spans if span.kind is SpanKind.TOOL for step in span.reply]

    def add_to(self, conversation: Conversation) -> None:
        earlier, since = split_at_last_user_message(self.opening)
        if conversation.turns and earlier:
            conversation.add_turn(earlier[-1:])
        else:
            conversation.add([step for step in earlier if not isinstance(step, Unread)])
            for turn in conversation.turns[:-1] if earlier else ():
                turn.add([Unread("a turn that only a later prompt tells of")])
        conversation.add(of_type(since, LeftOut))
        if conversation.turns:
            turn = conversation.turns[-1]
            self._add_tool_calls(turn)
            turn.add([*self._answer(), *self._unread()])

    @functools.cached_property
    def _run(self) -> Span | None:
        """The outermost span that tells what the agent was asked."""
        asked = [span for span in self.spans if span.kind is SpanKind.OTHER and user_messages(span.prompt)]
        outside_calls = [span for span in asked if not self._is_inside(span, SpanKind.MODEL, SpanKind.TOOL)]
        return min(outside_calls, key=lambda span: len(list(self._above(span))), default=None)

    def _above(self, span: Span) -> Iterator[Span]:
        """The span's parent, that one's parent, and so on."""
        seen = {span.id}
        while span.parent in self._by_id and span.parent not in seen:
            span = self._by_id[span.parent]
            seen.add(span.id)
            yield span

    def _is_inside(self, span: Span, *kinds: SpanKind) -> bool:
        return any(above.kind in kinds for above in self._above(span))

    @functools.cached_property
    def _inner_calls(self) -> dict[str, list[Span]]:
        """For a model call's span, those inside it. A framework and an SDK may each log the same call."""
        inner: dict[str, list[Span]] = {}
        for call in self._model_calls:
            for above in self._above(call):
                if above.kind is SpanKind.TOOL:  # A tool's own use of a model is another call.
                    break
                if above.kind is SpanKind.MODEL:
                    inner.setdefault(above.id, []).append(call)
        return inner

    @functools.cached_property
    def opening(self) -> Steps:
        """The prompt that holds the user's message. A model's also holds the earlier turns, so it is preferred."""
        prompts = [call.prompt for call in self._model_calls if user_messages(call.prompt)]
        if self._run:
            asked = user_messages(self._run.prompt)
            same = [prompt for prompt in prompts if user_messages(prompt)[-1] == asked[-1]]
            has_earlier_turns = same and with_role(split_at_last_user_message(same[0])[0], "assistant")
            prompts.insert(0, same[0] if has_earlier_turns else self._run.prompt)
        in_words = [prompt for prompt in prompts if isinstance(user_messages(prompt)[-1], str)]
        return next(iter(in_words or prompts), [])

    def _add_tool_calls(self, turn: LoggedTurn) -> None:
        """Add the calls that the models asked for. Other spans can only confirm those, or add a missing one."""
        for call in self._model_calls:
            turn.model_messages += with_role(call.reply, "assistant")
            if call.id not in self._inner_calls:
                turn.add(of_type(call.reply, ToolCall))
        for span in self.spans:
            if span.kind is SpanKind.OTHER or span.id in self._inner_calls:
                turn.confirm(of_type(split_at_last_user_message(span.reply)[1], ToolCall))
        histories = [split_at_last_user_message(call.prompt)[1] for call in self._model_calls]
        for steps in (*histories, self._tool_steps):
            turn.confirm(of_type(steps, ToolCall))
        for steps in histories:
            turn.add(with_role(steps, "tool"))

    def _answer(self) -> list[Message]:
        """What the agent's run returned, or else the last thing that a model said outside any tool."""
        own_calls = [call for call in self._model_calls if not self._is_inside(call, SpanKind.TOOL)]
        said = [message for call in own_calls for message in _said(call.reply)]
        if own_calls and self._lacks_its_reply(own_calls[-1]):
            said = []  # Earlier words must not stand in for the answer.
        reply = split_at_last_user_message(self._run.reply)[1] if self._run else []
        returned = _said(reply)
        is_plain_text = returned and isinstance(returned[-1].content, str) and not of_type(reply, Unread)
        return returned[-1:] if is_plain_text or not said else said[-1:]

    def _unread(self) -> Iterator[Step]:
        if not self._model_calls:
            yield Unread("the model calls, which the trace does not hold")
        # One parent may be absent, as the caller's span is when another service holds it.
        tops = {span.parent for span in self.spans if span.parent not in self._by_id or not span.parent}
        if len(tops) > 1:
            yield Unread("spans that others name as their parent")
        yield from of_type(self._tool_steps, Unread)
        first_lengths: dict[str, int] = {}
        for call in self._model_calls:
            yield from of_type(call.reply, Unread)
            if self._lacks_its_reply(call):
                yield Unread("a model's answer, whose content the trace does not hold")
            if asked := user_messages(call.prompt):
                # Agents that call tools in the model's text bring the results back as the user's messages.
                first_length = first_lengths.setdefault(str(asked[0]), len(asked))
                if len(asked) > first_length:
                    yield Unread("what the agent did between two messages that it wrote in the user's role")

    def _lacks_its_reply(self, call: Span) -> bool:
        """Whether the reply is in neither this span nor another one of the same model call."""
        wrappers = (span for span in self._above(call) if self._inner_calls.get(span.id) == [call])
        return not (call.reply or call.failed or call.id in self._inner_calls or any(span.reply for span in wrappers))


def _said(steps: Steps) -> list[Message]:
    """The assistant's messages that are not empty."""
    return [message for message in with_role(steps, "assistant") if message.content != ""]


# OpenTelemetry spans in OTLP JSON, by the GenAI semantic conventions in their present and their older forms

_PROMPTS = (
    *("gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request"),
    *("ai.prompt", "ai.prompt.messages", "input.value"),
)
_REPLIES = ("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response", "output.value")
_VERCEL_REPLY = ("ai.response.", "ai.result.")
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
_SIGNS_OF_A_MODEL = (
    *("gen_ai.request.model", "gen_ai.response.model", "gen_ai.usage.output_tokens", "gen_ai.completion.0.role"),
    *("llm.model_name", "llm.output_messages.0.message.role", "ai.prompt.messages"),
)
_WRAPPERS = re.compile(r"^((message|message_content|tool_call|function)\.)+")
_RESOURCES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans")
_Events = list[tuple[str, JsonObject]]
"""The name and the attributes of each event of a span."""
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def is_otlp(value: Any) -> bool:
    return has_any(value, *_RESOURCES)


def read_otlp(entries: Sequence[Entry], imported: ImportResult) -> None:
    spans = []
    for entry in entries:
        with imported.reading(entry, "is not OTLP JSON: it needs `resourceSpans`, with `scopeSpans` and `spans`."):
            for written in _written_spans(entry):
                with imported.reading(written, "needs a `traceId`, a `spanId` and a list of `attributes`.", "a span"):
                    spans.append(_otlp_span(written))
    _add_traces(spans, imported)


def _written_spans(export: Entry) -> Iterator[Entry]:
    for resource in export.items(*_RESOURCES):
        for scope in resource.items(*_SCOPES):
            yield from scope.items("spans")


def _attributes(holder: JsonObject, key: str = "attributes") -> JsonObject:
    """Read a list of OTLP's pairs of a key and a typed value."""
    return {pair["key"]: _attribute_value(object_at(pair, "value")) for pair in list_at(holder, key)}


def _attribute_value(typed: JsonObject) -> Any:
    for kind, value in camel_keys(typed).items():
        if kind == "arrayValue":
            return list(map(_attribute_value, list_at(value, "values")))
        if kind == "kvlistValue":
            return _attributes(value, "values")
        return int(value) if kind == "intValue" else value
    return None


def _otlp_span(entry: Entry) -> Span:
    written = camel_keys(entry.value)
    attributes = _attributes(written)
    events = [(event.get("name"), _attributes(event)) for event in list_at(written, "events")]
    for _, details in events:  # Content may be on an event in place of the span.
        attributes = {key: details[key] for key in (*_PROMPTS, *_REPLIES) if key in details} | attributes
    span = Span(
        entry=entry,
        trace=str(written["traceId"]),
        session=first_text(attributes, "gen_ai.conversation.id", "session.id"),
        id=str(written["spanId"]),
        parent=first_text(written, "parentSpanId"),
        start=str(written.get("startTimeUnixNano", "")).zfill(20),
        kind=_span_kind(attributes),
        failed=dig(written, "status.code") in (2, "STATUS_CODE_ERROR"),
    )
    if span.kind is SpanKind.TOOL:
        name = str(first_value(attributes, *_TOOL_NAMES) or written["name"])
        arguments = first_value(attributes, *_TOOL_ARGUMENTS)
        result = first_value(attributes, *_TOOL_RESULTS)
        call_id = first_text(attributes, "gen_ai.tool.call.id", "ai.toolCall.id", "tool_call.id", "tool.id")
        span.reply = _tool_reply(name, arguments, result, call_id, attributes.get("tool.parameters"))
    else:
        prompt = (
            _numbered_messages(attributes, "gen_ai.prompt.", "llm.input_messages.")
            or first_value(attributes, *_PROMPTS)
            or _event_messages(events)
        )
        reply = (
            _numbered_messages(attributes, "gen_ai.completion.", "llm.output_messages.")
            or _vercel_reply(attributes)
            or first_value(attributes, *_REPLIES)
        )
        span.prompt = read_prompt(prompt)
        span.reply = read_reply(reply) or _event_choices(events)
    return span


def _span_kind(attributes: JsonObject) -> SpanKind:
    kinds = {str(attributes[key]).lower() for key in _KINDS if key in attributes}
    if kinds & _MODEL_KINDS:
        return SpanKind.MODEL
    if kinds & {"execute_tool", "tool"} or has_any(attributes, "gen_ai.tool.name", "ai.toolCall.name"):
        return SpanKind.TOOL
    has_a_model = has_any(attributes, *_SIGNS_OF_A_MODEL)
    return SpanKind.MODEL if has_a_model and not kinds & _OTHER_KINDS else SpanKind.OTHER


def _numbered(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """The items of a list that is spread over attributes, such as `gen_ai.prompt.2.role`. `prefix` ends in a dot."""
    items: dict[int, JsonObject] = defaultdict(dict)
    for key, value in attributes.items():
        number, _, rest = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and number.isdecimal():
            items[int(number)][_WRAPPERS.sub("", rest)] = value
    return [items[number] for number in sorted(items)]


def _numbered_messages(attributes: JsonObject, *prefixes: str) -> list[JsonObject]:
    """The messages under the first of these prefixes that has any."""
    messages = []
    for flat in next(filter(None, (_numbered(attributes, prefix) for prefix in prefixes)), ()):
        fields = {key: value for key, value in flat.items() if not key.startswith(("tool_calls.", "contents."))}
        # OpenInference lists a call among the contents too, and may leave out the type of a text.
        if contents := [{"type": "text"} | part for part in _numbered(flat, "contents.")]:
            fields["content"] = [part for part in contents if part["type"] != "tool_use"]
        calls = _numbered(flat, "tool_calls.") or [part for part in contents if part["type"] == "tool_use"]
        messages.append(_with_parts({"role": None, **fields, "tool_calls": calls}))
    return messages


def _vercel_reply(attributes: JsonObject) -> JsonObject | None:
    """The answer as the Vercel AI SDK logs it. Its older versions write `result` for `response`."""
    held = {key.rpartition(".")[2]: attributes[key] for key in attributes if key.startswith(_VERCEL_REPLY)}
    said = first_value(held, "text", "object")
    message = {"role": "assistant", "content": said, "toolCalls": held.get("toolCalls")}
    return message | {"finishReason": held.get("finishReason")} if said is not None or "toolCalls" in held else None


def _with_parts(message: JsonObject) -> JsonObject:
    """Parse a message's content where it is a list of parts, which an attribute holds as JSON text."""
    parts = parse_json(message.get("content"))
    is_parts = parts and parts == objects_in(parts)
    return message | {"content": parts} if is_parts else message


def _event_messages(events: _Events) -> list[JsonObject]:
    return [
        _with_parts({"role": _EVENT_ROLES[name], "tool_call_id": details.get("id"), **details})
        for name, details in events
        if name in _EVENT_ROLES
    ]


def _event_choices(events: _Events) -> Steps:
    steps = []
    for name, details in events:
        if name == "gen_ai.choice" and (said := parse_json(details.get("message", details.get("content")))):
            message = said if isinstance(said, dict) else {"content": said}
            steps += read_message({"finish_reason": details.get("finish_reason"), **message})
    return steps


# Langfuse's downloads of a trace or a session, its exports of traces and observations, and its API's pages

_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_OBSERVATION_KINDS = {"TOOL": SpanKind.TOOL} | dict.fromkeys(_OTHER_TYPES, SpanKind.OTHER)
"""Any type that is not here counts as a `GENERATION`, whose output must be read."""
_HOLDERS = ("trace", "traces", "observations", "data")


def is_langfuse(value: Any, *, is_held: bool = False) -> bool:
    fields = _plain_keys(as_object(value))
    # A list of observations may hold only their ids.
    held = (item for key in _HOLDERS for item in objects_in(as_list(fields.get(key)))[:1])
    is_one = _is_observation(fields) or _is_trace(fields, is_held=is_held)
    return is_one or any(is_langfuse(item, is_held=True) for item in held)


def read_langfuse(entries: Sequence[Entry], imported: ImportResult) -> None:
    _add_traces([span for entry in entries for span in _langfuse_spans(entry, imported)], imported)


def _plain_keys(row: dict[Any, Any]) -> JsonObject:
    """The row with keys such as `traceid`. The API writes `traceId`, and exports to storage write `trace_id`."""
    return {str(key).replace("_", "").lower(): value for key, value in row.items()}


def _is_observation(fields: JsonObject) -> bool:
    return {"traceid", "type", "starttime"} <= fields.keys()


def _is_trace(fields: JsonObject, *, is_held: bool) -> bool:
    """Whether this is a trace. One that no download or page holds must have a field that a plain log would not."""
    signs = ("observations", "htmlpath", "bookmarked", *(["input"] if is_held else []))
    return {"id", "timestamp"} <= fields.keys() and has_any(fields, *signs)


def _langfuse_spans(entry: Entry, imported: ImportResult) -> list[Span]:
    """The entry's own span, and those of all that it holds."""
    spans: list[Span] = []
    needs = "is not a Langfuse trace or observation with an `id`, `input` and `output`."
    with imported.reading(entry, needs, "an item" if entry.place else ""):
        spans += _own_span(entry)
        for held in _held(entry):
            spans += _langfuse_spans(held, imported)
    return spans


def _held(entry: Entry) -> Iterator[Entry]:
    spellings = _plain_keys({key: key for key in entry.value})
    for key in (spellings[holder] for holder in _HOLDERS if holder in spellings):
        parts = entry.items(key) if isinstance(entry.value[key], list) else [entry.part(key)]
        yield from (part for part in parts if isinstance(part.value, dict))


def _own_span(entry: Entry) -> Iterator[Span]:
    fields = _plain_keys(entry.value)
    if _is_observation(fields):
        yield _observation(fields, entry)
    elif _is_trace(fields, is_held=bool(entry.place)):
        yield Span(
            entry=entry,
            trace=str(fields["id"]),
            session=first_text(fields, "sessionid"),
            id="",  # Observations without a parent are then inside it.
            start=str(fields["timestamp"]),
            prompt=read_prompt(fields.get("input")),
            reply=read_reply(_logged(fields.get("output"))),
        )
    elif not has_any(fields, *_HOLDERS):
        raise ValueError("neither a trace nor an observation")


def _observation(fields: JsonObject, entry: Entry) -> Span:
    span = Span(
        entry=entry,
        trace=str(fields["traceid"]),
        session=first_text(fields, "sessionid"),
        id=str(fields["id"]),
        parent=first_text(fields, "parentobservationid"),
        start=str(fields["starttime"]),
        kind=_OBSERVATION_KINDS.get(str(fields["type"]).strip().upper(), SpanKind.MODEL),
        failed=fields.get("level") == "ERROR",
    )
    given = _logged(fields.get("input"))
    returned = _logged(fields.get("output"))
    # An observation that was made from an OpenTelemetry span keeps that span's attributes.
    metadata = as_object(parse_json(fields.get("metadata")))
    attributes = as_object(parse_json(metadata.get("attributes")))
    if span.kind is SpanKind.TOOL or "gen_ai.tool.name" in attributes:
        span.kind = SpanKind.TOOL
        name = str(attributes.get("gen_ai.tool.name") or fields["name"])
        span.reply = _tool_reply(name, given, returned, first_text(attributes, "gen_ai.tool.call.id"))
    else:
        span.prompt = read_prompt(_without_tool_definitions(parse_json(given)))
        span.reply = read_reply(returned)
    return span


def _logged(value: Any) -> Any:
    """The value, or None where a table's cell says that nothing was logged."""
    return None if value in ("", "null") else value


def _without_tool_definitions(prompt: Any) -> Any:
    """Drop the offered tools, which Langfuse's LangChain handler appends as if they were tools' messages."""

    def is_definition(message: Any) -> bool:
        return as_object(message).get("role") == "tool" and has_any(message.get("content"), "function", "input_schema")

    return [message for message in prompt if not is_definition(message)] if isinstance(prompt, list) else prompt
