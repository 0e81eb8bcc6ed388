"""The rules that tell a fall in one case's pass rate from noise. docs/statistics.md has a worked example.

A case that history shows to be reliable is watched: see `Watch`. Any other gets the ten-trial rule: a large fall
earns up to ten more trials, and is a regression if the case has `collapsed` or the fall is significant.
"""

import functools
import math
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts
from aes.gate.stats import coin_tail, fisher_fall, log_beta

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
_LAST_CALL = 4
_FAILED_RERUNS = 3
_SMALLEST_BATCH = 3


def evidence(case: CaseResult) -> Counts:
    """Every trial that speaks of the case as it is now: its own and its reruns."""
    reruns = case.confirmation or Counts()
    if case.reruns and case.reruns.first_trials_are_void:
        return reruns
    return case.counts + reruns


def fell(old: Counts, new: Counts) -> bool:
    """Whether the pass rate is down by a half or more."""
    return bool(old.trials and new.trials) and old.rate - new.rate >= _LARGE_FALL


def rose(old: Counts, new: Counts) -> bool:
    return fell(_failures(old), _failures(new))


def was_reliable(old: Counts) -> bool:
    return old.rate >= _WAS_RELIABLE


def collapsed(old: Counts, new: Counts) -> bool:
    """At most one pass now. Where re-recording has added trials, as few as that would be in 13."""
    few = new.passes <= 1 or coin_tail(new.passes, new.trials) <= _COLLAPSE_TAIL
    return was_reliable(old) and few and fell(old, new)


def collapsed_outright(old: Counts, new: Counts) -> bool:
    """At most one pass now. A watched case's many reruns must not make a short history seem surer than it is."""
    return new.passes <= 1 and collapsed(old, new)


def is_worse(old: Counts, new: Counts, cases: int) -> bool:
    """Whether one case of so many is worse beyond noise, whatever the others did."""
    return collapsed(old, new) or is_significant(old, new, cases)


def is_significant(old: Counts, new: Counts, cases: int, slump: float = 0.0) -> bool:
    return fisher_fall(old, new) <= alpha(slump) / max(cases, 1)


def alpha(slump: float) -> float:
    """The level of Fisher's test. It knows nothing of a night on which every case is down, so it is then stricter."""
    return _ALPHA * math.exp(-_STRICTER_IN_A_SLUMP * slump)


def is_fixed(old: Counts, case: CaseResult, cases: int) -> bool:
    """Whether a case that now passes is better beyond noise, and its reruns did about as well as its first trials."""
    now = evidence(case)
    held_up = now.rate >= _WAS_RELIABLE * case.counts.rate
    return held_up and is_worse(_failures(old), _failures(now), cases)


def batch_after_fall(reruns: Counts) -> int:
    """The ten-trial rule stops once four reruns have passed. This many could all be needed, so none is wasted."""
    return max(_ENOUGH_PASSES - reruns.passes, 0)


def batch_after_rise(reruns: Counts) -> int:
    return batch_after_fall(_failures(reruns))


def _failures(counts: Counts) -> Counts:
    return Counts(counts.trials - counts.passes, counts.trials)


def typical_rate(suite: Collection[Counts]) -> float:
    """What to expect of a case of this suite before seeing its own trials."""
    rates = [counts.rate for counts in suite if counts.trials]
    return (sum(rates) + 0.5) / (len(rates) + 1)


class Watch(Struct, frozen=True):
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
        """Some failures must be among the reruns: the first trials may all have met one bad moment.

        Ten reruns without a pass are proof enough, as they are for a case that is not watched.
        """
        if not now.passes and reruns.trials >= FEW_RERUNS:
            return True
        return self.log_odds(now) >= self.log_proof and reruns.trials - reruns.passes >= _FAILED_RERUNS

    def nearly_proves(self, now: Counts, reruns: Counts) -> bool:
        """After a full count of reruns, less proof will do: the alternative is to let the fall pass."""
        return reruns.trials >= MANY_RERUNS and self.log_odds(now) >= self.log_proof - math.log(_LAST_CALL)

    def in_a_slump(self, slump: float) -> "Watch":
        """On a night when every case's log-odds are down by so much, a fall must go that much deeper."""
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
def watch_for(old: Counts, typical: float, cases: int) -> Watch | None:
    """The test of a case with this history, in a suite of so many. None unless the history shows it to be reliable."""
    passes = old.passes + 2 * typical
    failures = old.trials - old.passes + 2 * (1 - typical)
    expected = passes / (passes + failures)
    if not old.trials or expected <= _WATCHED_ABOVE:
        return None
    watch = Watch(passes, failures, expected - 0.5, math.log(_PROOF_PER_CASE * max(cases, _FEWEST_CASES)))
    # Against a short history only a deep fall can be proven, and to look for a lesser one would waste the reruns.
    trials = MANY_RERUNS // 2
    for passed in range(math.ceil(watch.ceiling * trials), 0, -1):
        fallen = Counts(passed, trials)
        if watch.proves(fallen, fallen):
            return replace(watch, ceiling=min(watch.ceiling, fallen.rate))
    return None
