"""The labels file: people's verdicts, one line each, made to be committed."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import replace

from aes.core.conflicts import damage_in
from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import digest, dumps, fields_of
from aes.core.transcript import ToolCall, Turn
from aes.redaction.redactor import Redactor
from aes.settings import Settings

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


def subject(key: Key, question: str, turns: Sequence[Turn]) -> Subject:
    """Tools' results are left out: they may hold a clock or an id that changes in every replay."""
    said = [[turn.input, turn.output, [[call.name, call.arguments] for call in turn.digested_calls]] for turn in turns]
    return *key, question, digest(dumps(said), 24)


def as_labelled(turns: Sequence[Turn], redactor: Redactor) -> tuple[Turn, ...]:
    """The part of a conversation that a label keeps."""
    hide = redactor.value

    def call(made: ToolCall) -> ToolCall:
        return ToolCall(hide(made.name), hide(made.arguments), hide(made.result), answered=made.answered)

    return tuple(Turn(hide(t.input), hide(t.output), tool_calls=tuple(map(call, t.digested_calls))) for t in turns)


def label_for(about: Subject, labels: Mapping[Subject, Label], redactor: Redactor) -> Label | None:
    """A label that was given before a value was hidden still counts. `redactor` is the one that made the subject."""
    if about in labels:
        return labels[about]
    redacted = (
        replace(label, note=redactor.text(label.note), turns=as_labelled(label.turns, redactor))
        for other, label in labels.items()
        if other[:3] == about[:3]
    )
    return _by_subject(redacted).get(about)


def labels_path(settings: Settings) -> Path:
    return settings.recordings_path / "labels.json"


def read_labels(path: Path) -> Mapping[Subject, Label]:
    """Empty where there is no file. Raises `AesError` for one that is damaged or newer than this aes."""
    if not path.exists():
        return {}
    state = path.stat()
    return _read(path, (state.st_ino, state.st_mtime_ns, state.st_size))


@functools.lru_cache(maxsize=1)
def _read(path: Path, state: Any) -> Mapping[Subject, Label]:
    return parse_labels(read_text(path), shown(path))


def parse_labels(text: str, file: str) -> dict[Subject, Label]:
    """The labels in this text. `file` is its name in the `AesError` that anything else raises."""
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise AesError(
                f"{file} has labels format {data['format']}, and this aes reads up to {FORMAT}. Upgrade aes."
            )
        return _by_subject([convert(line, Label) for line in data["labels"]])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damage_in(text, file) from None


def _by_subject(labels: Iterable[Label]) -> dict[Subject, Label]:
    """A merge can keep two people's labels for one answer. The failure then stands."""
    return {label.subject: label for label in sorted(labels, key=lambda label: not label.passed)}


def stricter_label(ours: Label | None, theirs: Label | None) -> Label | None:
    """A label that one side changed and the other deleted is kept: it is a person's work."""
    if ours is None or theirs is None:
        return ours or theirs
    return theirs if ours.passed and not theirs.passed else ours


def labels_text(labels: Iterable[Label]) -> str:
    found = _by_subject(labels)
    lines = ",\n".join(json.dumps(found[key], ensure_ascii=False, default=fields_of) for key in sorted(found))
    return f'{{"format": {FORMAT}, "labels": [\n{lines}\n]}}\n'


def add_label(path: Path, label: Label) -> None:
    """Labels of earlier answers stay: an answer may come back, and they serve calibration."""
    write_text(path, labels_text({**read_labels(path), label.subject: label}.values()))
