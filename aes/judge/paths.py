"""Paths into JSON: plain names, and the part of JSONPath (RFC 9535) that jsonpath-ng gets right."""

import functools
import re
from typing import Any

from aes.judge.values import MISSING

_NAME = r"[A-Za-z_][\w-]*"
_TEXT = r"""'[^'\\\x00-\x1f]*'|"[^"\\\x00-\x1f]*\""""
_INDEX = r"(?:0|-?[1-9]\d{0,14})"
_SINGLE = rf"(?:\.{_NAME}|\[ *(?:{_TEXT}|{_INDEX}) *\])*"
_ONE_VALUE = re.compile(rf"\${_SINGLE}")


@functools.cache
def compiled(path: str) -> Any:
    """Raises `ValueError`, with a hint, for a path that could give a wrong result."""
    from jsonpath_ng.exceptions import JSONPathError
    from jsonpath_ng.ext import parse

    try:
        return parse(path)
    except JSONPathError as error:
        raise ValueError(f"{path} is not a JSONPath: {error}") from None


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
