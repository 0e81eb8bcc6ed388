"""Estimators, and the interval by which `aes compare` judges a variant."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum
from statistics import NormalDist, fmean, stdev

from msgspec import Struct

from aes.core.result import Counts
from aes.gate.evidence import proof

Interval = tuple[float, float]
"""The lower end and the upper."""

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(counts: Counts, k: int) -> float:
    """The chance that at least one of k trials passes (Chen et al. 2021, arXiv:2107.03374)."""
    return 1 - math.comb(counts.failures, k) / math.comb(counts.trials, k)


def pass_hat_k(counts: Counts, k: int) -> float:
    """The chance that all of k trials pass (Yao et al. 2024, arXiv:2406.12045)."""
    return math.comb(counts.passes, k) / math.comb(counts.trials, k)


def wilson(passes: float, trials: int) -> Interval:
    """Wilson's 95% interval for a rate, of at least one trial."""
    added = _Z**2
    variance = max(passes * (trials - passes), 0) / trials
    centre = (passes + added / 2) / (trials + added)
    spread = _Z * math.sqrt(variance + added / 4) / (trials + added)
    return max(centre - spread, 0.0), min(centre + spread, 1.0)


def difference_interval(differences: Sequence[float]) -> Interval | None:
    """A 95% normal interval for the mean of these differences of rates. None for fewer than two."""
    if len(differences) < 2:
        return None
    mean = fmean(differences)
    spread = _Z * stdev(differences) / math.sqrt(len(differences))
    return max(mean - spread, -1.0), min(mean + spread, 1.0)


# Whether a variant passes more or less often than the project as it is. The interval is a betting interval
# (Waudby-Smith and Ramdas, arXiv:2010.09686). It stays valid however often it is looked at, so a comparison may stop
# as soon as it is clear.

MOST_ROUNDS = 10
MARGIN = 0.03
"""Pass rates that are surely nearer than this are the same."""

_ODDS = 20
"""A difference is ruled out once betting against it has multiplied the stake by this: 1/20 is the 5% risk."""
_BETS = (-0.5, -0.25, -0.1, 0.1, 0.25, 0.5)
_HALVINGS = 30


class VariantVerdict(StrEnum):
    """How a variant does against `current`."""

    BETTER = "better"
    WORSE = "worse"
    SAME = "same"
    UNDECIDED = "undecided"


class Pairs(Struct, frozen=True):
    """Trials of one case under a variant and under `current`. In a win, only the variant's passed."""

    wins: int = 0
    losses: int = 0
    ties: int = 0

    @property
    def total(self) -> int:
        return self.wins + self.losses + self.ties

    @property
    def difference(self) -> float | None:
        """The variant's pass rate less that of `current`. None with no pairs."""
        return (self.wins - self.losses) / self.total if self.total else None


def interval(pairs: Pairs, variants: int) -> Interval:
    """The differences that the pairs leave possible. The intervals of so many variants all hold with 95% confidence."""
    if pairs.difference is None:
        return -1.0, 1.0

    def edge(inside: float, outside: float) -> float:
        """Find one end by bisection. The capital is convex in the difference, and at most 1 at the observed one."""
        if inside == outside:  # At 1 or -1 a bet loses its whole stake, which has no logarithm.
            return outside
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            if _rules_out(pairs, middle, variants):
                outside = middle
            else:
                inside = middle
        return outside

    return edge(pairs.difference, -1.0), edge(pairs.difference, 1.0)


def verdict_of(pairs: Pairs, variants: int, falls: Collection[float] = ()) -> VariantVerdict:
    """Return how the variant does. Any verdict but `UNDECIDED` is clear, and needs no further round.

    `falls` has each case's `evidence` of a fall. One that is proven makes the variant worse, whatever the others gain.
    """
    strongest = max(falls, default=0)
    if strongest >= proof(len(falls) * variants):
        return VariantVerdict.WORSE
    seen = pairs.difference or 0.0
    if _rules_out(pairs, 0, variants):
        return VariantVerdict.BETTER if seen > 0 else VariantVerdict.WORSE
    is_within_margin = abs(seen) < MARGIN and all(_rules_out(pairs, edge, variants) for edge in (-MARGIN, MARGIN))
    return VariantVerdict.SAME if is_within_margin and strongest <= len(falls) else VariantVerdict.UNDECIDED


def _rules_out(pairs: Pairs, difference: float, variants: int) -> bool:
    """Whether the betting test rules out this difference, that is, its capital has grown past the threshold."""
    logs = [
        pairs.wins * math.log1p(bet * (1 - difference))
        + pairs.losses * math.log1p(-bet * (1 + difference))
        + pairs.ties * math.log1p(-bet * difference)
        for bet in _BETS
    ]
    largest = max(logs)
    log_capital = largest + math.log(fmean(math.exp(log - largest) for log in logs))
    return log_capital >= math.log(_ODDS * variants)
