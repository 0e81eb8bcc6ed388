"""Rewrites text that a reply spells out in fragments, so that redaction finds a secret that is split between events."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from aes.core.exchange import Reply, Request
from aes.core.text import loads
from aes.providers.api import Api, as_object
from aes.providers.calls import decoder_of, is_model_call
from aes.providers.events import rewrite_events, rewrite_json

ChangeFragments = Callable[[list[str]], list[str]]
"""Gets the fragments of one text in order, and returns as many."""

_LABEL = re.compile(r"(?i)(.*[-_])?(id|type|role|model|object|status|at|fingerprint|obfuscation|signature)|p")
"""The keys whose text labels an event, and so is no fragment of what the model wrote."""
_is_label = functools.lru_cache(maxsize=1024)(_LABEL.fullmatch)
_PART_KEYS = ("index", "output_index", "contentBlockIndex", "thought")
"""The keys that say to which block, choice or tool call an object belongs."""
_LOGPROBS = ("logprobs", "logprobsResult")
_TOKEN_LISTS = ("content", "refusal", "chosenCandidates", "tokens")
_ALTERNATIVES = ("top_logprobs", "topCandidates")


_Place = tuple[str, tuple[str, ...], tuple[str, ...]]
"""Where a value is in an event: its dotted path, then the parts on the way that are not a first one, and the types."""
_Value = tuple[_Place, Any, Any]
"""A value's place, the object or list that holds it, and its key there."""


class _Fragment(Struct, frozen=True):
    """The text at `holder[key]`. A client joins all fragments with the same `text_id`."""

    text_id: Hashable
    holder: Any
    key: str | int


def rewrite_reply(
    request: Request, reply: Reply, change_fragments: ChangeFragments, change_value: Callable[[Any], Any]
) -> Reply | None:
    """Change a reply's texts as a client would join them, and keep it readable by that client.

    `change_fragments` gets the fragments of each text that is spelled out over several places: an answer, reasoning,
    a tool's arguments, the tokens of log probabilities. `change_value` then gets each event's JSON, and any text
    that is not JSON. Headers are left alone. None where the body is neither a stream nor a model's JSON.
    """
    decoder = decoder_of(request)

    def change(events: list[Any]) -> list[Any]:
        values = list(_values(events))
        if decoder:
            _change_texts(_known_fragments(decoder, values), change_fragments)
        _change_tokens([(place, holder[key]) for place, holder, key in values if key in _LOGPROBS], change_fragments)
        # Values first: unknown events may be separate rows, and two addresses that are joined would read as one.
        events = [change_value(event) for event in events]
        if len(events) > 1:
            _change_texts(_likely_fragments(events), change_fragments)
        return events

    if streamed := rewrite_events(reply, change, change_value):
        return streamed
    if reply.base64 or not is_model_call(request):
        return None
    try:
        content = reply.json if reply.layout else loads("".join(reply.text))
    except (ValueError, RecursionError):
        return None
    return rewrite_json(reply, content, change)


def _values(holder: Any, place: _Place = ("", (), ())) -> Iterator[_Value]:
    """Yield each text that is no label, and each set of log probabilities, inside JSON."""
    path, parts, types = place
    is_object = isinstance(holder, dict)
    if is_object:
        parts += tuple([f"{path} {holder[key]}" for key in _PART_KEYS if holder.get(key)])
        types += (str(holder.get("type")),)
    for key, item in holder.items() if is_object else enumerate(holder):
        inner = (f"{path}.{key}" if is_object else path, parts, types)
        if key in _LOGPROBS or (isinstance(item, str) and not (is_object and _is_label(key))):
            yield inner, holder, key
        elif isinstance(item, dict | list):
            yield from _values(item, inner)


def _known_fragments(decoder: Api, values: Iterable[_Value]) -> Iterator[_Fragment]:
    patterns = re.compile("|".join(rf"\.({each})" for each in (decoder.streamed_answer, *decoder.streamed_texts)))
    for (path, parts, _), holder, key in values:
        if found := patterns.fullmatch(path):  # The first group is the answer's.
            yield _Fragment((found.lastindex, () if found[1] else parts), holder, key)


def _change_texts(fragments: Iterable[_Fragment], change: ChangeFragments) -> list[_Fragment]:
    """Change each text, in place in its events. Returns the fragments that changed."""
    by_text: dict[Hashable, list[_Fragment]] = defaultdict(list)
    for fragment in fragments:
        by_text[fragment.text_id].append(fragment)
    changed = []
    for group in by_text.values():
        texts = [fragment.holder[fragment.key] for fragment in group]
        for fragment, old, new in zip(group, texts, change(texts), strict=True):
            if new != old:
                fragment.holder[fragment.key] = new
                changed.append(fragment)
    return changed


def _likely_fragments(events: list[Any]) -> Iterator[_Fragment]:
    """Guess the fragments in fields that no decoder knows. Those at one place in events of one type form one text."""
    for place, holder, key in _values(events):
        if isinstance(holder[key], str):
            yield _Fragment((place, None if holder is events else key), holder, key)


def _change_tokens(all_logprobs: list[tuple[_Place, Any]], change: ChangeFragments) -> None:
    """Change the tokens of log probabilities, which spell the answer again in much the same form in every API.

    A token that changes loses its bytes, its number and its alternatives, each of which would give it away.
    """
    fragments = []
    beside: dict[int, Any] = {}
    for place, logprobs in all_logprobs:
        lists = {name: logprobs.get(name) for name in _TOKEN_LISTS} if isinstance(logprobs, dict) else {"": logprobs}
        for name, tokens in lists.items():
            for position, token in enumerate(tokens if isinstance(tokens, list) else ()):
                if isinstance(token, str):
                    fragment = _Fragment((place, name), tokens, position)
                elif isinstance(as_object(token).get("token"), str):
                    fragment = _Fragment((place, name), token, "token")
                else:
                    continue
                fragments.append(fragment)
                beside[id(fragment)] = (logprobs, position)
    for fragment in _change_texts(fragments, change):
        _blank_token(fragment, *beside[id(fragment)])


def _blank_token(fragment: _Fragment, logprobs: Any, position: int) -> None:
    if isinstance(token := fragment.holder, dict):
        blank = {"bytes": list(token["token"].encode(errors="replace")), "top_logprobs": [], "id": 0, "tokenId": 0}
        token |= {key: blank[key] for key in blank if token.get(key) is not None}
    for name in _ALTERNATIVES:
        if isinstance(others := as_object(logprobs).get(name), list) and position < len(others):
            others[position] = {}
