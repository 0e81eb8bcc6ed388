"""`aes redact` removes a value from all that is stored, and the project replays as it did."""

import contextlib
import json
import os
import re
import signal
import sqlite3
from pathlib import Path

from tests.project import CHAT_AGENT
from tests.provider import Raw

YES = json.dumps({"reason": "It names cust_777.", "answer": "yes"})


def leaks(project):
    return set(re.findall(r"cust_\d+|ann@shop|Hunter2-\w+", project.on_disk()))


def add_patterns(project, *patterns):
    rest = re.sub(r"(?m)^redact = .*\n", "", project.read("aes.toml"))
    project.write("aes.toml", f"redact = {json.dumps(patterns)}\n{rest}")


def test_a_later_pattern_leaves_no_trace_and_replay_stays_green(project, provider):
    project.agent(CHAT_AGENT + f"\nimport httpx2\nhttpx2.get('{provider.url}/owner/cust_555')")
    project.settings('judge_model = "openai:m"')
    add_patterns(project, "ann@shop")
    provider.script = lambda seen: (
        Raw({}) if "owner" in seen.path else YES if "response_format" in seen.body else "It is cust_777, of ann@shop."
    )
    project.cases(
        {"id": "forbids", "expect": {"not_contains": "sorry"}, "trials": 2},
        {"id": "judged", "input": "I am cust_111", "expect": {"questions": "Good?"}},
        {"id": "labelled", "expect": {"human": "Kind?"}},
        {"id": "known", "expect": {"contains": "refund"}},
    )
    project.record()
    project.aes("review", stdin="y\n")
    project.replay()
    assert project.aes("baseline", "save", "--accept", "for cust_999").code == 0
    takes = [case["takes"] for case in project.replay().json["cases"]]

    add_patterns(project, "ann@shop", r"cust_\d+")
    outcome = project.aes("redact", offline=True)
    assert (outcome.code, leaks(project)) == (0, set()), outcome.text
    replayed = project.replay()
    assert replayed.code == 0, replayed.text
    assert [case["takes"] for case in replayed.json["cases"]] == takes
    assert project.aes("redact", "--format", "json", offline=True).json["files"] == []


def test_a_label_counts_for_its_own_answer_before_the_files_are_redacted(project, provider):
    project.agent()
    provider.say("It is cust_777.")
    project.cases({"expect": {"human": "Kind?"}})
    project.record()
    project.aes("review", stdin="y\n")
    add_patterns(project, r"cust_\d+")
    assert project.replay().case["status"] == "passed"
    assert "No answer in this run awaits review" in project.aes("review").out
    provider.say("It is cust_888.")
    assert project.live().case["status"] == "pending"


def test_a_failure_on_the_hidden_text_does_not_turn_green(project, provider):
    project.agent()
    provider.say("It is cust_777.")
    project.cases({"expect": {"not_contains": "cust_"}})
    project.record()
    add_patterns(project, r"cust_\d+")
    outcome = project.aes("redact", offline=True)
    assert (outcome.code, leaks(project)) == (1, set())
    assert "suite/c0" in outcome.out
    assert project.replay().code == 1


def test_a_value_that_is_now_known_for_a_secret_goes_from_orphans_and_deleted_runs_too(project, provider):
    project.agent()
    provider.say("Use Hunter2-abc. " * 2000)
    project.cases({"expect": {"contains": "Use"}}, {"expect": {"contains": "Use"}})
    project.record()
    project.cases({"expect": {"contains": "Use"}})
    with contextlib.closing(sqlite3.connect(project.path / ".aes/history.sqlite")) as database, database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("DELETE FROM trials WHERE id = 'c1'")
    assert project.aes("redact", offline=True, env={"SHOP_TOKEN": "Hunter2-abc"}).code == 0
    assert leaks(project) == set()
    assert project.replay().code == 0


def test_a_file_that_cannot_be_read_is_named_and_left(project):
    project.agent()
    project.cases({"input": "cust_1", "expect": {"contains": "echo"}})
    project.record()
    cut = project.read("recordings/suite/c0.json")[:-20]
    project.write("recordings/suite/c0.json", cut)
    add_patterns(project, r"cust_\d+")
    outcome = project.aes("redact", offline=True)
    assert (outcome.code, "recordings/suite/c0.json" in outcome.out) == (1, True)
    assert project.read("recordings/suite/c0.json") == cut


def test_a_value_from_a_shared_reply_still_matches_in_a_prompt_and_another_does_not(project, provider):
    owner = ["cust_555"]
    provider.script = lambda seen: Raw({"owner": owner[0]}) if "owner" in seen.path else "Fine."
    project.agent(CHAT_AGENT + f"\nimport httpx2\nSYSTEM = httpx2.get('{provider.url}/owner').json()['owner']")
    project.cases({"expect": {"contains": "Fine"}}, {"expect": {"contains": "Fine"}})
    project.record()
    add_patterns(project, r"cust_\d+")
    assert project.aes("redact", offline=True).code == 0
    assert (project.replay().code, leaks(project)) == (0, set())
    owner[0] = "cust_556"
    project.record("-k", "c0")
    assert project.replay().statuses == {"c0": "passed", "c1": "stale"}


def test_a_kill_after_any_file_loses_nothing(project, provider, monkeypatch):
    project.agent()
    provider.say("It is cust_777.")
    project.cases({"expect": {"not_contains": "sorry"}}, {"expect": {"not_contains": "sorry"}})
    project.record()
    add_patterns(project, r"cust_\d+")
    rename = Path.replace
    with monkeypatch.context() as killing:
        killing.setattr(Path, "replace", lambda *paths: rename(*paths) and os.kill(os.getpid(), signal.SIGKILL))
        for _ in range(2):
            assert project.aes("redact", offline=True).code == -signal.SIGKILL
            assert project.replay().code == 0
    assert (project.aes("redact", offline=True).code, leaks(project)) == (0, set())


def test_nothing_is_redacted_while_the_agent_cannot_be_imported(project):
    project.agent()
    project.cases({"input": "cust_1", "expect": {"not_contains": "sorry"}})
    project.record()
    before = project.read("recordings/suite/c0.json")
    project.agent("raise KeyError('SHOP_URL')")
    add_patterns(project, r"cust_\d+")
    outcome = project.aes("redact", offline=True)
    assert (outcome.code, "SHOP_URL" in outcome.err) == (2, True)
    assert project.read("recordings/suite/c0.json") == before
