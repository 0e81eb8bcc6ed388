"""Values as text: JSON, digests, and excerpts for messages."""

import bisect
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic_core import from_json, to_json, to_jsonable_python

T = TypeVar("T")


@functools.cache
def _defaults(kind: type) -> tuple[tuple[str, Any], ...]:
    missing = dataclasses.MISSING
    return tuple(
        (field.name, field.default if field.default_factory is missing else field.default_factory())
        for field in dataclasses.fields(kind)
    )


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of one of aes's dataclasses, leaving out those that hold their default."""
    return {
        name: held
        for name, default in _defaults(type(value))  # type: ignore[arg-type]
        if (held := getattr(value, name)) is not default and (type(held) is not type(default) or held != default)
    }


dumps: Callable[[Any], str] = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False, default=fields_of
).encode
"""Compact JSON for JSON values and aes's dataclasses."""


def quick_dumps(value: Any, exclude: set[str] | None = None) -> str:
    """Several times faster than `dumps`. Its spelling may change with pydantic, so take no digest of it."""
    try:
        if not hasattr(value, "__dataclass_fields__"):
            return to_json(value).decode()
        serialise: Callable[..., bytes] = _adapter(type(value)).serializer.to_json  # type: ignore[arg-type]
        return serialise(value, exclude=exclude, exclude_defaults=True, warnings=False).decode()
    except ValueError:  # Half a surrogate pair cannot be UTF-8, but JSON can spell it.
        fields = {k: v for k, v in fields_of(value).items() if k not in exclude} if exclude else value
        return dumps(fields).encode("utf-8", "backslashreplace").decode()


def loads(text: str | bytes) -> Any:
    """`json.loads`, faster. The standard parser has the last word, as it accepts more and names the line."""
    try:
        return from_json(text)
    except (ValueError, TypeError):
        return json.loads(text)


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def build(kind: type[T], data: Any) -> T:
    """The reverse of `dumps`, from parsed JSON. Raises `ValueError` for data of another shape."""
    built: T = _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    return built


def jsonable(value: Any) -> Any:
    """A user's value as plain JSON data; what has no JSON form becomes its text."""
    if value is None or type(value) is str:
        return value
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def as_text(value: Any) -> str:
    """Text as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def digest(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def clip(text: str, most: int = 200) -> str:
    """The start of a text. It never ends inside a word: half a secret would escape redaction."""
    if len(text) <= most:
        return text
    end = most
    while end and re.fullmatch(r"[!#-~]{2}", text[end - 1 : end + 1]):
        end -= 1
    return f"{text[:end].rstrip()}… ({len(text):,} characters)"


def quote(value: Any, most: int = 200) -> str:
    """A value on one line, for a message."""
    if isinstance(value, str):
        return json.dumps(clip(value, most), ensure_ascii=False)
    return clip(as_text(value), most)


def common_start(a: str, b: str) -> int:
    """How many characters two texts share before they differ."""
    return bisect.bisect(range(min(len(a), len(b))), False, key=lambda at: a[: at + 1] != b[: at + 1])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text that stays text in a terminal, a CI log or XML: controls are spelled out, and commands defused."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    return re.sub(r"(?m)^([^\S\n]*:):", r"\1\\:", text).replace("##[", "##\\[")
