"""What a reviewer sees of an edit: in `aes diff`, and in git's own diff of the recordings."""

import re

import pytest

from tests.branches import ECHO, Repository
from tests.provider import Say


@pytest.fixture
def edited(project):
    """One line of a prompt is edited. Then c0 answers otherwise, c1 calls a tool, and c2 fails."""
    repository = Repository(project)
    project.cases(ECHO, ECHO, {"expect": {"not_contains": "No."}})
    project.provider.say("echo")
    repository.record("--trials", 2, save=True)
    project.edit("sell.txt", "rule 3: be kind", "rule 3: be curt")
    answers = {"hi 0": "echo!", "hi 1": Say("echo", [("refund", {})]), "hi 2": "No."}
    project.provider.script = lambda seen: answers[seen.last]
    project.record("--confirm", 0)
    repository.commit()
    return repository


@pytest.mark.parametrize("format_", ["terminal", "markdown"])
def test_the_diff_begins_with_the_cause_once_and_then_has_the_worst_first(edited, project, format_):
    text = project.aes("diff", "git:HEAD^", "git:HEAD", "--format", format_).out
    assert text.count("be curt") == text.count("be kind") == 1
    order = ["the system prompt changed, in 3 cases", "+ Selling rule 3: be curt", "suite/c2", "suite/c1"]
    order.append("1 case changed in wording alone.")
    places = [text.index(words) for words in order]
    assert places == sorted(places), text
    assert not re.search(r"\w:[0-9a-f]{6}\b", text)


def test_another_model_is_a_cause_and_new_takes_alone_are_none(project):
    repository = Repository(project)
    project.cases(ECHO)
    repository.record()
    project.provider.say("echo again")
    repository.record("--all")
    assert project.aes("diff", "git:HEAD^", "git:HEAD", "--format", "json").json["causes"] == []
    project.edit("agent.py", "gpt-4o-mini", "gpt-5")
    project.record()
    (cause,) = project.aes("diff", "git:HEAD", "latest", "--format", "json").json["causes"]
    assert cause == {
        "what": "the model changed",
        "lines": ["- gpt-4o-mini", "+ gpt-5"],
        "cases": [["suite", "c0"]],
        "removed": [],
    }


def test_recording_again_leaves_the_lines_of_reused_calls_alone(project):
    repository = Repository(project)
    project.cases(ECHO)
    repository.record("--trials", 2)
    project.unseal("recordings/suite/c0.json")
    long_ago = re.sub(r'"at": "\d{4}', '"at": "2020', project.read("recordings/suite/c0.json"))
    project.write("recordings/suite/c0.json", long_ago)
    before = repository.stored("suite/c0")["takes"]
    project.edit("sell.txt", "rule 3: be kind", "rule 3: be curt")
    project.record()
    after = repository.stored("suite/c0")["takes"]
    assert [take["exchanges"][1] for take in after] == [take["exchanges"][1] for take in before]
    assert not any(take["exchanges"][0]["at"].startswith("2020") for take in after)
