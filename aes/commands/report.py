"""`aes report`: a stored run in any format."""

from collections.abc import Sequence
from pathlib import Path

import click

from aes.commands.output import baseline_options, check_baseline_options, emit, output_options, report_of
from aes.core.files import shown
from aes.history.comparing import decide_stored
from aes.history.runs import find_run
from aes.report import Report, format_of, save
from aes.settings import load_settings


@click.command("report")
@click.argument("run", default="latest")
@baseline_options
@output_options
@click.option("--open", "open_", is_flag=True, help="Open the HTML report in a browser.")
def command(
    run: str, baseline: str | None, no_baseline: bool, format_: str, outputs: list[Path], verbose: bool, open_: bool
) -> int:
    """Report a stored run, by default the latest, in any format.

    The run is compared with the baseline as that is now, and the exit code is the gate's.
    """
    check_baseline_options(baseline, no_baseline)
    settings = load_settings()
    report = report_of(decide_stored(find_run(run, settings, half_done=True), baseline, no_baseline, settings))
    code = emit(report, format_, outputs, verbose)
    if open_:
        _open_page(report, outputs, settings.root)
    return code


def _open_page(report: Report, outputs: Sequence[Path], root: Path) -> None:
    """Open the first HTML report among the outputs, or else one that is written for the purpose."""
    import webbrowser

    page = next((path for path in outputs if format_of(path) == "html" and path.exists()), None)
    if page is None:
        page = root.absolute() / ".aes" / "report.html"
        save(report, page)
    if not webbrowser.open(page.as_uri()):
        click.echo(f"There is no browser to start. Open {shown(page)} yourself, or set BROWSER.", err=True)
