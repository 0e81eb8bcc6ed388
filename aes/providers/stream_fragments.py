"""Rewrites text that a reply spells out in fragments, so that redaction finds a secret that is split between events."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.exchange import Reply, Request
from aes.core.text import loads
from aes.providers.api import Api, as_object, text_at
from aes.providers.calls import decoder_of, is_model_call
from aes.providers.events import rewrite_events, rewrite_json

ChangeFragments = Callable[[list[str]], list[str]]
"""Gets the fragments of one text in order, and returns as many."""

_LABEL = re.compile(r"(?i)(.*[-_])?(id|type|role|model|object|status|at|fingerprint|obfuscation|signature)|p")
"""The keys whose text labels an event, and so is no fragment of what the model wrote."""
_PART_KEYS = ("index", "output_index", "contentBlockIndex", "thought")
"""The keys that say to which block, choice or tool call an object belongs."""
_LOGPROBS = ("logprobs", "logprobsResult")
_TOKEN_LISTS = ("content", "refusal", "chosenCandidates", "tokens")
_ALTERNATIVES = ("top_logprobs", "topCandidates")


class _Place(Struct, frozen=True):
    """Where a value is in an event. Values at one place in several events may be the fragments of one text."""

    path: str = ""
    """The keys that lead to it, with dots between."""
    parts: tuple[str, ...] = ()
    """The blocks, choices and tool calls on the way, except any that is the first."""
    types: tuple[str, ...] = ()
    """The `type` of each object on the way."""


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
        if decoder:
            _change_texts(_known_fragments(decoder, events), change_fragments)
        _change_tokens(events, change_fragments)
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


def _values(holder: Any, place: _Place) -> Iterator[tuple[_Place, Any, Any]]:
    """Yield the place, the holder and the key of each text and each set of log probabilities inside JSON."""
    is_object = isinstance(holder, dict)
    if is_object:
        part = text_at(holder, *_PART_KEYS)
        parts = (*place.parts, f"{place.path} {part}") if part else place.parts
        place = _Place(place.path, parts, (*place.types, str(holder.get("type"))))
    for key, item in holder.items() if is_object else enumerate(holder):
        inner = replace(place, path=f"{place.path}.{key}".lstrip(".")) if is_object else place
        if isinstance(item, str) or key in _LOGPROBS:
            yield inner, holder, key
        elif isinstance(item, dict | list):
            yield from _values(item, inner)


def _known_fragments(decoder: Api, events: list[Any]) -> Iterator[_Fragment]:
    for place, holder, key in _values(events, _Place()):
        for pattern in filter(None, (decoder.streamed_answer, *decoder.streamed_texts)):
            if re.fullmatch(pattern, place.path):
                yield _Fragment(pattern if pattern == decoder.streamed_answer else (pattern, place.parts), holder, key)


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
    for place, holder, key in _values(events, _Place()):
        if isinstance(holder[key], str) and not _LABEL.fullmatch(str(key)):
            yield _Fragment((place, None if holder is events else key), holder, key)


def _change_tokens(events: list[Any], change: ChangeFragments) -> None:
    """Change the tokens of log probabilities, which spell the answer again in much the same form in every API.

    A token that changes loses its bytes, its number and its alternatives, each of which would give it away.
    """
    fragments = []
    beside: dict[int, Any] = {}
    for place, holder, key in _values(events, _Place()):
        logprobs = holder[key]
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
