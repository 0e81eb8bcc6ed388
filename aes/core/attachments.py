"""Images and other files inside messages, as short notes."""

import re
from typing import Any

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)(?:;[\w=.-]+)*;base64,([A-Za-z0-9+/=_-]{64,})")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{256,}")
_DATA_KEYS = frozenset(("data", "bytes", "blob", "base64", "file_data", "image", "images"))


def without_binary(value: Any, key: object = None) -> Any:
    """JSON data with a note, such as `[image/png, 24 KB]`, for each data URL and each file's field in base64."""
    if isinstance(value, str):
        if key in _DATA_KEYS and _BASE64.fullmatch(value):
            return _note("binary data", value)
        return _DATA_URL.sub(lambda match: _note(match[1], match[2]), value) if ";base64," in value else value
    if isinstance(value, list | tuple):
        return [without_binary(item, key) for item in value]
    if isinstance(value, dict):
        return {name: without_binary(item, name) for name, item in value.items()}
    return value


def _note(kind: str, encoded: str) -> str:
    kilobytes = len(encoded) * 3 / 4 / 1000
    return f"[{kind}, {max(round(kilobytes), 1):,} KB]"
