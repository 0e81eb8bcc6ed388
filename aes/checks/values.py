"""Comparing JSON values and counts with what a case expects."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from aes.checks.check import Evidence
from aes.checks.items import spelled
from aes.checks.normal import Searchable, matches, may_hold_thinking, normalised, without_thinking
from aes.core.errors import suggestion
from aes.core.exchange import Kind
from aes.core.fields import Form, Json, checked_pattern
from aes.core.jsonpath import MISSING
from aes.core.text import as_text, map_strings, quote
from aes.core.verdict import Item, Verdict

_FENCE = re.compile(
    r"```([\w+-]*)[ \t]*\r?\n((?:(?!^```\w).)*?)```[ \t\r]*$|```(?:json)?(.*?)```", re.DOTALL | re.MULTILINE | re.I
)
_OPERATORS = {"$exists": (bool,), "$regex": (str,), "$min": (int, float), "$max": (int, float), "$contains": ()}


def parsed(text: str) -> Any:
    """The JSON that a text is, or `MISSING`."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text.lstrip("\ufeff"), parse_constant=refuse)
    except (ValueError, RecursionError):
        return MISSING


def answer_as_json(evidence: Evidence) -> Any:
    """A draft in the model's thoughts is not the answer."""
    output = evidence.turns[-1].output
    has_thoughts = isinstance(output, str) and may_hold_thinking(output) and parsed(output) is MISSING
    return as_json(without_thinking(output) if has_thoughts else output)


def as_json(output: Any) -> Any:
    """An answer as data: all of it, or else its last code fence that holds JSON. `MISSING` if neither."""
    if not isinstance(output, str):
        return output
    if (whole := parsed(output)) is not MISSING:
        return whole
    for language, lines, inline in reversed(_FENCE.findall(output)):
        # A broken block that says it is JSON is the answer, however sound an earlier draft was.
        if (value := parsed(lines or inline)) is not MISSING or language.lower() == "json":
            return value
    return MISSING


def not_json(evidence: Evidence) -> Verdict:
    return Verdict(False, reason=f"expected JSON, found {quote(evidence.output)}", items=[Item("the answer is JSON")])


def strings_in(value: Any) -> list[str]:
    """Each text in a JSON value, keys included, free of the escapes that JSON would give it."""
    if isinstance(value, dict | list | tuple):
        return [text for item in (value.items() if isinstance(value, dict) else value) for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def is_condition(wanted: Any) -> bool:
    return isinstance(wanted, dict) and any(key in _OPERATORS for key in wanted)


def sound(wanted: Any) -> Any:
    """The value, once each condition in it is known to be well written."""
    names = [key for key in wanted if key.startswith("$")] if isinstance(wanted, dict) else []
    if any(difflib.get_close_matches(name, _OPERATORS, cutoff=0.8) for name in names):
        for key, operand in wanted.items():
            if key not in _OPERATORS:
                raise ValueError(f'unknown condition "{key}". {suggestion(key, _OPERATORS)}')
            if (_OPERATORS[key] and type(operand) not in _OPERATORS[key]) or operand == "":
                needs = {"$exists": "true or false", "$min": "a number", "$max": "a number"}.get(key, "text")
                raise ValueError(f"{key} needs {needs}, found {quote(operand)}")
        checked_pattern(wanted.get("$regex", ""))
    if isinstance(wanted, dict | list):
        for item in wanted.values() if isinstance(wanted, dict) else wanted:
            sound(item)
    return wanted


Wanted = Annotated[Json, AfterValidator(sound)]
"""A JSON value, any part of which may be a condition such as `{$min: 1}`."""


class Mismatch(NamedTuple):
    """One place where a JSON value is not as wanted. Either side may be `MISSING`."""

    path: str
    wanted: Any
    found: Any
    unmet: Any
    """The part of `wanted` that does not hold: one operator of a condition, and otherwise all of it."""

    @property
    def reason(self) -> str:
        found = "it missing" if self.found is MISSING else quote(self.found)
        return f"expected {_expectation(self.path, self.wanted, quote)}, found {found}"

    @property
    def item(self) -> str:
        """What is wanted there, in words that do not depend on what was found."""
        return _expectation(self.path, self.unmet, spelled)

    def type_doubt(self) -> str:
        """Say why the found value may be the wanted one in another type, as `"7"` is 7. Otherwise return ""."""
        path, wanted, found, _ = self
        if found is MISSING or found is None:
            return ""
        said = f"cannot compare {path}, which is {quote(found)}, with {quote(wanted)}"
        if isinstance(found, str) and (data := parsed(found)) is not MISSING and fits(wanted, data):
            return f"{said}: it is text"
        if is_condition(wanted):
            needs_text = "$regex" in wanted or ("$contains" in wanted and not isinstance(found, list))
            fits_as_text = needs_text and any(fits(wanted, text) for text in (as_text(found), *strings_in(found)))
        elif isinstance(wanted, dict):
            return f"{said}. The conditions are {', '.join(_OPERATORS)}"
        else:
            fits_as_text = isinstance(wanted, str) and (isinstance(found, dict) or _spells(wanted, found))
        return f"{said}: it is not text" if fits_as_text else ""


def differences(wanted: Any, found: Any, path: str, *, partial: bool = False) -> Iterator[Mismatch]:
    """Yield each place where a JSON value is not as wanted. With `partial`, mappings may hold more keys.

    Every check that compares JSON uses this walk. `wanted` must have passed `sound`.
    """
    if is_condition(wanted):
        for key, operand in wanted.items():
            if not _holds(key, operand, found):
                yield Mismatch(path, wanted, found, {key: operand})
    elif isinstance(wanted, dict) and isinstance(found, dict):
        for key in wanted if partial else wanted | found:
            inner = f"{path}.{key}" if path else key
            yield from differences(wanted.get(key, MISSING), found.get(key, MISSING), inner, partial=partial)
    elif isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found):
        for at, item in enumerate(wanted):
            yield from differences(item, found[at], f"{path}[{at}]", partial=partial)
    elif not _is_same(wanted, found):
        yield Mismatch(path, wanted, found, wanted)


def fits(wanted: Any, found: Any, *, partial: bool = False) -> bool:
    return not any(differences(wanted, found, "", partial=partial))


def _is_same(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, str) and isinstance(found, str):
        return wanted == found or normalised(wanted) == normalised(found)
    return bool(wanted == found) and isinstance(wanted, bool) == isinstance(found, bool)


def _spells(text: str, value: Any) -> bool:
    """Whether the text is this value's JSON. A `$min` in the text is data, and not a condition."""
    return _is_same(map_strings(parsed(text), normalised), map_strings(value, normalised))


def _expectation(path: str, wanted: Any, spell: Callable[[Any], str]) -> str:
    return f"no {path}" if wanted is MISSING else f"{path} to {described(wanted, spell)}"


def mistyped(wanted: Any, found: Any, path: str) -> str:
    """Say why two values cannot be compared, if only their types keep them from matching. Otherwise return ""."""
    doubts = [mismatch.type_doubt() for mismatch in differences(wanted, found, path, partial=True)]
    return doubts[0] if doubts and all(doubts) else ""


def described(wanted: Any, spell: Callable[[Any], str] = quote) -> str:
    """What is wanted of a value, to follow "expected it to"."""
    if not is_condition(wanted):
        return f"be {spell(wanted)}"
    verbs = {"$regex": "match", "$min": "be at least", "$max": "be at most", "$contains": "contain"}
    parts = []
    for key, operand in wanted.items():
        if key == "$exists":
            parts.append("exist" if operand else "be missing")
        else:
            parts.append(f"{verbs[key]} {spell(operand)}")
    return " and ".join(parts)


def _holds(key: str, operand: Any, found: Any) -> bool:
    if key == "$exists":
        return bool(operand) == (found is not MISSING)
    if key == "$regex":
        return isinstance(found, str) and matches(operand, found)
    if key == "$contains":
        if isinstance(found, str):
            return as_text(operand) in Searchable(found)
        return isinstance(found, list) and any(fits(operand, item, partial=True) for item in found)
    is_number = type(found) is int or (type(found) is float and math.isfinite(found))
    return is_number and bool(found >= operand if key == "$min" else found <= operand)


class Bounds(Form):
    """Limits on a count, both included."""

    min: Annotated[int, Field(ge=0)] = 0
    max: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if not self.min and self.max is None:
            raise ValueError("this can never fail. Give a `max`, or a `min` above 0")
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}). Swap them")
        return self

    def holds(self, number: int) -> bool:
        return self.min <= number and (self.max is None or number <= self.max)

    def __str__(self) -> str:
        return range_of(self.min or None, self.max) if self.min != self.max else f"exactly {self.min:,}"


def range_of(least: float | None, most: float | None) -> str:
    if least is None or most is None:
        return f"at most {most:,.15g}" if least is None else f"at least {least:,.15g}"
    return f"{least:,.15g} to {most:,.15g}"


def agent_did_not_run(evidence: Evidence, lack: str) -> Verdict | None:
    """Unknown, where recorded answers stood in for the agent: what it would have done was not seen."""
    tape = evidence.tape
    if tape.answers_only or any(e.request.kind is Kind.ANSWER and tape.replays(e.channel) for e in tape.exchanges):
        reason = f"only the agent's answers were replayed, so it {lack}. Use `replay: calls`, or run with --live"
        return Verdict(None, reason=reason)
    return None
