"""Why one case stands as it does, in words that every format shares. Nothing is escaped."""

import shlex
from collections.abc import Sequence

from aes.core.result import CaseResult, Key, Trial
from aes.core.text import clip, count
from aes.core.verdict import Finding, Severity, Status
from aes.gate.decision import Change, RegressionKind
from aes.gate.differences import finding_name
from aes.report.figures import score
from aes.report.report import Report

LONGEST_REASON = 2000
_MOST_VERDICTS = 5
_MOST_FILES = 4
_GROUNDS = {
    RegressionKind.SAME_TAKES: "the model's answers are as they were, so the code or a check changed",
    RegressionKind.SIGNIFICANT: "the fall is beyond noise",
    RegressionKind.COLLAPSED: "it was reliable, and now hardly ever passes",
    RegressionKind.UNCONFIRMED: "no further trials were run to rule out noise",
}


def case_name(key: Key) -> str:
    """`suite/id`, as the command line takes it."""
    return "/".join(filter(None, key))


def case_place(case: CaseResult) -> str:
    """`file:line`, or as much of that as is known."""
    return f"{case.file}:{case.line}" if case.file and case.line else case.file


def one_line(text: str, most: int = 300) -> str:
    return " ".join(clip(text, most).split())


def change_words(report: Report) -> dict[Key, str]:
    """A word for each case of which the comparison says more than its status does."""
    return {change.key: word for word, changes in changes_by_word(report).items() for change in changes}


def changes_by_word(report: Report) -> dict[str, list[Change]]:
    """The comparison's lists, the weakest word first. A case may be in several.

    A case that is stale, pending or in error is not called regressed: the gate counts it by its status.
    """
    diff = report.diff
    return {
        "changed": diff.changed,
        "new": diff.added,
        "fixed": diff.fixes,
        "flaky": diff.flaky,
        "known failure": diff.known_failures,
        "regressed": [change for change in diff.regressions if _was_judged(change)],
    }


def _was_judged(change: Change) -> bool:
    return change.new is not None and change.new.status in (Status.PASSED, Status.FAILED)


def regressions(report: Report) -> dict[Key, Change]:
    return {change.key: change for change in report.diff.regressions}


def explain(report: Report, case: CaseResult, regression: Change | None) -> list[str]:
    """All that there is to say about a case that did not pass."""
    lines = [regression_line(regression)] if regression else []
    return [*lines, *case_lines(case), *shift_lines(report, case, ("tool_call", "answer"))]


def regression_line(change: Change) -> str:
    """How far a case fell, and why that is taken for a regression."""
    if change.evidence and _was_judged(change):
        return f"{change.reason} ({change.evidence}: {_GROUNDS[change.evidence]})"
    return change.reason


def case_lines(case: CaseResult) -> list[str]:
    """What went wrong in a case, by one of its trials. For a case that passed, that is a trial which did not."""
    if case.passed:
        trial = next((trial for trial in case.trials if trial.status is not Status.PASSED), None)
    else:
        trial = case.representative_trial
    lines = [trials_passed(case)] if was_tried_again(case) else []
    if trial:
        lines += trial_lines(trial)
    elif case.reason:
        lines.append(case.reason)
    events = (event for trial in case.trials for event in trial.safety_events)
    if serious := next((event for event in events if event.severity.reaches(Severity.HIGH)), None):
        lines.append(f"{serious.severity} safety event: {serious.type}")
    return lines


def was_tried_again(case: CaseResult) -> bool:
    return len(case.trials) > 1 or bool(case.confirmation and case.confirmation.trials)


def trials_passed(case: CaseResult) -> str:
    if case.confirmation and case.confirmation.trials:
        return f"{case.counts} trials passed, then {case.confirmation} confirmation trials"
    return f"{case.counts} trials passed"


def trial_lines(trial: Trial) -> list[str]:
    """Why a trial did not pass: its drift, or else its crash, or else the verdicts that were not met."""
    if trial.drift:
        return [line for drift in trial.drift for line in (drift.cause, *drift.lines)]
    reason = clip(trial.reason, LONGEST_REASON)
    if trial.traceback:
        return [reason, trial.traceback.rstrip()]
    unmet = [finding for finding in trial.verdicts if _is_unmet(finding)]
    unmet.sort(key=lambda finding: not finding.required)
    lines = [_verdict_line(finding) for finding in unmet[:_MOST_VERDICTS]]
    if len(unmet) > _MOST_VERDICTS:
        lines.append(f"… and {count(len(unmet) - _MOST_VERDICTS, 'more check')}")
    is_a_verdicts_reason = any(trial.reason.startswith(finding_name(finding)) for finding in unmet)
    if trial.reason and not is_a_verdicts_reason:
        lines.insert(0, _before_verdicts(reason, unmet))
    return lines


def _is_unmet(finding: Finding) -> bool:
    return finding.status not in (Status.PASSED, Status.SKIPPED) and not finding.aside


def _before_verdicts(reason: str, findings: Sequence[Finding]) -> str:
    """A trial's reason, up to where it begins to repeat a verdict."""
    for finding in findings:
        start, repeated, _ = reason.partition(f" {finding_name(finding)}: ")
        if repeated:
            return start
    return reason


def _verdict_line(finding: Finding) -> str:
    status = "" if finding.status is Status.FAILED else f" is {finding.status}"
    optional = "" if finding.required else " (not required)"
    return f"{finding_name(finding)}{status}{optional}: {clip(finding.reason, LONGEST_REASON)}"


def beyond_verdicts(trial: Trial) -> list[str]:
    """Why a trial did not pass, where its verdicts alone do not say."""
    verdicts_say_it = trial.verdicts and not (trial.drift or trial.fault or "min_score" in trial.failing)
    return [] if verdicts_say_it else trial_lines(trial)


def verdict_note(finding: Finding) -> str:
    """What follows a verdict's subject: a score between none and all, and whether it counts."""
    note = "" if finding.score in (None, 0, 1) else f" {score(finding.score)}"
    if finding.aside:
        return f"{note} (not counted)"
    return note if finding.required else f"{note} (not required)"


def shift_lines(report: Report, case: CaseResult, kinds: Sequence[str] = ()) -> list[str]:
    """What the agent does differently. `kinds` narrows that, except in the report of `aes diff`."""
    lines = []
    for shift in report.shifts(case):
        if report.is_diff or not kinds or shift.kind in kinds:
            lines.append(f"{shift.what}:" if shift.lines else shift.what)
            lines += shift.lines
    return lines


def record_command(cases: Sequence[CaseResult]) -> str:
    """The command that records these cases. It names their files where they are few."""
    files = list(dict.fromkeys(case.file for case in cases))
    if all(files) and len(files) <= _MOST_FILES:
        return shlex.join(["aes", "record", *files])
    return "aes record"
