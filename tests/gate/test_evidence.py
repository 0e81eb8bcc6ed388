import pytest

from aes.core.result import Counts
from aes.gate.evidence import clears, evidence, proves


def by_the_definition(before, now, points=4000):
    """The same ratio as a plain sum, over evenly spaced rates that are weighted by the prior."""

    def chance(counts, rate):
        return rate**counts.passes * (1 - rate) ** counts.failures if rate > 0 else 0

    fell = steady = 0
    for rate in ((point + 0.5) / points for point in range(points)):
        weight = chance(before, rate) / (rate * (1 - rate)) ** 0.5
        steady += weight * chance(now, rate)
        fell += weight * sum(chance(now, rate - fall) for fall in (0.4, 0.55, 0.7, 0.85, 0.99)) / 5
    return fell / steady


@pytest.mark.parametrize("counts", [(2, 3, 0, 13), (14, 15, 6, 15), (40, 50, 38, 50), (5, 10, 1, 10)])
def test_evidence_is_the_ratio_of_the_two_chances(counts):
    before, now = Counts(*counts[:2]), Counts(*counts[2:])
    assert evidence(before, now) == pytest.approx(by_the_definition(before, now), rel=0.05)


def test_a_larger_suite_needs_more_proof():
    assert proves(Counts(10, 10), Counts(0, 10), cases=20)
    assert not proves(Counts(10, 10), Counts(0, 10), cases=100_000)


def test_three_old_trials_neither_prove_nor_clear_a_fall_to_40_percent():
    assert not proves(Counts(3, 3), Counts(40, 100), cases=35)
    assert not clears(Counts(3, 3), Counts(40, 100))


def test_thousands_of_trials_do_not_overflow():
    assert proves(Counts(5000, 5000), Counts(0, 5000), cases=1)
    assert clears(Counts(0, 5000), Counts(5000, 5000))
