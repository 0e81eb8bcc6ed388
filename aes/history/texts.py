"""The long JSON of trials, with each text in it stored once for the whole history.

Such a column holds the digest of a layout. A layout is a JSON list in which the column's own characters take turns
with the digests of texts. Layouts are texts too, so a trial that is replayed again adds none. The view `trials` joins
the pieces, and so gives back the very characters that were stored.
"""

import re
import sqlite3
from collections.abc import Iterator

import msgspec

from aes.core.text import digest, quick_dumps

ADD_TEXT = "INSERT OR IGNORE INTO texts VALUES (?, ?)"
FREE_TEXTS = """WITH used (digest) AS (
        SELECT result FROM stored_trials WHERE result GLOB '#*'
        UNION SELECT transcript FROM stored_trials WHERE transcript GLOB '#*')
    DELETE FROM texts WHERE digest NOT IN (
        SELECT digest FROM used
        UNION SELECT value FROM used JOIN texts AS layout USING (digest), json_each(layout.text) WHERE key % 2)"""

_LONG_COLUMN = 500
_LONG_TEXT = 200
"""Characters. A shorter one costs less where it is used."""
_KEPT_WHOLE = frozenset(("tool_schemas", "tool_lists", "request_options", "drift"))
"""Fields that are made of short values, and are the same in case after case."""
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SHORT_STRING = rf'"[^"\\]{{0,{_LONG_TEXT - 3}}}+"'
_UP_TO_A_STRING = re.compile(rf'(?:[^"]++|{_SHORT_STRING})*+({_STRING})')
"""Passes over the plain, short ones, which are nearly all."""
_ROWS_AT_ONCE = 200


class Texts:
    """Gathers the texts of some columns. Add its `rows` in the transaction that writes those."""

    def __init__(self) -> None:
        self._by_digest: dict[str, str] = {}

    @property
    def rows(self) -> list[tuple[str, str]]:
        return list(self._by_digest.items())

    def column(self, json_text: str) -> str:
        """What `stored_trials` holds for it."""
        if len(json_text) < _LONG_COLUMN:
            return json_text
        layout = []
        position = 0
        for start, end in _places_of_texts(json_text):
            layout += [json_text[position:start], self._add(json_text[start:end])]
            position = end
        return self._add(quick_dumps([*layout, json_text[position:]]))

    def _add(self, text: str) -> str:
        name = f"#{digest(text, 32)}"
        self._by_digest[name] = text
        return name


def _places_of_texts(json_text: str) -> Iterator[tuple[int, int]]:
    """In order, and with no overlap."""
    position = 0
    for field in _whole_fields(json_text):
        start = json_text.find(field, position)
        if start >= 0:
            yield from _long_strings(json_text, position, start)
            position = start + len(field)
            yield start, position
    yield from _long_strings(json_text, position, len(json_text))


def _whole_fields(json_text: str) -> list[str]:
    try:
        fields = _FIELDS.decode(json_text)
    except (msgspec.DecodeError, RecursionError):  # It is still stored as it is.
        return []
    return [bytes(raw).decode() for name, raw in fields.items() if name in _KEPT_WHOLE and len(raw) >= _LONG_TEXT]


def _long_strings(json_text: str, start: int, end: int) -> list[tuple[int, int]]:
    places = []
    while found := _UP_TO_A_STRING.match(json_text, start, end):
        start = found.end()
        if start - found.start(1) >= _LONG_TEXT:
            places.append(found.span(1))
    return places


def set_column(connection: sqlite3.Connection, row: int, column: str, json_text: str) -> None:
    """Replace a trial's `result` or `transcript`. Its old texts stay until `FREE_TEXTS`."""
    texts = Texts()
    connection.execute(f"UPDATE stored_trials SET {column} = ? WHERE rowid = ?", (texts.column(json_text), row))
    connection.executemany(ADD_TEXT, texts.rows)


def move_texts_out(connection: sqlite3.Connection) -> None:
    """For trials that were stored whole."""
    for column in ("result", "transcript"):
        statement = f"""SELECT rowid, {column} FROM stored_trials WHERE rowid > ? AND typeof({column}) = 'text'
            AND length({column}) >= {_LONG_COLUMN} ORDER BY rowid LIMIT {_ROWS_AT_ONCE}"""
        row = 0
        while batch := connection.execute(statement, (row,)).fetchall():
            for row, json_text in batch:
                set_column(connection, row, column, json_text)
