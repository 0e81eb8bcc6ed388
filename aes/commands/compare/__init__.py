"""`aes compare`: the project as it is against its variants, live. Nothing is stored.

Start at `rounds.compare`. `choosing` says what is compared, `evidence` what the trials show, and `describe` prints it.
"""

import math
from functools import partial
from typing import Any

import click

from aes.commands.compare.choosing import choose_variants
from aes.commands.compare.describe import describe, json_of
from aes.commands.compare.rounds import Stop, compare
from aes.commands.options import read_filters, read_settings, say, trial_options
from aes.commands.output import document_options, emit_document


def _budget(context: click.Context, parameter: click.Parameter, dollars: float | None) -> float | None:
    if dollars is not None and (math.isnan(dollars) or dollars <= 0):
        raise click.BadParameter("give more than 0 dollars.")
    return dollars


@click.command("compare")
@click.option("--model", "models", multiple=True, metavar="NAME", help="Try this model in the agent. May repeat.")
@click.option("--variant", "names", multiple=True, metavar="NAME", help="Try [variants.NAME]. May repeat.")
@click.option(
    "--max-cost",
    type=float,
    callback=_budget,
    metavar="DOLLARS",
    help="Stop once this is spent, judges included. Cases that have begun are finished.",
)
@trial_options
@document_options
def command(models: tuple[str, ...], names: tuple[str, ...], max_cost: float | None, **flags: Any) -> int:
    """Find out whether another model, agent or setting does as well as the project does now.

    The cases run live under each, in up to ten rounds, until the verdicts are clear. Nothing is stored.
    It exits with 1 if a variant is worse, or could not be compared.
    """
    settings = read_settings(flags)
    variants = choose_variants(settings, names, models)
    filters = read_filters(flags)
    findings = compare(settings, filters, variants, max_cost, partial(say, flags, None))
    return emit_document(
        describe(findings),
        json_of(findings),
        findings.is_red,
        flags["format_"],
        flags["outputs"],
        flags["verbose"],
        interrupted=findings.stop is Stop.INTERRUPTED,
    )
