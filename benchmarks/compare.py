"""How often `aes compare` names a false winner, and how often it finds a gap: a seeded simulation.

Each case is a coin, tossed once in a round for each side. The verdict and when to stop are aes's own code.
`benchmarks.gate` prints these rows too. Run them alone with: python -m benchmarks.compare [COMPARISONS] [SEED]
"""

import random
import statistics
import sys
from collections import Counter

from aes.gate.stats import MOST_ROUNDS, Pairs, VariantVerdict, verdict_of


def compare_once(rates, variant_rates, rng):
    """The verdict, and the trials that it took."""
    gains = Counter()
    for _ in range(MOST_ROUNDS):
        for rate, variant_rate in zip(rates, variant_rates, strict=True):
            gains[(rng.random() < variant_rate) - (rng.random() < rate)] += 1
        verdict = verdict_of(Pairs(wins=gains[1], losses=gains[-1], ties=gains[0]), variants=1)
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
    from benchmarks.gate import SMALL, USUAL

    print_rows(USUAL, SMALL, *map(int, sys.argv[1:]))
