"""Writing cases as YAML that aes reads back as it was: text is quoted, and `Bare` text is not."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aes.core.fields import Bare
from aes.core.text import JsonObject

_PLAIN_KEY = re.compile(r"(?!(null|true|false|yes|no|on|off)$)[a-z_$][\w.]*", re.ASCII | re.IGNORECASE)
_MISREAD = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
"""The characters that JSON leaves as they are, and that YAML refuses or takes for line breaks."""


def case_lines(written: JsonObject, indent: str = "  ") -> Iterator[str]:
    """Yield a case, or one of its turns, as an item of a list. Each turn and each check gets a line."""
    for index, (key, value) in enumerate(written.items()):
        start = f"{indent}{' ' if index else '-'} {key}:"
        if key not in ("turns", "expect"):
            yield f"{start} {as_yaml(value)}\n"
        elif value:
            yield f"{start}\n"
            yield from _parts(key, value, f"{indent}    ")


def _parts(key: str, value: Any, indent: str) -> Iterator[str]:
    if key == "turns":
        return (line for turn in value for line in case_lines(turn, indent))
    if isinstance(value, dict):
        return (f"{indent}{name}: {as_yaml(check)}\n" for name, check in value.items())
    return (f"{indent}- {as_yaml(group)}\n" for group in value)


def as_yaml(value: Any) -> str:
    """Write a value on one line. Raises `TypeError` for one that is not JSON data."""
    if isinstance(value, dict):
        pairs = (f"{key if _PLAIN_KEY.fullmatch(key) else as_yaml(key)}: {as_yaml(value[key])}" for key in value)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, Bare):
        return value
    return _MISREAD.sub(lambda match: escaped(match[0]), json.dumps(value, ensure_ascii=False))


def escaped(character: str) -> str:
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
