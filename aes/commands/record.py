from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aes.commands.running import carry_out, read_request, read_settings, running_options

if TYPE_CHECKING:
    from aes.runner.options import SessionOptions
    from aes.settings import Settings


@click.command("record")
@click.option("--all", "everything", is_flag=True, help="Record every case afresh.")
@click.option("--refresh", is_flag=True, help="Run everything live; replace only what is stale, moved or old.")
@click.option("--dry-run", is_flag=True, help="Say what is stale, why, and about what it will cost. Exits 1 if any is.")
@click.option("--prune", is_flag=True, help="Also remove the recordings of deleted cases, if the run is green.")
@click.option("--no-verify", is_flag=True, help="Skip the check replay of each new take.")
@click.option("--max-cost", type=click.FloatRange(min=0), metavar="DOLLARS", help="Start no trial after this is spent.")
@running_options
def command(
    everything: bool, refresh: bool, dry_run: bool, prune: bool, no_verify: bool, max_cost: float | None, **flags: Any
) -> int:
    """Record what is missing or stale, and judge it.

    For --max-cost, a call with no known price counts as free.
    """
    if everything and refresh:
        raise click.UsageError("Give --all or --refresh, not both.")
    settings = read_settings(flags)
    from aes.core.result import Source
    from aes.gate.decision import INTERRUPTED
    from aes.runner.options import Renewal, SessionOptions

    renewal = Renewal.ALL if everything else Renewal.REFRESH if refresh else Renewal.STALE
    options = SessionOptions(settings, Source.RECORD, renewal=renewal, verify=not no_verify, max_cost=max_cost)
    if dry_run:
        return _dry_run(options, flags, prune=prune)
    code = carry_out(options, flags)
    if prune and code != INTERRUPTED:
        _prune(settings, flags["paths"], is_green=code == 0)
    return code


def _prune(settings: "Settings", paths: Sequence[Path], *, is_green: bool) -> None:
    """After a red run, an orphan may be the only good recording of a case that was renamed."""
    from aes.commands.inventory import prunable, remove, why_not_to_prune
    from aes.core.files import shown
    from aes.core.text import printable

    reason = why_not_to_prune(settings) if is_green else "the run is red. Prune again once it is green."
    if reason:
        click.echo(printable(f"Nothing was pruned: {reason}"), err=True)
        return
    for path in remove(prunable(settings, paths)):
        click.echo(printable(f"Removed {shown(path)}: its case is gone."), err=True)


def _dry_run(options: "SessionOptions", flags: dict[str, Any], *, prune: bool) -> int:
    from aes.commands.forecast import forecast
    from aes.commands.inventory import prunable, why_not_to_prune
    from aes.commands.recordings import forecast_lines
    from aes.core.files import shown
    from aes.core.text import printable
    from aes.gate.decision import exit_code

    foreseen = forecast(options, read_request(flags))
    lines = [*foreseen.notes, *forecast_lines(foreseen.needs, len(foreseen.cases), options)]
    if prune and (reason := why_not_to_prune(options.settings, foreseen.cases)):
        lines.append(f"Nothing would be pruned: {reason}")
    elif prune:
        doomed = [path for path in prunable(options.settings, flags["paths"]) if path not in foreseen.moved]
        lines += [f"Would remove {shown(path)}." for path in doomed]
    click.echo(printable("\n".join(lines)))
    return exit_code(bool(foreseen.needs or foreseen.notes))
