"""The one test of whether a case passes less often than it did. docs/statistics.md has a worked example.

It is a Bayes factor, so it may be looked at after every trial: a caller adds trials until `proves` or `clears` holds.
To ask whether a case rose, swap the two counts.
"""

import functools
import math
import operator

from aes.core.result import Counts

MOST_TRIALS = 100
"""No side is given more trials than this."""
FLAKY_UP_TO = 3.0
"""At `MOST_TRIALS`, more evidence than this leaves a case undecided."""

_PROOF_PER_CASE = 50
_CLEARED_UP_TO = 0.2
_FALLS = (0.4, 0.55, 0.7, 0.85, 0.99)
_POINTS = 200
_RATES = tuple(math.sin(math.pi / 2 * (point + 0.5) / _POINTS) ** 2 for point in range(_POINTS))
"""Equally likely pass rates: the quantiles of Beta(1/2, 1/2), which is Jeffreys's prior."""
_LARGEST_LOG = 700.0


@functools.lru_cache(maxsize=1 << 16)
def evidence(before: Counts, now: Counts) -> float:
    """Return how much likelier these counts are if the pass rate fell by 40 points or more than if it is unchanged."""
    if_fallen = sum(map(operator.mul, _likelihoods(before, (0.0,)), _likelihoods(now, _FALLS))) / _POINTS
    if not if_fallen:
        return 0.0
    both = before + now
    log_if_steady = math.lgamma(both.passes + 0.5) + math.lgamma(both.failures + 0.5) - math.lgamma(both.trials + 1)
    scale = _log_likelihood(before, before.rate) + _log_likelihood(now, now.rate)
    return math.exp(min(math.log(if_fallen * math.pi) + scale - log_if_steady, _LARGEST_LOG))


def proof(cases: int) -> float:
    """Return the evidence that proves a fall of one case, among so many that are tested."""
    return _PROOF_PER_CASE * max(cases, 1)


def proves(before: Counts, now: Counts, cases: int) -> bool:
    """Whether the counts prove a fall of one case, among so many that are tested."""
    return evidence(before, now) >= proof(cases)


def clears(before: Counts, now: Counts) -> bool:
    """Whether the counts speak against a fall, so that more trials would be wasted."""
    return evidence(before, now) <= _CLEARED_UP_TO


@functools.lru_cache(maxsize=1 << 12)
def _likelihoods(counts: Counts, falls: tuple[float, ...]) -> list[float]:
    """Return the chance of the counts at each of `_RATES`, less one of `falls`, as a share of their greatest chance."""
    peak = _log_likelihood(counts, counts.rate)
    return [
        sum(math.exp(_log_likelihood(counts, rate - fall) - peak) for fall in falls if fall < rate) / len(falls)
        for rate in _RATES
    ]


def _log_likelihood(counts: Counts, rate: float) -> float:
    of_passes = counts.passes * math.log(rate) if counts.passes else 0.0
    return of_passes + (counts.failures * math.log1p(-rate) if counts.failures else 0.0)
