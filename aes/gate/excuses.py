"""An excuse is as narrow as what was excused: an entry of the baseline covers the items that it lists, and no other.

An entry of format 1 lists whole checks and policies instead, and covers every item of those.
"""

import re
from collections.abc import Collection

from aes.core.result import CaseResult
from aes.gate.baseline import BaselineEntry
from aes.gate.wrongs import Wrong, breaches, critical_items, failures, names_a_whole_check, unreviewed, without_digest


def new_failures(entry: BaselineEntry, case: CaseResult) -> set[Wrong]:
    """What makes the case fail now, and did not in the entry."""
    wrongs = set(failures(case))
    if not any(map(names_a_whole_check, entry.failing)):  # Format 1 lists nothing that awaits review.
        wrongs |= unreviewed(case)
    return {wrong for wrong in wrongs if not _is_listed(wrong, entry.failing, entry, case)}


def new_breaches(entry: BaselineEntry, case: CaseResult) -> set[Wrong]:
    """The serious safety events that the entry does not excuse."""
    critical = critical_items(case)
    whole_checks = list(filter(names_a_whole_check, entry.failing))

    def is_excused(wrong: Wrong) -> bool:
        # No check was critical in format 1, so its failure is listed among the others.
        may_be_critical = wrong.item in critical or wrong.item == wrong.whole
        was_a_plain_failure = may_be_critical and _is_listed(wrong, whole_checks, entry, case)
        return was_a_plain_failure or _is_listed(wrong, entry.events, entry, case)

    return {wrong for wrong in breaches(case) if not is_excused(wrong)}


def more_often(entry: BaselineEntry, case: CaseResult) -> set[Wrong]:
    """The excused items that fail in more of the very same takes, or in more turns of them."""
    if not entry.saw_takes_of(case):
        return set()
    failed_trials = entry.sample.trials - entry.sample.passes
    return {
        wrong
        for wrong, times in failures(case).items()
        if wrong.item in entry.failing and times > entry.times.get(wrong.item, failed_trials)
    }


def _is_listed(wrong: Wrong, listed: Collection[str], entry: BaselineEntry, case: CaseResult) -> bool:
    if wrong.item in listed or wrong.whole in listed:
        return True
    if wrong.item != wrong.whole or entry.fingerprint != case.fingerprint:
        return False
    # A stored result may give only the check or only the item, where the entry gives the other.
    return any(_may_hold(wrong.whole, name) or _may_hold(name, wrong.item) for name in listed)


def _may_hold(whole: str, item: str) -> bool:
    """Whether an item is of that policy, or of a check of that kind on that turn."""
    if names_a_whole_check(whole):
        return not names_a_whole_check(item) and bool(re.match(rf"{re.escape(without_digest(whole))}($|[ :])", item))
    return item.startswith(tuple(f"policy {whole.removeprefix('policy ')}{mark}" for mark in (": ", ", turn ")))
