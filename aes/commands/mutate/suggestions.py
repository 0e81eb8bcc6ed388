"""Checks that would notice a mutant, drawn from what the agent really did. `scoring` tries each before it is told."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from aes.checks.text import Searchable, as_json, without_thinking
from aes.commands.mutate.mutants import Mutant, MutantKind, leaves, path_of
from aes.core.fields import Location
from aes.core.transcript import ToolCall, Transcript
from aes.redaction.redactor import HIDDEN

Expect = dict[str, Any]
"""One check, as a case would write it."""

_MOST_TRIED = 8
_LONGEST_VALUE = 80
_PLAIN_KEY = re.compile(r"(?!(null|true|false|yes|no|on|off)$)[a-z_$][\w.]*", re.ASCII | re.IGNORECASE)
_WORD = re.compile(r"[$€£]?\w+(?:[.,'/-]\w+)*%?")


def candidates(mutant: Mutant, transcript: Transcript) -> Iterator[Expect]:
    """Yield checks that might notice a mutant, drawn from what the agent did. The likeliest to be meant come first."""
    tool_checks = ({"tools": rules} for rules in _tool_rules(mutant, transcript)) if mutant.calls else None
    for expect in tool_checks or _answer_checks(mutant, transcript):
        # A case file has no way to say NaN or infinity.
        if all(math.isfinite(value) for _, value in leaves(expect) if isinstance(value, float)):
            yield expect


def as_yaml(expect: Expect) -> str:
    """Write a check on one line, to be pasted under `expect`."""
    return _flow(expect)[1:-1]


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{key if _PLAIN_KEY.fullmatch(key) else _flow(key)}: {_flow(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    text = "".join(map(_escaped, json.dumps(value, ensure_ascii=False)))
    return re.sub("(?<= ) ", r"\\u0020", text)  # A page shows several spaces as one.


def _escaped(character: str) -> str:
    """Escape a character that would be lost in copying, or a backtick, which would end the check in a report."""
    if character.isprintable() and character != "`":
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _answer_checks(mutant: Mutant, transcript: Transcript) -> Iterator[Expect]:
    turn = transcript.turns[mutant.number - 1]
    data = as_json(turn.output)
    if isinstance(data, dict | list):
        fields = [(place, value) for place, value in leaves(data) if place and mutant.place in ((), place)]
        for place, value in fields[:_MOST_TRIED]:
            if len(str(value)) <= _LONGEST_VALUE:
                yield {"json_path": {path_of(place): value}}
            yield {"json_path": {path_of(place): {"$exists": True}}}
    answer = HIDDEN.sub(" ", without_thinking(turn.text, ""))
    altered = Searchable(mutant.turn.text)
    words = _WORD.findall(answer)
    if mutant.text:  # The number may be elsewhere too, or be part of another. With a word beside it, it is not.
        words += [f"{first} {second}" for first, second in itertools.pairwise(words) if mutant.text in first + second]
    words = [word for word in dict.fromkeys(words) if len(word) <= _LONGEST_VALUE]
    lost = (word for word in _facts_first(words, mutant.text) if word not in altered)
    for word in itertools.islice(lost, _MOST_TRIED):
        yield {"contains": word}
    if len(answer) <= _LONGEST_VALUE:
        yield {"equals": turn.output}
    yield {"length": {"min": len(mutant.turn.text.strip()) + 1}}


def _facts_first(words: list[str], number: str) -> list[str]:
    """Put figures first, then names, then long words: another wording of the answer would keep those."""
    if number:
        return [word for word in words if number in word]

    def rank(word: str) -> tuple[bool, bool, int]:
        is_figure = len(word) > 1 and any(map(str.isdigit, word))
        is_name = word[0].isupper() and len(word) > 4 and word != words[0]
        return is_figure, is_name, len(word)

    return sorted(words, key=rank, reverse=True)


def _tool_rules(mutant: Mutant, transcript: Transcript) -> Iterator[dict[str, Any]]:
    call = mutant.calls[0]
    if mutant.kind is MutantKind.CALL_ADDED:
        yield {"forbidden": [call.name]}
    elif mutant.kind is MutantKind.CALLS_SWAPPED:
        yield {"order": [each.name for each in mutant.calls]}
        yield {"order": [_in_full(each) for each in mutant.calls]}
        yield {"order": [each.name for each in transcript.tool_calls]}
    elif mutant.kind is MutantKind.ARGUMENT_CHANGED:
        yield {"required": [{"name": call.name, "arguments": _only_at(mutant.place, call.arguments)}]}
        alike = sum((each.name, each.arguments) == (call.name, call.arguments) for each in transcript.tool_calls)
        yield {"required": [_in_full(call) | {"times": alike}]}
    else:
        yield {"required": [call.name]}
        times = sum(each.name == call.name for each in transcript.tool_calls)
        yield {"required": [{"name": call.name, "times": times}]}


def _in_full(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _only_at(place: Location, arguments: Any) -> Any:
    """Return the arguments without the keys that do not lead to a place."""
    if place and isinstance(arguments, dict):
        return {place[0]: _only_at(place[1:], arguments[place[0]])}
    return arguments
