from pathlib import Path

import click


@click.command("init")
@click.option("--dir", "folder", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to write.")
@click.option("--github", is_flag=True, help="Also write the pull request and nightly workflows.")
def command(folder: Path, github: bool) -> None:
    """Start a project that records and replays at once."""
    from aes.cli.starter import write_project

    for line in write_project(folder, github=github):
        click.echo(line)
    there = f"cd {folder} && " if folder != Path() else ""
    click.echo(f"\nNext: {there}aes record && aes run && aes baseline save")
