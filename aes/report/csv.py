"""CSV with a row for each trial, for a spreadsheet or pandas. A case that ran no trial has one row too."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from aes.core.result import CaseResult, Trial
from aes.core.text import as_text, clip, dumps, spell_controls
from aes.report.report import Report

_OF_A_CASE = ("run", "suite", "id", "case_status", "is_red", "change", "category", "tags")
_OF_A_TRIAL = ("trial", "status", "score", "reason", "input", "output", "tool_calls", "models")
_FIGURES = ("seconds", "input_tokens", "output_tokens", "cost")
_LONGEST_CELL = 16_000
"""Excel's cell holds 32,767 UTF-16 units, and spills the rest into rows of their own."""
_FORMULA = re.compile(r"\s*[=+@＝＋－＠-]|\t")


def render(report: Report) -> Iterator[str]:
    yield "\ufeff" + ",".join(_OF_A_CASE + _OF_A_TRIAL + _FIGURES) + "\r\n"  # Without the mark, Excel reads no UTF-8.
    for case in report.run:
        labels, is_red = ", ".join(report.labels_of(case)), case.key in report.gate.fatal
        about = [report.run.info.id, *case.key, case.status, is_red, labels, case.category, ", ".join(case.tags)]
        for cells in _trial_cells(case):
            yield _row([*about, *cells])


def _trial_cells(case: CaseResult) -> Iterator[list[Any]]:
    if not case.trials:
        yield [None, case.status, None, case.reason, *[None] * 8]
    for number, trial in enumerate(case.trials, 1):
        figures = [trial.seconds, trial.usage.input_tokens, trial.usage.output_tokens, trial.usage.cost]
        yield [number, trial.status, trial.score, trial.reason, *_conversation(trial), *figures]


def _conversation(trial: Trial) -> list[str]:
    transcript = trial.transcript
    calls = [{"name": call.name, "arguments": call.arguments} for call in transcript.tool_calls]
    asked = "\n".join(as_text(turn.input) for turn in transcript.turns)
    return [asked, transcript.output, dumps(calls), ", ".join(trial.models)]


def _row(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
    return line.getvalue()


def _inert(cell: Any) -> Any:
    """Return a cell that no spreadsheet takes for a formula."""
    if not isinstance(cell, str):
        return cell
    text = clip(spell_controls(cell), _LONGEST_CELL)
    return f"'{text}" if _FORMULA.match(text) else text
