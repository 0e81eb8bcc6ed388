"""The options of the commands that run trials, and the functions that read them."""

import gc
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from aes.commands.output import F, baseline_options, check_baseline_options, output_options
from aes.core.text import printable
from aes.runner.selection import Filters
from aes.runner.session import Session
from aes.settings import Settings, load_settings

Flags = Mapping[str, Any]
"""A command's arguments and options, by the names that click gives them."""

_SETTINGS = ("agent", "concurrency", "timeout", "trials", "mode", "judge_model", "simulator_model", "confirm")


def _combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return one decorator that adds these options, in this order."""

    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def _shard(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write it as I/N, from 1/N to N/N.")
    return int(match[1]), int(match[2])


_case_options = _combined(
    click.argument("paths", nargs=-1, type=click.Path(path_type=Path)),
    click.option("--agent", help="module:name, path.py:name, cmd:COMMAND or an agent file."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only cases with this tag. May repeat."),
    click.option(
        "-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this text or glob."
    ),
)
_pace_options = _combined(
    click.option("--concurrency", type=int, help="Trials at once.  [default: 8]"),
    click.option("--timeout", type=float, metavar="SECONDS", help="The agent's time for each trial.  [default: 120]"),
)
offline_options = _combined(_case_options, _pace_options)
"""For the commands that only study recordings."""
trial_options = _combined(
    _case_options,
    click.option("--last-failed", is_flag=True, help="Only cases that did not last pass. All, if all did."),
    click.option("--trials", type=int, help="Trials for each case."),
    _pace_options,
    click.option("--mode", metavar="MODE", help="Which checks run: dev, dev+process, validation or monitoring."),
    click.option("--judge-model", metavar="MODEL", help="An alias, openai:MODEL or anthropic:MODEL."),
    click.option("--simulator-model", metavar="MODEL", help="The model that plays simulated users."),
)
"""Which cases run, and how."""
run_options = _combined(
    trial_options,
    click.option("--label", help="A name for this run in history."),
    baseline_options,
    click.option("--confirm", type=int, metavar="N", help="Most reruns of one case.  [default: up to 100]"),
    click.option("--fail-fast", is_flag=True, help="Stop at the first case that makes the run red."),
    click.option("--resume", is_flag=True, help="Finish the latest run, which was interrupted."),
    click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Spread cases over processes."),
    click.option("--shard", metavar="I/N", callback=_shard, help="Run one part of N. Join the reports with aes merge."),
    click.option("--cluster", metavar="ADDRESS", help="Spread cases over a Dask cluster."),
    output_options,
)
"""For `aes run` and `aes record`."""


def read_settings(flags: Flags) -> Settings:
    """Load the settings under the flags. The garbage collector stays off until `Session.tune_interpreter`."""
    gc.disable()  # Loading builds objects that last, so collecting among them is wasted time.
    check_baseline_options(flags.get("baseline"), flags.get("no_baseline", False))
    return load_settings({name: flags.get(name) for name in _SETTINGS})


def read_filters(flags: Flags) -> Filters:
    return Filters(**{name: flags[name] for name in Filters.__struct_fields__ if name in flags})


def say(flags: Flags, session: Session | None, line: str) -> None:
    """Print a line of progress. It goes to standard error where `--format` needs standard output for itself."""
    # A reader that has gone must not cost the reports.
    with session.own_output() if session else nullcontext(), suppress(OSError):
        click.echo(printable(line), err=flags["format_"] != "terminal")
