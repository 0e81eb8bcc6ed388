"""`aes validate`: everything that can be checked without calling an agent."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from aes.agents.fixtures import load_fixtures
from aes.agents.loading import load_agent
from aes.commands.options import echo, paths_argument
from aes.core.case import Case
from aes.core.errors import Abort, AesError, Diagnostic, InvalidInput
from aes.core.imports import user_traceback
from aes.core.result import Source
from aes.core.text import count
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.settings import Settings, is_agent_file, load_settings


@click.command("validate")
@paths_argument
def command(paths: Sequence[Path]) -> None:
    """Check the settings, case files and agent files, without running a case."""
    cases, warnings = validate(paths, load_settings())
    for warning in warnings:
        echo(str(warning), err=True)
    suites = {case.suite for case in cases}
    click.echo(f"No mistakes in {count(len(cases), 'case')} of {count(len(suites), 'suite')}.")


def validate(paths: Sequence[Path], settings: Settings) -> tuple[list[Case], list[Diagnostic]]:
    """Return the cases and the warnings about them, or raise `InvalidInput` with the mistakes.

    Plug-ins, fixtures and agent files are loaded. Python agents are not.
    """
    with Session(SessionOptions(settings, Source.REPLAY)) as session:
        cases = session.load(paths)
        to_run = [case for case in cases if not case.skip]
        if problems := [*_fixture_problems(to_run, settings), *_agent_file_problems(to_run, settings)]:
            raise InvalidInput(problems)
        warnings = [
            Diagnostic(f"warning: {warning}", case.file, case.line)
            for case in cases
            for planned in session.resources.planner.plan(case)
            for warning in planned.warnings()
        ]
    return cases, warnings


def _fixture_problems(cases: Sequence[Case], settings: Settings) -> Iterator[Diagnostic]:
    """Load each distinct list of fixtures once, and report a mistake at the first case that has that list."""
    first_cases = {tuple(case.fixtures): case for case in reversed(cases)}
    for own, case in first_cases.items():
        try:
            load_fixtures(settings.with_fixtures(own).fixtures, settings.root)
        except AesError as error:
            yield (
                Diagnostic(str(error), case.file, case.line) if own else settings.diagnostic(("fixtures",), str(error))
            )


def _agent_file_problems(cases: Sequence[Case], settings: Settings) -> Iterator[Diagnostic]:
    references = {settings.pick("agent", case.agent) or "" for case in cases}
    references |= {settings.simulator_model for case in cases if case.simulate}
    fixtures = [name for case in cases for name in case.fixtures]
    for reference in sorted(filter(is_agent_file, references)):
        try:
            load_agent(reference, settings.with_fixtures(fixtures))
        except AesError as error:
            yield Diagnostic(str(error))
        except (Exception, SystemExit, Abort) as error:
            yield Diagnostic(f"importing the agent failed:\n{user_traceback(error, settings.root)}", reference)
