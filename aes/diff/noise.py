"""The rules that tell a fall in a case's pass rate from noise."""

from aes.data.result import Counts
from aes.diff.stats import coin_tail, fisher_fall

ALPHA = 0.05
"""For all the cases of a suite together."""
SUITE_ALPHA = 0.01
ENOUGH_PASSES = 4
"""Confirmation stops once this many of its trials have passed."""
_FALL = 0.5 - 1e-9
_WAS_RELIABLE = 0.8 - 1e-9
_COLLAPSE_TAIL = 0.002


def fell(old: Counts, new: Counts) -> bool:
    """Whether the fall is large enough to be worth confirmation trials."""
    return bool(old.trials and new.trials) and old.rate - new.rate >= _FALL


def next_batch(so_far: Counts, left: int) -> int:
    """How many confirmation trials to run now: as many as could all be needed, so that none is wasted."""
    return max(min(left, ENOUGH_PASSES - so_far.passes), 0)


def was_reliable(old: Counts) -> bool:
    return old.rate >= _WAS_RELIABLE


def collapsed(old: Counts, new: Counts) -> bool:
    """At most one pass now. Where re-recording has added trials, as few as that would be in 13."""
    few = new.passes <= 1 or coin_tail(new.passes, new.trials) <= _COLLAPSE_TAIL
    return was_reliable(old) and few and fell(old, new)


def moved(old: Counts, new: Counts, cases: int) -> bool:
    """Whether one case, seen alone, is worse beyond noise. With passes and failures swapped: better."""
    return collapsed(old, new) or fisher_fall(old, new) <= ALPHA / max(cases, 1)


def failures(counts: Counts) -> Counts:
    return Counts(counts.trials - counts.passes, counts.trials)
