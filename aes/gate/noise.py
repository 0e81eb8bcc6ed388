"""The statistical rules: whether a fall on new trials is noise, and which reruns are needed to tell.

docs/statistics.md has a worked example. The file has four parts:

- What `decision.compare` asks about the cases that have new trials.
- One case. If its history shows it to be reliable, it is watched: see `SequentialTest`. Any other gets the ten-trial
  rule: a large fall earns up to ten more trials, and is a regression if the case has `collapsed` or the fall is
  significant.
- The suite as a whole, where many small falls may add up to a drop.
- The reruns. Nothing here runs a trial: the runner, and the simulation in benchmarks/gate.py, drive a `RerunPlan`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Key, Reruns, Ruling, Run, Trial, tally
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, BaselineEntry, RegressionKind
from aes.gate.stats import Interval, coin_tail, difference_interval, fisher_fall, holm, log_beta, sign_flip

Resampled = Sequence[tuple[BaselineEntry, CaseResult]]
"""The cases whose trials the baseline has not seen, each with its entry."""


class SuiteTest(Struct, frozen=True):
    """The paired test over the cases that have new trials."""

    cases: int
    difference: float
    interval: Interval | None
    p: float
    """Of a sign-flip test."""
    dropped: bool = False
    """The suite fell beyond noise."""
    put_down_to_wobble: bool = False
    """It fell beyond the chance of its trials, but no further than a bad night could take it."""


def regression_kinds(resampled: Resampled, baseline: Baseline, run: Run) -> Iterator[RegressionKind | None]:
    """Yield, for each of these cases in turn, why it is a regression, or None."""
    p_values = [fisher_fall(old.counts, all_counts(case)) for old, case in resampled]
    # A run that was stopped must not name a case that the whole run would have let pass.
    unreached = 0 if run.info.complete else max(len(baseline.cases) - len(run), 0)
    rerun = [(old.counts, _latest_counts(case)) for old, case in resampled if case.reruns]
    cut_off = holm(p_values, _alpha(_slump(rerun, baseline.wobble)), unreached)
    for (old, case), p in zip(resampled, p_values, strict=True):
        ruling = _ruling(old, case)
        if ruling is Ruling.OPEN:
            kind = RegressionKind.UNCONFIRMED if run.info.complete else None
        else:
            kind = _regression_in_counts(old, case, significant=p <= cut_off)
        if ruling is Ruling.REGRESSED and kind in (None, RegressionKind.UNCONFIRMED):
            kind = RegressionKind.SIGNIFICANT
        yield kind


def _ruling(old: BaselineEntry, case: CaseResult) -> Ruling:
    """Return what the case's reruns found. That may have been against another baseline, so it must be a fall here."""
    if case.reruns is None or all_counts(case).rate >= old.counts.rate:
        return Ruling.NOISE
    return case.reruns.ruling


def _regression_in_counts(old: BaselineEntry, case: CaseResult, *, significant: bool) -> RegressionKind | None:
    """Return why the counts alone show a regression, whatever the reruns were ruled to show."""
    now = all_counts(case)
    if case.passed and not fell(old.counts, now):
        return None
    if significant:
        return RegressionKind.SIGNIFICANT
    if case.confirmation and case.confirmation.trials:
        return RegressionKind.COLLAPSED if collapsed(old.counts, now, outright=bool(case.reruns)) else None
    if case.passed:
        return None
    is_large = fell(old.counts, now) and was_reliable(old.counts)
    # A small fall needs no confirmation, but only a run that could have confirmed a large one may say so.
    could_not_confirm = case.confirmation is None and old.status is Status.PASSED
    return RegressionKind.UNCONFIRMED if is_large or could_not_confirm else None


def counts_as_fix(old: BaselineEntry, case: CaseResult, cases: int) -> bool:
    """Whether a pass on new trials is more than luck. Where no rerun could be made, every pass counts."""
    if case.reruns is None or old.status is not Status.FAILED:
        return True
    return case.reruns.ruling is not Ruling.OPEN and is_fixed(old.counts, case, cases)


def why_undecided(old: BaselineEntry, case: CaseResult, kind: RegressionKind | None) -> str:
    """Return what to say of a fall that reruns neither proved nor cleared. Empty for any other case."""
    ruling = _ruling(old, case)
    if ruling is Ruling.OPEN:
        cause = "Its reruns were cut short, so nothing clears it. Run it again, with more --max-cost or by itself."
    elif ruling is Ruling.UNDECIDED and not kind:
        cause = "All the reruns that it may have neither prove a fall nor rule one out. Raise --confirm for more."
    else:
        return ""
    return f"it {before_and_now(old, case)}. {cause}"


def before_and_now(old: BaselineEntry, case: CaseResult) -> str:
    return f"passed {old.counts} before, {all_counts(case)} now"


def suite_test(resampled: Resampled, wobble: float) -> SuiteTest:
    """Test whether these cases, of which there is at least one, have dropped as a whole."""
    samples = [(old.counts, _latest_counts(case)) for old, case in resampled]
    differences = [now.rate - before.rate for before, now in samples]
    p = sign_flip(differences)

    reruns = [case.reruns for _, case in resampled if case.reruns]
    threshold = _SUSPECT if any(each.second for each in reruns) else _RED_WITHOUT_RERUN
    dropped = bool(reruns) and _drop_score(samples, wobble) >= threshold
    if len(reruns) < len(resampled):
        dropped = dropped or p < _SIGN_FLIP_ALPHA
    put_down_to_wobble = not dropped and wobble > 0 and _drop_score(samples, wobble=0) >= _RED_WITHOUT_RERUN
    return SuiteTest(
        len(samples), sum(differences) / len(samples), difference_interval(differences), p, dropped, put_down_to_wobble
    )


def at_best(case: CaseResult) -> CaseResult:
    """Return the result as it would be if all the reruns that it still awaits had passed."""
    if case.reruns and case.reruns.ruling is Ruling.OPEN:
        return replace(case, confirmation=Counts(MANY_RERUNS, MANY_RERUNS), reruns=Reruns(first_trials_are_void=True))
    return case


# One case

_ALPHA = 0.05
"""For all the cases of a suite together."""
FEW_RERUNS = 10
"""The most reruns of a case that is not watched."""
MANY_RERUNS = 100
"""The most reruns of a case that is."""
_ENOUGH_PASSES = 4
_LARGE_FALL = 0.5 - 1e-9
_WAS_RELIABLE = 0.8 - 1e-9
_COLLAPSE_TAIL = 0.002
_STRICTER_IN_A_SLUMP = 5

_WATCHED_ABOVE = 0.9
_PROOF_PER_CASE = 200
_FEWEST_CASES = 200
"""A smaller suite needs as much proof as one of this size, and so has fewer false alarms."""
_LESS_PROOF_AT_THE_CAP = 4
_FAILED_RERUNS = 3
_SMALLEST_BATCH = 3


def all_counts(case: CaseResult) -> Counts:
    """Return the counts of every trial that describes the case as it is now: its own and its reruns."""
    reruns = case.confirmation or Counts()
    if case.reruns and case.reruns.first_trials_are_void:
        return reruns
    return case.counts + reruns


def fell(old: Counts, new: Counts) -> bool:
    """Whether the pass rate is down by a half or more."""
    return bool(old.trials and new.trials) and old.rate - new.rate >= _LARGE_FALL


def was_reliable(old: Counts) -> bool:
    return old.rate >= _WAS_RELIABLE


def collapsed(old: Counts, new: Counts, *, outright: bool = False) -> bool:
    """Whether a reliable case has at most one pass now, or, over more than 13 trials, as unlikely a share.

    With `outright`, the share does not count: a watched case's many reruns must not make a short history seem surer
    than it is.
    """
    is_unlikely_share = not outright and coin_tail(new.passes, new.trials) <= _COLLAPSE_TAIL
    return was_reliable(old) and fell(old, new) and (new.passes <= 1 or is_unlikely_share)


def is_worse(old: Counts, new: Counts, cases: int, slump: float = 0.0, *, outright: bool = False) -> bool:
    """Whether one case of so many is worse beyond noise, whatever the others did."""
    return collapsed(old, new, outright=outright) or fisher_fall(old, new) <= _alpha(slump) / max(cases, 1)


def _alpha(slump: float) -> float:
    """Return the level of Fisher's test, which is stricter when the whole suite is down by `slump`."""
    return _ALPHA * math.exp(-_STRICTER_IN_A_SLUMP * slump)


def is_fixed(old: Counts, case: CaseResult, cases: int) -> bool:
    """Whether a case that now passes is better beyond noise, and its reruns did about as well as its first trials."""
    now = all_counts(case)
    held_up = now.rate >= _WAS_RELIABLE * case.counts.rate
    return held_up and is_worse(_inverted(old), _inverted(now), cases)


def batch_after_fall(reruns: Counts) -> int:
    """Return how many more reruns the ten-trial rule surely needs: it stops once four have passed."""
    return max(_ENOUGH_PASSES - reruns.passes, 0)


def _inverted(counts: Counts) -> Counts:
    """Return the counts with passes and failures swapped, so that a rule about a fall serves for a rise."""
    return Counts(counts.trials - counts.passes, counts.trials)


def _typical_rate(suite: Collection[Counts]) -> float:
    """Return the pass rate to expect of a case of this suite, before seeing its own trials."""
    rates = [counts.rate for counts in suite if counts.trials]
    return (sum(rates) + 0.5) / (len(rates) + 1)


class SequentialTest(Struct, frozen=True):
    """A sequential test of whether a reliable case has lost half of its pass rate, or more.

    It weighs how much likelier the new trials are if the case fell than if it is as its history says. History is
    a beta distribution, so a short one is held more loosely than a long one.
    """

    passes: float
    failures: float
    """The case's history, with two trials' worth of what is typical of the suite."""
    ceiling: float
    """The highest pass rate that counts as fallen."""
    log_proof: float

    def log_odds(self, now: Counts) -> float:
        """The logarithm of how much likelier these trials are after a fall than without one."""
        failed = now.trials - now.passes
        fallen = min(self.ceiling, now.rate)
        if_fallen = failed * math.log(1 - fallen)
        if now.passes:
            if_fallen += now.passes * math.log(fallen)
        if_steady = log_beta(self.passes + now.passes, self.failures + failed) - log_beta(self.passes, self.failures)
        return if_fallen - if_steady

    def clears(self, now: Counts) -> bool:
        return self.log_odds(now) <= 0

    def proves(self, now: Counts, reruns: Counts) -> bool:
        """Whether the trials prove a fall.

        Some failures must be among the reruns: the first trials may all have met one bad moment.
        Ten reruns without a pass are proof enough, as they are for a case that is not watched.
        """
        if not now.passes and reruns.trials >= FEW_RERUNS:
            return True
        return self.log_odds(now) >= self.log_proof and reruns.trials - reruns.passes >= _FAILED_RERUNS

    def nearly_proves(self, now: Counts, reruns: Counts) -> bool:
        """Whether the case has had the most reruns allowed, and meets the lower standard of proof that applies then."""
        return reruns.trials >= MANY_RERUNS and self.log_odds(now) >= self.log_proof - math.log(_LESS_PROOF_AT_THE_CAP)

    def adjusted_for_slump(self, slump: float) -> "SequentialTest":
        """Return the test for a run in which all log-odds are down by `slump`, so that a fall must be deeper."""
        odds = self.ceiling / (1 - self.ceiling) * math.exp(-slump)
        return replace(self, ceiling=odds / (1 + odds))

    def batch(self, now: Counts, reruns: Counts) -> int:
        """How many trials to run side by side: the fewest that could settle the case either way."""
        for size in range(_SMALLEST_BATCH, MANY_RERUNS):
            all_fail = Counts(0, size)
            if self.clears(now + Counts(size, size)) or self.proves(now + all_fail, reruns + all_fail):
                return size
        return MANY_RERUNS


@functools.lru_cache(maxsize=4096)
def _sequential_test(old: Counts, typical: float, cases: int) -> SequentialTest | None:
    """The test of a case with this history, in a suite of so many. None unless the history shows it to be reliable."""
    passes = old.passes + 2 * typical
    failures = old.trials - old.passes + 2 * (1 - typical)
    expected = passes / (passes + failures)
    if not old.trials or expected <= _WATCHED_ABOVE:
        return None
    test = SequentialTest(passes, failures, expected - 0.5, math.log(_PROOF_PER_CASE * max(cases, _FEWEST_CASES)))
    # Against a short history only a deep fall can be proven, and to look for a lesser one would waste the reruns.
    trials = MANY_RERUNS // 2
    for passed in range(math.ceil(test.ceiling * trials), 0, -1):
        fallen = Counts(passed, trials)
        if test.proves(fallen, fallen):
            return replace(test, ceiling=min(test.ceiling, fallen.rate))
    return None


# The suite as a whole

_SIGN_FLIP_ALPHA = 0.01
"""For the sign-flip test, which judges trials that could not have been rerun."""
_SUSPECT = 2.0
"""The score at which the suite is run again, and at which its second run is red."""
_RED_WITHOUT_RERUN = 2.6
"""The score that is red with no second run, as when shards fell too little for any of them to see it."""
_FEWEST_FALLS = 7
"""Fewer cases than this are no drop of the suite. Each has its own test."""

_USUAL_WOBBLE = 0.6
_USUAL_WOBBLE_NIGHTS = 0.5
"""What is assumed of a suite before its history shows how steady it is, and how many nights that counts for."""
_VARIANCE_INFLATION = 3.0
"""A few nights understate a wobble as often as not, so the variance that they show is taken so many times."""
_MOST_WOBBLE = 1.0
_MOST_WOBBLE_IN_RATE = 0.04
"""The same bound on the suite's pass rate. Without it, one night of history would excuse a drop of ten points."""

BeforeAndNow = tuple[Counts, Counts]


def _latest_counts(case: CaseResult) -> Counts:
    """Return the case's counts in the suite's second run, or in its first where there was no second."""
    if case.reruns and case.reruns.second:
        return case.reruns.second
    return case.counts


def _slump(samples: Sequence[BeforeAndNow], wobble: float) -> float:
    """Return how far the whole suite is down in this run, in log-odds, as far as normal variation can explain it.

    One standard error is taken off, so that chance and a single broken case make no slump.
    """
    if not wobble or _fallen_cases(samples) < _FEWEST_FALLS:
        return 0.0
    missing, variance = _shortfall(samples)
    return min(max(missing - math.sqrt(variance), 0) / variance, _SUSPECT * wobble)


def _fallen_cases(samples: Sequence[BeforeAndNow]) -> int:
    return sum(now.rate < before.rate for before, now in samples)


def _drop_score(samples: Sequence[BeforeAndNow], wobble: float) -> float:
    """Return the suite's drop in standard deviations (Mantel and Haenszel 1959), allowing for its normal variation."""
    if _fallen_cases(samples) < _FEWEST_FALLS:
        return 0.0
    missing, variance = _shortfall(samples)
    # The variance is also the number of passes that a shift of 1 in every case's log-odds would cost.
    room = min(variance * wobble, _MOST_WOBBLE_IN_RATE * _weight(samples))
    return (missing - 0.5) / math.sqrt(variance + room**2)


def _weight(samples: Iterable[BeforeAndNow]) -> float:
    """The passes that would be missing if every case fell from always passing to never."""
    return sum(before.trials * now.trials / (before.trials + now.trials) for before, now in samples if now.trials)


def _shortfall(samples: Iterable[BeforeAndNow]) -> tuple[float, float]:
    """The passes that are missing now, and the variance of that number if nothing has changed."""
    missing = 0.0
    variance = 0.0
    for before, now in samples:
        if not before.trials or not now.trials:
            continue
        trials = before.trials + now.trials
        rate = (before.passes + now.passes) / trials
        missing += now.trials * rate - now.passes
        variance += now.trials * before.trials * rate * (1 - rate) / (trials - 1)
    return missing, variance


def wobble(nights: Sequence[Mapping[Key, Counts]]) -> float:
    """Estimate the suite's normal variation between runs, as a standard deviation in log-odds from their mean.

    A provider has good nights and bad ones, on which all cases move together. Each night is set against the
    others, and what chance does not explain of the gap is wobble.
    """
    if not nights:
        return 0.0
    totals: dict[Key, Counts] = defaultdict(Counts)
    for night in nights:
        for key, counts in night.items():
            totals[key] += counts
    unexplained = 0.0
    scale = 0.0
    for night in nights:
        missing, variance = _shortfall((_without(totals[key], counts), counts) for key, counts in night.items())
        unexplained += missing**2 - variance
        scale += variance**2
    others = len(nights) - 1
    seen = max(unexplained, 0) / scale * others / len(nights) if scale else 0.0
    assumed = _USUAL_WOBBLE_NIGHTS * _USUAL_WOBBLE**2
    squared = (assumed + others * _VARIANCE_INFLATION * seen) / (_USUAL_WOBBLE_NIGHTS + others)
    return min(math.sqrt(squared), _MOST_WOBBLE) * math.sqrt(1 + 1 / len(nights))


def _without(whole: Counts, part: Counts) -> Counts:
    return Counts(whole.passes - part.passes, whole.trials - part.trials)


# The reruns

_BUDGET_PER_CASE = 3
_SMALLEST_BUDGET = 200
_MOST_LOST = 10
"""Reruns of one case that say nothing, as under a provider's outage, before it is given up."""


def rerun_budget(cases: int, confirm: int | None) -> int:
    """The most reruns of single cases in one run. A second run of the whole suite is not counted."""
    return max(_BUDGET_PER_CASE * cases, _SMALLEST_BUDGET, confirm or 0)


def awaiting_reruns(case: CaseResult, old: BaselineEntry | None) -> CaseResult:
    """Mark a result whose trials are new as one that a `RerunPlan` may rerun. Until then it is not cleared."""
    case = replace(case, confirmation=case.confirmation or Counts())
    if old is None or not old.is_resampled_by(case):
        return case
    now = all_counts(case)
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
    """The reruns of one run: the whole suite once more if it dropped, then each case that fell, then each fix.

        plan = RerunPlan(baseline, results, confirm)
        while round_ := plan.next_round():
            plan.add(round_, outcomes_of(round_))

    What the plan finds is kept in each result's `reruns`, and `decision.decide` reads it from there. So a recording,
    a stored run and a shard's report each carry all that the gate needs to decide the same again.
    """

    def __init__(
        self,
        baseline: Baseline,
        results: Sequence[CaseResult],
        confirm: int | None,
        *,
        budget: int | None = None,
        rises_from: Mapping[Key, Counts] | None = None,
    ) -> None:
        """Plan the reruns of the results that `awaiting_reruns` has marked.

        `confirm` is the user's cap on each case's reruns. `rises_from` names the cases whose rise is to be measured
        from other counts than the baseline's.
        """
        self.budget = rerun_budget(len(results), confirm) if budget is None else budget
        self._wobble = baseline.wobble
        typical = _typical_rate([entry.counts for entry in baseline.cases.values()])
        rules = _Rules(typical, len(baseline.cases), confirm)
        self._cases: dict[Key, _CaseReruns] = {}
        for case in results:
            old = baseline.cases.get(case.key)
            if case.reruns and old and old.is_resampled_by(case):
                self._cases[case.key] = _CaseReruns(case, old, rules, (rises_from or {}).get(case.key))
        self._suite_round = self._plan_suite_round(confirm)
        if self._suite_round is None:
            self._begin_cases()

    def results(self) -> list[CaseResult]:
        """The cases that take part, with all that is known so far. Those that are not settled are `OPEN`."""
        return [case.result for case in self._cases.values()]

    def next_round(self) -> Round | None:
        """Return the trials to run next, or None when every case is settled or the budget is spent."""
        if self._suite_round:
            return self._suite_round
        wanting = [case for case in self._cases.values() if case.wanted]
        falls = sorted((case for case in wanting if not case.is_rising), key=lambda case: -case.priority())
        trials = {}
        left = self.budget
        for case in falls or wanting:
            if size := min(case.wanted, left):
                trials[case.result.key] = size
                left -= size
        question = "to tell a fall from noise" if falls else "to tell a fix from luck"
        return Round(trials, f"Running {self._describe(trials)} again, {question}.") if trials else None

    def add(self, round_: Round, trials: Mapping[Key, Sequence[Trial]]) -> bool:
        """Take in the trials of a round that were run. False means that it was cut short, and must be the last."""
        if not round_.whole_suite:
            for key, ran in trials.items():
                self.budget -= len(ran)
                self._cases[key].add(ran)
                self._cases[key].evaluate()
            return any(trials.values())
        is_whole = all(len(trials.get(key, ())) == size for key, size in round_.trials.items())
        for key, ran in trials.items():
            self._cases[key].add(ran, as_second=is_whole)
        if is_whole:
            if not self._has_dropped():
                for key in trials:
                    self._cases[key].void_first_trials()
            self._suite_round = None
            self._begin_cases()
        return is_whole

    def _samples(self) -> list[BeforeAndNow]:
        return [(case.old.counts, _latest_counts(case.result)) for case in self._cases.values()]

    def _has_dropped(self) -> bool:
        """Whether the trials are enough to run the suite again, or, if they are its second run, to make it red."""
        return _drop_score(self._samples(), self._wobble) >= _SUSPECT

    def _plan_suite_round(self, confirm: int | None) -> Round | None:
        due = [case for case in self._cases.values() if case.reruns.second is None]
        if not due or not self._has_dropped():
            return None
        trials = {case.result.key: len(case.result.trials) for case in due}
        if confirm and confirm < max(trials.values()):
            return None  # A smaller second run would see less, and so clear the suite by its size alone.
        for case in due:
            case.reopen()
        why = f"The suite as a whole passed less than before. Running {count(len(due), 'case')} once more."
        return Round(trials, why, whole_suite=True)

    def _begin_cases(self) -> None:
        slump = _slump(self._samples(), self._wobble)
        for case in self._cases.values():
            if case.reruns.ruling is Ruling.OPEN:
                case.begin(slump)

    def _describe(self, keys: Iterable[Key]) -> str:
        first, *others = keys
        case = self._cases[first]
        name = f"{'/'.join(first)} ({before_and_now(case.old, case.result)})"
        return f"{name} and {count(len(others), 'other case')}" if others else name


class _Rules(Struct, frozen=True):
    """The parameters of the rerun rules that all cases of a run share."""

    typical: float
    cases: int
    confirm: int | None


class _CaseReruns:
    """The reruns of one case: their counts so far, and how many more it needs."""

    def __init__(self, result: CaseResult, old: BaselineEntry, rules: _Rules, rises_from: Counts | None) -> None:
        self.result = result
        self.old = old
        self.wanted = 0
        """The size of its next batch."""
        self.is_rising = False
        self._rules = rules
        self._rises_from = rises_from
        self._test: SequentialTest | None = None
        self._counts = Counts()
        self._ran = 0
        self._slump = 0.0
        if rises_from:
            self.reopen()

    @property
    def reruns(self) -> Reruns:
        assert self.result.reruns is not None
        return self.result.reruns

    @property
    def _before(self) -> Counts:
        """The counts to test against. A fall that was proven against a long history is not cleared by a short one."""
        proven = self.reruns.fell_from
        return proven if proven and proven.trials > self.old.counts.trials else self.old.counts

    def priority(self) -> float:
        """Return the case's rank when the budget is short. One that is not watched fell far, so it comes first."""
        return self._test.log_odds(all_counts(self.result)) if self._test else math.inf

    def reopen(self) -> None:
        self._update_reruns(ruling=Ruling.OPEN)

    def void_first_trials(self) -> None:
        if self.reruns.second:
            self._update_reruns(first_trials_are_void=True)

    def add(self, trials: Sequence[Trial], *, as_second: bool = False) -> None:
        counts = tally(trials)
        self._ran += len(trials)
        self._counts += counts
        self.result = replace(self.result, confirmation=(self.result.confirmation or Counts()) + counts)
        if as_second and counts.trials:
            self._update_reruns(second=counts)

    def begin(self, slump: float) -> None:
        """Decide whether the case needs reruns, and whether they test a fall or a fix."""
        self._slump = slump
        now = all_counts(self.result)
        fell_far = fell(self._before, now)
        # A case with a `min_pass_rate` may fail some of its trials.
        is_tolerated = self.result.passed and now.rate >= self.result.counts.rate and not fell_far
        if not is_tolerated:
            self._test = _sequential_test(self._before, self._rules.typical, self._rules.cases)
        if self._test and slump and not self.reruns.fell_from:
            self._test = self._test.adjusted_for_slump(slump)
        if self._test is None and not fell_far:
            rises_from = self._rises_from or (self.old.counts if self.old.status is not Status.PASSED else None)
            rose_far = rises_from is not None and fell(now, rises_from)
            self.is_rising = self.result.passed and rose_far
            if not self.is_rising:
                self._settle(Ruling.NOISE)
                return
        self.evaluate()

    def evaluate(self) -> None:
        """Settle the case if its trials allow that, and else say how many more it wants."""
        now = all_counts(self.result)
        reruns = self.result.confirmation or Counts()
        is_unconfirmed = fell(self._before, now) and not reruns.trials
        if self._test is None:
            as_a_fall = _inverted(self._counts) if self.is_rising else self._counts
            self._request(batch_after_fall(as_a_fall), otherwise=Ruling.NOISE)
        elif self._test.proves(now, reruns) or self._test.nearly_proves(now, reruns):
            self._settle(Ruling.REGRESSED)
        elif self._test.clears(now) and not is_unconfirmed:
            self._settle(Ruling.NOISE)
        else:
            at_the_cap = Ruling.REGRESSED if self.reruns.fell_from else Ruling.UNDECIDED
            self._request(self._test.batch(now, reruns), otherwise=at_the_cap)

    def _request(self, batch: int, *, otherwise: Ruling) -> None:
        lost = self._ran - self._counts.trials
        mostly_lost = lost > self._counts.trials
        cap = self._rules.confirm or (MANY_RERUNS if self._test else FEW_RERUNS)
        self.wanted = max(min(batch, cap - self._ran), 0)
        if mostly_lost and batch and (lost >= _MOST_LOST or not self.wanted):
            self.wanted = 0  # It stays open: trials that say nothing clear nothing.
        elif not self.wanted:
            self._settle(otherwise)

    def _settle(self, ruling: Ruling) -> None:
        now = all_counts(self.result)
        is_a_fall = fell(self._before, now) or not self.result.passed
        if is_a_fall and is_worse(self._before, now, self._rules.cases, self._slump, outright=bool(self._test)):
            ruling = Ruling.REGRESSED
        self.wanted = 0
        self._update_reruns(ruling=ruling, fell_from=self._before if ruling is Ruling.REGRESSED else None)

    def _update_reruns(self, **found: object) -> None:
        self.result = replace(self.result, reruns=replace(self.reruns, **found))
