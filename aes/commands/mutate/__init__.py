"""`aes mutate`: would the checks notice if the agent did something else? Start with `scoring`.

`mutants` alters a transcript, and `describe` tells the user.
"""

import math
from typing import Any

import click

from aes.commands.mutate.describe import describe
from aes.commands.mutate.scoring import score_checks
from aes.commands.options import offline_options, read_filters, read_settings
from aes.commands.output import document_options, emit


def _share(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and (math.isnan(value) or not 0 <= value <= 1):
        raise click.BadParameter("write it as a share from 0 to 1, such as 0.8.")
    return value


@click.command("mutate")
@offline_options
@click.option("--min-score", type=float, callback=_share, metavar="SHARE", help="Exit with 1 below this, from 0 to 1.")
@document_options
def command(min_score: float | None, **flags: Any) -> int:
    """Find out whether the checks would notice a wrong answer or tool call.

    Each passing case is replayed once. Its transcript is then altered in many ways, and judged again.
    No model is called, and nothing is stored. With nothing measured, no --min-score is reached.
    """
    scores = score_checks(read_settings(flags), read_filters(flags))
    return emit(describe(scores, min_score), flags["format_"], flags["outputs"], flags["verbose"])
