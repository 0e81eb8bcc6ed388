"""Telling a provider's trouble from the agent's behaviour."""

import email.utils
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from aes import providers
from aes.data.exchange import Channel, Ending, Exchange, Kind
from aes.data.text import clip, dumps
from aes.errors import ProviderError
from aes.replay.tape import Tape


def provider_fault(tape: Tape) -> ProviderError | None:
    """The first live request whose last attempt failed, whatever the agent made of that."""
    calls = [exchange for exchange in tape.paid if exchange.request.kind is Kind.HTTP]
    for index, exchange in enumerate(calls):
        fault = None if tape.rules.expects_error(exchange) else _fault(exchange)
        if fault and not any(later.request == exchange.request for later in calls[index + 1 :]):
            return fault
    return None


def refused_call(tape: Tape) -> Exchange | None:
    """A model call that was refused, where no model ever answered the agent."""
    calls = [exchange for exchange in _model_calls((*tape.reused, *tape.paid)) if exchange.reply.status]
    if has_answer(calls):
        return None
    return next((call for call in calls if not tape.rules.expects_error(call)), None)


def has_answer(exchanges: Iterable[Exchange]) -> bool:
    return any(0 < call.reply.status < 400 for call in _model_calls(exchanges))


def _model_calls(exchanges: Iterable[Exchange]) -> list[Exchange]:
    """The agent's. Embeddings count only where it asks for nothing else."""
    calls = [e for e in exchanges if e.channel is Channel.AGENT and e.request.api in providers.DECODERS]
    return [call for call in calls if call.request.api != "openai-embeddings"] or calls


def refusal(call: Exchange) -> ProviderError:
    entry = f"{call.reply.status} *{providers.endpoint(call.request.api, urlsplit(call.request.url).path)}"
    remedy = f'If the agent is meant to handle that, set expected_errors = ["{entry}"].'
    return ProviderError(f"every model call was refused. {_answered(call)} {remedy}", transient=False)


def _host(exchange: Exchange) -> str:
    return urlsplit(exchange.request.url).netloc.rpartition("@")[2]


def _answered(exchange: Exchange) -> str:
    reply = exchange.reply
    said = clip(dumps(reply.json) if reply.layout else " ".join("".join(reply.text).split()))
    return f"{_host(exchange)} answered {reply.status}: {said}"


def _fault(exchange: Exchange) -> ProviderError | None:
    reply, host = exchange.reply, _host(exchange)
    hint = "" if exchange.request.api else " If that is an answer the agent must handle, list it in expected_errors."
    if reply.ending is Ending.LOST:
        return ProviderError(f"the connection to {host} failed ({reply.error}).{hint}")
    transient = reply.status == 429 or reply.status >= 500
    # No credit, or a timeout. From another service, these can be ordinary answers.
    unserved = reply.status in (402, 408) and exchange.request.api in providers.DECODERS
    if transient or unserved or reply.status in (401, 403):
        hint = hint or " Check the key." * (reply.status in (401, 403))
        message = _answered(exchange) + hint
        return ProviderError(message, retry_after(reply.headers), transient=transient or reply.status == 408)
    if (call := providers.read_call(exchange)) and call.transient:
        return ProviderError(f"{host} failed during its answer: {clip(call.error)}")
    return None


def retry_after(headers: dict[str, str]) -> float | None:
    """The seconds that a response asks its client to wait."""
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        told = headers["retry-after"]
        return float(told) if told[:1].isdigit() else email.utils.parsedate_to_datetime(told).timestamp() - time.time()
    except (KeyError, ValueError):
        return None
