"""Making the reruns that the gate asks for, once a run's first trials are in, and keeping what they show."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.problem import Problem, ProblemKind
from aes.core.progress import progress
from aes.core.result import CaseResult, Counts, Key, Ruling, Source, Spending
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.noise import Outcomes, RerunPlan, rerun_budget
from aes.recording.file import read_recording, recording_path, write_recording
from aes.runner.case import add_breaches, breaches, serious_events, with_problem
from aes.runner.resources import Candidate, OnTrial
from aes.runner.session import Deliver, Session, Work, into


class Executor(Protocol):
    """Runs cases: a `Session` in this process, or a `WorkerPool`."""

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None: ...


class Rerunner:
    """Runs the trials that a `RerunPlan` asks for, within one budget for a run of so many cases.

    `say` is given a line that tells the user why.
    """

    def __init__(self, session: Session, executor: Executor, cases: int, say: Callable[[str], None]) -> None:
        self._session = session
        self._options = session.options
        self._executor = executor
        self._say = say
        self._budget = rerun_budget(cases, session.settings.confirm)
        self._spending: dict[Key, Spending] = defaultdict(Spending)
        self._errors: dict[Key, str] = {}
        """Why a case's reruns broke down, as when they ended their worker."""

    async def run_alone(self, case: Case) -> CaseResult:
        """Run one case and then its reruns, for a host such as pytest that takes one case at a time."""
        results = {case.key: (await self._session.run_all([case]))[0]}
        await self.settle([(0, case)], list(results.values()), into(results))
        return results[case.key]

    async def settle(self, work: Work, results: Sequence[CaseResult], keep: Deliver) -> None:
        """Rerun what needs it. `keep` is given each result that has changed, after each round.

        Recordings are brought up to date as often, so an interruption takes back no failed rerun.
        """
        options = self._options
        if options.baseline is None or not options.may_rerun or options.source is Source.REPLAY:
            return
        from aes.runner.control import Control

        resources = self._session.resources
        rises_from = {key: each.rises_from for key, each in resources.candidates.items() if each.rises_from}
        plan = RerunPlan(
            options.baseline, results, options.settings.confirm, budget=self._budget, rises_from=rises_from
        )
        placed = {case.key: (position, case) for position, case in work}
        latest = {result.key: result for result in results}
        announced: set[Key] = set()

        async def keep_changes() -> None:
            for result in plan.results():
                if result is not latest[result.key]:
                    latest[result.key] = result
                    await keep(self._finished(result))

        await keep_changes()
        control = Control(self._session)
        goes_on = True
        try:
            while goes_on and (round_ := plan.next_round()) and not resources.ledger.over_budget:
                # Say why once when a case's reruns begin, and not for each of its rounds.
                if round_.whole_suite or not announced.issuperset(round_.trials | round_.control):
                    self._say(round_.why)
                if not round_.whole_suite:
                    announced.update(round_.trials, round_.control)
                reruns = await self._run(self._executor, round_.trials, placed)
                for key, trials in reruns.items():
                    add_breaches(latest[key].trials, serious_events(trials))
                cases = [placed[key][1] for key in round_.control]
                lacking = await control.find(cases)
                asked = {key: size for key, size in round_.control.items() if key not in lacking}
                of_control = await self._run(control, asked, placed)
                # A trial may have shown that its control is unsound.
                goes_on = plan.add(round_, reruns, of_control, await control.find(cases))
                await keep_changes()
        finally:
            await control.stop()
        self._budget = plan.budget

    async def _run(
        self, executor: Executor, trials: Mapping[Key, int], placed: Mapping[Key, tuple[int, Case]]
    ) -> Outcomes:
        """Run so many trials of each case, and note what they cost."""
        is_control = executor is not self._executor
        ran = {}

        async def deliver(rerun: CaseResult) -> None:
            ran[rerun.key] = rerun.trials
            counts = noise.control_counts(rerun.trials) if is_control else rerun.counts
            self._spending[rerun.key] += replace(rerun.spending or Spending(), trials=counts)
            if rerun.status is Status.ERROR and not is_control:
                self._errors[rerun.key] = f"in a confirmation trial, {rerun.reason}"
            advance(rerun.status)

        if trials:
            title = f"{count(sum(trials.values()), 'trial')} of the {'old agent' if is_control else 'agent'}"
            with progress(len(trials), title) as advance:
                await executor.run([placed[key] for key in trials], deliver, reruns=trials)
        return ran

    def _finished(self, result: CaseResult) -> CaseResult:
        """Bring the case's recording up to date, and return the result as it is reported."""
        key = result.key
        if self._options.source is Source.RECORD:
            try:
                result = self._update_recording(result)
            except AesError as error:
                self._errors[key] = str(error)
            first = result.spending or Spending()
            if result.reruns and result.reruns.first_trials_are_void:
                first = replace(first, trials=Counts())
            result = replace(result, spending=first + self._spending[key])
        if reason := self._errors.get(key):
            result = with_problem(result, Problem(ProblemKind.HARNESS, reason))
        return result

    def _update_recording(self, result: CaseResult) -> CaseResult:
        """Write what the reruns found to the case's recording: its new one if the change is proven, else the old."""
        key = result.key
        path = recording_path(self._options.settings.recordings_path, key)
        candidate = self._session.resources.candidates.get(key)
        on_disk = None
        if candidate and self._change_is_proven(result, candidate):
            recording = candidate.recording
            result = replace(result, takes=recording.digest())
        elif result.takes and (on_disk := read_recording(path)) and on_disk.digest() == result.takes:
            recording = on_disk
        else:
            return result
        found = breaches(result.trials)
        recording = replace(recording, confirmation=result.confirmation, reruns=result.reruns, breaches=found)
        if recording != on_disk:
            self._session.resources.shared.save()
            write_recording(path, recording, key)
            self._spending[key] += Spending(saved=True)
        return result

    def _change_is_proven(self, result: CaseResult, candidate: Candidate) -> bool:
        """Whether the reruns prove the fall or the fix for which the candidate is to replace the old recording."""
        assert result.reruns
        if candidate.rises_from is None:
            return result.reruns.ruling is Ruling.REGRESSED
        is_settled = result.reruns.ruling is Ruling.NOISE
        return is_settled and noise.is_fixed(candidate.rises_from, result, self._options.cases)
