"""`aes run`: its flags. The work is in `running.py`, which `--help` does not wait to import."""

from typing import Any

import click

from aes.commands.options import read_settings, run_options


@click.command("run")
@click.option("--replay", is_flag=True, help="Answer every call from the recordings.")
@click.option("--live", is_flag=True, help="Call the real providers, and record nothing.")
@click.option("--watch", is_flag=True, help="Replay whenever a file changes, and write each --output anew.")
@click.option(
    "--pdb", "debug", is_flag=True, help="One trial at a time, with no deadline. Debug where the agent raises."
)
@click.option(
    "--stale-exit-code",
    type=click.IntRange(1, 255),
    default=1,
    metavar="N",
    help="Exit with N where only stale cases make the run red. 125 makes git bisect skip.",
)
@run_options
def command(replay: bool, live: bool, debug: bool, **flags: Any) -> int:
    """Run the cases and judge them.

    A project is replayed if it has a recording, or its baseline names one. Any other runs live.
    """
    if replay and live:
        raise click.UsageError("Give --replay or --live, not both.")
    if debug and (flags["workers"] > 1 or flags["cluster"]):
        raise click.UsageError("--pdb needs the agent in this process. Leave out --workers and --cluster.")
    if flags["watch"] and (live or debug or flags["resume"] or flags["cluster"]):
        raise click.UsageError(
            "--watch only replays, on this machine. Leave out --live, --pdb, --resume and --cluster."
        )
    settings = read_settings(flags)
    if flags["watch"]:
        from aes.commands.watch import watch

        watch(settings.root, flags)
    from aes.commands.running import run_and_report
    from aes.core.result import Source
    from aes.runner.options import SessionOptions
    from aes.runner.session import usual_source

    if replay:
        source = Source.REPLAY
    elif live:
        source = Source.LIVE
    else:
        source = usual_source(settings)
    return run_and_report(SessionOptions(settings, source, debug=debug), flags)
