"""The one normal form in which checks compare text, so that nothing which reads the same can slip past them."""

import functools
import re
import unicodedata
from typing import Any

from aes.core.text import THOUGHT_TAGS

_AS_TYPED = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010", "'''\"\"-")
"""Models write typographic quotes and hyphens where a case's author types plain ones."""
_NAMES_A_CHARACTER = re.compile(r"\\[xuUNr]|\r")
_THINKING = re.compile(rf"(?is)<({THOUGHT_TAGS})>.*?(?:</\1>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z)")
_THINKING_ENDS = re.compile(rf"(?i)</(?:{THOUGHT_TAGS})>")
_NAMES_THINKING = re.compile(rf"(?i)[<\[]\\?/?(?:{THOUGHT_TAGS})")


@functools.cache
def unicode_pattern(pattern: str) -> Any:
    """A regular expression that can name Unicode's properties. The library is imported when one is first needed."""
    import regex

    return regex.compile(pattern)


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
        text = text.casefold().replace("i\u0307", "i").replace("ı", "i")
        text = unicodedata.normalize("NFC", text)
    return text.translate(_AS_TYPED)


def without_block_end(written: str) -> str:
    """YAML ends a `|` or `>` block with a line break, which its author did not mean."""
    return written.rstrip("\r\n") if written.strip() else written


class Searchable:
    """A text to look for phrases in. A space in a phrase also finds a line break, or several spaces."""

    def __init__(self, text: str, *, case_sensitive: bool = False) -> None:
        self._text = text
        self._case_sensitive = case_sensitive
        self._normal = normalised(text, case_sensitive=case_sensitive)

    def __contains__(self, phrase: str) -> bool:
        phrase = without_block_end(phrase)
        normal = normalised(phrase, case_sensitive=self._case_sensitive)
        is_about_typography = normal != phrase and normal.isascii() and not any(map(str.isalnum, phrase))
        if is_about_typography:  # Whoever forbids a curly quote does not forbid the plain one.
            return phrase in self._text
        if normal in self._normal:
            return True
        return " " in normal and normal in re.sub(r"\s+", " ", self._normal)


def compiled(pattern: str, *, case_sensitive: bool = True) -> re.Pattern[str]:
    """A user's regular expression. Search `subject_of(pattern, text)` with it."""
    return re.compile(without_block_end(pattern), 0 if case_sensitive else re.IGNORECASE)


def subject_of(pattern: str, text: str) -> str:
    """The text in its normal form, unless the pattern is about a character which that form could have changed."""
    if _NAMES_A_CHARACTER.search(pattern) or normalised(pattern) != pattern:
        return text
    return normalised(text)


def matches(pattern: str, text: str, *, case_sensitive: bool = True) -> bool:
    return bool(compiled(pattern, case_sensitive=case_sensitive).search(subject_of(pattern, text)))


def may_hold_thinking(text: str) -> bool:
    return "<" in text or "[THINK]" in text


def without_thinking(text: str, wanted: str = "") -> str:
    """An answer without the thoughts that a model left in it between tags, unless `wanted` names such a tag."""
    if not may_hold_thinking(text) or _NAMES_THINKING.search(wanted):
        return text
    # Some servers put the opening tag in the prompt, so that only the closing one comes back.
    return _THINKING_ENDS.split(_THINKING.sub("", text))[-1]
