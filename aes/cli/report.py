from pathlib import Path

import click

from aes.cli.output import F, emit, output_options


def baseline_options(command: F) -> F:
    command = click.option("--no-baseline", is_flag=True, help="Compare with nothing: every failure is fatal.")(command)
    return click.option("--baseline", metavar="RUN", help="Compare with this run, and not the baseline file.")(command)


def check_baseline_options(baseline: str | None, no_baseline: bool) -> None:
    if baseline and no_baseline:
        raise click.UsageError("Give --baseline or --no-baseline, not both.")


@click.command("report")
@click.argument("run", default="latest")
@baseline_options
@output_options
def command(run: str, baseline: str | None, no_baseline: bool, format_: str, outputs: list[Path], verbose: bool) -> int:
    """Report a stored run, by default the latest, in any format.

    The run is compared with the baseline as that is now, and the exit code is the gate's.
    """
    from aes.report import Report
    from aes.settings import load_settings
    from aes.store.comparison import judge_run
    from aes.store.runs import find_run, trend

    check_baseline_options(baseline, no_baseline)
    settings = load_settings()
    found = judge_run(find_run(run, settings, half_done=True), baseline, no_baseline, settings)
    return emit(Report(found.run, found.gate, found.before, lambda: trend(settings)), format_, outputs, verbose)
