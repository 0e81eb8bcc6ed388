"""YAML and JSON files as plain data, with the line of anything in them."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml

from aes.data.fields import Bare, Location, unseen_cause
from aes.errors import InvalidInput, Problem
from aes.runtime.files import read_text, shown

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


class Lined(dict[str, Any]):
    """A mapping that knows the line on which it starts."""

    __slots__ = ("line",)
    line: int


class Document:
    """`values` holds each document of a YAML file. Unquoted numbers and booleans are `Bare` text."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path, self.file = path, shown(path)
        self.problems: list[Problem] = []
        """Mistakes that leave the rest readable, such as a doubled key."""
        self._text = read_text(path, MAX_BYTES) if text is None else text
        self._lines: dict[Location, int] | None = None
        as_json = self._text if path.suffix.lower() == ".json" and self._text.strip() else None
        if as_json:
            self._text = _json_as_yaml(as_json)
        try:
            self.values = self._build()
        except yaml.YAMLError as error:
            if as_json:
                self._check_json(as_json)
            mark = getattr(error, "problem_mark", None)
            line = mark.line + 1 if mark else self._text.count("\n", 0, getattr(error, "position", 0)) + 1
            cause = getattr(error, "problem", None) or getattr(error, "reason", error)
            if "nesting depth" in str(cause):  # Newer parsers have a limit of their own, further in.
                raise self._refusal(TOO_DEEP, line) from None
            hint = "Indent with spaces, and quote text that holds `: ` or ` #` or starts with a symbol."
            raise self._refusal(f"not valid YAML: {cause}. {unseen_cause(self._text, line) or hint}", line) from None
        if as_json:  # Only now, when the file is known to be within the limits.
            self._check_json(as_json)

    def problem(self, place: Location, message: str, number: int = 0) -> Problem:
        """A problem at a place in document `number`, or at the nearest place above it that exists."""
        if self._lines is None:
            self._lines = dict(self._places())
        whole = (number, *place)
        lines = (self._lines.get(whole[:length]) for length in range(len(whole), 0, -1))
        return Problem(message, self.file, next(filter(None, lines), None))

    def _refusal(self, message: str, line: int | None) -> InvalidInput:
        return InvalidInput([Problem(message, self.file, line)])

    def _check_json(self, text: str) -> None:
        try:
            json.loads(text, parse_int=len, parse_float=len, object_pairs_hook=len)
        except json.JSONDecodeError as error:
            hint = unseen_cause(text, error.lineno) or "Check for a stray or missing comma, a comment or single quotes."
            raise self._refusal(f"not valid JSON: {error.msg}. {hint}", error.lineno) from None
        except RecursionError:
            raise self._refusal(TOO_DEEP, None) from None

    def _events(self) -> Iterator[Any]:
        events = iter(_LOADER(self._text).get_event, None)
        return itertools.chain(itertools.islice(events, MAX_VALUES), map(self._refuse_surplus, events))

    def _refuse_surplus(self, event: Any) -> NoReturn:
        message = f"the file holds more than the limit of {MAX_VALUES:,} keys and values. Split it."
        raise self._refusal(message, event.start_mark.line + 1)

    def _build(self) -> list[Any]:
        """Straight from the parser's events, which is several times faster than PyYAML's constructor."""
        documents: list[Any] = []
        holder: Any = documents
        key = _NO_KEY
        stack: list[tuple[Any, Any, str | None]] = []
        anchors: dict[str, Any] = {}
        sizes: dict[int, tuple[int, int, int]] = {}
        values = characters = 0
        for event in self._events():
            kind, value = type(event), None
            if kind is yaml.ScalarEvent:
                value = event.value
                if event.implicit[0] and (key is not _NO_KEY or type(holder) is list):
                    value = None if value in _NULLS else Bare(value) if Bare.pattern.fullmatch(value) else value
                elif event.tag:
                    value = self._tagged(event)
                if event.anchor:
                    anchors[event.anchor] = value
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                if event.tag:
                    self._tagged(event)
                stack.append((holder, key, event.anchor))
                holder, key = ([] if kind is yaml.SequenceStartEvent else Lined()), _NO_KEY
                if kind is yaml.MappingStartEvent:
                    holder.line = event.start_mark.line + 1
                if len(stack) > MAX_DEPTH:
                    raise self._refusal(TOO_DEEP, event.start_mark.line + 1)
                continue
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                value = self._merged(holder) if kind is yaml.MappingEndEvent and "<<" in holder else holder
                holder, key, anchor = stack.pop()
                if anchor:
                    anchors[anchor] = value
            elif kind is yaml.AliasEvent:
                line = event.start_mark.line + 1
                if event.anchor not in anchors:
                    raise self._refusal(
                        f"no anchor &{event.anchor} ends before this. Define it, or quote the text.", line
                    )
                value = anchors[event.anchor]
                held, length, depth = size(value, sizes)
                values, characters = values + held, characters + length
                if values > MAX_ALIASED_VALUES or characters > MAX_ALIASED_CHARACTERS or depth + len(stack) > MAX_DEPTH:
                    limits = (
                        f"{MAX_ALIASED_VALUES:,} values, {MAX_ALIASED_CHARACTERS:,} characters or {MAX_DEPTH} levels"
                    )
                    raise self._refusal(f"aliases expand past the limit of {limits}. Use fewer of them.", line)
            else:
                continue
            if type(holder) is list:
                holder.append(value)
            elif key is not _NO_KEY:
                holder[key], key = value, _NO_KEY
            elif not isinstance(value, str):
                message = 'a key must be text. Quote a value that starts with { or [, such as "{{name}}".'
                raise self._refusal(message, event.start_mark.line + 1)
            else:
                key = str(value)
                if key in holder and len(self.problems) < MAX_MISTAKES:
                    message = f'the key "{key}" is given twice, and only one would count. Join them, or use a list.'
                    self.problems.append(Problem(message, self.file, event.start_mark.line + 1))
        return [document for document in documents if document is not None]

    def _tagged(self, event: Any) -> Any:
        """Nothing is ever built from a tag, and one that is ignored would change the meaning unseen."""
        name, value = event.tag.removeprefix("tag:yaml.org,2002:"), getattr(event, "value", "")
        if name in ("int", "float", "bool") and Bare.pattern.fullmatch(value):
            return Bare(value)
        if name not in ("str", "seq", "map", "null") and len(self.problems) < MAX_MISTAKES:
            message = f'the YAML tag "{name[:80]}" is not supported. Put text that starts with ! in quotes.'
            self.problems.append(Problem(message, self.file, event.start_mark.line + 1))
        return None if name == "null" else value

    def _merged(self, mapping: Lined) -> Lined:
        bases = mapping.pop("<<")
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._refusal("`<<` merges mappings only. Point it at one.", mapping.line)
            mapping.update({key: value for key, value in base.items() if key not in mapping})
        return mapping

    def _places(self) -> Iterator[tuple[Location, int]]:
        """The line of every key and list item. Only a file with mistakes pays for this."""
        path: list[Any] = [0]
        for event in self._events():
            if isinstance(event, yaml.CollectionEndEvent):
                path.pop()
            elif not isinstance(event, yaml.NodeEvent) or (len(path) == 1 and getattr(event, "value", 1) == ""):
                continue
            else:
                is_key = path[-1] is _NO_KEY
                if is_key:
                    path[-1] = getattr(event, "value", "")
                if is_key or isinstance(path[-1], int):
                    yield tuple(path), event.start_mark.line + 1  # type: ignore[union-attr]
                if isinstance(event, yaml.CollectionStartEvent):
                    path.append(0 if isinstance(event, yaml.SequenceStartEvent) else _NO_KEY)
                if is_key or isinstance(event, yaml.CollectionStartEvent):
                    continue
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else _NO_KEY


def _json_as_yaml(text: str) -> str:
    """JSON, respelled where YAML would read it otherwise. Every line stays where it is."""

    def respell(match: re.Match[str]) -> str:
        if match[0] == "\t":
            return " "
        character = json.loads(f'"{match[0]}"')
        return f"\\U{0xFFFD if 0xD800 <= ord(character) < 0xE000 else ord(character):08x}"

    pair = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    half = r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
    return re.sub(rf"\t|\\\\|{pair}|{half}|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", respell, text)


def size(value: Any, known: dict[int, tuple[int, int, int]] | None = None) -> tuple[int, int, int]:
    """The values, characters and depth of something with its aliases written out."""
    if not isinstance(value, dict | list):
        return 1, len(value) if isinstance(value, str) else 0, 0
    known = {} if known is None else known
    if id(value) not in known:
        parts = [size(item, known) for item in (value.values() if isinstance(value, dict) else value)]
        values, length, depth = zip(*parts, (1, 0, 0), strict=True)
        known[id(value)] = sum(values), sum(length), max(depth) + 1
    return known[id(value)]
