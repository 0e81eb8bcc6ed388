"""The history's tables, as each version made them. All that a file lacks is applied in one transaction."""

import sqlite3

from aes.history.texts import move_texts_out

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
    move_texts_out(connection)


MIGRATIONS = (_make_tables, _store_texts_once)
"""Append only. `PRAGMA user_version` is the number applied."""
