"""Paths into JSON: plain names, and the part of JSONPath (RFC 9535) that jsonpath-ng gets right."""

import contextlib
import functools
import re
from typing import Any

from aes.data.fields import checked_pattern
from aes.data.text import quote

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
_TRUSTED = re.compile(rf"\$(?:\.\.?(?:{_NAME}|\*)|(?:\.\.)?{_SELECTOR})*")
"""The library also takes paths that the standard does not, and reads some that it does in its own way."""
_HINT = (
    "Use names (.name, or ['any name']), indexes ([0], [-1], [1:3]), wildcards ([*], ..name) "
    "and filters that compare a name with a value ([?(@.price < 10)])"
)


@functools.cache
def compiled(path: str) -> Any:
    """Raises `ValueError`, with a hint, for a path that could give a wrong result."""
    from jsonpath_ng.exceptions import JSONPathError
    from jsonpath_ng.ext import parse

    if "\\" in path:
        raise ValueError(f"{quote(path)} holds a backslash, which would be misread. Write plain names, as in a.b")
    if _TRUSTED.fullmatch(path):
        # The library takes some names for its own words, or for sums. In quotes each is only a name.
        spelled = re.sub(rf"{_TEXT}|(\.?)\.({_NAME})", lambda m: f"{m[1] * 2}['{m[2]}']" if m[2] else m[0], path)
        with contextlib.suppress(JSONPathError, ValueError, RecursionError):
            for pattern in re.findall(rf"=~ *({_TEXT})", path):
                checked_pattern(pattern[1:-1])
            return parse(spelled)
    raise ValueError(f"{quote(path)} is not a JSONPath that aes can follow. {_HINT}")


def names_one_value(path: str) -> bool:
    return not path.startswith("$") or bool(_ONE_VALUE.fullmatch(path))


def find(path: str, data: Any) -> list[Any]:
    """Every value at a path."""
    if path.startswith("$"):
        return [match.value for match in compiled(path).find(data)]
    return [] if (value := _named(path, data)) is MISSING else [value]


def _named(name: str, data: Any) -> Any:
    """A key as it is written, or else names joined by dots, with `.0` or `[0]` for an item of a list."""
    if isinstance(data, list):
        data = {str(index): item for index, item in enumerate(data)}
    if not isinstance(data, dict):
        return MISSING
    if name in data:
        return data[name]
    name = re.sub(r"\[(\d+)\]", r".\1", name).removeprefix(".")
    inner = (_named(name[len(key) + 1 :], data[key]) for key in data if name.startswith(f"{key}."))
    return next((value for value in inner if value is not MISSING), data.get(name, MISSING))
