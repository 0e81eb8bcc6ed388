"""The JSON in a model's response, whole or as server-sent events."""

import re
from collections.abc import Callable
from typing import Any

from aes.data.exchange import Reply
from aes.data.text import loads

_BLANK_LINE = re.compile(r"(?:\r\n|\n|\r(?!\n)){2}")
_LINE_END = re.compile(r"\r\n|\n|\r")
_OBJECT = re.compile(r"(?m)^data: ?\{")
_LAST_EVENT = re.compile(r'data: ?\[DONE\]|"type": ?"(message_stop|response\.(completed|incomplete|failed))"')


def split_events(text: str) -> list[str]:
    """The stream cut after each event. The pieces join to the same text."""
    if "\r" in text:
        ends = [match.end() for match in _BLANK_LINE.finditer(text)]
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    else:  # The same, ten times as fast.
        *whole, rest = text.split("\n\n")
        pieces = [*[event + "\n\n" for event in whole], rest]
    return pieces if pieces[-1] else pieces[:-1]


def data_of(event: str) -> Any:
    """The JSON that one event carries, or None."""
    lines = _LINE_END.split(event) if "\r" in event else event.split("\n")
    data = "\n".join([line[5:] for line in lines if line[:5] == "data:"])
    try:
        return loads(data) if data and data != " [DONE]" else None
    except (ValueError, RecursionError):
        return None


def is_finished(pieces: list[str]) -> bool:
    """Whether a model's stream reached its last event, after which SDKs close it without reading on."""
    return bool(pieces and _BLANK_LINE.search(pieces[-1]) and _LAST_EVENT.search(pieces[-1]))


def read_body(reply: Reply, gather: Callable[[list[dict[str, Any]]], dict[str, Any]]) -> dict[str, Any]:
    """The body of a reply. `gather` turns a stream into the body that it would have had unstreamed.

    The content decides which it is, since SDKs pay no heed to the Content-Type and some servers get it wrong.
    """
    body = reply.json
    if not reply.layout:
        text = b"".join(reply.chunks()).decode("utf-8-sig") if reply.base64 else "".join(reply.text).lstrip("\ufeff")
        body = loads(text) if text.lstrip()[:1] in ("{", "[") else _events(text)
    return body if isinstance(body, dict) else gather(body)


def _events(text: str) -> list[dict[str, Any]]:
    events = []
    for piece in split_events(text):
        if isinstance(data := data_of(piece), dict):
            events.append(data)
        elif _OBJECT.search(piece) and (_BLANK_LINE.search(piece) or len(_OBJECT.findall(piece)) > 1):
            raise ValueError("an event is not JSON")  # One that the stream's end cut short reached nobody.
    if not events:
        raise ValueError("no events")
    return events
