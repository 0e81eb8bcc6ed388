"""Whether a trial's calls were answered. One that was not makes the trial an error, whatever the agent did with it.

A model call is answered if a decoder read a whole answer, if the agent closed a stream that it had begun to read,
if `expected_errors` names it, or if another call answered in its place. Nothing else is.
"""

import email.utils
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aes import providers
from aes.capture.tape import Tape
from aes.core.errors import ProviderError
from aes.core.exchange import Channel, Ending, Exchange, Kind, Request
from aes.core.files import shown
from aes.core.text import clip, dumps
from aes.core.transcript import ModelCall

_RACE_SECONDS = 0.25
"""A call that is given up this soon after another was answered has lost a race to it."""
_ACCESS_DENIED = (401, 403)
_NOT_ABOUT_THE_REQUEST = (*_ACCESS_DENIED, 402, 407, 408, 429)


class Unanswered(ProviderError):
    """A call that got no answer. `by_agent` says that the agent may be to blame: it gave up, or asked wrongly."""

    def __init__(self, message: str, exchange: Exchange, *, transient: bool, by_agent: bool = False) -> None:
        super().__init__(message, retry_after(exchange.reply.headers), transient=transient)
        self.exchange = exchange
        self.by_agent = by_agent


def unanswered(tape: Tape, exchanges: Iterable[Exchange]) -> Iterator[Unanswered]:
    """Those of the tape's exchanges that have ended with no answer, and that nothing makes up for."""
    for exchange in exchanges:
        if exchange.request.kind is not Kind.HTTP or tape.rules.expects_error(exchange):
            continue
        call = providers.read_call(exchange) or providers.read_screening(exchange)
        failure = _model_failure(exchange, call) if call else _outage(exchange)
        if failure and not any(_stands_in(tape, other, exchange) for other in tape.calls_made()):
            yield failure


def _has_call(exchanges: Iterable[Exchange], is_of_the_kind: Callable[[Request], bool]) -> bool:
    """Whether the agent asked such a model, by its calls or by the usage that it reported with an answer."""
    for exchange in exchanges:
        if exchange.channel is Channel.AGENT:
            reports_usage = exchange.request.kind is Kind.ANSWER and "usage" in (exchange.reply.json or {})
            if reports_usage or is_of_the_kind(exchange.request):
                return True
    return False


def retry_after(headers: dict[str, str]) -> float | None:
    """The seconds that a response asks its client to wait."""
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        told = headers["retry-after"]
        return float(told) if told[:1].isdigit() else email.utils.parsedate_to_datetime(told).timestamp() - time.time()
    except (KeyError, ValueError):
        return None


def _model_failure(exchange: Exchange, call: ModelCall) -> Unanswered | None:
    reply = exchange.reply
    stopped_reading = reply.ending is Ending.CLOSED and not reply.given_up and call.error == providers.CUT_SHORT
    if not call.error or stopped_reading:
        return None
    host = _host(exchange)
    remedy = f'If the agent is meant to handle that, set expected_errors = ["{_expected_entry(exchange)}"].'
    if reply.given_up:
        message = f"the agent gave up waiting for {host}, and no other call answered in its place. {remedy}"
        return Unanswered(message, exchange, transient=False, by_agent=True)
    if reply.ending is Ending.LOST:
        return Unanswered(f"the connection to {host} failed ({reply.error}). {remedy}", exchange, transient=True)
    if 200 <= reply.status < 300:
        message = f"{host} gave no whole answer: {clip(call.error).rstrip('.')}. It sent: {_excerpt(exchange)} {remedy}"
        return Unanswered(message, exchange, transient=call.transient)
    if reply.status in _ACCESS_DENIED:
        remedy = f"Check the key. {remedy}"
    return Unanswered(
        f"{host} answered {reply.status}: {_excerpt(exchange)} {remedy}",
        exchange,
        transient=reply.status in (408, 429) or reply.status >= 500,
        by_agent=_was_asked_wrongly(exchange),
    )


def _was_asked_wrongly(exchange: Exchange) -> bool:
    status = exchange.reply.status
    return 400 <= status < 500 and status not in _NOT_ABOUT_THE_REQUEST


def _outage(exchange: Exchange) -> Unanswered | None:
    """aes cannot tell what another service's answer should be, only that the service was down or shut it out."""
    reply = exchange.reply
    transient = reply.ending is Ending.LOST or reply.status == 429 or reply.status >= 500
    if not transient and reply.status not in _ACCESS_DENIED:
        return None
    what = f"{_host(exchange)} answered {reply.status}: {_excerpt(exchange)}"
    if reply.ending is Ending.LOST:
        what = f"the connection to {_host(exchange)} failed ({reply.error})."
    remedy = "If that is an answer the agent must handle, list it in expected_errors."
    return Unanswered(f"{what} {remedy}", exchange, transient=transient)


def _stands_in(tape: Tape, other: Exchange, failed: Exchange) -> bool:
    """Whether another call was answered in place of one that failed: a retry, a fallback, or the winner of a race."""
    if other is failed or other.request.kind is not Kind.HTTP or other.channel is not failed.channel:
        return False
    if other.turn != failed.turn:
        return False
    ours = tape.period_of(failed)
    theirs = tape.period_of(other)
    if ours is None or theirs is None:  # A replay has no times. Its order was judged when it was recorded.
        is_in_place = failed.reply.given_up or _asks_the_same(other.request, failed.request)
    elif _was_asked_wrongly(failed) and failed.reply.ending is Ending.WHOLE:
        # It lost no race: only a call that follows it can make up for it.
        is_in_place = theirs.start >= ours.end and _asks_the_same(other.request, failed.request)
    elif theirs.end < ours.start:
        is_in_place = False
    else:
        won_a_race = failed.reply.given_up and 0 <= ours.end - theirs.end <= _RACE_SECONDS
        is_in_place = won_a_race or _asks_the_same(other.request, failed.request)
    return is_in_place and _is_answer_like(other, failed)


def _is_answer_like(other: Exchange, failed: Exchange) -> bool:
    call = providers.read_call(other) or providers.read_screening(other)
    if call:
        same_kind = providers.is_chat(other.request) == providers.is_chat(failed.request)
        return same_kind and _model_failure(other, call) is None
    return other.request == failed.request and bool(other.reply.status) and _outage(other) is None


def _asks_the_same(one: Request, other: Request) -> bool:
    """The model, its provider and its options may differ. The words may not."""
    if one == other:
        return True
    if not providers.is_model_call(other):
        return False
    return bool(_words(one) == _words(other))


def _words(request: Request) -> Any:
    prompt = providers.read_prompt(request)
    if prompt and prompt.messages:
        return prompt.system, [(message.role, message.content) for message in prompt.messages]
    if isinstance(request.body, dict):
        return {name: value for name, value in request.body.items() if name != "model"}
    return request


def _expected_entry(exchange: Exchange) -> str:
    path = providers.endpoint(exchange.request.api, urlsplit(exchange.request.url).path)
    return f"{exchange.reply.status} *{path}"


def _host(exchange: Exchange) -> str:
    return urlsplit(exchange.request.url).netloc.rpartition("@")[2]


def _excerpt(exchange: Exchange) -> str:
    reply = exchange.reply
    return clip(dumps(reply.json) if reply.layout else " ".join("".join(reply.text).split())) or "(nothing)"


def lost_model_calls(old: Sequence[Exchange], new: Sequence[Exchange], path: Path) -> str:
    """Why a take must not replace another: an agent that swallows a mistake of its own makes no call at all."""
    kinds = {"model call": providers.is_model_call, "model call that asks for words": providers.is_chat}
    for kind, is_of_the_kind in kinds.items():
        if _has_call(old, is_of_the_kind) and not _has_call(new, is_of_the_kind):
            return (
                f"the agent made no {kind}, and its recording has some. It may have swallowed an error, such as a "
                f"missing key. If it is meant to make none, delete {shown(path)} and record again."
            )
    return ""
