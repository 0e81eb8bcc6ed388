"""The JSON report, written one case at a time so that memory stays flat."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

from aes.core.result import CaseResult, Trial
from aes.core.text import as_text
from aes.gate.decision import Change
from aes.history.runs import SCHEMA
from aes.report.report import Report

_encode = json.JSONEncoder(ensure_ascii=False, default=asdict).encode
_decode = json.JSONDecoder(parse_constant=str).decode
"""A model can write NaN in a tool's arguments, which no strict reader of JSON accepts."""
_ACTIVE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert_json(value: Any) -> str:
    """JSON with escapes in place of what a terminal or a CI log would act on. It reads back the same."""
    text = _encode(value).replace("##[", "#\\u0023[")
    if text.isascii() and "\x7f" not in text:
        return text
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def render(report: Report) -> Iterator[str]:
    """The report of a run lists its cases. That of `aes diff` has the comparison's fields in their place."""
    gate = {"exit_code": report.gate.exit_code, "reasons": report.gate.reasons}
    fields = {"schema": SCHEMA, "run": report.run.info, "summary": report.summary, "gate": gate}
    if report.gate.diff and report.is_diff:
        renamed = [{"from": old, "to": new} for old, new in sorted(report.new_names.items())]
        lists = {"causes": report.causes, **_change_lists(report), "renamed": renamed}
        return _written(fields | _about_diff(report), lists)
    if report.gate.diff:
        changes = {name: list(items) for name, items in _change_lists(report).items()}
        fields["diff"] = _about_diff(report) | changes
    return _written(fields, {"cases": map(_case, report.run)})


def _written(fields: dict[str, Any], lists: dict[str, Iterable[Any]]) -> Iterator[str]:
    """One object, with a line for each field and for each item of the lists."""
    yield "{" + ",\n ".join(f'"{name}": {inert_json(value)}' for name, value in fields.items())
    for name, items in lists.items():
        yield f',\n "{name}": ['
        for index, item in enumerate(items):
            comma = "," if index else ""
            yield f"{comma}\n  {inert_json(item)}"
        yield "]"
    yield "\n}\n"


def _about_diff(report: Report) -> dict[str, Any]:
    diff = report.diff
    return {"against": diff.against, "note": diff.note, "suite": diff.suite, "effort": report.effort}


def _change_lists(report: Report) -> dict[str, Iterable[Any]]:
    return {
        name: (_change(report, change) for change in changes)
        for name, changes in asdict(report.diff).items()
        if isinstance(changes, list)
    }


def _change(report: Report, change: Change) -> dict[str, Any]:
    suite, case_id = change.key
    data = {
        "id": case_id,
        "suite": suite,
        "reason": change.reason,
        "old": change.old.status if change.old else None,
        "new": change.new.status if change.new else None,
        "behaviour": report.shifts(change.new) if change.new else [],
    }
    if change.evidence:
        data["evidence"] = change.evidence
    return data


def _case(case: CaseResult) -> dict[str, Any]:
    return {
        "id": case.id,
        **asdict(case),
        "flaky": case.flaky,
        "answers_only": case.answers_only,
        "trials": [_trial(trial) for trial in case.trials],
    }


def _trial(trial: Trial) -> dict[str, Any]:
    data = asdict(trial)
    del data["detail"]
    transcript = _decode(trial.transcript_json)
    turns = transcript.get("turns", [])
    data["output"] = as_text(turns[-1].get("output", "")) if turns else ""
    data["tool_calls"] = [
        {"name": call["name"], "arguments": call.get("arguments"), "result": call.get("result")}
        | {key: call[key] for key in ("by_provider", "not_run", "ran_with") if key in call}
        for turn in turns
        for call in turn.get("tool_calls", ())
    ]
    data["transcript"] = transcript
    return data
