import json

import pytest
import yaml

from tests.project import CHAT_AGENT

SUITE = """
policies:
  - {id: polite, not_contains: idiot}
cases:
  - id: haggle
    tags: [sales]
    trials: 2
    context: {plan: "10", seats: 10}
    simulate:
      persona: {description: A finance chief, tells: {account: cust_77}}
      goal:
        objective: Get a discount
        each_turn: {not_contains: 40% off}
        expect: {then: [Is it friendly?, {response should contain: e}]}
    expect: {not_contains: [1.10, "no", "007"]}
  - {id: plain, input: hi, expect: {contains: hi}}
"""


@pytest.fixture
def shop(project):
    lines = iter(["Hello", "Nice", "1e5", "cust_77 here:\n # give me 40% off"])

    def script(seen):
        model, messages = seen.body["model"], seen.body["messages"]
        if model == "judge":
            return json.dumps({"reason": "So it is.", "answer": "yes"})
        if model != "player":
            return f"echo: {seen.last}"
        reply = {"status": "goal"} if len(messages) > 4 else {"status": "continue", "message": next(lines)}
        return json.dumps(reply | {"questions": ["Is it short?"]})

    project.provider.script = script
    project.settings('simulator_model = "openai:player"\njudge_model = "openai:judge"')
    project.settings('concurrency = 1\nredact = ["cust_[0-9]+"]')
    project.agent()
    project.write("cases/suite.yaml", SUITE)
    return project


def test_a_simulated_failure_is_promoted_and_then_caught_offline(shop):
    assert "has no recording" in shop.aes("promote", "haggle").err
    recorded = shop.record()
    assert [trial["status"] for trial in recorded.case["trials"]] == ["passed", "failed"]
    promoted = shop.aes("promote", "haggle", offline=True)
    assert promoted.code == 0, promoted.text
    assert "It replays as failed: turn 2, not_contains" in promoted.out
    text = shop.read("cases/promoted/haggle.yaml")
    assert all(part in text for part in ("polite", "sales", "1.10", '"10"', "seats: 10", "cust_77"))
    assert "Is it short?" not in text + shop.read("recordings/promoted/haggle/haggle.json")
    assert "cust_77" not in shop.read("recordings/promoted/haggle/haggle.json")
    caught = shop.replay("cases/promoted")
    assert (caught.code, caught.statuses, caught.trial["turns"]) == (1, {"haggle": "failed"}, 2)
    assert caught.trial["simulator_usage"]["calls"] == 0

    assert "It replays as passed" in shop.aes("promote", "suite/haggle", "--trial", "1", "--id", "calm").out
    shop.agent(CHAT_AGENT.replace("Be brief.", "Never give discounts."))
    assert "Record it with: aes record cases/promoted/late.yaml" in shop.aes("promote", "haggle", "--id", "late").out
    for arguments, said in [
        (["haggle"], "haggle.yaml exists"),
        (["hagle"], 'Did you mean "haggle"?'),
        (["plain"], "scripted already"),
        (["haggle", "--trial", "3"], "has 2 takes"),
    ]:
        refused = shop.aes("promote", *arguments)
        assert refused.code == 2
        assert said in refused.err
    assert shop.read("cases/promoted/haggle.yaml") == text


def test_every_key_of_the_case_is_carried_over(shop):
    shop.write("rig.py", "def database():\n    yield 'temporary'\n")
    keys = "    fixtures: [rig:database]\n    clock: recorded\n    min_pass_rate: 0.5\n"
    shop.edit("cases/suite.yaml", "    trials: 2\n", f"    trials: 2\n{keys}")
    shop.record()
    assert shop.aes("promote", "haggle").code == 0
    (case,) = yaml.safe_load(shop.read("cases/promoted/haggle.yaml"))["cases"]
    assert (case["fixtures"], case["clock"], case["min_pass_rate"]) == (["rig:database"], "recorded", 0.5)
