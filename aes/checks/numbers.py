"""Bounds on the numbers in an answer."""

import bisect
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from aes.checks.check import Check, Evidence, range_of
from aes.checks.text import compiled, searched_by, without_thinking
from aes.core.fields import Count, Form, Pattern
from aes.core.text import clip, count, quote
from aes.core.verdict import Item, Verdict

_COMMA_GROUPS = r"(?!0)\d{1,3}(?:(?:,\d{3})+|(?:,\d\d){1,6},\d{3})(?!\d)(?:\.\d+)?"
_OTHER_GROUPS = r"(?!0)\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}|(?:['’\u00a0\u202f]\d{3})+(?:[.,]\d+)?)(?!\d)"
_EXPONENT = r"(?<!\w)\d+(?:\.\d+)?[eE][-+]?\d+\b"
_PLAIN = r"\d+(?:\.\d+|(?<!,\d)(?<!,\d\d),\d+(?!\d|,\d))?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?P<exponent>{_EXPONENT})|(?P<commas>{_COMMA_GROUPS})|(?P<other>{_OTHER_GROUPS})|{_PLAIN}")

_ANY_NUMBER = r"(?:(?<!\w)[-−])?\d+"

_WORDS = {
    "hundred": 2,
    "thousand": 3,
    "lakh": 5,
    "million": 6,
    "mn": 6,
    "crore": 7,
    "billion": 9,
    "bn": 9,
    "trillion": 12,
}
_POWERS = _WORDS | {"k": 3, "m": 6, "mm": 6, "b": 9, "t": 12}
_WORD = rf"[^\S\n]?-?(?ai:(?:{'|'.join(_WORDS)})s?)"
_SCALE = re.compile(rf"(?:{_WORD}|[kKM])(?![a-zA-Z\d])")
_MONEY_SCALE = re.compile(rf"(?:{_WORD}|[^\S\n]?[kKM]|[mbBT]|MM)(?![a-zA-Z\d])")
"""Elsewhere these letters are units and labels: 5m of cable, seat 5B."""
_CURRENCY = r"(?:[$€£¥₹]|USD|EUR|GBP|dollars|euros)"
_MONEY_BEFORE = re.compile(rf"{_CURRENCY}\s?$")
_MONEY_AFTER = re.compile(rf"\s?[a-zA-Z]{{1,2}}\s?{_CURRENCY}(?!\d)")
_SCALE_IN_PATTERN = re.compile(rf"\)(?: |\\s)?[*+?]?{_SCALE.pattern}(?![?*])")

_MINUS = re.compile(
    r"(?<![\w%)+*/=−–-])(?:[-−–]|(?i:minus|negative) )[*_]{0,2}(?:[A-Z]{0,2}[$¢£¥\u20a0-\u20c0] ?|[A-Z]{3} ?)?\Z"
)
"""What stands before a negative number, as in -50, -**$50** and -USD 50, but not in 5%-10%."""
_SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")
_SPACED = r"(?<![\d.,])\d{1,3}(?: \d{3}){1,6}(?!\d)"
_SPACED_MONEY = re.compile(rf"{_CURRENCY} ?{_SPACED}|{_SPACED}(?:[.,]\d\d)? ?{_CURRENCY}")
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

    - An answer with no match passes, as a policy needs. `at_least: 1` demands a match.
    - A number that a group catches is taken whole: `(\d+)% off` finds 12.5 in "12.5% off" and in "12,5% off".
      `1,200` is a thousand and two hundred, and `1.200` is 1.2.
    - "5k", "5M" and "5 million" are read in full, even where the pattern spells the suffix, so write the bounds in
      full too. `m`, `B` and `T` count only beside a currency: "$5m" is five million, and "5m" is 5.
    - A minus counts, as in "-$50". If the pattern leaves it out, the number must fit both with it and without.
    - A match without digits, such as "twenty", is unknown.
    """

    numbers: NumbersForm
    case_sensitive: bool = False

    def evaluate(self, evidence: Evidence) -> Verdict:
        form = self.numbers
        wanted = range_of(form.min, form.max)
        heading = "numbers" if form.pattern == _ANY_NUMBER else f"numbers /{form.pattern}/"
        text = searched_by(form.pattern, _with_groups_joined(evidence.output))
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
        if stated < form.at_least:
            items.append(Item(f"{heading}: at_least {form.at_least}"))

        if outside:
            number, match = outside[0]
            reason = f"expected {wanted}, found {number:,.15g} in {quote(_around(match))}"
            return Verdict(False, reason=reason, evidence=_around(match), items=items)
        if unread:
            reason = f"expected /{form.pattern}/ to find a number, found {quote(unread[0][0])}"
            return Verdict(None, reason=reason, items=items)
        if items:
            expected = f"expected {count(form.at_least, 'number')} or more by /{form.pattern}/"
            return Verdict(False, reason=f"{expected}, found {stated} in {quote(evidence.output)}", items=items)
        listed = clip(", ".join(f"{each.readings[0]:.15g}" for each in found))
        return Verdict(True, reason=f"found {listed}: {wanted}" if found else f"found no match for /{form.pattern}/")


def _with_groups_joined(text: str) -> str:
    """Join the digit groups of "1 200", whose no-break space the normal form would turn into a plain one."""
    text = _SPACED_MONEY.sub(lambda amount: re.sub(r"(?<=\d) (?=\d)", "'", amount[0]), text)
    return _SPACE_IN_A_NUMBER.sub("'", text)


def _numbers(pattern: re.Pattern[str], text: str) -> Iterator[_Number]:
    """Yield the numbers that the groups catch, each read whole: `(\\d+)%` finds 12.5 in "12.5%", and not 5."""
    written = list(_NUMBER.finditer(text))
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
    value = _value(number)
    text = number.string
    if re.search(r"(?<!\w)[-−][$€£]?$", text[caught_from : number.start()]):
        return (-value,)
    minus = _MINUS.search(text, max(number.start() - 16, 0), number.start())
    is_range = minus and text[max(minus.start() - 3, 0) : minus.start()].rstrip(" ")[-1:].isdigit()  # "$5 -$10"
    if not minus or is_range:
        return (value,)
    return (-value,) if any_number and minus[0][0] in "-−" else (value, -value)


def _value(number: _Match) -> float:
    if number["exponent"]:
        return float(number[0])
    digits = re.sub(r"[^\d.]" if number["commas"] else r"[^\d.,]", "", number[0])
    if number["other"] and ("," in digits or digits.count(".") > 1):
        digits = digits.replace(".", "")
    return float(f"{digits.replace(',', '.')}e{_power(number)}")  # 1.1 * 1000 is a little more than 1100.


def _power(number: _Match) -> int:
    """The power of ten that follows a number, as in "5k" and "2 hundred thousand"."""
    text = number.string
    start, end = number.span()
    power = 0
    is_money = _MONEY_BEFORE.search(text[max(start - 4, 0) : start]) or _MONEY_AFTER.match(text, end)
    while scale := (_MONEY_SCALE if is_money else _SCALE).match(text, end):
        power += _POWERS[scale[0].lower().lstrip().strip("-s")]
        end = scale.end()
    return power


def _around(match: _Match) -> str:
    """The sentence that holds a match, or the words just before and after it in a long one."""
    before = _SENTENCE_GAP.split(match.string[: match.start()])[-1]
    after = _SENTENCE_GAP.split(match.string[match.end() :], maxsplit=1)[0]
    return " ".join(before.split(" ")[-12:]) + match[0] + " ".join(after.split(" ")[:12])
