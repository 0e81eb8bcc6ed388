"""What a command found, as blocks that the terminal, Markdown and HTML can each show.

Every text is plain, and may be what a user or an agent wrote: each renderer escapes it. In a heading, a paragraph
or a bullet, words between backticks are shown as code. Put the worst news first, in the blocks and in their rows:
the terminal cuts a long list short unless it is verbose, and Markdown stops where a comment is full.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import islice
from typing import Any

from msgspec import Struct

from aes.core.result import CaseResult
from aes.core.verdict import Status

_NUMBER = re.compile(r"[-+−<>$]*[\d.,/]*\d ?(%|m?s|points)?|-|")


class Level(StrEnum):
    """How good or bad a result is, the worst first. Each format has its own colours for that."""

    BAD = "bad"
    """It makes the command fail."""
    WARN = "warn"
    GOOD = "good"
    PLAIN = "plain"
    """It asks nothing of the reader."""


def level_of(status: Status) -> Level:
    levels = {Status.PASSED: Level.GOOD, Status.SKIPPED: Level.PLAIN, Status.FAILED: Level.BAD, Status.ERROR: Level.BAD}
    return levels.get(status, Level.WARN)


class Heading(Struct, frozen=True):
    text: str
    level: Level = Level.PLAIN


class Paragraph(Struct, frozen=True):
    text: str


class Bullets(Struct, frozen=True):
    items: Sequence[str]


def titled_list(heading: str, items: Sequence[str], level: Level = Level.PLAIN) -> "list[Block]":
    """A heading with its bullets, or no blocks where there are no items."""
    return [Heading(heading, level), Bullets(items)] if items else []


class Code(Struct, frozen=True):
    """A command to paste, or lines of a file or a diff. It is never cut."""

    text: str
    language: str = ""
    """As Markdown names it, and `sh` for a command."""


class Cell(Struct, frozen=True):
    text: str
    level: Level = Level.PLAIN
    note: str = ""
    """What only HTML uses: a reason or an answer that a grid shows on a click, or a group's uncut name."""
    share: float = 0
    """For HTML, how much of a bar to fill."""


def share_cell(passed: int, total: int, note: str = "") -> Cell:
    """Return a cell such as `2/3`. It is good if all passed, bad if none did, and plain if the total is 0."""
    if not total:
        return Cell("0/0", note=note)
    level = {0: Level.BAD, total: Level.GOOD}.get(passed, Level.WARN)
    return Cell(f"{passed}/{total}", level, note, passed / total)


Rows = Sequence[Sequence[str | Cell]]


class Table(Struct, frozen=True):
    """Each row has a cell for each heading. A column of numbers is aligned to the right."""

    headings: Sequence[str]
    rows: Rows
    footer: str = ""

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]

    @property
    def holds_numbers(self) -> list[bool]:
        """For each column, whether all its cells are numbers. The first names its row, so it never counts."""
        cells = self.cells
        return [
            column > 0 and all(_NUMBER.fullmatch(row[column].text) for row in cells)
            for column in range(len(self.headings))
        ]


class Grid(Table, frozen=True):
    """A table of cases against columns, such as variants, which HTML can search and click.

    Each row is a case's name and then a `Cell` for each column, or `"-"` where the case was not run.
    """

    unchanged_rows: Rows = ()
    """Rows with no news, which only HTML shows."""


class Notice(Struct, frozen=True):
    """One item of a report, about one case or about several with one cause."""

    title: str
    cases: Sequence[CaseResult] = ()
    lines: Sequence[str] = ()
    """Details. Those that start with `- ` or `+ ` are a diff."""
    remedy: str = ""
    """A sentence that ends in `: ` and a command."""


class Section(Struct, frozen=True):
    """A run's notices of one kind. Iterating makes each notice, since most of a long section is never shown."""

    level: Level
    heading: str
    items: Collection[Any]
    notice_of: Callable[[Any], Notice]
    remedy: str = ""
    """As in a `Notice`."""
    most: int | None = None
    """How many of the items to show. None is all."""

    def __iter__(self) -> Iterator[Notice]:
        return map(self.notice_of, islice(self.items, self.most))

    @property
    def left_out(self) -> int:
        return 0 if self.most is None else max(len(self.items) - self.most, 0)


class Figures(Struct, frozen=True):
    """A run's numbers: a text for each label, and the results by category, tag and metric."""

    texts: Mapping[str, str]
    tables: Sequence[Table]


Block = Heading | Paragraph | Bullets | Code | Table | Section | Figures
"""Only `describe` makes the last two. In HTML they are part of the run viewer, `assets/run.html`."""


class Document(Struct, frozen=True):
    command: str
    """Such as `aes compare`."""
    conclusion: str
    """One sentence: the terminal's last line, and the title elsewhere."""
    level: Level
    blocks: Sequence[Block]
    decision: str = ""
    """For a run, why it is red or green. It follows the conclusion."""
    data: Mapping[str, Any] = {}
    """For a command other than a run, its JSON, with a `schema`. It may hold structs."""

    @property
    def text_blocks(self) -> list[Block]:
        """The blocks, without a grid that has rows only in HTML."""
        return [block for block in self.blocks if not isinstance(block, Grid) or block.rows]
