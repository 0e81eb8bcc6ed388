"""Plain text in columns."""

from rich.cells import cell_len

from aes.data.text import printable


def flat(text: str) -> str:
    return printable(" ".join(text.split()))


def aligned(rows: list[list[str]]) -> str:
    """Aligned columns, never cut: an id must be whole to be copied. A column with only a heading is left out."""
    cells = [["  " * cell.startswith("  ") + flat(cell) for cell in row] for row in rows]
    columns = [column for column in zip(*cells, strict=True) if any(column[len(rows) > 1 :])]
    widths = [max(map(cell_len, column)) for column in columns]
    return "\n".join(
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )
