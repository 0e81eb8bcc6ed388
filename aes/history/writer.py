"""Saving a run to the history while it goes on."""

import asyncio
import functools
import threading
from collections.abc import Collection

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
    """Batches rows, and writes them in the background. After a failure nothing more is written, and the run goes on.

    It has an event loop and a thread of its own, since the run's loop stands still while a plain `def` agent runs.
    """

    def __init__(self, history: History, info: RunInfo) -> None:
        """Store the run as unfinished, and start writing. `close` must follow."""
        self._history = history
        self._error: Exception | None = None
        self._run = 0
        self._cases: list[CaseResult] = []
        self._trials: NumberedTrials = {}
        self._early: set[Key] = set()
        """The cases of which a trial came first. They may not have kept it."""
        self._last: list[Statement] = []
        """What `close` adds to the last batch."""
        self._waiting = 0
        self._lock = threading.Lock()
        self._is_due = threading.Event()
        self._has_begun = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(info,), name="aes-history", daemon=True)
        self._thread.start()
        self._has_begun.wait()

    def add_trial(self, key: Key, number: int, trial: Trial) -> None:
        """Queue a trial whose case has not ended yet."""
        with self._lock:
            self._early.add(key)
            self._trials[key, number] = trial

    async def add_case(self, case: CaseResult) -> None:
        """Queue a case with its trials. This waits while too much is queued."""
        with self._lock:
            self._cases.append(case)
            for number, trial in enumerate(case.trials):
                self._trials[case.key, number] = trial
                self._waiting += len(trial.transcript_json)
        while self._waiting > _MOST_WAITING and not self._error:
            self._is_due.set()
            await asyncio.sleep(0.001)

    def close(self, run: Run, summary: Summary, flagged: Collection[Key]) -> str:
        """Write what is left, and the run's own row. Return what the user must be told, if anything.

        `flagged` names the cases that are not to be pooled.
        """
        self._last = [
            (database.FLAG_CASE, [(self._run, *key) for key in flagged]),
            (_DROP_TRIALS, [(self._run, *case.key, len(case.trials)) for case in run if case.key in self._early]),
            database.add_run(run.info, run, summary),
        ]
        self._is_due.set()
        self._thread.join()
        if isinstance(self._error, DamagedHistory):
            return database.save_or_warn(self._history.path, run, flagged)
        if self._error and not isinstance(self._error, AesError):
            raise self._error
        return f"{self._error} This run is not saved in full." if self._error else ""

    def _serve(self, info: RunInfo) -> None:
        try:
            with as_store_errors(self._history.path):
                database.connect(self._history.path).close()  # This makes or migrates the file.
                asyncio.run(self._write_until_closed(info))
        except Exception as error:
            self._error = error
        self._has_begun.set()

    async def _write_until_closed(self, info: RunInfo) -> None:
        async with aiosqlite.connect(
            self._history.path,
            timeout=database.LOCK_TIMEOUT,
            isolation_level=None,
            cached_statements=_PREPARED_STATEMENTS,
        ) as connection:
            await connection.execute(database.SYNCHRONOUS)
            await connection.executemany(*database.add_run(replace(info, complete=False)))
            ((self._run,),) = await connection.execute_fetchall("SELECT number FROM runs WHERE id = ?", (info.id,))
            self._has_begun.set()
            while not self._last:
                self._is_due.wait(_EVERY_SECONDS)
                self._is_due.clear()
                await self._write_batch(connection)
            await self._write_batch(connection, *self._last)

    async def _write_batch(self, connection: aiosqlite.Connection, *more: Statement) -> None:
        """Write what is queued in one transaction, and then free the long transcripts of the cases that have ended."""
        with self._lock:
            cases, self._cases = self._cases, []
            trials, self._trials = self._trials, {}
            self._waiting = 0
        # The rows are built first, so that the file is not locked meanwhile.
        if statements := [*database.insert_results(self._run, cases, trials), *more]:
            await connection.execute("BEGIN IMMEDIATE")
            for statement in statements:
                await connection.executemany(*statement)
            await connection.commit()
        for case in cases:
            for number, trial in enumerate(case.trials):
                if isinstance(trial.detail, str) and len(trial.detail) > _KEPT_IN_MEMORY:
                    trial.detail = functools.partial(self._history.transcript, self._run, case.key, number)
