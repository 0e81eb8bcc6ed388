"""`--prune` and `aes recordings clear` remove only what is surely not needed."""

import pytest

PASSING = {"expect": {"equals": "ok"}}


@pytest.fixture
def recorded(project):
    project.agent("def run(message): return 'ok'")
    project.cases(PASSING, PASSING)
    project.record()
    return project


def left(project):
    return sorted(path.name for path in project.path.glob("recordings/**/*.json"))


def test_nothing_is_pruned_while_a_variable_names_other_cases(recorded):
    recorded.write("other/more.yaml", "cases: [{id: x, input: hi, expect: {equals: ok}}]")
    outcome = recorded.record("--prune", env={"AES_CASES": "other"})
    assert "Nothing was pruned: AES_CASES" in outcome.err
    assert left(recorded) == ["c0.json", "c1.json", "x.json"]


def test_nothing_is_pruned_after_a_red_run(recorded):
    recorded.cases({"expect": {"equals": "other"}})
    assert "Nothing was pruned: the run is red" in recorded.record("--prune").err
    assert left(recorded) == ["c0.json", "c1.json"]


def test_nothing_is_pruned_while_a_case_that_was_left_out_has_no_recording(recorded):
    recorded.cases(PASSING, PASSING | {"id": "renamed"})
    recorded.write("cases/more.yaml", "cases: [{id: x, input: hi, expect: {equals: ok}}]")
    recorded.write("recordings/more/x.json", recorded.read("recordings/suite/c0.json"))
    assert "Would remove" not in recorded.aes("record", "cases/more.yaml", "--prune", "--dry-run").out
    assert "Nothing was pruned: suite/renamed" in recorded.record("cases/more.yaml", "--prune").err
    assert "c1.json" in left(recorded)


def test_a_suite_elsewhere_that_does_not_load_keeps_its_recordings(recorded):
    recorded.write("extra/more.yaml", "cases: [{id: x, input: hi, expect: {equals: ok}}]")
    recorded.record("extra/more.yaml")
    recorded.edit("extra/more.yaml", "equals", "equls")
    assert recorded.record("--prune").code == 0
    assert "x.json" in left(recorded)


def test_clear_removes_a_damaged_recording_and_no_file_of_the_users(recorded):
    recorded.write("recordings/suite/c1.json", recorded.read("recordings/suite/c1.json")[:100])
    own = {"monday.json": '{"format": "wav"}', "number.json": '{"format": 1}', "takes.json": '{"format": 2, "n": 3}'}
    for name, text in own.items():
        recorded.write(f"recordings/calls/{name}", text)
    recorded.write("recordings/shared.json", '{"with": "the team"}')
    assert recorded.aes("recordings", "clear", "--yes").out == "Removed 2 recordings.\n"
    assert left(recorded) == ["monday.json", "number.json", "shared.json", "takes.json"]
