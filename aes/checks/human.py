"""People's verdicts: the `human` check, the labels file that stores them, and examples to measure a judge by.

The labels file has one label on each line, and is made to be committed.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct, convert
from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from aes.checks.check import Check, Evidence, Layer, Outcome, Undecided
from aes.checks.model import Dimensions, Prose
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.files import exists, read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import JsonObject, as_text, digest, dumps, fields_of, quote
from aes.core.transcript import ToolCall, Turn
from aes.core.verdict import Status, Verdict
from aes.recording.conflicts import damage_in
from aes.redaction.redactor import Redactor
from aes.settings import Settings

_ANY_QUESTION = "Is the answer acceptable?"


def _as_question(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("false", "no", "off"):
        raise ValueError("write the question for the reviewer, or remove the check")
    return _ANY_QUESTION if word in ("true", "yes", "on") else value


class Human(Check):
    """A person answers yes to this question, or to a general one for `true`. Until then the case is `pending`.

    `aes review` shows `rubric` and `dimensions` with the question.
    """

    layer = Layer.JUDGED
    survives_redaction = True  # The label was given to the redacted text.
    human: Annotated[Prose, BeforeValidator(_as_question)]
    rubric: Prose | None = None
    dimensions: Dimensions = Field(default_factory=list)

    @property
    def question(self) -> str:
        own = None if self.rubric and self.human == _ANY_QUESTION else self.human
        aspects = f"Consider: {'; '.join(self.dimensions)}." if self.dimensions else None
        return " ".join(filter(None, [own, self.rubric, aspects]))

    def evaluate(self, evidence: Evidence) -> Outcome:
        redactor = evidence.tape.redactor
        about = subject(evidence.case.key, self.question, as_labelled(evidence.transcript.turns, redactor))
        label = label_for(about, read_labels(labels_path(evidence.settings)), redactor)
        if label is None:
            return Undecided(Status.PENDING, f"{quote(self.question)} Nobody has judged this answer. Run: aes review")
        said = "The reviewer said yes." if label.passed else "Expected yes, and the reviewer said no."
        return Verdict(label.passed, reason=f"{quote(self.question)} {said} {label.note}".strip())


FORMAT = 1
Subject = tuple[str, str, str, str]
"""What a label is about: a suite, a case, a question, and a digest of the conversation."""


class Label(Struct, frozen=True, kw_only=True):
    suite: str
    id: str
    question: str
    passed: bool
    note: str = ""
    turns: tuple[Turn, ...]
    """The conversation that was judged, redacted. `aes calibrate` shows it to models."""

    @property
    def subject(self) -> Subject:
        return subject((self.suite, self.id), self.question, self.turns)

    def redacted(self, redactor: Redactor) -> "Label":
        return replace(self, note=redactor.text(self.note), turns=as_labelled(self.turns, redactor))


Labels = dict[Subject, Label]


def subject(key: Key, question: str, turns: Sequence[Turn]) -> Subject:
    """Identify what a label is about. Tools' results are left out: they may hold a time or an id that changes."""
    said = [[turn.input, turn.output, [[call.name, call.arguments] for call in turn.digested_calls]] for turn in turns]
    return *key, question, digest(dumps(said), 24)


def as_labelled(turns: Sequence[Turn], redactor: Redactor) -> tuple[Turn, ...]:
    """Return the part of a conversation that a label keeps, redacted."""
    hide = redactor.value

    def call(made: ToolCall) -> ToolCall:
        return ToolCall(hide(made.name), hide(made.arguments), hide(made.result), answered=made.answered)

    return tuple(Turn(hide(t.input), hide(t.output), tool_calls=tuple(map(call, t.digested_calls))) for t in turns)


def label_for(about: Subject, labels: Labels, redactor: Redactor) -> Label | None:
    """Find the label for a subject, even one given before a value was hidden. `redactor` made the subject."""
    if about in labels:
        return labels[about]
    redacted = (label.redacted(redactor) for other, label in labels.items() if other[:3] == about[:3])
    return _by_subject(redacted).get(about)


def labels_path(settings: Settings) -> Path:
    return settings.recordings_path / "labels.json"


def read_labels(path: Path) -> Labels:
    """Read the labels file, if there is one. Raises `AesError` for one that is damaged or newer than this aes."""
    if not exists(path):
        return {}
    state = path.stat()
    return _read(path, (state.st_ino, state.st_mtime_ns, state.st_size))


@functools.lru_cache(maxsize=1)
def _read(path: Path, state: Any) -> Labels:
    return parse_labels(read_text(path), shown(path))


def parse_labels(text: str, file: str) -> Labels:
    """Parse a labels file's text. Raises `AesError`, naming `file`, for one that is damaged or too new."""
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise AesError(
                f"{file} has labels format {data['format']}, and this aes reads up to {FORMAT}. Upgrade aes."
            )
        return _by_subject([convert(line, Label) for line in data["labels"]])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damage_in(text, file) from None


def _by_subject(labels: Iterable[Label]) -> Labels:
    """Index labels by subject. Where a merge kept two people's labels for one answer, the failure stands."""
    return {label.subject: label for label in sorted(labels, key=lambda label: not label.passed)}


def stricter_label(ours: Label | None, theirs: Label | None) -> Label | None:
    """Choose between two sides of a merge: a failure before a pass, a label before none, and otherwise ours."""
    return min(filter(None, [ours, theirs]), key=lambda label: label.passed, default=None)


def labels_text(labels: Iterable[Label]) -> str:
    found = _by_subject(labels)
    lines = ",\n".join(json.dumps(found[key], ensure_ascii=False, default=fields_of) for key in sorted(found))
    return f'{{"format": {FORMAT}, "labels": [\n{lines}\n]}}\n'


def add_label(path: Path, label: Label) -> None:
    """Write a label to the file. Those of earlier answers stay: an answer may return, and they serve calibration."""
    write_text(path, labels_text({**read_labels(path), label.subject: label}.values()))


_LABEL_SPELLINGS = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "fail", "failed", "0", "0.0"), False),
}
_MOST_MISTAKES = 10


class Example(Struct, frozen=True):
    id: str
    turns: tuple[Turn, ...]
    passed: bool
    question: str | None = None
    context: Any = None


def from_labels(settings: Settings) -> list[Example]:
    path = labels_path(settings)
    if not (labels := read_labels(path).values()):
        raise AesError(f"{shown(path)} has no labels. Make some with `aes review`, or name a JSONL file.")
    return [Example(f"{label.suite}/{label.id}", label.turns, label.passed, label.question) for label in labels]


def from_file(path: Path) -> list[Example]:
    """Read examples from a JSONL file, each with an input, an output and a label. Raises `InvalidInput`."""
    examples = []
    diagnostics = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                examples.append(_example(json.loads(line), number))
        except (json.JSONDecodeError, RecursionError):
            diagnostics.append(Diagnostic("the line is not JSON. Put one object on each line.", shown(path), number))
        except ValueError as error:
            diagnostics.append(Diagnostic(str(error), shown(path), number))
    if diagnostics or not examples:
        empty = Diagnostic("the file has no rows. Add lines with input, output and label.", shown(path))
        raise InvalidInput(diagnostics[:_MOST_MISTAKES] or [empty])
    return examples


def _example(row: Any, line: int) -> Example:
    if not isinstance(row, dict):
        raise ValueError("expected an object with input, output and label. Put one on each line.")
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    turn = Turn(_cell(row, "input", "instruction", "prompt"), _cell(row, "output", "answer", "response"))
    label = _cell(row, "label", "passed")
    passed = _LABEL_SPELLINGS.get(str(label).strip().lower())
    if passed is None:
        raise ValueError(f"expected true or false for the label, found {quote(label, 60)}.")
    question = as_text(row.get("question", "")).strip() or None
    return Example(as_text(row.get("id", f"line {line}")), (turn,), passed, question, row.get("context"))


def _cell(row: JsonObject, *names: str) -> Any:
    """Return the value under the first of a column's names that the row has. Raises `ValueError` if it has none."""
    for name in names:
        if name in row:
            return row[name]
    raise ValueError(f'"{names[0]}" is missing. Add it.')
