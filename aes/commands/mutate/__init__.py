"""`aes mutate`: alters recorded answers and tool calls, and reports which changes the checks miss.

The flags and the report are here. The work starts at `scoring.score_checks`, and `mutants` alters the transcripts.
"""

from collections.abc import Iterator
from typing import Any

import click

from aes.commands.mutate.mutants import MutantKind
from aes.commands.mutate.scoring import CaseScore, Scores, Survivor, score_checks
from aes.commands.offline import left_out_json, study_offline, with_left_out
from aes.commands.options import document_options, emit, offline_options
from aes.core.text import JsonObject, count
from aes.report.document import (
    Block,
    Bullets,
    Cell,
    Document,
    Heading,
    Level,
    Paragraph,
    Table,
    share_cell,
    titled_list,
)
from aes.report.wording import case_name, case_place, one_line, percent

_PASSES_WITH = {
    MutantKind.EMPTY: "an empty answer",
    MutantKind.REFUSAL: "a refusal",
    MutantKind.OTHER_ANSWER: "another case's answer",
    MutantKind.NUMBER: "a number changed",
    MutantKind.FIELD_DROPPED: "a JSON field dropped",
    MutantKind.FIELD_CHANGED: "a JSON field changed",
    MutantKind.CALL_DROPPED: "a tool call dropped",
    MutantKind.ARGUMENT_CHANGED: "a tool's argument changed",
    MutantKind.CALL_ADDED: "a tool call added",
    MutantKind.CALL_DOUBLED: "a tool call doubled",
    MutantKind.CALLS_SWAPPED: "two tool calls swapped",
    MutantKind.HALF: "half the answer",
}
_SAID_BY_THE_HEADING = (MutantKind.EMPTY, MutantKind.REFUSAL, MutantKind.HALF)


def _share(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise click.BadParameter("write it as a share from 0 to 1, such as 0.8.")
    return value


@click.command("mutate")
@offline_options
@click.option("--min-score", type=float, callback=_share, metavar="SHARE", help="Exit with 1 below this, from 0 to 1.")
@document_options
def command(min_score: float | None, **flags: Any) -> int:
    """Find out whether the checks would notice a wrong answer or tool call.

    Each passing case is replayed once. Its transcript is then altered in many ways, and judged again.
    No model is called, and nothing is stored. With nothing measured, no --min-score is reached.
    """
    scores = study_offline(flags, score_checks)
    return emit(_describe(scores, min_score), flags)


def _describe(scores: Scores, min_score: float | None) -> Document:
    """Describe the scores. The level is `BAD` if they miss `min_score`, as they do where nothing was measured."""
    conclusion = "Not measured: no passing case has a check that code alone decides."
    if scores.score is not None:
        measured = count(sum(bool(each.total) for each in scores.cases), "case")
        caught = f"{scores.caught:,} of {count(scores.total, 'change')}"
        conclusion = f"The checks caught {caught} in {measured}: {percent(scores.score)}."
    level = Level.GOOD if scores.score == 1 else Level.WARN
    if min_score is not None:
        reaches = scores.score is not None and scores.score >= min_score - 1e-9
        conclusion += f" That {'reaches' if reaches else 'misses'} --min-score {min_score:g}."
        level = Level.GOOD if reaches else Level.BAD
    blocks = [*_survivors(scores), *_tools(scores), *_by_case(scores), *_not_measured(scores)]
    return with_left_out(Document("aes mutate", conclusion, level, blocks, data=_json(scores)), scores.left_out)


def _json(scores: Scores) -> JsonObject:
    return {
        "schema": 1,
        "score": scores.score,
        "caught": scores.caught,
        "total": scores.total,
        "cases": list(map(_case_json, scores.cases)),
        "tools": {"never_called": scores.never_called, "never_checked": scores.never_checked},
        "left_out": left_out_json([*scores.left_out, *scores.not_passing]),
    }


def _case_json(score: CaseScore) -> JsonObject:
    case = score.case
    return {
        "suite": case.suite,
        "id": case.id,
        "file": case.file,
        "line": case.line,
        "score": score.caught / score.total if score.total else None,
        "caught": score.caught,
        "total": score.total,
        "checks_left_out": score.checks_left_out,
        "survivors": score.survivors,
    }


def _survivors(scores: Scores) -> Iterator[Block]:
    for kind, change in _PASSES_WITH.items():
        found = [(each, survivor) for each in scores.cases for survivor in each.survivors if survivor.kind is kind]
        cases = len({each.case.key for each, _ in found})
        subject = "1 case passes" if cases == 1 else f"{cases:,} cases pass"
        yield from titled_list(f"{subject} with {change}", [_advice(*pair) for pair in found], Level.WARN)
    if scores.caught < scores.total:
        yield Paragraph(
            "Each check is drawn from the recording, so add only those that say what the case means. "
            "Where `expect` has that key already, join the two."
        )


def _advice(score: CaseScore, survivor: Survivor) -> str:
    case = score.case
    what = "" if survivor.kind in _SAID_BY_THE_HEADING else f"{one_line(survivor.what)}. "
    under = f" to turn {survivor.turn}" if survivor.turn else ""
    add = f"Add{under} `{survivor.suggestion}`" if survivor.suggestion else "aes found no check that fits every take."
    return f"{case_name(case.key)} ({case_place(case)}): {what}{add}"


def _tools(scores: Scores) -> Iterator[Block]:
    for tools, heading in (
        (scores.never_called, "Tools that none of these cases calls"),
        (scores.never_checked, "Tools that no check mentions"),
    ):
        if tools:
            yield Heading(heading, Level.WARN)
            yield Paragraph(", ".join(f"`{name}`" for name in tools))


def _by_case(scores: Scores) -> Iterator[Block]:
    measured = sorted((each for each in scores.cases if each.total), key=lambda each: each.caught / each.total)
    headings = ["case", "caught", "checks left out"]
    columns = len(headings) if any(each.checks_left_out for each in measured) else 2
    rows: list[list[str | Cell]] = [
        [case_name(each.case.key), share_cell(each.caught, each.total), str(each.checks_left_out)] for each in measured
    ]
    if rows:
        yield Heading("Changes caught, by case")
        yield Table(headings[:columns], [row[:columns] for row in rows])


def _not_measured(scores: Scores) -> Iterator[Block]:
    if checks := sum(each.checks_left_out for each in scores.cases):
        yield Paragraph(
            f"Left out: {count(checks, 'check')} needing a model, a person, a workspace or a fixture. "
            "Such a check may catch what is listed here."
        )
    unmeasured = [case_name(each.case.key) for each in scores.cases if not each.total]
    yield from titled_list(f"{count(len(unmeasured), 'case')} not measured, having only such checks", unmeasured)
    if scores.not_passing:
        yield Paragraph(f"Left out: {count(len(scores.not_passing), 'case')} that did not pass. See `aes run`.")
        yield Bullets([case_name(case.key) for case in scores.not_passing])
