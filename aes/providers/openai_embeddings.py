"""OpenAI embeddings, and the servers that copy them."""

import re
from typing import Any

from aes.data.exchange import Reply, Request
from aes.data.transcript import ModelCall, Usage
from aes.providers.events import read_body
from aes.providers.failure import with_error
from aes.providers.prompt import Prompt

ENDPOINT = re.compile(r"(/deployments/[^/]+)?/embeddings$")


def accepts(body: dict[str, Any]) -> bool:
    return "model" in body and "input" in body


def read_prompt(request: Request) -> Prompt:
    options = dict(request.body)
    return Prompt(options.pop("model"), options=options)


def read_reply(request: Request, reply: Reply) -> ModelCall:
    body = read_body(reply, lambda _: {})
    usage = body.get("usage") or {}
    tokens = Usage(usage.get("prompt_tokens", usage.get("total_tokens")), 0, calls=1)
    return with_error(ModelCall(body.get("model") or request.body["model"], usage=tokens), body.get("error"))
