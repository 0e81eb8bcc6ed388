from pathlib import Path

import click


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--suite", metavar="NAME", help="The new suite's name.  [default: the first file's]")
@click.option("--for-agent", is_flag=True, help="Write the inputs as cases for your agent, and keep no logged answer.")
@click.option("--skip-bad", is_flag=True, help="Import the other entries where some cannot be read.")
def command(files: tuple[Path, ...], suite: str | None, for_agent: bool, skip_bad: bool) -> None:
    """Turn logs and traces into cases.

    FILES hold OpenTelemetry GenAI spans, Langfuse exports, Google ADK eval sets, vcrpy cassettes, messages of any
    common API or of LangChain, or input and output pairs. With --skip-bad, a skipped line may have held a span, so
    every trace gets a blind spot.
    """
    from aes.commands.importing import first_few, import_files
    from aes.core.files import shown
    from aes.core.text import count, printable
    from aes.settings import load_settings

    name = suite or files[0].stem
    imported, skipped = import_files(files, name, load_settings(), for_agent=for_agent, skip_bad=skip_bad)
    notes = [str(problem) for problem in first_few(skipped)]
    if skipped:
        notes.append(f"Skipped {len(skipped):,}, as --skip-bad allows.")
    notes += [f"Left out of {count(cases, 'case')}: {what}." for what, cases in imported.left_out.most_common()]
    notes += [f"Not seen in {count(cases, 'case')}: {what}." for what, cases in imported.unread.most_common(10)]
    if imported.unread and for_agent:
        notes.append("So the logged agent may have called more tools than `expect` lists.")
    elif imported.unread:
        notes.append("There, a check such as `forbidden` or `max_calls` can fail, but cannot pass.")
    for note in notes:
        click.echo(printable(note), err=True)

    written = f"Wrote {count(imported.cases, 'case')} to {shown(imported.path)}"
    if for_agent:
        click.echo(printable(f"{written}. Check each `expect` there. Then: aes record {shown(imported.path)}"))
    else:
        click.echo(printable(f"{written}, with answers-only recordings."))
        click.echo("They await `aes review` until you put your own checks under `defaults` there. Then: aes run")
