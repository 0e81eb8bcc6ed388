"""aes record --agent with_mcp:run, or with_mcp:run_shared

Set SHOP_MCP_URL to reach mcp_server.py over HTTP. Otherwise it is started on stdio.
"""

import asyncio
import functools
import os
import sys

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServer, MCPServerStdio, MCPServerStreamableHttp
from shop import INSTRUCTIONS, MODEL

set_tracing_disabled(True)


def new_session() -> MCPServer:
    options = {"cache_tools_list": True, "client_session_timeout_seconds": 60}
    if url := os.environ.get("SHOP_MCP_URL"):
        return MCPServerStreamableHttp({"url": url}, **options)
    return MCPServerStdio({"command": sys.executable, "args": ["mcp_server.py"]}, **options)


async def answer(session: MCPServer, message: str, history: list) -> str:
    agent = Agent(name="shop", model=MODEL, instructions=INSTRUCTIONS, mcp_servers=[session])
    result = await Runner.run(agent, [*history, {"role": "user", "content": message}])
    return result.final_output


async def run(message: str, history: list) -> str:
    """A session of its own."""
    async with new_session() as session:
        return await answer(session, message, history)


async def run_shared(message: str, history: list) -> str:
    """One session for all cases."""
    opened, _ = shared_session()
    return await answer(await asyncio.shield(opened), message, history)


@functools.cache
def shared_session() -> tuple[asyncio.Future, asyncio.Task]:
    """A session must be closed by the task that opened it, so it gets one of its own."""
    opened = asyncio.get_running_loop().create_future()

    async def hold() -> None:
        try:
            async with new_session() as session:
                opened.set_result(session)
                await asyncio.Future()
        except Exception as error:
            opened.set_exception(error)

    return opened, asyncio.create_task(hold())
