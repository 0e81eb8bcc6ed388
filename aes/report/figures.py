"""A run's figures in words that every format shares. A rate keeps its denominator, and unknown is never zero."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from aes.data.result import Source, Spending, Trial
from aes.data.text import count
from aes.diff.behaviour import Effort
from aes.diff.summary import Group, Spent, Summary
from aes.report import Report

Figure = tuple[str, str]
"""A label and its text."""
_ENDINGS = {"goal": "the user met their goal", "gave_up": "the user gave up", "max_turns": "the turns ran out"}


class Table(Struct, frozen=True):
    title: str
    unit: str
    rows: list[tuple[str, Group]]
    left_out: int


def percent(rate: float) -> str:
    """Never rounded to all or to none."""
    text = f"{rate:.0%}"
    return ">99%" if text == "100%" and rate < 1 - 1e-9 else "<1%" if text == "0%" and rate > 1e-9 else text


def score(value: float | None) -> str:
    return "" if value is None else f"{min(value, 0.99) if value < 1 - 1e-9 else value:.2f}"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.{4 if cost >= 0.001 else 6}f}"


def seconds(value: float) -> str:
    return f"{value:,.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def headline(report: Report) -> str:
    """The gate's decision."""
    gate = report.gate
    if gate.reasons:
        return f"Red: {'; '.join(gate.reasons)}."
    return f"Green: no regression against {gate.diff.against}." if gate.diff else "Green."


def totals(report: Report) -> str:
    summary, diff = report.summary, report.gate.diff
    known = sum(change.key not in report.gate.fatal for change in diff.known_failures) if diff else 0
    others = {
        "failed" + f" ({known:,} known)" * bool(known): summary.failed,
        "with an error": summary.error,
        "stale": summary.stale,
        "pending": summary.pending,
        "skipped": summary.skipped,
    }
    parts = [f"{summary.passed:,} of {summary.total:,} passed", *(f"{n:,} {what}" for what, n in others.items() if n)]
    return ", ".join(parts) + "."


def tables(summary: Summary, most: int | None = None) -> Iterator[Table]:
    """Where there are too many rows, the worst are kept."""
    kinds: list[tuple[str, str, Mapping[str, Group]]] = [
        ("Category", "cases", summary.categories),
        ("Tag", "cases", summary.tags),
        ("Metric", "verdicts", summary.metrics),
    ]
    for title, unit, groups in kinds:
        rows = list(groups.items())
        if most and len(rows) > most:
            rows = sorted(rows, key=lambda row: row[1].passed / row[1].total)[:most]
        if rows:
            yield Table(title, unit, rows, len(groups) - len(rows))


def figures(report: Report) -> list[Figure]:
    summary = report.summary
    rows = dict([*_rates(summary), *_doubts(summary), *_comparison(report), *_spending(report)])
    if summary.mean_seconds is not None and summary.mean_seconds >= 0.0005:
        rows.setdefault("Latency", f"{seconds(summary.mean_seconds)} for a trial, on average")
    return list(rows.items())


def _rates(summary: Summary) -> Iterator[Figure]:
    several = len(summary.pass_at_k) > 1
    if summary.pass_rate is not None and summary.interval and (several or summary.judged > 1):
        low, high = map(percent, summary.interval)
        over = count(summary.judged, "judged case")
        yield "Pass rate", f"{percent(summary.pass_rate)} of {over} (95% interval {low} to {high})"
    if several:
        yield "Trials", f"{summary.trials} passed" + f"; mixed in {count(summary.flaky, 'case')}" * bool(summary.flaky)
        fewer = {k: f" of {count(n, 'case')}" for k, n in summary.cases_with_k.items() if n < summary.judged}
        for sign, rates in (("@", summary.pass_at_k), ("^", summary.pass_hat_k)):
            shown = [k for k in rates if int(k) <= 5 or int(k) == len(rates)]
            yield f"pass{sign}k", ", ".join(f"pass{sign}{k} {percent(rates[k])}{fewer.get(k, '')}" for k in shown)
    if summary.confirmation.trials:
        yield "Confirmation", f"{summary.confirmation} further trials passed; they are in no rate here"
    if talks := summary.conversations:
        turns = f", in {talks.mean_turns_to_goal:.1f} turns on average" if talks.mean_turns_to_goal else ""
        yield "Conversations", f"{talks.goals_met}/{talks.total} met their goal ({percent(talks.goal_rate)}){turns}"


def _doubts(summary: Summary) -> Iterator[Figure]:
    for label, errors in (("Provider errors", summary.provider_errors), ("Judge errors", summary.judge_errors)):
        if errors:
            yield label, f"{count(errors, 'trial')}, left out of the rates"
    if summary.verdicts.keys() - {"passed", "failed"}:
        each = ", ".join(f"{number:,} {status}" for status, number in sorted(summary.verdicts.items()))
        yield "Verdicts", f"{each}, of {sum(summary.verdicts.values()):,}"
    if events := [f"{number:,} {severity}" for severity, number in summary.safety_events.items() if number]:
        yield "Safety events", ", ".join(events)
    if summary.answers_only:
        cases = f"{summary.answers_only:,} of {count(summary.total, 'case')}"
        yield "Coverage", f"answers only in {cases}: their replay does not run the agent's code"


def _comparison(report: Report) -> Iterator[Figure]:
    suite = report.gate.diff.suite if report.gate.diff else None
    if suite and suite.interval and (suite.difference or report.is_diff):
        low, high = (f"{bound * 100:+.1f}" for bound in suite.interval)
        change = f"{suite.difference * 100:+.1f} points over {count(suite.cases, 'case')}"
        yield "Suite", f"{change} (95% interval {low} to {high}; p = {suite.p:.2g} for a fall)"
    if report.effort:
        yield from _effort(report.effort, unchanged_too=report.is_diff)


def _effort(effort: Effort, *, unchanged_too: bool) -> Iterator[Figure]:
    rows = [
        ("Input tokens", effort.input_tokens, "{:,.0f}".format),
        ("Output tokens", effort.output_tokens, "{:,.0f}".format),
        ("Cost", effort.cost, dollars),
        ("Latency", effort.seconds, seconds),
    ]
    for label, moved, show in rows:
        if moved.old != moved.new or (unchanged_too and moved.new is not None):
            old, new = ("unknown" if value is None else show(value) for value in (moved.old, moved.new))
            change = f" ({moved.new / moved.old - 1:+.0%})" if old != new and moved.old and moved.new else ""
            yield label, f"{old} before, {new} now{change}, for a trial, over {count(effort.cases, 'case')}"


def _spending(report: Report) -> Iterator[Figure]:
    summary = report.summary
    recorded = "; as recorded, and nothing was paid now" if report.run.info.source is Source.REPLAY else ""
    users = (("Agent", summary.usage), ("Judges", summary.judge_usage), ("Simulated user", summary.simulator_usage))
    for label, spent in users:
        if spent.calls:
            yield label, usage(spent) + recorded
    if spendings := [case.spending for case in report.run if case.spending]:
        total = sum(spendings, Spending())
        cost = "" if not total.paid else f" ({'cost unknown' if total.cost is None else dollars(total.cost)})"
        saved = count(sum(spending.saved for spending in spendings), "recording")
        yield "Recording", f"{saved} saved; {count(total.reused, 'call')} reused, {total.paid:,} paid for{cost}"


def usage(spent: Spent) -> str:
    tokens = f"{spent.input_tokens:,} tokens in, {spent.output_tokens:,} out"
    if spent.unknown_tokens:
        known = spent.input_tokens or spent.output_tokens
        tokens = f"at least {tokens} (unknown in {count(spent.unknown_tokens, 'trial')})" if known else "tokens unknown"
    cost = "cost unknown" if spent.cost is None else dollars(spent.cost)
    if spent.cost is not None and spent.unknown_cost:
        cost = f"at least {cost} (unknown in {count(spent.unknown_cost, 'trial')})"
    return f"{count(spent.calls, 'call')}, {tokens}, {cost}"


def trial_facts(trial: Trial) -> list[str]:
    facts = [f"score {score(trial.score)}"] if trial.score is not None else []
    facts += [seconds(trial.seconds)] if trial.seconds is not None else []
    facts += trial.models
    for label, used in (("", trial.usage), ("judges: ", trial.judge_usage), ("user: ", trial.simulator_usage)):
        if used.calls:
            unknown = used.input_tokens is None or used.output_tokens is None
            spent = Spent(used.calls, used.input_tokens or 0, used.output_tokens or 0, used.cost, unknown, 0)
            facts.append(label + usage(spent))
    facts += [_ENDINGS.get(trial.ending, trial.ending)] if trial.ending else []
    return facts + ["answers only"] * trial.answers_only
