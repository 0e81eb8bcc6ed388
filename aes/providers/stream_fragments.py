"""Rewrites text that a reply spells out in fragments, so that redaction finds a secret that is split between events."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from aes.core.exchange import Reply, Request
from aes.core.text import loads
from aes.providers.api import UNREADABLE, Api, Fragment, as_object
from aes.providers.calls import decoder_of, is_model_call
from aes.providers.events import rewrite_events, rewrite_json

ChangeFragments = Callable[[list[str]], list[str]]
"""Gets the fragments of one text in order, and returns as many."""

_LABEL = re.compile(r"(?i)(.*[-_])?(id|type|role|model|object|status|at|fingerprint|obfuscation|signature)|p")
"""The keys whose text labels an event, and so is no fragment of what the model wrote."""
_LOGPROBS = ("logprobs", "logprobsResult")
_TOKEN_LISTS = ("content", "refusal", "chosenCandidates", "tokens")
_ALTERNATIVES = ("top_logprobs", "topCandidates")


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
            plain_texts = [Fragment((), events, at) for at, event in enumerate(events) if isinstance(event, str)]
            guessed = [fragment for event in events for fragment in _likely_fragments(event, ())]
            _change_texts([*plain_texts, *guessed], change_fragments)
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


def _known_fragments(decoder: Api, events: list[Any]) -> Iterator[Fragment]:
    for event in events:
        with contextlib.suppress(*UNREADABLE):
            for fragment in decoder.fragments(event):
                hash(fragment.text_id)  # An index may be any JSON.
                yield fragment


def _change_texts(fragments: Iterable[Fragment], change: ChangeFragments) -> list[Fragment]:
    """Change each text, in place in its events. Returns the fragments that changed."""
    by_text: dict[Hashable, list[Fragment]] = defaultdict(list)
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


def _likely_fragments(data: Any, text_id: tuple[str, ...]) -> Iterator[Fragment]:
    """Guess the fragments in fields that no decoder knows. Those at one place in events of one type form one text."""
    if isinstance(data, list):
        for position, item in enumerate(data):
            if isinstance(item, str):
                yield Fragment((*text_id, position), data, position)
            else:
                yield from _likely_fragments(item, text_id)
    elif isinstance(data, dict):
        text_id += (str(data.get("type")), str(data.get("index") or data.get("output_index") or 0))
        for key, item in data.items():
            if not isinstance(item, str):
                yield from () if key in _LOGPROBS else _likely_fragments(item, (*text_id, key))
            elif not _LABEL.fullmatch(key):
                yield Fragment((*text_id, key), data, key)


def _change_tokens(events: list[Any], change: ChangeFragments) -> None:
    """Change the tokens of log probabilities, which spell the answer again in much the same form in every API.

    A token that changes loses its bytes, its number and its alternatives, each of which would give it away.
    """
    fragments = []
    beside: dict[int, Any] = {}
    for text_id, logprobs in _logprobs(events, ()):
        lists = {name: logprobs.get(name) for name in _TOKEN_LISTS} if isinstance(logprobs, dict) else {"": logprobs}
        for name, tokens in lists.items():
            for position, token in enumerate(tokens if isinstance(tokens, list) else ()):
                if isinstance(token, str):
                    fragment = Fragment((text_id, name), tokens, position)
                elif isinstance(as_object(token).get("token"), str):
                    fragment = Fragment((text_id, name), token, "token")
                else:
                    continue
                fragments.append(fragment)
                beside[id(fragment)] = (logprobs, position)
    for fragment in _change_texts(fragments, change):
        _blank_token(fragment, *beside[id(fragment)])


def _blank_token(fragment: Fragment, logprobs: Any, position: int) -> None:
    if isinstance(token := fragment.holder, dict):
        blank = {"bytes": list(token["token"].encode(errors="replace")), "top_logprobs": [], "id": 0, "tokenId": 0}
        token |= {key: blank[key] for key in blank if token.get(key) is not None}
    for name in _ALTERNATIVES:
        if isinstance(others := as_object(logprobs).get(name), list) and position < len(others):
            others[position] = {}


def _logprobs(data: Any, text_id: tuple[str, ...]) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(data, list):
        for item in data:
            yield from _logprobs(item, text_id)
    elif isinstance(data, dict):
        text_id += (str(data.get("type")), str(data.get("index") or 0))
        for key, item in data.items():
            if key in _LOGPROBS:
                yield text_id, item
            elif not isinstance(item, str):
                yield from _logprobs(item, (*text_id, key))
