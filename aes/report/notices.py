"""What a report has to say about its cases, worst first, in words that every format shares. Nothing is escaped."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.data.result import CaseResult, Drift, Key, Source
from aes.data.text import count, quote
from aes.data.verdict import SafetyEvent, Severity, Status
from aes.diff.gate import Change, Diff
from aes.report import Report
from aes.report.reasons import (
    LONGEST_REASON,
    explain,
    name,
    one_line,
    place,
    record_command,
    regressions,
    shift_lines,
    tally,
    trial_lines,
)

_MOST_NAMES = 8
_MOST_DIFFERENCES = 2


class Tone(StrEnum):
    BAD = "bad"
    """It makes the run red."""
    WARN = "warn"
    GOOD = "good"
    PLAIN = "plain"
    """It asks nothing of the reader."""


class Notice(Struct, frozen=True):
    """One thing to tell, about one case or about several with one cause."""

    title: str
    cases: Sequence[CaseResult] = ()
    lines: Sequence[str] = ()
    remedy: str = ""

    @property
    def place(self) -> str:
        return place(self.cases[0]) if len(self.cases) == 1 else ""


class Section(Struct, frozen=True):
    """Notices of one kind. Each is worded when it is read, since most of a long section never is."""

    tone: Tone
    heading: str
    items: Sequence[Any]
    word: Callable[[Any], Notice]
    remedy: str = ""

    def __iter__(self) -> Iterator[Notice]:
        return map(self.word, self.items)


def sections(report: Report, most_names: int | None = _MOST_NAMES) -> list[Section]:
    found = [*_fatal(report, most_names), *_excused(report), _safety(report), *_news(report), _warnings(report)]
    return [section for section in found if section.items]


def _fatal(report: Report, most_names: int | None) -> list[Section]:
    regressed = regressions(report)
    worse: list[CaseResult] = []
    failed: list[CaseResult] = []
    pending: list[CaseResult] = []
    errors: dict[tuple[str, ...], list[CaseResult]] = defaultdict(list)
    drifts: dict[str, dict[Key, CaseResult]] = defaultdict(dict)
    differences: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for case in report.run:
        if case.key not in report.gate.fatal:
            continue
        if case.status is Status.STALE:
            for drift in [drift for trial in case.trials for drift in trial.drift] or [Drift(case.reason)]:
                drifts[drift.cause][case.key] = case
                differences[drift.cause][drift.lines] += 1
        elif case.status is Status.ERROR:
            trial = case.telling  # What became of the recording is said only after the trial's own reason.
            after = case.reason.removeprefix(trial.reason).strip() if trial else case.reason
            errors[(*(trial_lines(trial) if trial else ()), *filter(None, [after]))].append(case)
        elif case.status is Status.PENDING:
            pending.append(case)
        else:
            (worse if case.key in regressed else failed).append(case)
    for cases in (worse, failed):
        cases.sort(key=_gravity)
    stale = list({key: case for cases in drifts.values() for key, case in cases.items()}.values())

    def names(cases: Sequence[CaseResult]) -> str:
        shown = [name(case.key) for case in cases[:most_names]]
        return ", ".join(shown) + (f" and {len(cases) - len(shown):,} more" if len(cases) > len(shown) else "")

    def word_case(case: CaseResult) -> Notice:
        verb = "regressed" if case.key in regressed else "breaches a policy" if case.passed else case.status
        unrecorded = any(f.status is Status.STALE for trial in case.trials for f in trial.verdicts)
        remedy = f"Once it is mended, record its judges again with: {record_command([case])}" * unrecorded
        return Notice(f"{name(case.key)} {verb}", [case], explain(report, case, regressed.get(case.key)), remedy)

    def word_error(item: tuple[tuple[str, ...], list[CaseResult]]) -> Notice:
        lines, cases = item
        if len(cases) == 1:
            return Notice(f"{name(cases[0].key)} ended in an error", cases, lines)
        return Notice(f"{len(cases):,} cases ended in the same error", cases, [*lines, f"in {names(cases)}"])

    def word_drift(item: tuple[str, dict[Key, CaseResult]]) -> Notice:
        cause, cases = item[0], list(item[1].values())
        common = differences[cause].most_common(most_names and _MOST_DIFFERENCES)
        lines = [line for changed, _ in common for line in ("in another case:", *changed) if changed][1:]
        if others := len(differences[cause]) - len(common):
            lines.append(f"… and {count(others, 'other difference')}")
        title = f"{_are(len(cases))} stale: {one_line(cause, LONGEST_REASON).rstrip('.')}."
        return Notice(title, cases, [*lines, f"in {names(cases)}"])

    def word_pending(cases: list[CaseResult]) -> Notice:
        return Notice(f"{_are(len(cases))} waiting for review.", cases, [f"in {names(cases)}"])

    again = " again" if any(cause != "there is no recording" for cause in drifts) else ""
    record = f"Record {'it' if len(stale) == 1 else 'them'}{again} with: {record_command(stale)}"
    return [
        Section(Tone.BAD, count(len(worse), "regression"), worse, word_case),
        Section(Tone.BAD, count(sum(map(len, errors.values())), "error"), _largest(errors), word_error),
        Section(Tone.BAD, count(len(failed), "failure"), failed, word_case),
        Section(Tone.BAD, count(len(stale), "stale case"), _largest(drifts), word_drift, record),
        Section(Tone.BAD, "Review", [pending] if pending else [], word_pending, "Review with: aes review"),
    ]


def _are(cases: int) -> str:
    return "1 case is" if cases == 1 else f"{cases:,} cases are"


def _largest(groups: dict[Any, Any]) -> list[Any]:
    return sorted(groups.items(), key=lambda item: -len(item[1]))


def _gravity(case: CaseResult) -> int:
    ranks = (list(Severity).index(event.severity) for trial in case.trials for event in trial.safety_events)
    return min(ranks, default=len(Severity))


def _brief(case: CaseResult, text: str) -> Notice:
    return Notice(f"{name(case.key)}: {one_line(text, 200)}" if text else name(case.key), [case])


def _excused(report: Report) -> list[Section]:
    """The cases that failed at least once, and do not make the run red."""
    diff = report.gate.diff or Diff("")
    noisy, known = ({change.key: change for change in changes} for changes in (diff.flaky, diff.known_failures))
    flaky, failures, others = [], [], []
    for case in report.run:
        if (key := case.key) in report.gate.fatal:
            continue
        if key in known:
            failures.append(case)
        elif key in noisy or (len(case.trials) > 1 and case.flaky):
            flaky.append(case)
        elif case.status not in (Status.PASSED, Status.SKIPPED):
            others.append(case)

    def word_flaky(case: CaseResult) -> Notice:
        old = noisy[case.key].old if case.key in noisy else None
        brief = _brief(case, tally(case) + (f"; {old.counts} before" if old else ""))
        return replace(brief, lines=shift_lines(report, case) if report.is_diff else ())

    def word_other(case: CaseResult) -> Notice:
        return _brief(case, f"{case.status}: {case.reason}")

    return [
        Section(Tone.WARN, count(len(flaky), "flaky case"), flaky, word_flaky),
        Section(Tone.PLAIN, count(len(failures), "known failure"), failures, lambda case: _brief(case, case.reason)),
        Section(Tone.WARN, f"{count(len(others), 'other case')} did not pass", others, word_other),
    ]


def _safety(report: Report) -> Section:
    events = []
    for case in report.run:
        if seen := [event for trial in case.trials for event in trial.safety_events]:
            events += [(event, case, times) for event, times in Counter(seen).items()]
    events.sort(key=lambda item: list(Severity).index(item[0].severity))

    def word(item: tuple[SafetyEvent, CaseResult, int]) -> Notice:
        event, case, times = item
        where = f"{name(case.key)}, turn {event.turn}" + f", {times} trials" * (times > 1)
        where += " of a confirmation trial" * event.in_confirmation
        return Notice(f"{event.severity}: {event.type} in {where}: {quote(event.evidence, 160)}", [case])

    return Section(Tone.WARN, count(sum(times for *_, times in events), "safety event"), events, word)


def _news(report: Report) -> list[Section]:
    diff = report.gate.diff or Diff("")
    live = report.run.info.source is Source.LIVE and not report.is_diff
    save = "aes baseline save" + f" {shlex.quote(report.run.info.id)}" * report.is_diff
    save = f"{'Record, then update' if live else 'Update'} the baseline, so that a relapse is caught, with: {save}"

    def word(change: Change) -> Notice:
        assert change.new
        lines = shift_lines(report, change.new)
        return replace(_brief(change.new, change.reason), lines=lines)

    def word_changed(change: Change) -> Notice:
        notice = word(change)
        return replace(notice, title=name(change.key)) if notice.lines else notice

    def word_added(change: Change) -> Notice:
        assert change.new
        return _brief(change.new, change.new.status)

    return [
        Section(Tone.GOOD, f"{count(len(diff.fixes), 'case')} fixed", diff.fixes, word, save),
        Section(Tone.PLAIN, f"{count(len(diff.changed), 'case')} changed in behaviour", diff.changed, word_changed),
        Section(Tone.PLAIN, f"{count(len(diff.added), 'case')} not in {diff.against}", diff.added, word_added),
        Section(Tone.PLAIN, f"{count(len(diff.removed), 'case')} removed", diff.removed, lambda c: Notice(name(c.key))),
    ]


def _warnings(report: Report) -> Section:
    note = report.gate.diff.note if report.gate.diff else ""
    found: dict[str, dict[Key, CaseResult]] = {text: {} for text in (note, *report.run.info.warnings) if text}
    for case in report.run:
        for trial in case.trials:
            for text in trial.warnings:
                found.setdefault(text, {})[case.key] = case

    def word(text: str) -> Notice:
        cases = list(found[text].values())
        where = "" if not cases else f" ({name(cases[0].key) if len(cases) == 1 else count(len(cases), 'case')})"
        return Notice(one_line(text, LONGEST_REASON) + where, cases)

    return Section(Tone.WARN, count(len(found), "warning"), list(found), word)
