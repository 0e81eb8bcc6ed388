"""Which models an agent asked for."""

from collections.abc import Iterable

from aes import providers
from aes.data.exchange import Channel, Exchange


def asked_models(exchanges: Iterable[Exchange]) -> tuple[str, ...]:
    """The names in the agent's own requests, sorted. The models that answered may have other names."""
    prompts = (providers.read_prompt(each.request) for each in exchanges if each.channel is Channel.AGENT)
    return tuple(sorted({prompt.model for prompt in prompts if prompt and prompt.model}))
