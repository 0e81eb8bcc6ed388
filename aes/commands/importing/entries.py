"""Splits a file into entries that know their lines, and collects what the sources find in them."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from aes.cases.draft import DATA_SUFFIXES
from aes.cases.examples import read_rows
from aes.commands.importing.conversation import Conversation, LoggedTurn, is_message
from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import MAX_DEPTH, Location, size
from aes.core.files import read_text, shown
from aes.core.source_file import SourceFile
from aes.providers.api import UNREADABLE, filled, has_any
from aes.settings import Settings

_DECODER = json.JSONDecoder(parse_constant=str)
_VALUE_START = re.compile(r"\S")
_ITEM_START = re.compile(r"[^\s,]")
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."


class Entry(Struct, frozen=True):
    """One value of a file: a line, a row, an item of its outer list, or all of it. Or a part of such a value."""

    value: Any
    file: Path
    line: int | None
    number: int
    is_alone: bool
    place: Location = ()
    """For a part, the keys and indexes that lead to it."""

    def part(self, key: str | int) -> "Entry":
        """The value under a key or an index. A diagnostic with it names its own line."""
        return replace(self, value=self.value[key], place=(*self.place, key))

    def items(self, *spellings: str) -> list["Entry"]:
        """The parts in the list under the first of these keys that has any. Raises `TypeError` if that is no list."""
        for held in map(self.part, filled(self.value, *spellings)):
            if not isinstance(held.value, list):
                raise TypeError("not a list")
            return list(map(held.part, range(len(held.value))))
        return []

    @property
    def name(self) -> str:
        """The case's id, where the entry has none of its own."""
        return self.file.stem if self.is_alone else f"{self.file.stem}-{self.number}"

    def diagnostic(self, predicate: str, subject: str = "") -> Diagnostic:
        document = _document(self.file) if self.place and self.is_alone else None
        own_line = document.line(self.place) if document else None
        return Diagnostic(f"{subject or f'entry {self.number}'} {predicate}", shown(self.file), own_line or self.line)


class NotData(Exception):
    """A file is in no known format. The arguments are the reason and the line, which may be None."""


class ImportResult(Struct):
    """The conversations so far, and the diagnostics of the entries that gave none."""

    settings: Settings
    needs_answers: bool
    conversations: list[Conversation] = []
    diagnostics: list[Diagnostic] = []
    lost_entries: bool = False
    """Some entry could not be read at all, so any trace may lack a part."""

    def skip(self, diagnostic: Diagnostic) -> None:
        self.diagnostics.append(diagnostic)
        self.lost_entries = True

    @contextlib.contextmanager
    def reading(self, entry: Entry, needs: str, subject: str = "") -> Iterator[None]:
        """Skip the entry if reading it raises, so a source may assume its format. `needs` says what it then lacks."""
        try:
            yield
        except UNREADABLE:
            self.skip(entry.diagnostic(needs, subject))
        except RecursionError:
            self.skip(entry.diagnostic(_TOO_DEEP, subject))

    def add(self, conversation: Conversation, entry: Entry, subject: str = "") -> None:
        """Keep a conversation, or report why it cannot be a case."""
        if reason := self._trim_and_check(conversation.turns):
            self.diagnostics.append(entry.diagnostic(reason, subject))
        else:
            self.conversations.append(conversation)

    def _trim_and_check(self, turns: list[LoggedTurn]) -> str:
        """Drop unanswered last turns, if answers are needed. Returns why the rest is unusable, or an empty string."""
        if not turns:
            return "has no message from a user. Log the messages' content too."
        while self.needs_answers and turns and not turns[-1].is_answered:  # Such as the user's goodbye.
            turns.pop()
        # Any check that only forbids would pass on an answer that is empty because it was not seen.
        hides_an_answer = any(turn.unread and turn.output in (None, "") for turn in turns)
        if not turns or (self.needs_answers and hides_an_answer):
            return "lacks an answer that aes can read. To import its input alone, add --for-agent."
        values = [value for turn in turns for value in (turn.message, turn.output)]
        values += [value for turn in turns for call in turn.tool_calls for value in (call.arguments, call.result)]
        return _TOO_DEEP if size(values)[2] > MAX_DEPTH - 10 else ""  # A case file and a recording add levels.


class Source(Struct, frozen=True):
    """A format that `aes import` reads."""

    name: str
    recognises: Callable[[Any], bool]
    """Whether an entry's value is in this format, going by its outer keys."""
    read: Callable[[Sequence[Entry], ImportResult], None]
    """Adds each conversation to the result. It gets the entries of all the files, as a trace may be split."""


def read_entries(path: Path, imported: ImportResult) -> list[Entry]:
    """Split a file into entries. Raises `NotData` or `InvalidInput` where nothing in it can be read.

    A bad line is reported to `imported`.
    """
    suffix = path.suffix.lower()
    found: Sequence[tuple[int | None, Any]]
    if suffix in (".csv", ".tsv"):
        found = [(None, row) for row in read_rows(path)]
    elif suffix in (".yaml", ".yml"):
        found = [(None, _yaml(path))]
    else:
        found = _json(path, imported)
    return [Entry(value, path, line, number, len(found) == 1) for number, (line, value) in enumerate(found, 1)]


@functools.cache
def _document(path: Path) -> SourceFile | None:
    """Read a file for the lines of its parts. That is done only when a bad part has to be named."""
    with contextlib.suppress(InvalidInput):  # It is too large.
        return SourceFile(path) if path.suffix.lower() in DATA_SUFFIXES else None
    return None


def _yaml(path: Path) -> Any:
    SourceFile(path)  # This holds the file to the limits. It builds no binary values, which cassettes have.
    try:
        return yaml.load(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError) as error:
        raise NotData(f"not plain YAML: {getattr(error, 'problem', error)}", None) from None


def _json(path: Path, imported: ImportResult) -> list[tuple[int, Any]]:
    text = read_text(path)
    try:
        return list(_values(text))
    except (ValueError, RecursionError) as error:
        whole = NotData(f"not valid JSON or JSON Lines: {_reason(error)}", getattr(error, "lineno", None))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json_lines = path.suffix.lower() in (".jsonl", ".ndjson") or re.fullmatch(r"\{.+\}\s*", lines[0][1])
    found = []
    for number, line in lines if is_json_lines else ():
        try:
            found += [(number, value) for _, value in _values(line)]
        except (ValueError, RecursionError) as error:
            imported.skip(Diagnostic(f"the line is not valid JSON: {_reason(error)}.", shown(path), number))
    if not found:
        raise whole
    return found


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return str(getattr(error, "msg", error)).removesuffix(" at")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The values of JSON or JSON Lines, with their lines. A list of conversations gives its items."""
    line = 1
    counted_to = 0
    end = 0
    while found := _VALUE_START.search(text, end):
        value, end = _DECODER.raw_decode(text, found.start())
        is_list = isinstance(value, list) and not _is_one_conversation(value)
        for start, entry in _items(text, found.end()) if is_list else [(found.start(), value)]:
            line += text.count("\n", counted_to, start)
            counted_to = start
            yield line, entry


def _is_one_conversation(items: list[Any]) -> bool:
    return any(is_message(item) or has_any(item, "expected_tool_use") for item in items)


def _items(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Each item of a list, and where it starts. The list opens just before `position`, and is known to be valid."""
    while (found := _ITEM_START.search(text, position)) and found[0] != "]":
        item, position = _DECODER.raw_decode(text, found.start())
        yield found.start(), item
