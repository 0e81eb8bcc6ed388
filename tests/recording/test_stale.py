"""A stale case goes on with the old answers, and tells all that it can."""

import json

import pytest

from tests.provider import Say
from tests.test_pytest_plugin import AGENT as HTTPX_AGENT
from tests.test_pytest_plugin import run_pytest

AGENT = """
import json, pathlib
import aes
from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": "refund", "description": "Pays back.", "parameters": {}}}]

@aes.tool
def refund(order):
    pathlib.Path("paid.log").open("a").write("paid")
    return "done"

def ask(system, messages, **options):
    messages = [{"role": "system", "content": system}, *messages]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages, **options).choices[0].message

def run(message):
    rules = pathlib.Path("rules.md").read_text()
    messages = [{"role": "user", "content": message}]
    call = ask(rules, messages, tools=TOOLS).tool_calls[0]
    result = refund(json.loads(call.function.arguments)["order"])
    answer = ask("You write the reply. Be brief.", [{"role": "user", "content": result}]).content
    return answer
"""
RULES = [f"Rule {number} is to greet the customer kindly." for number in range(20)]
NEVER = "Never refund final sales."


@pytest.fixture
def shop(project):
    project.agent(AGENT)
    project.write("rules.md", "\n".join([*RULES, NEVER]))
    project.provider.script = lambda seen: (
        Say(calls=[("refund", {"order": 7})]) if "tools" in seen.body else "Refunded."
    )
    project.cases({"expect": {"contains": "Refunded"}}, {"expect": {"contains": "Sorry"}})
    assert project.record().statuses == {"c0": "passed", "c1": "failed"}
    (project.path / "paid.log").unlink()
    return project


def test_every_change_is_listed_with_the_removed_line_first_and_old_answers_give_no_pass(shop):
    shop.write("rules.md", "\n".join(RULES).replace("kindly", "warmly"))
    shop.edit("agent.py", "Be brief.", "Be very brief.")
    shop.edit("agent.py", 'refund(json.loads(call.function.arguments)["order"])', "refund(8)")

    outcome = shop.aes("run", "-o", "out.json", offline=True)

    assert outcome.code == 1
    assert f"2 cases are stale: the system prompt changed.\n  - {NEVER}\n" in outcome.out
    assert all(f"+ {rule.replace('kindly', 'warmly')}" in outcome.out for rule in RULES)
    assert "+ You write the reply. Be very brief." in outcome.out
    assert "tool `refund`: argument `order` changed" in outcome.out
    assert "would fail" not in outcome.out  # The second case failed when it was recorded.
    cases = json.loads(shop.read("out.json"))["cases"]
    assert [(case["status"], case["score"], case["trials"][0]["verdicts"]) for case in cases] == [
        ("stale", None, [])
    ] * 2
    assert not (shop.path / "paid.log").exists()


def test_a_bug_beside_a_prompt_edit_would_fail_as_well_in_every_format(shop):
    shop.edit("rules.md", "Never", "Do not ever")
    shop.edit("agent.py", "return answer", "return answer[:3]")

    outcome = shop.aes("run", *(f"-oout.{kind}" for kind in ("json", "md", "xml", "html")), offline=True)

    assert "suite/c0 would fail as well" in outcome.out
    assert "suite/c1 would" not in outcome.out
    for kind in ("md", "xml", "html"):
        assert "would fail as well" in shop.read(f"out.{kind}")
    first, second = json.loads(shop.read("out.json"))["cases"]
    assert first["status"] == second["status"] == "stale"
    assert [failure.partition(":")[0] for failure in first["trials"][0]["would_fail"]] == ["contains"]
    assert second["trials"][0]["would_fail"] == []

    shop.edit("agent.py", "answer[:3]", "answer.txet")
    crashed = shop.aes("run", "--stale-exit-code", "125", offline=True)
    assert crashed.code == 125
    assert "2 cases would fail as well, with the old answers\n  the agent raised AttributeError" in crashed.out
    assert "no longer made" not in crashed.out


def test_a_new_call_does_not_get_the_answer_of_another_and_its_crash_is_no_finding(shop):
    shop.edit(
        "agent.py", "    call = ask(", '    json.loads(ask("Sort it, as JSON.", messages).content)\n    call = ask('
    )

    outcome = shop.replay()

    assert outcome.statuses == {"c0": "stale", "c1": "stale"}
    assert outcome.trial["would_fail"] == []


def test_each_call_of_a_long_take_gets_its_own_answer_in_any_order(project):
    project.agent("""
        from openai import OpenAI
        client = OpenAI()
        def ask(number):
            messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Item {number}"}]
            return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
        def run(message):
            for number in sorted(range(40), reverse=False):
                assert ask(number) == f"echo: Item {number}"
            return "Done."
    """)
    project.cases({"expect": {"contains": "Done"}})
    assert project.record().code == 0
    project.edit("agent.py", "Be brief.", "Be very brief.")
    project.edit("agent.py", "reverse=False", "reverse=True")

    trial = project.replay().trial

    assert [drift["lines"] for drift in trial["drift"]] == [["- Be brief.", "+ Be very brief."]]
    assert (trial["would_fail"], trial["output"]) == ([], "Done.")


def test_a_long_line_shows_all_that_changed_in_it_and_little_else(shop):
    filler = "Keep to the point. " * 60
    shop.write("rules.md", f"{filler}{filler}Say yes.\n{filler}One. {filler}Two.")
    assert shop.record().code == 1
    shop.write("rules.md", f"A new line.\n{filler}{filler}Say no.\n{filler}Three. {filler}Four.")

    was, now, far_was, far_now, added = shop.replay().trial["drift"][0]["lines"]

    assert (was[-8:], now[-7:], added) == ("Say yes.", "Say no.", "+ A new line.")
    assert len(was) < 200
    assert "One." in far_was and far_now.endswith("Four.")


def test_pytest_says_what_would_fail_as_well_for_a_case_and_for_a_tape(project):
    project.agent(HTTPX_AGENT)
    project.cases({"expect": {"contains": "echo"}})
    project.write("test_agent.py", 'import agent\ndef test_it(aes_tape):\n    assert "echo" in agent.run("hi")\n')
    assert run_pytest(project, "--aes", "--aes-record", offline=False).code == 0
    project.edit("agent.py", "Be brief.", "Be kind.")
    stale = run_pytest(project, "--aes")
    project.edit("agent.py", '["content"]', '["content"][4:]')
    broken = run_pytest(project, "--aes")

    assert stale.outcomes == broken.outcomes == {("c0", "FAILED"), ("test_it", "FAILED")}
    assert "would fail" not in stale.out
    assert "would fail as well, with the old answers:\ncontains: " in broken.out
    assert "would fail as well, with the old answers:\naes_tape = None" in broken.out
