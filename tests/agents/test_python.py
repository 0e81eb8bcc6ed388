import functools
import signal

import pytest

from aes.agents.loading import load_agent
from aes.core.errors import AesError
from aes.settings import Settings
from tests.project import CHAT_AGENT

FORMS = """
import asyncio, dataclasses, datetime, functools, sqlite3
import pydantic
from aes import Response

def plain(message): return f"hi {message}"
async def coroutine(message): return f"hi {message}"
def generator(message): yield from ("hi", None, " ", message)
async def async_generator(message):
    yield "hi "
    yield message
def wrapped(*args, **kwargs): return coroutine(*args, **kwargs)
async def gives_stream(message): return async_generator(message)
def own_loop(message): return asyncio.run(coroutine(message))
def as_bytes(message): return f"hi {message}".encode()
def as_response(message): return Response(f"hi {message}")
partial = functools.partial(lambda word, message: f"{word} {message}", "hi")

class Class:
    def __call__(self, message): return f"hi {message}"
class AsyncClass:
    async def __call__(self, message): yield f"hi {message}"
instance = Class()
method = instance.__call__

class Counter:
    def __init__(self, context):
        self.db, self.turns = sqlite3.connect(":memory:"), context["start"]
    def __call__(self, message, *, history):
        self.turns += self.db.execute("select 1").fetchone()[0]
        said = [entry["content"] for entry in history]
        history.clear()
        return [self.turns, said]
    def close(self):
        self.db.close()
        open("closed", "a").write("x")

class Order(pydantic.BaseModel):
    day: datetime.date
@dataclasses.dataclass
class Line:
    order: Order
def data(message):
    message["n"] += 1
    return {"n": message["n"], "line": Line(Order(day="2020-01-02"))}

def reports(message, transcript, workspace):
    transcript.add_reasoning("I looked.")
    call = {"name": "find", "arguments": {"q": 1}, "result": "x"}
    return Response(str(workspace), [call], {"input_tokens": 7, "output_tokens": 2}, {"open": True}, {"v": 1})

def add(a, name): return a + name
async def awaits_tool(message, execute_tool): return await execute_tool("add", a=1, name=2)
def runs_tool(message, execute_tool): return asyncio.run(execute_tool("add", a=1, name=2))

async def no_such_tool(message, execute_tool): return await execute_tool("ad")
def gives_object(message): return Class()
def yields_data(message): yield {"text": "hi"}
def raises(message): return 1 / 0
def exits(message): raise SystemExit(0)
def bad_usage(message): return Response("hi", usage="many")
class Unbuildable:
    def __init__(self): raise KeyError("region")
    def __call__(self, message): ...
"""


def run(project, *cases):
    project.agent(FORMS)
    project.settings('tools = ["agent:add"]')
    project.cases(*({"id": name, "agent": f"agent:{name}"} | case for name, case in cases))
    return {case["id"]: case for case in project.live().json["cases"]}


def test_every_form_of_agent_answers(project):
    names = "plain coroutine generator async_generator wrapped gives_stream own_loop as_bytes as_response partial"
    names = [*names.split(), "Class", "AsyncClass", "instance", "method"]
    results = run(project, *((name, {"input": "you", "expect": {"equals": "hi you"}}) for name in names))
    assert {name: case["reason"] or case["status"] for name, case in results.items()} == dict.fromkeys(names, "passed")


def test_extras_and_what_an_agent_reports_reach_the_transcript(project):
    results = run(
        project,
        ("Counter", {"turns": ["a", "b"], "context": {"start": 10}, "trials": 2, "expect": {"contains": "12"}}),
        ("data", {"input": {"n": 1}, "trials": 2, "expect": {"contains": "2020"}}),
        ("reports", {"expect": {"equals": "None"}}),
        *((name, {"expect": {"equals": 3}}) for name in ("awaits_tool", "runs_tool")),
    )
    assert {case["status"] for case in results.values()} == {"passed"}
    turns = {name: [trial["transcript"]["turns"][-1] for trial in case["trials"]] for name, case in results.items()}
    assert [turn["output"] for turn in turns["Counter"]] == [[12, ["a", "[11, []]"]]] * 2
    assert project.read("closed") == "xx"
    assert [turn["output"] for turn in turns["data"]] == [{"n": 2, "line": {"order": {"day": "2020-01-02"}}}] * 2
    (reported,) = turns["reports"]
    assert (reported["reasoning"], reported["state"], reported["metadata"]) == (["I looked."], {"open": True}, {"v": 1})
    assert (reported["usage"]["input_tokens"], reported["tool_calls"][0]["result"]) == (7, "x")
    for name in ("awaits_tool", "runs_tool"):
        calls = results[name]["trials"][0]["tool_calls"]
        assert [(c["name"], c["arguments"], c["result"]) for c in calls] == [("add", {"a": 1, "name": 2}, 3)]


def test_a_broken_agent_is_an_error_even_where_the_check_only_forbids(project):
    causes = {
        "no_such_tool": 'Did you mean "add"?',
        "gives_object": "it returned a Class",
        "yields_data": "it yielded a dict",
        "raises": "ZeroDivisionError",
        "exits": "SystemExit",
        "bad_usage": "Response.usage holds numbers",
        "Unbuildable": "KeyError",
    }
    results = run(project, *((name, {"expect": {"not_contains": "sorry"}}) for name in causes))
    for name, cause in causes.items():
        assert results[name]["status"] == "error"
        assert cause in results[name]["reason"]


@pytest.mark.parametrize(
    ("agent", "said"),
    [(3, "cannot be called"), (dict, "cannot be called"), (lambda: "", "too many"), (lambda a, histroy: "", "history")],
)
def test_what_cannot_be_an_agent_is_refused(agent, said):
    with pytest.raises(AesError, match=said):
        load_agent(agent, Settings())


def test_replay_answers_keeps_only_answers_and_never_imports_the_agent(project):
    project.agent(CHAT_AGENT)
    project.settings('replay = "answers"')
    project.cases({"turns": ["a", "b"], "expect": {"equals": "echo: b"}})
    assert project.record().code == 0
    assert "Be brief" not in project.read("recordings/suite/c0.json")
    project.agent("raise ImportError")
    replayed = project.replay()
    assert (replayed.code, replayed.trial["answers_only"], replayed.trial["usage"]["input_tokens"]) == (0, True, 20)
    project.cases({"turns": ["other", "b"], "expect": {"equals": "echo: b"}})
    assert project.replay().statuses == {"c0": "stale"}


def test_a_task_gives_its_mapping_or_its_prompt_as_the_agent_asks(project):
    project.agent("def whole(task): return task\ndef named(prompt): return prompt\ndef typed(task: str): return task")
    grader = "{type: string_match, params: {pattern: Mend, mode: contains}}"
    project.write("cases/task.yaml", f"task: {{id: t, input: {{prompt: Mend it, n: 1}}, graders: [{grader}]}}")
    outputs = [
        project.live("--agent", a).trial["output"] for a in ("agent:whole", "agent:named", "agent:typed", "cmd:cat")
    ]
    assert "prompt" in str(outputs[0])
    assert outputs[1:] == ["Mend it"] * 3


MADE_AT_IMPORT = """
import asyncio, signal, sqlite3, threading, time

database = sqlite3.connect(":memory:")
running = []

def run(message):
    running.append(message)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    asyncio.run(asyncio.sleep(0.01))
    together = len(running)
    running.remove(message)
    return f"{database.execute('select 7').fetchone()[0]} alone={together == 1}"
"""


def test_a_plain_def_has_the_main_thread_to_itself_in_replay_and_with_a_concurrency_of_one(project):
    project.agent(MADE_AT_IMPORT)
    project.cases(*[{"trials": 2, "expect": {"equals": "7 alone=True"}}] * 4)
    assert project.record("--concurrency", 1).code == 0
    assert project.replay().code == 0
    assert project.replay("--workers", 2).code == 0
    for on_threads in (project.replay("--concurrency", 2), project.live()):
        assert "concurrency = 1" in on_threads.case["reason"]


def test_a_single_trial_has_the_main_thread_unless_a_concurrency_is_given(project):
    project.agent(MADE_AT_IMPORT)
    project.cases({"expect": {"equals": "7 alone=True"}}, {"skip": True, "expect": {"equals": "7"}})
    project.settings("[variants.same]")
    recorded = project.record()
    assert (recorded.code, "second one failed" in recorded.text) == (0, False)
    assert project.live("--workers", 2).code == 0
    assert "thread" not in project.aes("compare", "--variant", "same").text
    assert project.live("--concurrency", 2).code == 1


BOUND_TO_A_THREAD = """
import asyncio, signal, sqlite3

database = sqlite3.connect(":memory:")

def query(message): return database.execute("select 'ok'").fetchone()[0]
def alarm(message): return signal.signal(signal.SIGALRM, signal.SIG_IGN) and "ok" or "ok"
def loop(message): return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "ok"))
def quotes(message): return "ok: SQLite objects created in a thread can only be used in that same thread"

def wraps(message):
    try:
        return query(message)
    except sqlite3.Error as error:
        raise RuntimeError("the lookup failed") from error

def swallows(message):
    try:
        return query(message)
    except sqlite3.Error as error:
        return f"ok, but: {error}"

asyncio.set_event_loop(asyncio.new_event_loop())
"""


def test_an_error_that_comes_of_running_on_a_thread_names_the_setting_that_mends_it(project):
    project.agent(BOUND_TO_A_THREAD)
    names = ("quotes", "query", "alarm", "loop", "wraps", "swallows")
    project.cases(*({"id": name, "agent": f"agent:{name}", "expect": {"contains": "ok"}} for name in names))
    quoting, *others = project.record().json["cases"]
    assert quoting["status"] == "passed"
    (setting,) = {case["reason"].partition("set in aes.toml: ")[2].partition("\n")[0] for case in others}
    project.settings(setting)
    recorded = project.record()
    assert (recorded.code, "second one failed" in recorded.text, project.replay().code) == (0, False, 0)
    project.edit("agent.py", "select 'ok'", "select 'no'")
    assert project.replay().statuses["query"] == "failed"


def test_an_agent_that_yields_without_end_is_stopped_at_the_limit(project):
    project.agent("""
        def words(message):
            while True:
                yield "and so on" * 1000

        async def nothing(message):
            while True:
                yield None
    """)
    project.cases(*({"agent": f"agent:{name}", "expect": {"contains": "on"}} for name in ("words", "nothing")))
    assert all("the limit of 64 MB or 1,000,000 pieces" in case["reason"] for case in project.live().json["cases"])


@pytest.mark.parametrize(
    "hang",
    [
        "time.sleep(60)",
        "threading.Event().wait()",
        "while True: pass",
        "while True:\n        try: time.sleep(60)\n        except BaseException: pass",
        "asyncio.run(asyncio.sleep(60))",
    ],
)
def test_a_plain_def_on_the_main_thread_times_out_and_the_next_case_runs(project, hang):
    project.agent(
        f"import asyncio, threading, time\ndef run(message):\n    if message == 'ok': return 'ok'\n    {hang}"
    )
    project.cases({"timeout": 0.3, "expect": {"contains": "ok"}}, {"input": "ok", "expect": {"contains": "ok"}})
    outcome = project.live("--concurrency", 1)
    assert (outcome.trial["fault"], outcome.statuses["c1"]) == ("timeout", "passed")


def test_a_judge_and_a_fixture_of_a_plain_def_share_the_main_thread_and_time_out_there(project):
    project.agent("def run(message, db):\n    return str(db.execute('select 7').fetchone()[0])")
    project.write(
        "support.py",
        """
        import sqlite3, time
        from aes import register_judge

        connection = sqlite3.connect(":memory:")

        def db():
            yield connection

        @register_judge
        class Slow:
            name = "slow"

            def evaluate(self, response, expect, db):
                db.execute("select 1")
                time.sleep(60)
        """,
    )
    project.settings('concurrency = 1\ntimeout = 0.5\nfixtures = ["support:db"]\nplugins = ["support"]')
    project.cases({"expect": {"judge": "slow"}}, {"expect": {"equals": "7"}})
    outcome = project.live()
    assert ("no verdict within 0.5 s" in outcome.case["reason"], outcome.statuses["c1"]) == (True, "passed")


def test_a_fork_that_exits_inside_a_plain_def_does_not_go_on_as_a_second_aes(project):
    project.agent(
        """
        import os, sys

        def run(message):
            if (child := os.fork()) == 0:
                sys.exit(3)
            return str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    )
    project.cases({"expect": {"equals": "3"}})
    assert project.live("--concurrency", 1).statuses == {"c0": "passed"}


@pytest.mark.parametrize("command", ["run", "mutate"])
def test_ctrl_c_stops_a_plain_def_on_the_main_thread(project, command):
    project.agent("""
        import os, time

        def run(message):
            while os.environ.get("HANG"):
                try:
                    os.write(2, b"hanging\\n")
                    time.sleep(60)
                except KeyboardInterrupt:
                    pass
            return "ok"
    """)
    project.cases({"expect": {"contains": "ok"}})
    assert project.record().code == 0
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = project.start(command, offline=True, env={"HANG": "1"}, preexec_fn=as_in_a_terminal)
    next(line for line in process.stderr if "hanging" in line)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    assert process.returncode == 130


def test_a_plain_def_neither_excuses_nor_uses_up_the_time_of_an_async_case(project):
    project.agent("""
        import asyncio, os, time

        def run(message):
            time.sleep(1.5 * ("SLOW" in os.environ))
            return "ok"

        async def waits(message):
            await asyncio.sleep(1.4 * ("SLOW" in os.environ))
            return "ok"

        async def limits_itself(message):
            async with asyncio.timeout(1):
                for _ in range(4):
                    await asyncio.sleep(0.02)
            return "ok"
    """)
    ok = {"expect": {"equals": "ok"}}
    project.cases(ok | {"agent": "agent:waits", "timeout": 1}, ok | {"agent": "agent:limits_itself"}, ok)
    assert project.record().code == 0
    assert project.replay(env={"SLOW": "1"}).statuses == {"c0": "error", "c1": "passed", "c2": "passed"}


def test_an_async_agent_behind_a_plain_wrapper_runs_its_tools_side_by_side_and_in_its_time(project):
    project.agent("""
        import asyncio, threading, time

        together = threading.Barrier(2)

        def slow(seconds):
            together.wait(5)
            time.sleep(seconds)

        async def answer(message, execute_tool):
            await asyncio.gather(*(execute_tool("slow", seconds=float(message)) for _ in range(2)))
            return "ok"

        def run(message, execute_tool):
            return answer(message, execute_tool)
    """)
    project.settings('tools = ["agent:slow"]\nconcurrency = 1')
    project.cases(
        {"input": "0", "expect": {"equals": "ok"}}, {"input": "3", "timeout": 0.5, "expect": {"equals": "ok"}}
    )
    assert project.live().statuses == {"c0": "passed", "c1": "error"}


def test_a_plain_def_may_leave_a_loop_of_its_own_running_between_turns_as_playwright_does(project):
    project.agent("""
        import asyncio

        class Browsing:
            def __init__(self):
                self.loop = asyncio.new_event_loop()
                asyncio._set_running_loop(self.loop)

            def __call__(self, message):
                return str(asyncio.get_running_loop() is self.loop)

            def close(self):
                asyncio._set_running_loop(None)
    """)
    project.cases(*[{"agent": "agent:Browsing", "expect": {"equals": "True"}}] * 2)
    assert project.live("--concurrency", 1).statuses == {"c0": "passed", "c1": "passed"}


def test_a_slow_import_on_the_main_thread_times_out_only_the_first_case(project):
    project.write("heavy.py", "import time\ntime.sleep(1)")
    project.agent("def run(message):\n    import heavy\n    return 'ok'")
    project.cases(*[{"timeout": 0.5, "expect": {"equals": "ok"}}] * 2)
    assert project.live("--concurrency", 1).statuses == {"c0": "error", "c1": "passed"}


def test_a_signal_does_not_wait_for_a_judge_on_the_main_thread(project):
    project.agent("""
        import os, time
        from aes import register_judge

        @register_judge
        class Slow:
            name = "slow"

            def evaluate(self, response, expect):
                os.write(2, b"judging\\n")
                time.sleep(100)

        def run(message):
            return "ok"
    """)
    project.settings('plugins = ["agent"]\nconcurrency = 1')
    project.cases({"expect": {"judge": "slow"}})
    process = project.start("run")
    next(line for line in process.stderr if "judging" in line)
    process.terminate()
    process.communicate(timeout=30)
    assert process.returncode == 130


def test_a_plain_def_cannot_keep_the_signals_that_stop_aes(project):
    project.agent("""
        import os, signal, time

        def run(message):
            if message == "first":
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            else:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            return "ok"
    """)
    project.cases({"input": "first", "expect": {"equals": "ok"}}, {"expect": {"equals": "ok"}})
    outcome = project.live("--concurrency", 1)
    assert (outcome.code, outcome.statuses) == (130, {"c0": "passed"})


@pytest.mark.slow
def test_native_code_that_cannot_be_interrupted_ends_the_run_red(project):
    project.agent("""
        import sqlite3

        def run(query):
            return sqlite3.connect(":memory:").execute(query).fetchone()[0]
    """)
    endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
    ok = {"expect": {"equals": "ok"}}
    project.cases({"input": "SELECT 'ok'"} | ok, {"input": endless, "timeout": 0.2} | ok)
    outcome = project.live("--concurrency", 1, "--output", "junit.xml")
    assert (outcome.code, "time is up at agent.py:4" in outcome.err) == (1, True)
    assert (outcome.statuses, outcome.json["run"]["complete"]) == ({"c0": "passed"}, False)
    assert any(mark in project.read("junit.xml") for mark in ("<error", "<failure"))
