"""The list of APIs, and what follows from all of them together."""

import re

from aes.providers.anthropic_messages import AnthropicMessages
from aes.providers.api import Api
from aes.providers.bedrock import BedrockConverse, BedrockInvoke
from aes.providers.gemini import Gemini
from aes.providers.gemini_interactions import GeminiInteractions
from aes.providers.media import Media
from aes.providers.ollama import Ollama, OllamaEmbeddings
from aes.providers.openai_chat import OpenAIChat
from aes.providers.openai_embeddings import OpenAIEmbeddings
from aes.providers.openai_responses import OpenAIResponses

_APIS: tuple[Api, ...] = (
    OpenAIChat(),
    OpenAIResponses(),
    OpenAIEmbeddings(),
    AnthropicMessages(),
    Gemini(),
    GeminiInteractions(),
    BedrockConverse(),
    BedrockInvoke(),
    Ollama(),
    OllamaEmbeddings(),
    Media(),
)
"""A request belongs to the first that accepts it."""

DECODERS = {api.name: api for api in _APIS}
SERVICES = tuple(service for api in _APIS for service in api.services)
KEY_VARIABLES = tuple(name for service in SERVICES for name in service.keys)
"""Every variable that may hold a provider's credential."""
MODEL_HOSTS = re.compile("|".join(service.hosts for service in SERVICES if service.hosts))

# Gateways pass one API's fields and errors on through another, so these hold for all.
TRANSIENT_ERRORS = frozenset().union(*(api.transient_errors for api in _APIS), map(str, (408, 429, *range(500, 600))))
VOLATILE_FIELDS = frozenset().union(*(api.volatile_fields for api in _APIS))
ID_KEYS = frozenset().union(*(api.id_keys for api in _APIS))
DATA_KEYS = frozenset().union(*(api.data_keys for api in _APIS))
CREDENTIAL_FIELDS = frozenset().union(*(api.credential_fields for api in _APIS))
