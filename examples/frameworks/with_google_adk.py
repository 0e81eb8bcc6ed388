"""aes record --agent with_google_adk:Conversation"""

# /// script
# dependencies = ["google-adk>=2"]
#
# [tool.aes]
# recorded_tools = ["with_google_adk:order_status"]  # It makes up a ticket's number.
# ///

import os
import uuid

import shop
from google.adk import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import ToolContext


def order_status(order: int, tool_context: ToolContext) -> str:
    """Look up the status of an order by its number."""
    tool_context.state["ticket"] = str(uuid.uuid4())
    return shop.order_status(order)


root_agent = Agent(
    name="clerk",
    model=os.environ.get("SHOP_MODEL", "gemini-2.5-flash"),
    instruction=shop.INSTRUCTIONS + " The customer's ticket, if there is one: {ticket?}",
    tools=[order_status],
)


class Conversation:
    def __init__(self) -> None:
        self.runner = InMemoryRunner(root_agent)

    async def __call__(self, message: str) -> str:
        events = await self.runner.run_debug(message, quiet=True)
        content = events[-1].content if events else None
        parts = (content.parts if content else None) or []
        return "".join(part.text for part in parts if part.text and not part.thought)
