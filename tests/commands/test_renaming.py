"""A renamed case keeps all that it had, and no other case is taken for one."""

import shutil

import pytest

from tests.branches import ECHO, Repository

KNOWN = {"id": "known", "input": "a", "expect": {"contains": "never"}}
REVIEWED = {"id": "reviewed", "input": "b", "expect": {"human": "Is it kind?"}}
PLAIN = {"id": "plain", "input": "c"} | ECHO


@pytest.fixture
def repository(project):
    repository = Repository(project)
    project.cases(KNOWN, REVIEWED, PLAIN)
    project.record()
    project.aes("review", stdin="y\n")
    project.replay()
    assert project.aes("baseline", "save", "--accept", "Known.").code == 0
    repository.commit()
    return repository


def recorded(project):
    return sorted(
        path.relative_to(project.path / "recordings").as_posix() for path in project.path.glob("recordings/*/*")
    )


def test_a_renamed_case_keeps_its_recording_line_label_and_history(repository, project):
    project.cases(KNOWN | {"id": "failing"}, REVIEWED | {"id": "kind"}, PLAIN)
    assert project.replay().statuses == {"failing": "stale", "kind": "stale", "plain": "passed"}
    said = "suite/known is now suite/failing, and keeps its recording, baseline line, labels and history."
    before = repository.files()
    foreseen = project.aes("record", "--dry-run", "--prune", offline=True)
    assert foreseen.code == 1 and said in foreseen.out and "Would remove" not in foreseen.out
    assert "to record: there is no recording" not in foreseen.out and repository.files() == before

    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 0) and said in outcome.out
    replay = project.replay()
    assert (replay.code, replay.statuses) == (0, {"failing": "failed", "kind": "passed", "plain": "passed"})
    first_run = project.aes("history", "--format", "json").json["runs"][-1]["id"]
    assert list(project.aes("report", first_run, "--format", "json").statuses) == ["failing", "kind", "plain"]

    repository.commit()
    assert repository.git("diff", "--name-status", "HEAD^", "--", "recordings/suite").count("R0") == 2
    diff = project.aes("diff", "git:HEAD^", "git:HEAD", "--format", "json")
    assert (diff.code, diff.json["added"], diff.json["removed"]) == (0, [], [])
    assert "suite/known is now suite/failing" in project.aes("diff", "git:HEAD^", "git:HEAD").out
    assert project.replay("--baseline", "git:HEAD^").code == 0


def test_a_moved_suite_is_paired_by_ids_and_another_clones_history_follows(repository, project, tmp_path_factory):
    project.cases(KNOWN, REVIEWED, PLAIN, PLAIN | {"id": "twin"})
    repository.record()
    teammates = shutil.copytree(project.path / ".aes", tmp_path_factory.mktemp("clone") / ".aes")
    repository.git("mv", "cases/suite.yaml", "cases/shop.yaml")
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 0) and "4 cases of suite are now in shop" in outcome.out
    assert recorded(project) == ["shop/known.json", "shop/plain.json", "shop/reviewed.json", "shop/twin.json"]

    shutil.rmtree(project.path / ".aes")
    shutil.copytree(teammates, project.path / ".aes")
    project.record()
    first_run = project.aes("history", "--format", "json").json["runs"][-1]["id"]
    assert {case["suite"] for case in project.aes("report", first_run, "--format", "json").json["cases"]} == {"shop"}


def test_a_copy_inherits_nothing_even_in_a_run_that_leaves_its_original_out(repository, project):
    project.write("cases/copy.yaml", project.read("cases/suite.yaml"))
    outcome, paid = repository.paid_for("cases/copy.yaml")
    assert (outcome.code, paid) == (1, 6) and "now" not in outcome.out.splitlines()[0]
    assert "suite/known.json" in recorded(project)
    assert {line["suite"] for line in repository.stored("baseline")["cases"]} == {"suite"}


def test_a_case_that_expects_something_else_is_not_the_same(repository, project):
    project.cases(KNOWN | {"id": "other", "expect": {"contains": "ever"}}, REVIEWED, PLAIN)
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (1, 2)


def test_an_ambiguous_pair_is_not_guessed_and_moving_the_recording_settles_it(repository, project):
    project.cases(KNOWN | {"id": "one"}, KNOWN | {"id": "two"}, REVIEWED, PLAIN)
    foreseen = project.aes("record", "--dry-run", offline=True).out
    assert "suite/one, suite/two may once have been suite/known" in foreseen and "2 cases to record" in foreseen
    repository.git("mv", "recordings/suite/known.json", "recordings/suite/two.json")
    assert repository.paid_for()[1] == 2
    assert [line["id"] for line in repository.stored("baseline")["cases"]] == ["plain", "reviewed", "two"]
    assert repository.stored("suite/two")["id"] == "two"


def test_with_no_baseline_and_no_history_a_case_is_known_by_what_it_says(repository, project):
    shutil.rmtree(project.path / ".aes")
    (project.path / "recordings/baseline.json").unlink()
    project.cases(PLAIN | {"id": "simple"})
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 0) and "suite/plain is now suite/simple" in outcome.out
