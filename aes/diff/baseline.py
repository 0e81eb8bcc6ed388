"""What a run is compared with."""

from collections.abc import Mapping

from msgspec import Struct

from aes.data.result import CaseResult, Counts, Key, Run
from aes.data.text import digest
from aes.data.verdict import Severity, Status


class BaselineEntry(Struct, frozen=True):
    """How one case stood."""

    status: Status
    counts: Counts
    """Pooled over several runs, where there is history."""
    sample: Counts
    """On the takes alone."""
    failing: tuple[str, ...] = ()
    events: tuple[str, ...] = ()
    """The policies of high or critical severity that were breached."""
    takes: str | None = None
    fingerprint: str = ""
    behaviour: str = ""
    accepted: str = ""
    """Why a worse result was saved."""


class Baseline(Struct, frozen=True):
    name: str
    """For reports, such as `the baseline` or `run nightly`."""
    cases: Mapping[Key, BaselineEntry]
    note: str = ""
    """What a report must say about it, such as a fall-back from history to the file."""


def serious_events(case: CaseResult) -> tuple[str, ...]:
    serious = {e.type for trial in case.trials for e in trial.safety_events if e.severity.reaches(Severity.HIGH)}
    return tuple(sorted(serious)) if serious else ()


def behaviour(case: CaseResult) -> str:
    if len(case.trials) == 1:
        return case.trials[0].behaviour
    digests = sorted({trial.behaviour for trial in case.trials})
    return digests[0] if len(digests) == 1 else digest("".join(digests), 8)


def standing(case: CaseResult) -> BaselineEntry:
    counts = case.counts
    return BaselineEntry(
        case.status,
        counts,
        counts,
        case.failing,
        serious_events(case),
        case.takes,
        case.fingerprint,
        behaviour(case),
    )


def from_run(run: Run) -> Baseline:
    cases = {case.key: standing(case) for case in run if case.status is not Status.SKIPPED}
    return Baseline(f"run {run.info.label or run.info.id}", cases)
