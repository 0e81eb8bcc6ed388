"""The agents that were recorded. Any change to what they send makes the recordings stale."""

import functools
import json
import os
from datetime import date
from decimal import Decimal
from urllib.request import Request, urlopen

from openai import OpenAI

import aes

REFUND = {
    "type": "function",
    "function": {
        "name": "refund",
        "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]},
    },
}


@aes.tool
def refund(order: int) -> dict:
    if "SHOP_IS_OPEN" not in os.environ:
        raise RuntimeError("a marked tool ran in replay")
    return {"order": order, "amount": Decimal("12.50"), "due": date(2001, 2, 3)}


@functools.cache
def catalogue():
    address = os.environ.get("SHOP_URL", "http://127.0.0.1:9") + "/catalogue"
    with urlopen(Request(address, headers={"Authorization": f"Bearer {os.environ['SHOP_TOKEN']}"})) as reply:
        return json.load(reply)["sells"]


def run(message, history):
    system = {"role": "system", "content": f"You sell {catalogue()}."}
    messages = [system, *history, {"role": "user", "content": message}]
    while True:
        completion = OpenAI().chat.completions.create(model="scripted-agent", messages=messages, tools=[REFUND])
        answer = completion.choices[0].message
        if not answer.tool_calls:
            return answer.content
        call = answer.tool_calls[0]
        function = {"name": call.function.name, "arguments": call.function.arguments}
        result = refund(**json.loads(call.function.arguments))
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": call.id, "content": repr(result)})


def streaming(message):
    from anthropic import Anthropic

    messages = [{"role": "user", "content": message}]
    with Anthropic().messages.stream(model="scripted-agent", max_tokens=100, messages=messages) as stream:
        yield from stream.text_stream
