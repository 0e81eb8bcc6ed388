"""Recent runs as points for the page's charts."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from aes.data.result import RunInfo
from aes.diff.summary import Summary
from aes.report import figures


class Point(Struct, frozen=True):
    x: float
    y: float
    """Both in per cent of the chart, from its top left."""
    note: str
    partial: bool


class Chart(Struct, frozen=True):
    title: str
    latest: str
    top: str
    points: list[Point]
    first: str
    last: str


def charts(runs: Sequence[tuple[RunInfo, Summary]]) -> list[Chart]:
    """A chart for each figure that at least two runs know."""
    series: list[tuple[str, Callable[[Summary], float | None], Callable[[float], str]]] = [
        ("Pass rate", lambda summary: summary.pass_rate, figures.percent),
        ("Cost of a trial", _cost, figures.dollars),
        ("Latency of a trial", lambda summary: summary.mean_seconds, figures.seconds),
    ]
    found = []
    for title, read, show in series:
        known = [(info, s, value) for info, s in runs if s.judged and (value := read(s)) is not None]
        if len(known) < 2:
            continue
        top = 1.0 if show is figures.percent else max(value for *_, value in known) or 1.0
        points = [
            Point(
                round(100 * index / (len(known) - 1), 2),
                round(100 * (1 - value / top), 2),
                f"{show(value)} in {info.label or info.id}: {s.passed}/{s.total} passed, {info.source}, {_when(info)}",
                info.filtered,
            )
            for index, (info, s, value) in enumerate(known)
        ]
        found.append(Chart(title, show(known[-1][2]), show(top), points, _when(known[0][0]), _when(known[-1][0])))
    return found


def _cost(summary: Summary) -> float | None:
    spent = summary.usage
    return None if spent.cost is None or spent.unknown_cost else spent.cost / summary.trials.trials


def _when(info: RunInfo) -> str:
    return info.started[:16].replace("T", " ")
