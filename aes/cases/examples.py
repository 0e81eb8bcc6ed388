"""One case for each row of `examples`, with `{{name}}` filled in."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.cases.draft import MAX_CASES, Draft, Origin, Overflow, Reading, entries_of, line_of
from aes.core.errors import Diagnostic, InvalidInput, suggestion
from aes.core.fields import Bare, listed, typed
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_BYTES, MAX_DEPTH, MAX_VALUES, TOO_DEEP, size
from aes.core.text import as_text, count, digest, dumps
from aes.settings import Settings

_PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]{0,99})\}\}")
_ASKED = ("input", "turns", "simulate", "context", "workspace")
_CHECKS = ("expect", "each_turn", "policies")
_TAKE_LISTS = ("not_contains", "forbidden", "only", "required", "order", "tools")
_PLAIN_QUOTES = str.maketrans("“”‘’", "\"\"''")


def expand(draft: Draft, reading: Reading) -> Iterable[Draft]:
    """A draft for each row, or the draft itself where it has no `examples`."""
    return _expanded(draft, reading) if "examples" in draft.written else (draft,)


def _expanded(draft: Draft, reading: Reading) -> Iterator[Draft]:
    template = {key: value for key, value in draft.written.items() if key != "examples"}
    origin = draft.find(("examples",))
    used = Counter(_names(template))
    if not used:
        reading.report(origin, 'no `{{name}}` takes a value from "examples". Add one, such as `input: "{{question}}"`.')
        return
    rows = example_rows(draft.written["examples"], origin, used.keys(), reading)
    characters = sum(len(_text(row.get(name))) * times for row, _ in rows for name, times in used.items())
    reading.charge(origin, cases=len(rows), values=len(rows) * size(template)[0], characters=characters)
    asked = list(dict.fromkeys(_names([template.get(key) for key in _ASKED], _CHECKS))) or list(used)
    id_is_fixed = isinstance(template.get("id"), str) and not _PLACEHOLDER.search(template["id"])
    row_names = RowNames()
    for row, at in rows:
        if missing := [name for name in used if name not in row]:
            hint = suggestion(missing[0], row.keys() - used.keys()) or "Add it."
            reading.report(at, f'this row has no "{missing[0]}". {hint}')
            continue
        written = _fill(template, row, in_check=False)
        if id_is_fixed:
            written["id"] = f"{template['id']}[{row_names.of(row, asked)}]"
        note = f" (with the row at {at.file}:{at.line})" if at.line else ""
        yield replace(draft, written=written, note=note)


class RowNames:
    """Names rows by their `id`, or else by what they ask, so that sorting or adding rows renames none."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def of(self, row: Mapping[str, Any], asked: Iterable[str]) -> str:
        if own := _text(row.get("id")).strip():
            return own
        values = [unicodedata.normalize("NFC", _text(row[name])) for name in asked]
        name = "-".join(re.findall(r"\w+", " ".join(values)[:200]))[:32].rstrip("-")
        if not name or name.split("-") != values:
            name = f"{name}-{digest(dumps(values), 8)}".lstrip("-")
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name}~{self._seen[name]}"


def _names(value: Any, leaving: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, str):
        yield from map(column, _PLACEHOLDER.findall(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in leaving:
                yield from _names([key, item], leaving)
    elif isinstance(value, list):
        for item in value:
            yield from _names(item, leaving)


def _fill(value: Any, row: Mapping[str, Any], in_check: bool) -> Any:
    """What a row holds is never searched for placeholders itself."""
    if isinstance(value, dict):
        filled = {}
        for key, item in value.items():
            if in_check and key in _TAKE_LISTS:
                filled[key] = _fill_list(item, row)
            else:
                filled[_filled(key, row)] = _fill(item, row, in_check or key in _CHECKS)
        return filled
    if isinstance(value, list):
        return [_fill(item, row, in_check) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _PLACEHOLDER.fullmatch(value):
        cell = row[column(whole[1])]
        is_text = isinstance(cell, str) and type(cell) is not Bare
        if isinstance(cell, dict | list) or (in_check and not is_text):
            return cell
    return _filled(value, row)


def _fill_list(written: Any, row: Mapping[str, Any]) -> Any:
    """A table's cell is text. Where it spells a list of texts, to forbid that very text would forbid nothing."""
    items = []
    has_list_cell = False
    for item in listed(written):
        filled = _fill(item, row, in_check=True)
        is_cell = isinstance(item, str) and _PLACEHOLDER.fullmatch(item)
        if is_cell and (texts := _spelled_list(filled)) is not None:
            items += texts
            has_list_cell = True
        else:
            items.append(filled)
    return items if has_list_cell or isinstance(written, list) else items[0]


def _spelled_list(cell: Any) -> list[Any] | None:
    """The items of a list as JSON or Python writes it, even with a spreadsheet's curly quotes."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or not (start := re.match(r"\s*\[\s*([\"'“‘{]|\]\s*$)", cell)):
        return None
    text = cell.translate(_PLAIN_QUOTES) if start[1] in "“‘" else cell
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(read(text.strip()))
    return None


def _filled(text: str, row: Mapping[str, Any]) -> str:
    return _PLACEHOLDER.sub(lambda match: _text(row[column(match[1])]), text) if "{{" in text else text


def _text(cell: Any) -> str:
    if cell is None:
        return ""
    return str(cell) if isinstance(cell, str) else as_text(typed(cell))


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


def _limited_text(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > MAX_VALUES or re.search(f"(?m)^.{{{_MAX_LINE}}}", text):
        message = f"past the limit of {MAX_VALUES:,} lines, or {_MAX_LINE:,} characters in a line. Split the file."
        raise InvalidInput([Diagnostic(message, shown(path))])
    return text


def _json_lines(path: Path, reading: Reading) -> Iterator[tuple[Any, Origin]]:
    file = shown(path)
    for number, line in enumerate(_limited_text(path).split("\n"), 1):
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
    text = _limited_text(path)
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
