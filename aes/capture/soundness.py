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
from aes.core.exchange import Channel, Ending, Exchange, Kind, Reply, Request
from aes.core.files import shown
from aes.core.problem import Problem, ProblemKind
from aes.core.text import as_text, clip, dumps, without
from aes.core.transcript import ModelCall
from aes.recording.headers import host_of
from aes.recording.lookup import Rules
from aes.recording.take import Take

_RACE_SECONDS = 0.25
"""A call that is given up this soon after another was answered has lost a race to it."""
_ACCESS_DENIED = (401, 403)


class Period(Struct):
    """When a call was under way, on the monotonic clock."""

    start: float
    end: float = math.inf


def unanswered(
    exchanges: Iterable[Exchange], calls: Sequence[Exchange], periods: Mapping[int, Period], rules: Rules
) -> list[tuple[Exchange, Problem]]:
    """Return those of the `exchanges` that ended with no answer, and that none of the trial's `calls` makes up for.

    `periods` has each live call's, by its id.
    """
    found = []
    for exchange in exchanges:
        if exchange.request.kind is not Kind.HTTP or rules.expects_error(exchange):
            continue
        call = providers.read_call(exchange) or providers.read_screening(exchange)
        if not _has_failed(exchange.reply, call):
            continue
        is_expected = call and expects_stop(rules, call.stop_reason, exchange.request.url)
        if not is_expected and not any(_makes_up_for(other, exchange, periods) for other in calls):
            found.append((exchange, _failure(exchange, call)))
    return found


def _has_failed(reply: Reply, call: ModelCall | None) -> bool:
    """Whether a model gave no answer, or another service was down or denied access. aes cannot judge its others."""
    if call is None:
        return reply.ending is Ending.LOST or reply.status in (*_ACCESS_DENIED, 429) or reply.status >= 500
    stopped_reading = reply.ending is Ending.CLOSED and not reply.given_up and call.error == providers.CUT_SHORT
    return bool(call.error) and not stopped_reading


def _makes_up_for(other: Exchange, failed: Exchange, periods: Mapping[int, Period]) -> bool:
    """Whether another call was answered in place of a failed one: a retry, a fallback, or the winner of a race."""
    is_beside_it = other.channel is failed.channel and other.turn == failed.turn
    if other is failed or other.request.kind is not Kind.HTTP or not is_beside_it:
        return False
    ours = periods.get(id(failed))
    theirs = periods.get(id(other))
    if (call := providers.read_call(failed)) and call.error == providers.NOTHING_WRITTEN:
        is_later = ours is None or theirs is None or theirs.end >= ours.start
        is_in_place = is_later and _asks_again(other.request, failed.request)
    elif ours is None or theirs is None:  # A replay has no times. Its order was judged when it was recorded.
        is_in_place = failed.reply.given_up or _asks_the_same(other.request, failed.request)
    elif _was_asked_wrongly(failed.reply) and failed.reply.ending is Ending.WHOLE:
        # It lost no race: only a call that follows it can make up for it.
        is_in_place = theirs.start >= ours.end and _asks_the_same(other.request, failed.request)
    else:
        won_a_race = failed.reply.given_up and 0 <= ours.end - theirs.end <= _RACE_SECONDS
        is_in_place = theirs.end >= ours.start and (won_a_race or _asks_the_same(other.request, failed.request))
    return is_in_place and _is_answer_like(other, failed)


def expects_stop(rules: Rules, reason: str, url: str = "") -> bool:
    """Whether `expected_errors` names a model's stop reason, as `REASON` or `REASON URL`."""
    names = (reason, f"{reason} {url.partition('?')[0]}")
    return any(fnmatch.fnmatchcase(name, entry) for entry in rules.settings.expected_errors for name in names if reason)


def unsound_take(replayed: Sequence[Exchange], take: Take, rules: Rules) -> Iterator[Problem]:
    """Yield a problem for each call with no answer among those that a replay served.

    A take may be older than the rule that refuses it, or than the removal of an entry from `expected_errors`.
    """
    for exchange, problem in unanswered(replayed, replayed, {}, rules):
        if (call := providers.read_call(exchange)) and call.refusal and call.error == providers.NOTHING_WRITTEN:
            continue  # Earlier releases saved a provider's refusal as an answer, and it may be what the case is about.
        is_model_call = providers.is_model_call(exchange.request)
        if is_model_call or not take.predates_children:  # The first release saved other services' errors.
            what = "model call" if is_model_call else "call"
            yield Problem(ProblemKind.UNSOUND_TAKE, f"the recording holds a {what} that was not answered: {problem}")


def _has_call(exchanges: Iterable[Exchange], is_of_the_kind: Callable[[Request], bool]) -> bool:
    """Whether the agent asked such a model, by its calls or by the usage that it reported with an answer."""
    own = [exchange for exchange in exchanges if exchange.channel is Channel.AGENT]
    answers = (exchange.reply.json or {} for exchange in own if exchange.request.kind is Kind.ANSWER)
    return any("usage" in answer for answer in answers) or any(is_of_the_kind(exchange.request) for exchange in own)


def retry_after(headers: dict[str, str]) -> float | None:
    """Return the seconds that a response asks its client to wait."""
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        told = headers["retry-after"]
        return float(told) if told[:1].isdigit() else email.utils.parsedate_to_datetime(told).timestamp() - time.time()
    except (KeyError, ValueError):
        return None


def _failure(exchange: Exchange, call: ModelCall | None) -> Problem:
    """Describe a call that `_has_failed`. `call` is None for a service that is no model."""
    request, reply = exchange.request, exchange.reply
    host = host_of(request)
    excerpt = clip(dumps(reply.json) if reply.layout else " ".join("".join(reply.text).split())) or "(nothing)"
    entry = f"{reply.status} *{providers.endpoint(request.api, urlsplit(request.url).path)}"
    by_agent = is_transient = False
    if call and reply.given_up:
        what = f"the agent gave up waiting for {host}, and no other call answered in its place."
        by_agent = True
    elif reply.ending is Ending.LOST:
        what = f"the connection to {host} failed ({reply.error})."
        is_transient = True
    elif call and call.error == providers.NOTHING_WRITTEN:
        what = f'{host} gave no answer: it stopped with "{call.stop_reason}".'
        entry = call.stop_reason
    elif call and 200 <= reply.status < 300:
        what = f"{host} gave no whole answer: {clip(call.error).rstrip('.')}. It sent: {excerpt}"
        is_transient = call.transient
    else:
        advice = " Check the key." if call and reply.status in _ACCESS_DENIED else ""
        what = f"{host} answered {reply.status}: {excerpt}{advice}"
        is_transient = reply.status in (408, 429) or reply.status >= 500
        by_agent = _was_asked_wrongly(reply)
    return Problem(
        ProblemKind.REJECTED_CALL if by_agent else ProblemKind.UNANSWERED_CALL,
        f'{what} If the agent is meant to handle that, set expected_errors = ["{entry}"].',
        is_transient=is_transient,
        retry_after=retry_after(reply.headers),
    )


def _was_asked_wrongly(reply: Reply) -> bool:
    return 400 <= reply.status < 500 and reply.status not in (*_ACCESS_DENIED, 402, 407, 408, 429)


def _is_answer_like(other: Exchange, failed: Exchange) -> bool:
    if call := providers.read_call(other) or providers.read_screening(other):
        same_kind = providers.is_chat(other.request) == providers.is_chat(failed.request)
        return same_kind and not _has_failed(other.reply, call)
    return other.request == failed.request and bool(other.reply.status) and not _has_failed(other.reply, None)


def _asks_the_same(one: Request, other: Request) -> bool:
    """Whether two requests hold the same prompt. The model, its provider and its options may differ."""
    return one == other or (providers.is_model_call(other) and _words(one) == _words(other))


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
    return without(request.body, "model") if isinstance(request.body, dict) else request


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
