"""A take that cannot replay says all that is wrong at once, and is not paid for twice."""

import re

import pytest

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
    project.settings("\n".join(re.findall(r"(?:ignore|recorded_tools|allow_hosts) = \[.*\]", reason)))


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


def test_advice_for_a_tools_argument_hides_only_what_varied(project):
    project.agent("""
        import secrets, uuid, aes

        @aes.tool
        def save(path): return "saved"

        @aes.tool
        def delete(path): return "deleted"

        def run(message):
            return save(f"out/report_{secrets.token_hex(4)}.txt") + save(str(uuid.uuid4())) + delete("drafts/7")
    """)
    project.cases({"expect": {"contains": "deleted"}})
    follow(project, project.record().case["reason"])
    assert (project.record().code, project.replay().code) == (0, 0)
    project.edit("agent.py", "drafts/7", "invoices/")
    assert project.replay().statuses == {"c0": "stale"}


def test_a_service_that_the_trial_starts_is_to_be_allowed_and_then_runs(project):
    project.agent("""
        import http.server, threading, httpx2

        class Stock(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nin stock")

        def run(message):
            with http.server.HTTPServer(("127.0.0.1", 0), Stock) as server:
                threading.Thread(target=server.handle_request, daemon=True).start()
                return httpx2.get(f"http://127.0.0.1:{server.server_port}/tea").text
    """)
    project.cases({"expect": {"contains": "in stock"}})
    reason = project.record().case["reason"]
    assert "ignore" not in reason
    follow(project, reason)
    assert (project.record().code, project.replay().code) == (0, 0)
    project.edit("agent.py", "in stock", "sold out")
    assert project.replay().statuses == {"c0": "failed"}


REMEMBERING = """
import sqlite3
from openai import OpenAI

def memory():
    return sqlite3.connect("memory.db", isolation_level=None, check_same_thread=False)

def run(message):
    db = memory()
    db.execute("CREATE TABLE IF NOT EXISTS notes (text)")
    notes = [text for text, in db.execute("SELECT text FROM notes")]
    db.execute("INSERT INTO notes VALUES (?)", [NOTE])
    messages = [{"role": "system", "content": f"You know: {notes}"}, {"role": "user", "content": message}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
"""


@pytest.mark.parametrize("note", ["message", "'likes tea'"])
def test_a_memory_in_a_database_is_to_be_a_fixture(project, note):
    project.agent(REMEMBERING.replace("NOTE", note))
    project.cases({"input": "What tea do I like best?", "expect": {"contains": "echo"}})
    assert re.search("a database or a file.* `fixtures`", project.record().case["reason"])
    project.edit("agent.py", "(message):\n    db = memory()", "(message, memory):\n    db = memory")
    project.edit("agent.py", "memory.db", ":memory:")
    project.settings('fixtures = ["agent:memory"]')
    assert (project.record().code, project.replay().code) == (0, 0)
    project.edit("agent.py", "You know", "You recall")
    assert project.replay().statuses == {"c0": "stale"}
