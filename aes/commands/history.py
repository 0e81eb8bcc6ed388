"""`aes history`: the stored runs, or one case, over time."""

import click

from aes.commands.options import echo, format_option


@click.command("history")
@click.argument("case", required=False)
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), default=20, metavar="N", help="Show N runs, not 20.")
@format_option("json")
@click.option(
    "--prune",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="Delete all but the newest N runs, the newest of each label and the last 30 whole live runs.",
)
def command(case: str | None, limit: int, format: str, prune: int | None) -> None:
    """Show pass rate, cost and latency over time, or when a case first failed.

    CASE is an id, or suite/id.
    """
    from aes.history.database import History, prune_or_set_aside
    from aes.history.redaction import ResultRedactor
    from aes.history.trends import overview, timeline
    from aes.report.history import as_json, overview_text, timeline_text
    from aes.settings import load_settings

    settings = load_settings()
    history = History(settings.database_path)
    if prune and case:
        raise click.UsageError("--prune deletes whole runs. Give it without a case.")
    if prune:
        echo(prune_or_set_aside(history.path, prune))
    elif case:
        story = timeline(history, case, limit, ResultRedactor(settings))
        click.echo(as_json(story) if format == "json" else timeline_text(story))
    else:
        runs = overview(history, limit)
        click.echo(as_json(runs) if format == "json" else overview_text(runs))
