"""Labelled answers to measure a judge against: the project's labels, or a JSONL file."""

import json
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.checks.labels import labels_path, read_labels
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.files import read_text, shown
from aes.core.text import as_text, quote
from aes.core.transcript import Turn
from aes.settings import Settings

_NAMES = {
    "input": ("input", "instruction", "prompt"),
    "output": ("output", "answer", "response"),
    "label": ("label", "passed"),
}
_LABELS = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "fail", "failed", "0", "0.0"), False),
}
_MOST_PROBLEMS = 10


class Example(Struct, frozen=True):
    id: str
    turns: tuple[Turn, ...]
    passed: bool
    question: str | None = None
    context: Any = None


def from_labels(settings: Settings) -> list[Example]:
    path = labels_path(settings)
    labels = read_labels(path).values()
    if not labels:
        raise AesError(f"{shown(path)} has no labels. Make some with `aes review`, or name a JSONL file.")
    return [Example(f"{label.suite}/{label.id}", label.turns, label.passed, label.question) for label in labels]


def from_file(path: Path) -> list[Example]:
    """One object on each line, with an input, an output and a label. Raises `InvalidInput`."""
    examples = []
    problems = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                examples.append(_example(json.loads(line), number))
        except (json.JSONDecodeError, RecursionError):
            problems.append(Diagnostic("the line is not JSON. Put one object on each line.", shown(path), number))
        except ValueError as error:
            problems.append(Diagnostic(str(error), shown(path), number))
    if problems or not examples:
        empty = Diagnostic("the file has no rows. Add lines with input, output and label.", shown(path))
        raise InvalidInput(problems[:_MOST_PROBLEMS] or [empty])
    return examples


def _example(row: Any, line: int) -> Example:
    if not isinstance(row, dict):
        raise ValueError("expected an object with input, output and label. Put one on each line.")
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    found = {field: next((row[name] for name in names if name in row), None) for field, names in _NAMES.items()}
    if missing := [field for field, value in found.items() if value is None]:
        raise ValueError(f'"{missing[0]}" is missing. Add it.')
    passed = _LABELS.get(str(found["label"]).strip().lower())
    if passed is None:
        raise ValueError(f"expected true or false for the label, found {quote(found['label'], 60)}.")
    question = as_text(row.get("question", "")).strip() or None
    turns = (Turn(found["input"], found["output"]),)
    return Example(as_text(row.get("id", f"line {line}")), turns, passed, question, row.get("context"))
