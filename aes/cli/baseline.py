import click


@click.group("baseline")
def command() -> None:
    """Keep the results that later runs are compared with."""


@command.command()
@click.argument("run", default="latest")
@click.option("--accept", metavar="REASON", help="Why a worse result is accepted. It stays in the file.")
def save(run: str, accept: str | None) -> None:
    """Save a run as the baseline, in a file to commit."""
    from aes.diff.baseline import from_run
    from aes.settings import load_settings
    from aes.store.baseline import baseline_path, write_baseline
    from aes.store.runs import find_run

    settings = load_settings()
    write_baseline(baseline_path(settings), dict(from_run(find_run(run, settings)).cases))
