import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from aes.commands.init import install_lines
from tests.github.actions import git
from tests.rule_model import Shop

PROJECT = '[project]\nname = "bot"\nversion = "1"\n'


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"bot/requirements.txt": "", "bot/pyproject.toml": PROJECT}, ["pip install -r requirements.txt"]),
        ({"requirements.txt": ""}, ["cd ..", "pip install -r requirements.txt"]),
        ({"bot/pyproject.toml": PROJECT}, ["uv pip install --system -r pyproject.toml"]),
        ({"bot/pyproject.toml": PROJECT, "bot/src/bot.py": ""}, ["pip install -e ."]),
        ({"bot/pyproject.toml": PROJECT, "bot/uv.lock": ""}, ["uv sync --locked --no-install-project"]),
        ({"bot/pyproject.toml": PROJECT, "bot/src/bot.py": "", "uv.lock": ""}, ["uv sync --locked"]),
        ({"bot/pyproject.toml": PROJECT, "bot/poetry.lock": ""}, ["poetry install --no-root"]),
        ({"pyproject.toml": "[tool.poetry]", "bot/pyproject.toml": "[tool.aes]"}, ["cd ..", "poetry install"]),
    ],
)
def test_a_project_is_installed_by_its_own_tool(project, files, expected):
    for name, text in files.items():
        project.write(name, text)
    lines = install_lines(project.path / "bot", project.path)
    for command in expected:
        assert any(line.endswith(command) for line in lines), lines


def test_two_projects_of_one_repository_share_no_workflow_check_or_branch(project):
    git(project.path, "init")
    assert project.aes("init", "--github").code == 0
    assert project.aes("init", "--github", "--dir", "nightly").code == 0
    found = [yaml.safe_load(path.read_text()) for path in project.path.glob(".github/workflows/*")]
    assert (
        len({workflow["name"] for workflow in found}) == len({str(workflow["concurrency"]) for workflow in found}) == 6
    )
    assert {workflow["jobs"]["replay"]["name"] for workflow in found if "replay" in workflow["jobs"]} == {
        "replay",
        "replay (nightly)",
    }
    assert not (project.path / "nightly/.github").exists()


def test_recordings_count_as_generated_but_the_baseline_and_labels_do_not(project):
    git(project.path, "init")
    project.settings('recordings = "my [old] tapes"')
    project.write(".gitattributes", "*.png binary")
    for _ in range(2):
        assert project.aes("init").code == 0
    names = ["suite/case.json", "suite/baseline.json", "shared.json", "baseline.json", "labels.json"]
    checked = git(project.path, "check-attr", "linguist-generated", *(f"my [old] tapes/{name}" for name in names))
    assert [line.split()[-1] for line in checked.splitlines()] == ["true", "true", "true", "false", "false"]
    lines = project.read(".gitattributes").splitlines()
    assert (lines[0], len(lines)) == ("*.png binary", 4)


def test_paths_start_in_the_folder_that_project_names(project):
    assert project.aes("init", "--dir", "inner").code == 0
    assert project.aes("--project", "inner", "run", "cases/smoke.yaml", "--output", "report.json").code == 0
    assert (project.path / "inner/report.json").exists()


def test_a_project_folder_that_is_missing_is_named(project):
    outcome = project.aes("--project", "nowhere", "run")
    assert outcome.code == 2
    assert "'nowhere' does not exist" in outcome.err


def test_a_workflow_of_the_same_name_for_another_folder_is_no_gate_for_this_one(project):
    git(project.path, "init")
    assert project.aes("init", "--github", "--dir", "a/b").code == 0
    outcome = project.aes("init", "--github", "--dir", "a-b")
    assert outcome.code == 2
    assert 'the project in "a/b"' in outcome.err


def test_the_recording_workflow_waits_for_a_gate_that_it_can_call(project):
    gate = project.write(".github/workflows/aes.yml", "on: pull_request\n")
    assert "needs a newer .github/workflows/aes.yml. Delete that file" in project.aes("init", "--github").out
    assert not gate.with_name("aes-record.yml").exists()
    gate.unlink()
    assert project.aes("init", "--github").code == 0
    assert gate.with_name("aes-record.yml").exists()


def test_the_skill_is_at_the_root_of_the_repository_in_the_standard_format(project):
    git(project.path, "init")
    project.write(".claude/skills/aes/SKILL.md", "Mine.")
    assert project.aes("init", "--skill", "--dir", "bot").code == 0
    before, header, _ = project.read(".agents/skills/aes/SKILL.md").split("---\n", 2)
    fields = yaml.safe_load(header)
    assert (before, fields.keys(), fields["name"]) == ("", {"name", "description"}, "aes")
    assert 0 < len(fields["description"]) <= 1024
    assert project.read(".claude/skills/aes/SKILL.md") == "Mine."


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_the_commands_of_the_skill_lead_from_a_stale_run_to_the_line(project):
    shop = Shop(project)
    shop.first_day()
    project.aes("init", "--skill")
    project.edit("policy.md", "Never refund gifts.\n", "")
    blocks = re.findall("```sh\n(.*?)```", project.read(".claude/skills/aes/SKILL.md"), re.DOTALL)
    codes, selected = [], ""
    for line in "".join(blocks).replace("SUITE/ID", "suite/gifts").splitlines():
        words = shlex.split(line)
        if words[0] == "aes":
            codes.append(project.aes(*words[1:]).code)
        else:
            selected += subprocess.run(words, cwd=project.path, capture_output=True, text=True, check=True).stdout
    assert codes == [1, 1, 1, 0]
    assert '"status": "stale"' in selected and "Never refund gifts." in selected
    (culprit,) = json.loads(project.read(".aes/blame.json"))["culprits"]
    assert (culprit["file"], culprit["removed"]) == ("policy.md", ["Never refund gifts."])
