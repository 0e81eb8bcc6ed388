"""The history's SQLite file: reading and writing runs, opening and migrating the file, and naming its faults."""

import contextlib
import functools
import itertools
import json
import sqlite3
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, convert
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import NO_DETAIL, CaseResult, Key, Run, RunInfo, Source, Trial, tally
from aes.core.text import JsonObject, count, dumps, quick_dumps
from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry, behaviour
from aes.gate.summary import Summary, summarise
from aes.recording.repeats import stored_column

T = TypeVar("T")
Statement = tuple[str, Iterable[Any]]
"""SQL, and the values of each of its executions."""

NumberedTrials = dict[tuple[Key, int], Trial]
"""Trials, each by its case and its number in that case."""
NewNames = Mapping[Key, Key]
"""For each case that was renamed, its new name by its old one."""

RESERVED = ("latest", "baseline", "history")
POOLED_RUNS = 30
NUMBER_OF_RUN = "coalesce((SELECT number FROM runs WHERE id = ?), 1 << 62)"
"""SQL for the number of the run with an id. A run that is not stored comes after all that are."""
_ONE_CASE = "run = ? AND suite = ? AND id = ?"
_SEARCHED_RUNS = 100


class StoreError(AesError):
    """The history cannot be used. A run goes on without it."""


class DamagedHistory(StoreError):
    """The file is damaged, and only a new one helps: see `set_aside`."""

    def __init__(self, path: Path, cause: str = "") -> None:
        super().__init__(f"{shown(path)}: the history is damaged{cause}. {_START_AFRESH}")


class History(Struct, eq=False, dict=True, weakref=True):
    """One history file, opened when it is first needed. Every method may raise `StoreError`."""

    path: Path

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        connection = connect(self.path)
        weakref.finalize(self, connection.close)
        return connection

    def close(self) -> None:
        """Close the file. The next query opens it again."""
        if connection := vars(self).pop("_connection", None):
            connection.close()

    def query(self, statement: str, *values: Any) -> list[Any]:
        """Return the rows found. Where there is no history yet there are none, and no file is made."""
        with as_store_errors(self.path):
            exists = "_connection" in vars(self) or self.path.exists()
            return self._connection.execute(statement, values).fetchall() if exists else []

    def parse(self, kind: type[T], text: str, **more: Any) -> T:
        """Return the struct in a JSON column."""
        try:
            return convert(json.loads(text) | more, kind)
        except (ValueError, TypeError):
            raise DamagedHistory(self.path, ": a stored result cannot be read") from None

    def find(self, name: str, *, finished: bool = False, before: str = "") -> int | None:
        """Return the number of the run with this id, or of the newest with this label, or of the latest.

        `finished`, and `before` with the id of a run, narrow what a label or `latest` may mean.
        """
        newest = f"""SELECT number FROM runs WHERE complete >= ? AND number < {NUMBER_OF_RUN} {{}}
            ORDER BY number DESC LIMIT 1"""
        if name == "latest":
            found = self.query(newest.format(""), finished, before)
        else:
            found = self.query("SELECT number FROM runs WHERE id = ?", _storable(name))
            found = found or self.query(newest.format("AND label = ?"), finished, before, _storable(name))
        return int(found[0][0]) if found else None

    def load(self, number: int, *, half_done: bool = False) -> Run:
        """Return a run, whose transcripts are fetched when they are asked for.

        With `half_done`, a case that the run left half done is there too, as skipped, with the trials that ended.
        """
        info = self._only("SELECT info FROM runs WHERE number = ?", number)
        found = self.query("SELECT suite, id, result FROM cases WHERE run = ?", number)
        trials = self._trials("run = ?", number)
        cases = [self.parse(CaseResult, row, trials=trials.pop((suite, case_id), [])) for suite, case_id, row in found]
        cases.sort(key=lambda case: case.position)
        if half_done:
            reason = "the run ended before this case did"
            cases += [CaseResult(*key, Status.SKIPPED, reason=reason, trials=tuple(own)) for key, own in trials.items()]
        return Run(self.parse(RunInfo, info), cases)

    def result_like(self, key: Key, entry: BaselineEntry) -> CaseResult | None:
        """Return a recent result of the case that is as the entry says, if there is one."""
        statement = """SELECT run, result FROM (SELECT number FROM runs ORDER BY number DESC LIMIT ?)
            CROSS JOIN cases ON run = number AND suite = ? AND id = ?
            WHERE behaviour = ? AND takes IS ? AND status = ? AND passes = ? AND fingerprint = ? LIMIT 1"""
        as_saved = (entry.behaviour, entry.takes, entry.status.value, entry.sample.passes, entry.fingerprint)
        for number, result in self.query(statement, _SEARCHED_RUNS, *key, *as_saved):
            return self.parse(CaseResult, result, trials=self._trials(_ONE_CASE, number, *key)[key])
        return None

    def _trials(self, where: str, *values: Any) -> dict[Key, list[Trial]]:
        trials: dict[Key, list[Trial]] = defaultdict(list)
        statement = f"SELECT run, suite, id, number, result FROM trials WHERE {where} ORDER BY id, suite, number"
        for run, suite, case_id, index, result in self.query(statement, *values):
            fetch = functools.partial(self.transcript, run, (suite, case_id), index)
            trials[suite, case_id].append(self.parse(Trial, result, detail=fetch))
        return trials

    def transcript(self, run: int, key: Key, number: int) -> str:
        return self._only(f"SELECT transcript FROM trials WHERE {_ONE_CASE} AND number = ?", run, *key, number)

    def _only(self, statement: str, *values: Any) -> str:
        """Return the one text that a statement finds."""
        if found := self.query(statement, *values):
            return str(found[0][0])
        raise StoreError(f"{shown(self.path)}: the run was deleted while it was being read.")

    def last_fingerprints(self) -> dict[Key, str]:
        """Return, for every case that has ever run, its fingerprint when it last did."""
        found = self.query("SELECT suite, id, fingerprint, max(run) FROM cases GROUP BY suite, id")
        return {(suite, case_id): fingerprint for suite, case_id, fingerprint, _ in found}

    def save(self, run: Run, flagged: Collection[Key] = ()) -> None:
        """Keep a whole run, in place of any with its id. `flagged` names the cases that are not to be pooled."""
        own_row = add_run(run.info, run, summarise(run))
        trials = {(case.key, index): trial for case in run for index, trial in enumerate(case.trials)}

        def statements() -> Iterator[Statement]:
            yield own_row
            ((number,),) = self.query("SELECT number FROM runs WHERE id = ?", _storable(run.info.id))
            inserts = list(insert_results(number, run, trials))  # The transcripts may be in the rows to be deleted.
            yield from [*_delete_results([(number,)]), *inserts, (FLAG_CASE, [(number, *key) for key in flagged])]

        self._write(statements())

    def make_latest(self, run_id: str) -> None:
        """Give a run the number after that of the newest other run. Load it only afterwards."""
        new = "(SELECT max(number) + 1 FROM runs WHERE number > (SELECT number FROM runs WHERE id = ?1))"
        old = "(SELECT number FROM runs WHERE id = ?1)"
        update = f"UPDATE {{0}} SET {{1}} = {new} WHERE {{1}} = {old} AND {new} IS NOT NULL"
        columns = (("cases", "run"), ("stored_trials", "run"), ("runs", "number"))
        self._write((update.format(*column), [(run_id,)]) for column in columns)

    def rename(self, new_names: NewNames) -> None:
        """Give cases their new names in every run, except in one that has a case of that name already."""
        names = [(*old, *new) for old, new in new_names.items()]
        where = """WHERE run IN (SELECT number FROM runs EXCEPT SELECT run FROM cases
            WHERE run IN (SELECT number FROM runs) AND suite = ?3 AND id = ?4) AND suite = ?1 AND id = ?2"""
        updates = (
            "UPDATE OR IGNORE stored_trials SET suite = ?3, id = ?4",
            "UPDATE cases SET suite = ?3, id = ?4, result = json_set(result, '$.suite', ?3, '$.id', ?4)",
        )
        if self.path.exists():
            self._write((f"{update} {where}", names) for update in updates)

    def prune(self, keep: int) -> int:
        """Delete all but the newest runs, the newest of each label and those that are pooled. Returns how many."""
        numbers = self.query(
            """SELECT number FROM runs
            EXCEPT SELECT * FROM (SELECT number FROM runs ORDER BY number DESC LIMIT ?)
            EXCEPT SELECT max(number) FROM runs WHERE label IS NOT NULL AND complete GROUP BY label
            EXCEPT SELECT * FROM (SELECT number FROM runs WHERE pooled AND NOT filtered
                ORDER BY number DESC LIMIT ?)""",
            keep,
            POOLED_RUNS,
        )
        if numbers:
            self._write([("DELETE FROM runs WHERE number = ?", numbers), *_delete_results(numbers), (FREE_TEXTS, [()])])
            self.query("VACUUM")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        return len(numbers)

    def _write(self, statements: Iterable[Statement]) -> None:
        """Execute the statements in one transaction."""
        with as_store_errors(self.path), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement in statements:
                connection.executemany(*statement)


def save_or_warn(path: Path, run: Run, flagged: Collection[Key]) -> str:
    """Keep a whole run, in a new history if this one is damaged. Returns what the user must be told, if anything."""
    try:
        with contextlib.suppress(DamagedHistory), contextlib.closing(History(path)) as history:
            history.save(run, flagged)
            return ""
        for trial in (trial for case in run for trial in case.trials):
            try:
                trial.detail = trial.transcript_json  # A long one may by now be only in the damaged file.
            except StoreError:
                trial.detail = NO_DETAIL
        notice = set_aside(path)
        History(path).save(run, flagged)
    except StoreError as error:
        return f"{error} This run is not saved."
    return notice


def prune_or_set_aside(path: Path, keep: int) -> str:
    """Delete old runs, or set a damaged history aside, and return the message. Damage must not fail every later job."""
    try:
        with contextlib.closing(History(path)) as history:
            return f"Deleted {count(history.prune(keep), 'run')}."
    except DamagedHistory:
        return set_aside(path)


# Results as rows

_ROWS_AT_ONCE = 250
ADD_TEXT = "INSERT OR IGNORE INTO texts VALUES (?, ?)"
FREE_TEXTS = """WITH used (digest) AS (
        SELECT result FROM stored_trials WHERE result GLOB '#*'
        UNION SELECT transcript FROM stored_trials WHERE transcript GLOB '#*')
    DELETE FROM texts WHERE digest NOT IN (
        SELECT digest FROM used
        UNION SELECT value FROM used JOIN texts AS layout USING (digest), json_each(layout.text) WHERE key % 2)"""
FLAG_CASE = "UPDATE cases SET flagged = 1 WHERE run = ? AND suite = ? AND id = ?"


def add_run(info: RunInfo, cases: Sequence[CaseResult] = (), summary: Summary | None = None) -> Statement:
    """Return the statement that writes a run's own row. One with the same id is replaced, and keeps its number.

    Without a summary, the row is that of a run which has only begun.
    """
    row = {
        "id": _storable(info.id),
        "label": info.label and _storable(info.label),
        "source": info.source.value,
        "started": info.started,
        "seconds": info.seconds,
        "complete": info.complete,
        "filtered": info.filtered,
        "shard": info.shard and "{}/{}".format(*info.shard),
        "git_commit": info.commit,
        "git_branch": info.branch and _storable(info.branch),
        "pooled": False,
        "info": _storable(dumps(info)),
    }
    if summary:
        row |= _figure_columns(info, cases, summary)
    statement = f"""INSERT OR REPLACE INTO runs (number, {", ".join(row)})
        VALUES ((SELECT number FROM runs WHERE id = :id), :{", :".join(row)})"""
    return statement, [row]


def _figure_columns(info: RunInfo, cases: Sequence[CaseResult], summary: Summary) -> JsonObject:
    trials = [trial for case in cases for trial in case.trials]
    # A shard is pooled once it is merged. A mode that skips checks gives another pass rate.
    comparable = info.complete and not info.shard and not str(info.settings.get("mode")).startswith("dev")
    return {
        "pooled": comparable and any(trial.source is not Source.REPLAY and trial.counted for trial in trials),
        "models": _storable(dumps(sorted({model for trial in trials for model in trial.models}))),
        "cases": summary.total - summary.skipped,
        "passed": summary.passed,
        "pass_rate": summary.pass_rate,
        "input_tokens": summary.usage.input_tokens,
        "output_tokens": summary.usage.output_tokens,
        "cost": summary.usage.cost,
        "latency": summary.mean_seconds,
        "summary": _storable(dumps(summary)),
    }


def insert_results(run: int, cases: Iterable[CaseResult], trials: NumberedTrials) -> Iterator[Statement]:
    """Yield the statements that add these results to the run with that number.

    Each has many rows. With `executemany` alone, a busy run would let the writer's thread do one row at a time.
    """
    texts: dict[str, str] = {}
    trial_rows = [_trial_row(run, *place, trial, texts) for place, trial in trials.items()]
    case_rows = [_case_row(run, case) for case in cases]
    for statement, rows in (
        (ADD_TEXT, list(texts.items())),
        ("INSERT OR REPLACE INTO stored_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", trial_rows),
        ("INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?)", case_rows),
    ):
        values = statement.partition(" VALUES ")[2]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = rows[start : start + _ROWS_AT_ONCE]
            yield statement + f", {values}" * (len(batch) - 1), [list(itertools.chain.from_iterable(batch))]


def _delete_results(runs: Sequence[tuple[int]]) -> list[Statement]:
    return [(f"DELETE FROM {table} WHERE run = ?", runs) for table in ("cases", "stored_trials")]


def _case_row(run: int, case: CaseResult) -> tuple[Any, ...]:
    counts = tally(case.trials)
    live = tally([trial for trial in case.trials if trial.source is not Source.REPLAY])
    return (
        run,
        *case.key,
        str(case.status),
        case.score,
        counts.passes,
        counts.trials,
        live.passes,
        live.trials,
        case.fingerprint,
        case.takes,
        behaviour(case),
        quick_dumps(replace(case, trials=())),
    )


def _trial_row(run: int, key: Key, number: int, trial: Trial, texts: dict[str, str]) -> tuple[Any, ...]:
    return (
        run,
        *key,
        number,
        str(trial.status),
        str(trial.source),
        trial.score,
        trial.seconds,
        trial.usage.input_tokens,
        trial.usage.output_tokens,
        trial.usage.cost,
        stored_column(quick_dumps(replace(trial, detail=NO_DETAIL)), texts),
        stored_column(_storable(trial.transcript_json), texts),
    )


def each_row(connection: sqlite3.Connection, table: str, columns: str) -> Iterator[Any]:
    """Yield each row's id and columns, in batches, so that memory stays flat and no query is open as rows change."""
    statement = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 200"
    last = 0
    while batch := connection.execute(statement, (last,)).fetchall():
        yield from batch
        last = batch[-1][0]


def set_column(connection: sqlite3.Connection, row: int, column: str, json_text: str) -> None:
    """Replace a trial's `result` or `transcript`. Its old texts stay until `FREE_TEXTS`."""
    texts: dict[str, str] = {}
    stored = stored_column(_storable(json_text), texts)
    connection.execute(f"UPDATE stored_trials SET {column} = ? WHERE rowid = ?", (stored, row))
    connection.executemany(ADD_TEXT, texts.items())


def _storable(text: str) -> str:
    """Return the text with any half of a surrogate pair as its escape: UTF-8 cannot hold it, but JSON can spell it."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


# Opening the file

LOCK_TIMEOUT = 10.0
"""The seconds for which a connection waits for another's lock."""
SYNCHRONOUS = "PRAGMA synchronous = NORMAL"
"""Each connection must ask for this itself."""
_APPLICATION = int.from_bytes(b"aes1")
_FIRST_TABLES = """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, label TEXT, source TEXT NOT NULL,
        started TEXT NOT NULL, seconds REAL NOT NULL, complete INTEGER NOT NULL, filtered INTEGER NOT NULL,
        shard TEXT, git_commit TEXT, git_branch TEXT, pooled INTEGER NOT NULL, models TEXT, cases INTEGER,
        passed INTEGER, pass_rate REAL, input_tokens INTEGER, output_tokens INTEGER, cost REAL, latency REAL,
        info TEXT NOT NULL, summary TEXT
    );
    CREATE INDEX runs_by_label ON runs (label);
    CREATE INDEX runs_pooled ON runs (number, started) WHERE pooled;
    CREATE TABLE cases (
        run INTEGER NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, status TEXT NOT NULL, score REAL,
        passes INTEGER NOT NULL, trials INTEGER NOT NULL, live_passes INTEGER NOT NULL, live_trials INTEGER NOT NULL,
        fingerprint TEXT NOT NULL, takes TEXT, behaviour TEXT NOT NULL, flagged INTEGER NOT NULL DEFAULT 0,
        result TEXT NOT NULL, PRIMARY KEY (run, id, suite)
    );
    CREATE TABLE trials (
        run INTEGER NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, number INTEGER NOT NULL,
        status TEXT NOT NULL, source TEXT NOT NULL, score REAL, seconds REAL, input_tokens INTEGER,
        output_tokens INTEGER, cost REAL, result TEXT NOT NULL, transcript TEXT NOT NULL,
        PRIMARY KEY (run, id, suite, number)
    )
"""
_JOINED = """CASE WHEN stored.{0} NOT GLOB '#*' THEN stored.{0} ELSE (
    SELECT group_concat(
        CASE WHEN piece.key % 2 THEN (SELECT text FROM texts WHERE digest = piece.value) ELSE piece.value END, '')
    FROM texts AS layout, json_each(layout.text) AS piece WHERE layout.digest = stored.{0}) END AS {0}"""
_MIGRATIONS = (
    _FIRST_TABLES.split(";"),
    (
        "PRAGMA legacy_alter_table = ON",  # Otherwise SQLite would point users' own views at the renamed table.
        "ALTER TABLE trials RENAME TO stored_trials",
        "CREATE TABLE texts (digest TEXT NOT NULL PRIMARY KEY, text TEXT NOT NULL)",
        f"""CREATE VIEW trials AS SELECT run, suite, id, number, status, source, score, seconds, input_tokens,
        output_tokens, cost, {_JOINED.format("result")}, {_JOINED.format("transcript")} FROM stored_trials AS stored""",
        """CREATE TRIGGER trials_deleted INSTEAD OF DELETE ON trials BEGIN
        DELETE FROM stored_trials WHERE run = old.run AND suite = old.suite AND id = old.id AND number = old.number;
    END""",
        "PRAGMA legacy_alter_table = OFF",
    ),
)
"""The statements of each version. Append only: `PRAGMA user_version` is the number applied."""


def connect(path: Path) -> sqlite3.Connection:
    """Open the history, making or migrating it as needed. Call this inside `as_store_errors`."""
    _make_folder(path)
    connection = sqlite3.connect(path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        version = _version(connection, path)
        if version < len(_MIGRATIONS):
            _migrate_if_writable(connection, path, version)
        connection.execute(SYNCHRONOUS)
    except BaseException:
        connection.close()
        raise
    return connection


def _make_folder(path: Path) -> None:
    """Make a place for a new history that git ignores."""
    folder = path.parent
    is_own = folder.name == ".aes"  # Any other may come to hold files that are to be committed.
    if not (path if is_own else folder).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n" if is_own else f"/.gitignore\n/{path.name}*\n", "utf-8")


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version, application, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise StoreError(f"{shown(path)} is a database, but not a history of aes. Move it, or set another `database`.")
    if version > len(_MIGRATIONS):
        raise StoreError(f"{shown(path)} was written by a newer aes (schema {version}). Upgrade aes.")
    return int(version)


def _migrate_if_writable(connection: sqlite3.Connection, path: Path, version: int) -> None:
    """Apply all that the file lacks, in one transaction. A read-only history of an earlier version is left as it is."""
    try:
        _use_write_ahead_log(connection)
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            applied = _version(connection, path)  # Another process may have been quicker.
            for statement in itertools.chain(*_MIGRATIONS[applied:]):
                connection.execute(statement)
            for column in ("result", "transcript") if applied == 1 else ():  # Version 1 stored each trial whole.
                for row, json_text in each_row(connection, "stored_trials", column):
                    if isinstance(json_text, str):
                        set_column(connection, row, column, json_text)
            connection.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")
            connection.execute(f"PRAGMA application_id = {_APPLICATION}")
    except sqlite3.OperationalError as error:
        if version and _error_code(error) == sqlite3.SQLITE_READONLY:
            return
        raise
    if version:
        with contextlib.suppress(sqlite3.OperationalError):  # Without this, later runs fill the space that was freed.
            connection.execute("VACUUM")


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:  # This pragma does not wait for a lock by itself.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


# What may be wrong with the file

_START_AFRESH = "Move it away, and the next run starts a new history. Recordings and the baseline are not in it."
_PERMISSIONS = "Check the permissions of the file and its folder, or set AES_DATABASE to another path."
_ADVICE = {
    sqlite3.SQLITE_FULL: "the disk is full. Free some space.",
    sqlite3.SQLITE_IOERR: "the disk failed or is full. Free some space, or set AES_DATABASE to a path on another disk.",
    sqlite3.SQLITE_READONLY: f"the history is read-only. {_PERMISSIONS}",
    sqlite3.SQLITE_CANTOPEN: f"the history cannot be opened. {_PERMISSIONS}",
    sqlite3.SQLITE_BUSY: "the history is locked by another program. Close that, or end its transaction.",
}
_SIGNS_OF_DAMAGE = (
    "no such table",
    "no such column",
    "has no column",
    "columns but",
    "Could not decode",
    "malformed JSON",
)


@contextlib.contextmanager
def as_store_errors(path: Path) -> Iterator[None]:
    """Turn what SQLite and the disk raise into a `StoreError` that says what to do."""
    try:
        yield
    except sqlite3.Error as error:
        code = _error_code(error)
        if code == sqlite3.SQLITE_NOTADB:
            raise DamagedHistory(path, ", or is not a database") from None
        if code == sqlite3.SQLITE_CORRUPT or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            raise DamagedHistory(path) from None
        advice = _ADVICE.get(code, f"cannot use the history: {error}. {_START_AFRESH}")
        raise StoreError(f"{shown(path)}: {advice}") from None
    except (UnicodeError, OverflowError) as error:
        raise StoreError(f"{shown(path)}: the history cannot hold a name or a number: {error}. Change it.") from None
    except OSError as error:
        raise StoreError(f"{shown(path)}: cannot use the history: {error.strerror}. {_PERMISSIONS}") from None


def _error_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary code.


def set_aside(path: Path) -> str:
    """Rename a damaged history, so that a new one can start, and say so in words for the user.

    Nothing is deleted. Raises `StoreError` if the file cannot be moved, or may be another file named by mistake.
    """
    if path.parent.name != ".aes" and path.suffix not in (".sqlite", ".sqlite3", ".db"):
        raise DamagedHistory(path, ", or is not a database")
    kept = path.with_name(f"{path.name}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
    with as_store_errors(path):
        # The log goes with its file: SQLite would apply it to the new one.
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    return f"{shown(path)} was damaged. It is kept as {kept.name}, and the history starts anew."
