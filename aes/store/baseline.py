"""The baseline file: one sorted line for each case, made to be committed."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import convert

from aes.data.result import Key
from aes.data.text import fields_of
from aes.data.verdict import Status
from aes.diff.baseline import Baseline, BaselineEntry
from aes.errors import AesError
from aes.runtime.files import read_text, shown, write_text
from aes.settings import Settings

FORMAT = 1


class Line(BaselineEntry, frozen=True):
    """A case's line in the file."""

    since: str = ""
    """The start and the id of the run with an accepted fall or a fix. The case's history begins there."""


def since(standing: BaselineEntry | None) -> str:
    return standing.since if isinstance(standing, Line) else ""


def baseline_path(settings: Settings) -> Path:
    return settings.recordings_path / "baseline.json"


def read_baseline(path: Path) -> Baseline | None:
    with contextlib.suppress(OSError):  # A folder that cannot be searched is for `read_text` to name.
        if not path.exists():
            return None
    return parse_baseline(read_text(path), shown(path))


def required_baseline(path: Path) -> Baseline:
    if (baseline := read_baseline(path)) is None:
        raise AesError(f"there is no {shown(path)}. Make one with: aes baseline save")
    return baseline


def parse_baseline(text: str, file: str) -> Baseline:
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise AesError(
                f"{file} has baseline format {data['format']}, and this aes reads up to {FORMAT}. Upgrade aes."
            )
        cases: dict[Key, BaselineEntry] = {}
        for line in data["cases"]:
            key, standing = (str(line["suite"]), str(line["id"])), _standing(line)
            if cases.setdefault(key, standing) != standing:
                raise AesError(f"{file} has two lines for {'/'.join(key)}, as a merge may leave. Delete one.")
        return Baseline("the baseline", cases)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise AesError(f"{file} is damaged or has merge conflicts. Restore it from git.") from None


def write_baseline(path: Path, cases: Mapping[Key, BaselineEntry]) -> None:
    lines = ",\n".join(json.dumps(_line(key, cases[key]), ensure_ascii=False) for key in sorted(cases))
    write_text(path, f'{{"format": {FORMAT}, "cases": [\n{lines}\n]}}\n')


def clear_baseline(path: Path) -> bool:
    """Whether there was one."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise AesError(f"{shown(path)}: cannot delete it: {error.strerror}. Check the folder's permissions.") from None
    return True


def _standing(line: dict[str, Any]) -> BaselineEntry:
    counts = {"passes": line["passes"], "trials": line["trials"]}
    standing = convert({"sample": counts} | line | {"counts": counts}, Line)
    if not all(0 <= each.passes <= each.trials for each in (standing.counts, standing.sample)):
        raise ValueError("impossible counts")
    if standing.status not in (Status.PASSED, Status.FAILED):
        raise ValueError("a status that is never saved")
    return standing


def _line(key: Key, standing: BaselineEntry) -> dict[str, Any]:
    fields = fields_of(standing)
    counts = fields.pop("counts")
    fields["sample"] = {"passes": standing.sample.passes, "trials": standing.sample.trials}
    if standing.sample == counts:
        del fields["sample"]
    head = {
        "suite": key[0],
        "id": key[1],
        "status": standing.status,
        "passes": counts.passes,
        "trials": counts.trials,
    }
    return head | fields
