"""A request as its difference from an earlier one, so that a recording grows with what is new in each call.

In a file, `extends` is the index of the earlier exchange, and `changes` is one of these:

- `{"set": V}`: this value.
- `{"fields": {KEY: CHANGE}, "drop": [KEY]}`: the old object, with these keys changed and those removed.
- `{"keep": N, "edit": CHANGE, "add": MORE}`: the first N items or characters, then the next item changed, if `edit`
  is given, then more. From format 2, `"tail": M, "then": MORE` may follow: the last M old items, and then more.

Values that are the same object are never looked into.
"""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from aes.core.pool import common_items, is_same
from aes.core.text import common_start, digest, dumps, fields_of, quick_dumps

Change = dict[str, Any]

_WORTH_KEEPING = 200
"""Characters. Below this, a value is easier to read written out again."""
_WORTH_EXTENDING = 100
_WORD_ENDS = ' \n,"'


def smallest_difference(earlier: Sequence[Any], new: Any) -> tuple[int, Change] | None:
    """The position of the value that `new` is best made from, and the change. None where none saves enough.

    Of two that serve equally well, the later one is taken.
    """
    best = None
    least = float("inf")
    for position in reversed(range(len(earlier))):
        change = difference(earlier[position], new)
        size = _size(change, least)
        if size < least:
            best = (position, change)
            least = size
    needed = least + _WORTH_EXTENDING
    return best if best and _size(new, needed) > needed else None


def difference(old: Any, new: Any) -> Change:
    """What `apply` needs to make `new` from `old`, key order included."""
    if isinstance(old, dict) and isinstance(new, dict):
        return _object_difference(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return _list_difference(old, new)
    if isinstance(old, str) and isinstance(new, str):
        return _text_difference(old, new)
    return {"set": new}


def apply(old: Any, change: Change) -> Any:
    """The new value. What is unchanged in it is shared with `old`, not copied."""
    if "set" in change:
        return change["set"]
    if "fields" in change:
        dropped = change.get("drop", ())
        kept = {key: value for key, value in old.items() if key not in dropped}
        return kept | {key: apply(old.get(key), inner) for key, inner in change["fields"].items()}
    keep = change["keep"]
    new = old[:keep]
    if "edit" in change:
        new.append(apply(old[keep], change["edit"]))
    new += change["add"]
    if "tail" in change:
        new += old[-change["tail"] :]
        new += change["then"]
    return new


def _object_difference(old: dict[str, Any], new: dict[str, Any]) -> Change:
    kept = [key for key in old if key in new]
    if list(new)[: len(kept)] != kept:
        return {"set": new}
    fields = {}
    for key, value in new.items():
        if key not in old:
            fields[key] = {"set": value}
        elif not is_same(old[key], value):
            fields[key] = difference(old[key], value)
    change: Change = {"fields": fields}
    if len(kept) < len(old):
        change["drop"] = [key for key in old if key not in new]
    return change


def _list_difference(old: list[Any], new: list[Any]) -> Change:
    keep = common_items(old, new)
    change: Change = {"keep": keep}
    old_rest = old[keep:]
    new_rest = new[keep:]
    tail, tail_end = _find_tail(old_rest, new_rest)
    added = new_rest[: tail_end - tail]
    if old_rest and added:
        edit = difference(old_rest[0], added[0])
        if _size(edit) + _WORTH_KEEPING < _size(added[0]):
            change["edit"] = edit
            added = added[1:]
    change["add"] = added
    if tail:
        change["tail"] = tail
        change["then"] = new_rest[tail_end:]
    return change


def _find_tail(old: list[Any], new: list[Any]) -> tuple[int, int]:
    """How many of the last items of `old` are in `new` too, and where they end there.

    That is what stays of a conversation whose first message was changed, or whose oldest ones were dropped.
    """
    if old:
        for end in range(len(new), 0, -1):
            if is_same(old[-1], new[end - 1]):
                return common_items(old[::-1], new[end - 1 :: -1]), end
    return 0, len(new)


def _text_difference(old: str, new: str) -> Change:
    # Cut between words, so that an encoded image stays in one piece and is stored once.
    shared = common_start(old, new)
    keep = max(new.rfind(mark, 0, shared) for mark in _WORD_ENDS) + 1
    return {"keep": keep, "add": new[keep:]} if keep > _WORTH_KEEPING else {"set": new}


def _size(value: Any, enough: float = float("inf")) -> int:
    """About how many characters the value has as JSON. Counting stops once it is past `enough`."""
    size = 0
    pending = [value]
    while pending and size <= enough:
        item = pending.pop()
        size += len(item) + 3 if isinstance(item, str) else 3
        if isinstance(item, dict):
            pending += item.keys()
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return size


REFERENCE = "$part"

_LONG = 200
"""Characters. A shorter value is easier to read where it is used."""
_LONG_PIECE = 2000
"""The same for the pieces of a text body. A stream's events are many, and none comes twice."""
_DEFINITIONS = frozenset({"tools", "functions", "toolConfig", "response_format", "schema"})
"""Fields that are data, not text, and the same in call after call."""
_CONTAINERS = (dict, list)
_ENCODED = re.compile(r"(?<![\w+/-])([\w+/-]{2000,}={0,2})", re.ASCII)
"""Base64. One image may come bare from a tool, and go to the model in a data URL."""


class Packer:
    """Takes the long parts out of values, and gathers them in `parts` in the order of their first use."""

    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self._texts: dict[str, dict[str, str]] = {}

    def pack(self, value: Any, long: int = _LONG) -> Any:
        """The value as plain JSON data, with references in place of its long parts."""
        if isinstance(value, str):
            return self._text(value) if len(value) >= long else value
        if isinstance(value, list | tuple):
            return [self.pack(item, long) for item in value]
        if isinstance(value, Struct):
            value = fields_of(value)
        if not isinstance(value, dict):
            return value
        if _is_reference(value):  # It only looks like one. The list tells it apart.
            return {REFERENCE: [self.pack(value[REFERENCE])]}
        return {key: self._field(key, item) for key, item in value.items()}

    def _field(self, key: str, value: Any) -> Any:
        is_text_body = key == "text" and isinstance(value, list)
        packed = self.pack(value, _LONG_PIECE if is_text_body else _LONG)
        if key in _DEFINITIONS and len(dumps(packed)) >= _LONG:
            return self._store({"value": packed})
        return packed

    def _text(self, text: str) -> dict[str, str]:
        if text not in self._texts:
            pieces = [piece for piece in _ENCODED.split(text) if piece]
            part = {"lines": text.split("\n")} if len(pieces) == 1 else {"join": self.pack(pieces)}
            self._texts[text] = self._store(part)
        return self._texts[text]

    def _store(self, part: dict[str, Any]) -> dict[str, str]:
        name = digest(dumps(part), 16)
        self.parts.setdefault(name, part)
        return {REFERENCE: name}


class Unpacker:
    """Puts the parts back. Every use of a part gets the same object."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts
        self._values: dict[str, Any] = {}

    def unpack(self, value: Any) -> Any:
        """The value is changed in place. Raises `LookupError` or `TypeError` where a part is missing or damaged."""
        kind = type(value)
        if kind is dict and REFERENCE in value and _is_reference(value):
            return self._referred_to(value[REFERENCE])
        if kind in _CONTAINERS:
            for place, item in value.items() if kind is dict else enumerate(value):
                if type(item) in _CONTAINERS:
                    value[place] = self.unpack(item)
        return value

    def _referred_to(self, name: Any) -> Any:
        if isinstance(name, list):
            return {REFERENCE: self.unpack(name[0])}
        if name not in self._values:
            self._values[name] = self._value(self._parts[name])
        return self._values[name]

    def _value(self, part: dict[str, Any]) -> Any:
        if "lines" in part:
            return "\n".join(part["lines"])
        if "join" in part:
            return "".join(self.unpack(part["join"]))
        return self.unpack(part["value"])


def _is_reference(value: dict[str, Any]) -> bool:
    return len(value) == 1 and REFERENCE in value


ADD_TEXT = "INSERT OR IGNORE INTO texts VALUES (?, ?)"
FREE_TEXTS = """WITH used (digest) AS (
        SELECT result FROM stored_trials WHERE result GLOB '#*'
        UNION SELECT transcript FROM stored_trials WHERE transcript GLOB '#*')
    DELETE FROM texts WHERE digest NOT IN (
        SELECT digest FROM used
        UNION SELECT value FROM used JOIN texts AS layout USING (digest), json_each(layout.text) WHERE key % 2)"""

_LONG_COLUMN = 500
_LONG_STRING = 200
"""Characters. A shorter one costs less where it is used."""
_KEPT_WHOLE = frozenset(("tool_schemas", "tool_lists", "request_options", "drift"))
"""Fields that are made of short values, and are the same in case after case."""
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SHORT_STRING = rf'"[^"\\]{{0,{_LONG_STRING - 3}}}+"'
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
    return [bytes(raw).decode() for name, raw in fields.items() if name in _KEPT_WHOLE and len(raw) >= _LONG_STRING]


def _long_strings(json_text: str, start: int, end: int) -> list[tuple[int, int]]:
    places = []
    while found := _UP_TO_A_STRING.match(json_text, start, end):
        start = found.end()
        if start - found.start(1) >= _LONG_STRING:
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
