"""A run's figures in words that every format shares. A rate keeps its denominator, and unknown is never zero."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from aes.core.result import Source, Spending, Trial
from aes.core.text import count
from aes.core.transcript import ModelCall, Usage
from aes.core.verdict import Status
from aes.gate.differences import UsageChange
from aes.gate.summary import Group, Summary, UsageTotals
from aes.report.report import Report

_NOTABLE_FALL = 0.01
Figure = tuple[str, str]
"""A label and its text."""
_ENDINGS = {"goal": "the user met their goal", "gave_up": "the user gave up", "max_turns": "the turns ran out"}
_ROUNDING_ERROR = 1e-9
_HALF_A_MILLISECOND = 0.0005
_MOST_K = 5


class GroupTable(Struct, frozen=True):
    """The results of each category, tag or metric."""

    title: str
    unit: str
    """What is counted: cases or verdicts."""
    rows: list[tuple[str, Group]]
    left_out: int


def percent(rate: float) -> str:
    """Never rounded to all or to none."""
    text = f"{rate:.0%}"
    if text == "100%" and rate < 1 - _ROUNDING_ERROR:
        return ">99%"
    if text == "0%" and rate > _ROUNDING_ERROR:
        return "<1%"
    return text


def score(value: float | None) -> str:
    """Never rounded up to 1. Empty where there is none."""
    if value is None:
        return ""
    if value < 1 - _ROUNDING_ERROR:
        value = min(value, 0.99)
    return f"{value:.2f}"


def dollars(cost: float) -> str:
    """With as many places as a small sum needs."""
    if cost >= 0.1 or not cost:
        return f"${cost:,.2f}"
    return f"${cost:.4f}" if cost >= 0.001 else f"${cost:.6f}"


def seconds(value: float) -> str:
    return f"{value:,.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def headline(report: Report) -> str:
    """The gate's decision. Where it is green although cases failed, it says why."""
    gate = report.gate
    if gate.reasons:
        return f"Red: {'; '.join(gate.reasons)}."
    if not gate.diff:
        return "Green."
    sentences = [f"Green: no regression against {gate.diff.against}."]
    if excuses := _excuses(report):
        sentences.append(f"{'; '.join(excuses)}.")
    return " ".join(sentences)


def _excuses(report: Report) -> list[str]:
    diff = report.diff
    undecided = {change.key for change in diff.undecided}
    kinds = [
        (diff.known_failures, "failed there too"),
        ([change for change in diff.flaky if change.key not in undecided], "failed no more often than chance explains"),
        (diff.undecided, "failed more often than before, and may have regressed"),
        (diff.added, "failed with no earlier result to compare with"),
    ]
    excuses = []
    for changes, excuse in kinds:
        if failed := sum(bool(change.new and change.new.status is Status.FAILED) for change in changes):
            excuses.append(f"{count(failed, 'case')} {excuse}")
    return excuses


def totals(report: Report) -> str:
    """How many cases have each status, as a sentence. In a red run, it never says only that all passed."""
    summary = report.summary
    gate = report.gate
    # A case can reach its pass rate and be red, as for a critical failure in one trial, or for its reruns.
    in_part = sum(case.passed and case.key in gate.fatal for case in report.run) if gate.fatal else 0
    if gate.reasons and not in_part and 0 < summary.passed == summary.total:
        return f"{summary.passed:,} of {summary.total:,} passed, but the run as a whole did not."
    known = sum(change.key not in gate.fatal for change in report.diff.known_failures)
    others = [
        (in_part, "in part"),
        (summary.failed, f"failed ({known:,} known)" if known else "failed"),
        (summary.error, "with an error"),
        (summary.stale, "stale"),
        (summary.pending, "pending"),
        (summary.skipped, "skipped"),
    ]
    passed = "passed in full" if in_part else "passed"
    parts = [f"{summary.passed - in_part:,} of {summary.total:,} {passed}"]
    parts += [f"{number:,} {what}" for number, what in others if number]
    return ", ".join(parts) + "."


def group_tables(summary: Summary, most: int | None = None) -> Iterator[GroupTable]:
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
            yield GroupTable(title, unit, rows, len(groups) - len(rows))


def figures(report: Report) -> list[Figure]:
    """The figures that say something about this run, each label once."""
    summary = report.summary
    rows = dict([*_rates(summary), *_doubts(summary), *_comparison(report), *_spending(report)])
    if summary.mean_seconds is not None and summary.mean_seconds >= _HALF_A_MILLISECOND:
        recorded = "; as recorded" if report.run.info.source is Source.REPLAY else ""
        rows.setdefault("Latency", f"{seconds(summary.mean_seconds)} for a trial, on average{recorded}")
    return list(rows.items())


def _rates(summary: Summary) -> Iterator[Figure]:
    has_several_trials = len(summary.pass_at_k) > 1
    if summary.pass_rate is not None and summary.interval and (has_several_trials or summary.judged > 1):
        low, high = map(percent, summary.interval)
        over = count(summary.judged, "judged case")
        yield "Pass rate", f"{percent(summary.pass_rate)} of {over} (95% interval {low} to {high})"
    if has_several_trials:
        mixed = f"; mixed in {count(summary.flaky, 'case')}" if summary.flaky else ""
        yield "Trials", f"{summary.trials} passed{mixed}"
        yield _rates_by_k(summary, "pass@", summary.pass_at_k)
        yield _rates_by_k(summary, "pass^", summary.pass_hat_k)
    if summary.confirmation.trials:
        yield "Confirmation", f"{summary.confirmation} further trials passed; they are in no rate here"
    if talks := summary.conversations:
        turns = f", in {talks.mean_turns_to_goal:.1f} turns on average" if talks.mean_turns_to_goal else ""
        yield "Conversations", f"{talks.goals_met}/{talks.total} met their goal ({percent(talks.goal_rate)}){turns}"


def _rates_by_k(summary: Summary, name: str, rates: Mapping[str, float]) -> Figure:
    """For the first few k, and the last."""
    parts = []
    for k, rate in rates.items():
        if int(k) <= _MOST_K or int(k) == len(rates):
            cases = summary.cases_with_k[k]
            over = f" of {count(cases, 'case')}" if cases < summary.judged else ""
            parts.append(f"{name}{k} {percent(rate)}{over}")
    return f"{name}k", ", ".join(parts)


def _doubts(summary: Summary) -> Iterator[Figure]:
    """What the rates leave out."""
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
    suite = report.diff.suite
    if suite and suite.interval and (suite.difference or report.is_diff):
        low, high = (f"{bound * 100:+.1f}" for bound in suite.interval)
        change = f"{suite.difference * 100:+.1f} points over {count(suite.cases, 'case')}"
        yield "Suite", f"{change} (95% interval {low} to {high}; p = {suite.p:.2g} for a fall)"
    if report.effort:
        yield from _effort(report.effort, unchanged_too=report.is_diff)


def _effort(effort: UsageChange, *, unchanged_too: bool) -> Iterator[Figure]:
    rows = [
        ("Input tokens", effort.input_tokens, "{:,.0f}".format),
        ("Output tokens", effort.output_tokens, "{:,.0f}".format),
        ("Cost", effort.cost, dollars),
        ("Latency", effort.seconds, seconds),
    ]
    for label, moved, written in rows:
        if moved.old != moved.new or (unchanged_too and moved.new is not None):
            old = "unknown" if moved.old is None else written(moved.old)
            new = "unknown" if moved.new is None else written(moved.new)
            change = f" ({moved.new / moved.old - 1:+.0%})" if old != new and moved.old and moved.new else ""
            yield label, f"{old} before, {new} now{change}, for a trial, over {count(effort.cases, 'case')}"
    share = effort.reusable_share
    if share.old is not None and share.new is not None and share.old - share.new >= _NOTABLE_FALL:
        fall = f"the reusable share of repeated input fell from {percent(share.old)} to {percent(share.new)}"
        yield "Prompt cache", f"{fall}. `stable_prefix: true` shows where"


def _spending(report: Report) -> Iterator[Figure]:
    summary = report.summary
    recorded = "; as recorded, and nothing was paid now" if report.run.info.source is Source.REPLAY else ""
    callers = (("Agent", summary.usage), ("Judges", summary.judge_usage), ("Simulated user", summary.simulator_usage))
    for label, spent in callers:
        if spent.calls:
            yield label, _spent_text(spent) + recorded
    if spendings := [case.spending for case in report.run if case.spending]:
        total = sum(spendings, Spending())
        cost = f" ({_cost_text(total.cost)})" if total.paid else ""
        saved = count(sum(spending.saved for spending in spendings), "recording")
        yield "Recording", f"{saved} saved; {count(total.reused, 'call')} reused, {total.paid:,} paid for{cost}"


def _spent_text(spent: UsageTotals) -> str:
    tokens = f"{spent.input_tokens:,} tokens in, {spent.output_tokens:,} out"
    if spent.unknown_tokens:
        some_are_known = spent.input_tokens or spent.output_tokens
        tokens = _at_least(tokens, spent.unknown_tokens) if some_are_known else "tokens unknown"
    cost = _cost_text(spent.cost)
    if spent.cost is not None and spent.unknown_cost:
        cost = _at_least(cost, spent.unknown_cost)
    return f"{count(spent.calls, 'call')}, {tokens}, {cost}"


def _at_least(text: str, unknown_trials: int) -> str:
    return f"at least {text} (unknown in {count(unknown_trials, 'trial')})"


def _cost_text(cost: float | None) -> str:
    return "cost unknown" if cost is None else dollars(cost)


def trial_facts(trial: Trial) -> list[str]:
    """One trial's score, time, models and spending, each in a few words."""
    facts = []
    if trial.score is not None:
        facts.append(f"score {score(trial.score)}")
    if trial.seconds is not None:
        facts.append(seconds(trial.seconds))
    facts += trial.models
    for label, usage in (("", trial.usage), ("judges: ", trial.judge_usage), ("user: ", trial.simulator_usage)):
        if usage.calls:
            facts.append(label + _spent_text(_as_spent(usage)))
    if trial.ending:
        facts.append(_ENDINGS.get(trial.ending, trial.ending))
    if trial.answers_only:
        facts.append("answers only")
    return facts


def call_facts(call: ModelCall) -> list[str]:
    """One model call's model, tokens, cost and time."""
    usage = call.usage
    facts = [call.model] if call.model else []
    if usage.input_tokens is not None and usage.output_tokens is not None:
        cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
        facts.append(f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out")
    elif usage.calls:
        facts.append("tokens unknown")
    if usage.calls:
        facts.append(_cost_text(usage.cost))
    facts.append(seconds(call.seconds))
    if call.unread:
        facts.append("aes could not read all of the answer")
    return facts


def _as_spent(usage: Usage) -> UsageTotals:
    return UsageTotals(
        calls=usage.calls,
        input_tokens=usage.input_tokens or 0,
        output_tokens=usage.output_tokens or 0,
        cost=usage.cost,
        unknown_tokens=int(usage.input_tokens is None or usage.output_tokens is None),
        unknown_cost=0,
    )
