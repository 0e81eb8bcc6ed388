"""The options that `run` and `record` share, and carrying them out."""

import gc
import re
from typing import TYPE_CHECKING, Any

import click

from aes.commands.options import PACE, WHICH_CASES
from aes.commands.output import F, baseline_options, check_baseline_options, emit, output_options

if TYPE_CHECKING:
    from aes.commands.launch import RunRequest
    from aes.runner.options import SessionOptions
    from aes.settings import Settings


def _shard(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write it as I/N, from 1/N to N/N.")
    return int(match[1]), int(match[2])


TRIAL_SETTINGS = ("agent", "concurrency", "timeout", "trials", "mode", "judge_model", "simulator_model")
_SETTINGS = (*TRIAL_SETTINGS, "confirm")
_TRIAL_OPTIONS = (
    *WHICH_CASES,
    click.option("--last-failed", is_flag=True, help="Only cases that did not last pass. All, if all did."),
    click.option("--trials", type=int, help="Trials for each case."),
    *PACE,
    click.option("--mode", metavar="MODE", help="Which checks run: dev, dev+process, validation or monitoring."),
    click.option("--judge-model", metavar="MODEL", help="An alias, openai:MODEL or anthropic:MODEL."),
    click.option("--simulator-model", metavar="MODEL", help="The model that plays simulated users."),
)
_OPTIONS = (
    click.option("--label", help="A name for this run in history."),
    baseline_options,
    click.option("--confirm", type=int, metavar="N", help="Most reruns of one case.  [default: up to 100]"),
    click.option("--fail-fast", is_flag=True, help="Stop at the first case that makes the run red."),
    click.option("--resume", is_flag=True, help="Finish the latest run, which was interrupted."),
    click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Spread cases over processes."),
    click.option("--shard", metavar="I/N", callback=_shard, help="Run one part of N. Join the reports with aes merge."),
    click.option("--cluster", metavar="ADDRESS", help="Spread cases over a Dask cluster."),
)


def running_options(command: F) -> F:
    command = output_options(command)
    for option in reversed(_OPTIONS):
        command = option(command)
    return trial_options(command)


def trial_options(command: F) -> F:
    """Which cases run, and how. `compare` takes these too."""
    for option in reversed(_TRIAL_OPTIONS):
        command = option(command)
    return command


def read_settings(flags: dict[str, Any]) -> "Settings":
    gc.disable()  # Importing and loading build objects that last, so collecting among them is wasted time.
    from aes.settings import load_settings

    check_baseline_options(flags["baseline"], flags["no_baseline"])
    return load_settings({name: flags[name] for name in _SETTINGS})


def read_request(flags: dict[str, Any]) -> "RunRequest":
    from aes.commands.launch import RunRequest
    from aes.runner.selection import Filters

    filters = Filters(**{name: flags[name] for name in Filters.__struct_fields__})
    return RunRequest(filters, **{name: flags[name] for name in RunRequest.__struct_fields__ if name in flags})


def carry_out(options: "SessionOptions", flags: dict[str, Any], stale_exit_code: int = 1) -> int:
    """Run, report, and give the exit code."""
    from aes.commands.launch import launch
    from aes.history.runs import results_before
    from aes.history.trends import runs_before
    from aes.report import Report
    from aes.report.terminal import progress

    settings = options.settings
    request = read_request(flags)
    aside = flags["format_"] != "terminal"
    finished = launch(options, request, lambda line: click.echo(line, err=aside), progress)
    report = Report(
        finished.run,
        finished.gate,
        before=lambda: results_before(request.baseline, settings, current=finished.run.info.id),
        earlier=lambda: runs_before(finished.run, settings),
        summarised=finished.summary,
    )
    return emit(
        report, flags["format_"], flags["outputs"], flags["verbose"], stale_exit_code, interrupted=finished.interrupted
    )
