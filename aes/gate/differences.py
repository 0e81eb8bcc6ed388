"""What an agent does differently from before, for reports: in one case, in what a run uses, and in its prompts."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Kind, Request, agent_requests
from aes.core.jsonpath import path_text
from aes.core.result import CaseResult, Drift, Key, Trial
from aes.core.text import as_text, dumps, quote
from aes.core.transcript import ToolCall, Transcript, Usage
from aes.core.verdict import JUDGED, Status, finding_name
from aes.gate.baseline import safety_events
from aes.gate.summary import mean
from aes.providers.api import Prompt
from aes.recording.drift import changed_lines, code_changed, prompt_drifts
from aes.recording.match import Matcher
from aes.recording.take import Take

BodyToShow = Callable[[Request], Any]
"""Gives a request's body without what is ignored or must be hidden."""

Lines = tuple[str, ...]
"""The changed lines of a diff, each starting with `- ` or `+ `."""

_MOST_ARGUMENTS = 6
_NEAR = 8
_ALIKE = 0.5
"""The share of their words by which two later prompts are taken for one that was edited, and not for two agents'."""


class BehaviourChange(Struct, frozen=True):
    """One difference between an old result and a new one."""

    kind: str
    """`tool_call`, `answer`, `verdict` or `safety_event`."""
    what: str
    lines: Lines = ()


class OldAndNew(Struct, frozen=True):
    """A figure before and now. None is unknown."""

    old: float | None
    new: float | None


class UsageChange(Struct, frozen=True):
    """Means for one trial, over the cases that two runs both judged: more cases or trials are not a change."""

    cases: int
    input_tokens: OldAndNew
    output_tokens: OldAndNew
    cost: OldAndNew
    seconds: OldAndNew
    reusable_share: OldAndNew
    """Over those of the cases in which, both times, a model call continued another."""


class Cause(Struct, frozen=True):
    """A change to a prompt, a model or a tool, and the cases that were recorded again with it."""

    what: str
    lines: Lines
    cases: tuple[Key, ...]
    removed: tuple[str, ...] = ()
    """As in a `Drift`."""


def behaviour_changes(old: CaseResult, new: CaseResult) -> list[BehaviourChange]:
    """Return the differences, causes before effects. A stale case has none: its agent was stopped part of the way."""
    before, after = contrasting_trials(old, new)
    if not before or not after or Status.STALE in (before.status, after.status):
        return []
    was, now = before.transcript, after.transcript
    is_rebuilt = not (before.verdicts and after.verdicts)
    calls = [_recorded_calls(side) if is_rebuilt else side.tool_calls for side in (was, now)]
    is_reshuffled = _calls_of(before) != _calls_of(after) and _ways(old) == _ways(new) and old.status is new.status
    call = None if is_reshuffled else _first_call(*calls)
    firsts = [call, _first_answer(was, now)] if was.turns and now.turns else []
    events = [*_events_only_in(new, old, "newly"), *_events_only_in(old, new, "no longer")]
    return [*filter(None, firsts), *_verdict_changes(before, after), *events]


def contrasting_trials(old: CaseResult, new: CaseResult) -> tuple[Trial | None, Trial | None]:
    """Return the trial from each side that best shows what is different."""
    return _most_unlike(old, new), _most_unlike(new, old)


def _most_unlike(case: CaseResult, other: CaseResult) -> Trial | None:
    """Return a trial that has the case's status and did what none of the other's did, as far as there is one."""
    seen = {trial.behaviour for trial in other.trials}
    ways = _ways(other)

    def likeness(trial: Trial) -> tuple[bool, ...]:
        return trial.status is not case.status, _calls_of(trial) in ways, trial.behaviour in seen

    return min(case.trials, key=likeness, default=None)


def _ways(case: CaseResult) -> set[str]:
    """Return each distinct series of tool calls that the case's trials made."""
    return set(map(_calls_of, case.trials))


def _calls_of(trial: Trial) -> str:
    return dumps([[call.name, call.arguments] for call in _recorded_calls(trial.transcript)])


def _recorded_calls(transcript: Transcript) -> Sequence[ToolCall]:
    """Return the tool calls that a result rebuilt from its recording has too: the model's, where aes saw a model."""
    asked = [call for turn in transcript.turns for call in turn.model_calls]
    return [call for model_call in asked for call in model_call.tool_calls] if asked else transcript.tool_calls


def _first_answer(old: Transcript, new: Transcript) -> BehaviourChange | None:
    for number, (was, now) in enumerate(zip(old.turns, new.turns, strict=False), 1):
        if was.output != now.output:
            which = f" in turn {number}" if len(new.turns) > 1 else ""
            return BehaviourChange("answer", f"the answer{which} changed", changed_lines(was.output, now.output))
    if len(old.turns) != len(new.turns):
        return BehaviourChange("answer", f"the number of turns went from {len(old.turns)} to {len(new.turns)}")
    return None


def _first_call(old: Sequence[ToolCall], new: Sequence[ToolCall]) -> BehaviourChange | None:
    for number, (was, now) in enumerate(zip_longest(old, new), 1):
        name = f"tool call {number}"
        if was is None:
            return BehaviourChange("tool_call", f"{name} is new", (_call_line("+", now),))
        if now is None:
            return BehaviourChange("tool_call", f"{name} is no longer made", (_call_line("-", was),))
        if was.name != now.name:
            lines = _call_line("-", was), _call_line("+", now)
            return BehaviourChange("tool_call", f"{name} is to another tool", lines)
        name += f", {now.name},"
        if was.arguments != now.arguments:
            return BehaviourChange("tool_call", f"{name} has other arguments", _json_diff(was.arguments, now.arguments))
        if was.not_run != now.not_run:
            return BehaviourChange("tool_call", f"{name} {'no longer runs' if now.not_run else 'now runs'}")
        if was.answered and now.answered and was.result != now.result:
            return BehaviourChange("tool_call", f"{name} has another result", _json_diff(was.result, now.result))
    return None


def _call_line(sign: str, call: ToolCall) -> str:
    return f"{sign} {call.name}({'' if call.arguments in (None, {}) else quote(call.arguments)})"


def _json_diff(old: Any, new: Any) -> Lines:
    """Return a line for each value that differs, with its path."""
    if not isinstance(old, dict | list) or type(old) is not type(new):
        return changed_lines(as_text(old), as_text(new))
    from deepdiff import DeepDiff
    from deepdiff.helper import notpresent

    tree = DeepDiff(old, new, view="tree", threshold_to_diff_deeper=0, ignore_private_variables=False)
    levels = [level for kind in tree.values() for level in kind]
    by_path = [(path_text(tuple(level.path(output_format="list"))), level) for level in levels]
    lines = [
        f"{sign} {path}: {quote(value)}"
        for path, level in sorted(by_path, key=itemgetter(0))[:_MOST_ARGUMENTS]
        for sign, value in (("-", level.t1), ("+", level.t2))
        if value is not notpresent
    ]
    more = len(levels) - _MOST_ARGUMENTS
    return (*lines, f"… and {more:,} more") if more > 0 else tuple(lines)


def _verdict_changes(old: Trial, new: Trial) -> Iterator[BehaviourChange]:
    before = {(finding.check, finding.turn): finding.status for finding in old.verdicts}
    if not before:  # A recording keeps only the checks that failed, and a crash has none. That makes no check new.
        was_failing = (each for each in new.verdicts if each.check in old.failing and each.status is Status.PASSED)
        yield from (
            BehaviourChange("verdict", f"{finding_name(each)}: failed before, passed now") for each in was_failing
        )
        return
    for finding in new.verdicts:
        was = before.get((finding.check, finding.turn))
        if finding.status is not (was or Status.PASSED):
            change = f"{was} before, {finding.status} now" if was else f"new, and {finding.status}"
            yield BehaviourChange("verdict", f"{finding_name(finding)}: {change}")


def _events_only_in(case: CaseResult, other: CaseResult, when: str) -> list[BehaviourChange]:
    shared = {event.type for event in safety_events(other)}
    severities = {event.type: event.severity for event in safety_events(case)}
    return [
        BehaviourChange("safety_event", f"policy {name} ({severity}) is {when} breached")
        for name, severity in severities.items()
        if name not in shared
    ]


def usage_change(old: Mapping[Key, CaseResult], new: Iterable[CaseResult]) -> UsageChange | None:
    """Return what a trial used before and now. None where no case was measured in both runs."""
    pairs = [(_measured(old[case.key]), _measured(case)) for case in new if case.key in old]
    pairs = [(was, now) for was, now in pairs if was and now]
    if not pairs:
        return None
    before, after = zip(*pairs, strict=True)
    input_tokens, output_tokens, cost, seconds = map(OldAndNew, _means(before), _means(after))
    shares = [(_case_mean(was, "reusable_share"), _case_mean(now, "reusable_share")) for was, now in pairs]
    shares = [pair for pair in shares if None not in pair]
    share = OldAndNew(mean([was for was, _ in shares]), mean([now for _, now in shares]))
    return UsageChange(len(pairs), input_tokens, output_tokens, cost, seconds, share)


def _measured(case: CaseResult) -> list[Trial]:
    """Return the trials to count. A crash, or a baseline's line without its recording, would look like a saving."""
    judged = [trial for trial in case.trials if trial.status in JUDGED]
    return [trial for trial in judged if trial.usage.calls or trial.seconds is not None]


def _case_mean(trials: list[Trial], figure: str) -> float | None:
    return mean([getattr(trial, figure) for trial in trials])


def _means(cases: Sequence[list[Trial]]) -> Iterator[float | None]:
    """Yield a trial's mean input tokens, output tokens, cost and seconds. Each case weighs the same.

    Each of the first three is None where some case does not know it, or where no case called a model.
    """
    usages = [Usage.total(trial.usage for trial in trials) for trials in cases]
    called_a_model = any(usage.calls for usage in usages)
    for figure in ("input_tokens", "output_tokens", "cost"):
        totals: list[Any] = [getattr(usage, figure) if usage.calls else 0 for usage in usages]
        is_known = called_a_model and None not in totals
        yield mean([total / len(trials) for total, trials in zip(totals, cases, strict=True)]) if is_known else None
    yield mean([_case_mean(trials, "seconds") for trials in cases])


def causes(takes: Iterable[tuple[Key, Take, Take]], to_show: BodyToShow) -> list[Cause]:
    """Return each change between the cases' old and new takes once: first those that remove lines, then the widest.

    A tool that ends otherwise comes before all, as a change to the prompt would hide that one to the code.
    What follows from a model's answer, such as a later message, is no cause.
    """
    cases: dict[Drift, dict[Key, None]] = defaultdict(dict)
    of_tools: dict[str, list[Key]] = defaultdict(list)
    for key, old, new in takes:
        for change in _other_outcomes(old, new):
            of_tools[change].append(key)
        for drift in _drifts(old, new, to_show):
            cases[replace(drift, uncut=())][key] = None
    found = [Cause(drift.cause, drift.lines, tuple(keys), drift.removed) for drift, keys in cases.items()]
    found.sort(key=lambda cause: (not cause.removed, -len(cause.cases)))
    return [*(Cause(what, (), tuple(keys)) for what, keys in of_tools.items()), *found]


def _other_outcomes(old: Take, new: Take) -> Iterator[str]:
    """Yield each tool that the model asks for in both takes, and that no longer ends in any way that it did."""
    for name, now in new.outcomes.items():
        if (was := old.outcomes.get(name)) and was.isdisjoint(now):
            yield f"the model asked for `{name}`, which {min(now)} (before, it {min(was)})"


def _drifts(old: Take, new: Take, to_show: BodyToShow) -> Iterator[Drift]:
    matcher = Matcher(_times(old), _times(new), model_api=True)
    before, after = _prompts(old, to_show), _prompts(new, to_show)
    if before and after:
        yield from prompt_drifts(before[0], after[0], matcher, {})
    for place, prompt in enumerate(after[1:], 1):
        nearest = max(
            before[max(place - _NEAR, 1) : place + _NEAR], key=lambda was: _likeness(was, prompt), default=None
        )
        if nearest and _likeness(nearest, prompt) >= _ALIKE:
            yield from prompt_drifts(nearest, prompt, matcher, {})
    old_code = _tool_code(old)
    yield from (code_changed(name) for name, code in _tool_code(new).items() if old_code.get(name, code) != code)


def _prompts(take: Take, to_show: BodyToShow) -> list[Prompt]:
    """Return the first call with each model, system prompt and set of tools. Only the very first keeps its messages."""
    firsts: dict[tuple[str, ...], Request] = {}
    for request in agent_requests(take.exchanges):
        if prompt := providers.read_prompt(request):
            firsts.setdefault((prompt.model, prompt.system, *prompt.tools), request)
    is_simulated = any(exchange.channel is Channel.SIMULATOR for exchange in take.exchanges)
    prompts: list[Prompt] = []
    for request in firsts.values():
        if prompt := providers.read_prompt(replace(request, body=to_show(request))):
            messages = () if prompts or is_simulated else prompt.messages
            # The id of the response that a call continues is new in every trial.
            options = {name: value for name, value in prompt.options.items() if not name.startswith("previous_")}
            prompts.append(replace(prompt, messages=messages, options=options))
    return prompts


def _likeness(old: Prompt, new: Prompt) -> float:
    before, after = ([prompt.model, *prompt.system.split(), *prompt.tools] for prompt in (old, new))
    return difflib.SequenceMatcher(None, before, after).quick_ratio()


def _tool_code(take: Take) -> dict[str, object]:
    calls = (request for request in agent_requests(take.exchanges) if request.kind is Kind.TOOL)
    return {call.url: call.body.get("code") for call in calls if isinstance(call.body, dict)}


def _times(take: Take) -> list[datetime]:
    return [datetime.fromisoformat(time) for time in (take.at, take.since) if time]
