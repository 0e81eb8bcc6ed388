"""Checks on the words of an answer, and how all checks read text.

Text is compared in one normal form, so that nothing which reads the same can slip past a check.
"""

import functools
import html
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from aes.checks.check import Bounds, Check, Evidence, all_of, at_most, failed, spelled, unknown
from aes.checks.numerals import is_part_of_a_number
from aes.core.fields import Bare, Many, Pattern, Word
from aes.core.jsonpath import MISSING
from aes.core.text import THOUGHT_TAGS, JsonObject, quote
from aes.core.transcript import Turn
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
_MAY_HAVE_MARKUP = re.compile(r"[*_`~\[<>&\\]")
_NAMES_MARKUP = re.compile(r"\\[*\[\]\\]|\[[^\]]*\*|[_`~&]|(?<!\?)(?<!\?P)<")
_LINK = re.compile(r"\[([^\[\]]*)\](?:\(((?:[^()]|\([^()]*\))*+)\)|(?<=[^\W\d]\])\[\d+\])|<a\s([^<>]*)>")
_MARKUP = re.compile(
    r"(?=[\\`~_*<> \t])(?:"  # Looking ahead once saves trying each form at each letter.
    r"\\(?=[!-/:-@\[-`{-~])|`+|~~|(?<![\w\\])_+|(?<!_)_+(?!\w)|(?m:^[ \t]*>+ )"
    r"|(?<![\d*\s])\*+|(?<!\*)\*+(?![\d*\s])|(?<=\d)\*+(?![\d*])|(?<![\d*])\*+(?=\d)"  # Not 2*3, nor a * b.
    r"|(?i:</?(?:[abius]|em|strong|mark|code|span|del|ins|small|font|kbd|abbr|cite)(?:\s+[\w-]+=[^<>]*)?>))"
)
_NEGATES_NEXT = re.compile(
    r"(?i)(?:(?:(?<![^\W\d_])|(?<=\\[nt]|\bis))"  # A word also begins after JSON's \n, and in isInvalid.
    r"(?:un-?|i[nmlr]|non[- ]?|dis|mis|des?|ab?|anti-?|nie|не)|[不非无無未没불])\Z"
)
_NEGATES_LAST = re.compile(r"(?i)(?<=[a-z])(?:n?'t|not|less)\b")
_OTHER_SPACE = re.compile(r"\s(?:\s+|(?<! ))")
"""Any white space but a single blank."""
_LIST_OF_NUMBERS = re.compile(r"\[[\d.,-]+\]")
_JSON_TEXT = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_SENTENCE = r"\w(?:[^\p{Sentence_Terminal}\n]|[.!?](?=\w))*"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]+"
"""The scripts that put no space between words."""
_MOST_LETTERS_IN_A_WORD = 5
"""On average over a text in such a script."""
_ONLY_THOUGHT = ". It is only in the model's thoughts, which the agent returned between tags such as <think>."
_ONLY_A_PART = ". It is only part of another number, or of a word that negates it."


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


_replaced = functools.lru_cache(maxsize=8)(re.sub)


def without_block_end(written: str) -> str:
    """Drop the line break that YAML adds to a `|` or `>` block, which its author did not mean."""
    return written.rstrip("\r\n") if written.strip() else written


@functools.lru_cache(maxsize=8)
def without_markup(text: str, pattern: str = "") -> str:
    """Return Markdown or HTML as a reader sees it, with its links' targets at the end.

    The text stays as it is if `pattern`, which is to search it, names such marks.
    """
    if not _MAY_HAVE_MARKUP.search(text) or _NAMES_MARKUP.search(pattern):
        return text
    targets = [link[2] or link[3] or "" for link in _LINK.finditer(text)]
    words = _MARKUP.sub("", re.sub(r"(?i)<br ?/?>", "\n", _LINK.sub(r"\1", text)))
    return "\n".join([html.unescape(words), *targets])


def has_phrase(text: str, phrase: str, *, case_sensitive: bool = False, whole: bool = False) -> bool:
    """Whether the text holds the phrase, as it is written or as it is shown. A space also finds a line break.

    With `whole`, which is for a phrase that is wanted, it does not count in another number or a word that negates it.
    """
    phrase = without_block_end(phrase)
    wanted = normalised(phrase, case_sensitive=case_sensitive)
    is_about_typography = wanted != phrase and wanted.isascii() and not any(map(str.isalnum, phrase))
    if is_about_typography:  # Whoever forbids a curly quote does not forbid the plain one.
        return phrase in text
    has_single_spaces = " " in wanted and not _OTHER_SPACE.search(wanted)
    for view in dict.fromkeys((without_markup(text), text)):
        searched = normalised(view, case_sensitive=case_sensitive)
        if has_single_spaces:
            searched = _replaced(_OTHER_SPACE, " ", searched)
        if wanted in searched:
            return not whole or _stands_whole(searched, wanted)
    return False


def _stands_whole(text: str, phrase: str) -> bool:
    """Whether the phrase is anywhere in the text outside another number, and with nothing joined on that negates it."""
    if "," not in phrase:  # In JSON without spaces, [100,200] is two numbers.
        text = _LIST_OF_NUMBERS.sub(lambda numbers: numbers[0].replace(",", " "), text)
    start = -1
    while (start := text.find(phrase, start + 1)) >= 0:
        end = start + len(phrase)
        has_prefix = phrase[:1].isalpha() and _NEGATES_NEXT.search(text, max(start - 5, 0), start)
        is_negated = has_prefix or _NEGATES_LAST.match(text, end)
        has_digit_at_an_end = phrase[:1].isdigit() or phrase[-1:].isdigit()
        if not (is_negated or (has_digit_at_an_end and is_part_of_a_number(text, start, end))):
            return True
    return False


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


def _one_value_each(pairs: list[tuple[str, Any]]) -> JsonObject:
    mapping = dict(pairs)
    if len(mapping) < len(pairs) and any(repr(mapping[key]) != repr(value) for key, value in pairs):
        raise ValueError("a key has two values")
    return mapping


def parsed(text: str, *, strict: bool = False) -> Any:
    """Parse a text as JSON, or return `MISSING`. `strict` refuses a key with two values, on which parsers disagree."""
    try:  # `int` refuses NaN and Infinity, which JSON lacks.
        return json.loads(
            text.lstrip("\ufeff"), parse_constant=int, object_pairs_hook=_one_value_each if strict else None
        )
    except (ValueError, RecursionError):
        return MISSING


def as_json(output: Any, *, strict: bool = False) -> Any:
    """Read an answer as data: all of it, or else its last code fence that holds JSON. `MISSING` if neither."""
    whole = parsed(output, strict=strict) if isinstance(output, str) else output
    if whole is not MISSING:
        return whole
    for language, lines, inline in reversed(_FENCE.findall(output)):
        # A broken block that says it is JSON is the answer, however sound an earlier draft was.
        if parsed(lines or inline) is not MISSING or language.lower() == "json":
            return parsed(lines or inline, strict=strict)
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

    def is_in(self, text: str, phrase: str, *, whole: bool = False) -> bool:
        """Whether the text holds the phrase, outside the placeholders of redaction, which the agent never said."""
        return has_phrase(_replaced(HIDDEN, "\0", text), phrase, case_sensitive=self.case_sensitive, whole=whole)

    def said(self, phrases: list[str], answer: str) -> list[str]:
        """List the phrases that the answer holds outside the model's thoughts."""
        return [phrase for phrase in phrases if self.is_in(without_thinking(answer, phrase), phrase, whole=True)]

    def why_not(self, missing: list[str], joint: str, answer: str) -> str:
        reason = f"expected {_joined(missing, joint)}, found {quote(answer)}"
        if any(self.is_in(answer, phrase, whole=True) for phrase in missing):
            return reason + _ONLY_THOUGHT
        return reason + _ONLY_A_PART if any(self.is_in(answer, phrase) for phrase in missing) else reason


def _joined(phrases: list[str], joint: str) -> str:
    return f" {joint} ".join(map(quote, phrases))


class Contains(_Search):
    """The answer holds all of these texts. The score is the share that it holds.

    "refunds" holds `refund`. A text does not count inside another number, or a word that negates it: "$120" does not
    hold `$12`, nor "invalid" `valid`.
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


def _with_escapes_read(turn: Turn) -> str:
    """Return an answer, followed by each text of its JSON. That escapes quotes, line ends and often all but ASCII."""
    if "\\" not in turn.text:
        return turn.text
    quoted = list(map(parsed, _JSON_TEXT.findall(turn.text)))  # With those that a repeated key would replace.
    return "\n".join([turn.text, *strings_in([as_json(turn.output), quoted])])


class NotContains(_Search):
    """No answer holds any of these texts, even inside a word or in `<think>` tags.

    A `|` block is one text. It is unknown if an answer holds only some of its lines, since a list may have been meant.
    """

    not_contains: Phrases

    def evaluate(self, evidence: Evidence) -> Verdict:
        texts = list(map(_with_escapes_read, evidence.turns))
        verdict = self._judge(texts)
        doubts = [doubt for phrase in self.not_contains for text in texts for doubt in self._doubts(phrase, text)]
        return all_of([verdict, doubts[0]]) if doubts else verdict

    def _doubts(self, phrase: str, text: str) -> Iterator[Verdict]:
        """Yield an unknown for each line of a block that the text holds, where it does not hold them all together."""
        for line in phrase.splitlines() if phrase.endswith("\n") and not self.is_in(text, phrase) else ():
            if line.strip() and self.is_in(text, line):
                remedy = "To forbid each line, write a list. To forbid them only together, write `|-`"
                yield unknown(f"not_contains {spelled(phrase)}", f"found {quote(line)} of {quote(phrase)}. {remedy}")

    def _judge(self, texts: list[str]) -> Verdict:
        breaches = [
            (phrase, self._line_with(phrase, text) or text, number)
            for number, text in enumerate(texts, 1)
            for phrase in self.not_contains
            if self.is_in(text, phrase)
        ]
        if not breaches:
            return Verdict(True, reason=f"found no {_joined(self.not_contains, 'or')}")
        found = list(dict.fromkeys(phrase for phrase, _, _ in breaches))
        _, line, number = breaches[0]
        where = f" in turn {number}" if len(texts) > 1 else ""
        items = [Item(f"not_contains {spelled(phrase)}", line) for phrase, line, _ in breaches]
        reason = f"expected no {_joined(found, 'or')}, found {quote(line)}{where}"
        return Verdict(False, reason=reason, evidence=line, items=items)

    def _line_with(self, phrase: str, text: str) -> str:
        return next((line for line in text.splitlines() if self.is_in(line, phrase)), "")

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
        if "(?!" in pattern:
            texts.add(without_markup(answer, pattern))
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
