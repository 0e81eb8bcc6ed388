"""Under GitHub Actions: the step's summary, and annotations on the lines of the cases."""

import os
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from aes.core.text import clip, printable
from aes.report import markdown
from aes.report.describe import Limits, describe
from aes.report.document import Document, Level, Notice, Section
from aes.report.report import Report
from aes.report.wording import one_line

_MOST_ANNOTATIONS = 10
_SUMMARY_BYTES = 1_000_000
"""GitHub drops the whole summary of a step that writes more than 1 MiB."""
_LEAST_BYTES = 20_000
_LONGEST_MESSAGE = 3000


def publish(subject: Report | Document) -> list[str]:
    """Add to the step's summary, if there is one, and return the workflow commands to print.

    A summary that is full or cannot be written gives a warning among them.
    """
    commands = []
    if isinstance(subject, Report) and os.environ.get("GITHUB_ACTIONS") == "true":
        commands = list(islice(_annotations(describe(subject, Limits())), _MOST_ANNOTATIONS))
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if path and (problem := _add_to_summary(subject, path)):
        commands.append(_workflow_command("warning", problem))
    return commands


def _add_to_summary(subject: Report | Document, path: str) -> str:
    """Append as much Markdown as fits. Returns why none was written, or an empty text."""
    try:
        with open(path, "ab") as file:
            room = _SUMMARY_BYTES - file.tell()
            if room < _LEAST_BYTES:
                return "The step's summary is full, so this report is not in it."
            file.write(b"\n" + "".join(markdown.render(subject, room)).encode())
    except OSError as error:
        return f"Cannot write the step's summary to {path}: {error.strerror}."
    return ""


def _annotations(document: Document) -> Iterator[str]:
    bad = [block for block in document.blocks if isinstance(block, Section) and block.level is Level.BAD]
    # The sections take turns, so that each is among the few annotations that GitHub shows.
    for notices in zip_longest(*bad):
        for notice, section in zip(notices, bad, strict=True):
            if notice:
                yield _annotation(notice, section)
    if document.level is Level.BAD and not bad:
        yield _workflow_command("error", document.decision, title="aes")


def _annotation(notice: Notice, section: Section) -> str:
    case = notice.cases[0]
    place = {"file": _in_repository(case.file), "line": str(case.line or 1)} if case.file else {}
    details = clip("\n".join(notice.lines), _LONGEST_MESSAGE)
    message = "\n".join(filter(None, [details, notice.remedy, section.remedy]))
    return _workflow_command("error", message or notice.title, **place, title=one_line(notice.title, 200))


def _in_repository(file: str) -> str:
    """The path from the root of the checkout, which is how GitHub reads it wherever the step runs."""
    path = Path(file).resolve()
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else file


def _workflow_command(name: str, message: str, **properties: str) -> str:
    given = ",".join(f"{key}={_escaped_property(value)}" for key, value in properties.items())
    head = f"{name} {given}" if given else name
    return f"::{head}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _escaped_property(text: str) -> str:
    return _escaped(text).replace(":", "%3A").replace(",", "%2C")
