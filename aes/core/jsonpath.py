"""Paths into JSON, for checks, `ignore` and HTTP agents alike.

A path is a plain name, or in the part of JSONPath (RFC 9535) that jsonpath-ng gets right. Checks take no other.
`ignore` and HTTP agents are `lenient`: they also take whatever else that library can parse, as it reads it.
"""

import contextlib
import functools
import re
from typing import Any

from aes.core.fields import Location, checked_pattern
from aes.core.text import quote

MISSING: Any = object()
"""In place of a value that is not there, which differs from null."""

_NAME = r"[^\W\d][\w-]*"
_TEXT = r"""'[^'\\\x00-\x1f]*'|"[^"\\\x00-\x1f]*\""""
_INDEX = r"(?:0|-?[1-9]\d{0,14})"
_SINGLE = rf"(?:\.{_NAME}|\[ *(?:{_TEXT}|{_INDEX}) *\])*"
_ONE_VALUE = re.compile(rf"\${_SINGLE}")
_LITERAL = rf"(?:{_TEXT}|-?(?:0|[1-9]\d*)(?:\.\d+)?|true|false|null)"
_TEST = rf"(?:[@$]{_SINGLE} *(?:(?:[=!<>]=|[<>]) *(?:{_LITERAL}|[@$]{_SINGLE})|=~ *(?:{_TEXT}))|!?@{_SINGLE})"
_FILTER = rf"\?[ (]*{_TEST}(?:[ )]*(?:&&|\|\|)[ (]*{_TEST})*[ )]*"
_SLICE = rf"{_INDEX}? *: *{_INDEX}?(?: *: *{_INDEX}?)?"
_SELECTOR = rf"\[ *(?:\*|(?:{_TEXT})(?: *, *(?:{_TEXT}))*|{_INDEX}(?: *, *{_INDEX})*|{_SLICE}|{_FILTER}) *\]"
_TRUSTED = rf"\$(?:\.\.?(?:{_NAME}|\*)|(?:\.\.)?{_SELECTOR})*"
"""The library also takes paths that the standard does not, and reads some that it does in its own way."""
HINT = (
    "Use names (.name, or ['any name']), indexes ([0], [-1], [1:3]), wildcards ([*], ..name) "
    "and filters that compare a name with a value ([?(@.price < 10)])"
)


def validate(path: str, *, lenient: bool = False) -> str:
    """Return the path, or raise `ValueError`, with a hint, for one that could give a wrong result."""
    if lenient and _parsed(path) is not None:
        return path
    if not path.startswith("$"):
        if any(mark in path for mark in ("[*]", ".*", "[?")):
            raise ValueError(f"wildcards and filters need a JSONPath. Write $.{path}")
    elif "\\" in path:
        raise ValueError(f"{quote(path)} holds a backslash, which would be misread. Write plain names, as in a.b")
    elif _trusted(path) is None:
        raise ValueError(f"{quote(path)} is not a JSONPath that aes can follow. {HINT}")
    return path


def path_text(place: Location) -> str:
    """Return keys and indexes as a JSONPath for a message, such as `$.items[0].name`."""
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)


def names_one_value(path: str) -> bool:
    """Whether the path is free of wildcards, slices and filters."""
    return not path.startswith("$") or bool(_ONE_VALUE.fullmatch(path))


def first_name(path: str) -> str:
    """Return the top-level key under which all matches of a JSONPath lie, or "" if there is no single one."""
    found = re.match(rf"\$\.({_NAME})", path)
    return found[1] if found and _trusted(path) is not None else ""


def find(path: str, data: Any, *, lenient: bool = False) -> list[Any]:
    """Return every value at a path that `validate` has accepted."""
    is_name = not path.startswith("$")
    if is_name and (value := _named(path, data)) is not MISSING:
        return [value]
    return [] if is_name and not lenient else [match.value for match in _matches(path, data)]


def places(path: str, data: Any) -> list[tuple[Any, str | int]]:
    """For each value at a JSONPath, the mapping or list that holds it, and its key or index there."""
    found: list[tuple[Any, str | int]] = []
    for match in _matches(path, data):
        holder = match.context.value if match.context else None
        if isinstance(holder, dict | list):
            keys = getattr(match.path, "fields" if isinstance(holder, dict) else "indices", ())
            found += [(holder, key) for key in keys]
    return found


def _matches(path: str, data: Any) -> list[Any]:
    if (trusted := _trusted(path)) is not None:
        return list(trusted.find(data))
    parsed = _parsed(path)
    try:
        return [] if parsed is None else list(parsed.find(data))
    except (LookupError, TypeError):  # The library's extensions index whatever they meet.
        return []


@functools.cache
def _trusted(path: str) -> Any:
    """Parse a path of the part of JSONPath that the library reads right. Returns None for any other."""
    if not re.fullmatch(_TRUSTED, path):
        return None
    try:
        for pattern in re.findall(rf"=~ *({_TEXT})", path):
            checked_pattern(pattern[1:-1])
    except ValueError:
        return None
    return _parsed(re.sub(rf"{_TEXT}|(\.?)\.({_NAME})", _in_brackets, path))


def _in_brackets(match: re.Match[str]) -> str:
    """Respell `.name` as `['name']`, since the library takes some bare names for its own words, or for sums."""
    return f"{match[1] * 2}['{match[2]}']" if match[2] else match[0]


@functools.cache
def _parsed(path: str) -> Any:
    """Parse any path as the library does. Returns None where it cannot."""
    from jsonpath_ng.exceptions import JSONPathError
    from jsonpath_ng.ext import parse

    with contextlib.suppress(JSONPathError, re.error, ValueError, OverflowError, RecursionError):
        return parse(path)
    return None


def _named(name: str, data: Any) -> Any:
    """Look up a key as it is written, or else names joined by dots, with `.0` or `[0]` for an item of a list."""
    if isinstance(data, list):
        data = {str(index): item for index, item in enumerate(data)}
    if not isinstance(data, dict):
        return MISSING
    if name in data:
        return data[name]
    name = re.sub(r"\[(\d+)\]", r".\1", name).removeprefix(".")
    inner = (_named(name[len(key) + 1 :], data[key]) for key in data if name.startswith(f"{key}."))
    return next((value for value in inner if value is not MISSING), data.get(name, MISSING))
