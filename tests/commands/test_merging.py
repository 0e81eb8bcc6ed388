"""After a merge or a rebase with real git, `aes record` is all that it takes."""

import itertools
import json
import shutil

import pytest

from tests.branches import ECHO, Repository

LINE = '{"suite": "suite", "id": "%s", "status": "%s", "passes": %d, "trials": 1}'


@pytest.fixture
def repository(project):
    numbers = itertools.count()
    project.provider.script = lambda seen: f"echo {next(numbers)}"
    repository = Repository(project)
    project.cases(ECHO, ECHO)
    repository.record("--trials", 3, save=True)
    return repository


def diverge(repository, theirs, ours):
    """Edit a prompt on the branch `other` and one on `main`, and record both."""
    repository.git("branch", "other")
    for branch, (file, rule) in (("other", theirs), ("main", ours)):
        repository.git("switch", branch)
        repository.project.edit(file, f"rule {rule}: ", f"rule {rule}: always ")
        repository.record(save=True)


def assert_replays_green_with_three_takes(project):
    outcome = project.replay()
    assert outcome.code == 0, outcome.text
    assert [len(case["trials"]) for case in outcome.json["cases"]] == [3, 3]


@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_two_branches_that_edit_one_prompt(repository, project, command):
    diverge(repository, ("sell.txt", 1), ("sell.txt", 9))
    repository.git(command, "other", conflicts=True)
    refusal = project.aes("run", offline=True)
    assert refusal.code and "baseline.json has merge conflicts. To join both sides, run: aes record" in refusal.err

    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 6), outcome.text
    assert "Both changed 2 lines, and there the stricter stands" in outcome.out
    assert repository.paid_for()[1] == 0
    repository.git("add", "--all")
    repository.git(command, "--continue")
    assert_replays_green_with_three_takes(project)


def test_the_calls_of_both_sides_are_reused(repository, project):
    diverge(repository, ("sell.txt", 1), ("check.txt", 1))
    repository.git("merge", "other", conflicts=True)
    conflicted = repository.files()
    foreseen = project.aes("record", "--dry-run", offline=True)
    assert foreseen.code == 1 and "2 cases to record: the two sides of a merge" in foreseen.out
    assert repository.files() == conflicted

    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 0), outcome.text
    assert_replays_green_with_three_takes(project)
    assert len({take["answers"][0] for take in repository.stored("suite/c0")["takes"]}) == 3


def test_markers_that_were_committed_are_mended_from_the_parents(repository, project):
    diverge(repository, ("sell.txt", 1), ("check.txt", 1))
    repository.git("merge", "other", conflicts=True)
    repository.commit()
    assert repository.paid_for()[1] == 0
    assert_replays_green_with_three_takes(project)


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_without_git_a_mixed_side_lends_no_call_and_the_takes_are_kept(repository, project, style):
    diverge(repository, ("sell.txt", 1), ("sell.txt", 9))
    repository.git("-c", f"merge.conflictStyle={style}", "merge", "other", conflicts=True)
    shutil.rmtree(project.path / ".git")
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 12), outcome.text
    assert_replays_green_with_three_takes(project)


def test_without_git_whole_sides_lend_their_calls(repository, project):
    diverge(repository, ("sell.txt", 1), ("check.txt", 1))
    file = "recordings/suite/c0.json"
    sides = [repository.git("show", f"{commit}:{file}") for commit in ("main", "main^", "other")]
    project.write(file, "<<<<<<< HEAD\n{}||||||| base\n{}=======\n{}>>>>>>> other\n".format(*sides))
    repository.git("checkout", "other", "--", "sell.txt")
    shutil.rmtree(project.path / ".git")
    outcome, paid = repository.paid_for("-k", "c0")
    assert (outcome.code, paid) == (0, 0), outcome.text


def test_a_prompt_that_git_merged_beside_one_sides_answers_is_never_green(repository, project):
    diverge(repository, ("sell.txt", 1), ("sell.txt", 9))
    repository.git("merge", "--strategy-option", "ours", "other")
    assert "rule 1: always" in project.read("recordings/suite/c0.json")
    outcome = project.replay()
    assert outcome.code == 1 and "merged line by line, or edited. Run: aes record" in outcome.case["reason"]
    assert repository.paid_for()[1] == 6
    assert_replays_green_with_three_takes(project)


def test_the_commit_that_mends_a_merge_can_be_reviewed(repository, project):
    diverge(repository, ("sell.txt", 1), ("sell.txt", 9))
    repository.git("merge", "--strategy-option", "ours", "other")
    assert "merged line by line" in project.aes("diff", "git:HEAD^1", "git:HEAD").err
    repository.record()
    outcome = project.aes("diff", "git:HEAD^1", "git:HEAD")
    assert outcome.code == 0, outcome.text


@pytest.mark.parametrize("fallen", ["main", "other"])
def test_a_confirmed_fall_is_not_lost_to_a_side_that_passed(repository, project, fallen):
    repository.git("branch", "other")
    for branch in ("other", "main"):
        repository.git("switch", branch)
        project.provider.say("no" if branch == fallen else "echo again")
        assert project.record("--all", "-k", "c0").code == int(branch == fallen)
        repository.commit()
        if branch == fallen:
            confirmation = repository.stored("suite/c0")["confirmation"]
    repository.git("merge", "other", conflicts=True)
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (1, 0), outcome.text
    assert repository.stored("suite/c0")["confirmation"] == confirmation and confirmation["trials"]
    assert project.replay().code == 1


def test_the_side_with_more_takes_sets_their_number(repository, project):
    repository.git("branch", "other")
    repository.record("--all", "--trials", 1)
    repository.git("switch", "other")
    repository.record("--all")
    repository.git("merge", "main", conflicts=True)
    assert repository.paid_for()[1] == 0
    assert_replays_green_with_three_takes(project)


def test_a_fix_on_one_side_reaches_the_line_that_the_other_renamed(project):
    repository = Repository(project)
    project.cases(ECHO)
    project.provider.say("no")
    project.record()
    assert project.aes("baseline", "save", "--accept", "Known.").code == 0
    repository.commit()
    repository.git("branch", "other")
    project.edit("cases/suite.yaml", "id: c0", "id: hello")
    repository.record()
    repository.git("switch", "other")
    project.provider.say("echo")
    repository.record("--all", save=True)
    repository.git("merge", "main", conflicts=True)
    outcome, paid = repository.paid_for()
    assert (outcome.code, paid) == (0, 0), outcome.text
    assert [(line["id"], line["status"]) for line in repository.stored("baseline")["cases"]] == [("hello", "passed")]


def test_labels_and_shared_calls_of_both_sides_are_kept(project):
    repository = Repository(project)
    project.cases(*[{"expect": {"human": "Is it kind?"}}] * 3)
    project.settings('shared_requests = ["*/chat/completions"]')
    project.write("keep", "")
    repository.commit()
    repository.git("branch", "other")
    for branch, own, verdicts in (("other", "c0", "y\ny\n"), ("main", "c1", "y\nn\nCurt.\n")):
        repository.git("switch", branch)
        project.record("-k", own, "-k", "c2")
        assert "Labelled 2" in project.aes("review", stdin=verdicts).out
        repository.commit()
    repository.git("merge", "other", conflicts=True)
    outcome = project.aes("record")
    assert 'suite/c2: the sides disagree on "Is it kind?". The failure stands.' in outcome.out
    assert project.replay().statuses == {"c0": "passed", "c1": "passed", "c2": "failed"}
    assert "shared.json: the calls of both sides are kept" in outcome.out


@pytest.mark.parametrize(
    "lines",
    [
        ["<<<<<<< HEAD", LINE % ("c0", "failed", 0), "=======", LINE % ("c0", "passed", 1), ">>>>>>> other"],
        [LINE % ("c0", "passed", 1) + ",", LINE % ("c0", "failed", 0)],
    ],
)
def test_of_two_baseline_lines_the_stricter_stands_and_is_named(project, lines):
    project.agent()
    project.cases(ECHO)
    project.write("recordings/baseline.json", '{"format": 2, "cases": [\n' + "\n".join(lines) + "\n]}\n")
    assert "suite/c0 must pass." in project.aes("record").out
    assert [line["status"] for line in json.loads(project.read("recordings/baseline.json"))["cases"]] == ["passed"]
