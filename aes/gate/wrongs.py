"""What a case got wrong, item by item. `excuses` says which of that a baseline covers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aes.core.result import CaseResult, Trial
from aes.core.text import clip
from aes.core.verdict import Severity, Status

_DIGEST = re.compile(r":[0-9a-f]{6}$")
_LONGEST_SHOWN = 160
_MOST_SHOWN = 10


class Wrong(NamedTuple):
    """One item that did not hold.

    The first release stored no items, and neither does a take. There the whole check stands as its own item.
    """

    item: str
    """In words, such as `contains "trial"`."""
    whole: str
    """The name of the check or the policy that holds it, by which a baseline of format 1 excuses it."""


def failures(case: CaseResult) -> Counter[Wrong]:
    """What made the case's trials fail, and how often over all their turns."""
    return Counter(wrong for trial in case.trials for wrong in _failures_of(trial))


def unreviewed(case: CaseResult) -> set[Wrong]:
    """The required checks that await a person in a trial that failed. That failure hides them from its status."""
    failed = (trial for trial in case.trials if trial.status is Status.FAILED)
    waiting = (each for trial in failed for each in trial.verdicts if each.required and each.status is Status.PENDING)
    return {Wrong(item, finding.check) for finding in waiting for item in finding.items}


def breaches(case: CaseResult) -> set[Wrong]:
    """The critical items, and those of high or critical policies, that did not hold in any trial."""
    events = (event for trial in case.trials for event in trial.safety_events)
    return {
        Wrong(item, event.check or event.type)
        for event in events
        if event.severity.reaches(Severity.HIGH)
        for item in event.items or (event.type,)
    }


def critical_items(case: CaseResult) -> set[str]:
    """The critical items that failed, without the breaches of policies."""
    return {event.type for trial in case.trials for event in trial.safety_events if event.check}


def items_of(wrongs: Iterable[Wrong]) -> tuple[str, ...]:
    return tuple(sorted({wrong.item for wrong in wrongs}))


def times_of(case: CaseResult) -> dict[str, int]:
    """How often each item failed, for those that did not fail just once in every failed trial."""
    failed_trials = case.counts.trials - case.counts.passes
    return {wrong.item: times for wrong, times in sorted(failures(case).items()) if times != failed_trials}


def names_a_whole_check(name: str) -> bool:
    return bool(_DIGEST.search(name))


def without_digest(name: str) -> str:
    return _DIGEST.sub("", name)


def in_words(names: Iterable[str]) -> str:
    """Items, and the names of whole checks, as people should see them."""
    words = list(dict.fromkeys(clip(without_digest(name), _LONGEST_SHOWN) for name in names))
    if len(words) > _MOST_SHOWN:
        words[_MOST_SHOWN:] = [f"and {len(words) - _MOST_SHOWN:,} more"]
    return "; ".join(words)


def breaches_in_words(wrongs: Iterable[Wrong]) -> str:
    """To follow the word "breaches"."""
    return in_words(item.removeprefix("policy ") for item in items_of(wrongs))


def _failures_of(trial: Trial) -> Iterator[Wrong]:
    for check in trial.failing:
        findings = (each for each in trial.verdicts if each.check == check and each.status is not Status.PASSED)
        items = [item for finding in findings if not finding.aside for item in finding.items]
        for item in items or [check]:
            yield Wrong(item, check)
