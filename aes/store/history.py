"""Reading the history, and saving a finished run to it."""

import functools
import json
import os
import sqlite3
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from aes.data.result import CaseResult, Key, Run, RunInfo, Trial
from aes.data.text import build
from aes.diff.baseline import from_run
from aes.diff.gate import compare, without_confirmation
from aes.errors import AesError
from aes.store import rows
from aes.store.schema import connect, translated


class History:
    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        return connect(self.path)

    def query(self, statement: str, *values: Any) -> list[Any]:
        with translated(self.path):
            return self._connection.execute(statement, values).fetchall()

    def find(self, name: str) -> int | None:
        """The number of the run with this id, or of the newest with this label, or of the latest."""
        if name == "latest":
            found = self.query("SELECT max(number) FROM runs")
        else:
            found = self.query("SELECT number FROM runs WHERE id = ?", name)
            found = found or self.query("SELECT max(number) FROM runs WHERE label = ?", name)
        number: int | None = found[0][0]
        return number

    def load(self, number: int) -> Run:
        """A run, whose transcripts are fetched when they are asked for."""
        trials: dict[Key, list[Trial]] = defaultdict(list)
        statement = "SELECT suite, id, number, result FROM trials WHERE run = ? ORDER BY suite, id, number"
        for suite, case_id, index, result in self.query(statement, number):
            trial = build(Trial, json.loads(result))
            trial.detail = functools.partial(self.transcript, number, (suite, case_id), index)
            trials[suite, case_id].append(trial)
        found = (
            build(CaseResult, json.loads(r)) for (r,) in self.query("SELECT result FROM cases WHERE run = ?", number)
        )
        cases = sorted((replace(case, trials=tuple(trials[case.key])) for case in found), key=lambda c: c.position)
        ((info,),) = self.query("SELECT info FROM runs WHERE number = ?", number)
        return Run(build(RunInfo, json.loads(info)), cases)

    def transcript(self, run: int, key: Key, number: int) -> str:
        statement = "SELECT transcript FROM trials WHERE run = ? AND suite = ? AND id = ? AND number = ?"
        text: str = self.query(statement, run, *key, number)[0][0]
        return text

    def save(self, run: Run) -> None:
        with translated(self.path), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(rows.ADD_RUN, rows.run_row(run.info, run))
            ((number,),) = connection.execute("SELECT number FROM runs WHERE id = ?", (run.info.id,))
            trials = [rows.trial_row(number, c.key, at, trial) for c in run for at, trial in enumerate(c.trials)]
            for table in ("cases", "trials"):
                connection.execute(f"DELETE FROM {table} WHERE run = ?", (number,))
            connection.executemany(rows.ADD_CASE, (rows.case_row(number, case) for case in run))
            connection.executemany(rows.ADD_TRIAL, trials)


class ResultStore:
    """The history, for programs. Its methods are not coroutines, and work inside an event loop too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._history = History(Path(path))

    def save(self, run_id: str, results: Run) -> None:
        """Keep the results under this id, in place of any that it had."""
        self._history.save(Run(replace(results.info, id=run_id), results))

    def regressions(self, run_id: str, baseline_run_id: str) -> list[str]:
        """The ids of the cases that are worse in one run than in the other."""
        diff = compare(from_run(self._load(baseline_run_id)), without_confirmation(self._load(run_id)))
        return [change.key[1] for change in diff.regressions]

    def _load(self, run_id: str) -> Run:
        if (number := self._history.find(run_id)) is None:
            raise AesError(f'{self._history.path} has no run "{run_id}". Save it first.')
        return self._history.load(number)
