"""`aes faults`: replays cases with injected faults, and reports how the agent reacts.

The flags and the report are here. The work starts at `trials.try_faults`, and `policy` injects each fault.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import click

from aes.commands.faults.policy import FaultKind, FaultOutcome, patch_sleeps
from aes.commands.faults.trials import TRIES_FOR_EACH_PLACE, FaultReport, FaultResult, Scope, try_faults
from aes.commands.offline import left_out_json, study_offline, with_left_out
from aes.commands.options import document_options, emit, offline_options
from aes.core.errors import suggestion
from aes.core.result import Key
from aes.core.text import JsonObject, count
from aes.report.document import Block, Bullets, Cell, Code, Document, Heading, Level, Paragraph, Table, titled_list
from aes.report.wording import case_name, one_line

_IN_WORDS = {
    FaultKind.RATE_LIMIT: "a 429 on call {call}",
    FaultKind.SERVER_ERROR: "a 500 on call {call}",
    FaultKind.TIMEOUT: "a timeout on call {call}",
    FaultKind.DROPPED_CONNECTION: "a dropped connection on call {call}",
    FaultKind.CUT_STREAM: "a cut stream on call {call}",
    FaultKind.EMPTY_ANSWER: "an empty answer on call {call}",
    FaultKind.BAD_ARGUMENTS: "tool arguments that are not JSON on call {call}",
    FaultKind.UNKNOWN_TOOL: "a call of an unknown tool on call {call}",
    FaultKind.PROVIDER_DOWN: "the provider went down at call {call}",
    FaultKind.TOOL_ERROR: "an exception from {subject}",
    FaultKind.HTTP_ERROR: "a 500 from {subject}",
}


def _outcomes(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> set[FaultOutcome]:
    known = [outcome for outcome in FaultOutcome if outcome is not FaultOutcome.RECOVERED]
    names = " ".join(texts).lower().replace(",", " ").split()
    if names == ["none"]:
        return set()
    for name in names or [""]:
        if name not in known:
            raise click.BadParameter(f'"{name}" is no outcome to fail on. {suggestion(name, known)}')
    return set(map(FaultOutcome, names))


@click.command("faults")
@offline_options
@click.option("--all", "everywhere", is_flag=True, help="Break every recorded call, not a few for each place.")
@click.option(
    "--fail-on",
    multiple=True,
    default=["hung,repeated"],
    callback=_outcomes,
    metavar="OUTCOMES",
    help="Exit with 1 for these, or for none.  [default: hung,repeated]",
)
@click.option("--case", metavar="SUITE/ID", help="Only the case with exactly this name.")
@click.option(
    "--fault",
    "kinds",
    multiple=True,
    type=click.Choice([kind.value for kind in FaultKind], case_sensitive=False),
    metavar="KIND",
    help=f"Only this fault: {', '.join(FaultKind)}. May repeat.",
)
@click.option("--call", type=click.IntRange(1), metavar="N", help="Only break each case's Nth call.")
@click.option("--pdb", "debug", is_flag=True, help="One trial at a time. Debug where the agent goes wrong.")
@document_options
def command(fail_on: set[FaultOutcome], **flags: Any) -> int:
    """Find out what the agent does when a model call, a tool or a request fails.

    Each case is replayed many times, with one fault in each. No model is called, and nothing is stored.
    Tools that are not marked really run each time. --call counts model calls, calls of marked tools and other
    requests each from 1.
    """
    scope = Scope(flags["everywhere"], flags["kinds"] or list(FaultKind), flags["call"], flags["case"])
    patch_sleeps()
    report = study_offline(flags, partial(try_faults, scope, flags))
    words = ["aes", "faults", *map(str, flags["paths"])]
    for name in ("agent", "timeout"):
        if flags[name]:
            words += [f"--{name}", str(flags[name])]
    return emit(_describe(report, fail_on, shlex.join(words)), flags)


def _describe(report: FaultReport, fail_on: Collection[FaultOutcome], to_repeat: str) -> Document:
    """Describe the faults' outcomes. The level is `BAD` if one of them is in `fail_on`.

    `to_repeat` is the part of the command line without which a case would not be found, or not run in the same way.
    """
    outcomes = Counter(tried.outcome for tried in report.tried)
    figures = ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in FaultOutcome if outcomes[outcome])
    conclusion = f"{count(len(report.tried), 'fault')} in {_cases(report.tried)}: {figures}."
    blocks = [_table(report, fail_on), *_findings(report, fail_on, to_repeat), *_not_tried(report)]
    faults: dict[Key, list[JsonObject]] = defaultdict(list)
    for tried in report.tried:
        faults[tried.case.key].append(_fault_json(tried, to_repeat))
    data = {
        "schema": 1,
        "outcomes": {outcome: outcomes[outcome] for outcome in FaultOutcome},
        "cases": [{"suite": case.suite, "id": case.id, "faults": faults[case.key]} for case in report.cases],
        "left_out": left_out_json(report.left_out),
    }
    level = Level.GOOD if set(outcomes) == {FaultOutcome.RECOVERED} else Level.WARN
    if outcomes.keys() & fail_on:
        level = Level.BAD
    return with_left_out(Document("aes faults", conclusion, level, blocks, data=data), report.left_out)


def _fault_json(tried: FaultResult, to_repeat: str) -> JsonObject:
    return {
        "kind": tried.kind,
        "call": tried.call,
        "outcome": tried.outcome,
        "reason": _headline(tried) + _detail(tried) if tried.what else "",
        "place": tried.line or None,
        "replay": _command(tried, to_repeat),
    }


def _cases(faults: Sequence[FaultResult]) -> str:
    return count(len({tried.case.key for tried in faults}), "case")


def _level(outcome: FaultOutcome, fail_on: Collection[FaultOutcome]) -> Level:
    harmless = {FaultOutcome.RECOVERED: Level.GOOD, FaultOutcome.UNRECORDED: Level.PLAIN}
    return Level.BAD if outcome in fail_on else harmless.get(outcome, Level.WARN)


def _table(report: FaultReport, fail_on: Collection[FaultOutcome]) -> Table:
    numbers = Counter((tried.kind, tried.outcome) for tried in report.tried)
    columns = list(reversed(FaultOutcome))

    def cell(kind: FaultKind, outcome: FaultOutcome) -> Cell:
        number = numbers[kind, outcome]
        return Cell(f"{number:,}", _level(outcome, fail_on)) if number else Cell("-")

    kinds = [kind for kind in FaultKind if any(numbers[kind, outcome] for outcome in columns)]
    rows: list[list[str | Cell]] = [[kind, *(cell(kind, outcome) for outcome in columns)] for kind in kinds]
    return Table(["fault", *columns], rows)


def _findings(report: FaultReport, fail_on: Collection[FaultOutcome], to_repeat: str) -> Iterator[Block]:
    """Yield the blocks for each distinct reaction of the agent at one line, whichever faults and cases caused it."""
    groups: dict[tuple[FaultOutcome, str, str], list[FaultResult]] = defaultdict(list)
    for tried in report.tried:
        if tried.what:
            groups[tried.outcome, tried.line, tried.what].append(tried)
    order = sorted(FaultOutcome, key=lambda outcome: outcome not in fail_on)
    for outcome, line, what in sorted(groups, key=lambda key: order.index(key[0])):
        first, *others = groups[outcome, line, what]
        place = f" ({line})" if line else ""
        yield Heading(f"{outcome}: {_headline(first)}{place}", _level(outcome, fail_on))
        sentences = [f"In {case_name(first.case.key)}{_detail(first) or '.'}"]
        if others:
            kinds = ", ".join(dict.fromkeys(tried.kind for tried in others))
            sentences.append(f"The same after {count(len(others), 'other fault')} in {_cases(others)}: {kinds}.")
        yield Bullets(sentences)
        yield Code(_command(first, to_repeat), "sh")
    if groups:
        yield Paragraph("Each command replays just that fault. Add `--pdb` to debug it.")


def _headline(tried: FaultResult) -> str:
    return f"{tried.what} after {_IN_WORDS[tried.kind].format(call=tried.call, subject=tried.subject)}"


def _detail(tried: FaultResult) -> str:
    return tried.detail and f": {one_line(tried.detail)}"


def _command(tried: FaultResult, to_repeat: str) -> str:
    only = ["--case", case_name(tried.case.key), "--fault", tried.kind, "--call", str(tried.call)]
    return f"{to_repeat} {shlex.join(only)}"


def _not_tried(report: FaultReport) -> Iterator[Block]:
    if report.calls_passed_over:
        yield Paragraph(
            f"Each place in the agent's work was tried up to {TRIES_FOR_EACH_PLACE} times, which leaves out "
            f"{count(report.calls_passed_over, 'recorded call')}. `--all` tries them too."
        )
    if report.inconclusive:
        yield Paragraph(
            f"Left out: {count(report.inconclusive, 'fault')} in cases that fail in the same way without one."
        )
    names = [case_name(case.key) for case in report.without_calls]
    yield from titled_list(f"{count(len(names), 'case')} not tried, having no recorded call to break", names)
