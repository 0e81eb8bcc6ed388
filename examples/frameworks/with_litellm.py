"""aes record --agent with_litellm:run"""

import json
import os

from shop import INSTRUCTIONS, MODEL, order_status

# Otherwise LiteLLM downloads a price list as it is imported, and that is recorded too.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import litellm

PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOL = {"name": "order_status", "description": order_status.__doc__, "parameters": PARAMETERS}


async def run(message: str, history: list) -> str:
    messages = [{"role": "system", "content": INSTRUCTIONS}, *history, {"role": "user", "content": message}]
    while True:
        response = await litellm.acompletion(MODEL, messages, tools=[{"type": "function", "function": TOOL}])
        answer = response.choices[0].message
        if not answer.tool_calls:
            return answer.content
        messages.append(answer)
        for call in answer.tool_calls:
            result = order_status(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
