"""aes record --agent with_dspy:run"""

# /// script
# dependencies = ["dspy>=3.5"]
# ///

import os

import dspy
from shop import INSTRUCTIONS, MODEL, order_status

dspy.configure(lm=dspy.LM(f"openai/{MODEL}", api_base=os.environ.get("OPENAI_BASE_URL")))
clerk = dspy.ReAct(dspy.Signature("question -> answer", INSTRUCTIONS), tools=[order_status])


def run(message: str) -> str:
    return clerk(question=message).answer
