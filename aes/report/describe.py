"""Turns a run and the gate's decision on it into a `Document`: its cases, worst first, and then its figures.

To report something new, write a function that returns a `Section`, and list it in `_sections`.
"""

import functools
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from aes.core.result import CaseResult, Counts, Drift, Key, Source, Spending
from aes.core.text import count, quote
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.baseline import critical_items, safety_events
from aes.gate.decision import NO_VERDICT, Change, has_stale_verdict
from aes.gate.differences import Cause, Lines, UsageChange
from aes.gate.summary import Summary
from aes.report.document import Cell, Document, Figures, Level, Notice, Paragraph, Section, Table, share_cell
from aes.report.report import Report
from aes.report.wording import (
    LONGEST_REASON,
    WOULD_FAIL,
    behaviour_lines,
    case_name,
    case_names,
    cost_text,
    dollars,
    drifts_of,
    explain,
    one_line,
    percent,
    points,
    record_command,
    score,
    seconds,
    trial_lines,
    trials_passed,
    usage_text,
    would_fail,
    written_or,
)

_MOST_CAUSES = 5
"""More would push the regressions down the page."""
_MOST_K = 5
_MOST_CHANGED = 10
_MOST_STALE_CAUSES = 50
_DIFFERENCES_WORST_FIRST = ("safety_event", "verdict", "tool_call", "answer")
_NOTABLE_FALL = 0.01
_HALF_A_MILLISECOND = 0.0005
_Figure = tuple[str, str]
"""A label and its text."""


class Limits(Struct, frozen=True, kw_only=True):
    """The most items of each kind that a format shows. None is no limit."""

    notices: int | None = None
    """In a section that asks something of the reader."""
    plain_notices: int | None = None
    """In any other section."""
    names: int | None = 8
    """Of cases, in a notice about several. With 0, the format names them itself."""
    drifts: int | None = 5
    """How many of the diffs that share one cause of staleness. The lines that the others remove are shown too."""
    rows: int | None = None
    """In each table of groups. The worst are kept."""
    all_figures: bool = True
    """Otherwise only the cost is given, and what the verdict leaves out."""
    is_brief: bool = False
    """The cases that changed in wording alone are only counted. That, and any advice, is a `Paragraph`."""
    whole_diffs: bool = False
    """A stale case's changed lines are all shown, even those of a tool's result."""


def describe(report: Report, limits: Limits) -> Document:
    """Return a report as a `Section` for each kind of result that it has, one `Figures`, and some `Paragraph`s.

    Nothing is escaped.
    """
    reworded = _reworded(report)
    listed = [*_sections(report, limits), *([] if limits.is_brief else [reworded])]
    sections = [replace(section, most=_most_shown(section, limits)) for section in listed if section.items]
    counted = [Paragraph(f"{reworded.heading}.")] if reworded.items and limits.is_brief else []
    tables = list(_group_tables(report.summary, limits.rows)) if limits.all_figures and report.summary.judged else []
    figures = Figures(dict(_figures(report) if limits.all_figures else _few_figures(report)), tables)
    return Document(
        command="aes diff" if report.is_diff else "aes",
        conclusion=totals(report),
        level=Level.BAD if report.gate.reasons else Level.GOOD,
        blocks=[*sections, *counted, figures, *(_advice(report) if limits.is_brief else ())],
        decision=decision(report),
    )


def _most_shown(section: Section, limits: Limits) -> int | None:
    most = limits.plain_notices if section.level is Level.PLAIN else limits.notices
    return most and max(section.most or 0, most)


def totals(report: Report) -> str:
    """How many cases have each status, as a sentence. In a red run, it never says only that all passed."""
    summary, fatal = report.summary, report.gate.fatal
    # A case can reach its pass rate and be red, as for a critical failure in one trial, or for its reruns.
    in_part = sum(case.passed and case.key in fatal for case in report.run) if fatal else 0
    if report.gate.reasons and not in_part and 0 < summary.passed == summary.total:
        return f"{summary.passed:,} of {summary.total:,} passed, but the run as a whole did not."
    allowed = [case.key for case in report.run if case.status is Status.FAILED and case.key not in fatal]
    known = sum(key in report.diff.known_failures for key in allowed)
    undecided = sum(key in report.diff.undecided for key in allowed)
    flaky = sum(key in report.diff.flaky for key in allowed) - undecided
    others = [
        (in_part, "in part"),
        (summary.failed - known - undecided - flaky, "failed"),
        (known, "known to fail"),
        (undecided, "undecided"),
        (flaky, "flaky"),
        (summary.error, "with an error"),
        (summary.stale, "stale"),
        (summary.pending, "pending"),
        (summary.skipped, "skipped"),
    ]
    passed = "passed in full" if in_part else "passed"
    parts = [f"{summary.passed - in_part:,} of {summary.total:,} {passed}"]
    parts += [f"{number:,} {what}" for number, what in others if number]
    return ", ".join(parts) + "."


def decision(report: Report) -> str:
    """The gate's decision in words. Where it is green although `totals` says that cases failed, it says why."""
    if report.gate.reasons:
        return f"Red: {'; '.join(report.gate.reasons)}."
    green = f"Green: no regression against {report.diff.against}." if report.diff.against else "Green."
    if failed := sum(change.new.status is Status.FAILED for change in report.diff.added.values()):
        return f"{green} {count(failed, 'case')} failed with no earlier result to compare with."
    return green


def _sections(report: Report, limits: Limits) -> list[Section]:
    fatal: dict[str, list[CaseResult]] = defaultdict(list)
    for case in report.run:
        if case.key in report.gate.fatal:
            fatal[_kind_of_fatal(report, case)].append(case)
    return [
        _causes(report, _MOST_CAUSES if limits.is_brief else None),
        _failures(report, fatal["regression"], "regression"),
        _failures(report, fatal["undecided"], "undecided case"),
        _errors(fatal[Status.ERROR], limits),
        _failures(report, fatal["failure"], "failure"),
        _would_fail(list(filter(would_fail, fatal[Status.STALE])), limits),
        _stale(fatal[Status.STALE], limits),
        _pending(fatal[Status.PENDING], limits),
        _changed_actions(report),
        _unnoticed(report),
        *_excused(report),
        _safety_events(report),
        *_harmless_changes(report),
        _warnings(report),
    ]


def _kind_of_fatal(report: Report, case: CaseResult) -> str:
    """Which section a case that makes the run red belongs in."""
    if case.status in NO_VERDICT:
        return case.status
    if case.key in report.diff.undecided:
        return "undecided"
    return "regression" if case.key in report.diff.regressions else "failure"


def _causes(report: Report, most: int | None) -> Section:
    """Return the section on what was changed in the agent. It comes first, as all the rest follows from it."""

    def notice_of(cause: Cause) -> Notice:
        return Notice(f"{cause.what}, in {_name_or_number(cause.cases)}", lines=cause.lines)

    shown, total = report.causes[:most], len(report.causes)
    which = f" (the first {most} of {total:,} changes)" if total > len(shown) else ""
    return Section(Level.PLAIN, f"What changed in the agent{which}", shown, notice_of)


def _failures(report: Report, cases: list[CaseResult], noun: str) -> Section:
    """A notice for each case. Those with the most severe safety events come first."""

    def notice_of(case: CaseResult) -> Notice:
        verb: str = case.status
        if case.key in report.diff.regressions:
            verb = "is undecided" if case.key in report.diff.undecided else "regressed"
        elif case.passed:
            verb = "fails a critical check" if critical_items(case) else "breaches a policy"
        remedy = f"Once it is mended, record its judges again with: {record_command([case])}"
        title = f"{case_name(case.key)} {verb}"
        return Notice(title, [case], explain(report, case), remedy if has_stale_verdict(case) else "")

    def order(case: CaseResult) -> tuple[int, float]:
        worst_event = min(map(_rank, safety_events(case)), default=len(Severity))
        return worst_event, case.counts.rate if report.is_diff else 0

    return Section(Level.BAD, count(len(cases), noun), sorted(cases, key=order), notice_of)


def _rank(event: SafetyEvent) -> int:
    """The place of an event's severity. The most severe is 0."""
    return list(Severity).index(event.severity)


def _errors(cases: list[CaseResult], limits: Limits) -> Section:
    """One notice for each distinct error."""

    def notice_of(alike: list[CaseResult]) -> Notice:
        lines = _error_lines(alike[0])
        if len(alike) == 1:
            return Notice(f"{case_name(alike[0].key)} ended in an error", alike, lines)
        return _shared_notice(f"{len(alike):,} cases ended in the same error", alike, lines, limits)

    return Section(Level.BAD, count(len(cases), "error"), _grouped(cases, _error_lines), notice_of)


def _grouped(cases: list[CaseResult], lines_of: Callable[[CaseResult], Lines]) -> list[list[CaseResult]]:
    """Group the cases that have the same lines, the largest group first."""
    by_lines = defaultdict(list)
    for case in cases:
        by_lines[lines_of(case)].append(case)
    return sorted(by_lines.values(), key=len, reverse=True)


def _error_lines(case: CaseResult) -> Lines:
    trial = case.representative_trial
    lines = trial_lines(trial) if trial else []
    # A case's reason is that of its trial, followed by what became of the recording.
    rest = case.reason.removeprefix(trial.reason).strip() if trial else case.reason
    return (*lines, rest) if rest else tuple(lines)


def _would_fail(cases: list[CaseResult], limits: Limits) -> Section:
    """One notice for each distinct way in which these stale cases fail besides."""

    def notice_of(alike: list[CaseResult]) -> Notice:
        title = f"{_name_or_number([case.key for case in alike])} {WOULD_FAIL}"
        lines = would_fail(alike[0])
        return Notice(title, alike, lines) if len(alike) == 1 else _shared_notice(title, alike, lines, limits)

    heading = f"{count(len(cases), 'stale case')} would fail as well"
    return Section(Level.BAD, heading, _grouped(cases, would_fail), notice_of)


def _stale(cases: list[CaseResult], limits: Limits) -> Section:
    """One notice for each cause of staleness: first those that remove lines, and then the most common."""
    by_cause: dict[str, dict[Key, CaseResult]] = defaultdict(dict)
    diffs: dict[str, Counter[Drift]] = defaultdict(Counter)
    for case in cases:
        for drift in drifts_of(case) or [Drift(case.reason)]:
            by_cause[drift.cause][case.key] = case
            lines = drift.every_line if limits.whole_diffs else drift.lines
            diffs[drift.cause][Drift(drift.cause, lines, removed=drift.removed)] += 1

    def notice_of(cause: str) -> Notice:
        alike = list(by_cause[cause].values())
        title = f"{_cases_are(alike)} stale: {one_line(cause, LONGEST_REASON).rstrip('.')}."
        return _shared_notice(title, alike, _commonest_diffs(diffs[cause], limits.drifts), limits)

    causes = sorted(by_cause, key=lambda cause: (not any(each.removed for each in diffs[cause]), -len(by_cause[cause])))
    them = "it" if len(cases) == 1 else "them"
    again = " again" if any(cause != "there is no recording" for cause in causes) else ""
    remedy = f"Record {them}{again} with: {record_command(cases)}"
    return Section(Level.BAD, count(len(cases), "stale case"), causes, notice_of, remedy, most=_MOST_STALE_CAUSES)


def _commonest_diffs(diffs: Counter[Drift], most: int | None) -> list[str]:
    """The lines of the diffs that remove something or are the most common, and then what the others remove."""
    ranked = sorted(diffs, key=lambda drift: (not drift.removed, -diffs[drift]))
    shown = ranked[:most]
    lines = [line for drift in shown if drift.lines for line in ("elsewhere:", *drift.lines)][1:]
    if others := ranked[len(shown) :]:
        known = {line for drift in shown for line in drift.removed}
        removed = dict.fromkeys(f"- {line}" for drift in others for line in drift.removed if line not in known)
        lines += [f"… and {count(len(others), 'other difference')}{', without these lines:' * bool(removed)}", *removed]
    return lines


def _pending(cases: list[CaseResult], limits: Limits) -> Section:
    notice = _shared_notice(f"{_cases_are(cases)} waiting for review.", cases, (), limits)
    return Section(Level.BAD, "Review", [notice] if cases else [], lambda made: made, "Review with: aes review")


def _shared_notice(title: str, cases: Sequence[CaseResult], lines: Sequence[str], limits: Limits) -> Notice:
    """A notice whose last line names its cases."""
    names = [] if limits.names == 0 else [f"in {case_names([case.key for case in cases], limits.names)}"]
    return Notice(title, cases, [*lines, *names])


def _short_notice(case: CaseResult, text: str, lines: Sequence[str] = ()) -> Notice:
    """A notice whose title is the case's name and then the text."""
    return Notice(case_name(case.key) + (f": {one_line(text, 200)}" if text else ""), [case], lines)


def _cases_are(cases: Sequence[CaseResult]) -> str:
    return "1 case is" if len(cases) == 1 else f"{len(cases):,} cases are"


def _name_or_number(keys: Sequence[Key]) -> str:
    return case_name(keys[0]) if len(keys) == 1 else count(len(keys), "case")


def _excused(report: Report) -> Iterator[Section]:
    """The cases that failed at least once, and do not make the run red."""
    within_noise = report.diff.flaky
    flaky, known, others = [], [], []
    for case in report.run:
        if case.key in report.gate.fatal:
            continue
        if case.key in report.diff.known_failures:
            known.append(case)
        elif (case.key in within_noise and (case.counts + (case.confirmation or Counts())).rate < 1) or case.flaky:
            flaky.append(case)
        elif case.status not in (Status.PASSED, Status.SKIPPED):
            others.append(case)

    def flaky_notice(case: CaseResult) -> Notice:
        old = within_noise[case.key].old if case.key in within_noise else None
        text = trials_passed(case) + (f"; {old.counts} before" if old else "")
        return _short_notice(case, text, behaviour_lines(report, case) if report.is_diff else ())

    yield Section(Level.WARN, count(len(flaky), "flaky case"), flaky, flaky_notice)
    yield Section(Level.PLAIN, count(len(known), "known failure"), known, lambda case: _short_notice(case, case.reason))
    heading = f"{count(len(others), 'other case')} did not pass"
    yield Section(Level.WARN, heading, others, lambda case: _short_notice(case, f"{case.status}: {case.reason}"))


def _safety_events(report: Report) -> Section:
    """Each event of each case once, the most severe first."""
    found = []
    for case in report.run:
        if events := safety_events(case):
            found += [(event, case, times) for event, times in Counter(events).items()]
    found.sort(key=lambda item: _rank(item[0]))

    def notice_of(item: tuple[SafetyEvent, CaseResult, int]) -> Notice:
        event, case, times = item
        repeats = f", {times} trials" if times > 1 else ""
        confirmation = " of a confirmation trial" if event.in_confirmation else ""
        where = f"{case_name(case.key)}, turn {event.turn}{repeats}{confirmation}"
        return Notice(f"{event.severity}: {event.type} in {where}: {quote(event.evidence, 160)}", [case])

    return Section(Level.WARN, count(sum(times for _, _, times in found), "safety event"), found, notice_of)


def _is_reworded(report: Report, change: Change) -> bool:
    """Whether a case makes the tool calls and gets the verdicts that it did, as far as its old result is known."""
    old = report.old.get(change.new.key)
    kinds = {each.kind for each in report.behaviour_changes(change.new)}
    return old is not None and old.counts.rate == change.new.counts.rate and kinds <= {"answer"}


def _changed_notice(report: Report, change: Change) -> Notice:
    case, old = change.new, report.old.get(change.new.key)
    lines = behaviour_lines(report, case)
    if old and old.counts.rate != case.counts.rate:
        return _short_notice(case, f"passed {old.counts} before, {case.counts} now", lines)
    return _short_notice(case, "" if lines else change.reason, lines)


def _changed_actions(report: Report) -> Section:
    """The cases that are no worse, but whose tool calls or verdicts changed."""

    def worst_difference(change: Change) -> int:
        ranks = (_DIFFERENCES_WORST_FIRST.index(each.kind) for each in report.behaviour_changes(change.new))
        return min(ranks, default=len(_DIFFERENCES_WORST_FIRST))

    listed = (change for key, change in report.diff.changed.items() if key not in report.gate.fatal)
    changes = sorted((change for change in listed if not _is_reworded(report, change)), key=worst_difference)
    heading = f"{count(len(changes), 'case')} changed in behaviour"
    return Section(Level.PLAIN, heading, changes, functools.partial(_changed_notice, report), most=_MOST_CHANGED)


def _unnoticed(report: Report) -> Section:
    lines = [f"- {line}" for line in report.unnoticed_lines] if report.causes else []
    notice = Notice("If the rule matters, add a case that fails without it.", lines=lines)
    heading = f"This change removed {count(len(lines), 'prompt line')}, and no case noticed"
    return Section(Level.WARN, heading, [notice] if lines else [], lambda made: made)


def _reworded(report: Report) -> Section:
    changes = [change for change in report.diff.changed.values() if _is_reworded(report, change)]
    heading = f"{count(len(changes), 'case')} changed in wording alone"
    return Section(Level.PLAIN, heading, changes, functools.partial(_changed_notice, report))


def _advice(report: Report) -> list[Paragraph]:
    """Say how to make a baseline, where there is none and the run could be one."""
    summary, info = report.summary, report.run.info
    is_whole = info.complete and not info.shard and 0 < summary.judged == summary.total - summary.skipped
    advice = "There is no baseline yet. Make one with: aes baseline save"
    if summary.failed:
        advice = "With no baseline, every failure is red. Mend them, or make one that allows these: aes baseline save"
    return [Paragraph(advice)] if report.lacks_baseline and is_whole and info.source is not Source.LIVE else []


def _harmless_changes(report: Report) -> Iterator[Section]:
    """What differs from the baseline, and is no worse."""
    diff = report.diff

    def fixed_notice(change: Change) -> Notice:
        return _short_notice(change.new, change.reason, behaviour_lines(report, change.new))

    def added_notice(change: Change) -> Notice:
        return _short_notice(change.new, change.new.status)

    renamed = [f"{case_name(old)} is now {case_name(new)}" for old, new in sorted(report.new_names.items())]
    fixes = diff.fixes.values()
    yield Section(Level.GOOD, f"{count(len(fixes), 'case')} fixed", fixes, fixed_notice, _how_to_keep_fixes(report))
    for items, what, notice_of in (
        (renamed, "renamed", Notice),
        (diff.added.values(), f"not in {diff.against}", added_notice),
        ([case_name(key) for key in diff.removed], "removed", Notice),
    ):
        yield Section(Level.PLAIN, f"{count(len(items), 'case')} {what}", items, notice_of)


def _how_to_keep_fixes(report: Report) -> str:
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

    def notice_of(text: str) -> Notice:
        cases = cases_of[text]
        where = f" ({_name_or_number(list(cases))})" if cases else ""
        return Notice(one_line(text, LONGEST_REASON) + where, list(cases.values()))

    return Section(Level.WARN, count(len(cases_of), "warning"), list(cases_of), notice_of)


def _group_tables(summary: Summary, most: int | None) -> Iterator[Table]:
    """The results of each category, tag and metric."""
    for title, unit, groups in (
        ("Category", "cases", summary.categories),
        ("Tag", "cases", summary.tags),
        ("Metric", "verdicts", summary.metrics),
    ):
        shown = list(groups.items())
        footer = ""
        if most is not None and len(groups) > most:
            shown = sorted(shown, key=lambda item: item[1].passed / item[1].total)[:most]
            footer = f"… and {len(groups) - most:,} more, none of them worse"
        rows = [
            [
                Cell(one_line(name, 60), note=name),
                share_cell(group.passed, group.total),
                Cell(score(group.score)),
            ]
            for name, group in shown
        ]
        if rows:
            yield Table([title, f"{unit} passed", "score"], rows, footer)


def _figures(report: Report) -> Iterator[_Figure]:
    """Yield the figures that apply to this run, each with its label."""
    summary = report.summary
    yield from _rates(summary)
    yield from _caveats(summary)
    if summary.verdicts.keys() - {"passed", "failed"}:
        each = ", ".join(f"{number:,} {status}" for status, number in sorted(summary.verdicts.items()))
        yield "Verdicts", f"{each}, of {sum(summary.verdicts.values()):,}"
    if events := [f"{number:,} {severity}" for severity, number in summary.safety_events.items() if number]:
        yield "Safety events", ", ".join(events)
    comparison = dict(_comparison(report))
    yield from comparison.items()
    yield from _spending(report)
    latency = summary.mean_seconds or 0
    if "Latency" not in comparison and latency >= _HALF_A_MILLISECOND:
        recorded = "; as recorded" if report.run.info.source is Source.REPLAY else ""
        yield "Latency", f"{seconds(latency)} for a trial, on average{recorded}"


def _few_figures(report: Report) -> Iterator[_Figure]:
    """Yield what the verdict leaves out, and one line of cost. For `aes diff`, that is the usage that changed."""
    summary = report.summary
    yield from _caveats(summary)
    changes = dict(_usage_change(report.usage_change, unchanged_too=False)) if report.usage_change else {}
    yield from (figure for figure in changes.items() if report.is_diff or figure[0] == "Prompt cache")
    usages = [usage for usage in (summary.usage, summary.judge_usage, summary.simulator_usage) if usage.calls]
    if report.is_diff:
        return
    if report.run.info.source is Source.RECORD:
        yield from (figure for figure in _spending(report) if figure[0] == "Recording")
    elif usages and report.run.info.source is Source.REPLAY:
        yield "Cost", "nothing, as every answer came from a recording"
    elif usages:
        yield "Cost", "; ".join(f"{label.lower()}: {text}" for label, text in _spending(report) if label != "Recording")


def _rates(summary: Summary) -> Iterator[_Figure]:
    has_several_trials = len(summary.pass_at_k) > 1
    if summary.pass_rate is not None and summary.interval and (has_several_trials or summary.judged > 1):
        interval = f"95% interval {' to '.join(map(percent, summary.interval))}"
        yield "Pass rate", f"{percent(summary.pass_rate)} of {count(summary.judged, 'judged case')} ({interval})"
    if has_several_trials:
        mixed = f"; mixed in {count(summary.flaky, 'case')}" if summary.flaky else ""
        yield "Trials", f"{summary.trials} passed{mixed}"
        yield "pass@k", ", ".join(_rates_by_k(summary, "pass@", summary.pass_at_k))
        yield "pass^k", ", ".join(_rates_by_k(summary, "pass^", summary.pass_hat_k))
    if summary.confirmation.trials:
        yield "Confirmation", f"{summary.confirmation} further trials passed; they are in no rate here"
    if talks := summary.conversations:
        turns = f", in {talks.mean_turns_to_goal:.1f} turns on average" if talks.mean_turns_to_goal else ""
        yield "Conversations", f"{talks.goals_met}/{talks.total} met their goal ({percent(talks.goal_rate)}){turns}"


def _rates_by_k(summary: Summary, name: str, rates: Mapping[str, float]) -> Iterator[str]:
    """The rates for the first few k, and for the last."""
    for k, rate in rates.items():
        if int(k) <= _MOST_K or int(k) == len(rates):
            cases = summary.cases_with_k[k]
            over = f" of {count(cases, 'case')}" if cases < summary.judged else ""
            yield f"{name}{k} {percent(rate)}{over}"


def _caveats(summary: Summary) -> Iterator[_Figure]:
    """Yield what the verdict leaves out: trials with errors that are not the agent's, and code that did not run."""
    for label, errors in (("Provider errors", summary.provider_errors), ("No verdict", summary.judge_errors)):
        if errors:
            yield label, f"{count(errors, 'trial')}, left out of the rates"
    if summary.answers_only:
        cases = f"{summary.answers_only:,} of {count(summary.total, 'case')}"
        yield "Coverage", f"answers only in {cases}: their replay does not run the agent's code"


def _comparison(report: Report) -> Iterator[_Figure]:
    """How the suite's pass rate and usage differ from before."""
    suite = report.diff.suite
    if suite and suite.interval and (suite.difference or report.is_diff):
        interval = " to ".join(map(points, suite.interval))
        change = f"{points(suite.difference)} points over {count(suite.cases, 'case')}"
        yield "Suite", f"{change} (95% interval {interval}; p = {suite.p:.2g} for a fall)"
    if report.usage_change:
        yield from _usage_change(report.usage_change, unchanged_too=report.is_diff)


def _usage_change(usage: UsageChange, *, unchanged_too: bool) -> Iterator[_Figure]:
    for label, values, written in (
        ("Input tokens", usage.input_tokens, "{:,.0f}".format),
        ("Output tokens", usage.output_tokens, "{:,.0f}".format),
        ("Cost", usage.cost, dollars),
        ("Latency", usage.seconds, seconds),
    ):
        old, new = astuple(values)
        if old != new or (unchanged_too and new is not None):
            before, now = written_or("unknown", old, written), written_or("unknown", new, written)
            change = f" ({new / old - 1:+.0%})" if before != now and old and new else ""
            yield label, f"{before} before, {now} now{change}, for a trial, over {count(usage.cases, 'case')}"
    old, new = astuple(usage.reusable_share)
    if old is not None and new is not None and old - new >= _NOTABLE_FALL:
        fall = f"the reusable share of repeated input fell from {percent(old)} to {percent(new)}"
        yield "Prompt cache", f"{fall}. `stable_prefix: true` shows where"


def _spending(report: Report) -> Iterator[_Figure]:
    summary = report.summary
    recorded = "; as recorded, and nothing was paid now" if report.run.info.source is Source.REPLAY else ""
    for label, usage in (
        ("Agent", summary.usage),
        ("Judges", summary.judge_usage),
        ("Simulated user", summary.simulator_usage),
    ):
        if usage.calls:
            yield label, usage_text(usage) + recorded
    if spendings := [case.spending for case in report.run if case.spending]:
        total = sum(spendings, Spending())
        cost = f" ({cost_text(total.cost)})" if total.paid else ""
        saved = count(sum(spending.saved for spending in spendings), "recording")
        yield "Recording", f"{saved} saved; {count(total.reused, 'call')} reused, {total.paid:,} paid for{cost}"
