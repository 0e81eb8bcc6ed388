"""How often `aes compare` names a false winner, and how often it finds a gap: a seeded simulation.

Each case is a coin, tossed once in a round for each side. The verdict and when to stop are aes's own code.
Run it with: python -m benchmarks.compare [COMPARISONS] [SEED]
"""

import functools
import random
import statistics
import sys
from collections import Counter

from aes.core.result import Counts
from aes.gate.evidence import evidence
from aes.gate.stats import MOST_ROUNDS, Pairs, VariantVerdict, verdict_of


@functools.cache
def fall(before, now, trials):
    return evidence(Counts(before, trials), Counts(now, trials))


def compare_once(rates, variant_rates, rng):
    """The verdict, and the trials that it took."""
    gains = Counter()
    old, new = [0] * len(rates), [0] * len(rates)
    for rounds in range(1, MOST_ROUNDS + 1):
        for case, (rate, variant_rate) in enumerate(zip(rates, variant_rates, strict=True)):
            old_passed, new_passed = rng.random() < rate, rng.random() < variant_rate
            old[case] += old_passed
            new[case] += new_passed
            gains[new_passed - old_passed] += 1
        falls = [fall(before, now, rounds) for before, now in zip(old, new, strict=True)]
        verdict = verdict_of(Pairs(wins=gains[1], losses=gains[-1], ties=gains[0]), 1, falls)
        if verdict is not VariantVerdict.UNDECIDED:
            break
    return verdict, 2 * gains.total()


def simulate(rates, gap, comparisons, seed=1):
    """The share of each verdict, and the mean of `trials`. Every case loses the same share of its passes."""
    rng = random.Random(f"{seed} {len(rates)} {gap}")
    kept = 1 - gap / statistics.fmean(rates)
    variant_rates = [rate * kept for rate in rates]
    totals = Counter()
    for _ in range(comparisons):
        verdict, trials = compare_once(rates, variant_rates, rng)
        totals[verdict] += 1
        totals["trials"] += trials
    return {figure: totals[figure] / comparisons for figure in (*VariantVerdict, "trials")}


def print_rows(usual, small, comparisons=2000, seed=2026):
    print("| The variant is | Cases | " + " | ".join(VariantVerdict) + " | Trials |")
    print("|---" * 7 + "|")
    for rates, gap in ((usual, 0), (usual, 0.05), (small, 0), (small, 0.05), (small, 0.2)):
        figures = simulate(rates, gap, comparisons, seed)
        name = f"{gap * 100:.0f} points worse" if gap else "equal"
        shares = " | ".join(f"{figures[verdict]:.1%}" for verdict in VariantVerdict)
        print(f"| {name} | {len(rates)} | {shares} | {figures['trials']:,.0f} |", flush=True)


if __name__ == "__main__":
    from benchmarks.gate import MIXED, SMALL

    print_rows(MIXED, SMALL, *map(int, sys.argv[1:]))
