"""Deciding what `aes record` does for a case. Nothing here runs, reads or writes: `--dry-run` prints the same plan."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from aes.data.case import Case
from aes.data.result import Counts, Drift, Trial
from aes.data.text import count
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import BaselineEntry
from aes.replay.take import Recording, Take
from aes.runner.options import Renewal, SessionOptions
from aes.runner.results import case_result
from aes.runner.trial.agents import NO_AGENT


class TakeAction(Enum):
    """How one take of the new recording is come by."""

    KEEP = auto()
    REJUDGE = auto()
    """The old take is replayed, and only the judges are asked."""
    RERUN = auto()
    """The agent runs live, and reuses the old take's model calls that still match."""
    AFRESH = auto()


class TakeReplay(Struct, frozen=True):
    """How an old take replays with today's code."""

    trial: Trial
    has_hidden_text: bool
    """A reply that was served holds redacted text that could not be put back."""


class RecordingPlan(Struct, frozen=True):
    actions: tuple[TakeAction, ...]
    """One for each take. Any but `AFRESH` starts from the old take at the same position."""
    reasons: tuple[Drift, ...] = ()
    """Why anything is to be run or written. Empty for a recording that is left alone."""
    carried: Counts | None = None
    """Earlier trials with the same requests, which count towards the confirmation of a fall."""
    only_if_moved: bool = False
    """The old recording is fresh and recent, and is replaced only if the new trials end otherwise."""
    confirms: bool = False
    """The takes are all kept, but the baseline has not seen their failure, and nothing has confirmed it."""

    @property
    def keeps_all(self) -> bool:
        return all(action is TakeAction.KEEP for action in self.actions)


def takes_to_replay(case: Case, old: Recording | None, options: SessionOptions) -> Sequence[Take]:
    """The takes whose replays `plan_recording` needs."""
    if old is None:
        return ()
    renewal = _renewal(case, options)
    if renewal is Renewal.REFRESH:
        return old.takes
    if renewal is Renewal.ALL and not _unseen_fall(old, options.baseline_entry(case.key)):
        return ()
    return old.takes[: _number_of_takes(case, old, options)]


def plan_recording(
    case: Case, old: Recording | None, replays: Sequence[TakeReplay], options: SessionOptions, now: datetime
) -> RecordingPlan:
    """`replays` are those of `takes_to_replay`, in order. `old` is None where the file is missing or damaged."""
    number = _number_of_takes(case, old, options)
    afresh = (TakeAction.AFRESH,) * number
    if old is None:
        return RecordingPlan(afresh, (Drift("there is no recording"),))
    renewal = _renewal(case, options)
    needs = tuple(map(_action, replays))
    is_fresh = all(need is TakeAction.KEEP for need in needs)
    if renewal is Renewal.REFRESH:
        only_if_moved = is_fresh and not _is_aged(old, now - timedelta(days=options.settings.max_age))
        return RecordingPlan(afresh, (Drift("--refresh was given"),), only_if_moved=only_if_moved)

    entry = options.baseline_entry(case.key)
    same_requests = bool(replays) and TakeAction.RERUN not in needs
    unseen_fall = _unseen_fall(old, entry)
    if renewal is Renewal.ALL:
        return RecordingPlan(afresh, (Drift("--all was given"),), unseen_fall if same_requests else None)

    adds_takes = number > len(needs)
    reasons = [drift for replay in replays for drift in _drifts(replay.trial)]
    if adds_takes:
        reasons.append(Drift(old.lacks_takes(number)))
    elif number < len(old.takes):
        reasons.append(Drift(f"--trials would drop {count(len(old.takes) - number, 'take')}"))
    confirms = is_fresh and not adds_takes and _is_unconfirmed(case, old, replays, entry)
    carries = same_requests and (not adds_takes or unseen_fall is not None)
    return RecordingPlan(
        actions=needs + afresh[len(needs) :],
        reasons=tuple(dict.fromkeys(reasons)),
        carried=old.confirmation if carries else None,
        confirms=confirms,
    )


def _renewal(case: Case, options: SessionOptions) -> Renewal:
    """Imported answers cannot be had again."""
    return Renewal.STALE if case.agent == NO_AGENT else options.renewal


def _number_of_takes(case: Case, old: Recording | None, options: SessionOptions) -> int:
    """Only the flag may drop takes. The nightly job's trials are a sample, and the recorder makes up the rest."""
    asked = None if case.agent == NO_AGENT else options.trials_of(case)
    is_exact = "trials" in options.settings.forced or _renewal(case, options) is Renewal.REFRESH
    if asked and is_exact:
        return asked
    return max(asked or 1, len(old.takes) if old else 0)


def _action(replay: TakeReplay) -> TakeAction:
    if replay.trial.drift:
        return TakeAction.RERUN
    if any(finding.status is Status.STALE for finding in replay.trial.verdicts):
        # A judge must read the real text, and only the live agent has that.
        return TakeAction.RERUN if replay.has_hidden_text else TakeAction.REJUDGE
    return TakeAction.KEEP


def _drifts(trial: Trial) -> list[Drift]:
    return [*trial.drift, *(Drift(finding.reason) for finding in trial.verdicts if finding.status is Status.STALE)]


def _unseen_fall(old: Recording, entry: BaselineEntry | None) -> Counts | None:
    """The counts of a fall that the baseline has not seen. They count on, so that nobody can re-roll until green.

    Counts that cleared the case do not: their passes would excuse a later collapse.
    """
    if entry is None or entry.takes == old.digest():
        return None
    passes = sum(take.status is Status.PASSED for take in old.takes)
    counts = Counts(passes, len(old.takes)) + (old.confirmation or Counts())
    return counts if old.breaches or noise.moved(entry.counts, counts, 1) else None


def _is_unconfirmed(case: Case, old: Recording, replays: Sequence[TakeReplay], entry: BaselineEntry | None) -> bool:
    kept = replace(old, takes=old.takes[: len(replays)])
    trials = [replay.trial for replay in replays]
    if entry is None or entry.takes == kept.digest() or (old.confirmation and old.confirmation.trials):
        return False
    return kept.ended_as(trials) and not case_result(case, trials).passed


def _is_aged(old: Recording, limit: datetime) -> bool:
    return any(take.at and datetime.fromisoformat(take.at) < limit for take in old.takes)
