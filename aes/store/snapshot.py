"""Results rebuilt from committed files alone: a baseline and the recordings beside it."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from aes import providers
from aes.data.exchange import Channel
from aes.data.result import CaseResult, Key, Source, Trial
from aes.data.text import digest, dumps
from aes.data.transcript import Transcript, Turn, Usage
from aes.data.verdict import SafetyEvent, Severity, Status
from aes.diff.baseline import BaselineEntry
from aes.replay.take import Recording, Take


def cases_of(standings: Mapping[Key, BaselineEntry], recordings: Mapping[Key, Recording]) -> list[CaseResult]:
    """Each case as it stands, with the answers of its recording."""
    return _numbered(standing_case(key, standing, recordings.get(key)) for key, standing in standings.items())


def latest_cases(standings: Mapping[Key, BaselineEntry], recordings: Mapping[Key, Recording]) -> list[CaseResult]:
    """The same, but a case whose takes the baseline has not seen is as it was recorded."""

    def latest(key: Key) -> CaseResult:
        standing, recording = standings.get(key), recordings.get(key)
        if standing and (not recording or recording.digest() == standing.takes):
            return standing_case(key, standing, recording)
        return replace(recorded_case(key, recordings[key]), fingerprint=standing.fingerprint if standing else "")

    return _numbered(map(latest, sorted({*standings, *recordings})))


def _numbered(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return [replace(case, position=position) for position, case in enumerate(cases)]


def recorded_case(key: Key, recording: Recording) -> CaseResult:
    trials = tuple(map(_trial, recording.takes))
    status = next((trial.status for trial in trials if trial.status is not Status.PASSED), Status.PASSED)
    return CaseResult(*key, status, trials=trials, takes=recording.digest(), confirmation=recording.confirmation)


def standing_case(key: Key, standing: BaselineEntry, recording: Recording | None) -> CaseResult:
    """The baseline says how many trials passed, and the recording, which may be newer, what they answered."""
    # Passing takes first, so that each meets the status that it was recorded with.
    takes = sorted(recording.takes, key=lambda take: take.status is not Status.PASSED) if recording else []
    same = not recording or recording.digest() == standing.takes
    events = tuple(SafetyEvent(name, Severity.HIGH, 1, "as the baseline lists") for name in standing.events)
    reason = f"fails {', '.join(standing.failing)}" if standing.failing else ""
    if standing.accepted:
        reason = f"{reason} (accepted: {standing.accepted})".lstrip()
    trials = []
    for at in range(standing.sample.trials):
        trial = _trial(takes[at % len(takes)]) if takes else Trial(Status.PASSED, Source.REPLAY)
        passed = at < standing.sample.passes
        trial.status, trial.safety_events = Status.PASSED if passed else Status.FAILED, () if at else events
        trial.failing, trial.reason = ((), "") if passed else (standing.failing, reason)
        if same:
            trial.behaviour = standing.behaviour
        trials.append(trial)
    return CaseResult(
        *key,
        standing.status,
        reason=reason,
        trials=tuple(trials),
        takes=standing.takes,
        fingerprint=standing.fingerprint,
    )


def _trial(take: Take) -> Trial:
    turns = tuple(_turn(take, number) for number in range(1, len(take.answers) + 1))
    seconds = [turn.seconds for turn in turns if turn.seconds is not None]
    acts = dumps([[turn.output, [[call.name, call.arguments] for call in turn.tool_calls]] for turn in turns])
    return Trial(
        take.status or Status.PENDING,
        Source.REPLAY,
        reason=f"fails {', '.join(take.failing)}" if take.failing else "",
        failing=take.failing,
        usage=Usage.total(turn.usage for turn in turns),
        seconds=round(sum(seconds), 3) if seconds else None,
        turns=len(turns),
        models=tuple(sorted({call.model for turn in turns for call in turn.model_calls if call.model})),
        behaviour=take.behaviour or digest(acts, 8),
        detail=dumps(Transcript(turns)),
    )


def _turn(take: Take, number: int) -> Turn:
    exchanges = [e for e in take.exchanges if e.channel is Channel.AGENT and e.turn == number]
    calls = tuple(filter(None, map(providers.read_call, exchanges)))
    prompt = next(filter(None, (providers.read_prompt(exchange.request) for exchange in exchanges)), None)
    said = [message.content for message in prompt.messages if message.role == "user"] if prompt else []
    return Turn(
        said[-1] if said else "",
        take.answers[number - 1],
        calls,
        tuple(tool_call for call in calls for tool_call in call.tool_calls),
        usage=Usage.total(call.usage for call in calls),
        seconds=take.seconds[number - 1] if number <= len(take.seconds) else None,
    )
