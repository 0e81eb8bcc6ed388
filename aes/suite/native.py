"""aes's own case files. Other tools' formats are translated into this shape."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from aes.data.case import Case
from aes.data.fields import Location, Mistake, mistakes
from aes.document import Document
from aes.errors import Problem, suggestion
from aes.judge.plan import Planner
from aes.judge.registry import CHECKS

SUITE_KEYS = ("agent", "defaults", "policies", "cases", "description", "$schema")
_SET_BY_AES = ("suite", "file", "line")


def read_suite(document: Document, name: str, planner: Planner, problems: list[Problem]) -> Iterator[Case]:
    problems += document.problems
    for number, suite in enumerate(document.values):
        found: list[Mistake] = []
        yield from _cases(suite, {"suite": name, "file": document.file}, planner, found)
        problems += [document.problem(place, message, number) for place, message in found]


def _cases(suite: Any, origin: dict[str, Any], planner: Planner, found: list[Mistake]) -> Iterator[Case]:
    at: Location = ("cases",)
    if isinstance(suite, list):
        suite, at = {"cases": suite}, ()
    if not isinstance(suite, dict):
        found.append(((), "this is not a suite. Start the file with `cases:` and a list of cases."))
        return
    for key in suite:
        if key not in SUITE_KEYS and not key.startswith("x-"):
            hint = "Put it under `defaults` or in a case." if key in Case.model_fields else suggestion(key, SUITE_KEYS)
            found.append(((key,), f'unknown key "{key}". {hint}'))
    defaults = suite.get("defaults") or {}
    if not isinstance(defaults, dict):
        found.append((("defaults",), '"defaults" holds keys of a case, such as `timeout: 60`.'))
        defaults = {}
    if "agent" in suite:
        defaults = {"agent": suite["agent"]} | defaults
    policies = suite.get("policies") or []
    policies = policies if isinstance(policies, list) else [policies]
    found += planner.policies(policies)[1]
    entries = suite.get("cases")
    if not isinstance(entries, list) or not entries:
        found.append((("cases",), '"cases" must be a list of one or more cases, each starting with `- id:`.'))
        return
    for index, entry in enumerate(entries):
        entries[index] = None  # A large file's raw data goes as its cases are built.
        place = (*at, index)
        if not isinstance(entry, dict):
            found.append((place, "a case has keys such as `id`, `input` and `expect`."))
            continue
        wrong: list[Mistake] = [((key,), f'unknown key "{key}". Remove it.') for key in _SET_BY_AES if key in entry]
        written = _with_defaults(entry, defaults, policies) | origin | {"line": getattr(entry, "line", None)}
        if case := _case(written, planner, wrong):
            yield case
        for inner, message in wrong:
            if not inner or inner[0] in entry or inner[0] not in (*defaults, "policies"):
                found.append(((*place, *inner), message))
            elif inner[0] != "policies":
                found.append((("defaults", *inner), message))


def _with_defaults(entry: dict[str, Any], defaults: dict[str, Any], policies: list[Any]) -> dict[str, Any]:
    """Tags, checks and policies add to the suite's. Anything else replaces the default."""
    written = defaults | entry
    for key in ("tags", "expect", "policies"):
        if key in defaults and key in entry:
            written[key] = _listed(entry[key]) + _listed(defaults[key])
    if policies:
        written["policies"] = policies + _listed(written["policies"]) if "policies" in written else policies
    return written


def _case(written: dict[str, Any], planner: Planner, wrong: list[Mistake]) -> Case | None:
    try:
        case = Case.model_validate(written)
    except ValidationError as error:
        for place, message in mistakes(error, Case):
            if place and place[-1] in CHECKS and message.startswith("unknown key"):
                message = f'"{place[-1]}" is a check. Indent it under `expect`.'
            wrong.append((place, message))
        planner.checks(written.get("expect"), ("expect",), wrong)
        return None
    wrong += planner.plan(case).mistakes
    return case


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
