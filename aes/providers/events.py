"""Server-sent events."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aes.data.exchange import Reply

_BLANK_LINE = re.compile(r"\r\n\r\n|\n\n|\r\r")
_LINE_END = re.compile(r"\r\n|\n|\r")
_LAST_EVENT = re.compile(r'data: ?\[DONE\]|"type": ?"(message_stop|response\.(completed|incomplete|failed))"')


def split_events(text: str) -> list[str]:
    """The stream cut after each event. The pieces join to the same text."""
    ends = [match.end() for match in _BLANK_LINE.finditer(text)]
    pieces = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def data_of(event: str) -> Any:
    """The JSON that one event carries, or None."""
    lines = [line[5:] for line in _LINE_END.split(event) if line.startswith("data:")]
    try:
        return json.loads("\n".join(lines)) if lines else None
    except (ValueError, RecursionError):
        return None


def events(reply: Reply) -> Iterator[dict[str, Any]]:
    return (data for data in map(data_of, reply.text) if isinstance(data, dict))


def is_finished(pieces: list[str]) -> bool:
    """Whether a model's stream reached its last event, after which SDKs close it without reading on."""
    return bool(pieces and _BLANK_LINE.search(pieces[-1]) and _LAST_EVENT.search(pieces[-1]))


def json_body(reply: Reply) -> Any:
    """The body of a reply that is not a stream, or None where it is not JSON."""
    if reply.layout:
        return reply.json
    try:
        return json.loads("".join(reply.text))
    except (ValueError, RecursionError):
        return None
