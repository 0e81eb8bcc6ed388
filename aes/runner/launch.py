"""From what was asked on the command line to a finished run."""

import asyncio
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aes.data.result import CaseResult, Key, Source, Trial
from aes.data.text import count
from aes.errors import AesError
from aes.replay.recording import recording_files
from aes.runner import printing
from aes.runner.harness import Harness
from aes.runner.job import Job
from aes.runner.run import Finished, conduct, git_position, new_run
from aes.runner.schedule import Deliver, run_cases
from aes.settings import Settings
from aes.store.runs import RESERVED, find_baseline
from aes.suite.load import load, select

Progress = Callable[[int], AbstractContextManager[Callable[[CaseResult], None]]]


@dataclass(frozen=True, slots=True)
class Order:
    source: str | None = None
    """None replays a project that has any recording, and runs any other live."""
    paths: Sequence[Path] = ()
    tags: Sequence[str] = ()
    keywords: Sequence[str] = ()
    label: str | None = None
    baseline: str | None = None
    no_baseline: bool = False
    fail_fast: bool = False


def launch(
    settings: Settings,
    order: Order,
    recording: dict[str, Any],
    say: Callable[[str], None],
    progress: Progress,
) -> Finished:
    if order.label in RESERVED:
        raise AesError(f'"{order.label}" already names a run. Choose another label.')
    recorded = next(recording_files(settings.recordings_path), None)
    source = Source(order.source or (Source.REPLAY if recorded else Source.LIVE))
    baseline = None if order.no_baseline else find_baseline(order.baseline, settings)
    harness = Harness(Job(settings, source, baseline, **recording))
    with printing.captured() as aside, harness.active(owns_process=True):
        # Loading only builds objects that last, so collecting among them is wasted time.
        gc.disable()
        loaded = load(order.paths, settings, harness.planner)
        chosen = {case.key for case in select(loaded, order.tags, order.keywords)}
        work = [(position, case) for position, case in enumerate(loaded) if case.key in chosen]
        job = harness.job = replace(harness.job, cases=len(work))
        harness.prepare([case for _, case in work])
        gc.freeze()
        gc.enable()
        with aside():
            say(_first_line(job))
        whole = all(path.resolve() == (settings.root / settings.cases).resolve() for path in order.paths)
        info = new_run(
            job,
            label=order.label,
            filtered=not whole or len(work) < len(loaded),
            **git_position(settings.root),
        )

        async def execute(deliver: Deliver, on_trial: Callable[[Key, int, Trial], None]) -> None:
            harness.on_trial = on_trial
            await run_cases(harness, work, deliver)

        with progress(len(work)) as advance:
            # Not asyncio.run, which would wait for ever on a task that ignores its cancellation.
            loop = asyncio.new_event_loop()
            asyncio.set_event_loop(loop)
            return loop.run_until_complete(conduct(job, info, execute, advance, fail_fast=order.fail_fast))


def _first_line(job: Job) -> str:
    cases = count(job.cases, "case")
    if job.source is Source.REPLAY:
        return f"Replaying {cases} from {job.settings.recordings}{os.sep}, offline."
    if job.source is Source.LIVE:
        return f"Running {cases} live. Nothing is recorded."
    check = " Each new take is replayed once as a check, which runs unmarked tools again." * job.verify
    return f"Recording {cases}{'' if job.everything or job.refresh else ' where missing or stale'}.{check}"
