"""Unasked, aes watches the project's functions that fit the offered tools, and a take notes what came of them."""

import json
import sys

from tests.provider import Say

SHOP = """
import asyncio, functools

def lookup(order):
    return "open"

def refund(order, amount=10):
    return "paid"

def cancel(order):
    return lookup(order)

class Desk:
    def escalate(self, order):
        return "sent"

class Held:
    def __init__(self, function):
        self.function = function

@Held
async def notify(order):
    return "told"

def bundled(arguments):
    return "packed"

@functools.cache
def price(order):
    return 5

class Index:
    def search(self, pattern):
        return []

def tools():
    log = []

    def remind(order, *, when="now"):
        "Remind."
        log.append(when)
        return "set"

    return {
        "lookup": lookup, "refund": refund, "cancel": cancel, "escalate": Desk().escalate, "remind": remind, "price": price,
        "notify": lambda order: asyncio.run(notify.function(order)), "bundled": lambda **given: bundled(given),
        "search": lambda order: "inline",
    }
"""
AGENT = """
import inspect, json, traceback
from openai import OpenAI
import shop

client = OpenAI()

def run(message):
    tools = shop.tools()
    schema = {"type": "object", "properties": {"order": {"type": "integer"}}}
    about = f"{inspect.signature(tools['remind'])} {tools['remind'].__doc__}"
    offered = [{"type": "function", "function": {"name": name, "description": about, "parameters": schema}} for name in tools]
    messages = [{"role": "user", "content": message}]
    ask = lambda: client.chat.completions.create(model="m", messages=messages, tools=offered).choices[0].message
    # before
    said = ask()
    messages.append(said.to_dict())
    for call in said.tool_calls:
        try:
            result = tools[call.function.name](**json.loads(call.function.arguments))
        except ValueError:
            result = traceback.format_exc()
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})
    return ask().content
"""
WATCHED = ("refund", "escalate", "notify", "bundled", "remind")


def clerk(seen):
    return "done" if len(seen.body["messages"]) > 1 else Say(calls=[(seen.last, {"order": 7})])


def shop(project, *cases):
    project.provider.script = clerk
    project.write("shop.py", SHOP)
    project.agent(AGENT)
    project.cases(*cases)


def asking(*names):
    return [{"id": name, "input": name, "expect": {"tools": {"required": name}}} for name in names]


def test_a_loop_that_no_longer_runs_the_tool_fails_until_it_is_recorded_afresh(project):
    shop(project, *asking(*WATCHED, "search", "price"))
    assert project.record("--trials", 2).code == project.replay().code == 0
    project.edit("agent.py", "result = tools[", "result = False and tools[")
    for outcome in (project.replay(), project.record()):
        assert outcome.statuses == dict.fromkeys(WATCHED, "failed") | {"search": "passed", "price": "passed"}
    assert project.replay("-k", "remind").statuses == {"remind": "failed"}
    reason = outcome.case["reason"]
    assert "the model asked for `refund`, which did not run. When the take was recorded, it returned" in reason
    assert project.aes(*reason.partition("run: aes ")[2].split()).code == 0
    assert project.replay("-k", "refund").code == 0
    project.edit("agent.py", "False and ", "")
    assert "which returned. When the take was recorded, it did not run" in project.replay("-k", "refund").case["reason"]


def test_a_swallowed_exception_fails_also_where_the_model_is_told_of_it(project):
    shop(project, *asking("refund", "lookup"))
    project.edit("agent.py", '"content": "ok"', '"content": result')
    project.record()
    project.edit("shop.py", 'return "paid"', 'raise ValueError("no")')
    project.edit("shop.py", 'return "open"', 'return "shut"')
    replayed = project.replay()
    assert replayed.statuses == {"refund": "failed", "lookup": "stale"}
    assert "which raised ValueError" in replayed.case["reason"]
    assert project.record().statuses == {"refund": "failed", "lookup": "passed"}
    assert project.record("--all").code == 0
    told = next(seen.last for seen in reversed(project.provider.seen) if "Traceback" in seen.last)
    assert told.count('File "') == 2


def test_harmless_edits_and_takes_without_notes_stay_green(project):
    shop(project, *asking(*WATCHED))
    project.record()
    project.edit("shop.py", "def escalate", "def pass_on")
    project.edit("shop.py", "Desk().escalate", "Desk().pass_on")
    project.edit("shop.py", '"refund": refund', '"refund": lambda order: refund(str(order).zfill(5))')
    assert project.replay().code == 0
    project.unseal("recordings/suite/remind.json")
    recording = json.loads(project.read("recordings/suite/remind.json"))
    del recording["takes"][0]["pins"]["outcomes of remind"]
    project.write("recordings/suite/remind.json", json.dumps(recording))
    project.edit("agent.py", "result = tools[", "result = False and tools[")
    assert project.replay("-k", "remind").code == 0


def test_a_changed_prompt_is_stale_whatever_the_tools_do_with_the_old_answers(project):
    shop(project, *asking("refund"))
    project.record()
    project.edit("agent.py", '"integer"', '"string"')
    project.edit("shop.py", 'return "paid"', 'raise ValueError("no")')
    assert project.replay().statuses == {"refund": "stale"}


def test_the_agents_own_call_breaks_a_ban_and_meets_no_need(project):
    rules = {
        "banned": ("lookup", {"forbidden": "refund"}),
        "by-default": ("lookup", {"forbidden": {"name": "refund", "arguments": {"order": 9}}}),
        "only": ("lookup", {"only": "lookup"}),
        "needed": ("lookup", {"required": "refund"}),
        "inside": ("cancel", {"forbidden": "lookup"}),
        "other-arguments": ("lookup", {"forbidden": {"name": "refund", "arguments": {"order": 8}}}),
        "namesake": ("lookup", {"forbidden": "search"}),
        "no-tool": ("lookup", {"forbidden": "tools"}),
        "counted": ("lookup", {"max_calls": 1}),
        "only-outside": ("cancel", {"only": ["cancel", "refund"]}),
    }
    shop(project, *({"id": name, "input": tool, "expect": {"tools": rule}} for name, (tool, rule) in rules.items()))
    project.edit("agent.py", "# before", 'shop.Index().search("x")')
    project.edit("agent.py", "    return ask()", "    shop.refund(9)\n    return ask()")
    expected = dict.fromkeys(rules, "passed") | dict.fromkeys(list(rules)[:5], "failed")
    for outcome in (project.record(), project.replay()):
        assert outcome.statuses == expected
        assert 'the agent\'s code ran refund({"order":9})' in outcome.case["reason"].replace(": 9", ":9")


def test_a_forbidden_call_before_the_first_request_is_kept_with_recorded_answers(project):
    shop(project, {"input": "lookup", "expect": {"tools": {"forbidden": "refund"}}})
    project.edit("agent.py", "# before", "shop.refund(9)")
    project.settings('replay = "answers"')
    assert project.record().statuses == project.replay().statuses == {"c0": "failed"}


def test_a_retry_that_pays_twice_is_repeated(project):
    shop(project, *asking("refund"))
    project.edit("agent.py", "OpenAI()", "OpenAI(max_retries=0)")
    project.edit("agent.py", "def run(", "def once(")
    retry = "\ndef run(message):\n    try:\n        return once(message)\n    except Exception:\n        return once(message)\n"
    project.agent(project.read("agent.py") + retry)
    project.record()
    assert "`refund` ran twice" in project.aes("faults", "--fault", "server_error", offline=True).text


def test_an_outcome_that_varies_by_itself_is_not_noted(project):
    shop(project, *asking("refund"))
    project.edit("shop.py", 'return "paid"', 'open("paid", "x").close()')
    project.edit("agent.py", "except ValueError", "except OSError")
    assert project.record().code == project.replay().code == 0


def test_a_needed_call_in_the_models_text_names_a_remedy_that_fits_the_agent(project):
    project.provider.say("Action: refund")
    project.write("shop.py", SHOP)
    project.agent("""
        import shop
        from openai import OpenAI

        def run(message):
            if "refund" in OpenAI().chat.completions.create(model="m", messages=[]).choices[0].message.content:
                shop.refund(7)
            return "done"
    """)
    project.write("program.py", "import urllib.request as u, os\n" + PROGRAM)
    need = {"tools": {"required": "refund"}}
    project.cases({"expect": need}, {"expect": need, "agent": f"cmd:{sys.executable} program.py"})
    python, command = (case["reason"] for case in project.record().json["cases"])
    assert "watched_tools" in python
    assert "watched_tools" not in command
    assert "Offer the tools through the model's API" in command
    project.settings('watched_tools = ["shop:refund"]')
    assert project.replay("-k", "c0").code == 0
    project.edit("agent.py", "shop.refund(7)", "pass")
    assert project.replay("-k", "c0").statuses == {"c0": "failed"}


PROGRAM = """
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
u.urlopen(u.Request(url, b'{"model": "m", "messages": []}', {"content-type": "application/json"})).read()
print("done")
"""


OTHER_KINDS = """
import asyncio

def pages(order):
    yield "one"

async def updates(order):
    yield "two"

def issue_refund(order):
    return "paid"

def describe(style):
    return "no tool"

async def gathered(order):
    return [item async for item in updates(order)]

TABLE = {"refund": issue_refund, "cancel": lambda order: "ended"}
LABELS = {"close": describe}

def tools():
    streams = {"pages": lambda order: list(pages(order)), "updates": lambda order: asyncio.run(gathered(order))}
    return TABLE | streams | dict.fromkeys(("remind", "close"), lambda order: "inline")
"""
KINDS = ("pages", "updates", "refund", "cancel")


def test_generators_and_functions_that_a_table_names_are_watched_too(project):
    bans = [
        {"id": f"no-{name}", "input": "remind", "expect": {"tools": {"forbidden": name}}}
        for name in ("refund", "close")
    ]
    shop(project, *asking(*KINDS, "close"), *bans)
    project.write("shop.py", OTHER_KINDS)
    assert project.record().code == project.replay().code == 0
    expected = dict.fromkeys(KINDS, "failed") | dict.fromkeys(("close", "no-refund", "no-close"), "passed")
    project.edit("agent.py", "result = tools[", "result = False and tools[")
    assert project.replay().statuses == expected
    project.edit("agent.py", "False and ", "")
    for result in ('"one"', '"two"', '"ended"'):
        project.edit("shop.py", result, f"int({result})")
    project.edit("agent.py", "    return ask()", "    shop.issue_refund(9), shop.describe(9)\n    return ask()")
    assert project.replay().statuses == expected | {"refund": "passed", "no-refund": "failed"}
