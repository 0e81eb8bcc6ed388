"""Results as rows of the history."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from aes.core.result import NO_DETAIL, CaseResult, Key, RunInfo, Source, Trial, tally
from aes.core.text import dumps, quick_dumps
from aes.gate.baseline import behaviour
from aes.gate.summary import Summary
from aes.history.texts import Texts

Row = tuple[Any, ...]

_ROWS_AT_ONCE = 250
_RUN_COLUMNS = (
    "id",
    "label",
    "source",
    "started",
    "seconds",
    "complete",
    "filtered",
    "shard",
    "git_commit",
    "git_branch",
    "pooled",
    "models",
    "cases",
    "passed",
    "pass_rate",
    "input_tokens",
    "output_tokens",
    "cost",
    "latency",
    "info",
    "summary",
)
ADD_RUN = f"""INSERT INTO runs ({", ".join(_RUN_COLUMNS)}) VALUES ({", ".join(f":{c}" for c in _RUN_COLUMNS)})
    ON CONFLICT (id) DO UPDATE SET {", ".join(f"{c} = excluded.{c}" for c in _RUN_COLUMNS[1:])}"""
ADD_CASE = "INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?)"
ADD_TRIAL = "INSERT OR REPLACE INTO stored_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
FLAG_CASE = "UPDATE cases SET flagged = 1 WHERE run = ? AND suite = ? AND id = ?"
DROP_TRIALS = "DELETE FROM stored_trials WHERE run = ? AND suite = ? AND id = ? AND number >= ?"


def run_row(info: RunInfo, cases: Sequence[CaseResult] = (), summary: Summary | None = None) -> dict[str, Any]:
    """Without a summary, the row of a run that has only begun."""
    row = dict.fromkeys(_RUN_COLUMNS) | {
        "id": _storable(info.id),
        "label": info.label and _storable(info.label),
        "source": info.source.value,
        "started": info.started,
        "seconds": info.seconds,
        "complete": info.complete,
        "filtered": info.filtered,
        "shard": info.shard and "{}/{}".format(*info.shard),
        "git_commit": info.commit,
        "git_branch": info.branch and _storable(info.branch),
        "pooled": False,
        "info": _storable(dumps(info)),
    }
    if summary is None:
        return row
    trials = [trial for case in cases for trial in case.trials]
    # A shard is pooled once it is merged. A mode that skips checks gives another pass rate.
    comparable = info.complete and not info.shard and not str(info.settings.get("mode")).startswith("dev")
    return row | {
        "pooled": comparable and any(trial.source is not Source.REPLAY and trial.counted for trial in trials),
        "models": _storable(dumps(sorted({model for trial in trials for model in trial.models}))),
        "cases": summary.total - summary.skipped,
        "passed": summary.passed,
        "pass_rate": summary.pass_rate,
        "input_tokens": summary.usage.input_tokens,
        "output_tokens": summary.usage.output_tokens,
        "cost": summary.usage.cost,
        "latency": summary.mean_seconds,
        "summary": _storable(dumps(summary)),
    }


def case_row(run: int, case: CaseResult) -> Row:
    counts = tally(case.trials)
    live_trials = [trial for trial in case.trials if trial.source is not Source.REPLAY]
    live = counts if len(live_trials) == len(case.trials) else tally(live_trials)
    return (
        run,
        case.suite,
        case.id,
        str(case.status),
        case.score,
        counts.passes,
        counts.trials,
        live.passes,
        live.trials,
        case.fingerprint,
        case.takes,
        behaviour(case),
        quick_dumps(replace(case, trials=())),
    )


def trial_row(run: int, key: Key, number: int, trial: Trial, texts: Texts) -> Row:
    usage = trial.usage
    return (
        run,
        *key,
        number,
        str(trial.status),
        str(trial.source),
        trial.score,
        trial.seconds,
        usage.input_tokens,
        usage.output_tokens,
        usage.cost,
        texts.column(quick_dumps(replace(trial, detail=NO_DETAIL))),
        texts.column(_storable(trial.transcript_json)),
    )


def batched(statement: str, added: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
    """Many rows to a statement. With `executemany`, a busy run would let the writer's thread do one row at a time."""
    values = statement.partition(" VALUES ")[2]
    for start in range(0, len(added), _ROWS_AT_ONCE):
        batch = added[start : start + _ROWS_AT_ONCE]
        yield statement + f", {values}" * (len(batch) - 1), list(itertools.chain.from_iterable(batch))


def _storable(json_text: str) -> str:
    """Half a surrogate pair cannot be UTF-8, but JSON can spell it."""
    return json_text if json_text.isascii() else json_text.encode("utf-8", "backslashreplace").decode()
