"""The recipes that are too heavy for CI. `make test-frameworks` builds their environments and runs them.

To add one, write examples/frameworks/with_NAME.py and a row in `RECIPES`. The file's `# /// script` block names
its dependencies, and a `[tool.aes]` table there holds the settings that it needs.

These frameworks have addresses of their own, so they run only where the network is loopback alone, with an empty
home folder and nothing of the surrounding environment.
"""

import json
import re
import shutil
import socket
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest

from tests.frameworks.test_recipes import QUIET
from tests.project import REPOSITORY
from tests.provider import Raw, Say

pytestmark = pytest.mark.frameworks

ORDERS = (100, 101)


def status_in(seen):
    """What the tool said, once a request holds that."""
    found = re.search(r"Order \d+ is \w+\.", seen.content.decode())
    return found and found[0]


def order_in(seen):
    return int(re.search(r"Where is order (\d+)", seen.content.decode())[1])


def clerk(recipe, seen):
    """Looks up the order that the user names, and then repeats what the tool said."""
    return Say(status_in(seen)) if status_in(seen) else Say(calls=[(recipe.tool, {"order": order_in(seen)})])


def dspy_clerk(recipe, seen):
    """DSPy speaks the Responses API, and takes its answer as the call of a tool."""
    status = status_in(seen)
    name, arguments = ("submit", {"answer": status}) if status else (recipe.tool, {"order": order_in(seen)})
    thought = {"type": "output_text", "text": "[[ ## next_thought ## ]]\nGo on.\n\n[[ ## completed ## ]]"}
    output = [
        {"type": "message", "role": "assistant", "content": [thought]},
        {"type": "function_call", "call_id": f"call_{name}", "name": name, "arguments": json.dumps(arguments)},
    ]
    head = {"id": "resp_1", "object": "response", "model": seen.body["model"], "status": "completed"}
    return Raw(head | {"output": output, "usage": {"input_tokens": 10, "output_tokens": 5}})


def code_clerk(recipe, seen):
    """smolagents' code agent is answered with Python."""
    status = status_in(seen)
    code = f"final_answer({status!r})" if status else f"print({recipe.tool}(order={order_in(seen)}))"
    return f"Thought: go on.\n<code>\n{code}\n</code>"


def shell_clerk(recipe, seen):
    """Writes a file with a command whose output differs on every run, and then hands in that file."""
    if status_in(seen):
        command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat status.txt"
    else:
        command = f"date +%N; echo Order {order_in(seen)} is shipped | sed 's/$/./' | tee status.txt"
    return Say("Go on.", calls=[(recipe.tool, {"command": command})])


@dataclass
class Recipe:
    module: str
    tool: str = "order_status"
    """The tool's name in the transcript."""
    script: Callable = clerk
    env: dict = field(default_factory=dict)
    """Also whatever switches the framework's telemetry and update checks off."""
    agent: str = "run"
    case: dict = field(default_factory=dict)
    expect: dict = field(default_factory=dict)
    hands_on_an_empty_answer: bool = False
    """The recipe's own code takes the answer out of the framework's result."""


RECIPES = [
    Recipe("with_claude_agent_sdk", "mcp__shop__order_status", env={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}),
    Recipe("with_dspy", script=dspy_clerk),
    Recipe("with_smolagents", script=code_clerk, env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}),
    Recipe(
        "with_mini_swe_agent",
        "bash",
        shell_clerk,
        case={"workspace": True},
        expect={"command": "grep shipped status.txt", "tools": {"only": "bash", "max_calls": 2}},
    ),
    Recipe("with_google_adk", agent="Conversation", env={"NO_GCE_CHECK": "true"}, hands_on_an_empty_answer=True),
    Recipe("with_strands"),
    Recipe("with_ollama"),
]


def settings_of(source):
    """The `[tool.aes]` table of a recipe, as the text of a settings file."""
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", source)[1]
    text = re.sub(r"(?m)^# ?", "", block)
    assert tomllib.loads(text)["dependencies"]
    return text.partition("[tool.aes]")[2]


def test_every_recipe_with_dependencies_of_its_own_has_a_row():
    files = (REPOSITORY / "examples" / "frameworks").glob("with_*.py")
    assert {file.stem for file in files if "# /// script" in file.read_text()} == {row.module for row in RECIPES}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.module)
def test_a_recipe_replays_with_no_key_goes_stale_and_fails_on_a_forbidden_tool(project, tmp_path_factory, recipe):
    python = REPOSITORY / ".venvs" / recipe.module / "bin" / "python"
    if not python.exists() or [name for _, name in socket.if_nameindex() if re.match("eth|en|wl", name)]:
        pytest.skip("needs its own environment, and a network of loopback alone: run `make test-frameworks`")
    provider = project.provider
    provider.script = lambda seen: recipe.script(recipe, seen)
    shutil.copytree(REPOSITORY / "examples" / "frameworks", project.path, dirs_exist_ok=True)
    shutil.rmtree(project.path / "cases")
    project.write("aes.toml", f'agent = "{recipe.module}:{recipe.agent}"\ntimeout = 200\n')
    project.settings(settings_of(project.read(f"{recipe.module}.py")))

    def cases(**more):
        project.cases(
            *(
                {"input": f"Where is order {n}?", "expect": {"contains": f"Order {n} is"} | recipe.expect | more}
                | recipe.case
                for n in ORDERS
            )
        )

    def run(command, **given):
        """Each run is on another machine, as far as the framework can tell."""
        own = {"PYTHONPATH": str(REPOSITORY), "PATH": "/usr/bin:/bin", "HOME": str(tmp_path_factory.mktemp("home"))}
        env = dict.fromkeys(project.environment()) | own | QUIET | recipe.env | given
        return command(python=python, env=env)

    cases()
    recorded = run(project.record, SHELL="/bin/bash", **provider.environment | provider.cloud_environment)
    assert recorded.code == 0, recorded.text
    provider.stop()

    replayed = run(project.replay)
    assert replayed.code == 0, [case["reason"] for case in replayed.json["cases"]]
    for order, case in zip(ORDERS, replayed.json["cases"], strict=True):
        calls = [call for call in case["trials"][0]["tool_calls"] if call["name"] == recipe.tool]
        (call,) = (call for call in calls if "COMPLETE_TASK" not in json.dumps(call["arguments"]))
        assert str(order) in json.dumps(call["arguments"])
        assert f"Order {order} is" in str(call["result"])

    if recipe.hands_on_an_empty_answer:
        emptied = run(partial(project.aes, "faults", "--fault", "empty_answer", "--fail-on", "raised"))
        assert emptied.code == 0, emptied.text

    cases(tools={"forbidden": recipe.tool})
    assert set(run(project.replay).statuses.values()) == {"failed"}

    cases()
    project.edit("shop.py", "You answer", "You ignore")
    edited = run(project.replay)
    assert set(edited.statuses.values()) == {"stale"}
    assert "You ignore" in json.dumps(edited.case)
