"""Today's secrets and `redact` patterns, applied to results that were stored before them."""

import contextlib
import functools
import re
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from aes.core.files import shown
from aes.core.result import CaseResult, Key, Run, RunInfo, Trial
from aes.core.text import quick_dumps
from aes.gate.baseline import Baseline, BaselineEntry
from aes.history.baseline import readable_recording
from aes.history.database import FREE_TEXTS, History, StoreError, as_store_errors, connect, each_row, set_column
from aes.redaction.redactor import (
    Redactor,
    hide_items,
    hide_texts,
    hide_transcript,
    texts_of,
)
from aes.redaction.secrets import Secrets
from aes.settings import Settings

T = TypeVar("T")

_SALT_WITHOUT_A_RECORDING = secrets.token_hex(8)


class ResultRedactor:
    """Redacts stored results. A case's values get the placeholders of its replay, so that labels and diffs still agree.

    Each method returns a redacted copy. `known` holds credentials to hide beside those of the environment.
    """

    def __init__(self, settings: Settings, known: Secrets | None = None) -> None:
        known = known or Secrets()
        known.read_environment()
        patterns = [re.compile(pattern) for pattern in settings.redact]
        self._with_salt = functools.partial(Redactor, known, patterns, paths={})
        self._general = self._with_salt(_SALT_WITHOUT_A_RECORDING)
        self._settings = settings
        self._by_case: dict[Key, Redactor] = {}

    def text(self, text: str) -> str:
        """Redact a text that belongs to no case."""
        return self._general.text(text)

    def run(self, run: Run) -> Run:
        """Redact a whole run. A transcript is still fetched only when it is asked for."""
        return Run(self.info(run.info), [self.case(case) for case in run])

    def baseline(self, baseline: Baseline) -> Baseline:
        return replace(baseline, cases={key: self._entry(entry) for key, entry in baseline.cases.items()})

    def info(self, info: RunInfo) -> RunInfo:
        return hide_texts(info, self._general)

    def case(self, case: CaseResult) -> CaseResult:
        def hidden(trial: Trial) -> Trial:
            return replace(self.trial(case.key, trial), detail=lambda: self.transcript(case.key, trial.transcript_json))

        return replace(self._hide(case.key, hide_texts, case), trials=tuple(map(hidden, case.trials)))

    def trial(self, key: Key, trial: Trial) -> Trial:
        """Redact a trial, apart from its transcript."""
        return self._hide(key, hide_texts, trial) if self._general.may_change(texts_of(trial)) else trial

    def transcript(self, key: Key, transcript_json: str) -> str:
        with contextlib.suppress(ValueError):  # Whoever reads a damaged one says so.
            return self._hide(key, hide_transcript, transcript_json)
        return self.text(transcript_json)

    def redactor_of(self, key: Key) -> Redactor:
        """The redactor with the salt of a case's recording."""
        if key not in self._by_case:
            recording = readable_recording(self._settings, key)
            self._by_case[key] = self._with_salt(recording.salt) if recording else self._general
        return self._by_case[key]

    def _entry(self, entry: BaselineEntry) -> BaselineEntry:
        if not (entry.failing or entry.events or entry.accepted):
            return entry
        failing = hide_items(entry.failing, self._general)
        events = hide_items(entry.events, self._general)
        renamed = dict(zip((*entry.failing, *entry.events), (*failing, *events), strict=True))
        times = {renamed.get(item, item): times for item, times in entry.times.items()}
        return replace(entry, failing=failing, events=events, times=times, accepted=self.text(entry.accepted))

    def _hide(self, key: Key, hide: Callable[[T, Redactor], T], value: T) -> T:
        """Redact a value with its case's salt. The recording is read for that only if there is something to hide."""
        return value if hide(value, self._general) == value else hide(value, self.redactor_of(key))


def rewrite_history(history: History, redactor: ResultRedactor) -> int:
    """Redact every run in one transaction, and then rebuild the file. Returns how many runs changed.

    Old text lingers in free pages and in the write-ahead log, also that of runs which were deleted. So the file is
    rebuilt even where no row changed. Raises `StoreError`, also where another program keeps the log from going.
    """
    if not history.path.exists():
        return 0
    with as_store_errors(history.path), contextlib.closing(connect(history.path)) as connection:
        connection.execute("PRAGMA secure_delete = ON")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            changed = set(_rewrite_rows(connection, history, redactor))
            connection.execute(FREE_TEXTS)
        connection.execute("VACUUM")
        is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise StoreError(
            f"{shown(history.path)}: another program is reading the history, so the file still holds its old text. "
            "Close that program, and run: aes redact"
        )
    return len(changed)


def _rewrite_rows(connection: sqlite3.Connection, history: History, redactor: ResultRedactor) -> Iterator[int]:
    """Redact each row, and yield the number of its run if that changed it."""
    tables: list[tuple[str, str, str, type, Callable[[Any], Any]]] = [
        ("runs", "number", "info", RunInfo, redactor.info),
        ("cases", "run", "result", CaseResult, redactor.case),
    ]
    for table, run_column, column, kind, hide in tables:
        for row, run, stored in each_row(connection, table, f"{run_column}, {column}"):
            value: Any = history.parse(kind, stored)
            if (hidden := hide(value)) != value:
                connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (quick_dumps(hidden), row))
                yield run
    for row, run, suite, case_id, number in each_row(connection, "stored_trials", "run, suite, id, number"):
        key = suite, case_id
        stored, transcript = connection.execute(
            "SELECT result, transcript FROM trials WHERE run = ? AND suite = ? AND id = ? AND number = ?",
            (run, *key, number),
        ).fetchone()
        trial = history.parse(Trial, stored)
        if (hidden_trial := redactor.trial(key, trial)) != trial:
            set_column(connection, row, "result", quick_dumps(hidden_trial))
            yield run
        if (hidden_transcript := redactor.transcript(key, transcript)) != transcript:
            set_column(connection, row, "transcript", hidden_transcript)
            yield run
