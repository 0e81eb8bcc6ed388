"""Spreading cases over workers: this machine's processes, or a cluster's."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from aes.core import threads
from aes.core.case import Case
from aes.core.result import CaseResult, Key, Source
from aes.core.verdict import Status
from aes.runner.delivery import Deliver, deliver_late_calls
from aes.runner.options import SessionOptions
from aes.runner.results import unrun
from aes.runner.session import Session, Work
from aes.runner.trial.resources import OnTrial
from aes.runner.workers.process import Batch, BatchEnded, Message, WorkerDied

_LARGEST_BATCH = 200
_Placed = tuple[int, Case]


class Worker(Protocol):
    def run(self, batch: Batch) -> Iterator[Message]:
        """Blocks between messages. Raises `WorkerDied` if the batch was not finished."""

    def stop(self) -> None: ...


class WorkerPool:
    """As a `Session`, for running cases, but in workers. Each loads the cases in `paths` for itself.

    The workers open their sessions with `options`, or else with the session's own.
    """

    def __init__(
        self, session: Session, workers: Sequence[Worker], paths: Sequence[Path], options: SessionOptions | None = None
    ) -> None:
        self.options = options
        self.session = session
        self.workers = workers
        self.paths = paths

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None:
        """As `Session.run`. The workers live on, for the reruns."""
        await _Dispatcher(self, work, on_trial, reruns, deliver).run()

    async def stop(self) -> None:
        await asyncio.gather(*(threads.call(worker.stop) for worker in self.workers))


class _Dispatcher:
    def __init__(
        self, pool: WorkerPool, work: Work, on_trial: OnTrial | None, reruns: Mapping[Key, int] | None, deliver: Deliver
    ) -> None:
        self._pool = pool
        self._resources = pool.session.resources
        self._options = _for_each_worker(pool.options or pool.session.options, len(pool.workers))
        self._workers = pool.workers
        self._paths = pool.paths
        self._on_trial = on_trial
        self._reruns = reruns
        self._deliver = deliver
        self._waiting = deque(work)
        self._suspects: deque[_Placed] = deque()
        """Cases that were running when a worker died. Each is run alone, to find which of them did it."""
        self._delivered: list[CaseResult] = []
        self._is_stopped = False

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._keep_busy(worker)) for worker in self._workers]
        try:
            await asyncio.gather(*tasks)
        except BaseException:
            self._is_stopped = True
            for task in tasks:
                task.cancel()
            await self._pool.stop()
            raise

    async def _keep_busy(self, worker: Worker) -> None:
        while self._waiting or self._suspects:
            alone = bool(self._suspects)
            taken = [self._suspects.popleft()] if alone else self._next_cases()
            unfinished = {case.key: (position, case) for position, case in taken}
            try:
                await threads.call(self._drive, worker, self._batch(taken), unfinished, asyncio.get_running_loop())
            except WorkerDied as death:
                if not alone:
                    self._suspects.extend(unfinished.values())
                    continue
                for position, case in unfinished.values():
                    result = unrun(case, Status.ERROR, str(death), self._options.source)
                    await self._deliver(replace(result, position=position))

    def _next_cases(self) -> list[_Placed]:
        """Batches shrink towards the end, so that the workers finish together."""
        size = min(len(self._waiting) // (3 * len(self._workers)), _LARGEST_BATCH)
        size = max(size, self._options.settings.concurrency)
        return [self._waiting.popleft() for _ in range(min(size, len(self._waiting)))]

    def _batch(self, taken: Sequence[_Placed]) -> Batch:
        options = self._options
        cases = {case.key: (position, case.fingerprint()) for position, case in taken}
        if baseline := options.baseline:
            entries = {key: baseline.cases[key] for key in cases if key in baseline.cases}
            options = replace(options, baseline=replace(baseline, cases=entries))
        if (dollars := self._resources.ledger.dollars_left) is not None:
            options = replace(options, max_cost=dollars / len(self._workers))
        return Batch(options, Path.cwd(), self._paths, cases, self._reruns)

    def _drive(
        self, worker: Worker, batch: Batch, unfinished: dict[Key, _Placed], loop: asyncio.AbstractEventLoop
    ) -> None:
        """Runs in a thread, as a worker blocks."""
        for message in worker.run(batch):
            asyncio.run_coroutine_threadsafe(self._receive(message, unfinished), loop).result()

    async def _receive(self, message: Message, unfinished: dict[Key, _Placed]) -> None:
        if self._is_stopped:  # It was on its way.
            return
        if isinstance(message, CaseResult):
            if unfinished.pop(message.key, None) and message.spending:
                self._resources.ledger.add_dollars(message.spending.cost or 0)
            self._delivered.append(message)
            await self._deliver(message)
        elif isinstance(message, BatchEnded):
            if self._options.source is Source.RECORD:
                self._resources.shared.merge(message.shared)
            self._resources.candidates.update(message.candidates)
            await deliver_late_calls(message.late_calls, self._delivered, self._deliver)
        elif self._on_trial:
            self._on_trial(*message)


def _for_each_worker(options: SessionOptions, workers: int) -> SessionOptions:
    """The limits are for the whole run."""
    settings = options.settings
    limits = {
        "concurrency": math.ceil(settings.concurrency / workers),
        "rate_limit": settings.rate_limit and settings.rate_limit / workers,
    }
    return replace(options, settings=settings.model_copy(update=limits))
