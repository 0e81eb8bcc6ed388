"""Whether a trial's calls were answered. One that was not makes the trial an error, whatever the agent did with it.

A model call is answered if a decoder read a whole answer, if the agent closed a stream that it had begun to read,
if `expected_errors` names it or its stop reason, or if another call answered in its place. Nothing else is.
"""

import email.utils
import fnmatch
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from aes import providers
from aes.core.exchange import Channel, Ending, Exchange, Kind, Request
from aes.core.files import shown
from aes.core.problem import Problem, ProblemKind
from aes.core.text import as_text, clip, dumps
from aes.core.transcript import ModelCall
from aes.recording.lookup import Rules
from aes.recording.take import Take

_RACE_SECONDS = 0.25
"""A call that is given up this soon after another was answered has lost a race to it."""
_ACCESS_DENIED = (401, 403)
_NOT_ABOUT_THE_REQUEST = (*_ACCESS_DENIED, 402, 407, 408, 429)


class Period(Struct, frozen=True):
    """When a call was under way, on the monotonic clock."""

    start: float
    end: float = math.inf


class CallTimes(Struct, frozen=True):
    """All the calls of a trial, and when each live one was under way, by its id."""

    calls: Sequence[Exchange]
    periods: Mapping[int, Period]

    def unanswered(self, exchanges: Iterable[Exchange], rules: Rules) -> list[tuple[Exchange, Problem]]:
        """Return those of these calls that ended with no answer, and that no other call makes up for."""
        found = []
        for exchange in exchanges:
            if exchange.request.kind is not Kind.HTTP or rules.expects_error(exchange):
                continue
            call = providers.read_call(exchange) or providers.read_screening(exchange)
            if call and call.error and expects_stop(rules, call.stop_reason, exchange.request.url):
                continue
            problem = _model_failure(exchange, call) if call else _outage(exchange)
            if problem and not any(self._makes_up_for(other, exchange) for other in self.calls):
                found.append((exchange, problem))
        return found

    def _makes_up_for(self, other: Exchange, failed: Exchange) -> bool:
        """Whether another call was answered in place of a failed one: a retry, a fallback, or the winner of a race."""
        is_beside_it = other.channel is failed.channel and other.turn == failed.turn
        if other is failed or other.request.kind is not Kind.HTTP or not is_beside_it:
            return False
        ours = self.periods.get(id(failed))
        theirs = self.periods.get(id(other))
        if (call := providers.read_call(failed)) and call.error == providers.NOTHING_WRITTEN:
            is_later = ours is None or theirs is None or theirs.end >= ours.start
            is_in_place = is_later and _asks_again(other.request, failed.request)
        elif ours is None or theirs is None:  # A replay has no times. Its order was judged when it was recorded.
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


def expects_stop(rules: Rules, reason: str, url: str = "") -> bool:
    """Whether `expected_errors` names a model's stop reason, as `REASON` or `REASON URL`."""
    names = (reason, f"{reason} {url.partition('?')[0]}")
    return any(fnmatch.fnmatchcase(name, entry) for entry in rules.settings.expected_errors for name in names if reason)


def unsound_take(replayed: Sequence[Exchange], take: Take, rules: Rules) -> Iterator[Problem]:
    """Yield a problem for each call with no answer among those that a replay served.

    A take may be older than the rule that refuses it, or than the removal of an entry from `expected_errors`.
    """
    for exchange, problem in CallTimes(replayed, {}).unanswered(replayed, rules):
        if (call := providers.read_call(exchange)) and call.refusal and call.error == providers.NOTHING_WRITTEN:
            continue  # Earlier releases saved a provider's refusal as an answer, and it may be what the case is about.
        is_model_call = providers.is_model_call(exchange.request)
        if is_model_call or not take.predates_children:  # The first release saved other services' errors.
            what = "model call" if is_model_call else "call"
            yield Problem(ProblemKind.UNSOUND_TAKE, f"the recording holds a {what} that was not answered: {problem}")


def _failure(message: str, exchange: Exchange, *, transient: bool, by_agent: bool = False) -> Problem:
    kind = ProblemKind.REJECTED_CALL if by_agent else ProblemKind.UNANSWERED_CALL
    return Problem(kind, message, is_transient=transient, retry_after=retry_after(exchange.reply.headers))


def _has_call(exchanges: Iterable[Exchange], is_of_the_kind: Callable[[Request], bool]) -> bool:
    """Whether the agent asked such a model, by its calls or by the usage that it reported with an answer."""
    for exchange in exchanges:
        if exchange.channel is Channel.AGENT:
            reports_usage = exchange.request.kind is Kind.ANSWER and "usage" in (exchange.reply.json or {})
            if reports_usage or is_of_the_kind(exchange.request):
                return True
    return False


def retry_after(headers: dict[str, str]) -> float | None:
    """Return the seconds that a response asks its client to wait."""
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        told = headers["retry-after"]
        return float(told) if told[:1].isdigit() else email.utils.parsedate_to_datetime(told).timestamp() - time.time()
    except (KeyError, ValueError):
        return None


def _model_failure(exchange: Exchange, call: ModelCall) -> Problem | None:
    reply = exchange.reply
    stopped_reading = reply.ending is Ending.CLOSED and not reply.given_up and call.error == providers.CUT_SHORT
    if not call.error or stopped_reading:
        return None
    host = _host(exchange)
    remedy = _how_to_expect(_expected_entry(exchange))
    if reply.given_up:
        message = f"the agent gave up waiting for {host}, and no other call answered in its place. {remedy}"
        return _failure(message, exchange, transient=False, by_agent=True)
    if reply.ending is Ending.LOST:
        return _failure(f"the connection to {host} failed ({reply.error}). {remedy}", exchange, transient=True)
    if call.error == providers.NOTHING_WRITTEN:
        message = f'{host} gave no answer: it stopped with "{call.stop_reason}".'
        return _failure(f"{message} {_how_to_expect(call.stop_reason)}", exchange, transient=False)
    if 200 <= reply.status < 300:
        message = f"{host} gave no whole answer: {clip(call.error).rstrip('.')}. It sent: {_excerpt(exchange)} {remedy}"
        return _failure(message, exchange, transient=call.transient)
    if reply.status in _ACCESS_DENIED:
        remedy = f"Check the key. {remedy}"
    return _failure(
        f"{host} answered {reply.status}: {_excerpt(exchange)} {remedy}",
        exchange,
        transient=reply.status in (408, 429) or reply.status >= 500,
        by_agent=_was_asked_wrongly(exchange),
    )


def _was_asked_wrongly(exchange: Exchange) -> bool:
    status = exchange.reply.status
    return 400 <= status < 500 and status not in _NOT_ABOUT_THE_REQUEST


def _outage(exchange: Exchange) -> Problem | None:
    """Find that a service which is no model was down or denied access. aes cannot judge its other answers."""
    reply = exchange.reply
    transient = reply.ending is Ending.LOST or reply.status == 429 or reply.status >= 500
    if not transient and reply.status not in _ACCESS_DENIED:
        return None
    what = f"{_host(exchange)} answered {reply.status}: {_excerpt(exchange)}"
    if reply.ending is Ending.LOST:
        what = f"the connection to {_host(exchange)} failed ({reply.error})."
    return _failure(f"{what} {_how_to_expect(_expected_entry(exchange))}", exchange, transient=transient)


def _is_answer_like(other: Exchange, failed: Exchange) -> bool:
    call = providers.read_call(other) or providers.read_screening(other)
    if call:
        same_kind = providers.is_chat(other.request) == providers.is_chat(failed.request)
        return same_kind and _model_failure(other, call) is None
    return other.request == failed.request and bool(other.reply.status) and _outage(other) is None


def _asks_the_same(one: Request, other: Request) -> bool:
    """Whether two requests hold the same prompt. The model, its provider and its options may differ."""
    if one == other:
        return True
    if not providers.is_model_call(other):
        return False
    return bool(_words(one) == _words(other))


def _asks_again(later: Request, first: Request) -> bool:
    """Whether a request holds an earlier one's instructions and last message. It may add to them."""
    now, before = providers.read_prompt(later), providers.read_prompt(first)
    if not (now and before and before.messages):
        return _asks_the_same(later, first)
    question = as_text(before.messages[-1].content)
    return before.system in now.system and any(question in as_text(message.content) for message in now.messages)


def _words(request: Request) -> Any:
    prompt = providers.read_prompt(request)
    if prompt and prompt.messages:
        return prompt.system, [(message.role, message.content) for message in prompt.messages]
    if isinstance(request.body, dict):
        return {name: value for name, value in request.body.items() if name != "model"}
    return request


def _how_to_expect(entry: str) -> str:
    return f'If the agent is meant to handle that, set expected_errors = ["{entry}"].'


def _expected_entry(exchange: Exchange) -> str:
    path = providers.endpoint(exchange.request.api, urlsplit(exchange.request.url).path)
    return f"{exchange.reply.status} *{path}"


def _host(exchange: Exchange) -> str:
    return urlsplit(exchange.request.url).netloc.rpartition("@")[2]


def _excerpt(exchange: Exchange) -> str:
    reply = exchange.reply
    return clip(dumps(reply.json) if reply.layout else " ".join("".join(reply.text).split())) or "(nothing)"


def has_words(exchange: Exchange) -> bool | None:
    """Whether a model's or a remote agent's answer holds anything. None for any other exchange."""
    if exchange.request.kind is Kind.ANSWER:
        output = (exchange.reply.json or {}).get("output")
        return output is not None and bool(as_text(output).strip())
    if providers.is_chat(exchange.request) and (call := providers.read_call(exchange)) and not call.error:
        return bool(call.text.strip() or call.tool_calls or call.refusal or call.unread)
    return None


def _has_words_by_turn(exchanges: Iterable[Exchange]) -> dict[int, bool]:
    """Say for each turn whether the last answer that the agent got holds anything."""
    own = (exchange for exchange in exchanges if exchange.channel is Channel.AGENT)
    return {exchange.turn: found for exchange in own if (found := has_words(exchange)) is not None}


def lost_model_calls(
    old: Sequence[Exchange], new: Sequence[Exchange], path: Path, *, needs_words: bool = True
) -> list[Problem]:
    """Find that a new take lacks the model calls of the old one or, with `needs_words`, its answers."""
    kinds = {"model call": providers.is_model_call, "model call that asks for words": providers.is_chat}
    for kind, is_of_the_kind in kinds.items():
        if _has_call(old, is_of_the_kind) and not _has_call(new, is_of_the_kind):
            message = (
                f"the agent made no {kind}, and its recording has some. It may have swallowed an error, such as a "
                f"missing key. If it is meant to make none, delete {shown(path)} and record again."
            )
            return [Problem(ProblemKind.LOST_MODEL_CALLS, message)]
    empty = [turn for turn, found in _has_words_by_turn(new).items() if needs_words and not found]
    if empty and any(map(_has_words_by_turn(old).get, empty)):
        remedy = f"If that is meant, delete {shown(path)} and record again."
        return [Problem(ProblemKind.LOST_MODEL_CALLS, f"the answer is empty, and the recorded one is not. {remedy}")]
    return []
