"""Whether a suite as a whole has dropped: many small falls, none of which would prove anything alone."""

import math
from collections.abc import Iterable, Mapping, Sequence

from aes.core.result import CaseResult, Counts, Key

ALPHA = 0.01
"""For the sign-flip test, which judges trials that could not have been rerun."""
_SUSPECT = 2.0
"""The score at which the suite is run again, and at which its second run is red."""
_CERTAIN = 2.6
"""The score that is red with no second run, as when shards fell too little for any of them to see it."""
_FEWEST_FALLS = 7
"""Fewer cases than this are no drop of the suite. Each has its own test."""

_USUAL_WOBBLE = 0.6
_USUAL_WOBBLE_NIGHTS = 0.5
"""What is assumed of a suite before its history shows how steady it is, and how many nights that counts for."""
_DOUBT = 3.0
"""A few nights understate a wobble as often as not, so the variance that they show is taken so many times."""
_MOST_WOBBLE = 1.0
_MOST_WOBBLE_IN_RATE = 0.04
"""The same bound on the suite's pass rate. Without it, one night of history would excuse a drop of ten points."""

BeforeAndNow = tuple[Counts, Counts]


def latest_counts(case: CaseResult) -> Counts:
    """The case's part in the suite's second run, or in its first where there was no other."""
    if case.reruns and case.reruns.second:
        return case.reruns.second
    return case.counts


def has_dropped(samples: Sequence[BeforeAndNow], wobble: float) -> bool:
    """Whether these trials are enough to run the suite again, or, if they are its second run, to make it red."""
    return _score(samples, wobble) >= _SUSPECT


def has_surely_dropped(samples: Sequence[BeforeAndNow], wobble: float) -> bool:
    return _score(samples, wobble) >= _CERTAIN


def slump(samples: Sequence[BeforeAndNow], wobble: float) -> float:
    """How far the whole suite is down tonight, in log-odds, as far as wobble can explain it.

    One standard error is taken off, so that chance and a single broken case make no slump.
    """
    if not wobble or _falls(samples) < _FEWEST_FALLS:
        return 0.0
    missing, variance = _shortfall(samples)
    return min(max(missing - math.sqrt(variance), 0) / variance, _SUSPECT * wobble)


def _falls(samples: Sequence[BeforeAndNow]) -> int:
    return sum(now.rate < before.rate for before, now in samples)


def _score(samples: Sequence[BeforeAndNow], wobble: float) -> float:
    """The passes that are missing, in standard deviations (Mantel and Haenszel 1959), with room for wobble."""
    if _falls(samples) < _FEWEST_FALLS:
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
    """How far a new night may stray from the mean of these with nothing changed, as a deviation in log-odds.

    A provider has good nights and bad ones, on which all cases move together. Each night is set against the
    others, and what chance does not explain of the gap is wobble.
    """
    if not nights:
        return 0.0
    totals: dict[Key, Counts] = {}
    for night in nights:
        for key, counts in night.items():
            totals[key] = totals.get(key, Counts()) + counts
    unexplained = 0.0
    scale = 0.0
    for night in nights:
        missing, variance = _shortfall((_without(totals[key], counts), counts) for key, counts in night.items())
        unexplained += missing**2 - variance
        scale += variance**2
    others = len(nights) - 1
    seen = max(unexplained, 0) / scale * others / len(nights) if scale else 0.0
    squared = (_USUAL_WOBBLE_NIGHTS * _USUAL_WOBBLE**2 + others * _DOUBT * seen) / (_USUAL_WOBBLE_NIGHTS + others)
    return min(math.sqrt(squared), _MOST_WOBBLE) * math.sqrt(1 + 1 / len(nights))


def _without(whole: Counts, part: Counts) -> Counts:
    return Counts(whole.passes - part.passes, whole.trials - part.trials)
