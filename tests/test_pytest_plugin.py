import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from tests.project import Outcome
from tests.provider import Raw, Say

AGENT = """
import os
import httpx

SYSTEM = "Be brief."
KEY = os.environ["OPENAI_API_KEY"]

def request(message):
    body = {"model": "m", "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]}
    return {"url": os.environ["OPENAI_BASE_URL"] + "/chat/completions", "json": body, "headers": {"x-api-key": KEY}}

def run(message):
    return httpx.post(**request(message)).json()["choices"][0]["message"]["content"]
"""


def run_pytest(project, *args, offline=True, fresh=False, env=None):
    """In a fork of this process, as `aes` is run, unless a `fresh` interpreter is asked for."""
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"} | (env or {})
    args = ["-p", "aes.pytest_plugin", "-p", "no:cacheprovider", "-rA", *args]
    if fresh or not hasattr(os, "fork"):
        options = {"cwd": project.path, "env": project.environment(offline, env), "timeout": 300}
        ran = subprocess.run([sys.executable, "-m", "pytest", *args], capture_output=True, text=True, **options)
        done = Outcome(ran.returncode, ran.stdout, ran.stderr)
    else:
        with mock.patch("aes.cli.main", lambda: sys.exit(int(pytest.main(args)))):
            done = project.aes(offline=offline, env=env)
    done.outcomes = {
        (name, word) for word, name in re.findall(r"(?m)^(PASSED|FAILED|XFAIL|ERROR) \S+?::(\S+)", done.out)
    }
    return done


@pytest.fixture
def recorded(project):
    project.agent(AGENT)
    project.cases(
        {"id": "good", "expect": {"contains": "echo"}, "tags": ["smoke"]},
        {"id": "known", "expect": {"contains": "never"}},
        {"id": "later", "expect": {"contains": "echo"}, "skip": "not yet"},
    )
    assert project.record().code == 1
    return project


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_cases_are_tests_and_the_baseline_excuses_only_known_failures(recorded, workers):
    assert recorded.aes("baseline", "save").code == 0
    recorded.write("test_plain.py", "import os\ndef test_plain(): assert 'OPENAI_API_KEY' not in os.environ")
    done = run_pytest(recorded, "--aes", "-p", "xdist.plugin", "-n", str(workers), fresh=bool(workers))
    assert done.outcomes == {("good", "PASSED"), ("known", "XFAIL"), ("test_plain", "PASSED")}, done.text
    assert done.code == 0 and "replaying offline" in done.text and "not yet" in done.text

    recorded.edit("cases/suite.yaml", "contains: never", "contains: other")
    done = run_pytest(recorded, "--aes", "cases")
    assert done.outcomes == {("good", "PASSED"), ("known", "FAILED")}
    assert done.code == 1 and 'expected "other"' in done.text


def test_a_changed_prompt_fails_with_its_lines(recorded):
    recorded.edit("agent.py", "Be brief.", "Be terse.")
    recorded.write("pytest.ini", "[pytest]\ntestpaths = tests")
    recorded.write("tests/test_plain.py", "def test_plain(): pass")
    # pytest would not look in a folder of this name.
    recorded.write("cases/build/more.yaml", "cases: [{id: deep, input: x, tags: [smoke], expect: {contains: x}}]")
    done = run_pytest(recorded, "--aes", "-k", "smoke")
    assert done.outcomes == {("good", "FAILED"), ("deep", "FAILED")}, done.text
    assert "+ Be terse." in done.text and "aes record" in done.text


def test_a_run_that_judges_nothing_and_a_bad_file_are_not_green(recorded):
    done = run_pytest(recorded, "--aes", "cases/suite.yaml::later")
    assert done.code == 1 and "nothing was judged" in done.text
    recorded.edit("cases/suite.yaml", "contains: never", "contain: never")
    done = run_pytest(recorded, "--aes", "cases")
    assert done.code == 4 and 'Did you mean "contains"' in done.text and "Traceback" not in done.text


def test_unused_it_imports_and_patches_nothing(project):
    project.write("cases/broken.yaml", "cases: [")
    project.write(
        "test_plain.py",
        """
        import sys, threading
        def test_plain():
            assert {m[4:] for m in sys.modules if m.startswith("aes.")} == {"pytest_plugin", "core", "core.errors", "version"}
            assert "pydantic" not in sys.modules and not hasattr(threading.Thread.start, "__wrapped__")
        """,
    )
    done = run_pytest(project, fresh=True)
    assert done.outcomes == {("test_plain", "PASSED")} and "aes:" not in done.text, done.text


TESTS = """
import asyncio
import unittest
import httpx
import pytest

@pytest.fixture
def agent(aes_tape):
    import agent
    return agent

@pytest.mark.parametrize("word", ["a/b", "c"])
def test_echo(agent, word):
    assert agent.run(word) == f"echo: {word}"

def test_async(agent):
    async def ask():
        async with httpx.AsyncClient() as client:
            return await client.post(**agent.request("async"))
    assert "echo: async" in asyncio.run(ask()).text

def test_swallows(agent):
    try:
        agent.run("first")
    except Exception:
        pass

def test_two(agent):
    agent.run("one")
    agent.run("two")

def test_hidden(agent):
    assert "cust_" not in agent.run("who?")

def test_skips_when_offline(agent):
    try:
        agent.run("first")
    except Exception:
        pytest.skip("no network")

@pytest.mark.xfail
def test_expected(agent):
    int(agent.run("first"))

@pytest.fixture
def absent(aes_tape):
    pytest.skip("not installed")

def test_skipped_by_a_fixture(absent): pass

@pytest.mark.usefixtures("aes_tape")
class Old(unittest.TestCase):
    def test_hidden(self):
        import agent
        self.assertNotIn("cust_", agent.run("who?"))
"""


def test_the_fixture_records_and_replays_strictly(project, provider):
    project.agent(AGENT)
    project.settings('redact = ["cust_[0-9]+"]')
    project.write("test_agent.py", TESTS)
    provider.script = lambda seen: Say("cust_42") if seen.last == "who?" else f"echo: {seen.last}"
    done = run_pytest(project, "--aes-record", offline=False)
    unpassed = {name for name, word in done.outcomes if word != "PASSED"}
    assert unpassed == {"test_hidden", "Old::test_hidden", "test_expected"}, done.text
    files = {path: path.read_text() for path in project.path.glob("__recordings__/test_agent/*.json")}
    assert len(files) == 9 and not re.search("sk-scripted|cust_42", "".join(files.values()))

    project.edit("test_agent.py", '"first"', '"changed"')
    project.edit("test_agent.py", '    agent.run("two")\n', "\ndef test_new(agent): pass\n")
    done = run_pytest(project)
    assert {(name, word) for name, word in done.outcomes if word != "PASSED"} == {
        ("test_swallows", "FAILED"),
        ("test_two", "ERROR"),
        ("test_new", "FAILED"),
        ("test_hidden", "FAILED"),
        ("Old::test_hidden", "FAILED"),
        ("test_skips_when_offline", "FAILED"),
        ("test_expected", "FAILED"),
    }, done.text
    assert {("test_async", "PASSED"), ("test_echo[a/b]", "PASSED")} <= done.outcomes
    for words in ("+ changed", "no longer made", "there is no recording", "redacted text", "pytest --aes-record"):
        assert words in done.text

    provider.seen.clear()
    provider.say(Raw({"error": "down"}, 500))
    done = run_pytest(project, "--aes-record", "-k", "echo or swallows", offline=False)
    assert ("test_swallows", "ERROR") in done.outcomes and "not saved" in done.text
    assert [seen.last for seen in provider.seen] == ["changed"]
    assert files == {path: path.read_text() for path in files}


def test_a_queues_worker_that_one_test_starts_serves_later_ones(project):
    project.agent(AGENT)
    project.write(
        "test_worker.py",
        """
        import functools, queue, threading

        jobs, answers = queue.Queue(), queue.Queue()

        def serve():
            from agent import run
            while True:
                answers.put(run(jobs.get()))

        @functools.cache
        def start():
            threading.Thread(target=serve, daemon=True).start()

        def ask(message):
            start()
            jobs.put(message)
            return answers.get(timeout=10)

        def test_first(aes_tape):
            assert ask("one") == "echo: one"

        def test_second(aes_tape):
            assert ask("two") == "echo: two"
        """,
    )
    assert run_pytest(project, "--aes-record", offline=False).code == 0
    assert "two" in project.read("__recordings__/test_worker/test_second.json")
    assert run_pytest(project).code == 0


SERVERS = {
    "threads": """
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.wfile.write(answer(self.path))

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_port
    """,
    "asyncio": """
        async def handle(reader, writer):
            head = await reader.readuntil(b"\\r\\n\\r\\n")
            writer.write(await asyncio.to_thread(answer, head.split()[1].decode()))
            writer.close()

        async def serve():
            await (await asyncio.start_server(handle, sock=listener)).serve_forever()

        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
        return listener.getsockname()[1]
    """,
}
SERVED = """
import asyncio, functools, http.server, socket, threading
import httpx, pytest

def answer(path):
    from agent import run
    return b"HTTP/1.0 200 OK\\r\\n\\r\\n" + run(path).encode()

@pytest.mark.parametrize("word", ["one", "two"])
def test_served(aes_tape, word):
    assert httpx.get(f"http://localhost:{port()}/{word}").text == f"echo: /{word}"

@functools.cache
def port():
"""


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_one_test_starts_serves_later_ones(project, kind):
    project.agent(AGENT)
    project.settings('allow_hosts = ["localhost"]')
    project.write("test_server.py", SERVED + SERVERS[kind])
    recorded = run_pytest(project, "--aes-record", offline=False)
    assert recorded.code == 0, recorded.text
    assert run_pytest(project).code == 0
    project.edit("agent.py", "Be brief.", "Be kind.")
    assert ("test_served[two]", "FAILED") in run_pytest(project).outcomes


def test_cases_are_recorded_on_the_main_thread(project):
    project.agent("""
        import sqlite3

        database = sqlite3.connect(":memory:")

        def run(message):
            return database.execute("select 'ok'").fetchone()[0]
    """)
    project.cases(*[{"expect": {"equals": "ok"}}] * 2)
    assert run_pytest(project, "--aes", "--aes-record").code == 0
