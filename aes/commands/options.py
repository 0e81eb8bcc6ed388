"""The options of every command that runs trials."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aes.commands.output import F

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


if TYPE_CHECKING:
    from aes.runner.selection import Filters
    from aes.settings import Settings

_SETTINGS = ("agent", "concurrency", "timeout")


def offline_options(command: F) -> F:
    for option in reversed((*WHICH_CASES, *PACE)):
        command = option(command)
    return command


def settings_and_filters(flags: dict[str, Any]) -> tuple["Settings", "Filters"]:
    gc.disable()  # `offline_session` turns it on again, once everything is loaded.
    from aes.runner.selection import Filters
    from aes.settings import load_settings

    settings = load_settings({name: flags[name] for name in _SETTINGS})
    return settings, Filters(paths=flags["paths"], tags=flags["tags"], keywords=flags["keywords"])
