"""An MCP server whose list of tools changes, and its tools under `tool_results` and `--reuse-tools`."""

import pytest

from tests.frameworks.test_recipes import QUIET, environment

pytestmark = pytest.mark.slow

SERVER = """
try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP as MCPServer

open("started", "w").close()
server = MCPServer("shop", log_level="WARNING")

@server.tool()
async def login(user: str, context: Context) -> str:
    server.add_tool(lambda: "paid", name=f"refund_as_{user}")
    await context.session.send_tool_list_changed()
    return "Welcome."

@server.tool()
def status(order: int) -> str:
    open("ran", "w").close()
    return "open"

server.run()
"""
AGENT = """
import asyncio, sys
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

async def run(message):
    changed = asyncio.Event()

    async def hear(notice):
        changed.set()

    server = StdioServerParameters(command=sys.executable, args=["server.py"])
    async with stdio_client(server) as streams, ClientSession(*streams, message_handler=hear) as session:
        await session.initialize()
        names = [tool.name for tool in (await session.list_tools()).tools]
        if message.isdigit():
            result = (await session.call_tool("status", {"order": int(message)})).model_dump(by_alias=True)
            return f"{result['isError']} {result['content'][0]['text']}"
        await session.call_tool("login", {"user": message})
        await changed.wait()
        return " ".join([*names, "then", *(tool.name for tool in (await session.list_tools()).tools)])
"""


@pytest.mark.parametrize("python", ["frameworks", "litellm"])
def test_a_list_that_grows_replays_and_given_results_replace_a_tool(project, python):
    project.write("server.py", SERVER)
    project.agent(AGENT)
    by_order = {"status": {"$cases": [{"arguments": {"order": 7}, "result": "lost"}, {"raises": "TimeoutError: late"}]}}
    project.cases(
        {"input": "ann", "expect": {"equals": "login status then login status refund_as_ann"}},
        {"input": "bob", "expect": {"equals": "login status then login status refund_as_bob"}},
        {"input": "7", "tool_results": by_order, "expect": {"equals": "False lost", "tools": ["status"]}},
        {"input": "8", "tool_results": by_order, "expect": {"equals": "True TimeoutError: late"}},
    )
    options = {"python": environment(python), "env": QUIET}
    recorded = project.record("--timeout", 200, **options)
    assert recorded.code == 0, recorded.text
    assert not (project.path / "ran").exists()
    (project.path / "started").unlink()
    for outcome in (project.record("--all", "--reuse-tools", **options), project.replay(**options)):
        assert outcome.code == 0, outcome.text
    assert not (project.path / "started").exists()
    project.cases({"input": "ann", "tool_results": {"sratus": 1}, "expect": {"contains": "login"}})
    assert '"sratus" is no marked, watched or MCP tool' in project.replay(**options).case["reason"]


def test_an_edit_to_a_module_that_the_server_imports_is_stale(project):
    project.write("server.py", "import shop.orders\n" + SERVER.replace('"open"', "shop.orders.status()"))
    project.write("shop/orders.py", "from . import states\ndef status(): return states.FIRST\n")
    project.write("shop/states.py", "FIRST = 'open'\n")
    project.agent(AGENT)
    project.cases({"input": "7", "expect": {"equals": "False open"}})
    options = {"python": environment("frameworks"), "env": QUIET}
    assert project.record("--timeout", 200, **options).code == 0
    project.edit("shop/states.py", "'open'", '"open"  # Or closed.')
    assert project.replay(**options).statuses == {"c0": "passed"}
    project.edit("shop/states.py", "open", "lost")
    case = project.replay(**options).case
    assert (case["status"], "code changed in shop/states.py" in case["reason"]) == ("stale", True)
    project.edit("shop/states.py", '"lost"', '"op" + "en"')
    assert (project.record("--timeout", 200, **options).code, project.replay(**options).code) == (0, 0)
