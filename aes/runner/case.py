"""Running one case's trials, live or replayed."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.result import CaseResult, Counts, Source, tally
from aes.data.verdict import Severity, Status
from aes.diff import noise
from aes.errors import AesError
from aes.judge.plan import Plan
from aes.replay.policy import Live, Replay
from aes.replay.recording import read_recording, recording_path
from aes.runner.results import add_breaches, case_result, replayed_result, unrun
from aes.runner.trial.attempt import Attempt, OverBudget, run_trial
from aes.runner.trial.resources import Resources


async def run_replay(resources: Resources, case: Case, plan: Plan) -> CaseResult:
    """Replay every take of the case's recording."""
    try:
        recording = read_recording(recording_path(resources.settings.recordings_path, case.key))
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), Source.REPLAY)
    if recording is None:
        return unrun(case, Status.STALE, "there is no recording", Source.REPLAY)
    if shortfall := recording.lacks_takes(resources.options.trials_of(case)):
        return unrun(case, Status.STALE, shortfall, Source.REPLAY)
    trials = [run_trial(resources, case, plan, Replay(take), recording.salt) for take in recording.takes]
    attempts = await side_by_side(resources, case, trials)
    return replayed_result(case, [attempt.trial for attempt in attempts], recording)


async def run_live(resources: Resources, case: Case, plan: Plan) -> CaseResult:
    options = resources.options
    try:
        resources.models.check(plan.models)
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), Source.LIVE)
    trials = [run_trial(resources, case, plan, Live(), options.salt) for _ in range(options.trials_of(case) or 1)]
    attempts = await side_by_side(resources, case, trials)
    result = case_result(case, [attempt.trial for attempt in attempts])
    if options.baseline:
        return replace(result, confirmation=await confirm(resources, case, plan, result))
    return result


async def side_by_side(resources: Resources, case: Case, trials: Sequence[Awaitable[Attempt]]) -> list[Attempt]:
    """Run a case's trials at once, reporting each as it ends, so that an interruption loses none."""
    if len(trials) == 1:
        return [await trials[0]]

    async def reported(number: int, running: Awaitable[Attempt]) -> Attempt:
        attempt = await running
        resources.on_trial(case.key, number, attempt.trial)
        return attempt

    return await within_budget(reported(number, trial) for number, trial in enumerate(trials))


async def within_budget(trials: Iterable[Awaitable[Attempt]]) -> list[Attempt]:
    """The trials that were started before `--max-cost` was spent."""

    async def started(trial: Awaitable[Attempt]) -> Attempt | None:
        try:
            return await trial
        except OverBudget:
            return None

    return list(filter(None, await asyncio.gather(*map(started, trials))))


async def confirm(
    resources: Resources,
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
    options = resources.options
    if not options.baseline or not options.settings.confirm:
        return earlier
    earlier = earlier or Counts()
    view = noise.failures if rise_from else lambda counts: counts
    old = options.baseline_entry(case.key)
    judged = result.status in (Status.PASSED, Status.FAILED)
    if not old or not judged or not noise.fell(view(rise_from or old.counts), view(result.counts + earlier)):
        return earlier
    extra = Counts()
    left = options.settings.confirm
    while (batch := noise.next_batch(view(extra), left)) and not resources.ledger.over_budget:
        attempts = await within_budget(run_trial(resources, case, plan, Live()) for _ in range(batch))
        extra += tally([attempt.trial for attempt in attempts])
        events = (event for attempt in attempts for event in attempt.trial.safety_events)
        add_breaches(result.trials, [event for event in events if event.severity.reaches(Severity.HIGH)])
        left -= batch
    # A confirmation that the budget cut short has cleared nobody.
    return None if batch else earlier + extra
