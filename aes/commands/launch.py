"""From what was asked on the command line to a finished run."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.commands.resume import run_to_resume
from aes.data.case import Case
from aes.data.result import CaseResult, Key, RunInfo, Source, Trial
from aes.data.text import count
from aes.replay.current import on
from aes.replay.recording import recording_files
from aes.runner.choose import Choice, choose
from aes.runner.interpreter import run_loop, tune_interpreter
from aes.runner.job import Job
from aes.runner.run import Executor, Finished, conduct, git_position, new_run
from aes.runner.schedule import Deliver, run_cases
from aes.runner.trial import printing
from aes.runner.trial.harness import Harness
from aes.settings import Settings
from aes.store.runs import check_label, find_baseline
from aes.suite.load import load

Progress = Callable[[int], AbstractContextManager[Callable[[CaseResult], None]]]


class Order(Struct, frozen=True):
    choice: Choice
    source: Source | None = None
    """None replays a project that has any recording, and runs any other live."""
    label: str | None = None
    baseline: str | None = None
    no_baseline: bool = False
    fail_fast: bool = False
    resume: bool = False
    workers: int = 1
    cluster: str | None = None
    outputs: Sequence[Path] = ()


def launch(
    settings: Settings, order: Order, recording: dict[str, Any], say: Callable[[str], None], progress: Progress
) -> Finished:
    """`recording` holds the fields of `Job` that only `aes record` sets."""
    check_label(order.label)
    source = order.source or (Source.REPLAY if any(recording_files(settings.recordings_path)) else Source.LIVE)
    harness = Harness(Job(settings, source, **recording))
    position = git_position(settings.root)
    with ExitStack() as stack:
        aside = stack.enter_context(printing.captured())
        stack.enter_context(harness.active(owns_process=True))
        chosen = choose(load(order.choice.paths, settings, harness.planner), order.choice, settings)
        work = chosen.work
        fingerprints = {case.key: case.fingerprint() for _, case in work} if order.baseline == "history" else None
        with on(None):
            baseline = None if order.no_baseline else find_baseline(order.baseline, settings, fingerprints)
        job = harness.job = replace(harness.job, baseline=baseline, cases=len(work) * (order.choice.shard or (1, 1))[1])
        if order.resume or (order.workers == 1 and not order.cluster):
            harness.prepare([case for _, case in work])
        tune_interpreter(source)
        part = {"filtered": chosen.filtered, "shard": order.choice.shard, "selection": chosen.selection}
        info = new_run(job, label=order.label, **part, **position)
        if source is Source.RECORD:
            info = replace(info, warnings=tuple(harness.shared.tape.warnings))
        done: tuple[CaseResult, ...] = ()
        if order.resume:
            earlier = run_to_resume(settings, info, [case for _, case in work], order.outputs)
            info = replace(
                info, id=earlier.info.id, started=earlier.info.started, label=info.label or earlier.info.label
            )
            done, finished = tuple(earlier), {case.key for case in earlier}
            work = [item for item in work if item[1].key not in finished]
        with aside(), suppress(OSError):  # A reader that has gone must not cost the reports.
            say(_first_line(job, len(work)) + f" Resumed after {count(len(done), 'case')}." * order.resume)
        executor = _executor(harness, order, info, work, stack)
        advance = stack.enter_context(progress(len(work)))
        return run_loop(conduct(job, info, executor, advance, done=done, fail_fast=order.fail_fast))


def _executor(
    harness: Harness, order: Order, info: RunInfo, work: Sequence[tuple[int, Case]], stack: ExitStack
) -> Executor:
    async def here(deliver: Deliver, on_trial: Callable[[Key, int, Trial], None]) -> None:
        harness.on_trial = on_trial
        await run_cases(harness, work, deliver)

    if order.workers == 1 and not order.cluster:
        return here
    from aes.runner.workers.cluster import cluster_lanes
    from aes.runner.workers.process import WorkerProcess
    from aes.runner.workers.spread import Lane, spread

    lanes: Sequence[Lane] = [WorkerProcess() for _ in range(order.workers)]
    if order.cluster:
        lanes = stack.enter_context(cluster_lanes(order.cluster, info.id))
    return functools.partial(spread, harness, lanes, order.choice.paths, work)


def _first_line(job: Job, number: int) -> str:
    cases = count(number, "case")
    if job.source is Source.REPLAY:
        return f"Replaying {cases} from {job.settings.recordings}/, offline."
    if job.source is Source.LIVE:
        return f"Running {cases} live. Nothing is recorded."
    check = " Each new take is replayed once as a check, which runs unmarked tools again." * job.verify
    return f"Recording {cases}{'' if job.everything or job.refresh else ' where missing or stale'}.{check}"
