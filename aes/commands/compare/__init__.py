"""`aes compare`: the project as it is against its variants, live. Nothing is stored.

Start at `rounds.Comparison`.
"""

import math
from typing import Any

import click

from aes.commands.compare.describe import describe
from aes.commands.compare.rounds import Comparison, Stop, choose_variants
from aes.commands.options import read_settings, trial_options
from aes.commands.output import document_options, emit
from aes.core.result import Source
from aes.runner.options import SessionOptions
from aes.runner.session import Session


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
def command(models: tuple[str, ...], names: tuple[str, ...], **flags: Any) -> int:
    """Find out whether another model, agent or setting does as well as the project does now.

    The cases run live under each, in up to ten rounds, until the verdicts are clear. Nothing is stored.
    It exits with 1 if a variant is worse, or could not be compared.
    """
    settings = read_settings(flags)
    variants = choose_variants(settings, names, models)
    with Session.open(SessionOptions(settings, Source.LIVE)) as session:
        findings = Comparison(session, variants, flags)
        session.tune_interpreter()
        session.complete(findings.run())
    return emit(
        describe(findings),
        flags["format_"],
        flags["outputs"],
        flags["verbose"],
        interrupted=findings.stop is Stop.INTERRUPTED,
    )
