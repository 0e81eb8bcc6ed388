"""Reads the requests and replies of model APIs, so that no other package has to name an API.

Start with `api`, the interface that each API's module implements. A new API is such a module and a line in
`calls._APIS`. `calls` picks the decoder for a request, and `events` reads the framing of replies. `undecoded`
covers model calls that no decoder reads.

Four modules serve one feature each: `stream_fragments` (redaction), `breakage` (`aes faults`), `cache_key`
(prompt caches) and `environment` (the variables that SDKs need in replay).
"""

from aes.providers.api import Prompt
from aes.providers.calls import (
    COUNTED_HEADERS,
    CREDENTIAL_FIELDS,
    CUT_SHORT,
    DECODERS,
    KEY_VARIABLES,
    NOTHING_WRITTEN,
    SERVICES,
    VARIABLES,
    api_name,
    base_path,
    comparable_body,
    comparable_headers,
    cost_of,
    endpoint,
    is_chat,
    is_finished,
    is_model_call,
    may_be_invented_id,
    may_be_model_call,
    read_call,
    read_prompt,
    read_screening,
    recognise,
    unpriced_model,
    with_model,
)
from aes.providers.stream_fragments import rewrite_reply

__all__ = [
    "COUNTED_HEADERS",
    "CREDENTIAL_FIELDS",
    "CUT_SHORT",
    "DECODERS",
    "KEY_VARIABLES",
    "NOTHING_WRITTEN",
    "SERVICES",
    "VARIABLES",
    "Prompt",
    "api_name",
    "base_path",
    "comparable_body",
    "comparable_headers",
    "cost_of",
    "endpoint",
    "is_chat",
    "is_finished",
    "is_model_call",
    "may_be_invented_id",
    "may_be_model_call",
    "read_call",
    "read_prompt",
    "read_screening",
    "recognise",
    "rewrite_reply",
    "unpriced_model",
    "with_model",
]
