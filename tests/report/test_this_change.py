"""A report shows this change only, against the takes that it replaces, however old the baseline is."""

import shutil
import subprocess

import pytest

from tests.provider import Say

AGENT = """
import pathlib
from openai import OpenAI

client = OpenAI()

def run(message):
    messages = [{"role": "system", "content": pathlib.Path("rules.md").read_text()}, {"role": "user", "content": message}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
"""
RULES = "Greet with Hello.\nLook the order up.\nNever discuss rivals.\nAlways say sorry.\n"


def obey(seen):
    rules = seen.body["messages"][0]["content"]
    text = rules.split()[2] + (" Sorry." if "sorry" in rules else "")
    return Say(text, [("look_up", {})] if "Look" in rules and seen.last == "hi 1" else [])


def commit(project):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A change"]):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=project.path, check=True, capture_output=True)


@pytest.fixture
def merged(project):
    """The baseline is of the first day. A change of greeting and a new case have been merged since."""
    project.agent(AGENT)
    project.write("rules.md", RULES)
    project.provider.script = obey
    cases = [{"expect": {"contains": "Sorry"}}, {"expect": {"not_contains": "rival"}}]
    project.cases(*cases)
    assert "There is no baseline yet. Make one with: aes baseline save" in project.aes("record").out
    assert project.aes("baseline", "save").code == 0
    project.edit("rules.md", "Hello", "Howdy")
    project.cases(*cases, cases[1])
    out = project.aes("record", "--no-baseline").out
    assert "2 cases changed in wording alone." in out
    assert "+ Howdy" not in out and "no baseline yet" not in out
    commit(project)
    return project


def test_a_merged_change_is_not_repeated_and_a_bug_is_shown_against_the_takes(merged):
    assert "changed" not in merged.aes("run", offline=True).out
    diff = merged.aes("diff", "git:HEAD", "--format", "json").json
    assert diff["changed"] == diff["added"] == diff["causes"] == []

    merged.edit("agent.py", ".message.content", ".message.content[:6]")
    out = merged.aes("run", "-o", "report.html", offline=True).out

    assert "the answer changed:\n  - Howdy. Sorry.\n  + Howdy.\n" in out
    assert "Hello" not in out + merged.read("report.html")


def test_changed_tool_calls_come_first_and_a_removed_line_that_no_case_noticed_is_named(merged):
    shutil.rmtree(merged.path / ".aes")
    merged.write("rules.md", "Greet with Hi.\nAlways say sorry.\n")
    recorded = merged.aes("record", "-o", "report.html")
    latest = merged.aes("diff")
    commit(merged)

    assert recorded.code == 0
    for out in (recorded.out, latest.out, merged.aes("diff", "git:HEAD^", "git:HEAD").out):
        order = [
            "1 case changed in behaviour:\n  suite/c1\n    tool call 1 is no longer made",
            "This change removed 2 prompt lines, and no case noticed",
            "2 cases changed in wording alone.",
        ]
        assert [out.index(words) for words in order] == sorted(map(out.index, order))
        assert "- Howdy. Sorry." in out and "Hello" not in out
    assert "no case noticed" in merged.read("report.html")
    assert "changed" not in merged.aes("run", offline=True).out


def test_a_removed_line_that_a_case_noticed_is_not_called_unnoticed(merged):
    merged.edit("rules.md", "Always say sorry.\n", "")
    recorded = merged.aes("record", "--confirm", 0)

    assert recorded.code == 1
    for out in (recorded.out, merged.aes("run", offline=True).out):
        assert "the answer changed:\n  - Howdy. Sorry.\n  + Howdy.\n" in out
        assert "no case noticed" not in out
