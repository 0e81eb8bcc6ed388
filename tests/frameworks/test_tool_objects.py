"""Frameworks' own tool objects in `recorded_tools` and `watched_tools`."""

import pytest

from tests.frameworks.test_recipes import QUIET, environment

pytestmark = pytest.mark.slow

AGENT = """
import agents, agents.tool_context, pydantic_ai
from langchain_core.tools import BaseTool, tool

def ran(order):
    with open("ran.txt", "a") as log:
        log.write(".")
    return f"order {order}"

@tool("structured_name")
def structured(order: int) -> str:
    '''One.'''
    return ran(order)

class Subclass(BaseTool):
    name: str = "subclass_name"
    description: str = "Two."

    def _run(self, order: int, run_manager=None) -> str:
        return ran(order)

@agents.function_tool(name_override="sdk_name")
def sdk(order: int) -> str:
    return ran(order)

def plain(order: int) -> str:
    return ran(order)

typed = pydantic_ai.Tool(plain, name="typed_name")

async def run(message):
    context = agents.tool_context.ToolContext(None, tool_name="sdk_name", tool_call_id="1", tool_arguments="{}")
    return [
        await structured.ainvoke({"order": 1}),
        await Subclass().ainvoke({"order": 2}),
        await sdk.on_invoke_tool(context, '{"order": 3}'),
        await typed.function_schema.call({"order": 4}, None),
    ]
"""


@pytest.mark.parametrize(("setting", "runs_in_replay"), [("recorded_tools", ""), ("watched_tools", "....")])
def test_a_tool_object_goes_by_the_name_that_the_model_knows(project, setting, runs_in_replay):
    project.agent(AGENT)
    project.settings(f'{setting} = ["agent:structured", "agent:Subclass", "agent:sdk", "agent:typed"]')
    project.cases({"expect": {"equals": ["order 1", "order 2", "order 3", "order 4"]}})
    recorded = project.record(python=environment("frameworks"), env=QUIET)
    assert recorded.code == 0, recorded.text
    project.write("ran.txt", "")
    replayed = project.replay(python=environment("frameworks"), env=QUIET)
    assert [(call["name"], call["arguments"]["order"]) for call in replayed.trial["tool_calls"]] == [
        ("structured_name", 1),
        ("subclass_name", 2),
        ("sdk_name", 3),
        ("typed_name", 4),
    ]
    assert project.read("ran.txt") == runs_in_replay
