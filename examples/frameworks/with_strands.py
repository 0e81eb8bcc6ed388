"""aes record --agent with_strands:run"""

# /// script
# dependencies = ["strands-agents>=1"]
# ///

import os

from shop import INSTRUCTIONS, order_status
from strands import Agent, tool

MODEL = os.environ.get("SHOP_MODEL", "amazon.nova-lite-v1:0")


def run(message: str) -> str:
    return str(Agent(MODEL, system_prompt=INSTRUCTIONS, tools=[tool(order_status)], callback_handler=None)(message))
