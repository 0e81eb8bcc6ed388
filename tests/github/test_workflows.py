import json
import shutil
import subprocess

import pytest
import yaml

from aes.commands.init import install_lines, workflows
from tests.github.actions import GitHub, git
from tests.project import REPOSITORY, Project

# It starts far faster than an SDK, and the workflows start aes dozens of times.
AGENT = """
import os
import httpx

SYSTEM = "Be brief."

def run(message):
    body = {"model": "m", "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]}
    headers = {"authorization": "Bearer " + os.environ.get("OPENAI_API_KEY", "none")}
    reply = httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body, headers=headers)
    return reply.json()["choices"][0]["message"]["content"]
"""
INSTALL = ["pip install ."]


def test_this_repository_runs_the_templates():
    for path, text in workflows(INSTALL, python="3.13").items():
        assert (REPOSITORY / path).read_text(encoding="utf-8") == text


def test_no_expression_is_in_a_shell_line_and_aes_never_runs_beside_a_token_that_can_write():
    files = workflows(INSTALL, recordings="evals/my tapes")
    assert "secrets." not in files[".github/workflows/aes.yml"]
    for workflow in map(yaml.safe_load, files.values()):
        assert (workflow["permissions"], workflow["env"]) == ({"contents": "read"}, {"RECORDINGS": "evals/my tapes"})
        assert "pull_request_target" not in workflow[True]  # YAML reads `on` as true.
        for job in (job for job in workflow["jobs"].values() if "steps" in job):
            shell = "\n".join(step.get("run", "") for step in job["steps"])
            assert "${{" not in shell
            assert ("pip install" in shell) != ("permissions" in job)
            assert "secrets" not in str(job) or "permissions" not in job


def test_aes_is_installed_from_the_commit_that_it_came_from(tmp_path, monkeypatch):
    folder = tmp_path / "agent_eval_suite-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: agent-eval-suite\nVersion: 1\n")
    origin = {"url": "https://me:token@git.example/aes", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    for text in workflows(install_lines(tmp_path, tmp_path)).values():
        assert "pip install 'agent-eval-suite @ git+https://git.example/aes@abc'" in text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_is_clean(project):
    files = workflows(install_lines(project.path, project.path)) | workflows(INSTALL, folder="services/my bot")
    paths = [project.write(path, text) for path, text in files.items()]
    done = subprocess.run(["actionlint", *paths, *REPOSITORY.glob(".github/workflows/*")], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.fixture
def programs():
    if missing := [name for name in ("awk", "bash", "git", "jq", "truncate") if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")


@pytest.fixture
def github(project, provider, tmp_path_factory, programs):
    project.agent(AGENT)
    project.cases(*[{"expect": {"contains": "yes"}}] * 3)
    for path, text in workflows(install_lines(project.path, project.path)).items():
        project.write(path, text)
    provider.say("yes")
    assert project.record("--trials", 3).code == 0
    assert project.aes("baseline", "save").code == 0
    github = GitHub(tmp_path_factory.mktemp("github"), project)
    github.push("main")
    return github


def ended(run, **jobs):
    assert run.jobs == jobs, run.log
    return run


def comment(github):
    other, ours = github.state["comments"]
    assert other["body"] == "from another workflow"
    return ours["body"]


@pytest.mark.slow
def test_a_pull_request_from_a_harmless_change_to_an_accepted_fall(github, project, provider):
    calls = len(provider.seen)
    project.edit("agent.py", "import os", "import os  # Harmless.")
    fork = ended(github.pull_request(head="stranger/project"), replay="success", comment="skipped")
    assert "3 passed" in fork.summary
    assert "changes in the baseline" not in fork.summary

    project.edit("agent.py", "Be brief.", "Be kind.")
    edited = ended(github.pull_request(), replay="failure", comment="success")
    assert "+ Be kind." in edited.summary and "+ Be kind." in comment(github)
    assert "::error file=cases/suite.yaml" in edited.log
    assert len(provider.seen) == calls

    provider.say("yes, kindly")
    assert project.record().code == 0
    recorded = ended(github.pull_request(), replay="success", comment="success")
    assert "3 cases changed in wording alone" in recorded.summary.partition("changes in the baseline")[2]
    assert "❌" not in comment(github)

    provider.script = lambda seen: "no" if seen.last == "hi 1" else "yes"
    assert project.record("--all").code == 1
    assert project.aes("baseline", "save", "--accept", "we stopped selling it").code == 0
    accepted = ended(github.pull_request(), replay="success", comment="success")
    assert "we stopped selling it" in accepted.summary and "we stopped selling it" in comment(github)
    assert "::error" not in accepted.log

    project.write("cases/broken.yaml", "cases: [")
    ended(github.pull_request(), replay="failure", comment="success")
    assert "could not run" in comment(github)


@pytest.mark.slow
def test_nights_from_no_key_to_a_worse_model_and_back(github, project, provider):
    keys, github.secrets = github.secrets, {}
    assert "there is no key" in ended(github.night(), record="success", propose="skipped").summary

    github.secrets = keys
    provider.say("yes, in other words")
    for _ in range(2):
        ended(github.night(), record="success", propose="success")
    assert github.state["pulls"] == []

    provider.script = lambda seen: "no" if seen.last == "hi 1" else "yes"
    for _ in range(2):
        worse = ended(github.night(), record="failure", propose="success")
        assert "6/6 before" in worse.summary
    (pull,) = github.state["pulls"]
    replay, diff = pull["body"].split("# How they differ")
    assert "❌" in replay and "+ no" in diff
    assert git(github.origin, "diff", "--name-only", "main", pull["head"]) == "recordings/suite/c1.json\n"

    provider.say("yes")
    ended(github.night(), record="success", propose="success")
    assert not github.state["pulls"][0]["open"]

    project.edit("agent.py", "Be brief.", "Be kind.")
    github.push("main")
    ended(github.night(), record="success", propose="success")
    assert "❌" not in github.state["pulls"][1]["body"]
    project.write("notes.txt", "A reviewer's own commit.")
    github.push(pull["head"])
    assert "left as it is" in ended(github.night(), record="success", propose="success").log
    assert git(github.origin, "show", f"{pull['head']}:notes.txt")

    github.secrets = {}
    assert "there is no key" in ended(github.night(), record="failure", propose="skipped").summary


def test_a_project_in_a_subfolder_is_gated_and_refreshed(project, provider, tmp_path_factory, programs):
    (project.path / "aes.toml").unlink()
    support = Project(project.path / "services/my bot", provider)
    support.agent(AGENT)
    support.cases({"expect": {"contains": "yes"}})
    github = GitHub(tmp_path_factory.mktemp("github"), support, "services-my-bot-aes", checkout=project.path)
    provider.say("yes")
    for command in (["init", "--github"], ["record"], ["baseline", "save"]):
        assert project.aes("--project", "services/my bot", *command).code == 0
    github.push("main")

    support.edit("agent.py", "Be brief.", "Be kind.")
    stale = ended(github.pull_request(), replay="failure", comment="success")
    assert "::error file=services/my bot/cases/suite.yaml" in stale.log
    assert comment(github).startswith("<!-- services-my-bot-aes -->")

    git(support.path, "push", "origin", "HEAD:main")
    ended(github.night(), record="success", propose="success")
    (pull,) = github.state["pulls"]
    assert pull["head"] == "services-my-bot-aes/recordings"
    assert (
        git(github.origin, "diff", "--name-only", "main", pull["head"]) == "services/my bot/recordings/suite/c0.json\n"
    )

    provider.say("yes, kindly")
    assert support.record().code == 0
    recorded = ended(github.pull_request(), replay="success", comment="success")
    assert "1 case changed in wording alone" in recorded.summary.partition("changes in the baseline")[2]
