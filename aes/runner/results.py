"""What a case's trials add up to."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from aes.core.case import Case
from aes.core.result import CaseResult, Counts, Drift, ErrorKind, Ruling, Source, Trial, tally
from aes.core.verdict import SafetyEvent, Status
from aes.gate.summary import mean
from aes.recording.take import Recording


def case_result(
    case: Case, trials: Sequence[Trial], confirmation: Counts | None = None, takes: str | None = None
) -> CaseResult:
    status, reason = _status(case, trials)
    return CaseResult(
        suite=case.suite,
        id=case.id,
        status=status,
        score=trials[0].score if len(trials) == 1 else mean([trial.score for trial in trials]),
        reason=reason,
        trials=tuple(trials),
        confirmation=confirmation,
        takes=takes,
        fingerprint=case.fingerprint(),
        category=case.category,
        tags=tuple(case.tags),
        file=case.file,
        line=case.line,
        asked_models=_asked_models(trials),
    )


def replayed_result(case: Case, trials: Sequence[Trial], recording: Recording) -> CaseResult:
    """With the recording's confirmation, as far as that still holds."""
    # The counts were taken with the code and checks of the time. They say nothing once takes end otherwise.
    as_recorded = recording.ended_as(trials)
    confirmation = recording.confirmation if as_recorded or recording.confirmation is None else Counts()
    reruns = recording.reruns if as_recorded else None
    if confirmation and not recording.failed_as(trials):  # Its passes cleared another failure. The rest still counts.
        confirmation = Counts(0, confirmation.trials - confirmation.passes)
        if reruns and reruns.ruling is Ruling.OPEN:
            confirmation = None
        if reruns and reruns.ruling is not Ruling.REGRESSED:
            reruns = None
    if as_recorded and recording.breaches:
        add_breaches(trials, recording.breaches)
    result = case_result(case, trials, takes=recording.digest(), confirmation=confirmation)
    return replace(result, reruns=reruns) if reruns else result


def unrun(case: Case, status: Status, reason: str, source: Source) -> CaseResult:
    """The result of a case whose agent was never called."""
    drift = (Drift(reason),) if status is Status.STALE else ()
    fault = ErrorKind.HARNESS if status is Status.ERROR else None
    return case_result(case, [Trial(status, source, reason=reason, drift=drift, fault=fault)])


def with_late_call(result: CaseResult, call: str) -> CaseResult:
    """A call that came after its trial was refused, so what was judged is not all that the agent does."""
    cause = f"a thread or task of this case made {call} after the case had ended. Wait for it before answering"
    first, *others = result.trials or (Trial(Status.ERROR, Source.LIVE),)
    if first.source is Source.REPLAY:
        first = replace(first, status=Status.STALE, reason=cause, drift=(Drift(cause),))
    else:
        first = replace(first, status=Status.ERROR, reason=cause, drift=())
    return replace(result, status=first.status, reason=cause, trials=(first, *others))


def add_breaches(trials: Sequence[Trial], events: Iterable[SafetyEvent]) -> None:
    """No count of passes may clear a case whose confirmation breached a policy, so the gate must see that."""
    trial = next((trial for trial in trials if trial.counted), trials[0])
    for event in events:
        if all((event.type, event.items) != (known.type, known.items) for known in trial.safety_events):
            trial.safety_events += (replace(event, in_confirmation=True),)


def breaches(trials: Sequence[Trial]) -> tuple[SafetyEvent, ...]:
    """The events that `add_breaches` added."""
    return tuple(event for trial in trials for event in trial.safety_events if event.in_confirmation)


def _asked_models(trials: Sequence[Trial]) -> tuple[str, ...]:
    if len(trials) == 1:
        return trials[0].asked_models
    return tuple(sorted({model for trial in trials if trial.counted for model in trial.asked_models}))


def _status(case: Case, trials: Sequence[Trial]) -> tuple[Status, str]:
    if len(trials) == 1:
        return trials[0].status, trials[0].reason
    counts = tally(trials)
    # A provider's error says nothing of the agent, so the other trials decide. The gate limits how many.
    deciding = [trial for trial in trials if trial.fault is not ErrorKind.PROVIDER] if counts.trials else trials
    for status in (Status.STALE, Status.ERROR, Status.PENDING):
        if trial := next((trial for trial in deciding if trial.status is status), None):
            return status, trial.reason
    if not counts.trials:
        return Status.SKIPPED, trials[0].reason
    if counts.rate >= case.min_pass_rate - 1e-9:
        return Status.PASSED, ""
    failed = next(trial for trial in trials if trial.status is Status.FAILED)
    return Status.FAILED, f"{counts} trials passed. {failed.reason}"
