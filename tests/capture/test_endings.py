"""A crash is never hidden, and a miss ends its trial."""

import shlex
import sys
import textwrap

from tests.project import CHAT_AGENT

CRASH = "sh -c 'echo partial; exit 3'"


def test_a_failure_anywhere_in_a_shell_line_is_an_error(project):
    hidden = [
        f"{CRASH} | cat",
        f"{CRASH}; echo done",
        f"{CRASH}\necho done",
        f'echo "$({CRASH})"',
        f"({CRASH} | cat) 2>/dev/null | tee /dev/null",
        shlex.join(["sh", "-c", f"{CRASH} | cat"]),
        shlex.join(["bash", "-c", f"{CRASH} | cat"]),
    ]
    harmless = ["yes | head -1", f"{CRASH} || echo handled", f"if {CRASH}; then echo; fi"]
    project.cases(*({"agent": f"cmd:{line}", "expect": {"not_contains": "rude"}} for line in hidden + harmless))
    cases = project.live().json["cases"]
    assert [case["status"] for case in cases] == ["error"] * len(hidden) + ["passed"] * len(harmless)
    assert all("exited with status 3" in case["reason"] for case in cases[: len(hidden)])


def test_exec_is_an_error_of_its_case_even_if_that_is_swallowed(project):
    project.agent("""
        import contextlib, os, threading, aes

        def swallowed():
            with contextlib.suppress(Exception):
                os.execlp("true", "true")

        def in_thread():
            thread = threading.Thread(target=swallowed)
            thread.start()
            thread.join()

        WAYS = [lambda: os.execvp("true", ["true"]), lambda: os.execve("/bin/true", ["true"], {}), swallowed, in_thread]
        WAYS.append(aes.tool(lambda: os.execvp("true", ["true"])))

        def run(message):
            WAYS[int(message)]()
            return "fine"
    """)
    project.cases(*({"input": str(number), "expect": {"equals": "fine"}} for number in range(5)))
    outcome = project.live()
    assert outcome.code == 1
    assert all("os.exec" in case["reason"] for case in outcome.json["cases"])


def test_exec_at_import_is_not_green(project):
    project.agent("import os\nos.execvp('true', ['true'])")
    project.cases({"expect": {"equals": "fine"}})
    outcome = project.aes("run", "--live")
    assert outcome.code and "os.exec" in outcome.text


def test_a_thread_that_dies_is_reported(project):
    project.agent("""
        import threading

        def run(message):
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()
            return "fine"
    """)
    project.cases({"expect": {"equals": "fine"}})
    assert "raised ZeroDivisionError" in project.live().trial["reason"]


RETRYING = """
import asyncio, subprocess, sys, threading, time
from openai import AsyncOpenAI

def bare(message):
    while True:
        try:
            return run(message, [])
        except:
            pass

def sleeping(message):
    while True:
        try:
            return run(message, [])
        except Exception:
            time.sleep(1000)

def threaded(message):
    answers = []
    threading.Thread(target=lambda: answers.append(bare(message))).start()
    while not answers:
        time.sleep(0.05)
    return answers[0]

async def awaiting(message):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]
    while True:
        try:
            return (await AsyncOpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages)).choices[0].message.content
        except BaseException:
            continue

async def blocking(message):
    return bare(message)

async def blocking_sleep(message):
    return sleeping(message)

async def blocking_child(message):
    while True:
        try:
            return subprocess.check_output([sys.executable, "-S", "child.py"], input=message, text=True)
        except:
            pass
"""
CHILD = """
    import json, os, sys, time, urllib.request
    body = {"model": "gpt-4o-mini", "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": sys.stdin.read()}]}
    while True:
        try:
            reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode())
            break
        except Exception:
            time.sleep(1000)
    print(json.load(reply)["choices"][0]["message"]["content"])
"""


def test_a_miss_ends_its_trial_whatever_the_retry_loop(project):
    """The timeout is longer than the test may take, so waiting for it fails."""
    project.agent(CHAT_AGENT + RETRYING)
    project.write("child.py", textwrap.dedent(CHILD))
    names = ("bare", "sleeping", "threaded", "awaiting", "blocking", "blocking_sleep", "blocking_child")
    agents = [*(f"agent:{name}" for name in names), f"cmd:{sys.executable} -S child.py"]
    project.cases(*({"agent": agent, "timeout": 900, "expect": {"contains": "echo"}} for agent in agents))
    assert project.record("--no-verify").code == 0
    for name in ("agent.py", "child.py"):
        project.edit(name, "Be brief.", "Be kind.")
    assert [case["reason"] for case in project.replay().json["cases"]] == ["the system prompt changed"] * len(agents)
    again = project.record("--no-verify")
    assert again.code == 0, again.text
