"""`aes report`: a stored run in any format."""

from pathlib import Path
from typing import Any

import click

from aes.commands.options import baseline_options, emit, output_options


@click.command("report")
@click.argument("run", default="latest")
@baseline_options
@output_options
@click.option("--open", "open_", is_flag=True, help="Open the HTML report in a browser.")
def command(run: str, baseline: str | None, no_baseline: bool, open_: bool, **flags: Any) -> int:
    """Report a stored run, by default the latest, in any format.

    The run is compared with the baseline as that is now, and the exit code is the gate's.
    """
    from aes.history.runs import find_run
    from aes.report import format_of, save
    from aes.report.stored import decide_stored
    from aes.settings import load_settings

    settings = load_settings()
    stored = find_run(run, settings, half_done=True)
    report = decide_stored(stored, baseline, no_baseline, settings)
    code = emit(report, flags)
    if open_:
        page = next((path for path in flags["outputs"] if format_of(path) == "html" and path.exists()), None)
        if page is None:
            page = settings.root.absolute() / ".aes/report.html"
            save(report, page)
        _open_in_browser(page)
    return code


def _open_in_browser(page: Path) -> None:
    import webbrowser

    from aes.core.files import shown

    if not webbrowser.open(page.as_uri()):
        click.echo(f"There is no browser to start. Open {shown(page)} yourself, or set BROWSER.", err=True)
