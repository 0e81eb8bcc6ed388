"""Telling the formats apart. Each has a module whose `read` gives drafts of native cases."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from aes.cases.draft import Draft, Origin, Reading
from aes.core.errors import suggestion
from aes.core.fields import listed
from aes.core.imports import own
from aes.core.source_file import Document

DATA_SUFFIXES = (".yaml", ".yml", ".json")
TEXT_FORMATS = {".py": "python:read", ".md": "formats.front_matter:read"}
SCORING_FILES = ("eval.config.yaml", "config.yaml")
SCORING_KEYS = frozenset(("eval", "case_pass_threshold", "grade_pass_threshold", "metric_weights", "skip_mode"))
TASK = "formats.task:read"
_NATIVE = "native:read"
_PERSONAS = "formats.given:read_personas"
_NO_CASES = "shapes:no_cases"
_UNKNOWN = "shapes:unknown"
_CAST = frozenset(("personas", "goals", "criteria"))
_NATIVE_CASE_KEYS = frozenset(("input", "turns", "simulate", "expect"))


def translator(shape: str) -> Callable[..., Iterable[Draft]]:
    """A shape is the name of the function that reads it, whose module is imported only when it is needed."""
    read: Callable[..., Iterable[Draft]] = own(f"aes.cases.{shape}")
    return read


def shape_of(value: Any, path: Path) -> str:
    """The shape of one YAML or JSON document, by its keys."""
    if isinstance(value, list):
        keys = _first_keys(value)
        if "conversation" in keys:
            return "formats.conversations:read"
        return _NATIVE if keys & _NATIVE_CASE_KEYS else _UNKNOWN
    if not isinstance(value, dict):
        return _UNKNOWN
    keys = {key for key in value if not key.startswith("x-")} - {"$schema"}
    if "cases" in keys:
        first = _first_keys(value["cases"])
        has_sentences = "background" in keys or first & {"given", "when", "stages", "then", "grades"}
        return "formats.given:read" if has_sentences and not first & _NATIVE_CASE_KEYS else _NATIVE
    if "task" in keys:
        return TASK
    if "personas" in keys:
        names_files = any(isinstance(entry, str) for entry in listed(value["personas"]))
        return _PERSONAS if keys - {"description"} <= _CAST and not names_files else _NATIVE
    is_cast = keys and keys - {"description"} <= _CAST
    is_agent = {"protocol", "connection"} <= keys
    is_scoring = path.name in SCORING_FILES and keys & SCORING_KEYS
    return _NO_CASES if is_cast or is_agent or is_scoring else _UNKNOWN


def is_suite(document: Document) -> bool:
    """Whether a file holds cases beyond doubt, and so is not something that another suite draws on."""
    return any(
        shape_of(value, document.path) not in (_PERSONAS, _NO_CASES, _UNKNOWN)
        and (isinstance(value, dict) or _first_keys(value) & {"expect", "turns", "examples", "expected_behavior"})
        for value in document.values
    )


def has_personas(content: Any) -> bool:
    if not isinstance(content, Document):
        return False
    return any(shape_of(value, content.path) == _PERSONAS for value in content.values)


def no_cases(value: Any, origin: Origin, reading: Reading) -> Iterable[Draft]:
    """Goals, criteria, agents and scoring settings."""
    return ()


def unknown(value: Any, origin: Origin, reading: Reading) -> Iterable[Draft]:
    for key in value if isinstance(value, dict) else ():
        if (hint := suggestion(key, ["cases", "task", *_CAST])).startswith("Did") and key not in _CAST:
            reading.report(origin.at(key), f'unknown key "{key}". {hint}')
            return ()
    reading.report(
        origin,
        "this is not a suite, and no suite uses it. Start it with `cases:` and a list of cases, "
        "or start its name or its folder's with _ to leave it out.",
    )
    return ()


def _first_keys(entries: Any) -> set[str]:
    return set(entries[0]) if isinstance(entries, list) and entries and isinstance(entries[0], dict) else set()
