"""Carrying out a case's recording plan: running the takes that are missing or stale, and saving the sound ones."""

import asyncio
import secrets
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.capture.policy import Live, Rejudge, Replay, Reuse, TapePolicy
from aes.capture.soundness import lost_model_calls
from aes.checks.judging import Plan
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.files import read_text
from aes.core.problem import Problem, ProblemKind
from aes.core.result import CaseResult, Counts, Drift, ErrorKind, Ruling, Source, Spending, Trial, tally
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import failures, new_failures
from aes.history.replaced import keep_replaced
from aes.recording.conflicts import has_markers
from aes.recording.file import DamagedRecording, MixedRecording, read_recording, recording_path, write_recording
from aes.recording.take import Recording, Take, needs_now
from aes.redaction.redactor import LONG_DIGESTS, PROJECT, hide_texts
from aes.runner.case import add_breaches, breaches, case_result, replayed_result, side_by_side, unrun
from aes.runner.conclude import Conclusion, conclude
from aes.runner.options import Renewal
from aes.runner.outcomes import dropped_tools
from aes.runner.record.merging import Side, Sides, join, parse_sides, with_calls_of
from aes.runner.record.plan import (
    RecordingPlan,
    TakeAction,
    in_order_to_keep,
    plan_recording,
    takes_to_replay,
)
from aes.runner.record.refused import forget_refused, keep_refused, read_refused
from aes.runner.record.verify import checker_of
from aes.runner.resources import Candidate, Resources
from aes.runner.trial import Attempt, OverBudget, reads_the_answer, run_trial

NATIVE_DRIVERS = ("psycopg", "psycopg2", "grpc", "MySQLdb", "pyodbc", "pymssql", "confluent_kafka")


async def record_case(resources: Resources, case: Case, checks: Plan) -> CaseResult:
    """Record a case. The old recording is replaced only by a whole new one, all of whose takes may be saved."""
    try:
        recorder = CaseRecorder(resources, case, checks)
        result = await recorder.carry_out(await recorder.plan())
    except AesError as error:
        result = unrun(case, Problem(ProblemKind.HARNESS, str(error)), Source.RECORD)
    except OverBudget:
        why = resources.ledger.uncountable or "--max-cost was reached"
        result = unrun(case, Problem(ProblemKind.NO_RECORDING, f"not recorded, as {why}"), Source.RECORD)
    return replace(result, spending=resources.ledger.close_case(case.key))


class CaseRecorder:
    """Records one case: `plan`, and then `carry_out`.

    Raises `NewerRecording` for a file that must not be written over. A damaged file counts as missing.
    """

    def __init__(self, resources: Resources, case: Case, checks: Plan) -> None:
        self._resources = resources
        self._options = resources.options
        self._case = case
        self._checks = checks
        self._entry = resources.options.baseline_entry(case.key)
        self._path = recording_path(resources.settings.recordings_path, case.key)
        self._old: Recording | None = None
        self._damage = ""
        self._sides: Sides | None = None
        self._spares: Sequence[Take] = ()
        """After a merge, the takes of the side that does not stand."""
        try:
            self._old = read_recording(self._path)
        except MixedRecording as error:
            text = read_text(self._path)
            self._sides = parse_sides(text, self._path)
            self._damage = "the two sides of a merge are to be joined" if has_markers(text) else str(error)
        except DamagedRecording as error:
            self._damage = str(error)
        self._refused = read_refused(resources.settings, case.key) if self._options.renewal is Renewal.STALE else None
        earlier = self._old or self._refused
        self._salt = earlier.salt if earlier else secrets.token_hex(8)
        self._replays: list[Attempt] = []

    @property
    def old_takes(self) -> Sequence[Take]:
        return self._old.takes if self._old else ()

    @property
    def replayed(self) -> list[Trial]:
        """The old takes' results when `plan` replayed them."""
        return [attempt.trial for attempt in self._replays]

    async def plan(self) -> RecordingPlan:
        """Replay what is there, and decide. Nothing is paid for or written."""
        if self._sides:
            await self._join(self._sides)
        if self._old and (takes := takes_to_replay(self._case, self._old, self._options)):
            self._replays = in_order_to_keep(self._case, await self._replay(takes), self._old, self._options)
            self._old = replace(self._old, takes=tuple(replay.log.recorded for replay in self._replays))
        plan = plan_recording(self._case, self._old, self._replays, self._options, datetime.now(UTC))
        if not self._damage:
            return plan
        return replace(plan, reasons=(Drift(self._damage), *(plan.reasons if self._old else ())), only_if_moved=False)

    async def _join(self, sides: Sides) -> None:
        """Replay both sides of a merge, and use their fresh takes as the old recording."""
        takes = max(sides.takes, self._options.settings.pick("trials", self._case.trials) or 1)
        self._case = self._case.model_copy(update={"trials": takes})
        replayed = []
        for recording in sides.recordings:
            self._salt = recording.salt
            replayed.append(Side(recording, [not each.trial.drift for each in await self._replay(recording.takes)]))
        if replayed:
            self._old, self._spares = join(replayed)
            self._salt = self._old.salt

    async def carry_out(self, plan: RecordingPlan) -> CaseResult:
        if plan.keeps_all:
            return self._keep(plan)
        if self._options.renewal is Renewal.ALL and self._case.agent != NO_AGENT:
            self._salt = self._salt.removeprefix(LONG_DIGESTS)  # No old take stays, so no old placeholder need fit.
        attempts = await self._run(plan.actions)
        if self._options.renewal is Renewal.REFRESH and self._case.agent != NO_AGENT:
            return await self._refresh(attempts, plan)
        return await self._save(attempts, plan)

    async def _trial(self, policy: TapePolicy) -> Attempt:
        return await run_trial(self._resources, self._case, self._checks, policy, self._salt)

    async def _replay(self, takes: Sequence[Take]) -> list[Attempt]:
        return await asyncio.gather(*(self._trial(Replay(take)) for take in takes))

    async def _run(self, actions: Sequence[TakeAction]) -> list[Attempt]:
        """Return an attempt for each action. Raises `OverBudget` where some could not be started."""
        self._resources.models.check(self._checks.models)
        if self._options.verify:
            await checker_of(self._resources).start(self._resources)
        trials = [self._attempt(position, action) for position, action in enumerate(actions)]
        attempts = await side_by_side(self._resources, self._case, trials)
        if len(attempts) < len(actions):
            if attempts and not (self._old or self._sides):  # They are paid for, and the next run adds the rest.
                await self._save(attempts, RecordingPlan(()), rerun=False)
            raise OverBudget
        return attempts

    async def _attempt(self, position: int, action: TakeAction) -> Attempt:
        if action is TakeAction.KEEP:
            return self._replays[position]
        refused = self._refused.takes[position : position + 1] if self._refused else ()
        if action is TakeAction.AFRESH:
            attempt = await self._trial(Reuse(refused[0]) if refused else Live())
        else:
            judges_only = action is TakeAction.REJUDGE
            take = self.old_takes[position]
            if position < len(self._spares):
                take = with_calls_of(self._spares[position], take, judges_only=judges_only)
            if refused and not judges_only:
                take = replace(take, exchanges=(*take.exchanges, *refused[0].exchanges))
            attempt = await self._trial(Rejudge(take) if judges_only else Reuse(take))
        if _reuse_was_refused(attempt):
            attempt = await self._trial(Live())
        if attempt.log.is_replay or not self.old_takes:
            return attempt
        replaced = self.old_takes[min(position, len(self.old_takes) - 1)]
        needs_words = reads_the_answer(list(self._checks))
        lost = lost_model_calls(replaced.exchanges, attempt.log.exchanges, self._path, needs_words=needs_words)
        if self._options.renewal is not Renewal.ALL:
            lost += dropped_tools(self.old_takes, attempt.log.take(), "/".join(self._case.key))
        return _with_problems(attempt, lost, saving=False)

    def _keep(self, plan: RecordingPlan) -> CaseResult:
        """Keep a fresh recording. It is written again only if takes were dropped or a fall awaits its reruns."""
        assert self._old
        recording = replace(self._old, takes=self._old.takes[: len(plan.actions)])
        result = replayed_result(self._case, self.replayed[: len(plan.actions)], recording)
        if plan.confirms:
            result = self._options.awaiting_reruns(result, changed=plan.changed)
            recording = replace(recording, confirmation=result.confirmation, reruns=result.reruns)
        if recording != self._old or self._sides:
            self._write(recording)
        self._resources.shared.save_additions()
        return result

    async def _save(self, attempts: list[Attempt], plan: RecordingPlan, *, rerun: bool = True) -> CaseResult:
        result, recording = await self._assemble(attempts, plan, rerun=rerun)
        if recording:
            self._write(recording, attempts)  # Before any rerun: these calls are paid for.
            for attempt in attempts:
                attempt.trial.warnings += () if attempt.log.is_replay else tuple(_warnings(attempt))
        return result

    async def _assemble(
        self, attempts: list[Attempt], plan: RecordingPlan, *, rerun: bool = True
    ) -> tuple[CaseResult, Recording | None]:
        """Return the case's result and its recording. If that must not be saved, return an error and None."""
        trials = [attempt.trial for attempt in attempts]
        conclusions, takes = zip(*await asyncio.gather(*map(self._conclude_for_saving, attempts)), strict=True)
        if not all(conclusion.may_be_saved for conclusion in conclusions):
            return self._unsaved(conclusions, takes), None
        add_breaches(trials, plan.breaches)
        reruns = plan.carried_reruns
        if reruns and reruns.second:
            new_trials = [trial for trial in trials if trial.source is not Source.REPLAY]
            reruns = replace(reruns, second=reruns.second + tally(new_trials))
        formerly = self._old.formerly if self._old else ()
        recording = Recording(formerly=formerly, salt=self._salt, takes=tuple(takes), breaches=breaches(trials))
        result = replace(case_result(self._case, trials, plan.carried, recording.digest()), reruns=reruns)
        fails_anew = not result.passed and any(map(_is_new, attempts))
        if rerun and (fails_anew or not (self._entry and self._entry.saw_takes_of(result))):
            # New trials are new even where the model gave the very answers that the baseline names.
            marked = self._options.awaiting_reruns(replace(result, takes=None), changed=plan.changed)
            result = replace(marked, takes=result.takes)
        return result, replace(recording, confirmation=result.confirmation, reruns=result.reruns)

    async def _conclude_for_saving(self, attempt: Attempt) -> tuple[Conclusion, Take]:
        """Conclude a trial as one whose take is about to be saved. A sound new take gets its check replay."""
        if attempt.log.is_offline:
            return Conclusion(attempt.trial, None), attempt.log.recorded
        take = attempt.take().with_times_of(attempt.log.recorded)
        # With no older take, one whose judge could not decide is saved: the agent's calls are paid for.
        loses_a_verdict = self._old and any(v.status is Status.ERROR for v in attempt.trial.verdicts if v.required)
        conclusion = _with_problems(attempt, [Problem(ProblemKind.LOST_VERDICT, "")] if loses_a_verdict else [])
        if not (conclusion.may_be_saved and self._options.verify):
            return conclusion, take
        checker = checker_of(self._resources)
        checked, take = await checker.check(self._resources, self._case, take, self._salt, attempt.trial)
        if why := attempt.log.redactor.text(checked.why):
            return conclude(attempt.trial, [Problem(ProblemKind.UNRECORDABLE, why)], saving=True), take
        if checked.warning:
            attempt.trial.warnings += (attempt.log.redactor.text(checked.warning),)
        return conclusion, take

    def _unsaved(self, conclusions: Sequence[Conclusion], takes: Sequence[Take]) -> CaseResult:
        result = case_result(self._case, [conclusion.trial for conclusion in conclusions])
        reason = next(conclusion.trial.reason for conclusion in conclusions if not conclusion.may_be_saved)
        status = Status.STALE if result.status is Status.STALE else Status.ERROR
        stands = "The old recording stands." if self._old else "Nothing was saved."
        may_keep = self._options.renewal is not Renewal.REFRESH
        if may_keep and keep_refused(self._options.settings, self._case.key, takes, self._salt):
            stands += " The next `aes record` reuses the answers that were paid for; `--all` asks afresh."
        return replace(result, status=status, reason=f"{reason}\n{stands}")

    async def _refresh(self, attempts: list[Attempt], plan: RecordingPlan) -> CaseResult:
        """Under `--refresh`, replace the recording only if it is stale or old, or the case's result has changed."""
        result = case_result(self._case, [attempt.trial for attempt in attempts])
        result = self._options.awaiting_reruns(result, changed=plan.changed)
        recorded = case_result(self._case, self.replayed) if plan.only_if_moved else None
        if result.status is Status.ERROR:
            return result
        if recorded is None or self._differs_without_reruns(result, recorded):
            return await self._save(await self._with_enough_takes(attempts), plan)
        may_be_fixed = result.passed and not recorded.passed
        if result.reruns and (may_be_fixed or self._may_have_regressed(result, recorded)):
            _, recording = await self._assemble(await self._with_enough_takes(attempts), plan)
            if recording:
                candidate = Candidate(recording, rises_from=recorded.counts if may_be_fixed else None)
                self._resources.candidates[self._case.key] = candidate
        return result

    async def _with_enough_takes(self, attempts: list[Attempt]) -> list[Attempt]:
        """Return the attempts, with more live ones until there are as many as the recording needs."""
        sound = [attempt for attempt in attempts if attempt.trial.fault is not ErrorKind.PROVIDER]
        lacking = max(len(self.old_takes), self._case.trials or 0) - len(sound)
        return sound + await asyncio.gather(*(self._trial(Live()) for _ in range(lacking)))

    def _differs_without_reruns(self, result: CaseResult, recorded: CaseResult) -> bool:
        """Whether the new trials differ from the recorded ones in a way that reruns will not test."""
        if not self._entry:
            return result.passed != recorded.passed
        if result.confirmation is None:
            # With no reruns, one lucky night must not take the place of a proven fall.
            return result.passed != recorded.passed and not self._holds_a_regression()
        never_passed = not self._entry.counts.passes
        fails_otherwise = new_failures(self._entry, result) - failures(recorded).keys()
        return never_passed and not result.passed and bool(fails_otherwise)

    def _holds_a_regression(self) -> bool:
        return bool(self._old and self._old.reruns and self._old.reruns.ruling is Ruling.REGRESSED)

    def _may_have_regressed(self, result: CaseResult, recorded: CaseResult) -> bool:
        """Whether reruns could prove a fall that the old recording does not already show."""
        assert self._entry and self._old
        before = self._entry.counts
        if result.passed or not noise.is_suspect(before, result.counts):
            return False
        stored = recorded.counts + (self._old.confirmation or Counts())
        is_shown = self._holds_a_regression() or noise.is_worse(before, stored, self._options.cases)
        return not is_shown or result.counts.rate < recorded.counts.rate

    def _write(self, recording: Recording, attempts: Sequence[Attempt] = ()) -> None:
        self._resources.shared.save()
        if self._old and self._old.digest() != recording.digest():
            keep_replaced(self._resources.settings, self._case.key, recording)
        write_recording(self._path, replace(recording, environment=needs_now(recording.takes)), self._case.key)
        forget_refused(self._resources.settings, self._case.key)
        new_trials = tally([each.trial for each in attempts if _is_new(each)])
        self._resources.ledger.add_to_case(self._case.key, Spending(saved=True, trials=new_trials))


def _with_problems(attempt: Attempt, more: Sequence[Problem], *, saving: bool = True) -> Attempt:
    """Conclude a trial again, with further problems. Its result stays redacted."""
    if attempt.problem:
        return attempt
    conclusion = conclude(attempt.trial, [*attempt.log.problems, *more], saving=saving)
    if conclusion.trial is not attempt.trial:
        attempt = replace(attempt, trial=hide_texts(conclusion.trial, attempt.log.redactor.without(path=PROJECT)))
    return replace(attempt, problem=conclusion.problem)


def _is_new(attempt: Attempt) -> bool:
    """Whether the trial is a new sample of the agent, and not just an old take's answers over again."""
    log = attempt.log
    was_asked = any(exchange.channel is Channel.AGENT and exchange.billed for exchange in log.paid)
    return not log.is_replay and (was_asked or not any(exchange.channel is Channel.AGENT for exchange in log.reused))


def _reuse_was_refused(attempt: Attempt) -> bool:
    """Whether the provider rejected a call after a reused answer, which may name an expired stored response."""
    log = attempt.log
    refused = any(exchange.request.api and exchange.reply.status in (400, 404, 410, 422) for exchange in log.paid)
    return refused and any(exchange.channel is Channel.AGENT for exchange in log.reused)


def _warnings(attempt: Attempt) -> Iterator[str]:
    if not any(exchange.channel is Channel.AGENT for exchange in attempt.log.exchanges):
        yield (
            "The agent made no call that aes can see, so replay runs it for real. "
            'If it does call a model, set replay = "answers", or mark that call with @aes.tool.'
        )
    if drivers := [name for name in NATIVE_DRIVERS if name in sys.modules]:
        yield (
            f"{', '.join(drivers)} opens connections that aes cannot see, so tools that use it run again in "
            "every replay. Mark them with @aes.tool, or list them in recorded_tools."
        )
