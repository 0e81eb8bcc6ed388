"""The agents that were recorded. Any change to what they send makes the recordings stale."""

import json
import os
from urllib.request import Request, urlopen

from openai import OpenAI

import aes

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}}},
    }
    for name in ("refund", "track")
]


def ask_the_shop(path):
    headers = {"Authorization": f"Bearer {os.environ['SHOP_TOKEN']}", "X-Tenant-Id": "acme"}
    with urlopen(Request(os.environ["SHOP_URL"] + path, headers=headers)) as reply:
        return json.load(reply)


SELLS = ask_the_shop("/catalogue")["sells"]


def amount_of(order):
    return order * 2


@aes.tool
def refund(order: int) -> dict:
    if "SHOP_IS_OPEN" not in os.environ:
        raise RuntimeError("a marked tool ran in replay")
    return {"order": order, "amount": amount_of(order)}


def track(order: int) -> dict:
    return ask_the_shop(f"/orders/{order}")


def run(message):
    client = OpenAI(default_headers={"X-Route": "eu"})
    messages = [{"role": "system", "content": f"You sell {SELLS}."}, {"role": "user", "content": message}]
    while True:
        completion = client.chat.completions.create(model="scripted-agent", messages=messages, tools=TOOLS, user="ann")
        answer = completion.choices[0].message
        if not answer.tool_calls:
            return answer.content
        call = answer.tool_calls[0]
        function = {"name": call.function.name, "arguments": call.function.arguments}
        result = {"refund": refund, "track": track}[call.function.name](**json.loads(call.function.arguments))
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


def with_a_beta(message):
    from anthropic import Anthropic

    messages = [{"role": "user", "content": message}]
    create = Anthropic().beta.messages.create
    return create(model="scripted-agent", max_tokens=100, messages=messages, betas=["long-2025-08-07"]).content[0].text
