"""aes works with the oldest version of each library that it asks for, openai 1 among them."""

import json
import subprocess
import sys

import pytest

from tests.project import REPOSITORY
from tests.provider import Say

pytestmark = pytest.mark.slow

YES = json.dumps({"reason": "Fine.", "answer": "yes"})


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    def uv(*arguments):
        done = subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    folder = tmp_path_factory.mktemp("oldest")
    python = folder / "bin" / "python"
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", python, "--resolution", "lowest-direct", "-r", REPOSITORY / "pyproject.toml")
    return python


def script(seen):
    if "tools" not in seen.body:
        return YES
    return Say(calls=[("price", {})]) if len(seen.body["messages"]) == 1 else '{"price": 5, "on": "2026-01-02"}'


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest libraries have no wheels for this Python")
def test_a_project_is_recorded_replayed_and_reported_with_the_oldest_libraries(project, provider, oldest):
    provider.script = script
    project.write("tools.py", "def price(): return 5")
    agents = {"gpt": "openai:gpt-4o-mini", "claude": "anthropic:claude-haiku-4-5"}
    cases = []
    for name, model in agents.items():
        project.write(f"{name}.yaml", f"protocol: model\nconnection: {{model: '{model}', tools: ['tools:price']}}")
        checks = [
            {"questions": "Good?", "model": model},
            {"tools": {"required": ["price"]}},
            {"json_schema": {"properties": {"on": {"format": "date"}}}},
            {"json_path": {"$.price": 5}},
            {"not_contains": "sorry", "max_cost": 1},
        ]
        cases.append({"agent": f"{name}.yaml", "expect": checks})
    project.cases(*cases)
    outputs = [f"--output=report.{suffix}" for suffix in ("html", "md", "xml", "json")]
    for command in (["record"], ["baseline", "save"], ["run", *outputs], ["diff"], ["show", "c0"], ["history"]):
        outcome = project.aes(*command, python=oldest, offline=command != ["record"])
        assert outcome.code == 0, outcome.text
