"""Finds slips of the hand that are valid YAML or CSV, and would make a check ask for other text than was meant.

Only text without quotes is looked at: quotes say that it is meant. Each message gives the spellings to choose from.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from aes.core.fields import Bare, Location, last_key
from aes.core.text import clip, dumps

_PHRASES = frozenset(("contains", "contains_any", "not_contains"))
CHECKED_TEXTS = _PHRASES | {
    *("equals", "regex", "pattern", "then", "rubric", "questions", "reference", "evals", "expected_behavior"),
    *("forbidden", "only", "order", "required", "json_path", "state", "assertions"),
}
"""The keys under which a check's own texts stand."""
_DATA = frozenset(("input", "user", "context", "metadata", "given", "examples", "tool_results", "connection"))
_CHECKS = frozenset(("expect", "policies", "each_turn"))
_CURLY_QUOTED = re.compile(r"[“”„‘’«]\s*(.*\w.*?)\s*[“”‘’»]", re.DOTALL)
_SEPARATOR = re.compile(r"\s*(?:(?<!\d),|,(?!\d)|[;|\n，、；]| / )\s*")
_STRAY_MARKS = re.compile(r"(?:[“”„‘«「『＂″´［]|[•◦▪·–—]\s)?\s*+(.*?)[“”»」』＂″´］,]?", re.DOTALL)
"""A quote without its partner, a bullet that was pasted for a dash, or a comma that was to end an item."""
_FORBIDDING = re.compile(r"(?i)not[ _]contains?\b")


def _either(what: str, one: Any, other: Any) -> str:
    return f"{what}. Write {_spelled(one)}, or {_spelled(other)} if that is meant."


def _spelled(value: str | Iterable[str]) -> str:
    return dumps(clip(value)) if isinstance(value, str) else f"[{', '.join(map(_spelled, value))}]"


def slip_in_text(text: str, *, forbids: bool, is_cell: bool = False) -> str:
    """Say why a text may be a list, or a quotation, and not what is to be found. Otherwise return "".

    A wanted text with a comma is left alone, as the check then fails. A table's cell has no quotes but a list's.
    """
    parts = [part for part in _SEPARATOR.split(text) if re.search(r"\w", part)] if forbids else []
    as_it_is = [text] if is_cell else text
    if len(parts) > 1 and not text.startswith("<"):  # A chat template's token, such as <|end|>, is no list.
        return _either("this is one text, and no list", [part.strip("“”„‘’«»[]") for part in parts], as_it_is)
    if quoted := _CURLY_QUOTED.fullmatch(text):
        return _either("curly quotes are part of the text", [quoted[1]] if is_cell else quoted[1], as_it_is)
    if parts and (inner := _STRAY_MARKS.fullmatch(text)) and inner[1] != text.strip():
        return _either("the mark beside the words is part of the text", [inner[1]] if is_cell else inner[1], as_it_is)
    return ""


def slip_in_scalar(event: Any, key_event: Any, place: Location, lines: Sequence[str]) -> str:
    """As `slip_in_text`, for PyYAML's event of an unquoted value. `key_event` is None for a list's item."""
    if next((part for part in place if part in _DATA or part in _CHECKS), None) in _DATA:
        return ""
    text, start, end = event.value, event.start_mark, event.end_mark
    key = last_key(place)
    forbids = bool(_FORBIDDING.search(key))
    after = lines[end.line][end.column :]
    is_text = key in _PHRASES or not Bare.pattern.fullmatch(text)
    if comment := is_text and re.match(r"\s+#[^\s#].*", after):
        return f"# starts a comment. Write {_spelled(text + comment[0].rstrip())}, or put a space after the #."
    more_digits = r"(?:,\d{3})+(?!\d)" if is_text or key_event else "(?!)"
    if group := text[-1].isdigit() and re.match(more_digits, after):
        return _either("a comma ends the text here", text + group[0], [text, *group[0].split(",")[1:]])
    below = [line.strip() for line in lines[start.line + 1 : end.line + 1]]
    lacks_a_space = text.startswith("-") and key_event and key_event.start_mark.line < start.line
    is_indented_too_far = not key_event and any(line.startswith("-") for line in below)
    if lacks_a_space or is_indented_too_far or (below and (forbids or key == "forbidden")):
        items = [item.removeprefix("-").strip() for item in (lines[start.line][start.column :], *below) if item]
        return _either("this is one text, and no list: each item needs `- ` and the same indentation", items, text)
    if sentence := key == "then" and re.search(r"(?i)not contain\s+([^\s\"'“].*)", text):
        slip = slip_in_text(sentence[1], forbids=True)
        return slip and f"{slip} A list needs a colon before it."
    return slip_in_text(text, forbids=forbids)
