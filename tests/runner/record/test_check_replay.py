"""The check replay of a new take runs in a new process."""

import sys

import pytest

from tests.project import CHAT_AGENT

AGENT = """
import json, os, urllib.request, uuid
{setup}
def run(message):
    body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": message + {suffix}}}]}}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""


@pytest.mark.parametrize(
    ("setup", "suffix", "python"),
    [
        ("SESSION = str(uuid.uuid4())", "SESSION", None),
        ("os.environ.setdefault('RUN', str(uuid.uuid4()))", "os.environ['RUN']", None),
        ("", "' '.join(set('abcdefghijklmnop'))", sys.executable),
    ],
)
def test_what_differs_between_two_processes_shows_while_recording(project, setup, suffix, python):
    project.agent(AGENT.format(setup=setup, suffix=suffix))
    project.cases({"expect": {"contains": "hi"}})
    outcome = project.record(python=python, env={"PYTHONHASHSEED": None})
    assert outcome.case["status"] == "error"
    assert "only in a new process" in outcome.case["reason"]
    assert not (project.path / "recordings/suite/c0.json").exists()


def test_an_agent_that_only_one_process_can_import_is_recorded_with_a_warning(project):
    project.agent(AGENT.format(setup="import filelock; LOCK = filelock.FileLock('held'); LOCK.acquire(0)", suffix="''"))
    project.cases({"expect": {"contains": "hi"}})
    outcome = project.record()
    assert outcome.code == 0
    assert "checked in the process that recorded it" in " ".join(outcome.trial["warnings"])
    assert project.replay().code == 0


@pytest.mark.slow
def test_an_import_that_never_ends_in_the_second_process_does_not_hold_up_recording(project):
    project.agent("import fcntl\nfcntl.flock(HELD := open('lock', 'w'), fcntl.LOCK_EX)\n" + CHAT_AGENT)
    project.settings("timeout = 5")
    project.cases({"expect": {"contains": "echo"}})
    recorded = project.record()
    assert recorded.code == 0
    assert "it had not imported the agent after 30 seconds" in recorded.text
    assert project.replay().code == 0
