"""Reruns through the command line. The scripted provider's answers follow a pattern, so no test depends on chance."""

import itertools
import json

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw

NAMES = "abcdefgh"
HALF = "01"


def answer(project, first=None, **by_input):
    """Each input gives `first` and then cycles through its own pattern, where 1 is good and 0 is bad."""
    marks = {name: itertools.chain(first or "", itertools.cycle(by_input.get(name, "1"))) for name in NAMES}
    numbers = itertools.count()
    project.provider.script = lambda seen: f"{'good' if next(marks[seen.last]) == '1' else 'bad'} {next(numbers)}"


def listed(outcome, name):
    return "".join(change["id"] for change in outcome.json["diff"][name])


def reruns(outcome):
    return outcome.json["summary"]["confirmation"]["trials"]


def write_baseline(project, passes=30, **others):
    lines = [
        {"suite": "suite", "id": name, "status": "passed", "passes": passes, "trials": 30} | others.get(name, {})
        for name in NAMES
    ]
    project.write("recordings/baseline.json", json.dumps({"format": 1, "cases": lines}))


@pytest.fixture
def steady(project):
    """Eight cases, each of which passed 30 trials of 30."""
    project.agent(CHAT_AGENT.replace("OpenAI()", "OpenAI(max_retries=0)"))
    project.settings("trials = 3\nretries = 0")
    project.cases(*({"id": name, "input": name, "expect": {"contains": "good"}} for name in NAMES))
    write_baseline(project)
    answer(project)
    return project


def test_a_fall_to_half_is_caught_and_a_stray_failure_is_not(steady):
    answer(steady, a=HALF, b="0" + "1" * 99)
    outcome = steady.live()
    assert (outcome.code, listed(outcome, "regressions"), listed(outcome, "flaky")) == (1, "a", "b")
    assert "Running suite/a (passed 30/30 before, 1/3 now) and 1 other case again" in outcome.err


def test_a_recorded_fall_is_red_offline_and_cannot_be_rolled_away(steady):
    answer(steady, a=HALF)
    recorded = steady.record()
    assert (recorded.code, listed(recorded, "regressions")) == (1, "a")
    assert steady.replay().case["confirmation"] == recorded.case["confirmation"]
    answer(steady)
    steady.record("--refresh", "--confirm", 0, "-k", "suite/a")
    for flags in ([], ["--confirm", 0], ["--confirm", 1]):
        answer(steady, first="1111", a=HALF)
        assert steady.record("--all", "-k", "suite/a", *flags).code == 1
    offline = steady.replay()
    assert (offline.code, offline.case["status"], listed(offline, "regressions")) == (1, "passed", "a")


def test_a_case_that_has_really_recovered_earns_its_way_back(steady):
    answer(steady, a=HALF)
    steady.record()
    answer(steady)
    assert steady.record("--all", "-k", "suite/a").code == 0
    assert steady.replay().code == 0


def test_a_fall_that_history_proved_is_red_against_a_thinner_baseline_file(steady):
    steady.record()
    steady.live("--trials", 12)
    write_baseline(steady, 3, **{name: {"trials": 3} for name in NAMES})
    answer(steady, a=HALF)
    night = steady.record("--refresh", "--baseline", "history", "--workers", 2)
    assert (night.code, listed(night, "regressions")) == (1, "a")
    assert [case["id"] for case in night.json["cases"] if case["spending"].get("saved")] == ["a"]
    assert night.case["spending"]["paid"] == 3 + night.case["confirmation"]["trials"]
    assert listed(steady.replay(), "regressions") == "a"


def test_an_outage_is_cleared_by_a_second_run_and_is_not_pooled(steady):
    answer(steady, first="000")
    outcome = steady.record()
    assert (outcome.code, reruns(outcome)) == (0, 24)
    assert "The suite as a whole passed less than before" in outcome.err
    assert steady.replay().code == 0
    assert "too little history" in steady.replay("--baseline", "history").json["diff"]["note"]


def test_a_drop_of_the_suite_that_lasts_is_red_offline_and_after_a_lucky_recording(steady):
    write_baseline(steady, 26)
    answer(steady, **dict.fromkeys(NAMES, "101"))
    for outcome in (steady.record(), steady.replay()):
        assert outcome.code == 1
        assert "the suite as a whole fell" in outcome.json["gate"]["reasons"][-1]
    answer(steady, **dict.fromkeys(NAMES[:7], "101"))
    assert steady.record("--all").code == 1


def test_a_cap_below_the_number_of_trials_does_not_clear_a_drop_of_the_suite(steady):
    answer(steady, first="001")
    outcome = steady.live("--confirm", 1)
    assert outcome.code == 1
    assert "the suite as a whole fell" in outcome.json["gate"]["reasons"][-1]


@pytest.fixture
def one_night_at_80(project):
    """32 cases, each of which fails BAD of its ten trials."""
    project.agent("""
        import collections, os
        calls = collections.Counter()
        async def run(message):
            calls[message] += 1
            return "bad" if calls[message] % 10 < int(os.environ["BAD"]) else "good"
    """)
    project.cases(*[{"trials": 10, "min_pass_rate": 0.5, "expect": {"contains": "good"}}] * 32)
    project.live(env={"BAD": "2"})
    project.aes("baseline", "save")
    return project


def test_a_drop_that_one_night_of_history_cannot_tell_from_wobble_is_named(one_night_at_80):
    night = one_night_at_80.live("--baseline", "history", env={"BAD": "3"})
    assert night.code == 0
    assert "cannot tell from a bad night" in night.json["run"]["warnings"][0]
    assert one_night_at_80.aes("report").code == 1


def test_wobble_does_not_excuse_a_drop_of_twenty_points(one_night_at_80):
    night = one_night_at_80.live("--baseline", "history", env={"BAD": "4"})
    assert night.code == 1
    assert "the suite as a whole fell" in night.json["gate"]["reasons"][-1]


def test_confirm_caps_a_case_and_an_undecided_one_is_named(steady):
    answer(steady, a="101")
    for outcome in (steady.record("--confirm", 4), steady.replay()):
        assert (outcome.code, reruns(outcome), listed(outcome, "undecided")) == (0, 4, "a")
        assert "suite/a is undecided" in outcome.json["run"]["warnings"][0]


def test_reruns_that_max_cost_cuts_short_clear_nothing_and_are_taken_up_again(steady):
    answer(steady, a="0" + "1" * 99)
    cost = steady.record("--no-baseline", "-k", "suite/b").json["cases"][0]["spending"]["cost"]
    cut = steady.record("-k", "suite/a", "--max-cost", cost * 0.99)
    assert (cut.code, reruns(cut), listed(cut, "undecided")) == (1, 0, "a")
    assert steady.replay("-k", "suite/a").code == 1
    dry = steady.aes("record", "--dry-run", "-k", "suite/a")
    assert dry.code == 1
    assert "1 case will need confirmation trials as well: at most 100" in dry.out
    assert steady.record("-k", "suite/a").code == 0
    assert steady.replay("-k", "suite/a").code == 0


def test_reruns_that_meet_only_provider_errors_clear_nothing(steady):
    steady.provider.say("bad", "good", "good", Raw({}, 500))
    outcome = steady.live("-k", "suite/a")
    assert (outcome.code, listed(outcome, "undecided")) == (1, "a")


def test_a_fix_needs_evidence(steady):
    known = {"status": "failed", "passes": 0}
    write_baseline(steady, a=known, b=known)
    answer(steady, first="111", b="0")
    for outcome in (steady.record("--baseline", "baseline"), steady.replay()):
        assert (outcome.code, listed(outcome, "fixes"), listed(outcome, "flaky")) == (0, "a", "b")


def test_shards_and_their_merge_agree_with_the_whole(steady):
    answer(steady, a=HALF, b="0" + "1" * 99)
    for index in (1, 2):
        steady.live("--shard", f"{index}/2", "--output", f"{index}.json")
    merged = steady.aes("merge", "1.json", "2.json", "--format", "json")
    assert (merged.code, listed(merged, "regressions"), listed(merged, "flaky")) == (1, "a", "b")


def test_fail_fast_does_not_stop_for_what_reruns_clear(steady):
    answer(steady, a="000" + "1" * 99)
    outcome = steady.live("--fail-fast", "--concurrency", 1)
    assert (outcome.code, len(outcome.statuses), listed(outcome, "flaky")) == (0, 8, "a")


def test_a_flaky_case_is_saved_without_a_reason_and_is_still_held_to_its_counts(steady):
    answer(steady, a="000" + "1" * 99)
    assert steady.live().code == 0
    assert steady.aes("baseline", "save").code == 0
    answer(steady, a=HALF)
    assert listed(steady.live(), "regressions") == "a"
    assert steady.aes("baseline", "save").code == 2
