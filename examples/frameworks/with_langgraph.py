"""aes record --agent with_langgraph:run"""

from langchain.agents import create_agent
from shop import INSTRUCTIONS, MODEL, order_status

graph = create_agent(f"openai:{MODEL}", tools=[order_status], system_prompt=INSTRUCTIONS)


def run(message: str, history: list) -> str:
    state = graph.invoke({"messages": [*history, {"role": "user", "content": message}]})
    return state["messages"][-1].text
