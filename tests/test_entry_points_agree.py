"""One table of troubles, through every entry point that can meet each. All must come to the same result."""

import html
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.provider import Raw
from tests.test_pytest_plugin import run_pytest

AGENT = """
import contextlib, json, os, subprocess, sys, threading, time, urllib.error, urllib.request

TROUBLE = os.environ.get("TROUBLE")
next_case_began = threading.Event()
late_threads = []

def ask(message):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": message}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    try:
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    except urllib.error.HTTPError:
        return "echo: swallowed"

def ask_late():
    next_case_began.wait()
    ask("late")

def ask_in_child(code):
    code = f"import os, time, agent; {code}; print(agent.ask('child'), flush=True); time.sleep(15 * bool(agent.TROUBLE))"
    child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    child.stdout.readline()

def run(message):
    if message == "fine":
        next_case_began.set()
        for thread in late_threads:
            thread.join()
        return ask(message)
    next_case_began.clear()
    answer = ask("edited" if TROUBLE == "miss" else "first")
    if TROUBLE != "unused call":
        ask("second")
    if TROUBLE == "unanswered call":
        ask("refuse this")
    if TROUBLE == "service that is down":
        with contextlib.suppress(urllib.error.HTTPError):
            urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/stock")
    if TROUBLE == "crash":
        raise ValueError("broken")
    if TROUBLE == "timeout":
        time.sleep(20)
    if TROUBLE == "late call":
        late_threads.append(threading.Thread(target=ask_late, daemon=True))
        late_threads[-1].start()
    if TROUBLE == "blind spot":
        ask("call a tool")
    if message == "child that stays":
        ask_in_child("pass")
    if message == "child that detaches":
        ask_in_child("agent.TROUBLE and os.fork() and os._exit(0); time.sleep(0.2)")
    return answer
"""
TESTS = """
def test_troubled(aes_tape):
    from agent import run
    assert "echo" in run({message!r})

def test_fine(aes_tape):
    from agent import run
    assert "echo" in run("fine")
"""
PROGRAM = """
import asyncio, json, aes, agent
results = asyncio.run(aes.Runner(agent.run).run_all(aes.load_cases()))
print(json.dumps({result.id: [result.status, result.reason] for result in results}))
"""


@dataclass
class Trouble:
    name: str
    replayed: str | None
    """The case's status in replay, and live. None where it cannot happen there."""
    live: str | None
    words: str
    """What every entry point says of it."""
    in_own_test: bool = True
    """Whether a test with `aes_tape`, which has no time limit, trials or checks, can meet it."""
    is_recorded: bool = False
    """The recording is made with the trouble already there, and only then is it no longer excused."""


TROUBLES = [
    Trouble("none", "passed", "passed", ""),
    Trouble("miss", "stale", None, "changed"),
    Trouble("unused call", "stale", None, "is no longer made"),
    Trouble("unanswered call", "stale", "error", "answered 403", is_recorded=True),
    Trouble("service that is down", "stale", "error", "answered 403", is_recorded=True),
    Trouble("crash", "error", "error", "ValueError: broken"),
    Trouble("timeout", "error", "error", "timed out after 0.3 s", in_own_test=False),
    Trouble("too few takes", "stale", None, "the recording has 1 take", in_own_test=False),
    Trouble("late call", "stale", "error", "after the case had ended"),
    Trouble("child that detaches", "error", "error", "has left the process that started it"),
    Trouble("child that stays", "error", "error", "outlives its trial"),
    Trouble("blind spot", "error", "error", "cannot see whether the agent runs", in_own_test=False, is_recorded=True),
]


def rows(can_happen):
    """aes waits ten seconds for a child that stays."""
    marks = {"child that stays": pytest.mark.slow}
    return [pytest.param(each, id=each.name, marks=marks.get(each.name, ())) for each in TROUBLES if can_happen(each)]


def set_up(project, trouble, *, excused=False):
    """Write a troubled case and then a fine one. Return the variables that bring the trouble about."""

    def script(seen):
        if seen.method == "GET" or seen.last == "refuse this":
            return Raw({"error": {"message": "no"}}, 403)
        return '<tool_call>{"name": "refund", "arguments": {}}</tool_call>' if "tool" in seen.last else "echo"

    project.provider.script = script
    project.agent(AGENT)
    project.write("aes.toml", 'agent = "agent:run"\nconcurrency = 1\n')
    troubled = {"id": "troubled", "input": trouble.name, "expect": {"contains": "echo"}}
    if excused:
        project.settings('expected_errors = ["403 *"]')
    else:
        troubled["expect"]["tools"] = {"forbidden": ["refund"]}
        troubled |= {"timeout": {"timeout": 0.3}, "too few takes": {"trials": 2}}.get(trouble.name, {})
    project.cases(troubled, {"id": "fine", "input": "fine", "expect": {"contains": "echo"}})
    project.write("test_own.py", TESTS.format(message=trouble.name))
    return {"TROUBLE": trouble.name} if trouble.name != "none" else {}


def assert_result(trouble, expected, status, reason):
    assert status == expected, reason
    assert trouble.words in reason


def assert_run(trouble, expected, outcome):
    assert_result(trouble, expected, outcome.case["status"], outcome.case["reason"])
    assert (outcome.statuses["fine"], outcome.code) == ("passed", int(expected != "passed"))


def assert_pytest(trouble, expected, outcome):
    assert outcome.code == int(expected != "passed"), outcome.text
    assert trouble.words in outcome.out


@pytest.mark.parametrize("trouble", rows(lambda trouble: trouble.replayed))
def test_every_way_to_replay_agrees(project, trouble):
    env = set_up(project, trouble, excused=True)
    recorded_with = env if trouble.is_recorded else {}
    assert project.record(env=recorded_with).code == 0
    assert run_pytest(project, "test_own.py", "--aes-record", offline=False, env=recorded_with).code == 0
    set_up(project, trouble)

    assert_run(trouble, trouble.replayed, project.replay(env=env))
    for command in (["mutate"], ["faults", "--fault", "server_error"]):
        outcome = project.aes(*command, "--format", "json", offline=True, env=env)
        left_out = {each["id"]: each for each in outcome.json["left_out"]}
        found = left_out.get("troubled", {"status": "passed", "reason": ""})
        assert_result(trouble, trouble.replayed, found["status"], found["reason"])
        assert ("fine" in left_out, outcome.code) == (False, int(trouble.replayed != "passed"))
    assert_pytest(trouble, trouble.replayed, run_pytest(project, "--aes", "cases", env=env))
    if trouble.in_own_test:
        assert_pytest(trouble, trouble.replayed, run_pytest(project, "test_own.py", env=env))


@pytest.mark.parametrize("trouble", rows(lambda trouble: trouble.live))
def test_every_way_to_run_live_agrees(project, trouble):
    env = set_up(project, trouble)
    assert_run(trouble, trouble.live, project.live(env=env))
    assert_pytest(trouble, trouble.live, run_pytest(project, "--aes", "--aes-live", "cases", offline=False, env=env))

    options = {"cwd": project.path, "env": project.environment(env=env), "timeout": 120}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], **options)
    assert_result(trouble, trouble.live, *json.loads(printed)["troubled"])

    project.settings(f"[variants.troubled]\nenv = {{ TROUBLE = {json.dumps(env.get('TROUBLE', ''))} }}")
    compared = project.aes("compare", "--variant", "troubled", "--format", "json", "-o", "compared.html")
    passes = {case["id"]: case["variants"]["troubled"]["passes"] for case in compared.json["cases"]}
    assert (bool(passes["troubled"]), bool(passes["fine"])) == (trouble.live == "passed", True)
    assert trouble.words in html.unescape(project.read("compared.html"))

    assert_run(trouble, trouble.live, project.record("--no-verify", env=env))
    if trouble.in_own_test:
        assert_pytest(trouble, trouble.live, run_pytest(project, "test_own.py", "--aes-record", offline=False, env=env))
        is_saved = (project.path / "recordings/suite/troubled.json").exists()
        assert (project.path / "__recordings__/test_own/test_troubled.json").exists() == is_saved


@pytest.mark.parametrize("leave", ["threading.Timer(0.3, ask, ['late']).start()", "pool.submit(ask_soon)"])
def test_a_late_call_of_the_last_case_is_waited_for(project, leave):
    trouble = next(each for each in TROUBLES if each.name == "late call")
    set_up(project, trouble)
    project.agent(f"""{AGENT}
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor()

def ask_soon():
    time.sleep(0.3)
    ask("late")

def run(message):
    if TROUBLE and message == "fine":
        {leave}
    return ask(message)
""")
    assert project.record().code == run_pytest(project, "test_own.py", "--aes-record", offline=False).code == 0
    env = {"TROUBLE": "late"}
    assert project.replay(env=env).statuses == {"troubled": "passed", "fine": "stale"}
    assert project.aes("mutate", offline=True, env=env).code == 1
    assert_pytest(trouble, "stale", run_pytest(project, "--aes", "cases", env=env))
    assert_pytest(trouble, "stale", run_pytest(project, "test_own.py", env=env))
