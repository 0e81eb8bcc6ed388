"""A run with the gate's decision on it, and the formats in which it can be written."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aes.core.errors import AesError
from aes.core.files import write_text
from aes.core.imports import own
from aes.core.result import CaseResult, Key, Run
from aes.core.verdict import Status
from aes.gate.decision import Change, Decision, Diff
from aes.gate.differences import BehaviourChange, Cause, UsageChange, behaviour_changes, usage_change
from aes.gate.summary import Summary, summarise
from aes.history.trends import PastRun
from aes.report.document import Document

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
    new_names: Mapping[Key, Key] = field(default_factory=dict)
    """For `aes diff`, the cases that were renamed, by their old names."""

    @functools.cached_property
    def summary(self) -> Summary:
        return self.summarised or summarise(self.run)

    @functools.cached_property
    def diff(self) -> Diff:
        """The gate's comparison. Where the run was compared with nothing, its lists are empty."""
        return self.gate.diff or Diff("")

    @functools.cached_property
    def regressions(self) -> dict[Key, Change]:
        return {change.key: change for change in self.diff.regressions}

    @functools.cached_property
    def labels(self) -> dict[str, set[Key]]:
        """The cases under each label of the comparison, the most important label first. A case may have several.

        A case that is stale, pending or in error is not labelled regressed: the gate counts it by its status.
        """
        diff = self.diff
        changes_by_label = {
            "regressed": [change for change in diff.regressions if was_judged(change.new)],
            "known failure": diff.known_failures,
            "flaky": diff.flaky,
            "fixed": diff.fixes,
            "new": diff.added,
            "changed": diff.changed,
        }
        return {label: {change.key for change in changes} for label, changes in changes_by_label.items()}

    def labels_of(self, case: CaseResult) -> list[str]:
        return [label for label, keys in self.labels.items() if case.key in keys]

    @functools.cached_property
    def old(self) -> dict[Key, CaseResult]:
        """The results before. They are slow to fetch, so a run in which nothing changed has none."""
        changes = (*self.diff.regressions, *self.diff.fixes, *self.diff.flaky, *self.diff.changed)
        something_changed = any(change.new and change.new.status is not Status.STALE for change in changes)
        if not self.is_diff and not something_changed:
            return {}
        return {case.key: case for case in self.before() or ()}

    @functools.cached_property
    def usage_change(self) -> UsageChange | None:
        """Tokens, cost and latency, before and now. None without the old results."""
        return usage_change(self.old, self.run) if self.old else None

    def behaviour_changes(self, case: CaseResult) -> list[BehaviourChange]:
        """What the agent does differently in this case. Empty without its old result."""
        return behaviour_changes(self.old[case.key], case) if case.key in self.old else []


def was_judged(case: CaseResult | None) -> bool:
    """Whether the case passed or failed, and so is not stale, pending, skipped or in error."""
    return case is not None and case.status in (Status.PASSED, Status.FAILED)


def format_of(path: Path, among: Iterable[str] = _FORMATS.values()) -> str:
    """The format that a file's extension names. Raises `AesError` if it names none of those given."""
    known = {extension: name for extension, name in _FORMATS.items() if name in among}
    if path.suffix.lower() not in known:
        raise AesError(f"{path}: a report's format comes from its extension. Use one of {', '.join(known)}.")
    return known[path.suffix.lower()]


def render(subject: Report | Document, format_: str) -> Iterable[str]:
    """The text in that format, in pieces, so that a large one is never in memory whole. A document has no JUnit."""
    pieces: Iterable[str] = own(f"aes.report.{format_}:render")(subject)
    return pieces


def save(subject: Report | Document, path: Path) -> None:
    """Replace the file in one step. Raises `AesError` for an unknown extension, or if it cannot be written."""
    write_text(path, render(subject, format_of(path)))
