"""Formats numbers, cases and trials as text for every report format. Nothing is escaped.

A rate keeps its denominator, and what is unknown is never shown as zero.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from aes.core.case import Case
from aes.core.result import CaseResult, Drift, Key, RunInfo, Trial
from aes.core.text import clip, count
from aes.core.verdict import JUDGED, Finding, Severity, Status, finding_name
from aes.gate.baseline import RegressionKind, safety_events
from aes.gate.summary import UsageTotals
from aes.history.trends import RunFigures
from aes.report.document import Notice
from aes.report.report import Report

LONGEST_REASON = 2000
WOULD_FAIL = "would fail as well, with the old answers"
_ROUNDING_ERROR = 1e-9
_MOST_VERDICTS = 5
_MOST_FILES = 4
_WHY_A_REGRESSION: dict[RegressionKind | None, str] = {
    RegressionKind.SAME_TAKES: "same takes: the model's answers are as they were, so the code or a check changed",
    RegressionKind.SIGNIFICANT: "significant: the fall is beyond noise",
    RegressionKind.COLLAPSED: "it was reliable, and now hardly ever passes",
}


def percent(rate: float) -> str:
    """A rate in whole per cent, never rounded to all or to none."""
    text = f"{rate:.0%}"
    is_between = _ROUNDING_ERROR < rate < 1 - _ROUNDING_ERROR
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if is_between else text


def points(difference: float) -> str:
    """A difference of two rates, in percentage points and with its sign."""
    return f"{difference * 100:+.1f}"


def score(value: float | None) -> str:
    """A score to two places, never rounded up to 1. Empty where there is none."""
    if value is None:
        return ""
    return "0.99" if 0.99 < value < 1 - _ROUNDING_ERROR else f"{value:.2f}"


def dollars(cost: float) -> str:
    """A cost, with as many places as a small sum needs."""
    if cost >= 0.1 or not cost:
        return f"${cost:,.2f}"
    return f"${cost:.4f}" if cost >= 0.001 else f"${cost:.6f}"


def seconds(value: float) -> str:
    return f"{value:,.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def written_or(unknown: str, value: float | None, written: Callable[[float], str]) -> str:
    """A figure as `written` gives it, or the text `unknown` where there is none."""
    return unknown if value is None else written(value)


def cost_text(cost: float | None) -> str:
    return written_or("cost unknown", cost, dollars)


def usage_text(usage: UsageTotals) -> str:
    """Calls, tokens and cost. A sum that lacks some trials is given as "at least"."""
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.unknown_tokens:
        some_are_known = usage.input_tokens or usage.output_tokens
        tokens = _at_least(tokens, usage.unknown_tokens) if some_are_known else "tokens unknown"
    cost = cost_text(usage.cost)
    if usage.cost is not None and usage.unknown_cost:
        cost = _at_least(cost, usage.unknown_cost)
    return f"{count(usage.calls, 'call')}, {tokens}, {cost}"


def _at_least(text: str, unknown_trials: int) -> str:
    return f"at least {text} (unknown in {count(unknown_trials, 'trial')})"


def one_line(text: str, most: int = 300) -> str:
    """The start of a text, with single spaces in place of its white space."""
    return " ".join(clip(text, most).split())


def case_name(key: Key) -> str:
    """`suite/id`, as the command line takes it."""
    return "/".join(filter(None, key))


def case_names(keys: Sequence[Key], most: int | None) -> str:
    """The first few names, and how many more there are."""
    names = [case_name(key) for key in keys[:most]]
    more = f" and {len(keys) - len(names):,} more" if len(keys) > len(names) else ""
    return ", ".join(names) + more


def case_place(case: Case | CaseResult) -> str:
    """`file:line`, or as much of that as is known."""
    return f"{case.file}:{case.line}" if case.file and case.line else case.file


def notice_place(notice: Notice) -> str:
    """The place of a notice's case. Empty where it is about several."""
    return case_place(notice.cases[0]) if len(notice.cases) == 1 else ""


def record_command(cases: Sequence[CaseResult]) -> str:
    """The command that records these cases. It names their files where they are few."""
    files = list(dict.fromkeys(case.file for case in cases))
    can_name_them = all(files) and len(files) <= _MOST_FILES
    return shlex.join(["aes", "record", *files]) if can_name_them else "aes record"


def explain(report: Report, case: CaseResult) -> list[str]:
    """The lines for a case that did not pass: its fall, what went wrong, what differs now, and what to do next."""
    changes = behaviour_lines(report, case, with_verdicts=report.is_diff)
    return [*fall_lines(report, case), *case_lines(case), *changes, *filter(None, [next_step(report, case)])]


def next_step(report: Report, case: CaseResult) -> str:
    """A sentence that ends in the command to run for this case. Empty where there is none."""
    if case.status is Status.STALE:
        return f"Record it with: {record_command([case])}"
    can_blame = not report.is_diff and "regressed" in report.labels_of(case)
    return f"Find the lines to blame with: aes blame {shlex.quote(case_name(case.key))}" if can_blame else ""


def fall_lines(report: Report, case: CaseResult) -> list[str]:
    """How far a case fell, and why that counts as a regression. Empty where it did not."""
    change = report.diff.undecided.get(case.key) or report.diff.regressions.get(case.key)
    if not change or change.evidence not in _WHY_A_REGRESSION or case.status not in JUDGED:
        return [change.reason] if change else []
    no_control = case.reruns and case.reruns.no_control
    line = f"{change.reason} ({_WHY_A_REGRESSION[change.evidence]})"
    return [f"{line}. The old agent was not asked again. {no_control}" if no_control else line]


def behaviour_lines(report: Report, case: CaseResult, *, with_verdicts: bool = True) -> list[str]:
    """How a case's tool calls and answers differ from before, and by default its verdicts and safety events."""
    lines = []
    for difference in report.behaviour_changes(case):
        if with_verdicts or difference.kind in ("tool_call", "answer"):
            lines += [f"{difference.what}:", *difference.lines] if difference.lines else [difference.what]
    return lines


def worst_trial(case: CaseResult) -> Trial | None:
    """The trial that best shows what is wrong: one with a severe safety event, or else one that did not pass."""

    def badness(trial: Trial) -> tuple[bool, bool]:
        is_severe = any(event.severity.reaches(Severity.HIGH) for event in trial.safety_events)
        return is_severe, trial.status is not Status.PASSED

    alike = [trial for trial in case.trials if case.passed or trial.status is case.status]
    return max(alike or case.trials[:1], key=badness, default=None)


def case_lines(case: CaseResult) -> list[str]:
    """What went wrong in a case, by its worst trial."""
    trial = worst_trial(case)
    lines = [trials_passed(case)] if was_repeated(case) and case.status is not Status.STALE else []
    if trial and trial.drift:
        lines += stale_lines(drifts_of(case), would_fail(case))
    elif trial and (trial.status is not Status.PASSED or trial.safety_events):
        lines += trial_lines(trial)
    elif case.reason:
        lines.append(case.reason)
    for event in safety_events(case):
        if event.severity.reaches(Severity.HIGH):
            return [*lines, f"{event.severity} safety event: {event.type}"]
    return lines


def drifts_of(case: CaseResult) -> list[Drift]:
    """Each distinct change that makes a case stale, those that remove lines first."""
    drifts = dict.fromkeys(drift for trial in case.trials for drift in trial.drift)
    return sorted(drifts, key=lambda drift: not drift.removed)


def would_fail(case: CaseResult) -> tuple[str, ...]:
    """What else is newly wrong in a stale case, once for each check. Some of its takes may still be fresh."""
    found: dict[str, str] = {}
    for trial in case.trials:
        is_new = trial.counted and (trial.fault or set(trial.failing).difference(trial.recorded_failing or ()))
        for failure in ["\n".join(trial_lines(trial))] if is_new else trial.would_fail:
            found.setdefault(failure.partition(": ")[0], failure)
    return tuple(found.values())


def stale_lines(drifts: Iterable[Drift], failures: Sequence[str]) -> list[str]:
    lines = [line for drift in drifts for line in (drift.cause, *drift.lines)]
    return [*lines, *([f"It {WOULD_FAIL}:", *failures] if failures else [])]


def was_repeated(case: CaseResult) -> bool:
    """Whether the case had more than one trial, confirmation trials included."""
    return len(case.trials) > 1 or bool(case.confirmation and case.confirmation.trials)


def trials_passed(case: CaseResult) -> str:
    then = f", then {case.confirmation} confirmation trials" if case.confirmation and case.confirmation.trials else ""
    control = f", and {case.reruns.control} of the old agent" if case.reruns and case.reruns.control else ""
    return f"{case.counts} trials passed{then}{control}"


def trial_lines(trial: Trial) -> list[str]:
    """Why a trial did not pass: its drift, or else its crash, or else the verdicts that were not met."""
    if trial.drift:
        return stale_lines(trial.drift, trial.would_fail)
    reason = clip(trial.reason, LONGEST_REASON)
    if trial.traceback:
        return [reason, trial.traceback.rstrip()]
    counted = (finding for finding in trial.verdicts if not finding.aside)
    unmet = [finding for finding in counted if finding.status not in (Status.PASSED, Status.SKIPPED)]
    unmet.sort(key=lambda finding: not finding.required)
    lines = [_verdict_line(finding) for finding in unmet[:_MOST_VERDICTS]]
    if len(unmet) > _MOST_VERDICTS:
        lines.append(f"… and {count(len(unmet) - _MOST_VERDICTS, 'more check')}")
    if names := "|".join(re.escape(finding_name(finding)) for finding in unmet):
        reason = re.split(f"^(?:{names})| (?:{names}): ", reason)[0]  # Up to where it begins to repeat a verdict.
    return [reason, *lines] if reason else lines


def _verdict_line(finding: Finding) -> str:
    status = "" if finding.status is Status.FAILED else f" is {finding.status}"
    optional = "" if finding.required else " (not required)"
    return f"{finding_name(finding)}{status}{optional}: {clip(finding.reason, LONGEST_REASON)}"


def run_facts(run: RunInfo | RunFigures, edits: object) -> str:
    """A run's kind, its time and the code that it judged, as far as they are known."""
    started = run.started and f"{run.started[:16].replace('T', ' ')} UTC"
    return ", ".join(filter(None, [run.source, started, run.commit and f"commit {commit_name(run.commit, edits)}"]))


def commit_name(commit: str | None, edits: object, branch: str = "") -> str:
    """Name the code that a run judged, so that a commit is not blamed for what was edited after it."""
    return f"{(commit or '')[:7]}{branch}{' with uncommitted edits' if edits else ''}"
