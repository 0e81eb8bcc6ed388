"""The JSON report, written one case at a time so that memory stays flat."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

from aes.core.result import CaseResult, Key, Trial
from aes.core.text import JsonObject, as_text
from aes.gate.baseline import BaselineEntry
from aes.gate.decision import Change
from aes.history.runs import SCHEMA
from aes.report.document import Document
from aes.report.report import Report

_Lists = dict[str, Iterable[Any]]
"""The lists of a report, by name. Their items are made as they are written."""
_encode = json.JSONEncoder(ensure_ascii=False, default=asdict).encode
_decode = json.JSONDecoder(parse_constant=str).decode
"""A model can write NaN in a tool's arguments, which no strict reader of JSON accepts."""
_CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def render(subject: Report | Document) -> Iterable[str]:
    """Return the JSON in pieces: a run's cases, the changes of `aes diff`, or a document's `data`."""
    if isinstance(subject, Document):
        return [safe_json(subject.data), "\n"]
    report, diff = subject, subject.diff
    gate = {"exit_code": report.gate.exit_code, "reasons": report.gate.reasons}
    fields = {"schema": SCHEMA, "run": report.run.info, "summary": report.summary, "gate": gate}
    if diff.against or diff.changed:
        about = {"against": diff.against, "note": diff.note, "suite": diff.suite, "effort": report.usage_change}
        if report.is_diff:
            renamed = [{"from": old, "to": new} for old, new in sorted(report.new_names.items())]
            causes: _Lists = {"causes": report.causes, "unnoticed_lines": report.unnoticed_lines}
            return _object(fields | about, {**causes, **_change_lists(report), "renamed": renamed})
        fields["diff"] = about | {name: list(items) for name, items in _change_lists(report).items()}
    if report.causes:
        fields |= {"causes": report.causes, "unnoticed_lines": report.unnoticed_lines}
    return _object(fields, {"cases": map(_case, report.run)})


def safe_json(value: Any) -> str:
    """JSON with escapes in place of what a terminal or a CI log would act on. It reads back the same."""
    text = _encode(value).replace("##[", "#\\u0023[")
    if text.isascii() and "\x7f" not in text:
        return text
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _object(fields: JsonObject, lists: _Lists) -> Iterator[str]:
    """One object, with a line for each field and for each item of the lists."""
    yield "{" + ",\n ".join(f'"{name}": {safe_json(value)}' for name, value in fields.items())
    for name, items in lists.items():
        yield f',\n "{name}": ['
        for index, item in enumerate(items):
            yield f"{',' if index else ''}\n  {safe_json(item)}"
        yield "]"
    yield "\n}\n"


def _change_lists(report: Report) -> _Lists:
    return {
        name: (_change(report, *item) for item in changes.items())
        for name, changes in asdict(report.diff).items()
        if isinstance(changes, dict)
    }


def _change(report: Report, key: Key, change: Change | BaselineEntry) -> JsonObject:
    """One item of a list of changes. Of a case that was removed, there is only the baseline's entry."""
    suite, case_id = key
    if isinstance(change, BaselineEntry):
        return {"id": case_id, "suite": suite, "reason": "", "old": change.status, "new": None, "behaviour": []}
    fields = {
        "id": case_id,
        "suite": suite,
        "reason": change.reason,
        "old": change.old and change.old.status,
        "new": change.new.status,
        "behaviour": report.behaviour_changes(change.new),
    }
    return fields | {"evidence": change.evidence} if change.evidence else fields


def _case(case: CaseResult) -> JsonObject:
    return {
        "id": case.id,
        **asdict(case),
        "flaky": case.flaky,
        "answers_only": case.answers_only,
        "trials": [_trial(trial) for trial in case.trials],
    }


def _trial(trial: Trial) -> JsonObject:
    transcript = _decode(trial.transcript_json)
    turns = transcript.get("turns", [])
    calls = [_tool_call(call) for turn in turns for call in turn.get("tool_calls", ())]
    output = as_text(turns[-1].get("output", "")) if turns else ""
    fields = asdict(trial) | {"output": output, "tool_calls": calls, "transcript": transcript}
    del fields["detail"]
    return fields


def _tool_call(call: JsonObject) -> JsonObject:
    always = {key: call.get(key) for key in ("name", "arguments", "result")}
    return always | {key: call[key] for key in ("by_provider", "not_run", "ran_with") if key in call}
