"""Today's secrets and `redact` patterns, applied to results that were stored before them."""

import contextlib
import functools
import re
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import CaseResult, Key, Run, RunInfo, Trial
from aes.core.text import quick_dumps
from aes.gate.baseline import Baseline, BaselineEntry
from aes.history.database import History, StoreError, as_store_errors, connect
from aes.recording.file import read_recording, recording_path
from aes.recording.repeats import FREE_TEXTS, set_column
from aes.redaction.redactor import (
    Redactor,
    hide_items,
    hide_reason,
    hide_run_info,
    hide_texts,
    hide_transcript,
    texts_of,
)
from aes.redaction.secrets import Secrets
from aes.settings import Settings

T = TypeVar("T")

_SALT_WITHOUT_A_RECORDING = secrets.token_hex(8)
_ROWS_AT_ONCE = 200
_WHOLE_TRIAL = "SELECT result, transcript FROM trials WHERE run = ? AND suite = ? AND id = ? AND number = ?"


class Hiding:
    """A case's values get the placeholders that its replay gives them, so that labels and diffs still agree.

    `known` holds the credentials to hide, and is by default those of the environment.
    """

    def __init__(self, settings: Settings, known: Secrets | None = None) -> None:
        self._settings = settings
        self._secrets = known or Secrets()
        self._secrets.read_environment()
        self._patterns = [re.compile(pattern) for pattern in settings.redact]
        self._general = self._redactor(_SALT_WITHOUT_A_RECORDING)
        self._by_case: dict[Key, Redactor] = {}

    def text(self, text: str) -> str:
        """For a text that belongs to no case."""
        return self._general.text(text)

    def run(self, run: Run) -> Run:
        """A copy. A transcript is still fetched only when it is asked for."""
        return Run(self.info(run.info), [self.case(case) for case in run])

    def baseline(self, baseline: Baseline) -> Baseline:
        return replace(baseline, cases={key: self._entry(entry) for key, entry in baseline.cases.items()})

    def _entry(self, entry: BaselineEntry) -> BaselineEntry:
        if not (entry.failing or entry.events or entry.accepted):
            return entry
        failing = hide_items(entry.failing, self._general)
        events = hide_items(entry.events, self._general)
        renamed = dict(zip((*entry.failing, *entry.events), (*failing, *events), strict=True))
        return replace(
            entry,
            failing=failing,
            events=events,
            times={renamed.get(item, item): times for item, times in entry.times.items()},
            accepted=self.text(entry.accepted),
        )

    def info(self, info: RunInfo) -> RunInfo:
        return hide_run_info(info, self._general)

    def case(self, case: CaseResult) -> CaseResult:
        trials = []
        for trial in case.trials:
            detail = functools.partial(self._fetch_transcript, case.key, trial)
            trials.append(replace(self.trial(case.key, trial), detail=detail))
        return replace(self._hide(case.key, hide_reason, case), trials=tuple(trials))

    def trial(self, key: Key, trial: Trial) -> Trial:
        """All but its transcript."""
        return self._hide(key, hide_texts, trial) if self._general.may_change(texts_of(trial)) else trial

    def transcript(self, key: Key, transcript_json: str) -> str:
        with contextlib.suppress(ValueError):  # Whoever reads a damaged one says so.
            return self._hide(key, hide_transcript, transcript_json)
        return self.text(transcript_json)

    def redactor_of(self, key: Key) -> Redactor:
        if key not in self._by_case:
            recording = None
            with contextlib.suppress(AesError):
                recording = read_recording(recording_path(self._settings.recordings_path, key))
            self._by_case[key] = self._redactor(recording.salt) if recording else self._general
        return self._by_case[key]

    def _fetch_transcript(self, key: Key, trial: Trial) -> str:
        return self.transcript(key, trial.transcript_json)

    def _hide(self, key: Key, hide: Callable[[T, Redactor], T], value: T) -> T:
        """A recording is read, for its salt, only where there is something to hide."""
        return value if hide(value, self._general) == value else hide(value, self.redactor_of(key))

    def _redactor(self, salt: str) -> Redactor:
        return Redactor(self._secrets, self._patterns, salt, {})


def rewrite_history(history: History, hiding: Hiding) -> int:
    """Redact every run in one transaction, and then rebuild the file. Returns how many runs changed.

    Old text lingers in free pages and in the write-ahead log, also that of runs which were deleted. So the file is
    rebuilt even where no row changed. Raises `StoreError`, also where another program keeps the log from going.
    """
    if not history.path.exists():
        return 0
    changed: set[int] = set()
    with as_store_errors(history.path), contextlib.closing(connect(history.path)) as connection:
        connection.execute("PRAGMA secure_delete = ON")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for run, table, column, row, text in _changes(connection, history, hiding):
                storable = text.encode(errors="backslashreplace").decode()
                if table == "trials":
                    set_column(connection, row, column, storable)
                else:
                    connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (storable, row))
                changed.add(run)
            connection.execute(FREE_TEXTS)
        connection.execute("VACUUM")
        is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise StoreError(
            f"{shown(history.path)}: another program is reading the history, so the file still holds its old text. "
            "Close that program, and run: aes redact"
        )
    return len(changed)


def _changes(
    connection: sqlite3.Connection, history: History, hiding: Hiding
) -> Iterator[tuple[int, str, str, int, str]]:
    """For each text that changes: its run, table, column and row, and what it becomes."""
    for row, run, stored in _rows(connection, "runs", "number, info"):
        info = history.parse(RunInfo, stored)
        if (hidden_info := hiding.info(info)) != info:
            yield run, "runs", "info", row, quick_dumps(hidden_info)
    for row, run, stored in _rows(connection, "cases", "run, result"):
        case = history.parse(CaseResult, stored)
        if (hidden_case := hiding.case(case)) != case:
            yield run, "cases", "result", row, quick_dumps(hidden_case)
    for row, run, suite, case_id, number in _rows(connection, "stored_trials", "run, suite, id, number"):
        stored, transcript = connection.execute(_WHOLE_TRIAL, (run, suite, case_id, number)).fetchone()
        trial = history.parse(Trial, stored)
        if (hidden_trial := hiding.trial((suite, case_id), trial)) != trial:
            yield run, "trials", "result", row, quick_dumps(hidden_trial)
        if (hidden_transcript := hiding.transcript((suite, case_id), transcript)) != transcript:
            yield run, "trials", "transcript", row, hidden_transcript


def _rows(connection: sqlite3.Connection, table: str, columns: str) -> Iterator[Any]:
    """In batches, so that memory stays flat and no query is open as rows change."""
    statement = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {_ROWS_AT_ONCE}"
    last = 0
    while batch := connection.execute(statement, (last,)).fetchall():
        yield from batch
        last = batch[-1][0]
