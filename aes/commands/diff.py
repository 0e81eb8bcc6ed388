"""`aes diff`: two stored runs, compared."""

from typing import Any

import click

from aes.commands.options import emit, output_options


@click.command("diff")
@click.argument("old", required=False)
@click.argument("new", required=False)
@output_options
def command(old: str | None, new: str | None, **flags: Any) -> int:
    """Compare two runs. Exits with 1 for a regression.

    NEW is by default the latest finished run, and OLD the baseline, or else the run before. Each may be an id, a
    label, latest, baseline, history, the path of a JSON report, or git:REF. A label alone means its newest run before
    the latest.
    """
    from aes.report.stored import diff_runs
    from aes.settings import load_settings

    return emit(diff_runs(old, new, load_settings()), flags)
