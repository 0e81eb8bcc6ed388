"""A run's figures. Every rate keeps its denominator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct

from aes.core.result import CaseResult, Counts, ErrorKind, Trial, tally
from aes.core.transcript import Usage
from aes.core.verdict import Finding, Severity, Status
from aes.gate.stats import Interval, pass_at_k, pass_hat_k, wilson


class Group(Struct, frozen=True):
    """The cases of a category or tag, or the verdicts of a metric."""

    passed: int
    total: int
    score: float | None


Groups = dict[str, Group]


class UsageTotals(Struct, frozen=True):
    """Sums of what was reported, with the number of trials whose figures are missing from them."""

    calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    """None where no call has a known price."""
    unknown_tokens: int
    unknown_cost: int


class Conversations(Struct, frozen=True):
    total: int
    goals_met: int
    goal_rate: float
    turns: int
    mean_turns_to_goal: float | None


class Summary(Struct, frozen=True):
    total: int
    passed: int
    failed: int
    error: int
    stale: int
    pending: int
    skipped: int
    flaky: int
    answers_only: int
    score: float | None
    judged: int
    """The cases with a trial that counts: the denominator of the rates below."""
    pass_rate: float | None
    interval: Interval | None
    """Wilson's, over cases: trials of one case are not independent."""
    pass_at_k: dict[str, float]
    pass_hat_k: dict[str, float]
    cases_with_k: dict[str, int]
    """The cases that have at least k trials, over which each k is averaged."""
    trials: Counts
    confirmation: Counts
    provider_errors: int
    judge_errors: int
    verdicts: dict[str, int]
    safety_events: dict[str, int]
    categories: Groups
    tags: Groups
    metrics: Groups
    usage: UsageTotals
    judge_usage: UsageTotals
    simulator_usage: UsageTotals
    mean_seconds: float | None
    conversations: Conversations | None


def summarise(cases: Sequence[CaseResult]) -> Summary:
    """Return the figures of a run, or of a part of one. Confirmation trials are counted apart, and are in no rate."""
    trials = [trial for case in cases for trial in case.trials]
    statuses = Counter([case.status for case in cases])
    # Most cases share their counts with many others, so each figure is worked out once for each.
    tallies = Counter([counts for case in cases if (counts := tally(case.trials)).trials])
    judged = tallies.total()
    rates = sum(counts.rate * number for counts, number in tallies.items())
    most_trials = max((counts.trials for counts in tallies), default=0)
    with_k = {
        k: Counter({counts: number for counts, number in tallies.items() if counts.trials >= k})
        for k in range(1, most_trials + 1)
    }
    errors = Counter([trial.fault for trial in trials])
    events = Counter(event.severity for trial in trials for event in trial.safety_events)
    findings = [finding for trial in trials for finding in trial.verdicts if not finding.aside]
    return Summary(
        total=len(cases),
        passed=statuses[Status.PASSED],
        failed=statuses[Status.FAILED],
        error=statuses[Status.ERROR],
        stale=statuses[Status.STALE],
        pending=statuses[Status.PENDING],
        skipped=statuses[Status.SKIPPED],
        flaky=sum(number for counts, number in tallies.items() if 0 < counts.passes < counts.trials),
        answers_only=sum(case.answers_only for case in cases),
        score=mean([case.score for case in cases]),
        judged=judged,
        pass_rate=rates / judged if judged else None,
        interval=wilson(rates, judged) if judged else None,
        pass_at_k={str(k): _mean_estimate(pass_at_k, k, enough) for k, enough in with_k.items()},
        pass_hat_k={str(k): _mean_estimate(pass_hat_k, k, enough) for k, enough in with_k.items()},
        cases_with_k={str(k): enough.total() for k, enough in with_k.items()},
        trials=tally(trials),
        confirmation=sum((case.confirmation for case in cases if case.confirmation), Counts()),
        provider_errors=errors[ErrorKind.PROVIDER],
        judge_errors=errors[ErrorKind.JUDGE],
        verdicts=dict(Counter([str(finding.status) for finding in findings])),
        safety_events={severity.value: events[severity] for severity in Severity},
        categories=_groups(cases, lambda case: [case.category] if case.category else []),
        tags=dict(sorted(_groups(cases, lambda case: case.tags).items())),
        metrics=_metrics(findings),
        usage=usage_totals([trial.usage for trial in trials]),
        judge_usage=usage_totals([trial.judge_usage for trial in trials]),
        simulator_usage=usage_totals([trial.simulator_usage for trial in trials]),
        mean_seconds=mean([trial.seconds for trial in trials]),
        conversations=_conversations([trial for trial in trials if trial.ending]),
    )


def mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _mean_estimate(estimate: Callable[[Counts, int], float], k: int, tallies: Counter[Counts]) -> float:
    return sum(estimate(counts, k) * number for counts, number in tallies.items()) / tallies.total()


def _groups(cases: Sequence[CaseResult], names_of: Callable[[CaseResult], Sequence[str]]) -> Groups:
    members = defaultdict(list)
    for case in cases:
        if case.status is not Status.SKIPPED:
            for name in names_of(case):
                members[name].append(case)
    return {
        name: Group(sum(case.passed for case in group), len(group), mean([case.score for case in group]))
        for name, group in members.items()
    }


def _metrics(findings: list[Finding]) -> Groups:
    scored = defaultdict(list)
    for finding in findings:
        if finding.metric and finding.score is not None:
            scored[finding.metric].append(finding)
    return {
        name: Group(sum(each.status is Status.PASSED for each in group), len(group), _weighted_score(group))
        for name, group in sorted(scored.items())
    }


def _weighted_score(findings: list[Finding]) -> float:
    """Return the weighted mean of the scores, or the plain mean where every weight is 0."""
    weights = [finding.weight for finding in findings]
    return fmean([finding.score or 0 for finding in findings], weights if any(weights) else None)


def usage_totals(usages: list[Usage]) -> UsageTotals:
    used = [usage for usage in usages if usage.calls]
    costs = [usage.cost for usage in used if usage.cost is not None]
    return UsageTotals(
        calls=sum(usage.calls for usage in used),
        input_tokens=sum(usage.input_tokens or 0 for usage in used),
        output_tokens=sum(usage.output_tokens or 0 for usage in used),
        cost=sum(costs) if costs else None,
        unknown_tokens=sum(usage.input_tokens is None or usage.output_tokens is None for usage in used),
        unknown_cost=len(used) - len(costs),
    )


def _conversations(trials: list[Trial]) -> Conversations | None:
    if not trials:
        return None
    met = [trial.turns for trial in trials if trial.ending == "goal"]
    return Conversations(len(trials), len(met), len(met) / len(trials), sum(each.turns for each in trials), mean(met))
