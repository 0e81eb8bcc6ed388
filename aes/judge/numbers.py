"""Bounds on the numbers in an answer."""

import bisect
import re
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from aes.data.fields import Form, Pattern
from aes.data.text import clip, count, quote
from aes.data.verdict import Verdict
from aes.judge.check import Check, Evidence
from aes.judge.values import range_of

_COMMA_GROUPS = r"(?!0)\d{1,3}(?:(?:,\d{3})+|(?:,\d\d){1,6},\d{3})(?!\d)(?:\.\d+)?"
_OTHER_GROUPS = r"(?!0)\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}|(?:['’\u00a0\u202f]\d{3})+(?:[.,]\d+)?)(?!\d)"
_NUMBER = re.compile(
    rf"({_COMMA_GROUPS})|({_OTHER_GROUPS})|\d+(?:\.\d+|(?<!,\d)(?<!,\d\d),\d+(?!\d|,\d))?|(?<![\w.])\.\d+"
)
Finite = Annotated[float, Field(allow_inf_nan=False)]


class NumbersForm(Form):
    pattern: Pattern = r"(?:(?<!\w)[-−])?\d+"
    min: Finite | None = None
    max: Finite | None = None
    at_least: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("this bounds nothing. Give a `min` or a `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}). Swap them")
        return self

    def allows(self, number: float) -> bool:
        return (self.min is None or number >= self.min) and (self.max is None or number <= self.max)


class Numbers(Check):
    numbers: NumbersForm
    case_sensitive: bool = False

    def evaluate(self, evidence: Evidence) -> Verdict:
        form, text = self.numbers, evidence.output
        wanted = range_of(form.min, form.max)
        found = list(_numbers(re.compile(form.pattern, 0 if self.case_sensitive else re.IGNORECASE), text))
        for number, match in found:
            if number is not None and not form.allows(number):
                words = _around(match)
                return Verdict(
                    False, reason=f"expected {wanted}, found {number:,.15g} in {quote(words)}", evidence=words
                )
        if unread := next((match for number, match in found if number is None), None):
            return Verdict(None, reason=f"expected /{form.pattern}/ to find a number, found {quote(unread[0])}")
        if len(found) < form.at_least:
            expected = f"expected {count(form.at_least, 'number')} or more by /{form.pattern}/"
            return Verdict(False, reason=f"{expected}, found {len(found)} in {quote(text)}")
        listed = clip(", ".join(f"{number:.15g}" for number, _ in found))
        return Verdict(True, reason=f"found {listed}: {wanted}" if found else f"found no match for /{form.pattern}/")


def _numbers(pattern: re.Pattern[str], text: str) -> Iterator[tuple[float | None, re.Match[str]]]:
    """What the pattern's groups catch, each read whole: `(\\d+)%` finds 12.5 in "12.5%", and not 5."""
    written = list(_NUMBER.finditer(text))
    ends, seen = [number.end() for number in written], set()
    for match in pattern.finditer(text):
        groups = [match.span(n) for n in range(1, pattern.groups + 1) if match[n]] or [match.span()]
        caught = [
            (start, number)
            for start, end in groups
            for number in written[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, end) + 1]
            if number.start() < end
        ]
        if match[0] and not caught:
            yield None, match
        for start, number in caught:
            if number.start() not in seen:
                seen.add(number.start())
                negative = re.search(r"(?<!\w)[-−][$€£]?$", text[start : number.start()])
                yield -_value(number) if negative else _value(number), match


def _value(number: re.Match[str]) -> float:
    if number[1]:
        return float(number[0].replace(",", ""))
    digits = re.sub(r"[^\d.,]", "", number[0])
    if number[2] and ("," in digits or digits.count(".") > 1):
        digits = digits.replace(".", "")
    return float(digits.replace(",", "."))


def _around(match: re.Match[str]) -> str:
    """The sentence that holds a match, or the words just before and after it in a long one."""
    before = re.split(r"(?<=[.!?])\s|\n", match.string[: match.start()])[-1]
    after = re.split(r"(?<=[.!?])\s|\n", match.string[match.end() :], maxsplit=1)[0]
    return " ".join(before.split(" ")[-12:]) + match[0] + " ".join(after.split(" ")[:12])
