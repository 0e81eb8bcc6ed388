"""Fixtures, which are set up and torn down around each trial."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import aes
from tests.project import REPOSITORY
from tests.provider import Raw, Say

KIT = """
import asyncio, contextvars, os, httpx2

CURRENT = contextvars.ContextVar("current")

def log(what):
    with open("log.txt", "a") as file:
        file.write(what + "\\n")

def outer(context):
    log("outer up")
    CURRENT.set(context)
    yield f"outer {context}"
    log("outer down")

async def inner(outer):
    async with asyncio.TaskGroup():
        log("inner up")
        yield f"inner of {outer}"
    log("inner down")

def health():
    return httpx2.get(os.environ["OPENAI_BASE_URL"] + "/health").status_code

def unready(outer):
    raise OSError("no disk")

def untidy(outer):
    yield
    raise OSError("still mounted")

def egg(hen): ...
def hen(egg): ...
def needy(outre): ...
"""
AGENT = """
import time
import kit

def run(message, inner):
    kit.log("agent")
    if message == "crash":
        raise ValueError("crashed")
    if message == "hang":
        time.sleep(60)
    return f"{inner}, {kit.CURRENT.get()}"
"""
WHOLE = ["outer up", "inner up", "agent", "inner down", "outer down"]


@pytest.fixture
def kit(project):
    project.write("kit.py", KIT)
    project.agent(AGENT)
    project.settings('fixtures = ["kit:inner", "kit:outer"]')
    return project


@pytest.fixture
def database(project):
    shutil.copytree(REPOSITORY / "examples" / "database", project.path, dirs_exist_ok=True)

    def clerk(seen):
        order = re.search(r"order (\d+)\.$", seen.last)
        return Say(calls=[("cancel", {"order": int(order[1])})]) if order else seen.last

    project.provider.script = clerk
    return project


def log(project):
    return project.read("log.txt").splitlines()


def test_each_of_many_trials_gets_its_own_values_and_context_variables(kit):
    kit.cases(*({"context": n, "expect": {"equals": f"inner of outer {n}, {n}"}} for n in range(64)))
    outcome = kit.live("--concurrency", 64)
    assert set(outcome.statuses.values()) == {"passed"}, outcome.case["reason"]
    assert sorted(log(kit)) == sorted(WHOLE * 64)


@pytest.mark.parametrize(("message", "reason"), [("crash", "crashed"), ("hang", "timed out")])
def test_teardown_runs_in_reverse_whatever_the_agent_did(kit, message, reason):
    kit.cases({"input": message, "timeout": 1, "expect": {"contains": "x"}})
    assert reason in kit.live().case["reason"]
    assert log(kit) == WHOLE


def test_teardown_runs_after_ctrl_c(kit):
    kit.cases({"input": "hang", "expect": {"contains": "x"}})
    kit.write("log.txt", "")
    process = kit.start("run", "--live")
    while "agent" not in log(kit) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert log(kit) == WHOLE


def test_a_fixture_that_fails_makes_an_error_and_the_others_are_torn_down(kit):
    kit.cases(*({"fixtures": f"kit:{name}", "expect": {"contains": "inner"}} for name in ("unready", "untidy")))
    outcome = kit.record()
    assert set(outcome.statuses.values()) == {"error"}
    assert '"unready" could not be set up: OSError: no disk' in outcome.json["cases"][0]["reason"]
    assert '"untidy" could not be torn down: OSError: still mounted' in outcome.json["cases"][1]["reason"]
    assert log(kit).count("outer down") == 2
    assert not list(kit.path.glob("recordings/suite/*"))


def test_what_a_fixture_sends_is_on_no_tape(kit):
    kit.provider.script = lambda seen: Raw({})
    kit.cases({"expect": {"contains": "inner"}}, defaults={"fixtures": ["kit:health"]})
    assert kit.record().code == 0
    assert len(kit.provider.seen) == 2  # Live, and in the check replay.
    assert "/health" not in kit.on_disk()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"fixtures": ["kit:egg", "kit:hen"]}, "in a circle: egg → hen → egg"),
        ({"fixtures": ["kit:needy"]}, 'names "outre", which is no fixture. Did you mean "outer"?'),
        ({"fixtures": ["kit:absent"]}, '"kit" has no "absent"'),
        ({"fixtures": ["shop"]}, '"shop" names no fixture'),
        ({"fixtures": ["kit:context"]}, 'cannot be called "context"'),
        ({"agent": "others:run"}, "aes cannot call run(message, shop)"),
        ({"expect": {"judge": "rows"}}, 'the judge names "shop", which is no fixture'),
    ],
)
def test_a_mistake_stops_the_run_before_anything_runs(kit, case, message):
    kit.write(
        "others.py",
        """
        import aes

        def run(message, shop): ...

        @aes.register_judge
        class Rows:
            name = "rows"
            def evaluate(self, response, expect, shop): ...
        """,
    )
    kit.settings('plugins = ["others"]')
    kit.cases({"expect": {"contains": "x"}}, {"expect": {"contains": "x"}} | case)
    outcome = kit.aes("record")
    assert outcome.code == 2
    assert message in " ".join(outcome.text.split())
    assert not (kit.path / "log.txt").exists()


def test_the_database_recipe_judges_the_rows_that_todays_code_writes(database):
    assert database.record().code == 0
    assert database.replay("--workers", 2).code == 0
    database.edit("agent.py", "status = 'cancelled'", "status = 'canceled'")
    broken = database.replay()
    assert broken.statuses == {"cancels-an-open-order": "failed", "leaves-a-shipped-order": "passed"}
    assert "found [[1, 'canceled'], [2, 'shipped']]" in broken.case["reason"]


def test_the_pytest_plugin_sets_up_fixtures(database):
    assert database.record().code == 0
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--aes", "cases"]
    done = subprocess.run(
        command, cwd=database.path, env=database.environment(offline=True), capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr


def test_a_runner_gives_fixtures_to_a_class_as_it_is_built(in_project):
    in_project.write("kit.py", KIT)
    in_project.cases({"context": 1, "fixtures": ["kit:outer"], "expect": {"equals": "outer 1"}})

    class Agent:
        def __init__(self, outer):
            self.outer = outer

        def __call__(self, message):
            return self.outer

    results = asyncio.run(aes.Runner(Agent).run_all(aes.load_cases()))
    assert [result.passed for result in results] == [True]
