"""The options that choose reports, and sending a report to them."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from aes.errors import AesError

if TYPE_CHECKING:
    from aes.report import Report
    from aes.store.comparison import Comparison

F = TypeVar("F", bound=Callable[..., Any])


def _check_outputs(context: click.Context, parameter: click.Parameter, paths: Sequence[Path]) -> Sequence[Path]:
    for path in paths:
        from aes.report import format_of

        format_of(path)
    return [path.absolute() for path in paths]


def output_options(command: F) -> F:
    for option in (
        click.option("-v", "--verbose", is_flag=True, help="Show every case, with its answer."),
        click.option(
            *("--format", "format_"),
            type=click.Choice(["terminal", "json", "junit", "markdown", "html"], case_sensitive=False),
            default="terminal",
            help="What to print on standard output.",
        ),
        click.option(
            *("-o", "--output", "outputs"),
            multiple=True,
            type=click.Path(dir_okay=False, path_type=Path),
            callback=_check_outputs,
            help="Also write a .json, .xml (JUnit), .md or .html report. May repeat.",
        ),
    ):
        command = option(command)
    return command


def baseline_options(command: F) -> F:
    command = click.option("--no-baseline", is_flag=True, help="Compare with nothing: every failure is fatal.")(command)
    return click.option("--baseline", metavar="RUN", help="Compare with this run, and not the baseline file.")(command)


def check_baseline_options(baseline: str | None, no_baseline: bool) -> None:
    if baseline and no_baseline:
        raise click.UsageError("Give --baseline or --no-baseline, not both.")


def report_of(found: "Comparison", *, is_diff: bool = False) -> "Report":
    from aes.report import Report
    from aes.store.runs import trend

    return Report(found.run, found.gate, found.before, lambda: trend(found.settings), is_diff)


def emit(report: "Report", format_: str, outputs: Sequence[Path], verbose: bool) -> int:
    """Print and write the report. Returns the exit code, which a report that was not written makes 1."""
    from aes.data.text import printable
    from aes.report import save

    code = report.gate.exit_code
    try:
        _print(report, format_, verbose)
    except BrokenPipeError:
        pass  # A reader that has gone, as `head` does, changes neither the exit code nor the files.
    except OSError as error:
        click.echo(f"cannot write to standard output: {error.strerror}. Send it somewhere else.", err=True)
        code = 1
    if os.environ.get("GITHUB_ACTIONS") == "true" or os.environ.get("GITHUB_STEP_SUMMARY"):
        from aes.report.actions import announce

        with contextlib.suppress(OSError):
            announce(report, lambda line: click.echo(line, err=format_ != "terminal"))
    for path in outputs:
        try:
            save(report, path)
        except AesError as error:
            click.echo(printable(str(error)), err=True)
            code = 1
    return code


def _print(report: "Report", format_: str, verbose: bool) -> None:
    if format_ == "terminal":
        from aes.report.terminal import show

        show(report, verbose=verbose)
    else:
        from aes.report import render

        sys.stdout.flush()
        sys.stdout.buffer.writelines(piece.encode("utf-8", "backslashreplace") for piece in render(report, format_))
        sys.stdout.flush()
