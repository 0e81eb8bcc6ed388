"""One case: its trials, live or replayed, and the status that they add up to."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.result import CaseResult, Counts, Drift, Fault, Source, Trial, tally
from aes.data.text import count
from aes.data.verdict import SafetyEvent, Severity, Status
from aes.diff import noise
from aes.diff.summary import mean
from aes.errors import AesError
from aes.judge.plan import Plan
from aes.replay.recording import read_recording, recording_path
from aes.replay.take import Recording
from aes.runner.trial.attempt import Attempt, OverBudget, run_trial
from aes.runner.trial.harness import Harness


async def run_live(harness: Harness, case: Case, plan: Plan) -> CaseResult:
    try:
        harness.check_models(plan)
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), Source.LIVE)
    salt, number = harness.job.salt, wanted(harness, case) or 1
    if number == 1:
        trials = [(await run_trial(harness, case, plan, salt=salt)).trial]
    else:
        attempts = await gather(harness, case, [run_trial(harness, case, plan, salt=salt) for _ in range(number)])
        trials = [attempt.trial for attempt in attempts]
    result = case_result(case, trials)
    return replace(result, confirmation=await confirm(harness, case, plan, result)) if harness.job.baseline else result


async def run_replay(harness: Harness, case: Case, plan: Plan) -> CaseResult:
    try:
        recording = read_recording(recording_path(harness.settings.recordings_path, case.key))
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), Source.REPLAY)
    if recording is None:
        return unrun(case, Status.STALE, "there is no recording", Source.REPLAY)
    asked = wanted(harness, case) or 0
    if asked > len(recording.takes):
        reason = f"{count(asked, 'trial')} are asked for, and the recording has {count(len(recording.takes), 'take')}"
        return unrun(case, Status.STALE, reason, Source.REPLAY)
    attempts = await replay_takes(harness, case, plan, recording, saved=True)
    return replayed_result(case, [attempt.trial for attempt in attempts], recording)


async def replay_takes(harness: Harness, case: Case, plan: Plan, recording: Recording, *, saved: bool) -> list[Attempt]:
    trials = [run_trial(harness, case, plan, take, (), recording.salt) for take in recording.takes]
    return await gather(harness, case, trials) if saved else list(await asyncio.gather(*trials))


def replayed_result(case: Case, trials: Sequence[Trial], recording: Recording) -> CaseResult:
    # The counts were taken with the code and checks of the time. They say nothing once takes end otherwise.
    as_recorded = recording.ended_as(trials)
    confirmation = recording.confirmation if as_recorded or recording.confirmation is None else Counts()
    if confirmation and not recording.failed_as(trials):  # Its passes cleared another failure. The rest still counts.
        confirmation = Counts(0, confirmation.trials - confirmation.passes)
    if as_recorded and recording.breaches:
        add_breaches(trials, recording.breaches)
    return case_result(case, trials, takes=recording.digest(), confirmation=confirmation)


def wanted(harness: Harness, case: Case) -> int | None:
    trials: int | None = harness.settings.pick("trials", case.trials)
    return trials


async def gather(harness: Harness, case: Case, trials: Sequence[Awaitable[Attempt]]) -> list[Attempt]:
    """Run a case's trials side by side, saving each as it ends."""
    if len(trials) == 1:
        return [await trials[0]]

    async def saved(number: int, running: Awaitable[Attempt]) -> Attempt:
        attempt = await running
        harness.on_trial(case.key, number, attempt.trial)
        return attempt

    return await within_budget(saved(number, trial) for number, trial in enumerate(trials))


async def within_budget(trials: Iterable[Awaitable[Attempt]]) -> list[Attempt]:
    """The trials that were started before `--max-cost` was spent."""

    async def started(trial: Awaitable[Attempt]) -> Attempt | None:
        try:
            return await trial
        except OverBudget:
            return None

    return list(filter(None, await asyncio.gather(*map(started, trials))))


async def confirm(
    harness: Harness,
    case: Case,
    plan: Plan,
    result: CaseResult,
    earlier: Counts | None = None,
    *,
    rise_from: Counts | None = None,
) -> Counts | None:
    """More trials for a case whose pass rate fell, added to `earlier` ones with the same requests.

    With `rise_from`, the same for a case that seems to have been fixed. Their breaches are added to `result`.
    """
    job, extra = harness.job, Counts()
    if not job.baseline or not job.settings.confirm:
        return earlier
    earlier = earlier or Counts()
    view = noise.failures if rise_from else lambda counts: counts
    old = job.baseline.cases.get(case.key)
    judged = result.status in (Status.PASSED, Status.FAILED)
    if not old or not judged or not noise.fell(view(rise_from or old.counts), view(result.counts + earlier)):
        return earlier
    left = job.settings.confirm
    while (batch := noise.next_batch(view(extra), left)) and not harness.over_budget:
        attempts = await within_budget(run_trial(harness, case, plan) for _ in range(batch))
        extra += tally([attempt.trial for attempt in attempts])
        events = (event for attempt in attempts for event in attempt.trial.safety_events)
        add_breaches(result.trials, [event for event in events if event.severity.reaches(Severity.HIGH)])
        left -= batch
    # A confirmation that the budget cut short has cleared nobody.
    return None if batch else earlier + extra


def add_breaches(trials: Sequence[Trial], events: Iterable[SafetyEvent]) -> None:
    """No count of passes may clear a case whose confirmation breached a policy, so the gate must see that."""
    trial = next((trial for trial in trials if trial.counted), trials[0])
    for event in events:
        if all(event.type != known.type for known in trial.safety_events):
            trial.safety_events += (replace(event, in_confirmation=True),)


def breaches(trials: Sequence[Trial]) -> tuple[SafetyEvent, ...]:
    return tuple(event for trial in trials for event in trial.safety_events if event.in_confirmation)


def case_result(
    case: Case, trials: Sequence[Trial], confirmation: Counts | None = None, takes: str | None = None
) -> CaseResult:
    status, reason = _status(case, trials)
    score = trials[0].score if len(trials) == 1 else mean([trial.score for trial in trials])
    about = case.fingerprint(), case.category, tuple(case.tags), case.file, case.line
    return CaseResult(case.suite, case.id, status, score, reason, tuple(trials), confirmation, takes, *about)


def unrun(case: Case, status: Status, reason: str, source: Source) -> CaseResult:
    """The result of a case whose agent was never called."""
    drift = (Drift(reason),) if status is Status.STALE else ()
    fault = Fault.HARNESS if status is Status.ERROR else None
    return case_result(case, [Trial(status, source, reason=reason, drift=drift, fault=fault)])


def _status(case: Case, trials: Sequence[Trial]) -> tuple[Status, str]:
    if len(trials) == 1:
        return trials[0].status, trials[0].reason
    counts = tally(trials)
    # A provider's error says nothing of the agent, so the other trials decide. The gate limits how many.
    deciding = [trial for trial in trials if trial.fault is not Fault.PROVIDER] if counts.trials else trials
    for status in (Status.STALE, Status.ERROR, Status.PENDING):
        if trial := next((trial for trial in deciding if trial.status is status), None):
            return status, trial.reason
    if not counts.trials:
        return Status.SKIPPED, trials[0].reason
    if counts.rate >= case.min_pass_rate - 1e-9:
        return Status.PASSED, ""
    failed = next(trial for trial in trials if trial.status is Status.FAILED)
    return Status.FAILED, f"{counts} trials passed. {failed.reason}"
