"""`aes recordings`: listing the recordings on disk, and removing them."""

import sys
from collections.abc import Iterator, Sequence

import click

from aes.commands.inventory import Entry, all_files, inventory, remove
from aes.core.files import shown
from aes.core.text import count, printable
from aes.settings import load_settings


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
    click.echo(printable("\n".join(inventory_lines(inventory(load_settings())))))


@command.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(yes: bool) -> None:
    """Remove every recording. The baseline and review labels stay."""
    files = all_files(load_settings())
    if files and not yes:
        if not sys.stdin.isatty():
            raise click.UsageError(f"This would remove {count(len(files), 'recording')}. Add --yes to go ahead.")
        click.confirm(f"Remove {count(len(files), 'recording')}?", abort=True)
    click.echo(f"Removed {count(len(remove(files)), 'recording')}.")
