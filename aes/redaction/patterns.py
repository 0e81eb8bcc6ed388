"""Where a `redact` pattern matches, however the text is escaped."""

import json
import re
from collections.abc import Callable
from urllib.parse import unquote

Span = tuple[int, int, str]

_ESCAPE = re.compile(r'(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])')
_PERCENT = re.compile(r"(?i)(%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})")


def matches(pattern: re.Pattern[str], text: str) -> list[Span]:
    """It sees through the escapes of a URL, and those of JSON inside a string, as tool results often are."""
    found = [(*match.span(), match[0]) for match in pattern.finditer(text)]
    if "\\" in text and text.lstrip().startswith(("{", "[")):
        unescaped, inside = _matches_through(pattern, text, _ESCAPE, lambda escape: json.loads(f'"{escape}"'))
        found = unescaped + [span for span in found if span[0] not in inside]
    if _PERCENT.search(text):
        found += _matches_through(pattern, text, _PERCENT, lambda escape: unquote(escape)[0])[0]
    return found


def _matches_through(
    pattern: re.Pattern[str], text: str, escapes: re.Pattern[str], character: Callable[[str], str]
) -> tuple[list[Span], set[int]]:
    """The matches once each escape is read as its character, and the places that lie inside an escape."""
    read: list[str] = []
    places: list[int] = []
    inside: set[int] = set()
    for index, part in enumerate(escapes.split(text)):
        start = places.pop() if places else 0
        end = start + len(part)
        read.append(character(part) if index % 2 else part)
        places += [start, end] if index % 2 else range(start, end + 1)
        inside.update(range(start + 1, end) if index % 2 else ())
    return [(places[found.start()], places[found.end()], found[0]) for found in pattern.finditer("".join(read))], inside
