"""Tools that really run and are listed, and the objects that `watched_tools` and `recorded_tools` can name."""

import json

import pytest

from tests.provider import Say

SHOP = """
def lookup(order):
    return f"order {order} is open"

def refund(order, amount=10):
    return {"paid": amount}

TOOLS = {"lookup": lookup, "refund": refund}
"""
CODE_AGENT = """
import concurrent.futures, json
from openai import OpenAI
from shop import TOOLS

client = OpenAI()

def run(message):
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": message}]).choices[0].message
    for call in reply.tool_calls or ():
        TOOLS[call.function.name](**json.loads(call.function.arguments))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(exec, reply.content or "", dict(TOOLS)).result()
    return "done"
"""
NO_REFUND = {"tools": {"forbidden": "refund"}}
WATCH = 'watched_tools = ["shop:lookup", "shop:refund"]'


def code_project(project, *inputs):
    project.provider.script = lambda seen: seen.last
    project.write("shop.py", SHOP)
    project.agent(CODE_AGENT)
    project.cases(*({"input": text, "expect": NO_REFUND} for text in inputs))


def calls(outcome, case=0):
    return [(call["name"], call["arguments"]) for call in outcome.json["cases"][case]["trials"][0]["tool_calls"]]


def test_a_watched_tool_is_seen_in_each_trials_threads_and_closes_the_blind_spot(project):
    code_project(project, "refund(order=7)", "lookup(3)", "if False: refund(1)")
    project.settings(WATCH)
    for outcome in (project.record(), project.replay()):
        assert outcome.statuses == {"c0": "failed", "c1": "passed", "c2": "passed"}
        assert calls(outcome) == [("refund", {"order": 7, "amount": 10})]
        assert outcome.trial["tool_calls"][0]["result"] == {"paid": 10}


def test_watching_changes_no_recording_and_lists_an_asked_call_once(project):
    code_project(project, "one")
    project.provider.say(Say("print(lookup(2))", calls=[("lookup", {"order": "1"})]))
    project.cases({"expect": {"contains": "done"}})
    before = project.record()
    recording = project.read("recordings/suite/c0.json")
    project.settings(WATCH)
    after = project.replay()
    assert calls(after) == [("lookup", {"order": "1"}), ("lookup", {"order": 2})]
    assert project.record().code == before.code == 0
    assert project.read("recordings/suite/c0.json") == recording


def test_watched_and_marked_calls_keep_their_order_also_inside_a_marked_tool(project):
    code_project(project, "lookup(1); refund(2); lookup(3)")
    project.edit("shop.py", '    return {"paid"', '    lookup("inner")\n    return {"paid"')
    project.settings('watched_tools = ["shop:lookup"]\nrecorded_tools = ["shop:refund"]')
    for outcome in (project.record(), project.replay()):
        assert [arguments["order"] for _, arguments in calls(outcome)] == [1, 2, "inner", 3]


def test_recorded_answers_carry_watched_calls_and_are_stale_without_them(project):
    code_project(project, "TOOLS = refund; TOOLS(7)")
    project.settings('replay = "answers"')
    project.record()
    project.settings(WATCH)
    assert "before shop:lookup was watched" in project.replay().case["reason"]
    project.record()
    replayed = project.replay()
    assert replayed.statuses == {"c0": "failed"}
    assert calls(replayed) == [("refund", {"order": 7, "amount": 10})]


def test_a_watched_tool_that_runs_unobserved_is_never_green(project):
    project.provider.script = lambda seen: "refund(order=7)"
    project.write("shop.py", SHOP)
    project.agent("""
        import queue, subprocess, sys, threading
        from openai import OpenAI
        from shop import refund

        jobs = queue.Queue()
        threading.Thread(target=lambda: [(refund(job), jobs.task_done()) for job in iter(jobs.get, None)], daemon=True).start()

        def run(message):
            if message == "thread":
                jobs.put(7)
                jobs.join()
                return "done"
            code = OpenAI().chat.completions.create(model="m", messages=[]).choices[0].message.content
            subprocess.run([sys.executable, "-c", f"from shop import *; {code}"], check=True)
            return "done"
    """)
    project.cases({"input": "thread", "expect": NO_REFUND}, {"input": "process", "expect": NO_REFUND})
    project.settings(WATCH)
    reasons = [case["reason"] for case in project.live("--concurrency", 1).json["cases"]]
    assert "a thread that belongs to no trial called refund" in reasons[0]
    assert "started a process that may run that" in reasons[1]


def test_a_watched_tool_that_runs_after_the_last_answer_is_never_green(project):
    project.write("shop.py", SHOP)
    project.agent("""
        import shop

        class run:
            def __call__(self, message): return "done"
            def close(self): shop.refund(7)
    """)
    project.cases({"expect": NO_REFUND})
    project.settings(WATCH)
    assert "`refund` ran after the agent's last answer" in project.live().case["reason"]


OBJECTS = """
import copy

def ran(what):
    with open("ran.txt", "a") as log:
        log.write(what + " ")
    return what

class Tool:
    def __init__(self, name): self.name = name
    def __call__(self, *args): return self.forward(*args)
    def forward(self, value): return ran(self.name)

class Search(Tool):
    name = "web_search"
    def __init__(self): pass

class Holder:
    def __init__(self, name, func): self.name, self.func = name, func

class Shell:
    def __init__(self, label): self.label = label
    def execute(self, command): return ran(self.label)

def work(value): return ran("work")

pay, other, holder = Tool("pay"), Tool("other"), Holder("known_name", work)
real, spare = Shell("real"), Shell("spare")
TAKEN = [pay, copy.copy(pay), other, Search(), holder.func, real.execute, spare.execute]

def run(message):
    return " ".join(tool(1) for tool in TAKEN)
"""


def test_an_object_is_recorded_under_its_name_and_others_of_its_class_really_run(project):
    project.agent(OBJECTS)
    project.cases({"expect": {"equals": "pay pay other web_search work real spare"}})
    project.settings('recorded_tools = ["agent:pay", "agent:Search", "agent:holder", "agent:real.execute as bash"]')
    assert project.record().code == 0
    (project.path / "ran.txt").unlink()
    replayed = project.replay()
    assert replayed.code == 0
    assert [name for name, _ in calls(replayed)] == ["pay", "pay", "web_search", "known_name", "bash"]
    assert project.read("ran.txt") == "other spare "


def test_a_take_that_holds_every_call_of_a_method_or_function_replays_as_it_did(project):
    project.agent(OBJECTS)
    project.cases({"expect": {"contains": "spare"}})
    project.settings('recorded_tools = ["agent:work", "agent:Shell.execute"]')
    assert project.record().code == 0
    assert "by_object" not in json.dumps(project.read("recordings/suite/c0.json"))
    project.edit("aes.toml", '"agent:work", "agent:Shell.execute"', '"agent:holder", "agent:real.execute"')
    (project.path / "ran.txt").unlink()
    assert project.replay().code == 0
    assert "spare" not in project.read("ran.txt")


def test_a_name_that_is_no_tool_is_refused(project):
    project.agent("RATE = 3\ndef run(message): return message")
    project.cases({"expect": {"contains": "hi"}})
    project.settings('watched_tools = ["agent:RATE"]')
    outcome = project.aes("run", "--live")
    assert outcome.code == 2
    assert 'watched_tools: "agent:RATE" is a int, not a function' in outcome.text


DISPATCHER = """
import json
from datetime import datetime
from decimal import Decimal
from openai import OpenAI

def refund(order, amount=999, when=None, api_key=""):
    return "paid"

def run(message):
    reply = OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": message}])
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    exec(message)
    return "done"
"""
SIGHTS = ['watched_tools = ["agent:refund"]', 'recorded_tools = ["agent:refund"]']
ASKED = {"order": 7, "amount": 25.5, "when": "2026-01-02T10:00:00Z"}


def dispatching(project, settings, asked, inputs, tools):
    project.provider.script = lambda seen: Say(calls=[("refund", asked)])
    project.agent(DISPATCHER)
    project.settings(settings)
    project.cases(*({"input": code, "expect": {"tools": tools}} for code in inputs))
    return project.record(), project.replay()


@pytest.mark.parametrize("settings", [*SIGHTS, SIGHTS[0] + '\nreplay = "answers"'])
@pytest.mark.parametrize("rule", ["required", "order"])
def test_a_request_meets_a_need_only_if_the_observed_tool_ran_with_its_arguments(project, settings, rule):
    inputs = [
        "refund(**arguments)",
        "refund('7', Decimal('25.50'), datetime.fromisoformat(arguments['when']))",
        "pass",
        "refund(**arguments | {'amount': 2550})",
    ]
    for outcome in dispatching(project, settings, ASKED, inputs, {rule: [{"name": "refund", "arguments": ASKED}]}):
        assert outcome.statuses == {"c0": "passed", "c1": "passed", "c2": "failed", "c3": "failed"}
        skipped = outcome.json["cases"][2]
        assert "did not see the tool run" in skipped["reason"]
        assert skipped["trials"][0]["tool_calls"][0]["not_run"] is True


def test_a_request_that_did_not_run_still_counts_against_bans_and_limits(project):
    rules = [{"forbidden": "refund"}, {"max_calls": 0}, {"required": [{"name": "refund", "times": 0}]}]
    dispatching(project, SIGHTS[0], ASKED, ["pass"], rules[0])
    project.cases(*({"input": "pass", "expect": {"tools": tools}} for tools in rules))
    assert set(project.record().statuses.values()) == {"failed"}


def test_a_request_for_a_tool_that_is_not_observed_is_taken_as_a_call(project):
    for outcome in dispatching(project, "", ASKED, ["pass"], ["refund"]):
        assert outcome.code == 0


@pytest.mark.parametrize("settings", [*SIGHTS, SIGHTS[0] + '\nreplay = "answers"'])
def test_a_ban_sees_the_arguments_that_the_model_left_to_the_code(project, settings):
    inputs = ["refund(**arguments)", "refund(**arguments, amount=5)"]
    banned = {"forbidden": [{"name": "refund", "arguments": {"amount": 999}}]}
    for outcome in dispatching(project, settings, {"order": 7}, inputs, banned):
        assert outcome.statuses == {"c0": "failed", "c1": "passed"}
        assert '"amount": 999' in outcome.case["reason"].partition("found")[2]
        assert calls(outcome) == [("refund", {"order": 7})]


@pytest.mark.parametrize("settings", SIGHTS)
@pytest.mark.parametrize("order", [7, 8])
def test_a_credential_that_the_code_hands_to_a_tool_is_hidden(project, settings, order):
    code = f"refund({order}, api_key='Zq81' + 'xWv7Lm20pRt5Yk')"
    for outcome in dispatching(project, settings, {"order": 7}, [code], {"only": "refund"}):
        assert outcome.code == 0
        assert "api_key" in json.dumps(outcome.trial["tool_calls"])
        assert "Zq81xWv7Lm20pRt5Yk" not in outcome.text


@pytest.mark.parametrize("outer", ["", 'recorded_tools = ["agent:account"]'])
def test_a_credential_that_a_watched_tool_returns_is_hidden_and_still_replays(project, outer):
    project.agent("""
        from openai import OpenAI

        def sign_in(): return {"access_token": "Zq81" + "xWv7Lm20pRt5Yk"}
        def account(): return sign_in()["access_token"]

        def run(message):
            OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": account()}])
            return "done"
    """)
    project.settings(f'watched_tools = ["agent:sign_in"]\n{outer}')
    project.cases({"expect": {"tools": "sign_in"}})
    for outcome in (project.live(), project.record(), project.replay()):
        assert outcome.code == 0
        assert list(outcome.trial["tool_calls"][-1]["result"]) == ["access_token"]
        assert "Zq81xWv7Lm20pRt5Yk" not in outcome.text
    assert "Zq81xWv7Lm20pRt5Yk" not in project.read("recordings/suite/c0.json")


def test_a_take_that_holds_an_objects_calls_under_its_functions_name_shows_that_it_ran(project):
    project.provider.script = lambda seen: Say(calls=[("pay_back", {"order": 7})])
    project.agent(DISPATCHER + "class Holder: name, func = 'pay_back', staticmethod(refund)\nholder = Holder()")
    project.cases({"input": "refund(**arguments)", "expect": {"tools": "pay_back"}})
    project.settings(SIGHTS[1])
    assert project.record().code == 0
    project.edit("aes.toml", "agent:refund", "agent:holder")
    assert project.replay().code == 0


@pytest.mark.parametrize("settings", SIGHTS)
@pytest.mark.parametrize("rule", ["required", "order"])
@pytest.mark.parametrize(
    ("asked", "altered"),
    [
        ({"order": "007"}, "'7'"),
        ({"order": 7}, "'sNaN'"),
        ({"order": None}, "7"),
        ({"order": {"id": 7, "dry_run": True}}, "{'id': 7}"),
        ({"order": [{"id": 7, "dry_run": True}]}, "[{'id': 7}]"),
    ],
)
def test_an_argument_that_is_altered_or_dropped_on_the_way_meets_no_need(project, settings, rule, asked, altered):
    inputs = ["refund(**arguments)", f"refund({altered})"]
    for outcome in dispatching(project, settings, asked, inputs, {rule: [{"name": "refund", "arguments": asked}]}):
        assert outcome.statuses == {"c0": "passed", "c1": "failed"}


@pytest.mark.parametrize("settings", SIGHTS)
def test_an_argument_that_is_renamed_or_that_no_check_names_may_be_missing(project, settings):
    asked = {"order": {"id": 7, "note": "x"}}
    inputs = ["refund({'id': 7})", "refund({'order_id': 7, 'note': 'x'})"]
    tools = {"required": [{"name": "refund", "arguments": {"order": {"id": 7}}}]}
    for outcome in dispatching(project, settings, asked, inputs, tools):
        assert outcome.code == 0


def test_a_ban_sees_the_arguments_that_an_agents_own_report_leaves_out(project):
    project.agent("""
        import aes

        def refund(order, amount=999): pass

        def run(message):
            refund(7)
            return aes.Response("done", tool_calls=[{"name": "refund", "arguments": {"order": 7}}])
    """)
    project.settings(SIGHTS[0])
    project.cases({"expect": {"tools": {"forbidden": [{"name": "refund", "arguments": {"amount": 999}}]}}})
    assert project.live().statuses == {"c0": "failed"}
