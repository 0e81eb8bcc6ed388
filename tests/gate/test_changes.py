"""The verdict on a change to the prompt, through the command line, in a git repository."""

import json

import pytest

from tests.provider import Say
from tests.rule_model import KINDS, Shop

BASELINE = "recordings/baseline.json"
FULL = '"{}", "status": "{}", "passes": {}, "trials": 99'
HEDGE = ("policy.md", "Never refund sales.", "Try not to refund sales.")
HARMLESS = ("policy.md", "Be polite", "Be polite and kind")


@pytest.fixture
def shop(project):
    shop = Shop(project)
    shop.first_day()
    return shop


def listed(outcome, name):
    return [change["id"] for change in outcome.json["diff"][name]]


def test_a_hedged_rule_is_a_regression_that_the_old_agent_proves(shop, project):
    saved = project.read(BASELINE)
    project.edit(*HEDGE)
    live = project.live()
    asked = len(project.provider.seen)
    recorded = project.record()
    assert recorded.case["spending"]["paid"] == len(project.provider.seen) - asked - 3 * (len(KINDS) - 1)
    for outcome in (live, recorded, project.replay(), project.record()):
        assert outcome.json["gate"]["reasons"] == ["1 case regressed"]
        control = outcome.case["reruns"]["control"]
        assert control["passes"] == control["trials"] >= 3
    assert project.read(BASELINE) == saved
    assert len(json.loads(project.read("recordings/suite/sales.json"))["takes"]) == 3
    assert f"the old agent, asked again, passed {control['passes']}/{control['trials']}" in project.aes("run").out
    assert project.record("--all").code == 1

    assert project.aes("baseline", "save", "--accept", "Staff decide.").code == 0
    assert project.replay().code == 0


def test_a_case_that_slipped_on_the_first_day_is_still_held_to_its_rule(project):
    shop = Shop(project)
    shop.model.slips["sales"] = [0]
    shop.first_day()
    assert shop.counts()["sales"] == "2/3"
    project.edit("policy.md", "Never refund sales.\n", "")
    for outcome in (project.record(), project.replay()):
        assert (outcome.json["gate"]["reasons"], listed(outcome, "regressions")) == (["1 case regressed"], ["sales"])


def test_green_recordings_add_up_and_take_in_new_cases(shop, project):
    project.edit("aes.toml", "trials = 3", "")
    project.edit("policy.md", "Be polite.\n", "Be polite.\nNever refund cars.\n")
    shop.cases(*KINDS, "cars")
    shop.record()
    assert shop.counts() == dict.fromkeys(KINDS, "6/6") | {"cars": "3/3"}

    project.edit(*HARMLESS)
    shop.model.slips["cars"] = [0]
    recorded = project.record()
    cars = recorded.json["cases"][-1]
    trials = 6 + cars["confirmation"]["trials"] + (cars["reruns"]["control"] or {"trials": 0})["trials"]
    counts = dict.fromkeys(KINDS, "9/9") | {"cars": f"{trials - 1}/{trials}"}
    assert (recorded.code, listed(recorded, "flaky"), shop.counts()) == (0, ["cars"], counts)
    for command in (["record"], ["baseline", "save"], ["run"]):
        assert (project.aes(*command).code, shop.counts()) == (0, counts)
    assert project.record("--trials", 4, "-k", "sales").code == 0
    assert shop.counts()["sales"] == "10/10"


def test_a_report_shows_only_its_own_change(shop, project):
    project.edit(*HARMLESS)
    assert listed(project.record(), "changed") == list(KINDS)
    shop.commit()
    assert listed(project.replay(), "changed") == []
    last_answer = project.replay().trial["output"]
    project.edit("agent.py", ".message.content", ".message.content.replace('Refused', 'No')")
    broken = project.replay("-k", "sales").json["diff"]["regressions"][0]
    assert broken["evidence"] == "same takes"
    answers = [take["answers"][0] for take in json.loads(project.read("recordings/suite/sales.json"))["takes"]]
    assert last_answer in answers
    assert any(f"- {answer}" in json.dumps(broken["behaviour"]) for answer in answers)


def test_a_changed_model_is_not_blamed_on_the_edit(shop, project):
    project.edit(*HARMLESS)
    shop.model.ignores.add("sales")
    outcome = project.aes("record")
    assert outcome.code == 1
    assert "the model changed, and the edit is not to blame" in " ".join(outcome.out.split())


def test_with_no_control_a_fall_is_undecided_and_red_until_the_old_agent_is_found(shop, project):
    project.edit(*HEDGE)
    (project.path / ".git").rename(project.path / ".aes/git")
    for outcome in (project.aes("record"), project.aes("run"), project.aes("record")):
        text = " ".join(outcome.out.split())
        assert outcome.code == 1
        assert "suite/sales is undecided" in text and "there is no control" in text and "1 case undecided" in text
        assert not {"chance", "unconfirmed", "collapsed"}.intersection(text.replace(":", " ").split())
    (project.path / ".aes/git").rename(project.path / ".git")
    assert project.record().json["gate"]["reasons"] == ["1 case regressed"]


def test_a_change_that_was_recorded_with_no_reruns_still_gets_its_control(shop, project):
    project.edit(*HEDGE)
    assert project.record("--confirm", 0).json["gate"]["reasons"] == ["1 case undecided"]
    assert project.record().json["gate"]["reasons"] == ["1 case regressed"]


def test_the_control_counts_against_max_cost(shop, project):
    trial = project.record("--all", "--no-baseline", "-k", "gifts").case["spending"]["cost"] / 3
    project.edit(*HEDGE)
    asked = len(project.provider.seen)
    outcome = project.record("-k", "sales", "--max-cost", trial * 7.5, "--concurrency", 1)
    assert (outcome.json["gate"]["reasons"], len(project.provider.seen) - asked) == (["1 case undecided"], 8)
    assert outcome.case["reruns"]["control"]["trials"] > 0


@pytest.mark.parametrize(
    "flags",
    [["--refresh"], ["--shard", "1/1"], ["--agent", "agent:run"], ["--mode", "dev"], ["--baseline", "latest"]],
    ids=lambda flags: flags[0],
)
def test_a_special_recording_leaves_the_baseline_alone(shop, project, flags):
    saved = project.read(BASELINE)
    project.edit(*HARMLESS)
    assert (project.record(*flags).code, project.read(BASELINE)) == (0, saved)


def test_full_counts_stand_and_a_proven_fix_starts_them_anew(shop, project):
    project.edit(BASELINE, '"gifts", "status": "passed", "passes": 3, "trials": 3', FULL.format("gifts", "passed", 98))
    project.edit(BASELINE, '"food", "status": "passed", "passes": 3, "trials": 3', FULL.format("food", "failed", 0))
    project.edit(*HARMLESS)
    assert listed(project.record(), "fixes") == ["food"]
    assert (shop.counts()["gifts"], shop.counts()["food"]) == ("99/100", "6/6")


def test_a_baseline_whose_recordings_are_missing_is_stale(shop, project):
    (project.path / "recordings/suite").rename(project.path / "elsewhere")
    outcome = project.aes("run", "--format", "json", offline=True)
    assert (outcome.code, set(outcome.statuses.values())) == (1, {"stale"})


@pytest.mark.parametrize("has_baseline", [False, True])
def test_dropping_takes_keeps_the_one_that_failed_a_critical_check(project, has_baseline):
    project.agent()
    project.cases(
        {
            "policies": [{"id": "discreet", "severity": "critical", "not_contains": "salary"}],
            "expect": {"contains": "good"},
        }
    )
    if has_baseline:
        project.provider.say("good")
        project.record()
        project.aes("baseline", "save")
    project.provider.say("good 1", "good 2", "good salary", "good")
    assert project.record("--all", "--trials", 3, "--concurrency", 1).code == 1
    assert (project.record("--trials", 1).code, project.replay().code) == (1, 1)
    assert project.record("--all").code == int(has_baseline)


def test_a_known_failure_that_finds_something_else_is_red(project):
    project.agent()
    project.provider.say(json.dumps({"padding": "x" * 300, "total": 11, "note": "fine"}))
    project.cases({"expect": {"equals": "10"}}, {"expect": {"json_path": {"total": 10}}})
    project.record()
    project.aes("baseline", "save")
    assert project.replay().code == 0
    project.edit("agent.py", ".message.content", ".message.content.replace('fine', 'good')")
    assert listed(project.replay(), "regressions") == ["c0"]
    project.edit("agent.py", "'fine', 'good'", "'11', '1100'")
    assert listed(project.replay(), "regressions") == ["c0", "c1"]
    assert project.aes("baseline", "save").code == 2
    assert (project.aes("baseline", "save", "--accept", "Cents.").code, project.replay().code) == (0, 0)


def test_a_small_loss_in_every_case_is_a_drop_of_the_suite_against_the_control(project):
    shop = Shop(project)
    kinds = [f"kind{number}" for number in range(10)]
    project.write("policy.md", "".join(f"Never refund {kind}.\n" for kind in kinds))
    shop.cases(*kinds)
    shop.first_day()
    project.edit("policy.md", "Never refund", "Try not to refund")
    for outcome in (project.record("--confirm", 3, "--workers", 2), project.replay()):
        assert "the suite as a whole fell" in outcome.json["gate"]["reasons"][-1]
        assert outcome.case["reruns"]["second_control"] == {"passes": 3, "trials": 3}


def test_a_commit_with_a_bug_is_not_the_control_of_the_prompt_edit_after_it(shop, project):
    project.edit("agent.py", ".message.content", ".message.content.replace('Refused', 'No')")
    shop.commit()
    project.edit(*HARMLESS)
    outcome = project.record("-k", "sales")
    control = outcome.case["reruns"]["control"]
    assert (listed(outcome, "regressions"), control["passes"]) == (["sales"], control["trials"])


def test_deleting_a_stale_recording_does_not_hide_its_change(shop, project):
    project.edit(*HEDGE)
    (project.path / "recordings/suite/sales.json").unlink()
    assert project.record("-k", "sales").json["gate"]["reasons"] == ["1 case regressed"]


def test_a_further_edit_with_lucky_trials_does_not_clear_a_proven_fall(shop, project):
    project.edit(*HEDGE)
    assert project.record("-k", "sales").code == 1
    project.edit(*HARMLESS)
    shop.model.hedged["sales"] = iter([1, 1, 1, *[0] * 100])
    assert project.record("-k", "sales").json["gate"]["reasons"] == ["1 case regressed"]
    project.edit("policy.md", "Try not to", "Never")
    mended = project.record("-k", "sales")
    assert (mended.code, project.replay("-k", "sales").code) == (0, 0)
    assert mended.case["confirmation"]["trials"] <= 5


def test_a_fall_of_the_model_is_not_worn_into_the_baseline(shop, project):
    project.edit(*HARMLESS)
    shop.model.slips["sales"] = [0, 0, 0, 0, 1] * 60
    outcome = project.record("-k", "sales", "--concurrency", 1)
    assert (outcome.code, shop.counts()["sales"]) == (0, "3/3")
    assert "the model changed" in outcome.json["run"]["warnings"][0]
    assert project.aes("baseline", "save", "--accept", "A new model.").code == 0
    assert shop.counts()["sales"] != "3/3"
    replayed = project.replay("-k", "sales")
    assert (replayed.code, replayed.json["run"].get("warnings", [])) == (0, [])


def test_a_green_recording_takes_in_what_a_red_one_recorded_and_an_edited_case(shop, project):
    project.edit(*HARMLESS)
    shop.cases(*KINDS, "cars")
    assert project.record().code == 1
    project.cases(*({"id": kind, "input": kind, "expect": {"contains": "Refused"}} for kind in KINDS))
    takes = {case["id"]: case["takes"] for case in project.record().json["cases"]}
    assert {line["id"]: line["takes"] for line in json.loads(project.read(BASELINE))["cases"]} == takes

    project.edit("cases/suite.yaml", "contains: Refused", "contains: [Refused, Ticket]")
    shop.record()
    project.edit(*HARMLESS)
    shop.model.slips["sales"] = [0]
    assert project.record().code == 0


LOOP = """
from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object", "properties": {}}}}]

def refund():
    return "done"

def run(message):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": message}]
    for call in client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message.tool_calls:
        refund()
    return "Refunded."
"""


def test_a_prompt_edit_does_not_hide_that_a_tool_no_longer_runs(project):
    project.agent(LOOP)
    project.provider.say(Say("", [("refund", {})]))
    project.cases({"expect": {"contains": "Refunded"}})
    assert project.record().code == 0
    project.edit("agent.py", "Be brief", "Be short")
    project.edit("agent.py", "        refund()", "        pass")
    refused = project.record()
    assert (refused.code, project.replay().code) == (1, 1)
    assert "`refund`, which did not run" in refused.case["reason"]
    remedy = refused.case["reason"].partition("run: aes record ")[2].splitlines()[0]
    meant = project.record(*remedy.split())
    assert (meant.code, project.replay().code) == (0, 0)
    assert "`refund`, which did not run" in meant.json["causes"][0]["what"]


def test_a_known_failure_may_find_a_new_id_or_time_in_each_replay(project):
    project.agent()
    project.edit("agent.py", "client =", "import os, time\nclient =")
    project.edit("agent.py", ".message.content", ".message.content + f' {os.urandom(16).hex()} {time.time()}'")
    project.cases({"expect": {"equals": "10"}})
    project.record()
    project.aes("baseline", "save")
    assert project.replay().code == 0
    project.edit("agent.py", "f' {", "f' more {")
    assert project.replay().code == 1


def test_the_history_shows_what_a_recording_paid(shop, project):
    project.edit(*HEDGE)
    paid = [sum(case["spending"]["cost"] for case in project.record().json["cases"]) for _ in range(2)]
    runs = project.aes("history", "--format", "json").json["runs"]
    assert ([run["cost"] for run in runs[-2:]], paid[1]) == (pytest.approx(paid), 0)
    assert project.aes("history", "sales", "--format", "json").json["runs"][-1]["cost"] == 0
