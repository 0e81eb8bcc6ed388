"""How well `aes blame` and `aes mutate --prompt` find planted causes: a seeded simulation.

The searches are aes's own. The model is scripted: a coin whose bias depends on the changes that a trial has.
A search sees only whether each trial passed. Run it with: python -m benchmarks.blame [RUNS] [SEED]
"""

import asyncio
import random
import statistics
import sys
from collections import Counter

from aes.core.result import Counts
from aes.gate.culprits import find_culprits, find_needed

STEADY = 0.97
CHANGES = range(8)
LINES = range(40)
CASES = 35
TAKES = 3


class Model:
    """Passes at the rate `fallen` where all changes of any one cause are made, and otherwise at the rate `steady`."""

    def __init__(self, rng, causes, fallen, steady=STEADY):
        self.trials = 0
        self._passes = lambda made: rng.random() < (fallen if any(cause <= made for cause in causes) else steady)

    async def trial(self, made):
        self.trials += 1
        return Counts(int(self._passes(set(made))), 1)


async def blame(rng, sizes, fallen, steady=STEADY):
    """Plant causes of these sizes. Return whether just those were named, whether anything else was, and the trials."""
    chosen = rng.sample(CHANGES, sum(sizes))
    planted = set(chosen)
    model = Model(rng, [{chosen.pop() for _ in range(size)} for size in sizes], fallen, steady)
    found = await find_culprits(model.trial, list(CHANGES))
    named = {change for changes, _ in found.causes for change in changes}
    return named == planted, bool(named - planted), model.trials


async def coverage(rng, falls):
    """Six cases in seven need one line each. Return the share of lines rightly marked, and trials."""
    needs = [[{line}] if number % 7 else [] for number, line in enumerate(rng.sample(LINES, CASES))]
    models = [Model(rng, causes, rng.choice(falls)) for causes in needs]
    noticed, undecided = Counter(), set()
    for model in models:
        found = await find_needed(model.trial, list(LINES), Counts(TAKES, TAKES), noticed)
        undecided.update(line for line in found if found[line] is None)
    needed = {line for causes in needs for cause in causes for line in cause}
    right = sum(line in needed if noticed[line] else line not in needed | undecided for line in LINES)
    return right / len(LINES), sum(model.trials for model in models)


async def main(runs=1000, seed=0):
    rng = random.Random(seed)
    print("| Planted among 8 changes | Exactly named | A harmless line blamed | Median trials |\n|---|---|---|---|")
    for title, *planted in (
        ("One line, a fall to 0", [1], 0),
        ("One line, a fall to 40%", [1], 0.4),
        ("Two that harm only together", [2], 0),
        ("Two that each do", [1, 1], 0),
        ("Nothing", [], 0),
        ("Nothing, in a case that passes 60%", [], 0, 0.6),
    ):
        exact, wrong, trials = zip(*[await blame(rng, *planted) for _ in range(runs)], strict=True)
        print(f"| {title} | {sum(exact) / runs:.1%} | {sum(wrong) / runs:.1%} | {statistics.median(trials):g} |")
    print("\n| Without its line, a case passes | Lines rightly marked | Median trials |\n|---|---|---|")
    for title, falls in (("never", [0]), ("0, 10%, 20% or 40%", [0, 0.1, 0.2, 0.4]), ("40%", [0.4])):
        right, trials = zip(*[await coverage(rng, falls) for _ in range(max(runs // 20, 1))], strict=True)
        print(f"| {title} | {statistics.mean(right):.1%} | {statistics.median(trials):g} |")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
