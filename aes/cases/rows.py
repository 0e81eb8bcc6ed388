"""The rows of `examples`: inline, or from a CSV, JSONL, JSON or YAML file."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.cases.draft import MAX_CASES, Origin, Overflow, Reading, entries_of, line_of
from aes.core.errors import Diagnostic, InvalidInput, suggestion
from aes.core.fields import Bare, typed
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_BYTES, MAX_DEPTH, MAX_VALUES, TOO_DEEP, size
from aes.core.text import count
from aes.settings import Settings

Row = tuple[dict[str, Any], Origin]
_TABLES = (".csv", ".tsv", ".txt")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_MAX_LINE = 2**22
_CONFLICT = re.compile(r"<{7}(?!<)|>{7}(?!>)|\|{7} \S|={7}[,;\t|]*\s*$")
"""The start of a line that git wrote. A spreadsheet may have added empty cells to it."""


def column(name: str) -> str:
    """A column's name, without what spreadsheets and people vary."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def example_rows(written: Any, origin: Origin, wanted: Collection[str], reading: Reading) -> list[Row]:
    """The rows, with their keys as `column` spells them. `wanted` tells a table's header from a title above it."""
    problems_before = len(reading.problems)
    rows: list[Row] = []
    try:
        for row, at in _source(written, origin, wanted, reading):
            if not isinstance(row, dict):
                reading.report(at, "a row has keys with values, such as {question: Hello}.")
            elif len(cells := {column(str(key)): value for key, value in row.items()}) < len(row):
                reading.report(at, "two keys of this row differ only in letter case or spacing. Rename one.")
            else:
                rows.append((cells, replace(at, line=at.line or line_of(row))))
            if len(rows) > MAX_CASES:
                reading.charge(origin, cases=len(rows))
    except InvalidInput as error:
        reading.add(error.problems)
        return []
    if not rows and len(reading.problems) == problems_before:
        reading.report(origin, '"examples" has no rows, so the case would never run. Add one.')
    return rows


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of one file, with a table's cells as text. Raises `InvalidInput` with every mistake."""
    reading = Reading(Settings.model_validate({}))
    try:
        rows = example_rows(str(path.absolute()), Origin(shown(path)), (), reading)
    except Overflow as error:
        raise InvalidInput([*reading.problems, error.problem]) from None
    if reading.problems:
        raise InvalidInput(reading.problems)
    return [plain(row, path.name) for row, _ in rows]


def plain(row: dict[str, Any], source: Any) -> dict[str, Any]:
    """A row for a program: only a table cannot say which of its cells are numbers."""
    is_table = isinstance(source, str) and source.lower().endswith(_TABLES)
    return {name: str(cell) if is_table else typed(cell) for name, cell in row.items()}


def _source(written: Any, origin: Origin, wanted: Collection[str], reading: Reading) -> Iterator[tuple[Any, Origin]]:
    if not isinstance(written, str):
        yield from entries_of(written, origin)
    elif path := reading.locate(written, origin):
        if path.suffix.lower() in _TABLES:
            yield from _table(path, wanted, reading)
        elif path.suffix.lower() in (".jsonl", ".ndjson"):
            yield from _json_lines(path, reading)
        elif path.suffix.lower() in (".json", ".yaml", ".yml"):
            document = reading.document(path)
            for number, value in enumerate(document.values):
                yield from entries_of(value, Origin.top(document, number))
        else:
            reading.report(origin, f'cannot read rows from "{written}". Save them as CSV or JSONL.')


def _text(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > MAX_VALUES or re.search(f"(?m)^.{{{_MAX_LINE}}}", text):
        message = f"past the limit of {MAX_VALUES:,} lines, or {_MAX_LINE:,} characters in a line. Split the file."
        raise InvalidInput([Diagnostic(message, shown(path))])
    return text


def _json_lines(path: Path, reading: Reading) -> Iterator[tuple[Any, Origin]]:
    file = shown(path)
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        origin = Origin(file, number)
        if _CONFLICT.match(line):
            raise _conflict(file, number)
        try:
            row = json.loads(line, parse_int=_cell, parse_float=_cell, parse_constant=str, object_pairs_hook=_once)
            values, _, depth = size(row)
            if depth > MAX_DEPTH:
                raise RecursionError
        except ValueError as error:
            reading.report(origin, f"not valid JSON: {getattr(error, 'msg', error)}. Write one object on each line.")
        except RecursionError:
            reading.report(origin, TOO_DEEP)
        else:
            reading.charge(origin, values=values)
            yield row, origin


def _conflict(file: str, line: int | None) -> InvalidInput:
    return InvalidInput([Diagnostic("this line is git's mark of a merge conflict. Resolve the conflict.", file, line)])


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _cell(text: str) -> str:
    return Bare(text) if Bare.pattern.fullmatch(text) else text


def _table(path: Path, wanted: Collection[str], reading: Reading) -> Iterator[Row]:
    text = _text(path)
    file = shown(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))
    separator, above, names = _header(text, wanted, file)
    kept = {name: index for index, name in enumerate(names) if name and (name in wanted or name == "id" or not wanted)}
    if twice := [name for name in kept if names.count(name) > 1]:
        raise InvalidInput([Diagnostic(f'two columns are named "{twice[0]}". Rename one.', file, above)])
    width = max(index for index, name in enumerate(names, 1) if name)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    # Only at the start of a row is it a marker: a quoted cell may hold any text.
    conflicts = {number for number, raw in enumerate(io.StringIO(text), 1) if _CONFLICT.match(raw)}
    line = 1
    try:
        for cells in reader:
            origin = Origin(file, line)
            line = reader.line_num + 1
            is_underline = reader.line_num <= above and cells[:1] == ["======="]
            if origin.line in conflicts and not is_underline:
                raise _conflict(file, origin.line)
            if reader.line_num <= above or not any(map(str.strip, cells)):
                continue
            too_few = len(cells) <= max(kept.values())
            too_many = len(cells) > len(names) > width or any(cells[width:])
            repeats_header = all(column(cell[:200]) == name for cell, name in zip(cells, names, strict=False))
            if too_few or too_many:
                hint = f"Fill in every cell, and put a cell that holds {json.dumps(separator)} in double quotes."
                reading.report(origin, f"this row has {count(len(cells), 'cell')}, and the header has {width}. {hint}")
            elif not repeats_header:
                reading.charge(origin, values=len(kept))
                yield {name: _cell(cells[index].strip()) for name, index in kept.items()}, origin
    except csv.Error as error:
        message = f"not valid CSV: {error}. Close the quotes, and double any quote inside a cell."
        raise InvalidInput([Diagnostic(message, file, line)]) from None


def _header(text: str, wanted: Collection[str], file: str) -> tuple[str, int, list[str]]:
    """The separator, last line and names of the first row that holds the most of the wanted columns."""
    found = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text[:_MAX_LINE]), delimiter=separator, skipinitialspace=True)
        for cells in itertools.islice(filter(any, reader), _HEADER_WITHIN):
            names = [column(cell[:200]) for cell in cells[:10_000]]
            held = len(set(wanted).intersection(names)) if wanted else min(2, len(set(names) - {""}))
            rank = (held, -reader.line_num, len(names))
            found.append((rank, separator, reader.line_num, names))
    if not found:
        raise InvalidInput([Diagnostic("the file is empty. Add a header row, and rows below it.", file)])
    _, separator, line, names = max(found, key=lambda header: header[0])
    if missing := [name for name in wanted if name not in names]:
        hint = suggestion(missing[0], filter(None, names[:50]))
        raise InvalidInput([Diagnostic(f'the header has no column "{missing[0]}". {hint}', file, line)])
    return separator, line, names
