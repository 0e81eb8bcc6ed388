"""A run and those before it, as the page's charts and the columns of its grid."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from aes.core.result import RunInfo
from aes.gate.summary import Summary
from aes.report import figures


class Dot(Struct, frozen=True):
    x: float
    y: float
    """Both in per cent of the chart, from its top left."""
    note: str
    is_partial: bool
    """The run had only some of the cases."""


class Chart(Struct, frozen=True):
    title: str
    own_figure: str
    """That of the run which is reported."""
    top: str
    dots: list[Dot]


def described(info: RunInfo) -> dict[str, str]:
    started = info.started[:16].replace("T", " ")
    commit = f"commit {info.commit[:7]}" if info.commit else ""
    return {
        "id": info.id,
        "name": info.label or started[5:] or info.id,
        "about": ", ".join(filter(None, [info.source, started and f"{started} UTC", commit])),
    }


def charts(runs: Sequence[tuple[RunInfo, Summary]]) -> list[Chart]:
    """A chart for each figure that at least two runs know. The last of the runs is the one that is reported."""
    found = [
        _chart("Pass rate", runs, lambda summary: summary.pass_rate, figures.percent, top=1.0),
        _chart("Cost of a trial", runs, _cost, figures.dollars),
        _chart("Latency of a trial", runs, lambda summary: summary.mean_seconds, figures.seconds),
    ]
    return [chart for chart in found if chart]


def _chart(
    title: str,
    runs: Sequence[tuple[RunInfo, Summary]],
    read: Callable[[Summary], float | None],
    written: Callable[[float], str],
    top: float | None = None,
) -> Chart | None:
    values = [read(summary) if summary.judged else None for _, summary in runs]
    known = [(run, value) for run, value in zip(runs, values, strict=True) if value is not None]
    if len(known) < 2:
        return None
    top = top or max(value for _, value in known) or 1.0
    dots = []
    for index, ((info, summary), value) in enumerate(known):
        run = described(info)
        note = f"{written(value)} in {info.label or info.id}: {_counts(summary)}, {run['about']}"
        x = round(100 * index / (len(known) - 1), 2)
        y = round(100 * (1 - value / top), 2)
        dots.append(Dot(x, y, note, info.filtered))
    own_figure = "not known" if values[-1] is None else written(values[-1])
    return Chart(title, own_figure, written(top), dots)


def _counts(summary: Summary) -> str:
    """The pass rate is that of the judged cases, so the counts beside it are too."""
    unjudged = summary.total - summary.judged
    passed = f"{summary.passed}/{summary.judged} passed"
    return f"{passed}, {unjudged:,} not judged" if unjudged else passed


def _cost(summary: Summary) -> float | None:
    spent = summary.usage
    return None if spent.cost is None or spent.unknown_cost else spent.cost / summary.trials.trials
