import math

import pytest

from aes.gate.stats import Pairs, interval, verdict_of


def capital(pairs, difference):
    return (
        sum(
            (1 + bet * (1 - difference)) ** pairs.wins
            * (1 - bet * (1 + difference)) ** pairs.losses
            * (1 - bet * difference) ** pairs.ties
            for bet in (-0.5, -0.25, -0.1, 0.1, 0.25, 0.5)
        )
        / 6
    )


@pytest.mark.parametrize("variants", [1, 3])
def test_an_interval_ends_where_the_bets_have_paid_twenty_times_for_each_variant(variants):
    pairs = Pairs(wins=7, losses=19, ties=174)
    low, high = interval(pairs, variants)
    assert low < pairs.difference < high
    assert [capital(pairs, low), capital(pairs, high)] == pytest.approx([20 * variants] * 2, rel=1e-4)


@pytest.mark.parametrize(
    ("pairs", "verdict"),
    [
        (Pairs(), "undecided"),
        (Pairs(losses=3), "undecided"),
        (Pairs(ties=100), "undecided"),
        (Pairs(losses=12), "worse"),
        (Pairs(wins=12), "better"),
        (Pairs(ties=320), "same"),
        (Pairs(losses=40, ties=9960), "worse"),
    ],
)
def test_a_verdict_needs_evidence(pairs, verdict):
    assert verdict_of(pairs, 1) == verdict


def test_very_many_pairs_do_not_overflow():
    assert all(map(math.isfinite, interval(Pairs(wins=10**6, losses=10**6, ties=10**7), 1)))
