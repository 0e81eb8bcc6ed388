"""A run with the gate's decision on it, and the formats in which it can be written."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import write_text
from aes.core.imports import own
from aes.core.result import CaseResult, Key, Run
from aes.core.text import map_strings
from aes.core.verdict import JUDGED, Status
from aes.gate.baseline import behaviour, entry_of
from aes.gate.decision import Change, Decision, Diff
from aes.gate.differences import BehaviourChange, Cause, UsageChange, behaviour_changes, causes, usage_change
from aes.gate.summary import Summary, summarise
from aes.history.baseline import baseline_path
from aes.history.database import NewNames
from aes.history.redaction import ResultRedactor
from aes.history.replaced import previous_results, recorded_again, replaced_recording
from aes.history.runs import recordings_behind, results_before
from aes.history.trends import PastRun, runs_before
from aes.recording.match import Comparable, Ignore
from aes.recording.take import Recording
from aes.report.document import Document
from aes.settings import Settings

_FORMATS = {".json": "json", ".xml": "junit", ".md": "markdown", ".html": "html", ".csv": "csv"}
"""Each format is the module of that name in this package, which has a `render` function."""


@dataclass(frozen=True)
class Report:
    """A run and the gate's decision on it.

    What is slow to fetch is given as a function, and is fetched only by a format that shows it.
    """

    run: Run
    gate: Decision
    before: Callable[[], Run | None] = lambda: None
    """Fetches the results from before this change, where their transcripts can still be had."""
    earlier: Callable[[], Sequence[PastRun]] = tuple
    """Fetches the latest finished runs before this one, oldest first."""
    is_diff: bool = False
    """The report is for `aes diff`: the changes are the subject, and only regressions make it red."""
    summarised: Summary | None = None
    """The run's summary, where the caller has it already."""
    causes: Sequence[Cause] = ()
    """For cases that were recorded again, what was changed in the agent's prompts, model and tools."""
    replaced: Collection[Key] = ()
    """The cases whose takes this run replaced."""
    lacks_baseline: bool = False
    """The project has none, although the run was to be compared with it."""
    new_names: NewNames = field(default_factory=dict)
    """For `aes diff`, the cases that were renamed, by their old names."""

    @functools.cached_property
    def summary(self) -> Summary:
        return self.summarised or summarise(self.run)

    @functools.cached_property
    def diff(self) -> Diff:
        """The gate's comparison, but with only those cases `changed` that differ from their results in `old`."""
        diff = self.gate.diff
        changed = {}
        for case in self.run if diff.changed or self.replaced else ():
            key = case.key
            old = self.old.get(key)
            is_told_elsewhere = key in diff.regressions or key in diff.fixes or case.status not in JUDGED
            is_suspect = key in diff.changed or (key in self.replaced and not is_told_elsewhere and old)
            if is_suspect and not (old and behaviour(old) == behaviour(case)):
                was = entry_of(old) if old else diff.changed[key].old
                changed[key] = Change(was, case, reason="the answer or the tool calls changed")
        return replace(diff, changed=changed)

    def labels_of(self, case: CaseResult) -> list[str]:
        """How the comparison labels a case, the most important label first.

        A case that is stale, pending or in error is not labelled regressed: the gate counts it by its status.
        """
        diff = self.diff
        groups = {
            "undecided": diff.undecided,
            "regressed": diff.regressions if case.status in JUDGED and case.key not in diff.undecided else {},
            "known failure": diff.known_failures,
            "flaky": diff.flaky,
            "fixed": diff.fixes,
            "new": diff.added,
            "changed": diff.changed,
        }
        return [label for label, changes in groups.items() if case.key in changes]

    @functools.cached_property
    def old_run(self) -> Run | None:
        return self.before()

    @functools.cached_property
    def old(self) -> dict[Key, CaseResult]:
        """Return the earlier results by case. They are slow to fetch, so a run in which nothing changed has none."""
        diff = self.gate.diff
        changes = diff.regressions | diff.fixes | diff.flaky | diff.changed
        something_changed = any(change.new.status is not Status.STALE for change in changes.values())
        if not (self.is_diff or something_changed or self.replaced):
            return {}
        return {self.new_names.get(case.key, case.key): case for case in self.old_run or ()}

    @functools.cached_property
    def usage_change(self) -> UsageChange | None:
        """Tokens, cost and latency, before and now. None without the old results."""
        return usage_change(self.old, self.run) if self.old else None

    @functools.cached_property
    def unnoticed_lines(self) -> list[str]:
        """The lines that this change removed from prompts, although no case that had them does worse."""
        old = self.old
        fell = {case.key for case in self.run if case.key not in old or case.counts.rate < old[case.key].counts.rate}
        worse = {*self.diff.regressions, *self.diff.undecided, *(fell & self.gate.fatal)}
        noticed = {line for cause in self.causes if worse.intersection(cause.cases) for line in cause.removed}
        return list(dict.fromkeys(line for cause in self.causes for line in cause.removed if line not in noticed))

    def behaviour_changes(self, case: CaseResult) -> list[BehaviourChange]:
        """What the agent does differently in this case. Empty without its old result."""
        return behaviour_changes(self.old[case.key], case) if case.key in self.old else []


def report_with_history(run: Run, gate: Decision, against: str | None, settings: Settings, **fields: Any) -> Report:
    """Return a report that fetches old results from the project. `against` is a RUN, or None for the baseline file."""
    before: Callable[[], Run | None] = functools.partial(results_before, against, settings, current=run.info.id)
    if against in (None, "baseline", "history"):
        replaced = recorded_again(run, settings)
        moved = gate.diff.regressions | gate.diff.fixes
        before = functools.partial(previous_results, run, replaced, moved, settings)
        pairs = ((case, replaced_recording(settings, case)) for case in run if case.key in replaced)
        fields |= {"replaced": replaced, "causes": causes_between(pairs, None, settings) if replaced else []}
        fields["lacks_baseline"] = not (gate.diff.against or baseline_path(settings).exists())
    return Report(run, gate, before, lambda: runs_before(run, settings), **fields)


def causes_between(
    old: Iterable[tuple[CaseResult, Recording | None]], new_name: str | None, settings: Settings
) -> list[Cause]:
    """Return why cases were recorded again, given their old recordings. One that the run did not judge is left out.

    The new recordings are those of the commit that `new_name` names, or else those on disk.
    """
    recording_of = recordings_behind(new_name, settings)
    pairs = ((case, was, recording_of(case.key)) for case, was in old if was and case.takes not in (None, was.digest()))
    takes = ((case.key, was.takes[0], now.takes[0]) for case, was, now in pairs if now and now.digest() == case.takes)
    ignore = Ignore(settings)
    redactor = ResultRedactor(settings)
    return causes(takes, lambda request: map_strings(Comparable(request, ignore).shape["body"], redactor.text))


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
