"""YAML and JSON files as plain data, with the line of anything in them."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml

from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import Bare, Location, unseen_cause
from aes.core.files import read_text, shown

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_MISTAKES = 1000
MAX_VALUES = 3_000_000
MAX_ALIASED_VALUES = 5_000_000
MAX_ALIASED_CHARACTERS = 500_000_000
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_NO_KEY: Any = object()


Size = tuple[int, int, int]
"""How many values and characters something holds, and how deep it is."""


class Lined(dict[str, Any]):
    """A mapping that knows the line on which it starts."""

    __slots__ = ("line",)
    line: int


class _Refusal(Exception):
    """A mistake that ends the reading. Its arguments are the message and the line."""


class Document:
    """A YAML or JSON file. Raises `InvalidInput` for one that cannot be parsed, or is past a limit.

    `values` holds each document of the file. Unquoted numbers and booleans are `Bare` text. `problems` holds the
    mistakes that leave the rest readable, such as a doubled key.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.file = shown(path)
        if text is None:
            text = read_text(path, MAX_BYTES)
        is_json = path.suffix.lower() == ".json" and bool(text.strip())
        self._yaml = _json_as_yaml(text) if is_json else text
        self._lines: dict[Location, int] | None = None
        builder = _Builder()
        try:
            try:
                self.values = builder.build(_events(self._yaml))
            except yaml.YAMLError as error:
                if is_json:
                    _check_json(text)
                raise _syntax_error(error, self._yaml) from None
            if is_json:  # Only now, when the file is known to be within the limits.
                _check_json(text)
        except _Refusal as refusal:
            message, line = refusal.args
            raise InvalidInput([Diagnostic(message, self.file, line)]) from None
        self.problems = [Diagnostic(message, self.file, line) for message, line in builder.mistakes]

    def problem(self, place: Location, message: str, number: int = 0) -> Diagnostic:
        """A problem at a place in document `number`, or at the nearest place above it that exists."""
        if self._lines is None:
            self._lines = dict(_places(_events(self._yaml)))
        whole = (number, *place)
        while whole and whole not in self._lines:
            whole = whole[:-1]
        return Diagnostic(message, self.file, self._lines.get(whole))


class _Builder:
    """Builds values straight from the parser's events, which is several times faster than PyYAML's constructor."""

    def __init__(self) -> None:
        self.mistakes: list[tuple[str, int]] = []
        self._holder: Any = []
        """The list or mapping that is being filled. At the top, the list of documents."""
        self._key = _NO_KEY
        """The key of `_holder` that waits for its value."""
        self._outer: list[tuple[Any, Any, str | None]] = []
        """For each open collection: the holder and the key around it, and its own anchor."""
        self._anchors: dict[str, Any] = {}
        self._sizes: dict[int, Size] = {}
        self._aliased_values = 0
        self._aliased_characters = 0

    def build(self, events: Iterator[Any]) -> list[Any]:
        for event in events:
            kind = type(event)
            if kind is yaml.ScalarEvent:
                self._add_scalar(event)
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                self._open(event)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self._add(self._close(), event)
            elif kind is yaml.AliasEvent:
                self._add(self._alias(event), event)
        return [document for document in self._holder if document is not None]

    def _add(self, value: Any, event: Any) -> None:
        if type(self._holder) is list:
            self._holder.append(value)
        elif self._key is not _NO_KEY:
            self._holder[self._key] = value
            self._key = _NO_KEY
        elif isinstance(value, str):
            self._add_key(str(value), event)
        else:
            message = 'a key must be text. Quote a value that starts with { or [, such as "{{name}}".'
            raise _Refusal(message, _line(event))

    def _add_key(self, key: str, event: Any) -> None:
        self._key = sys.intern(key)
        if key in self._holder:
            self._note(f'the key "{key}" is given twice, and only one would count. Join them, or use a list.', event)

    def _add_scalar(self, event: Any) -> None:
        value = event.value
        is_unquoted = event.implicit[0]
        is_key = self._key is _NO_KEY and type(self._holder) is not list
        if is_key and not (event.tag or event.anchor):
            self._add_key(value, event)
            return
        if is_unquoted and not is_key:
            if value in _NULLS:
                value = None
            elif Bare.pattern.fullmatch(value):
                value = Bare(value)
        elif event.tag:
            value = self._tagged(event)
        if event.anchor:
            self._anchors[event.anchor] = value
        self._add(value, event)

    def _open(self, event: Any) -> None:
        if event.tag:
            self._tagged(event)
        self._outer.append((self._holder, self._key, event.anchor))
        if len(self._outer) > MAX_DEPTH:
            raise _Refusal(TOO_DEEP, _line(event))
        self._key = _NO_KEY
        if type(event) is yaml.SequenceStartEvent:
            self._holder = []
        else:
            self._holder = Lined()
            self._holder.line = _line(event)

    def _close(self) -> Any:
        value = self._holder
        if type(value) is Lined and "<<" in value:
            _merge_bases(value)
        self._holder, self._key, anchor = self._outer.pop()
        if anchor:
            self._anchors[anchor] = value
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _Refusal(f"no anchor &{event.anchor} ends before this. Define it, or quote the text.", _line(event))
        value = self._anchors[event.anchor]
        values, characters, depth = size(value, self._sizes)
        self._aliased_values += values
        self._aliased_characters += characters
        too_large = self._aliased_values > MAX_ALIASED_VALUES or self._aliased_characters > MAX_ALIASED_CHARACTERS
        if too_large or depth + len(self._outer) > MAX_DEPTH:
            limits = f"{MAX_ALIASED_VALUES:,} values, {MAX_ALIASED_CHARACTERS:,} characters or {MAX_DEPTH} levels"
            raise _Refusal(f"aliases expand past the limit of {limits}. Use fewer of them.", _line(event))
        return value

    def _tagged(self, event: Any) -> Any:
        """Nothing is ever built from a tag, and one that is ignored would change the meaning unseen."""
        name = event.tag.removeprefix("tag:yaml.org,2002:")
        value = getattr(event, "value", "")
        if name in ("int", "float", "bool") and Bare.pattern.fullmatch(value):
            return Bare(value)
        if name not in ("str", "seq", "map", "null"):
            self._note(f'the YAML tag "{name[:80]}" is not supported. Put text that starts with ! in quotes.', event)
        return None if name == "null" else value

    def _note(self, message: str, event: Any) -> None:
        if len(self.mistakes) < MAX_MISTAKES:
            self.mistakes.append((message, _line(event)))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _events(text: str) -> Iterator[Any]:
    events = iter(_LOADER(text).get_event, None)
    return itertools.chain(itertools.islice(events, MAX_VALUES), map(_refuse_surplus, events))


def _refuse_surplus(event: Any) -> NoReturn:
    message = f"the file holds more than the limit of {MAX_VALUES:,} keys and values. Split it."
    raise _Refusal(message, _line(event))


def _merge_bases(mapping: Lined) -> None:
    bases = mapping.pop("<<")
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise _Refusal("`<<` merges mappings only. Point it at one.", mapping.line)
        mapping.update({key: value for key, value in base.items() if key not in mapping})


def _places(events: Iterator[Any]) -> Iterator[tuple[Location, int]]:
    """The line of every key and list item. Only a file with mistakes pays for this."""
    # Each step of the path is an index in a list, or a key in a mapping, or `_NO_KEY` where a key comes next.
    path: list[Any] = [0]
    for event in events:
        is_empty_document = len(path) == 1 and getattr(event, "value", None) == ""
        if isinstance(event, yaml.CollectionEndEvent):
            path.pop()
            _step_on(path)
        elif isinstance(event, yaml.NodeEvent) and not is_empty_document:
            is_key = path[-1] is _NO_KEY
            if is_key:
                path[-1] = getattr(event, "value", "")
            if is_key or isinstance(path[-1], int):
                yield tuple(path), _line(event)
            if isinstance(event, yaml.CollectionStartEvent):
                path.append(0 if isinstance(event, yaml.SequenceStartEvent) else _NO_KEY)
            elif not is_key:
                _step_on(path)


def _step_on(path: list[Any]) -> None:
    """After a value comes the next item of a list, or the next key of a mapping."""
    path[-1] = path[-1] + 1 if isinstance(path[-1], int) else _NO_KEY


def _syntax_error(error: yaml.YAMLError, text: str) -> _Refusal:
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    cause = getattr(error, "problem", None) or getattr(error, "reason", error)
    if "nesting depth" in str(cause):  # Newer parsers have a limit of their own, further in.
        return _Refusal(TOO_DEEP, line)
    hint = (
        unseen_cause(text, line)
        or "Indent with spaces, and quote text that holds `: ` or ` #` or starts with a symbol."
    )
    return _Refusal(f"not valid YAML: {cause}. {hint}", line)


def _check_json(text: str) -> None:
    """YAML accepts more than JSON does, so JSON's own parser has its say. `len` keeps it from building anything."""
    try:
        json.loads(text, parse_int=len, parse_float=len, object_pairs_hook=len)
    except json.JSONDecodeError as error:
        hint = unseen_cause(text, error.lineno) or "Check for a stray or missing comma, a comment or single quotes."
        raise _Refusal(f"not valid JSON: {error.msg}. {hint}", error.lineno) from None
    except RecursionError:
        raise _Refusal(TOO_DEEP, None) from None


def _json_as_yaml(text: str) -> str:
    """JSON, respelled where YAML would read it otherwise. Every line stays where it is."""

    def respell(match: re.Match[str]) -> str:
        if match[0] == "\t":
            return " "
        code = ord(json.loads(f'"{match[0]}"'))
        is_half_a_pair = 0xD800 <= code < 0xE000
        return f"\\U{0xFFFD if is_half_a_pair else code:08x}"

    pair = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    half = r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
    return re.sub(rf"\t|\\\\|{pair}|{half}|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", respell, text)


def size(value: Any, known: dict[int, Size] | None = None) -> Size:
    """The values, characters and depth of something with its aliases written out."""
    if not isinstance(value, dict | list):
        return 1, len(value) if isinstance(value, str) else 0, 0
    known = {} if known is None else known
    if id(value) not in known:
        parts = [size(item, known) for item in (value.values() if isinstance(value, dict) else value)]
        values, length, depth = zip(*parts, (1, 0, 0), strict=True)
        known[id(value)] = sum(values), sum(length), max(depth) + 1
    return known[id(value)]
