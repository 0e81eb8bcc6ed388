"""The first minutes of a new user: init, help, the example, and installing."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from aes.cli import COMMANDS
from tests.project import REPOSITORY


def test_init_writes_a_project_that_records_and_replays_with_no_key(project):
    (project.path / "aes.toml").unlink()
    assert project.aes("init", "--dir", "new", "--github").code == 0
    project.path /= "new"
    for command in (["validate"], ["record"], ["run", "--replay"], ["baseline", "save"], ["diff"]):
        outcome = project.aes(*command, offline=True)
        assert (outcome.code, "warning" in outcome.text.lower()) == (0, False), outcome.text
    assert "cases" in json.dumps(json.loads(project.read("aes.schema.json")))
    assert len(list(project.path.glob(".github/workflows/*.yml"))) == 3
    project.edit("starter_agent.py", "order number?", "name?")
    assert project.aes("init").code == 0
    assert project.aes("run", offline=True).code == 1


@pytest.mark.parametrize("command", ["record", "compare", "mutate", "faults"])
def test_commands_that_run_trials_describe_their_common_options_as_run_does(command):
    def described(name):
        options = importlib.import_module(f"aes.commands.{name}").command.params
        return {option.name: (option.opts, getattr(option, "help", None)) for option in options}

    for name in ("paths", "agent", "tags", "keywords", "concurrency", "timeout"):
        assert described(command)[name] == described("run")[name]


def test_every_command_has_help_and_docs(project):
    manual = (REPOSITORY / "docs/reference/commands.md").read_text(encoding="utf-8")
    listing = project.aes("--help").out
    for name in COMMANDS:
        assert len(next(line for line in listing.splitlines() if line.startswith(f"  {name} ")).split()) > 2
        assert f"## aes {name}" in manual, "Run: python -m docs.generate"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "aes", *command, "--help"]
    ended = subprocess.run(line, cwd=REPOSITORY, capture_output=True, text=True, check=True)
    loaded = {row.split()[-1] for row in ended.stderr.splitlines()}
    assert ended.stdout.startswith(" ".join(["Usage: aes", *command]))
    assert "aes.cli" in loaded
    assert not {"openai", "anthropic"} & loaded
    assert command or "click" not in loaded
    if command in ([], ["run"], ["diff"], ["report"], ["merge"], ["show"], ["history"], ["baseline"], ["version"]):
        assert not {"pydantic", "rich", "yaml", "asyncio"} & loaded


@pytest.mark.parametrize("command", [["run"], ["record"], ["report"], ["merge", "shard.json"]], ids=str)
@pytest.mark.parametrize(
    "flags", [["--baseline", "latest", "--no-baseline"], ["--no-baseline", "--baseline", "latest"]]
)
def test_a_baseline_and_none_are_refused_together(project, command, flags):
    outcome = project.aes(*command, *flags)
    assert (outcome.code, "Give --baseline or --no-baseline, not both." in outcome.text) == (2, True)


def test_version_and_completion(project):
    assert project.aes("version").out == project.aes("--version").out == "aes 0.2.0\n"
    completing = {"_AES_COMPLETE": "bash_complete", "COMP_WORDS": "aes record --dry", "COMP_CWORD": "2"}
    assert "--dry-run" in project.aes(env=completing, python=sys.executable).out


@pytest.fixture
def example(project):
    for name in ("cases", "recordings", "examples/sales"):
        shutil.copytree(REPOSITORY / name, project.path / name)
    shutil.copy(REPOSITORY / "aes.toml", project.path)
    return project


def edits_that_the_demo_suggests():
    return re.findall(r'In (\S+), change "(.+)" to "(.+)"', (REPOSITORY / "Makefile").read_text(encoding="utf-8"))


def test_the_example_replays_with_no_key_and_has_a_report(example):
    outcome = example.aes("run", "--replay", "-v", offline=True)
    assert outcome.code == 0, outcome.text
    assert '1 warning:\n  A model stopped with "length"' in outcome.out
    assert "state retention" in outcome.out
    assert example.aes("report", "--output", "report.html").code == 0
    assert "team-of-five-qualifies" in example.read("report.html")


def test_each_known_failure_of_the_example_has_a_reason_of_its_own():
    cases = json.loads((REPOSITORY / "recordings/baseline.json").read_text(encoding="utf-8"))["cases"]
    reasons = [case["accepted"] for case in cases if case["status"] != "passed"]
    assert len(set(reasons)) == len(reasons)


def test_the_first_edit_that_the_demo_suggests_makes_every_case_stale(example):
    example.edit(*edits_that_the_demo_suggests()[0])
    outcome = example.replay()
    assert (outcome.code, set(outcome.statuses.values())) == (1, {"stale"}), outcome.text
    printed = example.aes("report").out
    assert printed.count("Annual plans get 15% off. There is no other discount.") == 1


def test_the_second_edit_that_the_demo_suggests_makes_a_case_fail(example):
    example.edit(*edits_that_the_demo_suggests()[1])
    outcome = example.replay()
    assert (outcome.code, "stale" in outcome.statuses.values()) == (1, False), outcome.text
    assert "sales/team-of-five-qualifies regressed" in example.aes("report").out


@pytest.mark.slow
@pytest.mark.parametrize(("version", "source"), [("3.11", "git"), ("3.13", "wheel")])
def test_an_install_works_outside_the_checkout(project, tmp_path_factory, version, source):
    def uv(*arguments):
        return subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, arguments)], capture_output=True, text=True)

    folder = tmp_path_factory.mktemp("install")
    pyenv = sorted((REPOSITORY.home() / ".pyenv/versions").glob(f"{version}.*/bin/python"))
    if uv("venv", "--no-python-downloads", "--python", pyenv[-1] if pyenv else version, folder / "venv").returncode:
        pytest.skip(f"Python {version} is not installed")
    target = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        assert uv("build", "--wheel", "--out-dir", folder, REPOSITORY).returncode == 0
        (target,) = folder.glob("*.whl")
        assert "aes/py.typed" in zipfile.ZipFile(target).namelist()
    installed = uv("pip", "install", "--python", folder / "venv/bin/python", target)
    assert installed.returncode == 0, installed.stderr
    (project.path / "aes.toml").unlink()
    for command in (["init", "--github"], ["record"], ["run", "--replay", "--output", "report.html"]):
        outcome = project.aes(*command, python=folder / "venv/bin/python", env={"PYTHONPATH": None}, offline=True)
        assert outcome.code == 0, outcome.text
    assert "shipped-order" in project.read("report.html")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_standard_output_is_named_and_the_reports_are_still_written(project):
    project.agent("def run(message): return 'ok'")
    project.cases({"expect": {"equals": "ok"}})
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "aes", "run", "-o", "report.xml"]
        ended = subprocess.run(
            line, cwd=project.path, env=project.environment(), stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "cannot write to standard output" in ended.stderr
    assert "<testcase" in project.read("report.xml")


def test_outside_the_project_the_way_to_it_is_named(project):
    (project.path / "aes.toml").unlink()
    assert "`aes --project DIR`" in project.aes("run").err
    assert "--project goes before the command" in project.aes("run", "--project", ".").err
