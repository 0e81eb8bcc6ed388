import click


@click.command("promote")
@click.argument("case")
@click.option("--trial", type=click.IntRange(min=1), metavar="N", help="Which take. Default: the first that failed.")
@click.option("--id", "new_id", metavar="ID", help="The new case's id. Default: the old one.")
@click.option("--agent", metavar="AGENT", help="The agent that was recorded, if the settings name another.")
def command(case: str, trial: int | None, new_id: str | None, agent: str | None) -> None:
    """Write a recorded simulation out as a scripted case, with its recording."""
    from aes.commands.promote import promote
    from aes.core.text import printable
    from aes.settings import load_settings

    click.echo(printable(promote(load_settings({"agent": agent}), case, trial, new_id)))
