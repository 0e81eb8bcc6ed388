"""The terminal report: failures first, and short."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from aes.core.debugger import TERMINAL
from aes.core.result import CaseResult
from aes.core.text import printable
from aes.core.verdict import Status
from aes.report import figures, notices
from aes.report import wording as reasons
from aes.report.document import Level, level_of_share
from aes.report.notices import Section
from aes.report.report import Report
from aes.report.screen import COLOURS, Screen, bold, padding, styled_status, width_of

_MOST_NOTICES = 10
_MOST_PLAIN_NOTICES = 3
_MOST_NOTICES_IN_A_DIFF = 50
_MOST_ROWS = 15
_STATUS_WIDTH = 8


def show(report: Report, *, verbose: bool = False) -> None:
    """Print the report on standard output. Its last line is the gate's decision."""
    screen = Screen()
    if verbose:
        _every_case(screen, report)
    most, most_plain = _limits(report, verbose)
    for section in notices.sections(report, most):
        if section.level is Level.BAD:
            _fatal_section(screen, section, most)
        else:
            _brief_section(screen, section, most_plain if section.level is Level.PLAIN else most)
        if section.remedy:
            screen.line((section.remedy, "bold"))
    if verbose or not report.is_diff:
        for table in figures.group_tables(report.summary, None if verbose else _MOST_ROWS):
            _group_table(screen, table)
    _figures(screen, report)
    level = Level.BAD if report.gate.exit_code else Level.GOOD
    screen.line()
    screen.line((figures.totals(report), "bold"), " ", (figures.headline(report), bold(level)))
    screen.flush()


def _limits(report: Report, verbose: bool) -> tuple[int | None, int | None]:
    """How many notices a section shows, and how many one that asks nothing of the reader does."""
    if verbose:
        return None, None
    if report.is_diff:
        return _MOST_NOTICES_IN_A_DIFF, _MOST_NOTICES_IN_A_DIFF
    return _MOST_NOTICES, _MOST_PLAIN_NOTICES


def _every_case(screen: Screen, report: Report) -> None:
    screen.line()
    for case in report.run:
        name = reasons.one_line(reasons.case_name(case.key))
        counts = f"  {reasons.trials_passed(case)}" if len(case.trials) > 1 else ""
        screen.line(styled_status(case.status, _STATUS_WIDTH), name, (counts, "dim"))
        answer = case.representative_trial.output if case.representative_trial else ""
        if answer or case.reason:
            screen.line(answer or case.reason, indent=_STATUS_WIDTH)


def _fatal_section(screen: Screen, section: Section, most: int | None) -> None:
    """Each notice is a paragraph of its own, under no heading."""
    style = bold(section.level)
    for notice in islice(section, most):
        place = f"  {notice.place}" if notice.place else ""
        screen.line()
        screen.line((notice.title.replace("\n", " "), style), (place, "dim"))
        screen.details(notice.lines, indent=2)
        if notice.remedy:
            screen.line(notice.remedy, indent=2)
    if most and len(section.items) > most:
        more = len(section.items) - most
        screen.line()
        screen.line((f"… and {more:,} more, of {section.heading} in all. See them with --verbose.", style))


def _brief_section(screen: Screen, section: Section, most: int | None) -> None:
    screen.line()
    screen.line((f"{section.heading}:", bold(section.level)))
    for notice in islice(section, most):
        screen.line(notice.title.replace("\n", " "), indent=2)
        screen.details(notice.lines, indent=4)
        if notice.remedy:
            screen.line(notice.remedy, indent=2)
    if most and len(section.items) > most:
        screen.line((f"… and {len(section.items) - most:,} more", "dim"), indent=2)


def _group_table(screen: Screen, table: figures.GroupTable) -> None:
    names = [printable(reasons.one_line(name, 60)) for name, _ in table.rows]
    shares = [f"{group.passed}/{group.total}" for _, group in table.rows]
    heading = f"{table.unit} passed"
    name_width = max(map(width_of, [table.title, *names]))
    share_width = max(map(len, [heading, *shares]))
    screen.line()
    screen.line((f"{table.title:{name_width}}  {heading:>{share_width}}  score", "dim"))
    for name, share, (_, group) in zip(names, shares, table.rows, strict=True):
        screen.line(
            f"{name}{padding(name, name_width)}  ",
            (share.rjust(share_width), COLOURS[level_of_share(group.passed, group.total)]),
            f"  {figures.score(group.score):>5}".rstrip(),
        )
    if table.left_out:
        screen.line((f"… and {table.left_out:,} more, none of them worse", "dim"))


def _figures(screen: Screen, report: Report) -> None:
    rows = figures.figures(report)
    if not rows:
        return
    width = max(len(label) for label, _ in rows)
    screen.line()
    for label, text in rows:
        screen.line((f"{label:{width}}  ", "dim"), text)


@contextmanager
def progress(total: int, title: str = "") -> Iterator[Callable[[CaseResult], None]]:
    """Show a bar for so many cases, and give the function to call with each result. The bar leaves no trace."""
    if not sys.stderr.isatty() or TERMINAL.is_in_use:
        yield lambda case: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", "red"),
    )
    not_passed = 0
    with (
        open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as terminal,
        Progress(
            *columns,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar,
        TERMINAL.shared_with(bar.stop),
    ):
        task = bar.add_task("", total=total)

        def advance(case: CaseResult) -> None:
            nonlocal not_passed
            if case.status not in (Status.PASSED, Status.SKIPPED):
                not_passed += 1
            bar.update(task, advance=1, description=f"{not_passed} not passed" if not_passed else "")

        yield advance
