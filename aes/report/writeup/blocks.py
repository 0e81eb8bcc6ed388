"""The parts of a write-up.

Every text is plain, and may be what a user or an agent wrote: each renderer escapes it. In a heading, a paragraph
or a bullet, words between backticks are shown as code. Put the worst news first, in the blocks and in their rows:
the terminal cuts a long list short unless it is verbose, and Markdown stops where a comment is full.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from aes.report.tone import Tone

_FIGURE = re.compile(r"[-+−<>$]*[\d.,/]*\d ?(%|m?s|points)?|-|")


class Heading(Struct, frozen=True):
    text: str
    tone: Tone = Tone.PLAIN


class Paragraph(Struct, frozen=True):
    text: str
    tone: Tone = Tone.PLAIN


class Bullets(Struct, frozen=True):
    items: Sequence[str]


class Code(Struct, frozen=True):
    """Text to paste, such as a command or a check. It is never cut."""

    text: str
    language: str = ""
    """As Markdown names it: `sh`, `yaml` or `diff`."""


class Cell(Struct, frozen=True):
    text: str
    tone: Tone = Tone.PLAIN
    note: str = ""
    """For a grid in HTML, what is shown when the cell is chosen, such as a reason or an answer."""


class Table(Struct, frozen=True):
    """Each row has a cell for each heading. A column of figures is aligned to the right."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]

    @property
    def holds_figures(self) -> list[bool]:
        """For each column. The first names its row, and never does."""
        cells = self.cells
        return [
            column > 0 and all(_FIGURE.fullmatch(row[column].text) for row in cells)
            for column in range(len(self.headings))
        ]


class GridRow(Struct, frozen=True):
    name: str
    cells: Sequence[Cell | None]
    """One for each column. None is where the case was not run."""
    is_minor: bool = False
    """It has no news, so only HTML shows it."""


class Grid(Struct, frozen=True):
    """Cases against columns, such as variants or faults. HTML can search it, and the others show it as a table."""

    columns: Sequence[str]
    rows: Sequence[GridRow]

    def as_table(self) -> Table:
        shown = (row for row in self.rows if not row.is_minor)
        rows: list[list[str | Cell]] = [[row.name, *(cell or "-" for cell in row.cells)] for row in shown]
        return Table(["case", *self.columns], rows)


Block = Heading | Paragraph | Bullets | Code | Table | Grid


class Writeup(Struct, frozen=True):
    command: str
    """Such as `aes compare`."""
    conclusion: str
    """One sentence: the terminal's last line, and the title elsewhere."""
    tone: Tone
    blocks: Sequence[Block]

    @property
    def news(self) -> list[Block]:
        """The blocks, without a grid that only HTML shows."""
        return [block for block in self.blocks if not isinstance(block, Grid) or block.as_table().rows]
