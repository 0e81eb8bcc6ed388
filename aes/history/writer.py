"""Saving a run to the history while it goes on."""

import asyncio
import contextlib
import functools
from collections.abc import Collection, Iterator

import aiosqlite
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Run, RunInfo, Trial
from aes.gate.summary import Summary
from aes.history import database
from aes.history.database import DamagedHistory, History, as_store_errors, connect_async

_EVERY_SECONDS = 0.25
_MOST_WAITING = 4_000_000
_KEPT_IN_MEMORY = 1000
"""Characters. A longer transcript is dropped once it is saved, and fetched again if a report wants it."""


class Writer:
    """Batches rows, and writes them off the event loop. A failure is kept in `error`, and the run goes on."""

    def __init__(self, history: History) -> None:
        self.error = ""
        self.met_damage = False
        self._history = history
        self._database: aiosqlite.Connection | None = None
        self._run = 0
        self._cases: list[CaseResult] = []
        self._trials: dict[tuple[Key, int], Trial] = {}
        self._early: dict[Key, int] = {}
        """The highest number among the trials that came before their case."""
        self._surplus: list[database.Row] = []
        self._waiting = 0
        self._lock = asyncio.Lock()
        self._closing = asyncio.Event()

    async def open(self, info: RunInfo) -> None:
        with self._guarded():
            self._database = await connect_async(self._history.path)
            await self._database.execute(database.ADD_RUN, database.run_row(replace(info, complete=False)))
            ((self._run,),) = await self._database.execute_fetchall("SELECT number FROM runs WHERE id = ?", (info.id,))
        self._ticking = asyncio.create_task(self._tick())

    def add_trial(self, key: Key, number: int, trial: Trial) -> None:
        if not self.error:
            self._early[key] = max(number, self._early.get(key, 0))
            self._queue(key, number, trial)

    def _queue(self, key: Key, number: int, trial: Trial) -> None:
        self._trials[key, number] = trial
        self._waiting += len(trial.transcript_json)

    def add_case(self, case: CaseResult) -> bool:
        """True asks the caller to wait for `drain`."""
        if self.error:
            return False
        self._cases.append(case)
        key = case.key
        for number, trial in enumerate(case.trials):
            self._queue(key, number, trial)
        if self._early and self._early.pop(key, -1) >= len(case.trials):
            self._surplus.append((self._run, *key, len(case.trials)))
        return self._waiting > _MOST_WAITING

    async def drain(self) -> None:
        await asyncio.shield(self._flush())

    async def close(self, run: Run, summary: Summary, flagged: Collection[Key]) -> None:
        """`flagged` names the cases that history must not pool: see `pooling.flagged`."""
        self._closing.set()
        try:
            await self._ticking
            await self._flush()
            if self._database and not self.error:
                with self._guarded():
                    await self._database.execute("BEGIN IMMEDIATE")
                    await self._database.executemany(database.FLAG_CASE, [(self._run, *key) for key in flagged])
                    await self._database.executemany(database.DROP_TRIALS, self._surplus)
                    await self._database.execute(database.ADD_RUN, database.run_row(run.info, run, summary))
                    await self._database.commit()
        finally:
            if self._database:  # Its thread would keep the process alive.
                with self._guarded():
                    await self._database.close()

    async def _tick(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _EVERY_SECONDS)
            await self._flush()

    async def _flush(self) -> None:
        async with self._lock:
            cases = self._cases
            trials = self._trials
            self._cases = []
            self._trials = {}
            self._waiting = 0
            if self.error or not self._database or not (cases or trials):
                return
            with self._guarded():
                texts: dict[str, str] = {}
                trial_rows = [database.trial_row(self._run, *place, trial, texts) for place, trial in trials.items()]
                case_rows = [database.case_row(self._run, case) for case in cases]
                await self._database.execute("BEGIN IMMEDIATE")
                for statement, added in (
                    (database.ADD_TEXT, list(texts.items())),
                    (database.ADD_TRIAL, trial_rows),
                    (database.ADD_CASE, case_rows),
                ):
                    for batch in database.batched(statement, added):
                        await self._database.execute(*batch)
                await self._database.commit()
                for place, trial in trials.items():
                    # A trial that came early may yet be moved or dropped, and its row given to another.
                    long = isinstance(trial.detail, str) and len(trial.detail) > _KEPT_IN_MEMORY
                    if long and place[0] not in self._early and place not in self._trials:
                        trial.detail = functools.partial(self._history.transcript, self._run, *place)
            if self.error:
                with self._guarded():
                    await self._database.rollback()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with as_store_errors(self._history.path):
                yield
        except AesError as error:
            self.met_damage = self.met_damage or isinstance(error, DamagedHistory)
            self.error = self.error or f"{error} This run is not saved in full."
