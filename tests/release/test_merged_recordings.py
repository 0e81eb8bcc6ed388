"""The first release's recordings have no seal. One that git mixed must be told from one that was edited by hand."""

import itertools
import json
import random
import re

import pytest

from aes.recording.conflicts import was_mixed_by_git
from aes.recording.file import from_data
from aes.recording.take import take_id
from tests.branches import ECHO, Repository

FILE = "recordings/suite/c0.json"


def with_times(text, seconds):
    """Git's hunks depend on which times are equal."""
    text = re.sub(r'"(at|since)": "[^"]+"', r'"\1": "2026-01-01T00:00:00+00:00"', text)
    return re.sub(r"\b\d+\.\d+(?=,?\n)", lambda _: seconds(), text)


def record_in_format_1(repository):
    """The prompts are short and each call is whole, so the two formats differ only in the seal."""
    project = repository.project
    assert project.aes("record", "--all", "--trials", 2, "--concurrency", 1).code == 0
    document = json.loads(project.read(FILE))
    assert "parts" not in document
    del document["seal"]
    project.write(FILE, with_times(json.dumps(document | {"format": 1}, indent=1) + "\n", lambda: "0.001"))
    repository.commit()


@pytest.fixture
def repository(project):
    """On `other` one prompt is edited, and on `main` the other."""
    numbers = itertools.count()
    project.provider.script = lambda seen: f"echo {next(numbers)}"
    repository = Repository(project)
    project.write("sell.txt", "Sell.")
    project.write("check.txt", "Check.")
    project.cases(ECHO)
    record_in_format_1(repository)
    repository.git("branch", "other")
    for branch, prompt in (("other", "sell.txt"), ("main", "check.txt")):
        repository.git("switch", branch)
        project.edit(prompt, ".", " well.")
        record_in_format_1(repository)
    return repository


@pytest.mark.parametrize(
    ("command", "side", "calls"), [("merge", "ours", 0), ("rebase", "theirs", 4), ("cherry-pick", "ours", 4)]
)
def test_a_mix_is_never_green_and_recording_mends_it(repository, project, command, side, calls):
    repository.git(command, "--strategy-option", side, "other")
    repository.git("branch", "--delete", "--force", "other")
    assert "Sell well." in project.read(FILE) and "Check well." in project.read(FILE)
    outcome = project.replay()
    assert outcome.code == 1 and "merged line by line. Run: aes record" in outcome.case["reason"]
    assert "merged line by line" in project.aes("diff", "git:HEAD^", "git:HEAD").err
    # A take that git left whole may lend its one fresh call.
    whole = sum(take.id == take_id(take.exchanges) for take in from_data(repository.stored("suite/c0")).takes)
    assert calls - whole <= repository.paid_for()[1] <= calls
    outcome = project.replay()
    assert (outcome.code, len(outcome.case["trials"])) == (0, 2)


def test_a_mix_is_found_whichever_times_happen_to_be_equal(repository, project):
    rng = random.Random(1)
    texts = {side: repository.git("show", f"{side}:{FILE}") for side in ("main^", "other", "main")}
    files = [f"copies/{number}.json" for number in range(150)]

    def commit_with_other_times(side):
        for file in files:
            project.write(file, with_times(texts[side], lambda: f"0.00{rng.randint(1, 3)}"))
        repository.commit()

    commit_with_other_times("main^")
    repository.git("switch", "--create", "theirs")
    commit_with_other_times("other")
    repository.git("switch", "main")
    commit_with_other_times("main")
    repository.git("merge", "--strategy-option", "ours", "theirs")
    mixed = [file for file in files if "Sell well." in project.read(file)]
    assert len(mixed) > 100
    assert [file for file in mixed if not was_mixed_by_git(project.read(file), project.path / file)] == []


@pytest.mark.parametrize(
    ("old", "new"), [("Sell.", "Sell more."), ("Check well.", "Check.")], ids=["a new line", "an older line"]
)
def test_an_edit_by_hand_replays_also_after_a_merge(repository, project, old, new):
    repository.git("switch", "--create", "by-hand")
    for file in (FILE, "sell.txt" if old == "Sell." else "check.txt"):
        project.edit(file, old, new)
    repository.commit()
    repository.git("switch", "main")
    repository.git("merge", "--no-ff", "by-hand")
    take = from_data(repository.stored("suite/c0")).takes[0]
    assert take.id != take_id(take.exchanges)
    assert project.replay().code == 0
