"""What `aes history` prints."""

import json
from collections.abc import Callable, Sequence

from msgspec.structs import asdict

from aes.core.text import clip, count
from aes.history.trends import Overview, RunFigures, Timeline
from aes.report import figures
from aes.report.screen import aligned, flat

_BARS = "▁▂▃▄▅▆▇█"


def _fine_percent(rate: float) -> str:
    """To a tenth of a point, and never rounded up to all."""
    if rate < 1:
        rate = min(rate, 0.999)
    return f"{rate:.1%}".replace(".0%", "%")


_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "pass rate": ("pass_rate", _fine_percent),
    "cost": ("cost", figures.dollars),
    "latency": ("latency", figures.seconds),
}
"""For each column, the field of a `RunFigures` that it shows, and how that is written."""


def as_json(shown: Overview | Timeline) -> str:
    return json.dumps({"schema": 1} | asdict(shown), default=asdict)


def overview_text(overview: Overview) -> str:
    if not overview.runs:
        return "There are no runs yet. Make one with: aes run"
    rows = [[*_run_cells(run), _passed(run), *_figures(run), _remark(run)] for run in reversed(overview.runs)]
    parts = [
        _sparklines([run for run in overview.runs if run.complete and not run.filtered], "whole run"),
        aligned([["run", "label", "kind", "commit", "cases", *_FIGURES, ""], *rows]),
    ]
    if overview.flakiest:
        flaky = [
            [f"  {case.suite}/{case.id}", f"{case.counts} passed", sparkline(case.rates, 1)]
            for case in overview.flakiest
        ]
        parts.append(f"Flakiest cases, over their live trials:\n{aligned(flaky)}")
    return "\n\n".join(filter(None, parts))


def timeline_text(timeline: Timeline) -> str:
    rows = []
    for earlier, run in zip([None, *timeline.runs], timeline.runs, strict=False):
        changed = "the case changed" if earlier and earlier.fingerprint != run.fingerprint else ""
        rows.append([*_run_cells(run), str(run.status), _passed(run), *_figures(run)[1:], changed])
    parts = [
        f"{flat(f'{timeline.suite}/{timeline.id}')}: {_story(timeline)}",
        _sparklines(timeline.runs, "run"),
        aligned([["run", "label", "kind", "commit", "status", "trials", "cost", "latency", ""], *reversed(rows)]),
    ]
    return "\n\n".join(filter(None, parts))


def _story(timeline: Timeline) -> str:
    """How the case stands now, and where its latest stretch of failures began."""
    first = timeline.first_failed
    passed = timeline.last_passed
    now = timeline.runs[-1].status
    if not first:
        return f"{now} in its latest run, and has never failed."
    lines = [f"{now} in its latest run.", f"First failed in {_run_in_words(first)}:", f"  {flat(clip(first.reason))}"]
    if not passed:
        return "\n".join([*lines, "It had not passed before that."])
    changed = " The case itself changed in between." if passed.fingerprint != first.fingerprint else ""
    lines.append(f"Before that it passed in {_run_in_words(passed)}.{changed}")
    return "\n".join([*lines, f"Compare them with: aes diff {flat(passed.id)} {flat(first.id)}"])


def _run_in_words(run: RunFigures) -> str:
    commit = f", commit {run.commit[:7]}" if run.commit else ""
    return flat(f"run {run.id} ({run.started[:16].replace('T', ' ')} UTC{commit})")


def sparkline(values: Sequence[float | None], top: float) -> str:
    """Bars from zero to `top`. Only `top` gets the full bar, and a missing value gets a dot."""
    return "".join("·" if value is None else _bar(value, top) for value in values)


def _bar(value: float, top: float) -> str:
    share = value / top if top else 0
    return _BARS[int(share * (len(_BARS) - 1) + 1e-9)]


def _sparklines(runs: Sequence[RunFigures], noun: str) -> str:
    rows = []
    for title, (name, written) in _FIGURES.items():
        values = [getattr(run, name) for run in runs]
        known = [value for value in values if value is not None]
        if len(known) > 1:
            line = sparkline(values, 1 if name == "pass_rate" else max(known))
            rows.append([f"  {title}", line, f"{written(known[0])} → {written(known[-1])}"])
    return f"The last {count(len(runs), noun)}, oldest first:\n{aligned(rows)}" if rows else ""


def _run_cells(run: RunFigures) -> list[str]:
    branch = "" if run.branch in (None, "HEAD") else f" {run.branch}"
    return [run.id, run.label or "", run.source, (run.commit or "")[:7] + branch]


def _passed(run: RunFigures) -> str:
    return f"{run.passed}/{run.total}" if run.total else "-"


def _figures(run: RunFigures) -> list[str]:
    cells = []
    for name, written in _FIGURES.values():
        value = getattr(run, name)
        cells.append("-" if value is None else written(value))
    return cells


def _remark(run: RunFigures) -> str:
    if not run.complete:
        return "unfinished"
    return "some cases" if run.filtered else ""
