"""Files among the cases that look like cases, in a form that is not read as a suite. Passed over, they would pass."""

import re
from pathlib import Path

_DATA_SUFFIXES = frozenset(("", ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".jsonc", ".json5", ".toml", ".md"))
_MISSPELT_SUFFIX = re.compile(r"\.(y[aml]{1,4}|j[son]{2,4})")
_BYTES_LOOKED_AT = 2**16
_KEY = r"""(?mi)(?:^|[{{,;|\t])[ -]*["']?(?:{})["']?[ ]*(?:[:=,;|\t]|$)"""
_ASKS = re.compile(_KEY.format("input|turns|simulate|conversation|given"))
_EXPECTS = re.compile(_KEY.format(r"\[?(?:cases\.)?expect(?:ed)?(?:[._ ]\w+)?\]?|then|graders"))
_HAS_ID = re.compile(_KEY.format("id"))
_HAS_CHECKS = re.compile(_KEY.format("expect"))


def may_be_stray(path: Path) -> bool:
    """By its name. Backups, source code and the like never are."""
    suffix = path.suffix.lower()
    return suffix in _DATA_SUFFIXES or bool(_MISSPELT_SUFFIX.fullmatch(suffix))


def looks_like_cases(path: Path) -> bool:
    """Whether the file's start has both something to ask and something to expect, as keys or as columns."""
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_LOOKED_AT)
    except OSError:
        return False
    text = start.decode("ascii", "ignore").replace("\0", "")  # The keys are ASCII, in any encoding.
    text = text.replace("\r", "\n")
    if path.suffix.lower() == ".md":  # Prose may show a case. Only front matter would be one, with the body as input.
        front_matter = re.match(r"(?s)\s*---(.*?)\n---", text)
        return bool(front_matter and _EXPECTS.search(front_matter[1]))
    return bool((_ASKS.search(text) and _EXPECTS.search(text)) or (_HAS_ID.search(text) and _HAS_CHECKS.search(text)))


def refusal(path: Path) -> str:
    if path.suffix.lower() == ".md":
        remedy = "Put its checks under `evals` in the front matter"
    else:
        remedy = f"Write them in a .yaml or .json suite, or name this file in a case with `examples: {path.name}`"
    return f"this looks like cases, but none of them would run. {remedy}. To leave the file out, start its name with _."
