import os
import select
import subprocess
import sys
import time

import pytest

from tests.github.actions import git

pty = pytest.importorskip("pty")

CRASHES = """
import asyncio, time

def run(message):
    found = message.upper()
    time.sleep(0.2)
    raise KeyError(message)

async def run_async(message):
    found = message.upper()
    await asyncio.sleep(0.2)
    raise KeyError(message)
"""
STOPS = """
def run(message):
    found = message.upper()
    breakpoint()
    return found

async def run_async(message):
    return run(message)
"""


class Terminal:
    """aes on a terminal of its own."""

    def __init__(self, project, *args):
        self._own, theirs = pty.openpty()
        self.process = project.start(*args, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
        os.close(theirs)

    def read(self, until=None):
        """What is shown up to this text or, with none, until nothing more comes for a moment."""
        shown = ""
        while not until or until not in shown:
            if not select.select([self._own], [], [], 100 if until else 0.8)[0]:
                assert not until, shown
                break
            shown += os.read(self._own, 2**16).decode(errors="replace")
        return shown

    def type(self, line):
        os.write(self._own, f"{line}\n".encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._own)


@pytest.mark.parametrize("agent", ["agent:run", "agent:run_async"])
def test_a_breakpoint_has_the_terminal_to_itself_and_stops_every_clock(project, agent):
    project.agent(STOPS)
    project.cases({"expect": {"contains": "HI"}}, {"expect": {"contains": "HI"}})
    terminal = Terminal(project, "run", "--agent", agent, "--timeout", 3)
    try:
        terminal.read(until="(Pdb) ")
        assert terminal.read() == ""  # Neither the progress bar nor the other case writes over the prompt.
        terminal.type("print(found * 2)")
        assert "HI" in terminal.read(until="(Pdb) ")
        time.sleep(3)
        terminal.type("c")
        terminal.read(until="(Pdb) ")
        terminal.type("c")
        assert "blocks the event loop" not in terminal.read(until="2 of 2 passed")
        assert terminal.process.wait(100) == 0
    finally:
        terminal.close()


def test_a_forgotten_breakpoint_is_an_error_where_nobody_can_type(project):
    project.agent(STOPS)
    project.cases({"expect": {"contains": "HI"}})
    outcome = project.live()
    assert (outcome.code, outcome.statuses) == (1, {"c0": "error"})
    assert "agent.py" in outcome.err
    assert "a breakpoint where nobody can type" in outcome.case["reason"]


@pytest.mark.parametrize("agent", ["agent:run", "agent:run_async"])
def test_pdb_opens_where_each_trial_raised_and_has_no_deadline(project, agent):
    project.agent(CRASHES)
    project.cases({"expect": {"contains": "HI"}}, {"expect": {"contains": "HI"}})
    outcome = project.live("--pdb", "--agent", agent, "--timeout", 0.01, stdin="p found\nc\np found\nc\n")
    assert outcome.code == 1
    assert [case["trials"][0]["fault"] for case in outcome.json["cases"]] == ["crash", "crash"]
    shown = ["suite/c0 raised", "'HI 0'", "suite/c1 raised", "'HI 1'"]
    assert sorted(shown, key=outcome.err.index) == shown


def test_quitting_the_debugger_ends_the_run(project):
    project.agent(CRASHES)
    project.cases({"expect": {"contains": "HI"}}, {"expect": {"contains": "HI"}})
    outcome = project.live("--pdb", stdin="q\n")
    assert outcome.code == 130
    assert "suite/c1 raised" not in outcome.err


def test_pdb_is_refused_with_workers(project):
    outcome = project.aes("run", "--pdb", "--workers", 2)
    assert outcome.code == 2
    assert "Leave out --workers" in outcome.err


@pytest.fixture
def recorded(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}}, {"expect": {"contains": "echo"}})
    assert project.record().code == 0
    return project


def test_the_stale_exit_code_is_only_for_a_run_that_nothing_else_makes_red(recorded):
    assert recorded.replay("--stale-exit-code", 125).code == 0
    recorded.edit("cases/suite.yaml", "hi 0", "another question")
    assert recorded.replay("--stale-exit-code", 125).code == 125
    recorded.edit("cases/suite.yaml", "contains: echo", "contains: never said")
    outcome = recorded.replay("--stale-exit-code", 125)
    assert (outcome.code, outcome.statuses) == (1, {"c0": "stale", "c1": "failed"})


@pytest.mark.slow
def test_git_bisect_passes_over_a_stale_commit_to_the_one_that_broke_the_case(recorded):
    git(recorded.path, "init")
    edits = [
        ("Start", "brief", "brief"),
        ("Reword the prompt", "Be brief.", "Be kind."),
        ("Word it as before", "Be kind.", "Be brief."),
        ("Cut the answer", ".message.content", ".message.content[4:]"),
    ]
    for subject, old, new in edits:
        recorded.edit("agent.py", old, new)
        git(recorded.path, "add", "--all")
        git(recorded.path, "commit", "--message", subject)
    git(recorded.path, "bisect", "start", "HEAD", "HEAD~3")
    git(recorded.path, "checkout", "--detach", "refs/bisect/bad~2")  # The search starts at the stale one.
    replay = [sys.executable, "-m", "aes", "run", "--replay", "--no-baseline", "-k", "c0", "--stale-exit-code", "125"]
    environment = recorded.environment(offline=True)
    subprocess.run(["git", "bisect", "run", *replay], cwd=recorded.path, env=environment, check=True)
    assert git(recorded.path, "log", "-1", "--format=%s", "refs/bisect/bad") == "Cut the answer\n"
    assert "# skip:" in git(recorded.path, "bisect", "log")
