"""Markdown files with `evals` in their front matter. The body is the input, and every question must get a yes."""

import re
from collections.abc import Iterator
from pathlib import Path

from aes.cases.draft import Draft, Origin, Reading, readable
from aes.core.errors import suggestion
from aes.core.fields import Location
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_BYTES, Document

_OPENS = re.compile(r"\s*---[ \t]*\n")
_CLOSES = re.compile(r"(?m)^(---|\.\.\.)[ \t]*$")
_EVALS = re.compile(r"(?mi)^[\"']?evals?[\"']?[ \t]*:")


def read(path: Path, named: bool, reading: Reading) -> Iterator[Draft]:
    text = read_text(path, MAX_BYTES)
    start = _OPENS.match(text)
    end = start and _CLOSES.search(text, start.end())
    if not start or not _EVALS.search(text, 0, end.start() if end else len(text)):
        if named:
            reading.report(Origin(shown(path), 1), "the file has no `evals` in its front matter. Add some.")
        return
    if not end:
        reading.report(Origin(shown(path), 1), "the front matter never ends. Add a line of --- below it.")
        return
    document = Document(path, text[: end.start()])
    reading.add(document.problems)
    head = document.values[0]
    origin = Origin.top(document).at("evals")
    if not isinstance(head, dict) or "evals" not in head:
        key = next((key for key in head if key.lower().startswith("eval")), "")
        reading.report(Origin.top(document).at(key), f'unknown key "{key}". {suggestion(key, ["evals"])}')
        return
    if not (body := text[end.end() :].strip()):
        reading.report(origin, "the body is the input, and it is empty. Write it below the front matter.")
        return
    evals = head["evals"]
    origins: dict[Location, Origin] = {("expect",): origin}
    if not isinstance(evals, dict):
        evals = {"questions": evals}
        origins["expect", "questions"] = origin
    yield Draft({"id": readable(path.stem), "input": body, "expect": evals}, origin, origin.problem("").line, origins)
