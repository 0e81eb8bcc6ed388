import sys

import click


@click.group("recordings")
def command() -> None:
    """Look at the recordings, or remove them."""


@command.command()
def show() -> None:
    """List each recording's size, takes and age, and the orphans of deleted cases."""
    from aes.commands.inventory import inventory
    from aes.commands.recordings import inventory_lines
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
