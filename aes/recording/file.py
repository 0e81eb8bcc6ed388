"""The recording file: its name, and how it is read, upgraded and written.

`docs/reference/file-formats.md` describes the fields. Every format is read into the same `Recording`, so no other
module needs to know which one a file has.
"""

import base64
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

from msgspec import ValidationError, convert

from aes.core.errors import AesError, InvalidInput
from aes.core.exchange import Exchange, lay_out
from aes.core.files import MAX_FILE_BYTES, read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import JsonObject, Variables, digest, fields_of, loads, quick_dumps, without
from aes.recording.conflicts import as_one_conflict, damage_in, has_markers, split_at_markers, was_mixed_by_git
from aes.recording.repeats import Packer, apply_change, smallest_difference, unpack
from aes.recording.take import Recording, Take, take_id
from aes.redaction.redactor import LONG_DIGESTS

FORMAT = 3
SHARED_FILE = "shared.json"
DAMAGE = (ValidationError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What is raised for data that is no recording."""

_PLAIN_ID = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,98}[a-z0-9_])?")
_PLAIN_FOLDER = re.compile(r"\w([\w .-]{0,98}\w)?")
"""A suite's name comes from a path, so its letter case is already distinct on this disk."""
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.json")
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, indent=1)
_SEAL_ENCODER = json.JSONEncoder(check_circular=False, separators=(",", ":"))
_UNSEALED = ("suite", "id", "formerly", "seal")
"""What names the case may change on one branch while another records it again."""
_LOOK_BACK = 8
"""How many earlier requests to the same URL a request may extend. An agent may hold several conversations."""
_HEAD_BYTES = 4096
_ENVIRONMENT = re.compile(rb'"environment":\s*(\{[^{}]*\})|"(parts|takes)":')


class DamagedRecording(AesError):
    """A file that cannot be replayed. Recording the case again mends it."""


class MixedRecording(DamagedRecording):
    """A file in which a merge left conflict markers, or lines that aes did not write together."""


class NewerRecording(AesError):
    """A file of a later format. It is never overwritten, as a newer aes can still read it."""


# Names


def recording_path(folder: Path, key: Key) -> Path:
    suite, case_id = key
    return _suite_folder(folder, suite) / f"{_file_name(case_id, _PLAIN_ID)}.json"


@functools.lru_cache(maxsize=1024)
def _suite_folder(folder: Path, suite: str) -> Path:
    names = [_file_name(name, _PLAIN_FOLDER) for name in suite.split("/")]
    return folder.joinpath(*(os.fsdecode(name.encode()) for name in names))  # UTF-8 on disk, whatever the locale.


def _file_name(name: str, plain: re.Pattern[str]) -> str:
    """Return the name if it is valid on every file system, and otherwise a slug with the name's digest."""
    if plain.fullmatch(name) and not _RESERVED.fullmatch(name):
        return name
    slug = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60]
    return f"{slug or 'case'}~{digest(name, 10)}"


def recording_files(folder: Path) -> Iterator[Path]:
    """Every case's recording. Files directly in the folder belong to the whole project."""
    return folder.glob("*/**/*.json")


# Reading


def read_recording(path: Path) -> Recording | None:
    """The file's recording, or None where there is no file. Raises `DamagedRecording` or `NewerRecording`."""
    try:
        data = _parse(read_text(path), path)  # The text is freed before the recording is built.
    except InvalidInput as error:
        if not os.path.exists(path):
            return None
        raise DamagedRecording(f"{error} Or record the case again with: aes record") from None
    return _build(data, path, path)


def parse_recording(text: str, name: Path, path: Path | None = None) -> Recording:
    """As `read_recording`, for a file as a commit has it. Errors use `name`. Git is asked about `path`, if given."""
    return _build(_parse(text, name), name, path, text)


def is_mixed(path: Path) -> bool:
    """Whether reading the file raises `MixedRecording`. Any other trouble is reported where the file is used."""
    try:
        data = _parse(read_text(path), path)
        if "seal" not in data:  # A seal that fits settles it, and `aes record` asks this of every file.
            _build(data, path, path)
    except AesError as error:
        return isinstance(error, MixedRecording)
    return False


def names_in(path: Path) -> list[Key]:
    """The names that a recording says its case has had, the latest last. Empty for a file that cannot be read."""
    try:
        text = read_text(path)
        data = _parse(split_at_markers(text).ours, path)
        if "seal" not in data and not has_markers(text) and is_mixed(path):
            return []  # Under a new name, git could no longer show that it is mixed.
        names = [*data.get("formerly", ()), (data["suite"], data["id"])]
        return [(str(suite), str(case_id)) for suite, case_id in names]
    except (AesError, *DAMAGE):
        return []


def _parse(text: str, name: Path) -> JsonObject:
    """The file's data, checked no further than its format and its seal."""
    try:
        data = load_data(text, name)
        if has_broken_seal(data):
            raise MixedRecording(
                f"{shown(name)} is not as it was recorded: it was merged line by line, or edited. Run: aes record"
            )
    except json.JSONDecodeError as error:
        if has_markers(text):
            raise MixedRecording(*damage_in(text, shown(name)).args) from None
        raise _damaged(name, f"is cut short or is not JSON (line {error.lineno})") from None
    except DAMAGE:
        raise _damaged(name, "is not a recording") from None
    return data


def load_data(text: str, name: Path) -> JsonObject:
    """The file's data. Raises `NewerRecording`, or one of `DAMAGE`."""
    data: JsonObject = loads(text)
    if data["format"] > FORMAT:
        raise NewerRecording(
            f"{shown(name)} has recording format {data['format']}, and this aes reads up to {FORMAT}. Upgrade aes."
        )
    return data


def _build(data: JsonObject, name: Path, path: Path | None, text: str = "") -> Recording:
    try:
        recording = from_data(data)
    except DAMAGE:
        raise _damaged(name, "is not a recording") from None
    # Format 1 has no seal. Git is asked in its place, where a take is not the one that its id was made from.
    unsealed = recording.takes if data["format"] == 1 else ()
    was_changed = any(take.id and take.id != take_id(take.exchanges) for take in unsealed)
    if was_changed and path and was_mixed_by_git(text or read_text(path), path):
        raise MixedRecording(f"{shown(name)} is not as it was recorded: it was merged line by line. Run: aes record")
    return recording


def _damaged(name: Path, cause: str) -> DamagedRecording:
    return DamagedRecording(f"{shown(name)} {cause}. Restore it from git, or run: aes record")


def from_data(data: JsonObject) -> Recording:
    """The recording in data of any format up to the newest. Raises one of `DAMAGE`. The data may be changed.

    Requests share their earlier messages, and takes their long parts, so nothing in them may be changed in place.
    """
    if data["format"] < 3 and "aes:redacted:" in quick_dumps(data):
        data["salt"] = LONG_DIGESTS + data.get("salt", "")
    if data["format"] > 1:
        data = {name: unpack(value, data.get("parts", {})) for name, value in data.items() if name != "parts"}
    for take in data["takes"]:
        _restore_bodies(take.get("exchanges", ()))
    recording = convert(data, Recording)
    if not recording.takes:
        raise ValueError("no takes")
    for take in recording.takes:
        _validate(take)
    return recording


def _restore_bodies(exchanges: Sequence[JsonObject]) -> None:
    bodies: list[Any] = []
    for exchange in exchanges:
        request = exchange["request"]
        if "extends" in request:
            request["body"] = apply_change(bodies[request["extends"]], request["changes"])
        bodies.append(request.get("body"))


def _validate(take: Take) -> None:
    """Check a take's times and bodies, so that damage is raised on reading and not inside the agent's call."""
    for time in filter(None, [take.at, take.since, *(exchange.at for exchange in take.exchanges)]):
        datetime.fromisoformat(time)
    for exchange in take.exchanges:
        base64.b64decode(exchange.reply.base64)
        if exchange.reply.layout:
            lay_out("", exchange.reply.layout)


def has_broken_seal(data: JsonObject) -> bool:
    """Whether the data was changed since aes wrote it.

    Git merges line by line, and could so put one branch's prompt beside another's answers. Whenever two branches
    record a case their seals conflict, and a mix of their lines fits neither.
    """
    return "seal" in data and data["seal"] != _seal(data)


def _seal(data: JsonObject) -> str:
    """A digest of the data, so that line endings and indentation do not count."""
    seal = hashlib.sha256()
    for name, value in data.items():
        if name not in _UNSEALED:
            for piece in value.items() if name == "parts" else [(name, value)]:
                seal.update(_SEAL_ENCODER.encode(piece).encode())
    return seal.hexdigest()[:16]


def recorded_needs(folder: Path) -> list[Variables | None]:
    """The distinct `environment` fields of a project's recordings. None stands for a recording without one.

    They must be known before the agent is imported, so only the start of each file is read.
    """
    fields: set[bytes] = set()
    for parent, _, names in os.walk(folder):
        if parent != str(folder):  # Files directly in the folder belong to no case.
            fields.update(_environment_field(os.path.join(parent, name)) for name in names if name.endswith(".json"))
    return [_parse_needs(field) for field in sorted(fields) or [b""]]


def _environment_field(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            found = _ENVIRONMENT.search(file.read(_HEAD_BYTES))
    except OSError:  # Replaying its case says what is wrong with the file.
        return b""
    return (found and found[1]) or b""


def _parse_needs(field: bytes) -> Variables | None:
    try:
        needs = json.loads(field)
    except ValueError:
        return None
    return {name: value for name, value in needs.items() if isinstance(value, str) and "\0" not in value}


# Writing


def write_recording(path: Path, recording: Recording, key: Key | None = None) -> None:
    """Replace the file, all at once. The takes must have been redacted. Raises `AesError` where it cannot."""
    write_text(path, file_text(recording, path, key))


def file_text(recording: Recording, path: Path, key: Key | None = None) -> Iterator[str]:
    """The text of the file, in pieces. Raises `AesError` once it passes the limit of size."""
    size = 0
    for piece in _ENCODER.iterencode(to_data(recording, key)):
        size += len(piece) if piece.isascii() else len(piece.encode(errors="backslashreplace"))
        if size >= MAX_FILE_BYTES:
            raise AesError(f"{shown(path)} would pass the limit of {MAX_FILE_BYTES // 2**20} MB. Use fewer trials.")
        yield piece
    yield "\n"


def to_data(recording: Recording, key: Key | None = None) -> JsonObject:
    """The recording in the newest format. The same recording always gives the same data."""
    data: JsonObject = {"format": FORMAT}
    if key:
        data["suite"], data["id"] = key
    packer = Packer()
    takes = [packer.pack(fields_of(take) | {"exchanges": _as_differences(take.exchanges)}) for take in recording.takes]
    data |= packer.pack(without(fields_of(recording), "takes"))
    if packer.parts:
        data["parts"] = packer.parts
    data["takes"] = takes
    return data | {"seal": _seal(data)}


def _as_differences(exchanges: Sequence[Exchange]) -> list[JsonObject]:
    """The exchanges' fields. A request that goes on from an earlier one has `extends` and `changes`, and no `body`."""
    written = []
    by_url: dict[str, list[int]] = defaultdict(list)
    for index, exchange in enumerate(exchanges):
        request = fields_of(exchange.request)
        to_its_url = by_url[exchange.request.url]
        earlier = to_its_url[-_LOOK_BACK:]
        bodies = [exchanges[other].request.body for other in earlier]
        if found := smallest_difference(bodies, exchange.request.body):
            position, changes = found
            del request["body"]
            request |= {"extends": earlier[position], "changes": changes}
        written.append(fields_of(exchange) | {"request": request})
        to_its_url.append(index)
    return written


def move_recording(source: Path, target: Path, old: Key, new: Key) -> None:
    """Give a recording to its renamed case. Only the lines with its names change, so git sees a rename too."""

    def renamed(text: str) -> str:
        data = _parse(text, source)
        earlier = [name for name in data.pop("formerly", []) if tuple(name) != new]
        names = {"suite": new[0], "id": new[1]}
        return _ENCODER.encode({"format": data["format"], **names, "formerly": [*earlier, old]} | data | names) + "\n"

    text = read_text(source)
    ours, theirs, _ = split_at_markers(text)
    text = as_one_conflict(renamed(ours), renamed(theirs)) if has_markers(text) else renamed(text)
    try:  # Renamed first: on a disk that ignores letter case, the two may be one file.
        os.renames(source, target)
    except OSError as error:
        raise AesError(f"{shown(source)}: cannot move it: {error.strerror}. Check the folder's permissions.") from None
    write_text(target, text)
