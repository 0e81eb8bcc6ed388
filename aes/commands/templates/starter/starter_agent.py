"""A stand-in that calls no model, so that it runs with no key. Name your own agent in aes.toml.

Your agent needs no change: aes records its HTTP calls, and answers them in replay.
"""

import re

import aes


@aes.tool  # Recorded once, and not run again in replay.
def look_up_order(number: str) -> str:
    return {"1001": "shipped", "1002": "delayed"}.get(number, "not in our system")


def run(message: str, history: list[dict[str, str]]) -> str:
    said = [earlier["content"] for earlier in history if earlier["role"] == "user"]
    numbers = re.findall(r"\d{4}", " ".join([*said, message]))
    if not numbers:
        return "What is your order number?"
    return f"Order {numbers[-1]} is {look_up_order(numbers[-1])}."
