"""Spreading cases over lanes: this machine's worker processes, or a cluster's."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.result import CaseResult, Key, Source, Trial
from aes.data.verdict import Status
from aes.runner.case import unrun
from aes.runner.job import Job
from aes.runner.schedule import Deliver, report_late_calls
from aes.runner.trial.harness import Harness
from aes.runner.workers.process import Ended, Message, Share, WorkerDied
from aes.runtime import threads

_LARGEST_SHARE = 200


class Lane(Protocol):
    def run(self, share: Share) -> Iterator[Message]:
        """Blocks between messages. Raises `WorkerDied` if the share was not finished."""

    def stop(self) -> None: ...


async def spread(
    harness: Harness,
    lanes: Sequence[Lane],
    paths: Sequence[Path],
    work: Sequence[tuple[int, Case]],
    deliver: Deliver,
    on_trial: Callable[[Key, int, Trial], None],
) -> None:
    job, loop = _per_lane(harness.job, len(lanes)), asyncio.get_running_loop()
    waiting = deque(work)
    suspects: deque[tuple[int, Case]] = deque()
    """Cases that were running when a worker died. Each is run alone, to find which of them did it."""
    delivered: dict[Key, CaseResult] = {}
    spent = 0.0

    async def receive(message: Message, unfinished: dict[Key, tuple[int, Case]]) -> None:
        nonlocal spent
        if isinstance(message, CaseResult):
            if unfinished.pop(message.key, None) and message.spending:
                spent += message.spending.cost or 0
            delivered[message.key] = message
            await deliver(message)
        elif isinstance(message, Ended):
            if job.source is Source.RECORD:
                harness.shared.merge(message.shared)
            await report_late_calls(message.late, delivered, deliver)
        else:
            on_trial(*message)

    def drive(lane: Lane, share: Share, unfinished: dict[Key, tuple[int, Case]]) -> None:
        for message in lane.run(share):
            asyncio.run_coroutine_threadsafe(receive(message, unfinished), loop).result()

    async def serve(lane: Lane) -> None:
        while waiting or suspects:
            alone = bool(suspects)
            # Shares shrink towards the end, so that the lanes finish together.
            size = max(min(len(waiting) // (3 * len(lanes)), _LARGEST_SHARE), job.settings.concurrency)
            taken = [suspects.popleft()] if alone else [waiting.popleft() for _ in range(min(size, len(waiting)))]
            unfinished = {case.key: (position, case) for position, case in taken}
            budget = None if job.max_cost is None else max(job.max_cost - spent, 0) / len(lanes)
            share = Share(
                replace(_with_baseline_of(job, unfinished), max_cost=budget),
                *(Path.cwd(), paths, {case.key: (position, case.fingerprint()) for position, case in taken}),
            )
            try:
                await threads.call(drive, lane, share, unfinished)
            except WorkerDied as death:
                if not alone:
                    suspects.extend(unfinished.values())
                    continue
                for position, case in unfinished.values():
                    await deliver(replace(unrun(case, Status.ERROR, str(death), job.source), position=position))

    serving = [asyncio.create_task(serve(lane)) for lane in lanes]
    try:
        await asyncio.gather(*serving)
    finally:
        for task in serving:
            task.cancel()
        await asyncio.gather(*(threads.call(lane.stop) for lane in lanes))


def _per_lane(job: Job, lanes: int) -> Job:
    """The limits are for the whole run."""
    settings = job.settings
    limits = {
        "concurrency": math.ceil(settings.concurrency / lanes),
        "rate_limit": settings.rate_limit and settings.rate_limit / lanes,
    }
    return replace(job, settings=settings.model_copy(update=limits))


def _with_baseline_of(job: Job, keys: dict[Key, tuple[int, Case]]) -> Job:
    if job.baseline is None:
        return job
    cases = {key: job.baseline.cases[key] for key in keys if key in job.baseline.cases}
    return replace(job, baseline=replace(job.baseline, cases=cases))
