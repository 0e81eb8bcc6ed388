"""What an agent does differently from before: in one case, and in what a run spends."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Exchange, Kind, Request
from aes.core.result import CaseResult, Drift, Key, Trial
from aes.core.text import as_text, quote
from aes.core.transcript import ToolCall, Transcript, Usage
from aes.core.verdict import Finding, Severity, Status
from aes.gate.summary import mean
from aes.providers.api import Prompt
from aes.recording.drift import changed_lines, code_changed, json_path, prompt_drifts
from aes.recording.match import Matcher
from aes.recording.take import Recording, Take

_MOST_ARGUMENTS = 6


class BehaviourChange(Struct, frozen=True):
    """One difference between an old result and a new one."""

    kind: str
    """`tool_call`, `answer`, `verdict` or `safety_event`."""
    what: str
    lines: tuple[str, ...] = ()
    """The changed lines, each starting with `- ` or `+ `."""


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


def contrasting_trials(old: CaseResult, new: CaseResult) -> tuple[Trial | None, Trial | None]:
    """The trial from each side that best shows what is different."""

    def pick(case: CaseResult, other: CaseResult) -> Trial | None:
        seen = {trial.behaviour for trial in other.trials}

        def dullness(trial: Trial) -> tuple[bool, bool]:
            return trial.status is not case.status, trial.behaviour in seen

        return min(case.trials, key=dullness, default=None)

    return pick(old, new), pick(new, old)


def behaviour_changes(old: CaseResult, new: CaseResult) -> list[BehaviourChange]:
    """The differences, causes before effects. A stale case has none: its agent was stopped part of the way."""
    before, after = contrasting_trials(old, new)
    if not before or not after or Status.STALE in (before.status, after.status):
        return []
    was = before.transcript
    now = after.transcript
    found: list[BehaviourChange | None] = []
    if was.turns and now.turns:
        found.append(_first_call(was.tool_calls, now.tool_calls))
        found.append(_first_answer(was, now))
    found += _verdicts(before, after)
    found += _events(old, new)
    return [shift for shift in found if shift]


def _first_answer(old: Transcript, new: Transcript) -> BehaviourChange | None:
    for number, (was, now) in enumerate(zip(old.turns, new.turns, strict=False), 1):
        if was.output != now.output:
            which = f" in turn {number}" if len(new.turns) > 1 else ""
            return BehaviourChange("answer", f"the answer{which} changed", changed_lines(was.output, now.output))
    if len(old.turns) != len(new.turns):
        return BehaviourChange("answer", f"the number of turns went from {len(old.turns)} to {len(new.turns)}")
    return None


def call_text(call: ToolCall, most: int = 200) -> str:
    """A call as one line, with at most about `most` characters of its arguments."""
    arguments = "" if call.arguments in (None, {}) else quote(call.arguments, most)
    return f"{call.name}({arguments})"


def _first_call(old: Sequence[ToolCall], new: Sequence[ToolCall]) -> BehaviourChange | None:
    for number, (was, now) in enumerate(zip_longest(old, new), 1):
        name = f"tool call {number}"
        if was is None:
            return BehaviourChange("tool_call", f"{name} is new", (f"+ {call_text(now)}",))
        if now is None:
            return BehaviourChange("tool_call", f"{name} is no longer made", (f"- {call_text(was)}",))
        if was.name != now.name:
            return BehaviourChange(
                "tool_call", f"{name} is to another tool", (f"- {call_text(was)}", f"+ {call_text(now)}")
            )
        if was.arguments != now.arguments:
            return BehaviourChange(
                "tool_call", f"{name}, {now.name}, has other arguments", _differences(was.arguments, now.arguments)
            )
        if was.not_run != now.not_run:
            return BehaviourChange(
                "tool_call", f"{name}, {now.name}, {'no longer runs' if now.not_run else 'now runs'}"
            )
        if was.answered and now.answered and was.result != now.result:
            return BehaviourChange(
                "tool_call", f"{name}, {now.name}, has another result", _differences(was.result, now.result)
            )
    return None


def _differences(old: Any, new: Any) -> tuple[str, ...]:
    """The values that differ, each with its path."""
    if not isinstance(old, dict | list) or type(old) is not type(new):
        return changed_lines(as_text(old), as_text(new))
    from deepdiff import DeepDiff
    from deepdiff.helper import notpresent

    tree = DeepDiff(old, new, view="tree", threshold_to_diff_deeper=0, ignore_private_variables=False)
    levels = [(json_path(tuple(level.path(output_format="list"))), level) for kind in tree.values() for level in kind]
    lines = [
        f"{sign} {path}: {quote(value)}"
        for path, level in sorted(levels, key=lambda pair: pair[0])[:_MOST_ARGUMENTS]
        for sign, value in (("-", level.t1), ("+", level.t2))
        if value is not notpresent
    ]
    more = len(levels) - _MOST_ARGUMENTS
    return (*lines, f"… and {more:,} more") if more > 0 else tuple(lines)


def finding_name(finding: Finding) -> str:
    """What a verdict is about, such as `turn 2, contains`."""
    name = f"policy {finding.policy}" if finding.policy else finding.judge
    return f"turn {finding.turn}, {name}" if finding.turn else name


def _verdicts(old: Trial, new: Trial) -> Iterator[BehaviourChange]:
    if not old.verdicts:  # A commit keeps none, and a crash has none. That makes no check new.
        return
    before = {(finding.check, finding.turn): finding.status for finding in old.verdicts}
    for finding in new.verdicts:
        was = before.get((finding.check, finding.turn))
        if was is None and finding.status is not Status.PASSED:
            yield BehaviourChange("verdict", f"{finding_name(finding)}: new, and {finding.status}")
        elif was is not None and was is not finding.status:
            yield BehaviourChange("verdict", f"{finding_name(finding)}: {was} before, {finding.status} now")


def _events(old: CaseResult, new: CaseResult) -> Iterator[BehaviourChange]:
    before = _severities(old)
    after = _severities(new)
    for name, severity in after.items():
        if name not in before:
            yield BehaviourChange("safety_event", f"policy {name} ({severity}) is newly breached")
    for name, severity in before.items():
        if name not in after:
            yield BehaviourChange("safety_event", f"policy {name} ({severity}) is no longer breached")


def _severities(case: CaseResult) -> dict[str, Severity]:
    return {event.type: event.severity for trial in case.trials for event in trial.safety_events}


def usage_change(old: Mapping[Key, CaseResult], new: Iterable[CaseResult]) -> UsageChange | None:
    """What a trial took before and now. None where no case was measured in both runs."""
    before = []
    after = []
    for case in new:
        was = _measured(old[case.key]) if case.key in old else []
        now = _measured(case)
        if was and now:
            before.append(was)
            after.append(now)
    if not before:
        return None
    return UsageChange(
        cases=len(before),
        input_tokens=OldAndNew(_mean_usage(before, "input_tokens"), _mean_usage(after, "input_tokens")),
        output_tokens=OldAndNew(_mean_usage(before, "output_tokens"), _mean_usage(after, "output_tokens")),
        cost=OldAndNew(_mean_usage(before, "cost"), _mean_usage(after, "cost")),
        seconds=OldAndNew(_mean_seconds(before), _mean_seconds(after)),
        reusable_share=_reusable_shares(before, after),
    )


def _measured(case: CaseResult) -> list[Trial]:
    """A crash, as on a refused call, would look like a saving. So would a baseline's line without its recording."""
    judged = [trial for trial in case.trials if trial.status in (Status.PASSED, Status.FAILED)]
    return [trial for trial in judged if trial.usage.calls or trial.seconds is not None]


def _mean_usage(cases: Sequence[list[Trial]], figure: str) -> float | None:
    """Each case weighs the same. None where any case's figure is unknown, or no case called a model."""
    if not any(trial.usage.calls for trials in cases for trial in trials):
        return None
    means = []
    for trials in cases:
        used = Usage.total(trial.usage for trial in trials)
        total = getattr(used, figure) if used.calls else 0
        if total is None:
            return None
        means.append(total / len(trials))
    return mean(means)


def _mean_seconds(cases: Sequence[list[Trial]]) -> float | None:
    return mean([mean([trial.seconds for trial in trials]) for trials in cases])


def _reusable_shares(before: Sequence[list[Trial]], after: Sequence[list[Trial]]) -> OldAndNew:
    def share(trials: list[Trial]) -> float | None:
        return mean([trial.reusable_share for trial in trials])

    pairs = [pair for pair in zip(map(share, before), map(share, after), strict=True) if None not in pair]
    return OldAndNew(mean([old for old, _ in pairs]), mean([new for _, new in pairs]))


BodyToShow = Callable[[Request], Any]
"""Gives a request's body without what is ignored or must be hidden."""

_ALIKE = 0.5
"""The share of their words by which two later prompts are taken for one that was edited, and not for two agents'."""


class Cause(Struct, frozen=True):
    what: str
    lines: tuple[str, ...]
    """The changed lines, each starting with `- ` or `+ `."""
    cases: tuple[Key, ...]


def causes(old: Mapping[Key, Recording], new: Mapping[Key, Recording], to_show: BodyToShow) -> list[Cause]:
    """Each change to a prompt, a model or a tool once, the one that reaches most cases first.

    Every case of `new` is in `old`. What follows from a model's answer, such as a later message, is no cause.
    """
    cases: dict[Drift, dict[Key, None]] = defaultdict(dict)
    for key, recording in new.items():
        for drift in _drifts(old[key].takes[0], recording.takes[0], to_show):
            cases[Drift(drift.cause, drift.lines)][key] = None
    found = [Cause(drift.cause, drift.lines, tuple(keys)) for drift, keys in cases.items()]
    return sorted(found, key=lambda cause: -len(cause.cases))


def _drifts(old: Take, new: Take, to_show: BodyToShow) -> Iterator[Drift]:
    matcher = Matcher(_times(old), _times(new), model_api=True)
    before = _prompts(old, to_show)
    after = _prompts(new, to_show)
    if before and after:
        yield from prompt_drifts(before[0], after[0], matcher)
    for prompt in after[1:]:
        nearest = max(before[1:], key=lambda was: _likeness(was, prompt), default=None)
        if nearest and _likeness(nearest, prompt) >= _ALIKE:
            yield from prompt_drifts(nearest, prompt, matcher)
    old_code = _tool_code(old)
    for name, code in _tool_code(new).items():
        if old_code.get(name, code) != code:
            yield code_changed(name)


def _prompts(take: Take, to_show: BodyToShow) -> list[Prompt]:
    """The first call with each model, system prompt and set of tools. Only the very first keeps its messages."""
    firsts: dict[tuple[str, ...], Request] = {}
    for exchange in _of_the_agent(take, Kind.HTTP):
        if prompt := providers.read_prompt(exchange.request):
            firsts.setdefault((prompt.model, prompt.system, *prompt.tools), exchange.request)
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
    calls = (exchange.request for exchange in _of_the_agent(take, Kind.TOOL))
    return {call.url: call.body.get("code") for call in calls if isinstance(call.body, dict)}


def _of_the_agent(take: Take, kind: Kind) -> Iterator[Exchange]:
    return (each for each in take.exchanges if each.channel is Channel.AGENT and each.request.kind is kind)


def _times(take: Take) -> list[datetime]:
    return [datetime.fromisoformat(time) for time in (take.at, take.since) if time]
