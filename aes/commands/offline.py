"""Replaying a project's cases only to study them, as `aes mutate` and `aes faults` do. Nothing is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from msgspec import Struct

from aes.checks.judging import Plan
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Source
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.decision import has_stale_verdict
from aes.recording.file import recording_path
from aes.recording.take import Recording
from aes.report.document import Block, Level, titled_list
from aes.report.wording import case_name, case_place, one_line, record_command
from aes.runner.options import SessionOptions
from aes.runner.selection import Filters, select_cases
from aes.runner.session import Session
from aes.runner.trial import Attempt
from aes.settings import Settings

T = TypeVar("T")


class FreshCase(Struct, frozen=True):
    """A case whose recording replays to a verdict, which may be a failure."""

    case: Case
    plan: Plan
    recording: Recording
    attempts: Sequence[Attempt]
    """One for each take, in order."""
    result: CaseResult


class Studied(Struct, Generic[T], frozen=True):
    found: list[T]
    """What was made of each fresh case, in file order."""
    left_out: list[CaseResult]
    """The cases that are stale or end in an error. Skipped ones are not among them."""


@contextmanager
def offline_session(
    settings: Settings, filters: Filters, *, debug: bool = False
) -> Iterator[tuple[Session, list[Case]]]:
    """Yield a session that replays, and the chosen cases, prepared. Raises `AesError` for a mistake in them."""
    with Session.open(SessionOptions(settings, Source.REPLAY, debug=debug)) as session:
        chosen = select_cases(session.load(filters.paths), filters, settings).cases
        cases = [case for case in chosen if not case.skip]
        if not cases:
            raise AesError("every chosen case has `skip`. Remove that from one, or choose others.")
        if not any(recording_path(settings.recordings_path, case.key).exists() for case in cases):
            raise AesError("these cases have no recordings. Make them with: aes record")
        session.prepare(cases)
        session.tune_interpreter()
        yield session, cases


async def study_fresh(session: Session, cases: Sequence[Case], study: Callable[[FreshCase], T]) -> Studied[T]:
    """Replay the cases as `aes run` does, and keep what `study` makes of each that is fresh.

    Raises `AesError` where none is fresh.
    """
    results: dict[Key, CaseResult] = {}
    found: dict[Key, T] = {}

    async def handle(case: Case) -> None:
        run = await session.run_case(case)
        result = results[case.key] = run.result
        if run.recording and result.status not in (Status.STALE, Status.ERROR) and not has_stale_verdict(result):
            found[case.key] = study(
                FreshCase(case, session.resources.planner.plan(case), run.recording, run.attempts, result)
            )

    await session.for_each(cases, handle)
    for result in session.with_late_calls(results.values()):
        results[result.key] = result
        found.pop(result.key, None)
    left_out = [results[case.key] for case in cases if case.key not in found]
    if not found:
        first = f"{case_name(left_out[0].key)}: {one_line(left_out[0].reason)}"
        raise AesError(f"no case has a fresh recording.\n{first}\nRecord them with: {record_command(left_out)}")
    return Studied([found[case.key] for case in cases if case.key in found], left_out)


def with_left_out(conclusion: str, level: Level, left_out: Sequence[CaseResult]) -> tuple[str, Level]:
    """Return a command's conclusion and level. A case that `aes run` calls stale or an error makes it red too."""
    if not left_out:
        return conclusion, level
    return f"{conclusion} Red: {count(len(left_out), 'case')} could not be replayed.", Level.BAD


def left_out_blocks(left_out: Sequence[CaseResult]) -> list[Block]:
    """The blocks that list the cases which could not be studied, each with why."""
    lines = [
        f"{case_name(case.key)} ({case_place(case)}) is {_state(case)}: {one_line(case.reason)}" for case in left_out
    ]
    heading = f"{count(len(left_out), 'case')} left out. Record or mend with: `{record_command(left_out)}`"
    return titled_list(heading, lines, Level.WARN)


def left_out_json(left_out: Sequence[CaseResult]) -> list[dict[str, str]]:
    return [{"suite": case.suite, "id": case.id, "status": case.status, "reason": case.reason} for case in left_out]


def _state(case: CaseResult) -> str:
    return "an error" if case.status is Status.ERROR else "stale"
