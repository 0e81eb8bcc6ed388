"""The baseline file: one sorted line for each case, made to be committed."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import convert

from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import fields_of
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, BaselineEntry, is_check_name
from aes.recording.conflicts import damage_in
from aes.settings import Settings

FORMAT = 2
"""Format 1 has the same fields, but `failing` and `events` name whole checks and policies, and not items."""
_TOO_WIDE = (
    "The baseline excuses whole checks, so it could hide a new fault in one of them. "
    "`aes baseline save` will narrow it to what fails now."
)


def baseline_path(settings: Settings) -> Path:
    return settings.recordings_path / "baseline.json"


def read_baseline(path: Path) -> Baseline | None:
    """None where there is no file. Raises `AesError` for one that cannot be read or is damaged."""
    with contextlib.suppress(OSError):  # A folder that cannot be searched is for `read_text` to name.
        if not path.exists():
            return None
    return parse_baseline(read_text(path), shown(path))


def required_baseline(path: Path) -> Baseline:
    """As `read_baseline`, but a missing file is an `AesError` too."""
    baseline = read_baseline(path)
    if baseline is None:
        raise AesError(f"there is no {shown(path)}. Make one with: aes baseline save")
    return baseline


def parse_baseline(text: str, file: str) -> Baseline:
    """The baseline in this text. `file` is its name in the `AesError` that anything else raises."""
    version, lines = _parse(text, file)
    cases: dict[Key, BaselineEntry] = {}
    for key, entry in lines:
        if cases.setdefault(key, entry) != entry:
            raise AesError(f"{file} has two lines for {'/'.join(key)}, as a merge may leave. Run: aes record")
    is_too_wide = any(_names_whole_checks(entry, version) for entry in cases.values())
    return Baseline("the baseline", cases, _TOO_WIDE if is_too_wide else "")


def baseline_lines(text: str, file: str) -> list[tuple[Key, BaselineEntry]]:
    """As `parse_baseline`, but a case may have several lines."""
    return _parse(text, file)[1]


def _parse(text: str, file: str) -> tuple[int, list[tuple[Key, BaselineEntry]]]:
    try:
        data = json.loads(text)
        version = data["format"]
        if version > FORMAT:
            raise AesError(f"{file} has baseline format {version}, and this aes reads up to {FORMAT}. Upgrade aes.")
        return version, [((str(line["suite"]), str(line["id"])), _entry_from(line)) for line in data["cases"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damage_in(text, file) from None


def write_baseline(path: Path, cases: Mapping[Key, BaselineEntry]) -> None:
    """Replace the file, all at once."""
    write_text(path, baseline_text(cases))


def baseline_text(cases: Mapping[Key, BaselineEntry]) -> str:
    lines = ",\n".join(json.dumps(_line_for(key, cases[key]), ensure_ascii=False) for key in sorted(cases))
    return f'{{"format": {FORMAT}, "cases": [\n{lines}\n]}}\n'


def clear_baseline(path: Path) -> bool:
    """Delete the file, and say whether there was one."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise AesError(f"{shown(path)}: cannot delete it: {error.strerror}. Check the folder's permissions.") from None
    return True


def _names_whole_checks(entry: BaselineEntry, version: int) -> bool:
    """A line of format 1 lives on in a newer file until a run that includes its case is saved."""
    if version == 1:
        return bool(entry.failing or entry.events)
    return any(map(is_check_name, entry.failing))


def _entry_from(line: dict[str, Any]) -> BaselineEntry:
    counts = {"passes": line["passes"], "trials": line["trials"]}
    entry = convert({"sample": counts, **line, "counts": counts}, BaselineEntry)
    if not all(0 <= each.passes <= each.trials for each in (entry.counts, entry.sample)):
        raise ValueError("impossible counts")
    if entry.status not in (Status.PASSED, Status.FAILED):
        raise ValueError("a status that is never saved")
    return entry


def _line_for(key: Key, entry: BaselineEntry) -> dict[str, Any]:
    suite, case_id = key
    line: dict[str, Any] = {
        "suite": suite,
        "id": case_id,
        "status": entry.status,
        "passes": entry.counts.passes,
        "trials": entry.counts.trials,
    }
    if entry.sample != entry.counts:
        line["sample"] = {"passes": entry.sample.passes, "trials": entry.sample.trials}
    rest = {name: value for name, value in fields_of(entry).items() if name not in ("counts", "sample")}
    return line | rest
