"""A command that takes over two seconds says how far it has got."""

import re

import pytest

from aes.core.progress import Step
from tests.runner.trial.test_debugging import Terminal

pytestmark = pytest.mark.slow

WAITS = """
import os, time
def run(message):
    while message == "hi 2" and not os.path.exists("go"):
        time.sleep(0.01)
    return message
"""


@pytest.mark.parametrize(
    ("command", "step"),
    [(["run"], r"Cases: 2 of 3, 1 not passed"), (["compare", "--variant", "red"], r"Round 1 .*: \d of 6.*")],
)
def test_a_pipe_gets_plain_lines(project, command, step):
    project.agent(WAITS)
    project.settings('[variants.red]\nenv = { SHADE = "red" }')
    project.cases({"expect": {"contains": "bye"}}, *[{"expect": {"contains": "hi"}}] * 2)
    process = project.start(*command, "--format", "json", "--timeout", 60)
    try:
        assert any(re.fullmatch(rf"{step} \(\d+ s\)\n", line) for line in process.stderr)
    finally:
        project.write("go", "")
        assert process.communicate(timeout=100)[0].startswith("{")


def test_work_that_counts_nothing_shows_too_and_leaves_the_terminal_clean(project):
    project.agent(WAITS + "run('hi 2')")
    project.cases({"expect": {"contains": "hi"}})
    terminal = Terminal(project, "run")
    try:
        terminal.read(until="Working (")
        project.write("go", "")
        assert "\r\x1b[KRunning 1 case live" in "\r" + terminal.read(until="1 passed")
    finally:
        terminal.close()


def test_a_search_that_outruns_its_estimate_shows_no_total():
    step = Step("Trials", total=1)
    step.advance()
    assert str(step) == "Trials: 1 of 1"
    step.advance()
    assert str(step) == "Trials: 2"
