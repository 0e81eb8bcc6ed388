"""`aes compare`: the project as it is against its variants, live. Nothing is stored.

The flags and the report are here. The work starts at `rounds.Comparison`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import click
from msgspec.structs import asdict

from aes.commands.compare.rounds import CURRENT, Comparison, Contender, Stop, VariantComparison, choose_variants
from aes.commands.options import document_options, emit, read_settings, say, trial_options
from aes.core.result import Key, Source
from aes.core.text import JsonObject, count
from aes.gate.stats import MARGIN, VariantVerdict
from aes.report.document import (
    Block,
    Cell,
    Document,
    Grid,
    Heading,
    Level,
    Paragraph,
    Table,
    share_cell,
    titled_list,
)
from aes.report.wording import case_name, dollars, one_line, percent, points, seconds, written_or
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.runner.warm import launcher

_STOPS = {Stop.MAX_COST: " It stopped at --max-cost.", Stop.INTERRUPTED: " It was interrupted."}


def _budget(context: click.Context, parameter: click.Parameter, dollars: float | None) -> float | None:
    if dollars is not None and not dollars > 0:  # NaN too.
        raise click.BadParameter("give more than 0 dollars.")
    return dollars


@click.command("compare")
@click.option("--model", "models", multiple=True, metavar="NAME", help="Try this model in the agent. May repeat.")
@click.option(
    "--variant",
    "names",
    multiple=True,
    metavar="NAME",
    help="Try [variants.NAME], or git:REF. May repeat.",
)
@click.option(
    "--max-cost",
    type=float,
    callback=_budget,
    metavar="DOLLARS",
    help="Stop once this is spent, judges included, or at a call with no price. Cases that have begun are finished.",
)
@trial_options
@document_options
def command(models: Sequence[str], names: Sequence[str], **flags: Any) -> int:
    """Find out whether another model, agent or setting does as well as the project does now.

    The cases run live under each, in up to ten rounds, until the verdicts are clear. Nothing is stored.
    It exits with 1 if a variant is worse, or could not be compared.
    """
    settings = read_settings(flags)
    variants = choose_variants(settings, names, models)
    launcher()  # It notes this process's variables before the project can change them.
    with Session(SessionOptions(settings, Source.LIVE)) as session:
        if session.guard_warning:
            say(flags, session, session.guard_warning)
        findings = Comparison(session, variants, flags)
        session.tune_interpreter()
        session.complete(findings.run())
    return emit(_describe(findings), flags, interrupted=findings.stop is Stop.INTERRUPTED)


def _describe(findings: Comparison) -> Document:
    """Describe the comparison. Its level is `BAD` if a variant is worse or could not be compared."""
    unjudged = {key: reason for each in findings.comparisons for key, reason in each.unjudged.items()}
    not_compared = {key: unjudged[key] for key in findings.keys if key in unjudged} | findings.skipped
    left_out = [f"{case_name(key)}: {one_line(reason)}" for key, reason in not_compared.items()]
    trials = [trial for each in findings.measured for trial in each.summaries]
    warnings = list(dict.fromkeys(warning for trial in trials for warning in trial.warnings))
    warnings += [
        f"{each.contender.name} had no effect: it changed no request and no result. Check the names in its settings."
        for each in findings.comparisons
        if each.had_no_effect
    ]
    blocks: list[Block] = [
        _summary(findings),
        *_method(findings),
        *_critical_failures(findings),
        *_errors(findings),
        *_differing_cases(findings),
        *titled_list(f"{count(len(left_out), 'case')} left out", left_out, Level.WARN),
        *titled_list(count(len(warnings), "warning"), warnings, Level.WARN),
    ]
    conclusion = " ".join(map(_sentence, sorted(findings.comparisons, key=lambda each: not each.is_red)))
    level = min(map(_level, findings.comparisons), key=list(Level).index)
    if findings.stop is Stop.INTERRUPTED:
        conclusion, level = f"Interrupted. {conclusion}", Level.BAD
    elif findings.stop is Stop.UNPRICED:
        conclusion, level = f"Stopped, as {findings.ledger.uncountable}. {conclusion}", Level.BAD
    return Document("aes compare", conclusion, level, blocks, data=_json(findings, not_compared, warnings))


def _level(comparison: VariantComparison) -> Level:
    if comparison.is_red:
        return Level.BAD
    return Level.WARN if comparison.verdict is VariantVerdict.UNDECIDED or comparison.had_no_effect else Level.GOOD


def _sentence(comparison: VariantComparison) -> str:
    name = comparison.contender.name
    if comparison.new_breaches:
        return f"{name} is worse than {CURRENT}: it has {count(len(comparison.new_breaches), 'new critical failure')}."
    if comparison.fallen and not comparison.contender.mostly_errors:
        others = f" and {count(len(comparison.fallen) - 1, 'other case')} pass" if comparison.fallen[1:] else " passes"
        return f"{name} is worse than {CURRENT}: {case_name(comparison.fallen[0])}{others} less often."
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


def _summary(findings: Comparison) -> Table:
    rows = [_summary_row(findings.current, "", "", "")]
    for each in findings.comparisons:
        difference = written_or("-", each.pairs.difference, points)
        interval = " to ".join(map(points, each.interval)) if each.pairs.total else "-"
        rows.append(_summary_row(each.contender, difference, interval, Cell(each.verdict, _level(each))))
    return Table(["variant", "passed", "rate", "points", "95% interval", "cost", "time", "verdict"], rows)


def _summary_row(contender: Contender, difference: str, interval: str, verdict: str | Cell) -> list[str | Cell]:
    if contender.refusal:
        return [contender.name, "-", "-", "-", "-", "-", "-", verdict]
    rate = percent(contender.counts.rate) if contender.counts.trials else "-"
    cost = written_or("-", contender.cost, dollars)
    time = written_or("-", contender.seconds, seconds)
    return [contender.name, str(contender.counts), rate, difference, interval, cost, time, verdict]


def _method(findings: Comparison) -> Iterator[Block]:
    """Say how much was run, what it cost and why it stopped."""
    spent = sum(contender.spent for contender in findings.contenders)
    bill = f"The comparison cost {dollars(spent)}."
    if any(contender.has_unpriced_calls for contender in findings.contenders):
        bill = (
            f"The calls with a known price cost {dollars(spent)}." if spent else "The price of its calls is not known."
        )
        if findings.max_cost is not None:
            bill += " --max-cost cannot count a call with no known price."
    size = f"{count(findings.rounds, 'round')} of {count(len(findings.keys), 'case')}"
    stop = _STOPS.get(findings.stop, "")
    yield Paragraph(f"{size}. Cost and time are those of the agent in one trial. {bill}{stop}")
    is_open = any(each.verdict is VariantVerdict.UNDECIDED and not each.flaw for each in findings.comparisons)
    if is_open and findings.stop is Stop.ROUNDS:
        yield Paragraph("To narrow an interval, add cases or raise `--trials`.")


def _critical_failures(findings: Comparison) -> list[Block]:
    """List each critical failure with how often each contender had it. Those that `current` never had come first."""
    breaches = {breach for each in findings.measured for breach in each.breaches}
    new = breaches - findings.current.breaches.keys()
    lines = []
    for key, item in [*sorted(new), *sorted(breaches - new)]:
        times = ", ".join(f"{each.name} {each.breaches[key, item]} of {each.tries[key]}" for each in findings.measured)
        lines.append(f"{case_name(key)}: {one_line(item)} ({times})")
    return titled_list(count(len(lines), "critical failure"), lines, Level.BAD if new else Level.WARN)


def _errors(findings: Comparison) -> Iterator[Block]:
    for each in findings.measured:
        lines = [f"{times} × {one_line(reason)}" for reason, times in each.errors.most_common()]
        yield from titled_list(f"{count(each.errors.total(), 'error')} under {each.name}", lines, Level.WARN)


def _differing_cases(findings: Comparison) -> Iterator[Block]:
    contenders = findings.measured
    gaps = {key: _gap(key, findings.current, contenders) for key in findings.keys}
    differing = sorted(filter(gaps.get, gaps), key=lambda key: (-abs(gaps[key]), gaps[key]))
    if differing:
        yield Heading("The cases that differ most")
    if len(contenders) > 1:
        yield Grid(
            ["case", *(contender.name for contender in contenders)],
            [_grid_row(key, contenders) for key in differing],
            unchanged_rows=[_grid_row(key, contenders) for key in gaps if not gaps[key]],
        )


def _gap(key: Key, current: Contender, contenders: list[Contender]) -> float:
    """Return the case's widest difference from `current`. A side with no judged trial counts as 0, and stands out."""
    rate = current.counts_of(key).rate
    gaps = (each.counts_of(key).rate - rate for each in contenders if key in each.trials and key in current.trials)
    return max(gaps, key=abs, default=0.0)


def _grid_row(key: Key, contenders: list[Contender]) -> list[str | Cell]:
    return [case_name(key), *(_cell(each, key) for each in contenders)]


def _cell(contender: Contender, key: Key) -> str | Cell:
    if key not in contender.trials:
        return "-"
    counts = contender.counts_of(key)
    shown = min(contender.trials[key].values(), key=lambda trial: trial.passed)
    note = "\n\n".join(filter(None, (shown.reason, shown.answer and f"Answer: {shown.answer}")))
    return share_cell(counts.passes, counts.trials, note)


def _json(findings: Comparison, not_compared: dict[Key, str], warnings: list[str]) -> JsonObject:
    return {
        "schema": 1,
        "variants": list(map(_variant_json, findings.contenders)),
        "comparisons": list(map(_comparison_json, findings.comparisons)),
        "rounds": findings.rounds,
        "stopped": findings.stop,
        "cases": [
            {**_key_json(key), "variants": {each.name: each.counts_of(key) for each in findings.measured}}
            for key in findings.keys
        ],
        "left_out": [{**_key_json(key), "reason": reason} for key, reason in not_compared.items()],
        "warnings": warnings,
    }


def _key_json(key: Key) -> dict[str, str]:
    return {"suite": key[0], "id": key[1]}


def _variant_json(contender: Contender) -> JsonObject:
    counts = contender.counts
    figures = {
        "pass_rate": counts.rate if counts.trials else None,
        "cost": contender.cost,
        "seconds": contender.seconds,
        **asdict(counts),
        "errors": contender.errors.total(),
        "models": sorted({model for trial in contender.summaries for model in trial.models}),
        "critical_failures": [
            {**_key_json(key), "item": item, "times": times} for (key, item), times in contender.breaches.items()
        ],
    }
    return {
        "name": contender.name,
        **(dict.fromkeys(figures) if contender.refusal else figures),
        "spent": None if contender.has_unpriced_calls else contender.spent,
    }


def _comparison_json(comparison: VariantComparison) -> JsonObject:
    return {
        "variant": comparison.contender.name,
        "against": CURRENT,
        "difference": comparison.pairs.difference,
        "interval": comparison.interval,
        "verdict": comparison.verdict,
        **asdict(comparison.pairs),
        "fallen_cases": list(map(_key_json, comparison.fallen)),
        "new_critical_failures": [{**_key_json(key), "item": item} for key, item in comparison.new_breaches],
        "problem": comparison.flaw or None,
    }
