"""Replaying a project's cases only to study them, as `aes mutate` and `aes faults` do. Nothing is written."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from aes.capture.policy import Replay
from aes.checks.check import Evidence
from aes.checks.judging import Judging, Planned
from aes.commands.options import Flags, chosen_cases, read_settings, say
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Source
from aes.core.text import count
from aes.core.transcript import Transcript
from aes.core.verdict import Finding, Status
from aes.gate.decision import has_stale_verdict
from aes.recording.file import recording_path
from aes.recording.take import Take
from aes.report.document import Bullets, Document, Heading, Level
from aes.report.wording import case_name, case_place, one_line, record_command
from aes.runner.case import CaseRun
from aes.runner.options import SessionOptions
from aes.runner.resources import Resources
from aes.runner.session import Session

T = TypeVar("T")
CheckAtTurn = tuple[Planned, int | None]
"""A check, and the turn on which it is made. None is the case as a whole."""


def study_offline(flags: Flags, study: Callable[[Session, list[Case]], Awaitable[T]]) -> T:
    """Return what `study` makes of a session that replays and of the cases that the flags choose, prepared.

    Raises `AesError` for a mistake in the project, and where none of the cases has a recording.
    """
    settings = read_settings(flags)
    options = SessionOptions(settings, Source.REPLAY, debug=flags.get("debug", False), max_cost=flags.get("max_cost"))
    with Session(options) as session:
        cases = [case for case in chosen_cases(session, flags) if not case.skip]
        if not cases:
            raise AesError("every chosen case has `skip`. Remove that from one, or choose others.")
        if not any(recording_path(settings.recordings_path, case.key).exists() for case in cases):
            raise AesError("these cases have no recordings. Make them with: aes record")
        if session.guard_warning:
            say(flags, session, session.guard_warning)
        session.prepare(cases)
        session.tune_interpreter()
        return session.complete(study(session, cases))


async def replay_fresh(
    session: Session, cases: Sequence[Case], keep: Callable[[Case, CaseRun], T]
) -> tuple[list[T], list[CaseResult]]:
    """Replay the cases as `aes run` does. Raises `AesError` where none is fresh, that is, replays to a verdict.

    Returns what `keep` takes from each fresh case, and the results of the others, both in file order.
    """
    results: dict[Key, CaseResult] = {}
    kept: dict[Key, T] = {}

    async def replay(case: Case) -> None:
        run = await session.run_case(case)
        result = results[case.key] = run.result
        if result.status not in (Status.STALE, Status.ERROR) and not has_stale_verdict(result):
            kept[case.key] = keep(case, run)

    await session.for_each(cases, replay)
    for result in session.with_late_calls(results.values()):
        results[result.key] = result
        kept.pop(result.key, None)
    left_out = [results[case.key] for case in cases if case.key not in kept]
    if not kept:
        first = f"{case_name(left_out[0].key)}: {one_line(left_out[0].reason)}"
        has_errors = any(case.status is Status.ERROR for case in left_out)
        lack = "replays without an error" if has_errors else "has a fresh recording"
        raise AesError(f"no case {lack}.\n{first}\n{_remedy(left_out, '')}")
    return [kept[case.key] for case in cases if case.key in kept], left_out


async def judge_again(
    resources: Resources,
    case: Case,
    transcript: Transcript,
    checks: Iterable[CheckAtTurn],
    earlier: Sequence[Finding] = (),
) -> Judging:
    """Make the checks on a transcript, after any `earlier` findings. A judge's call is refused: the tape is empty."""
    judging = Judging(resources.agents.setups[case.setup_key].judges_timeout, needs_proof=False, findings=list(earlier))
    with closing(resources.shared.group.open_tape(Replay(Take()))) as tape:
        for turn, group in itertools.groupby(checks, key=lambda check: check[1]):
            so_far = replace(transcript, turns=transcript.turns[:turn])
            turns = so_far.turns[-1:] if turn else so_far.turns
            evidence = Evidence(case, so_far, turns, resources.settings, tape, resources.models, workspace=None)
            await judging.judge([planned for planned, _ in group], evidence, turn)
    return judging


def with_left_out(document: Document, left_out: Sequence[CaseResult]) -> Document:
    """Add the cases that could not be studied. As in `aes run`, one that is stale or an error makes the command red."""
    if not left_out:
        return document
    cases = count(len(left_out), "case")
    heading = Heading(f"{cases} left out. {_remedy(left_out, '`')}", Level.WARN)
    return replace(
        document,
        conclusion=f"{document.conclusion} Red: {cases} could not be replayed.",
        level=Level.BAD,
        blocks=[*document.blocks, heading, Bullets(list(map(_why_left_out, left_out)))],
    )


def _remedy(left_out: Sequence[CaseResult], mark: str) -> str:
    """Advise recording only the stale cases: it does not mend an error. `mark` stands around a command."""
    stale = [case for case in left_out if case.status is not Status.ERROR]
    mend = f"Mend the errors, which {mark}aes run --replay{mark} shows in full." if len(stale) < len(left_out) else ""
    record = f"Record what is stale with: {mark}{record_command(stale)}{mark}" if stale else ""
    return f"{mend} {record}".strip()


def left_out_json(left_out: Sequence[CaseResult]) -> list[dict[str, str]]:
    return [{"suite": case.suite, "id": case.id, "status": case.status, "reason": case.reason} for case in left_out]


def _why_left_out(case: CaseResult) -> str:
    state = "an error" if case.status is Status.ERROR else "stale"
    return f"{case_name(case.key)} ({case_place(case)}) is {state}: {one_line(case.reason)}"
