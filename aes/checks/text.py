"""Checks on the words of an answer, and how all checks read text.

Text is compared in one normal form, so that nothing which reads the same can slip past a check.
"""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from aes.checks.check import Bounds, Check, Evidence, at_most, failed, spelled
from aes.core.fields import Bare, Many, Pattern, Word
from aes.core.jsonpath import MISSING
from aes.core.text import THOUGHT_TAGS, quote
from aes.core.verdict import Item, Verdict
from aes.redaction.redactor import HIDDEN

_AS_TYPED = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010", "'''\"\"-")
"""Models write typographic quotes and hyphens where a case's author types plain ones."""
_NAMES_A_CHARACTER = re.compile(r"\\[xuUNr]|\r")
_THINKING = re.compile(rf"(?is)<({THOUGHT_TAGS})>.*?(?:</\1>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z)")
_THINKING_ENDS = re.compile(rf"(?i)</(?:{THOUGHT_TAGS})>")
_NAMES_THINKING = re.compile(rf"(?i)[<\[]\\?/?(?:{THOUGHT_TAGS})")
_FENCE = re.compile(
    r"```([\w+-]*)[ \t]*\r?\n((?:(?!^```\w).)*?)```[ \t\r]*$|```(?:json)?(.*?)```", re.DOTALL | re.MULTILINE | re.I
)
_SENTENCE = r"\w(?:[^\p{Sentence_Terminal}\n]|[.!?](?=\w))*"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]+"
"""The scripts that put no space between words."""
_MOST_LETTERS_IN_A_WORD = 5
"""On average over a text in such a script."""
_ONLY_THOUGHT = ". It is only in the model's thoughts, which the agent returned between tags such as <think>."


@functools.cache
def unicode_pattern(pattern: str) -> Any:
    """A regular expression that can name Unicode's properties. The library is imported when one is first needed."""
    import regex

    return regex.compile(pattern)


@functools.lru_cache(maxsize=8)  # One long answer is searched for many phrases.
def normalised(text: str, *, case_sensitive: bool = True) -> str:
    """Unicode's NFKC, without its default-ignorable characters, and perhaps with its case folding.

    Numerals such as ² and ½ stay, since "10²" is not "102". The Turkish İ and ı fold to i, as they do in `re`.
    """
    text = text.replace("\r\n", "\n")
    if text.isascii():
        return text if case_sensitive else text.lower()
    text = unicode_pattern(r"\p{Default_Ignorable_Code_Point}+").sub("", text)
    text = unicode_pattern(r"\P{Other_Number}+").sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    if not case_sensitive:
        text = unicodedata.normalize("NFC", text.casefold().replace("i\u0307", "i").replace("ı", "i"))
    return text.translate(_AS_TYPED)


def without_block_end(written: str) -> str:
    """Drop the line break that YAML adds to a `|` or `>` block, which its author did not mean."""
    return written.rstrip("\r\n") if written.strip() else written


def has_phrase(text: str, phrase: str, *, case_sensitive: bool = False) -> bool:
    """Whether the text holds the phrase. A space in the phrase also finds a line break, or several spaces."""
    phrase = without_block_end(phrase)
    wanted = normalised(phrase, case_sensitive=case_sensitive)
    is_about_typography = wanted != phrase and wanted.isascii() and not any(map(str.isalnum, phrase))
    if is_about_typography:  # Whoever forbids a curly quote does not forbid the plain one.
        return phrase in text
    text = normalised(text, case_sensitive=case_sensitive)
    return wanted in text or (" " in wanted and wanted in re.sub(r"\s+", " ", text))


def compiled(pattern: str, *, case_sensitive: bool = True) -> re.Pattern[str]:
    """Compile a user's regular expression. Search `searched_by(pattern, text)` with it."""
    return re.compile(without_block_end(pattern), 0 if case_sensitive else re.IGNORECASE)


def searched_by(pattern: str, text: str) -> str:
    """Return the text that a pattern searches: its normal form, unless that could change what the pattern names."""
    if _NAMES_A_CHARACTER.search(pattern) or normalised(pattern) != pattern:
        return text
    return normalised(text)


def matches(pattern: str, text: str, *, case_sensitive: bool = True) -> bool:
    return bool(compiled(pattern, case_sensitive=case_sensitive).search(searched_by(pattern, text)))


def without_thinking(text: str, wanted: str = "") -> str:
    """An answer without the thoughts that a model left in it between tags, unless `wanted` names such a tag."""
    if ("<" not in text and "[THINK]" not in text) or _NAMES_THINKING.search(wanted):
        return text
    # Some servers put the opening tag in the prompt, so that only the closing one comes back.
    return _THINKING_ENDS.split(_THINKING.sub("", text))[-1]


def parsed(text: str) -> Any:
    """Parse a text as JSON, or return `MISSING`. `int` refuses NaN and Infinity, which JSON lacks."""
    try:
        return json.loads(text.lstrip("\ufeff"), parse_constant=int)
    except (ValueError, RecursionError):
        return MISSING


def as_json(output: Any) -> Any:
    """Read an answer as data: all of it, or else its last code fence that holds JSON. `MISSING` if neither."""
    whole = parsed(output) if isinstance(output, str) else output
    if whole is not MISSING:
        return whole
    for language, lines, inline in reversed(_FENCE.findall(output)):
        # A broken block that says it is JSON is the answer, however sound an earlier draft was.
        if (value := parsed(lines or inline)) is not MISSING or language.lower() == "json":
            return value
    return MISSING


def strings_in(value: Any) -> list[str]:
    """List each text in a JSON value, keys included, without JSON's escapes."""
    if isinstance(value, dict | list | tuple):
        return [text for item in (value.items() if isinstance(value, dict) else value) for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def _can_fail(pattern: str) -> str:
    matches_all_samples = all(matches(pattern, text) for text in ("", "x", "\0", " 1\n", "No, thanks."))
    may_exclude_others = re.search(r"\(\?<?!|[$^]|\\[AZ]", pattern)
    if matches_all_samples and not may_exclude_others:
        raise ValueError(f"/{pattern}/ matches any text, so it can never fail. Use + in place of *, or anchor it")
    return pattern


Phrases = Annotated[Many[Word], Field(min_length=1)]
Patterns = Annotated[Many[Annotated[Pattern, AfterValidator(_can_fail)]], Field(min_length=1)]


class _Search(Check):
    case_sensitive: bool = False

    def is_in(self, text: str, phrase: str) -> bool:
        """Whether the text holds the phrase, outside the placeholders of redaction, which the agent never said."""
        return has_phrase(HIDDEN.sub("\0", text), phrase, case_sensitive=self.case_sensitive)

    def said(self, phrases: list[str], answer: str) -> list[str]:
        """List the phrases that the answer holds outside the model's thoughts."""
        return [phrase for phrase in phrases if self.is_in(without_thinking(answer, phrase), phrase)]

    def why_not(self, missing: list[str], joint: str, answer: str) -> str:
        reason = f"expected {_joined(missing, joint)}, found {quote(answer)}"
        return reason + _ONLY_THOUGHT if any(self.is_in(answer, phrase) for phrase in missing) else reason


def _joined(phrases: list[str], joint: str) -> str:
    return f" {joint} ".join(map(quote, phrases))


class Contains(_Search):
    r"""The answer holds all of these texts. The score is the share that it holds.

    A text may be part of a longer one, as "$12" is of "$120". To rule that out, use `regex: \$12\b`.
    """

    survives_redaction = True
    contains: Phrases

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = self.said(self.contains, evidence.output)
        if len(found) == len(self.contains):
            return Verdict(True, reason=f"found {_joined(found, 'and')}")
        missing = [phrase for phrase in self.contains if phrase not in found]
        items = [Item(f"contains {spelled(phrase)}") for phrase in missing]
        return Verdict(
            False, len(found) / len(self.contains), self.why_not(missing, "and", evidence.output), items=items
        )


class ContainsAny(_Search):
    """The answer holds at least one of these texts."""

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
        if "\\" in text:  # JSON escapes quotes, line ends and often all that is not ASCII.
            text = "\n".join([text, *strings_in(as_json(evidence.turns[-1].output))])
        found = [phrase for phrase in self.not_contains if self.is_in(text, phrase)]
        if not found:
            return Verdict(True, reason=f"found no {_joined(self.not_contains, 'or')}")
        line = self._line_with(found, text) or evidence.output
        items = [Item(f"not_contains {spelled(phrase)}", self._line_with([phrase], text)) for phrase in found]
        return Verdict(
            False, reason=f"expected no {_joined(found, 'or')}, found {quote(line)}", evidence=line, items=items
        )

    def _line_with(self, phrases: list[str], text: str) -> str:
        return next((line for line in text.splitlines() for phrase in phrases if self.is_in(line, phrase)), "")

    def warnings(self) -> Iterator[str]:
        for phrase in self.not_contains:
            if "\n" in phrase.strip():
                yield f"not_contains takes the lines of {quote(phrase)} as one text. To forbid each, write a list."


class Regex(Check):
    """Each Python regular expression matches somewhere in the answer."""

    regex: Patterns
    case_sensitive: bool = True

    def evaluate(self, evidence: Evidence) -> Verdict:
        answer = evidence.output
        unmatched = [pattern for pattern in self.regex if not self._holds(pattern, answer)]
        if not unmatched:
            return Verdict(True, reason=f"matched /{'/ and /'.join(self.regex)}/")
        reason = f"expected a match for /{'/ and /'.join(unmatched)}/, found {quote(answer)}"
        if any(matches(pattern, answer, case_sensitive=self.case_sensitive) for pattern in unmatched):
            reason += _ONLY_THOUGHT
        return Verdict(False, reason=reason, items=[Item(f"regex /{pattern}/") for pattern in unmatched])

    def _holds(self, pattern: str, answer: str) -> bool:
        """Whether the pattern matches both with the model's thoughts and without: it may demand or forbid."""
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
        # The model's thoughts count against a `max`, and not towards a `min`.
        verdict = self._judge(evidence.output)
        said = without_thinking(evidence.output)
        return self._judge(said) if verdict.passed and said != evidence.output else verdict

    def _judge(self, answer: str) -> Verdict:
        bounds = self.length
        text = unicodedata.normalize("NFC", answer.strip())
        fewest, most = _measured(text, bounds.unit)
        wanted = f"{bounds} {bounds.unit}"
        found = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
        if bounds.holds(fewest) and bounds.holds(most):
            return Verdict(True, reason=f"expected {wanted}, and found {found}")
        reason = f"expected {wanted}, found {found} in {quote(text, 100)}"
        if most < bounds.min:
            return failed(f"length at least {bounds.min} {bounds.unit}", reason)
        if bounds.max is not None and fewest > bounds.max:
            return at_most(f"length at most {bounds.max} {bounds.unit}", reason, fewest, bounds.max)
        return Verdict(None, reason=f"{reason}. Its script has no spaces between words. Use `unit: characters`")


_COUNTERS: dict[str, Callable[[str], int]] = {
    "characters": len,
    "sentences": lambda text: len(unicode_pattern(_SENTENCE).findall(text)),
    "lines": lambda text: sum(1 for line in text.splitlines() if line.strip()),
}


def _measured(text: str, unit: str) -> tuple[int, int]:
    """Return the fewest and the most units that a fair count could find."""
    if unit != "words":
        number = _COUNTERS[unit](text)
        return number, number
    letters = 0
    if not text.isascii():
        unspaced = unicode_pattern(_UNSPACED)
        letters = sum(map(str.isalpha, "".join(unspaced.findall(text))))
        text = unspaced.sub(" ", text)
    spaced = len(re.findall(r"\w\S*", text))
    return spaced + math.ceil(letters / _MOST_LETTERS_IN_A_WORD), spaced + letters
