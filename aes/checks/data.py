"""Checks on data: an answer that is JSON, and the state that an agent reports.

`differences` is the one walk that compares JSON with what a case wants. The checks on tools and spans use it too.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from aes.checks.check import Check, Evidence, all_of, failed, prefixed, spelled, with_items
from aes.checks.text import (
    as_json,
    has_phrase,
    matches,
    normalised,
    parsed,
    strings_in,
    without_thinking,
)
from aes.core import jsonpath
from aes.core.errors import AesError, suggestion
from aes.core.fields import Json, Word, checked_pattern, typed
from aes.core.jsonpath import MISSING
from aes.core.source_file import SourceFile
from aes.core.text import JsonObject, as_text, clip, map_strings, quote, walk
from aes.core.verdict import Item, Verdict

_OPERATORS = {
    "$exists": ("exist", "true or false", (bool,)),
    "$regex": ("match", "text", (str,)),
    "$min": ("be at least", "a number", (int, float)),
    "$max": ("be at most", "a number", (int, float)),
    "$contains": ("contain", "text", ()),
}
"""For each key of a condition: its verb, what its operand must be, and the types that are that (none for any)."""
_READ_BY_OTHERS = ("minContains", "maxContains")
_RULES_ON_KEYS = ("required", "dependentRequired", "dependencies", "additionalProperties", "unevaluatedProperties")
_FORMATS_OF_ANY_TEXT = ("password", "binary", "path")
_MOST_VIOLATIONS_TOLD = 5


def is_condition(wanted: Any) -> bool:
    return isinstance(wanted, dict) and any(key in _OPERATORS for key in wanted)


def with_valid_conditions(wanted: Any) -> Any:
    """Return a wanted value, or raise `ValueError` if a condition in it is misspelled or has the wrong operand."""
    for _, part in walk(wanted):
        names = [key for key in part if key.startswith("$")] if isinstance(part, dict) else []
        if any(difflib.get_close_matches(name, _OPERATORS, cutoff=0.8) for name in names):
            for key, operand in part.items():
                if key not in _OPERATORS:
                    raise ValueError(f'unknown condition "{key}". {suggestion(key, _OPERATORS)}')
                _, needs, types = _OPERATORS[key]
                if (types and type(operand) not in types) or operand == "":
                    raise ValueError(f"{key} needs {needs}, found {quote(operand)}")
            checked_pattern(part.get("$regex", ""))
    return wanted


def _expected(value: Any) -> Any:
    if value is None:
        raise ValueError('this is empty. Give the answer, or "" for an empty one')
    return with_valid_conditions(typed(value)) if isinstance(value, dict | list | tuple) else str(as_text(value))


Wanted = Annotated[Json, AfterValidator(with_valid_conditions)]
"""A JSON value, any part of which may be a condition such as `{$min: 1}`."""


Expected = Annotated[Any, AfterValidator(_expected)]
"""Text, or a mapping or list to compare as JSON."""
Paths = Annotated[dict[Annotated[Word, AfterValidator(jsonpath.validate)], Wanted], Field(min_length=1)]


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
            may_hold_it = "$contains" in self.unmet and not isinstance(found, list | dict)
            if may_hold_it and has_phrase(as_text(found), as_text(wanted["$contains"])):
                why = "that is only part of a number or a word in it" if isinstance(found, str) else "it is not text"
                return f"{said}: {why}"
            needs_text = "$regex" in wanted or ("$contains" in wanted and not isinstance(found, list))
            fits_as_text = needs_text and any(fits(wanted, text) for text in (as_text(found), *strings_in(found)))
        elif isinstance(wanted, dict):
            return f"{said}. The conditions are {', '.join(_OPERATORS)}"
        else:
            fits_as_text = isinstance(wanted, str) and (isinstance(found, dict) or _spells(wanted, found))
        return f"{said}: it is not text" if fits_as_text else ""


def differences(wanted: Any, found: Any, path: str, *, partial: bool = False) -> Iterator[Mismatch]:
    """Yield each place where a JSON value is not as wanted. With `partial`, mappings may hold more keys.

    Every check that compares JSON uses this walk. `wanted` must have passed `with_valid_conditions`.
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


def why_incomparable(wanted: Any, found: Any, path: str) -> str:
    """Say why two values cannot be compared, if only their types keep them from matching. Otherwise return ""."""
    doubts = [mismatch.type_doubt() for mismatch in differences(wanted, found, path, partial=True)]
    return doubts[0] if doubts and all(doubts) else ""


def _expectation(path: str, wanted: Any, spell: Callable[[Any], str]) -> str:
    """Say what is wanted at a path, in words that follow "expected"."""
    if not is_condition(wanted):
        return f"no {path}" if wanted is MISSING else f"{path} to be {spell(wanted)}"
    parts = {key: f"{_OPERATORS[key][0]} {spell(operand)}" for key, operand in wanted.items()}
    if "$exists" in wanted:
        parts["$exists"] = "exist" if wanted["$exists"] else "be missing"
    return f"{path} to {' and '.join(parts.values())}"


def _holds(key: str, operand: Any, found: Any) -> bool:
    if key == "$exists":
        return bool(operand) == (found is not MISSING)
    if key == "$regex":
        return isinstance(found, str) and matches(operand, found)
    if key == "$contains":
        if isinstance(found, str):
            return has_phrase(found, as_text(operand), whole=True)
        return isinstance(found, list) and any(fits(operand, item, partial=True) for item in found)
    is_number = type(found) is int or (type(found) is float and math.isfinite(found))
    return is_number and bool(found >= operand if key == "$min" else found <= operand)


def answer_as_json(evidence: Evidence, *, strict: bool = True) -> Any:
    """Return the last answer as data, or `MISSING`. A draft in the model's thoughts is not the answer."""
    output = evidence.turns[-1].output
    whole = parsed(output, strict=strict) if isinstance(output, str) else output
    return as_json(without_thinking(output), strict=strict) if whole is MISSING else whole


def _not_json(evidence: Evidence) -> Verdict:
    wanted = "JSON" if answer_as_json(evidence, strict=False) is MISSING else "JSON with one value for each key"
    return failed("the answer is JSON", f"expected {wanted}, found {quote(evidence.output)}")


class Equals(Check):
    """The answer is this text, outer white space aside. A mapping or a list is compared with the answer as JSON."""

    equals: Expected
    case_sensitive: bool = True

    @property
    def survives_redaction(self) -> bool:  # type: ignore[override]
        return isinstance(self.equals, str)  # JSON may hold a condition, which a placeholder could meet.

    def evaluate(self, evidence: Evidence) -> Verdict:
        if not isinstance(self.equals, str):
            return prefixed("equals:", self._as_data(evidence))
        wanted, found = self.equals.strip(), evidence.output.strip()
        if self._normal(wanted) == self._normal(found):
            return Verdict(True, reason=f"the answer is {quote(wanted)}")
        return Verdict(False, reason=f"expected {quote(wanted)}, found {quote(found)}")

    def _as_data(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            return _not_json(evidence)
        if mismatches := list(differences(self.equals, data, "$")):
            return Verdict(False, reason=mismatches[0].reason, items=[Item(each.item) for each in mismatches])
        return Verdict(True, reason=f"the answer is {quote(self.equals)}")

    def _normal(self, text: str) -> str:
        return normalised(text, case_sensitive=self.case_sensitive).strip()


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
        data = answer_as_json(evidence)
        return prefixed("json_path:", _judge_paths(self.json_path, data, lambda: _not_json(evidence)))


class State(Check):
    """As `json_path`, for what the agent last gave to `aes.Response(state=…)`. It fails if the agent gave none."""

    state: Paths

    def reads_the_answer(self) -> bool:
        return False

    def evaluate(self, evidence: Evidence) -> Verdict:
        reported = (turn.state for turn in reversed(evidence.transcript.turns) if turn.state is not None)
        found = "found none. The agent reports it with aes.Response(answer, state=…)"
        if_missing = failed("the agent reports one", f"expected a state with {', '.join(self.state)}, {found}")
        return prefixed("state:", _judge_paths(self.state, next(reported, MISSING), lambda: if_missing))


def _judge_paths(paths: JsonObject, data: Any, if_missing: Callable[[], Verdict]) -> Verdict:
    """Judge each path. With no data each is an item too, so that data which appears but is wrong is no new failure."""
    if data is MISSING:
        mismatches = [each for path, wanted in paths.items() for each in differences(wanted, MISSING, path)]
        return with_items(if_missing(), *(Item(each.item) for each in mismatches))
    return all_of([_judge_path(path, wanted, data) for path, wanted in paths.items()])


def _judge_path(path: str, wanted: Any, data: Any) -> Verdict:
    """Judge one path. Its many values are compared with a list as a whole, and with anything else one by one."""
    found = jsonpath.find(path, data)
    if not isinstance(wanted, list) or jsonpath.names_one_value(path):
        mismatches = [each for value in found or [MISSING] for each in differences(wanted, value, path)]
    else:
        is_the_only_match = len(found) == 1 and wanted and fits(wanted, found[0])
        mismatches = [] if is_the_only_match else list(differences(wanted, found, path))
    shown = quote(found[0] if len(found) == 1 else found)
    reason = mismatches[0].reason if mismatches else f"found {_expectation(path, wanted, quote)}"
    evidence = f"{path} is {shown if found else 'missing'}"
    return Verdict(not mismatches, reason=reason, evidence=evidence, items=[Item(each.item) for each in mismatches])


def _read_schema(written: Any, info: ValidationInfo) -> Any:
    if not isinstance(name := typed(written), str):
        return name
    settings = (info.context or {}).get("settings")
    try:
        source = SourceFile((settings.root if settings else Path()) / name)
    except AesError as error:
        raise ValueError(f"cannot read the schema {name}: {error}") from None
    if source.diagnostics:
        raise ValueError(f"cannot read the schema {name}: {source.diagnostics[0]}")
    if len(source.values) != 1:
        raise ValueError(f"{name} holds {len(source.values)} schemas. Keep one in it")
    return typed(source.values[0])


def _checked_schema(schema: JsonObject) -> JsonObject:
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        validator = _validator(schema)
        validator.check_schema(schema)
        _check_refs_and_keywords(schema, validator.VALIDATORS.keys())
    except SchemaError as error:
        raise ValueError(f"this is not a JSON Schema: at {error.json_path}, {clip(error.message)}") from None
    except Unresolvable as error:
        raise ValueError(f'cannot follow the $ref "{error.ref}". Nothing is fetched: put it under $defs') from None
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:  # The library reads these unchecked.
        raise ValueError(f"this is not a JSON Schema ({error}). Check its $schema, $id, $ref and patterns") from None
    if not (schema.keys() & validator.VALIDATORS.keys()):
        raise ValueError("this schema accepts anything. Add a rule, such as `type: object`")
    return schema


def _check_refs_and_keywords(schema: JsonObject, keywords: Collection[str]) -> None:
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


def _validator(schema: Any, unchecked: set[str] | None = None) -> Any:
    """Return a validator. It adds to `unchecked` each format that it meets on a text and cannot check."""
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from referencing import Registry

    kind = validators.validator_for(schema, Draft202012Validator)

    class Formats(FormatChecker):
        def check(self, instance: object, format: str) -> None:
            is_known = format in kind.FORMAT_CHECKER.checkers or format in _FORMATS_OF_ANY_TEXT
            if unchecked is not None and isinstance(instance, str) and not is_known:
                unchecked.add(format)
            kind.FORMAT_CHECKER.check(instance, format)

    # Without a registry of its own, the validator would fetch a remote $ref.
    return kind(schema, registry=Registry(), format_checker=Formats(()))


def violations(schema: Any, value: Any, unchecked: set[str] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield each way in which a value breaks a JSON Schema: a reason, and the broken rules as items' words.

    A broken schema, or a huge number, raises whatever exception the library meets.
    """
    from jsonschema.exceptions import best_match

    for place, part in walk(value):
        if isinstance(part, float) and not math.isfinite(part):  # A validator finds NaN within any bounds.
            path = jsonpath.path_text(place)
            yield f"at {path}, {part} is not a number that JSON has", [f"{path} is finite"]
    for error in _validator(schema, unchecked).iter_errors(value):
        closest = best_match([error])
        yield f"at {closest.json_path}, {clip(closest.message)}", list(_broken_rules(error))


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

    The draft is 2020-12 unless `$schema` names another. A text whose `format` the jsonschema package cannot check
    is unknown. A `$ref` must point inside the schema: nothing is fetched. NaN and infinity fit no schema.
    """

    json_schema: Annotated[JsonObject, BeforeValidator(_read_schema), AfterValidator(_checked_schema)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            return prefixed("json_schema:", _not_json(evidence))
        unchecked: set[str] = set()
        try:
            mismatches = list(violations(self.json_schema, data, unchecked))
        except Exception as error:
            return Verdict(None, reason=f"the schema cannot be used on this answer: {clip(str(error))}")
        if unchecked and not mismatches:
            remedy = 'Install "jsonschema[format-nongpl]" if it is a standard one, or else use `pattern` in its place'
            return Verdict(None, reason=f"the schema's format {quote(min(unchecked))} cannot be checked. {remedy}")
        if not mismatches:
            return Verdict(True, reason="the answer fits the schema")
        found = "; ".join(reason for reason, _ in mismatches[:_MOST_VIOLATIONS_TOLD])
        if untold := mismatches[_MOST_VIOLATIONS_TOLD:]:
            found += f"; and {len(untold)} more"
        items = [Item(f"json_schema: {rule}") for _, rules in mismatches for rule in rules]
        reason = f"expected JSON that fits the schema, found that {found}"
        return Verdict(False, reason=reason, evidence=found, items=items)
