"""Checks on the words of an answer."""

import re
import unicodedata
from typing import Annotated

from pydantic import Field

from aes.data.fields import Many, Pattern, Text, Word
from aes.data.text import quote
from aes.data.verdict import Verdict
from aes.judge.check import Check, Evidence

Words = Annotated[Many[Word], Field(min_length=1)]


class Equals(Check):
    survives_redaction = True
    equals: Text
    case_sensitive: bool = True

    def evaluate(self, evidence: Evidence) -> Verdict:
        wanted, found = self.equals.strip(), evidence.output.strip()
        if _fold(wanted, self.case_sensitive) == _fold(found, self.case_sensitive):
            return Verdict(True, reason=f"the answer is {quote(wanted)}")
        return Verdict(False, reason=f"expected {quote(wanted)}, found {quote(found)}")


class _Search(Check):
    case_sensitive: bool = False

    def present(self, words: list[str], text: str) -> list[str]:
        text = _fold(text, self.case_sensitive)
        return [word for word in words if _fold(word, self.case_sensitive) in text]


class Contains(_Search):
    survives_redaction = True
    contains: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = self.present(self.contains, evidence.output)
        if missing := [word for word in self.contains if word not in found]:
            reason = f"expected {_listed(missing, 'and')}, found {quote(evidence.output)}"
            return Verdict(False, len(found) / len(self.contains), reason)
        return Verdict(True, reason=f"found {_listed(found, 'and')}")


class ContainsAny(_Search):
    survives_redaction = True
    contains_any: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        if found := self.present(self.contains_any, evidence.output):
            return Verdict(True, reason=f"found {quote(found[0])}")
        return Verdict(False, reason=f"expected {_listed(self.contains_any, 'or')}, found {quote(evidence.output)}")


class NotContains(_Search):
    not_contains: Words

    def evaluate(self, evidence: Evidence) -> Verdict:
        if found := self.present(self.not_contains, evidence.output):
            line = next((s for s in evidence.output.splitlines() if self.present(found, s)), evidence.output)
            return Verdict(False, reason=f"expected no {_listed(found, 'or')}, found {quote(line)}", evidence=line)
        return Verdict(True, reason=f"found no {_listed(self.not_contains, 'or')}")


class Regex(Check):
    regex: Annotated[Many[Pattern], Field(min_length=1)]
    case_sensitive: bool = True

    def evaluate(self, evidence: Evidence) -> Verdict:
        flags = 0 if self.case_sensitive else re.IGNORECASE
        for pattern in self.regex:
            if not re.search(pattern, evidence.output, flags):
                return Verdict(False, reason=f"expected a match for /{pattern}/, found {quote(evidence.output)}")
        return Verdict(True, reason=f"matched /{'/ and /'.join(self.regex)}/")


def _fold(text: str, case_sensitive: bool) -> str:
    text = unicodedata.normalize("NFC", text)
    return text if case_sensitive else text.casefold()


def _listed(words: list[str], joint: str) -> str:
    return f" {joint} ".join(map(quote, words))
