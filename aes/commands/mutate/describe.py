"""What `aes mutate` says: first what to do, then the figures."""

from collections.abc import Iterator
from typing import Any

from aes.commands.mutate.mutants import MutantKind
from aes.commands.mutate.scoring import CaseScore, Scores, Survivor
from aes.commands.offline import left_out_blocks, left_out_json
from aes.core.text import count
from aes.report.document import Block, Bullets, Cell, Document, Heading, Level, Paragraph, Table, level_of_share
from aes.report.figures import percent
from aes.report.wording import case_name, one_line

SCHEMA = 1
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


def reaches(scores: Scores, min_score: float | None) -> bool:
    """With nothing measured, no score is reached."""
    return min_score is None or (scores.score is not None and scores.score >= min_score - 1e-9)


def describe(scores: Scores, min_score: float | None) -> Document:
    blocks = [*_survivors(scores), *_tools(scores), *_by_case(scores), *_not_measured(scores)]
    blocks += left_out_blocks(scores.left_out)
    if not reaches(scores, min_score):
        level = Level.BAD
    elif min_score is not None or scores.score == 1:
        level = Level.GOOD
    else:
        level = Level.WARN
    return Document("aes mutate", _conclusion(scores, min_score), level, blocks)


def json_of(scores: Scores) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "score": scores.score,
        "caught": scores.caught,
        "total": scores.total,
        "cases": [_case_json(each) for each in scores.cases],
        "tools": {"never_called": scores.never_called, "never_checked": scores.never_checked},
        "left_out": left_out_json([*scores.left_out, *scores.not_passing]),
    }


def _case_json(score: CaseScore) -> dict[str, Any]:
    return {
        "suite": score.case.suite,
        "id": score.case.id,
        "file": score.case.file,
        "line": score.case.line,
        "score": score.caught / score.total if score.total else None,
        "caught": score.caught,
        "total": score.total,
        "checks_left_out": score.checks_left_out,
        "survivors": score.survivors,
    }


def _conclusion(scores: Scores, min_score: float | None) -> str:
    if scores.score is None:
        text = "Not measured: no passing case has a check that code alone decides."
    else:
        measured = count(sum(bool(each.total) for each in scores.cases), "case")
        text = f"The checks caught {scores.caught:,} of {count(scores.total, 'change')} in {measured}"
        text += f": {percent(scores.score)}."
    if min_score is None:
        return text
    return f"{text} That {'reaches' if reaches(scores, min_score) else 'misses'} --min-score {min_score:g}."


def _survivors(scores: Scores) -> Iterator[Block]:
    for kind, change in _PASSES_WITH.items():
        by_case = [(each, [one for one in each.survivors if one.kind is kind]) for each in scores.cases]
        by_case = [(each, survivors) for each, survivors in by_case if survivors]
        if by_case:
            subject = "1 case passes" if len(by_case) == 1 else f"{len(by_case):,} cases pass"
            yield Heading(f"{subject} with {change}", Level.WARN)
            yield Bullets([_advice(each, survivor) for each, survivors in by_case for survivor in survivors])
    if scores.caught < scores.total:
        yield Paragraph(
            "Each check is drawn from the recording, so add only those that say what the case means. "
            "Where `expect` has that key already, join the two."
        )


def _advice(score: CaseScore, survivor: Survivor) -> str:
    case = score.case
    place = f"{case.file}:{case.line}" if case.line else case.file
    sentences = []
    if survivor.kind not in _SAID_BY_THE_HEADING:
        sentences.append(f"{one_line(survivor.what)}.")
    if survivor.suggestion:
        under = f" to turn {survivor.turn}" if survivor.turn else ""
        sentences.append(f"Add{under} `{survivor.suggestion}`")
    else:
        sentences.append("aes found no check that fits every take.")
    return f"{case_name(case.key)} ({place}): {' '.join(sentences)}"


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
    if not measured:
        return
    some_left_out = any(each.checks_left_out for each in measured)
    rows: list[list[str | Cell]] = []
    for each in measured:
        caught = Cell(f"{each.caught}/{each.total}", level_of_share(each.caught, each.total))
        rows.append([case_name(each.case.key), caught])
        if some_left_out:
            rows[-1].append(str(each.checks_left_out))
    yield Heading("Changes caught, by case")
    yield Table(["case", "caught", "checks left out"] if some_left_out else ["case", "caught"], rows)


def _not_measured(scores: Scores) -> Iterator[Block]:
    if checks := sum(each.checks_left_out for each in scores.cases):
        yield Paragraph(
            f"Left out: {count(checks, 'check')} needing a model, a person, a workspace or a fixture. "
            "Such a check may catch what is listed here."
        )
    if unmeasured := [each for each in scores.cases if not each.total]:
        yield Heading(f"{count(len(unmeasured), 'case')} not measured, having only such checks")
        yield Bullets([case_name(each.case.key) for each in unmeasured])
    if scores.not_passing:
        yield Paragraph(f"Left out: {count(len(scores.not_passing), 'case')} that did not pass. See `aes run`.")
        yield Bullets([case_name(case.key) for case in scores.not_passing])
