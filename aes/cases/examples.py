"""One case for each row of `examples`, with `{{name}}` filled in, and reading rows from CSV, JSONL, JSON or YAML."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.cases.draft import DATA_SUFFIXES, MAX_CASES, Draft, Entry, LoadContext, Origin, entries_of, line_of
from aes.core.case import INPUT_KEYS
from aes.core.errors import InvalidInput, suggestion
from aes.core.fields import MAX_DEPTH, TOO_DEEP, Bare, last_key, listed, size, typed, unquoted
from aes.core.files import read_text, shown
from aes.core.slips import slip_in_text
from aes.core.source_file import MAX_BYTES, MAX_VALUES
from aes.core.text import JsonObject, as_text, count, digest, dumps, unique_keys, walk, without
from aes.redaction.redactor import Redactor
from aes.redaction.shapes import issued_keys
from aes.settings import Settings

_PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]{0,99})\}\}")
_ASKED_KEYS = (*INPUT_KEYS, "context", "workspace")
_CHECKS = ("expect", "each_turn", "policies")
_TAKE_LISTS = ("not_contains", "forbidden", "only", "required", "order", "tools")
_PLAIN_QUOTES = str.maketrans("“”‘’", "\"\"''")
_TABLES = (".csv", ".tsv", ".txt")
_SEPARATORS = ",;\t|"
_NAME_LENGTH = 32
_HEADER_WITHIN = 20
_MAX_LINE = 2**22
_CONFLICT = re.compile(r"<{7}(?!<)|>{7}(?!>)|\|{7} \S|={7}[,;\t|]*\s*$")
"""The start of a line that git wrote. A spreadsheet may have added empty cells to it."""
_IS_CONFLICT = "this line is git's mark of a merge conflict. Resolve the conflict."


def expand(draft: Draft, context: LoadContext) -> Iterable[Draft]:
    """Return a draft for each row, or the draft itself where it has no `examples`."""
    return _one_for_each_row(draft, context) if "examples" in draft.written else [draft]


def _one_for_each_row(draft: Draft, context: LoadContext) -> Iterator[Draft]:
    template = without(draft.written, "examples")
    origin = draft.find(("examples",))
    used = Counter(_names(template))
    if not used:
        context.report(origin, 'no `{{name}}` takes a value from "examples". Add one, such as `input: "{{question}}"`.')
        return
    rows = example_rows(draft.written["examples"], origin, used.keys(), context)
    characters = sum(len(_text(row.get(name))) * times for row, _ in rows for name, times in used.items())
    context.charge(origin, cases=len(rows), values=len(rows) * size(template)[0], characters=characters)
    asked = list(dict.fromkeys(_names([template.get(key) for key in _ASKED_KEYS], _CHECKS))) or list(used)
    id_is_fixed = isinstance(template.get("id"), str) and not _PLACEHOLDER.search(template["id"])
    row_names = RowNames(context.settings)
    forbidden = {
        column(whole[1])
        for place, part in walk(template)
        if re.search(r"not[ _]contains?$", last_key(place)) and (whole := _PLACEHOLDER.fullmatch(str(part)))
    }
    for row, at in rows:
        if missing := [name for name in used if name not in row]:
            hint = suggestion(missing[0], row.keys() - used.keys()) or "Add it."
            context.report(at, f'this row has no "{missing[0]}". {hint}')
            continue
        for name in sorted(forbidden):
            if slip := _slip_in(row[name], at):
                context.report(at, f'"{name}": {slip}')
        written = _fill(template, row, in_check=False)
        if id_is_fixed:
            written["id"] = f"{template['id']}[{row_names.of(row, asked)}]"
        elif isinstance(written.get("id"), str):
            written["id"] = row_names.redacted(written["id"])
        note = f" (with the row at {at.file}:{at.line})" if at.line else ""
        yield replace(draft, written=written, note=note)


def _slip_in(cell: Any, origin: Origin) -> str:
    """Say why a cell that gives a forbidden text may not be meant as it stands. Otherwise return ""."""
    is_table = origin.file.lower().endswith(_TABLES)
    if not isinstance(cell, str) or _spelled_list(cell) is not None:
        return ""
    slip = slip_in_text(cell, forbids=True, is_cell=is_table)
    return slip if slip and (is_table or (origin.document and cell in origin.document.unquoted)) else ""


class RowNames:
    """Names rows by their `id`, or else by what they ask, so that sorting or adding rows renames none."""

    def __init__(self, settings: Settings) -> None:
        self._seen: Counter[str] = Counter()
        self._redactor = Redactor(None, list(map(re.compile, settings.redact)), "", {})

    def redacted(self, text: str) -> str:
        """The text without keys and what `redact` matches, as an id is shown everywhere and names a file."""
        for key in issued_keys(text[:200]):
            if text.find(key) < _NAME_LENGTH:
                text = text.replace(key, f"key_{digest(key, 3)}")
        hidden = self._redactor.text(text) if self._redactor.patterns else text
        return text if hidden == text else re.sub(r"<aes:redacted:(\w+)>", r"redacted_\1", hidden)

    def of(self, row: JsonObject, asked: Iterable[str]) -> str:
        if own := _text(row.get("id")).strip():
            return self.redacted(own)
        values = [self.redacted(unicodedata.normalize("NFC", _text(row[name]))) for name in asked]
        name = "-".join(re.findall(r"\w+", " ".join(values)[:200]))[:_NAME_LENGTH].rstrip("-")
        if not name or name.split("-") != values:
            name = f"{name}-{digest(dumps(values), 8)}".lstrip("-")
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name}~{self._seen[name]}"


def _names(value: Any, leaving: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the column of each placeholder in a value's keys and texts, but for those under the keys in `leaving`."""
    if isinstance(value, str):
        yield from map(column, _PLACEHOLDER.findall(value))
    elif isinstance(value, dict | list | tuple):
        for part in without(value, *leaving).items() if isinstance(value, dict) else value:
            yield from _names(part, leaving)


def _fill(value: Any, row: JsonObject, in_check: bool) -> Any:
    """Fill in the placeholders in a value. What a row holds is never searched for placeholders itself."""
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
    if isinstance(value, str) and (whole := _PLACEHOLDER.fullmatch(value)):
        cell = row[column(whole[1])]
        is_text = isinstance(cell, str) and type(cell) is not Bare
        if isinstance(cell, dict | list) or (in_check and not is_text):
            return cell
    return _filled(value, row) if isinstance(value, str) else value


def _fill_list(written: Any, row: JsonObject) -> Any:
    """Fill in a check's list. A cell that spells a list gives its items: as one text, it would forbid nothing."""
    items = []
    for item in listed(written):
        filled = _fill(item, row, in_check=True)
        texts = _spelled_list(filled) if isinstance(item, str) and _PLACEHOLDER.fullmatch(item) else None
        if not isinstance(written, list):
            return filled if texts is None else list(texts)
        items += [filled] if texts is None else texts
    return items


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


def _filled(text: str, row: JsonObject) -> str:
    return _PLACEHOLDER.sub(lambda match: _text(row[column(match[1])]), text) if "{{" in text else text


def _text(cell: Any) -> str:
    if cell is None:
        return ""
    return str(cell) if isinstance(cell, str) else as_text(typed(cell))


def column(name: str) -> str:
    """Normalise a column's name: letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def example_rows(written: Any, origin: Origin, wanted: Collection[str], context: LoadContext) -> list[Entry]:
    """Read the rows, with keys as `column` spells them. The `wanted` columns tell a header from a title above it."""
    mistakes_before = len(context.diagnostics)
    rows: list[Entry] = []
    try:
        for row, at in _source(written, origin, wanted, context):
            if not isinstance(row, dict):
                context.report(at, "a row has keys with values, such as {question: Hello}.")
            elif len(cells := {column(str(key)): value for key, value in row.items()}) < len(row):
                context.report(at, "two keys of this row differ only in letter case or spacing. Rename one.")
            else:
                rows.append((cells, replace(at, line=at.line or line_of(row))))
            if len(rows) > MAX_CASES:
                context.charge(origin, cases=len(rows))
    except InvalidInput as error:
        context.add(error.diagnostics)
        return []
    if not rows and len(context.diagnostics) == mistakes_before:
        context.report(origin, '"examples" has no rows, so the case would never run. Add one.')
    return rows


def read_rows(path: Path) -> list[JsonObject]:
    """Read the rows of one file, with a table's cells as text. Raises `InvalidInput` with every mistake."""
    with LoadContext(Settings.model_validate({})) as context:
        rows = example_rows(str(path.absolute()), Origin(shown(path)), (), context)
    return [plain(row, path.name) for row, _ in rows]


def plain(row: JsonObject, source: Any) -> JsonObject:
    """Return a row as plain data. A table's cells stay text, since a table cannot say which are numbers."""
    is_table = isinstance(source, str) and source.lower().endswith(_TABLES)
    return {name: str(cell) if is_table else typed(cell) for name, cell in row.items()}


def _source(written: Any, origin: Origin, wanted: Collection[str], context: LoadContext) -> Iterator[Entry]:
    if not isinstance(written, str):
        yield from entries_of(written, origin)
    elif path := context.locate(written, origin):
        suffix = path.suffix.lower()
        if suffix in _TABLES:
            yield from _table(path, wanted, context)
        elif suffix in (".jsonl", ".ndjson"):
            yield from _json_lines(path, context)
        elif suffix in DATA_SUFFIXES:
            for value, top in context.draw_on(path):
                yield from entries_of(value, top)
        else:
            context.report(origin, f'cannot read rows from "{written}". Save them as CSV or JSONL.')


def _limited_text(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > MAX_VALUES or re.search(f"(?m)^.{{{_MAX_LINE}}}", text):
        message = f"past the limit of {MAX_VALUES:,} lines, or {_MAX_LINE:,} characters in a line. Split the file."
        raise InvalidInput.at(shown(path), message)
    return text


def _json_lines(path: Path, context: LoadContext) -> Iterator[Entry]:
    file = shown(path)
    for number, line in enumerate(_limited_text(path).split("\n"), 1):
        if not line.strip():
            continue
        origin = Origin(file, number)
        if _CONFLICT.match(line):
            raise InvalidInput.at(file, _IS_CONFLICT, origin.line)
        try:
            row = json.loads(
                line, parse_int=unquoted, parse_float=unquoted, parse_constant=str, object_pairs_hook=unique_keys
            )
            values, _, depth = size(row)
            if depth > MAX_DEPTH:
                raise RecursionError
        except ValueError as error:
            context.report(origin, f"not valid JSON: {getattr(error, 'msg', error)}. Write one object on each line.")
        except RecursionError:
            context.report(origin, TOO_DEEP)
        else:
            context.charge(origin, values=values)
            yield row, origin


def _table(path: Path, wanted: Collection[str], context: LoadContext) -> Iterator[Entry]:
    text = _limited_text(path)
    file = shown(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))
    separator, above, names = _header(text, wanted, file)
    kept = {name: index for index, name in enumerate(names) if name and (name in wanted or name == "id" or not wanted)}
    if twice := [name for name in kept if names.count(name) > 1]:
        raise InvalidInput.at(file, f'two columns are named "{twice[0]}". Rename one.', above)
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
                raise InvalidInput.at(file, _IS_CONFLICT, origin.line)
            if reader.line_num <= above or not any(map(str.strip, cells)):
                continue
            too_few = len(cells) <= max(kept.values())
            too_many = len(cells) > len(names) > width or any(cells[width:])
            repeats_header = all(column(cell[:200]) == name for cell, name in zip(cells, names, strict=False))
            if too_few or too_many:
                hint = f"Fill in every cell, and put a cell that holds {json.dumps(separator)} in double quotes."
                context.report(origin, f"this row has {count(len(cells), 'cell')}, and the header has {width}. {hint}")
            elif not repeats_header:
                context.charge(origin, values=len(kept))
                yield {name: unquoted(cells[index].strip()) for name, index in kept.items()}, origin
    except csv.Error as error:
        message = f"not valid CSV: {error}. Close the quotes, and double any quote inside a cell."
        raise InvalidInput.at(file, message, line) from None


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
        raise InvalidInput.at(file, "the file is empty. Add a header row, and rows below it.")
    _, separator, line, names = max(found, key=lambda header: header[0])
    if missing := [name for name in wanted if name not in names]:
        hint = suggestion(missing[0], filter(None, names[:50]))
        raise InvalidInput.at(file, f'the header has no column "{missing[0]}". {hint}', line)
    return separator, line, names
