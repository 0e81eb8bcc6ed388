"""Hiding in results. Only texts and users' data change: never a name, a digest or a figure of aes's own."""

import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, RunInfo, Trial
from aes.core.text import dumps, quick_dumps
from aes.core.verdict import SafetyEvent
from aes.redaction.redactor import HIDDEN, Redactor

S = TypeVar("S", bound=Struct)

_ITEM = re.compile(r"(?s)(?P<place>(?:policy .*?: |turn \d+ )?)(?P<words>.*?)(?P<end>(?: \(#\d+\)|:[0-9a-f]{6})?)")
"""Its end is its number among equal items, or in the first baseline format its check's digest."""
_USERS_DATA = frozenset(
    (
        *("input", "output", "arguments", "result", "state", "metadata", "content", "attributes"),
        *("options", "request_options", "tool_schemas", "parameters", "ran_with"),
    )
)
"""The fields of a transcript whose keys and numbers are the user's too."""


def texts_of(trial: Trial) -> str:
    """All that `hide_texts` may change, serialised, for `Redactor.may_change`."""
    return quick_dumps(
        (trial.reason, trial.traceback, trial.warnings, trial.verdicts, trial.safety_events, trial.drift)
    )


def hide_texts(trial: Trial, redactor: Redactor) -> Trial:
    """A copy, with all but its transcript redacted."""
    return replace(
        _hide_fields(trial, redactor, "reason", "traceback", "warnings"),
        verdicts=tuple(
            replace(finding, reason=redactor.text(finding.reason), items=hide_items(finding.items, redactor))
            for finding in trial.verdicts
        ),
        safety_events=tuple(hide_event(event, redactor) for event in trial.safety_events),
        drift=tuple(_hide_fields(drift, redactor, "cause", "lines", "uncut") for drift in trial.drift),
    )


def hide_event(event: SafetyEvent, redactor: Redactor) -> SafetyEvent:
    (kind,) = hide_items([event.type], redactor) if event.check else [event.type]
    return replace(event, type=kind, evidence=redactor.text(event.evidence), items=hide_items(event.items, redactor))


def hide_items(items: Iterable[str], redactor: Redactor) -> tuple[str, ...]:
    """Items in the words that judging would give them today, so that a baseline goes on excusing them."""
    hidden: list[str] = []
    for item in items:
        parts = _ITEM.fullmatch(item)
        assert parts
        words = parts["place"] + HIDDEN.sub("<hidden>", redactor.text(parts["words"]))
        numbered = words + parts["end"]
        times = 1
        while numbered in hidden:
            times += 1
            numbered = f"{words} (#{times})"
        hidden.append(numbered)
    return tuple(hidden)


def hide_transcript(transcript_json: str, redactor: Redactor) -> str:
    """The very same text where there is nothing to hide."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: redactor.value(item) if key in _USERS_DATA else hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [hidden(item) for item in value]
        return redactor.text(value) if isinstance(value, str) else value

    if not redactor.may_change(transcript_json):
        return transcript_json
    transcript = json.loads(transcript_json)
    redacted = hidden(transcript)
    return transcript_json if redacted == transcript else dumps(redacted)


def hide_reason(case: CaseResult, redactor: Redactor) -> CaseResult:
    """The case's own text. Its trials stay as they are."""
    return _hide_fields(case, redactor, "reason")


def hide_run_info(info: RunInfo, redactor: Redactor) -> RunInfo:
    settings = {
        name: redactor.text(value) if isinstance(value, str) else value for name, value in info.settings.items()
    }
    return replace(_hide_fields(info, redactor, "warnings"), settings=settings)


def _hide_fields(item: S, redactor: Redactor, *names: str) -> S:
    """Each of the fields holds a text, or a tuple of texts."""
    changes: dict[str, Any] = {}
    for name in names:
        held = getattr(item, name)
        changes[name] = redactor.text(held) if isinstance(held, str) else tuple(map(redactor.text, held))
    return replace(item, **changes)
