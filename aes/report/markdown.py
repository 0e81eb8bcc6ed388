"""Markdown for a pull request: the decision, then the worst news, for as long as there is room."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from aes.data.text import clip, printable
from aes.report import Report, figures, notices, reasons
from aes.report.notices import Notice, Section, Tone

COMMENT_BYTES = 60_000
"""GitHub takes 65,536 characters, and a workflow may add some of its own."""
_MOST_ROWS = 25
_LONGEST_BLOCK = 4000
_CLOSING_BYTES = 500
"""What a section needs beside its notices: a heading, a count of what was cut, a remedy."""
_FOLD_FROM = 6
_INERT = re.compile(r"\(?(?:\$(?=\d))?(?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[.,;%/'\"+=…?-])*\)?[.,;:]?|`[^`|\\]+`[.,;:]?")


def render(report: Report, most_bytes: int = COMMENT_BYTES) -> Iterator[str]:
    title = "aes diff" if report.is_diff else "aes"
    head = f"## {'❌' if report.gate.exit_code else '✅'} {title}: {_text(figures.totals(report))}\n\n"
    head += f"**{_text(figures.headline(report))}**\n\n"
    tail = "".join(_figures(report))
    if _size(tail) > most_bytes // 2:
        tail = ""
    sections = notices.sections(report)
    room = most_bytes - _size(head + tail) - sum(_CLOSING_BYTES + _size(_remedy(s.remedy)) for s in sections)
    yield head
    for index, section in enumerate(sections):
        # No one section takes it all, so that a thousand failures do not hide the one safety event.
        share = room if index == len(sections) - 1 else room * 2 // 3
        entries = list(_entries(section, share))
        room -= sum(map(_size, entries))
        yield _section(section, entries)
    yield tail


def _size(text: str) -> int:
    return len(text.encode())


def _entries(section: Section, room: int) -> Iterator[str]:
    for notice in section:
        entry = _fatal(notice) if section.tone is Tone.BAD else _brief(notice)
        room -= _size(entry)
        if room < 0:
            return
        yield entry


def _section(section: Section, entries: list[str]) -> str:
    body = "".join(entries).rstrip("\n") + "\n\n"
    if cut := len(section.items) - len(entries):
        body += f"… and {cut:,} more, for which there is no room. See them all with `aes report -o report.html`.\n\n"
    if section.tone is Tone.BAD or len(entries) < _FOLD_FROM:
        return f"### {_text(section.heading, 120)}\n\n{body}{_remedy(section.remedy)}"
    folded = f"<details><summary>Show them</summary>\n\n{body}</details>\n\n"
    return f"### {_text(section.heading, 120)}\n\n{folded}{_remedy(section.remedy)}"


def _fatal(notice: Notice) -> str:
    place = f" ({_code(reasons.one_line(notice.place))})" if notice.place else ""
    return f"**{_text(notice.title)}**{place}\n\n{_block(notice.lines)}\n{_remedy(notice.remedy)}"


def _brief(notice: Notice) -> str:
    title = _text(notice.title, 2000)
    guard = "" if title[:1].isalpha() or title.startswith("`") else "&#8203;"  # Or "1." would start a list.
    return f"- {guard}{title}\n{_block(notice.lines, '  ')}"


def _remedy(remedy: str) -> str:
    sentence, _, command = remedy.partition(": ")
    return f"{sentence}: {_code(reasons.one_line(command, 1000))}\n\n" if remedy else ""


def _figures(report: Report) -> Iterator[str]:
    if rows := figures.figures(report):
        yield "### Figures\n\n"
        yield from (f"- **{_text(label)}:** {_text(text)}\n" for label, text in rows)
        yield "\n"
    for table in figures.tables(report.summary, _MOST_ROWS):
        yield f"| {table.title} | {table.unit.capitalize()} passed | Score |\n|---|--:|--:|\n"
        for name, group in table.rows:
            cell = _text(name, 60).replace("\\|", "\\ |").replace("|", "\\|")
            yield f"| {cell} | {group.passed}/{group.total} | {figures.score(group.score)} |\n"
        yield f"| … and {table.left_out:,} more, none of them worse | | |\n\n" if table.left_out else "\n"


def _text(text: str, most: int = 500) -> str:
    """One line. GitHub still finds mentions and links in escaped text, so every doubtful word becomes code."""
    words = printable(reasons.one_line(text, most)).split(" ")
    runs = groupby(words, lambda word: bool(_INERT.fullmatch(word)) and "www." not in word.lower())
    return " ".join(" ".join(run) if inert else _code(" ".join(run)) for inert, run in runs)


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    return f"{ticks} {printable(text)} {ticks}" if "`" in text else f"`{printable(text) or ' '}`"


def _block(lines: Sequence[str], margin: str = "") -> str:
    if not lines:
        return ""
    text = printable(clip("\n".join(lines), _LONGEST_BLOCK))
    fence = _ticks(text, 3)
    return "".join(f"{margin}{line}\n" for line in [f"{fence}diff", *text.split("\n"), fence])


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
