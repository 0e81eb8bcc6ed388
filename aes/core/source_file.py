"""YAML and JSON files as plain data, with the line of anything in them."""

import functools
import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

import yaml

from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import (
    MAX_DEPTH,
    TOO_DEEP,
    Bare,
    Location,
    Size,
    listed,
    pasting_hint,
    size,
    unquoted,
)
from aes.core.files import read_text, shown
from aes.core.slips import CHECKED_TEXTS, slip_in_scalar
from aes.core.text import JsonObject

MAX_BYTES = 64 * 2**20
MAX_MISTAKES = 1000
MAX_VALUES = 3_000_000
MAX_ALIASED_VALUES = 5_000_000
MAX_ALIASED_CHARACTERS = 500_000_000
_TOO_MANY = f"the file holds more than the limit of {MAX_VALUES:,} keys and values. Split it."
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


class LinedDict(dict[str, Any]):
    """A mapping that knows the line on which it starts."""

    __slots__ = ("line",)
    line: int


class SourceFile:
    """A user's YAML or JSON file. Raises `InvalidInput` for one that cannot be parsed, or is past a limit.

    `values` holds each document of the file. Unquoted numbers and booleans are `Bare` text. `diagnostics` holds the
    mistakes that leave the rest readable, such as a doubled key.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.file = shown(path)
        text = read_text(path, MAX_BYTES) if text is None else text
        is_json = path.suffix.lower() == ".json" and bool(text.strip())
        self._yaml = _json_as_yaml(text) if is_json else text
        self.diagnostics: list[Diagnostic] = []
        try:
            self.values = _Parser(self._yaml, self.file, self.diagnostics, finds_slips=not is_json).documents()
        except yaml.YAMLError as error:
            if is_json:
                _check_json(text, self.file)
            raise _syntax_error(error, self._yaml, self.file) from None
        if is_json:  # Only now, when the file is known to be within the limits.
            _check_json(text, self.file)

    def line(self, place: Location, number: int = 0) -> int | None:
        """Find the line of a place in document `number`, or of the nearest place above it that exists."""
        whole = (number, *place)
        while whole and whole not in self._lines:
            whole = whole[:-1]
        return self._lines.get(whole)

    def diagnostic(self, place: Location, message: str, number: int = 0) -> Diagnostic:
        return Diagnostic(message, self.file, self.line(place, number))

    @functools.cached_property
    def unquoted(self) -> set[str]:
        """Every text that the file has without quotes. It is parsed again for this."""
        events = iter(_LOADER(self._yaml).get_event, None)
        return {event.value for event in events if type(event) is yaml.ScalarEvent and event.implicit[0]}

    @functools.cached_property
    def _lines(self) -> dict[Location, int]:
        """The line of every key and list item. The file is parsed again, so that one without mistakes pays nothing."""
        lines: dict[Location, int] = {}
        _Parser(self._yaml, self.file, [], lines).documents()
        return lines


class _Parser:
    """Builds values straight from PyYAML's events, which is several times faster than its constructor.

    It adds to `diagnostics`, and to `lines` if that is given. A place begins with the number of its document.
    """

    def __init__(
        self,
        text: str,
        file: str,
        diagnostics: list[Diagnostic],
        lines: dict[Location, int] | None = None,
        *,
        finds_slips: bool = False,
    ) -> None:
        self._text_lines = re.split("\r\n|[\n\r\x85\u2028\u2029]", text) if finds_slips else []
        self._file = file
        self._diagnostics = diagnostics
        self._lines = lines
        events = iter(_LOADER(text).get_event, None)
        surplus = (self._refuse(_TOO_MANY, event) for event in events)
        self._events = itertools.chain(itertools.islice(events, MAX_VALUES), surplus)
        self._anchors: JsonObject = {}
        self._sizes: dict[int, Size] = {}
        self._aliased_values = 0
        self._aliased_characters = 0

    def documents(self) -> list[Any]:
        """Return each document that is not empty."""
        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, (len(documents),))) is not None:
                documents.append(value)
        return documents

    def _value(self, event: Any, place: Location, key_event: Any = None) -> Any:
        """Read the whole of the value that begins with this event."""
        if self._lines is not None:
            self._lines[place] = _line(key_event or event)
        if type(event) is yaml.AliasEvent:
            return self._alias(event, place)
        if type(event) is not yaml.ScalarEvent:
            value = self._collection(event, place)
        elif event.implicit[0]:  # It has no quotes and no tag.
            value = None if event.value in _NULLS else unquoted(event.value)
            is_checked = value and self._text_lines and not CHECKED_TEXTS.isdisjoint(place)
            if is_checked and (slip := slip_in_scalar(event, key_event, place, self._text_lines)):
                self._note(slip, event)
        else:
            value = self._tagged(event) if event.tag else event.value
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _collection(self, start: Any, place: Location) -> Any:
        if start.tag:
            self._tagged(start)
        if len(place) > MAX_DEPTH:
            self._refuse(TOO_DEEP, start)
        if type(start) is yaml.MappingStartEvent:
            return self._mapping(start, place)
        items: list[Any] = []
        while type(event := next(self._events)) is not yaml.SequenceEndEvent:
            items.append(self._value(event, (*place, len(items))))
        return items

    def _mapping(self, start: Any, place: Location) -> LinedDict:
        mapping = LinedDict()
        mapping.line = _line(start)
        while type(event := next(self._events)) is not yaml.MappingEndEvent:
            is_simple = type(event) is yaml.ScalarEvent and not (event.tag or event.anchor)
            key = event.value if is_simple else self._value(event, (*place, ""))
            if not isinstance(key, str):
                self._refuse('a key must be text. Quote a value that starts with { or [, such as "{{name}}".', event)
            if key in mapping:
                self._note(
                    f'the key "{key}" is given twice, and only one would count. Join them, or use a list.', event
                )
            mapping[sys.intern(str(key))] = self._value(next(self._events), (*place, key), event)
        for base in listed(mapping.pop("<<")) if "<<" in mapping else ():
            if not isinstance(base, dict):
                self._refuse("`<<` merges mappings only. Point it at one.", start)
            mapping.update({key: value for key, value in base.items() if key not in mapping})
        return mapping

    def _alias(self, event: Any, place: Location) -> Any:
        if event.anchor not in self._anchors:
            self._refuse(f"no anchor &{event.anchor} ends before this. Define it, or quote the text.", event)
        values, characters, depth = size(self._anchors[event.anchor], self._sizes)
        self._aliased_values += values
        self._aliased_characters += characters
        too_large = self._aliased_values > MAX_ALIASED_VALUES or self._aliased_characters > MAX_ALIASED_CHARACTERS
        if too_large or depth + len(place) - 1 > MAX_DEPTH:
            limits = f"{MAX_ALIASED_VALUES:,} values, {MAX_ALIASED_CHARACTERS:,} characters or {MAX_DEPTH} levels"
            self._refuse(f"aliases expand past the limit of {limits}. Use fewer of them.", event)
        return self._anchors[event.anchor]

    def _tagged(self, event: Any) -> Any:
        """Read a scalar by its tag, and report any tag but YAML's basic ones: ignoring it would change the meaning."""
        name = event.tag.removeprefix("tag:yaml.org,2002:")
        value = getattr(event, "value", "")
        if name in ("int", "float", "bool") and Bare.pattern.fullmatch(value):
            return Bare(value)
        if name not in ("str", "seq", "map", "null"):
            self._note(f'the YAML tag "{name[:80]}" is not supported. Put text that starts with ! in quotes.', event)
        return None if name == "null" else value

    def _note(self, message: str, event: Any) -> None:
        if len(self._diagnostics) < MAX_MISTAKES:
            self._diagnostics.append(Diagnostic(message, self._file, _line(event)))

    def _refuse(self, message: str, event: Any) -> NoReturn:
        raise InvalidInput.at(self._file, message, _line(event))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _syntax_error(error: yaml.YAMLError, text: str, file: str) -> InvalidInput:
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    cause = getattr(error, "problem", None) or getattr(error, "reason", error)
    if "nesting depth" in str(cause):  # Newer parsers have a limit of their own, further in.
        return InvalidInput.at(file, TOO_DEEP, line)
    usual_hint = "Indent with spaces, and quote text that holds `: ` or ` #` or starts with a symbol."
    return InvalidInput.at(file, f"not valid YAML: {cause}. {pasting_hint(text, line) or usual_hint}", line)


def _check_json(text: str, file: str) -> None:
    """Refuse what is valid as YAML but not as JSON. The `len` hooks keep the parser from building anything."""
    try:
        json.loads(text, parse_int=len, parse_float=len, object_pairs_hook=len)
    except json.JSONDecodeError as error:
        hint = pasting_hint(text, error.lineno) or "Check for a stray or missing comma, a comment or single quotes."
        raise InvalidInput.at(file, f"not valid JSON: {error.msg}. {hint}", error.lineno) from None
    except RecursionError:
        raise InvalidInput.at(file, TOO_DEEP) from None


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
