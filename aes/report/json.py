"""The JSON report, written one case at a time so that memory stays flat."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

from aes.data.result import CaseResult, Trial
from aes.data.text import as_text
from aes.diff.gate import Change
from aes.report import Report
from aes.store.reports import SCHEMA

_encode = json.JSONEncoder(ensure_ascii=False, default=asdict).encode
_decode = json.JSONDecoder(parse_constant=str).decode
"""A model can write NaN in a tool's arguments, which no strict reader of JSON accepts."""
_ACTIVE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def dumps(value: Any) -> str:
    """JSON with escapes in place of what a terminal or a CI log would act on. It reads back the same."""
    text = _encode(value).replace("##[", "#\\u0023[")
    return text if text.isascii() and "\x7f" not in text else _ACTIVE.sub(lambda m: f"\\u{ord(m[0]):04x}", text)


def render(report: Report) -> Iterator[str]:
    gate = {"exit_code": report.gate.exit_code, "reasons": report.gate.reasons}
    head = {"schema": SCHEMA, "run": report.run.info, "summary": report.summary, "gate": gate}
    lists: dict[str, Iterable[Any]] = {"cases": map(_case, report.run)}
    if diff := report.gate.diff:
        about = {"against": diff.against, "note": diff.note, "suite": diff.suite, "effort": report.effort}
        changes = {name: (_change(report, c) for c in v) for name, v in asdict(diff).items() if isinstance(v, list)}
        if report.is_diff:
            head, lists = head | about, dict(changes)
        else:
            head["diff"] = about | {name: list(items) for name, items in changes.items()}
    yield "{" + ",\n ".join(f'"{name}": {dumps(value)}' for name, value in head.items())
    for name, items in lists.items():
        yield f',\n "{name}": ['
        for index, item in enumerate(items):
            yield f"{',' * bool(index)}\n  {dumps(item)}"
        yield "]"
    yield "\n}\n"


def _change(report: Report, change: Change) -> dict[str, Any]:
    data: dict[str, Any] = {"id": change.key[1], "suite": change.key[0], "reason": change.reason}
    data |= {"old": change.old and change.old.status, "new": change.new and change.new.status}
    data["behaviour"] = report.shifts(change.new) if change.new else []
    return data | ({"evidence": change.evidence} if change.evidence else {})


def _case(case: CaseResult) -> dict[str, Any]:
    more = {"flaky": case.flaky, "answers_only": case.answers_only, "trials": list(map(_trial, case.trials))}
    return {"id": case.id} | asdict(case) | more


def _trial(trial: Trial) -> dict[str, Any]:
    data, transcript = asdict(trial), _decode(trial.transcript_json)
    del data["detail"]
    turns = transcript.get("turns", [])
    calls = [
        {"name": call["name"], "arguments": call.get("arguments"), "result": call.get("result")}
        for turn in turns
        for call in turn.get("tool_calls", ())
    ]
    output = as_text(turns[-1].get("output", "")) if turns else ""
    return data | {"output": output, "tool_calls": calls, "transcript": transcript}
