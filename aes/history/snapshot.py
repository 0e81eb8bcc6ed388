"""Results rebuilt from committed files alone: a baseline and the recordings beside it.

Nothing is judged here. A trial's status is copied from the baseline's line or, where that has not seen its take, from
the take.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Kind
from aes.core.result import CaseResult, Key, Source, Trial
from aes.core.text import digest, dumps
from aes.core.transcript import ToolCall, Transcript, Turn, Usage
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.baseline import BaselineEntry, Entries, describe_items
from aes.recording.take import Recording, Take, reusable_share


def cases_of(entries: Entries, recordings: Mapping[Key, Recording]) -> list[CaseResult]:
    """Return each case as the baseline has it, with the answers of its recording."""
    return _numbered(case_from_entry(key, entry, recordings.get(key)) for key, entry in entries.items())


def latest_cases(entries: Entries, recordings: Mapping[Key, Recording]) -> list[CaseResult]:
    """Return what `cases_of` does, except that a case whose takes the baseline has not seen is as it was recorded."""

    def latest(key: Key) -> CaseResult:
        entry = entries.get(key)
        recording = recordings.get(key)
        if entry and (not recording or recording.digest() == entry.takes):
            return case_from_entry(key, entry, recording)
        return replace(case_as_recorded(key, recordings[key]), fingerprint=entry.fingerprint if entry else "")

    return _numbered(map(latest, sorted({*entries, *recordings})))


def case_from_entry(key: Key, entry: BaselineEntry, recording: Recording | None) -> CaseResult:
    """Return the case with the statuses of its entry, and the answers of its recording, which may be newer."""
    # Passing takes first, so that each meets the status that it was recorded with.
    takes = sorted(recording.takes, key=lambda take: take.status is not Status.PASSED) if recording else []
    as_recorded = itertools.cycle(map(_trial, takes or [Take()]))
    has_other_takes = recording is not None and recording.digest() != entry.takes
    events = tuple(SafetyEvent(name, Severity.HIGH, 1, "as the baseline lists") for name in entry.events)
    reason = _reason(entry.failing)
    if entry.accepted:
        reason = f"{reason} (accepted: {entry.accepted})".lstrip()

    trials = []
    for index in range(entry.sample.trials):
        if index < entry.sample.passes:
            trial = replace(next(as_recorded), status=Status.PASSED, failing=(), reason="")
        else:
            failing = _share_of_failures(entry, index - entry.sample.passes)
            trial = replace(next(as_recorded), status=Status.FAILED, failing=failing, reason=reason)
        trial.safety_events = () if index else events
        if not has_other_takes:
            trial.behaviour = entry.behaviour
        trials.append(trial)
    return CaseResult(
        *key, entry.status, reason=reason, trials=tuple(trials), takes=entry.takes, fingerprint=entry.fingerprint
    )


def _reason(failing: Sequence[str]) -> str:
    return f"fails {describe_items(failing)}" if failing else ""


def _share_of_failures(entry: BaselineEntry, index: int) -> tuple[str, ...]:
    """Return the items of one failed trial, spread over the trials so that each fails as often as the entry says."""
    failed = entry.sample.failures
    return tuple(item for item in entry.failing for _ in range(index, entry.times.get(item, failed), failed))


def _numbered(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return [replace(case, position=position) for position, case in enumerate(cases)]


def case_as_recorded(key: Key, recording: Recording) -> CaseResult:
    """Return the case as its takes ended. A recording holds no `min_pass_rate`, so it passed only if they all did."""
    trials = tuple(map(_trial, recording.takes))
    status = next((trial.status for trial in trials if trial.status is not Status.PASSED), Status.PASSED)
    return CaseResult(
        *key,
        status,
        trials=trials,
        takes=recording.digest(),
        confirmation=recording.confirmation,
        reruns=recording.reruns,
    )


def _trial(take: Take) -> Trial:
    """Return the trial that a take records. One that was stored with no status is yet to be judged."""
    turns = tuple(_turn(take, number) for number in range(1, len(take.answers) + 1))
    trial = Trial(
        take.status or Status.PENDING,
        Source.REPLAY,
        reason=_reason(take.failing),
        failing=take.failing,
        reusable_share=reusable_share(take.exchanges, turns),
        detail=dumps(Transcript(turns)),
    )
    trial.measure(turns)
    return replace(trial, behaviour=take.behaviour or digest(trial.behaviour, 8))


def _turn(take: Take, number: int) -> Turn:
    exchanges = [each for each in take.exchanges if each.channel is Channel.AGENT and each.turn == number]
    calls = tuple(filter(None, map(providers.read_call, exchanges)))
    prompt = next(filter(None, (providers.read_prompt(exchange.request) for exchange in exchanges)), None)
    said = [message.content for message in prompt.messages if message.role == "user"] if prompt else []
    answers = [each.reply.json or {} for each in exchanges if each.request.kind is Kind.ANSWER]
    listed = (call for answer in answers for call in answer.get("tool_calls") or () if isinstance(call, dict))
    reported = [ToolCall(str(call.get("name")), call.get("arguments")) for call in listed]
    return Turn(
        said[-1] if said else "",
        take.answers[number - 1],
        calls,
        (*(tool_call for call in calls for tool_call in call.tool_calls), *reported),
        usage=Usage.total(call.usage for call in calls),
        seconds=take.seconds[number - 1] if number <= len(take.seconds) else None,
    )
