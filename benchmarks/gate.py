"""How often the gate cries wolf, and how often it catches a fall: a seeded simulation.

Only the agent is simulated, as a coin for each case. Pooling, the reruns and the decision are aes's own code.
Run it with: python -m benchmarks.gate [NIGHTS] [SEED]
"""

import functools
import math
import random
import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Run, RunInfo, Source, Trial, tally
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import from_run
from aes.gate.decision import decide
from aes.gate.noise import RerunPlan, awaiting_reruns
from aes.history.pooling import Sample, pooled_baseline
from benchmarks import compare

USUAL = (0.99,) * 140 + (0.85,) * 40 + (0.5,) * 20
SMALL = USUAL[::10]
SPREAD = tuple((number + 0.5) / 200 for number in range(200))
TRIALS = 3
COUNTS_BY_SCORE = {passes / TRIALS: Counts(passes, TRIALS) for passes in range(TRIALS + 1)}
NIGHTS_PER_HISTORY = 4
INFO = RunInfo("night")
FAILED = Trial(Status.FAILED, Source.LIVE, failing=("check",))
PASSED = Trial(Status.PASSED, Source.LIVE)


@dataclass(frozen=True)
class Scenario:
    history: int
    """Nights."""
    rates: tuple[float, ...] = USUAL
    wobble: float = 0.0
    """The deviation of a shift in every case's log-odds, new each night."""
    fall_to: float | None = None
    """Tonight's pass rate of one 99% case."""
    drop: float = 0.0
    """What every case's pass rate loses tonight, as a share of itself."""
    outage: int = 0
    """So many trials in a row fail tonight, starting anywhere among the night's first trials."""


class Agent:
    """One night of an agent. Each case has its own coin, so that two rules meet the same luck."""

    def __init__(self, rates, seed, outage=0):
        self.rates = rates
        self.trials = 0
        self._first = random.Random(seed)
        self._coin = functools.cache(lambda number: random.Random(seed + number + 1))
        start = self._first.randrange(len(rates) * TRIALS)
        self._outage = range(start, start + outage)

    def first_trials(self):
        return [result(number, self._passes(number, TRIALS, self._first)) for number in range(len(self.rates))]

    def rerun(self, key, size):
        number = int(key[1])
        return trials(self._passes(number, size, self._coin(number)), size)

    def _passes(self, number, size, coin):
        passes = 0
        for _ in range(size):
            passes += coin.random() < self.rates[number] and self.trials not in self._outage
            self.trials += 1
        return passes


def trials(passes, size):
    return (PASSED,) * passes + (FAILED,) * (size - passes)


class TalliedResult(CaseResult, frozen=True):
    """Tallying the same three trials over and over would take a quarter of the simulation's time."""

    @property
    def counts(self):
        return COUNTS_BY_SCORE[self.score]


@functools.cache
def result(number, passes):
    status = Status.PASSED if passes == TRIALS else Status.FAILED
    return TalliedResult(
        "suite",
        str(number),
        status,
        passes / TRIALS,
        trials=trials(passes, TRIALS),
        fingerprint="same",
        position=number,
    )


def with_reruns(agent, baseline):
    """A night as `aes run --live` runs it."""
    results = [awaiting_reruns(case, baseline.cases[case.key]) for case in agent.first_trials()]
    plan = RerunPlan(baseline, results, confirm=None)
    while round_ := plan.next_round():
        plan.add(round_, {key: agent.rerun(key, size) for key, size in round_.trials.items()})
    return plan.results()


def with_ten_trials(agent, baseline):
    """A night under the ten-trial rule alone, with no watched case and no second run of the suite."""
    results = []
    for case in agent.first_trials():
        reruns = Counts()
        if noise.fell(baseline.cases[case.key].counts, case.counts):
            while size := min(noise.batch_after_fall(reruns), noise.FEW_RERUNS - reruns.trials):
                reruns += tally(agent.rerun(case.key, size))
        results.append(replace(case, confirmation=reruns))
    return results


def tonights_rates(scenario, rng):
    if not scenario.wobble:
        return list(scenario.rates)
    odds = math.exp(rng.gauss(0, scenario.wobble))
    return [rate * odds / (rate * odds + 1 - rate) for rate in scenario.rates]


def history(scenario, rng):
    """What `--baseline history` gives after so many nights, the first of which is the committed baseline."""
    nights = [Agent(tonights_rates(scenario, rng), rng.getrandbits(48)).first_trials() for _ in range(scenario.history)]
    samples = {
        cases[0].key: [Sample(night, case.counts, case.passed) for night, case in enumerate(cases)]
        for cases in zip(*nights, strict=True)
    }
    return pooled_baseline(from_run(Run(INFO, nights[0])), dict.fromkeys(samples, "same"), samples)


def simulate(scenario, nights, seed=1, rules=(with_reruns,)):
    """For each rule, means over the nights: `red`, `caught` (the fallen case is named), `undecided` and `trials`."""
    rng = random.Random(f"{seed} {scenario}")
    tallies = [Counter() for _ in rules]
    for night in range(nights):
        if night % NIGHTS_PER_HISTORY == 0:
            baseline = history(scenario, rng)
        rates = [rate * (1 - scenario.drop) for rate in tonights_rates(scenario, rng)]
        victim = None
        if scenario.fall_to is not None:
            victim = rng.randrange(scenario.rates.count(0.99))
            rates[victim] = scenario.fall_to
        luck = rng.getrandbits(48)
        for rule, totals in zip(rules, tallies, strict=True):
            agent = Agent(rates, luck, scenario.outage)
            gate = decide(Run(INFO, rule(agent, baseline)), baseline)
            totals["red"] += gate.exit_code
            totals["caught"] += ("suite", str(victim)) in gate.fatal
            totals["undecided"] += bool(gate.diff.undecided)
            totals["trials"] += agent.trials
    return [{figure: total / nights for figure, total in totals.items()} for totals in tallies]


class Row(NamedTuple):
    name: str
    differences: dict
    figures: tuple[str, ...] = ("red",)
    histories: tuple[int, ...] = (1, 5, 10)
    share: float = 1.0
    """Of the nights. A rare event needs more of them, and a small suite can afford more."""


ROWS = (
    Row("Nothing changed", {}, ("red", "undecided", "trials")),
    Row("The whole suite wobbles", {"wobble": 0.5}, share=0.75),
    Row("One case falls to 50%", {"fall_to": 0.5}, ("caught",), (5, 10), share=0.5),
    Row("One case falls to 10%", {"fall_to": 0.1}, ("caught",), (1, 5), share=0.75),
    Row("An outage of 30 trials", {"outage": 30}, histories=(5,)),
    Row("Every case loses a tenth of its passes", {"drop": 0.1}, share=0.1),
    Row("Nothing changed, 20 cases", {"rates": SMALL}, share=4),
    Row("Nothing changed, rates spread evenly", {"rates": SPREAD}, share=0.5),
)


def main(nights=2000, seed=2026):
    print("| Night | History | Nights | Figure | The gate | The ten-trial rule alone |")
    print("|---" * 6 + "|")
    for row in ROWS:
        number = round(nights * row.share)
        for length in row.histories:
            scenario = Scenario(length, **row.differences)
            gate, ten_trials = simulate(scenario, number, seed, (with_reruns, with_ten_trials))
            for figure in row.figures:
                style = ".0f" if figure == "trials" else ".2%"
                cells = f"{gate[figure]:{style}} | {ten_trials[figure]:{style}}"
                print(f"| {row.name} | {length} | {number} | {figure} | {cells} |", flush=True)
    print()
    compare.print_rows(USUAL, SMALL, nights, seed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
