"""The JSON in a response, however it is framed: whole, as server-sent events, as lines, or in AWS's frames.

The content decides which it is, since SDKs pay no heed to the Content-Type and some servers get it wrong.
"""

import base64
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from aes.core.exchange import Reply
from aes.core.text import dumps, loads
from aes.providers.aws_frames import Frame, begins_with_frame, split_frames

Json = dict[str, Any]
DONE: Json = {"type": "[DONE]"}
"""Stands for the event `data: [DONE]`, which is not JSON."""

_BLANK_LINE = re.compile(r"(?:\r\n|\n|\r(?!\n)){2}")
_LINE_END = re.compile(r"\r\n|\n|\r")
_DATA_LINE = re.compile(r"(?:^|[\r\n])data:")
_OBJECT = re.compile(r"(?m)^data: ?\{")
_DONE_LINE = re.compile(r"(?m)^data: ?\[DONE\]")
_ERROR_EVENT = re.compile(r"(?m)^event: ?error\b")
_BOM = "\ufeff"


class Malformed(ValueError):
    """A response is not what any model API sends. The message says so in the user's words."""


def split_events(text: str) -> list[str]:
    """The stream cut after each event. The pieces join to the same text."""
    if "\r" in text:
        ends = [match.end() for match in _BLANK_LINE.finditer(text)]
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    else:  # The same, ten times as fast.
        *whole, rest = text.split("\n\n")
        pieces = [*[event + "\n\n" for event in whole], rest]
    return pieces if pieces[-1] else pieces[:-1]


def is_whole_event(event: str) -> bool:
    return bool(_BLANK_LINE.search(event))


def data_of(event: str) -> Any:
    """The JSON that one event carries, or None."""
    lines = _LINE_END.split(event) if "\r" in event else event.split("\n")
    data = "\n".join([line[5:] for line in lines if line[:5] == "data:"])
    return _json_or_none(data) if data and data != " [DONE]" else None


def _data_or_words(event: str) -> Any:
    """Some servers send words as they are, with no JSON around them. Those stand in a list of their own."""
    if isinstance(data := data_of(event), dict | list | str):
        return data
    lines = [line[5:].removeprefix(" ") for line in _LINE_END.split(event) if line.startswith("data:")]
    return ["\n".join(lines)] if lines and is_whole_event(event) else None


def _json_or_none(text: str | bytes) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return None


def _framed_bytes(reply: Reply) -> bytes:
    """The body, if it is in AWS's frames. Now and then those are valid UTF-8, and so were stored as text."""
    if reply.base64 or (reply.text and reply.text[0][:1] == "\0"):
        content = b"".join(reply.chunks())
        if begins_with_frame(content):
            return content
    return b""


def _lines(text: str) -> list[str]:
    """JSON text may hold U+2028 and its like, at which `splitlines` would cut."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


# Reading


def read_content(reply: Reply) -> Json | list[Json]:
    """A whole body's object, or a stream's events. An event that the stream's end cut short reached nobody.

    Raises `Malformed`.
    """
    if reply.layout:
        return _object_or_events(reply.json)
    if framed := _framed_bytes(reply):
        return [_frame_event(frame) for frame in split_frames(framed)[0]]
    if reply.base64:
        raise Malformed("the response is not text")
    text = "".join(reply.text).lstrip(_BOM)
    first = text.lstrip()[:1]
    if not first:
        raise Malformed("the response is empty")
    if first == "<":
        raise Malformed("the response is a web page")
    if first not in "{[":
        return _sent_events(text)
    if (whole := _json_or_none(text)) is not None:
        return _object_or_events(whole)
    return _line_events(text)


def _object_or_events(value: Any) -> Json | list[Json]:
    if isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return value
    raise Malformed("the response holds no answer")


def _sent_events(text: str) -> list[Json]:
    events = []
    reports_error = "error" in text
    for piece in split_events(text):
        data = data_of(piece)
        if reports_error and _ERROR_EVENT.search(piece) and not (isinstance(data, dict) and data.get("error")):
            events.append({"error": data or " ".join(piece.split())})
        elif isinstance(data, dict):
            events.append(data)
        elif _DONE_LINE.search(piece) and not _OBJECT.search(piece):
            events.append(DONE)
        elif _OBJECT.search(piece) and (is_whole_event(piece) or len(_DATA_LINE.findall(piece)) > 1):
            raise Malformed("an event of the stream is not JSON")
    if not events:
        raise Malformed("the response is neither JSON nor a stream of events")
    return events


def _line_events(text: str) -> list[Json]:
    lines = [line for line in _lines(text) if line.strip()]
    events = [_json_or_none(line) for line in lines]
    if events[-1] is None and not lines[-1].endswith("\n"):
        events.pop()
    if not events or not all(isinstance(event, dict) for event in events):
        raise Malformed("the response is JSON that is cut short or damaged")
    return events


def _frame_event(frame: Frame) -> Json:
    if frame.header(":message-type") in ("exception", "error"):
        said = _json_or_none(frame.payload)
        message = said.get("message") if isinstance(said, dict) else frame.header(":error-message")
        kind = frame.header(":exception-type") or frame.header(":error-code")
        return {"error": {"type": kind, "message": message or kind}}
    if not isinstance(data := _frame_data(frame), dict):
        raise Malformed("an event of the stream is not JSON")
    return data


def _chunk_text(frame: Frame) -> str | None:
    """What a `chunk` event holds in base64: a model's own event, or an agent's text."""
    if frame.header(":event-type") == "chunk":
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return base64.b64decode(loads(frame.payload)["bytes"]).decode(errors="surrogateescape")
    return None


def _frame_data(frame: Frame) -> Any:
    """`{event type: payload}`, as boto3 gives it; but a model's own event as it is."""
    payload = _json_or_none(frame.payload)
    if (text := _chunk_text(frame)) is not None:
        inner = _json_or_none(text)
        return inner if isinstance(inner, dict) else {"chunk": payload | {"bytes": text}}
    return None if payload is None else {frame.header(":event-type"): payload}


# Writing back

ChangeEvents = Callable[[list[Any]], list[Any]]
ChangeText = Callable[[str], str]
DROPPED = object()
"""What a `ChangeEvents` gives in place of an event that is to be left out."""


def rewrite_events(reply: Reply, change: ChangeEvents, change_text: ChangeText) -> Reply | None:
    """The reply with its events changed, and framed as before. None where its body is no stream.

    `change` gets the JSON of all events at once, and may alter it in place. An event that it leaves as it is keeps
    its bytes. `change_text` gets whatever is not JSON, such as a comment or an event that was cut short.
    """
    if framed := _framed_bytes(reply):
        content = _rewritten_frames(framed, change, change_text)
        return reply if content == framed else replace(reply, text=[], base64=base64.b64encode(content).decode())
    text = "".join(reply.text)
    if not text:
        return None
    mark = _BOM if text.startswith(_BOM) else ""
    text = text.removeprefix(mark)
    if not reply.streamed and text.lstrip()[:1] == "{":
        pieces = _lines(text)
        before = [_json_or_none(piece) for piece in pieces]
        if sum(isinstance(data, dict) for data in before) < 2:
            return None
        written = _rewritten(pieces, before, change, change_text, _line)
    elif reply.streamed or _OBJECT.search(text):
        pieces = split_events(text)
        written = _rewritten(pieces, [_data_or_words(piece) for piece in pieces], change, change_text, _sent_event)
    else:
        return None
    if written == pieces:
        return reply
    return replace(reply, text=[mark + written[0], *written[1:]])


def _rewritten(
    pieces: list[str],
    events: list[Any],
    change: ChangeEvents,
    change_text: ChangeText,
    write: Callable[[str, Any], str],
) -> list[str]:
    before = [dumps(data) for data in events]
    written = []
    for piece, old, data in zip(pieces, before, change(events), strict=True):
        if data is None:
            written.append(change_text(piece))
        elif data is not DROPPED:
            written.append(piece if dumps(data) == old else write(piece, data))
    return written


def _line(old: str, data: Any) -> str:
    return dumps(data) + old[len(old.rstrip("\r\n")) :]


def _sent_event(old: str, data: Any) -> str:
    kept = [line for line in _LINE_END.split(old) if line.startswith(("event:", "id:"))]
    was_json = isinstance(data_of(old), dict | list | str)
    text = json.dumps(data, ensure_ascii=False) if was_json else data[0]
    return "\n".join([*kept, *[f"data: {line}" for line in text.split("\n")]]) + "\n\n"


def _rewritten_frames(content: bytes, change: ChangeEvents, change_text: ChangeText) -> bytes:
    def change_bytes(raw: bytes) -> bytes:
        return change_text(raw.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    frames, rest = split_frames(content)
    events = [_frame_data(frame) for frame in frames]
    before = [dumps(data) for data in events]
    written = []
    for frame, old, data in zip(frames, before, change(events), strict=True):
        if data is DROPPED:
            continue
        if data is None:
            frame = replace(frame, payload=change_bytes(frame.payload))
        elif dumps(data) != old:
            frame = replace(frame, payload=json.dumps(_frame_payload(frame, data)).encode())
        written.append(frame.to_bytes())
    # No client reads part of a frame, and base64 that is cut short could not be searched.
    return b"".join(written) + (b"" if b'"bytes"' in rest else change_bytes(rest))


def _frame_payload(frame: Frame, data: Json) -> Any:
    """Undoes `_frame_data`."""
    text = _chunk_text(frame)
    if text is None:
        return next(iter(data.values()))
    is_event = isinstance(_json_or_none(text), dict)
    payload = loads(frame.payload) | {"bytes": json.dumps(data)} if is_event else data["chunk"]
    return payload | {"bytes": base64.b64encode(payload["bytes"].encode(errors="surrogateescape")).decode()}
