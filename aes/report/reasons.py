"""Why one case stands as it does, in words that every format shares. Nothing is escaped."""

import shlex
from collections.abc import Sequence

from aes.data.result import CaseResult, Key, Trial
from aes.data.text import clip, count
from aes.data.verdict import Finding, Severity, Status
from aes.diff.behaviour import subject
from aes.diff.gate import Change, Diff, Grounds
from aes.report import Report
from aes.report.figures import score

LONGEST_REASON = 2000
_MOST_VERDICTS = 5
_MOST_FILES = 4
_GROUNDS = {
    Grounds.SAME_TAKES: "the model's answers are as they were, so the code or a check changed",
    Grounds.SIGNIFICANT: "the fall is beyond noise",
    Grounds.COLLAPSED: "it was reliable, and now hardly ever passes",
    Grounds.UNCONFIRMED: "no further trials were run to rule out noise",
}


def name(key: Key) -> str:
    return "/".join(filter(None, key))


def place(case: CaseResult) -> str:
    return f"{case.file}:{case.line}" if case.file and case.line else case.file


def one_line(text: str, most: int = 300) -> str:
    return " ".join(clip(text, most).split())


def outcomes(report: Report) -> dict[Key, str]:
    """A word for each case of which the comparison says more than its status does."""
    diff = report.gate.diff or Diff("")
    lists = {
        "changed": diff.changed,
        "new": diff.added,
        "fixed": diff.fixes,
        "flaky": diff.flaky,
        "known failure": diff.known_failures,
        "regressed": diff.regressions,
    }
    return {change.key: word for word, changes in lists.items() for change in changes}


def regressions(report: Report) -> dict[Key, Change]:
    return {change.key: change for change in report.gate.diff.regressions} if report.gate.diff else {}


def explain(report: Report, case: CaseResult, regression: Change | None) -> list[str]:
    """All that there is to say about a case that did not pass."""
    lines = [evidence(regression)] if regression else []
    return [*lines, *why(case), *shift_lines(report, case, ("tool_call", "answer"))]


def evidence(change: Change) -> str:
    settled = change.new and change.new.status in (Status.PASSED, Status.FAILED)
    grounds = f" ({change.evidence}: {_GROUNDS[change.evidence]})" if change.evidence and settled else ""
    return change.reason + grounds


def why(case: CaseResult) -> list[str]:
    unpassed = (trial for trial in case.trials if trial.status is not Status.PASSED)
    trial = next(unpassed, None) if case.passed else case.telling
    lines = [tally(case)] if len(case.trials) > 1 or (case.confirmation and case.confirmation.trials) else []
    lines += trial_lines(trial) if trial else [case.reason] if case.reason else []
    events = dict.fromkeys(event for trial in case.trials for event in trial.safety_events)
    serious = [event for event in events if event.severity.reaches(Severity.HIGH)]
    return lines + [f"{event.severity} safety event: {event.type}" for event in serious[:1]]


def tally(case: CaseResult) -> str:
    extra = case.confirmation
    more = f", then {extra} confirmation trials" if extra and extra.trials else ""
    return f"{case.counts} trials passed{more}"


def verdict_line(finding: Finding) -> str:
    status = "" if finding.status is Status.FAILED else f" is {finding.status}"
    optional = "" if finding.required else " (not required)"
    return f"{subject(finding)}{status}{optional}: {clip(finding.reason, LONGEST_REASON)}"


def trial_lines(trial: Trial) -> list[str]:
    if trial.drift:
        return [line for drift in trial.drift for line in (drift.cause, *drift.lines)]
    if trial.traceback:
        return [clip(trial.reason, LONGEST_REASON), trial.traceback.rstrip()]
    unmet = [f for f in trial.verdicts if f.status not in (Status.PASSED, Status.SKIPPED) and not f.aside]
    unmet.sort(key=lambda finding: not finding.required)
    lines = [verdict_line(finding) for finding in unmet[:_MOST_VERDICTS]]
    if len(unmet) > _MOST_VERDICTS:
        lines.append(f"… and {count(len(unmet) - _MOST_VERDICTS, 'more check')}")
    if trial.reason and not any(trial.reason.startswith(subject(finding)) for finding in unmet):
        reason = clip(trial.reason, LONGEST_REASON)
        repeated = next((line for finding in unmet if (line := f" {subject(finding)}: ") in reason), None)
        lines.insert(0, reason.partition(repeated)[0] if repeated else reason)
    return lines


def trouble(trial: Trial) -> list[str]:
    """Why a trial did not pass, where its verdicts alone do not say."""
    beyond = trial.drift or trial.fault or not trial.verdicts or "min_score" in trial.failing
    return trial_lines(trial) if beyond else []


def verdict_note(finding: Finding) -> str:
    partly = f" {score(finding.score)}" if finding.score not in (None, 0, 1) else ""
    return partly + (" (not counted)" if finding.aside else "" if finding.required else " (not required)")


def shift_lines(report: Report, case: CaseResult, kinds: Sequence[str] = ()) -> list[str]:
    wanted = (shift for shift in report.shifts(case) if report.is_diff or not kinds or shift.kind in kinds)
    return [line for shift in wanted for line in (shift.what + ":" * bool(shift.lines), *shift.lines)]


def record_command(cases: Sequence[CaseResult]) -> str:
    files = list(dict.fromkeys(case.file for case in cases))
    return shlex.join(["aes", "record", *(files if all(files) and len(files) <= _MOST_FILES else ())])
