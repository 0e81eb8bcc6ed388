"""The searches of `aes blame` and `aes mutate --prompt`: which of many changes make a case fail?

They run nothing themselves. A `Trial` runs the case once with some of the changes made, and they choose which.
`_first_failing` is a bisection that allows for noise. What it finds counts only once fresh trials prove it, by the
gate's test. `benchmarks/blame.py` measures both searches.
"""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

from msgspec import Struct

from aes.core.result import Counts
from aes.gate.evidence import MOST_TRIALS, clears, evidence, proof

T = TypeVar("T", bound=Hashable)
Trial = Callable[[Collection[T]], Awaitable[Counts]]
"""Runs one trial with these changes made, and no others. It counts no trial where that version gives no evidence."""

_PASSING_RATES = (0.995, 0.98, 0.95, 0.85, 0.65)
_FAILING_RATES = (0.005, 0.02, 0.05, 0.3, 0.5)
_WORTH_A_SEARCH = 10.0
"""The evidence of a fall at which `aes blame` starts to search. Its proof comes later."""
_MOST_FALSE_LEADS = 3
_MOST_HARMLESS_SUSPECTS = 5


class Proof(Struct, frozen=True):
    """The trials of a version without some changes, and of one with them."""

    without: Counts = Counts()
    with_them: Counts = Counts()

    def shows_a_fall(self, needed: float = proof(1)) -> bool:
        return evidence(self.without, self.with_them) >= needed


class Blame(Struct, Generic[T], frozen=True):
    first: Proof = Proof()
    """The old version against today's."""
    causes: Sequence[tuple[list[T], Proof]] = ()
    """Each is enough to make the case fail, and needs all of its changes."""
    is_whole: bool = False
    """Whether today's version passes again without the causes."""


async def find_culprits(trial: Trial[T], changes: Sequence[T]) -> Blame[T]:
    """Find the fewest changes that make the case fail. With none made it is the old version, and with all today's."""
    first = await _compare(trial, (), changes, needed=_WORTH_A_SEARCH)
    causes: list[tuple[list[T], Proof]] = []
    searches = 0
    while changes and first.shows_a_fall(_WORTH_A_SEARCH) and searches < len(causes) + _MOST_FALSE_LEADS:
        searches += 1
        found = await _fewest(trial, changes, first)
        rest = [change for change in changes if change not in found]
        tested = await _compare(trial, rest, found)
        if tested.shows_a_fall() and not Proof(first.without, tested.without).shows_a_fall(2):
            return Blame(first, [*causes, (found, tested)], is_whole=True)
        # The rest may hold another cause, or may not run without these changes.
        if tested.with_them.rate < 0.7 and (alone := await _compare(trial, (), found)).shows_a_fall():
            causes.append((found, alone))
            changes = rest if tested.without.trials else ()
    return Blame(first, causes)


async def find_needed(
    trial: Trial[T], removals: Sequence[T], recorded: Counts, noticed: Counter[T]
) -> dict[T, bool | None]:
    """Say of each removal whether it alone makes a passing case fail. None is undecided.

    `recorded` is how the case passes with no removal. `noticed` counts the other cases that notice each, which makes
    it likelier here. This case is added to it.
    """
    found: dict[T, bool | None] = {}
    left, whole = list(removals), recorded + await trial(())

    async def with_first(number: int) -> Counts:
        counts = await trial(left[: number + 1])
        return counts if counts.trials else Counts(0, 1)  # So that the search finds a line that breaks the file.

    while left and whole != recorded and sum(not is_needed for is_needed in found.values()) < _MOST_HARMLESS_SUSPECTS:
        weights = [1 + len(left) * max(noticed[removal] - 1, 0) / 4 for removal in left]
        is_none = len(left) * (4 if any(found.values()) else 0.4)
        position = (await _first_failing(with_first, [*weights, is_none], Proof(whole), 0.9)).start
        if position == len(left):
            return found | dict.fromkeys(left, False)
        suspect = left.pop(position)
        tested = await _compare(trial, (), [suspect], whole, least=3)
        whole = tested.without
        found[suspect] = tested.shows_a_fall() or (False if clears(whole, tested.with_them) else None)
        noticed[suspect] += tested.shows_a_fall()
    return found | dict.fromkeys(left)


async def _compare(
    trial: Trial[T],
    without: Collection[T],
    with_them: Collection[T],
    known: Counts | None = None,
    needed: float = proof(1),
    least: int = 12,
) -> Proof:
    """Add trials to the side with fewer, until they show a fall, rule one out or give no evidence.

    `known` are earlier trials of the first side. A fall to 40% can begin with passes, so it takes `least` to clear.
    """
    counts = {False: known or Counts(), True: Counts()}
    while not (tested := Proof(*counts.values())).shows_a_fall(needed):
        fewest = min(each.trials for each in counts.values())
        if fewest >= MOST_TRIALS or (clears(*counts.values()) and fewest >= (least if tested.without.passes else 4)):
            break
        sides = [side for side in counts if counts[side].trials == fewest]
        results = await asyncio.gather(*(trial(with_them if side else without) for side in sides))
        counts |= {side: counts[side] + result for side, result in zip(sides, results, strict=True)}
        if Counts() in results:
            return Proof(*counts.values())
    return tested


async def _fewest(trial: Trial[T], changes: Sequence[T], known: Proof) -> list[T]:
    """Return changes that make the case fail, of which none can be spared.

    Make them one after another, and the case first fails at one that is needed. Keep that, and search those before it.
    """
    found: list[T] = []
    left = list(changes)

    async def drop_needless(part: list[T]) -> None:
        rest = [change for change in found if change not in part]
        if rest and await _first_failing(lambda _: trial(rest), [1, 1], known) == range(1):
            found[:] = rest
        elif len(part) > 1:
            await drop_needless(part[: len(part) // 2])
            await drop_needless(part[len(part) // 2 :])

    while left:
        is_enough = 2 * len(left) if found else 1e-9
        span = await _first_failing(lambda number: trial(found + left[:number]), [is_enough] + [1] * len(left), known)
        start = max(span.start - 1, 0)
        found[:0] = left[start : span.stop - 1]
        del left[start:]
    await drop_needless(list(found))  # Changes that do not run apart were taken together.
    return found


async def _first_failing(
    trial: Callable[[int], Awaitable[Counts]], weights: Sequence[float], known: Proof, sure: float = 0.97
) -> range:
    """Return which of a row of versions is the first to fail, given how likely each is. The last is never run.

    Each trial goes where it halves the chances. The range is longer than one where versions gave no evidence.
    """
    seen = dict.fromkeys(range(len(weights) - 1), Counts())
    while True:
        spans = [range(low + 1, high + 1) for low, high in pairwise([-1, *seen, len(weights) - 1])]
        before = list(accumulate(seen.values(), initial=Counts()))
        after = list(accumulate(reversed(seen.values()), initial=Counts()))[::-1]
        odds = [
            sum(weights[span.start : span.stop])
            * _chance(known.without + passing, _PASSING_RATES)
            * _chance(known.with_them + failing, _FAILING_RATES)
            for span, passing, failing in zip(spans, before, after, strict=True)
        ]
        if max(odds) >= sure * (total := sum(odds)) or before[-1].trials >= MOST_TRIALS:
            return spans[odds.index(max(odds))]
        _, version = min((abs(share - total / 2), each) for share, each in zip(accumulate(odds), seen, strict=False))
        seen[version] += (counts := await trial(version))
        if not counts.trials:
            del seen[version]


@functools.lru_cache(maxsize=1 << 12)
def _chance(counts: Counts, rates: tuple[float, ...]) -> float:
    return sum(rate**counts.passes * (1 - rate) ** counts.failures for rate in rates)
