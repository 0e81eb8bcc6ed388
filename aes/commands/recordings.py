"""What is on disk, and what `aes record` would do, as lines for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from aes.commands.forecast import Estimate, Need
from aes.commands.inventory import Entry
from aes.data.result import Drift
from aes.data.text import count
from aes.runtime.files import shown

_MOST_NAMES = 5


def forecast_lines(needs: Sequence[Need], cases: int) -> Iterator[str]:
    causes: dict[Drift, list[str]] = defaultdict(list)
    for need in needs:
        for drift in need.reasons:
            causes[drift].append("/".join(need.key))
    for drift, names in causes.items():
        yield f"{count(len(names), 'case')} to record: {drift.cause.removesuffix('.')}."
        yield from (f"  {line}" for line in drift.lines)
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        yield f"  {', '.join(names[:_MOST_NAMES])}{more}"
    if not needs:
        yield f"Nothing to record: {count(cases, 'case')} fresh."
        return
    total = sum((need.estimate for need in needs), Estimate())
    size = "an unknown number of model calls"
    if total.calls is not None:
        size = f"about {count(round(total.calls), 'model call')}"
    price = "at an unknown cost" if total.cost is None else f"for about ${total.cost:.4f}"
    yield f"Recording {len(needs):,} of {count(cases, 'case')} would take {size}, {price}."
    yield "Nothing was called or written."


def inventory_lines(entries: Sequence[Entry]) -> Iterator[str]:
    width = max((len(shown(entry.path)) for entry in entries), default=0)
    for entry in entries:
        age = "age unknown" if entry.days is None else f"{count(int(entry.days), 'day')} old"
        facts = entry.problem or f"{count(entry.takes, 'take')}, {age}"
        yield f"{shown(entry.path):{width}}  {entry.size / 1000:9,.1f} KB  {facts}{', orphan' * entry.orphan}"
    orphans = sum(entry.orphan for entry in entries)
    total = f"{count(len(entries), 'recording')}, {sum(entry.size for entry in entries) / 1000:,.1f} KB."
    yield total + f" {count(orphans, 'orphan')} of deleted cases; remove with: aes record --prune" * bool(orphans)
