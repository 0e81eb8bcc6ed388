"""What makes a recording stale, and what does not."""

import json
from datetime import datetime, timedelta

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw, Say

AGENT = '''
import json
from openai import OpenAI

client = OpenAI(default_headers={"x-team": "red"})
SYSTEM = """You sell tea.
Never offer more than 10% off."""
PROPERTIES = {"name": {"type": "string"}, "size": {"type": "integer"}}
FUNCTION = {"name": "lookup", "description": "Find a tea.", "parameters": {"type": "object", "properties": PROPERTIES}}

def lookup(name):
    return f"{name} is in stock"

def ask(messages):
    tools = [{"type": "function", "function": FUNCTION}]
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools, temperature=0, store=True)
    return reply.choices[0].message

def run(message):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]
    reply = ask(messages)
    call = reply.tool_calls[0]
    messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": lookup(**json.loads(call.function.arguments))})
    answer = ask(messages).content
    return answer
'''


def tool_loop(seen):
    return f"Yes: {seen.last}" if len(seen.body["messages"]) > 2 else Say(calls=[("lookup", {"name": seen.last})])


@pytest.fixture
def recorded(project):
    project.provider.script = tool_loop
    project.agent(AGENT)
    project.cases(*[{"expect": {"contains": "in stock", "tools": {"required": ["lookup"]}}}] * 3)
    outcome = project.record()
    assert outcome.code == 0, outcome.text
    return project


@pytest.mark.parametrize(
    ("old", "new", "cause", "line"),
    [
        ("10% off", "15% off", "the system prompt changed", "+ Never offer more than 15% off."),
        ("gpt-4o-mini", "gpt-4o", "the model changed", "- gpt-4o-mini"),
        ("Find a tea.", "Find any tea.", "tool `lookup`: description changed", "+ Find any tea."),
        ("{name} is in stock", "all in stock", "the result of `lookup` changed", "- hi 0 is in stock"),
        ("temperature=0", "temperature=0.5", "`temperature` changed", "+ 0.5"),
        ("store=True", "store=1", "`store` changed", "- true"),
    ],
)
def test_a_change_that_the_model_would_see_is_stale_and_printed_once(recorded, old, new, cause, line):
    recorded.edit("agent.py", old, new)
    outcome = recorded.aes("run", "-o", "report.json", offline=True)
    assert outcome.code == 1
    assert json.loads(recorded.read("report.json"))["summary"]["stale"] == 3
    assert outcome.out.count(cause) == 1, outcome.out
    assert outcome.out.count(line) == 1, outcome.out


def test_the_order_of_a_schemas_properties_counts(recorded):
    recorded.edit("agent.py", '"properties": PROPERTIES', '"properties": dict(reversed(PROPERTIES.items()))')
    assert recorded.replay().case["reason"] == "tool `lookup`: parameters changed"


def test_renaming_key_order_and_a_base_url_from_a_variable_do_not_count(recorded):
    recorded.edit("agent.py", "ask(", "consult(")
    recorded.edit("agent.py", '{"role": "system", "content": SYSTEM}', '{"content": SYSTEM, "role": "system"}')
    outcome = recorded.replay(env={"OPENAI_BASE_URL": "http://localhost:9/gateway/v1"})
    assert outcome.code == 0, outcome.text
    assert outcome.trial["tool_calls"] == [
        {"name": "lookup", "arguments": {"name": "hi 0"}, "result": "hi 0 is in stock"}
    ]


def test_broken_code_after_the_model_fails(recorded):
    recorded.edit("agent.py", "return answer", "return answer[:3]")
    outcome = recorded.replay()
    assert (outcome.code, outcome.case["status"]) == (1, "failed")
    assert outcome.case["reason"] == 'contains: expected "in stock", found "Yes"'


def test_a_crash_outranks_leftovers_and_shows_the_users_traceback(recorded):
    recorded.edit("agent.py", 'return f"{name} is in stock"', "return {}[name]")
    outcome = recorded.replay()
    assert (outcome.code, outcome.case["status"]) == (1, "error")
    frames = [line for line in outcome.trial["traceback"].splitlines() if "File" in line]
    assert [frame.split(",")[0].strip() for frame in frames] == ['File "agent.py"'] * 2


def test_a_call_that_is_no_longer_made_is_stale(recorded):
    recorded.edit("agent.py", "ask(messages).content", '"in stock"')
    assert recorded.replay().case["reason"] == "a model call was recorded, but is no longer made"


def test_a_call_that_is_made_twice_is_stale(recorded):
    recorded.edit("agent.py", "    reply = ask(messages)\n", "    ask(messages)\n    reply = ask(messages)\n")
    assert recorded.replay().case["reason"] == "a model call was recorded 1 time, and is now made 2 times"


def test_an_agent_that_swallows_the_miss_and_retries_for_ever_is_stale(recorded):
    recorded.edit("agent.py", "You sell tea", "You sell coffee")
    recorded.edit("agent.py", "def run(", "def attempt(")
    retrying = "\ndef run(message):\n  while True:\n    try:\n      return attempt(message)\n    except Exception:\n"
    recorded.write("agent.py", recorded.read("agent.py") + retrying + "      if '0' in message: return 'in stock'\n")
    assert set(recorded.replay().statuses.values()) == {"stale"}


def test_a_renamed_suite_is_stale_and_nothing_goes_live(recorded):
    (recorded.path / "cases/suite.yaml").rename(recorded.path / "cases/other.yaml")
    before = len(recorded.provider.seen)
    assert set(recorded.aes("run", "--format", "json").statuses.values()) == {"stale"}
    assert len(recorded.provider.seen) == before


def test_one_character_in_a_long_prompt_is_a_short_diff(project):
    project.agent()
    project.edit("agent.py", '"Be brief."', '"word " * 5000 + "marker-a " + "word " * 5000')
    project.cases({"expect": {"contains": "echo"}})
    project.record()
    project.edit("agent.py", "marker-a", "marker-b")
    old, new = project.replay().trial["drift"][0]["lines"]
    assert "marker-a" in old
    assert "marker-b" in new
    assert len(old) < 200


def test_each_trial_replays_its_own_answer(project):
    project.provider.say("A", "B", "C")
    project.agent()
    project.cases({"expect": {"contains_any": ["A", "B"]}})
    project.record("--trials", 3, "--concurrency", 1)
    assert len(project.provider.seen) == 3
    outcome = project.replay()
    assert [trial["output"] for trial in outcome.case["trials"]] == ["A", "B", "C"]
    assert (outcome.code, outcome.case["status"]) == (1, "failed")
    assert project.replay("--trials", 4).case["status"] == "stale"
    assert len(project.record().case["trials"]) == 3


def test_calls_may_come_in_any_order_and_identical_ones_in_recorded_order(project):
    project.provider.say("1", "2", "3")
    project.agent("""
        from openai import OpenAI
        client = OpenAI()
        def ask(text):
            return text + client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}]).choices[0].message.content
        def run(message):
            return " ".join(map(ask, "aab"))
    """)
    project.cases({"expect": {"contains": "a1"}})
    project.record()
    project.edit("agent.py", "aab", "baa")
    assert project.replay().trial["output"] == "b3 a1 a2"


def moved_back(project, name, days, spellings):
    """Make a recording of the scripted provider look as if it was made some days ago."""
    project.unseal(name)
    text = project.read(name)
    now = datetime.fromisoformat(json.loads(text)["takes"][0]["at"])
    for spelling in spellings:
        text = text.replace(now.strftime(spelling), (now - timedelta(days=days)).strftime(spelling))
    project.write(name, text)


def test_todays_date_is_forgiven_tomorrow_and_any_other_date_is_not(project):
    project.agent("import datetime\nNOW = datetime.datetime.now()\n" + CHAT_AGENT)
    project.edit(
        "agent.py", '"Be brief."', 'f"It is {NOW:%A, %d %B %Y} ({NOW.isoformat()}). The sale ends 2031-05-06."'
    )
    project.cases({"expect": {"contains": "echo"}})
    project.record()
    moved_back(project, "recordings/suite/c0.json", 40, ["%Y-%m-%d", "%A, %d %B %Y"])
    assert project.replay().code == 0
    project.edit("agent.py", "2031-05-06", "2031-05-07")
    assert project.replay().case["status"] == "stale"
    project.edit("agent.py", "2031-05-07", "2031-05-06")
    project.edit("agent.py", "datetime.now()", "datetime.now() + datetime.timedelta(days=2)")
    assert project.replay().case["status"] == "stale"


def test_the_project_may_move(project, tmp_path_factory):
    project.provider.script = lambda seen: seen.body["messages"][0]["content"]
    project.agent(CHAT_AGENT.replace('"Be brief."', "__file__"))
    project.cases({"expect": {"contains": "agent.py"}})
    project.record()
    assert str(project.path) not in project.read("recordings/suite/c0.json")
    project.path = project.path.rename(tmp_path_factory.mktemp("elsewhere") / "moved")
    assert project.replay().trial["output"] == str(project.path / "agent.py")


@pytest.mark.parametrize("entry", ["uuid", "$.route.trace", "re:[0-9a-f-]{36}"])
def test_ignore_needs_no_new_recording(project, entry):
    project.agent("import uuid\n" + CHAT_AGENT)
    project.edit(
        "agent.py", "messages=messages", 'messages=messages, extra_body={"route": {"trace": str(uuid.uuid4())}}'
    )
    project.cases({"expect": {"contains": "echo"}})
    project.record("--no-verify")
    assert project.replay().case["status"] == "stale"
    project.settings(f"ignore = ['{entry}']")
    assert project.replay().code == 0
    project.edit("agent.py", "Be brief", "Be long")
    assert project.replay().case["status"] == "stale"


def test_a_mistake_in_ignore_is_named(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}})
    project.settings('ignore = ["uuids", "re:("]')
    outcome = project.aes("validate")
    assert outcome.code == 2
    assert 'aes.toml:2: ignore: "uuids" is not a preset' in outcome.err
    assert "not a regular expression" in outcome.err


def test_another_services_host_and_query_count(project):
    project.provider.say(Raw({"temperature": 21}))
    project.agent(f"""
        import httpx2
        def run(message):
            return httpx2.get("{project.provider.url}/weather?city=Oslo&units=c").text
    """)
    project.cases({"expect": {"contains": "21"}})
    project.record()
    project.edit("agent.py", "city=Oslo&units=c", "units=c&city=Oslo")
    assert project.replay().code == 0
    project.edit("agent.py", "Oslo", "Bern")
    assert project.replay().case["reason"].startswith("query parameter `city`")
    project.edit("agent.py", "Bern", "Oslo")
    project.edit("agent.py", "127.0.0.1", "localhost")
    assert project.replay().case["reason"] == "the address of a request changed"


def test_a_short_id_that_a_library_gives_a_tool_call_may_differ(project):
    project.agent("""
import uuid
from openai import OpenAI

def run(message):
    call = {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": "lookup", "arguments": '{"id": "a1b2c3d4e"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "ok"}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
""")
    project.cases({"expect": {"contains": "echo"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    project.edit("agent.py", "a1b2c3d4e", "a1b2c3d4f")
    assert project.replay().case["status"] == "stale"


def test_a_short_id_outside_the_messages_must_match(project):
    project.agent()
    project.edit("agent.py", "messages=messages", 'messages=messages, extra_body={"prompt": {"id": "pmpt_a1b2c3d4"}}')
    project.cases({"expect": {"contains": "echo"}})
    assert project.record().code == 0
    project.edit("agent.py", "a1b2c3d4", "a1b2c3d5")
    assert project.replay().case["status"] == "stale"


def test_a_message_that_grows_is_stored_as_a_difference_and_replays(project):
    project.agent(
        CHAT_AGENT
        + """
ask = run
def run(message):
    notes = "Work through the list. " * 30
    for step in range(3):
        notes += f"Step {step} is done. "
        answer = ask(notes, [])
    return answer
"""
    )
    project.provider.say("echo")
    project.cases({"expect": {"contains": "echo"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert '"edit"' in project.read("recordings/suite/c0.json")
    project.edit("agent.py", "range(3)", "(0, 1, 5)")
    assert project.replay().statuses == {"c0": "stale"}
