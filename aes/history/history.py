"""Reading runs from the history, saving a finished one, and deleting old ones."""

import contextlib
import functools
import json
import sqlite3
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from msgspec import convert

from aes.core.files import shown
from aes.core.result import NO_DETAIL, CaseResult, Key, Run, RunInfo, Trial
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.pooling import POOLED_RUNS
from aes.gate.summary import summarise
from aes.history import rows
from aes.history.schema import DamagedHistory, StoreError, connect, set_aside, translated
from aes.history.texts import ADD_TEXT, FREE_TEXTS, Texts

T = TypeVar("T")

RESERVED = ("latest", "baseline", "history")
NEWEST = 2**62
"""A bound above every run's number."""
_ONE_CASE = "run = ? AND suite = ? AND id = ?"


class History:
    """One history file, opened when it is first needed. Every method may raise `StoreError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        connection = connect(self.path)
        weakref.finalize(self, connection.close)
        return connection

    def query(self, statement: str, *values: Any) -> list[Any]:
        """The rows found. Where there is no history yet there are none, and none is made."""
        with translated(self.path):
            if "_connection" not in vars(self) and not self.path.exists():
                return []
            return self._connection.execute(statement, values).fetchall()

    def parse(self, kind: type[T], text: str, **more: Any) -> T:
        """The struct in a JSON column."""
        try:
            return convert(json.loads(text) | more, kind)
        except (ValueError, TypeError):
            raise DamagedHistory(self.path, ": a stored result cannot be read") from None

    def find(self, name: str, *, finished: bool = False, before: int = NEWEST) -> int | None:
        """The number of the run with this id, or of the newest with this label, or of the latest.

        `finished` and `before` narrow what a label or `latest` may mean.
        """
        newest = "SELECT number FROM runs WHERE complete >= ? AND number < ? {} ORDER BY number DESC LIMIT 1"
        if name == "latest":
            found = self.query(newest.format(""), finished, before)
        else:
            name = name.encode(errors="backslashreplace").decode()
            found = self.query("SELECT number FROM runs WHERE id = ?", name)
            found = found or self.query(newest.format("AND label = ?"), finished, before, name)
        return int(found[0][0]) if found else None

    def load(self, number: int, *, half_done: bool = False) -> Run:
        """A run, whose transcripts are fetched when they are asked for.

        With `half_done`, a case that the run left half done is there too, as skipped, with the trials that ended.
        """
        info = self._only("SELECT info FROM runs WHERE number = ?", number)
        found = self.query("SELECT suite, id, result FROM cases WHERE run = ?", number)
        trials = self._trials("run = ?", number)
        cases = [self._case(result, trials.pop((suite, case_id), [])) for suite, case_id, result in found]
        cases.sort(key=lambda case: case.position)
        if half_done:
            reason = "the run ended before this case did"
            for key, ended in trials.items():
                cases.append(CaseResult(*key, Status.SKIPPED, reason=reason, trials=tuple(ended)))
        return Run(self.parse(RunInfo, info), cases)

    def newest_first(self) -> Iterator[Run]:
        """Every run, each loaded as it is reached."""
        for (number,) in self.query("SELECT number FROM runs ORDER BY number DESC"):
            yield self.load(number)

    def load_case(self, number: int, key: Key) -> CaseResult:
        result = self._only(f"SELECT result FROM cases WHERE {_ONE_CASE}", number, *key)
        return self._case(result, self._trials(_ONE_CASE, number, *key)[key])

    def _only(self, statement: str, *values: Any) -> str:
        """The one text that a statement finds."""
        found = self.query(statement, *values)
        if not found:
            raise StoreError(f"{shown(self.path)}: the run was deleted while it was being read.")
        return str(found[0][0])

    def _case(self, result: str, trials: list[Trial]) -> CaseResult:
        return self.parse(CaseResult, result, trials=trials)

    def _trials(self, where: str, *values: Any) -> dict[Key, list[Trial]]:
        trials: dict[Key, list[Trial]] = defaultdict(list)
        statement = f"SELECT run, suite, id, number, result FROM trials WHERE {where} ORDER BY id, suite, number"
        for run, suite, case_id, index, result in self.query(statement, *values):
            trial = self.parse(Trial, result)
            trial.detail = functools.partial(self.transcript, run, (suite, case_id), index)
            trials[suite, case_id].append(trial)
        return trials

    def transcript(self, run: int, key: Key, number: int) -> str:
        return self._only(f"SELECT transcript FROM trials WHERE {_ONE_CASE} AND number = ?", run, *key, number)

    def save(self, run: Run, flagged: Collection[Key] = ()) -> None:
        """Keep a whole run, in place of any with its id."""
        row = rows.run_row(run.info, run, summarise(run))
        with translated(self.path), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(rows.ADD_RUN, row)
            ((number,),) = connection.execute("SELECT number FROM runs WHERE id = ?", (row["id"],))
            texts = Texts()
            trials = [
                rows.trial_row(number, case.key, index, trial, texts)
                for case in run
                for index, trial in enumerate(case.trials)
            ]
            for table in ("cases", "stored_trials"):
                connection.execute(f"DELETE FROM {table} WHERE run = ?", (number,))
            connection.executemany(rows.ADD_CASE, (rows.case_row(number, case) for case in run))
            connection.executemany(ADD_TEXT, texts.rows)
            connection.executemany(rows.ADD_TRIAL, trials)
            connection.executemany(rows.FLAG_CASE, ((number, *key) for key in flagged))

    def last_fingerprints(self) -> dict[Key, str]:
        """For every case that has ever run, its fingerprint when it last did."""
        found = self.query("SELECT suite, id, fingerprint, max(run) FROM cases GROUP BY suite, id")
        return {(suite, case_id): fingerprint for suite, case_id, fingerprint, _ in found}

    def rename(self, new_names: Mapping[Key, Key]) -> None:
        """Give cases their new names in every run, but for one that has a case of that name already."""
        if not self.path.exists():
            return
        names = [(*old, *new) for old, new in new_names.items()]
        where = """WHERE run IN (SELECT number FROM runs EXCEPT SELECT run FROM cases
            WHERE run IN (SELECT number FROM runs) AND suite = ?3 AND id = ?4) AND suite = ?1 AND id = ?2"""
        result = "result = json_set(result, '$.suite', ?3, '$.id', ?4)"
        with translated(self.path), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany(f"UPDATE OR IGNORE stored_trials SET suite = ?3, id = ?4 {where}", names)
            connection.executemany(f"UPDATE cases SET suite = ?3, id = ?4, {result} {where}", names)

    def prune(self, keep: int) -> int:
        """Delete all but the newest runs, the newest of each label and those that `history` pools. Says how many."""
        doomed = self.query(
            """SELECT number FROM runs
            EXCEPT SELECT * FROM (SELECT number FROM runs ORDER BY number DESC LIMIT ?)
            EXCEPT SELECT max(number) FROM runs WHERE label IS NOT NULL AND complete GROUP BY label
            EXCEPT SELECT * FROM (SELECT number FROM runs WHERE pooled AND NOT filtered
                ORDER BY number DESC LIMIT ?)""",
            keep,
            POOLED_RUNS,
        )
        if doomed:
            with translated(self.path), self._connection as connection:
                connection.execute("BEGIN IMMEDIATE")
                for table, column in (("runs", "number"), ("cases", "run"), ("stored_trials", "run")):
                    connection.executemany(f"DELETE FROM {table} WHERE {column} = ?", doomed)
                connection.execute(FREE_TEXTS)
            self.query("VACUUM")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        return len(doomed)

    def close(self) -> None:
        """Let go of the file. The next query opens it again."""
        if connection := vars(self).pop("_connection", None):
            connection.close()


def save_or_warn(path: Path, run: Run, flagged: Collection[Key]) -> str:
    """Keep a whole run, in a new history if this one is damaged. Returns what the user must be told, if anything."""
    try:
        with contextlib.closing(History(path)) as history:
            history.save(run, flagged)
    except DamagedHistory:
        return start_anew(path, run, flagged)
    except StoreError as error:
        return f"{error} This run is not saved."
    return ""


def start_anew(path: Path, run: Run, flagged: Collection[Key]) -> str:
    """Set a damaged history aside, and make this run the first of a new one. Returns what the user must be told."""
    for case in run:
        for trial in case.trials:
            try:
                trial.detail = trial.transcript_json  # A long one is by now only in the damaged file.
            except StoreError:
                trial.detail = NO_DETAIL
    try:
        notice = set_aside(path)
        History(path).save(run, flagged)
    except StoreError as error:
        return f"{error} This run is not saved."
    return notice


def prune_or_heal(path: Path, keep: int) -> str:
    """What `aes history --prune` does and says. A nightly job runs it, so damage must not fail it for ever."""
    try:
        with contextlib.closing(History(path)) as history:
            return f"Deleted {count(history.prune(keep), 'run')}."
    except DamagedHistory:
        return set_aside(path)
