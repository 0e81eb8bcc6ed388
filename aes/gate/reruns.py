"""Which cases to run again once a run's first trials are in, and what those reruns show.

Nothing here runs a trial. The runner, and the simulation in benchmarks/gate.py, drive a `RerunPlan`:

    plan = RerunPlan(baseline, results, confirm)
    while round_ := plan.next_round():
        plan.add(round_, outcomes_of(round_))

What the plan finds is kept in each result's `reruns`, and `gate.decide` reads it from there. So a recording, a
stored run and a shard's report each carry all that the gate needs to decide the same again.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Key, Reruns, Ruling, Trial, tally
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import drop, noise
from aes.gate.baseline import Baseline, BaselineEntry

_BUDGET_PER_CASE = 3
_SMALLEST_BUDGET = 200
_MOST_LOST = 10
"""Reruns of one case that say nothing, as under a provider's outage, before it is given up."""


def night_budget(cases: int, confirm: int | None) -> int:
    """The most reruns of single cases in one run. A second run of the whole suite is not counted."""
    return max(_BUDGET_PER_CASE * cases, _SMALLEST_BUDGET, confirm or 0)


def awaiting_reruns(case: CaseResult, old: BaselineEntry | None) -> CaseResult:
    """Mark a result whose trials are new as one that a `RerunPlan` may rerun. Until then it is not cleared."""
    case = replace(case, confirmation=case.confirmation or Counts())
    if old is None or not old.is_resampled_by(case):
        return case
    now = noise.evidence(case)
    is_as_before = now.passes == now.trials and old.status is Status.PASSED
    ruling = Ruling.NOISE if is_as_before else Ruling.OPEN
    return replace(case, reruns=replace(case.reruns or Reruns(), ruling=ruling))


class Round(Struct, frozen=True):
    """Trials to run side by side."""

    trials: dict[Key, int]
    why: str
    """For the progress line."""
    whole_suite: bool = False


class RerunPlan:
    """The reruns of one run: the whole suite once more if it dropped, then each case that fell, then each fix."""

    def __init__(
        self,
        baseline: Baseline,
        results: Sequence[CaseResult],
        confirm: int | None,
        *,
        budget: int | None = None,
        rises_from: Mapping[Key, Counts] | None = None,
    ) -> None:
        """Only results that `awaiting_reruns` has marked take part.

        `confirm` is the user's cap on each case's reruns. `rises_from` names the cases whose rise is to be measured
        from other counts than the baseline's.
        """
        self.budget = night_budget(len(results), confirm) if budget is None else budget
        self._wobble = baseline.wobble
        self._confirm = confirm
        typical = noise.typical_rate([entry.counts for entry in baseline.cases.values()])
        rules = _Rules(typical, len(baseline.cases), confirm)
        self._cases = {
            case.key: _CaseReruns(case, old, rules, (rises_from or {}).get(case.key))
            for case in results
            if case.reruns is not None and (old := baseline.cases.get(case.key)) and old.is_resampled_by(case)
        }
        self._suite_round = self._plan_suite_round()
        if self._suite_round is None:
            self._turn_to_cases()

    def results(self) -> list[CaseResult]:
        """The cases that take part, with all that is known so far. Those that are not settled are `OPEN`."""
        return [case.result for case in self._cases.values()]

    def next_round(self) -> Round | None:
        """None when every case is settled, or the budget is spent."""
        if self._suite_round:
            return self._suite_round
        wanting = [case for case in self._cases.values() if case.wanted]
        falls = sorted((case for case in wanting if not case.is_rising), key=lambda case: -case.suspicion())
        trials = {}
        left = self.budget
        for case in falls or wanting:
            if size := min(case.wanted, left):
                trials[case.result.key] = size
                left -= size
        if not trials:
            return None
        question = "to tell a fall from noise" if falls else "to tell a fix from luck"
        return Round(trials, f"Running {self._named(trials)} again, {question}.")

    def add(self, round_: Round, trials: Mapping[Key, Sequence[Trial]]) -> bool:
        """Take in the trials of a round that were run. False means that it was cut short, and must be the last."""
        if not round_.whole_suite:
            for key, ran in trials.items():
                self.budget -= len(ran)
                self._cases[key].add(ran)
                self._cases[key].weigh()
            return any(trials.values())
        is_whole = all(len(trials.get(key, ())) == size for key, size in round_.trials.items())
        for key, ran in trials.items():
            self._cases[key].add(ran, as_second=is_whole)
        if is_whole:
            if not self._has_dropped():
                for key in trials:
                    self._cases[key].void_first_trials()
            self._suite_round = None
            self._turn_to_cases()
        return is_whole

    def _samples(self) -> list[drop.BeforeAndNow]:
        return [(case.old.counts, drop.latest_counts(case.result)) for case in self._cases.values()]

    def _has_dropped(self) -> bool:
        return drop.has_dropped(self._samples(), self._wobble)

    def _plan_suite_round(self) -> Round | None:
        due = [case for case in self._cases.values() if case.reruns.second is None]
        if not due or not self._has_dropped():
            return None
        trials = {case.result.key: len(case.result.trials) for case in due}
        if self._confirm and self._confirm < max(trials.values()):
            return None  # A smaller second run would see less, and so clear the suite by its size alone.
        for case in due:
            case.reopen()
        why = f"The suite as a whole passed less than before. Running {count(len(due), 'case')} once more."
        return Round(trials, why, whole_suite=True)

    def _turn_to_cases(self) -> None:
        slump = drop.slump(self._samples(), self._wobble)
        for case in self._cases.values():
            if case.is_open:
                case.begin(slump)

    def _named(self, keys: Iterable[Key]) -> str:
        first, *others = keys
        case = self._cases[first]
        name = f"{'/'.join(first)} (passed {case.old.counts} before, {noise.evidence(case.result)} now)"
        return f"{name} and {count(len(others), 'other case')}" if others else name


class _Rules(Struct, frozen=True):
    """What is the same for every case of a run."""

    typical: float
    cases: int
    confirm: int | None


class _CaseReruns:
    """One case's part in the plan."""

    def __init__(self, result: CaseResult, old: BaselineEntry, rules: _Rules, rises_from: Counts | None) -> None:
        self.result = result
        self.old = old
        self.wanted = 0
        """The size of its next batch."""
        self.is_rising = False
        self._rules = rules
        self._rises_from = rises_from
        self._watch: noise.Watch | None = None
        self._tonight = Counts()
        self._ran = 0
        self._slump = 0.0
        if rises_from:
            self.reopen()

    @property
    def reruns(self) -> Reruns:
        assert self.result.reruns is not None
        return self.result.reruns

    @property
    def is_open(self) -> bool:
        return self.reruns.ruling is Ruling.OPEN

    @property
    def cap(self) -> int:
        usual = noise.MANY_RERUNS if self._watch else noise.FEW_RERUNS
        return self._rules.confirm or usual

    @property
    def _before(self) -> Counts:
        """A fall that was proven against a long history is not cleared against a short one."""
        proven = self.reruns.fell_from
        return proven if proven and proven.trials > self.old.counts.trials else self.old.counts

    def suspicion(self) -> float:
        """Who comes first when the budget is short. A case that is not watched is rerun only after a large fall."""
        return self._watch.log_odds(noise.evidence(self.result)) if self._watch else float("inf")

    def reopen(self) -> None:
        self._note(ruling=Ruling.OPEN)

    def void_first_trials(self) -> None:
        if self.reruns.second:
            self._note(first_trials_are_void=True)

    def add(self, trials: Sequence[Trial], *, as_second: bool = False) -> None:
        counts = tally(trials)
        self._ran += len(trials)
        self._tonight += counts
        self.result = replace(self.result, confirmation=(self.result.confirmation or Counts()) + counts)
        if as_second and counts.trials:
            self._note(second=counts)

    def begin(self, slump: float) -> None:
        """Choose the question that reruns are to answer, if there is one."""
        self._slump = slump
        now = noise.evidence(self.result)
        fell_far = noise.fell(self._before, now)
        # A case with a `min_pass_rate` may fail some of its trials.
        is_tolerated = self.result.passed and now.rate >= self.result.counts.rate and not fell_far
        if not is_tolerated:
            self._watch = noise.watch_for(self._before, self._rules.typical, self._rules.cases)
        if self._watch and slump and not self.reruns.fell_from:
            self._watch = self._watch.in_a_slump(slump)
        if self._watch is None and not fell_far:
            rises_from = self._rises_from or (self.old.counts if self.old.status is not Status.PASSED else None)
            self.is_rising = self.result.passed and rises_from is not None and noise.rose(rises_from, now)
            if not self.is_rising:
                self._settle(Ruling.NOISE)
                return
        self.weigh()

    def weigh(self) -> None:
        """Settle the case if its trials allow that, and else say how many more it wants."""
        now = noise.evidence(self.result)
        reruns = self.result.confirmation or Counts()
        is_unconfirmed = noise.fell(self._before, now) and not reruns.trials
        if self._watch is None:
            batch = noise.batch_after_rise if self.is_rising else noise.batch_after_fall
            self._want(batch(self._tonight), otherwise=Ruling.NOISE)
        elif self._watch.proves(now, reruns) or self._watch.nearly_proves(now, reruns):
            self._settle(Ruling.REGRESSED)
        elif self._watch.clears(now) and not is_unconfirmed:
            self._settle(Ruling.NOISE)
        else:
            at_the_cap = Ruling.REGRESSED if self.reruns.fell_from else Ruling.UNDECIDED
            self._want(self._watch.batch(now, reruns), otherwise=at_the_cap)

    def _want(self, batch: int, *, otherwise: Ruling) -> None:
        lost = self._ran - self._tonight.trials
        mostly_lost = lost > self._tonight.trials
        self.wanted = max(min(batch, self.cap - self._ran), 0)
        if mostly_lost and batch and (lost >= _MOST_LOST or not self.wanted):
            self.wanted = 0  # It stays open: trials that say nothing clear nothing.
        elif not self.wanted:
            self._settle(otherwise)

    def _settle(self, ruling: Ruling) -> None:
        now = noise.evidence(self.result)
        is_a_fall = noise.fell(self._before, now) or not self.result.passed
        collapsed = noise.collapsed_outright if self._watch else noise.collapsed
        significant = noise.is_significant(self._before, now, self._rules.cases, self._slump)
        if is_a_fall and (significant or collapsed(self._before, now)):
            ruling = Ruling.REGRESSED
        self.wanted = 0
        self._note(ruling=ruling, fell_from=self._before if ruling is Ruling.REGRESSED else None)

    def _note(self, **found: object) -> None:
        self.result = replace(self.result, reruns=replace(self.reruns, **found))
