"""The recording file: its name, and how it is read and written."""

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import convert

from aes.core.errors import AesError, InvalidInput
from aes.core.exchange import Exchange, lay_out
from aes.core.files import MAX_FILE_BYTES, read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import digest, fields_of, loads
from aes.recording.conflicts import (
    Versions,
    as_one_conflict,
    damage_in,
    has_markers,
    split_at_markers,
    was_mixed_by_git,
)
from aes.recording.repeats import Packer, Unpacker, apply, smallest_difference
from aes.recording.take import Recording, Take, take_id

Document = dict[str, Any]
SHARED_FILE = "shared.json"

_PLAIN_ID = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,98}[a-z0-9_])?")
_PLAIN_FOLDER = re.compile(r"\w([\w .-]{0,98}\w)?")
"""A suite's name comes from a path, so its letter case is already distinct on this disk."""
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.json")
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, indent=1)


class DamagedRecording(AesError):
    """Recording the case again mends this."""


class MixedRecording(DamagedRecording):
    """A merge left conflict markers in it, or lines that aes did not write together."""


class NewerRecording(AesError):
    """Never overwritten: a newer aes can still read it."""


def recording_path(folder: Path, key: Key) -> Path:
    suite, case_id = key
    return _suite_folder(folder, suite) / f"{_file_name(case_id, _PLAIN_ID)}.json"


@functools.lru_cache(maxsize=1024)
def _suite_folder(folder: Path, suite: str) -> Path:
    names = [_file_name(name, _PLAIN_FOLDER) for name in suite.split("/")]
    return folder.joinpath(*(os.fsdecode(name.encode()) for name in names))  # UTF-8 on disk, whatever the locale.


def _file_name(name: str, plain: re.Pattern[str]) -> str:
    """The name itself where every disk can hold it, and otherwise a likeness that its digest keeps distinct."""
    if plain.fullmatch(name) and not _RESERVED.fullmatch(name):
        return name
    likeness = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60]
    return f"{likeness or 'case'}~{digest(name, 10)}"


def recording_files(folder: Path) -> Iterator[Path]:
    """Every case's recording. Files directly in the folder belong to the whole project."""
    return folder.glob("*/**/*.json")


def read_recording(path: Path) -> Recording | None:
    """None where there is no file. Raises `DamagedRecording` or `NewerRecording`."""
    try:
        document = parse_document(read_text(path), path)  # The text is let go before the recording is built.
    except InvalidInput as error:
        if not os.path.exists(path):
            return None
        raise DamagedRecording(f"{error} Or record the case again with: aes record") from None
    recording = _built(document, path)
    if document["format"] == 1:
        refuse_mixed(recording, path)
    return recording


def refuse_mixed(recording: Recording, path: Path, text: str = "", name: str = "") -> None:
    """For format 1, which has no seal. Git is asked only where a take is not the one that its id was made from.

    For a file as a commit has it, give its `text`, and the `name` that an error should use.
    """
    was_changed = any(take.id and take.id != take_id(take.exchanges) for take in recording.takes)
    if was_changed and was_mixed_by_git(text or read_text(path), path):
        raise MixedRecording(
            f"{name or shown(path)} is not as it was recorded: it was merged line by line. Run: aes record"
        )


def is_mixed(path: Path) -> bool:
    """Whether reading it would raise `MixedRecording`. Any other trouble is named where the file is used."""
    with contextlib.suppress(AesError):
        try:
            document = parse_document(read_text(path), path)
            if document["format"] == 1:
                refuse_mixed(_built(document, path), path)
        except MixedRecording:
            return True
    return False


def parse_recording(text: str, path: Path) -> Recording:
    """As `read_recording`, but git is not asked. The path serves only to name the file in an error."""
    return _built(parse_document(text, path), path)


def _built(document: Document, path: Path) -> Recording:
    try:
        return from_document(document)
    except DAMAGE:
        raise _damaged(path, "is not a recording") from None


def parse_document(text: str, path: Path) -> Document:
    """The file's data, checked no further than its format and its seal. Raises as `read_recording` does."""
    try:
        document: Document = loads(text)
        refuse_newer(document, path)
        if has_broken_seal(document):
            raise MixedRecording(
                f"{shown(path)} is not as it was recorded: it was merged line by line, or edited. Run: aes record"
            )
    except json.JSONDecodeError as error:
        if has_markers(text):
            raise MixedRecording(*damage_in(text, shown(path)).args) from None
        raise _damaged(path, f"is cut short or is not JSON (line {error.lineno})") from None
    except DAMAGE:
        raise _damaged(path, "is not a recording") from None
    return document


def refuse_newer(document: Document, path: Path) -> None:
    version = document["format"]
    if version > FORMAT:
        raise NewerRecording(
            f"{shown(path)} has recording format {version}, and this aes reads up to {FORMAT}. Upgrade aes."
        )


def _damaged(path: Path, cause: str) -> DamagedRecording:
    return DamagedRecording(f"{shown(path)} {cause}. Restore it from git, or run: aes record")


def write_recording(path: Path, recording: Recording, key: Key | None = None) -> None:
    """Replace the file, all at once. The takes must have been redacted. Raises `AesError` where it cannot."""
    write_text(path, _text_within_limit(to_document(recording, key), path))


def recording_text(recording: Recording) -> str:
    return _ENCODER.encode(to_document(recording)) + "\n"


def names_in(path: Path) -> list[Key]:
    """The names that a recording says its case has had, the latest last. Empty for a file that cannot be read."""
    try:
        text = read_text(path)
        document = parse_document(split_at_markers(text).ours, path)
        if document["format"] == 1 and not has_markers(text) and is_mixed(path):
            return []  # Under a new name, git could no longer show that it is mixed.
        names = [*document.get("formerly", ()), (document["suite"], document["id"])]
        return [(str(suite), str(case_id)) for suite, case_id in names]
    except (AesError, *DAMAGE):
        return []


def move_recording(source: Path, target: Path, old: Key, new: Key) -> None:
    """Give a recording to its renamed case. Only the lines with its names change, so git sees a rename too."""

    def renamed(text: str) -> str:
        document = parse_document(text, source)
        earlier = [name for name in document.pop("formerly", []) if tuple(name) != new]
        names = {"suite": new[0], "id": new[1]}
        return _ENCODER.encode({"format": document["format"], **names, "formerly": [*earlier, old]} | document | names)

    text = read_text(source)
    if has_markers(text):
        ours, theirs, _ = split_at_markers(text)
        text = as_one_conflict(Versions(renamed(ours), renamed(theirs)))
    else:
        text = renamed(text) + "\n"
    try:  # Renamed first: on a disk that ignores letter case, the two may be one file.
        os.renames(source, target)
    except OSError as error:
        raise AesError(f"{shown(source)}: cannot move it: {error.strerror}. Check the folder's permissions.") from None
    write_text(target, text)


def _text_within_limit(document: Document, path: Path) -> Iterator[str]:
    size = 0
    for piece in _ENCODER.iterencode(document):
        size += len(piece) if piece.isascii() else len(piece.encode(errors="backslashreplace"))
        if size >= MAX_FILE_BYTES:
            raise AesError(f"{shown(path)} would pass the limit of {MAX_FILE_BYTES // 2**20} MB. Use fewer trials.")
        yield piece
    yield "\n"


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
        if found := smallest_difference(bodies, exchange.request.body):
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
            request["body"] = apply(bodies[request["extends"]], request["changes"])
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
