"""`aes mutate`: alters recorded answers and tool calls, and reports which changes the checks miss.

The flags and the report are here. `scoring` judges one case on the transcripts that `mutants` alters.
`prompt` is `--prompt`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.checks.judging import Plan
from aes.checks.tools import Tools, is_named
from aes.commands.experiment import run_tools_option
from aes.commands.mutate.mutants import MutantKind
from aes.commands.mutate.prompt import score_prompt
from aes.commands.mutate.scoring import CaseScore, Replayed, Scorer, Survivor, keep_transcripts
from aes.commands.offline import left_out_json, replay_fresh, study_offline, with_left_out
from aes.commands.options import document_options, emit, offline_options, read_settings
from aes.commands.record import max_cost_option
from aes.core.case import Case
from aes.core.result import CaseResult
from aes.core.text import JsonObject, count
from aes.core.transcript import ToolCall
from aes.report.document import (
    Block,
    Document,
    Grid,
    Heading,
    Level,
    Paragraph,
    Rows,
    share_cell,
    titled_list,
)
from aes.report.wording import case_name, case_place, one_line, percent
from aes.runner.session import Session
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
_NEGLECTED = {"never_called": "Tools that none of these cases calls", "never_checked": "Tools that no check mentions"}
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
        document, left_out = study_offline(flags, _score_checks)
    if min_score is not None and not flags["dry_run"]:
        reaches = document.data["score"] is not None and document.data["score"] >= min_score - 1e-9
        conclusion = f"{document.conclusion} That {'reaches' if reaches else 'misses'} --min-score {min_score:g}."
        level = Level.GOOD if reaches and document.level is not Level.BAD else Level.BAD
        document = replace(document, conclusion=conclusion, level=level)
    return emit(with_left_out(document, left_out), flags)


async def _score_checks(session: Session, cases: list[Case]) -> tuple[Document, list[CaseResult]]:
    """Score the checks of each passing case. Return the report, and the cases that are not fresh.

    The same files give the same scores. Raises `AesError` where no case is fresh.
    """
    fresh, left_out = await replay_fresh(session, cases, partial(keep_transcripts, session.resources.planner))
    answers = [each.transcripts[0].turns[-1].output for each in fresh]
    scores = [await Scorer(session.resources, each).score(answers) for each in fresh if each.result.passed]
    failing = [each.result for each in fresh if not each.result.passed]
    tools = _neglected_tools(fresh, map(session.resources.planner.plan, cases))

    weakest = sorted((each for each in scores if each.total), key=lambda each: each.caught / each.total)
    caught = sum(each.caught for each in scores)
    total = sum(each.total for each in scores)
    conclusion = "Not measured: no passing case has a check that code alone decides."
    if total:
        changes = f"{caught:,} of {count(total, 'change')}"
        conclusion = f"The checks caught {changes} in {count(len(weakest), 'case')}: {percent(caught / total)}."
    blocks = list(_survivors(weakest))
    for key, heading in _NEGLECTED.items():
        blocks += titled_list(heading, [f"`{name}`" for name in tools[key]], Level.WARN)
    blocks += [*_by_case(weakest), *_not_measured(scores, failing)]
    data = {
        "schema": 1,
        **_score_json(caught, total),
        "cases": list(map(_case_json, scores)),
        "tools": tools,
        "left_out": left_out_json(left_out + failing),
    }
    level = Level.GOOD if data["score"] == 1 else Level.WARN
    return Document("aes mutate", conclusion, level, blocks, data=data), left_out


def _neglected_tools(fresh: Sequence[Replayed], plans: Iterable[Plan]) -> dict[str, list[str]]:
    """Return the tools' names for each key of `_NEGLECTED`."""
    transcripts = [transcript for each in fresh for transcript in each.transcripts]
    offered = {name for transcript in transcripts for name in transcript.tool_schemas}
    called = {call.name for transcript in transcripts for call in transcript.tool_calls}
    mentioned: set[str] = set()
    for rules in (planned.check.tools for plan in plans for planned in plan if isinstance(planned.check, Tools)):
        mentioned.update(rules.only or (), (call.name for call in (*rules.required, *rules.forbidden, *rules.order)))
    unchecked = (tool for tool in offered | called if not any(is_named(name, ToolCall(tool)) for name in mentioned))
    return {"never_called": sorted(offered - called), "never_checked": sorted(unchecked)}


def _score_json(caught: int, total: int) -> JsonObject:
    return {"score": caught / total if total else None, "caught": caught, "total": total}


def _case_json(score: CaseScore) -> JsonObject:
    case = score.case
    return {
        "suite": case.suite,
        "id": case.id,
        "file": case.file,
        "line": case.line,
        **_score_json(score.caught, score.total),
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


def _by_case(weakest: list[CaseScore]) -> list[Block]:
    """Return the cases as a grid, which HTML can search. A click there shows what a case misses."""
    rows: Rows = [
        [
            f"{case_name(each.case.key)} ({case_place(each.case)})",
            share_cell(each.caught, each.total, "\n".join(_advice(survivor, ()) for survivor in each.survivors)),
        ]
        for each in weakest
    ]
    return [Heading("Changes caught, the weakest case first"), Grid(["case", "caught"], rows)] if rows else []


def _not_measured(scores: list[CaseScore], failing: list[CaseResult]) -> Iterator[Block]:
    if checks := sum(each.checks_left_out for each in scores):
        yield Paragraph(
            f"Left out: {count(checks, 'check')} needing a model, a person or a workspace. "
            "Such a check may catch what is listed here."
        )
    unmeasured = [case_name(each.case.key) for each in scores if not each.total]
    yield from titled_list(f"{count(len(unmeasured), 'case')} not measured, having only such checks", unmeasured)
    names = [case_name(case.key) for case in failing]
    yield from titled_list(f"Left out: {count(len(names), 'case')} that did not pass. See `aes run`.", names)
