"""What every format is made from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from aes.core.result import CaseResult, Key, Run
from aes.core.verdict import Status
from aes.gate.decision import Decision, Diff
from aes.gate.differences import BehaviourChange, Cause, UsageChange, behaviour_changes, usage_change
from aes.gate.summary import Summary, summarise
from aes.history.trends import PastRun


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
    def old(self) -> dict[Key, CaseResult]:
        """The results before. They are slow to fetch, so a run in which nothing changed goes without."""
        diff = self.diff
        changes = (*diff.regressions, *diff.fixes, *diff.flaky, *diff.changed)
        something_changed = any(change.new and change.new.status is not Status.STALE for change in changes)
        if not self.is_diff and not something_changed:
            return {}
        return {case.key: case for case in self.before() or ()}

    @functools.cached_property
    def effort(self) -> UsageChange | None:
        """Tokens, cost and latency, before and now. None without the old results."""
        return usage_change(self.old, self.run) if self.old else None

    def shifts(self, case: CaseResult) -> list[BehaviourChange]:
        """What the agent does differently in this case. Empty without its old result."""
        return behaviour_changes(self.old[case.key], case) if case.key in self.old else []
