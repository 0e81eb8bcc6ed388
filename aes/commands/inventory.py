"""The recordings on disk, set against the cases that exist."""

import contextlib
import glob
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from aes.commands.validate import validate
from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import Key
from aes.recording.file import SHARED_FILE, read_recording, recording_files, recording_path
from aes.runner.record.refused import refused_folder
from aes.settings import Settings

_START_OF_A_RECORDING = re.compile(rb'"format":\s*\d+,\s*"(suite|salt|takes)":')
"""Format, then one of these: that also tells a recording which is damaged, or newer than this aes."""


class Entry(Struct, frozen=True):
    """A file among the recordings. An orphan's case is gone."""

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
    in_use = _recordings_of(sources, settings)
    for suite_folder in {file.parent for file in files} - {path.parent for path in in_use}:
        for source in sources_elsewhere(settings.root / suite_folder.relative_to(folder)):
            try:
                in_use |= _recordings_of([source], settings)
            except AesError:  # Its cases may well exist.
                in_use |= {file for file in files if file.parent == suite_folder}
    return [_entry(file, orphan=file not in in_use and is_recording(file)) for file in files]


def _recordings_of(sources: Sequence[Path], settings: Settings) -> set[Path]:
    cases = validate(sources, settings)[0] if sources else []
    return {recording_path(settings.recordings_path, case.key) for case in cases}


def sources_elsewhere(suite: Path) -> list[Path]:
    """A suite outside `cases` is named by its path from the project's root."""
    sources = list(suite.parent.glob(f"{glob.escape(suite.name)}.*"))
    return [*sources, suite] if suite.is_dir() else sources


def why_not_to_prune(settings: Settings, to_be_recorded: Collection[Key] = ()) -> str:
    """Why a recording that no case claims may still be needed. Empty where it is safe to remove one."""
    for name in ("cases", "recordings"):
        if name in settings.forced:
            return f"AES_{name.upper()} is set, so some recordings may belong to other cases. Unset it to prune."
    if not (settings.root / settings.cases).exists():
        return f"there is no {settings.cases}/, so every recording would go. Set `cases`, or run: aes recordings clear"
    for case in validate([settings.root / settings.cases], settings)[0]:
        is_settled = case.skip or case.key in to_be_recorded
        if not is_settled and not recording_path(settings.recordings_path, case.key).exists():
            return f"{'/'.join(case.key)} has no recording yet, and may be a case that was renamed. Record it first."
    return ""


def prunable(settings: Settings, paths: Sequence[Path] = ()) -> list[Path]:
    """The recordings of deleted cases. A file that cannot be read as a recording is left alone."""
    return [entry.path for entry in inventory(settings, paths) if entry.orphan and not entry.problem]


def all_files(settings: Settings) -> list[Path]:
    """Every recording, and no other file that users keep beside them."""
    folder = settings.recordings_path
    files = (*recording_files(folder), folder / SHARED_FILE, *recording_files(refused_folder(settings)))
    return [file for file in files if is_recording(file)]


def is_recording(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(300)
        return bool(_START_OF_A_RECORDING.search(start) or read_recording(path))
    except (OSError, AesError):
        return False


def remove(files: Iterable[Path]) -> list[Path]:
    """Delete the files, and the folders that this empties."""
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
        recording = read_recording(path)
    except AesError as error:
        return Entry(path, size, orphan, problem=str(error))
    takes = recording.takes if recording else ()
    ages = [(datetime.now(UTC) - datetime.fromisoformat(take.at)).total_seconds() / 86400 for take in takes if take.at]
    return Entry(path, size, orphan, len(takes), max(ages, default=None))
