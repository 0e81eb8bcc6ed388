"""Which models an agent asked for."""

from collections.abc import Iterable

from aes import providers
from aes.core.exchange import Channel, Exchange


def asked_models(exchanges: Iterable[Exchange]) -> tuple[str, ...]:
    """The names in the agent's own requests, sorted. The models that answered may have other names."""
    models: dict[tuple[str, str], str] = {}
    for exchange in exchanges:
        request = exchange.request
        if exchange.channel is not Channel.AGENT or not isinstance(request.body, dict):
            continue
        naming = (request.url, str(request.body.get("model")))  # A long conversation need be read only once.
        if naming not in models and (prompt := providers.read_prompt(request)) and prompt.model:
            models[naming] = prompt.model
    return tuple(sorted(set(models.values())))
