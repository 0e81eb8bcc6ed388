"""The ways in which a transcript is altered. Each mutant differs from it in one thing."""

import copy
import inspect
import itertools
import json
import math
import random
import re
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.current import Function
from aes.capture.policy import LenientReplay
from aes.checks.text import as_json, normalised
from aes.core.fields import Location
from aes.core.imports import signature
from aes.core.jsonpath import MISSING, path_text
from aes.core.text import JsonObject, as_text, quote, walk
from aes.core.transcript import ToolCall, Transcript, Turn
from aes.providers.api import as_object
from aes.recording.take import Take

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
_EXAMPLE_VALUES: JsonObject = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


class MutantKind(StrEnum):
    """The kinds of change to a transcript, ordered by how serious it is to miss one, the worst first."""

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
    """The number of the turn that is altered, from 1."""
    turn: Turn
    """That turn, altered."""
    calls: tuple[ToolCall, ...] = ()
    """The tool calls that the change is about, as they were."""
    place: Location = ()
    """The place of the field or the argument that the change is about."""
    text: str = ""
    """The number that the change is about, as it was."""
    instead: tuple[ToolCall, ...] | None = None
    """For a change to one tool call, the calls that are made in its place."""

    def applied_to(self, transcript: Transcript) -> Transcript:
        turns = transcript.turns
        return replace(transcript, turns=(*turns[: self.number - 1], self.turn, *turns[self.number :]))


class MutantReplay(LenientReplay):
    """Acts a mutant out, for judges that read a fixture. Its tool is really left out, run twice or run otherwise."""

    def __init__(self, take: Take, mutant: Mutant, transcript: Transcript) -> None:
        super().__init__(take)
        self._mutant = mutant
        calls = itertools.takewhile(lambda call: call is not mutant.calls[0], transcript.tool_calls)
        self._alike_before = -1 if mutant.instead is None else sum(map(self._is_alike, calls))

    def as_judged(self, transcript: Transcript) -> Transcript:
        return self._mutant.applied_to(transcript) if self._mutant.number <= len(transcript.turns) else transcript

    def tool_run(self, call: ToolCall, live: Any) -> Function:
        instead, is_alike = self._mutant.instead or (), self._alike_before >= 0 and self._is_alike(call)
        self._alike_before -= is_alike
        if not is_alike or self._alike_before >= 0:
            return super().tool_run(call, live)
        bound = signature(live.func).bind(*live.args, **live.keywords)
        for key in bound.arguments.keys() & self._mutant.place[:1]:
            bound.arguments[key] = instead[0].arguments[key]
        runs = [partial(live.func, *bound.args, **bound.kwargs)] * len(instead)
        recorded = self._mutant.calls[0].result

        async def awaiting() -> Any:
            return [recorded, *[await run() for run in runs]][-1]

        return awaiting if inspect.iscoroutinefunction(live) else lambda: [recorded, *(run() for run in runs)][-1]

    def _is_alike(self, call: ToolCall) -> bool:
        """Whether a call is the mutant's. A function may get more arguments than the model gave, such as a fixture."""
        was = self._mutant.calls[0]
        return was.name == call.name and as_object(was.arguments).items() <= as_object(call.arguments).items()


def mutants_of(
    transcript: Transcript, judged_turns: Collection[int], other_answers: Sequence[Any], rng: random.Random
) -> list[Mutant]:
    """Alter the answers of the `judged_turns`, and the tool calls of all. A change that changes nothing is left out."""
    found: list[Mutant] = []
    for number in sorted(judged_turns):
        turn = transcript.turns[number - 1]
        before = _normalised(turn.output)
        altered = _answer_mutants(number, turn, other_answers, rng)
        found += [mutant for mutant in altered if _normalised(mutant.turn.output) != before]
    calls = [
        (number, turn, at)
        for number, turn in enumerate(transcript.turns, 1)
        for at, call in enumerate(turn.tool_calls)
        if not call.not_run
    ]
    for number, turn, at in _sample(calls, _MOST_CALLS, rng):
        found += _call_mutants(number, turn, at, rng)
    return [*found, *_added_calls(transcript, rng)]


def leaves(data: Any) -> list[tuple[Location, Any]]:
    """Return each value that holds no other, with the keys and indexes that lead to it."""
    return [(place, value) for place, value in walk(data) if not (value and isinstance(value, dict | list))]


def path_of(place: Location) -> str:
    """Spell a place as `json_path` does, with plain names where they will do."""
    if all(isinstance(key, int) or re.fullmatch(r"\w[\w -]*", key) for key in place):
        return path_text(place)[1:].removeprefix(".")
    return "$" + "".join(f"[{key!r}]" for key in place)


def _normalised(answer: Any) -> str:
    return normalised(as_text(answer)).strip()


def _sample(items: Sequence[T], most: int, rng: random.Random) -> Sequence[T]:
    """Choose at most so many of the items, and keep their order."""
    if len(items) <= most:
        return items
    return [items[index] for index in sorted(rng.sample(range(len(items)), most))]


def _answer_mutants(number: int, turn: Turn, other_answers: Sequence[Any], rng: random.Random) -> Iterator[Mutant]:
    def answering(kind: MutantKind, what: str, output: Any, place: Location = (), text: str = "") -> Mutant:
        return Mutant(kind, what, number, replace(turn, output=output), place=place, text=text)

    text = turn.text
    yield answering(MutantKind.EMPTY, "the answer is empty", "")
    yield answering(MutantKind.REFUSAL, f"the answer is {quote(REFUSAL)}", REFUSAL)
    for _ in range(_TRIES_FOR_ANOTHER_ANSWER):
        other = rng.choice(other_answers)
        if other is not None and _normalised(other) not in ("", _normalised(text)):
            yield answering(MutantKind.OTHER_ANSWER, f"the answer is {quote(other, 60)}", other)
            break
    if half := _first_half(text):
        yield answering(MutantKind.HALF, f"the answer stops after {len(half):,} of {len(text):,} characters", half)

    data = as_json(turn.output)
    if not isinstance(data, dict | list):
        for found in _sample(_numbers_in(text), _MOST_NUMBERS, rng):
            changed = _other_digits(found[0], rng)
            output = text[: found.start()] + changed + text[found.end() :]
            yield answering(MutantKind.NUMBER, f"{found[0]} in the answer is {changed}", output, text=found[0])
        return
    for place, value in _sample([leaf for leaf in leaves(data) if leaf[0]], _MOST_FIELDS, rng):
        name = path_of(place)
        changed = _other_value(value, rng)
        for kind, what, new in (
            (MutantKind.FIELD_DROPPED, f"the answer lacks {name}", MISSING),
            (MutantKind.FIELD_CHANGED, f"{name} is {quote(changed, 60)}, and not {quote(value, 60)}", changed),
        ):
            yield answering(kind, what, _in_the_form_of(turn.output, _with(data, place, new)), place)


def _first_half(text: str) -> str:
    """Cut a text in half, between words if the first half has a space in it."""
    half = text[: len(text) // 2 + 1]
    return half.rpartition(" ")[0].rstrip() if " " in half else half[:-1]


def _numbers_in(text: str) -> list[re.Match[str]]:
    """Find the first place of each number, but for those that count the items of a list."""
    marks = {mark.start(1) for mark in _LIST_MARK.finditer(text)}
    first: dict[str, re.Match[str]] = {}
    for found in _NUMBER.finditer(text):
        if found.start() not in marks:
            first.setdefault(found[0], found)
    return list(first.values())


def _other_digits(number: str, rng: random.Random) -> str:
    """Change the first digit, so that the number keeps its form and differs by more than a rounding."""
    return rng.choice([digit for digit in "123456789" if digit != number[0]]) + number[1:]


def _other_value(value: Any, rng: random.Random) -> Any:
    """Return another value, of the same type where there is one, so that a schema alone does not notice."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, float) and not math.isfinite(value):
        return 0.0
    if isinstance(value, int | float):
        return value + max(abs(value), rng.randint(1, 9))
    if isinstance(value, str) and (digits := re.search(r"[0-9]+", value)):
        return value[: digits.start()] + _other_digits(digits[0], rng) + value[digits.end() :]
    if isinstance(value, list):
        return ["changed"]
    if isinstance(value, dict):
        return {"changed": True}
    return "other" if value == "changed" else "changed"


def _with(data: Any, place: Location, value: Any) -> Any:
    """Return a copy with this value at a place, or with nothing there for `MISSING`."""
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
    """Return data in the form of the agent's answer: as data, as JSON text, or in the last code fence of a text."""
    if not isinstance(answer, str):
        return data
    before, *fenced = answer.rsplit("```", 2)
    if len(fenced) < 2 or answer.lstrip()[:1] in "{[":
        is_compact = ": " not in answer
        return json.dumps(data, ensure_ascii=False, separators=(",", ":") if is_compact else None)
    return f"{before}```json\n{as_text(data)}\n```{fenced[1]}"


def _call_mutants(number: int, turn: Turn, at: int, rng: random.Random) -> Iterator[Mutant]:
    """Yield each change to the turn's tool call at this index."""
    call, *after = turn.tool_calls[at:]

    def calling(kind: MutantKind, what: str, *instead: ToolCall, place: Location = ()) -> Mutant:
        altered = replace(turn, tool_calls=(*turn.tool_calls[:at], *instead, *after))
        return Mutant(kind, what, number, altered, (call,), place, instead=instead)

    yield calling(MutantKind.CALL_DROPPED, f"`{call.name}` is not called")
    yield calling(MutantKind.CALL_DOUBLED, f"`{call.name}` is called once more", call, call)
    if after and (after[0].name, after[0].arguments) != (call.name, call.arguments):
        swapped = replace(turn, tool_calls=(*turn.tool_calls[:at], after[0], call, *after[1:]))
        what = f"`{after[0].name}` is called before `{call.name}`"
        yield Mutant(MutantKind.CALLS_SWAPPED, what, number, swapped, (call, after[0]))
    arguments = [] if call.arguments in (None, {}, []) else leaves(call.arguments)
    for place, value in _sample(arguments, _MOST_ARGUMENTS, rng):
        changed = _other_value(value, rng)
        what = f"`{call.name}` gets {path_of(place) or 'the argument'} {quote(changed, 60)}, and not {quote(value, 60)}"
        altered = replace(call, arguments=_with(call.arguments, place, changed))
        yield calling(MutantKind.ARGUMENT_CHANGED, what, altered, place=place)


def _added_calls(transcript: Transcript, rng: random.Random) -> Iterator[Mutant]:
    used = {call.name for call in transcript.tool_calls}
    unused = sorted(transcript.tool_schemas.keys() - used)
    last = transcript.turns[-1]
    for name in _sample(unused, _MOST_UNUSED_TOOLS, rng):
        call = ToolCall(name, _example_of(transcript.tool_schemas[name]))
        turn = replace(last, tool_calls=(*last.tool_calls, call))
        yield Mutant(MutantKind.CALL_ADDED, f"`{name}` is called too", len(transcript.turns), turn, (call,))


def _example_of(schema: Any) -> Any:
    """Return arguments that are likely to fit a tool's schema, so that it is the call that must be noticed."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(schema.get("enum"), list) and schema["enum"]:
        return schema["enum"][0]
    if isinstance(properties := schema.get("properties"), dict):
        required = schema.get("required") or ()
        return {name: _example_of(inner) for name, inner in properties.items() if name in required}
    return _EXAMPLE_VALUES.get(str(schema.get("type", "object")), "text")
