"""What a run is compared with."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Key, Run, Trial
from aes.core.text import clip, digest
from aes.core.verdict import Severity, Status


class BaselineEntry(Struct, frozen=True):
    """What a baseline holds of one case. In the baseline file, it is one line."""

    status: Status
    counts: Counts
    """What new trials are tested against. They are pooled over several runs, where there is history."""
    sample: Counts
    """The counts of the one run that was saved."""
    failing: tuple[str, ...] = ()
    """The items that are excused, in words. Format 1 names whole checks instead: see `excuses`."""
    times: dict[str, int] = {}
    """For an item that did not fail just once in each failed trial of the sample, how often it did."""
    events: tuple[str, ...] = ()
    """The critical items, and those of high or critical policies, that are excused."""
    takes: str | None = None
    fingerprint: str = ""
    behaviour: str = ""
    accepted: str = ""
    """Why a worse result was saved."""
    since: str = ""
    """The start and the id of the run with an accepted fall or a fix. The case's history begins there."""

    def saw_takes_of(self, case: CaseResult) -> bool:
        """Whether the case was judged on the very takes that were saved, so that chance has no part in a change."""
        return case.takes is not None and case.takes == self.takes

    def is_resampled_by(self, case: CaseResult) -> bool:
        """Whether the case has a verdict on trials that are new, so that a change may be noise."""
        judged = case.status in (Status.PASSED, Status.FAILED)
        return judged and self.counts.trials > 0 and not self.saw_takes_of(case)


class Baseline(Struct, frozen=True):
    name: str
    """For reports, such as `the baseline` or `run nightly`."""
    cases: Mapping[Key, BaselineEntry]
    note: str = ""
    """What a report must say about it, such as a fall-back from history to the file."""
    wobble: float = 0.0
    """Where the counts are pooled, how far the whole suite strays from night to night: see `drop.wobble`."""


def from_run(run: Run) -> Baseline:
    """One run as a baseline. Skipped cases are left out."""
    cases = {case.key: entry_of(case) for case in run if case.status is not Status.SKIPPED}
    return Baseline(f"run {run.info.label or run.info.id}", cases)


def entry_of(case: CaseResult) -> BaselineEntry:
    """The entry that this one result gives, with nothing pooled."""
    counts = case.counts
    return BaselineEntry(
        status=case.status,
        counts=counts,
        sample=counts,
        failing=item_names([*failures(case), *unreviewed(case)]),
        times=times_of(case),
        events=serious_events(case),
        takes=case.takes,
        fingerprint=case.fingerprint,
        behaviour=behaviour(case),
    )


def serious_events(case: CaseResult) -> tuple[str, ...]:
    """The critical items, and those of high or critical policies, that failed in any trial, sorted."""
    for trial in case.trials:
        if trial.safety_events:
            return item_names(breaches(case))
    return ()


def behaviour(case: CaseResult) -> str:
    """A digest of the answers and tool calls of all the trials, whatever their order."""
    if len(case.trials) == 1:
        return case.trials[0].behaviour
    digests = sorted({trial.behaviour for trial in case.trials})
    return digests[0] if len(digests) == 1 else digest("".join(digests), 8)


_DIGEST = re.compile(r":[0-9a-f]{6}$")
_LONGEST_SHOWN = 160
_MOST_SHOWN = 10


class FailedItem(NamedTuple):
    """One item that did not hold.

    The first release stored no items, and neither does a take. There the whole check stands as its own item.
    """

    item: str
    """In words, such as `contains "trial"`."""
    whole: str
    """The name of the check or the policy that holds it, by which a baseline of format 1 excuses it."""


def failures(case: CaseResult) -> Counter[FailedItem]:
    """What made the case's trials fail, and how often over all their turns."""
    return Counter(wrong for trial in case.trials for wrong in _failures_of(trial))


def unreviewed(case: CaseResult) -> set[FailedItem]:
    """The required checks that await a person in a trial that failed. That failure hides them from its status."""
    failed = (trial for trial in case.trials if trial.status is Status.FAILED)
    waiting = (each for trial in failed for each in trial.verdicts if each.required and each.status is Status.PENDING)
    return {FailedItem(item, finding.check) for finding in waiting for item in finding.items}


def breaches(case: CaseResult) -> set[FailedItem]:
    """The critical items, and those of high or critical policies, that did not hold in any trial."""
    events = (event for trial in case.trials for event in trial.safety_events)
    return {
        FailedItem(item, event.check or event.type)
        for event in events
        if event.severity.reaches(Severity.HIGH)
        for item in event.items or (event.type,)
    }


def critical_items(case: CaseResult) -> set[str]:
    """The critical items that failed, without the breaches of policies."""
    return {event.type for trial in case.trials for event in trial.safety_events if event.check}


def item_names(wrongs: Iterable[FailedItem]) -> tuple[str, ...]:
    return tuple(sorted({wrong.item for wrong in wrongs}))


def times_of(case: CaseResult) -> dict[str, int]:
    """How often each item failed, for those that did not fail just once in every failed trial."""
    failed_trials = case.counts.trials - case.counts.passes
    return {wrong.item: times for wrong, times in sorted(failures(case).items()) if times != failed_trials}


def is_check_name(name: str) -> bool:
    return bool(_DIGEST.search(name))


def without_digest(name: str) -> str:
    return _DIGEST.sub("", name)


def describe_items(names: Iterable[str]) -> str:
    """Items, and the names of whole checks, as people should see them."""
    words = list(dict.fromkeys(clip(without_digest(name), _LONGEST_SHOWN) for name in names))
    if len(words) > _MOST_SHOWN:
        words[_MOST_SHOWN:] = [f"and {len(words) - _MOST_SHOWN:,} more"]
    return "; ".join(words)


def breaches_in_words(wrongs: Iterable[FailedItem]) -> str:
    """To follow the word "breaches"."""
    return describe_items(item.removeprefix("policy ") for item in item_names(wrongs))


def _failures_of(trial: Trial) -> Iterator[FailedItem]:
    for check in trial.failing:
        findings = (each for each in trial.verdicts if each.check == check and each.status is not Status.PASSED)
        items = [item for finding in findings if not finding.aside for item in finding.items]
        for item in items or [check]:
            yield FailedItem(item, check)


def new_failures(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """What makes the case fail now, and did not in the entry."""
    wrongs = set(failures(case))
    if not any(map(is_check_name, entry.failing)):  # Format 1 lists nothing that awaits review.
        wrongs |= unreviewed(case)
    return {wrong for wrong in wrongs if not _is_listed(wrong, entry.failing, entry, case)}


def new_breaches(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """The serious safety events that the entry does not excuse."""
    critical = critical_items(case)
    whole_checks = list(filter(is_check_name, entry.failing))

    def is_excused(wrong: FailedItem) -> bool:
        # No check was critical in format 1, so its failure is listed among the others.
        may_be_critical = wrong.item in critical or wrong.item == wrong.whole
        was_a_plain_failure = may_be_critical and _is_listed(wrong, whole_checks, entry, case)
        return was_a_plain_failure or _is_listed(wrong, entry.events, entry, case)

    return {wrong for wrong in breaches(case) if not is_excused(wrong)}


def more_often(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """The excused items that fail in more of the very same takes, or in more turns of them."""
    if not entry.saw_takes_of(case):
        return set()
    failed_trials = entry.sample.trials - entry.sample.passes
    return {
        wrong
        for wrong, times in failures(case).items()
        if wrong.item in entry.failing and times > entry.times.get(wrong.item, failed_trials)
    }


def _is_listed(wrong: FailedItem, listed: Collection[str], entry: BaselineEntry, case: CaseResult) -> bool:
    if wrong.item in listed or wrong.whole in listed:
        return True
    if wrong.item != wrong.whole or entry.fingerprint != case.fingerprint:
        return False
    # A stored result may give only the check or only the item, where the entry gives the other.
    return any(_may_hold(wrong.whole, name) or _may_hold(name, wrong.item) for name in listed)


def _may_hold(whole: str, item: str) -> bool:
    """Whether an item is of that policy, or of a check of that kind on that turn."""
    if is_check_name(whole):
        return not is_check_name(item) and bool(re.match(rf"{re.escape(without_digest(whole))}($|[ :])", item))
    return item.startswith(tuple(f"policy {whole.removeprefix('policy ')}{mark}" for mark in (": ", ", turn ")))


K = TypeVar("K")
V = TypeVar("V")


def join_lines(
    ours: Mapping[K, V],
    theirs: Mapping[K, V],
    base: Mapping[K, V],
    settle: Callable[[V | None, V | None], V | None],
) -> tuple[dict[K, V], list[K]]:
    """The joined lines, and those of them that both sides changed, for which `settle` decided.

    A change that one side alone made stands. None is a line that is not there. Where the base is not known,
    give an empty one: every difference between two lines is then settled.
    """
    joined = {}
    contested = []
    for key in {**ours, **theirs}:
        mine = ours.get(key)
        other = theirs.get(key)
        if other in (mine, base.get(key)):
            line = mine
        elif mine == base.get(key):
            line = other
        else:
            line = settle(mine, other)
            contested.append(key)
        if line is not None:
            joined[key] = line
    return joined, contested


def stricter_entry(ours: BaselineEntry | None, theirs: BaselineEntry | None) -> BaselineEntry | None:
    """The entry that expects more, left to excuse only what both do. No entry at all excuses nothing."""
    if ours is None or theirs is None:
        return None
    stricter = max(ours, theirs, key=_strictness)
    failing = tuple(item for item in stricter.failing if item in ours.failing and item in theirs.failing)
    events = tuple(item for item in stricter.events if item in ours.events and item in theirs.events)
    times = {item: number for item, number in stricter.times.items() if item in failing}
    return replace(stricter, failing=failing, events=events, times=times)


def _strictness(entry: BaselineEntry) -> tuple[float, ...]:
    return entry.status is Status.PASSED, entry.sample.rate, entry.counts.rate, entry.counts.trials
