"""Long texts, lists of tools and images, each stored once for a whole recording.

A part is named by its digest, so that one which does not change keeps its name and its lines. It is one of these:

- `{"lines": [LINE]}`: a text. An edit to one line of a prompt is one line in a diff.
- `{"join": [TEXT]}`: a text in pieces, so that an image inside it is a part of its own.
- `{"value": V}`: any other value.

Data that itself has the shape of a reference, `{"$part": V}`, is written as `{"$part": [V]}`.
"""

import re
from typing import Any

from msgspec import Struct

from aes.core.text import digest, dumps, fields_of

REFERENCE = "$part"

_LONG = 200
"""Characters. A shorter value is easier to read where it is used."""
_LONG_PIECE = 2000
"""The same for the pieces of a text body. A stream's events are many, and none comes twice."""
_DEFINITIONS = frozenset({"tools", "functions", "toolConfig", "response_format", "schema"})
"""Fields that are data, not text, and the same in call after call."""
_CONTAINERS = (dict, list)
_ENCODED = re.compile(r"(?<![\w+/-])([\w+/-]{2000,}={0,2})", re.ASCII)
"""Base64. One image may come bare from a tool, and go to the model in a data URL."""


class Packer:
    """Takes the long parts out of values, and gathers them in `parts` in the order of their first use."""

    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self._texts: dict[str, dict[str, str]] = {}

    def pack(self, value: Any, long: int = _LONG) -> Any:
        """The value as plain JSON data, with references in place of its long parts."""
        if isinstance(value, str):
            return self._text(value) if len(value) >= long else value
        if isinstance(value, list | tuple):
            return [self.pack(item, long) for item in value]
        if isinstance(value, Struct):
            value = fields_of(value)
        if not isinstance(value, dict):
            return value
        if _is_reference(value):  # It only looks like one. The list tells it apart.
            return {REFERENCE: [self.pack(value[REFERENCE])]}
        return {key: self._field(key, item) for key, item in value.items()}

    def _field(self, key: str, value: Any) -> Any:
        is_text_body = key == "text" and isinstance(value, list)
        packed = self.pack(value, _LONG_PIECE if is_text_body else _LONG)
        if key in _DEFINITIONS and len(dumps(packed)) >= _LONG:
            return self._store({"value": packed})
        return packed

    def _text(self, text: str) -> dict[str, str]:
        if text not in self._texts:
            pieces = [piece for piece in _ENCODED.split(text) if piece]
            part = {"lines": text.split("\n")} if len(pieces) == 1 else {"join": self.pack(pieces)}
            self._texts[text] = self._store(part)
        return self._texts[text]

    def _store(self, part: dict[str, Any]) -> dict[str, str]:
        name = digest(dumps(part), 16)
        self.parts.setdefault(name, part)
        return {REFERENCE: name}


class Unpacker:
    """Puts the parts back. Every use of a part gets the same object."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts
        self._values: dict[str, Any] = {}

    def unpack(self, value: Any) -> Any:
        """The value is changed in place. Raises `LookupError` or `TypeError` where a part is missing or damaged."""
        kind = type(value)
        if kind is dict and REFERENCE in value and _is_reference(value):
            return self._referred_to(value[REFERENCE])
        if kind in _CONTAINERS:
            for place, item in value.items() if kind is dict else enumerate(value):
                if type(item) in _CONTAINERS:
                    value[place] = self.unpack(item)
        return value

    def _referred_to(self, name: Any) -> Any:
        if isinstance(name, list):
            return {REFERENCE: self.unpack(name[0])}
        if name not in self._values:
            self._values[name] = self._value(self._parts[name])
        return self._values[name]

    def _value(self, part: dict[str, Any]) -> Any:
        if "lines" in part:
            return "\n".join(part["lines"])
        if "join" in part:
            return "".join(self.unpack(part["join"]))
        return self.unpack(part["value"])


def _is_reference(value: dict[str, Any]) -> bool:
    return len(value) == 1 and REFERENCE in value
