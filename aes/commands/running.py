"""The steps of a run, which `aes run` and `aes record` share: from the flags to the reports and the exit code."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from aes.commands.options import Flags, emit, read_filters, say
from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.files import own_folder, write_text
from aes.core.problem import warnings_among
from aes.core.result import CaseResult, Key, Run, RunInfo, Source
from aes.core.text import count
from aes.gate.decision import decide
from aes.history.runs import check_label, run_to_resume
from aes.report.report import Report, report_with_history
from aes.runner.options import Renewal, SessionOptions
from aes.runner.run import Finished, git_position, new_run, run_suite
from aes.runner.selection import Selection, select_cases
from aes.runner.session import Session

if TYPE_CHECKING:
    from aes.runner.workers import WorkerPool

_PUT_BACK = (
    "The old recordings are back in place. A model call that the cases share has a new answer, "
    "so they must all be recorded with it, and some were not."
)


def run_and_report(options: SessionOptions, flags: Flags) -> int:
    """Run the cases that the flags choose, send out the reports, and return the exit code.

    Raises `AesError` for a mistake in the project, before anything runs.
    """
    settings = options.settings
    check_label(flags["label"])
    position = git_position(options)
    if options.source is Source.RECORD:
        from aes.runner.record.merging import joined_files

        for joined in joined_files(settings):
            write_text(joined.path, joined.text)
            if joined.note:
                say(flags, None, joined.note)
    if options.source is not Source.REPLAY or flags["workers"] > 1:
        _prepare_other_processes(options, flags)
    session = Session(options)
    is_whole = not flags["resume"] and read_filters(flags).keeps_every_case(settings)
    # Before the session is entered, as a plug-in or a case file may import the agent.
    asks_afresh = options.renewal is not Renewal.STALE and is_whole and session.resources.shared.forget_answers()
    with session:
        loaded = session.load(flags["paths"])
        if options.source is Source.RECORD:
            from aes.commands.recordings import Renames

            renames = Renames(session, loaded, flags["paths"])
            renames.carry_out()
            for note in renames.notes:
                say(flags, session, note)
        run = _run_on_new_answers if asks_afresh else _run
        finished = run(session, select_with_baseline(session, loaded, flags), flags, position)
    report = report_with_history(finished.run, finished.gate, flags["baseline"], settings, summarised=finished.summary)
    try:
        return emit(report, flags, interrupted=finished.interrupted)
    finally:  # Only now, as the report reads the old baseline.
        _update_baseline(session.options, finished, flags)


def _update_baseline(options: SessionOptions, finished: Finished, flags: Flags) -> None:
    """Add a green recording to the baseline file, unless it judged something other than the project as it is."""
    settings = options.settings
    is_plain = options.source is Source.RECORD and options.renewal is not Renewal.REFRESH
    is_special = flags["shard"] or flags["baseline"] or "agent" in settings.forced or settings.mode.startswith("dev")
    if not options.baseline or not is_plain or is_special or finished.gate.reasons:
        return
    from aes.history.saving import add_recording

    if lines := add_recording(finished.run, options.baseline, settings):
        say(flags, None, f"Updated {count(lines, 'case')} in {settings.recordings}/baseline.json. Commit it too.")


def _prepare_other_processes(options: SessionOptions, flags: Flags) -> None:
    """Note how aes was started, before any of the project is imported, and warm up a parent if one will be needed."""
    from aes.runner.warm import launcher

    starter = launcher()
    if options.source is Source.REPLAY:
        starter.start_parent(options.settings.root, by_forking=True)
    elif options.source is Source.RECORD and options.verify and flags["workers"] == 1 and not flags["cluster"]:
        # The check replay needs a hash order of its own, which only a new interpreter has, unless the order is fixed.
        starter.start_parent(options.settings.root, by_forking=os.getenv("PYTHONHASHSEED", "").isdigit())


def select_with_baseline(session: Session, loaded: Sequence[Case], flags: Flags) -> Selection:
    """Return the cases that the flags choose, and give the session the baseline that they name."""
    selected = select_cases(loaded, read_filters(flags), session.settings)
    _, shards = flags["shard"] or (1, 1)
    if not flags["no_baseline"]:
        session.use_baseline(flags["baseline"], selected.cases, shards)
    return selected


def _run_on_new_answers(session: Session, selected: Selection, flags: Flags, position: dict[str, str]) -> Finished:
    """As `_run`, where a chat model that all cases share, as at import, is asked afresh.

    Old takes need its old answer and new ones its new answer. So unless every case is recorded, all stays as it was.
    """
    shared, folder = session.resources.shared, session.settings.recordings_path
    old_files = shutil.copytree(folder, own_folder() / "old recordings")
    old_calls, is_whole = shared.saved, False
    try:
        session.prepare(selected.cases)
        shared.save()  # Workers must use this one answer.
        finished = _run(session, selected, flags, position)
        is_whole = finished.run.info.complete and not (finished.summary.error or finished.summary.stale)
        return finished
    finally:
        if not is_whole and shared.saved != old_calls:
            shutil.copytree(old_files, folder, dirs_exist_ok=True)
            say(flags, session, _PUT_BACK)


def _run(session: Session, selected: Selection, flags: Flags, position: dict[str, str]) -> Finished:
    """Run the selected cases, here or in workers. `position` is what git says of the project."""
    session.count_trials(selected.cases)
    uses_workers = flags["workers"] > 1 or flags["cluster"]
    if flags["resume"] or not uses_workers:
        session.prepare(selected.cases)
    _check_models(session, selected.cases)
    session.tune_interpreter()
    is_recording = session.options.source is Source.RECORD
    at_import = warnings_among(session.resources.shared.tape.problems) if is_recording else ()
    info = replace(
        new_run(session.options),
        label=flags["label"],
        filtered=selected.filtered,
        shard=flags["shard"],
        selection=selected.digest,
        warnings=(*at_import, *filter(None, [session.guard_warning])),
        **position,
    )
    done: tuple[CaseResult, ...] = ()
    if flags["resume"]:
        earlier = run_to_resume(session.settings, info, selected.cases, flags["outputs"])
        info = replace(info, id=earlier.info.id, started=earlier.info.started, label=info.label or earlier.info.label)
        done = tuple(earlier)
    left = len({case.key for case in selected.cases} - {case.key for case in done})
    resumed = f" Resumed after {count(len(done), 'case')}." if flags["resume"] else ""
    say(flags, session, _first_line(session.options, left) + resumed)

    with ExitStack() as cluster:
        workers = _workers(session, flags, info, cluster) if uses_workers else None

        def report_early(run: Run) -> None:
            with session.own_output():
                emit(Report(run, decide(run, session.options.baseline)), flags)

        async def run() -> Finished:
            try:
                return await run_suite(
                    session,
                    info,
                    workers or session,
                    selected,
                    partial(say, flags, session),
                    report_early,
                    done=done,
                    fail_fast=flags["fail_fast"],
                )
            finally:
                if workers:
                    await workers.stop()

        return session.complete(run())


def _check_models(session: Session, cases: Sequence[Case]) -> None:
    """Raise `InvalidInput` for a judge or simulator model that the run will need and could not ask."""
    resources = session.resources
    if session.options.source is Source.REPLAY or not resources.planner.has_met_a_model:
        return
    lacking: dict[Key, Diagnostic] = {}
    for case in cases:
        try:
            resources.models.check(() if case.skip else resources.planner.plan(case).models)
        except AesError as error:
            lacking[case.key] = Diagnostic(str(error))

    async def excuse_if_fresh(case: Case) -> None:
        """Drop the case from `lacking` if `aes record` would leave it alone. Finding that out calls nothing."""
        from aes.runner.record.recorder import CaseRecorder

        plan = await CaseRecorder(resources, case, resources.planner.plan(case)).plan()
        if plan.keeps_all and not plan.confirms:
            del lacking[case.key]

    if lacking and session.options.source is Source.RECORD:
        suspects = [case for case in cases if case.key in lacking]
        session.prepare(suspects)
        session.complete(session.for_each(suspects, excuse_if_fresh))
    if lacking:
        raise InvalidInput(lacking.values())


def _workers(session: Session, flags: Flags, info: RunInfo, stack: ExitStack) -> "WorkerPool":
    from aes.runner.worker_process import WorkerProcess
    from aes.runner.workers import WorkerPool, cluster_workers

    if flags["cluster"]:
        return WorkerPool(session, stack.enter_context(cluster_workers(flags["cluster"], info.id)))
    may_fork = session.options.source is Source.REPLAY
    return WorkerPool(session, [WorkerProcess(may_fork=may_fork) for _ in range(flags["workers"])])


def _first_line(options: SessionOptions, number: int) -> str:
    cases = count(number, "case")
    if options.source is Source.REPLAY:
        return f"Replaying {cases} from {options.settings.recordings}/, offline."
    if options.source is Source.LIVE:
        return f"Running {cases} live. Nothing is recorded."
    check = " Each new take is replayed as a check, which runs unmarked tools again." if options.verify else ""
    if options.renewal is Renewal.STALE:
        return f"Replaying {cases}, and recording any that is missing or stale.{check}"
    return f"Recording {cases}.{check}"
