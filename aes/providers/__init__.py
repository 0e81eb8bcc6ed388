"""All that aes knows of model APIs, with one module for each.

Start with `api`, which lists what such a module says. A new API is a module and a line in `registry`.
`requests` and `replies` ask the right module, so no other package names an API.
"""

from aes.providers.prompt import Prompt, PromptMessage
from aes.providers.registry import CREDENTIAL_FIELDS, DECODERS, KEY_VARIABLES, SERVICES
from aes.providers.replies import CUT_SHORT, cost_of, is_finished, read_call, read_screening, rewrite_reply
from aes.providers.requests import (
    OTHER,
    api_name,
    comparable_body,
    endpoint,
    is_chat,
    is_model_call,
    may_be_invented_id,
    may_be_model_call,
    read_messages,
    read_prompt,
    recognise,
    with_model,
)

__all__ = [
    "CREDENTIAL_FIELDS",
    "CUT_SHORT",
    "DECODERS",
    "KEY_VARIABLES",
    "OTHER",
    "SERVICES",
    "Prompt",
    "PromptMessage",
    "api_name",
    "comparable_body",
    "cost_of",
    "endpoint",
    "is_chat",
    "is_finished",
    "is_model_call",
    "may_be_invented_id",
    "may_be_model_call",
    "read_call",
    "read_messages",
    "read_prompt",
    "read_screening",
    "recognise",
    "rewrite_reply",
    "with_model",
]
