"""A redacted value that a shared reply holds, and that the agent passes on in a trial's requests.

Each file has its own salt, so the value has two placeholders. The take pins which of its own the shared one stands for.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from aes.data.exchange import Exchange, Request
from aes.data.text import map_strings, quick_dumps
from aes.redaction.redactor import PLACEHOLDER, Redactor

PIN_PREFIX = "shared "


def alias_pins(own: Redactor, shared: Redactor, shared_exchanges: Iterable[Exchange]) -> dict[str, str]:
    """For the values that `own` has hidden. The shared exchanges may be redacted or not."""
    pairs = own.placeholders_in(shared)
    replies = quick_dumps([shared.exchange(exchange).reply for exchange in shared_exchanges]) if pairs else ""
    return {PIN_PREFIX + theirs: ours for ours, theirs in pairs.items() if theirs in replies}


def with_own_placeholders(request: Request, pins: Mapping[str, str]) -> Request:
    if not any(name.startswith(PIN_PREFIX) for name in pins):
        return request

    def change(text: str) -> str:
        return PLACEHOLDER.sub(lambda match: pins.get(PIN_PREFIX + match[0], match[0]), text)

    return replace(request, url=change(request.url), body=map_strings(request.body, change))
