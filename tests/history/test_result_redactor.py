"""A `redact` pattern that is added later hides its values in all new output."""

import re

import pytest


@pytest.fixture
def stored(project):
    """A known failure whose answer, check and accepted reason hold customers' numbers, and then a pattern."""
    project.agent()
    project.provider.say("It is cust_777.")
    project.cases({"expect": [{"contains": "cust_888"}, {"human": "Kind?", "required": False}]})
    project.record("--output", "old.json")
    assert project.aes("baseline", "save", "--accept", "cust_999 asked").code == 0
    project.replay()
    project.settings(r"redact = ['cust_\d+']")
    return project


def test_no_command_shows_the_value(stored):
    commands = [
        ("report", "--verbose", "-o", "r.html", "-o", "r.md", "-o", "r.xml", "-o", "r.json"),
        ("report", "old.json", "--format", "json"),
        ("show", "c0", "--verbose", "--requests"),
        ("diff", "old.json", "latest", "--format", "json"),
        ("history", "c0", "--format", "json"),
        ("review",),
        ("baseline", "show"),
        ("run", "--verbose", "-o", "r2.html"),
    ]
    for command in commands:
        outcome = stored.aes(*command, offline=True)
        assert (outcome.code, re.findall(r"cust_\d+", outcome.text)) == (0, []), (command, outcome.text)
    assert "aes:redacted" in stored.read("r.json")
    assert not re.search(r"cust_\d+", "".join(map(stored.read, ("r.html", "r.md", "r.xml", "r.json", "r2.html"))))


def test_a_baseline_that_is_saved_from_an_older_run_hides_the_value(stored):
    assert stored.aes("baseline", "save").code == 0
    assert "cust_" not in stored.read("recordings/baseline.json")
    assert stored.replay().code == 0


def test_a_pattern_for_numbers_leaves_the_figures_of_a_transcript_alone(stored):
    stored.edit("aes.toml", "redact = [", "redact = ['^10$', ")
    assert stored.replay().trial["transcript"]["turns"][0]["usage"]["input_tokens"] == 10
    assert stored.aes("show", "c0").code == 0


def test_a_diff_with_the_run_before_hides_the_value(stored):
    assert stored.aes("baseline", "clear").code == 0
    stored.provider.say("It is another.")
    stored.live()
    for arguments in (("--verbose", "-o", "d.html"), ("--format", "json")):
        outcome = stored.aes("diff", *arguments)
        assert "aes:redacted" in outcome.text and "cust_" not in outcome.text
    assert "cust_" not in stored.read("d.html")
