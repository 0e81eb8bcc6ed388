"""The items of a verdict: the separate things that a check asks for, of which it lists those that did not hold.

A baseline excuses an item by its words. So the words say what was asked for, in full, and stay the same from one
trial to the next: they hold no wording of the answer, no line number and no time.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from aes.core.text import as_text, dumps
from aes.core.verdict import Item, Verdict


def spelled(value: Any) -> str:
    """A value in an item's words. Unlike in a reason, it is never cut short."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return dumps(value) if isinstance(value, str) else as_text(value)


def as_item(words: str, verdict: Verdict, *, critical: bool = False) -> Verdict:
    """The verdict on one item of a check. With `critical`, its failure is critical unless the case says not."""
    if verdict.passed:
        return verdict
    if verdict.passed is None:
        return dataclasses.replace(verdict, items=[Item(f"{words} is unknown")])
    return dataclasses.replace(verdict, items=[Item(words, verdict.evidence, critical)])


def as_limit(words: str, verdict: Verdict, figures: Sequence[float | None], most: float) -> Verdict:
    """As `as_item`, with one more item for each tenfold excess: to excuse a small one is not to excuse any."""
    verdict = as_item(words, verdict)
    found = sum(filter(None, figures))
    times = 10
    while verdict.passed is False and most and found > most * times:
        excess = Item(f"{words}, over {times:,} times", verdict.evidence)
        verdict = dataclasses.replace(verdict, items=[*verdict.items, excess])
        times *= 10
    return verdict


def under(heading: str, verdict: Verdict) -> Verdict:
    """The verdict, with these words before each of its items."""
    if not verdict.items:
        return verdict
    items = [Item(f"{heading} {item.words}", item.evidence, item.critical) for item in verdict.items]
    return dataclasses.replace(verdict, items=items)


def all_of(verdicts: Sequence[Verdict]) -> Verdict:
    """One verdict for the parts of a check, scored by the share that passed.

    It lists the items that are unknown beside those that failed: an excused failure must not hide them.
    """
    failed = [verdict for verdict in verdicts if verdict.passed is False]
    unknown = [verdict for verdict in verdicts if verdict.passed is None]
    passed: bool | None = True
    if failed:
        passed = False
    elif unknown:
        passed = None
    return Verdict(
        passed,
        sum(bool(verdict.passed) for verdict in verdicts) / len(verdicts),
        "; ".join(dict.fromkeys(verdict.reason for verdict in failed or unknown or verdicts)),
        evidence="; ".join(dict.fromkeys(verdict.evidence for verdict in failed if verdict.evidence)),
        items=[item for verdict in failed + unknown for item in verdict.items or [Item(verdict.reason)]],
    )
