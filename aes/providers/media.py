"""Models that hold no conversation: images, speech, ranking, and embeddings in other forms than OpenAI's.

They can call no tool, so all that matters of them is that they answered, and what they used.
"""

import re
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall
from aes.providers import undecoded
from aes.providers.api import Api
from aes.providers.events import Json
from aes.providers.prices import UNPRICED

_OF_A_NAMED_MODEL = r"/models/(?P<model>[^/]*(imagen|veo|embedding)[^/]*):(embedContent|batchEmbedContents|predict\w*)"


class Media(Api):
    name = "media"
    endpoint = re.compile(
        r"(/deployments/[^/]+)?/(images/(generations|edits|variations)|audio/(speech|transcriptions|translations))$"
        rf"|(?<=/v\d)/(rerank|embed|ocr|videos)$|{_OF_A_NAMED_MODEL}$"
    )
    is_chat = False

    def accepts(self, body: Json) -> bool:
        is_googles = isinstance(body.get("content"), dict) or "requests" in body or "instances" in body
        return is_googles or "model" in body or "prompt" in body

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """An upload is a list of parts."""
        parts = body if isinstance(body, list) else []
        return any(isinstance(part, dict) and part.get("name") in ("model", "image", "file") for part in parts)

    def read_body(self, request: Request, reply: Reply) -> Json:
        # A recording of silence has an empty transcription.
        is_silence = "/audio/trans" in request.url and not (reply.text or reply.layout)
        return {"events": [] if is_silence else undecoded.read_events(reply)}

    def error(self, body: Json) -> Any:
        return undecoded.error_in(body["events"])

    def has_answer(self, body: Json) -> bool:
        return True

    def read_answer(self, request: Request, body: Json) -> ModelCall:
        return ModelCall(self.model(request), usage=undecoded.plain_usage(body["events"]))

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        return {UNPRICED: 1}
