"""`aes mutate`: alters recorded answers and tool calls, and reports which changes the checks miss.

The flags and the report are here. The work starts at `scoring.score_checks`, and `mutants` alters the transcripts.
`prompt` is `--prompt`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.commands.experiment import run_tools_option
from aes.commands.mutate.mutants import MutantKind
from aes.commands.mutate.prompt import score_prompt
from aes.commands.mutate.scoring import CaseScore, Scores, Survivor, score_checks
from aes.commands.offline import left_out_json, study_offline, with_left_out
from aes.commands.options import document_options, emit, offline_options, read_settings
from aes.commands.record import max_cost_option
from aes.core.text import JsonObject, count
from aes.report.document import (
    Block,
    Cell,
    Document,
    Grid,
    Heading,
    Level,
    Paragraph,
    share_cell,
    titled_list,
)
from aes.report.wording import case_name, case_place, one_line, percent
from aes.runner.warm import launcher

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
@click.option(
    "--prompt",
    "prompts",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Take this file's prompt lines out, live, and say which cases notice each. May repeat.",
)
@click.option("--dry-run", is_flag=True, help="With --prompt: list the lines, and about what they will cost.")
@max_cost_option
@run_tools_option
@document_options
def command(min_score: float | None, **flags: Any) -> int:
    """Find out whether the checks would notice a wrong answer or tool call, or a line gone from a prompt.

    Each passing case is replayed. Its transcript is then altered in many ways, and judged again.
    Only --prompt calls a model, and nothing is stored. With nothing measured, no --min-score is reached.
    """
    if flags["prompts"]:
        launcher().start_parent(read_settings(flags).root, by_forking=True)
        document, left_out = study_offline(flags, partial(score_prompt, flags))
    elif flags["dry_run"] or flags["run_tools"] or flags["max_cost"] is not None:
        raise click.UsageError("--dry-run, --max-cost and --run-tools need --prompt. Without it no model is called.")
    else:
        scores = study_offline(flags, score_checks)
        document, left_out = _describe(scores), scores.left_out
    if min_score is not None and not flags["dry_run"]:
        reaches = document.data["score"] is not None and document.data["score"] >= min_score - 1e-9
        conclusion = f"{document.conclusion} That {'reaches' if reaches else 'misses'} --min-score {min_score:g}."
        level = Level.GOOD if reaches and document.level is not Level.BAD else Level.BAD
        document = replace(document, conclusion=conclusion, level=level)
    return emit(with_left_out(document, left_out), flags)


def _describe(scores: Scores) -> Document:
    conclusion = "Not measured: no passing case has a check that code alone decides."
    weakest = sorted((each for each in scores.cases if each.total), key=lambda each: each.caught / each.total)
    if scores.score is not None:
        caught = f"{scores.caught:,} of {count(scores.total, 'change')}"
        conclusion = f"The checks caught {caught} in {count(len(weakest), 'case')}: {percent(scores.score)}."
    blocks = [*_survivors(weakest), *_tools(scores), *_by_case(weakest), *_not_measured(scores)]
    return Document(
        "aes mutate", conclusion, Level.GOOD if scores.score == 1 else Level.WARN, blocks, data=_json(scores)
    )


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


def _survivors(weakest: list[CaseScore]) -> Iterator[Block]:
    for kind, change in _PASSES_WITH.items():
        found = [(each.case, survivor) for each in weakest for survivor in each.survivors if survivor.kind is kind]
        cases = len({case.key for case, _ in found})
        subject = "1 case passes" if cases == 1 else f"{cases:,} cases pass"
        items = [f"{case_name(case.key)} ({case_place(case)}): {_advice(survivor)}" for case, survivor in found]
        yield from titled_list(f"{subject} with {change}", items, Level.WARN)
    if any(each.survivors for each in weakest):
        yield Paragraph(
            "Each check is drawn from the recording, so add only those that say what the case means. "
            "Where `expect` has that key already, join the two."
        )


def _advice(survivor: Survivor, unsaid: Sequence[MutantKind] = _SAID_BY_THE_HEADING) -> str:
    what = "" if survivor.kind in unsaid else f"{one_line(survivor.what)}. "
    under = f" to turn {survivor.turn}" if survivor.turn else ""
    add = f"Add{under} `{survivor.suggestion}`" if survivor.suggestion else "aes found no check that fits every take."
    return what + add


def _tools(scores: Scores) -> Iterator[Block]:
    for tools, heading in (
        (scores.never_called, "Tools that none of these cases calls"),
        (scores.never_checked, "Tools that no check mentions"),
    ):
        yield from titled_list(heading, [f"`{name}`" for name in tools], Level.WARN)


def _by_case(weakest: list[CaseScore]) -> list[Block]:
    """Return the cases as a grid, which HTML can search. A click there shows what a case misses."""

    rows: list[list[str | Cell]] = [
        [
            f"{case_name(each.case.key)} ({case_place(each.case)})",
            share_cell(each.caught, each.total, "\n".join(_advice(survivor, ()) for survivor in each.survivors)),
        ]
        for each in weakest
    ]
    return [Heading("Changes caught, the weakest case first"), Grid(["case", "caught"], rows)] if rows else []


def _not_measured(scores: Scores) -> Iterator[Block]:
    if checks := sum(each.checks_left_out for each in scores.cases):
        yield Paragraph(
            f"Left out: {count(checks, 'check')} needing a model, a person or a workspace. "
            "Such a check may catch what is listed here."
        )
    unmeasured = [case_name(each.case.key) for each in scores.cases if not each.total]
    yield from titled_list(f"{count(len(unmeasured), 'case')} not measured, having only such checks", unmeasured)
    failing = [case_name(case.key) for case in scores.not_passing]
    yield from titled_list(f"Left out: {count(len(failing), 'case')} that did not pass. See `aes run`.", failing)
