"""Opening the history database, and bringing it up to date."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from aes.errors import AesError
from aes.files import shown, write_text

MIGRATIONS = (
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, label TEXT, source TEXT NOT NULL,
        started TEXT NOT NULL, complete INTEGER NOT NULL, info TEXT NOT NULL, summary TEXT
    );
    CREATE INDEX runs_by_label ON runs (label);
    CREATE TABLE cases (
        run INTEGER NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, status TEXT NOT NULL,
        passes INTEGER NOT NULL, trials INTEGER NOT NULL, fingerprint TEXT NOT NULL,
        flagged INTEGER NOT NULL DEFAULT 0, result TEXT NOT NULL, PRIMARY KEY (run, suite, id)
    );
    CREATE TABLE trials (
        run INTEGER NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, number INTEGER NOT NULL,
        status TEXT NOT NULL, result TEXT NOT NULL, transcript TEXT NOT NULL,
        PRIMARY KEY (run, suite, id, number)
    )
    """,
)
"""Append only. `PRAGMA user_version` is the number applied."""
_PATIENCE = 10.0


class StoreError(AesError):
    pass


@contextlib.contextmanager
def translated(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"{shown(path)}: cannot use the history: {error}.") from None


def connect(path: Path) -> sqlite3.Connection:
    if not path.parent.exists():
        write_text(path.parent / ".gitignore", "*\n")
    connection = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        if _version(connection, path) < len(MIGRATIONS):
            _migrate(connection, path)
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise StoreError(f"{shown(path)} was written by a newer aes (schema {version}). Upgrade aes.")
    return version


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
            for statement in migration.split(";"):
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
