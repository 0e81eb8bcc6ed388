"""A recording as the JSON data of its file, and back. `docs/reference/file-formats.md` describes the fields."""

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import convert

from aes.core.exchange import Exchange, lay_out
from aes.core.result import Key
from aes.core.text import fields_of
from aes.recording import delta
from aes.recording.parts import Packer, Unpacker
from aes.recording.take import Recording, Take

Document = dict[str, Any]

FORMAT = 2
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What is raised for data that is no recording."""

_LOOK_BACK = 8
"""How many earlier requests to the same URL a request may extend. An agent may hold several conversations."""
_UNSEALED = ("suite", "id", "formerly", "seal")
"""What names the case may change on one branch while another records it again."""
_SEAL_ENCODER = json.JSONEncoder(check_circular=False, separators=(",", ":"))


def to_document(recording: Recording, key: Key | None = None) -> Document:
    """In the newest format. The same recording always gives the same document."""
    document: Document = {"format": FORMAT}
    if key:
        document["suite"], document["id"] = key
    packer = Packer()
    takes = [packer.pack(fields_of(take) | {"exchanges": _as_differences(take.exchanges)}) for take in recording.takes]
    document |= packer.pack({name: value for name, value in fields_of(recording).items() if name != "takes"})
    if packer.parts:
        document["parts"] = packer.parts
    document["takes"] = takes
    document["seal"] = _seal(document)
    return document


def from_document(document: Document) -> Recording:
    """Of any format up to the newest. Raises one of `DAMAGE`. The document may be changed.

    Requests share their earlier messages, and takes their long parts, so nothing in them may be changed in place.
    """
    if document["format"] > 1:
        unpacker = Unpacker(document.get("parts", {}))
        document = {name: unpacker.unpack(value) for name, value in document.items() if name != "parts"}
    for take in document["takes"]:
        _restore_bodies(take.get("exchanges", ()))
    recording = convert(document, Recording)
    if not recording.takes:
        raise ValueError("no takes")
    for take in recording.takes:
        _try_out(take)
    return recording


def has_broken_seal(document: Document) -> bool:
    """Whether it was changed since aes wrote it.

    Git merges line by line, and could so put one branch's prompt beside another's answers. Whenever two branches
    record a case their seals conflict, and a mix of their lines fits neither.
    """
    return "seal" in document and document["seal"] != _seal(document)


def _seal(document: Document) -> str:
    """A digest of the data, so that line endings and indentation do not count."""
    seal = hashlib.sha256()
    for name, value in document.items():
        if name not in _UNSEALED:
            for piece in value.items() if name == "parts" else [(name, value)]:
                seal.update(_SEAL_ENCODER.encode(piece).encode())
    return seal.hexdigest()[:16]


def _as_differences(exchanges: Sequence[Exchange]) -> list[dict[str, Any]]:
    written = []
    by_url: dict[str, list[int]] = defaultdict(list)
    for index, exchange in enumerate(exchanges):
        request = fields_of(exchange.request)
        earlier = by_url[exchange.request.url][-_LOOK_BACK:]
        bodies = [exchanges[other].request.body for other in earlier]
        if found := delta.smallest_difference(bodies, exchange.request.body):
            position, changes = found
            del request["body"]
            request |= {"extends": earlier[position], "changes": changes}
        written.append(fields_of(exchange) | {"request": request})
        by_url[exchange.request.url].append(index)
    return written


def _restore_bodies(exchanges: Sequence[dict[str, Any]]) -> None:
    bodies: list[Any] = []
    for exchange in exchanges:
        request = exchange["request"]
        if "extends" in request:
            request["body"] = delta.apply(bodies[request["extends"]], request["changes"])
        bodies.append(request.get("body"))


def _try_out(take: Take) -> None:
    """Raise now what would otherwise be raised inside the agent's call."""
    times = [take.at, take.since, *(exchange.at for exchange in take.exchanges)]
    for time in filter(None, times):
        datetime.fromisoformat(time)
    for exchange in take.exchanges:
        if exchange.reply.base64:
            base64.b64decode(exchange.reply.base64)
        if exchange.reply.layout:
            lay_out("", exchange.reply.layout)
