"""What `aes baseline` prints."""

from collections.abc import Mapping

from aes.core.result import Key
from aes.core.text import count, printable
from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry, describe_items
from aes.history.saving import Saved
from aes.report.screen import aligned


def saved_baseline(saved: Saved, file: str) -> str:
    lines = [f"Saved run {saved.run} to {file}: {_totals(saved.cases)}."]
    if saved.note:
        lines.append(saved.note)
    if saved.accepted:
        lines.append(f"Accepted a worse result for {count(saved.accepted, 'case')}.")
    if saved.kept:
        lines.append(f"Kept {count(saved.kept, 'case')} that the run left out.")
    if saved.removed:
        lines.append(f"Removed {count(saved.removed, 'case')} that the project no longer has.")
    lines.append("Commit the file.")
    return printable("\n".join(lines))


def baseline_table(entries: Mapping[Key, BaselineEntry], verbose: bool) -> str:
    """The entries that excuse something, or with `verbose` all of them."""
    rows = [
        [
            "/".join(key),
            entry.status.value,
            str(entry.counts),
            describe_items(entry.failing + entry.events),
            entry.accepted,
        ]
        for key, entry in entries.items()
        if verbose or not _is_clean(entry)
    ]
    totals = f"The baseline has {_totals(entries)}."
    if not rows:
        return totals
    headings = ["case", "status", "passed", "excused", "accepted because"]
    return f"{aligned([headings, *rows])}\n\n{totals}"


def _is_clean(entry: BaselineEntry) -> bool:
    always_passed = entry.status is Status.PASSED and entry.counts.rate == 1
    return always_passed and not entry.events and not entry.accepted


def _totals(entries: Mapping[Key, BaselineEntry]) -> str:
    failures = sum(entry.status is not Status.PASSED for entry in entries.values())
    return f"{count(len(entries), 'case')}, {count(failures, 'known failure')}"
