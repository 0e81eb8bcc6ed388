"""What `aes history` and `aes baseline` print."""

import json
import textwrap
from collections.abc import Callable, Sequence
from typing import cast

from msgspec.structs import asdict

from aes.core.result import Source
from aes.core.text import clip, count, printable
from aes.core.verdict import Status
from aes.gate.baseline import Entries, describe_items
from aes.history.saving import Saved
from aes.history.trends import Overview, RunFigures, Timeline
from aes.report.terminal import align, flat
from aes.report.wording import commit_name, dollars, run_facts, seconds, written_or

_BARS = "▁▂▃▄▅▆▇█"


def _fine_percent(rate: float) -> str:
    """A rate to a tenth of a point, never rounded up to all."""
    return "99.9%" if 0.999 < rate < 1 else f"{rate:.1%}".replace(".0%", "%")


_FIGURES: dict[str, Callable[[float], str]] = {"pass_rate": _fine_percent, "cost": dollars, "latency": seconds}
"""Fields of a `RunFigures`, and how each is written."""


def as_json(shown: Overview | Timeline) -> str:
    return json.dumps({"schema": 1} | asdict(shown), default=asdict)


def overview_text(overview: Overview) -> str:
    """The latest runs, with their trends and the flakiest cases."""
    if not overview.runs:
        return "There are no runs yet. Make one with: aes run"
    rows = [[*_run_cells(run), _passed(run), *_figure_cells(run), _remark(run)] for run in reversed(overview.runs)]
    flaky = [
        [f"{case.suite}/{case.id}", f"{case.counts} passed", sparkline(case.rates, 1)] for case in overview.flakiest
    ]
    parts = [
        _trends([run for run in overview.runs if run.complete and not run.filtered], "whole run"),
        _columns([["run", "label", "kind", "commit", "cases", "pass rate", "cost", "latency", ""], *rows]),
        _titled("Flakiest cases, over their live trials", flaky),
    ]
    return "\n\n".join(filter(None, parts))


def timeline_text(timeline: Timeline) -> str:
    """One case in its latest runs."""
    rows = []
    for earlier, run in zip([None, *timeline.runs], timeline.runs, strict=False):
        changed = "the case changed" if earlier and earlier.fingerprint != run.fingerprint else ""
        rows.append([*_run_cells(run), str(run.status), _passed(run), *_figure_cells(run)[1:], changed])
    parts = [
        f"{flat(f'{timeline.suite}/{timeline.id}')}: {_latest_failure(timeline)}",
        _trends(timeline.runs, "run"),
        _columns([["run", "label", "kind", "commit", "status", "trials", "cost", "latency", ""], *reversed(rows)]),
    ]
    return "\n\n".join(filter(None, parts))


def _latest_failure(timeline: Timeline) -> str:
    """The case's status now, and where its latest stretch of failures began."""
    first, passed = timeline.first_failed, timeline.last_passed
    now = f"{timeline.runs[-1].status} in its latest run"
    if not first:
        return f"{now}, and has never failed."
    failure = f"{now}.\nFirst failed in {_run_in_words(first)}:\n  {flat(clip(first.reason))}"
    if not passed:
        return f"{failure}\nIt had not passed before that."
    changed = " The case itself changed in between." if passed.fingerprint != first.fingerprint else ""
    return (
        f"{failure}\nBefore that it passed in {_run_in_words(passed)}.{changed}\n"
        f"Compare them with: aes diff {flat(passed.id)} {flat(first.id)}"
    )


def _run_in_words(run: RunFigures) -> str:
    return flat(f"run {run.id} ({run_facts(run, run.uncommitted_edits)})")


def sparkline(values: Sequence[float | None], top: float) -> str:
    """Bars from zero to `top`. Only `top` gets the full bar, and a missing value gets a dot."""
    scale = (len(_BARS) - 1) / top if top else 0
    return "".join("·" if value is None else _BARS[int(value * scale + 1e-9)] for value in values)


def _trends(runs: Sequence[RunFigures], noun: str) -> str:
    rows = []
    for name, written in _FIGURES.items():
        values = [_figure(run, name) for run in runs]
        known = [value for value in values if value is not None]
        if len(known) > 1:
            line = sparkline(values, 1 if name == "pass_rate" else max(known))
            rows.append([name.replace("_", " "), line, f"{written(known[0])} → {written(known[-1])}"])
    return _titled(f"The last {count(len(runs), noun)}, oldest first", rows)


def _run_cells(run: RunFigures) -> list[str]:
    branch = "" if run.branch in (None, "HEAD") else f" {run.branch}"
    return [run.id, run.label or "", run.source, commit_name(run.commit, run.uncommitted_edits, branch)]


def _passed(run: RunFigures) -> str:
    return f"{run.passed}/{run.total}" if run.total else "-"


def _figure_cells(run: RunFigures) -> list[str]:
    return [written_or("-", _figure(run, name), written) for name, written in _FIGURES.items()]


def _figure(run: RunFigures, name: str) -> float | None:
    """One of a run's `_FIGURES`. A replay has the cost of its recordings, and paid nothing."""
    return None if name == "cost" and run.source == Source.REPLAY else cast(float | None, getattr(run, name))


def _remark(run: RunFigures) -> str:
    filtered = "some cases" if run.filtered else ""
    return filtered if run.complete else "unfinished"


def saved_baseline(saved: Saved, file: str) -> str:
    """What `aes baseline save` did."""
    lines = [f"Saved run {saved.run} to {file}: {_totals(saved.cases)}.", saved.note]
    for number, sentence in (
        (saved.accepted, "Accepted a worse result for {}."),
        (saved.kept, "Kept {} that the run left out."),
        (saved.removed, "Removed {} that the project no longer has."),
    ):
        if number:
            lines.append(sentence.format(count(number, "case")))
    return printable("\n".join(filter(None, [*lines, "Commit the file."])))


def baseline_table(entries: Entries, verbose: bool) -> str:
    """The entries that excuse something, or with `verbose` all of them."""
    rows = [["case", "status", "passed", "known to fail", "accepted because"]]
    for key, entry in entries.items():
        always_passed = entry.status is Status.PASSED and entry.counts.rate == 1
        if verbose or not always_passed or entry.events or entry.accepted:
            excused = describe_items(entry.failing + entry.events)
            rows.append(["/".join(key), entry.status.value, str(entry.counts), excused, entry.accepted])
    totals = f"The baseline has {_totals(entries)}."
    return f"{_columns(rows)}\n\n{totals}" if len(rows) > 1 else totals


def _totals(entries: Entries) -> str:
    failures = sum(entry.status is not Status.PASSED for entry in entries.values())
    return f"{count(len(entries), 'case')}, {count(failures, 'known failure')}"


def _titled(title: str, rows: Sequence[Sequence[str]]) -> str:
    """Indented columns under a title. Empty where there are no rows."""
    return f"{title}:\n{textwrap.indent(_columns(rows), '  ')}" if rows else ""


def _columns(rows: Sequence[Sequence[str]]) -> str:
    """The rows in columns that are aligned to the left. A column with only a heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:] or column)]
    cells = [[(text, "") for text in row] for row in zip(*columns, strict=True)]
    lines = align(cells, to_the_right=[False] * len(columns))
    return "\n".join("".join(text for text, _ in parts) for parts in lines)
