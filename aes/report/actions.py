"""Under GitHub Actions: the step's summary, and annotations on the lines of the cases."""

import os
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from aes.data.text import clip, printable
from aes.report import Report, figures, markdown, notices, reasons
from aes.report.notices import Tone

_MOST_ANNOTATIONS = 10
_SUMMARY_BYTES = 1_000_000
"""GitHub drops the whole summary of a step that writes more than 1 MiB."""
_LEAST_BYTES = 20_000
_LONGEST_MESSAGE = 3000


def announce(report: Report, say: Callable[[str], None]) -> None:
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for line in _annotations(report):
            say(line)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "ab") as file:
                if (room := _SUMMARY_BYTES - file.tell()) < _LEAST_BYTES:
                    say(_command("warning", "The step's summary is full, so this report is not in it."))
                else:
                    file.write(b"\n" + "".join(markdown.render(report, room)).encode())
        except OSError as error:
            say(_command("warning", f"Cannot write the step's summary to {summary}: {error.strerror}."))


def _annotations(report: Report) -> Iterator[str]:
    fatal = [section for section in notices.sections(report) if section.tone is Tone.BAD]
    # The kinds take turns, so that each is among the few that GitHub shows.
    turns = zip_longest(*(zip(section, [section.remedy] * _MOST_ANNOTATIONS, strict=False) for section in fatal))
    for notice, remedy in islice(filter(None, chain.from_iterable(turns)), _MOST_ANNOTATIONS):
        case = notice.cases[0]
        place = {"file": _in_repository(case.file), "line": str(case.line or 1)} if case.file else {}
        message = "\n".join(filter(None, [clip("\n".join(notice.lines), _LONGEST_MESSAGE), notice.remedy, remedy]))
        yield _command("error", message or notice.title, **place, title=reasons.one_line(notice.title, 200))
    if report.gate.reasons and not fatal:
        yield _command("error", figures.headline(report), title="aes")


def _in_repository(file: str) -> str:
    """GitHub reads the path from the root of the checkout, wherever the step runs."""
    path, root = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else file


def _command(name: str, message: str, **properties: str) -> str:
    given = ",".join(f"{key}={_data(v).replace(':', '%3A').replace(',', '%2C')}" for key, v in properties.items())
    return f"::{name}{' ' * bool(given)}{given}::{_data(message)}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")
