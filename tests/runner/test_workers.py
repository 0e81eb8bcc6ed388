"""Workers, shards and clusters give the results of a plain run."""

import json
import os
import sys
import threading
import time

import pytest

from tests.project import CHAT_AGENT, REPOSITORY

AGENT = """
import json, os, urllib.request
def run(message):
    if message == os.environ.get("FATAL"):
        os._exit(3)
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": message}]}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""


def essence(report):
    return [(case["id"], case["status"], case["takes"], case["trials"][0]["output"]) for case in report["cases"]]


@pytest.fixture
def plain(project):
    project.agent(AGENT)
    project.cases(*[{"expect": {"not_contains": "hi 7"}}] * 24)
    return essence(project.record().json)


def test_workers_record_and_replay_as_one_process_does(project, plain):
    project.aes("recordings", "clear", "--yes")
    recorded = project.record("--workers", 2)
    assert (recorded.code, essence(recorded.json)) == (1, plain)
    assert essence(project.replay().json) == plain


def test_a_case_that_kills_its_worker_is_the_only_error(project, plain):
    outcome = project.replay("--workers", 2, "--concurrency", 2, "-k", "c2", env={"FATAL": "hi 21"})
    assert outcome.statuses == {"c2": "passed", "c20": "passed", "c21": "error", "c22": "passed", "c23": "passed"}


def test_a_call_after_its_case_has_ended_is_found_in_a_later_share(project):
    project.agent("""
        import os, threading, urllib.request
        go, threads = threading.Event(), []
        def late():
            go.wait()
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/late")
        def run(message):
            if message == "hi 0":
                threads.append(threading.Thread(target=late))
                threads[0].start()
                return "done"
            if threads:
                go.set()
                threads[0].join()
                open("called", "w").close()
            while not os.path.exists("called"):  # The other worker leaves a case for the first.
                go.wait(0.01)
            return "done"
    """)
    project.cases(*[{"expect": {"equals": "done"}}] * 3)
    outcome = project.live("--workers", 2, "--concurrency", 2)
    assert outcome.statuses == {"c0": "error", "c1": "passed", "c2": "passed"}
    assert "after the case had ended" in outcome.json["cases"][0]["reason"]


def test_workers_run_python_cases_as_they_were_loaded_and_know_their_sentences(project):
    project.agent("import os\ndef run(message): return str(message != str(os.getpid()))")
    project.write(
        "cases/own.py",
        """
        import os
        from aes import case, sentence
        from aes.judge import Verdict
        @sentence("it holds")
        def holds(response, args):
            return Verdict(response == "True")
        @case
        def one(s):
            s.given("query", str(os.getpid())).then("it holds")
        """,
    )
    assert project.live("--workers", 2).statuses == {"one": "passed"}


LIBRARY = """
import os
PID, MODE = os.getpid(), os.environ.get("MODE")
"""
USES_LIBRARY = """
import os
{}
import library
def run(message):
    return f"{{'own' if library.PID == os.getpid() else 'preloaded'}} {{library.MODE}}"
"""


def replayed_in_workers(project, **env):
    env["PYTHONPATH"] = os.pathsep.join(map(str, (REPOSITORY, project.path / "env/site-packages", project.path)))
    project.record("--no-verify", env=env, python=sys.executable)
    project.write(".aes/libraries.txt", "library")
    return project.replay("--workers", 2, env=env, python=sys.executable)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the warm parent")
@pytest.mark.parametrize(
    ("in_library", "in_agent", "answer"),
    [
        ("", "", "preloaded None"),
        ("", "os.environ['MODE'] = 'set'", "own set"),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "", "own None"),
        ("import settings", "", "own None"),
    ],
)
def test_a_library_is_preloaded_only_where_that_changes_nothing(project, in_library, in_agent, answer):
    project.write("env/site-packages/library.py", LIBRARY + in_library)
    project.write("settings.py", "")
    project.agent(USES_LIBRARY.format(in_agent))
    project.cases({"expect": {"contains": " "}})
    assert replayed_in_workers(project).trial["output"] == answer
    assert "library" in project.read(".aes/libraries.txt").replace("!", "").split()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the warm parent")
@pytest.mark.parametrize("client", ["urllib.request", "aiohttp, importlib; importlib.import_module('xml.dom')"])
def test_the_libraries_that_a_run_notes_are_preloaded_though_aes_patches_them(project, client):
    project.write("env/site-packages/library.py", LIBRARY)
    project.agent(USES_LIBRARY.format(f"import {client}"))
    project.cases({"expect": {"contains": " "}})
    env = {"PYTHONPATH": os.pathsep.join(map(str, (REPOSITORY, project.path / "env/site-packages")))}
    project.record(env=env, python=sys.executable)
    assert project.replay("--workers", 2, env=env, python=sys.executable).trial["output"] == "preloaded None"


@pytest.mark.parametrize(
    ("before", "after", "error"),
    [
        ("import xml.dom.minidom", "import xml", "has no attribute 'dom'"),
        ("import xml\nfrom xml.dom import minidom", "import xml.dom", "has no attribute 'minidom'"),
        ("import xml.dom.minidom", "sys.path.insert(0, 'src')\nimport xml.dom.minidom", "the project's own"),
        ("import old, xml.dom.minidom", "warnings.simplefilter('error')\nimport old, xml.dom.minidom", "too old"),
    ],
)
def test_an_edit_to_the_imports_fails_in_workers_as_in_a_new_process(project, before, after, error):
    project.write("src/xml.py", 'raise ValueError("the project\'s own")')
    project.write("env/site-packages/old.py", "import warnings\nwarnings.warn('too old', DeprecationWarning)")
    project.agent(f"import sys, warnings\n{before}\ndef run(message):\n    return xml.dom.minidom.__name__")
    project.cases({"expect": {"contains": "minidom"}})
    env = {"PYTHONPATH": os.pathsep.join(map(str, (REPOSITORY, project.path / "env/site-packages")))}
    assert project.record(env=env, python=sys.executable).code == 0
    assert project.replay("--workers", 2, env=env, python=sys.executable).code == 0
    project.edit("agent.py", before, after)
    outcome = project.replay("--workers", 2, env=env, python=sys.executable)
    assert outcome.code and error in outcome.text


def test_an_import_that_one_case_makes_repeats_no_case_and_is_gone_once_it_is_removed(project):
    project.agent("""
        import xml

        def run(message):
            open("calls.log", "a").write(".")
            if message == "hi 11":
                __import__("xml.dom.minidom")
                return xml.dom.minidom and message
            return message
    """)
    project.cases(*[{"expect": {"contains": "hi"}}] * 12)
    project.record(python=sys.executable)
    for _ in range(2):
        project.write("calls.log", "")
        assert project.replay("--workers", 2, python=sys.executable).code == 0
        assert project.read("calls.log") == "." * 12
    project.edit("agent.py", '__import__("xml.dom.minidom")', "pass")
    assert project.replay("--workers", 2, python=sys.executable).statuses["c11"] == "error"


@pytest.mark.parametrize(
    ("change", "seen"), [("os.environ['MODE'] = 'set'", "set"), ("del os.environ['MODE']", "None")]
)
def test_a_variable_that_a_trial_changes_reaches_a_library_that_it_then_imports(project, change, seen):
    project.write("env/site-packages/library.py", LIBRARY)
    project.agent(f"""
        import os

        def run(message):
            {change}
            import library
            os.environ["MODE"] = "first"
            return str(library.MODE)
    """)
    project.cases({"expect": {"equals": "first"}})
    outcome = replayed_in_workers(project, MODE="first")
    assert (outcome.code, outcome.trial["output"]) == (1, seen)


def test_a_live_trial_that_sets_a_librarys_variable_is_never_made_again(project, provider):
    project.agent(
        CHAT_AGENT.replace("    messages =", "    __import__('os').environ['OPENAI_LOG'] = 'x'\n    messages =")
    )
    project.cases({"expect": {"contains": "good"}})
    provider.say("good", "bad", "good")
    project.record(python=sys.executable)
    assert project.live("--workers", 2, python=sys.executable).statuses == {"c0": "failed"}
    assert len(provider.seen) == 2


def test_shards_split_the_cases_and_merge_joins_them(project, plain):
    for index in (1, 2, 3):
        project.replay("--shard", f"{index}/3", "-o", f"{index}.json")
    assert all(json.loads(project.read(f"{index}.json"))["cases"] for index in (1, 2, 3))
    merged = project.aes("merge", "1.json", "2.json", "3.json", "--format", "json")
    assert (merged.code, essence(merged.json)) == (1, plain)
    assert project.aes("merge", "1.json", "2.json").code == 2
    project.replay("--shard", "3/3", "-k", "c1", "-o", "3.json")
    assert "did not load the same cases" in project.aes("merge", "1.json", "2.json", "3.json").err
    assert project.aes("run", "--shard", "4/3").code == 2


@pytest.mark.slow
def test_a_cluster_gives_the_same_results_with_a_worker_killed(project, plain):
    distributed = pytest.importorskip("distributed")
    project.aes("recordings", "clear", "--yes")
    project.provider.seen.clear()
    echo = project.provider.script
    project.provider.script = lambda seen: time.sleep(0.3) or echo(seen)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, env=project.environment()) as cluster:
        killed = []

        def kill_one():
            while len(project.provider.seen) < 6:
                time.sleep(0.02)
            process = next(iter(cluster.workers.values())).process.process
            killed.append(process.pid)
            os.kill(process.pid, 9)

        threading.Thread(target=kill_one, daemon=True).start()
        outcome = project.record("--cluster", cluster.scheduler_address, "--concurrency", 4, python=sys.executable)
    assert killed
    assert essence(outcome.json) == plain
    assert essence(project.replay().json) == plain
