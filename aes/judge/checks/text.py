"""Checks on the words of an answer."""

import re
import unicodedata
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from aes.data.fields import Bare, Many, Pattern, Word, typed
from aes.data.jsonpath import MISSING
from aes.data.text import as_text, quote
from aes.data.verdict import Verdict
from aes.judge.check import Check, Evidence
from aes.judge.checks.values import Bounds, answer_as_json, difference, not_json, sound, strings_in
from aes.redaction.redactor import HIDDEN

_UNITS = {
    "words": r"\w\S*",
    "sentences": r"\w(?:[^.!?。！？\n]|[.!?](?=\w))*",
    "lines": r"\S.*",
}
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u00a0\u2009\u202f", "''\"\"--   ")
"""Models write typographic quotes, hyphens and spaces where a case's author types plain ones."""


def _expected(value: Any) -> Any:
    if value is None:
        raise ValueError('this is empty. Give the answer, or "" for an empty one')
    return sound(typed(value)) if isinstance(value, dict | list | tuple) else str(as_text(value))


def _can_fail(pattern: str) -> str:
    if all(re.search(pattern, text) for text in ("", "x", "\0", " 1\n", "No, thanks.")) and not re.search(
        r"\(\?<?!|[$^]|\\[AZ]", pattern
    ):
        raise ValueError(f"/{pattern}/ matches any text, so it can never fail. Use + in place of *, or anchor it")
    return pattern


Words = Annotated[Many[Word], Field(min_length=1)]
Patterns = Annotated[Many[Annotated[Pattern, AfterValidator(_can_fail)]], Field(min_length=1)]
Expected = Annotated[Any, AfterValidator(_expected)]
"""Text, or a mapping or list to compare as JSON."""


class Equals(Check):
    asks_for_text = True
    equals: Expected
    case_sensitive: bool = True

    @property
    def survives_redaction(self) -> bool:  # type: ignore[override]
        return isinstance(self.equals, str)  # JSON may hold a condition, which a placeholder could meet.

    def evaluate(self, evidence: Evidence) -> Verdict:
        if not isinstance(self.equals, str):
            if (data := answer_as_json(evidence)) is MISSING:
                return not_json(evidence)
            wrong = difference(self.equals, data, "$")
            return Verdict(not wrong, reason=wrong or f"the answer is {quote(self.equals)}")
        wanted, found = self.equals.strip(), evidence.output.strip()
        if _fold(wanted, self.case_sensitive) == _fold(found, self.case_sensitive):
            return Verdict(True, reason=f"the answer is {quote(wanted)}")
        return Verdict(False, reason=f"expected {quote(wanted)}, found {quote(found)}")


class _Search(Check):
    case_sensitive: bool = False

    def present(self, words: list[str], text: str) -> list[str]:
        if "<aes:" in text:  # The agent never said a placeholder's words.
            text = HIDDEN.sub("\0", text)
        text = _fold(text, self.case_sensitive)
        plain = text if text.isascii() else text.translate(_AS_TYPED)
        return [word for word in words if (folded := _fold(word, self.case_sensitive)) in text or folded in plain]


class Contains(_Search):
    asks_for_text = True
    survives_redaction = True
    contains: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = self.present(self.contains, evidence.output)
        if len(found) < len(self.contains):
            missing = [word for word in self.contains if word not in found]
            reason = f"expected {_listed(missing, 'and')}, found {quote(evidence.output)}"
            return Verdict(False, len(found) / len(self.contains), reason)
        return Verdict(True, reason=f"found {_listed(found, 'and')}")


class ContainsAny(_Search):
    asks_for_text = True
    survives_redaction = True
    contains_any: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        if found := self.present(self.contains_any, evidence.output):
            return Verdict(True, reason=f"found {quote(found[0])}")
        return Verdict(False, reason=f"expected {_listed(self.contains_any, 'or')}, found {quote(evidence.output)}")


class NotContains(_Search):
    not_contains: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        text = evidence.output
        if not isinstance(data := evidence.turns[-1].output, str):  # JSON escapes quotes and line ends.
            text = "\n".join([text, *strings_in(data)])
        if found := self.present(self.not_contains, text):
            line = next((s for s in text.splitlines() if self.present(found, s)), evidence.output)
            return Verdict(False, reason=f"expected no {_listed(found, 'or')}, found {quote(line)}", evidence=line)
        return Verdict(True, reason=f"found no {_listed(self.not_contains, 'or')}")


class Regex(Check):
    asks_for_text = True
    regex: Patterns
    case_sensitive: bool = True

    def evaluate(self, evidence: Evidence) -> Verdict:
        flags = 0 if self.case_sensitive else re.IGNORECASE
        for pattern in self.regex:
            if not re.search(pattern, evidence.output, flags):
                return Verdict(False, reason=f"expected a match for /{pattern}/, found {quote(evidence.output)}")
        return Verdict(True, reason=f"matched /{'/ and /'.join(self.regex)}/")


class LengthForm(Bounds):
    unit: Literal["characters", "words", "sentences", "lines"] = "characters"

    @model_validator(mode="before")
    @classmethod
    def _says_which_limit(cls, value: Any) -> Any:
        if isinstance(value, Bare | int):
            raise ValueError(f"say which limit this is: {{max: {value}}} or {{min: {value}}}")
        return value


class Length(Check):
    length: LengthForm

    def evaluate(self, evidence: Evidence) -> Verdict:
        text, unit = unicodedata.normalize("NFC", evidence.output.strip()), self.length.unit
        found = len(text) if unit == "characters" else sum(1 for _ in re.finditer(_UNITS[unit], text))
        if self.length.holds(found):
            return Verdict(True, reason=f"expected {self.length} {unit}, and found {found:,}")
        return Verdict(False, reason=f"expected {self.length} {unit}, found {found:,} in {quote(text, 100)}")


def _fold(text: str, case_sensitive: bool) -> str:
    text = text if text.isascii() else unicodedata.normalize("NFC", text)
    return text if case_sensitive else text.casefold()


def _listed(words: list[str], joint: str) -> str:
    return f" {joint} ".join(map(quote, words))
