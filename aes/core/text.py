"""Helpers for JSON and text: encoding, digests, walking a value, excerpts for messages and safe printing."""

import bisect
import functools
import hashlib
import itertools
import json
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, AnyStr

import msgspec
from pydantic_core import to_jsonable_python

JsonObject = dict[str, Any]
Variables = Mapping[str, str]
"""Environment variables, by name."""
THOUGHT_TAGS = "think|thinking|thought|reasoning"
"""For a pattern: the tags between which models leave their thoughts in an answer."""


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> list[tuple[msgspec.structs.FieldInfo, Any]]:
    return [
        (field, field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory())
        for field in msgspec.structs.fields(kind)
    ]


def fields_of(value: msgspec.Struct) -> JsonObject:
    """Return the fields that do not hold their default, by their stored names. A default of 0.0 differs from 0."""
    fields = {}
    for field, default in _defaults(type(value)):
        held = getattr(value, field.name)
        is_default = held is default or (type(held) is type(default) and held == default)
        if not is_default:
            fields[field.encode_name] = held
    return fields


def _as_json(value: Any) -> Any:
    return fields_of(value) if isinstance(value, msgspec.Struct) else jsonable(value)


_STANDARD = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_as_json)
_QUICK = msgspec.json.Encoder()


def dumps(value: Any) -> str:
    """Compact JSON, as the standard library spells it. Stored digests are taken of it, so it must never change."""
    return _STANDARD.encode(value)


def quick_dumps(value: Any) -> str:
    """Compact JSON, made faster than by `dumps`. Its spelling may change with msgspec, so take no digest of it."""
    try:
        return _QUICK.encode(value).decode()
    except (TypeError, ValueError):  # A type that msgspec lacks, or half a surrogate pair.
        return dumps(value).encode("utf-8", "backslashreplace").decode()


def loads(text: str | bytes) -> Any:
    """Parse JSON quickly. What msgspec refuses goes to the standard parser, which accepts more and names the line."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, TypeError):
        return json.loads(text)


def unique_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    """An `object_pairs_hook` for `json.loads` that raises `ValueError` for a repeated key."""
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _json_fallback(value: Any) -> Any:
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else str(value)


def jsonable(value: Any) -> Any:
    """A user's value as plain JSON data; what has no JSON form becomes its text."""
    if value is None or type(value) is str:
        return value
    return to_jsonable_python(value, fallback=_json_fallback, bytes_mode="base64", inf_nan_mode="strings")


def as_text(value: Any) -> str:
    """Text as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def digest(text: str, length: int = 12) -> str:
    """The first hex digits of the text's SHA-256."""
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]


def numbered(names: Iterable[Any], taken: Iterable[str] = ()) -> Iterator[Any]:
    """Yield each name, with ` (#2)`, ` (#3)` and so on after one that came before or is in `taken`."""
    used = set(taken)
    repeats: Counter[Any] = Counter()
    for name in names:
        unique = name
        while unique in used:
            repeats[name] += 1
            unique = f"{name} (#{repeats[name] + 1})"
        used.add(unique)
        yield unique


def without(data: JsonObject, *keys: str) -> JsonObject:
    """Return a shallow copy that lacks these keys."""
    return {key: value for key, value in data.items() if key not in keys}


def walk(value: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield a JSON value and every value inside it, in order, each after the keys and indexes that lead to it."""
    yield place, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*place, key))


LONG_LIST = 8
"""A list with so many items may be a conversation, which is told from others by those first ones."""
Memo = dict[int, tuple[Any, Any]]
"""By a value's id: the value, held so that the id stays its own, and what it became."""


def map_strings(value: Any, change: Callable[[Any], Any], memo: Memo | None = None, also: tuple[type, ...] = ()) -> Any:
    """A copy of a JSON value with `change` applied to every key and string, and to values of the types in `also`.

    A part that `memo` has met is not looked into again, so it must not have been changed since.
    """
    if memo and id(value) in memo:
        return memo[id(value)][1]
    changed = value
    if isinstance(value, dict):
        keys = list(map(change, value))
        items = [map_strings(item, change, memo, also) for item in value.values()]
        changed = dict(zip(keys, items, strict=True))
        if len(changed) < len(keys):  # Keys that became equal are numbered, so that no value is lost.
            changed = dict(zip(numbered(keys), items, strict=True))
    elif isinstance(value, list | tuple):
        changed = map_items(value, functools.partial(map_strings, change=change, memo=memo, also=also), memo)
    elif isinstance(value, str) or type(value) in also:
        changed = change(value)
    if memo is not None:
        memo[id(value)] = (value, changed)
    return changed


def map_items(items: Sequence[Any], change: Callable[[Any], Any], memo: Memo | None) -> list[Any]:
    """Return the items with `change` applied to each, reusing earlier results for a list that has only grown.

    `memo` keeps the last long list of each conversation. The objects that both lists start with are not changed again.
    """
    if memo is None or len(items) < LONG_LIST:
        return list(map(change, items))
    key = -sum(map(id, items[:LONG_LIST]))  # Negative, so that it is no value's id.
    last, changed = memo.get(key, ([], []))
    kept = next(other_objects(last, items), min(len(last), len(items)))
    result = [*changed[:kept], *map(change, items[kept:])]
    memo[key] = items, result
    return result


def other_objects(old: Sequence[Any], new: Sequence[Any]) -> Iterator[int]:
    """Return the indexes at which two lists have different objects, by identity. The comparison runs in C."""
    return itertools.compress(itertools.count(), map(operator.is_not, old, new))


_INSIDE_A_WORD = re.compile("[!#-~]{2}")
"""Two visible ASCII characters, neither of them a double quote."""


def clip(text: str, most: int = 200) -> str:
    """Shorten a text to about `most` characters, never inside a word: half a secret would escape redaction."""
    if len(text) <= most:
        return text
    end = most
    while end and _INSIDE_A_WORD.fullmatch(text[end - 1 : end + 1]):
        end -= 1
    return f"{text[:end].rstrip()}… ({len(text):,} characters)"


def quote(value: Any, most: int = 200) -> str:
    """Return a value as shortened JSON on one line, for a message."""
    if isinstance(value, str):
        return dumps(clip(value, most))
    return clip(as_text(value), most)


def common_start(a: str, b: str) -> int:
    """How many characters two texts share before they differ."""
    return bisect.bisect(range(min(len(a), len(b))), False, key=lambda at: a[: at + 1] != b[: at + 1])


_MOST_PAIRS_OF_LINES = 5 * 10**8
"""To keep the most lines takes a bit of memory for each pair. Longer texts are aligned by the fewest edits."""


def aligned(old: list[AnyStr], new: list[AnyStr]) -> list[tuple[list[AnyStr], list[AnyStr]]]:
    """Cut two lists of lines into stretches, each beside the one that it became. Those that stayed are among them."""
    from rapidfuzz.distance import Indel, Levenshtein  # difflib takes minutes over thousands of changes.

    method: Any = Indel if len(old) * len(new) <= _MOST_PAIRS_OF_LINES else Levenshtein
    cuts: list[tuple[int, int]] = [(0, 0)]
    # Blank lines are made to differ, or they would be kept in place of a line with words.
    keys = ([line if line.strip() else blank for line in lines] for lines, blank in ((old, -2), (new, -3)))
    for same in method.opcodes(*keys).as_matching_blocks():
        cuts += [(same.a, same.b), (same.a + same.size, same.b + same.size)]
    return [(old[a:b], new[c:d]) for (a, c), (b, d) in itertools.pairwise([*cuts, (len(old), len(new))])]


def count(number: int, noun: str) -> str:
    """A number with its noun, such as `1 case` or `1,200 cases`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def spell_controls(text: str) -> str:
    """Text with each control character written as its escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def printable(text: str) -> str:
    """Return text that is safe to print: control characters and a CI runner's commands are escaped."""
    return without_ci_commands(spell_controls(text))


_SIGNS_OF_CI = ("CI", "GITHUB_ACTIONS", "GITHUB_RUN_ID", "TF_BUILD")
"""Any one is enough: a step may clear `GITHUB_ACTIONS` to have no annotations."""


def without_ci_commands(text: str) -> str:
    """Escape what a CI runner would take for a command on standard output. Outside CI the text stays as it is."""
    may_have_command = "::" in text or "##[" in text
    if not may_have_command or not any(map(os.environ.get, _SIGNS_OF_CI)):
        return text
    # GitHub Actions obeys a line that starts with `::`, and `##[` anywhere.
    return re.sub(r"(?m)^([^\S\n]*:):", r"\1\\:", text).replace("##[", "##\\[")
