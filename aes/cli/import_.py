from pathlib import Path

import click


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--suite", metavar="NAME", help="The new suite's name.  [default: the first file's]")
def command(files: tuple[Path, ...], suite: str | None) -> None:
    """Turn message logs into cases that replay with no agent.

    FILES hold OpenAI- or Anthropic-style messages, or input and output pairs, as JSON, JSON Lines or CSV.
    """
    from aes.commands.importing import import_logs
    from aes.data.text import count, printable
    from aes.runtime.files import shown
    from aes.settings import load_settings

    path, cases = import_logs(files, suite or files[0].stem, load_settings())
    click.echo(printable(f"Wrote {count(cases, 'case')} to {shown(path)}, with answers-only recordings."))
    click.echo("They await `aes review` until you put your own checks under `defaults` there. Then: aes run")
