"""aes record --agent with_smolagents:run"""

# /// script
# dependencies = ["smolagents[openai]>=1.26"]
#
# [tool.aes]
# watched_tools = ["with_smolagents:look_up"]  # The model calls its tools in code.
# ///

from shop import INSTRUCTIONS, MODEL, order_status
from smolagents import CodeAgent, OpenAIModel, Tool


class OrderStatus(Tool):
    name = "order_status"
    description = "Look up the status of an order by its number."
    inputs = {"order": {"type": "integer", "description": "The order's number."}}  # noqa: RUF012
    output_type = "string"

    def forward(self, order: int) -> str:
        return order_status(order)


look_up = OrderStatus()


def run(message: str) -> str:
    return CodeAgent(tools=[look_up], model=OpenAIModel(MODEL), instructions=INSTRUCTIONS).run(message)
