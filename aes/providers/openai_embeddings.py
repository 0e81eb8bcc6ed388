"""OpenAI embeddings, and the servers that copy them."""

import re

from aes.core.exchange import Request
from aes.core.transcript import ModelCall, Usage
from aes.providers.api import Api
from aes.providers.events import Json


class OpenAIEmbeddings(Api):
    name = "openai-embeddings"
    endpoint = re.compile(r"(/deployments/(?P<model>[^/]+))?/embeddings$")
    is_chat = False

    def accepts(self, body: Json) -> bool:
        return "model" in body and "input" in body

    def has_answer(self, body: Json) -> bool:
        return bool(body.get("data") or body.get("embeddings") or body.get("embedding"))

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        usage = body.get("usage") or {}
        tokens = Usage(usage.get("prompt_tokens", usage.get("total_tokens")), 0, calls=1)
        return ModelCall(body.get("model") or request.body["model"], usage=tokens)
