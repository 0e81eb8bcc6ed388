from typing import Any

import click

from aes.cli.running import carry_out, running_options


@click.command("record")
@click.option("--all", "everything", is_flag=True, help="Record every case afresh.")
@click.option("--refresh", is_flag=True, help="Run everything live; replace only what is stale, moved or old.")
@click.option("--no-verify", is_flag=True, help="Skip the check replay of each new take.")
@click.option("--max-cost", type=click.FloatRange(min=0), metavar="DOLLARS", help="Start no trial after this.")
@running_options
def command(no_verify: bool, everything: bool, refresh: bool, max_cost: float | None, **options: Any) -> int:
    """Record what is missing or stale, and judge it."""
    if everything and refresh:
        raise click.UsageError("Give --all or --refresh, not both.")
    return carry_out("record", options, everything=everything, refresh=refresh, verify=not no_verify, max_cost=max_cost)
