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
from aes.core.verdict import SafetyEvent, Status
from aes.gate import noise
from aes.gate.baseline import BaselineEntry, breaches, new_breaches
from aes.recording.take import Recording, Take
from aes.redaction.redactor import hides_text
from aes.runner.case import case_result, has_changed, replayed_result, serious_events
from aes.runner.options import Renewal, SessionOptions
from aes.runner.trial import Attempt


class TakeAction(Enum):
    """How one take of the new recording is made."""

    KEEP = auto()
    REJUDGE = auto()
    """The old take is replayed, and only the judges are asked."""
    RERUN = auto()
    """The agent runs live, and reuses the old take's model calls that still match."""
    AFRESH = auto()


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
    """The takes are all kept, but they show a fall that is undecided, and red."""
    changed: bool = False
    """The agent has changed since the takes that the baseline names."""
    breaches: Sequence[SafetyEvent] = ()
    """The serious safety events of earlier trials with the same requests, which new trials do not undo."""

    @property
    def keeps_all(self) -> bool:
        return all(action is TakeAction.KEEP for action in self.actions)


def takes_to_replay(case: Case, old: Recording | None, options: SessionOptions) -> Sequence[Take]:
    """Return the takes whose replays `plan_recording` needs."""
    has_nothing_to_carry = _renewal(case, options) is Renewal.ALL and options.baseline_entry(case.key) is None
    return () if old is None or has_nothing_to_carry else old.takes


def plan_recording(
    case: Case, old: Recording | None, replays: Sequence[Attempt], options: SessionOptions, now: datetime
) -> RecordingPlan:
    """Decide, for each take, whether to keep it or to run it again.

    `replays` are those of `takes_to_replay`, in order. `old` is None where the file is missing or damaged.
    """
    number = _number_of_takes(case, old, options)
    afresh = (TakeAction.AFRESH,) * number
    entry = options.baseline_entry(case.key)
    if old is None:  # Deleting a stale recording must not make its change go unjudged.
        return RecordingPlan(afresh, (Drift("there is no recording"),), changed=bool(entry and entry.takes))
    renewal = _renewal(case, options)
    trials = [replay.trial for replay in replays]
    changed = has_changed(old, entry, trials)
    if renewal is Renewal.STALE:
        replays = replays[:number]
    needs = tuple(map(_action, replays))
    is_fresh = all(need is TakeAction.KEEP for need in needs)
    if renewal is Renewal.REFRESH:
        limit = now - timedelta(days=options.settings.max_age)
        only_if_moved = is_fresh and all(datetime.fromisoformat(take.at) >= limit for take in old.takes if take.at)
        return RecordingPlan(afresh, (Drift("--refresh was given"),), only_if_moved=only_if_moved, changed=changed)

    same_requests = bool(replays) and TakeAction.RERUN not in needs
    unseen_fall = _unseen_fall(old, entry)
    unseen = _unseen_reruns(old, entry, same_requests=same_requests)
    if renewal is Renewal.ALL:
        plan = RecordingPlan(afresh, (Drift("--all was given"),), carried_reruns=unseen, changed=changed)
        if same_requests and entry and new_breaches(entry, case_result(case, trials)):
            plan = replace(plan, breaches=serious_events(trials))
        if not same_requests or unseen_fall is None:
            return plan
        events = (*plan.breaches, *old.breaches)
        return replace(plan, carried=unseen_fall, carried_reruns=_for_new_takes(old.reruns), breaches=events)

    adds_takes = number > len(needs)
    reasons = [drift for replay in replays for drift in _drifts(replay.trial)]
    if adds_takes:
        reasons.append(Drift(old.lacks_takes(number)))
    elif number < len(old.takes):
        reasons.append(Drift(f"--trials would drop {count(len(old.takes) - number, 'take')}"))
    confirms = is_fresh and not adds_takes and options.may_rerun and _is_undecided(case, old, trials[:number], options)
    if confirms:
        reasons.append(Drift("its failure is new to the baseline, and reruns have yet to tell it from noise"))
    carries = same_requests and (not adds_takes or unseen_fall is not None)
    return RecordingPlan(
        actions=needs + afresh[len(needs) :],
        reasons=tuple(dict.fromkeys(reasons)),
        carried=old.confirmation if carries else None,
        carried_reruns=old.reruns if carries else unseen,
        confirms=confirms,
        changed=changed,
        breaches=old.breaches if carries else (),
    )


def in_order_to_keep(case: Case, replays: list[Attempt], old: Recording, options: SessionOptions) -> list[Attempt]:
    """Return the takes' replays. Where some takes are to be dropped, those with a new breach come first."""
    entry = options.baseline_entry(case.key)

    def new_events(replay: Attempt) -> int:
        result = case_result(case, [replay.trial])
        return len(new_breaches(entry, result) if entry else breaches(result))

    drops_takes = options.renewal is Renewal.STALE and _number_of_takes(case, old, options) < len(replays)
    return sorted(replays, key=new_events, reverse=True) if drops_takes else replays


def _renewal(case: Case, options: SessionOptions) -> Renewal:
    """Return which takes to replace. Imported answers have no agent, so they are never recorded afresh."""
    return Renewal.STALE if case.agent == NO_AGENT else options.renewal


def _number_of_takes(case: Case, old: Recording | None, options: SessionOptions) -> int:
    """Return how many takes to run. Only `--trials` lowers that. Under `--refresh`, the recorder adds the rest."""
    asked: int | None = None if case.agent == NO_AGENT else options.settings.pick("trials", case.trials)
    is_exact = "trials" in options.settings.forced or _renewal(case, options) is Renewal.REFRESH
    if asked and is_exact:
        return asked
    if old:
        return max(asked or 1, len(old.takes))
    return asked or (1 if case.agent == NO_AGENT else options.usual_takes)


def _action(replay: Attempt) -> TakeAction:
    if replay.trial.drift:
        return TakeAction.RERUN
    if any(finding.status is Status.STALE for finding in replay.trial.verdicts):
        # A judge must read the real text, and only the live agent has that.
        return TakeAction.RERUN if hides_text(replay.log.exchanges) else TakeAction.REJUDGE
    return TakeAction.KEEP


def _drifts(trial: Trial) -> list[Drift]:
    return [*trial.drift, *(Drift(finding.reason) for finding in trial.verdicts if finding.status is Status.STALE)]


def _unseen_fall(old: Recording, entry: BaselineEntry | None) -> Counts | None:
    """Return the counts of a fall that the baseline lacks. New takes add to them, so a retry cannot hide it.

    Counts that cleared the case do not: their passes would excuse a later collapse.
    """
    if entry is None or entry.takes == old.digest():
        return None
    counts = old.counts + (old.confirmation or Counts())
    if old.reruns:
        is_uncleared = old.reruns.ruling is not Ruling.NOISE
    else:
        is_uncleared = noise.is_suspect(entry.counts, counts) and counts.passes == old.counts.passes
    has_fallen = (is_uncleared and counts.failures) or noise.is_worse(entry.counts, counts, 1)
    return counts if old.breaches or has_fallen else None


def _unseen_reruns(old: Recording, entry: BaselineEntry | None, *, same_requests: bool) -> Reruns | None:
    """Return what new takes inherit of reruns that the baseline lacks.

    With the same requests, that is the case's part in a drop of the whole suite. After any change it is that a fall
    was proven, so that a few lucky trials do not clear it.
    """
    if entry is None or entry.takes == old.digest() or old.reruns is None:
        return None
    if not same_requests or old.reruns.second is None or old.reruns.first_trials_are_void:
        return Reruns(fell_from=old.reruns.fell_from) if old.reruns.fell_from else None
    return Reruns(second=old.reruns.second, second_control=old.reruns.second_control)


def _for_new_takes(reruns: Reruns | None) -> Reruns | None:
    """Return the reruns without their finding of an outage, which was about the old takes."""
    if reruns and reruns.first_trials_are_void:
        return replace(reruns, second=None, first_trials_are_void=False)
    return reruns


def _is_undecided(case: Case, old: Recording, trials: Sequence[Trial], options: SessionOptions) -> bool:
    """Whether the takes replay as they were recorded, and further trials must decide what they show."""
    kept = replace(old, takes=old.takes[: len(trials)], breaches=())
    result = replayed_result(case, trials, kept)
    entry = options.baseline_entry(case.key)
    if entry is None or not entry.is_resampled_by(result) or not kept.ended_as(trials) or not kept.failed_as(trials):
        return False
    is_cut_short = old.reruns is not None and old.reruns.ruling is Ruling.OPEN
    return is_cut_short or noise.is_red_and_undecided(result, noise.ruling_on(entry, result, options.cases))
