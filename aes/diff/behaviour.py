"""What an agent does differently from before: in one case, and in what a run spends."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from msgspec import Struct

from aes.data.result import CaseResult, Key, Trial
from aes.data.text import as_text, quote
from aes.data.transcript import ToolCall, Transcript, Usage
from aes.data.verdict import Finding, Status
from aes.diff.summary import mean
from aes.replay.drift import changed_lines, json_path

_MOST_ARGUMENTS = 6


class Shift(Struct, frozen=True):
    """One difference between an old result and a new one."""

    kind: str
    """`tool_call`, `answer`, `verdict` or `safety_event`."""
    what: str
    lines: tuple[str, ...] = ()
    """The changed lines, each starting with `- ` or `+ `."""


class Moved(Struct, frozen=True):
    """A figure before and now. None is unknown."""

    old: float | None
    new: float | None


class Effort(Struct, frozen=True):
    """Means for one trial, over the cases that two runs both judged: more cases or trials are not a change."""

    cases: int
    input_tokens: Moved
    output_tokens: Moved
    cost: Moved
    seconds: Moved


def contrast(old: CaseResult, new: CaseResult) -> tuple[Trial | None, Trial | None]:
    """The trial from each side that best shows what is different."""

    def pick(case: CaseResult, other: CaseResult) -> Trial | None:
        seen = {trial.behaviour for trial in other.trials}
        return min(case.trials, key=lambda t: (t.status is not case.status, t.behaviour in seen), default=None)

    return pick(old, new), pick(new, old)


def shifts(old: CaseResult, new: CaseResult) -> list[Shift]:
    """The differences, causes before effects. A stale case has none: its agent was stopped part of the way."""
    before, after = contrast(old, new)
    if not before or not after or Status.STALE in (before.status, after.status):
        return []
    was, now = before.transcript, after.transcript
    found: list[Shift | None] = []
    if was.turns and now.turns:
        found += [_first_call(was.tool_calls, now.tool_calls), _first_answer(was, now)]
    return [shift for shift in (*found, *_verdicts(before, after), *_events(old, new)) if shift]


def _first_answer(old: Transcript, new: Transcript) -> Shift | None:
    for number, (was, now) in enumerate(zip(old.turns, new.turns, strict=False), 1):
        if was.output != now.output:
            which = f" in turn {number}" if len(new.turns) > 1 else ""
            return Shift("answer", f"the answer{which} changed", changed_lines(was.output, now.output))
    if len(old.turns) != len(new.turns):
        return Shift("answer", f"the number of turns went from {len(old.turns)} to {len(new.turns)}")
    return None


def call_text(call: ToolCall, most: int = 200) -> str:
    return f"{call.name}({'' if call.arguments in (None, {}) else quote(call.arguments, most)})"


def _first_call(old: Sequence[ToolCall], new: Sequence[ToolCall]) -> Shift | None:
    for number, (was, now) in enumerate(zip_longest(old, new), 1):
        name = f"tool call {number}"
        if not was or not now or was.name != now.name:
            what = "is new" if not was else "is no longer made" if not now else "is to another tool"
            lines = tuple(f"{sign} {call_text(call)}" for sign, call in (("-", was), ("+", now)) if call)
            return Shift("tool_call", f"{name} {what}", lines)
        if was.arguments != now.arguments:
            return Shift("tool_call", f"{name}, {now.name}, has other arguments", _deep(was.arguments, now.arguments))
        if was.answered and now.answered and was.result != now.result:
            return Shift("tool_call", f"{name}, {now.name}, has another result", _deep(was.result, now.result))
    return None


def _deep(old: Any, new: Any) -> tuple[str, ...]:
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


def subject(finding: Finding) -> str:
    """What a verdict is about, such as `turn 2, contains`."""
    name = f"policy {finding.policy}" if finding.policy else finding.judge
    return f"turn {finding.turn}, {name}" if finding.turn else name


def _verdicts(old: Trial, new: Trial) -> Iterator[Shift]:
    before = {(finding.check, finding.turn): finding.status for finding in old.verdicts}
    for finding in new.verdicts:
        was = before.get((finding.check, finding.turn))
        if was is not finding.status and (was or finding.status is not Status.PASSED):
            story = f"{was} before, {finding.status} now" if was else f"new, and {finding.status}"
            yield Shift("verdict", f"{subject(finding)}: {story}")


def _events(old: CaseResult, new: CaseResult) -> Iterator[Shift]:
    before, after = ({e.type: e for trial in case.trials for e in trial.safety_events} for case in (old, new))
    for story, these, others in (("is newly breached", after, before), ("is no longer breached", before, after)):
        for name, event in these.items():
            if name not in others:
                yield Shift("safety_event", f"policy {name} ({event.severity}) {story}")


def effort(old: Mapping[Key, CaseResult], new: Iterable[CaseResult]) -> Effort | None:
    pairs = [(_measured(old[case.key]), _measured(case)) for case in new if case.key in old]
    if not (pairs := [pair for pair in pairs if all(pair)]):
        return None
    before, after = (_means(side) for side in zip(*pairs, strict=True))
    return Effort(len(pairs), *map(Moved, before, after))


def _measured(case: CaseResult) -> list[Trial]:
    """A crash, as on a refused call, would look like a saving. So would a baseline's line without its recording."""
    judged = [trial for trial in case.trials if trial.status in (Status.PASSED, Status.FAILED)]
    return [trial for trial in judged if trial.usage.calls or trial.seconds is not None]


def _means(cases: Sequence[list[Trial]]) -> list[float | None]:
    rows = []
    for trials in cases:
        used = Usage.total(trial.usage for trial in trials)
        totals = (used.input_tokens, used.output_tokens, used.cost) if used.calls else (0, 0, 0)
        rows.append([*(None if n is None else n / len(trials) for n in totals), mean([t.seconds for t in trials])])
    called = any(trial.usage.calls for trials in cases for trial in trials)
    *usage, seconds = zip(*rows, strict=True)
    return [*(mean(column) if called and None not in column else None for column in usage), mean(seconds)]
