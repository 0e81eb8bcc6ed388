"""Making the reruns that the gate asks for, once a run's first trials are in, and keeping what they show."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.problem import Problem, ProblemKind
from aes.core.progress import progress
from aes.core.result import CaseResult, Counts, Key, Ruling, Source, Spending, tally
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.noise import Outcomes, RerunPlan, Round, rerun_budget
from aes.recording.file import read_recording, recording_path, write_recording
from aes.runner.case import add_breaches, breaches, serious_events, with_problem
from aes.runner.resources import Candidate, OnTrial
from aes.runner.session import Deliver, Session, Work

if TYPE_CHECKING:
    from aes.runner.control import Control

_Placed = Mapping[Key, tuple[int, Case]]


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
        self._control: Control | None = None
        self._budget = rerun_budget(cases, session.settings.confirm)
        self._announced: set[Key] = set()
        self._spending: dict[Key, Spending] = {}
        self._errors: dict[Key, str] = {}
        """Why a case's reruns broke down, as when they ended their worker."""

    async def run_alone(self, case: Case) -> CaseResult:
        """Run one case and then its reruns, for a host such as pytest that takes one case at a time."""
        results = await self._session.run_all([case])

        async def keep(result: CaseResult) -> None:
            results.append(result)

        await self.settle([(0, case)], list(results), keep)
        return results[-1]

    async def settle(self, work: Work, results: Sequence[CaseResult], keep: Deliver) -> None:
        """Rerun what needs it. `keep` is given each result that has changed, after each round.

        Recordings are brought up to date as often, so an interruption takes back no failed rerun.
        """
        options = self._options
        if options.baseline is None or not options.may_rerun or options.source is Source.REPLAY:
            return
        candidates = self._session.resources.candidates
        rises_from = {key: each.rises_from for key, each in candidates.items() if each.rises_from}
        confirm = options.settings.confirm
        plan = RerunPlan(options.baseline, results, confirm, budget=self._budget, rises_from=rises_from)
        placed = {case.key: (position, case) for position, case in work}
        latest = {result.key: result for result in results}

        async def keep_changes() -> None:
            for result in plan.results():
                if result is not latest[result.key]:
                    latest[result.key] = result
                    await keep(self._finished(result))

        await keep_changes()
        try:
            while (round_ := plan.next_round()) and not self._session.resources.ledger.over_budget:
                self._announce(round_)
                reruns = await self._run(self._executor, round_.trials, placed)
                for key, trials in reruns.items():
                    add_breaches(latest[key].trials, serious_events(trials))
                goes_on = plan.add(round_, reruns, *await self._ask_control(round_.control, placed))
                await keep_changes()
                if not goes_on:
                    break
        finally:
            control, self._control = self._control, None
            if control:
                await control.stop()
        self._budget = plan.budget

    def _announce(self, round_: Round) -> None:
        """Say why cases are rerun: once when a case's reruns begin, and not for each of its rounds."""
        if round_.whole_suite or not self._announced.issuperset(round_.trials | round_.control):
            self._say(round_.why)
        if not round_.whole_suite:
            self._announced.update(round_.trials, round_.control)

    async def _ask_control(self, trials: Mapping[Key, int], placed: _Placed) -> tuple[Outcomes, dict[Key, str]]:
        """Return so many trials of the old agent, and for each of these cases that has no control, the reason."""
        if not trials:
            return {}, {}
        from aes.runner.control import Control

        control = self._control = self._control or Control(self._session)
        cases = [placed[key][1] for key in trials]
        lacking = await control.find(cases)
        ran = await self._run(control, {key: size for key, size in trials.items() if key not in lacking}, placed)
        return ran, await control.find(cases)  # A trial may have shown that its control is unsound.

    async def _run(self, executor: Executor, trials: Mapping[Key, int], placed: _Placed) -> Outcomes:
        """Run so many trials of each case, and note what they cost."""
        is_control = executor is self._control
        ran = {}

        async def deliver(rerun: CaseResult) -> None:
            key = rerun.key
            ran[key] = rerun.trials
            counts = noise.control_counts(rerun.trials) if is_control else tally(rerun.trials)
            spending = replace(rerun.spending or Spending(), trials=counts)
            self._spending[key] = self._spending.get(key, Spending()) + spending
            if rerun.status is Status.ERROR and not is_control:
                self._errors[key] = f"in a confirmation trial, {rerun.reason}"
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
            result = replace(result, spending=first + self._spending.get(key, Spending()))
        if reason := self._errors.get(key):
            result = with_problem(result, Problem(ProblemKind.HARNESS, reason))
        return result

    def _update_recording(self, result: CaseResult) -> CaseResult:
        """Write what the reruns found to the case's recording: its new one if the change is proven, else the old."""
        key = result.key
        path = recording_path(self._options.settings.recordings_path, key)
        candidate = self._session.resources.candidates.get(key)
        if candidate and self._change_is_proven(result, candidate):
            recording = candidate.recording
            result = replace(result, takes=recording.digest())
            on_disk = None
        else:
            on_disk = read_recording(path) if result.takes else None
            if on_disk is None or on_disk.digest() != result.takes:
                return result
            recording = on_disk
        found = breaches(result.trials)
        recording = replace(recording, confirmation=result.confirmation, reruns=result.reruns, breaches=found)
        if recording != on_disk:
            self._session.resources.shared.save()
            write_recording(path, recording, key)
            self._spending[key] = self._spending.get(key, Spending()) + Spending(saved=True)
        return result

    def _change_is_proven(self, result: CaseResult, candidate: Candidate) -> bool:
        """Whether the reruns prove the fall or the fix for which the candidate is to replace the old recording."""
        assert result.reruns
        if candidate.rises_from is None:
            return result.reruns.ruling is Ruling.REGRESSED
        is_settled = result.reruns.ruling is Ruling.NOISE
        return is_settled and noise.is_fixed(candidate.rises_from, result, self._options.cases)
