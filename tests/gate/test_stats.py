import csv
import json
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aes.core.result import Counts
from aes.gate import stats
from tests.project import public_data

COUNTS = st.integers(1, 40).flatmap(lambda n: st.integers(0, n).map(lambda c: Counts(c, n)))


@pytest.fixture(scope="module")
def scipy():
    import scipy.stats

    return scipy.stats


@given(COUNTS, COUNTS)
def test_fisher_agrees_with_scipy(scipy, old, new):
    table = [[new.passes, new.trials - new.passes], [old.passes, old.trials - old.passes]]
    assert stats.fisher_fall(old, new) == pytest.approx(scipy.fisher_exact(table, alternative="less").pvalue)


@given(COUNTS)
def test_mcnemar_and_wilson_agree_with_scipy(scipy, counts):
    differences = [1] * counts.passes + [-1] * (counts.trials - counts.passes) + [0, 0]
    assert stats.sign_flip(differences) == pytest.approx(
        scipy.binomtest(counts.passes, counts.trials, alternative="less").pvalue
    )
    interval = scipy.binomtest(counts.passes, counts.trials).proportion_ci(method="wilson")
    assert stats.wilson(counts.passes, counts.trials) == pytest.approx(tuple(interval), abs=1e-9)


@given(st.lists(st.integers(-6, 6), min_size=2, max_size=8))
def test_sign_flip_agrees_with_scipy(scipy, sixths):
    def total(values, axis):
        return values.sum(axis)

    exact = scipy.permutation_test((sixths,), total, permutation_type="samples", alternative="less", vectorized=True)
    assert stats.sign_flip([value / 6 for value in sixths]) == pytest.approx(exact.pvalue)


def test_holm_steps_down_and_stops():
    assert stats.holm([0.04, 0.01, 0.016, 0.03], 0.05) == 0.016
    assert stats.holm([0.02, 1, 1, 1], 0.05) == -1


def test_a_run_gives_tau_benchs_published_figures(project):
    rewards = defaultdict(list)
    for row in csv.DictReader(public_data("data/passk/tau-bench--gpt-4o--airline.csv").read_text().splitlines()):
        rewards[row["task_id"]].append(float(row["reward"]))
    project.agent(f"REWARDS = {dict(rewards)}\nasync def run(task): return REWARDS[task].pop() == 1")
    project.cases(*({"input": task, "expect": {"equals": "true"}} for task in rewards))
    found = project.live("--trials", 4).json["summary"]["pass_hat_k"]
    (source,) = json.loads(public_data("data/passk/published.json").read_text()).values()
    assert {f"pass^{k}": round(value, 3) for k, value in found.items()} == source["published"]
