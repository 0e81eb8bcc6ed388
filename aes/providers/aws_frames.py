"""AWS's binary event stream: frames of headers and a payload, each with two checksums."""

import re
import struct
from zlib import crc32

from msgspec import Struct

_LENGTHS = struct.Struct(">II")
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4
_TEXT_TYPE = b"\x07"


class Frame(Struct, frozen=True):
    headers: bytes
    payload: bytes

    def header(self, name: str) -> str:
        """The value of a text header, such as `:event-type`, or an empty string."""
        label = bytes([len(name)]) + name.encode() + _TEXT_TYPE
        found = re.search(re.escape(label) + b"(..)", self.headers, re.DOTALL)
        if not found:
            return ""
        return self.headers[found.end() :][: int.from_bytes(found[1])].decode(errors="replace")

    def to_bytes(self) -> bytes:
        total = _PRELUDE_BYTES + len(self.headers) + len(self.payload) + _CHECKSUM_BYTES
        return _signed(_signed(_LENGTHS.pack(total, len(self.headers))) + self.headers + self.payload)


def _signed(content: bytes) -> bytes:
    return content + crc32(content).to_bytes(_CHECKSUM_BYTES)


def begins_with_frame(content: bytes) -> bool:
    return content[:_PRELUDE_BYTES] == _signed(content[: _LENGTHS.size])


def split_frames(content: bytes) -> tuple[list[Frame], bytes]:
    """The sound frames, and all that follows them: a frame that was cut short, or whose checksum is wrong."""
    frames = []
    start = 0
    while len(content) - start >= _PRELUDE_BYTES:
        total, header_bytes = _LENGTHS.unpack_from(content, start)
        whole = content[start : start + total]
        inner = whole[_PRELUDE_BYTES:-_CHECKSUM_BYTES]
        frame = Frame(inner[:header_bytes], inner[header_bytes:])
        if frame.to_bytes() != whole:
            break
        frames.append(frame)
        start += total
    return frames, content[start:]
