"""`aes run` and `aes record`: from what was asked on the command line to a finished run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.result import CaseResult, Key, RunInfo, Source
from aes.core.text import count, printable
from aes.history.runs import check_label, run_to_resume
from aes.runner.options import Renewal, SessionOptions
from aes.runner.run import Finished, git_position, new_run, run_suite
from aes.runner.selection import Filters, select_cases
from aes.runner.session import Session

if TYPE_CHECKING:
    from aes.runner.workers.spread import WorkerPool

Progress = Callable[[int], AbstractContextManager[Callable[[CaseResult], None]]]


class RunRequest(Struct, frozen=True):
    """What the command line asks of a run, beyond what its session needs."""

    filters: Filters
    label: str | None = None
    baseline: str | None = None
    no_baseline: bool = False
    fail_fast: bool = False
    resume: bool = False
    workers: int = 1
    cluster: str | None = None
    outputs: Sequence[Path] = ()

    @property
    def in_this_process(self) -> bool:
        return self.workers == 1 and not self.cluster

    def apply_baseline(self, session: Session, cases: Sequence[Case]) -> None:
        if not self.no_baseline:
            session.use_baseline(self.baseline, cases, self.filters.shard[1] if self.filters.shard else 1)


def launch(options: SessionOptions, request: RunRequest, say: Callable[[str], None], progress: Progress) -> Finished:
    """Raises `AesError` for a mistake in the project, before anything runs."""
    check_label(request.label)
    filters = request.filters
    position = git_position(options.settings.root)
    if options.source is Source.RECORD:
        _join_merged_files(options, say)
    with Session.open(options) as session, ExitStack() as stack:

        def tell(line: str) -> None:
            with session.own_output(), suppress(OSError):  # A reader that has gone must not cost the reports.
                say(printable(line))

        loaded = session.load(filters.paths)
        if options.source is Source.RECORD:
            _follow_renames(session, loaded, filters.paths, tell)
        selected = select_cases(loaded, filters, options.settings)
        request.apply_baseline(session, selected.cases)
        if request.in_this_process or request.resume:
            session.prepare(selected.cases)
        _check_models(session, selected.cases)
        session.tune_interpreter()
        info = replace(
            new_run(options),
            label=request.label,
            filtered=selected.filtered,
            shard=filters.shard,
            selection=selected.digest,
            **position,
        )
        if options.source is Source.RECORD:
            info = replace(info, warnings=tuple(session.resources.shared.warnings))
        done: tuple[CaseResult, ...] = ()
        if request.resume:
            earlier = run_to_resume(options.settings, info, selected.cases, request.outputs)
            label = info.label or earlier.info.label
            info = replace(info, id=earlier.info.id, started=earlier.info.started, label=label)
            done = tuple(earlier)
        finished = {case.key for case in done}
        left = sum(case.key not in finished for case in selected.cases)
        resumed = f" Resumed after {count(len(done), 'case')}." if request.resume else ""
        tell(_first_line(options, left) + resumed)
        workers = None if request.in_this_process else _workers(session, request, info, stack)
        bar = stack.enter_context(ExitStack())
        advance = bar.enter_context(progress(left))

        def announce_reruns(why: str) -> None:
            bar.close()
            tell(why)

        async def run() -> Finished:
            try:
                return await run_suite(
                    session,
                    info,
                    workers or session,
                    selected,
                    advance,
                    announce_reruns,
                    done=done,
                    fail_fast=request.fail_fast,
                )
            finally:
                if workers:
                    await workers.stop()

        return session.complete(run())


def _join_merged_files(options: SessionOptions, say: Callable[[str], None]) -> None:
    from aes.runner.record.merging import join_files

    for note in list(join_files(options.settings)):
        with suppress(OSError):
            say(printable(note))


def _follow_renames(
    session: Session, loaded: Sequence[Case], paths: Sequence[Path], tell: Callable[[str], None]
) -> None:
    from aes.commands.inventory import Renames

    renames = Renames(session, loaded, paths)
    renames.carry_out()
    for note in renames.notes:
        tell(note)


def _check_models(session: Session, cases: Sequence[Case]) -> None:
    """Raise `InvalidInput` for a judge or simulator model that the run will need and could not ask."""
    resources = session.resources
    if session.options.source is Source.REPLAY or not resources.planner.has_met_a_model:
        return
    lacking: list[tuple[Case, Diagnostic]] = []
    for case in cases:
        try:
            resources.models.check(() if case.skip else resources.planner.plan(case).models)
        except AesError as error:
            lacking.append((case, Diagnostic(str(error))))
    if lacking and session.options.source is Source.RECORD:
        fresh = _fresh_cases(session, [case for case, _ in lacking])
        lacking = [(case, problem) for case, problem in lacking if case.key not in fresh]
    if lacking:
        raise InvalidInput(problem for _, problem in lacking)


def _fresh_cases(session: Session, cases: Sequence[Case]) -> set[Key]:
    """Those that `aes record` would leave alone, so that they need no model. Finding out costs nothing."""
    from aes.runner.record.recorder import CaseRecorder

    resources = session.resources
    fresh = set()

    async def look_at(case: Case) -> None:
        plan = await CaseRecorder(resources, case, resources.planner.plan(case)).plan()
        if plan.keeps_all and not plan.confirms:
            fresh.add(case.key)

    session.prepare(cases)
    session.complete(session.for_each(cases, look_at))
    return fresh


def _workers(session: Session, request: RunRequest, info: RunInfo, stack: ExitStack) -> "WorkerPool":
    from aes.runner.workers.cluster import cluster_workers
    from aes.runner.workers.process import WorkerProcess
    from aes.runner.workers.spread import Worker, WorkerPool

    workers: Sequence[Worker]
    if request.cluster:
        workers = stack.enter_context(cluster_workers(request.cluster, info.id))
    else:
        workers = [WorkerProcess() for _ in range(request.workers)]
    return WorkerPool(session, workers, request.filters.paths)


def _first_line(options: SessionOptions, number: int) -> str:
    cases = count(number, "case")
    if options.source is Source.REPLAY:
        return f"Replaying {cases} from {options.settings.recordings}/, offline."
    if options.source is Source.LIVE:
        return f"Running {cases} live. Nothing is recorded."
    which = " where missing or stale" if options.renewal is Renewal.STALE else ""
    check = " Each new take is replayed once as a check, which runs unmarked tools again." if options.verify else ""
    return f"Recording {cases}{which}.{check}"
