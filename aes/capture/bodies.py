"""HTTP bodies, from the wire's bytes to what a recording stores."""

import base64
import codecs
import contextlib
import email.parser
import email.utils
import hashlib
import importlib
import json
import zlib
from typing import Any
from urllib.parse import parse_qs

import msgspec

from aes.core.exchange import LAYOUTS, lay_out
from aes.providers.events import split_events


def decompress(content: bytes, encodings: str) -> bytes:
    """Undo a Content-Encoding, as far as the bytes go. Raises `ValueError` where that cannot be done."""
    for encoding in reversed(encodings.lower().replace(",", " ").split()):
        try:
            if encoding in ("gzip", "x-gzip", "deflate"):
                content = _inflate(content, encoding)
            elif encoding == "br":
                content = _first_installed("brotli", "brotlicffi").Decompressor().process(content)
            elif encoding == "zstd":
                content = _undo_zstd(content)
            elif encoding != "identity":
                raise LookupError("unknown encoding")
        except Exception as error:
            raise ValueError(f"cannot undo {encoding}: {error}") from error
    return content


def _first_installed(*modules: str) -> Any:
    """A client that asks for an encoding has one of its libraries."""
    for module in modules:
        with contextlib.suppress(ImportError):
            return importlib.import_module(module)
    raise LookupError(f"the package {modules[0]} is not installed")


def _undo_zstd(content: bytes) -> bytes:
    """A stream has a frame for each flush."""
    library = _first_installed("zstandard", "compression.zstd", "backports.zstd")
    frames = []
    while content:
        frame = library.ZstdDecompressor()
        if library.__name__ == "zstandard":
            frame = frame.decompressobj()
        frames.append(frame.decompress(content))
        content = frame.unused_data
    return b"".join(frames)


def _inflate(content: bytes, encoding: str) -> bytes:
    """Some servers send `deflate` with no header, and a gzip body may have several members."""
    has_header = encoding != "deflate" or content[:1] == b"\x78"
    whole = b""
    while content:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
        whole += stream.decompress(content)
        content = stream.unused_data
    return whole


def request_body(content: bytes, content_type: str) -> tuple[str, Any]:
    """A request's `form` and `body`. Binary data need only be recognised, so its digest stands for it."""
    if not content:
        return "none", None
    if content_type.lower().startswith("multipart/") and (parts := _parts(content, content_type)):
        return "multipart", parts
    if content[:1] in (b"{", b"["):
        # Quicker, with no copy as text. The standard parser accepts more.
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            return "json", msgspec.json.decode(content)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return "binary", {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    if text.lstrip()[:1] in ("{", "["):
        try:
            return "json", _strict_json(text)
        except (ValueError, RecursionError):
            pass
    if "x-www-form-urlencoded" in content_type and "=" in text:
        pairs = parse_qs(text, keep_blank_values=True, errors="backslashreplace")
        return "form", {name: values[0] if len(values) == 1 else values for name, values in pairs.items()}
    return "text", text


def _not_json(word: str) -> None:
    raise ValueError(word)


_strict_json = json.JSONDecoder(parse_constant=_not_json).decode
"""NaN equals nothing and no JSON file can hold it, so a body that has one is kept as text."""


def _parts(content: bytes, content_type: str) -> list[dict[str, Any]]:
    """The parts without their random boundary, or none where the body is not well formed.

    Only the heads go to the email parser: it would take an uploaded message apart, and is slow on large files.
    """
    parse = email.parser.HeaderParser().parsestr
    boundary = parse(f"Content-Type: {content_type}").get_boundary("")
    _, *pieces = (b"\r\n" + content).split(f"\r\n--{boundary}".encode())
    if not (boundary and pieces and pieces.pop().rstrip() == b"--"):
        return []
    parts = []
    for piece in pieces:
        head, _, data = piece.partition(b"\r\n\r\n")
        headers = parse(head.decode(errors="backslashreplace").lstrip())
        name = headers.get_param("name", "", header="content-disposition")
        parts.append(
            {
                "name": email.utils.collapse_rfc2231_value(name),
                "filename": headers.get_filename(),
                "type": headers.get_content_type(),
                "content": request_body(data, "")[1],
            }
        )
    return parts


def reply_body(content: bytes, content_type: str, *, whole: bool) -> dict[str, Any]:
    """The fields of a `Reply` that give back exactly these bytes, in the most readable form."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(content, final=whole)
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(content).decode()}
    if "event-stream" in content_type:
        return {"text": split_events(text)}
    if text[:1] in ("{", "["):
        try:
            value = _strict_json(text)
        except (ValueError, RecursionError):
            return {"text": text.splitlines(keepends=True)}
        ending = " newline" if text.endswith("\n") else ""
        for spacing in LAYOUTS:
            for escapes in ("", " ascii"):
                layout = spacing + escapes + ending
                if lay_out(value, layout) == text:
                    return {"layout": layout, "json": value}
    return {"text": text.splitlines(keepends=True)}
