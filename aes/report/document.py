"""Whether something is good or bad news. Each format has its own colours for that."""

import re
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from aes.core.verdict import Status


class Level(StrEnum):
    BAD = "bad"
    """It makes the run red."""
    WARN = "warn"
    GOOD = "good"
    PLAIN = "plain"
    """It asks nothing of the reader."""


_OF_STATUS = {Status.PASSED: Level.GOOD, Status.SKIPPED: Level.PLAIN, Status.FAILED: Level.BAD, Status.ERROR: Level.BAD}


def level_of(status: Status) -> Level:
    return _OF_STATUS.get(status, Level.WARN)


def level_of_share(passed: int, total: int) -> Level:
    """Good if all passed, bad if none did, and plain if there was nothing to pass."""
    if not total:
        return Level.PLAIN
    if passed == total:
        return Level.GOOD
    return Level.WARN if passed else Level.BAD


_FIGURE = re.compile(r"[-+−<>$]*[\d.,/]*\d ?(%|m?s|points)?|-|")


class Heading(Struct, frozen=True):
    text: str
    level: Level = Level.PLAIN


class Paragraph(Struct, frozen=True):
    text: str
    level: Level = Level.PLAIN


class Bullets(Struct, frozen=True):
    items: Sequence[str]


class Code(Struct, frozen=True):
    """Text to paste, such as a command or a check. It is never cut."""

    text: str
    language: str = ""
    """As Markdown names it: `sh`, `yaml` or `diff`."""


class Cell(Struct, frozen=True):
    text: str
    level: Level = Level.PLAIN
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


class Document(Struct, frozen=True):
    command: str
    """Such as `aes compare`."""
    conclusion: str
    """One sentence: the terminal's last line, and the title elsewhere."""
    level: Level
    blocks: Sequence[Block]

    @property
    def news(self) -> list[Block]:
        """The blocks, without a grid that only HTML shows."""
        return [block for block in self.blocks if not isinstance(block, Grid) or block.as_table().rows]
