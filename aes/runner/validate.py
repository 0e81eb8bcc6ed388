"""Everything that can be checked without calling an agent."""

from collections.abc import Sequence
from pathlib import Path

from aes.data.case import Case
from aes.data.result import Source
from aes.errors import Problem
from aes.runner import printing
from aes.runner.harness import Harness
from aes.runner.job import Job
from aes.settings import Settings
from aes.suite.load import load


def validate(paths: Sequence[Path], settings: Settings) -> tuple[list[Case], list[Problem]]:
    """The cases, and warnings about them. Plug-ins are imported as for replay; agents are not."""
    harness = Harness(Job(settings, Source.REPLAY))
    with printing.captured(), harness.active(owns_process=True):
        cases = load(paths, settings, harness.planner)
        warnings = [
            Problem(f"warning: {warning}", case.file, case.line)
            for case in cases
            for planned in harness.planner.plan(case)
            for warning in planned.check.warnings()
        ]
    return cases, warnings
