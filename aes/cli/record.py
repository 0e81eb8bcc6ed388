from typing import Any

import click

from aes.cli.running import carry_out, read_choice, read_settings, running_options


@click.command("record")
@click.option("--all", "everything", is_flag=True, help="Record every case afresh.")
@click.option("--refresh", is_flag=True, help="Run everything live; replace only what is stale, moved or old.")
@click.option("--dry-run", is_flag=True, help="Say what is stale, why, and about what it will cost. Exits 1 if any is.")
@click.option("--prune", is_flag=True, help="Also remove the recordings of deleted cases.")
@click.option("--no-verify", is_flag=True, help="Skip the check replay of each new take.")
@click.option("--max-cost", type=click.FloatRange(min=0), metavar="DOLLARS", help="Start no trial after this is spent.")
@running_options
def command(
    everything: bool, refresh: bool, dry_run: bool, prune: bool, no_verify: bool, max_cost: float | None, **options: Any
) -> int:
    """Record what is missing or stale, and judge it."""
    if everything and refresh:
        raise click.UsageError("Give --all or --refresh, not both.")
    if dry_run:
        return _dry_run(options, everything=everything or refresh, prune=prune)
    code = carry_out("record", options, everything=everything, refresh=refresh, verify=not no_verify, max_cost=max_cost)
    if prune and code != 130:
        from aes.commands import inventory
        from aes.data.text import printable
        from aes.runtime.files import shown

        for path in inventory.prune(read_settings(options), options["paths"]):
            click.echo(printable(f"Removed {shown(path)}: its case is gone."), err=True)
    return code


def _dry_run(options: dict[str, Any], *, everything: bool, prune: bool) -> int:
    from aes.commands.forecast import forecast
    from aes.commands.inventory import inventory
    from aes.commands.recordings import forecast_lines
    from aes.data.text import printable
    from aes.runtime.files import shown

    settings = read_settings(options)
    needs, cases = forecast(settings, read_choice(options), everything=everything)
    orphans = [entry.path for entry in inventory(settings, options["paths"]) if entry.orphan] if prune else []
    click.echo(printable("\n".join([*forecast_lines(needs, cases), *(f"Would remove {shown(p)}." for p in orphans)])))
    return 1 if needs else 0
