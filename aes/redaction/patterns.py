"""Where a `redact` pattern matches, however the text is escaped."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

_JSON_ESCAPE = re.compile(r'(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])')
_URL_ESCAPE = re.compile(r"(?i)(%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})")
_FORM_ESCAPE = re.compile(r"(?i)(\+|%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})")
_SPACE_IN_A_QUERY = re.compile(r"=[^\s=&+]*+\+")


class Occurrence(NamedTuple):
    """Where a pattern matched in the text as it is written."""

    start: int
    end: int
    value: str
    """What matched, with its escapes read."""


def occurrences(pattern: re.Pattern[str], text: str) -> list[Occurrence]:
    """It sees through the escapes of a URL, and those of JSON inside a string, as tool results often are."""
    found = [Occurrence(*match.span(), match[0]) for match in pattern.finditer(text)]
    if "\\" in text and text.lstrip().startswith(("{", "[")):
        unescaped = _Unescaped(text, _JSON_ESCAPE, lambda escape: json.loads(f'"{escape}"'))
        outside_escapes = [each for each in found if each.start not in unescaped.inside_escapes]
        found = unescaped.occurrences(pattern) + outside_escapes
    if _URL_ESCAPE.search(text):
        found += _Unescaped(text, _URL_ESCAPE, lambda escape: unquote(escape)[0]).occurrences(pattern)
    if "+" in text and _SPACE_IN_A_QUERY.search(text):
        found += _Unescaped(text, _FORM_ESCAPE, lambda escape: unquote_plus(escape)[0]).occurrences(pattern)
    return found


class _Unescaped:
    """A text with each escape read as its one character, and the way back to places in the written text."""

    def __init__(self, written: str, escapes: re.Pattern[str], character_of: Callable[[str], str]) -> None:
        self.inside_escapes: set[int] = set()
        self._places: list[int] = []
        pieces = []
        start = 0
        for index, part in enumerate(escapes.split(written)):
            end = start + len(part)
            is_escape = index % 2 == 1
            if is_escape:
                pieces.append(character_of(part))
                self._places.append(start)
                self.inside_escapes.update(range(start + 1, end))
            else:
                pieces.append(part)
                self._places += range(start, end)
            start = end
        self._places.append(len(written))
        self._text = "".join(pieces)

    def occurrences(self, pattern: re.Pattern[str]) -> list[Occurrence]:
        places = self._places
        return [Occurrence(places[m.start()], places[m.end()], m[0]) for m in pattern.finditer(self._text)]
