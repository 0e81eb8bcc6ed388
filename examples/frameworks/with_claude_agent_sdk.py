"""aes record --agent with_claude_agent_sdk:run"""

# /// script
# dependencies = ["claude-agent-sdk>=0.2.205"]
# ///

from claude_agent_sdk import ClaudeAgentOptions, ResultMessage, create_sdk_mcp_server, query, tool
from shop import INSTRUCTIONS, order_status


@tool("order_status", order_status.__doc__, {"order": int})
async def look_up(arguments: dict) -> dict:
    return {"content": [{"type": "text", "text": order_status(arguments["order"])}]}


async def run(message: str) -> str:
    options = ClaudeAgentOptions(
        model="claude-haiku-4-5",
        system_prompt=INSTRUCTIONS,
        mcp_servers={"shop": create_sdk_mcp_server("shop", tools=[look_up])},
        tools=[],
        allowed_tools=["mcp__shop__order_status"],
        setting_sources=[],
    )
    events = [event async for event in query(prompt=message, options=options)]
    return next(event.result for event in events if isinstance(event, ResultMessage))
