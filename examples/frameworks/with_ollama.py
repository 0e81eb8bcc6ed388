"""aes record --agent with_ollama:run"""

# /// script
# dependencies = ["ollama>=0.6"]
# ///

import os

import ollama
from shop import INSTRUCTIONS, order_status

MODEL = os.environ.get("SHOP_MODEL", "llama3.2")


def run(message: str) -> str:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": message}]
    for _ in range(5):
        reply = ollama.chat(MODEL, messages, tools=[order_status]).message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = order_status(int(call.function.arguments["order"]))
            messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
    return "Sorry, I could not finish that."
