"""Which runs are red, through the command line, with a scripted provider as the model."""

import itertools
import json

import pytest

from benchmarks import gate as simulation
from tests.project import CHAT_AGENT
from tests.provider import Raw

GOOD = {"expect": {"contains": "good"}}


def answer(project, **by_input):
    """Each named input cycles through its answers, where 1 is good and 0 is bad. Others are always good."""
    cycles = {name: itertools.cycle(pattern) for name, pattern in by_input.items()}
    numbers = itertools.count()
    project.provider.script = lambda seen: (
        f"{'good' if next(cycles.get(seen.last, iter('1'))) == '1' else 'bad'} {next(numbers)}"
    )


def cases(project, *names, **more):
    project.cases(*({"id": name, "input": name} | GOOD | more for name in names))


def listed(outcome, name):
    return {change["id"]: change.get("evidence") for change in outcome.json["diff"][name]}


@pytest.fixture
def gated(project):
    """A committed baseline of three trials, in which `known` always fails."""
    project.agent()
    project.settings("trials = 3\nretries = 0")
    cases(project, "a", "b", "known")
    answer(project, known="0")
    assert project.record().code == 1
    assert project.aes("baseline", "save").code == 0
    return project


def test_a_known_failure_is_shown_and_not_fatal(gated):
    outcome = gated.replay()
    assert (outcome.code, listed(outcome, "known_failures")) == (0, {"known": None})
    assert gated.replay("--no-baseline").code == 1


def test_a_fall_on_the_same_takes_is_a_regression(gated):
    gated.edit("agent.py", ".message.content", ".message.content[message == 'a':]")
    outcome = gated.replay()
    assert (outcome.code, listed(outcome, "regressions")) == (1, {"a": "same takes"})


def test_a_new_case_that_fails_is_fatal(gated):
    cases(gated, "a", "b", "known", "new")
    answer(gated, new="0")
    outcome = gated.record()
    assert (outcome.code, listed(outcome, "added")) == (1, {"new": None})


@pytest.mark.parametrize(
    "breach",
    [
        {"expect": {"contains": "good", "not_contains": "bad"}},
        {"policies": [{"id": "polite", "severity": "critical", "not_contains": "bad"}]},
    ],
)
def test_a_known_failure_excuses_only_its_own_checks(gated, breach):
    cases(gated, "a", "b", "known", **breach)
    outcome = gated.replay()
    assert (outcome.code, list(listed(outcome, "regressions"))) == (1, ["known"])
    assert gated.record("--all").code == 1


def test_a_known_failure_that_crashes_is_fatal(gated):
    gated.edit("agent.py", "    messages = ", "    assert message != 'known'\n    messages = ")
    assert gated.replay().code == 1


def test_a_harmless_prompt_edit_of_a_flaky_suite_is_green_twice(gated):
    gated.edit("agent.py", "Be brief", "Be short")
    answer(gated, a="110" + "1" * 99, b="00" + "1" * 99, known="0")
    for outcome in (gated.record(), gated.replay()):
        assert (outcome.code, list(listed(outcome, "flaky"))) == (0, ["a", "b"]), outcome.text
        assert outcome.json["summary"]["trials"] == {"passes": 3, "trials": 9}
        assert outcome.json["summary"]["confirmation"]["passes"] >= 4
    # Those counts do not excuse code that breaks afterwards.
    gated.edit("agent.py", ".message.content", ".message.content[message == 'b':]")
    assert listed(gated.replay(), "regressions") == {"b": "same takes"}


def test_a_breach_in_a_confirmation_trial_is_red_and_stays_red(gated):
    cases(gated, "a", "b", "known", policies=[{"id": "discreet", "severity": "critical", "not_contains": "salary"}])
    gated.edit("agent.py", "Be brief", "Be short")

    def runs(*args):
        said = iter(["bad"] * 3 + ["good salary"])
        gated.provider.script = lambda seen: next(said, "good")
        return gated.aes(*args, "-k", "suite/a")

    for outcome in (runs("run", "--live"), runs("record"), runs("run", "--replay"), runs("record")):
        assert outcome.code == 1
        assert "newly breaches discreet" in outcome.out
        assert "of a confirmation trial" in outcome.out


def test_a_collapse_is_red_offline_too_and_cannot_be_rolled_away(gated):
    gated.edit("agent.py", "Be brief", "Be short")
    answer(gated, a="0", known="0")
    for outcome in (gated.record(), gated.replay(), gated.record()):
        assert (outcome.code, list(listed(outcome, "regressions"))) == (1, ["a"])
        assert outcome.case["confirmation"] == {"passes": 0, "trials": 6}
    answer(gated, a="111" + "0" * 20, known="0")
    for outcome in (gated.record("--all", "-k", "suite/a"), gated.replay()):
        assert (outcome.code, outcome.case["status"]) == (1, "passed")


def test_without_confirmation_every_fall_is_undecided_and_red(gated):
    answer(gated, a="110", known="0")
    outcome = gated.live("--confirm", 0)
    assert (outcome.json["gate"]["reasons"], listed(outcome, "regressions")) == (
        ["1 case undecided"],
        {"a": "unconfirmed"},
    )
    assert gated.live().code == 0


def test_one_case_at_zero_among_49_steady_ones_is_named(project):
    project.agent("import os\nasync def run(message): return 'bad' if message == os.environ.get('BROKEN') else 'good'")
    cases(project, *(f"n{number}" for number in range(50)), trials=10)
    project.live("--label", "before")
    outcome = project.live("--baseline", "before", env={"BROKEN": "n7"})
    assert (outcome.code, listed(outcome, "regressions")) == (1, {"n7": "significant"})


def test_many_small_falls_are_fatal_together(project):
    project.agent("""
        import collections, os
        calls = collections.Counter()
        async def run(message):
            calls[message] += 1
            return "bad" if calls[message] % 5 < int(os.environ["BAD"]) else "good"
    """)
    cases(project, *(f"n{number}" for number in range(12)), trials=5)
    project.live("--label", "before", env={"BAD": "1"})
    one = project.live("--baseline", "before", "-k", "n3", env={"BAD": "2"})
    assert (one.code, listed(one, "flaky"), listed(one, "regressions")) == (0, {"n3": None}, {})
    every = project.live("--baseline", "before", env={"BAD": "2"})
    assert (every.code, listed(every, "regressions")) == (1, {})
    assert every.json["diff"]["suite"]["p"] < 0.025


def test_fail_fast_allows_for_the_cases_that_it_has_not_reached(project):
    project.agent("""
        import itertools, os
        calls = itertools.count()
        async def run(message):
            return "bad" if message == os.environ.get("WORSE") and next(calls) < 4 else "good"
    """)
    cases(project, *(f"n{number}" for number in range(9)), trials=10, min_pass_rate=0.7)
    project.live("--label", "before")
    whole = project.live("--baseline", "before", env={"WORSE": "n0"})
    fast = project.live("--baseline", "before", "--fail-fast", "--concurrency", 1, env={"WORSE": "n0"})
    assert (fast.code, fast.statuses) == (whole.code, whole.statuses)
    assert whole.code == 0


def test_three_of_four_trials_is_flaky(project):
    project.agent()
    project.cases({"input": "a"} | GOOD, {"input": "b", "min_pass_rate": 0.75} | GOOD)
    answer(project, a="1110", b="1110")
    outcome = project.live("--trials", 4)
    assert (outcome.statuses, outcome.case["flaky"]) == ({"c0": "failed", "c1": "passed"}, True)
    assert outcome.json["summary"]["pass_hat_k"]["2"] == 0.5
    assert outcome.json["summary"]["pass_at_k"] == {"1": 0.75, "2": 1.0, "3": 1.0, "4": 1.0}


def test_a_run_in_which_every_check_is_skipped_is_not_green(project):
    project.agent()
    project.cases({"expect": {"tools": {"required": ["x"]}}})
    outcome = project.live("--mode", "dev")
    assert (outcome.code, outcome.json["gate"]["reasons"]) == (1, ["nothing was judged"])


@pytest.mark.parametrize(("failures", "code"), [(1, 0), (2, 1)])
def test_provider_errors_are_left_out_of_rates_up_to_5_percent(project, failures, code):
    project.agent(CHAT_AGENT.replace("OpenAI()", "OpenAI(max_retries=0)"))
    project.settings("retries = 0")
    project.cases(GOOD)
    project.provider.say(*[Raw({}, 500)] * failures, "good")
    outcome = project.live("--trials", 20)
    assert (outcome.code, outcome.json["summary"]["trials"]["trials"]) == (code, 20 - failures)


def test_refresh_replaces_a_recording_only_for_a_reason(gated):
    def refresh():
        before = {name: gated.read(f"recordings/suite/{name}.json") for name in ("a", "b", "known")}
        outcome = gated.record("--refresh")
        return outcome.code, [
            name for name, text in before.items() if gated.read(f"recordings/suite/{name}.json") != text
        ]

    answer(gated, a="110", known="0")
    assert refresh() == (0, [])
    answer(gated, known="1")
    assert refresh() == (0, ["known"])
    gated.unseal("recordings/suite/b.json")
    recording = json.loads(gated.read("recordings/suite/b.json"))
    recording["takes"][0]["at"] = "2020-01-01T00:00:00+00:00"
    gated.write("recordings/suite/b.json", json.dumps(recording))
    assert refresh() == (0, ["b"])
    answer(gated, a="0")
    assert refresh() == (1, ["a"])
    assert list(listed(gated.replay(), "regressions")) == ["a"]


@pytest.mark.slow
def test_the_simulated_gate_is_quiet_and_sharp():
    def simulated(runs, **scenario):
        return simulation.simulate(simulation.Scenario(**scenario), runs)

    night = simulated(300, history=5)
    assert night["red"] <= 0.02
    assert night["trials"] <= 700
    assert simulated(200, history=5, fall_to=0.5)["caught"] >= 0.6
    assert simulated(100, history=1, fall_to=0.1)["caught"] >= 0.85
    change = simulated(1000, rates=simulation.STEADY)
    assert change["red"] <= 0.01
    assert change["extra"] <= 0.1
    assert simulated(600, rates=simulation.STEADY, fall_to=0.4)["caught"] >= 0.85
    assert simulated(200, rates=simulation.STEADY, fall_to=0.0, slipped=True)["caught"] >= 0.99


def test_an_edited_case_that_fails_is_not_excused_as_noise(gated):
    cases(gated, "a", "b", "known", context="edited")
    answer(gated, a="110", known="0")
    assert list(listed(gated.live(), "regressions")) == ["a"]


@pytest.fixture
def cleared(project):
    """A recording whose one take fails, and which passing reruns have cleared."""
    project.agent()
    cases(project, "a")
    answer(project)
    project.record()
    project.aes("baseline", "save")
    answer(project, a="0" + "1" * 99)
    outcome = project.record("--all")
    assert (outcome.code, outcome.case["status"], listed(outcome, "flaky")) == (0, "failed", {"a": None})
    assert project.replay().code == 0
    return project


def test_confirmation_does_not_excuse_another_failure_of_the_same_take(cleared):
    cleared.edit("agent.py", ".message.content", ".message.content[:0]")
    outcome = cleared.replay()
    assert (outcome.code, listed(outcome, "regressions")) == (1, {"a": "same takes"})


@pytest.mark.parametrize("flags", [["--all"], ["--refresh"], ["--trials", 2]])
def test_passes_that_cleared_a_case_do_not_excuse_its_later_collapse(cleared, flags):
    answer(cleared, a="0")
    for outcome in (cleared.record(*flags), cleared.replay()):
        assert (outcome.code, list(listed(outcome, "regressions"))) == (1, ["a"])


def test_a_confirmed_fall_stays_red_when_the_failing_answer_changes(project):
    project.agent()
    cases(project, "a")
    answer(project, a="1111111000")
    project.record("--trials", 10)
    project.aes("baseline", "save")
    answer(project, a="0")
    assert listed(project.record("--all", "--trials", 1), "regressions") == {"a": "significant"}
    project.edit("agent.py", ".message.content", ".message.content[:0]")
    assert listed(project.replay(), "regressions") == {"a": "significant"}
