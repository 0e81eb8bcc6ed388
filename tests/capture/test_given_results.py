"""Live models without the real tools: `aes record --reuse-tools`, and a case's `tool_results`."""

import asyncio
import sys

import jsonschema
import pytest

from aes.capture.marking import OBSERVED_TOOLS
from aes.cases.schema import case_schema
from aes.core.case import Case
from aes.core.problem import ProblemKind
from aes.core.result import Source
from aes.runner.options import Host, SessionOptions
from aes.runner.session import Session
from aes.settings import load_settings
from tests.provider import Raw, Say

AGENT = """
import aes, asyncio, dataclasses, inspect, json, os, httpx2
from openai import OpenAI

SYSTEM = "Be brief."
SERVICE = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
client = OpenAI()

class Declined(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)

@dataclasses.dataclass
class Order:
    status: str

def ran(name):
    with open("ran.txt", "a") as log:
        print(name, file=log)
    return name

@aes.tool
def refund(id):
    return ran("refund")

@aes.tool
async def get_order(id) -> Order:
    return Order(ran("get_order"))

@aes.tool
def cancel(id):
    return refund(id)

def watched(id):
    return ran("watched")

def plain(id):
    return ran("plain")

def stock(id):
    return httpx2.get(f"{SERVICE}/stock/{id}").json()["left"]

def run(message):
    schema = {"type": "object", "properties": {"id": {}}}
    names = ("refund", "get_order", "cancel", "watched", "plain", "stock")
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in names]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]
    ask = lambda: client.chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
    for call in ask().tool_calls:
        try:
            result = globals()[call.function.name](**json.loads(call.function.arguments))
            result = asyncio.run(result).status if inspect.iscoroutine(result) else result
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return ask().content
"""


def clerk(seen, shift=0, times=1):
    if seen.path.startswith("/stock"):
        return Raw({"left": 3})
    if len(seen.body["messages"]) > 2:
        return f"It said {seen.last}."
    name, number = seen.last.split()
    return Say(calls=[(name, {"id": int(number) + shift})] * times)


@pytest.fixture
def shop(project):
    project.agent(AGENT)
    project.write("ran.txt", "")
    project.settings('watched_tools = ["agent:watched"]')
    project.provider.script = clerk
    return project


def saying(message, result, **more):
    return {"id": message.replace(" ", "-"), "input": message, "expect": {"contains": f"said {result}."}} | more


def recorded_and_edited(shop, *cases):
    shop.cases(*cases)
    assert shop.record().code == 0
    shop.write("ran.txt", "")
    shop.edit("agent.py", "Be brief.", "Be kind.")
    shop.provider.seen.clear()


def assert_only_models_were_called(shop):
    assert shop.read("ran.txt") == ""
    assert {seen.path for seen in shop.provider.seen} == {"/v1/chat/completions"}


@pytest.mark.parametrize("flags", [(), ("--all",)])
def test_reused_tools_answer_from_the_old_takes_however_often_they_are_called(shop, flags):
    recorded_and_edited(shop, saying("refund 7", "refund"), saying("get_order 7", "get_order"), saying("stock 7", 3))
    shop.provider.script = lambda seen: clerk(seen, times=3)
    outcome = shop.record("--reuse-tools", "--trials", 2, *flags)
    assert outcome.code == shop.replay().code == 0, outcome.text
    assert_only_models_were_called(shop)


def test_a_call_that_no_take_holds_does_not_run_and_the_remedy_works(shop):
    recorded_and_edited(shop, saying("refund 7", "refund"), saying("stock 7", 3))
    before = shop.read("recordings/suite/refund-7.json")
    shop.provider.script = lambda seen: clerk(seen, shift=1)
    refund, stock = shop.record("--reuse-tools").json["cases"]
    assert refund["status"] == stock["status"] == "error"
    assert 'tool `refund` with {"id":8} is not in the old takes' in refund["reason"].replace(": 8", ":8")
    assert "/stock/8 is not in the old takes" in stock["reason"]
    assert shop.read("recordings/suite/refund-7.json") == before
    shop.cases(saying("refund 7", "refund", tool_results={"refund": "refund"}))
    assert shop.record("--reuse-tools").code == 0
    assert_only_models_were_called(shop)


def test_no_tool_runs_in_reruns_nor_for_an_edited_tool_or_recorded_answers(shop):
    recorded_and_edited(shop, saying("refund 7", "refund"), saying("cancel 7", "refund"))
    shop.edit("agent.py", "return refund(id)", "return refund(id + 1)")
    shop.provider.script = lambda seen: "No." if len(seen.body["messages"]) > 2 else clerk(seen)
    shop.aes("baseline", "save")
    assert shop.record("--reuse-tools").statuses == {"refund-7": "failed", "cancel-7": "error"}
    assert len(shop.provider.seen) > 6
    shop.cases(saying("refund 7", "refund", replay="answers"))
    assert shop.record("--reuse-tools").statuses == {"refund-7": "error"}
    assert_only_models_were_called(shop)


def test_a_trial_that_stops_at_a_new_call_is_judged_as_far_as_it_got(shop, in_project, request):
    request.addfinalizer(OBSERVED_TOOLS.clear)  # Later tests fork this process.
    bans = {"contains": "said", "tools": {"forbidden": {"name": "refund", "arguments": {"id": 8}}}}
    recorded_and_edited(shop, {"input": "refund 7", "expect": bans}, {"input": "refund 1", "expect": bans})
    shop.provider.script = lambda seen: clerk(seen, shift=1)
    options = SessionOptions(load_settings(), Source.LIVE, Host.PROGRAM, reuse_tools=True, stops_at_new_calls=True)
    with Session(options) as session:
        cases = session.load()
        session.prepare(cases)

        async def attempts():
            return [await session.run_trial(case, options.live_policy(), "") for case in cases]

        ended = asyncio.run(attempts())
    assert [attempt.trial.status for attempt in ended] == ["failed", "passed"]
    assert all(attempt.log.first(ProblemKind.STOPPED) for attempt in ended)
    assert_only_models_were_called(shop)


def test_a_tool_in_another_process_does_not_run_either(shop):
    shop.write("program.py", "import agent\nprint(agent.refund(1))\n")
    shop.write(
        "pooled.py",
        """
        import concurrent.futures, agent

        def run(message):
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                return pool.submit(agent.refund, 1).result()
        """,
    )
    shop.cases(saying("a", "x", agent="pooled:run"), saying("b", "x", agent=f"cmd:{sys.executable} program.py"))
    assert set(shop.record("--reuse-tools").statuses.values()) == {"error"}
    shop.cases(saying("a", "x", agent="pooled:run", tool_results={"refund": 1}))
    assert shop.record().code == 1
    assert shop.read("ran.txt") == ""


BY_CALL = {
    "$cases": [
        {"arguments": {"id": 7}, "result": {"status": "shipped"}},
        {"arguments": {"id": 8}, "raises": "Declined: no funds"},
        {"raises": "TimeoutError: no answer"},
    ]
}


def test_a_tool_with_given_results_never_runs_and_an_edit_is_stale(shop):
    shop.cases(
        saying("refund 1", "declined"),
        saying("cancel 1", "declined"),
        saying("get_order 7", "shipped", tool_results={"get_order": BY_CALL}),
        saying("get_order 8", "Declined: no funds", tool_results={"get_order": BY_CALL}),
        saying("watched 9", "TimeoutError: no answer", tool_results={"watched": BY_CALL}),
        saying("plain 1", "None", tool_results={"plain": None}),
        saying("refund 2", "declined", tool_results={"plain": 1}),
        saying("refund 3", "declined", replay="answers"),
        defaults={"tool_results": {"refund": "declined"}},
    )
    for outcome in (shop.live(), shop.record(), shop.replay()):
        assert outcome.code == 0, outcome.text
        assert [(call["name"], call["result"]) for call in outcome.trial["tool_calls"]] == [("refund", "declined")]
    assert_only_models_were_called(shop)
    shop.edit("cases/suite.yaml", "refund: declined", "refund: paid")
    shop.edit("cases/suite.yaml", "result:\n          status: shipped", "raises: OSError")
    stale = {name for name, status in shop.replay().statuses.items() if status == "stale"}
    assert stale == {"refund-1", "cancel-1", "get_order-7", "refund-2", "refund-3"}


def test_a_call_that_fits_no_entry_is_an_error(shop):
    shop.cases(saying("refund 1", "x", tool_results={"refund": {"$cases": BY_CALL["$cases"][:1]}}))
    case = shop.record().case
    assert case["status"] == "error"
    assert "no entry of `refund` fits the arguments" in case["reason"]
    assert_only_models_were_called(shop)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"tool_results": {"refnud": 1}}, 'Did you mean "refund"?'),
        ({"tool_results": {"refund": 1}, "agent": "cmd:cat"}, "run in another process"),
        ({"tool_results": {"refund": {"$cases": [{"arguments": {}}]}}}, "give either `result` or `raises`"),
        ({"tool_results": {"refund": {"$case": [{"result": 1}]}}}, 'unknown key "$case". Did you mean "$cases"?'),
        ({"tool_results": {"refund": {"$cases": [{"reslt": 1}]}}}, 'unknown key "reslt". Did you mean "result"?'),
    ],
)
def test_results_that_aes_could_not_give_are_refused_before_anything_runs(shop, more, message):
    shop.cases(saying("refund 1", "x", **more))
    outcome = shop.aes("record")
    assert not shop.provider.seen
    assert outcome.code == 2
    assert message in outcome.text
    assert "cases/suite.yaml:" in outcome.text


def test_the_editor_knows_given_results_and_only_they_change_a_fingerprint():
    case = {"id": "a", "input": "hi", "expect": {"contains": "x"}}
    editor = jsonschema.Draft202012Validator(case_schema())
    assert editor.is_valid([case | {"tool_results": {"a": BY_CALL, "b": "text"}}])
    assert not editor.is_valid([case | {"tool_results": {"a": {"$cases": [{"reslt": 1}]}}}])
    assert Case(**case).fingerprint() == "f412d9bc" != Case(**case, tool_results={"a": 1}).fingerprint()


IN_A_THREAD = """
import queue, threading, agent

jobs = queue.Queue()

def work():
    while True:
        name, answer = jobs.get()
        try:
            answer.put(getattr(agent, name)(1))
        except Exception:
            answer.put("failed")

threading.Thread(target=work, daemon=True).start()

def run(message):
    jobs.put((message.split()[0], answer := queue.Queue()))
    return f"said {answer.get()}."
"""


def test_a_given_tool_does_not_run_in_a_thread_of_no_trial_and_another_does(shop):
    shop.write("threaded.py", IN_A_THREAD)
    given = [saying(f"{name} 1", "x", tool_results={name: "x"}) for name in ("refund", "watched", "plain")]
    shop.cases(*given, saying("plain 2", "plain", tool_results={"refund": "x"}), defaults={"agent": "threaded:run"})
    shop.settings("concurrency = 1")
    *refused, other = shop.live().json["cases"]
    assert all("in a thread that is not this trial's own" in case["reason"] for case in refused)
    assert (other["status"], shop.read("ran.txt")) == ("passed", "plain\n")


def test_a_given_generator_does_not_run_nor_a_function_with_other_parameters(shop):
    shop.edit("agent.py", 'def plain(id):\n    return ran("plain")', 'def plain(number):\n    return ran("plain")')
    shop.edit("agent.py", "def stock(id):\n    return", "def stock(id):\n    yield")
    shop.edit("agent.py", "(**json.loads(call.function.arguments))", "(*json.loads(call.function.arguments).values())")
    shop.edit("agent.py", "asyncio.run(result).status if inspect.iscoroutine", "sum(result) if inspect.isgenerator")
    shop.cases(saying("plain 1", "x"), saying("stock 1", 9), defaults={"tool_results": {"plain": "x", "stock": [4, 5]}})
    outcome = shop.live()
    assert outcome.code == 0, outcome.text
    assert_only_models_were_called(shop)


def test_reusing_tools_lets_nothing_out_that_cannot_be_recorded(shop):
    recorded_and_edited(shop, saying("plain 1", "plain"))
    raw = """import socket
    with socket.create_connection(("127.0.0.1", int(SERVICE.rpartition(":")[2]))) as raw:
        raw.sendall(b"GET /stock/1 HTTP/1.0\\r\\n\\r\\n")
        raw.recv(1)"""
    shop.edit("agent.py", 'return ran("plain")', raw)
    assert shop.record("--reuse-tools").case["status"] == "error"
    assert_only_models_were_called(shop)


def test_an_order_that_looks_like_a_question_to_a_model_is_not_sent_again(project, provider):
    project.agent("""
        import httpx2, openai, os
        def run(message):
            httpx2.post(os.environ["OPENAI_BASE_URL"].removesuffix("v1") + "orders", json={"model": "X200", "input": "230V"})
            openai.OpenAI().chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "Hello."}])
            return message
    """)
    provider.script = lambda seen: "Hi." if "chat" in seen.path else Raw({"id": 1})
    project.cases({"expect": {"contains": "hi"}})
    assert project.record().code == 0
    project.edit("agent.py", "Hello.", "Good day.")
    assert project.record("--reuse-tools").code == 0
    assert [seen.path for seen in provider.seen].count("/orders") == 1
