"""aes record --agent with_pydantic_ai:Conversation"""

from pydantic_ai import Agent
from shop import INSTRUCTIONS, MODEL, order_status

agent = Agent(f"openai:{MODEL}", instructions=INSTRUCTIONS, tools=[order_status])


class Conversation:
    """aes builds one for each trial, so it can keep the framework's own messages."""

    def __init__(self) -> None:
        self.messages: list = []

    async def __call__(self, message: str) -> str:
        result = await agent.run(message, message_history=self.messages)
        self.messages = result.all_messages()
        return result.output
