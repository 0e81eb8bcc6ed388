"""Opening the history database, bringing it up to date, and naming what is wrong with it."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from aes.core.errors import AesError
from aes.core.files import shown
from aes.history.migrations import MIGRATIONS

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
def translated(path: Path) -> Iterator[None]:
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
    with translated(path):
        # The log goes with its file: SQLite would apply it to the new one.
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    return f"{shown(path)} was damaged. It is kept as {kept.name}, and the history starts anew."


def connect(path: Path) -> sqlite3.Connection:
    """Open the history, making or migrating it as needed. Call this inside `translated`."""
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
