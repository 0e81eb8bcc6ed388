"""Text for a terminal: lines that stay text whatever is in them, and aligned columns."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from aes.core.text import printable
from aes.core.verdict import Status
from aes.report.document import Level, level_of

if TYPE_CHECKING:
    from rich.console import Console

Styled = tuple[str, str]
"""A text and its style, as rich names styles."""
COLOURS = {Level.BAD: "red", Level.WARN: "yellow", Level.GOOD: "green", Level.PLAIN: ""}
_SIGN_COLOURS = {"- ": "red", "+ ": "green"}


class Screen:
    """Standard output. It is coloured only for a terminal that wants colour."""

    def __init__(self) -> None:
        self._file = sys.stdout
        self._is_unicode = (self._file.encoding or "utf-8").lower().startswith("utf")
        self._console = _colour_console() if self._file.isatty() or "FORCE_COLOR" in os.environ else None

    def line(self, *parts: str | Styled, indent: int = 0) -> None:
        """Write texts, each alone or with its style. A line break inside one keeps the indent."""
        margin = " " * indent
        styled = [(part, "") if isinstance(part, str) else part for part in (margin, *parts)]
        whole = "".join(text for text, _ in styled)
        # Two harmless parts can add up to a CI command, so it is the whole line that counts.
        if not self._console or printable(whole) != whole:
            self._file.write(self._fit(printable(whole), margin) + "\n")
            return
        from rich.text import Text

        with self._console.capture() as captured:  # Left to print, rich would exit with 1 on a closed pipe.
            self._console.print(Text.assemble(*((self._fit(text, margin), style) for text, style in styled)))
        self._file.write(captured.get())

    def details(self, lines: Iterable[str], indent: int) -> None:
        """Write lines, of which those that start with `- ` or `+ ` are a diff."""
        for line in lines:
            self.line((line, _SIGN_COLOURS.get(line[:2], "")), indent=indent)

    def flush(self) -> None:
        self._file.flush()

    def _fit(self, text: str, margin: str) -> str:
        text = text.replace("\n", f"\n{margin}")
        return text if self._is_unicode else text.replace("…", "...")


def _colour_console() -> "Console | None":
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    return console if console.color_system and not console.no_color else None


def bold(level: Level) -> str:
    """The style of a heading."""
    return f"bold {COLOURS[level]}".rstrip()


def styled_status(status: Status, width: int = 0) -> Styled:
    return status.ljust(width), COLOURS[level_of(status)] or "dim"


def flat(text: str) -> str:
    """A text on one line, and whole."""
    return printable(" ".join(text.split()))


def width_of(text: str) -> int:
    """How many columns of a terminal the text fills."""
    from rich.cells import cell_len

    return cell_len(text)


def padding(text: str, width: int) -> str:
    return " " * (width - width_of(text))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, never cut: an id must be whole to be copied. A column with only a heading is left out."""
    cells = [[f"  {flat(cell)}" if cell.startswith("  ") else flat(cell) for cell in row] for row in rows]
    first_of_body = 1 if len(rows) > 1 else 0
    columns = [column for column in zip(*cells, strict=True) if any(column[first_of_body:])]
    widths = [max(map(width_of, column)) for column in columns]
    lines = []
    for row in zip(*columns, strict=True):
        padded = [cell + padding(cell, width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
