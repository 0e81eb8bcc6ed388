"""A take that cannot replay says all that is wrong at once, and is not paid for twice."""

import re

from tests.project import CHAT_AGENT
from tests.provider import Say

BOOKING = """
import itertools, json, os, secrets, uuid
from openai import OpenAI

client = OpenAI()
ROWS = itertools.count(os.getpid())

def book():
    return json.dumps({"row": next(ROWS), "code": "BK-" + secrets.token_hex(8), "guest": "cust_777"})

def pay():
    return f"Paid, with receipt {uuid.uuid4()}"

def run(message):
    messages = [{"role": "user", "content": message}]
    while True:
        said = client.chat.completions.create(model="m", messages=messages, extra_body={"run": secrets.token_hex(8)}).choices[0].message
        if not said.tool_calls:
            return said.content
        messages.append(said.to_dict())
        for call in said.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": globals()[call.function.name]()})
"""


def book_then_pay(seen):
    return {1: Say(calls=[("book", {})]), 3: Say(calls=[("pay", {})]), 5: "Booked."}[len(seen.body["messages"])]


def follow(project, reason):
    """Paste the settings that the message prints."""
    project.settings("\n".join(re.findall(r"(?m)^  ((?:ignore|recorded_tools) = .*)$", reason)))


def test_one_refusal_names_every_value_and_its_settings_cost_no_second_payment(project, provider):
    provider.script = book_then_pay
    project.agent(BOOKING)
    project.settings(r"redact = ['cust_\d+']")
    project.cases({"expect": {"contains": "Booked"}})
    reason = project.record().case["reason"]
    assert all(place in reason for place in ("`book`", "`pay`", "$.run")), reason
    assert not (project.path / "recordings/suite").exists()
    assert "cust_777" not in project.on_disk()

    follow(project, reason)
    assert project.record().code == 0, reason
    assert len(provider.seen) == 3
    assert not list(project.path.glob(".aes/refused/*/*"))
    assert project.replay().code == 0
    project.edit("agent.py", "Paid, with", "Refused, with")
    assert project.replay().statuses == {"c0": "stale"}


def test_a_result_that_varies_as_a_whole_is_to_be_recorded_and_not_ignored(project, provider):
    provider.script = book_then_pay
    project.agent(BOOKING.replace('f"Paid, with receipt {uuid.uuid4()}"', "str(uuid.uuid4())"))
    project.cases({"expect": {"contains": "Booked"}})
    reason = project.record().case["reason"]
    assert 'recorded_tools = ["agent:pay"]' in reason
    assert not re.search(r'"uuid"|\$\.messages', reason)
    follow(project, reason)
    assert (project.record().code, project.replay().code) == (0, 0)


def test_a_prompt_that_varies_in_its_words_gets_no_ignore(project):
    project.agent(
        "TIPS = iter(['Be kind.', 'Be quick.', 'Be clear.'])" + CHAT_AGENT.replace(": SYSTEM", ": next(TIPS)")
    )
    project.cases({"expect": {"contains": "echo"}})
    reason = project.record().case["reason"]
    assert "the system prompt changed" in reason
    assert "ignore =" not in reason


def test_one_id_in_two_messages_is_listed_once_and_ignored_in_both(project):
    messages = """key = secrets.token_hex(8)
    messages = [{"role": "system", "content": f"Session {key}."}, {"role": "user", "content": f"Ticket {key} is open"}]"""
    project.agent("import secrets" + re.sub(r"messages = \[.*", messages, CHAT_AGENT))
    project.cases({"expect": {"contains": "echo"}})
    reason = project.record().case["reason"]
    assert reason.count(" changed: ") == 1, reason
    assert "the system prompt and a message to the model changed: Session " in reason
    follow(project, reason)
    assert project.record().code == 0


def test_an_agent_object_that_keeps_its_history_is_said_to_be_shared(project):
    keeping = "KEPT.append({'role': 'user', 'content': message})\n    messages = list(KEPT)"
    project.agent("KEPT = []" + re.sub(r"messages = \[.*", keeping, CHAT_AGENT))
    project.cases({"expect": {"contains": "echo"}}, {"expect": {"contains": "echo"}})
    for case in project.record().json["cases"]:
        assert "agent object is shared" in case["reason"]
        assert "ignore" not in case["reason"]


def test_an_ignore_that_hides_a_whole_message_draws_a_warning(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}})
    project.settings('ignore = ["uuid", "re:brief"]')
    assert not project.record().trial.get("warnings")
    for entry in ("$.messages[0].content", "$.messages", "re:Be .*"):
        project.write("aes.toml", f'agent = "agent:run"\nignore = ["uuid", "{entry}"]')
        assert f"a whole message from matching ({entry})" in project.replay().trial["warnings"][0]
