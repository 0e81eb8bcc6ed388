"""Results as rows of the history, and back."""

from collections.abc import Sequence
from typing import Any

from aes.data.result import CaseResult, Key, RunInfo, Trial
from aes.data.text import dumps, fields_of

Row = tuple[Any, ...]

ADD_RUN = """INSERT INTO runs (id, label, source, started, complete, info, summary) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET label = excluded.label, complete = excluded.complete, info = excluded.info,
    summary = excluded.summary"""
ADD_CASE = "INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?)"
ADD_TRIAL = "INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?)"


def run_row(info: RunInfo, cases: Sequence[CaseResult] | None = None) -> Row:
    from aes.diff.summary import summarise

    summary = None if cases is None else _storable(dumps(summarise(cases)))
    return (
        info.id,
        info.label,
        info.source.value,
        info.started,
        info.complete,
        _storable(dumps(info)),
        summary,
    )


def case_row(run: int, case: CaseResult) -> Row:
    counts, fields = case.counts, fields_of(case)
    fields.pop("trials", None)
    return (
        run,
        *case.key,
        case.status.value,
        counts.passes,
        counts.trials,
        case.fingerprint,
        _storable(dumps(fields)),
    )


def trial_row(run: int, key: Key, number: int, trial: Trial) -> Row:
    fields = fields_of(trial)
    fields.pop("detail", None)
    return run, *key, number, trial.status.value, _storable(dumps(fields)), _storable(trial.transcript_json)


def _storable(json_text: str) -> str:
    """Half a surrogate pair cannot be UTF-8, but JSON can spell it."""
    return json_text if json_text.isascii() else json_text.encode("utf-8", "backslashreplace").decode()
