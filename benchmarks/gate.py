"""How often the gate cries wolf, and how often it catches a fall: a seeded simulation.

Only the agent is simulated, as a coin for each case. Confirmation, the history and its pooling, and the
decision are aes's own code. Run it with: python -m benchmarks.gate [NIGHTS]
"""

import random
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from aes.data.result import CaseResult, Counts, Run, RunInfo, Source, Trial
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import from_run
from aes.diff.gate import decide
from aes.store.history import History
from aes.store.pool import Pool, pooled_baseline

RATES = [0.99] * 140 + [0.85] * 40 + [0.5] * 20
TRIALS, CONFIRM, HISTORY_NIGHTS = 3, 10, 5
FALLS = (0.0, 0.1, 0.5)
NIGHTS_PER_HISTORY = 4
OUTCOMES = (Trial(Status.FAILED, Source.LIVE, failing=("check",)), Trial(Status.PASSED, Source.LIVE))


def sample(rng, number, rate, baseline):
    trials = tuple(OUTCOMES[rng.random() < rate] for _ in range(TRIALS))
    status = Status.PASSED if all(trial.status is Status.PASSED for trial in trials) else Status.FAILED
    case = CaseResult("suite", str(number), status, trials=trials, fingerprint="same", position=number)
    if baseline is None:
        return case
    extra = Counts()
    if noise.fell(baseline.cases[case.key].counts, case.counts):
        while batch := noise.next_batch(extra, CONFIRM - extra.trials):
            extra += Counts(sum(rng.random() < rate for _ in range(batch)), batch)
    return replace(case, confirmation=extra)


def night(rng, baseline=None):
    info = RunInfo(f"{rng.random()}", started="2026-01-01T00:00:00+00:00")
    return Run(info, [sample(rng, number, rate, baseline) for number, rate in enumerate(RATES)])


def committed(rng):
    return from_run(night(rng))


def with_history(rng):
    with tempfile.TemporaryDirectory() as folder:
        history, runs = History(Path(folder) / "history.sqlite"), [night(rng) for _ in range(HISTORY_NIGHTS)]
        for run in runs:
            history.save(run)
        return pooled_baseline(Pool(history), from_run(runs[0]), None)


def simulate(make_baseline, nights, seed=1):
    """The share of harmless nights that are red, of falls that are named, and of trials that are extra."""
    rng, red, extra, caught = random.Random(seed), 0, 0, dict.fromkeys(FALLS, 0)
    for number in range(nights):
        if number % NIGHTS_PER_HISTORY == 0:
            baseline = make_baseline(rng)
        run = night(rng, baseline)
        red += decide(run, baseline).exit_code
        extra += sum(case.confirmation.trials for case in run)
        for rate in FALLS:
            cases = list(run)
            victim = rng.randrange(RATES.count(0.99))
            cases[victim] = sample(rng, victim, rate, baseline)
            caught[rate] += cases[victim].key in decide(Run(run.info, cases), baseline).fatal
    return red / nights, {rate: hits / nights for rate, hits in caught.items()}, extra / (nights * len(RATES) * TRIALS)


def main(nights=2000):
    print(f"{len(RATES)} cases, {TRIALS} trials, {nights} nights\n")
    print(
        "| Baseline | Falsely red | " + " | ".join(f"Fall to {rate:.0%} caught" for rate in FALLS) + " | Extra trials |"
    )
    print("|---" * (len(FALLS) + 3) + "|")
    for name, make in (("committed, 3 trials", committed), (f"{HISTORY_NIGHTS} nights of history", with_history)):
        red, caught, extra = simulate(make, nights)
        print(
            f"| {name} | {red:.1%} | " + " | ".join(f"{share:.1%}" for share in caught.values()) + f" | {extra:.1%} |"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
