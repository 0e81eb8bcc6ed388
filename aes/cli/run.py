from typing import Any

import click

from aes.cli.running import carry_out, read_settings, running_options


@click.command("run")
@click.option("--replay", is_flag=True, help="Answer every call from the recordings.")
@click.option("--live", is_flag=True, help="Call the real providers, and record nothing.")
@running_options
def command(replay: bool, live: bool, **flags: Any) -> int:
    """Run the cases and judge them.

    A project that has any recording is replayed, and one that has none runs live.
    """
    if replay and live:
        raise click.UsageError("Give --replay or --live, not both.")
    settings = read_settings(flags)
    from aes.data.result import Source
    from aes.runner.options import SessionOptions
    from aes.runner.session import usual_source

    source = Source.REPLAY if replay else Source.LIVE if live else usual_source(settings)
    return carry_out(SessionOptions(settings, source), flags)
