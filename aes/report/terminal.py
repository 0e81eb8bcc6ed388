"""The terminal report: failures first, and short."""

from itertools import islice

from aes.data.text import printable
from aes.report import Report, figures, notices, reasons
from aes.report.notices import Section, Tone
from aes.report.screen import STATUS_STYLES, Screen

_MOST_NOTICES = 10
_MOST_PLAIN = 3
_MOST_IN_A_DIFF = 50
_MOST_ROWS = 15
_STYLES = {Tone.BAD: "bold red", Tone.WARN: "bold yellow", Tone.GOOD: "bold green", Tone.PLAIN: "bold"}


def show(report: Report, *, verbose: bool = False) -> None:
    screen = Screen()
    if verbose:
        _every_case(screen, report)
    most = None if verbose else _MOST_IN_A_DIFF if report.is_diff else _MOST_NOTICES
    for section in notices.sections(report, most):
        quiet = section.tone is Tone.PLAIN and most == _MOST_NOTICES
        _section(screen, section, _MOST_PLAIN if quiet else most)
    if verbose or not report.is_diff:
        for table in figures.tables(report.summary, None if verbose else _MOST_ROWS):
            _table(screen, table)
    if rows := figures.figures(report):
        screen.line()
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            screen.line((f"{label:{width}}  ", "dim"), text)
    screen.line()
    style = "bold red" if report.gate.exit_code else "bold green"
    screen.line((figures.totals(report), "bold"), " ", (figures.headline(report), style))
    screen.flush()


def _every_case(screen: Screen, report: Report) -> None:
    screen.line()
    for case in report.run:
        counts = f"  {reasons.tally(case)}" if len(case.trials) > 1 else ""
        status = (f"{case.status:8}", STATUS_STYLES.get(case.status, "yellow"))
        screen.line(status, reasons.one_line(reasons.name(case.key)), (counts, "dim"))
        if text := (case.telling and case.telling.output) or case.reason:
            screen.line(text, indent=8)


def _section(screen: Screen, section: Section, most: int | None) -> None:
    fatal, style = section.tone is Tone.BAD, _STYLES[section.tone]
    if not fatal:
        screen.line()
        screen.line((f"{section.heading}:", style))
    for notice in islice(section, most):
        title = notice.title.replace("\n", " ")
        if fatal:
            screen.line()
            screen.line((title, style), (f"  {notice.place}" if notice.place else "", "dim"))
        else:
            screen.line(title, indent=2)
        screen.details(notice.lines, 2 if fatal else 4)
        if notice.remedy:
            screen.line(notice.remedy, indent=2)
    if most and len(section.items) > most:
        more = f"… and {len(section.items) - most:,} more"
        if fatal:
            screen.line()
            screen.line((f"{more}, of {section.heading} in all. See them with --verbose.", style))
        else:
            screen.line((more, "dim"), indent=2)
    if section.remedy:
        screen.line((section.remedy, "bold"))


def _table(screen: Screen, table: figures.Table) -> None:
    from rich.cells import cell_len

    names = [printable(reasons.one_line(name, 60)) for name, _ in table.rows]
    width = max(map(cell_len, [table.title, *names]))
    counts = [f"{group.passed}/{group.total}" for _, group in table.rows]
    heading = f"{table.unit} passed"
    room = max(map(len, [heading, *counts]))
    screen.line()
    screen.line((f"{table.title:{width}}  {heading:>{room}}  score", "dim"))
    for name, counted, (_, group) in zip(names, counts, table.rows, strict=True):
        style = "green" if group.passed == group.total else "yellow" if group.passed else "red"
        padding = " " * (width - cell_len(name))
        screen.line(f"{name}{padding}  ", (f"{counted:>{room}}", style), f"  {figures.score(group.score):>5}".rstrip())
    if table.left_out:
        screen.line((f"… and {table.left_out:,} more, none of them worse", "dim"))
