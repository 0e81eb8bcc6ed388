"""Text that a reply spells out in pieces. A model writes a secret a few characters at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from msgspec import Struct

ChangeStrand = Callable[[list[str]], list[str]]
"""Gets the pieces of one text in order, and returns as many."""

_LABEL = re.compile(r"(?i)(.*[-_])?(id|type|role|model|object|status|at|fingerprint|obfuscation|signature)|p")
_LOGPROBS = ("logprobs", "logprobsResult")
_TOKEN_LISTS = ("content", "refusal", "chosenCandidates", "tokens")
_RUNNERS_UP = ("top_logprobs", "topCandidates")


class Piece(Struct, frozen=True):
    """A place in an event. A client joins the texts at all places of one strand."""

    strand: Hashable
    holder: Any
    key: str | int


def pieces_at(strand: Hashable, holder: Any, *keys: str) -> Iterator[Piece]:
    """A piece for each of these keys under which there is text. Each key is a strand of its own."""
    for key in keys if isinstance(holder, dict) else ():
        if isinstance(holder.get(key), str):
            yield Piece((strand, key), holder, key)


def change_strands(pieces: Iterable[Piece], change: ChangeStrand) -> list[Piece]:
    """Alter the events in place. Returns the pieces that changed."""
    strands: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        strands[piece.strand].append(piece)
    changed = []
    for strand in strands.values():
        texts = [piece.holder[piece.key] for piece in strand]
        for piece, old, new in zip(strand, texts, change(texts), strict=True):
            if new != old:
                piece.holder[piece.key] = new
                changed.append(piece)
    return changed


def likely_pieces(events: list[Any]) -> Iterator[Piece]:
    """For fields that no decoder knows: text at the same place in events of one type and index is one strand."""
    for position, event in enumerate(events):
        yield from [Piece((), events, position)] if isinstance(event, str) else _likely_pieces(event, ())


def _likely_pieces(data: Any, strand: tuple[str, ...]) -> Iterator[Piece]:
    if isinstance(data, list):
        for position, item in enumerate(data):
            if isinstance(item, str):
                yield Piece((*strand, position), data, position)
            else:
                yield from _likely_pieces(item, strand)
    elif isinstance(data, dict):
        strand += (str(data.get("type")), str(data.get("index") or data.get("output_index") or 0))
        for key, item in data.items():
            if not isinstance(item, str):
                yield from () if key in _LOGPROBS else _likely_pieces(item, (*strand, key))
            elif not _LABEL.fullmatch(key):
                yield Piece((*strand, key), data, key)


def change_tokens(events: list[Any], change: ChangeStrand) -> None:
    """Log probabilities spell an answer again, token by token, in much the same form in every API.

    A token that changes loses its bytes, its number and its runners-up, each of which would give it away.
    """
    pieces = []
    beside: dict[int, Any] = {}
    for strand, logprobs in _logprobs(events, ()):
        lists = {name: logprobs.get(name) for name in _TOKEN_LISTS} if isinstance(logprobs, dict) else {"": logprobs}
        for name, tokens in lists.items():
            for position, token in enumerate(tokens if isinstance(tokens, list) else ()):
                if isinstance(token, str):
                    piece = Piece((strand, name), tokens, position)
                elif isinstance(token, dict) and isinstance(token.get("token"), str):
                    piece = Piece((strand, name), token, "token")
                else:
                    continue
                pieces.append(piece)
                beside[id(piece)] = (logprobs, position)
    for piece in change_strands(pieces, change):
        _forget_token(piece, *beside[id(piece)])


def _forget_token(piece: Piece, logprobs: Any, position: int) -> None:
    if isinstance(token := piece.holder, dict):
        blank = {"bytes": list(token["token"].encode(errors="replace")), "top_logprobs": [], "id": 0, "tokenId": 0}
        token.update({key: value for key, value in blank.items() if token.get(key) is not None})
    for name in _RUNNERS_UP if isinstance(logprobs, dict) else ():
        if isinstance(others := logprobs.get(name), list) and position < len(others):
            others[position] = {}


def _logprobs(data: Any, strand: tuple[str, ...]) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(data, list):
        for item in data:
            yield from _logprobs(item, strand)
    elif isinstance(data, dict):
        strand += (str(data.get("type")), str(data.get("index") or 0))
        for key, item in data.items():
            if key in _LOGPROBS:
                yield strand, item
            elif not isinstance(item, str):
                yield from _logprobs(item, (*strand, key))
