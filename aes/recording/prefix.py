"""How much of each model call a provider's prompt cache could serve from the call before it."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from aes import providers
from aes.core.exchange import Channel, Exchange, Request
from aes.core.transcript import Turn
from aes.providers.api import UNREADABLE
from aes.providers.cache_key import HISTORY, CachePart, cache_parts
from aes.recording.continuation import Call, calls_among, continuations

_CHARACTERS_IN_A_TOKEN = 4
_HELD_HISTORY = CachePart(HISTORY, "input", "")
_MOST_CALLS_FOR_A_SHARE = 200
"""Sorting calls into conversations may compare each with every other."""


class PrefixBreak(Struct, frozen=True):
    """The first place at which a call differs from the one that it continues."""

    old: CachePart
    new: CachePart | None
    """None where the later call has nothing there."""
    tokens: int
    """About how many are paid for again."""


class Step(Struct, frozen=True):
    """From one model call to the next of its conversation."""

    earlier: Call
    call: Call
    tokens: int
    """About how many the cache should serve."""
    broken: PrefixBreak | None


def steps_among(exchanges: Sequence[Exchange], turns: Sequence[Turn]) -> Iterator[Step]:
    """`turns` are all those so far, from the first."""
    latest: tuple[Call, list[CachePart]] | None = None
    for earlier, call in continuations(calls_among(exchanges, turns)):
        old = latest[1] if latest and latest[0] is earlier else cache_parts(earlier.api, earlier.exchange.request)
        new = cache_parts(call.api, call.exchange.request)
        latest = (call, new)
        tokens = earlier.answer.usage.input_tokens or _length(old) // _CHARACTERS_IN_A_TOKEN
        yield Step(earlier, call, tokens, _first_break(old, new, tokens, sends_history=not call.stored_history))


def reusable_share(exchanges: Sequence[Exchange], turns: Sequence[Turn]) -> float | None:
    """Of the tokens that calls send again, the share that a cache could serve. None where no call continues another."""
    requests = [each.request for each in exchanges if each.channel is Channel.AGENT and each.request.api]
    if len(requests) < 2:
        return None
    if all(itertools.starmap(_only_adds, itertools.pairwise(requests))):
        return 1.0
    try:
        steps = list(steps_among(exchanges, turns)) if len(requests) <= _MOST_CALLS_FOR_A_SHARE else []
    except (*UNREADABLE, RecursionError):
        return None
    total = sum(step.tokens for step in steps)
    return round(1 - sum(step.broken.tokens for step in steps if step.broken) / total, 3) if total else None


def _only_adds(earlier: Request, request: Request) -> bool:
    """The quick test that settles most trials: all is the same, but for more messages."""
    api = providers.DECODERS.get(request.api)
    old = earlier.body
    new = request.body
    if not (
        api and api.cached_fields and earlier.url == request.url and isinstance(old, dict) and isinstance(new, dict)
    ):
        return False
    *head, last = api.cached_fields
    if not isinstance(old.get(last), list) or not isinstance(new.get(last), list):
        return False
    has_same_head = all(old.get(field) == new.get(field) for field in ("model", *head))
    return has_same_head and bool(old[last] == new[last][: min(len(old[last]), len(new[last]) - 1)])


def _length(parts: Sequence[CachePart]) -> int:
    return sum(len(part.text) for part in parts)


def _first_break(old: list[CachePart], new: list[CachePart], tokens: int, *, sends_history: bool) -> PrefixBreak | None:
    """Where the provider holds the history, only what comes before that can change."""
    compared = old
    if not sends_history:
        compared = [*(part for part in old if not part.place.startswith("input")), _HELD_HISTORY]
        new = [*(part for part in new if not part.place.startswith("input")), _HELD_HISTORY]
    for at, was in enumerate(compared):
        now = new[at] if at < len(new) else None
        if now is None or was.text != now.text:
            return PrefixBreak(was, now, round(tokens * _length(old[at:]) / (_length(old) or 1)))
    return None
