from typing import Any

import click

from aes.cli.running import carry_out, running_options


@click.command("run")
@click.option("--replay", is_flag=True, help="Answer every call from the recordings.")
@click.option("--live", is_flag=True, help="Call the real providers, and record nothing.")
@running_options
def command(replay: bool, live: bool, **options: Any) -> int:
    """Run the cases and judge them.

    A project that has any recording is replayed, and one that has none runs live.
    """
    if replay and live:
        raise click.UsageError("Give --replay or --live, not both.")
    return carry_out("replay" if replay else "live" if live else None, options)
