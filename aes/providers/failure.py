"""An error that a provider reports inside a successful response."""

from typing import Any

from msgspec.structs import replace

from aes.data.text import as_text
from aes.data.transcript import ModelCall

_OWN_TROUBLE = frozenset(
    (
        *("api_error", "overloaded_error", "rate_limit_error", "timeout_error"),
        *("server_error", "internal_error", "internal_server_error", "server_is_overloaded", "service_unavailable"),
        *("service_unavailable_error", "rate_limit_exceeded", "too_many_requests", "vector_store_timeout"),
        *("internal", "unavailable", "resource_exhausted", "deadline_exceeded", "408", "429"),
        *map(str, range(500, 600)),
    )
)


def with_error(call: ModelCall, error: Any) -> ModelCall:
    if not error:
        return call
    if not isinstance(error, dict):
        return replace(call, error=as_text(error))
    labels = (str(error.get(key)).lower() for key in ("type", "code", "status", "status_code"))
    return replace(call, error=as_text(error.get("message") or error), transient=not _OWN_TROUBLE.isdisjoint(labels))
