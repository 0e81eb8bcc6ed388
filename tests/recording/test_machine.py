"""What describes the machine is forgiven, and nothing else is."""

import pytest

from aes.recording.match import machine_changes, on_this_machine
from aes.redaction.redactor import PROJECT, Redactor
from tests.project import CHAT_AGENT
from tests.provider import Say

DESCRIBING = """
import os, platform, socket
platform.release = lambda: os.environ["KERNEL"]
socket.gethostname = lambda: os.environ["NAME"]
""" + CHAT_AGENT.replace(
    '"Be brief."',
    "f\"Kernel {platform.release()}. Hostname: {socket.gethostname()}. Home is {os.path.expanduser('~')}. Search the web.\"",
)
LAPTOP = {"KERNEL": "6.8.0-45-generic", "NAME": "web", "HOME": "/home/ann"}
RUNNER = {"KERNEL": "6.11.0-1-azure", "NAME": "db", "HOME": "/home/runner"}


def test_a_take_replays_on_another_machine_but_not_with_other_words(project):
    project.agent(DESCRIBING)
    project.provider.say(Say("See /home/ann/notes."))
    project.cases({"expect": {"contains": "See"}})
    assert project.record(env=LAPTOP).code == 0
    replayed = project.replay(env=RUNNER)
    assert (replayed.code, replayed.trial["output"]) == (0, "See /home/runner/notes.")
    project.edit("agent.py", "Search the web", "Search the db")
    assert project.replay(env=RUNNER).statuses == {"c0": "stale"}


def test_a_home_folder_that_is_written_in_the_case_stays_as_it_is(project):
    project.agent()
    project.cases({"input": "Open /home/ann/a", "expect": {"equals": "echo: Open /home/ann/a"}})
    assert (project.record(env=LAPTOP).code, project.replay(env=RUNNER).code) == (0, 0)


def test_only_a_whole_value_that_is_about_the_machine_is_changed(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "ci")
    monkeypatch.setenv("HOME", "/home/runner")
    changes = machine_changes({"machine host": "web", "machine home": "/root"})
    kept = "the web, website, ann@web.example, the host web, http://x/root, /roots"
    assert on_this_machine(kept, changes) == kept
    assert on_this_machine('ann@web:/root/a "host": "web"', changes) == 'ann@ci:/home/runner/a "host": "ci"'


def test_a_variable_of_the_machine_in_a_prompt_is_named_and_an_edit_is_not_blamed_on_it(project):
    project.agent("import os" + CHAT_AGENT.replace('"Be brief."', '"Be brief.\\nShell: " + os.environ["SHELL"]'))
    project.cases({"expect": {"contains": "echo"}})
    laptop, runner = {"SHELL": "/bin/zsh"}, {"SHELL": "/bin/bash"}
    project.record(env=laptop)
    assert project.replay(env=runner).case["reason"] == "the system prompt changed, as this machine differs in $SHELL"
    project.edit("agent.py", 'os.environ["SHELL"]', '"/bin/zsh"')
    assert project.replay(env=runner).code == 0
    project.edit("agent.py", "brief", "kind")
    assert project.replay(env=runner).case["reason"] == "the system prompt changed"


def test_text_that_is_cut_by_the_length_of_the_projects_path_says_so(project, tmp_path_factory):
    chunk = 'f"file_path: {__file__} " + ("word " * 200)[: 400 - len(__file__)]'
    project.agent(CHAT_AGENT.replace('"Be brief."', chunk))
    project.cases({"expect": {"contains": "echo"}})
    project.record()
    project.path = project.path.rename(tmp_path_factory.mktemp("ci") / "a")
    assert "This machine differs: the project's path" in project.aes("run", offline=True).out


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        (r"read C:\Users\ann\shop\data\a.txt now", "read <aes:project>/data/a.txt now"),
        ("c:/Users/ann/shop/data", "<aes:project>/data"),
        (r'["C:\\Users\\ann\\shop\\data\nnext"]', r'["<aes:project>/data\nnext"]'),
        (r"C:\Users\ann\shop-old\data", r"C:\Users\ann\shop-old\data"),
    ],
)
def test_a_project_on_windows_is_stored_as_one_on_linux_is(text, stored):
    assert Redactor(None, [], "", {PROJECT: "C:/Users/ann/shop"}).text(text) == stored
