"""The JSON report, written one case at a time so that memory stays flat."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from aes.data.result import CaseResult, Trial
from aes.data.text import as_text
from aes.diff.gate import Change, Diff
from aes.report import Report

SCHEMA = 1


def _whole(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


_dumps = json.JSONEncoder(ensure_ascii=False, default=_whole).encode


def render(report: Report) -> Iterator[str]:
    gate = {"exit_code": report.gate.exit_code, "reasons": report.gate.reasons}
    head = {"schema": SCHEMA, "run": report.run.info, "summary": report.summary, "gate": gate}
    if report.gate.diff:
        head["diff"] = diff_data(report.gate.diff)
    yield "{" + "".join(f'"{name}": {_dumps(value)},\n ' for name, value in head.items()) + '"cases": ['
    for index, case in enumerate(report.run):
        yield f"{',' * bool(index)}\n  {_dumps(_case(case))}"
    yield "\n]}\n"


def diff_data(diff: Diff) -> dict[str, Any]:
    data = _whole(diff) | {"suite": diff.suite and asdict(diff.suite)}
    return {name: list(map(_change, v)) if isinstance(v, list) else v for name, v in data.items()}


def _change(change: Change) -> dict[str, Any]:
    data: dict[str, Any] = {"id": change.key[1], "suite": change.key[0], "reason": change.reason}
    data |= {"old": change.old and change.old.status, "new": change.new and change.new.status}
    return data | ({"evidence": change.evidence} if change.evidence else {})


def _case(case: CaseResult) -> dict[str, Any]:
    more = {"flaky": case.flaky, "answers_only": case.answers_only, "trials": list(map(_trial, case.trials))}
    return {"id": case.id} | _whole(case) | more


def _trial(trial: Trial) -> dict[str, Any]:
    data, transcript = _whole(trial), json.loads(trial.transcript_json)
    del data["detail"]
    turns = transcript.get("turns", [])
    calls = [
        {"name": call["name"], "arguments": call.get("arguments"), "result": call.get("result")}
        for turn in turns
        for call in turn.get("tool_calls", ())
    ]
    output = as_text(turns[-1].get("output", "")) if turns else ""
    return data | {"output": output, "tool_calls": calls, "transcript": transcript}
