"""The manual's examples are real: their files validate, their programs run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.project import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
FILE = re.compile(r"(?ms)^```\w+\n# ([\w./-]+\.\w+)\n(.*?)^```")


def files_of(page):
    return FILE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if files_of(page)], ids=lambda page: page.name)
def test_a_pages_files_are_a_valid_project(project, page):
    project.cases({"expect": {"contains": "x"}})
    for name, text in files_of(page):
        project.write(name, text)
    outcome = project.aes("validate")
    assert outcome.code == 0, outcome.text


def test_the_readmes_agent_records_and_replays(project):
    for name, text in files_of(REPOSITORY / "README.md"):
        project.write(name, text)
    project.provider.say("Paris.")
    assert project.record().code == 0
    assert project.replay().code == 0


def test_the_python_apis_program_runs(project):
    for name, text in files_of(REPOSITORY / "docs/python.md"):
        project.write(name, text)
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=project.path, env=project.environment(), capture_output=True, text=True
    )
    assert done.stdout.endswith("['greeting']\n"), done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
