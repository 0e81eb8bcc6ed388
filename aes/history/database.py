"""Opening the history database, bringing it up to date, and naming what is wrong with it."""

import contextlib
import functools
import itertools
import json
import sqlite3
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import convert
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import NO_DETAIL, CaseResult, Key, Run, RunInfo, Source, Trial, tally
from aes.core.text import count, dumps, quick_dumps
from aes.core.verdict import Status
from aes.gate.baseline import behaviour
from aes.gate.summary import Summary, summarise
from aes.recording.repeats import stored_column

if TYPE_CHECKING:
    import aiosqlite

_APPLICATION = int.from_bytes(b"aes1")
_PATIENCE = 10.0
"""The seconds for which a connection waits for another's lock."""
_STATEMENTS = 10
"""How many the writer keeps prepared. Each size of a batch of rows is another, and a large one."""
_SYNCHRONOUS = "PRAGMA synchronous = NORMAL"
"""Each connection must ask for this itself."""
_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_START_AFRESH = "Move it away, and the next run starts a new history. Recordings and the baseline are not in it."
_PERMISSIONS = "Check the permissions of the file and its folder, or set AES_DATABASE to another path."
_TROUBLES = {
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


class StoreError(AesError):
    """The history cannot be used. A run goes on without it."""


class DamagedHistory(StoreError):
    """Only a new file mends this: see `set_aside`."""

    def __init__(self, path: Path, cause: str = "") -> None:
        super().__init__(f"{shown(path)}: the history is damaged{cause}. {_START_AFRESH}")


@contextlib.contextmanager
def as_store_errors(path: Path) -> Iterator[None]:
    """Turn what SQLite and the disk raise into a `StoreError` that says what to do."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary code.
        if code == sqlite3.SQLITE_NOTADB:
            raise DamagedHistory(path, ", or is not a database") from None
        if code == sqlite3.SQLITE_CORRUPT or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            raise DamagedHistory(path) from None
        trouble = _TROUBLES.get(code, f"cannot use the history: {error}. {_START_AFRESH}")
        raise StoreError(f"{shown(path)}: {trouble}") from None
    except (UnicodeError, OverflowError) as error:
        raise StoreError(f"{shown(path)}: the history cannot hold a name or a number: {error}. Change it.") from None
    except OSError as error:
        raise StoreError(f"{shown(path)}: cannot use the history: {error.strerror}. {_PERMISSIONS}") from None


def set_aside(path: Path) -> str:
    """Rename a damaged history, so that a new one can start, and say so in words for the user.

    Nothing is deleted. Raises `StoreError` if the file cannot be moved, or may be another file named by mistake.
    """
    if path.parent.name != ".aes" and path.suffix not in _DATABASE_SUFFIXES:
        raise DamagedHistory(path, ", or is not a database")
    kept = path.with_name(f"{path.name}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
    with as_store_errors(path):
        # The log goes with its file: SQLite would apply it to the new one.
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    return f"{shown(path)} was damaged. It is kept as {kept.name}, and the history starts anew."


def connect(path: Path) -> sqlite3.Connection:
    """Open the history, making or migrating it as needed. Call this inside `as_store_errors`."""
    _make_folder(path)
    connection = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        version = _version(connection, path)
        if version < len(MIGRATIONS):
            _migrate_if_writable(connection, path, version)
        connection.execute(_SYNCHRONOUS)
    except BaseException:
        connection.close()
        raise
    return connection


def _make_folder(path: Path) -> None:
    """Make a place for a new history that git ignores."""
    folder = path.parent
    if folder.name == ".aes" and not path.exists():
        ignored = "*\n"
    elif not folder.exists():  # It may come to hold files that are to be committed.
        ignored = f"/.gitignore\n/{path.name}*\n"
    else:
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text(ignored, "utf-8")


async def connect_async(path: Path) -> "aiosqlite.Connection":
    """As `connect`, for a writer on the event loop. The caller must close it, which ends its thread."""
    import asyncio

    import aiosqlite

    await asyncio.to_thread(lambda: connect(path).close())  # This makes the file, or brings it up to date.
    connection = await aiosqlite.connect(path, timeout=_PATIENCE, isolation_level=None, cached_statements=_STATEMENTS)
    try:
        await connection.execute(_SYNCHRONOUS)
    except BaseException:
        await connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version, application, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise StoreError(f"{shown(path)} is a database, but not a history of aes. Move it, or set another `database`.")
    if version > len(MIGRATIONS):
        raise StoreError(f"{shown(path)} was written by a newer aes (schema {version}). Upgrade aes.")
    return int(version)


def _migrate_if_writable(connection: sqlite3.Connection, path: Path, version: int) -> None:
    """A read-only history of an earlier version is read as it is."""
    try:
        _migrate(connection, path)
    except sqlite3.OperationalError as error:
        if not version or getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_READONLY:
            raise
        return
    if version:
        with contextlib.suppress(sqlite3.OperationalError):  # Without this, later runs fill the space that was freed.
            connection.execute("VACUUM")


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # This pragma does not wait for a lock by itself.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[_version(connection, path) :]:
            migration(connection)
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        connection.execute(f"PRAGMA application_id = {_APPLICATION}")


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
_TEXTS = (
    "ALTER TABLE trials RENAME TO stored_trials",
    "CREATE TABLE texts (digest TEXT NOT NULL PRIMARY KEY, text TEXT NOT NULL)",
    f"""CREATE VIEW trials AS SELECT run, suite, id, number, status, source, score, seconds, input_tokens,
        output_tokens, cost, {_JOINED.format("result")}, {_JOINED.format("transcript")} FROM stored_trials AS stored""",
    """CREATE TRIGGER trials_deleted INSTEAD OF DELETE ON trials BEGIN
        DELETE FROM stored_trials WHERE run = old.run AND suite = old.suite AND id = old.id AND number = old.number;
    END""",
)


def _make_tables(connection: sqlite3.Connection) -> None:
    for statement in _FIRST_TABLES.split(";"):
        connection.execute(statement)


def _store_texts_once(connection: sqlite3.Connection) -> None:
    # Otherwise SQLite would point users' own views at the renamed table.
    connection.execute("PRAGMA legacy_alter_table = ON")
    for statement in _TEXTS:
        connection.execute(statement)
    connection.execute("PRAGMA legacy_alter_table = OFF")
    for column in ("result", "transcript"):
        for row, json_text in each_row(connection, "stored_trials", column):
            if isinstance(json_text, str):
                set_column(connection, row, column, json_text)


MIGRATIONS = (_make_tables, _store_texts_once)
"""Append only. `PRAGMA user_version` is the number applied."""


Row = tuple[Any, ...]

_ROWS_AT_ONCE = 250
_RUN_COLUMNS = (
    "id",
    "label",
    "source",
    "started",
    "seconds",
    "complete",
    "filtered",
    "shard",
    "git_commit",
    "git_branch",
    "pooled",
    "models",
    "cases",
    "passed",
    "pass_rate",
    "input_tokens",
    "output_tokens",
    "cost",
    "latency",
    "info",
    "summary",
)
ADD_RUN = f"""INSERT INTO runs ({", ".join(_RUN_COLUMNS)}) VALUES ({", ".join(f":{c}" for c in _RUN_COLUMNS)})
    ON CONFLICT (id) DO UPDATE SET {", ".join(f"{c} = excluded.{c}" for c in _RUN_COLUMNS[1:])}"""
ADD_CASE = "INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?)"
ADD_TEXT = "INSERT OR IGNORE INTO texts VALUES (?, ?)"
FREE_TEXTS = """WITH used (digest) AS (
        SELECT result FROM stored_trials WHERE result GLOB '#*'
        UNION SELECT transcript FROM stored_trials WHERE transcript GLOB '#*')
    DELETE FROM texts WHERE digest NOT IN (
        SELECT digest FROM used
        UNION SELECT value FROM used JOIN texts AS layout USING (digest), json_each(layout.text) WHERE key % 2)"""
ADD_TRIAL = "INSERT OR REPLACE INTO stored_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
FLAG_CASE = "UPDATE cases SET flagged = 1 WHERE run = ? AND suite = ? AND id = ?"
DROP_TRIALS = "DELETE FROM stored_trials WHERE run = ? AND suite = ? AND id = ? AND number >= ?"


def run_row(info: RunInfo, cases: Sequence[CaseResult] = (), summary: Summary | None = None) -> dict[str, Any]:
    """Without a summary, the row of a run that has only begun."""
    row = dict.fromkeys(_RUN_COLUMNS) | {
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
    if summary is None:
        return row
    trials = [trial for case in cases for trial in case.trials]
    # A shard is pooled once it is merged. A mode that skips checks gives another pass rate.
    comparable = info.complete and not info.shard and not str(info.settings.get("mode")).startswith("dev")
    return row | {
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


def case_row(run: int, case: CaseResult) -> Row:
    counts = tally(case.trials)
    live_trials = [trial for trial in case.trials if trial.source is not Source.REPLAY]
    live = counts if len(live_trials) == len(case.trials) else tally(live_trials)
    return (
        run,
        case.suite,
        case.id,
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


def trial_row(run: int, key: Key, number: int, trial: Trial, texts: dict[str, str]) -> Row:
    usage = trial.usage
    return (
        run,
        *key,
        number,
        str(trial.status),
        str(trial.source),
        trial.score,
        trial.seconds,
        usage.input_tokens,
        usage.output_tokens,
        usage.cost,
        stored_column(quick_dumps(replace(trial, detail=NO_DETAIL)), texts),
        stored_column(_storable(trial.transcript_json), texts),
    )


def batched(statement: str, added: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
    """Many rows to a statement. With `executemany`, a busy run would let the writer's thread do one row at a time."""
    values = statement.partition(" VALUES ")[2]
    for start in range(0, len(added), _ROWS_AT_ONCE):
        batch = added[start : start + _ROWS_AT_ONCE]
        yield statement + f", {values}" * (len(batch) - 1), list(itertools.chain.from_iterable(batch))


def each_row(connection: sqlite3.Connection, table: str, columns: str) -> Iterator[Any]:
    """Each row's id and columns, read in batches, so that memory stays flat and no query is open as rows change."""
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


def _storable(json_text: str) -> str:
    """Half a surrogate pair cannot be UTF-8, but JSON can spell it."""
    return json_text if json_text.isascii() else json_text.encode("utf-8", "backslashreplace").decode()


T = TypeVar("T")

RESERVED = ("latest", "baseline", "history")
POOLED_RUNS = 30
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
        with as_store_errors(self.path):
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
        row = run_row(run.info, run, summarise(run))
        with as_store_errors(self.path), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(ADD_RUN, row)
            ((number,),) = connection.execute("SELECT number FROM runs WHERE id = ?", (row["id"],))
            texts: dict[str, str] = {}
            trials = [
                trial_row(number, case.key, index, trial, texts)
                for case in run
                for index, trial in enumerate(case.trials)
            ]
            for table in ("cases", "stored_trials"):
                connection.execute(f"DELETE FROM {table} WHERE run = ?", (number,))
            connection.executemany(ADD_CASE, (case_row(number, case) for case in run))
            connection.executemany(ADD_TEXT, texts.items())
            connection.executemany(ADD_TRIAL, trials)
            connection.executemany(FLAG_CASE, ((number, *key) for key in flagged))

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
        with as_store_errors(self.path), self._connection as connection:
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
            with as_store_errors(self.path), self._connection as connection:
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
