"""The baseline file: one sorted line for each case, made to be committed beside the recordings."""

import contextlib
import json
from pathlib import Path

from msgspec import convert
from msgspec.structs import asdict

from aes.core.errors import AesError
from aes.core.files import exists, read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import JsonObject, fields_of, without
from aes.core.verdict import JUDGED
from aes.gate.baseline import Baseline, BaselineEntry, Entries, is_check_name
from aes.recording.conflicts import damage_in
from aes.recording.file import read_recording, recording_path
from aes.recording.take import Recording
from aes.settings import Settings

FORMAT = 3
"""Format 2 lacks `found`. In format 1, `failing` and `events` name whole checks and policies, and not items."""
_TOO_WIDE = (
    "The baseline excuses whole checks, so it could hide a new fault in one of them. "
    "`aes baseline save` will narrow it to what fails now."
)


def baseline_path(settings: Settings) -> Path:
    return settings.recordings_path / "baseline.json"


def readable_recording(settings: Settings, key: Key) -> Recording | None:
    """Return the case's recording, for a use that can do without: None where it is missing or cannot be read."""
    with contextlib.suppress(AesError):
        return read_recording(recording_path(settings.recordings_path, key))
    return None


def read_baseline(path: Path) -> Baseline | None:
    """Return the baseline, or None where there is no file. Raises `AesError` for one that cannot be read."""
    with contextlib.suppress(OSError):  # A folder that cannot be searched is for `read_text` to name.
        if not exists(path):
            return None
    return parse_baseline(read_text(path), shown(path))


def parse_baseline(text: str, file: str) -> Baseline:
    """Return the baseline in this text. `file` is its name in the `AesError` that anything else raises."""
    version, lines = baseline_lines(text, file)
    cases: dict[Key, BaselineEntry] = {}
    for key, entry in lines:
        if cases.setdefault(key, entry) != entry:
            raise AesError(f"{file} has two lines for {'/'.join(key)}, as a merge may leave. Run: aes record")
    if version == 1:
        is_too_wide = any(entry.failing or entry.events for entry in cases.values())
    else:  # A line of format 1 stays in a newer file until a run that includes its case is saved.
        is_too_wide = any(is_check_name(name) for entry in cases.values() for name in entry.failing)
    return Baseline("the baseline", cases, _TOO_WIDE if is_too_wide else "")


def baseline_lines(text: str, file: str) -> tuple[int, list[tuple[Key, BaselineEntry]]]:
    """Return the file's format and its lines, of which a case may have several. Raises as `parse_baseline` does."""
    try:
        data = json.loads(text)
        if (version := data["format"]) > FORMAT:
            raise AesError(f"{file} has baseline format {version}, and this aes reads up to {FORMAT}. Upgrade aes.")
        return version, [((str(line["suite"]), str(line["id"])), _entry_from(line)) for line in data["cases"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damage_in(text, file) from None


def _entry_from(line: JsonObject) -> BaselineEntry:
    counts = {"passes": line["passes"], "trials": line["trials"]}
    entry = convert({"sample": counts, **line, "counts": counts}, BaselineEntry)
    counts_are_possible = all(0 <= each.passes <= each.trials for each in (entry.counts, entry.sample))
    if not counts_are_possible or entry.status not in JUDGED:
        raise ValueError("aes never saves such a line")
    return entry


def write_baseline(path: Path, cases: Entries) -> None:
    """Replace the file, all at once."""
    write_text(path, baseline_text(cases))


def baseline_text(cases: Entries) -> str:
    lines = ",\n".join(json.dumps(_line_for(key, cases[key]), ensure_ascii=False) for key in sorted(cases))
    return f'{{"format": {FORMAT}, "cases": [\n{lines}\n]}}\n'


def _line_for(key: Key, entry: BaselineEntry) -> JsonObject:
    line = {"suite": key[0], "id": key[1], "status": entry.status, **asdict(entry.counts)}
    if entry.sample != entry.counts:
        line["sample"] = asdict(entry.sample)
    return line | without(fields_of(entry), "counts", "sample")


def clear_baseline(path: Path) -> bool:
    """Delete the file, and return whether there was one."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise AesError(f"{shown(path)}: cannot delete it: {error.strerror}. Check the folder's permissions.") from None
    return True
