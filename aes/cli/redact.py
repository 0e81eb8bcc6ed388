from pathlib import Path

import click

from aes.cli.output import emit_writeup, writeup_options


@click.command("redact")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only recordings of cases with this tag. May repeat.")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only recordings whose suite/id holds this.")
@writeup_options
def command(
    paths: tuple[Path, ...],
    tags: tuple[str, ...],
    keywords: tuple[str, ...],
    format_: str,
    outputs: list[Path],
    verbose: bool,
) -> int:
    """Hide today's secrets and `redact` patterns in the stored recordings, labels, baseline and history.

    Nothing is called or paid for. Exits with 1 if a file could not be redacted, or a case must be recorded again.
    """
    from aes.commands.redact import as_writeup, redact
    from aes.runner.selection import Filters
    from aes.settings import load_settings

    done = redact(load_settings(), Filters(paths, tags, keywords))
    data = {"schema": 1, "files": done.files, "runs": done.runs, "problems": done.problems}
    return emit_writeup(as_writeup(done), data, 1 if done.problems else 0, format_, outputs, verbose)
