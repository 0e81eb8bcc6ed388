"""A comparison as a write-up, and as JSON."""

from collections.abc import Iterator
from typing import Any

from aes.commands.compare.rounds import CURRENT, Comparison, Contender, Stop, VariantComparison
from aes.core.result import Key
from aes.core.text import count
from aes.gate.stats import MARGIN, VariantVerdict
from aes.report.document import (
    Block,
    Bullets,
    Cell,
    Document,
    Grid,
    GridRow,
    Heading,
    Level,
    Paragraph,
    Table,
    level_of_share,
)
from aes.report.figures import dollars, percent, seconds
from aes.report.wording import case_name, one_line

_STOPS = {
    Stop.SETTLED: "",
    Stop.ROUNDS: "",
    Stop.MAX_COST: " It stopped at --max-cost.",
    Stop.INTERRUPTED: " It was interrupted.",
}


def describe(findings: Comparison) -> Document:
    blocks: list[Block] = [
        _summary(findings),
        Paragraph(_method(findings)),
        *_advice(findings),
        *_critical_failures(findings),
        *_errors(findings),
        *_differing_cases(findings),
        *_left_out(findings),
        *_warnings(findings),
    ]
    conclusion = " ".join(map(_sentence, sorted(findings.comparisons, key=lambda each: not each.is_red)))
    levels = set(map(_level, findings.comparisons))
    if findings.stop is Stop.INTERRUPTED:
        return Document("aes compare", f"Interrupted. {conclusion}", Level.BAD, blocks)
    return Document("aes compare", conclusion, next(level for level in Level if level in levels), blocks)


def _level(comparison: VariantComparison) -> Level:
    if comparison.is_red:
        return Level.BAD
    return Level.WARN if comparison.verdict is VariantVerdict.UNDECIDED else Level.GOOD


def _sentence(comparison: VariantComparison) -> str:
    name = comparison.contender.name
    if comparison.new_breaches:
        return f"{name} is worse than {CURRENT}: it has {count(len(comparison.new_breaches), 'new critical failure')}."
    match comparison.verdict:
        case VariantVerdict.WORSE:
            cause = f": {comparison.flaw}" if comparison.contender.mostly_errors else ""
            return f"{name} is worse than {CURRENT}{cause}."
        case VariantVerdict.BETTER:
            return f"{name} is better than {CURRENT}."
        case VariantVerdict.SAME:
            return f"{name} is the same as {CURRENT}, to within {MARGIN * 100:.0f} points."
    if comparison.flaw:
        return f"{name} could not be compared: {comparison.flaw.rstrip('.')}."
    return f"{name} is undecided: it may be up to {-comparison.interval[0] * 100:.1f} points worse."


def _points(difference: float) -> str:
    return f"{difference * 100:+.1f}"


def _summary(findings: Comparison) -> Table:
    def row(contender: Contender, difference: str, interval: str, verdict: str | Cell) -> list[str | Cell]:
        if contender.refusal:
            return [contender.name, "-", "-", "-", "-", "-", "-", verdict]
        counts = contender.counts
        rate = percent(counts.rate) if counts.trials else "-"
        cost = "-" if contender.cost is None else dollars(contender.cost)
        time = "-" if contender.seconds is None else seconds(contender.seconds)
        return [contender.name, str(counts), rate, difference, interval, cost, time, verdict]

    rows = [row(findings.current, "", "", "")]
    for each in findings.comparisons:
        verdict = Cell(each.verdict, _level(each))
        if each.pairs.difference is None:
            rows.append(row(each.contender, "-", "-", verdict))
        else:
            low, high = map(_points, each.interval)
            rows.append(row(each.contender, _points(each.pairs.difference), f"{low} to {high}", verdict))
    return Table(["variant", "passed", "rate", "points", "95% interval", "cost", "time", "verdict"], rows)


def _method(findings: Comparison) -> str:
    spent = sum(contender.spent for contender in findings.contenders)
    bill = f"The comparison cost {dollars(spent)}."
    if any(contender.has_unpriced_calls for contender in findings.contenders):
        known = (
            f"The calls with a known price cost {dollars(spent)}." if spent else "The price of its calls is not known."
        )
        bill = known if findings.max_cost is None else f"{known} --max-cost cannot count a call with no known price."
    size = f"{count(findings.rounds, 'round')} of {count(len(findings.keys), 'case')}"
    return f"{size}. Cost and time are those of the agent in one trial. {bill}{_STOPS[findings.stop]}"


def _advice(findings: Comparison) -> Iterator[Block]:
    is_open = any(each.verdict is VariantVerdict.UNDECIDED and not each.flaw for each in findings.comparisons)
    if is_open and findings.stop is Stop.ROUNDS:
        yield Paragraph("To narrow an interval, add cases or raise `--trials`.")


def _measured(findings: Comparison) -> list[Contender]:
    """Without those that were refused: their trials are not those of the model that they name."""
    return [contender for contender in findings.contenders if not contender.refusal]


def _critical_failures(findings: Comparison) -> Iterator[Block]:
    contenders = _measured(findings)
    known = findings.current.breaches
    breaches = sorted(
        {breach for each in contenders for breach in each.breaches}, key=lambda breach: (breach in known, breach)
    )
    if not breaches:
        return
    lines = []
    for breach in breaches:
        key, item = breach
        times = ", ".join(f"{each.name} {each.breaches[breach]} of {each.tries[key]}" for each in contenders)
        lines.append(f"{case_name(key)}: {one_line(item)} ({times})")
    level = Level.WARN if breaches[0] in known else Level.BAD
    yield Heading(count(len(breaches), "critical failure"), level)
    yield Bullets(lines)


def _errors(findings: Comparison) -> Iterator[Block]:
    for contender in _measured(findings):
        if errors := contender.errors:
            yield Heading(f"{count(errors.total(), 'error')} under {contender.name}", Level.WARN)
            yield Bullets([f"{times} × {one_line(reason)}" for reason, times in errors.most_common()])


def _differing_cases(findings: Comparison) -> Iterator[Block]:
    contenders = _measured(findings)
    gaps = {key: _gap(key, findings.current, contenders) for key in findings.keys}
    if any(gaps.values()):
        yield Heading("The cases that differ most")
    if len(contenders) > 1:
        keys = sorted(findings.keys, key=lambda key: (-abs(gaps[key]), gaps[key]))
        rows = [
            GridRow(case_name(key), [_cell(each, key) for each in contenders], is_minor=not gaps[key]) for key in keys
        ]
        yield Grid([contender.name for contender in contenders], rows)


def _gap(key: Key, current: Contender, contenders: list[Contender]) -> float:
    """The case's widest difference from `current`. A side with no judged trial has a rate of 0, so it stands out."""
    rate = current.counts_of(key).rate
    gaps = (each.counts_of(key).rate - rate for each in contenders if key in each.trials and key in current.trials)
    return max(gaps, key=abs, default=0.0)


def _cell(contender: Contender, key: Key) -> Cell | None:
    if key not in contender.trials:
        return None
    counts = contender.counts_of(key)
    shown = min(contender.trials[key].values(), key=lambda trial: trial.passed)
    note = "\n\n".join(filter(None, (shown.reason, shown.answer and f"Answer: {shown.answer}")))
    return Cell(str(counts), level_of_share(counts.passes, counts.trials), note)


def _not_compared(findings: Comparison) -> dict[Key, str]:
    unjudged = {key: reason for each in findings.comparisons for key, reason in each.unjudged.items()}
    return {key: unjudged[key] for key in findings.keys if key in unjudged} | dict(findings.skipped)


def _left_out(findings: Comparison) -> Iterator[Block]:
    if cases := _not_compared(findings):
        yield Heading(f"{count(len(cases), 'case')} left out", Level.WARN)
        yield Bullets([f"{case_name(key)}: {one_line(reason)}" for key, reason in cases.items()])


def _all_warnings(findings: Comparison) -> list[str]:
    return list(dict.fromkeys(warning for each in _measured(findings) for warning in each.warnings))


def _warnings(findings: Comparison) -> Iterator[Block]:
    if warnings := _all_warnings(findings):
        yield Heading(count(len(warnings), "warning"), Level.WARN)
        yield Bullets(warnings)


def json_of(findings: Comparison) -> dict[str, Any]:
    return {
        "schema": 1,
        "variants": [_variant_json(contender) for contender in findings.contenders],
        "comparisons": [_comparison_json(comparison) for comparison in findings.comparisons],
        "rounds": findings.rounds,
        "stopped": findings.stop,
        "cases": [
            {**_key_json(key), "variants": {each.name: _case_json(each, key) for each in _measured(findings)}}
            for key in findings.keys
        ],
        "left_out": [{**_key_json(key), "reason": reason} for key, reason in _not_compared(findings).items()],
        "warnings": _all_warnings(findings),
    }


def _key_json(key: Key) -> dict[str, str]:
    return {"suite": key[0], "id": key[1]}


def _case_json(contender: Contender, key: Key) -> dict[str, int]:
    counts = contender.counts_of(key)
    return {"passes": counts.passes, "trials": counts.trials}


def _variant_json(contender: Contender) -> dict[str, Any]:
    counts = contender.counts
    figures = {
        "pass_rate": counts.rate if counts.trials else None,
        "cost": contender.cost,
        "seconds": contender.seconds,
        "passes": counts.passes,
        "trials": counts.trials,
        "errors": contender.errors.total(),
        "models": sorted(contender.models),
        "critical_failures": [
            {**_key_json(key), "item": item, "times": times} for (key, item), times in contender.breaches.items()
        ],
    }
    return {
        "name": contender.name,
        **(dict.fromkeys(figures) if contender.refusal else figures),
        "spent": None if contender.has_unpriced_calls else contender.spent,
    }


def _comparison_json(comparison: VariantComparison) -> dict[str, Any]:
    pairs = comparison.pairs
    return {
        "variant": comparison.contender.name,
        "against": CURRENT,
        "difference": pairs.difference,
        "interval": list(comparison.interval),
        "verdict": comparison.verdict,
        "wins": pairs.wins,
        "losses": pairs.losses,
        "ties": pairs.ties,
        "new_critical_failures": [{**_key_json(key), "item": item} for key, item in comparison.new_breaches],
        "problem": comparison.flaw or None,
    }
