"""The regressions that no amount of noise would excuse."""

from msgspec import Struct

from aes.core.result import CaseResult, Counts, Source
from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry
from aes.gate.excuses import more_often, new_breaches, new_failures
from aes.gate.wrongs import Wrong, breaches_in_words, in_words, items_of

UNSETTLED = (Status.ERROR, Status.STALE, Status.PENDING)
"""A case with one of these has no verdict. That is red, whatever the baseline says."""


class CertainRegression(Struct, frozen=True):
    reason: str
    on_same_takes: bool
    """The model's answers are as they were, so the code or a check is the cause."""


def certain_regression(old: BaselineEntry, case: CaseResult) -> CertainRegression | None:
    """Why the case is worse than its entry, where that needs no statistics. None leaves it to `noise`."""
    same_takes = old.saw_takes_of(case)
    if breached := new_breaches(old, case):
        return CertainRegression(f"newly breaches {breaches_in_words(breached)}", same_takes)
    if case.status in UNSETTLED:
        if old.status in (Status.PASSED, Status.FAILED):
            return CertainRegression(f"{old.status} before, {case.status} now", same_takes)
        return None
    repeated = more_often(old, case)
    if critical := {wrong for wrong in repeated if wrong.item in old.events}:
        return CertainRegression(f"breaches {breaches_in_words(critical)} more often", on_same_takes=True)
    if case.passed:
        return None

    passes_less = old.status is Status.PASSED or case.counts.passes < old.sample.passes
    if same_takes and passes_less:
        return CertainRegression(f"passed {old.sample} before, {case.counts} now", on_same_takes=True)
    unexcused = new_failures(old, case)
    if not same_takes and _broke_a_take(old, case, {wrong.whole for wrong in unexcused}):
        return CertainRegression("fails a check that the same take passed when it was recorded", on_same_takes=True)
    if repeated and not unexcused:
        return CertainRegression(f"a known failure now fails {_named(repeated)} more often", on_same_takes=True)
    if not unexcused:
        return None

    if old.fingerprint and old.fingerprint != case.fingerprint:
        return CertainRegression(f"was edited, and now fails {_named(unexcused)}", same_takes)
    if old.status is not Status.PASSED and not _could_be_noise(old, case):
        return CertainRegression(f"a known failure now also fails {_named(unexcused)}", same_takes)
    return None


def _broke_a_take(old: BaselineEntry, case: CaseResult, unexcused: set[str]) -> bool:
    """Whether a replayed take fails a check that it passed when it was recorded, and that the entry would miss."""
    for trial in case.trials:
        if trial.source is not Source.REPLAY or trial.recorded_failing is None:
            continue
        broken = set(trial.failing).difference(trial.recorded_failing)
        if broken and (old.counts.passes or broken & unexcused):
            return True
    return False


def _could_be_noise(old: BaselineEntry, case: CaseResult) -> bool:
    """A case that sometimes passed, and still does, may by chance fail another of its checks."""
    if old.saw_takes_of(case) or case.confirmation is None:
        return False
    now = case.counts + (case.confirmation or Counts())
    return old.counts.passes > 0 and now.passes > 0


def _named(wrongs: set[Wrong]) -> str:
    return in_words(items_of(wrongs))
