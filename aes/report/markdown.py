"""Markdown for a pull request: the decision, then the worst news, for as long as there is room."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from aes.core.text import clip, spell_controls
from aes.report import figures, notices
from aes.report import wording as reasons
from aes.report.document import Level
from aes.report.notices import Notice, Section
from aes.report.report import Report

COMMENT_BYTES = 60_000
"""GitHub takes 65,536 characters, and a workflow may add some of its own."""
_MOST_ROWS = 25
_LONGEST_BLOCK = 4000
_CLOSING_BYTES = 500
"""What a section needs beside its notices: a heading, a count of what was cut, a remedy."""
_FOLD_FROM = 6
_WORD = re.compile(r"`[^`]+`[.,;:]?(?= |$)|[^ ]+")
"""Code between backticks is one word, though it has spaces."""
_INERT_WORD = re.compile(
    r"""
    \(? (?:\$(?=\d))?                                       # an opening bracket, a price's dollar sign
    (?: [^\W_] | (?<=[^\W_])_(?=[^\W_]) | [.,;%/'"+=…?-] )*  # letters, digits, inner underscores, quiet marks
    \)? [.,;:]?
    | `[^`]+` [.,;:]?                                       # or a word that is code already
    """,
    re.VERBOSE,
)


def render(report: Report, most_bytes: int = COMMENT_BYTES) -> Iterator[str]:
    """At most `most_bytes` of UTF-8, which mention no one and link nowhere."""
    sign = "❌" if report.gate.exit_code else "✅"
    command = "aes diff" if report.is_diff else "aes"
    head = f"## {sign} {command}: {inline(figures.totals(report))}\n\n**{inline(figures.headline(report))}**\n\n"
    tail = "".join(_figures(report))
    if size(tail) > most_bytes // 2:
        tail = ""
    sections = notices.sections(report)
    closings = sum(_CLOSING_BYTES + size(_remedy(section.remedy)) for section in sections)
    room = most_bytes - size(head + tail) - closings
    yield head
    for section in sections:
        # No one section takes it all, so that a thousand failures do not hide the one safety event.
        share = room if section is sections[-1] else room * 2 // 3
        entries = list(_entries(section, share))
        room -= sum(map(size, entries))
        yield _section(section, entries)
    yield tail


def size(text: str) -> int:
    return len(text.encode())


def _entries(section: Section, room: int) -> Iterator[str]:
    """As many of the section's notices as fit in so many bytes."""
    for notice in section:
        entry = _fatal_entry(notice) if section.level is Level.BAD else _brief_entry(notice)
        room -= size(entry)
        if room < 0:
            return
        yield entry


def _section(section: Section, entries: list[str]) -> str:
    body = "".join(entries).rstrip("\n") + "\n\n"
    if cut := len(section.items) - len(entries):
        body += f"… and {cut:,} more, for which there is no room. See them all with `aes report -o report.html`.\n\n"
    if section.level is not Level.BAD and len(entries) >= _FOLD_FROM:
        body = f"<details><summary>Show them</summary>\n\n{body}</details>\n\n"
    return f"### {inline(section.heading, 120)}\n\n{body}{_remedy(section.remedy)}"


def _fatal_entry(notice: Notice) -> str:
    place = f" ({_code(reasons.one_line(notice.place))})" if notice.place else ""
    return f"**{inline(notice.title)}**{place}\n\n{_diff_block(notice.lines)}\n{_remedy(notice.remedy)}"


def _brief_entry(notice: Notice) -> str:
    return f"- {line_start(notice.title)}\n{_diff_block(notice.lines, '  ')}"


def _remedy(remedy: str) -> str:
    if not remedy:
        return ""
    sentence, _, command = remedy.partition(": ")
    return f"{sentence}: {_code(reasons.one_line(command, 1000))}\n\n"


def _diff_block(lines: Sequence[str], margin: str = "") -> str:
    return fenced(clip("\n".join(lines), _LONGEST_BLOCK), "diff", margin) if lines else ""


def _figures(report: Report) -> Iterator[str]:
    if rows := figures.figures(report):
        yield "### Figures\n\n"
        for label, text in rows:
            yield f"- **{inline(label)}:** {inline(text)}\n"
        yield "\n"
    for table in figures.group_tables(report.summary, _MOST_ROWS):
        yield f"| {table.title} | {table.unit.capitalize()} passed | Score |\n|---|--:|--:|\n"
        for name, group in table.rows:
            yield f"| {in_cell(name, 60)} | {group.passed}/{group.total} | {figures.score(group.score)} |\n"
        if table.left_out:
            yield f"| … and {table.left_out:,} more, none of them worse | | |\n"
        yield "\n"


def inline(text: str, most: int = 500) -> str:
    """Any text as one line. GitHub still finds mentions and links in escaped text, so a doubtful word becomes code."""
    words = _WORD.findall(spell_controls(reasons.one_line(text, most)))
    parts = []
    for is_inert, run in groupby(words, _is_inert):
        phrase = " ".join(run)
        parts.append(phrase if is_inert else _code(phrase))
    return " ".join(parts)


def line_start(text: str, most: int = 2000) -> str:
    """`inline`, for the start of a line, where "1." would begin a list."""
    line = inline(text, most)
    return line if line[:1].isalpha() or line.startswith("`") else f"&#8203;{line}"


def in_cell(text: str, most: int) -> str:
    """`inline`, for a table."""
    return inline(text, most).replace("\\|", "\\ |").replace("|", "\\|")


def fenced(text: str, language: str, margin: str = "") -> str:
    """Any text as a block of code."""
    text = spell_controls(text)
    fence = _backticks_around(text, least=3)
    return "".join(f"{margin}{line}\n" for line in [fence + language, *text.split("\n"), fence])


def _is_inert(word: str) -> bool:
    return bool(_INERT_WORD.fullmatch(word)) and "www." not in word.lower()


def _code(text: str) -> str:
    if "`" not in text:
        return f"`{spell_controls(text) or ' '}`"
    backticks = _backticks_around(text, least=1)
    return f"{backticks} {spell_controls(text)} {backticks}"


def _backticks_around(text: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
