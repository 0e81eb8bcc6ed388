"""aes record --agent with_openai_agents:run"""

from agents import Agent, Runner, function_tool, set_tracing_disabled
from shop import INSTRUCTIONS, MODEL, order_status

set_tracing_disabled(True)
agent = Agent(name="shop", model=MODEL, instructions=INSTRUCTIONS, tools=[function_tool(order_status)])


async def run(message: str, history: list) -> str:
    result = await Runner.run(agent, [*history, {"role": "user", "content": message}])
    return result.final_output
