"""`aes record` for one case: replay what is there, pay for what is not, and save what can be trusted."""

import asyncio
import secrets
import sys
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.exchange import Channel
from aes.data.result import CaseResult, Counts, Fault, Source, Spending, Trial
from aes.data.text import dumps
from aes.data.verdict import Status
from aes.diff import noise
from aes.errors import AesError
from aes.judge.plan import Plan
from aes.redaction.redactor import HIDDEN
from aes.replay.faults import has_answer, provider_fault, refusal, refused_call
from aes.replay.recording import DamagedRecording, read_recording, recording_path, write_recording
from aes.replay.take import Recording, Take
from aes.replay.tape import EVERYTHING
from aes.runner.case import (
    add_breaches,
    breaches,
    case_result,
    confirm,
    gather,
    replay_takes,
    replayed_result,
    unrun,
    wanted,
)
from aes.runner.record.verify import why_it_cannot_replay
from aes.runner.trial.attempt import Attempt, OverBudget, run_trial
from aes.runner.trial.harness import NO_AGENT, Harness

NATIVE_DRIVERS = ("psycopg", "psycopg2", "grpc", "MySQLdb", "pyodbc", "pymssql", "confluent_kafka")
_NO_CALLS = (
    "The agent made no call that aes can see, so replay runs it for real. "
    'If it does call a model, set replay = "answers", or mark that call with @aes.tool.'
)


async def record_case(harness: Harness, case: Case, plan: Plan) -> CaseResult:
    try:
        result = await _CaseRecorder(harness, case, plan).record()
    except AesError as error:
        result = unrun(case, Status.ERROR, str(error), Source.RECORD)
    except OverBudget:
        result = unrun(case, Status.STALE, "not recorded, as --max-cost was reached", Source.RECORD)
    return replace(result, spending=harness.spending.pop(case.key, Spending()))


class _CaseRecorder:
    def __init__(self, harness: Harness, case: Case, plan: Plan) -> None:
        self.harness, self.case, self.plan = harness, case, plan
        imported = case.agent == NO_AGENT
        self.job = replace(harness.job, everything=False, refresh=False) if imported else harness.job
        self.path = recording_path(harness.settings.recordings_path, case.key)
        try:
            self.old = read_recording(self.path)
        except DamagedRecording:
            self.old = None
        self.takes = self.old.takes if self.old else ()
        self.salt = self.old.salt if self.old else secrets.token_hex(8)
        self.standing = self.job.baseline.cases.get(case.key) if self.job.baseline else None
        asked = None if imported else wanted(harness, case)
        # Only the flag may drop takes, and only outside the nightly job, whose trials are a sample.
        drops = "trials" in harness.settings.forced and not self.job.refresh
        self.count = asked if asked and (drops or self.job.refresh) else max(asked or 1, len(self.takes))

    async def record(self) -> CaseResult:
        replays: list[Attempt] = []
        if self.old and (not self.job.everything or self._counts_to_carry()):
            kept = self.old if self.job.refresh else replace(self.old, takes=self.takes[: self.count])
            replays = await replay_takes(self.harness, self.case, self.plan, kept, saved=False)
        needs = [_live_channels(attempt) for attempt in replays]
        if self.job.refresh:
            return await self._refresh(replays, stale=not replays or any(needs))
        same_requests = bool(replays) and not any(Channel.AGENT in need for need in needs)
        if self.job.everything:
            earlier = self._counts_to_carry() if same_requests else None
            attempts = await self._run([(None, EVERYTHING)] * self.count)
            return await self._save(attempts, earlier)
        if len(replays) == self.count and not any(needs):
            return await self._keep(replays)
        work: list[tuple[Take | None, Collection[Channel]] | Attempt] = [
            (take, need) if need else replay for take, need, replay in zip(self.takes, needs, replays, strict=False)
        ]
        attempts = await self._run(work + [(None, EVERYTHING)] * (self.count - len(work)))
        carries = same_requests and (len(work) == self.count or self._counts_to_carry())
        return await self._save(attempts, self.old.confirmation if self.old and carries else None)

    def _counts_to_carry(self) -> Counts | None:
        """A fall that the baseline has not seen counts on, so that nobody can re-roll until green.

        Counts that cleared the case do not: their passes would excuse a later collapse.
        """
        if not self.old or not self.standing or self.standing.takes == self.old.digest():
            return None
        passes = sum(take.status is Status.PASSED for take in self.takes)
        counts = Counts(passes, len(self.takes)) + (self.old.confirmation or Counts())
        return counts if self.old.breaches or noise.moved(self.standing.counts, counts, 1) else None

    async def _run(self, work: list[tuple[Take | None, Collection[Channel]] | Attempt]) -> list[Attempt]:
        self.harness.check_models(self.plan)

        async def one(item: tuple[Take | None, Collection[Channel]] | Attempt) -> Attempt:
            if isinstance(item, Attempt):
                return item
            attempt = await run_trial(self.harness, self.case, self.plan, *item, self.salt)
            if _reuse_was_refused(attempt):
                attempt = await run_trial(self.harness, self.case, self.plan, salt=self.salt)
            trial, call = attempt.trial, refused_call(attempt.tape)
            if call and not trial.fault and any(has_answer(take.exchanges) for take in self.takes):
                trial.status, trial.fault, trial.score = Status.ERROR, Fault.PROVIDER, None
                trial.reason = attempt.tape.redactor.text(f"provider error: {refusal(call)}")
            return attempt

        attempts = await gather(self.harness, self.case, [one(item) for item in work])
        if len(attempts) < len(work):
            if attempts and not self.old:  # They are paid for, and the next run adds the rest.
                await self._save(attempts, None, confirmed=True)
            raise OverBudget
        return attempts

    async def _keep(self, replays: list[Attempt]) -> CaseResult:
        """A fresh recording is left alone, unless takes were dropped or a fall has yet to be confirmed."""
        assert self.old
        recording = replace(self.old, takes=self.takes[: self.count])
        trials = [attempt.trial for attempt in replays]
        result = replayed_result(self.case, trials, recording)
        as_recorded = recording.ended_as(trials)
        unconfirmed = not (recording.confirmation and recording.confirmation.trials)
        if as_recorded and unconfirmed and self.standing and self.standing.takes != result.takes and not result.passed:
            recording = await self._confirmed(recording, result, None)
        if recording != self.old:
            self._write(recording)
        return replayed_result(self.case, trials, recording)

    async def _save(self, attempts: list[Attempt], earlier: Counts | None, *, confirmed: bool = False) -> CaseResult:
        trials = [attempt.trial for attempt in attempts]
        takes = [attempt.take() if attempt.tape.live else attempt.tape.recorded for attempt in attempts]
        problems = await asyncio.gather(*map(self._problem, attempts, takes))
        if any(problem is not None for problem in problems):
            return self._unsaved(trials, problems)
        if earlier and self.old and not confirmed:
            add_breaches(trials, self.old.breaches)
        recording = Recording(salt=self.salt, takes=tuple(takes), confirmation=earlier, breaches=breaches(trials))
        result = case_result(self.case, trials, takes=recording.digest())
        resampled = not self.standing or self.standing.takes != result.takes
        self._write(recording)  # Before confirmation, which takes long: these calls are paid for.
        if resampled and not confirmed:
            recording, before = await self._confirmed(recording, result, earlier), recording
            if recording != before:
                self._write(recording)
        for attempt in attempts:
            attempt.trial.warnings += _warnings(attempt)
        if self.job.max_cost is not None and self.harness.spending[self.case.key].cost is None:
            trials[0].warnings += ("--max-cost cannot count calls whose model has no known price.",)
        return replace(result, confirmation=recording.confirmation)

    async def _confirmed(self, recording: Recording, result: CaseResult, earlier: Counts | None) -> Recording:
        confirmation = await confirm(self.harness, self.case, self.plan, result, earlier)
        return replace(recording, confirmation=confirmation, breaches=breaches(result.trials))

    async def _problem(self, attempt: Attempt, take: Take) -> str | None:
        """Why a take must not be saved. It is empty where the trial's own error says why."""
        trial = attempt.trial
        if not attempt.tape.live:
            return None
        # A judge that could not decide has still been paid, and so has the agent.
        if trial.drift or (trial.fault and trial.fault is not Fault.JUDGE):
            return ""
        if attempt.conversation.error is not None or (
            self.old and any(v.status is Status.ERROR for v in trial.verdicts if v.required)
        ):
            return ""
        if attempt.tape.unrecordable:
            return attempt.tape.unrecordable
        if fault := provider_fault(self.harness.shared.tape):  # The check replay would get the same from that tape.
            return attempt.tape.redactor.text(f"a shared request failed: {fault}")
        if not self.job.verify:
            return None
        self.harness.shared.save()
        return await why_it_cannot_replay(self.harness, self.case, self.plan, attempt, take, self.salt) or None

    def _unsaved(self, trials: list[Trial], problems: list[str | None]) -> CaseResult:
        stands = "The old recording stands." if self.old else "Nothing was saved."
        for trial, problem in zip(trials, problems, strict=True):
            if problem:
                trial.status, trial.fault, trial.reason = Status.ERROR, Fault.HARNESS, f"not saved: {problem}"
        result = case_result(self.case, trials)
        reason = next(trial.reason for trial, problem in zip(trials, problems, strict=True) if problem is not None)
        status = Status.STALE if result.status is Status.STALE else Status.ERROR
        return replace(result, status=status, reason=f"{reason}\n{stands}")

    async def _refresh(self, replays: list[Attempt], *, stale: bool) -> CaseResult:
        """Run live, and replace the recording only for a reason. Other wording is no reason."""
        attempts = await self._run([(None, EVERYTHING)] * self.count)
        result = case_result(self.case, [attempt.trial for attempt in attempts])
        confirmation = await confirm(self.harness, self.case, self.plan, result)
        result = replace(result, confirmation=confirmation)
        if result.status is Status.ERROR or not (stale or self._aged() or await self._moved(result, replays)):
            return result
        sound = [attempt for attempt in attempts if attempt.trial.fault is not Fault.PROVIDER]
        if len(sound) < max(len(self.takes), self.case.trials or 0):
            extra = max(len(self.takes), self.case.trials or 0) - len(sound)
            sound += await asyncio.gather(
                *(run_trial(self.harness, self.case, self.plan, salt=self.salt) for _ in range(extra))
            )
        return await self._save(sound, confirmation, confirmed=True)

    def _aged(self) -> bool:
        limit = datetime.now(UTC) - timedelta(days=self.job.settings.max_age)
        return any(take.at and datetime.fromisoformat(take.at) < limit for take in self.takes)

    async def _moved(self, result: CaseResult, replays: list[Attempt]) -> bool:
        recorded = case_result(self.case, [attempt.trial for attempt in replays])
        if not self.standing or not result.confirmation:
            return result.passed != recorded.passed
        old, cases = self.standing.counts, self.job.cases
        if not result.passed:
            stored = recorded.counts + ((self.old and self.old.confirmation) or Counts())
            is_news = result.counts.rate < recorded.counts.rate or not noise.moved(old, stored, cases)
            fell = is_news and noise.moved(old, result.counts + result.confirmation, cases)
            return fell or (not old.passes and not set(result.failing) <= {*self.standing.failing, *recorded.failing})
        if recorded.passed:
            return False
        extra = await confirm(self.harness, self.case, self.plan, result, rise_from=recorded.counts)
        return noise.moved(noise.failures(recorded.counts), noise.failures(result.counts + (extra or Counts())), cases)

    def _write(self, recording: Recording) -> None:
        self.harness.shared.save()
        write_recording(self.path, recording, self.case.key)
        spending = self.harness.spending
        spending[self.case.key] = spending.get(self.case.key, Spending()) + Spending(saved=True)


def _live_channels(replay: Attempt) -> Collection[Channel]:
    """What must go live to make a take fresh."""
    if replay.trial.drift:
        return EVERYTHING
    if any(finding.status is Status.STALE for finding in replay.trial.verdicts):
        # A judge must read the real text, and only the live agent has that.
        return EVERYTHING if HIDDEN.search(dumps([e.reply for e in replay.tape.exchanges])) else {Channel.JUDGE}
    return ()


def _reuse_was_refused(attempt: Attempt) -> bool:
    """A reused answer may name something on the provider's side, such as a stored response, that has expired."""
    tape = attempt.tape
    refused = any(e.request.api and e.reply.status in (400, 404, 410, 422) for e in tape.paid)
    return refused and any(exchange.channel is Channel.AGENT for exchange in tape.reused)


def _warnings(attempt: Attempt) -> tuple[str, ...]:
    if attempt.tape.replays(Channel.AGENT):
        return ()
    found = [] if any(e.channel is Channel.AGENT for e in attempt.tape.exchanges) else [_NO_CALLS]
    if drivers := [name for name in NATIVE_DRIVERS if name in sys.modules]:
        found.append(
            f"{', '.join(drivers)} opens connections that aes cannot see, so tools that use it run again in "
            "every replay. Mark them with @aes.tool, or list them in recorded_tools."
        )
    return tuple(found)
