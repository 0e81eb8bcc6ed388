"""`aes show`: one case of a stored run, in full."""

import click


@click.command("show")
@click.argument("case")
@click.option("--run", default="latest", metavar="RUN", help="An id, a label or a JSON report.  [default: latest]")
@click.option("-v", "--verbose", is_flag=True, help="Show the system prompt too.")
@click.option("--requests", is_flag=True, help="Show each model call, and what was new in its request.")
def command(case: str, run: str, verbose: bool, requests: bool) -> None:
    """Show one case's transcript, tool calls and verdicts. CASE is an id, or suite/id."""
    from aes.history.runs import find_run
    from aes.report.trials import find_case, show_case
    from aes.settings import load_settings

    found = find_run(run, load_settings(), half_done=True)
    show_case(
        found,
        find_case(found, case, f"run {found.info.label or found.info.id}", "aes report --verbose"),
        verbose=verbose,
        requests=requests,
    )
