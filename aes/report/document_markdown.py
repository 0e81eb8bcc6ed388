"""A write-up that fits a pull request's comment."""

from collections.abc import Iterable, Iterator

from aes.report.document import Block, Bullets, Code, Document, Grid, Heading, Level, Paragraph, Table
from aes.report.markdown import COMMENT_BYTES, fenced, in_cell, inline, line_start, size

_MOST_ROWS = 50
_LONGEST_CELL = 200
_SIGNS = {Level.BAD: "❌ ", Level.WARN: "⚠️ ", Level.GOOD: "✅ ", Level.PLAIN: ""}
_NO_ROOM = "… and more, for which there is no room. See it all with `--output report.html`.\n"


def render(writeup: Document, most_bytes: int = COMMENT_BYTES) -> Iterator[str]:
    title = f"## {_SIGNS[writeup.level]}{inline(writeup.command)}: {inline(writeup.conclusion)}\n\n"
    yield title
    room = most_bytes - size(title + _NO_ROOM)
    for block in writeup.news:
        text = "".join(_lines(block)) + "\n"
        room -= size(text)
        if room < 0:
            yield _NO_ROOM
            return
        yield text


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading():
            yield f"### {inline(block.text)}\n"
        case Paragraph():
            yield f"{line_start(block.text)}\n"
        case Bullets():
            for item in block.items[:_MOST_ROWS]:
                yield f"- {line_start(item, 500)}\n"
            yield from _left_out(len(block.items))
        case Code():
            yield fenced(block.text.rstrip("\n"), block.language)
        case Table():
            yield from _table(block)
        case Grid():
            yield from _table(block.as_table())


def _table(table: Table) -> Iterator[str]:
    yield _row(table.headings)
    yield "|" + "".join("--:|" if is_figure else "---|" for is_figure in table.holds_figures) + "\n"
    for row in table.cells[:_MOST_ROWS]:
        yield _row(cell.text for cell in row)
    yield from _left_out(len(table.rows))


def _row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(in_cell(text, _LONGEST_CELL) for text in texts)} |\n"


def _left_out(total: int) -> Iterator[str]:
    if total > _MOST_ROWS:
        yield f"\n… and {total - _MOST_ROWS:,} more.\n"
