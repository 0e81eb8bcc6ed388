from pathlib import Path

import click

from aes.cli.output import baseline_options, check_baseline_options, emit, output_options, report_of


@click.command("report")
@click.argument("run", default="latest")
@baseline_options
@output_options
def command(run: str, baseline: str | None, no_baseline: bool, format_: str, outputs: list[Path], verbose: bool) -> int:
    """Report a stored run, by default the latest, in any format.

    The run is compared with the baseline as that is now, and the exit code is the gate's.
    """
    from aes.settings import load_settings
    from aes.store.rejudging import judge_run
    from aes.store.runs import find_run

    check_baseline_options(baseline, no_baseline)
    settings = load_settings()
    found = judge_run(find_run(run, settings, half_done=True), baseline, no_baseline, settings)
    return emit(report_of(found), format_, outputs, verbose)
