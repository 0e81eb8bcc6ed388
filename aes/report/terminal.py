"""Text for a terminal: a `Document`, and aligned columns."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from aes.core.result import Run
from aes.core.text import printable
from aes.core.verdict import Status
from aes.report import wording
from aes.report.describe import Limits, describe
from aes.report.document import (
    Block,
    Bullets,
    Code,
    Document,
    Figures,
    Heading,
    Level,
    Paragraph,
    Section,
    Table,
    level_of,
)
from aes.report.report import Report

Styled = tuple[str, str]
"""A text and its style, as rich names styles."""
_COLOURS = {Level.BAD: "red", Level.WARN: "yellow", Level.GOOD: "green", Level.PLAIN: ""}
_RUN_LIMITS = Limits(notices=10, plain_notices=3, names=10, all_figures=False, is_brief=True)
_DIFF_LIMITS = Limits(notices=50, plain_notices=50, names=50, all_figures=False, is_brief=True)
_MOST_BULLETS = 10
_MOST_ROWS = 20
_STATUS_WIDTH = 8


class Screen:
    """Writes escaped lines to standard output, in colour only for a terminal that wants it."""

    def __init__(self) -> None:
        self._ellipsis = "…" if (sys.stdout.encoding or "utf-8").lower().startswith("utf") else "..."
        self._has_colour = (sys.stdout.isatty() or "FORCE_COLOR" in os.environ) and _wants_colour()
        self.wants_gap = False
        """An empty line comes before the next line."""

    def line(self, *parts: str | Styled, style: str = "", indent: int = 0, gap: bool = False) -> None:
        """Write texts, each in its own style or else in `style`. A line break inside one keeps the indent."""
        if gap or self.wants_gap:
            sys.stdout.write("\n")
        self.wants_gap = False
        margin = " " * indent
        styled = [(part, style) if isinstance(part, str) else part for part in ((margin, ""), *parts)]
        whole = "".join(text for text, _ in styled)
        shown = printable(whole)  # Two harmless parts can add up to a CI command, so it is the whole line that counts.
        if self._has_colour and shown == whole:
            from rich.style import Style

            shown = "".join(Style.parse(style).render(text) for text, style in styled)
        sys.stdout.write(shown.replace("\n", f"\n{margin}").replace("…", self._ellipsis) + "\n")

    def details(self, lines: Iterable[str], indent: int) -> None:
        """Write lines, of which those that start with `- ` or `+ ` are a diff."""
        for line in lines:
            self.line(line, style={"- ": "red", "+ ": "green"}.get(line[:2], ""), indent=indent)


def _wants_colour() -> bool:
    from rich.console import Console

    console = Console()
    return bool(console.color_system) and not console.no_color


def show(subject: Report | Document, *, verbose: bool = False) -> None:
    """Print a run's report or a document on standard output. The last line is its conclusion."""
    screen = Screen()
    if isinstance(subject, Document):
        document = subject
    elif verbose:
        _every_case(screen, subject.run)
        document = describe(subject, Limits(names=None, drifts=None))
    else:
        document = describe(subject, _DIFF_LIMITS if subject.is_diff else _RUN_LIMITS)
    blocks = document.text_blocks
    for previous, block in zip([None, *blocks], blocks, strict=False):
        is_introduced = isinstance(previous, Paragraph) and isinstance(block, Bullets | Code)
        screen.wants_gap = not is_introduced and not isinstance(previous, Heading)
        _block(screen, block, verbose)
    if document.decision:
        screen.line((document.conclusion, "bold"), " ", (document.decision, _bold(document.level)), gap=True)
    else:
        screen.line(flat(document.conclusion), style=_bold(document.level), gap=True)


def _every_case(screen: Screen, run: Run) -> None:
    screen.wants_gap = True
    for case in run:
        name = wording.one_line(wording.case_name(case.key))
        counts = f"  {wording.trials_passed(case)}" if len(case.trials) > 1 else ""
        screen.line(styled_status(case.status, _STATUS_WIDTH), name, (counts, "dim"))
        answer = case.representative_trial.output if case.representative_trial else ""
        if answer or case.reason:
            screen.line(answer or case.reason, indent=_STATUS_WIDTH)


def _block(screen: Screen, block: Block, verbose: bool) -> None:
    match block:
        case Heading():
            screen.line(flat(block.text), style=_bold(block.level))
        case Paragraph():
            screen.line(block.text)
        case Bullets():
            shown = block.items if verbose else block.items[:_MOST_BULLETS]
            for item in shown:
                screen.line(item, indent=2)
            _left_out(screen, len(block.items) - len(shown), indent=2)
        case Code():
            screen.line(block.text.rstrip("\n"), style="cyan", indent=4)
        case Table():
            _table(screen, block, verbose)
        case Section():
            _section(screen, block)
        case Figures():
            for table in block.tables:
                _table(screen, table, verbose)
                screen.wants_gap = True
            width = max(map(len, block.texts), default=0)
            for label, text in block.texts.items():
                screen.line((f"{label:{width}}  ", "dim"), text)


def _section(screen: Screen, section: Section) -> None:
    """Print a section: at the level `BAD` a paragraph for each notice, and otherwise a list under its heading."""
    style = _bold(section.level)
    is_bad = section.level is Level.BAD
    if not is_bad:
        screen.line(f"{section.heading}:", style=style)
    for notice in section:
        title = notice.title.replace("\n", " ")
        if is_bad:
            screen.line((title, style), (f"  {wording.notice_place(notice)}".rstrip(), "dim"), gap=True)
        else:
            screen.line(title, indent=2)
        screen.details(notice.lines, indent=2 if is_bad else 4)
        if notice.remedy:
            screen.line(notice.remedy, indent=2)
    more = f"… and {section.left_out:,} more"
    if section.left_out and is_bad:
        screen.line(f"{more}, of {section.heading} in all. See them with --verbose.", style=style, gap=True)
    elif section.left_out:
        screen.line(more, style="dim", indent=2)
    if section.remedy:
        screen.line(section.remedy, style="bold")


def _table(screen: Screen, table: Table, verbose: bool) -> None:
    shown = table.cells if verbose else table.cells[:_MOST_ROWS]
    headings = [(heading, "dim") for heading in table.headings]
    rows = [[(cell.text, _COLOURS[cell.level]) for cell in row] for row in shown]
    for parts in align([headings, *rows], table.holds_numbers):
        screen.line(*parts)
    _left_out(screen, len(table.rows) - len(shown))
    if table.footer:
        screen.line(table.footer, style="dim")


def _left_out(screen: Screen, number: int, indent: int = 0) -> None:
    if number:
        screen.line(f"… and {number:,} more. See them with --verbose.", style="dim", indent=indent)


def align(rows: Sequence[Sequence[Styled]], to_the_right: Sequence[bool]) -> Iterator[list[Styled]]:
    """Each row with the spaces that align its columns. No cell is cut or wrapped: an id must be whole to be copied."""
    from rich.cells import cell_len

    rows = [[(flat(text), style) for text, style in row] for row in rows]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    for row in rows:
        parts: list[Styled] = []
        for (text, style), width, is_right in zip(row, widths, to_the_right, strict=True):
            space = " " * (width - cell_len(text))
            parts += [(space, ""), (text, style), ("  ", "")] if is_right else [(text, style), (f"{space}  ", "")]
        while parts and not parts[-1][0].strip():
            parts.pop()
        yield parts


def flat(text: str) -> str:
    """The whole text on one line, with its control characters spelled out."""
    return printable(" ".join(text.split()))


def styled_status(status: Status, width: int = 0) -> Styled:
    return status.ljust(width), _COLOURS[level_of(status)] or "dim"


def _bold(level: Level) -> str:
    return f"bold {_COLOURS[level]}".rstrip()
