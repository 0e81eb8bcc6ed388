"""A run's page."""

from collections.abc import Iterator
from itertools import islice

from aes.core.verdict import Status
from aes.report import figures, notices
from aes.report import wording as reasons
from aes.report.document import level_of
from aes.report.html import trend
from aes.report.html.cases import CaseData
from aes.report.html.page import fill
from aes.report.report import Report

_SCRIPTS = ["elements.js", "address.js", "grid.js", "changes.js", "timeline.js", "case.js", "overview.js", "run.js"]
_STATUSES = (Status.PASSED, Status.FAILED, Status.ERROR, Status.STALE, Status.PENDING, Status.SKIPPED)
_MOST_NOTICES = 5
_MOST_ROWS = 30


def render(report: Report) -> Iterator[str]:
    earlier = report.earlier()
    runs = [*((run.info, run.summary) for run in earlier), (report.run.info, report.summary)]
    sections = notices.sections(report, uncut=True)
    return fill(
        "run.html",
        _SCRIPTS,
        report=report,
        info=report.run.info,
        totals=figures.totals(report),
        headline=figures.headline(report),
        shares=[(status.value, level_of(status).value, getattr(report.summary, status)) for status in _STATUSES],
        sections=[(section, list(islice(section, _MOST_NOTICES))) for section in sections],
        figures=figures.figures(report),
        tables=list(figures.group_tables(report.summary, _MOST_ROWS)),
        charts=trend.charts(runs),
        runs=[trend.described(info) for info, _ in runs],
        data=CaseData(report, earlier),
        case_name=reasons.case_name,
    )
