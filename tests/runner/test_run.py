"""Deadlines, isolation, filters, signals and what an agent prints."""

import json
import os
import signal
import sqlite3
import sys
import time

import pytest

OK = {"expect": {"equals": "ok"}}


def named(project, *names, **more):
    project.cases(*({"id": name, "input": name} | OK | more for name in names))


def test_no_cases_trouble_touches_another(project):
    project.agent("""
        import asyncio, sys, time
        def run(message):
            if message == "hangs": time.sleep(600)
            if message == "exits": sys.exit(0)
            if message == "interrupts": raise KeyboardInterrupt
            if message == "cancels": raise asyncio.CancelledError
            if message == "stops": raise StopIteration
            return "ok"
    """)
    project.cases(
        {"id": "hangs", "input": "hangs", "timeout": 0.3} | OK,
        *({"id": n, "input": n} | OK for n in ("exits", "interrupts", "cancels", "stops", "fine")),
    )
    outcome = project.live("--concurrency", 1)
    assert [case["trials"][0]["fault"] for case in outcome.json["cases"]] == ["timeout", *["crash"] * 4, None]
    assert outcome.json["summary"]["trials"] == {"passes": 1, "trials": 6}
    assert outcome.code == 1


def test_an_async_agent_cannot_outlast_its_deadline(project):
    project.agent("""
        import asyncio, time
        async def run(message):
            if message == "blocks": time.sleep(600)
            try:
                await asyncio.sleep(600 if message == "ignores" else 0.05)
            except asyncio.CancelledError:
                pass
            return "ok"
    """)
    named(project, "fine", "blocks", "ignores", timeout=1)
    outcome = project.live()
    assert outcome.statuses == {"fine": "passed", "blocks": "error", "ignores": "error"}
    blocked = outcome.json["cases"][1]["trials"][0]
    assert blocked["fault"] == "timeout"
    assert "blocks the event loop at agent.py:3" in blocked["warnings"][0]


def test_concurrency_is_reached_and_not_passed(project):
    project.agent("""
        import threading
        meeting, places = threading.Barrier(4, timeout=20), threading.Semaphore(4)
        def run(message):
            assert places.acquire(blocking=False)
            meeting.wait()
            places.release()
            return "ok"
    """)
    named(project, *"abcdef", trials=2)
    assert project.live("--concurrency", 4).code == 0


@pytest.mark.parametrize("mode", ["live", "replay"])
def test_sync_agents_that_wait_for_each_other_all_get_a_thread_even_after_many_quick_ones(project, mode):
    project.agent("""
        import threading
        together = threading.Barrier(4)
        def run(message):
            if message == "meets":
                together.wait()
            return "ok"
    """)
    project.cases(*[OK] * 40, *[{"input": "meets", "timeout": 10} | OK] * 4)
    if mode == "replay":
        project.record("--no-verify")
    assert set(getattr(project, mode)("--concurrency", 8).statuses.values()) == {"passed"}


def test_replayed_agents_that_spin_until_each_other_has_begun_all_get_a_thread(project):
    project.agent("""
        begun = set()
        def run(message):
            begun.add(message)
            while message.startswith("spins") and not {"spins 0", "spins 1", "spins 2"} <= begun:
                pass
            sum(range(100_000))
            return "ok"
    """)
    project.cases(*[OK] * 40, *({"input": f"spins {number}", "timeout": 20} | OK for number in range(3)))
    project.record("--no-verify")
    assert set(project.replay("--concurrency", 8).statuses.values()) == {"passed"}


def test_filters(project):
    project.agent("def run(message): return 'ok'")
    project.cases({"tags": ["Smoke"]} | OK, OK, {"skip": "later"} | OK)
    assert project.live().statuses == {"c0": "passed", "c1": "passed", "c2": "skipped"}
    assert list(project.live("--tag", "smoke").statuses) == ["c0"]
    assert list(project.live("-k", "c1").statuses) == ["c1"]
    nothing = project.aes("run", "--tag", "smoky")
    assert (nothing.code, "Smoke" in nothing.err) == (2, True)


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("def runs(message): ...", 2, 'Did you mean "runs"?'),
        ("def run(): ...", 2, "An agent takes the case's input"),
        ("import missing_library", 1, "No module named 'missing_library'"),
    ],
)
def test_an_agent_that_cannot_be_loaded(project, source, code, message):
    project.agent(source)
    project.cases(OK)
    outcome = project.aes("run")
    assert (outcome.code, message in outcome.text) == (code, True), outcome.text


def test_what_an_agent_prints_is_kept_and_never_corrupts_json(project):
    project.agent("""
        import os, sys
        print("importing")
        def run(message):
            print("thinking about", message)
            os.write(1, b"from a child")
            return "ok"
    """)
    named(project, "a", "b")
    printed = [case["trials"][0]["transcript"]["printed"] for case in project.live().json["cases"]]
    assert printed == ["thinking about a\n", "thinking about b\n"]


def test_fail_fast_and_last_failed(project):
    project.agent("def run(message): return 'no' if message == 'b' else 'ok'")
    named(project, *"abcdefgh")
    stopped = project.live("--fail-fast", "--concurrency", 1)
    assert (stopped.code, stopped.statuses) == (1, {"a": "passed", "b": "failed"})
    assert project.live("--last-failed").statuses == {"b": "failed"} | dict.fromkeys("cdefgh", "passed")
    assert project.live("--last-failed").statuses == {"b": "failed"}


def test_fail_fast_starts_no_case_after_the_one_that_failed_has_ended(project):
    project.agent("""
        async def run(message):
            with open("calls.log", "a") as log:
                log.write(message)
            return "no" if message == "a" else "ok"
    """)
    named(project, *"abcdefgh")
    assert project.live("--fail-fast", "--concurrency", 3).code == 1
    assert (project.path / "calls.log").read_text() == "abc"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_finished_cases_and_resume_runs_the_rest(project, number):
    project.agent("""
        import os, pathlib, time
        def run(message):
            with open("calls.log", "a") as log:
                log.write(message)
            if message == "c" and "STALL" in os.environ:
                time.sleep(1.1)
                pathlib.Path("stalled").touch()
                time.sleep(600)
            return "ok"
    """)
    named(project, *"abcde")
    process = project.start("record", "--no-verify", "--concurrency", 1, env={"STALL": "1"})
    while not (project.path / "stalled").exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == (-9 if number == signal.SIGKILL else 130)
    database = sqlite3.connect(project.path / ".aes/history.sqlite")
    assert database.execute("SELECT id FROM trials ORDER BY id").fetchall() == [("a",), ("b",)]
    assert project.aes("baseline", "save").code == 2
    resumed = project.record("--no-verify", "--concurrency", 1, "--resume")
    assert (resumed.code, list(resumed.statuses), project.read("calls.log")) == (0, list("abcde"), "abccde")
    assert project.replay().code == 0


def test_resume_refuses_changed_code(project):
    project.agent("def run(message): return 'no'")
    named(project, "a", "b")
    project.live("--fail-fast", "--concurrency", 1)
    os.utime(project.path / "agent.py", (time.time() + 5,) * 2)
    outcome = project.aes("run", "--resume")
    assert (outcome.code, "agent.py has changed" in outcome.err) == (2, True)


def test_resume_refuses_another_agent_and_any_file_edited_since_but_not_its_own_report(project):
    project.agent("def run(message): return open('prompt.txt').read() if message == 'a' else 'no'\nother = run")
    project.write("prompt.txt", "ok")
    named(project, *"abc")
    stop = ("--fail-fast", "--concurrency", 1, "-o", "report.json")
    project.live(*stop)
    assert "another agent" in project.live("--resume", "--agent", "agent:other").err
    assert project.live("--resume", "-o", "report.json").statuses == {"a": "passed", "b": "failed", "c": "failed"}
    project.live(*stop)
    project.write("prompt.txt", "broken")
    outcome = project.live("--resume", *stop)
    assert (outcome.code, "prompt.txt has changed" in outcome.err) == (2, True)


@pytest.mark.parametrize("ending", ["os._exit(0)", "atexit.register(os._exit, 0)"])
def test_an_agent_that_ends_the_process_cannot_make_it_green(project, ending):
    project.agent(f"import atexit, os\ndef run(message):\n    {ending}\n    return 'no'")
    project.cases(OK)
    assert project.live().code == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_one_signal_stops_async_agents_that_block_the_loop(project, number):
    project.agent("import time\nasync def run(message):\n    open('began', 'w').close()\n    time.sleep(600)")
    named(project, *"abc")
    # Under nohup, aes would inherit an ignored SIGHUP, and leave it so.
    process = project.start("run", "--format", "json", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    while not (project.path / "began").exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(number)
    out, _ = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["cases"]) == (130, [])


def test_short_blocks_of_the_loop_time_out_no_other_case(project):
    project.agent("""
        import asyncio, time
        async def run(message):
            await asyncio.sleep(0.1 if message == "a" else 0)
            time.sleep(0 if message == "a" else 0.2)
            return "ok"
    """)
    named(project, *"abcdefgh", timeout=1)
    assert set(project.live().statuses.values()) == {"passed"}


@pytest.mark.slow
def test_an_agent_that_hangs_as_it_closes_times_out(project):
    project.agent("""
        import time
        class run:
            def __call__(self, message): return "ok"
            def close(self): time.sleep(600)
    """)
    named(project, "a", timeout=1)
    assert project.live().trial["fault"] == "timeout"


def test_cyrillic_and_emoji_are_readable_under_an_ascii_locale(project):
    project.agent("def run(message): return message")
    project.write("cases/чай.yaml", "cases: [{id: привет, input: Привет 🍵, expect: {contains: пока}}]")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    outcome = project.aes("record", env=ascii_only, python=sys.executable)
    assert (outcome.code, "Привет 🍵" in outcome.out) == (1, True), outcome.text
    (recording,) = project.path.glob("recordings/чай/*.json")
    assert "Привет 🍵" in recording.read_text(encoding="utf-8")
