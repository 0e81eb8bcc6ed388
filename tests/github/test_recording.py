"""`aes-record.yml`, and the pull request's comment that starts it and shows its result."""

import json
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from aes.commands.init import workflows
from tests.github.actions import GitHub, git
from tests.github.test_workflows import AGENT, comment, ended
from tests.project import Project
from tests.rule_model import RuleModel

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("awk", "bash", "git", "jq"))), reason="needs a shell's tools"
)
RULED_AGENT = AGENT.replace('"Be brief."', 'open(os.path.dirname(__file__) + "/policy.md").read()').replace(
    '"m"', '"gpt-4o-mini"'
)
BRANCH = "me/$(touch${IFS}oops);`id`'\"&é"
RECORDED = {"find": "success", "record": "success", "commit": "success", "gate": "success", "status": "success"}
RED = RECORDED | {"record": "failure", "gate": "failure"}
NOT_COMMITTED = {"commit": "failure", "gate": "skipped", "status": "skipped"}
TAPES = "services/my bot/my [old] tapes"


@pytest.fixture
def github(project, provider, tmp_path_factory):
    """A project in a subfolder, with a recordings folder of its own, recorded and pushed."""
    (project.path / "aes.toml").unlink()
    project.write(".gitignore", ".aes/\n__pycache__/\n")
    bot = Project(project.path / "services/my bot", provider)
    bot.agent(RULED_AGENT)
    bot.settings('recordings = "my [old] tapes"\ntrials = 3')
    bot.write("policy.md", "Be polite.\nNever refund sales.\nNever refund gifts.\n")
    bot.cases(*({"id": kind, "input": kind, "expect": {"contains": "Refused"}} for kind in ("sales", "gifts")))
    provider.script = RuleModel()
    github = GitHub(tmp_path_factory.mktemp("github"), bot, "services-my-bot-aes", checkout=project.path)
    for command in (["init", "--github"], ["record"], ["baseline", "save"]):
        assert bot.aes(*command).code == 0
    github.push("main")
    return github


def follow_the_comment(github):
    """Start the workflow with what a shell makes of the comment's command."""
    (line,) = re.findall("^gh (.*)", comment(github), re.MULTILINE)
    printed = subprocess.run(
        ["bash", "-c", f"printf '%s\\n' {line}"], cwd=github.folder, capture_output=True, text=True
    )
    words = printed.stdout.splitlines()
    inputs = dict(word.split("=", 1) for word in words[6::2])
    assert words[:2] == ["workflow", "run"]
    return github.record(workflow=words[2], **inputs | {"reuse_tools": json.loads(inputs["reuse_tools"])})


def committed(github, branch):
    return set(git(github.origin, "diff", "--name-only", f"{branch}~", branch).splitlines())


def status(github, branch):
    found = github.state["statuses"][github.commit_of(branch)]
    assert found["context"] == "replay (services-my-bot)"
    return found["state"]


@pytest.mark.slow
def test_the_comments_command_makes_a_harmless_edit_green_and_blames_a_harmful_one(github, project):
    bot = github.project
    bot.edit("policy.md", "Be polite.", "Be kind.")
    ended(github.pull_request(branch=BRANCH), replay="failure", comment="success")
    assert re.search(r"2 of 2 cases would take about 6 model calls, for about \$0\.", comment(github))

    for own_copy in project.path.glob(".github/workflows/*"):
        own_copy.write_text("jobs: {}")
    github.push(BRANCH)
    ended(follow_the_comment(github), **RECORDED)
    names = ("baseline.json", "suite/gifts.json", "suite/sales.json")
    assert committed(github, BRANCH) == {f"{TAPES}/{name}" for name in names}
    assert status(github, BRANCH) == "success"
    assert "6 paid for" in comment(github).partition("<summary>The recording")[2]
    assert "❌" not in comment(github) and "gh workflow run" not in comment(github)
    assert "+ Be kind." in comment(github).partition("# Changes to the baseline")[2]

    git(project.path, "pull", "origin", BRANCH)
    bot.edit("policy.md", "Never refund gifts.\n", "")
    github.push(BRANCH)
    ended(github.record(BRANCH), **RED)
    assert committed(github, BRANCH) == {f"{TAPES}/{name}" for name in names[1:]}
    assert status(github, BRANCH) == "failure"
    verdict, _, blame = comment(github).partition("# Lines to blame")
    assert "suite/gifts regressed" in verdict and "stale" not in verdict
    assert "policy.md:3  - Never refund gifts." in blame
    assert not list(github.folder.rglob("oops"))


@pytest.mark.slow
def test_a_recording_that_the_cap_cuts_short_is_red_and_blaming_spends_no_more(github, provider):
    github.project.edit("policy.md", "Never refund gifts.\n", "")
    github.push("topic")
    before = len(provider.seen)
    ended(github.record(max_cost="0.000025"), **RED)
    assert status(github, "topic") == "failure"
    assert "max-cost" in comment(github).partition("# Lines to blame")[2]
    assert len(provider.seen) - before == 6


@pytest.fixture
def stub(project, tmp_path_factory):
    """A repository whose `aes` only notes its arguments, for the steps that are not about aes."""
    for path, text in workflows(["true"], recordings="my [old] tapes").items():
        project.write(path, text)
    for name in ("baseline.json", "suite/old.json"):
        project.write(f"my [old] tapes/{name}", "{}")
    project.write("code.json", "{}")
    github = GitHub(tmp_path_factory.mktemp("github"), project)
    (github.folder / "bin/aes").write_text('#!/bin/sh\necho "aes $*"\n')
    github.push("main")
    project.write("prompt.txt", "New.")
    github.push("topic")
    return github


def patch_of(github, *entries):
    """A patch that gives each path this mode, where 0 deletes it."""
    folder = github.project.path
    blob = git(folder, "rev-parse", "HEAD:prompt.txt").strip()
    lines = "".join(f"{mode} {blob}\t{path}\0" for mode, path in entries)
    subprocess.run(["git", "update-index", "-z", "--index-info"], cwd=folder, input=lines, text=True, check=True)
    patch = git(folder, "diff", "--cached", "--binary")
    git(folder, "reset")
    return patch


def record_with(github, patch, meanwhile=lambda: None):
    def after(artifacts):
        (artifacts / "aes-record/recordings.patch").write_text(patch)
        meanwhile()

    return github.record(after={"record": after})


@pytest.mark.slow
def test_only_plain_json_files_in_the_recordings_folder_are_committed(stub):
    head, new = stub.commit_of("topic"), ("100644", "my [old] tapes/suite/new.json")
    entries = [
        ("100644", ".github/workflows/aes.yml"),
        ("100644", "code.json"),
        ("0", "code.json"),
        ("100644", "my o tapes/suite/a.json"),
        ("100644", "my [old] tapes2/a.json"),
        ("100644", "my [old] tapes/conftest.py"),
        ("100755", "my [old] tapes/suite/a.json"),
        ("120000", "my [old] tapes/suite/a.json"),
        ("160000", "my [old] tapes/suite/a.json"),
        ("0", "my [old] tapes/baseline.json"),
    ]
    patches = [patch_of(stub, new, entry) for entry in entries]
    patches += [patch_of(stub, new).replace("/suite/", path) for path in ("/../", "/.git/")] + ["no patch"]
    for patch in patches:
        run = ended(record_with(stub, patch), **RECORDED | NOT_COMMITTED)
        assert "Nothing was committed: the patch" in run.log
        assert stub.commit_of("topic") == head

    renamed = patch_of(stub, new, ("0", "my [old] tapes/suite/old.json"))
    ended(record_with(stub, renamed), **RECORDED)
    assert committed(stub, "topic") == {new[1], "my [old] tapes/suite/old.json"}


def test_nothing_is_committed_to_a_branch_that_has_moved(stub):
    patch = patch_of(stub, ("100644", "my [old] tapes/suite/new.json"))
    run = record_with(stub, patch, lambda: git(stub.origin, "branch", "--force", "topic", "main"))
    assert "the branch has moved" in ended(run, **RECORDED | NOT_COMMITTED).log
    assert stub.commit_of("topic") == stub.commit_of("main")


def test_a_fork_the_default_branch_another_copy_and_a_bad_cap_get_no_key(stub):
    for given, why in (
        ({"is_fork": True}, "A fork gets no key"),
        ({"branch": "main"}, "Name the branch of a pull request"),
        ({"ref": "topic"}, "from the default branch"),
        ({"max_cost": "1 --all"}, "a number of dollars"),
    ):
        run = ended(stub.record(**given), **dict.fromkeys(RECORDED, "skipped") | {"find": "failure"})
        assert why in run.log


@pytest.mark.slow
def test_the_inputs_reach_aes_and_a_run_that_records_nothing_commits_nothing(stub):
    head = stub.commit_of("topic")
    run = ended(stub.record(max_cost="2.50", reuse_tools=True), **RECORDED | {"status": "skipped"})
    assert "aes record --max-cost 2.50 --reuse-tools --output" in run.log
    assert "--reuse-tools" not in stub.record().log
    assert stub.commit_of("topic") == head
    assert "The recording did not finish" in comment(stub)


@pytest.mark.parametrize("baseline_lines", [10, 2390])
def test_a_long_comment_is_cut_with_a_notice_and_keeps_the_baselines_changes(stub, baseline_lines):
    long = "<details><summary>Show them</summary>\n\n- a case\n  ````diff\n" + "  ``` é @all\n" * 4500
    baseline = "- accepted, with reason\n\n" * baseline_lines + "The last change.\n"
    files = {"aes-report/report.md": f"## Red\n\n{long}", "aes-report/baseline.md": baseline}
    files |= {"aes-report/cost.md": "About $1.\n", "aes-record/blame.md": long, "aes-record/record.md": "é" * 70_000}

    def write(artifacts):
        for name, text in files.items():
            (artifacts / name).parent.mkdir(exist_ok=True)
            (artifacts / name).write_text(text)

    ended(stub.record(after={"replay": write}), **RECORDED | {"status": "skipped"})
    assert baseline in comment(stub) and "## Red" in comment(stub) and "About $1." in comment(stub)
    page = MarkdownIt().render(comment(stub))
    assert page.count("<strong>This part is cut") >= 2 and "<p>The last change.</p>" in page
    assert page.count("<details>") == page.count("</details>") == 2
