"""The recording file: its name, and how it is read and written."""

import base64
import functools
import json
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import convert

from aes.data.exchange import Exchange, lay_out
from aes.data.result import Key
from aes.data.text import digest, dumps, fields_of, loads
from aes.errors import AesError, InvalidInput
from aes.replay import delta
from aes.replay.take import Recording, Take
from aes.runtime.files import MAX_FILE_BYTES, read_text, shown, write_text

FORMAT = 1
SHARED_FILE = "shared.json"
_LOOK_BACK = 8
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.json")


class DamagedRecording(AesError):
    """Recording the case again mends this."""


class NewerRecording(AesError):
    """Never overwritten: a newer aes can still read it."""


def recording_path(folder: Path, key: Key) -> Path:
    suite, case_id = key
    return _suite_folder(folder, suite) / (_safe(case_id, r"[a-z0-9_]([a-z0-9_.-]{0,98}[a-z0-9_])?") + ".json")


@functools.lru_cache(maxsize=1024)
def _suite_folder(folder: Path, suite: str) -> Path:
    # A suite's name comes from a path, so its letter case is already distinct on this disk.
    parts = [_safe(part, r"\w([\w .-]{0,98}\w)?") for part in suite.split("/")]
    parts = [os.fsdecode(part.encode()) for part in parts]  # UTF-8 on disk, whatever the locale.
    return folder.joinpath(*parts)


def _safe(name: str, plain: str) -> str:
    if re.fullmatch(plain, name) and not _RESERVED.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name).strip('-')[:60] or 'case'}~{digest(name, 10)}"


def recording_files(folder: Path) -> Iterator[Path]:
    """Every case's recording. Files directly in the folder belong to the whole project."""
    return folder.glob("*/**/*.json")


def read_recording(path: Path) -> Recording | None:
    try:
        return parse_recording(read_text(path), path)
    except InvalidInput as error:
        if not os.path.exists(path):
            return None
        raise DamagedRecording(f"{error} Or record the case again with: aes record") from None


def parse_recording(text: str, path: Path) -> Recording:
    try:
        data = loads(text)
        if data["format"] > FORMAT:
            raise NewerRecording(
                f"{shown(path)} has recording format {data['format']}, and this aes reads up to {FORMAT}. Upgrade aes."
            )
        for take in data["takes"]:
            bodies: list[Any] = []
            for exchange in take.get("exchanges", ()):
                request = exchange["request"]
                if "extends" in request:
                    request["body"] = delta.apply(bodies[request["extends"]], request["changes"])
                bodies.append(request.get("body"))
        recording = convert(data, Recording)
        if not recording.takes:
            raise ValueError("no takes")
        for take in recording.takes:
            _try_out(take)
        return recording
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if re.search(r"(?m)^(<{7}|>{7})", text):
            cause = "has merge conflict markers"
        elif isinstance(error, json.JSONDecodeError):
            cause = f"is cut short or is not JSON (line {error.lineno})"
        else:
            cause = "is not a recording"
        raise DamagedRecording(f"{shown(path)} {cause}. Restore it from git, or run: aes record") from None


def _try_out(take: Take) -> None:
    """Raise now what would otherwise be raised inside the agent's call."""
    for at in filter(None, (take.at, take.since, *[exchange.at for exchange in take.exchanges])):
        datetime.fromisoformat(at)
    for exchange in take.exchanges:
        if exchange.reply.base64:
            base64.b64decode(exchange.reply.base64)
        if exchange.reply.layout:
            lay_out("", exchange.reply.layout)


def write_recording(path: Path, recording: Recording, key: Key | None = None) -> None:
    """Write takes that `Tape.take` has redacted. Nothing else makes takes."""
    head = {"format": FORMAT} | (dict(zip(("suite", "id"), key, strict=True)) if key else {})
    takes = [fields_of(take) | {"exchanges": _compact(take.exchanges)} for take in recording.takes]
    data = head | fields_of(recording) | {"takes": takes}
    text = json.dumps(data, ensure_ascii=False, indent=1, default=fields_of) + "\n"
    if len(text.encode(errors="replace")) > MAX_FILE_BYTES:
        raise AesError(f"{shown(path)} would pass the limit of {MAX_FILE_BYTES // 2**20} MB. Use fewer trials.")
    write_text(path, text)


def _compact(exchanges: tuple[Exchange, ...]) -> list[dict[str, Any]]:
    written = []
    for index, exchange in enumerate(exchanges):
        request = fields_of(exchange.request)
        size = len(dumps(exchange.request.body)) - 100
        alike = [at for at in range(index) if exchanges[at].request.url == exchange.request.url]
        for earlier in alike[: -_LOOK_BACK - 1 : -1]:
            changes = delta.difference(exchanges[earlier].request.body, exchange.request.body)
            if len(dumps(changes)) < size:
                size = len(dumps(changes))
                request.pop("body", None)
                request |= {"extends": earlier, "changes": changes}
        written.append(fields_of(exchange) | {"request": request})
    return written
