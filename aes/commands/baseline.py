"""`aes baseline`: saving, showing and deleting the results that runs are compared with."""

import click


@click.group("baseline")
def command() -> None:
    """Keep the results that later runs are compared with."""


@command.command()
@click.argument("run", default="latest")
@click.option("--accept", metavar="REASON", help="Why a worse result is accepted. It stays in the file.")
def save(run: str, accept: str | None) -> None:
    """Save a run, by default the latest, in a file to commit."""
    from aes.core.files import shown
    from aes.history.baseline import baseline_path
    from aes.history.saving import save_baseline
    from aes.report.history import saved_baseline
    from aes.settings import load_settings

    settings = load_settings()
    click.echo(saved_baseline(save_baseline(run, accept, settings), shown(baseline_path(settings))))


@command.command()
@click.option("-v", "--verbose", is_flag=True, help="Show the cases that always pass too.")
def show(verbose: bool) -> None:
    """Show the known failures, and why they were accepted."""
    from aes.history.runs import find_baseline
    from aes.report.history import baseline_table
    from aes.settings import load_settings

    baseline = find_baseline("baseline", load_settings())
    assert baseline
    click.echo(baseline_table(baseline.cases, verbose))


@command.command()
def clear() -> None:
    """Delete the baseline, so that every failure is fatal."""
    from aes.history.baseline import baseline_path, clear_baseline
    from aes.settings import load_settings

    deleted = clear_baseline(baseline_path(load_settings()))
    click.echo("Deleted the baseline. Every failure is now fatal." if deleted else "There is no baseline to delete.")
