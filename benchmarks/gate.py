"""How often the gate cries wolf, and how often it catches a fall: a seeded simulation.

Only the agent is simulated, as a coin for each case. Pooling, the reruns and the decision are aes's own code.
Run it with: python -m benchmarks.gate [RUNS] [SEED]
"""

import functools
import math
import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from aes.core.result import CaseResult, Counts, Run, RunInfo, Source, Trial
from aes.core.verdict import Status
from aes.gate.baseline import from_run
from aes.gate.decision import decide
from aes.gate.evidence import MOST_TRIALS
from aes.gate.noise import RerunPlan, awaiting_reruns
from aes.history.pooling import Sample, pooled_baseline

MIXED = (0.99,) * 140 + (0.85,) * 40 + (0.5,) * 20
SMALL = MIXED[::10]
SPREAD = tuple((number + 0.5) / 200 for number in range(200))
STEADY = (0.985,) * 35
NOISY = tuple((number + 0.5) / 50 for number in range(50))
RELIABLE = 0.95
TRIALS = 3
COUNTS_BY_SCORE = {passes / TRIALS: Counts(passes, TRIALS) for passes in range(TRIALS + 1)}
INFO = RunInfo("run")
FAILED = Trial(Status.FAILED, Source.LIVE, failing=("check",))
PASSED = Trial(Status.PASSED, Source.LIVE)


@dataclass(frozen=True)
class Scenario:
    history: int = 0
    """Nights. With none, the run records a change to the agent, against a baseline of one recording."""
    rates: tuple[float, ...] = MIXED
    has_control: bool = True
    wobble: float = 0.0
    """The deviation of a shift in every case's log-odds, new each night."""
    fall_to: float | None = None
    """The new pass rate of one reliable case."""
    slipped: bool = False
    """That case had passed two trials of three."""
    drop: float = 0.0
    """What every case's pass rate loses, as a share of itself."""
    outage: int = 0
    """So many trials in a row fail, starting anywhere among the run's first trials."""


class Agent:
    """An agent during one run, with a pass rate for each case."""

    def __init__(self, rates, rng, outage=0):
        self.rates = rates
        self.trials = 0
        self._random = rng.random
        start = rng.randrange(len(rates) * TRIALS)
        self._outage = range(start, start + outage)

    def first_trials(self):
        return [result(number, self._passes(number, TRIALS)) for number in range(len(self.rates))]

    def rerun(self, sizes):
        return {key: trials(self._passes(int(key[1]), size), size) for key, size in sizes.items()}

    def _passes(self, number, size):
        passes = 0
        for _ in range(size):
            passes += self._random() < self.rates[number] and self.trials not in self._outage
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


def gated(agent, control, baseline, changed):
    """The decision on a run, with its reruns as `aes record` makes them. `control` is the old agent, or None."""
    results = [awaiting_reruns(case, baseline.cases[case.key], changed=changed) for case in agent.first_trials()]
    plan = RerunPlan(baseline, results, confirm=MOST_TRIALS)
    while round_ := plan.next_round():
        if control:
            plan.add(round_, agent.rerun(round_.trials), control.rerun(round_.control), {})
        else:
            plan.add(round_, agent.rerun(round_.trials), {}, dict.fromkeys(round_.control, "it is not in git"))
    return decide(Run(INFO, plan.results()), baseline)


def tonights_rates(scenario, rng):
    if not scenario.wobble:
        return list(scenario.rates)
    odds = math.exp(rng.gauss(0, scenario.wobble))
    return [rate * odds / (rate * odds + 1 - rate) for rate in scenario.rates]


def baseline_for(scenario, rng, victim):
    """The baseline of one recording, or what `--baseline history` gives after so many nights, with that as the first."""
    nights = [Agent(tonights_rates(scenario, rng), rng).first_trials() for _ in range(scenario.history or 1)]
    if scenario.slipped:
        nights[0][victim] = result(victim, TRIALS - 1)
    file = from_run(Run(INFO, nights[0]))
    if not scenario.history:
        return file
    samples = {
        cases[0].key: [Sample(night, case.counts, case.passed) for night, case in enumerate(cases)]
        for cases in zip(*nights, strict=True)
    }
    return pooled_baseline(file, dict.fromkeys(samples, "same"), samples)


def simulate(scenario, runs, seed=1):
    """Means over the runs: `red`, `caught` (the fallen case is a proven regression), `trials` and `extra` trials."""
    rng = random.Random(f"{seed} {scenario}")
    reliable = [number for number, rate in enumerate(scenario.rates) if rate > RELIABLE]
    totals = Counter()
    for run in range(runs):
        if run % (4 if scenario.history else 2) == 0:  # To build a baseline takes longer than a run does.
            victim = rng.choice(reliable)
            baseline = baseline_for(scenario, rng, victim)
        if not scenario.slipped:
            victim = rng.choice(reliable)
        old_rates = tonights_rates(scenario, rng)
        rates = [rate * (1 - scenario.drop) for rate in old_rates]
        if scenario.fall_to is not None:
            rates[victim] = scenario.fall_to
        agent, control = Agent(rates, rng, scenario.outage), Agent(old_rates, rng)
        gate = gated(agent, control if scenario.has_control else None, baseline, changed=not scenario.history)
        totals["red"] += gate.exit_code
        totals["caught"] += ("suite", str(victim)) in gate.fatal.difference(gate.diff.undecided)
        totals["trials"] += agent.trials + control.trials
    means = {figure: total / runs for figure, total in totals.items()}
    return means | {"extra": means["trials"] / (len(scenario.rates) * TRIALS) - 1}


class Row(NamedTuple):
    name: str
    scenario: Scenario
    figures: tuple[str, ...] = ("red",)
    share: float = 1.0
    """Of the runs. A rare event needs more of them, and a small suite can afford more."""


CHANGES = (
    Row("A harmless change", Scenario(), ("red", "extra"), share=2),
    Row("A harmless change, with no control", Scenario(has_control=False), share=0.2),
    Row("One case falls to 40%", Scenario(fall_to=0.4), ("caught",)),
    Row("One case falls to 50%", Scenario(fall_to=0.5), ("caught",)),
    Row("One case falls to 0", Scenario(fall_to=0.0), ("caught",), share=0.5),
    Row("One case falls to 0, from 2/3", Scenario(fall_to=0.0, slipped=True), ("caught",), share=0.5),
    Row("Every case loses a tenth of its passes", Scenario(drop=0.1), share=0.2),
)
SUITES = {"35 steady": STEADY, "200 mixed": MIXED, "50 noisy": NOISY}
NIGHTS = (
    Row("Nothing changed", Scenario(), ("red", "trials")),
    Row("The whole suite wobbles", Scenario(wobble=0.5)),
    Row("An outage of 30 trials", Scenario(outage=30), share=0.3),
    Row("Nothing changed, 20 cases", Scenario(rates=SMALL), share=4),
    Row("Nothing changed, rates spread evenly", Scenario(rates=SPREAD), share=0.5),
    Row("One case falls to 50%", Scenario(fall_to=0.5), ("caught",), share=0.5),
    Row("One case falls to 10%", Scenario(fall_to=0.1), ("caught",), share=0.5),
    Row("Every case loses a tenth of its passes", Scenario(drop=0.1), share=0.2),
)
HISTORIES = {"1 night of history": 1, "5 nights": 5, "10 nights": 10}


def print_table(rows, field, columns, runs, seed):
    """Print a table in which each column gives that field of the scenario another value."""
    print("| | Runs | Figure | " + " | ".join(columns) + " |")
    print("|---" * (len(columns) + 3) + "|")
    for row in rows:
        number = round(runs * row.share)
        means = [simulate(replace(row.scenario, **{field: value}), number, seed) for value in columns.values()]
        for figure in row.figures:
            cells = " | ".join(f"{each[figure]:{'.0f' if figure == 'trials' else '.2%'}}" for each in means)
            print(f"| {row.name} | {number} | {figure} | {cells} |", flush=True)
    print()


def main(runs=1000, seed=2026):
    print_table(CHANGES, "rates", SUITES, runs, seed)
    print_table(NIGHTS, "history", HISTORIES, runs, seed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
