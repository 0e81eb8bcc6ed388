"""Runs read back from JSON reports, and the shards of a run joined into one."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import convert
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import read_text, shown
from aes.core.result import CaseResult, Run, RunInfo
from aes.core.text import digest, dumps

SCHEMA = 1
"""The version of the JSON report: the one that is written, and the newest that can be read."""


def read_report(path: Path) -> Run:
    """The run in a JSON report. Raises `AesError` for any other file."""
    try:
        data = json.loads(read_text(path))
        if data["schema"] > SCHEMA:
            raise AesError(
                f"{shown(path)} has report schema {data['schema']}, and this aes reads up to {SCHEMA}. Upgrade aes."
            )
        cases = []
        for case in data["cases"]:
            trials = [trial | {"detail": dumps(trial.pop("transcript", {}))} for trial in case["trials"]]
            cases.append(convert(case | {"trials": trials}, CaseResult))
        return Run(convert(data["run"], RunInfo), cases)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = "is cut short or is not JSON" if isinstance(error, json.JSONDecodeError) else "is not a report of aes"
        raise AesError(f"{shown(path)} {cause}. Write one with: aes run --output report.json") from None


def merge_reports(paths: Sequence[Path], label: str | None) -> Run:
    """The run that these shards are parts of. Merging them again gives the same id.

    Raises `AesError` unless they are all the shards of one run, each given once.
    """
    shards = _each_shard_once(paths)
    infos = [run.info for run in shards]
    _refuse_different_runs(infos)
    cases = sorted((case for run in shards for case in run), key=lambda case: case.position)
    first = min(infos, key=lambda info: info.started)
    complete = all(info.complete for info in infos)
    if len({info.selection for info in infos}) > 1:
        misfit = "chose from different lists"
    else:
        misfit = _misfit(cases, whole=complete and not first.filtered)
    if misfit:
        raise AesError(
            f"the shards {misfit}, so they did not load the same cases. Run each with the same files and filters."
        )
    info = replace(
        first,
        id=f"{first.id.rpartition('-')[0]}-m{digest(''.join(info.id for info in infos), 4)}",
        label=label or first.label,
        seconds=max(info.seconds for info in infos),
        complete=complete,
        shard=None,
        selection="",
        ended=max(info.ended for info in infos),
        warnings=tuple(dict.fromkeys(warning for info in infos for warning in info.warnings)),
    )
    return Run(info, cases)


def _refuse_different_runs(infos: Sequence[RunInfo]) -> None:
    for what, values in (
        ("commits", {info.commit for info in infos}),
        ("commands", {info.source.value for info in infos}),
        ("modes", {info.settings.get("mode") for info in infos}),
        ("agents", {info.settings.get("agent") for info in infos}),
    ):
        if len(values) > 1:
            found = ", ".join(sorted(map(str, values)))
            raise AesError(f"the shards come from different {what}: {found}. Merge the shards of one run.")


def _misfit(cases: Sequence[CaseResult], *, whole: bool) -> str:
    """How the cases of several shards, in order of position, fail to make one list."""
    keys = Counter(case.key for case in cases)
    positions = Counter(case.position for case in cases)
    for case in cases:
        if keys[case.key] > 1 or positions[case.position] > 1:
            return f"overlap at {case.suite}/{case.id}"
    for position, case in enumerate(cases):
        if whole and case.position != position:
            return f"leave out a case before {case.suite}/{case.id}"
    return ""


def _each_shard_once(paths: Sequence[Path]) -> list[Run]:
    found: dict[tuple[int, int], tuple[Path, Run]] = {}
    for path in paths:
        run = read_report(path)
        if not (shard := run.info.shard):
            raise AesError(f"{shown(path)} is not the report of a shard. Make those with: aes run --shard I/N")
        if shard in found:
            both = f"{shown(found[shard][0])} and {shown(path)}"
            raise AesError(f"shard {shard[0]}/{shard[1]} is given twice, in {both}. Leave one out.")
        found[shard] = path, run
    total, *others = sorted({total for _, total in found})
    if others:
        raise AesError(f"some reports are of {total} shards and some of {others[0]}. Merge the shards of one run.")
    if missing := [f"{index}/{total}" for index in range(1, total + 1) if (index, total) not in found]:
        raise AesError(f"there is no report of shard {', '.join(missing)}. Run what is missing, and merge again.")
    return [found[shard][1] for shard in sorted(found)]
