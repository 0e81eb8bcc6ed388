"""Today's aes on the files and programs of the first release. See the README beside this file."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from aes.store import ResultStore
from tests.provider import Raw

STORED = Path(__file__).parent / "project"
REPORT = json.loads((STORED / "report.json").read_text(encoding="utf-8"))
NO_ADDRESSES = {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1", "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}

CASE_FIELDS = ["id", "suite", "status", "score", "tags", "file", "line", "flaky", "answers_only", "confirmation"]
DIGESTS = ["takes", "fingerprint"]
TRIAL_FIELDS = ["status", "score", "output", "tool_calls", "usage", "judge_usage", "simulator_usage", "turns", "ending"]
VERDICT_FIELDS = ["judge", "status", "score", "required", "weight", "metric", "turn", "policy"]

# The queries of the release's docs/history.md.
SLOWEST_CASES = """
SELECT suite, id, avg(seconds) AS seconds FROM trials
WHERE source != 'replay' GROUP BY suite, id ORDER BY seconds DESC LIMIT 10;
"""
FAILED_ANSWERS = """
SELECT started, git_commit, trials.id, json_extract(transcript, '$.turns[#-1].output') AS answer
FROM trials JOIN runs ON runs.number = trials.run WHERE status = 'failed' ORDER BY run DESC;
"""


@pytest.fixture
def released(project):
    shutil.copytree(STORED, project.path, dirs_exist_ok=True)
    return project


def picked(entry, fields):
    return {field: entry[field] for field in fields}


def outcomes(report):
    """What the release found for each case, apart from its wording."""
    return [
        picked(case, CASE_FIELDS + DIGESTS) | {"trials": [trial_outcome(trial) for trial in case["trials"]]}
        for case in report["cases"]
    ]


def trial_outcome(trial):
    # An event with a `check` is the failure of a critical check, and the release had none of those.
    breaches = [event for event in trial["safety_events"] if not event.get("check")]
    return picked(trial, TRIAL_FIELDS) | {
        "verdicts": [picked(verdict, VERDICT_FIELDS) for verdict in trial["verdicts"]],
        "events": [picked(event, ["type", "severity", "turn"]) for event in breaches],
    }


def assert_holds(new, old, place="$"):
    """Everything in `old` is in `new`, whose objects may have gained fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}.{key} is gone"
            assert_holds(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for index, (new_item, old_item) in enumerate(zip(new, old, strict=True)):
            assert_holds(new_item, old_item, f"{place}[{index}]")
    else:
        assert new == old, place


def recordings(folder):
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "recordings").rglob("*.json")}


def ids(entries):
    return [entry["id"] for entry in entries]


def test_it_replays_green_with_no_provider_and_the_same_results(released):
    outcome = released.replay(env=NO_ADDRESSES)
    assert outcome.code == 0, outcome.json["gate"]
    assert_holds(outcomes(outcome.json), outcomes(REPORT))
    assert ids(outcome.json["diff"]["known_failures"]) == ["known-failure"]
    assert ids(outcome.json["diff"]["flaky"]) == ["confirmed"]
    assert ids(outcome.json["diff"]["changed"]) == ids(REPORT["diff"]["changed"])
    assert recordings(released.path) == recordings(STORED)


def test_a_changed_prompt_is_still_noticed(released):
    released.edit("shop.py", "You sell", "You lend")
    outcome = released.replay("-k", "shop/takes")
    assert (outcome.code, outcome.statuses) == (1, {"takes": "stale"})


def test_recording_again_pays_for_nothing_and_rewrites_no_case(released, provider):
    provider.script = lambda seen: Raw({"sells": "lamps"})  # Shared requests are always live while recording.
    shop = {"SHOP_URL": provider.url, "SHOP_TOKEN": "scripted-shop-0123456789"}
    assert released.aes("record", "--dry-run", offline=True).code == 0
    outcome = released.record(env=shop)
    assert outcome.code == 0, outcome.json["gate"]
    assert {seen.path for seen in provider.seen} <= {"/catalogue"}
    changed = {path for path, content in recordings(released.path).items() if recordings(STORED).get(path) != content}
    assert changed <= {Path("recordings/shared.json")}


@pytest.mark.parametrize("run", ["report.json", "release"])
def test_a_stored_run_is_read_whole(released, run):
    outcome = released.aes("report", run, "--format", "json")
    assert_holds(outcomes(outcome.json), outcomes(REPORT))
    for new, old in zip(outcome.json["cases"], REPORT["cases"], strict=True):
        assert_holds([trial["transcript"] for trial in new["trials"]], [trial["transcript"] for trial in old["trials"]])
    assert_holds(outcome.json["run"], picked(REPORT["run"], ["id", "label", "source", "started", "complete"]))
    assert outcome.json["gate"]["exit_code"] == 0


def test_stored_runs_are_compared(released):
    fallen = released.aes("diff", "accepted", "report.json", "--format", "json")
    assert (fallen.code, ids(fallen.json["regressions"])) == (1, ["confirmed"])
    excused = released.aes("diff", "baseline", "release", "--format", "json")
    assert (excused.code, ids(excused.json["known_failures"])) == (0, ["known-failure"])


def test_a_stored_conversation_is_shown(released):
    shown = released.aes("show", "marked-tool").out
    for words in ("Refund order 7.", "refund", "12.50", "It is refunded."):
        assert words in shown


def test_the_baseline_is_shown(released):
    shown = released.aes("baseline", "show")
    assert shown.code == 0
    assert "shop/known-failure" in shown.out


def test_the_history_is_listed_and_takes_new_runs(released):
    assert released.replay("-k", "shop/takes", "--baseline", "history", "--label", "today").code == 0
    listed = released.aes("history", "--format", "json").json["runs"]
    assert sorted(run["label"] for run in listed) == ["accepted", "again", "first", "nightly", "release", "today"]
    assert REPORT["run"]["id"] in released.aes("history", "confirmed").out


def rows(path, query):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


def test_every_column_and_the_documented_queries_survive_a_new_run(released):
    before = shutil.copy(STORED / "history.sqlite", released.path / "before.sqlite")
    assert released.replay("-k", "shop/takes").code == 0
    after = released.path / "history.sqlite"
    for table in ("runs", "cases", "trials"):
        columns = ", ".join(name for _, name, *_ in rows(before, f"PRAGMA table_info({table})"))
        query = f"SELECT {columns} FROM {table}"
        assert set(rows(before, query)) < set(rows(after, query))
    assert ("shop", "takes") in [row[:2] for row in rows(after, SLOWEST_CASES)]
    assert ("confirmed", "Come back later.") in [row[2:] for row in rows(after, FAILED_ANSWERS)]


def test_the_labels_calibrate_a_judge(released, provider):
    provider.say(json.dumps({"reason": "Scripted.", "answer": "yes"}))
    (judge,) = released.aes("calibrate", "--format", "json").json["judges"]
    assert (judge["answered"], judge["agreement"]) == (1, 1)
    assert "Hello, and welcome." in provider.seen[0].last


def test_a_result_store_is_read(released):
    store = ResultStore(released.path / "results.sqlite")
    assert store.regressions(run_id="pr-447", baseline_run_id="nightly") == ["greeting"]


@pytest.mark.parametrize("answers", ["stored", "recorded anew"])
def test_a_program_that_uses_each_public_name_finds_the_same(released, answers):
    if answers == "recorded anew":
        (released.path / "answers.json").unlink()
    program = subprocess.run(
        [sys.executable, "program.py"],
        cwd=released.path,
        env=released.environment(offline=True),
        capture_output=True,
        encoding="utf-8",
    )
    assert program.returncode == 0, program.stderr
    assert json.loads(program.stdout) == json.loads(released.read("program.json"))
