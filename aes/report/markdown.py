"""Renders a `Document` as Markdown for a pull request: the conclusion, then the worst results that fit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from msgspec.structs import replace

from aes.core.text import clip, spell_controls
from aes.report.describe import Limits, describe
from aes.report.document import (
    Block,
    Bullets,
    Code,
    Document,
    Figures,
    Heading,
    Level,
    Notice,
    Paragraph,
    Section,
    Table,
)
from aes.report.report import Report
from aes.report.wording import notice_place, one_line

_COMMENT_BYTES = 60_000
"""GitHub takes 65,536 characters, and a workflow may add some of its own."""
_MOST_ROWS = 50
_LONGEST_DETAILS = 16_000
_FOLD_FROM = 6
_FOLDED = "<details><summary>Show them</summary>\n\n{}</details>\n\n"
_NO_ROOM = "… and more, for which there is no room. See it all with `--output report.html`.\n"
_SIGNS = {Level.BAD: "❌ ", Level.WARN: "⚠️ ", Level.GOOD: "✅ ", Level.PLAIN: ""}
_WORD = re.compile(r"`[^`]+`[.,;:]?(?= |$)|[^ ]+")
"""Code between backticks is one word, though it has spaces."""
_SAFE_WORD = re.compile(
    r"""
    \(? (?:\$(?=\d))?                                       # an opening bracket, a price's dollar sign
    (?: [^\W_] | (?<=[^\W_])_(?=[^\W_]) | [.,;%/'"+=…?-] )*  # letters, digits, inner underscores, quiet marks
    \)? [.,;:]?
    | `[^`]+` [.,;:]?                                       # or a word that is code already
    """,
    re.VERBOSE,
)


def render(subject: Report | Document, most_bytes: int = _COMMENT_BYTES) -> Iterator[str]:
    """Markdown of at most `most_bytes` of UTF-8, which mentions no one and links nowhere."""
    document = describe(subject, Limits(rows=25, is_brief=True)) if isinstance(subject, Report) else subject
    title = f"## {_SIGNS[document.level]}{_inline(document.command)}: {_inline(document.conclusion)}\n\n"
    if document.decision:
        title += f"**{_inline(document.decision)}**\n\n"
    yield title
    room = most_bytes - _size(title + _NO_ROOM)
    for text in _blocks(document.text_blocks, room):
        room -= _size(text)
        if room < 0:
            yield _NO_ROOM
            return
        yield text


def _size(text: str) -> int:
    return len(text.encode())


def _blocks(blocks: Sequence[Block], room: int) -> list[str]:
    """The text of each block. The sections' notices share the bytes that the rest leaves, and get at least half."""
    texts = list(map(_block, blocks))
    sections = {index: block for index, block in enumerate(blocks) if isinstance(block, Section)}
    reserved = min(sum(map(_size, texts)), room // 2)
    spare = room - reserved - _size(_FOLDED) * len(sections)
    for index, section in sections.items():
        # No one section takes it all, so that a thousand failures do not hide the one safety event.
        notices = list(_notices(section, spare if index == max(sections) else spare * 2 // 3))
        spare -= sum(map(_size, notices))
        texts[index] = _section(section, notices)
    return texts


def _block(block: Block) -> str:
    """A block's text, which ends in an empty line. A section comes without its notices."""
    match block:
        case Heading():
            return f"### {_inline(block.text)}\n\n"
        case Paragraph():
            return f"{_line_start(block.text, 2000)}\n\n"
        case Bullets():
            return _first_rows((f"- {_line_start(item, 500)}\n" for item in block.items), len(block.items))
        case Code():
            return _fenced(block.text.rstrip("\n"), block.language) + "\n"
        case Table():
            rule = "".join("--:|" if is_number else "---|" for is_number in block.holds_numbers)
            rows = [[cell.text for cell in row] for row in block.cells]
            if block.footer:
                rows.append([block.footer] + [""] * (len(block.headings) - 1))
            return f"{_table_row(block.headings)}|{rule}\n{_first_rows(map(_table_row, rows), len(rows))}"
        case Section():
            return _section(block, [])
        case Figures():
            items = "".join(f"- **{_inline(label)}:** {_inline(text)}\n" for label, text in block.texts.items())
            tables = [replace(table, headings=list(map(str.capitalize, table.headings))) for table in block.tables]
            return (f"### Figures\n\n{items}\n" if items else "") + "".join(map(_block, tables))


def _first_rows(lines: Iterable[str], total: int) -> str:
    """The first lines of a list or a table, and how many more there are."""
    more = f"\n… and {total - _MOST_ROWS:,} more.\n" if total > _MOST_ROWS else ""
    return "".join(islice(lines, _MOST_ROWS)) + more + "\n"


def _table_row(texts: Sequence[str]) -> str:
    cells = (_inline(text, 200).replace("\\|", "\\ |").replace("|", "\\|") for text in texts)
    return f"| {' | '.join(cells)} |\n"


def _section(section: Section, notices: list[str]) -> str:
    body = "".join(notices).rstrip("\n") + "\n\n"
    if cut := len(section.items) - len(notices):
        body += f"… and {cut:,} more, for which there is no room. See them all with `aes report -o report.html`.\n\n"
    if section.level is not Level.BAD and len(notices) >= _FOLD_FROM:
        body = _FOLDED.format(body)
    return f"### {_inline(section.heading, 120)}\n\n{body}{_remedy(section.remedy)}"


def _notices(section: Section, room: int) -> Iterator[str]:
    """As many of the section's notices as fit in so many bytes."""
    for notice in section:
        text = _notice(notice, section.level)
        room -= _size(text)
        if room < 0:
            return
        yield text


def _notice(notice: Notice, level: Level) -> str:
    """Return a notice as Markdown: a paragraph at the level `BAD`, and otherwise a bullet."""
    margin = "" if level is Level.BAD else "  "
    details = _fenced(clip("\n".join(notice.lines), _LONGEST_DETAILS), "diff", margin) if notice.lines else ""
    if level is not Level.BAD:
        return f"- {_line_start(notice.title, 2000)}\n{details}"
    place = f" ({_code(one_line(notice_place(notice)))})" if notice_place(notice) else ""
    return f"**{_inline(notice.title)}**{place}\n\n{details}\n{_remedy(notice.remedy)}"


def _remedy(remedy: str) -> str:
    sentence, _, command = remedy.partition(": ")
    return f"{sentence}: {_code(one_line(command, 1000))}\n\n" if remedy else ""


def _inline(text: str, most: int = 500) -> str:
    """Any text as one line. GitHub still finds mentions and links in escaped text, so a doubtful word becomes code."""
    words = _WORD.findall(spell_controls(one_line(text, most)))
    phrases = [(is_safe, " ".join(run)) for is_safe, run in groupby(words, _is_safe)]
    return " ".join(phrase if is_safe else _code(phrase) for is_safe, phrase in phrases)


def _is_safe(word: str) -> bool:
    return bool(_SAFE_WORD.fullmatch(word)) and "www." not in word.lower()


def _line_start(text: str, most: int) -> str:
    """Escape text as `_inline` does, for the start of a line, where "1." would begin a list."""
    line = _inline(text, most)
    return line if line[:1].isalpha() or line.startswith("`") else f"&#8203;{line}"


def _fenced(text: str, language: str, margin: str = "") -> str:
    """Any text as a block of code."""
    fence = _backticks_around(text, least=3)
    return "".join(f"{margin}{line}\n" for line in [fence + language, *spell_controls(text).split("\n"), fence])


def _code(text: str) -> str:
    backticks = _backticks_around(text, least=1)
    padded = f" {text} " if "`" in text else text
    return f"{backticks}{spell_controls(padded) or ' '}{backticks}"


def _backticks_around(text: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
