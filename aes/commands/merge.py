"""`aes merge`: the reports of a run's shards as one run."""

from pathlib import Path

import click

from aes.commands.output import baseline_options, check_baseline_options, emit, output_options, report_of
from aes.history.comparing import merge_shards
from aes.settings import load_settings


@click.command("merge")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--label", help="A name for the whole run in history.")
@baseline_options
@output_options
def command(
    files: tuple[Path, ...],
    label: str | None,
    baseline: str | None,
    no_baseline: bool,
    format_: str,
    outputs: list[Path],
    verbose: bool,
) -> int:
    """Join the JSON reports of a run's shards, and judge the whole."""
    check_baseline_options(baseline, no_baseline)
    found = merge_shards(files, label, baseline, no_baseline, load_settings())
    return emit(report_of(found), format_, outputs, verbose)
