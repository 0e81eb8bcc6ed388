"""Estimators and exact tests."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

from aes.core.result import Counts

_Z = NormalDist().inv_cdf(0.975)
_STEPS = 420
"""Differences of rates are counted in these parts of 1, which is exact for up to seven trials."""
_EXACT_UP_TO = 300


def pass_at_k(counts: Counts, k: int) -> float:
    """The chance that at least one of k trials passes (Chen et al. 2021, arXiv:2107.03374)."""
    return 1 - math.comb(counts.trials - counts.passes, k) / math.comb(counts.trials, k)


def pass_hat_k(counts: Counts, k: int) -> float:
    """The chance that all of k trials pass (Yao et al. 2024, arXiv:2406.12045)."""
    return math.comb(counts.passes, k) / math.comb(counts.trials, k)


def wilson(passes: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a rate."""
    if not trials:
        return 0.0, 1.0
    centre = (passes + _Z**2 / 2) / (trials + _Z**2)
    spread = _Z * math.sqrt(max(passes * (trials - passes), 0) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(centre - spread, 0.0), min(centre + spread, 1.0)


@functools.lru_cache(maxsize=4096)
def fisher_fall(old: Counts, new: Counts) -> float:
    """Fisher's exact test, one-sided: the chance of so few new passes if nothing had changed."""
    passes = old.passes + new.passes
    ways = sum(math.comb(new.trials, k) * math.comb(old.trials, passes - k) for k in range(new.passes + 1))
    return ways / math.comb(old.trials + new.trials, passes)


def coin_tail(heads: int, flips: int) -> float:
    """The chance of at most this many heads. On discordant pairs, it is McNemar's exact test."""
    ways = 1
    total = 1
    for k in range(heads):
        ways = ways * (flips - k) // (k + 1)
        total += ways
    return total / (1 << flips)


def log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def holm(p_values: Sequence[float], alpha: float, untested: int = 0) -> float:
    """The largest of the p-values that Holm's procedure rejects, or -1. `untested` more are yet to come."""
    largest = -1.0
    for rank, p in enumerate(sorted(p_values)):
        if p > alpha / (len(p_values) + untested - rank):
            break
        largest = p
    return largest


def sign_flip(differences: Sequence[float]) -> float:
    """The chance of a sum this low if each difference were as likely to have had the other sign."""
    steps = [step for difference in differences if (step := round(difference * _STEPS))]
    sizes = Counter(map(abs, steps))
    if len(sizes) <= 1:
        return coin_tail(sum(step > 0 for step in steps), len(steps))
    if len(steps) > _EXACT_UP_TO:
        return NormalDist().cdf(sum(steps) / math.sqrt(sum(step * step for step in steps)))
    # Counts the subsets whose sum is at most that of the rises, as the digits of one long number.
    unit = math.gcd(*sizes)
    width = len(steps) + 1
    rises = sum(step for step in steps if step > 0) // unit
    mask = (1 << width * (rises + 1)) - 1
    subsets = 1
    for step in steps:
        subsets = (subsets + (subsets << width * (abs(step) // unit))) & mask
    return subsets % ((1 << width) - 1) / (1 << len(steps))


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% normal interval for a mean. None for fewer than two values."""
    if len(values) < 2:
        return None
    mean = math.fsum(values) / len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    spread = _Z * math.sqrt(variance / len(values))
    return mean - spread, mean + spread
