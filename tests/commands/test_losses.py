"""No command costs a user a file, a recording or an interrupted run."""

import sqlite3

import pytest
import yaml

from aes.commands.init import workflows

CASE = "cases:\n  - {{id: {0}, input: {1}, expect: {{contains: {1}}}}}\n"


@pytest.fixture
def recorded(project):
    project.agent("def run(message): return message")
    project.write("cases/s.yaml", CASE.format("one", "tea"))
    project.write("cases/t.yaml", CASE.format("two", "jam"))
    assert project.record().code == 0
    return project


def test_a_report_replaces_only_a_report(recorded):
    recorded.aes("baseline", "save")
    recorded.write("cases/j.json", '{"cases": [{"id": "j", "input": "a", "expect": {"contains": "a"}}]}')
    recorded.write("more/k.json", recorded.read("cases/j.json"))
    for name in ("cases/j.json", "more/k.json", "recordings/baseline.json", "recordings/s/one.json"):
        before = recorded.read(name)
        outcome = recorded.aes("report", "-o", name)
        assert (outcome.code, "somewhere else" in outcome.err, recorded.read(name)) == (2, True, before), name
    for _ in range(2):
        assert recorded.aes("report", "-o", "r.json", "-o", "r.md", "-o", "r.html", "-o", "r.xml").code == 0


@pytest.mark.parametrize("parked", ["_t.yaml", "_old/t.yaml", "t.yaml.off", "_parked.yaml"])
def test_a_parked_suite_keeps_its_recordings_and_a_deleted_one_does_not(recorded, parked):
    recorded.write(f"cases/{parked}", recorded.read("cases/t.yaml"))
    (recorded.path / "cases/t.yaml").unlink()
    assert recorded.record("--prune").code == 0
    assert (recorded.path / "recordings/t/two.json").exists()
    (recorded.path / "cases" / parked).unlink()
    assert recorded.record("--prune").code == 0
    assert not (recorded.path / "recordings/t/two.json").exists()


def test_an_equal_case_in_another_folder_is_no_rename(recorded):
    recorded.write("other/u.yaml", CASE.format("three", "tea"))
    assert recorded.record(env={"AES_CASES": "other"}).code == 0
    assert recorded.replay().statuses == {"one": "passed", "two": "passed"}


def test_a_dry_run_says_that_the_agent_ran(recorded):
    recorded.write("cases/u.yaml", CASE.format("three", "oat"))
    assert recorded.aes("record", "--dry-run").out.endswith("so unmarked tools ran.\n")


def test_a_recording_is_resumed_after_other_runs(recorded):
    with sqlite3.connect(recorded.path / ".aes/history.sqlite") as history:  # As a kill leaves it.
        history.execute("UPDATE runs SET complete = 0, info = json_set(info, '$.complete', json('false'))")
        history.execute("DELETE FROM cases WHERE id = 'two'")
    history.close()
    assert recorded.aes("run", "-o", "r.json", "-o", "r.md", "-o", "r.html", "-o", "r.xml").code == 0
    outcome = recorded.aes("record", "--resume")
    assert (outcome.code, "Resumed after 1 case" in outcome.out) == (0, True), outcome.text
    assert "nothing to resume" in recorded.aes("record", "--resume").err


def test_settings_in_two_files_are_refused(recorded):
    recorded.write("pyproject.toml", '[project]\nname = "shop"\n[tool.ruff]\n')
    assert recorded.replay().code == 0
    recorded.write("pyproject.toml", '[project]\nname = "shop"\n[tool.aes]\nredact = ["cust"]\n')
    outcome = recorded.aes("run")
    assert (outcome.code, outcome.err.partition(" aes.toml is here too")[0]) == (2, "pyproject.toml:3:")


def test_the_nightly_recording_times_out_well_before_its_job():
    job = yaml.safe_load(workflows(["pip install ."])[".github/workflows/aes-nightly.yml"])["jobs"]["record"]
    (step,) = (step for step in job["steps"] if step.get("id") == "record")
    assert step["timeout-minutes"] + 30 <= job["timeout-minutes"]
