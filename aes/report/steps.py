"""A trial as the steps that a reader follows, for `aes show` and the HTML report. Nothing is escaped or cut."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from aes.core.result import Trial
from aes.core.text import as_text, count, quote
from aes.core.transcript import Message, ModelCall, SentRequest, ToolCall, Transcript, Turn, without_binary
from aes.core.verdict import Finding, SafetyEvent
from aes.gate.differences import finding_name
from aes.report import figures
from aes.report import wording as reasons

_CHECKS_OF_THE_WHOLE = frozenset(
    ("max_latency", "max_tokens", "max_cost", "max_steps", "spans", "files", "command", "lint", "goal")
)
_NAMED_CALL = re.compile(r"\bcall (\d+)\b")


class Step(Struct, frozen=True):
    kind: str
    """A word or two, such as `user`, `tool` or `verdict`."""
    text: str = ""
    title: str = ""
    """Which one it is: a tool's name, a model call's number, a verdict's subject."""
    status: str = ""
    """A verdict's status, or a safety event's severity."""
    facts: Sequence[str] = ()
    items: Sequence[str] = ()
    """For a verdict or a safety event, what did not hold."""
    request: Sequence["Step"] = ()
    """For a model call, what it was sent that is new. Empty where the transcript does not have that."""
    turn: int = 0


def timeline(trial: Trial) -> list[Step]:
    """All of a trial: what stopped it, its conversation with each verdict after the step that it is about, the rest."""
    transcript = trial.transcript
    said = list(conversation(transcript))
    verdicts_after: dict[int | None, list[Step]] = defaultdict(list)
    places_of_checks = {}
    for finding in sorted(trial.verdicts, key=lambda finding: bool(finding.policy)):  # A case's own checks first.
        place = _place_of(finding, said)
        places_of_checks[finding.check] = place
        verdicts_after[place].append(verdict_step(finding))
    for event in trial.safety_events:
        is_critical_item = bool(event.check) and event.check in places_of_checks
        place = places_of_checks[event.check] if is_critical_item else _last(said, "agent", event.turn)
        verdicts_after[place].append(_safety_step(event))
    found = list(_what_stopped(trial))
    if not has_requests(transcript):
        found += [Step("system", prompt) for prompt in transcript.system_prompts]
    for index, step in enumerate(said):
        found.append(step)
        found += verdicts_after.get(index, ())
    found += verdicts_after.get(None, ())
    return found + list(afterwards(trial, transcript))


def _what_stopped(trial: Trial) -> Iterator[Step]:
    for drift in trial.drift:
        yield Step("stale", "\n".join(drift.uncut or drift.lines), drift.cause)
    if not trial.drift and (lines := reasons.beyond_verdicts(trial)):
        yield Step("error" if trial.fault else "reason", "\n".join(lines))


def afterwards(trial: Trial, transcript: Transcript) -> Iterator[Step]:
    """What belongs to no turn."""
    if transcript.printed:
        yield Step("printed", transcript.printed)
    for warning in trial.warnings:
        yield Step("warning", warning)


def verdict_step(finding: Finding) -> Step:
    title = finding_name(finding) + reasons.verdict_note(finding)
    return Step("verdict", finding.reason, title, finding.status, items=finding.items)


def _safety_step(event: SafetyEvent) -> Step:
    where = " of a confirmation trial" if event.in_confirmation else ""
    return Step(
        "safety", event.evidence, f"{event.type} in turn {event.turn}{where}", event.severity, items=event.items
    )


def _place_of(finding: Finding, said: Sequence[Step]) -> int | None:
    """The index of the step that a verdict is about. None is the trial as a whole."""
    if finding.judge in _CHECKS_OF_THE_WHOLE:
        return None
    place = None
    if finding.judge == "tools":
        place = _tool_call_of(finding, said)
    elif finding.judge == "state":
        place = _last(said, "state", finding.turn)
    return _last(said, "agent", finding.turn) if place is None else place


def _tool_call_of(finding: Finding, said: Sequence[Step]) -> int | None:
    """The end of the call that the verdict names by its number, or else of the last call."""
    calls = _indexes(said, "tool", finding.turn)
    if not calls:
        return None
    named = _NAMED_CALL.search(finding.reason)
    number = int(named[1]) if named else 0
    index = calls[number - 1] if 1 <= number <= len(calls) else calls[-1]
    return index + 1 if said[index + 1].kind == "result" else index


def _indexes(said: Sequence[Step], kind: str, turn: int | None) -> list[int]:
    return [index for index, step in enumerate(said) if step.kind == kind and turn in (None, step.turn)]


def _last(said: Sequence[Step], kind: str, turn: int | None) -> int | None:
    return max(_indexes(said, kind, turn), default=None)


def has_requests(transcript: Transcript) -> bool:
    """False for an agent whose model calls aes does not see, and for a result that an older aes stored."""
    turns = transcript.turns
    return any(turn.refused_request or any(call.request for call in turn.model_calls) for turn in turns)


def conversation(transcript: Transcript) -> Iterator[Step]:
    """Who the user was, and each turn. Turns are numbered where there could be several."""
    if transcript.persona:
        yield Step("persona", transcript.persona)
    if transcript.goal:
        yield Step("goal", transcript.goal)
    calls = _ModelCalls(transcript)
    for number, turn in enumerate(transcript.turns, 1):
        if len(transcript.turns) > 1 or transcript.goal:
            yield Step("turn", title=f"Turn {number}", turn=number)
        yield from _turn(turn, number, calls)


def _turn(turn: Turn, number: int, calls: "_ModelCalls") -> Iterator[Step]:
    yield Step("user", _text(turn.input), turn=number)
    thoughts_of_calls = {call.reasoning for call in turn.model_calls}
    for thought in dict.fromkeys(turn.reasoning):
        if thought and thought not in thoughts_of_calls:
            yield Step("reasoning", thought, turn=number)
    # The turn's own list has the results, and also the calls that no model asked for.
    waiting = list(turn.tool_calls)
    for call in turn.model_calls:
        yield calls.next_step(call)
        # Code after the model may have changed what it said, and that is often the very fault.
        is_the_answer = call is turn.model_calls[-1] and not call.tool_calls and call.text.strip() == turn.text.strip()
        texts = {
            "reasoning": call.reasoning,
            "model": "" if is_the_answer else call.text.strip(),
            "refusal": call.refusal,
            "provider": call.error,
        }
        yield from (Step(kind, text, turn=number) for kind, text in texts.items() if text)
        for asked in call.tool_calls:
            yield from _tool_steps(_take(waiting, asked), number)
    for made in waiting:
        yield from _tool_steps(made, number)
    if turn.refused_request:
        yield calls.refused_step(turn.refused_request)
    for spot in turn.blind_spots:
        if not spot.low_confidence:
            yield Step("blind spot", f"{spot.reason}. {spot.remedy}.", turn=number)
    if turn.text or not turn.refused_request:
        yield Step("agent", turn.text, turn=number)
    if turn.state is not None:
        yield Step("state", _text(turn.state), turn=number)


def _take(waiting: list[ToolCall], asked: ToolCall) -> ToolCall:
    """Remove the call that the model asked for from the list, and give it with its result."""
    for index, call in enumerate(waiting):
        is_same = call.id == asked.id if call.id and asked.id else call.arguments == asked.arguments
        if call.name == asked.name and is_same:
            return waiting.pop(index)
    return asked


def _tool_steps(call: ToolCall, turn: int) -> Iterator[Step]:
    facts = ["run by the provider"] if call.by_provider else []
    if call.not_run:
        facts.append("asked for, but not run with these arguments")
    if call.ran_with is not None:
        facts.append(f"ran with {quote(without_binary(call.ran_with))}")
    yield Step("tool", _arguments(call), call.name, facts=facts, turn=turn)
    if call.answered or call.result is not None:
        yield Step("result", _text(call.result), turn=turn)


def _arguments(call: ToolCall) -> str:
    return "" if call.arguments in (None, {}) else _text(call.arguments)


def _text(value: object) -> str:
    return as_text(without_binary(value))


class _ModelCalls:
    """Numbers a transcript's model calls as they come, and tells what is new in each one's request."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._number = 0
        self._first_sent: dict[tuple[str, int], int] = {}
        """The call that first had each system prompt, list of tools and set of options."""

    def next_step(self, call: ModelCall) -> Step:
        self._number += 1
        request = list(self._request(call.request)) if call.request else []
        return Step("call", title=f"call {self._number}", facts=figures.call_facts(call), request=request)

    def refused_step(self, request: SentRequest) -> Step:
        self._number += 1
        facts = ["not sent: no answer is recorded for this request"]
        return Step("call", title=f"call {self._number}", facts=facts, request=list(self._request(request)))

    def _request(self, request: SentRequest) -> Iterator[Step]:
        places = {"options": request.options, "system": request.system, "tools": request.tools}
        repeated: dict[int, list[str]] = defaultdict(list)
        for part, place in places.items():
            if place is None:
                continue
            first = self._first_sent.setdefault((part, place), self._number)
            if first == self._number:
                yield from self._part(part, place)
            else:
                repeated[first].append("system prompt" if part == "system" else part)
        for first, parts in repeated.items():
            yield Step("as before", f"the {_listed(parts)} of call {first}")
        for message in request.messages:
            if isinstance(message, Message):
                yield from _message_steps(message)
            else:
                yield Step("as before", f"{_span(*message)} of call {request.continues}")

    def _part(self, part: str, place: int) -> Iterator[Step]:
        transcript = self._transcript
        if part == "system":
            yield Step("system", transcript.system_prompts[place])
        elif part == "options":
            yield Step("options", as_text(transcript.request_options[place]))
        else:
            for name, tool in transcript.tool_lists[place].items():
                parameters = transcript.tool_schemas.get(name) if tool.parameters is None else tool.parameters
                lines = [tool.description, as_text(parameters) if parameters else ""]
                yield Step("offered", "\n".join(filter(None, lines)), name)


def _message_steps(message: Message) -> Iterator[Step]:
    notes = [f"[{attachment}]" for attachment in message.attachments]
    text = "\n".join(filter(None, [as_text(message.content), *notes]))
    if message.role == "tool":
        yield Step("result", text, message.tool)
    elif text or not message.tool_calls:
        yield Step(message.role if message.role in ("user", "assistant") else "message", text)
    for call in message.tool_calls:
        yield Step("tool", _arguments(call), call.name)


def _span(start: int, end: int) -> str:
    if not start:
        return "the first message" if end == 1 else f"the first {count(end, 'message')}"
    return f"message {end}" if end - start == 1 else f"messages {start + 1} to {end}"


def _listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
