"""What `aes baseline` prints."""

from collections.abc import Mapping

from aes.data.result import Key
from aes.data.text import count, printable
from aes.data.verdict import Status
from aes.diff.baseline import BaselineEntry
from aes.report.columns import aligned
from aes.store.saving import Saved


def saved_baseline(saved: Saved, file: str) -> str:
    lines = [f"Saved run {saved.run} to {file}: {_totals(saved.cases)}.", saved.note]
    for number, what in (
        (saved.accepted, "Accepted a worse result for {}."),
        (saved.kept, "Kept {} that the run left out."),
        (saved.removed, "Removed {} that the project no longer has."),
    ):
        lines.append(what.format(count(number, "case")) if number else "")
    return printable("\n".join([*filter(None, lines), "Commit the file."]))


def baseline_table(cases: Mapping[Key, BaselineEntry], verbose: bool) -> str:
    rows = [
        ["/".join(key), old.status.value, str(old.counts), ", ".join(old.failing + old.events), old.accepted]
        for key, old in cases.items()
        if verbose or old.counts.rate < 1 or old.status is not Status.PASSED or old.events or old.accepted
    ]
    table = [aligned([["case", "status", "passed", "excused", "accepted because"], *rows]), ""] if rows else []
    return "\n".join([*table, f"The baseline has {_totals(cases)}."])


def _totals(cases: Mapping[Key, BaselineEntry]) -> str:
    failures = sum(standing.status is not Status.PASSED for standing in cases.values())
    return f"{count(len(cases), 'case')}, {count(failures, 'known failure')}"
