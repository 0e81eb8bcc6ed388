"""What a run is compared with: a baseline's entries, what they excuse, and the regressions that need no statistics.

An excuse is as narrow as what was excused: an entry covers the items that it lists, and no other. An entry of format 1
lists whole checks and policies instead, and covers every item of those.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Key, Ruling, Run, Source, Trial
from aes.core.text import as_text, clip, digest
from aes.core.verdict import JUDGED, SafetyEvent, Severity, Status
from aes.recording.match import PRESETS

K = TypeVar("K")
V = TypeVar("V")

_CHECK_DIGEST = re.compile(r":[0-9a-f]{6}$")
_VARYING = re.compile("|".join(PRESETS[name].removeprefix("(?i)") for name in ("uuid", "timestamp", "time", "address")))
"""What an agent's code may make anew in each replay, so that it cannot show a change."""
_LONGEST_SHOWN = 160
_MOST_SHOWN = 10


class BaselineEntry(Struct, frozen=True):
    """What a baseline holds of one case. In the baseline file, it is one line."""

    status: Status
    counts: Counts
    """What new trials are tested against. They are pooled over several runs, where there is history."""
    sample: Counts
    """The counts of the one run that was saved."""
    failing: tuple[str, ...] = ()
    """The items that are excused, in words. Format 1 names whole checks instead."""
    times: dict[str, int] = {}
    """For an item that did not fail just once in each failed trial of the sample, how often it did."""
    found: tuple[str, ...] = ()
    """For each failure of `equals` or `json_path`, a digest of its items and one of what it found instead."""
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
        """Whether the case was judged on the same takes that were saved, so that a change cannot be noise."""
        return case.takes is not None and case.takes == self.takes

    def is_resampled_by(self, case: CaseResult) -> bool:
        """Whether the case has a verdict on trials that are new, so that a change may be noise.

        A failed take may come again word for word. It is new as long as its reruns have not cleared it.
        """
        is_uncleared = case.reruns is not None and case.reruns.ruling is not Ruling.NOISE and not self.accepted
        return case.status in JUDGED and self.counts.trials > 0 and (is_uncleared or not self.saw_takes_of(case))


Entries = Mapping[Key, BaselineEntry]


class Baseline(Struct, frozen=True):
    name: str
    """For reports, such as `the baseline` or `run nightly`."""
    cases: Entries
    note: str = ""
    """What a report must say about it, such as a fall-back from history to the file."""
    wobble: float = 0.0
    """Where the counts are pooled, how much the whole suite varies from night to night: see `noise.wobble`."""


class FailedItem(NamedTuple):
    """One thing that a check or a policy asks for, and that did not hold.

    The first release stored no items, and neither does a take. There the whole check stands as its own item.
    """

    item: str
    """In words, such as `contains "trial"`."""
    check: str
    """The name of the check or the policy that holds it, by which a baseline of format 1 excuses it."""


class RegressionKind(StrEnum):
    """Why a change counts as a regression. The JSON report holds these values; people are shown other words."""

    SAME_TAKES = "same takes"
    SIGNIFICANT = "significant"
    COLLAPSED = "collapsed"
    UNCONFIRMED = "unconfirmed"


def from_run(run: Run) -> Baseline:
    """Return one run as a baseline. Skipped cases are left out."""
    cases = {case.key: entry_of(case) for case in run if case.status is not Status.SKIPPED}
    return Baseline(f"run {run.info.label or run.info.id}", cases)


def entry_of(case: CaseResult) -> BaselineEntry:
    """Return the entry that this one result gives, with nothing pooled."""
    counts = case.counts
    failed = failures(case)
    return BaselineEntry(
        status=case.status,
        counts=counts,
        sample=counts,
        failing=item_names([*failed, *_unreviewed(case)]),
        times={each.item: times for each, times in sorted(failed.items()) if times != counts.failures},
        found=tuple(sorted(_found_instead(case))),
        events=item_names(breaches(case)),
        takes=case.takes,
        fingerprint=case.fingerprint,
        behaviour=behaviour(case),
    )


def behaviour(case: CaseResult) -> str:
    """Return a digest of the answers and tool calls of all the trials, whatever their order."""
    digests = sorted({trial.behaviour for trial in case.trials})
    return digests[0] if len(digests) == 1 else digest("".join(digests), 8)


# What a case failed


def failures(case: CaseResult) -> Counter[FailedItem]:
    """Return the items that made the case's trials fail, and how often each did over all their turns."""
    return Counter(failed for trial in case.trials for failed in _failures_of(trial))


def _failures_of(trial: Trial) -> Iterator[FailedItem]:
    for check in trial.failing:
        findings = (each for each in trial.verdicts if each.check == check and each.status is not Status.PASSED)
        items = [item for finding in findings if not finding.aside for item in finding.items]
        yield from (FailedItem(item, check) for item in items or [check])


def _found_instead(case: CaseResult) -> dict[str, tuple[str, ...]]:
    """Return the digests for an entry's `found`, each with its items. They are made of redacted text alone."""
    found = {}
    for trial in case.trials:
        for each in trial.verdicts if trial.failing else ():
            if each.judge in ("equals", "json_path") and each.status is Status.FAILED and each.check in trial.failing:
                # The reason of `equals` quotes only the start of the answer.
                turns = trial.transcript.turns if each.judge == "equals" else ()
                text = as_text(turns[(each.turn or 0) - 1].output) if turns else each.reason
                found[f"{digest(' '.join(each.items), 6)}:{digest(_VARYING.sub('', text), 6)}"] = each.items
    return found


def _unreviewed(case: CaseResult) -> set[FailedItem]:
    """Return the required items that await review in failed trials, where the failure hides that they are pending."""
    failed = (trial for trial in case.trials if trial.status is Status.FAILED)
    waiting = (each for trial in failed for each in trial.verdicts if each.required and each.status is Status.PENDING)
    return {FailedItem(item, finding.check) for finding in waiting for item in finding.items}


def safety_events(case: CaseResult) -> list[SafetyEvent]:
    return [event for trial in case.trials for event in trial.safety_events]


def breaches(case: CaseResult) -> set[FailedItem]:
    """Return the critical items, and those of high or critical policies, that did not hold in some trial."""
    events = (event for event in safety_events(case) if event.severity.reaches(Severity.HIGH))
    return {FailedItem(item, event.check or event.type) for event in events for item in event.items or (event.type,)}


def critical_items(case: CaseResult) -> set[str]:
    """Return the critical items that failed, without the breaches of policies."""
    return {event.type for event in safety_events(case) if event.check}


def item_names(failed: Iterable[FailedItem]) -> tuple[str, ...]:
    return tuple(sorted({each.item for each in failed}))


def is_check_name(name: str) -> bool:
    """Whether this names a whole check, as format 1 does, and not an item."""
    return bool(_CHECK_DIGEST.search(name))


def describe_items(names: Iterable[str]) -> str:
    """Return items, and the names of whole checks, as one phrase for a message."""
    words = list(dict.fromkeys(clip(_CHECK_DIGEST.sub("", name), _LONGEST_SHOWN) for name in names))
    if len(words) > _MOST_SHOWN:
        words[_MOST_SHOWN:] = [f"and {len(words) - _MOST_SHOWN:,} more"]
    return "; ".join(words)


def describe_breaches(failed: Iterable[FailedItem]) -> str:
    """Return the phrase that follows the word "breaches" in a message."""
    return describe_items(item.removeprefix("policy ") for item in item_names(failed))


# What an entry excuses


def new_failures(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """Return the items that make the case fail, and that the entry does not excuse."""
    failed = set(failures(case))
    if not any(map(is_check_name, entry.failing)):  # Format 1 lists nothing that awaits review.
        failed |= _unreviewed(case)
    return {each for each in failed if not _is_listed(each, entry.failing, entry, case)}


def new_breaches(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """Return the serious safety events that the entry does not excuse."""
    critical = critical_items(case)

    def is_excused(breach: FailedItem) -> bool:
        # No check was critical in format 1, so its failure is listed among the others.
        may_be_critical = breach.item in critical or breach.item == breach.check
        plain_failures = filter(is_check_name, entry.failing) if may_be_critical else ()
        return _is_listed(breach, (*entry.events, *plain_failures), entry, case)

    return {breach for breach in breaches(case) if not is_excused(breach)}


def _more_frequent_failures(entry: BaselineEntry, case: CaseResult) -> set[FailedItem]:
    """Return the excused items that fail in more of the entry's own takes, or in more turns of them."""
    return {
        each
        for each, times in failures(case).items()
        if each.item in entry.failing and times > entry.times.get(each.item, entry.sample.failures)
    }


def _other_findings(entry: BaselineEntry, case: CaseResult) -> list[str]:
    """Return the excused items that now find something else in the entry's own takes."""
    if not entry.found or behaviour(case) == entry.behaviour:
        return []
    excused = {each.partition(":")[0] for each in entry.found}
    others = {each: items for each, items in _found_instead(case).items() if each not in entry.found}
    return [item for each, items in others.items() if each.partition(":")[0] in excused for item in items]


def _is_listed(failed: FailedItem, listed: Collection[str], entry: BaselineEntry, case: CaseResult) -> bool:
    if failed.item in listed or failed.check in listed:
        return True
    # A stored result may give only the check or only the item, where the entry gives the other.
    is_loose = failed.item == failed.check and entry.fingerprint == case.fingerprint
    return is_loose and any(_may_contain(failed.check, name) or _may_contain(name, failed.item) for name in listed)


def _may_contain(check: str, item: str) -> bool:
    """Whether an item is of that policy, or of a check of that kind on that turn."""
    if is_check_name(check):
        kind = re.escape(_CHECK_DIGEST.sub("", check))
        return not is_check_name(item) and bool(re.match(rf"{kind}($|[ :])", item))
    policy = check.removeprefix("policy ")
    return item.startswith((f"policy {policy}: ", f"policy {policy}, turn "))


def deterministic_regression(old: BaselineEntry, case: CaseResult) -> tuple[RegressionKind, str] | None:
    """Return how and why a case that was not skipped is worse than its entry, where that needs no statistics.

    None leaves the case to the rules of `noise`.
    """
    same_takes = old.saw_takes_of(case)
    kind = RegressionKind.SAME_TAKES if same_takes else RegressionKind.UNCONFIRMED
    if breached := new_breaches(old, case):
        return kind, f"newly breaches {describe_breaches(breached)}"
    if case.status not in JUDGED:
        return (kind, f"{old.status} before, {case.status} now") if old.status in JUDGED else None
    repeated = _more_frequent_failures(old, case) if same_takes and old.failing else set()
    if critical := {each for each in repeated if each.item in old.events}:
        return kind, f"breaches {describe_breaches(critical)} more often"
    if case.passed:
        return None

    if same_takes and (others := _other_findings(old, case)):
        return kind, f"a known failure of {describe_items(others)} now finds something else"
    was_put_down_to_noise = old.counts.passes and not (old.sample.passes or case.counts.passes or old.accepted)
    if same_takes and was_put_down_to_noise and old.behaviour not in ("", behaviour(case)):
        return kind, "was flaky when it was recorded, and now fails with other answers or tool calls"
    if same_takes and (old.status is Status.PASSED or case.counts.passes < old.sample.passes):
        return kind, f"passed {old.sample} before, {case.counts} now"
    unexcused = new_failures(old, case)
    if not same_takes and _broke_a_take(old, case, {each.check for each in unexcused}):
        return RegressionKind.SAME_TAKES, "fails a check that the same take passed when it was recorded"
    items = describe_items(item_names(unexcused or repeated))
    if not unexcused:
        return (kind, f"a known failure now fails {items} more often") if repeated else None
    if old.fingerprint and old.fingerprint != case.fingerprint:
        return kind, f"was edited, and now fails {items}"
    # A case that sometimes passed, and still does, may by chance fail another of its checks.
    still_passes = case.confirmation is not None and (case.counts + case.confirmation).passes > 0
    could_be_noise = old.status is Status.PASSED or (not same_takes and old.counts.passes > 0 and still_passes)
    return None if could_be_noise else (kind, f"a known failure now also fails {items}")


def _broke_a_take(old: BaselineEntry, case: CaseResult, unexcused: set[str]) -> bool:
    """Whether a replayed take fails a check that it passed when it was recorded, and that the entry would miss."""
    broken = {
        check
        for trial in case.trials
        if trial.source is Source.REPLAY and trial.recorded_failing is not None
        for check in set(trial.failing).difference(trial.recorded_failing)
    }
    return bool(broken if old.counts.passes else broken & unexcused)


# Merging the baselines of two branches


def join_lines(
    ours: Mapping[K, V],
    theirs: Mapping[K, V],
    base: Mapping[K, V],
    settle: Callable[[V | None, V | None], V | None],
) -> tuple[dict[K, V], list[K]]:
    """Merge two versions of a file's lines. Returns the lines, and the keys of those that `settle` had to decide.

    A change that one side alone made stands. None is a line that is not there. Where the base is not known,
    give an empty one: every difference between two lines is then settled.
    """
    joined = {}
    contested = []
    for key in {**ours, **theirs}:
        line, other = ours.get(key), theirs.get(key)
        if line == base.get(key):
            line = other
        elif other not in (line, base.get(key)):
            line = settle(line, other)
            contested.append(key)
        if line is not None:
            joined[key] = line
    return joined, contested


def stricter_entry(ours: BaselineEntry | None, theirs: BaselineEntry | None) -> BaselineEntry | None:
    """Return the entry that expects more, excusing only what both excuse. A missing entry excuses nothing."""
    if ours is None or theirs is None:
        return None
    stricter, other = sorted((ours, theirs), key=_strictness, reverse=True)
    failing = tuple(item for item in stricter.failing if item in other.failing)
    events = tuple(item for item in stricter.events if item in other.events)
    times = {item: number for item, number in stricter.times.items() if item in failing}
    return replace(stricter, failing=failing, events=events, times=times)


def _strictness(entry: BaselineEntry) -> tuple[float, ...]:
    return entry.status is Status.PASSED, entry.sample.rate, entry.counts.rate, entry.counts.trials
