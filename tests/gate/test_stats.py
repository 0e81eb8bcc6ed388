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


@given(COUNTS)
def test_wilson_agrees_with_scipy(scipy, counts):
    interval = scipy.binomtest(counts.passes, counts.trials).proportion_ci(method="wilson")
    assert stats.wilson(counts.passes, counts.trials) == pytest.approx(tuple(interval), abs=1e-9)


def test_a_run_gives_tau_benchs_published_figures(project):
    rewards = defaultdict(list)
    for row in csv.DictReader(public_data("data/passk/tau-bench--gpt-4o--airline.csv").read_text().splitlines()):
        rewards[row["task_id"]].append(float(row["reward"]))
    project.agent(f"REWARDS = {dict(rewards)}\nasync def run(task): return REWARDS[task].pop() == 1")
    project.cases(*({"input": task, "expect": {"equals": "true"}} for task in rewards))
    found = project.live("--trials", 4).json["summary"]["pass_hat_k"]
    (source,) = json.loads(public_data("data/passk/published.json").read_text()).values()
    assert {f"pass^{k}": round(value, 3) for k, value in found.items()} == source["published"]
