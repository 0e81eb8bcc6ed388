"""The options that choose reports, and sending a run's report or a `Document` to them."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from aes.core.errors import AesError

if TYPE_CHECKING:
    from aes.history.comparing import DecidedRun
    from aes.report import Report
    from aes.report.document import Document

F = TypeVar("F", bound=Callable[..., Any])


def output_options(command: F) -> F:
    """Gives the command `verbose`, `format_` and `outputs`, for `emit`."""
    return _with_options(
        command,
        formats=["json", "junit", "markdown", "html"],
        files=".json, .xml (JUnit), .md or .html",
        verbose_help="Show every case, with its answer.",
    )


def document_options(command: F) -> F:
    """Gives the command `verbose`, `format_` and `outputs`, for `emit` with a `Document`."""
    return _with_options(
        command,
        formats=["json", "markdown", "html"],
        files=".json, .md or .html",
        verbose_help="Show long lists and tables whole.",
    )


def _with_options(command: F, formats: Sequence[str], files: str, verbose_help: str) -> F:
    def checked(context: click.Context, parameter: click.Parameter, paths: Sequence[Path]) -> Sequence[Path]:
        for path in paths:
            from aes.report import format_of

            format_of(path, among=formats)
        return [path.absolute() for path in paths]

    for option in (
        click.option("-v", "--verbose", is_flag=True, help=verbose_help),
        click.option(
            *("--format", "format_"),
            type=click.Choice(["terminal", *formats], case_sensitive=False),
            default="terminal",
            help="What to print on standard output.",
        ),
        click.option(
            *("-o", "--output", "outputs"),
            multiple=True,
            type=click.Path(dir_okay=False, path_type=Path),
            callback=checked,
            help=f"Also write a {files} report. May repeat.",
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


def report_of(found: "DecidedRun", *, is_diff: bool = False) -> "Report":
    from aes.history.trends import runs_before
    from aes.report import Report

    return Report(
        found.run,
        found.gate,
        before=found.before,
        earlier=lambda: runs_before(found.run, found.settings),
        is_diff=is_diff,
        causes=found.causes,
        new_names=found.new_names,
    )


def emit(
    subject: "Report | Document",
    format_: str,
    outputs: Sequence[Path],
    verbose: bool,
    stale_exit_code: int = 1,
    *,
    interrupted: bool = False,
) -> int:
    """Send a run's report or a document to standard output, GitHub Actions and each file, and return the exit code.

    One that cannot be written stops no other, and makes the code 1. So does a document whose level is `BAD`.
    """
    from aes.core.text import printable
    from aes.gate.decision import exit_code
    from aes.report import Report, save
    from aes.report.document import Level

    delivered = _print(subject, format_, verbose)
    if os.environ.get("GITHUB_ACTIONS") == "true" or os.environ.get("GITHUB_STEP_SUMMARY"):
        from aes.report.actions import publish

        with contextlib.suppress(OSError):
            for command in publish(subject):
                click.echo(command, err=format_ != "terminal")
    for path in outputs:
        try:
            save(subject, path)
        except AesError as error:
            click.echo(printable(str(error)), err=True)
            delivered = False
    return exit_code(
        bool(subject.gate.reasons) if isinstance(subject, Report) else subject.level is Level.BAD,
        is_only_stale=isinstance(subject, Report) and subject.gate.is_only_stale,
        stale_exit_code=stale_exit_code,
        interrupted=interrupted,
        delivered=delivered,
    )


def _print(subject: "Report | Document", format_: str, verbose: bool) -> bool:
    """Write to standard output, and return whether that worked. A file's format is UTF-8, whatever the locale."""
    from aes.core.text import without_ci_commands
    from aes.report import render, terminal

    try:
        if format_ == "terminal":
            terminal.show(subject, verbose=verbose)
        else:
            sys.stdout.flush()
            pieces = map(without_ci_commands, render(subject, format_))
            sys.stdout.buffer.writelines(piece.encode("utf-8", "backslashreplace") for piece in pieces)
        sys.stdout.flush()
    except BrokenPipeError:
        pass  # A reader that has gone, as `head` does, changes neither the exit code nor the files.
    except OSError as error:
        click.echo(f"cannot write to standard output: {error.strerror}. Send it somewhere else.", err=True)
        return False
    return True
