"""The options that several commands share, and the functions that act on them: reading settings, and printing.

The rest of aes is imported only once a command runs, which keeps `--help` quick.
"""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from aes.core.errors import AesError

if TYPE_CHECKING:
    from aes.core.case import Case
    from aes.report import Report
    from aes.report.document import Document
    from aes.runner.selection import Filters
    from aes.runner.session import Session
    from aes.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])
Flags = Mapping[str, Any]
"""A command's arguments and options, by the names that click gives them."""

_SETTINGS = ("agent", "concurrency", "timeout", "trials", "mode", "judge_model", "simulator_model", "confirm")
_PROJECT_FILE = re.compile(rb'"(cases|input|turns|conversation|task|protocol|takes|salt)"\s*:|(?m:^evals\s*:)')
"""Finds a case file, an agent file or a recording wherever it lies."""


def _combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return one decorator that adds these options, in this order."""

    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def _report_options(formats: Sequence[str], files: str, verbose_help: str) -> Callable[[F], F]:
    """Return the options that `emit` reads."""

    def checked(context: click.Context, parameter: click.Parameter, paths: Sequence[Path]) -> list[Path]:
        for path in paths:
            from aes.report import format_of

            format_of(path, among=formats)
            _refuse_project_file(path)
        return [path.absolute() for path in paths]

    return _combined(
        click.option(
            "-o",
            "--output",
            "outputs",
            multiple=True,
            type=click.Path(dir_okay=False, path_type=Path),
            callback=checked,
            help=f"Also write a {files} report. May repeat.",
        ),
        format_option(*formats),
        click.option("-v", "--verbose", is_flag=True, help=verbose_help),
    )


def _refuse_project_file(output: Path) -> None:
    """Raise `AesError` if a report would replace one of the project's own files, or be taken for one."""
    from aes.core.files import first_bytes
    from aes.history.runs import is_written_report
    from aes.settings import load_settings

    settings = load_settings()
    path = output.resolve()
    folders = {settings.cases_path.resolve(), settings.recordings_path.resolve()} - {settings.root}
    is_among_them = path.suffix.lower() in (".json", ".md", ".csv") and any(map(path.is_relative_to, folders))
    if path.suffix.lower() == ".csv" and path.exists():  # A suite's rows may lie anywhere in the project.
        suites = (file for file in settings.cases_path.rglob("*") if file.is_file())
        is_among_them |= any(os.fsencode(path.name) in file.read_bytes() for file in suites)
    if (is_among_them or _PROJECT_FILE.search(first_bytes(path))) and not is_written_report(path):
        raise AesError(f"{output} is among the project's cases and recordings. Write the report somewhere else.")


def format_option(*formats: str) -> Callable[[F], F]:
    """Return `--format`, with these choices beside `terminal`."""
    choices = click.Choice(["terminal", *formats], case_sensitive=False)
    return click.option("--format", type=choices, default="terminal", help="What to print on standard output.")


def _one_baseline(context: click.Context, parameter: click.Parameter, value: object) -> object:
    """Refuse the second of `--baseline` and `--no-baseline`. `context.params` holds the options read so far."""
    if value and (context.params.get("baseline") or context.params.get("no_baseline")):
        raise click.UsageError("Give --baseline or --no-baseline, not both.")
    return value


def _shard(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write it as I/N, from 1/N to N/N.")
    return int(match[1]), int(match[2])


output_options = _report_options(
    ["json", "junit", "markdown", "html", "csv"],
    ".json, .xml (JUnit), .md, .html or .csv",
    "Show every case, with its answer.",
)
"""For a command that reports a run."""
document_options = _report_options(
    ["json", "markdown", "html"], ".json, .md or .html", "Show long lists and tables whole."
)
"""For a command that reports a `Document`."""
baseline_options = _combined(
    click.option(
        "--baseline", metavar="RUN", callback=_one_baseline, help="Compare with this run, and not the baseline file."
    ),
    click.option(
        "--no-baseline", is_flag=True, callback=_one_baseline, help="Compare with nothing: every failure is fatal."
    ),
)
paths_argument = click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
_case_options = _combined(
    paths_argument,
    click.option("--agent", help="module:name, path.py:name, cmd:COMMAND or an agent file."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only cases with this tag. May repeat."),
    click.option(
        "-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this text or glob."
    ),
)
_pace_options = _combined(
    click.option("--concurrency", type=int, help="Trials at once.  [default: 8]"),
    click.option("--timeout", type=float, metavar="SECONDS", help="The agent's time for each trial.  [default: 120]"),
)
offline_options = _combined(_case_options, _pace_options)
"""For the commands that only study recordings."""
trial_options = _combined(
    _case_options,
    click.option("--last-failed", is_flag=True, help="Only cases that did not last pass. All, if all did."),
    click.option("--trials", type=int, help="Trials for each case."),
    _pace_options,
    click.option("--mode", metavar="MODE", help="Which checks run: dev, dev+process, validation or monitoring."),
    click.option("--judge-model", metavar="MODEL", help="An alias, openai:MODEL or anthropic:MODEL."),
    click.option("--simulator-model", metavar="MODEL", help="The model that plays simulated users."),
)
"""Which cases run, and how."""
run_options = _combined(
    trial_options,
    click.option("--label", help="A name for this run in history."),
    baseline_options,
    click.option("--confirm", type=int, metavar="N", help="Most reruns of one case.  [default: up to 100]"),
    click.option("--fail-fast", is_flag=True, help="Stop at the first case that makes the run red."),
    click.option("--resume", is_flag=True, help="Finish the run that was interrupted."),
    click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Spread cases over processes."),
    click.option("--shard", metavar="I/N", callback=_shard, help="Run one part of N. Join the reports with aes merge."),
    click.option("--cluster", metavar="ADDRESS", help="Spread cases over a Dask cluster."),
    output_options,
)
"""For `aes run` and `aes record`."""


def read_settings(flags: Flags) -> Settings:
    """Load the settings under the flags. The garbage collector stays off until `Session.tune_interpreter`."""
    gc.disable()  # Importing and loading build objects that last, so collecting among them is wasted time.
    from aes.settings import load_settings

    return load_settings({name: flags.get(name) for name in _SETTINGS})


def read_filters(flags: Flags) -> Filters:
    from aes.runner.selection import Filters

    return Filters(**{name: flags[name] for name in Filters.__struct_fields__ if name in flags})


def chosen_cases(session: Session, flags: Flags) -> Sequence[Case]:
    """Load the cases that the flags choose. Raises `AesError` for a mistake in them, and where none is chosen."""
    from aes.runner.selection import select_cases

    return select_cases(session.load(flags["paths"]), read_filters(flags), session.settings).cases


def echo(*lines: str, err: bool = False) -> None:
    """Print lines that may hold a user's or an agent's text, so that no terminal or CI runner obeys it."""
    from aes.core.text import printable

    click.echo(printable("\n".join(lines)), err=err)


def say(flags: Flags, session: Session | None, line: str) -> None:
    """Print a line of progress. It goes to standard error where `--format` needs standard output for itself."""
    # A reader that has gone must not cost the reports.
    with session.own_output() if session else nullcontext(), suppress(OSError):
        echo(line, err=flags["format"] != "terminal")


def emit(subject: Report | Document, flags: Flags, *, interrupted: bool = False) -> int:
    """Send a run's report or a document to standard output, GitHub Actions and each file, and return the exit code.

    One that cannot be written stops no other, and makes the code 1. So does a document whose level is `BAD`.
    """
    from aes.gate.decision import exit_code
    from aes.report import Report, save
    from aes.report.document import Level

    delivered = _print(subject, flags["format"], flags["verbose"])
    if os.environ.get("GITHUB_ACTIONS") == "true" or os.environ.get("GITHUB_STEP_SUMMARY"):
        from aes.report.actions import publish

        with suppress(OSError):
            for command in publish(subject):
                click.echo(command, err=flags["format"] != "terminal")
    for path in flags["outputs"]:
        try:
            save(subject, path)
        except AesError as error:
            echo(str(error), err=True)
            delivered = False
    return exit_code(
        bool(subject.gate.reasons) if isinstance(subject, Report) else subject.level is Level.BAD,
        is_only_stale=isinstance(subject, Report) and subject.gate.is_only_stale,
        stale_exit_code=flags.get("stale_exit_code", 1),
        interrupted=interrupted,
        delivered=delivered,
    )


def _print(subject: Report | Document, format_: str, verbose: bool) -> bool:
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
