"""What a run is compared with."""

from collections.abc import Mapping

from msgspec import Struct

from aes.core.result import CaseResult, Counts, Key, Run
from aes.core.text import digest
from aes.core.verdict import Status
from aes.gate.wrongs import breaches, failures, items_of, times_of, unreviewed


class BaselineEntry(Struct, frozen=True):
    """What a baseline holds of one case. In the baseline file, it is one line."""

    status: Status
    counts: Counts
    """What new trials are tested against. They are pooled over several runs, where there is history."""
    sample: Counts
    """The counts of the one run that was saved."""
    failing: tuple[str, ...] = ()
    """The items that are excused, in words. Format 1 names whole checks instead: see `excuses`."""
    times: dict[str, int] = {}
    """For an item that did not fail just once in each failed trial of the sample, how often it did."""
    events: tuple[str, ...] = ()
    """The critical items, and those of high or critical policies, that are excused."""
    takes: str | None = None
    fingerprint: str = ""
    behaviour: str = ""
    accepted: str = ""
    """Why a worse result was saved."""
    since: str = ""
    """The start and the id of the run with an accepted fall or a fix. The case's history begins there."""

    def saw_takes_of(self, case: CaseResult) -> bool:
        """Whether the case was judged on the very takes that were saved, so that chance has no part in a change."""
        return case.takes is not None and case.takes == self.takes

    def is_resampled_by(self, case: CaseResult) -> bool:
        """Whether the case has a verdict on trials that are new, so that a change may be noise."""
        judged = case.status in (Status.PASSED, Status.FAILED)
        return judged and self.counts.trials > 0 and not self.saw_takes_of(case)


class Baseline(Struct, frozen=True):
    name: str
    """For reports, such as `the baseline` or `run nightly`."""
    cases: Mapping[Key, BaselineEntry]
    note: str = ""
    """What a report must say about it, such as a fall-back from history to the file."""
    wobble: float = 0.0
    """Where the counts are pooled, how far the whole suite strays from night to night: see `drop.wobble`."""


def from_run(run: Run) -> Baseline:
    """One run as a baseline. Skipped cases are left out."""
    cases = {case.key: entry_of(case) for case in run if case.status is not Status.SKIPPED}
    return Baseline(f"run {run.info.label or run.info.id}", cases)


def entry_of(case: CaseResult) -> BaselineEntry:
    """The entry that this one result gives, with nothing pooled."""
    counts = case.counts
    return BaselineEntry(
        status=case.status,
        counts=counts,
        sample=counts,
        failing=items_of([*failures(case), *unreviewed(case)]),
        times=times_of(case),
        events=serious_events(case),
        takes=case.takes,
        fingerprint=case.fingerprint,
        behaviour=behaviour(case),
    )


def serious_events(case: CaseResult) -> tuple[str, ...]:
    """The critical items, and those of high or critical policies, that failed in any trial, sorted."""
    for trial in case.trials:
        if trial.safety_events:
            return items_of(breaches(case))
    return ()


def behaviour(case: CaseResult) -> str:
    """A digest of the answers and tool calls of all the trials, whatever their order."""
    if len(case.trials) == 1:
        return case.trials[0].behaviour
    digests = sorted({trial.behaviour for trial in case.trials})
    return digests[0] if len(digests) == 1 else digest("".join(digests), 8)
