"""The statistical rules: whether a fall on new trials is noise, and which further trials are needed to tell.

docs/statistics.md has a worked example. The file has three parts:

- One case, which `evidence` tests.
- The suite as a whole, where many small falls may add up to a drop.
- The reruns. Nothing here runs a trial: the runner, and the simulation in benchmarks/gate.py, drive a `RerunPlan`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist, fmean

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Key, Reruns, Ruling, Trial, tally
from aes.core.text import count
from aes.core.verdict import JUDGED, Status
from aes.gate.baseline import Baseline, BaselineEntry
from aes.gate.evidence import FLAKY_UP_TO, MOST_TRIALS, clears, evidence, proves
from aes.gate.stats import Interval, difference_interval, wilson

Resampled = Sequence[tuple[BaselineEntry, CaseResult]]
"""The cases whose trials the baseline has not seen, each with its entry."""
BeforeAndNow = tuple[Counts, Counts]
Outcomes = Mapping[Key, Sequence[Trial]]

# One case

_WITHOUT_A_PASS = 15
HARDLY_EVER = 0.2
"""A case that never failed has regressed after so many trials without a pass, or `MOST_TRIALS` at this rate."""
_LARGE_FALL = 0.5 - 1e-9
_HELD_UP = 0.8 - 1e-9
"""The share of its first trials' pass rate that a fixed case keeps in its reruns."""
_CONTROL_FELL = 10
"""The evidence at which the control is said to fail too."""


def ruling_on(old: BaselineEntry, case: CaseResult, cases: int) -> Ruling:
    """Return what the trials show of one case, in a suite of so many.

    Its reruns may have been made against another baseline, or by an older aes, or not at all.
    """
    before, now = counts_before(old.counts, case), all_counts(case)
    if case.reruns and case.reruns.ruling is not Ruling.NOISE and now.rate < before.rate:
        return case.reruns.ruling
    if _is_tolerated(before, case):
        return Ruling.NOISE
    if is_worse(before, now, cases):
        return Ruling.REGRESSED
    if case.reruns:
        return Ruling.UNDECIDED if evidence(before, now) > FLAKY_UP_TO else Ruling.NOISE
    if case.confirmation is None:
        is_in_doubt = old.status is Status.PASSED or is_suspect(before, now)
    else:
        is_in_doubt = evidence(before, now) > (FLAKY_UP_TO if case.confirmation.passes else 1)
    return Ruling.OPEN if is_in_doubt else Ruling.NOISE


def is_red_and_undecided(case: CaseResult, ruling: Ruling) -> bool:
    """Whether the case lacks its reruns, or has changed and had them all. Otherwise undecided is only a warning."""
    is_changed = case.reruns is not None and case.reruns.changed and case.reruns.ruling is ruling
    return ruling is Ruling.OPEN or (ruling is Ruling.UNDECIDED and is_changed)


def all_counts(case: CaseResult) -> Counts:
    """Return the counts of every trial that describes the case as it is now: its own and its reruns."""
    reruns = case.confirmation or Counts()
    if case.reruns and case.reruns.first_trials_are_void:
        return reruns
    return case.counts + reruns


def counts_before(old: Counts, case: CaseResult) -> Counts:
    """Return the baseline's counts together with the control's."""
    return old + case.reruns.control if case.reruns and case.reruns.control else old


def is_suspect(before: Counts, now: Counts) -> bool:
    """Whether the counts are a reason to look into a case."""
    return now.rate < before.rate and (not before.failures or fell(before, now) or evidence(before, now) > 1)


def is_worse(before: Counts, now: Counts, cases: int) -> bool:
    """Whether one case of so many has regressed. Few old trials prove nothing, so a very deep fall needs no proof."""
    hardly_passes = now.trials >= MOST_TRIALS and now.rate <= HARDLY_EVER
    return proves(before, now, cases) or _stopped_passing(before, now) or (hardly_passes and not before.failures)


def _stopped_passing(old: Counts, now: Counts) -> bool:
    return not old.failures and not now.passes and now.trials >= _WITHOUT_A_PASS


def fell(old: Counts, new: Counts) -> bool:
    """Whether the pass rate is down by a half or more."""
    return bool(old.trials and new.trials) and old.rate - new.rate >= _LARGE_FALL


def _is_tolerated(before: Counts, case: CaseResult) -> bool:
    """Whether the case passed, with no more failed trials than its `min_pass_rate` allows."""
    now = all_counts(case)
    return case.passed and now.rate >= case.counts.rate and not fell(before, now)


def is_fixed(old: Counts, case: CaseResult, cases: int) -> bool:
    """Whether a case that now passes is better beyond noise, and its reruns did about as well as its first trials."""
    return _held_up(case) and is_worse(_inverted(old), _inverted(all_counts(case)), cases)


def _held_up(case: CaseResult) -> bool:
    return all_counts(case).rate >= _HELD_UP * case.counts.rate


def _inverted(counts: Counts) -> Counts:
    """Return the counts with passes and failures swapped, so that a rule about a fall serves for a rise."""
    return Counts(counts.failures, counts.trials)


def before_and_now(old: BaselineEntry, case: CaseResult) -> str:
    """Return the case's counts in words, with what its control shows."""
    now = all_counts(case)
    text = f"passed {old.counts} before, {now} now"
    if not (control := case.reruns and case.reruns.control):
        return text
    text += f"; the old agent, asked again, passed {control}"
    return f"{text}, so the model changed, and the edit is not to blame" if model_changed(old, case) else text


def model_changed(old: BaselineEntry | None, case: CaseResult) -> bool:
    """Whether the control fell from the entry's counts too, and about as far as the case did."""
    if not (old and (control := case.reruns and case.reruns.control) and old.is_resampled_by(case)):
        return False
    return evidence(old.counts, control) > _CONTROL_FELL and evidence(control, all_counts(case)) <= 1


def what_would_decide(old: BaselineEntry, case: CaseResult, ruling: Ruling) -> str:
    """Return why a case is undecided, and what the user can do about it."""
    if case.reruns is None:
        return "It was not rerun. `aes record` and `aes run --live` do that, unless --confirm is 0."
    if ruling is Ruling.OPEN:
        return "Its reruns were cut short, so nothing clears it. Run it again, with more --max-cost or by itself."
    if case.reruns.no_control:
        return f"Asking the old agent again would decide it, but there is no control. {case.reruns.no_control}"
    if case.reruns.changed or old.counts.trials >= all_counts(case).trials:
        more = min(max(2 * all_counts(case).trials, MOST_TRIALS), 1000)
        return f"Its reruns neither prove a fall nor rule one out. Run it again with --confirm {more}."
    return "Too few of its earlier trials are known to prove a fall or rule one out. Read the trials that failed."


def at_best(case: CaseResult) -> CaseResult:
    """Return the result as it would be if all the reruns that it still awaits had passed."""
    if case.reruns and case.reruns.ruling is Ruling.OPEN:
        return replace(case, confirmation=Counts(MOST_TRIALS, MOST_TRIALS), reruns=Reruns(first_trials_are_void=True))
    return case


# The suite as a whole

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


class SuiteTest(Struct, frozen=True):
    """The paired test over the cases that have new trials."""

    cases: int
    difference: float
    interval: Interval | None
    p: float
    """Of so large a drop, if nothing had changed."""
    dropped: bool = False
    """The suite fell beyond noise."""
    put_down_to_wobble: bool = False
    """It fell beyond the chance of its trials, but no further than a bad night could take it."""


def suite_test(resampled: Resampled, wobble: float) -> SuiteTest:
    """Test whether these cases, of which there is at least one, have dropped as a whole."""
    samples = _samples(resampled)
    differences = [now.rate - before.rate for before, now in samples]
    ran_twice = any(case.reruns and case.reruns.second for _, case in resampled)
    dropped = _drop_score(samples, wobble) >= (_SUSPECT if ran_twice else _RED_WITHOUT_RERUN)
    put_down_to_wobble = not dropped and _drop_score(samples, wobble=0) >= _RED_WITHOUT_RERUN
    missing, variance = _shortfall(samples)
    p = NormalDist(0, math.sqrt(variance)).cdf(0.5 - missing) if variance else 1.0
    return SuiteTest(len(samples), fmean(differences), difference_interval(differences), p, dropped, put_down_to_wobble)


def _samples(resampled: Resampled) -> list[BeforeAndNow]:
    """Return each case's counts in the suite's last run, beside the control's in that run or else the baseline's."""
    return [
        (case.reruns.second_control or old.counts, case.reruns.second)
        if case.reruns and case.reruns.second
        else (old.counts, case.counts)
        for old, case in resampled
    ]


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
_SMALLEST_BUDGET = 300
_MOST_LOST = 10
"""Trials of one side of a case that say nothing, as under a provider's outage, before it is given up."""
_ENOUGH_TO_REPEAT = 3
"""A proof needs so many failed reruns, since the first trials may all have met one bad moment. A fix needs as many
reruns, and to blame a change takes as many trials of the control."""
_BATCH_SHARE = 6
"""A batch is this part of the trials so far, so that a long test takes few rounds and wastes few trials."""
_CLEARS_A_PROVEN_FALL = 0.01
"""The evidence that clears a case whose last takes had regressed. Otherwise each further edit is a new try at luck."""
_STRICTER_IN_A_SLUMP = 5
_UNRELIABLE_BELOW = 0.8
_LESS_PROOF_AT_THE_CAP = 3
_FEWEST_AT_THE_CAP = 4


def rerun_budget(cases: int, confirm: int) -> int:
    """The most reruns of single cases in one run. The control's trials, and a second run of the suite, are apart."""
    return max(_BUDGET_PER_CASE * cases, _SMALLEST_BUDGET, confirm)


def awaiting_reruns(case: CaseResult, old: BaselineEntry | None, *, changed: bool = False) -> CaseResult:
    """Mark a result whose trials are new as one that a `RerunPlan` may rerun. Until then it is not cleared.

    `changed` is whether the case's recording was stale.
    """
    case = replace(case, confirmation=case.confirmation or Counts())
    if old is None or not old.is_resampled_by(case):
        return case
    reruns = case.reruns or Reruns()
    is_as_before = not (all_counts(case).failures or reruns.fell_from) and old.status is Status.PASSED
    ruling = Ruling.NOISE if is_as_before else Ruling.OPEN
    return replace(case, reruns=replace(reruns, ruling=ruling, changed=changed or reruns.changed, no_control=""))


class Round(Struct, frozen=True):
    """How many trials each case is to have next, and how many its control."""

    trials: dict[Key, int]
    control: dict[Key, int]
    why: str
    """For the progress line."""
    whole_suite: bool = False


class RerunPlan:
    """The reruns of one run: the whole suite once more if it dropped, then each case that fell, then each fix.

        plan = RerunPlan(baseline, results, confirm)
        while round_ := plan.next_round():
            plan.add(round_, outcomes_of(round_.trials), outcomes_of(round_.control), no_control)

    What the plan finds is kept in each result's `reruns`, and `decision.decide` reads it from there. So a recording,
    a stored run and a shard's report each carry all that the gate needs to decide the same again.
    """

    def __init__(
        self,
        baseline: Baseline,
        results: Sequence[CaseResult],
        confirm: int,
        *,
        budget: int | None = None,
        rises_from: Mapping[Key, Counts] | None = None,
    ) -> None:
        """Plan the reruns of the results that `awaiting_reruns` has marked.

        `confirm` is the cap on each case's reruns. `rises_from` names the cases whose rise is to be measured
        from other counts than the baseline's.
        """
        self.budget = rerun_budget(len(results), confirm) if budget is None else budget
        self._wobble = baseline.wobble
        unreliable = sum(entry.counts.rate < _UNRELIABLE_BELOW for entry in baseline.cases.values())
        at_the_cap = min(max(unreliable // _LESS_PROOF_AT_THE_CAP, _FEWEST_AT_THE_CAP), len(baseline.cases))
        rules = _Rules(len(baseline.cases), at_the_cap, confirm)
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
        wanting = [case for case in self._cases.values() if case.wanted or case.wanted_of_control]
        falls = sorted((case for case in wanting if not case.rises_from), key=_CaseReruns.evidence, reverse=True)
        control = {case.result.key: case.wanted_of_control for case in falls if case.wanted_of_control}
        trials = {}
        left = self.budget
        for case in falls or wanting:
            if size := min(case.wanted, left):
                trials[case.result.key] = size
                left -= size
        if not (keys := trials | control):
            return None
        question = "to test for a fall" if falls else "to tell a fix from luck"
        return Round(trials, control, f"Running {self._describe(keys)} again, {question}.")

    def add(self, round_: Round, trials: Outcomes, control: Outcomes, no_control: Mapping[Key, str]) -> bool:
        """Take in the trials of a round that were run. False means that it was cut short, and must be the last.

        `no_control` says why, for each case whose control was asked for and is lacking.
        """
        is_whole = all(len(trials.get(key, ())) == size for key, size in round_.trials.items())
        is_second_run = round_.whole_suite and is_whole
        for key in round_.trials | round_.control:
            case = self._cases[key]
            case.add(trials.get(key, ()), control.get(key, ()), no_control.get(key), as_second=is_second_run)
            if not round_.whole_suite:
                self.budget -= len(trials.get(key, ()))
                case.evaluate()
        if is_second_run:
            if _drop_score(self._samples(), self._wobble) < _SUSPECT:
                for key in trials:
                    self._cases[key].update(first_trials_are_void=bool(self._cases[key].reruns.second))
            self._suite_round = None
            self._begin_cases()
        return is_whole if round_.whole_suite else any([*trials.values(), *control.values(), *no_control])

    def _samples(self) -> list[BeforeAndNow]:
        return _samples([(case.old, case.result) for case in self._cases.values()])

    def _plan_suite_round(self, confirm: int) -> Round | None:
        due = [case for case in self._cases.values() if case.reruns.second is None]
        needs_control = any(case.reruns.changed for case in due)  # That doubles the cost, so it takes a clearer drop.
        if not due or _drop_score(self._samples(), self._wobble) < (_RED_WITHOUT_RERUN if needs_control else _SUSPECT):
            return None
        trials = {case.result.key: len(case.result.trials) for case in due}
        if confirm < max(trials.values()):
            return None  # A smaller second run would see less, and so clear the suite by its size alone.
        for case in due:
            case.update(ruling=Ruling.OPEN)
        control = {key: size for key, size in trials.items() if self._cases[key].reruns.changed}
        why = f"The suite as a whole passed less than before. Running {count(len(due), 'case')} once more."
        return Round(trials, control, why, whole_suite=True)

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
    """The parameters that all cases of a run share."""

    cases: int
    """How many cases a proof must allow for."""
    cases_at_the_cap: int
    """The same at `MOST_TRIALS`. By then, only an unreliable case with a lucky past can raise a false alarm."""
    confirm: int


class _CaseReruns:
    """The reruns of one case: their counts so far, and how many more each side needs."""

    def __init__(self, result: CaseResult, old: BaselineEntry, rules: _Rules, rises_from: Counts | None) -> None:
        self.result = result
        self.old = old
        self.wanted = self.wanted_of_control = 0
        """The sizes of the next batches."""
        self.rises_from = rises_from
        """Once it has begun, the old counts of a case whose reruns test a fix."""
        self._rules = rules
        self._strictness = 1.0
        self._lost = self._lost_of_control = 0
        if rises_from:
            self.update(ruling=Ruling.OPEN)

    @property
    def reruns(self) -> Reruns:
        assert self.result.reruns is not None
        return self.result.reruns

    @property
    def _old_counts(self) -> Counts:
        """The counts to test against. A fall that was proven against a long history is not cleared by a short one."""
        proven = self.reruns.fell_from
        return proven if proven and proven.trials > self.old.counts.trials else self.old.counts

    def evidence(self) -> float:
        return evidence(counts_before(self._old_counts, self.result), all_counts(self.result))

    def update(self, **found: object) -> None:
        self.result = replace(self.result, reruns=replace(self.reruns, **found))

    def add(self, trials: Sequence[Trial], control: Sequence[Trial], no_control: str | None, as_second: bool) -> None:
        counts, of_control = tally(trials), control_counts(control)
        self._lost += len(trials) - counts.trials
        self._lost_of_control += len(control) - of_control.trials
        self.result = replace(self.result, confirmation=(self.result.confirmation or Counts()) + counts)
        if of_control.trials:
            self.update(control=(self.reruns.control or Counts()) + of_control)
        elif control and self._lost_of_control >= _MOST_LOST:
            self.update(no_control=f"Its trials ended in errors, such as: {control[-1].reason}")
        elif no_control:
            self.update(no_control=no_control, control=None, second_control=None)
        if as_second and counts.trials:
            self.update(second=counts, second_control=of_control if of_control.trials else None)

    def begin(self, slump: float) -> None:
        """Decide whether the case needs reruns, and whether they test a fall or a fix."""
        before, now = counts_before(self._old_counts, self.result), all_counts(self.result)
        may_have_fallen = self.reruns.fell_from or is_suspect(self._old_counts, now)
        may_be_lucky = self.reruns.fell_from and not now.failures
        if may_be_lucky or (may_have_fallen and not _is_tolerated(before, self.result)):
            self.rises_from = None
            self._strictness = 1.0 if self.reruns.fell_from else math.exp(_STRICTER_IN_A_SLUMP * slump)
        elif self.result.passed and (self.rises_from or self.old.status is not Status.PASSED):
            self.rises_from = self.rises_from or self.old.counts
        else:
            self.update(ruling=Ruling.NOISE)
            return
        self.evaluate()

    def evaluate(self) -> None:
        """Settle the case if its trials allow that, and else say how many more it wants."""
        self.wanted = self.wanted_of_control = 0
        reruns = self.result.confirmation or Counts()
        room = max(self._rules.confirm - reruns.trials - self._lost, 0)
        ruling = self._test_fix(self.rises_from, reruns, room) if self.rises_from else self._test_fall(reruns, room)
        is_given_up = self._lost > reruns.trials and (self._lost >= _MOST_LOST or not room)
        if is_given_up:
            self.wanted = self.wanted_of_control = 0  # It stays open: trials that say nothing clear nothing.
        elif ruling is not Ruling.OPEN:
            self.update(ruling=ruling, fell_from=self._old_counts if ruling is Ruling.REGRESSED else None)

    def _test_fix(self, old: Counts, reruns: Counts, room: int) -> Ruling:
        """Ask for reruns as long as a few more passes could prove a fix. `is_fixed` reads the outcome."""
        left = max(_WITHOUT_A_PASS - all_counts(self.result).trials, _ENOUGH_TO_REPEAT - reruns.trials, 0)
        is_proven = reruns.trials >= _ENOUGH_TO_REPEAT and is_fixed(old, self.result, self._rules.cases)
        at_best = replace(self.result, confirmation=reruns + Counts(left, left))
        if not is_proven and _held_up(self.result) and is_fixed(old, at_best, self._rules.cases):
            self.wanted = min(left, room, _ENOUGH_TO_REPEAT)
        return Ruling.OPEN if self.wanted else Ruling.NOISE

    def _test_fall(self, reruns: Counts, room: int) -> Ruling:
        """Return the ruling, or else `OPEN` after asking for trials of the side that has fewer."""
        old, control = self._old_counts, self.reruns.control or Counts()
        before, now = old + control, all_counts(self.result)
        has_control = self.reruns.changed and not self.reruns.no_control
        is_proven = self._is_worse(before, now) or _stopped_passing(old, now)
        if is_proven and (reruns.failures >= _ENOUGH_TO_REPEAT or not room):
            self.wanted_of_control = max(_ENOUGH_TO_REPEAT - control.trials, 0) if has_control else 0
            return Ruling.OPEN if self.wanted_of_control else Ruling.REGRESSED
        # A control that never passes may be broken, and its failures would excuse any fall.
        lacks_a_pass = not old.failures and (not now.passes or (control.trials > 0 and not control.passes))
        is_clear = self.evidence() <= _CLEARS_A_PROVEN_FALL if self.reruns.fell_from else clears(before, now)
        if is_clear and not lacks_a_pass:
            return Ruling.NOISE

        batch = max(now.trials // _BATCH_SHARE, 1)
        can_go_on = room > 0 and not self._is_futile(before, now, reruns)
        # While the trials speak against a fall, a few more passes clear the case for less than the control would.
        is_nearly_clear = can_go_on and self.evidence() <= 1 and now.trials <= 2 * before.trials
        if has_control and before.trials < now.trials and not is_nearly_clear:
            self.wanted_of_control = min(batch, now.trials - before.trials)
            return Ruling.OPEN
        if can_go_on:
            self.wanted = min(batch, room)
            return Ruling.OPEN
        if self.reruns.fell_from:
            return Ruling.NOISE if clears(before, now) else Ruling.REGRESSED
        is_cut_short = now.trials < MOST_TRIALS
        is_flaky = self.evidence() <= (1 if is_cut_short else FLAKY_UP_TO)
        is_in_doubt = lacks_a_pass or (is_cut_short and self.reruns.changed)
        return Ruling.NOISE if is_flaky and not is_in_doubt else Ruling.UNDECIDED

    def _is_worse(self, before: Counts, now: Counts) -> bool:
        """On a bad night, a fall needs the proof that it would in a larger suite."""
        cases = self._rules.cases if now.trials < MOST_TRIALS else self._rules.cases_at_the_cap
        return is_worse(before, now, round(max(cases, 1) * self._strictness))

    def _is_futile(self, before: Counts, now: Counts, reruns: Counts) -> bool:
        """Whether the old trials are too few to prove even the lowest pass rate that the new ones leave likely.

        A changed case goes on, since it is red until it is cleared.
        """
        lowest = Counts(int(wilson(now.passes, now.trials)[0] * MOST_TRIALS), MOST_TRIALS)
        may_stop = reruns.trials > 1 and not (self.reruns.changed or self.reruns.fell_from)
        return may_stop and not self._is_worse(before, lowest)


def control_counts(trials: Sequence[Trial]) -> Counts:
    """Count the control's trials. A crash is left out, as the copy may be at fault, and must not excuse a fall."""
    return tally([trial for trial in trials if trial.status in JUDGED])
