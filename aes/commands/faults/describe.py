"""What `aes faults` says: the table of faults against outcomes, and then each finding once."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct

from aes.commands.faults.policy import FaultKind, FaultOutcome
from aes.commands.faults.trials import TRIES_FOR_EACH_PLACE, FaultReport, Tried
from aes.commands.offline import left_out_blocks, left_out_json
from aes.core.result import Key
from aes.core.text import count
from aes.report.document import Block, Bullets, Cell, Code, Document, Heading, Level, Paragraph, Table
from aes.report.wording import case_name, one_line

SCHEMA = 1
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


class Flags(Struct, frozen=True):
    """What the command line said."""

    fail_on: Collection[FaultOutcome]
    to_repeat: Sequence[str]
    """The words without which a case would not be found, or not be run in the same way."""


def failures(report: FaultReport, flags: Flags) -> list[Tried]:
    return [tried for tried in report.tried if tried.outcome in flags.fail_on]


def describe(report: FaultReport, flags: Flags) -> Document:
    blocks = [_table(report, flags), *_findings(report, flags), *_not_tried(report), *left_out_blocks(report.left_out)]
    outcomes = Counter(tried.outcome for tried in report.tried)
    figures = ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in FaultOutcome if outcomes[outcome])
    cases = count(len({tried.case.key for tried in report.tried}), "case")
    conclusion = f"{count(len(report.tried), 'fault')} in {cases}: {figures}."
    if failures(report, flags):
        level = Level.BAD
    else:
        level = Level.GOOD if set(outcomes) == {FaultOutcome.RECOVERED} else Level.WARN
    return Document("aes faults", conclusion, level, blocks)


def json_of(report: FaultReport, flags: Flags) -> dict[str, Any]:
    faults: dict[Key, list[dict[str, Any]]] = defaultdict(list)
    for tried in report.tried:
        faults[tried.case.key].append(
            {
                "kind": tried.kind,
                "call": tried.call,
                "outcome": tried.outcome,
                "reason": _sentence(tried) if tried.what else "",
                "place": tried.line or None,
                "replay": _command(tried, flags),
            }
        )
    outcomes = Counter(tried.outcome for tried in report.tried)
    return {
        "schema": SCHEMA,
        "outcomes": {outcome.value: outcomes[outcome] for outcome in FaultOutcome},
        "cases": [{"suite": case.suite, "id": case.id, "faults": faults[case.key]} for case in report.cases],
        "left_out": left_out_json(report.left_out),
    }


def _level(outcome: FaultOutcome, flags: Flags) -> Level:
    if outcome in flags.fail_on:
        return Level.BAD
    return {FaultOutcome.RECOVERED: Level.GOOD, FaultOutcome.UNRECORDED: Level.PLAIN}.get(outcome, Level.WARN)


def _table(report: FaultReport, flags: Flags) -> Table:
    numbers = Counter((tried.kind, tried.outcome) for tried in report.tried)
    columns = list(reversed(FaultOutcome))

    def cell(kind: FaultKind, outcome: FaultOutcome) -> Cell:
        number = numbers[kind, outcome]
        return Cell(f"{number:,}", _level(outcome, flags)) if number else Cell("-")

    kinds = [kind for kind in FaultKind if any(numbers[kind, outcome] for outcome in columns)]
    rows: list[list[str | Cell]] = [[kind.value, *(cell(kind, outcome) for outcome in columns)] for kind in kinds]
    return Table(["fault", *(outcome.value for outcome in columns)], rows)


def _findings(report: FaultReport, flags: Flags) -> Iterator[Block]:
    """A finding is one thing that the agent does at one line, whichever faults and cases bring it out."""
    groups: dict[tuple[FaultOutcome, str, str], list[Tried]] = defaultdict(list)
    for tried in report.tried:
        if tried.what:
            groups[tried.outcome, tried.line, tried.what].append(tried)
    order = list(FaultOutcome)
    for outcome, line, what in sorted(groups, key=lambda key: (key[0] not in flags.fail_on, order.index(key[0]))):
        first, *others = groups[outcome, line, what]
        yield Heading(f"{outcome}: {_headline(first)}" + (f" ({line})" if line else ""), _level(outcome, flags))
        sentences = [f"In {case_name(first.case.key)}" + (f": {one_line(first.detail)}" if first.detail else ".")]
        if others:
            kinds = ", ".join(dict.fromkeys(tried.kind for tried in others))
            cases = count(len({tried.case.key for tried in others}), "case")
            sentences.append(f"The same after {count(len(others), 'other fault')} in {cases}: {kinds}.")
        yield Bullets(sentences)
        yield Code(_command(first, flags), "sh")
    if groups:
        yield Paragraph("Each command replays just that fault. Add `--pdb` to debug it.")


def _headline(tried: Tried) -> str:
    return f"{tried.what} after {_IN_WORDS[tried.kind].format(call=tried.call, subject=tried.subject)}"


def _sentence(tried: Tried) -> str:
    return f"{_headline(tried)}: {one_line(tried.detail)}" if tried.detail else _headline(tried)


def _command(tried: Tried, flags: Flags) -> str:
    only = ["--case", "/".join(tried.case.key), "--fault", tried.kind.value, "--call", str(tried.call)]
    return shlex.join(["aes", "faults", *flags.to_repeat, *only])


def _not_tried(report: FaultReport) -> Iterator[Block]:
    if report.calls_passed_over:
        yield Paragraph(
            f"Each place in the agent's work was tried up to {TRIES_FOR_EACH_PLACE} times, which leaves out "
            f"{count(report.calls_passed_over, 'recorded call')}. `--all` tries them too."
        )
    if report.untelling:
        yield Paragraph(f"Left out: {count(report.untelling, 'fault')} in cases that fail in the same way without one.")
    if report.without_calls:
        yield Heading(f"{count(len(report.without_calls), 'case')} not tried, having no recorded call to break")
        yield Bullets([case_name(case.key) for case in report.without_calls])
