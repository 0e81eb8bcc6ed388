"""A run with the gate's decision on it, and the formats in which it can be written."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from aes.core.errors import AesError
from aes.core.files import write_text
from aes.core.imports import own
from aes.core.result import CaseResult, Key, Run
from aes.core.verdict import JUDGED, Status
from aes.gate.decision import Decision, Diff
from aes.gate.differences import BehaviourChange, Cause, UsageChange, behaviour_changes, usage_change
from aes.gate.summary import Summary, summarise
from aes.history.database import NewNames
from aes.history.runs import results_before
from aes.history.trends import PastRun, runs_before
from aes.report.document import Document
from aes.settings import Settings

_FORMATS = {".json": "json", ".xml": "junit", ".md": "markdown", ".html": "html"}
"""Each format is the module of that name in this package, which has a `render` function."""


@dataclass(frozen=True)
class Report:
    """A run and the gate's decision on it.

    What is slow to fetch is given as a function, and is fetched only by a format that shows it.
    """

    run: Run
    gate: Decision
    before: Callable[[], Run | None] = lambda: None
    """Fetches the results that `gate.diff` compares with, where their transcripts can still be had."""
    earlier: Callable[[], Sequence[PastRun]] = tuple
    """Fetches the latest finished runs before this one, oldest first."""
    is_diff: bool = False
    """The report is for `aes diff`: the changes are the subject, and only regressions make it red."""
    summarised: Summary | None = None
    """The run's summary, where the caller has it already."""
    causes: Sequence[Cause] = ()
    """For `aes diff`, what was changed in the agent's prompts, model and tools."""
    new_names: NewNames = field(default_factory=dict)
    """For `aes diff`, the cases that were renamed, by their old names."""

    @functools.cached_property
    def summary(self) -> Summary:
        return self.summarised or summarise(self.run)

    @property
    def diff(self) -> Diff:
        return self.gate.diff

    def labels_of(self, case: CaseResult) -> list[str]:
        """How the comparison labels a case, the most important label first.

        A case that is stale, pending or in error is not labelled regressed: the gate counts it by its status.
        """
        diff = self.diff
        groups = {
            "regressed": diff.regressions if case.status in JUDGED else {},
            "known failure": diff.known_failures,
            "flaky": diff.flaky,
            "fixed": diff.fixes,
            "new": diff.added,
            "changed": diff.changed,
        }
        return [label for label, changes in groups.items() if case.key in changes]

    @functools.cached_property
    def old(self) -> dict[Key, CaseResult]:
        """Return the earlier results by case. They are slow to fetch, so a run in which nothing changed has none."""
        diff = self.diff
        changes = diff.regressions | diff.fixes | diff.flaky | diff.changed
        something_changed = any(change.new.status is not Status.STALE for change in changes.values())
        if not self.is_diff and not something_changed:
            return {}
        return {self.new_names.get(case.key, case.key): case for case in self.before() or ()}

    @functools.cached_property
    def usage_change(self) -> UsageChange | None:
        """Tokens, cost and latency, before and now. None without the old results."""
        return usage_change(self.old, self.run) if self.old else None

    def behaviour_changes(self, case: CaseResult) -> list[BehaviourChange]:
        """What the agent does differently in this case. Empty without its old result."""
        return behaviour_changes(self.old[case.key], case) if case.key in self.old else []


def report_with_history(run: Run, gate: Decision, against: str | None, settings: Settings, **fields: Any) -> Report:
    """Return a report that fetches old results from the project. `against` is a RUN, or None for the baseline file."""
    before = functools.partial(results_before, against, settings, current=run.info.id)
    return Report(run, gate, before, lambda: runs_before(run, settings), **fields)


def format_of(path: Path, among: Iterable[str] = _FORMATS.values()) -> str:
    """The format that a file's extension names. Raises `AesError` if it names none of those given."""
    known = {extension: name for extension, name in _FORMATS.items() if name in among}
    if path.suffix.lower() not in known:
        raise AesError(f"{path}: a report's format comes from its extension. Use one of {', '.join(known)}.")
    return known[path.suffix.lower()]


def render(subject: Report | Document, format_: str) -> Iterable[str]:
    """The text in that format, in pieces, so that a large one is never in memory whole. A document has no JUnit."""
    return cast(Iterable[str], own(f"aes.report.{format_}:render")(subject))


def save(subject: Report | Document, path: Path) -> None:
    """Replace the file in one step. Raises `AesError` for an unknown extension, or if it cannot be written."""
    write_text(path, render(subject, format_of(path)))
