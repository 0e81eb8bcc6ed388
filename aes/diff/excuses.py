"""An excuse is as narrow as what was excused: an entry of the baseline covers the items that it lists, and no other.

An entry of format 1 lists whole checks and policies instead, and covers every item of those.
"""

import re
from collections.abc import Collection

from aes.data.result import CaseResult
from aes.diff.baseline import BaselineEntry
from aes.diff.wrongs import Wrong, breaches, critical_items, failures, without_digest


def new_failures(entry: BaselineEntry, case: CaseResult) -> set[Wrong]:
    """What makes the case fail now, and did not in the entry."""
    return {wrong for wrong in failures(case) if not _is_listed(wrong, entry.failing, entry, case)}


def new_breaches(entry: BaselineEntry, case: CaseResult) -> set[Wrong]:
    """The serious safety events that the entry does not excuse."""
    critical = critical_items(case)

    def is_excused(wrong: Wrong) -> bool:
        # No check was critical in format 1, so its failure is listed among the others.
        was_a_plain_failure = wrong.item in critical and wrong.whole in entry.failing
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
        if wrong.item != wrong.whole and wrong.item in entry.failing and times > failed_trials
    }


def _is_listed(wrong: Wrong, listed: Collection[str], entry: BaselineEntry, case: CaseResult) -> bool:
    if wrong.item in listed or wrong.whole in listed:
        return True
    if wrong.item != wrong.whole or entry.fingerprint != case.fingerprint:
        return False
    # The result was stored without items. All that it can show is that the same kind of check fails.
    kind = re.compile(rf"(policy )?{re.escape(without_digest(wrong.whole))}($|[ :,])")
    return any(map(kind.match, listed))
