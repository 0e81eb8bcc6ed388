"""Reads and rewrites the JSON in a response: a whole body, server-sent events, JSON Lines or AWS's binary frames.

The content decides which it is, since SDKs ignore the Content-Type and some servers get it wrong.
"""

import base64
import contextlib
import json
import re
import struct
from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from aes.core.exchange import Reply
from aes.core.text import JsonObject, dumps, loads

DONE: JsonObject = {"type": "[DONE]"}
"""Stands for the event `data: [DONE]`, which is not JSON."""
NO_ANSWER = "the response holds no answer"

_BLANK_LINE = re.compile(r"(?:\r\n|\n|\r(?!\n)){2}")
_LINE_END = re.compile(r"\r\n|\n|\r")
_DATA_LINE = re.compile(r"(?:^|[\r\n])data:")
_OBJECT = re.compile(r"(?m)^data: ?\{")
_DONE_LINE = re.compile(r"(?m)^data: ?\[DONE\]")
_ERROR_EVENT = re.compile(r"(?m)^event: ?error\b")
_BOM = "\ufeff"
_LENGTHS = struct.Struct(">II")
"""A frame starts with its whole length and that of its headers."""
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4
_Piece = TypeVar("_Piece")


class Malformed(ValueError):
    """A response is not what any model API sends. The message says so in the user's words."""


def split_events(text: str) -> list[str]:
    """The stream cut after each event. The pieces join to the same text."""
    if "\r" in text:
        ends = [match.end() for match in _BLANK_LINE.finditer(text)]
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    else:  # The same, ten times as fast.
        *whole, rest = text.split("\n\n")
        pieces = [event + "\n\n" for event in whole] + [rest]
    return pieces if pieces[-1] else pieces[:-1]


def is_whole_event(event: str) -> bool:
    return bool(_BLANK_LINE.search(event))


def data_of(event: str) -> Any:
    """The JSON that one event carries, or None."""
    lines = _LINE_END.split(event) if "\r" in event else event.split("\n")
    data = "\n".join([line[5:] for line in lines if line[:5] == "data:"])
    return _json_or_none(data) if data and data != " [DONE]" else None


def _data_or_text(event: str) -> Any:
    """An event's JSON. Where a server sends plain text in its place, a list that holds the text."""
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
    """The body if it is in AWS's frames, and otherwise empty. Frames that are valid UTF-8 were stored as text."""
    may_be_framed = reply.base64 or (reply.text and reply.text[0][:1] == "\0")
    content = b"".join(reply.chunks()) if may_be_framed else b""
    return content if content[:_PRELUDE_BYTES] == _with_checksum(content[: _LENGTHS.size]) else b""


def _lines(text: str) -> list[str]:
    """Split at line feeds only. `splitlines` would also cut at U+2028, which JSON text may hold."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


# Reading


def read_content(reply: Reply) -> JsonObject | list[JsonObject]:
    """A whole body's object, or a stream's events. A last event that is cut short is dropped, as SDKs drop it.

    Raises `Malformed`.
    """
    if reply.layout:
        return _object_or_events(reply.json)
    if framed := _framed_bytes(reply):
        return [_frame_event(frame) for frame in _split_frames(framed)[0]]
    if reply.base64:
        raise Malformed("the response is not text")
    text = "".join(reply.text).lstrip(_BOM)
    first = text.lstrip()[:1]
    if not first:
        raise Malformed("the response is empty")
    if first == "<":
        raise Malformed("the response is a web page")
    if first not in "{[":
        return _server_sent_events(text)
    if (whole := _json_or_none(text)) is not None:
        return _object_or_events(whole)
    return _line_events(text)


def _object_or_events(value: Any) -> JsonObject | list[JsonObject]:
    if isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return value
    raise Malformed(NO_ANSWER)


def _server_sent_events(text: str) -> list[JsonObject]:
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


def _line_events(text: str) -> list[JsonObject]:
    lines = [line for line in _lines(text) if line.strip()]
    events = [_json_or_none(line) for line in lines]
    if events[-1] is None and not lines[-1].endswith("\n"):
        events.pop()
    if not events or not all(isinstance(event, dict) for event in events):
        raise Malformed("the response is JSON that is cut short or damaged")
    return events


# Rewriting

ChangeEvents = Callable[[list[Any]], list[Any]]
DROPPED = object()
"""What a `ChangeEvents` gives in place of an event that is to be left out."""


def rewrite_events(reply: Reply, change: ChangeEvents, change_text: Callable[[str], str]) -> Reply | None:
    """The reply with its events changed, and framed as before. None where its body is no stream.

    `change` gets the JSON of all events at once, and may alter it in place. An event that it leaves as it is keeps
    its bytes. `change_text` gets whatever is not JSON, such as a comment or an event that was cut short.
    """
    if framed := _framed_bytes(reply):
        content = _rewrite_frames(framed, change, change_text)
        return reply if content == framed else replace(reply, text=[], base64=base64.b64encode(content).decode())
    text = "".join(reply.text)
    if not text:
        return None
    mark = _BOM if text.startswith(_BOM) else ""
    text = text.removeprefix(mark)
    if not reply.streamed and text.lstrip()[:1] == "{":
        pieces = _lines(text)
        events = list(map(_json_or_none, pieces))
        if sum(isinstance(data, dict) for data in events) < 2:
            return None
        written = _rewrite_pieces(pieces, events, change, change_text, _write_line)
    elif reply.streamed or _OBJECT.search(text):
        pieces = split_events(text)
        written = _rewrite_pieces(pieces, list(map(_data_or_text, pieces)), change, change_text, _write_event)
    else:
        return None
    return reply if written == pieces else replace(reply, text=[mark + written[0], *written[1:]])


def rewrite_json(reply: Reply, content: Any, change: ChangeEvents) -> Reply:
    """As `rewrite_events`, for a reply that is no stream and whose JSON is `content`."""
    before = dumps(content)
    copy = loads(before)
    changed = change(copy) if isinstance(copy, list) else change([copy])[0]
    return reply if dumps(changed) == before else replace(reply, layout=reply.layout or "spaced", json=changed, text=[])


def _rewrite_pieces(
    pieces: list[_Piece],
    events: list[Any],
    change: ChangeEvents,
    change_other: Callable[[_Piece], _Piece],
    write: Callable[[_Piece, Any], _Piece],
) -> list[_Piece]:
    """Return the pieces with their events changed. `events` has each piece's JSON, or None for `change_other`."""
    before = [dumps(data) for data in events]
    written = []
    for piece, old, data in zip(pieces, before, change(events), strict=True):
        if data is None:
            written.append(change_other(piece))
        elif data is not DROPPED:
            written.append(piece if dumps(data) == old else write(piece, data))
    return written


def _write_line(old: str, data: Any) -> str:
    return dumps(data) + old[len(old.rstrip("\r\n")) :]


def _write_event(old: str, data: Any) -> str:
    kept = [line for line in _LINE_END.split(old) if line.startswith(("event:", "id:"))]
    was_json = isinstance(data_of(old), dict | list | str)
    text = json.dumps(data, ensure_ascii=False) if was_json else data[0]
    return "\n".join([*kept, *[f"data: {line}" for line in text.split("\n")]]) + "\n\n"


# AWS's event stream: frames of headers and a payload, each with two checksums


class _Frame(Struct, frozen=True):
    headers: bytes
    payload: bytes

    def header(self, name: str) -> str:
        """The value of a text header, such as `:event-type`, or an empty string."""
        label = bytes([len(name)]) + name.encode() + b"\x07"  # 7 is the type of text.
        found = re.search(re.escape(label) + b"(..)", self.headers, re.DOTALL)
        return self.headers[found.end() :][: int.from_bytes(found[1])].decode(errors="replace") if found else ""

    def to_bytes(self) -> bytes:
        total = _PRELUDE_BYTES + len(self.headers) + len(self.payload) + _CHECKSUM_BYTES
        return _with_checksum(_with_checksum(_LENGTHS.pack(total, len(self.headers))) + self.headers + self.payload)


def _with_checksum(content: bytes) -> bytes:
    return content + crc32(content).to_bytes(_CHECKSUM_BYTES)


def _split_frames(content: bytes) -> tuple[list[_Frame], bytes]:
    """The intact frames, and all that follows them: a frame that was cut short, or whose checksum is wrong."""
    frames = []
    start = 0
    while len(content) - start >= _PRELUDE_BYTES:
        total, header_bytes = _LENGTHS.unpack_from(content, start)
        whole = content[start : start + total]
        inner = whole[_PRELUDE_BYTES:-_CHECKSUM_BYTES]
        frame = _Frame(inner[:header_bytes], inner[header_bytes:])
        if frame.to_bytes() != whole:
            break
        frames.append(frame)
        start += total
    return frames, content[start:]


def _frame_event(frame: _Frame) -> JsonObject:
    if frame.header(":message-type") in ("exception", "error"):
        said = _json_or_none(frame.payload)
        message = said.get("message") if isinstance(said, dict) else frame.header(":error-message")
        kind = frame.header(":exception-type") or frame.header(":error-code")
        return {"error": {"type": kind, "message": message or kind}}
    if not isinstance(data := _frame_data(frame), dict):
        raise Malformed("an event of the stream is not JSON")
    return data


def _chunk_text(frame: _Frame) -> str | None:
    """What a `chunk` event holds in base64: a model's own event, or an agent's text."""
    if frame.header(":event-type") == "chunk":
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return base64.b64decode(loads(frame.payload)["bytes"]).decode(errors="surrogateescape")
    return None


def _frame_data(frame: _Frame) -> Any:
    """A frame's JSON: `{event type: payload}` as boto3 gives it, or the model's own event where a chunk holds one."""
    payload = _json_or_none(frame.payload)
    if (text := _chunk_text(frame)) is not None:
        inner = _json_or_none(text)
        return inner if isinstance(inner, dict) else {"chunk": payload | {"bytes": text}}
    return None if payload is None else {frame.header(":event-type"): payload}


def _write_frame(frame: _Frame, data: JsonObject) -> _Frame:
    """Return the frame with this JSON as its payload. It is the inverse of `_frame_data`."""
    if (text := _chunk_text(frame)) is None:
        payload = next(iter(data.values()))
    else:
        is_event = isinstance(_json_or_none(text), dict)
        chunk = loads(frame.payload) | {"bytes": json.dumps(data)} if is_event else data["chunk"]
        payload = chunk | {"bytes": base64.b64encode(chunk["bytes"].encode(errors="surrogateescape")).decode()}
    return replace(frame, payload=json.dumps(payload).encode())


def _rewrite_frames(content: bytes, change: ChangeEvents, change_text: Callable[[str], str]) -> bytes:
    def change_bytes(raw: bytes) -> bytes:
        return change_text(raw.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    frames, rest = _split_frames(content)
    events = list(map(_frame_data, frames))
    written = _rewrite_pieces(
        frames, events, change, lambda frame: replace(frame, payload=change_bytes(frame.payload)), _write_frame
    )
    # No client reads part of a frame, and base64 that is cut short could not be searched.
    return b"".join(frame.to_bytes() for frame in written) + (b"" if b'"bytes"' in rest else change_bytes(rest))
