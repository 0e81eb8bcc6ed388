"""A clerk that cancels orders in a SQLite database."""

import datetime
import json
import os
import sqlite3

from openai import OpenAI

MODEL = os.environ.get("SHOP_MODEL", "gpt-4o-mini")
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "cancel", "description": "Cancel an order.", "parameters": ORDER}}]
client = OpenAI()


def cancel(shop: sqlite3.Connection, order: int) -> str:
    today = datetime.date.today().isoformat()
    with shop:
        query = "UPDATE orders SET status = 'cancelled', changed = ? WHERE id = ? AND status = 'open'"
        changed = shop.execute(query, (today, order)).rowcount
    return f"Cancelled on {today}." if changed else "Only an open order can be cancelled."


def run(message: str, shop: sqlite3.Connection) -> str:
    messages = [{"role": "system", "content": "You look after a shop's orders."}, {"role": "user", "content": message}]
    for _ in range(5):
        reply = client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = cancel(shop, **json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "Sorry, I could not finish that."
