"""The recordings on disk, set against the cases that exist."""

import contextlib
import glob
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from aes.commands.validate import validate
from aes.errors import AesError
from aes.replay.recording import SHARED_FILE, read_recording, recording_files, recording_path
from aes.runtime.files import shown
from aes.settings import Settings


class Entry(Struct, frozen=True):
    path: Path
    size: int
    orphan: bool
    takes: int = 0
    days: float | None = None
    """The age of its oldest take."""
    problem: str = ""


def inventory(settings: Settings, paths: Sequence[Path] = ()) -> list[Entry]:
    """Every case file of the project is read, so that a case which a filter leaves out is no orphan."""
    folder = settings.recordings_path
    files = sorted(recording_files(folder))
    sources = [path for path in (settings.root / settings.cases, *paths) if path.exists()]
    cases = validate(sources, settings)[0] if sources else []
    known = {recording_path(folder, case.key) for case in cases}
    # A suite outside `cases` is named from the project root.
    for suite in {file.parent.relative_to(folder) for file in files} - {p.parent.relative_to(folder) for p in known}:
        named = settings.root / suite
        for source in [*named.parent.glob(f"{glob.escape(named.name)}.*"), *[named] * named.is_dir()]:
            with contextlib.suppress(AesError):
                known |= {recording_path(folder, case.key) for case in validate([source], settings)[0]}
    return [_entry(file, orphan=file not in known) for file in files]


def prune(settings: Settings, paths: Sequence[Path] = ()) -> list[Path]:
    """Remove the recordings of deleted cases. A file that cannot be read as a recording is left alone."""
    return remove(entry.path for entry in inventory(settings, paths) if entry.orphan and not entry.problem)


def all_files(settings: Settings) -> list[Path]:
    shared = settings.recordings_path / SHARED_FILE
    own = [file for file in recording_files(settings.recordings_path) if b'"format"' in file.read_bytes()[:200]]
    return own + [shared] * shared.exists()


def remove(files: Iterable[Path]) -> list[Path]:
    removed = list(files)
    for file in removed:
        try:
            file.unlink()
        except OSError as error:
            raise AesError(f"{shown(file)}: cannot remove the file: {error.strerror}.") from None
        with contextlib.suppress(OSError):
            file.parent.rmdir()
    return removed


def _entry(path: Path, *, orphan: bool) -> Entry:
    size = path.stat().st_size
    try:
        takes = recording.takes if (recording := read_recording(path)) else ()
    except AesError as error:
        return Entry(path, size, orphan, problem=str(error))
    ages = [(datetime.now(UTC) - datetime.fromisoformat(take.at)).total_seconds() / 86400 for take in takes if take.at]
    return Entry(path, size, orphan, len(takes), max(ages, default=None))
