"""Running cases in other processes, on this machine or on a Dask cluster.

`WorkerPool` hands out batches of cases. A worker process runs `serve`, which opens a session of its own.
"""

import asyncio
import contextlib
import gc
import math
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.current import use_tape
from aes.core import threads
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import remove_own_folder
from aes.core.imports import load_module
from aes.core.problem import Problem, ProblemKind
from aes.core.result import CaseResult, Key, Source
from aes.core.signals import STOPPING
from aes.runner import warm
from aes.runner.case import unrun
from aes.runner.options import SessionOptions
from aes.runner.resources import OnTrial
from aes.runner.session import Deliver, Session, Work
from aes.runner.worker_process import Batch, BatchEnded, Message, WorkerDied, WorkerProcess, send

_LARGEST_BATCH = 200


@dataclass(eq=False)
class WorkerPool:
    """Runs cases as a `Session` does, but in workers."""

    session: Session
    workers: Sequence["WorkerProcess | ClusterWorker"]
    options: SessionOptions | None = None
    """The options of the workers' sessions, where they are not those of `session`."""
    open_session: Callable[[Batch], Any] | None = None

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None:
        """Run the cases, as `Session.run` does. The workers live on for the reruns, unless this raises."""
        resources = self.session.resources
        options = _share_limits(self.options or self.session.options, len(self.workers))
        waiting = deque(work)
        suspects: deque[tuple[int, Case]] = deque()  # A worker died in one of these, so each is run alone.
        delivered: dict[Key, CaseResult] = {}

        async def keep_busy(worker: WorkerProcess | ClusterWorker) -> None:
            while waiting or suspects:
                is_alone = bool(suspects)
                taken = [suspects.popleft()] if is_alone else self._take_batch(waiting, options)
                unfinished = {case.key: (position, case) for position, case in taken}
                messages = worker.run(self._batch(taken, options, reruns))
                while message := await threads.call(next, messages, None):
                    if not isinstance(message, WorkerDied):
                        await receive(message, unfinished)
                    elif not is_alone:
                        suspects.extend(unfinished.values())
                    else:
                        for position, case in unfinished.values():
                            result = unrun(case, Problem(ProblemKind.HARNESS, str(message)), options.source)
                            await deliver(replace(result, position=position))

        async def receive(message: Message, unfinished: dict[Key, tuple[int, Case]]) -> None:
            if isinstance(message, AesError):
                raise message
            if isinstance(message, CaseResult):
                if unfinished.pop(message.key, None) and message.spending:
                    resources.ledger.add_spending(message.spending)
                delivered[message.key] = message
                await deliver(message)
            elif isinstance(message, BatchEnded):
                if options.source is Source.RECORD:
                    resources.shared.merge(message.shared)
                resources.candidates.update(message.candidates)
                resources.shared.group.late_calls.update(message.late_calls)
                for result in self.session.with_late_calls(delivered.values()):
                    await receive(result, {})
            elif on_trial:
                on_trial(*message)

        tasks = [asyncio.create_task(keep_busy(worker)) for worker in self.workers]
        try:
            await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await self.stop()
            raise

    async def stop(self) -> None:
        await asyncio.gather(*(threads.call(worker.stop) for worker in self.workers))

    def _take_batch(self, waiting: deque[tuple[int, Case]], options: SessionOptions) -> list[tuple[int, Case]]:
        """Take the next cases. Batches shrink towards the end, so that the workers finish together."""
        size = max(min(len(waiting) // (3 * len(self.workers)), _LARGEST_BATCH), options.settings.concurrency)
        return [waiting.popleft() for _ in range(min(size, len(waiting)))]

    def _batch(self, work: list[tuple[int, Case]], options: SessionOptions, reruns: Mapping[Key, int] | None) -> Batch:
        """Describe the cases for a worker, with their part of the baseline and a share of the budget that is left."""
        if baseline := options.baseline:
            entries = {case.key: baseline.cases[case.key] for _, case in work if case.key in baseline.cases}
            options = replace(options, baseline=replace(baseline, cases=entries))
        if (dollars := self.session.resources.ledger.dollars_left) is not None:
            options = replace(options, max_cost=dollars / len(self.workers))
        return Batch(options, work, reruns, open_session=self.open_session)


def _share_limits(options: SessionOptions, workers: int) -> SessionOptions:
    """Divide `concurrency` and `rate_limit` among the workers, since they are limits for the whole run."""
    settings = options.settings
    limits = {
        "concurrency": math.ceil(settings.concurrency / workers),
        "rate_limit": settings.rate_limit and settings.rate_limit / workers,
    }
    divided = settings.model_copy(update=limits)
    divided.model_fields_set.intersection_update(settings.model_fields_set)  # A default stays a default.
    return replace(options, settings=divided)


@contextlib.contextmanager
def _project_as_it_is(batch: Batch) -> Iterator[Session]:
    session = Session(batch.options)
    if batch.jobs is not None:  # A check replay has the new takes' variables, and must not get those of older ones.
        session.resources.shared.placeholders = {}
    with session:
        for file in batch.python_files:
            load_module(file, session.settings.root)
        yield session


def serve() -> None:
    """Run as a worker process. It ends when its input does, so it never outlives the process that drives it."""
    inbox = os.fdopen(os.dup(0), "rb")
    outbox = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    batches: SimpleQueue[Batch | None] = SimpleQueue()
    running: asyncio.Task[None] | None = None

    def listen() -> None:
        with contextlib.suppress(EOFError):
            while batch := pickle.load(inbox):
                batches.put(batch)
        batches.put(None)
        STOPPING.set()
        if running:
            running.get_loop().call_soon_threadsafe(running.cancel)
        threading.Timer(8, os._exit, (1,)).start()

    async def deliver(result: CaseResult) -> None:
        send(outbox, result)

    async def run(session: Session, batch: Batch) -> None:
        jobs = batch.jobs or ()
        answers = [None] * len(jobs)

        async def answer(number: int) -> None:
            answers[number] = await jobs[number](session.resources)

        if batch.jobs is None:
            await session.run(batch.cases, deliver, lambda *trial: send(outbox, trial), batch.reruns)
        else:
            await session.for_each(range(len(jobs)), answer)
        shared = session.resources.shared
        send(outbox, BatchEnded(shared.saved, shared.group.late_calls, session.resources.candidates, answers))
        session.resources.candidates.clear()

    gc.disable()
    warm.launcher.cache_clear()  # A fork has its parent's.
    warm.launcher()
    try:
        if batch := pickle.load(inbox):
            threading.Thread(target=listen, daemon=True).start()
            with (batch.open_session or _project_as_it_is)(batch) as session:
                while batch:
                    session.take_on(batch.options)
                    if batch.cases:
                        session.prepare([case for _, case in batch.cases])
                    if running is None:
                        session.tune_interpreter()
                    running = session.loop.create_task(run(session, batch))
                    if not STOPPING.is_set():
                        session.complete(running)
                    batch = batches.get()
            warm.note_libraries(session.settings.root)
    except AesError as error:
        send(outbox, error)
    except (asyncio.CancelledError, BrokenPipeError, EOFError):
        pass
    remove_own_folder()
    os._exit(0)


@contextlib.contextmanager
def cluster_workers(address: str, run_id: str) -> Iterator[list["ClusterWorker"]]:
    """Yield one worker for each thread of a Dask cluster. Dask's own connections are no part of any trial."""
    try:
        from distributed import Client
    except ImportError:
        raise AesError('--cluster needs Dask. Install aes with its extra: pip install "./aes[cluster]"') from None
    try:
        with use_tape(None):
            client: Any = Client(address, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
            client.wait_for_workers(1, timeout=30)
            hosts = [host for host, threads in client.nthreads().items() for _ in range(threads)]
    except (OSError, ValueError) as error:
        raise AesError(f"no Dask scheduler with workers answers at {address}: {error}") from None
    with contextlib.closing(client):
        yield [ClusterWorker(client, host, f"{run_id}/{number}") for number, host in enumerate(hosts)]


class ClusterWorker(Struct, frozen=True):
    """A worker on a Dask cluster.

    A Dask worker lives through many runs, and would keep the agent's old code in memory. So it only hosts a
    `WorkerProcess` that is started for this run.
    """

    client: Any
    host: str
    name: str

    def run(self, batch: Batch) -> Iterator[Message]:
        from distributed import KilledWorker

        future = self.client.submit(
            _run_on_host, self.name, Path.cwd(), batch, pure=False, workers=[self.host], allow_other_workers=True
        )
        while True:
            try:
                future.exception(timeout=5)
                break
            except TimeoutError:
                self._require_workers()
            except Exception as error:
                raise AesError(f"the cluster was lost: {error!r}. Continue the run with --resume.") from None
        try:
            yield from future.result()
        except KilledWorker as error:
            yield WorkerDied(str(error))

    def stop(self) -> None:
        with contextlib.suppress(Exception):  # A host that has gone has taken its process with it.
            self.client.run(_stop_on_host, self.name, on_error="ignore")

    def _require_workers(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=60)
        except Exception as error:
            raise AesError(f"the cluster has had no worker for a minute: {error}") from None


_hosted: dict[str, WorkerProcess] = {}
"""In a Dask worker: the processes that it hosts, by name."""


def _run_on_host(name: str, folder: Path, batch: Batch) -> list[Message]:
    if not folder.is_dir():
        raise AesError(f"a Dask worker has no folder {folder}. Workers need the project at the same path.")
    worker = WorkerProcess(launcher=warm.Launcher(folder))
    return list(_hosted.setdefault(name, worker).run(batch))


def _stop_on_host(name: str) -> None:
    if name in _hosted:
        _hosted.pop(name).stop()
