"""Bounds on the numbers in an answer."""

import bisect
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from aes.checks.check import Check, Evidence, range_of
from aes.checks.numerals import CURRENCY, NUMBER, SCALE, values_of
from aes.checks.text import compiled, searched_by, without_markup, without_thinking
from aes.core.fields import Count, Form, Pattern
from aes.core.text import clip, count, quote
from aes.core.verdict import Item, Verdict

_ANY_NUMBER = r"(?:(?<!\w)[-−])?\d+"

_SCALE_IN_PATTERN = re.compile(rf"\)(?: |\\s)?[*+?]?{SCALE}(?![?*])")

_MINUS = re.compile(
    r"(?<![\w%)+*/=−–-])(?:[-−–]|(?i:minus|negative) )[*_]{0,2}(?:[A-Z]{0,2}[$¢£¥\u20a0-\u20c0] ?|[A-Z]{3} ?)?\Z"
)
"""What stands before a negative number, as in -50, -**$50** and -USD 50, but not in 5%-10%."""
_SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")
_SPACED = r"(?<![\d.,])\d{1,3}(?: \d{3}){1,6}(?!\d)"
_SPACED_MONEY = re.compile(rf"{CURRENCY} ?{_SPACED}|{_SPACED}(?:[.,]\d\d)? ?{CURRENCY}")
"""A plain space parts two numbers, except in an amount of money."""

_SENTENCE_GAP = re.compile(r"(?<=[.!?])\s|\n")

_Match = re.Match[str]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class NumbersForm(Form):
    pattern: Pattern = _ANY_NUMBER
    min: Finite | None = None
    max: Finite | None = None
    at_least: Count = 0

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("this bounds nothing. Give a `min` or a `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}). Swap them")
        if self.min is not None and 0 < self.min < 100 and _SCALE_IN_PATTERN.search(self.pattern):
            raise ValueError('"2 million" is read as 2000000, whatever the pattern. Write min in full')
        return self

    def allows(self, number: float) -> bool:
        return (self.min is None or number >= self.min) and (self.max is None or number <= self.max)


class _Number(NamedTuple):
    match: _Match
    readings: tuple[float, ...]
    """Empty for a match without digits. Two for a number whose minus the pattern leaves out, as in "-20% off"."""


class Numbers(Check):
    r"""Every number that `pattern` finds is within `min` and `max`. Without a pattern, every number counts.

    - `at_least` is the fewest matches. It is 1 where there is a `min`, except in a policy or `each_turn`, and else 0.
    - A number that a group catches is taken whole: `(\d+)% off` finds 12.5 in "12.5% off" and in "12,5% off".
      `1,200` is a thousand and two hundred, and so is `1.200 €`. `1.200` is 1.2, and `€1.200` must fit as both.
    - "5k", "5 million", "5 Mio." and "3万5000" are read in full, even where the pattern spells the suffix, so write the
      bounds in full too. `m`, `B` and `T` count only beside a currency, as in "$5m".
    - A minus counts, as in "-$50". If the pattern leaves it out, the number must fit both with it and without.
    - A match without digits, such as "twenty", is unknown.
    """

    numbers: NumbersForm
    case_sensitive: bool = False
    _fewest: int = PrivateAttr(0)

    @model_validator(mode="after")
    def _min_needs_a_number(self, info: ValidationInfo) -> Self:
        form = self.numbers
        expects_one = form.min is not None and not (info.context or {}).get("on_every_turn")
        self._fewest = form.at_least if "at_least" in form.model_fields_set else int(expects_one)
        return self

    def evaluate(self, evidence: Evidence) -> Verdict:
        form = self.numbers
        wanted = range_of(form.min, form.max)
        heading = "numbers" if form.pattern == _ANY_NUMBER else f"numbers /{form.pattern}/"
        text = searched_by(form.pattern, _with_groups_joined(without_markup(evidence.output, form.pattern)))
        pattern = compiled(form.pattern, case_sensitive=self.case_sensitive)
        found = list(_numbers(pattern, text))
        outside = [(number, each.match) for each in found for number in each.readings if not form.allows(number)]
        unread = [each.match for each in found if not each.readings]

        items = []
        for number, match in dict(outside).items():
            words = _around(match)
            # Spelled anew, a number that is part of a secret would escape redaction.
            shown = f"{number:.15g}" if match[0] in evidence.tape.redactor.text(words) else "a hidden number"
            items.append(Item(f"{heading}: {shown} is not {wanted}", words))
        if unread:
            items.append(Item(f"{heading}: a match without digits is unknown"))
        said = without_thinking(text, form.pattern)
        stated = len(found) if said == text else len(list(_numbers(pattern, said)))
        if stated < self._fewest:
            items.append(Item(f"{heading}: at_least {self._fewest}"))

        if outside:
            number, match = outside[0]
            reason = f"expected {wanted}, found {number:,.15g} in {quote(_around(match))}"
            return Verdict(False, reason=reason, evidence=_around(match), items=items)
        if unread:
            reason = f"expected /{form.pattern}/ to find a number, found {quote(unread[0][0])}"
            return Verdict(None, reason=reason, items=items)
        if items:
            expected = f"expected {count(self._fewest, 'number')} or more by /{form.pattern}/"
            return Verdict(False, reason=f"{expected}, found {stated} in {quote(evidence.output)}", items=items)
        listed = clip(", ".join(f"{each.readings[0]:.15g}" for each in found))
        return Verdict(True, reason=f"found {listed}: {wanted}" if found else f"found no match for /{form.pattern}/")


def _with_groups_joined(text: str) -> str:
    """Join the digit groups of "1 200", whose no-break space the normal form would turn into a plain one."""
    text = _SPACED_MONEY.sub(lambda amount: re.sub(r"(?<=\d) (?=\d)", "'", amount[0]), text)
    return _SPACE_IN_A_NUMBER.sub("'", text)


def _numbers(pattern: re.Pattern[str], text: str) -> Iterator[_Number]:
    """Yield the numbers that the groups catch, each read whole: `(\\d+)%` finds 12.5 in "12.5%", and not 5."""
    written = list(NUMBER.finditer(text))
    ends = [number.end() for number in written]
    seen = set()
    for match in pattern.finditer(text):
        groups = [match.span(n) for n in range(1, pattern.groups + 1) if match[n]] or [match.span()]
        caught = [
            (start, number)
            for start, end in groups
            for number in written[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, end) + 1]
            if number.start() < end
        ]
        if match[0] and not caught:
            yield _Number(match, ())
        for start, number in caught:
            if number.start() not in seen:
                seen.add(number.start())
                yield _Number(match, _readings(number, start, any_number=pattern.pattern == _ANY_NUMBER))


def _readings(number: _Match, caught_from: int, *, any_number: bool) -> tuple[float, ...]:
    values = tuple(values_of(number))
    negated = tuple(-value for value in values)
    text = number.string
    if re.search(r"(?<!\w)[-−][$€£]?$", text[caught_from : number.start()]):
        return negated
    minus = _MINUS.search(text, max(number.start() - 16, 0), number.start())
    is_range = minus and text[max(minus.start() - 3, 0) : minus.start()].rstrip(" ")[-1:].isdigit()  # "$5 -$10"
    if not minus or is_range:
        return values
    return negated if any_number and minus[0][0] in "-−" else values + negated


def _around(match: _Match) -> str:
    """The sentence that holds a match, or the words just before and after it in a long one."""
    before = _SENTENCE_GAP.split(match.string[: match.start()])[-1]
    after = _SENTENCE_GAP.split(match.string[match.end() :], maxsplit=1)[0]
    return " ".join(before.split(" ")[-12:]) + match[0] + " ".join(after.split(" ")[:12])
