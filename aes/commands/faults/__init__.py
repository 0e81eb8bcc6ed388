"""`aes faults`: what does the agent do when things break? Start with `trials`.

`policy` chooses what to break and breaks it, and `describe` tells the user.
"""

from functools import partial
from typing import Any

import click

from aes.commands.faults.describe import describe
from aes.commands.faults.policy import FaultKind, FaultOutcome
from aes.commands.faults.trials import Scope, try_faults
from aes.commands.options import offline_options, read_filters, read_settings, say
from aes.commands.output import document_options, emit
from aes.core.errors import suggestion


def _outcomes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> set[FaultOutcome]:
    known = [outcome.value for outcome in FaultOutcome if outcome is not FaultOutcome.RECOVERED]
    names = " ".join(texts).lower().replace(",", " ").split()
    if names == ["none"]:
        return set()
    for name in names or [""]:
        if name not in known:
            raise click.BadParameter(f'"{name}" is no outcome to fail on. {suggestion(name, known)}')
    return set(map(FaultOutcome, names))


@click.command("faults")
@offline_options
@click.option("--all", "everywhere", is_flag=True, help="Break every recorded call, not a few for each place.")
@click.option(
    "--fail-on",
    multiple=True,
    default=["hung,repeated"],
    callback=_outcomes,
    metavar="OUTCOMES",
    help="Exit with 1 for these, or for none.  [default: hung,repeated]",
)
@click.option("--case", metavar="SUITE/ID", help="Only the case with exactly this name.")
@click.option(
    *("--fault", "kinds"),
    multiple=True,
    type=click.Choice([kind.value for kind in FaultKind], case_sensitive=False),
    metavar="KIND",
    help=f"Only this fault: {', '.join(FaultKind)}. May repeat.",
)
@click.option("--call", type=click.IntRange(1), metavar="N", help="Only break each case's Nth call.")
@click.option("--pdb", "debug", is_flag=True, help="One trial at a time. Debug where the agent goes wrong.")
@document_options
def command(debug: bool, **flags: Any) -> int:
    """Find out what the agent does when a model call, a tool or a request fails.

    Each case is replayed many times, with one fault in each. No model is called, and nothing is stored.
    Tools that are not marked really run each time. --call counts model calls, calls of marked tools and other
    requests each from 1.
    """
    scope = Scope(flags["everywhere"], [FaultKind(kind) for kind in flags["kinds"]], flags["call"], flags["case"])
    report = try_faults(read_settings(flags), read_filters(flags), scope, partial(say, flags, None), debug=debug)
    to_repeat = [str(path) for path in flags["paths"]]
    to_repeat += [word for name in ("agent", "timeout") if flags[name] for word in (f"--{name}", str(flags[name]))]
    return emit(describe(report, flags["fail_on"], to_repeat), flags["format_"], flags["outputs"], flags["verbose"])
