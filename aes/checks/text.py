"""Checks on the words of an answer."""

import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from aes.checks.check import Check, Evidence
from aes.checks.items import as_limit, spelled, under
from aes.checks.normal import (
    Searchable,
    matches,
    may_hold_thinking,
    normalised,
    unicode_pattern,
    without_thinking,
)
from aes.checks.values import Bounds, answer_as_json, as_json, differences, not_json, sound, strings_in
from aes.core.fields import Bare, Many, Pattern, Word, typed
from aes.core.jsonpath import MISSING
from aes.core.text import as_text, quote
from aes.core.verdict import Item, Verdict
from aes.redaction.redactor import HIDDEN

_SENTENCE = r"\w(?:[^\p{Sentence_Terminal}\n]|[.!?](?=\w))*"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]+"
"""The scripts that put no space between words."""
_MOST_LETTERS_IN_A_WORD = 5
"""On average over a text in such a script."""
_ONLY_THOUGHT = " It is only in the model's thoughts, which the agent returned between tags such as <think>."


def _expected(value: Any) -> Any:
    if value is None:
        raise ValueError('this is empty. Give the answer, or "" for an empty one')
    return sound(typed(value)) if isinstance(value, dict | list | tuple) else str(as_text(value))


def _can_fail(pattern: str) -> str:
    matches_all_samples = all(matches(pattern, text) for text in ("", "x", "\0", " 1\n", "No, thanks."))
    may_exclude_others = re.search(r"\(\?<?!|[$^]|\\[AZ]", pattern)
    if matches_all_samples and not may_exclude_others:
        raise ValueError(f"/{pattern}/ matches any text, so it can never fail. Use + in place of *, or anchor it")
    return pattern


Phrases = Annotated[Many[Word], Field(min_length=1)]
Patterns = Annotated[Many[Annotated[Pattern, AfterValidator(_can_fail)]], Field(min_length=1)]
Expected = Annotated[Any, AfterValidator(_expected)]
"""Text, or a mapping or list to compare as JSON."""


class Equals(Check):
    """The answer is this text, outer white space aside. A mapping or a list is compared with the answer as JSON."""

    asks_for_text = True
    equals: Expected
    case_sensitive: bool = True

    @property
    def survives_redaction(self) -> bool:  # type: ignore[override]
        return isinstance(self.equals, str)  # JSON may hold a condition, which a placeholder could meet.

    def evaluate(self, evidence: Evidence) -> Verdict:
        if not isinstance(self.equals, str):
            return under("equals:", self._as_data(evidence))
        wanted = self.equals.strip()
        found = evidence.output.strip()
        if self._normal(wanted) == self._normal(found):
            return Verdict(True, reason=f"the answer is {quote(wanted)}")
        return Verdict(False, reason=f"expected {quote(wanted)}, found {quote(found)}")

    def _as_data(self, evidence: Evidence) -> Verdict:
        if (data := answer_as_json(evidence)) is MISSING:
            return not_json(evidence)
        if wrong := list(differences(self.equals, data, "$")):
            return Verdict(False, reason=wrong[0].reason, items=[Item(each.item) for each in wrong])
        return Verdict(True, reason=f"the answer is {quote(self.equals)}")

    def _normal(self, text: str) -> str:
        return normalised(text, case_sensitive=self.case_sensitive).strip()


class _Search(Check):
    case_sensitive: bool = False

    def present(self, phrases: list[str], text: str) -> list[str]:
        if "<aes:" in text:  # The agent never said a placeholder's words.
            text = HIDDEN.sub("\0", text)
        searchable = Searchable(text, case_sensitive=self.case_sensitive)
        return [phrase for phrase in phrases if phrase in searchable]

    def said(self, phrases: list[str], answer: str) -> list[str]:
        """The phrases that are present outside the model's thoughts."""
        if not may_hold_thinking(answer):
            return self.present(phrases, answer)
        return [phrase for phrase in phrases if self.present([phrase], without_thinking(answer, phrase))]

    def why_not(self, missing: list[str], joint: str, answer: str) -> str:
        reason = f"expected {_joined(missing, joint)}, found {quote(answer)}"
        return f"{reason}.{_ONLY_THOUGHT}" if self.present(missing, answer) else reason


class Contains(_Search):
    r"""The answer holds all of these texts. The score is the share that it holds.

    A text may be part of a longer one, as "$12" is of "$120". To rule that out, use `regex: \$12\b`.
    """

    asks_for_text = True
    survives_redaction = True
    contains: Phrases

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = self.said(self.contains, evidence.output)
        if len(found) == len(self.contains):
            return Verdict(True, reason=f"found {_joined(found, 'and')}")
        missing = [phrase for phrase in self.contains if phrase not in found]
        items = [Item(f"contains {spelled(phrase)}") for phrase in missing]
        reason = self.why_not(missing, "and", evidence.output)
        return Verdict(False, len(found) / len(self.contains), reason, items=items)


class ContainsAny(_Search):
    """The answer holds at least one of these texts."""

    asks_for_text = True
    survives_redaction = True
    contains_any: Phrases

    def evaluate(self, evidence: Evidence) -> Verdict:
        if found := self.said(self.contains_any, evidence.output):
            return Verdict(True, reason=f"found {quote(found[0])}")
        return Verdict(False, reason=self.why_not(self.contains_any, "or", evidence.output))

    def words(self) -> str:
        return f"contains_any {' or '.join(map(spelled, self.contains_any))}"


class NotContains(_Search):
    """The answer holds none of these texts. Thoughts in `<think>` tags are searched too."""

    not_contains: Phrases

    def evaluate(self, evidence: Evidence) -> Verdict:
        text = evidence.output
        data = as_json(evidence.turns[-1].output) if "\\" in text else MISSING
        if data is not MISSING:  # JSON escapes quotes, line ends and often all that is not ASCII.
            text = "\n".join([text, *strings_in(data)])
        found = self.present(self.not_contains, text)
        if not found:
            return Verdict(True, reason=f"found no {_joined(self.not_contains, 'or')}")
        line = self._line_with(found, text) or evidence.output
        items = [Item(f"not_contains {spelled(phrase)}", self._line_with([phrase], text)) for phrase in found]
        reason = f"expected no {_joined(found, 'or')}, found {quote(line)}"
        return Verdict(False, reason=reason, evidence=line, items=items)

    def warnings(self) -> Iterator[str]:
        for phrase in self.not_contains:
            if "\n" in phrase.strip():
                yield f"not_contains takes the lines of {quote(phrase)} as one text. To forbid each, write a list."

    def _line_with(self, phrases: list[str], text: str) -> str:
        return next((line for line in text.splitlines() if self.present(phrases, line)), "")


class Regex(Check):
    """Each Python regular expression matches somewhere in the answer."""

    asks_for_text = True
    regex: Patterns
    case_sensitive: bool = True

    def evaluate(self, evidence: Evidence) -> Verdict:
        answer = evidence.output
        unmatched = [pattern for pattern in self.regex if not self._holds(pattern, answer)]
        if not unmatched:
            return Verdict(True, reason=f"matched /{'/ and /'.join(self.regex)}/")
        reason = f"expected a match for /{'/ and /'.join(unmatched)}/, found {quote(answer)}"
        if any(matches(pattern, answer, case_sensitive=self.case_sensitive) for pattern in unmatched):
            reason = f"{reason}.{_ONLY_THOUGHT}"
        return Verdict(False, reason=reason, items=[Item(f"regex /{pattern}/") for pattern in unmatched])

    def _holds(self, pattern: str, answer: str) -> bool:
        """A pattern may demand or forbid, so it must hold both with the model's thoughts and without them."""
        texts = {answer, without_thinking(answer, pattern)}
        return all(matches(pattern, text, case_sensitive=self.case_sensitive) for text in texts)


class LengthForm(Bounds):
    unit: Literal["characters", "words", "sentences", "lines"] = "characters"

    @model_validator(mode="before")
    @classmethod
    def _says_which_limit(cls, value: Any) -> Any:
        if isinstance(value, Bare | int):
            raise ValueError(f"say which limit this is: {{max: {value}}} or {{min: {value}}}")
        return value


class Length(Check):
    """The answer's length is within `min` and `max`. `unit` is `characters`, `words`, `sentences` or `lines`.

    In a script without spaces, such as Chinese or Thai, a word is taken to have one to five letters. The verdict is
    unknown if it depends on which.
    """

    length: LengthForm

    def evaluate(self, evidence: Evidence) -> Verdict:
        """The model's thoughts count against a `max`, and not towards a `min`."""
        verdict = self._of(evidence.output)
        said = without_thinking(evidence.output)
        return self._of(said) if verdict.passed and said != evidence.output else verdict

    def _of(self, answer: str) -> Verdict:
        bounds = self.length
        text = unicodedata.normalize("NFC", answer.strip())
        fewest, most = _measured(text, bounds.unit)
        wanted = f"{bounds} {bounds.unit}"
        found = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
        if bounds.holds(fewest) and bounds.holds(most):
            return Verdict(True, reason=f"expected {wanted}, and found {found}")
        reason = f"expected {wanted}, found {found} in {quote(text, 100)}"
        if most < bounds.min:
            return Verdict(False, reason=reason, items=[Item(f"length at least {bounds.min} {bounds.unit}")])
        if bounds.max is not None and fewest > bounds.max:
            words = f"length at most {bounds.max} {bounds.unit}"
            return as_limit(words, Verdict(False, reason=reason), [fewest], bounds.max)
        return Verdict(None, reason=f"{reason}. Its script has no spaces between words. Use `unit: characters`")


def _measured(text: str, unit: str) -> tuple[int, int]:
    """The fewest and the most units that a fair count could find."""
    if unit == "words":
        return _words_in(text)
    if unit == "sentences":
        number = len(unicode_pattern(_SENTENCE).findall(text))
    elif unit == "lines":
        number = sum(1 for line in text.splitlines() if line.strip())
    else:
        number = len(text)
    return number, number


def _words_in(text: str) -> tuple[int, int]:
    letters = 0
    if not text.isascii():
        unspaced = unicode_pattern(_UNSPACED)
        letters = sum(map(str.isalpha, "".join(unspaced.findall(text))))
        text = unspaced.sub(" ", text)
    spaced = len(re.findall(r"\w\S*", text))
    return spaced + math.ceil(letters / _MOST_LETTERS_IN_A_WORD), spaced + letters


def _joined(phrases: list[str], joint: str) -> str:
    return f" {joint} ".join(map(quote, phrases))
