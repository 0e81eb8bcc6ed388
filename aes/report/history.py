"""The history and the baseline, as text for a terminal."""

import json
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import asdict
from rich.cells import cell_len

from aes.data.result import Key
from aes.data.text import clip, count, printable
from aes.data.verdict import Status
from aes.diff.baseline import Standing
from aes.store.saving import Saved
from aes.store.trends import Overview, Point, Timeline

_BARS = "▁▂▃▄▅▆▇█"
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "pass rate": ("pass_rate", lambda rate: f"{min(rate, 0.999) if rate < 1 else rate:.1%}".replace(".0%", "%")),
    "cost": ("cost", lambda cost: f"${cost:,.2f}" if cost >= 1 else f"${cost:.{4 if cost >= 0.001 else 6}f}"),
    "latency": ("latency", lambda seconds: f"{seconds:.2f} s"),
}


def as_json(shown: Overview | Timeline) -> str:
    return json.dumps({"schema": 1} | asdict(shown), default=asdict)


def overview_text(overview: Overview) -> str:
    if not overview.runs:
        return "There are no runs yet. Make one with: aes run"
    rows = [[*_run_cells(run), _passed(run), *_figures(run), _remark(run)] for run in reversed(overview.runs)]
    parts = [
        _sparklines([run for run in overview.runs if run.complete and not run.filtered], "whole run"),
        _table([["run", "label", "kind", "commit", "cases", *_FIGURES, ""], *rows]),
    ]
    if overview.flakiest:
        flaky = [[f"  {f.suite}/{f.id}", f"{f.counts} passed", sparkline(f.rates, 1)] for f in overview.flakiest]
        parts.append(f"Flakiest cases, over their live trials:\n{_table(flaky)}")
    return "\n\n".join(filter(None, parts))


def timeline_text(timeline: Timeline) -> str:
    rows = []
    for earlier, run in zip([None, *timeline.runs], timeline.runs, strict=False):
        changed = "the case changed" if earlier and earlier.fingerprint != run.fingerprint else ""
        rows.append([*_run_cells(run), str(run.status), _passed(run), *_figures(run)[1:], changed])
    parts = [
        f"{_one_line(f'{timeline.suite}/{timeline.id}')}: {_story(timeline)}",
        _sparklines(timeline.runs, "run"),
        _table([["run", "label", "kind", "commit", "status", "trials", "cost", "latency", ""], *reversed(rows)]),
    ]
    return "\n\n".join(filter(None, parts))


def _story(timeline: Timeline) -> str:
    first, passed, now = timeline.first_failed, timeline.last_passed, timeline.runs[-1].status
    if not first:
        return f"{now} in its latest run, and has never failed."
    lines = [f"{now} in its latest run.", f"First failed in {_place(first)}:", f"  {_one_line(clip(first.reason))}"]
    if not passed:
        return "\n".join([*lines, "It had not passed before that."])
    changed = " The case itself changed in between." * (passed.fingerprint != first.fingerprint)
    lines.append(f"Before that it passed in {_place(passed)}.{changed}")
    return "\n".join([*lines, f"Compare them with: aes diff {_one_line(passed.id)} {_one_line(first.id)}"])


def _place(run: Point) -> str:
    commit = f", commit {run.commit[:7]}" if run.commit else ""
    return _one_line(f"run {run.id} ({run.started[:16].replace('T', ' ')} UTC{commit})")


def sparkline(values: Sequence[float | None], top: float) -> str:
    """Bars from zero to `top`. Only `top` gets the full bar, and a missing value gets a dot."""
    return "".join("·" if v is None else _BARS[int(v / top * (len(_BARS) - 1) + 1e-9) if top else 0] for v in values)


def _sparklines(runs: Sequence[Point], noun: str) -> str:
    rows = []
    for title, (name, written) in _FIGURES.items():
        values = [getattr(run, name) for run in runs]
        if len(known := [value for value in values if value is not None]) > 1:
            line = sparkline(values, 1 if name == "pass_rate" else max(known))
            rows.append([f"  {title}", line, f"{written(known[0])} → {written(known[-1])}"])
    return f"The last {count(len(runs), noun)}, oldest first:\n{_table(rows)}" if rows else ""


def _run_cells(run: Point) -> list[str]:
    branch = "" if run.branch in (None, "HEAD") else f" {run.branch}"
    return [run.id, run.label or "", run.source, (run.commit or "")[:7] + branch]


def _passed(run: Point) -> str:
    return f"{run.passed}/{run.total}" if run.total else "-"


def _figures(run: Point) -> list[str]:
    return ["-" if (value := getattr(run, name)) is None else written(value) for name, written in _FIGURES.values()]


def _remark(run: Point) -> str:
    return "unfinished" if not run.complete else "some cases" * run.filtered


def saved_baseline(saved: Saved, file: str) -> str:
    lines = [f"Saved run {saved.run} to {file}: {_totals(saved.cases)}.", saved.note]
    for number, what in (
        (saved.accepted, "Accepted a worse result for {}."),
        (saved.kept, "Kept {} that the run left out."),
        (saved.removed, "Removed {} that the project no longer has."),
    ):
        lines.append(what.format(count(number, "case")) if number else "")
    return printable("\n".join([*filter(None, lines), "Commit the file."]))


def baseline_table(cases: Mapping[Key, Standing], verbose: bool) -> str:
    rows = [
        ["/".join(key), old.status.value, str(old.counts), ", ".join(old.failing + old.events), old.accepted]
        for key, old in cases.items()
        if verbose or old.counts.rate < 1 or old.status is not Status.PASSED or old.events or old.accepted
    ]
    table = [_table([["case", "status", "passed", "excused", "accepted because"], *rows]), ""] if rows else []
    return "\n".join([*table, f"The baseline has {_totals(cases)}."])


def _totals(cases: Mapping[Key, Standing]) -> str:
    failures = sum(standing.status is not Status.PASSED for standing in cases.values())
    return f"{count(len(cases), 'case')}, {count(failures, 'known failure')}"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _table(rows: list[list[str]]) -> str:
    """Aligned columns, never cut: an id must be whole to be copied. A column with only a heading is left out."""
    cells = [["  " * cell.startswith("  ") + _one_line(cell) for cell in row] for row in rows]
    columns = [column for column in zip(*cells, strict=True) if any(column[len(rows) > 1 :])]
    widths = [max(map(cell_len, column)) for column in columns]
    return "\n".join(
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )
