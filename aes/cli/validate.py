from pathlib import Path

import click


@click.command("validate")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
def command(paths: tuple[Path, ...]) -> None:
    """Check the settings, case files and agent files, without running a case."""
    from aes.commands.validate import validate
    from aes.core.text import count, printable
    from aes.settings import load_settings

    cases, warnings = validate(paths, load_settings())
    for warning in warnings:
        click.echo(printable(str(warning)), err=True)
    suites = {case.suite for case in cases}
    click.echo(f"No mistakes in {count(len(cases), 'case')} of {count(len(suites), 'suite')}.")
