"""The options that choose reports, and sending a report or a write-up to them."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """Gives the command `verbose`, `format_` and `outputs`, for `emit_document`."""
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
    report: "Report",
    format_: str,
    outputs: Sequence[Path],
    verbose: bool,
    stale_exit_code: int = 1,
    *,
    interrupted: bool = False,
) -> int:
    """Print and write the report. Returns the exit code, which a report that was not written makes 1."""
    from aes.gate.decision import exit_code
    from aes.report import render

    def show() -> None:
        from aes.report import terminal

        terminal.show(report, verbose=verbose)

    def announce(say: Callable[[str], None]) -> None:
        from aes.report import actions

        actions.announce(report, say)

    delivered = _deliver(show, functools.partial(render, report), announce, format_, outputs)
    return exit_code(
        bool(report.gate.reasons),
        is_only_stale=report.gate.is_only_stale,
        stale_exit_code=stale_exit_code,
        interrupted=interrupted,
        delivered=delivered,
    )


def emit_document(
    writeup: "Document",
    data: Mapping[str, Any],
    is_red: bool,
    format_: str,
    outputs: Sequence[Path],
    verbose: bool,
    *,
    interrupted: bool = False,
) -> int:
    """Print and write a command's findings. `data` is their JSON, with its `schema`, and may hold structs.

    Returns the exit code.
    """
    from aes.gate.decision import exit_code
    from aes.report import actions
    from aes.report import document_markdown as markdown
    from aes.report import document_terminal as terminal
    from aes.report.formats import render_document

    delivered = _deliver(
        functools.partial(terminal.show, writeup, verbose=verbose),
        functools.partial(render_document, writeup, data),
        functools.partial(actions.add_to_summary, functools.partial(markdown.render, writeup)),
        format_,
        outputs,
    )
    return exit_code(is_red, interrupted=interrupted, delivered=delivered)


def _deliver(
    show: Callable[[], None],
    render: Callable[[str], Iterable[str]],
    announce: Callable[[Callable[[str], None]], None],
    format_: str,
    outputs: Sequence[Path],
) -> bool:
    """To standard output, to GitHub Actions and to each file. One that fails stops no other, and gives False."""
    from aes.core.files import write_text
    from aes.core.text import printable
    from aes.report import format_of

    delivered = True
    try:
        if format_ == "terminal":
            show()
        else:
            _print(render(format_))
    except BrokenPipeError:
        pass  # A reader that has gone, as `head` does, changes neither the exit code nor the files.
    except OSError as error:
        click.echo(f"cannot write to standard output: {error.strerror}. Send it somewhere else.", err=True)
        delivered = False
    if os.environ.get("GITHUB_ACTIONS") == "true" or os.environ.get("GITHUB_STEP_SUMMARY"):
        with contextlib.suppress(OSError):
            announce(lambda line: click.echo(line, err=format_ != "terminal"))
    for path in outputs:
        try:
            write_text(path, render(format_of(path)))
        except AesError as error:
            click.echo(printable(str(error)), err=True)
            delivered = False
    return delivered


def _print(pieces: Iterable[str]) -> None:
    """As UTF-8, whatever the locale."""
    from aes.core.text import without_ci_commands

    sys.stdout.flush()
    sys.stdout.buffer.writelines(without_ci_commands(piece).encode("utf-8", "backslashreplace") for piece in pieces)
    sys.stdout.flush()
