"""`aes merge`: the reports of a run's shards as one run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from aes.commands.options import baseline_options, emit, output_options


@click.command("merge")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--label", help="A name for the whole run in history.")
@baseline_options
@output_options
def command(files: Sequence[Path], label: str | None, baseline: str | None, no_baseline: bool, **flags: Any) -> int:
    """Join the JSON reports of a run's shards, and judge the whole."""
    from aes.report.stored import merge_shards
    from aes.settings import load_settings

    merged = merge_shards(files, label, baseline, no_baseline, load_settings())
    return emit(merged, flags)
