"""Whether a variant passes more or less often than the project as it is.

The interval is a betting interval (Waudby-Smith and Ramdas, arXiv:2010.09686). It stays valid however often it is
looked at, so a comparison may stop as soon as it is clear.
"""

import math
from enum import StrEnum

from msgspec import Struct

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


def interval(pairs: Pairs, variants: int) -> tuple[float, float]:
    """The differences that the pairs leave possible. The intervals of so many variants all hold with 95% confidence."""
    if pairs.difference is None:
        return -1.0, 1.0

    def edge(inside: float, outside: float) -> float:
        """The capital is convex in the difference, and at most 1 at the one that was seen."""
        if inside == outside:
            return outside
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            if _rules_out(pairs, middle, variants):
                outside = middle
            else:
                inside = middle
        return outside

    return edge(pairs.difference, -1.0), edge(pairs.difference, 1.0)


def verdict_of(pairs: Pairs, variants: int) -> VariantVerdict:
    """Any verdict but `UNDECIDED` is clear, and needs no further round."""
    seen = pairs.difference or 0.0
    if _rules_out(pairs, 0, variants):
        return VariantVerdict.BETTER if seen > 0 else VariantVerdict.WORSE
    is_within_margin = abs(seen) < MARGIN and all(_rules_out(pairs, edge, variants) for edge in (-MARGIN, MARGIN))
    return VariantVerdict.SAME if is_within_margin else VariantVerdict.UNDECIDED


def _rules_out(pairs: Pairs, difference: float, variants: int) -> bool:
    return _log_capital(pairs, difference) >= math.log(_ODDS * variants)


def _log_capital(pairs: Pairs, difference: float) -> float:
    """What a stake of 1, spread over the bets, has become by betting that this is not the difference."""
    logs = [
        pairs.wins * math.log1p(bet * (1 - difference))
        + pairs.losses * math.log1p(-bet * (1 + difference))
        + pairs.ties * math.log1p(-bet * difference)
        for bet in _BETS
    ]
    largest = max(logs)
    return largest + math.log(math.fsum(math.exp(log - largest) for log in logs) / len(logs))
