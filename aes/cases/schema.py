"""A JSON Schema of case files for editors, made from the forms that check them. `aes validate` has the last word."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from aes.cases.native import UNSIMULATED_KEYS
from aes.cases.scoring import Criterion
from aes.checks.judging import PolicyForm
from aes.checks.registry import CHECKS
from aes.core import fields
from aes.core.case import SET_BY_AES, Case, ResultsByCall
from aes.core.imports import own
from aes.core.text import JsonObject, without

_TEXT: JsonObject = {"type": "string"}
_NOT_A_MAPPING: JsonObject = {"type": ["string", "number", "boolean", "array"]}
_PLACEHOLDER: JsonObject = {"type": "string", "pattern": r"\{\{"}


class _AsWritten(GenerateJsonSchema):
    """Generates the schema of what a user may type, which is wider than the type that a form ends up with."""

    def function_before_schema(self, schema: Any) -> JsonObject:
        inner = self.generate_inner(schema["schema"])
        function = schema["function"]["function"]
        if function is fields.scalar_text:
            return {"type": ["string", "number", "boolean"]}
        if function is fields.listed:
            return {"anyOf": [inner, inner.get("items", {})]}
        if function is fields.typed or not inner or schema["schema"]["type"] == "model-fields":
            return inner
        return {"anyOf": [inner, _NOT_A_MAPPING if "$ref" in inner else {}]}

    def model_schema(self, schema: Any) -> JsonObject:
        described = without(super().model_schema(schema), "description")
        has_short_form = schema["schema"]["type"] == "function-before"
        return {"anyOf": [described, _NOT_A_MAPPING]} if has_short_form else described

    def int_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().int_schema(schema), _PLACEHOLDER]}

    def float_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().float_schema(schema), _PLACEHOLDER]}

    def bool_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}, _PLACEHOLDER]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def case_schema() -> JsonObject:
    """The schema of a native case file. It may accept what `load` refuses, but never the reverse."""
    kinds = [own(reference) for name, reference in CHECKS.items() if name != "grade"]
    forms = [(form, "validation") for form in (Case, ResultsByCall, PolicyForm, Criterion, *kinds)]
    refs, whole = models_json_schema(forms, schema_generator=_AsWritten)  # type: ignore[arg-type]
    defined = whole["$defs"]

    def keys(form: Any) -> JsonObject:
        return dict(defined.pop(refs[form, "validation"]["$ref"].removeprefix("#/$defs/"))["properties"])

    options: dict[str, list[JsonObject]] = {}
    for kind in kinds:
        for key, schema in keys(kind).items():
            schema.pop("default", None)
            if schema not in options.setdefault(key, []):
                options[key].append(schema)
    checks = {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in options.items()}
    expect = _some(_ref("Checks"))
    policies = _some(_ref("Policy"))
    persona = {"anyOf": [_TEXT, _ref("Persona")]}
    goal = {"anyOf": [_TEXT, _ref("Goal")]}
    case = without(keys(Case), *SET_BY_AES) | {
        "expect": expect,
        "policies": policies,
        "examples": {"anyOf": [_TEXT, {"type": "array", "items": {"type": "object"}}]},
        "simulate": {"anyOf": [{"const": "all"}, _mapping({"persona": persona, "goal": goal}, "persona")]},
    }
    by_call = {"if": {"type": "object", "required": ["$cases"]}, "then": _ref("ResultsByCall")}
    case["tool_results"] |= {"additionalProperties": by_call}
    defined.pop("Simulation")
    defined["ScriptedTurn"]["properties"]["expect"] = expect
    defined["Goal"]["properties"] |= {"expect": expect, "each_turn": expect}
    for kind, unsimulated in UNSIMULATED_KEYS.items():
        defined[kind.title()]["properties"] |= {key: {} for key in unsimulated}
    defined |= {
        "Checks": _mapping(checks),
        "Policy": _mapping(keys(PolicyForm) | checks, "id"),
        "Defaults": _mapping(case),
        "Case": _ref("Defaults") | {"required": ["id"]},
    }
    cases = {"type": "array", "items": _ref("Case"), "minItems": 1}
    suite = {
        "$schema": _TEXT,
        "description": _TEXT,
        "agent": _TEXT,
        "defaults": _ref("Defaults"),
        "policies": policies,
        "personas": _some(persona),
        "goals": _some(goal),
        "criteria": _some({"anyOf": [_TEXT, _ref("Criterion")]}),
        "cases": cases,
    }
    return {
        "$schema": _AsWritten.schema_dialect,
        "title": "aes case file",
        "anyOf": [_mapping(suite) | {"patternProperties": {"^x-": {}}}, cases],
        "$defs": defined,
    }


def _ref(name: str) -> JsonObject:
    return {"$ref": f"#/$defs/{name}"}


def _some(item: JsonObject) -> JsonObject:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _mapping(properties: JsonObject, *required: str) -> JsonObject:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
