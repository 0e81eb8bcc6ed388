"""The options of every command that runs trials."""

from pathlib import Path

import click

WHICH_CASES = (
    click.argument("paths", nargs=-1, type=click.Path(path_type=Path)),
    click.option("--agent", help="module:name, path.py:name, cmd:COMMAND or an agent file."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only cases with this tag. May repeat."),
    click.option(
        "-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this text or glob."
    ),
)
PACE = (
    click.option("--concurrency", type=int, help="Trials at once.  [default: 8]"),
    click.option("--timeout", type=float, metavar="SECONDS", help="The agent's time for each trial.  [default: 120]"),
)
