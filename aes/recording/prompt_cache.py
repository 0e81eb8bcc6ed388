"""How much of each model call a provider's prompt cache could serve from the call that it continues.

A call's prefix cannot show which call that is, as the prefix is what may be broken. A call continues another of the
same role if it holds that one's answer or last message, or if the other left the conversation open and nothing else
took it up. The calls of sub-agents, and side calls, continue none of the agent's.
"""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from aes import providers
from aes.core.exchange import Channel, Exchange
from aes.core.text import as_text
from aes.core.transcript import Message, ModelCall, Turn
from aes.providers.api import UNREADABLE, Prompt
from aes.providers.cache_key import HISTORY, CachePart, cache_parts, stored_history

Parts = list[CachePart]

_WORD = re.compile(r"[^\s\"',.;:()]+")
_SHARED_WORDS = 0.6
"""Two system prompts with this share of their words in common are versions of one."""
_CHARACTERS_IN_A_TOKEN = 4
_HELD_HISTORY = CachePart(HISTORY, "input", "")


class Call:
    """A model call that was answered, and whose request aes can read."""

    def __init__(self, number: int, exchange: Exchange, prompt: Prompt, answer: ModelCall, turn: Turn) -> None:
        self.number = number
        self.exchange = exchange
        self.turn = exchange.turn
        self.prompt = prompt
        self.messages = prompt.messages
        self.answer = answer
        self.answer_text = answer.text.strip()
        self.api = providers.DECODERS[providers.api_name(exchange.request)]
        self.stored_history = stored_history(self.api, exchange.request)
        self.said = as_text(turn.input)
        """What the user said in its turn."""
        self.answers_the_user = bool(self.answer_text) and self.answer_text in turn.text

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of its system prompt, but for those with digits: times, dates and ids."""
        return frozenset(word for word in _WORD.findall(as_text(self.prompt.system)) if not re.search(r"\d", word))


class PrefixBreak(Struct, frozen=True):
    """The first place at which a call differs from the one that it continues."""

    old: CachePart
    new: CachePart | None
    """None where the later call has nothing there."""
    tokens: int
    """About how many are paid for again."""


class Step(Struct, frozen=True):
    """A pair of consecutive model calls in one conversation, and where the prompt cache breaks between them."""

    earlier: Call
    call: Call
    tokens: int
    """About how many the cache should serve."""
    broken: PrefixBreak | None


def steps_among(exchanges: Sequence[Exchange], turns: Sequence[Turn]) -> Iterator[Step]:
    """A step for each of the agent's calls that continues another. `turns` are all those so far, from the first."""
    latest: tuple[Call, Parts] | None = None
    for earlier, call in _continuations(_answered_calls(exchanges, turns)):
        old = latest[1] if latest and latest[0] is earlier else cache_parts(earlier.api, earlier.exchange.request)
        new = cache_parts(call.api, call.exchange.request)
        latest = (call, new)
        tokens = earlier.answer.usage.input_tokens or _length(old) // _CHARACTERS_IN_A_TOKEN
        yield Step(earlier, call, tokens, _first_break(old, new, tokens, sends_history=not call.stored_history))


def cached_share(exchanges: Sequence[Exchange], turns: Sequence[Turn]) -> float | None:
    """Of the tokens that calls send again, the share that a cache could serve. None where no call continues another."""
    try:
        steps = list(steps_among(exchanges, turns))
    except (*UNREADABLE, RecursionError):
        return None
    total = sum(step.tokens for step in steps)
    return round(1 - sum(step.broken.tokens for step in steps if step.broken) / total, 3) if total else None


def _length(parts: Parts) -> int:
    return sum(len(part.text) for part in parts)


def _first_break(old: Parts, new: Parts, tokens: int, *, sends_history: bool) -> PrefixBreak | None:
    """The first part that differs. Where the provider holds the history, only what comes before that can change."""
    compared = old
    if not sends_history:
        compared = _with_held_history(old)
        new = _with_held_history(new)
    for at, (was, now) in enumerate(zip(compared, [*new, None], strict=False)):
        if now is None or was.text != now.text:
            return PrefixBreak(was, now, round(tokens * _length(old[at:]) / (_length(old) or 1)))
    return None


def _with_held_history(parts: Parts) -> Parts:
    """The parts with one stand-in for all the messages, which the provider holds."""
    return [*(part for part in parts if not part.place.startswith("input")), _HELD_HISTORY]


# Which earlier call each call continues


def _answered_calls(exchanges: Iterable[Exchange], turns: Sequence[Turn]) -> list[Call]:
    """The agent's chat calls in these turns, which are all that it has had so far."""
    calls = []
    own = (each for each in exchanges if each.channel is Channel.AGENT and each.turn <= len(turns))
    answered = [(exchange, answer) for exchange in own if (answer := providers.read_call(exchange))]
    for number, (exchange, answer) in enumerate(answered, 1):
        was_refused = bool(answer.error) and not (answer.text or answer.tool_calls)
        prompt = providers.read_prompt(exchange.request)
        if prompt and providers.is_chat(exchange.request) and not was_refused:
            calls.append(Call(number, exchange, prompt, answer, turns[exchange.turn - 1]))
    return calls


def _continuations(calls: Sequence[Call]) -> Iterator[tuple[Call, Call]]:
    """Each call that continues a conversation, after the call that it continues."""
    openings: dict[Call, Call] = {}
    """For each call, the first of its conversation."""
    latest: list[Call] = []
    """The last call of each conversation, the newest first."""
    for call in calls:
        earlier = _continued(call, latest, openings)
        openings[call] = openings[earlier] if earlier else call
        latest = [call, *(other for other in latest if other is not earlier)]
        if earlier:
            yield earlier, call


def _continued(call: Call, latest: Sequence[Call], openings: dict[Call, Call]) -> Call | None:
    """The call that this one continues, if any."""
    if call.stored_history:
        named = (other for other in reversed(openings) if _has_id(other, call.stored_history))
        return next((other for other in named if _is_same_role(other, call)), None)
    alike = [other for other in latest if _is_same_role(other, call)]
    carried = [other for other in alike if _carries(call, other)]
    if carried:  # Sub-agents that run side by side may get the same answers.
        return max(carried, key=lambda other: _messages_in_common(other, call))
    was_asked_before = any(other.messages == call.messages and other.turn == call.turn for other in openings)
    if was_asked_before:
        return None
    if left_open := next((other for other in alike if _resumes(call, other, openings[other])), None):
        return left_open
    branch = next((other for other in reversed(openings) if _is_same_role(other, call) and _carries(call, other)), None)
    if branch is None or _holds_answer(call, branch):  # What went on from there before was a side call.
        return branch
    return next((other for other in alike if openings[other] is openings[branch]), branch)


def _has_id(call: Call, stored: str) -> bool:
    return call.stored_history == stored or f'"{stored}"'.encode() in b"".join(call.exchange.reply.chunks())


def _is_same_role(earlier: Call, call: Call) -> bool:
    """Whether one agent made both calls. A hand-over brings another system prompt and other tools."""
    if earlier.api is not call.api:
        return False
    before = earlier.prompt
    now = call.prompt
    is_side_call = not (now.tools or call.answers_the_user)
    if is_side_call and (before.model != now.model or before.tools):
        return False
    if before.system == now.system or earlier.words == call.words:
        return True
    if before.tools.keys() != now.tools.keys():
        return False
    is_similar = len(earlier.words & call.words) >= _SHARED_WORDS * max(len(earlier.words), len(call.words))
    return is_similar or bool(now.tools) or (earlier.answers_the_user and call.answers_the_user)


def _carries(call: Call, earlier: Call) -> bool:
    """Whether a call's messages hold the earlier one's answer, or go on after its last message."""
    before = earlier.messages
    now = call.messages
    if not before or not now:
        return False
    if before[-1] in now[:-1] or _holds_answer(call, earlier):
        return True
    # An agent may keep all its steps in one message.
    grown = as_text(now[-1].content)
    said = earlier.answer_text
    last = as_text(before[-1].content)
    return bool(said) and grown.startswith(last) and said in grown[len(last) :]


def _holds_answer(call: Call, earlier: Call) -> bool:
    return _times_given(earlier, call.messages) > _times_given(earlier, earlier.messages)


def _times_given(call: Call, messages: Sequence[Message]) -> int:
    """How many of the messages are the call's answer."""

    def gives(message: Message) -> bool:
        if call.answer.tool_calls and message.tool_calls:
            sent, asked = message.tool_calls[0], call.answer.tool_calls[0]
            return (sent.name, sent.arguments) == (asked.name, asked.arguments)
        return bool(call.answer_text) and call.answer_text == as_text(message.content).strip()

    return sum(message.role == "assistant" and gives(message) for message in messages)


def _messages_in_common(earlier: Call, call: Call) -> int:
    return sum(map(operator.eq, earlier.messages, call.messages))


def _resumes(call: Call, earlier: Call, opening: Call) -> bool:
    """Whether a call continues an earlier one without repeating any of it, as after a summary of the history."""
    if earlier.turn < call.turn:
        return earlier.answers_the_user and not _starts_afresh(call, opening)
    awaits_results = any(not tool.by_provider for tool in earlier.answer.tool_calls)
    is_with_the_user = any(earlier.said in as_text(message.content) for message in earlier.messages)
    was_under_way = earlier is not opening
    return awaits_results and is_with_the_user and was_under_way


def _starts_afresh(call: Call, opening: Call) -> bool:
    """Whether a call repeats the opening call with only the user's words changed, as an agent with no memory does."""

    def template(each: Call) -> list[str]:
        texts = [each.prompt.system, *(message.content for message in each.messages)]
        return [*map(as_text, texts[:-1]), as_text(texts[-1]).replace(each.said, "")]

    return template(call) == template(opening)
