"""The formats in which a report can be written, each imported only when it is used."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aes.core.errors import AesError
from aes.core.files import write_text
from aes.core.imports import own
from aes.report.report import Report

if TYPE_CHECKING:
    from aes.report.document import Document

_RENDERERS = {
    "json": "aes.report.json:render",
    "junit": "aes.report.junit:render",
    "markdown": "aes.report.markdown:render",
    "html": "aes.report.html.run:render",
}
_WRITEUP_RENDERERS = {"markdown": "aes.report.document_markdown:render", "html": "aes.report.document_html:render"}
_EXTENSIONS = {".json": "json", ".xml": "junit", ".md": "markdown", ".html": "html"}


def format_of(path: Path, among: Iterable[str] = _RENDERERS) -> str:
    """The format that a file's extension names. Raises `AesError` if it names none of those given."""
    known = {extension: name for extension, name in _EXTENSIONS.items() if name in among}
    if path.suffix.lower() not in known:
        raise AesError(f"{path}: a report's format comes from its extension. Use one of {', '.join(known)}.")
    return known[path.suffix.lower()]


def render(report: Report, format_: str) -> Iterable[str]:
    """The report's text, in pieces, so that a large one is never in memory whole."""
    pieces: Iterable[str] = own(_RENDERERS[format_])(report)
    return pieces


def render_document(writeup: "Document", data: Mapping[str, Any], format_: str) -> Iterable[str]:
    """The write-up's text, in pieces. Its JSON is `data`."""
    if format_ == "json":
        from aes.report.json import inert_json

        return [inert_json(data), "\n"]
    pieces: Iterable[str] = own(_WRITEUP_RENDERERS[format_])(writeup)
    return pieces


def save(report: Report, path: Path) -> None:
    """Replace the file in one step. Raises `AesError` for an unknown extension, or if it cannot be written."""
    write_text(path, render(report, format_of(path)))
