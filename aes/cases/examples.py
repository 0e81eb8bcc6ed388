"""One case for each row of `examples`, with `{{name}}` filled in."""

import ast
import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from aes.cases.draft import Draft, Reading
from aes.cases.rows import column, example_rows
from aes.core.errors import suggestion
from aes.core.fields import Bare, listed, typed
from aes.core.source_file import size
from aes.core.text import as_text, digest, dumps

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
