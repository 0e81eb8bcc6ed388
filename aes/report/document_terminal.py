"""A write-up on standard output. Its last line is the conclusion."""

from aes.report.document import Block, Bullets, Cell, Code, Document, Grid, Heading, Paragraph, Table
from aes.report.screen import COLOURS, Screen, Styled, bold, flat, padding, width_of

_MOST_BULLETS = 10
_MOST_ROWS = 20


def show(writeup: Document, *, verbose: bool = False) -> None:
    screen = Screen()
    previous: Block | None = None
    for block in writeup.news:
        goes_with_previous = isinstance(previous, Heading) or (
            isinstance(previous, Paragraph) and isinstance(block, Bullets | Code)
        )
        if not goes_with_previous:
            screen.line()
        _block(screen, block, verbose)
        previous = block
    screen.line()
    screen.line((flat(writeup.conclusion), bold(writeup.level)))
    screen.flush()


def _block(screen: Screen, block: Block, verbose: bool) -> None:
    match block:
        case Heading():
            screen.line((flat(block.text), bold(block.level)))
        case Paragraph():
            screen.line((block.text, COLOURS[block.level]))
        case Bullets():
            shown = block.items if verbose else block.items[:_MOST_BULLETS]
            for item in shown:
                screen.line(item, indent=2)
            _left_out(screen, len(block.items) - len(shown), indent=2)
        case Code(language="diff"):
            screen.details(block.text.rstrip("\n").split("\n"), indent=4)
        case Code():
            screen.line((block.text.rstrip("\n"), "cyan"), indent=4)
        case Table():
            _table(screen, block, verbose)
        case Grid():
            _table(screen, block.as_table(), verbose)


def _table(screen: Screen, table: Table, verbose: bool) -> None:
    body = table.cells if verbose else table.cells[:_MOST_ROWS]
    rows: list[list[Styled]] = [[(flat(heading), "dim") for heading in table.headings]]
    rows += [[_styled(cell) for cell in row] for row in body]
    widths = [max(width_of(text) for text, _ in column) for column in zip(*rows, strict=True)]
    holds_figures = table.holds_figures
    for row in rows:
        parts: list[Styled] = []
        for (text, style), width, is_figure in zip(row, widths, holds_figures, strict=True):
            space = padding(text, width)
            before, after = (space, "") if is_figure else ("", space)
            parts += [(before, ""), (text, style), (f"{after}  ", "")]
        while parts and not parts[-1][0].strip():
            parts.pop()
        screen.line(*parts)
    _left_out(screen, len(table.rows) - len(body), indent=0)


def _styled(cell: Cell) -> Styled:
    return flat(cell.text), COLOURS[cell.level]


def _left_out(screen: Screen, number: int, indent: int) -> None:
    if number:
        screen.line((f"… and {number:,} more. See them with --verbose.", "dim"), indent=indent)
