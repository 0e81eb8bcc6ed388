"""Saving a run to the history while it goes on."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Collection, Coroutine, Iterable, Iterator
from typing import Any

import aiosqlite
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Run, RunInfo, Trial
from aes.gate.summary import Summary
from aes.history import database
from aes.history.database import DamagedHistory, History, NumberedTrials, Statement, as_store_errors

_EVERY_SECONDS = 0.25
_MOST_WAITING = 4_000_000
_KEPT_IN_MEMORY = 1000
"""Characters. A longer transcript is dropped once it is saved, and fetched again if a report wants it."""
_PREPARED_STATEMENTS = 10
"""Each size of a batch of rows is another statement, and a large one."""
_DROP_TRIALS = "DELETE FROM stored_trials WHERE run = ? AND suite = ? AND id = ? AND number >= ?"


class Writer:
    """Batches rows, and writes them in the background. A failure is kept in `error`, and the run goes on.

    It has an event loop and a thread of its own, since the run's loop stands still while a plain `def` agent runs.
    """

    def __init__(self, history: History) -> None:
        self.error = ""
        self.met_damage = False
        self._history = history
        self._database: aiosqlite.Connection | None = None
        self._run = 0
        self._cases: list[CaseResult] = []
        self._trials: NumberedTrials = {}
        self._early: dict[Key, int] = {}
        """The highest number among the trials that came before their case."""
        self._surplus: list[tuple[int, str, str, int]] = []
        """For `_DROP_TRIALS`: the early trials that their case did not keep."""
        self._waiting = 0
        self._queue_lock = threading.Lock()
        self._write_lock = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()

    async def open(self, info: RunInfo) -> None:
        """Store the run as unfinished, and start writing in the background. `close` must follow."""
        threading.Thread(target=self._serve, name="aes-history", daemon=True).start()
        await self._on_own_loop(self._open(info))

    def _serve(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    async def _on_own_loop(self, work: Coroutine[Any, Any, None]) -> None:
        """Await the work, which goes on even if the caller is cancelled."""
        await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop)))

    async def _open(self, info: RunInfo) -> None:
        path = self._history.path
        with self._keeping_errors():
            database.connect(path).close()  # This makes or migrates the file.
            self._database = await aiosqlite.connect(
                path, timeout=database.LOCK_TIMEOUT, isolation_level=None, cached_statements=_PREPARED_STATEMENTS
            )
            await self._database.execute(database.SYNCHRONOUS)
            await self._database.executemany(*database.add_run(replace(info, complete=False)))
            ((self._run,),) = await self._database.execute_fetchall("SELECT number FROM runs WHERE id = ?", (info.id,))
        self._ticking = asyncio.create_task(self._tick())

    def add_trial(self, key: Key, number: int, trial: Trial) -> None:
        """Queue a trial whose case has not ended yet."""
        with self._queue_lock:
            self._early[key] = max(number, self._early.get(key, 0))
            self._queue(key, number, trial)

    def add_case(self, case: CaseResult) -> bool:
        """Queue a case with its trials. True asks the caller to wait for `drain`."""
        if self.error:
            return False
        with self._queue_lock:
            self._cases.append(case)
            for number, trial in enumerate(case.trials):
                self._queue(case.key, number, trial)
            if self._early and self._early.pop(case.key, -1) >= len(case.trials):
                self._surplus.append((self._run, *case.key, len(case.trials)))
        return self._waiting > _MOST_WAITING

    def _queue(self, key: Key, number: int, trial: Trial) -> None:
        self._trials[key, number] = trial
        self._waiting += len(trial.transcript_json)

    async def drain(self) -> None:
        await self._on_own_loop(self._flush())

    async def close(self, run: Run, summary: Summary, flagged: Collection[Key]) -> None:
        """Write what is left, and the run's own row. `flagged` names the cases that are not to be pooled."""
        try:
            await self._on_own_loop(self._close(run, summary, flagged))
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _close(self, run: Run, summary: Summary, flagged: Collection[Key]) -> None:
        self._closing.set()
        try:
            await self._ticking
            await self._flush()
            flags = database.FLAG_CASE, [(self._run, *key) for key in flagged]
            own_row = database.add_run(run.info, run, summary)
            await self._write([flags, (_DROP_TRIALS, self._surplus), own_row])
        finally:
            if self._database:  # Its thread would keep the process alive.
                with self._keeping_errors():
                    await self._database.close()

    async def _tick(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _EVERY_SECONDS)
            await self._flush()

    async def _flush(self) -> None:
        async with self._write_lock:
            with self._queue_lock:
                cases, self._cases = self._cases, []
                trials, self._trials = self._trials, {}
                self._waiting = 0
            if cases or trials:
                await self._write(database.insert_results(self._run, cases, trials))
            if not self.error:
                self._drop_transcripts(trials)

    def _drop_transcripts(self, saved: NumberedTrials) -> None:
        """Free the long transcripts. A trial that came early keeps its own, as its row may yet go to another."""
        with self._queue_lock:
            for place, trial in saved.items():
                is_long = isinstance(trial.detail, str) and len(trial.detail) > _KEPT_IN_MEMORY
                if is_long and place[0] not in self._early and place not in self._trials:
                    trial.detail = functools.partial(self._history.transcript, self._run, *place)

    async def _write(self, statements: Iterable[Statement]) -> None:
        """Execute the statements in one transaction. After a failure nothing more is written."""
        if self.error or not self._database:
            return
        with self._keeping_errors():
            ready = list(statements)  # So that the file is not locked while the rows are built.
            await self._database.execute("BEGIN IMMEDIATE")
            for statement in ready:
                await self._database.executemany(*statement)
            await self._database.commit()
        if self.error:
            with self._keeping_errors():
                await self._database.rollback()

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            with as_store_errors(self._history.path):
                yield
        except AesError as error:
            self.met_damage = self.met_damage or isinstance(error, DamagedHistory)
            self.error = self.error or f"{error} This run is not saved in full."
