"""Keeping repeated messages once. Each call of an agent carries the whole conversation again.

- In memory, a `MessageTable` makes equal messages one object, so that `is` shows what needs no second look.
- In a recording, a request is its `difference` from an earlier one, and a `Packer` stores long values as parts.
- In the history, `stored_column` replaces a trial's long texts with their digests.

`docs/reference/file-formats.md` describes what is stored.
"""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from aes.core.text import (
    LONG_LIST,
    JsonObject,
    Memo,
    common_start,
    digest,
    dumps,
    fields_of,
    map_items,
    map_strings,
    other_objects,
    quick_dumps,
    without,
)

Change = JsonObject

_LONG_COLUMN = 500
"""Characters. A shorter column of the history is stored as it is."""
_LONG = 200
"""Characters. A shorter value is easier to read, and costs less, where it is used."""
_LONG_PIECE = 2000
"""The same for the pieces of a text body. A stream's events are many, and none comes twice."""
_WORTH_EXTENDING = 100
"""The characters that a difference must save."""

_REFERENCE = "$part"
_DEFINITIONS = frozenset({"tools", "functions", "toolConfig", "response_format", "schema"})
"""A request's fields that are data, not text, and the same in call after call."""
_BASE64 = re.compile(r"(?<![\w+/-])([\w+/-]{2000,}={0,2})", re.ASCII)
"""One image may come bare from a tool, and go to the model in a data URL."""

_KEPT_WHOLE = frozenset(("tool_schemas", "tool_lists", "request_options", "drift"))
"""A trial's fields that are made of short values, and are the same in case after case."""
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SHORT_STRING = rf'"[^"\\]{{0,{_LONG - 3}}}+"'
_UP_TO_A_STRING = re.compile(rf'(?:[^"]++|{_SHORT_STRING})*+("(?:[^"\\]++|\\.)*+")')
"""Skips the short JSON strings without escapes, which are nearly all, and captures the next one."""


# In memory


class MessageTable(Struct, eq=False):
    """Deduplicates messages, so that equal JSON is one object. Any item of a list counts as a message.

    One object may so stand in many places, even within one value. It must never be changed in place, and
    `copy.deepcopy` does not make that safe: `map_strings` does.
    """

    _texts: dict[str, str] = {}
    _by_hash: dict[int, Any] = {}
    _by_id: dict[int, Any] = {}
    _kept: list[Any] = []
    """The messages in `_by_id` that are not the table's own, held so that their ids stay theirs."""
    _lists: Memo = {}
    _memos: dict[Hashable, Memo] = {}

    def share(self, value: Any, *, keep: bool = False) -> Any:
        """An equal value, made of the table's own messages and texts.

        With `keep`, the table holds on to the given messages too, and knows them at once when they come again.
        """
        if isinstance(value, dict):
            return {key: self.share(item, keep=keep) for key, item in value.items()}
        if isinstance(value, list | tuple):
            may_recur = all(id(item) in self._by_id for item in value[:LONG_LIST])  # New objects must not be held.
            return map_items(value, functools.partial(self._message, keep), self._lists if may_recur else None)
        return self._texts.setdefault(value, value) if type(value) is str else value

    def map(self, value: Any, change: Callable[[str], str], name: Hashable) -> Any:
        """`map_strings` for a shared value. Each message is changed once for each `name`, which stands for `change`."""
        return self.share(map_strings(value, change, self._memos.setdefault(name, {})), keep=True)

    def _message(self, keep: bool, message: Any) -> Any:
        if id(message) in self._by_id:
            return self._by_id[id(message)]
        key = hash(_encoded(message))
        shared = self._by_hash.get(key)
        if shared != message:
            shared = self._by_hash[key] = self.share(message)
            self._by_id[id(shared)] = shared
        if keep:
            self._kept.append(message)
            self._by_id[id(message)] = shared
        return shared


def is_same(old: Any, new: Any) -> bool:
    """Whether two values have the same JSON. Python's == would take true for 1, and overlook the order of keys."""
    if old is new or old != new:
        return old is new
    was, now = outer_parts(old), outer_parts(new)
    return all(_encoded(was[place]) == _encoded(now[place]) for place in other_objects(was, now))


def common_items(old: list[Any], new: list[Any]) -> int:
    """How many items two lists start with that have the same JSON."""
    differing = (place for place in other_objects(old, new) if not is_same(old[place], new[place]))
    return next(differing, min(len(old), len(new)))


def outer_parts(value: Any) -> list[Any]:
    """Split a request's body into its keys, its messages and its other fields, so that each can be handled alone."""
    if not isinstance(value, dict):
        return [value]
    parts = []
    for key, item in value.items():
        parts += [key, *item] if isinstance(item, list) else [key, item]
    return parts


def _encoded(value: Any) -> bytes | str:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError):  # A type that msgspec lacks, or half a surrogate pair.
        return dumps(value)


# In a recording: differences


def smallest_difference(earlier: Sequence[Any], new: Any) -> tuple[int, Change] | None:
    """The position of the value that `new` is best made from, and the change. None where none saves enough.

    Of two that serve equally well, the later one is taken.
    """
    changes = [(position, difference(old, new)) for position, old in enumerate(earlier)]
    best = min(reversed(changes), key=lambda found: _size(found[1]), default=None)
    return best if best and _size(best[1]) + _WORTH_EXTENDING < _size(new) else None


def difference(old: Any, new: Any) -> Change:
    """Return the change with which `apply_change` makes `new` from `old`, key order included. It is one of these:

    - `{"set": V}`: this value.
    - `{"fields": {KEY: CHANGE}, "drop": [KEY]}`: the old object, with these keys changed and those removed.
    - `{"keep": N, "edit": CHANGE, "add": MORE}`: the first N items or characters, then the next item changed, if `edit`
      is given, then more. From format 2, `"tail": M, "then": MORE` may follow: the last M old items, and then more.
    """
    match old, new:
        case dict(), dict():
            return _object_difference(old, new)
        case list(), list():
            return _list_difference(old, new)
        case str(), str():
            # Cut between words, so that an encoded image stays in one piece and is stored once.
            shared = common_start(old, new)
            keep = max(new.rfind(word_end, 0, shared) for word_end in ' \n,"') + 1
            if keep > _LONG:
                return {"keep": keep, "add": new[keep:]}
    return {"set": new}


def apply_change(old: Any, change: Change) -> Any:
    """The new value. What is unchanged in it is shared with `old`, not copied."""
    match change:
        case {"set": new}:
            return new
        case {"fields": fields}:
            kept = without(old, *change.get("drop", ()))
            return kept | {key: apply_change(old.get(key), inner) for key, inner in fields.items()}
    new = old[: change["keep"]]
    if "edit" in change:
        new.append(apply_change(old[change["keep"]], change["edit"]))
    new += change["add"]
    if "tail" in change:
        new += old[-change["tail"] :] + change["then"]
    return new


def _object_difference(old: JsonObject, new: JsonObject) -> Change:
    kept = [key for key in old if key in new]
    if list(new)[: len(kept)] != kept:
        return {"set": new}
    changed = [key for key in new if key not in old or not is_same(old[key], new[key])]
    change = {"fields": {key: difference(old.get(key), new[key]) for key in changed}}
    dropped = [key for key in old if key not in new]
    return {**change, "drop": dropped} if dropped else change


def _list_difference(old: list[Any], new: list[Any]) -> Change:
    keep = common_items(old, new)
    change: Change = {"keep": keep}
    old = old[keep:]
    new = new[keep:]
    tail, tail_end = _find_tail(old, new)
    added = new[: tail_end - tail]
    if old and added:
        edit = difference(old[0], added[0])
        if _size(edit) + _LONG < _size(added[0]):
            change["edit"] = edit
            del added[0]
    change["add"] = added
    return change | {"tail": tail, "then": new[tail_end:]} if tail else change


def _find_tail(old: list[Any], new: list[Any]) -> tuple[int, int]:
    """How many of the last items of `old` are in `new` too, and where they end there.

    That is what stays of a conversation whose first message was changed, or whose oldest ones were dropped.
    """
    for end in range(len(new), 0, -1) if old else ():
        if is_same(old[-1], new[end - 1]):
            return common_items(old[::-1], new[end - 1 :: -1]), end
    return 0, len(new)


def _size(value: Any) -> int:
    return len(_encoded(value))


# In a recording: parts


class Packer(Struct):
    """Takes long texts, lists of tools and images out of values, and gathers them in `parts` in order of first use.

    A part is named by its digest, so that one which does not change keeps its name and its lines. It is one of these:

    - `{"lines": [LINE]}`: a text. An edit to one line of a prompt is one line in a diff.
    - `{"join": [TEXT]}`: a text in pieces, so that an image inside it is a part of its own.
    - `{"value": V}`: any other value.

    Data that itself has the shape of a reference, `{"$part": V}`, is written as `{"$part": [V]}`.
    """

    parts: JsonObject = {}
    _texts: dict[str, JsonObject] = {}

    def pack(self, value: Any, long: int = _LONG) -> Any:
        """The value as plain JSON data, with references in place of its long parts."""
        if isinstance(value, str) and len(value) >= long:
            return self._texts.get(value) or self._store_text(value)
        if isinstance(value, list | tuple):
            return [self.pack(item, long) for item in value]
        if isinstance(value, Struct):
            value = fields_of(value)
        if not isinstance(value, dict):
            return value
        if len(value) == 1 and _REFERENCE in value:
            return {_REFERENCE: [self.pack(value[_REFERENCE])]}
        return {key: self._field(key, item) for key, item in value.items()}

    def _field(self, key: str, value: Any) -> Any:
        is_text_body = key == "text" and isinstance(value, list)
        packed = self.pack(value, _LONG_PIECE if is_text_body else _LONG)
        return self._store({"value": packed}) if key in _DEFINITIONS and len(dumps(packed)) >= _LONG else packed

    def _store_text(self, text: str) -> JsonObject:
        pieces = [piece for piece in _BASE64.split(text) if piece]
        part = {"lines": text.split("\n")} if len(pieces) == 1 else {"join": self.pack(pieces)}
        return self._texts.setdefault(text, self._store(part))

    def _store(self, part: JsonObject) -> JsonObject:
        name = digest(dumps(part), 16)
        self.parts.setdefault(name, part)
        return {_REFERENCE: name}


def unpack(value: Any, parts: JsonObject) -> Any:
    """Undo `Packer.pack`, in place. Every use of a part gets the same object, which is noted in `parts`.

    Raises `LookupError` or `TypeError` where a part is missing or damaged.
    """
    kind = type(value)
    if kind is dict and _REFERENCE in value and len(value) == 1:
        name = value[_REFERENCE]
        return {_REFERENCE: unpack(name[0], parts)} if isinstance(name, list) else _value_of(parts[name], parts)
    if kind in (dict, list):
        for place, item in value.items() if kind is dict else enumerate(value):
            if type(item) in (dict, list):
                value[place] = unpack(item, parts)
    return value


def _value_of(part: JsonObject, parts: JsonObject) -> Any:
    match part:
        case {"unpacked": value}:
            return value
        case {"lines": lines}:
            value = "\n".join(lines)
        case {"join": pieces}:
            value = "".join(unpack(pieces, parts))
        case _:
            value = unpack(part["value"], parts)
    part["unpacked"] = value
    return value


# In the history


def stored_column(json_text: str, texts: dict[str, str]) -> str:
    """What the history stores for a trial's JSON. The texts that it refers to are added to `texts`, by their digests.

    A long column holds the digest of a layout: a JSON list in which the column's own characters take turns with the
    digests of texts. Layouts are texts too, so a trial that is replayed again adds none. The view `trials` joins the
    pieces, and so gives back the very characters that were stored.
    """
    if len(json_text) < _LONG_COLUMN:
        return json_text
    layout = []
    rest = json_text
    for field in _whole_fields(json_text):
        before, found, rest = rest.partition(field)
        layout += [*_split_at_long_strings(before), found]
    layout += _split_at_long_strings(rest)
    layout[1::2] = [_add_text(text, texts) for text in layout[1::2]]
    return _add_text(quick_dumps(layout), texts)


def _add_text(text: str, texts: dict[str, str]) -> str:
    name = f"#{digest(text, 32)}"
    texts[name] = text
    return name


def _whole_fields(json_text: str) -> list[str]:
    try:
        fields = _RAW_FIELDS.decode(json_text)
    except (msgspec.DecodeError, RecursionError):  # It is still stored as it is.
        return []
    return [bytes(raw).decode() for name, raw in fields.items() if name in _KEPT_WHOLE and len(raw) >= _LONG]


def _split_at_long_strings(json_text: str) -> list[str]:
    """The text in pieces, of which every second is a long JSON string."""
    cuts = [0]
    position = 0
    while found := _UP_TO_A_STRING.match(json_text, position):
        position = found.end()
        if position - found.start(1) >= _LONG:
            cuts += found.span(1)
    return [json_text[start:end] for start, end in itertools.pairwise([*cuts, len(json_text)])]
