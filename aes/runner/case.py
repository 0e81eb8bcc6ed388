"""Running one case's trials, live or replayed, and adding them up to the case's result."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.policy import LenientReplay, Replay
from aes.checks.judging import Plan
from aes.core.case import Case
from aes.core.problem import Problem, ProblemKind
from aes.core.result import CaseResult, Counts, ErrorKind, Ruling, Source, Trial, tally
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.baseline import BaselineEntry
from aes.gate.summary import mean
from aes.history.baseline import readable_recording
from aes.recording.file import read_recording, recording_path
from aes.recording.take import Recording
from aes.runner.conclude import conclude, unjudged
from aes.runner.resources import Resources
from aes.runner.trial import Attempt, OverBudget, run_trial


class CaseRun(Struct, frozen=True):
    """A case's result. For a replay, it also has the recording and an attempt for each of its takes."""

    result: CaseResult
    attempts: Sequence[Attempt] = ()
    recording: Recording | None = None


async def run_replay(resources: Resources, case: Case, plan: Plan) -> CaseRun:
    """Replay every take of the case's recording. Raises `AesError` for a file that cannot be read."""
    settings = resources.options.settings
    recording = read_recording(recording_path(settings.recordings_path, case.key))
    lack = recording.lacks_takes(settings.pick("trials", case.trials)) if recording else "there is no recording"
    if lack or not recording:
        return CaseRun(unrun(case, Problem(ProblemKind.NO_RECORDING, lack), Source.REPLAY))
    trials = [run_trial(resources, case, plan, LenientReplay(take), recording.salt) for take in recording.takes]
    attempts = await side_by_side(resources, case, trials)
    return CaseRun(replayed_result(case, [attempt.trial for attempt in attempts], recording), attempts, recording)


async def run_live(resources: Resources, case: Case, plan: Plan, reruns: int | None) -> CaseResult:
    """Run the case's first trials, or else so many `reruns`. Raises `AesError` where a judge's model cannot be asked.

    Nothing stores reruns. Their result only carries them, so it is `SKIPPED`.
    """
    options = resources.options
    resources.models.check(plan.models)
    number = (options.settings.pick("trials", case.trials) or 1) if reruns is None else reruns
    running = [run_trial(resources, case, plan, options.live_policy(), options.salt) for _ in range(number)]
    trials = tuple(attempt.trial for attempt in await side_by_side(resources, case, running))
    if reruns is not None:
        return CaseResult(*case.key, Status.SKIPPED, trials=trials, spending=resources.ledger.close_case(case.key))
    result = case_result(case, trials)
    entry = options.baseline_entry(case.key)
    is_in_doubt = entry and options.may_rerun and result.counts.failures
    if not (is_in_doubt and (recording := readable_recording(resources.settings, case.key))):
        return options.awaiting_reruns(result)
    replays = [await run_trial(resources, case, plan, Replay(take), recording.salt) for take in recording.takes]
    return options.awaiting_reruns(result, changed=has_changed(recording, entry, [each.trial for each in replays]))


def has_changed(recording: Recording, entry: BaselineEntry | None, replays: Sequence[Trial]) -> bool:
    """Whether the recording is stale, or took the place of a stale one and no reruns have cleared that change."""
    if any(trial.drift for trial in replays):
        return True
    reruns = recording.reruns
    is_unseen = entry is not None and entry.takes not in (None, recording.digest())
    return is_unseen and (reruns is None or (reruns.changed and reruns.ruling is not Ruling.NOISE))


async def side_by_side(resources: Resources, case: Case, trials: Sequence[Awaitable[Attempt]]) -> list[Attempt]:
    """Run a case's trials at once, and report each as it ends, so that an interruption loses none.

    Those that were not started, as `--max-cost` was spent, are left out.
    """

    async def reported(number: int, running: Awaitable[Attempt]) -> Attempt | None:
        try:
            attempt = await running
        except OverBudget:
            return None
        if resources.on_trial and len(trials) > 1:
            resources.on_trial(case.key, number, attempt.trial)
        return attempt

    running = [reported(number, trial) for number, trial in enumerate(trials)]
    return list(filter(None, [await running[0]] if len(running) == 1 else await asyncio.gather(*running)))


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
    """Return a replayed case's result, with the counts of the recording's reruns as far as they still hold."""
    # The counts were taken with the code and checks of the time. They say nothing once takes end otherwise.
    as_recorded = recording.ended_as(trials)
    confirmation = recording.confirmation if as_recorded or recording.confirmation is None else Counts()
    reruns = recording.reruns if as_recorded else None
    if confirmation and not recording.failed_as(trials):  # Its passes cleared another failure. The rest still counts.
        confirmation = Counts(0, confirmation.failures)
        if reruns and reruns.ruling is Ruling.OPEN:
            confirmation = None
        if reruns and reruns.ruling is not Ruling.REGRESSED:
            reruns = None
    if as_recorded and recording.breaches:
        add_breaches(trials, recording.breaches)
    result = case_result(case, trials, takes=recording.digest(), confirmation=confirmation)
    return replace(result, reruns=reruns) if reruns else result


def unrun(case: Case, problem: Problem, source: Source) -> CaseResult:
    """Return the result of a case whose agent was never called."""
    return case_result(case, [conclude(unjudged(source), [problem]).trial])


def skipped(case: Case, source: Source) -> CaseResult:
    reason = case.skip if isinstance(case.skip, str) else "skipped"
    return case_result(case, [replace(unjudged(source), reason=reason)])


def with_problem(result: CaseResult, problem: Problem) -> CaseResult:
    """Return the result with a problem that was found after the case had ended. Its first trial carries that."""
    first, *others = result.trials or (unjudged(Source.LIVE),)
    trials = (conclude(first, [problem]).trial, *others)
    score = mean([trial.score for trial in trials])
    return replace(result, status=trials[0].status, reason=trials[0].reason, score=score, trials=trials)


def serious_events(trials: Iterable[Trial]) -> list[SafetyEvent]:
    return [event for trial in trials for event in trial.safety_events if event.severity.reaches(Severity.HIGH)]


def add_breaches(trials: Sequence[Trial], events: Iterable[SafetyEvent]) -> None:
    """Attach the safety events of reruns to a trial that is kept, so that the gate sees them."""
    trial = next((trial for trial in trials if trial.counted), trials[0])
    for event in events:
        if all((event.type, event.items) != (known.type, known.items) for known in trial.safety_events):
            trial.safety_events += (replace(event, in_confirmation=True),)


def breaches(trials: Sequence[Trial]) -> tuple[SafetyEvent, ...]:
    """Return the events that `add_breaches` added."""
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
