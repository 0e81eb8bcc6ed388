"""Running one case's trials, live or replayed."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence

from aes.capture.policy import Replay
from aes.checks.plan import Plan
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Source
from aes.core.verdict import Status
from aes.recording.file import read_recording, recording_path
from aes.runner.results import case_result, replayed_result, unrun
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
    policy = options.live_policy()
    trials = [run_trial(resources, case, plan, policy, options.salt) for _ in range(options.trials_of(case) or 1)]
    attempts = await side_by_side(resources, case, trials)
    return options.awaiting_reruns(case_result(case, [attempt.trial for attempt in attempts]))


async def run_again(resources: Resources, case: Case, plan: Plan, trials: int) -> CaseResult:
    """Live trials that nothing stores, such as reruns. The result only carries them, so its status is `SKIPPED`."""
    try:
        resources.models.check(plan.models)
    except AesError as error:
        return unrun(case, Status.ERROR, str(error), resources.options.source)
    policy = resources.options.live_policy()
    attempts = await within_budget(run_trial(resources, case, plan, policy) for _ in range(trials))
    ran = tuple(attempt.trial for attempt in attempts)
    return CaseResult(*case.key, Status.SKIPPED, trials=ran, spending=resources.ledger.close_case(case.key))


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
