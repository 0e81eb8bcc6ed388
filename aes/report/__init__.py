"""Results as something to read."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aes.data.result import Run, RunInfo
from aes.diff.gate import Gate
from aes.diff.summary import Summary, summarise
from aes.errors import AesError
from aes.files import write_text
from aes.imports import own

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

    @functools.cached_property
    def summary(self) -> Summary:
        return summarise(self.run)


def format_of(path: Path) -> str:
    if path.suffix.lower() not in EXTENSIONS:
        raise AesError(f"{path}: a report's format comes from its extension. Use one of {', '.join(EXTENSIONS)}.")
    return EXTENSIONS[path.suffix.lower()]


def render(report: Report, name: str) -> Iterable[str]:
    pieces: Iterable[str] = own(FORMATS[name])(report)
    return pieces


def save(report: Report, path: Path) -> None:
    write_text(path, render(report, format_of(path)))
