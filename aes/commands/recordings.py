"""What is on disk, and what `aes record` would do, as lines for the terminal."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from aes.commands.forecast import Estimate, Need, most_reruns
from aes.commands.inventory import Entry
from aes.core.files import shown
from aes.core.result import Drift
from aes.core.text import count
from aes.runner.options import SessionOptions

_MOST_NAMES = 5


def forecast_lines(needs: Sequence[Need], cases: int, options: SessionOptions) -> Iterator[str]:
    causes: dict[Drift, list[str]] = defaultdict(list)
    for need in needs:
        for drift in need.reasons:
            causes[Drift(drift.cause, drift.lines)].append("/".join(need.key))
    for drift, names in causes.items():
        yield f"{count(len(names), 'case')} to record: {drift.cause.removesuffix('.')}."
        yield from (f"  {line}" for line in drift.lines)
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        yield f"  {', '.join(names[:_MOST_NAMES])}{more}"
    if not needs:
        yield f"Nothing to record: {count(cases, 'case')} fresh."
        return
    total = sum((need.estimate for need in needs), Estimate())
    yield f"Recording {len(needs):,} of {count(cases, 'case')} would take {_size_and_price(total)}."
    trials, at_worst = most_reruns(needs, options, cases)
    if trials:
        sure = sum(need.confirms for need in needs)
        who = f"{count(sure, 'case')} will need" if sure else "A case that passes less than in the baseline needs"
        yield f"{who} confirmation trials as well: at most {trials:,} in all, with {_size_and_price(at_worst)}."
    yield "Nothing was called or written."


def _size_and_price(estimate: Estimate) -> str:
    size = "an unknown number of model calls"
    if estimate.calls is not None:
        size = f"about {count(round(estimate.calls), 'model call')}"
    price = "at an unknown cost" if estimate.cost is None else f"for about ${estimate.cost:.4f}"
    return f"{size}, {price}"


def inventory_lines(entries: Sequence[Entry]) -> Iterator[str]:
    width = max((len(shown(entry.path)) for entry in entries), default=0)
    for entry in entries:
        age = "age unknown" if entry.days is None else f"{count(int(entry.days), 'day')} old"
        facts = entry.problem or f"{count(entry.takes, 'take')}, {age}"
        yield f"{shown(entry.path):{width}}  {entry.size / 1000:9,.1f} KB  {facts}{', orphan' * entry.orphan}"
    orphans = sum(entry.orphan for entry in entries)
    total = f"{count(len(entries), 'recording')}, {sum(entry.size for entry in entries) / 1000:,.1f} KB."
    yield total + f" {count(orphans, 'orphan')} of deleted cases; remove with: aes record --prune" * bool(orphans)


@click.group("recordings")
def command() -> None:
    """Look at the recordings, or remove them."""


@command.command()
def show() -> None:
    """List each recording's size, takes and age, and the orphans of deleted cases."""
    from aes.commands.inventory import inventory
    from aes.core.text import printable
    from aes.settings import load_settings

    click.echo(printable("\n".join(inventory_lines(inventory(load_settings())))))


@command.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(yes: bool) -> None:
    """Remove every recording. The baseline and review labels stay."""
    from aes.commands.inventory import all_files, remove
    from aes.core.text import count
    from aes.settings import load_settings

    files = all_files(load_settings())
    if files and not yes:
        if not sys.stdin.isatty():
            raise click.UsageError(f"This would remove {count(len(files), 'recording')}. Add --yes to go ahead.")
        click.confirm(f"Remove {count(len(files), 'recording')}?", abort=True)
    click.echo(f"Removed {count(len(remove(files)), 'recording')}.")
