"""Joining what two branches made of a baseline, line by line."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry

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
