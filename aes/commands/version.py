"""`aes version`."""

import click

from aes.version import __version__


@click.command("version")
def command() -> None:
    """Print the version."""
    click.echo(f"aes {__version__}")
