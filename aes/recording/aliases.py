"""A redacted value that a shared reply holds, and that the agent passes on in a trial's requests.

Each file has its own salt, so the value has two placeholders. The take pins which of its own the shared one stands for.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from aes.core.exchange import Exchange, Request
from aes.core.pool import Pool
from aes.core.text import quick_dumps
from aes.redaction.redactor import PLACEHOLDER, Redactor

PIN_PREFIX = "shared "


def alias_pins(own: Redactor, shared: Redactor, shared_exchanges: Iterable[Exchange]) -> dict[str, str]:
    """For the values that `own` has hidden. The shared exchanges may be redacted or not."""
    pairs = own.placeholders_in(shared)
    replies = quick_dumps([shared.exchange(exchange).reply for exchange in shared_exchanges]) if pairs else ""
    return {PIN_PREFIX + theirs: ours for ours, theirs in pairs.items() if theirs in replies}


def with_own_placeholders(request: Request, pins: Mapping[str, str], pool: Pool) -> Request:
    """The pool must serve one take alone."""
    if not any(name.startswith(PIN_PREFIX) for name in pins):
        return request

    def change(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return PLACEHOLDER.sub(lambda match: pins.get(PIN_PREFIX + match[0], match[0]), value)

    return replace(request, url=change(request.url), body=pool.mapped(request.body, change, PIN_PREFIX))
