"""Results as something to read."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aes.data.result import CaseResult, Key, Run, RunInfo
from aes.data.verdict import Status
from aes.diff.behaviour import Effort, Shift, effort, shifts
from aes.diff.gate import Gate
from aes.diff.summary import Summary, summarise
from aes.errors import AesError
from aes.runtime.files import write_text
from aes.runtime.imports import own

FORMATS = {
    "json": "aes.report.json:render",
    "junit": "aes.report.junit:render",
    "markdown": "aes.report.markdown:render",
    "html": "aes.report.html:render",
}
"""Each function takes a `Report` and yields the text in pieces."""
EXTENSIONS = {".json": "json", ".xml": "junit", ".md": "markdown", ".html": "html"}


@dataclass(frozen=True)
class Report:
    run: Run
    gate: Gate
    before: Callable[[], Run | None] = lambda: None
    """Fetches the results that `gate.diff` compares with, where their transcripts can still be had."""
    trend: Callable[[], Sequence[tuple[RunInfo, Summary]]] = tuple
    """Fetches recent finished runs, oldest first."""
    is_diff: bool = False
    """The report is for `aes diff`: the changes are the subject, and only regressions make it red."""
    summarised: Summary | None = None
    """The run's summary, where the caller has it already."""

    @functools.cached_property
    def summary(self) -> Summary:
        return self.summarised or summarise(self.run)

    @functools.cached_property
    def old(self) -> dict[Key, CaseResult]:
        """The results before. They are slow to fetch, so a run in which nothing changed goes without."""
        diff = self.gate.diff
        changes = (*diff.regressions, *diff.fixes, *diff.flaky, *diff.changed) if diff else ()
        wanted = self.is_diff or any(change.new and change.new.status is not Status.STALE for change in changes)
        return {case.key: case for case in self.before() or ()} if wanted else {}

    @functools.cached_property
    def effort(self) -> Effort | None:
        return effort(self.old, self.run) if self.old else None

    def shifts(self, case: CaseResult) -> list[Shift]:
        return shifts(self.old[case.key], case) if case.key in self.old else []


def format_of(path: Path) -> str:
    if path.suffix.lower() not in EXTENSIONS:
        raise AesError(f"{path}: a report's format comes from its extension. Use one of {', '.join(EXTENSIONS)}.")
    return EXTENSIONS[path.suffix.lower()]


def render(report: Report, name: str) -> Iterable[str]:
    pieces: Iterable[str] = own(FORMATS[name])(report)
    return pieces


def save(report: Report, path: Path) -> None:
    write_text(path, render(report, format_of(path)))
