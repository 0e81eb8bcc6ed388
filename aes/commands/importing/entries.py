"""A file as entries with their lines, and what the sources find in them."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from aes.cases.examples import read_rows
from aes.commands.importing.conversation import Conversation
from aes.commands.importing.messages import is_message
from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import Location
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_DEPTH, Document, size

_DECODER = json.JSONDecoder(parse_constant=str)
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*,?\s*")
_NO_ANSWER = "lacks an answer that aes can read. To import its input alone, add --for-agent."
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."


class _Lines:
    """The line of anything in a file. It is read for them only when a bad entry has to be named."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def _document(self) -> Document | None:
        try:
            return Document(self._path)
        except InvalidInput:  # It holds several values, as JSON Lines does, or is too large.
            return None

    def line_of(self, place: Location) -> int | None:
        return self._document.problem(place, "").line if self._document else None


class Entry(Struct, frozen=True):
    """One value of a file: a line, a row, an item of its outer list, or all of it. Or a part of such a value."""

    value: Any
    file: Path
    line: int | None
    number: int
    is_alone: bool
    lines: _Lines | None = None
    """None unless the entry is the whole of its file."""
    place: Location = ()
    """For a part, the keys and indexes that lead to it."""

    def part(self, *steps: str | int) -> "Entry":
        """What these keys and indexes lead to. A problem with it names its own line."""
        value = self.value
        for step in steps:
            value = value[step]
        return replace(self, value=value, place=(*self.place, *steps))

    def items(self, *spellings: str) -> list["Entry"]:
        """The parts in the list under the first of these keys that has any. Raises `TypeError` if that is no list."""
        key = next((key for key in spellings if self.value.get(key)), None)
        if key is None:
            return []
        if not isinstance(self.value[key], list):
            raise TypeError("not a list")
        return [self.part(key, index) for index in range(len(self.value[key]))]

    @property
    def name(self) -> str:
        """The case's id, where the entry has none of its own."""
        return self.file.stem if self.is_alone else f"{self.file.stem}-{self.number}"

    def problem(self, predicate: str, subject: str = "") -> Diagnostic:
        own_line = self.lines.line_of(self.place) if self.lines and self.place else None
        return Diagnostic(f"{subject or f'entry {self.number}'} {predicate}", shown(self.file), own_line or self.line)


class NotData(Exception):
    def __init__(self, reason: str, line: int | None) -> None:
        self.reason = reason
        self.line = line


class Findings:
    """The conversations so far, and the entries that gave none."""

    def __init__(self, *, needs_answers: bool) -> None:
        self.needs_answers = needs_answers
        self.conversations: list[Conversation] = []
        self.problems: list[Diagnostic] = []
        self.lost_entries = False
        """Some entry could not be read at all, so any trace may lack a part."""

    def skip(self, problem: Diagnostic) -> None:
        self.problems.append(problem)
        self.lost_entries = True

    @contextlib.contextmanager
    def reading(self, entry: Entry, needs: str, subject: str = "") -> Iterator[None]:
        """Inside, a source may take its format's shapes for granted. `needs` says what a bad entry lacks."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError):
            self.skip(entry.problem(needs, subject))
        except RecursionError:
            self.skip(entry.problem(_TOO_DEEP, subject))

    def add(self, conversation: Conversation, entry: Entry, subject: str = "") -> None:
        if not conversation.turns:
            self.problems.append(entry.problem("has no message from a user. Log the messages' content too.", subject))
            return
        if self.needs_answers:
            conversation.drop_unanswered()
        # Any check that only forbids would pass on an answer that is empty because it was not seen.
        hides_an_answer = any(turn.unread and turn.output in (None, "") for turn in conversation.turns)
        if not conversation.turns or (self.needs_answers and hides_an_answer):
            self.problems.append(entry.problem(_NO_ANSWER, subject))
        elif size(conversation.values())[2] > MAX_DEPTH - 10:  # A case file and a recording add levels of their own.
            self.problems.append(entry.problem(_TOO_DEEP, subject))
        else:
            self.conversations.append(conversation)


def read_entries(path: Path, findings: Findings) -> list[Entry]:
    """Raises `NotData` or `InvalidInput` where nothing in the file can be read. A bad line goes to the findings."""
    suffix = path.suffix.lower()
    found: list[tuple[int | None, Any]]
    if suffix in (".csv", ".tsv"):
        found = [(None, row) for row in read_rows(path)]
    elif suffix in (".yaml", ".yml"):
        found = [(None, _yaml(path))]
    else:
        found = list(_json(path, findings))
    is_alone = len(found) == 1
    lines = _Lines(path) if is_alone and suffix in (".json", ".yaml", ".yml") else None
    return [Entry(value, path, line, number, is_alone, lines) for number, (line, value) in enumerate(found, 1)]


def _yaml(path: Path) -> Any:
    Document(path)  # This holds the file to the limits. It builds no binary values, which cassettes have.
    try:
        return yaml.load(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError) as error:
        raise NotData(f"not plain YAML: {getattr(error, 'problem', error)}", None) from None


def _json(path: Path, findings: Findings) -> list[tuple[int, Any]]:
    text = read_text(path)
    try:
        return list(_values(text))
    except (ValueError, RecursionError) as error:
        whole = NotData(f"not valid JSON or JSON Lines: {_reason(error)}", getattr(error, "lineno", None))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json_lines = path.suffix.lower() in (".jsonl", ".ndjson") or re.fullmatch(r"\{.+\}\s*", lines[0][1])
    if not is_json_lines:
        raise whole
    found = []
    for number, line in lines:
        try:
            found += [(number, value) for _, value in _values(line)]
        except (ValueError, RecursionError) as error:
            findings.skip(Diagnostic(f"the line is not valid JSON: {_reason(error)}.", shown(path), number))
    if not found:
        raise whole
    return found


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return str(getattr(error, "msg", error)).removesuffix(" at")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """JSON and JSON Lines alike: values with white space between them. A list of conversations gives its items."""
    line = 1
    counted_to = 0
    position = _skip(_SPACE, text, 0)
    while position < len(text):
        value, end = _DECODER.raw_decode(text, position)
        entries = [(position, value)]
        if isinstance(value, list) and not _is_one_conversation(value):
            entries = list(zip(_item_starts(text, position), value, strict=True))
        for start, entry in entries:
            line += text.count("\n", counted_to, start)
            counted_to = start
            yield line, entry
        position = _skip(_SPACE, text, end)


def _is_one_conversation(items: list[Any]) -> bool:
    return any(is_message(item) or (isinstance(item, dict) and "expected_tool_use" in item) for item in items)


def _item_starts(text: str, opening: int) -> Iterator[int]:
    """Where the items of the list at `opening` start. The list is known to be valid."""
    position = _skip(_SPACE, text, opening + 1)
    while text[position] != "]":
        yield position
        position = _skip(_SEPARATOR, text, _DECODER.raw_decode(text, position)[1])


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
