"""Replaying a project's cases only to study them, as `aes mutate` and `aes faults` do. Nothing is written."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from msgspec import Struct

from aes.capture.policy import Replay
from aes.checks.plan import Plan
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Source
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.decision import has_stale_verdict
from aes.recording.file import read_recording, recording_path
from aes.recording.take import Recording
from aes.report.document import Block, Level, titled_list
from aes.report.wording import case_name, case_place, one_line, record_command
from aes.runner.options import SessionOptions
from aes.runner.results import replayed_result, unrun, with_late_call
from aes.runner.selection import Filters, select_cases
from aes.runner.session import Session
from aes.runner.trial.attempt import Attempt, run_trial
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
    """A session that can only replay, with the chosen cases prepared. Raises `AesError` for a mistake in them."""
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


async def study_fresh(
    session: Session, cases: Sequence[Case], study: Callable[[FreshCase], Awaitable[T]]
) -> Studied[T]:
    """Replay the cases side by side, and call `study` with each that is fresh. It may run further trials.

    Raises `AesError` where none is fresh.
    """
    results: dict[Key, CaseResult] = {}
    found: dict[Key, T] = {}
    late_calls = session.resources.shared.group.late_calls

    async def handle(case: Case) -> None:
        replayed = await _replay(session, case)
        if isinstance(replayed, CaseResult):
            results[case.key] = replayed
        elif case.key in late_calls:
            results[case.key] = with_late_call(replayed.result, late_calls[case.key])
        else:
            found[case.key] = await study(replayed)

    await session.for_each(cases, handle)
    left_out = [results[case.key] for case in cases if case.key in results]
    if not found:
        first = f"{case_name(left_out[0].key)}: {one_line(left_out[0].reason)}"
        raise AesError(f"no case has a fresh recording.\n{first}\nRecord them with: {record_command(left_out)}")
    return Studied([found[case.key] for case in cases if case.key in found], left_out)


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


async def _replay(session: Session, case: Case) -> FreshCase | CaseResult:
    resources = session.resources
    try:
        recording = read_recording(recording_path(session.settings.recordings_path, case.key))
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), Source.REPLAY)
    if recording is None:
        return unrun(case, Status.STALE, "there is no recording", Source.REPLAY)
    plan = resources.planner.plan(case)
    attempts = [await run_trial(resources, case, plan, Replay(take), recording.salt) for take in recording.takes]
    result = replayed_result(case, [attempt.trial for attempt in attempts], recording)
    if result.status in (Status.STALE, Status.ERROR) or has_stale_verdict(result):
        return result
    return FreshCase(case, plan, recording, attempts, result)
