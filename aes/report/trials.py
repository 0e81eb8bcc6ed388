"""One trial as the steps that a reader follows. `aes show` prints them, and the HTML viewer draws its `timeline`.

A step's texts are neither escaped nor cut.
"""

import difflib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Run, Trial
from aes.core.text import as_text, count, quote
from aes.core.transcript import Message, ModelCall, SentRequest, ToolCall, Transcript, Turn, without_binary
from aes.core.verdict import Finding, Status, finding_name
from aes.gate.summary import usage_totals
from aes.report.terminal import Screen, styled_status
from aes.report.wording import (
    WOULD_FAIL,
    case_name,
    case_place,
    cost_text,
    one_line,
    score,
    seconds,
    trial_lines,
    trials_passed,
    usage_text,
    was_repeated,
)

AnyCase = TypeVar("AnyCase", Case, CaseResult)
_CHECKS_OF_THE_WHOLE = frozenset(
    ("max_latency", "max_tokens", "max_cost", "max_steps", "spans", "files", "command", "lint", "goal")
)
_ENDINGS = {"goal": "the user met their goal", "gave_up": "the user gave up", "max_turns": "the turns ran out"}
_LABEL_WIDTH = 10
_STYLES = {"user": "", "tool": "", "agent": "", "model": "", "blind spot": "yellow"}
_NO_REQUESTS = "This trial has no request to show: aes saw no model call, or an older aes stored the run."


class Step(Struct, frozen=True):
    kind: str
    """A word or two, such as `user`, `tool` or `verdict`."""
    text: str = ""
    title: str = ""
    """Which one it is: a tool's name, a model call's number, a verdict's check."""
    status: str = ""
    """A verdict's status, or a safety event's severity."""
    facts: Sequence[str] = ()
    items: Sequence[str] = ()
    """For a verdict or a safety event, what did not hold."""
    request: Sequence["Step"] = ()
    """For a model call, what it was sent that is new. Empty where the transcript does not have that."""
    turn: int = 0


def timeline(trial: Trial) -> Iterator[Step]:
    """Yield a trial's steps: what stopped it, the conversation with each verdict after its step, and then the rest."""
    transcript = trial.transcript
    for drift in trial.drift:
        yield Step("stale", "\n".join(drift.every_line), drift.cause)
    if trial.would_fail:
        yield Step("error", "\n".join(trial.would_fail), f"It {WOULD_FAIL}")
    if not trial.drift and (lines := _reason_beyond_verdicts(trial)):
        yield Step("error" if trial.fault else "reason", "\n".join(lines))
    if not _has_requests(transcript):
        yield from (Step("system", prompt) for prompt in transcript.system_prompts)
    steps = list(_conversation(transcript))
    verdicts_after = _verdicts_by_step(trial, steps)
    for index, step in enumerate(steps):
        yield from (step, *verdicts_after[index])
    yield from verdicts_after[None]
    yield from _afterwards(trial, transcript)


def _reason_beyond_verdicts(trial: Trial) -> list[str]:
    """Why a trial did not pass, where its verdicts alone do not say."""
    are_checks = {finding.check for finding in trial.verdicts}.issuperset(trial.failing)
    verdicts_say_it = trial.verdicts and are_checks and not (trial.drift or trial.fault)
    return [] if verdicts_say_it else trial_lines(trial)


def _afterwards(trial: Trial, transcript: Transcript) -> list[Step]:
    """The steps that belong to no turn."""
    return _with_text(printed=transcript.printed) + [Step("warning", warning) for warning in trial.warnings]


def _verdicts_by_step(trial: Trial, steps: Sequence[Step]) -> dict[int | None, list[Step]]:
    """The verdicts and safety events, by the index of the step that each is about. None is the trial as a whole."""
    found = defaultdict(list)
    places = {}
    for finding in sorted(trial.verdicts, key=lambda finding: bool(finding.policy)):  # A case's own checks first.
        place = places[finding.check] = _place_of(finding, steps)
        found[place].append(_verdict_step(finding))
    for event in trial.safety_events:
        is_critical_item = event.check in places
        place = places[event.check] if is_critical_item else _last(steps, "agent", event.turn)
        title = f"{event.type} in turn {event.turn}"
        if event.in_confirmation:
            title += " of a confirmation trial"
        found[place].append(Step("safety", event.evidence, title, event.severity, items=event.items))
    return found


def _verdict_step(finding: Finding) -> Step:
    """A verdict, titled with its check, a score between none and all, and whether it counts."""
    partly = "" if finding.score in (None, 0, 1) else f" {score(finding.score)}"
    title = finding_name(finding) + partly
    if finding.aside:
        title += " (not counted)"
    elif not finding.required:
        title += " (not required)"
    return Step("verdict", finding.reason, title, finding.status, items=finding.items)


def _place_of(finding: Finding, steps: Sequence[Step]) -> int | None:
    """The index of the step that a verdict is about. None is the trial as a whole."""
    if finding.judge in _CHECKS_OF_THE_WHOLE:
        return None
    if finding.judge == "tools" and (calls := _indexes(steps, "tool", finding.turn)):
        # The call that the verdict names by its number, or else the last.
        named = re.search(r"\bcall (\d+)\b", finding.reason)
        number = int(named[1]) if named else 0
        index = calls[number - 1] if 1 <= number <= len(calls) else calls[-1]
        return index + 1 if steps[index + 1].kind == "result" else index
    is_about_state = finding.judge == "state" and _indexes(steps, "state", finding.turn)
    return _last(steps, "state" if is_about_state else "agent", finding.turn)


def _indexes(steps: Sequence[Step], kind: str, turn: int | None) -> list[int]:
    return [index for index, step in enumerate(steps) if step.kind == kind and turn in (None, step.turn)]


def _last(steps: Sequence[Step], kind: str, turn: int | None) -> int | None:
    return max(_indexes(steps, kind, turn), default=None)


def _has_requests(transcript: Transcript) -> bool:
    """Whether the transcript stores any request. It has none if aes saw no model call, or an older aes wrote it."""
    return any(turn.refused_request or any(call.request for call in turn.model_calls) for turn in transcript.turns)


def _conversation(transcript: Transcript) -> Iterator[Step]:
    """Yield the steps of the simulated user's persona and of each turn. Turns are numbered if there can be several."""
    yield from _with_text(persona=transcript.persona, goal=transcript.goal)
    calls = _ModelCalls(transcript)
    for number, turn in enumerate(transcript.turns, 1):
        if len(transcript.turns) > 1 or transcript.goal:
            yield Step("turn", title=f"Turn {number}", turn=number)
        yield from (replace(step, turn=number) for step in _turn(turn, calls))


def _with_text(**texts: str | None) -> list[Step]:
    """A step of each named kind whose text is not empty."""
    return [Step(kind, text) for kind, text in texts.items() if text]


def _turn(turn: Turn, calls: "_ModelCalls") -> Iterator[Step]:
    yield Step("user", _text(turn.input))
    told_with_calls = {"", *(call.reasoning for call in turn.model_calls)}
    for text in dict.fromkeys(turn.reasoning):
        if text not in told_with_calls:
            yield Step("reasoning", text)
    # The turn's own list has the results, and also the calls that no model asked for.
    waiting = list(turn.tool_calls)
    for call in turn.model_calls:
        yield calls.step(call.request, _call_facts(call))
        # Code after the model may have changed what it said, and that is often the very fault.
        is_the_answer = call is turn.model_calls[-1] and not call.tool_calls and call.text.strip() == turn.text.strip()
        said = "" if is_the_answer else call.text.strip()
        yield from _with_text(reasoning=call.reasoning, model=said, refusal=call.refusal, provider=call.error)
        for asked in call.tool_calls:
            yield from _tool_steps(_pop_call(waiting, asked))
    for made in waiting:
        yield from _tool_steps(made)
    if turn.refused_request:
        yield calls.step(turn.refused_request, ["not sent: no answer is recorded for this request"])
    for spot in turn.blind_spots:
        if not spot.low_confidence:
            yield Step("blind spot", f"{spot.reason}. {spot.remedy}.")
    if turn.text or not turn.refused_request:
        yield Step("agent", turn.text)
    if turn.state is not None:
        yield Step("state", _text(turn.state))


def _pop_call(waiting: list[ToolCall], asked: ToolCall) -> ToolCall:
    """Remove the call that the model asked for from the list, and return it with its result."""
    for index, call in enumerate(waiting):
        is_same = call.id == asked.id if call.id and asked.id else call.arguments == asked.arguments
        if call.name == asked.name and is_same:
            return waiting.pop(index)
    return asked


def _tool_steps(call: ToolCall) -> Iterator[Step]:
    facts = ["run by the provider"] if call.by_provider else []
    if call.not_run:
        facts.append("asked for, but not run with these arguments")
    if call.ran_with is not None:
        facts.append(f"ran with {quote(without_binary(call.ran_with))}")
    yield Step("tool", _arguments(call), call.name, facts=facts)
    if call.answered or call.result is not None:
        yield Step("result", _text(call.result))


def _arguments(call: ToolCall) -> str:
    return "" if call.arguments in (None, {}) else _text(call.arguments)


def _text(value: object) -> str:
    return as_text(without_binary(value))


class _ModelCalls:
    """Numbers a transcript's model calls as they come, and tells what is new in each one's request."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._number = 0
        self._first_sent: dict[tuple[str, int | None], int] = {}
        """The call that first had each system prompt, list of tools and set of options."""

    def step(self, request: SentRequest | None, facts: Sequence[str]) -> Step:
        self._number += 1
        parts = list(self._request(request)) if request else []
        return Step("call", title=f"call {self._number}", facts=facts, request=parts)

    def _request(self, request: SentRequest) -> Iterator[Step]:
        places = {"options": request.options, "system prompt": request.system, "tools": request.tools}
        repeated: dict[int, list[str]] = defaultdict(list)
        for part, place in places.items():
            if (part, place) in self._first_sent:
                repeated[self._first_sent[part, place]].append(part)
            elif place is not None:
                self._first_sent[part, place] = self._number
                yield from self._part(part, place)
        for first, (*others, last) in repeated.items():
            parts = f"{', '.join(others)} and {last}" if others else last
            yield Step("as before", f"the {parts} of call {first}")
        for message in request.messages:
            if isinstance(message, Message):
                yield from _message_steps(message)
            else:
                yield Step("as before", f"{_span(*message)} of call {request.continues}")

    def _part(self, part: str, place: int) -> Iterator[Step]:
        transcript = self._transcript
        if part == "system prompt":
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
    """A range of messages, in words."""
    if not start:
        return "the first message" if end == 1 else f"the first {count(end, 'message')}"
    return f"message {end}" if end - start == 1 else f"messages {start + 1} to {end}"


def _call_facts(call: ModelCall) -> list[str]:
    """One model call's model, tokens, cost and time, each in a few words."""
    usage = call.usage
    facts = [call.model] if call.model else []
    if usage.input_tokens is not None and usage.output_tokens is not None:
        cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
        facts.append(f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out")
    elif usage.calls:
        facts.append("tokens unknown")
    if usage.calls:
        facts.append(cost_text(usage.cost))
    facts.append(seconds(call.seconds))
    if call.unread:
        facts.append("aes could not read all of the answer")
    return facts


def trial_facts(trial: Trial) -> list[str]:
    """One trial's score, time, models, usage and ending, each in a few words."""
    facts = [] if trial.score is None else [f"score {score(trial.score)}"]
    if trial.seconds is not None:
        facts.append(seconds(trial.seconds))
    facts += trial.models
    for label, usage in (("", trial.usage), ("judges: ", trial.judge_usage), ("user: ", trial.simulator_usage)):
        if usage.calls:
            facts.append(label + usage_text(usage_totals([usage])))
    if trial.ending:
        facts.append(_ENDINGS.get(trial.ending, trial.ending))
    if trial.answers_only:
        facts.append("answers only")
    return facts


def find_case(cases: Sequence[AnyCase], name: str, owner: str, lister: str) -> AnyCase:
    """The one case with this `suite/id`, or else this id. Raises `AesError` if there is none, or several.

    The error says that `owner` lacks it, and that the command `lister` lists the cases.
    """
    found = [case for case in cases if case_name(case.key) == name] or [case for case in cases if case.id == name]
    if len(found) > 1:
        names = ", ".join(case_name(case.key) for case in found[:10])
        raise AesError(f'{len(found):,} cases have the id "{name}". Give one with its suite: {names}.')
    if not found:
        known = {case_name(case.key) if "/" in name else case.id for case in cases}
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else f"List its cases with: {lister}"
        raise AesError(f'{owner} has no case "{name}". {remedy}')
    return found[0]


def show_case(run: Run, case: CaseResult, *, verbose: bool = False, requests: bool = False) -> None:
    """Print each trial of a case. `verbose` adds the system prompts, and `requests` what each model call was sent."""
    screen = Screen()
    name = one_line(case_name(case.key))
    label = f" ({run.info.label})" if run.info.label else ""
    screen.line((f"{name} ", "bold"), styled_status(case.status), (f"  {case_place(case)}".rstrip(), "dim"))
    screen.line(f"run {run.info.id}{label}, {run.info.source}, {run.info.started}", style="dim")
    if was_repeated(case):
        screen.line(trials_passed(case))
    if not case.trials and case.reason:
        screen.line(case.reason, indent=2)
    for number, trial in enumerate(case.trials, 1):
        if len(case.trials) > 1:
            screen.line((f"Trial {number} of {len(case.trials)} ", "bold"), styled_status(trial.status), gap=True)
        transcript = trial.transcript
        _show_conversation(screen, transcript, verbose, requests)
        _show_outcome(screen, trial, transcript)
    sys.stdout.flush()


def _show_conversation(screen: Screen, transcript: Transcript, verbose: bool, requests: bool) -> None:
    lacks_requests = requests and not _has_requests(transcript)
    if lacks_requests:
        screen.line(_NO_REQUESTS, style="yellow", gap=True)
    if lacks_requests or (verbose and not requests):  # Otherwise the prompts are shown in the requests, if at all.
        for prompt in transcript.system_prompts:
            _labelled(screen, "system", prompt, "dim", gap=True)
    screen.wants_gap = True
    for step in _conversation(transcript):
        if step.kind == "turn":
            screen.line(step.title, style="bold", gap=True)
        elif step.kind != "call":
            _show_step(screen, step)
        elif requests:
            _labelled(screen, step.title, ", ".join(step.facts), "dim")
            for part in step.request:
                _show_step(screen, part, indent=_LABEL_WIDTH)


def _show_outcome(screen: Screen, trial: Trial, transcript: Transcript) -> None:
    screen.wants_gap = bool(trial.verdicts)
    for step in map(_verdict_step, trial.verdicts):
        first, _, rest = step.text.partition("\n")
        screen.line(styled_status(Status(step.status), _LABEL_WIDTH), f"{step.title}: {first}" if first else step.title)
        if rest:
            screen.line(rest, indent=_LABEL_WIDTH)
        if len(step.items) > 1:  # The reason tells of the only one.
            for item in step.items:
                screen.line(f"not met: {item}", style="dim", indent=_LABEL_WIDTH)
    for event in trial.safety_events:
        _labelled(screen, "safety", f"{event.severity}: {event.type} in turn {event.turn}: {event.evidence}", "red")
    if lines := _reason_beyond_verdicts(trial):
        screen.line(styled_status(trial.status), gap=True)
        screen.details(lines, indent=2)
    for step in _afterwards(trial, transcript):
        _labelled(screen, step.kind, step.text, gap=True)
    if facts := trial_facts(trial):
        screen.line("; ".join(facts), style="dim", gap=True)


def _show_step(screen: Screen, step: Step, indent: int = 0) -> None:
    text = step.text
    if step.kind == "tool":
        text = f"{step.title}({text})"
    elif step.title:
        text = f"{step.title}: {text}"
    if step.facts:
        text += f"  ({', '.join(step.facts)})"
    _labelled(screen, step.kind, text, _STYLES.get(step.kind, "dim"), indent)


def _labelled(screen: Screen, label: str, text: str, style: str = "", indent: int = 0, *, gap: bool = False) -> None:
    """Write a text to the right of its label."""
    first, _, rest = text.rstrip("\n").partition("\n")
    screen.line((f"{label} ".ljust(_LABEL_WIDTH), "cyan"), (first.removesuffix("\r"), style), indent=indent, gap=gap)
    if rest:
        screen.line(rest, style=style, indent=indent + _LABEL_WIDTH)
