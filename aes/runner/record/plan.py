"""Deciding what `aes record` does for a case. Nothing here runs, reads or writes: `--dry-run` prints the same plan."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.core.case import Case
from aes.core.result import Counts, Drift, Reruns, Ruling, Trial
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import BaselineEntry
from aes.recording.take import Recording, Take
from aes.runner.case import replayed_result
from aes.runner.options import Renewal, SessionOptions


class TakeAction(Enum):
    """How one take of the new recording is made."""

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
    carried_reruns: Reruns | None = None
    """What those trials, or a second run of the suite, were ruled to show."""
    only_if_moved: bool = False
    """The old recording is fresh and recent, and is replaced only if the new trials end otherwise."""
    confirms: bool = False
    """The takes are all kept, but the baseline has not seen their failure, and nothing has confirmed it."""

    @property
    def keeps_all(self) -> bool:
        return all(action is TakeAction.KEEP for action in self.actions)


def takes_to_replay(case: Case, old: Recording | None, options: SessionOptions) -> Sequence[Take]:
    """Return the takes whose replays `plan_recording` needs."""
    if old is None:
        return ()
    renewal = _renewal(case, options)
    if renewal is Renewal.REFRESH:
        return old.takes
    entry = options.baseline_entry(case.key)
    if renewal is Renewal.ALL and not _unseen_fall(old, entry) and not _unseen_drop(old, entry):
        return ()
    return old.takes[: _number_of_takes(case, old, options)]


def plan_recording(
    case: Case, old: Recording | None, replays: Sequence[TakeReplay], options: SessionOptions, now: datetime
) -> RecordingPlan:
    """Decide, for each take, whether to keep it or to run it again.

    `replays` are those of `takes_to_replay`, in order. `old` is None where the file is missing or damaged.
    """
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
    unseen_drop = _unseen_drop(old, entry) if same_requests else None
    if renewal is Renewal.ALL:
        reasons = [Drift("--all was given")]
        if not same_requests or unseen_fall is None:
            return RecordingPlan(afresh, tuple(reasons), carried_reruns=unseen_drop)
        return RecordingPlan(afresh, tuple(reasons), unseen_fall, _for_new_takes(old.reruns))

    adds_takes = number > len(needs)
    reasons = [drift for replay in replays for drift in _drifts(replay.trial)]
    if adds_takes:
        reasons.append(Drift(old.lacks_takes(number)))
    elif number < len(old.takes):
        reasons.append(Drift(f"--trials would drop {count(len(old.takes) - number, 'take')}"))
    confirms = is_fresh and not adds_takes and options.may_rerun and _is_unconfirmed(case, old, replays, entry)
    if confirms:
        reasons.append(Drift("its failure is new to the baseline, and reruns have yet to tell it from noise"))
    carries = same_requests and (not adds_takes or unseen_fall is not None)
    return RecordingPlan(
        actions=needs + afresh[len(needs) :],
        reasons=tuple(dict.fromkeys(reasons)),
        carried=old.confirmation if carries else None,
        carried_reruns=old.reruns if carries else unseen_drop,
        confirms=confirms,
    )


def _renewal(case: Case, options: SessionOptions) -> Renewal:
    """Return which takes to replace. Imported answers have no agent, so they are never recorded afresh."""
    return Renewal.STALE if case.agent == NO_AGENT else options.renewal


def _number_of_takes(case: Case, old: Recording | None, options: SessionOptions) -> int:
    """Return how many takes to run. Only `--trials` lowers that. Under `--refresh`, the recorder adds the rest."""
    asked: int | None = None if case.agent == NO_AGENT else options.settings.pick("trials", case.trials)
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
    """Return the counts of a fall that the baseline lacks. New takes add to them, so a retry cannot hide it.

    Counts that cleared the case do not: their passes would excuse a later collapse.
    """
    if entry is None or entry.takes == old.digest():
        return None
    passes = sum(take.status is Status.PASSED for take in old.takes)
    counts = Counts(passes, len(old.takes)) + (old.confirmation or Counts())
    is_uncleared = old.reruns is not None and old.reruns.ruling is not Ruling.NOISE and counts.rate < entry.counts.rate
    return counts if old.breaches or is_uncleared or noise.is_worse(entry.counts, counts, 1) else None


def _unseen_drop(old: Recording, entry: BaselineEntry | None) -> Reruns | None:
    """Return the case's part in a confirmed drop of the whole suite, which new takes also add to."""
    if entry is None or entry.takes == old.digest() or old.reruns is None:
        return None
    if old.reruns.second is None or old.reruns.first_trials_are_void:
        return None
    return Reruns(second=old.reruns.second)


def _for_new_takes(reruns: Reruns | None) -> Reruns | None:
    """Return the reruns without their finding of an outage, which was about the old takes."""
    if reruns and reruns.first_trials_are_void:
        return replace(reruns, second=None, first_trials_are_void=False)
    return reruns


def _is_unconfirmed(case: Case, old: Recording, replays: Sequence[TakeReplay], entry: BaselineEntry | None) -> bool:
    kept = replace(old, takes=old.takes[: len(replays)], breaches=())
    trials = [replay.trial for replay in replays]
    result = replayed_result(case, trials, kept)
    if entry is None or not entry.is_resampled_by(result) or not kept.ended_as(trials) or not kept.failed_as(trials):
        return False
    if old.reruns and old.reruns.ruling is Ruling.OPEN:
        return True
    if old.confirmation is None:
        return not result.passed
    return not result.passed and not old.confirmation.trials and noise.fell(entry.counts, result.counts)


def _is_aged(old: Recording, limit: datetime) -> bool:
    return any(take.at and datetime.fromisoformat(take.at) < limit for take in old.takes)
