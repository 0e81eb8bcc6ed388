"""Comparing JSON values and counts with what a case expects."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from aes.checks.check import Check, Evidence, all_of, spelled, under
from aes.checks.text import (
    Searchable,
    as_json,
    matches,
    may_hold_thinking,
    normalised,
    parsed,
    strings_in,
    without_thinking,
)
from aes.core import jsonpath
from aes.core.errors import AesError, suggestion
from aes.core.fields import Json, Word, checked_pattern, typed
from aes.core.jsonpath import MISSING
from aes.core.source_file import Document
from aes.core.text import as_text, clip, dumps, map_strings, quote
from aes.core.verdict import Item, Verdict

_OPERATORS = {"$exists": (bool,), "$regex": (str,), "$min": (int, float), "$max": (int, float), "$contains": ()}


def answer_as_json(evidence: Evidence) -> Any:
    """A draft in the model's thoughts is not the answer."""
    output = evidence.turns[-1].output
    has_thoughts = isinstance(output, str) and may_hold_thinking(output) and parsed(output) is MISSING
    return as_json(without_thinking(output) if has_thoughts else output)


def not_json(evidence: Evidence) -> Verdict:
    return Verdict(False, reason=f"expected JSON, found {quote(evidence.output)}", items=[Item("the answer is JSON")])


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


_READ_BY_OTHERS = ("minContains", "maxContains")
_RULES_ON_KEYS = ("required", "dependentRequired", "dependencies", "additionalProperties", "unevaluatedProperties")
_MOST_VIOLATIONS_TOLD = 5


def _usable(path: str) -> str:
    return jsonpath.validate(path)


Paths = Annotated[dict[Annotated[Word, AfterValidator(_usable)], Wanted], Field(min_length=1)]


class JsonPath(Check):
    """Each path in the answer's JSON has the expected value. The score is the share that do.

    A key without `$` is a plain or dotted name, such as `items.0.name`. A key with `$` is a JSONPath (RFC 9535) of
    names, indexes, slices, `*`, `..` and filters. Filters may use comparisons, `=~ 'regex'`, `&&` and `||`.
    Functions, such as `length()`, and backslashes are refused.

    A missing value is not `null`, `true` is not `1`, and `"7"` is not `7`. Where a path has a wildcard or a filter,
    a list is compared with all the matches, in order. Any other value must hold for each match, and there must be
    one.
    """

    json_path: Paths

    def evaluate(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            reason = not_json(evidence).reason
            return under("json_path:", _nothing_at(self.json_path, reason, "the answer is JSON"))
        return under("json_path:", all_of([_at(path, wanted, data) for path, wanted in self.json_path.items()]))


class State(Check):
    """As `json_path`, for what the agent last gave to `aes.Response(state=…)`. It fails if the agent gave none."""

    state: Paths

    def evaluate(self, evidence: Evidence) -> Verdict:
        reported = (turn.state for turn in reversed(evidence.transcript.turns) if turn.state is not None)
        if (state := next(reported, None)) is None:
            found = "found none. The agent reports it with aes.Response(answer, state=…)"
            reason = f"expected a state with {', '.join(self.state)}, {found}"
            return under("state:", _nothing_at(self.state, reason, "the agent reports one"))
        return under("state:", all_of([_at(path, wanted, state) for path, wanted in self.state.items()]))


def _at(path: str, wanted: Any, data: Any) -> Verdict:
    """A path with many values is compared with a list as a whole, and with anything else one by one."""
    found = jsonpath.find(path, data)
    if not isinstance(wanted, list) or jsonpath.names_one_value(path):
        wrong = [each for value in found or [MISSING] for each in differences(wanted, value, path)]
    elif len(found) == 1 and wanted and fits(wanted, found[0]):
        wrong = []
    else:
        wrong = list(differences(wanted, found, path))
    shown = "missing"
    if found:
        shown = quote(found[0] if len(found) == 1 else found)
    reason = wrong[0].reason if wrong else f"found {path} to {described(wanted)}"
    return Verdict(not wrong, reason=reason, evidence=f"{path} is {shown}", items=[Item(each.item) for each in wrong])


def _nothing_at(paths: dict[str, Any], reason: str, lacking: str) -> Verdict:
    """Each path is listed too, so that data which appears but is still wrong is no new failure."""
    wrong = [each for path, wanted in paths.items() for each in differences(wanted, MISSING, path)]
    return Verdict(False, reason=reason, items=[Item(lacking), *(Item(each.item) for each in wrong)])


def _schema(written: Any, info: ValidationInfo) -> Any:
    if not isinstance(name := typed(written), str):
        return name
    settings = (info.context or {}).get("settings")
    try:
        document = Document((settings.root if settings else Path()) / name)
    except AesError as error:
        raise ValueError(f"cannot read the schema {name}: {error}") from None
    if document.problems:
        raise ValueError(f"cannot read the schema {name}: {document.problems[0]}")
    if len(document.values) != 1:
        raise ValueError(f"{name} holds {len(document.values)} schemas. Keep one in it")
    return typed(document.values[0])


def _checkable(schema: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        validator = _validator(schema)
        validator.check_schema(schema)
        _walk(schema, validator.VALIDATORS.keys())
    except SchemaError as error:
        raise ValueError(f"this is not a JSON Schema: at {error.json_path}, {clip(error.message)}") from None
    except Unresolvable as error:
        raise ValueError(f'cannot follow the $ref "{error.ref}". Nothing is fetched: put it under $defs') from None
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:  # The library reads these unchecked.
        raise ValueError(f"this is not a JSON Schema ({error}). Check its $schema, $id, $ref and patterns") from None
    if not (schema.keys() & validator.VALIDATORS.keys()):
        raise ValueError("this schema accepts anything. Add a rule, such as `type: object`")
    return schema


def _walk(schema: dict[str, Any], keywords: Collection[str]) -> None:
    """Follow every reference, and refuse a misspelled keyword, which a validator would pass over."""
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    root = Resource.from_contents(schema, DRAFT202012)
    left = [(root, Registry[Any]().resolver_with_root(root))]
    while left:
        resource, resolver = left.pop()
        for key in resource.contents if isinstance(resource.contents, dict) else ():
            if key == "$ref":
                resolver.lookup(resource.contents[key])
            elif key not in keywords and key not in _READ_BY_OTHERS:
                for close in difflib.get_close_matches(key, keywords, n=1, cutoff=0.85):
                    raise ValueError(f'unknown keyword "{key}". Did you mean "{close}"?')
        left += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]


def _validator(schema: Any) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    kind = validators.validator_for(schema, Draft202012Validator)
    # Without a registry of its own, the validator would fetch a remote $ref.
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


class Violation(NamedTuple):
    reason: str
    rules: list[str]
    """The schema's rules that are broken there, in words that do not depend on the value."""


def violations(schema: Any, value: Any) -> Iterator[Violation]:
    """Where and how a value breaks a JSON Schema."""
    from jsonschema.exceptions import best_match

    for path, number in _not_finite(value, "$"):
        yield Violation(f"at {path}, {number} is not a number that JSON has", [f"{path} is finite"])
    for error in _validator(schema).iter_errors(value):
        closest = best_match([error])
        yield Violation(f"at {closest.json_path}, {clip(closest.message)}", list(_broken_rules(error)))


def _not_finite(value: Any, path: str) -> Iterator[tuple[str, float]]:
    """A validator takes NaN for a number, and finds it within any bounds."""
    if isinstance(value, float) and not math.isfinite(value):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _not_finite(item, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _not_finite(item, f"{path}[{index}]")


def _broken_rules(error: Any) -> Iterator[str]:
    if error.context:  # `anyOf` and its kind: what is wrong by each alternative.
        for inner in error.context:
            yield from _broken_rules(inner)
    elif error.validator in _RULES_ON_KEYS:  # Their message names the keys, and no value.
        yield f"at {error.json_path}, {error.message}"
    else:
        yield f"{error.json_path} has {error.validator} {spelled(error.validator_value)}"


class JsonSchema(Check):
    """The answer's JSON fits this schema, or the one in this JSON or YAML file of the project.

    The draft is 2020-12 unless `$schema` names another. A `format` that the jsonschema package cannot check gives a
    warning. A `$ref` must point inside the schema: nothing is fetched. NaN and infinity fit no schema.
    """

    json_schema: Annotated[dict[str, Any], BeforeValidator(_schema), AfterValidator(_checkable)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            return under("json_schema:", not_json(evidence))
        known = _validator(self.json_schema).format_checker.checkers
        for name in re.findall(r'"format":"([^"]+)"', dumps(self.json_schema)):
            if name not in known:
                evidence.tape.warn(f'the schema\'s format "{name}" is not checked. Try "jsonschema[format-nongpl]".')
        wrong = list(violations(self.json_schema, data))
        if not wrong:
            return Verdict(True, reason="the answer fits the schema")
        found = "; ".join(violation.reason for violation in wrong[:_MOST_VIOLATIONS_TOLD])
        if len(wrong) > _MOST_VIOLATIONS_TOLD:
            found += f"; and {len(wrong) - _MOST_VIOLATIONS_TOLD} more"
        items = [Item(f"json_schema: {rule}") for violation in wrong for rule in violation.rules]
        reason = f"expected JSON that fits the schema, found that {found}"
        return Verdict(False, reason=reason, evidence=found, items=items)


def _expected(value: Any) -> Any:
    if value is None:
        raise ValueError('this is empty. Give the answer, or "" for an empty one')
    return sound(typed(value)) if isinstance(value, dict | list | tuple) else str(as_text(value))


Expected = Annotated[Any, AfterValidator(_expected)]
"""Text, or a mapping or list to compare as JSON."""


class Equals(Check):
    """The answer is this text, outer white space aside. A mapping or a list is compared with the answer as JSON."""

    asks_for_text = True
    equals: Expected
    case_sensitive: bool = True

    @property
    def survives_redaction(self) -> bool:  # type: ignore[override]
        return isinstance(self.equals, str)  # JSON may hold a condition, which a placeholder could meet.

    def evaluate(self, evidence: Evidence) -> Verdict:
        if not isinstance(self.equals, str):
            return under("equals:", self._as_data(evidence))
        wanted = self.equals.strip()
        found = evidence.output.strip()
        if self._normal(wanted) == self._normal(found):
            return Verdict(True, reason=f"the answer is {quote(wanted)}")
        return Verdict(False, reason=f"expected {quote(wanted)}, found {quote(found)}")

    def _as_data(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            return not_json(evidence)
        if wrong := list(differences(self.equals, data, "$")):
            return Verdict(False, reason=wrong[0].reason, items=[Item(each.item) for each in wrong])
        return Verdict(True, reason=f"the answer is {quote(self.equals)}")

    def _normal(self, text: str) -> str:
        return normalised(text, case_sensitive=self.case_sensitive).strip()
