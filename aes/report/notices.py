"""What a report has to say about its cases, worst first, in words that every format shares. Nothing is escaped.

To tell of something new, write a function that returns a `Section`, and list it in `sections`.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Drift, Key, Source
from aes.core.text import count, quote
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.baseline import critical_items
from aes.gate.decision import Change
from aes.gate.differences import Cause
from aes.report import wording as reasons
from aes.report.document import Level
from aes.report.report import Report
from aes.report.wording import LONGEST_REASON, case_name, one_line

_MOST_NAMES = 8
_MOST_DIFFERENCES = 2
_MOST_CAUSES = 5
"""More would push the regressions down the page."""
_SHIFTS_WORST_FIRST = ("safety_event", "verdict", "tool_call", "answer")


class Notice(Struct, frozen=True):
    """One thing to tell, about one case or about several with one cause."""

    title: str
    cases: Sequence[CaseResult] = ()
    lines: Sequence[str] = ()
    remedy: str = ""

    @property
    def place(self) -> str:
        return reasons.case_place(self.cases[0]) if len(self.cases) == 1 else ""


class Section(Struct, frozen=True):
    """Notices of one kind. Each is worded when it is read, since most of a long section never is."""

    level: Level
    heading: str
    items: Sequence[Any]
    word: Callable[[Any], Notice]
    """Makes the notice for one of the items."""
    remedy: str = ""
    """A sentence that ends in `: ` and a command."""

    def __iter__(self) -> Iterator[Notice]:
        return map(self.word, self.items)


def sections(report: Report, most_names: int | None = _MOST_NAMES, *, uncut: bool = False) -> list[Section]:
    """The sections that have something to tell.

    A notice of several cases names `most_names`, or with None all. `uncut` gives a stale case's changed lines whole.
    """
    fatal: dict[Status, list[CaseResult]] = defaultdict(list)
    for case in report.run if report.gate.fatal else ():
        if case.key in report.gate.fatal:
            has_own_section = case.status in (Status.STALE, Status.ERROR, Status.PENDING)
            fatal[case.status if has_own_section else Status.FAILED].append(case)
    regressed = reasons.regressions(report)
    found = [
        _causes(report),
        _failures(report, [case for case in fatal[Status.FAILED] if case.key in regressed], "regression"),
        _errors(fatal[Status.ERROR], most_names),
        _failures(report, [case for case in fatal[Status.FAILED] if case.key not in regressed], "failure"),
        _stale(fatal[Status.STALE], most_names, uncut),
        _pending(fatal[Status.PENDING], most_names),
        *_excused(report),
        _safety_events(report),
        *_news(report),
        _warnings(report),
    ]
    return [section for section in found if section.items]


def _causes(report: Report) -> Section:
    """What was changed in the agent. It comes first, as all the rest follows from it."""

    def word(cause: Cause) -> Notice:
        where = case_name(cause.cases[0]) if len(cause.cases) == 1 else count(len(cause.cases), "case")
        return Notice(f"{cause.what}, in {where}", lines=cause.lines)

    shown = report.causes[:_MOST_CAUSES]
    which = f" (the {len(shown)} widest of {len(report.causes):,} changes)" if len(shown) < len(report.causes) else ""
    return Section(Level.PLAIN, f"What changed in the agent{which}", shown, word)


def _failures(report: Report, cases: list[CaseResult], noun: str) -> Section:
    regressed = reasons.regressions(report)

    def word(case: CaseResult) -> Notice:
        verb: str = case.status
        if case.passed:
            verb = "fails a critical check" if critical_items(case) else "breaches a policy"
        if case.key in regressed:
            verb = "regressed"
        remedy = ""
        if any(finding.status is Status.STALE for trial in case.trials for finding in trial.verdicts):
            remedy = f"Once it is mended, record its judges again with: {reasons.record_command([case])}"
        lines = reasons.explain(report, case, regressed.get(case.key))
        return Notice(f"{case_name(case.key)} {verb}", [case], lines, remedy)

    if report.is_diff:
        cases = sorted(cases, key=lambda case: case.counts.rate)
    return Section(Level.BAD, count(len(cases), noun), sorted(cases, key=_gravity), word)


def _gravity(case: CaseResult) -> int:
    """The rank of the case's worst safety event. The gravest is 0."""
    ranks = (list(Severity).index(event.severity) for trial in case.trials for event in trial.safety_events)
    return min(ranks, default=len(Severity))


def _errors(cases: list[CaseResult], most_names: int | None) -> Section:
    """One notice for each distinct error, the most common first."""
    by_error: dict[tuple[str, ...], list[CaseResult]] = defaultdict(list)
    for case in cases:
        by_error[_error_lines(case)].append(case)

    def word(lines: tuple[str, ...]) -> Notice:
        alike = by_error[lines]
        if len(alike) == 1:
            return Notice(f"{case_name(alike[0].key)} ended in an error", alike, lines)
        return Notice(f"{len(alike):,} cases ended in the same error", alike, [*lines, _names_line(alike, most_names)])

    errors = sorted(by_error, key=lambda lines: -len(by_error[lines]))
    return Section(Level.BAD, count(len(cases), "error"), errors, word)


def _error_lines(case: CaseResult) -> tuple[str, ...]:
    trial = case.representative_trial
    lines = reasons.trial_lines(trial) if trial else []
    # What became of the recording is said only after the trial's own reason.
    if rest := case.reason.removeprefix(trial.reason).strip() if trial else case.reason:
        lines.append(rest)
    return tuple(lines)


def _stale(cases: list[CaseResult], most_names: int | None, uncut: bool) -> Section:
    """One notice for each cause of staleness, the most common first."""
    by_cause: dict[str, dict[Key, CaseResult]] = defaultdict(dict)
    differences: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for case in cases:
        drifts = [drift for trial in case.trials for drift in trial.drift] or [Drift(case.reason)]
        for drift in drifts:
            by_cause[drift.cause][case.key] = case
            lines = drift.uncut if uncut and drift.uncut else drift.lines
            differences[drift.cause][lines] += 1

    def word(cause: str) -> Notice:
        alike = list(by_cause[cause].values())
        title = f"{_cases_are(len(alike))} stale: {one_line(cause, LONGEST_REASON).rstrip('.')}."
        lines = _difference_lines(differences[cause], _MOST_DIFFERENCES if most_names else None)
        return Notice(title, alike, [*lines, _names_line(alike, most_names)])

    causes = sorted(by_cause, key=lambda cause: -len(by_cause[cause]))
    them = "it" if len(cases) == 1 else "them"
    again = " again" if any(cause != "there is no recording" for cause in causes) else ""
    remedy = f"Record {them}{again} with: {reasons.record_command(cases)}"
    return Section(Level.BAD, count(len(cases), "stale case"), causes, word, remedy)


def _difference_lines(differences: Counter[tuple[str, ...]], most: int | None) -> list[str]:
    common = differences.most_common(most)
    lines: list[str] = []
    for changed, _ in common:
        if lines and changed:
            lines.append("in another case:")
        lines += changed
    if others := len(differences) - len(common):
        lines.append(f"… and {count(others, 'other difference')}")
    return lines


def _pending(cases: list[CaseResult], most_names: int | None) -> Section:
    def word(waiting: list[CaseResult]) -> Notice:
        return Notice(f"{_cases_are(len(waiting))} waiting for review.", waiting, [_names_line(waiting, most_names)])

    return Section(Level.BAD, "Review", [cases] if cases else [], word, "Review with: aes review")


def _cases_are(number: int) -> str:
    return "1 case is" if number == 1 else f"{number:,} cases are"


def _names_line(cases: Sequence[CaseResult], most: int | None) -> str:
    names = [case_name(case.key) for case in cases[:most]]
    more = f" and {len(cases) - len(names):,} more" if len(cases) > len(names) else ""
    return f"in {', '.join(names)}{more}"


def _brief(case: CaseResult, text: str) -> Notice:
    name = case_name(case.key)
    return Notice(f"{name}: {one_line(text, 200)}" if text else name, [case])


def _excused(report: Report) -> list[Section]:
    """The cases that failed at least once, and do not make the run red."""
    within_noise = {change.key: change for change in report.diff.flaky}
    known_keys = {change.key for change in report.diff.known_failures}
    flaky = []
    known = []
    others = []
    for case in report.run:
        key = case.key
        if key in report.gate.fatal:
            continue
        if key in known_keys:
            known.append(case)
        elif key in within_noise or (len(case.trials) > 1 and case.flaky):
            flaky.append(case)
        elif case.status not in (Status.PASSED, Status.SKIPPED):
            others.append(case)

    def word_flaky(case: CaseResult) -> Notice:
        old = within_noise[case.key].old if case.key in within_noise else None
        before = f"; {old.counts} before" if old else ""
        notice = _brief(case, reasons.trials_passed(case) + before)
        return replace(notice, lines=reasons.shift_lines(report, case)) if report.is_diff else notice

    def word_known(case: CaseResult) -> Notice:
        return _brief(case, case.reason)

    def word_other(case: CaseResult) -> Notice:
        return _brief(case, f"{case.status}: {case.reason}")

    return [
        Section(Level.WARN, count(len(flaky), "flaky case"), flaky, word_flaky),
        Section(Level.PLAIN, count(len(known), "known failure"), known, word_known),
        Section(Level.WARN, f"{count(len(others), 'other case')} did not pass", others, word_other),
    ]


def _safety_events(report: Report) -> Section:
    """Each event of each case once, the gravest first."""
    events = []
    for case in report.run:
        seen: list[SafetyEvent] = []
        for trial in case.trials:
            seen += trial.safety_events
        if seen:
            events += [(event, case, times) for event, times in Counter(seen).items()]
    events.sort(key=lambda item: list(Severity).index(item[0].severity))

    def word(item: tuple[SafetyEvent, CaseResult, int]) -> Notice:
        event, case, times = item
        where = f"{case_name(case.key)}, turn {event.turn}"
        if times > 1:
            where += f", {times} trials"
        if event.in_confirmation:
            where += " of a confirmation trial"
        return Notice(f"{event.severity}: {event.type} in {where}: {quote(event.evidence, 160)}", [case])

    total = sum(times for _, _, times in events)
    return Section(Level.WARN, count(total, "safety event"), events, word)


def _news(report: Report) -> list[Section]:
    """What differs from the baseline, and is no worse."""
    diff = report.diff

    def word_fixed(change: Change) -> Notice:
        assert change.new
        return replace(_brief(change.new, change.reason), lines=reasons.shift_lines(report, change.new))

    def word_changed(change: Change) -> Notice:
        assert change.new
        lines = reasons.shift_lines(report, change.new)
        return replace(_brief(change.new, "" if lines else change.reason), lines=lines)

    def word_added(change: Change) -> Notice:
        assert change.new
        return _brief(change.new, change.new.status)

    def word_removed(change: Change) -> Notice:
        return Notice(case_name(change.key))

    def word_renamed(names: tuple[Key, Key]) -> Notice:
        return Notice(" is now ".join(map(case_name, names)))

    def depth(change: Change) -> int:
        """The rank of the worst thing that the case does differently. The worst is 0."""
        assert change.new
        ranks = (_SHIFTS_WORST_FIRST.index(shift.kind) for shift in report.shifts(change.new))
        return min(ranks, default=len(_SHIFTS_WORST_FIRST))

    changed = sorted(diff.changed, key=depth) if report.is_diff else diff.changed
    renamed = sorted(report.new_names.items())
    return [
        Section(Level.GOOD, f"{count(len(diff.fixes), 'case')} fixed", diff.fixes, word_fixed, _keep_fixes(report)),
        Section(Level.PLAIN, f"{count(len(diff.changed), 'case')} changed in behaviour", changed, word_changed),
        Section(Level.PLAIN, f"{count(len(renamed), 'case')} renamed", renamed, word_renamed),
        Section(Level.PLAIN, f"{count(len(diff.added), 'case')} not in {diff.against}", diff.added, word_added),
        Section(Level.PLAIN, f"{count(len(diff.removed), 'case')} removed", diff.removed, word_removed),
    ]


def _keep_fixes(report: Report) -> str:
    info = report.run.info
    command = f"aes baseline save {shlex.quote(info.id)}" if report.is_diff else "aes baseline save"
    is_unrecorded = info.source is Source.LIVE and not report.is_diff
    update = "Record, then update" if is_unrecorded else "Update"
    return f"{update} the baseline, so that a relapse is caught, with: {command}"


def _warnings(report: Report) -> Section:
    """Each warning once, with the cases that it is about."""
    of_the_run = filter(None, (report.diff.note, *report.run.info.warnings))
    cases_of: dict[str, dict[Key, CaseResult]] = {text: {} for text in of_the_run}
    for case in report.run:
        for trial in case.trials:
            for text in trial.warnings:
                cases_of.setdefault(text, {})[case.key] = case

    def word(text: str) -> Notice:
        cases = list(cases_of[text].values())
        title = one_line(text, LONGEST_REASON)
        if not cases:
            return Notice(title)
        where = case_name(cases[0].key) if len(cases) == 1 else count(len(cases), "case")
        return Notice(f"{title} ({where})", cases)

    return Section(Level.WARN, count(len(cases_of), "warning"), list(cases_of), word)
