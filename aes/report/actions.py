"""Under GitHub Actions: the step's summary, and annotations on the lines of the cases."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path

from aes.core.text import clip, printable
from aes.report import figures, markdown, notices
from aes.report import wording as reasons
from aes.report.document import Level
from aes.report.notices import Notice
from aes.report.report import Report

_MOST_ANNOTATIONS = 10
_SUMMARY_BYTES = 1_000_000
"""GitHub drops the whole summary of a step that writes more than 1 MiB."""
_LEAST_BYTES = 20_000
_LONGEST_MESSAGE = 3000


def announce(report: Report, say: Callable[[str], None]) -> None:
    """Give `say` the workflow commands, and add the report to the step's summary. A failure there only warns."""
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for line in islice(_annotations(report), _MOST_ANNOTATIONS):
            say(line)
    add_to_summary(lambda most_bytes: markdown.render(report, most_bytes), say)


def add_to_summary(render: Callable[[int], Iterable[str]], say: Callable[[str], None]) -> None:
    """`render` gives Markdown of at most so many bytes. Where there is no summary, nothing is done."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    try:
        with open(path, "ab") as file:
            room = _SUMMARY_BYTES - file.tell()
            if room < _LEAST_BYTES:
                say(_workflow_command("warning", "The step's summary is full, so this report is not in it."))
            else:
                file.write(b"\n" + "".join(render(room)).encode())
    except OSError as error:
        say(_workflow_command("warning", f"Cannot write the step's summary to {path}: {error.strerror}."))


def _annotations(report: Report) -> Iterator[str]:
    fatal = [section for section in notices.sections(report) if section.level is Level.BAD]
    # The sections take turns, so that each is among the few annotations that GitHub shows.
    for one_of_each in zip_longest(*fatal):
        for section, notice in zip(fatal, one_of_each, strict=True):
            if notice:
                yield _annotation(notice, section.remedy)
    if report.gate.reasons and not fatal:
        yield _workflow_command("error", figures.headline(report), title="aes")


def _annotation(notice: Notice, remedy: str) -> str:
    case = notice.cases[0]
    place = {"file": _in_repository(case.file), "line": str(case.line or 1)} if case.file else {}
    details = clip("\n".join(notice.lines), _LONGEST_MESSAGE)
    message = "\n".join(filter(None, [details, notice.remedy, remedy]))
    return _workflow_command("error", message or notice.title, **place, title=reasons.one_line(notice.title, 200))


def _in_repository(file: str) -> str:
    """GitHub reads the path from the root of the checkout, wherever the step runs."""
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
