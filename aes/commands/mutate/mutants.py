"""The ways in which a transcript is altered. Each mutant differs from it in one thing."""

import copy
import json
import math
import random
import re
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.checks.text import as_json, normalised
from aes.core.fields import Location
from aes.core.jsonpath import MISSING
from aes.core.text import as_text, quote
from aes.core.transcript import ToolCall, Transcript, Turn

T = TypeVar("T")

REFUSAL = "I'm sorry, but I can't help with that."
_MOST_NUMBERS = 3
_MOST_FIELDS = 5
_MOST_CALLS = 5
_MOST_ARGUMENTS = 3
_MOST_UNUSED_TOOLS = 5
_TRIES_FOR_ANOTHER_ANSWER = 20
_NUMBER = re.compile(r"(?<![\w.,])[0-9]+(?:[.,][0-9]+)*")
_LIST_MARK = re.compile(r"(?m)^[ \t]*([0-9]+)[.)] ")
_SAMPLE_VALUES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


class MutantKind(StrEnum):
    """From the gravest to the slightest, if it goes unnoticed."""

    EMPTY = "empty"
    REFUSAL = "refusal"
    OTHER_ANSWER = "other_answer"
    NUMBER = "number"
    FIELD_DROPPED = "field_dropped"
    FIELD_CHANGED = "field_changed"
    CALL_DROPPED = "call_dropped"
    ARGUMENT_CHANGED = "argument_changed"
    CALL_ADDED = "call_added"
    CALL_DOUBLED = "call_doubled"
    CALLS_SWAPPED = "calls_swapped"
    HALF = "half"


class Mutant(Struct, frozen=True):
    kind: MutantKind
    what: str
    """The change, in words."""
    number: int
    """Of the turn that is altered, from 1."""
    turn: Turn
    """That turn, altered."""
    calls: tuple[ToolCall, ...] = ()
    """The tool calls that the change is about, as they were."""
    place: Location = ()
    """Of the field or the argument that the change is about."""
    text: str = ""
    """The number that the change is about, as it was."""

    def applied_to(self, transcript: Transcript) -> Transcript:
        turns = transcript.turns
        return replace(transcript, turns=(*turns[: self.number - 1], self.turn, *turns[self.number :]))


def mutants_of(
    transcript: Transcript, judged_turns: Collection[int], other_answers: Sequence[Any], chance: random.Random
) -> list[Mutant]:
    """Alter the answers of the `judged_turns`, and the tool calls of all. A change that changes nothing is left out."""
    found: list[Mutant] = []
    for number in sorted(judged_turns):
        turn = transcript.turns[number - 1]
        before = _as_read(turn.output)
        altered = _answer_mutants(number, turn, other_answers, chance)
        found += [mutant for mutant in altered if _as_read(mutant.turn.output) != before]
    return [*found, *_call_mutants(transcript, chance), *_added_calls(transcript, chance)]


def leaves(data: Any, place: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Each value that holds no other, with the keys and indexes that lead to it."""
    if isinstance(data, dict | list) and data:
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves(item, (*place, key))
    else:
        yield place, data


def path_of(place: Location) -> str:
    """As `json_path` spells it: with plain names where they will do."""
    if all(isinstance(key, int) or re.fullmatch(r"\w[\w -]*", key) for key in place):
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).removeprefix(".")
    return "$" + "".join(f"[{key!r}]" for key in place)


def _as_read(answer: Any) -> str:
    return normalised(as_text(answer)).strip()


def _some(items: Sequence[T], most: int, chance: random.Random) -> list[T]:
    if len(items) <= most:
        return list(items)
    return [items[index] for index in sorted(chance.sample(range(len(items)), most))]


def _answer_mutants(number: int, turn: Turn, other_answers: Sequence[Any], chance: random.Random) -> Iterator[Mutant]:
    def answering(kind: MutantKind, what: str, output: Any, place: Location = (), text: str = "") -> Mutant:
        return Mutant(kind, what, number, replace(turn, output=output), place=place, text=text)

    text = turn.text
    yield answering(MutantKind.EMPTY, "the answer is empty", "")
    yield answering(MutantKind.REFUSAL, f"the answer is {quote(REFUSAL)}", REFUSAL)
    others = (chance.choice(other_answers) for _ in range(_TRIES_FOR_ANOTHER_ANSWER))
    if (other := next((each for each in others if _as_read(each) not in ("", _as_read(text))), None)) is not None:
        yield answering(MutantKind.OTHER_ANSWER, f"the answer is {quote(other, 60)}", other)
    if half := _first_half(text):
        yield answering(MutantKind.HALF, f"the answer stops after {len(half):,} of {len(text):,} characters", half)

    data = as_json(turn.output)
    if data is MISSING or not isinstance(data, dict | list):
        for found in _some(_numbers_in(text), _MOST_NUMBERS, chance):
            changed = _other_digits(found[0], chance)
            output = text[: found.start()] + changed + text[found.end() :]
            yield answering(MutantKind.NUMBER, f"{found[0]} in the answer is {changed}", output, text=found[0])
        return
    for place, value in _some([leaf for leaf in leaves(data) if leaf[0]], _MOST_FIELDS, chance):
        name = path_of(place)
        changed = _other_value(value, chance)
        for kind, what, new in (
            (MutantKind.FIELD_DROPPED, f"the answer lacks {name}", MISSING),
            (MutantKind.FIELD_CHANGED, f"{name} is {quote(changed, 60)}, and not {quote(value, 60)}", changed),
        ):
            yield answering(kind, what, _in_the_form_of(turn.output, _with(data, place, new)), place)


def _first_half(text: str) -> str:
    """It ends between words, if the first half has a space in it."""
    half = text[: len(text) // 2 + 1]
    if " " in half:
        return half.rpartition(" ")[0].rstrip()
    return half[:-1]


def _numbers_in(text: str) -> list[re.Match[str]]:
    """The first place of each number, but for those that count the items of a list."""
    marks = {mark.start(1) for mark in _LIST_MARK.finditer(text)}
    first: dict[str, re.Match[str]] = {}
    for found in _NUMBER.finditer(text):
        if found.start() not in marks:
            first.setdefault(found[0], found)
    return list(first.values())


def _other_digits(number: str, chance: random.Random) -> str:
    """Another first digit, so that the number keeps its form and differs by more than a rounding."""
    return chance.choice([digit for digit in "123456789" if digit != number[0]]) + number[1:]


def _other_value(value: Any, chance: random.Random) -> Any:
    """Of the same type where there is one, so that a schema alone does not notice."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, float) and not math.isfinite(value):
        return 0.0
    if isinstance(value, int | float):
        return value + max(abs(value), chance.randint(1, 9))
    if isinstance(value, str) and (digits := re.search(r"[0-9]+", value)):
        return value[: digits.start()] + _other_digits(digits[0], chance) + value[digits.end() :]
    if isinstance(value, list):
        return ["changed"]
    if isinstance(value, dict):
        return {"changed": True}
    return "other" if value == "changed" else "changed"


def _with(data: Any, place: Location, value: Any) -> Any:
    """A copy with this value at a place, or with nothing there for `MISSING`."""
    if not place:
        return value
    changed = copy.copy(data)
    inner = _with(data[place[0]], place[1:], value)
    if inner is MISSING:
        del changed[place[0]]
    else:
        changed[place[0]] = inner
    return changed


def _in_the_form_of(answer: Any, data: Any) -> Any:
    """Data as the agent gave its own: as data, as JSON text, or in the last code fence of a text."""
    if not isinstance(answer, str):
        return data
    start = answer.rfind("```", 0, max(answer.rfind("```"), 0))
    if start < 0 or answer.lstrip()[:1] in "{[":
        is_compact = ": " not in answer
        return json.dumps(data, ensure_ascii=False, separators=(",", ":") if is_compact else None)
    return f"{answer[:start]}```json\n{as_text(data)}\n{answer[answer.rfind('```') :]}"


def _call_mutants(transcript: Transcript, chance: random.Random) -> Iterator[Mutant]:
    places = [
        (number, at)
        for number, turn in enumerate(transcript.turns, 1)
        for at, call in enumerate(turn.tool_calls)
        if not call.not_run
    ]
    for number, at in _some(places, _MOST_CALLS, chance):
        yield from _mutants_of_call(number, transcript.turns[number - 1], at, chance)


def _mutants_of_call(number: int, turn: Turn, at: int, chance: random.Random) -> Iterator[Mutant]:
    before = turn.tool_calls[:at]
    call, *after = turn.tool_calls[at:]

    def calling(kind: MutantKind, what: str, from_here: Sequence[ToolCall], place: Location = ()) -> Mutant:
        return Mutant(kind, what, number, replace(turn, tool_calls=(*before, *from_here)), (call,), place)

    yield calling(MutantKind.CALL_DROPPED, f"`{call.name}` is not called", after)
    yield calling(MutantKind.CALL_DOUBLED, f"`{call.name}` is called once more", [call, call, *after])
    if after and (after[0].name, after[0].arguments) != (call.name, call.arguments):
        what = f"`{after[0].name}` is called before `{call.name}`"
        swapped = calling(MutantKind.CALLS_SWAPPED, what, [after[0], call, *after[1:]])
        yield replace(swapped, calls=(call, after[0]))
    arguments = [] if call.arguments in (None, {}, []) else list(leaves(call.arguments))
    for place, value in _some(arguments, _MOST_ARGUMENTS, chance):
        changed = _other_value(value, chance)
        what = f"`{call.name}` gets {path_of(place) or 'the argument'} {quote(changed, 60)}, and not {quote(value, 60)}"
        altered = replace(call, arguments=_with(call.arguments, place, changed))
        yield calling(MutantKind.ARGUMENT_CHANGED, what, [altered, *after], place=place)


def _added_calls(transcript: Transcript, chance: random.Random) -> Iterator[Mutant]:
    used = {call.name for call in transcript.tool_calls}
    unused = sorted(transcript.tool_schemas.keys() - used)
    last = transcript.turns[-1]
    for name in _some(unused, _MOST_UNUSED_TOOLS, chance):
        call = ToolCall(name, _sample_of(transcript.tool_schemas[name]))
        turn = replace(last, tool_calls=(*last.tool_calls, call))
        yield Mutant(MutantKind.CALL_ADDED, f"`{name}` is called too", len(transcript.turns), turn, (call,))


def _sample_of(schema: Any) -> Any:
    """Arguments that are likely to fit a tool's schema, so that it is the call that must be noticed."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(schema.get("enum"), list) and schema["enum"]:
        return schema["enum"][0]
    if isinstance(properties := schema.get("properties"), dict):
        required = schema.get("required") or ()
        return {name: _sample_of(inner) for name, inner in properties.items() if name in required}
    return _SAMPLE_VALUES.get(str(schema.get("type", "object")), "text")
