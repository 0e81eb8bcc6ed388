"""The `ignore` setting: what the user says does not count when requests are matched."""

import copy
import re
from typing import Any

from aes.data import jsonpath
from aes.data.text import map_strings
from aes.errors import InvalidInput, suggestion
from aes.settings import Settings

IGNORED = "<aes:ignored>"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?"
PRESETS = {
    "uuid": r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])",
    "timestamp": rf"{_DATE}[T ]{_TIME}|\b[12]\d{{9}}(\d{{3}}|\.\d+)?\b",
    "date": _DATE,
    "time": _TIME,
    "port": r"(?:(?<=localhost:)|(?<=127\.0\.0\.1:))\d+",
    "address": r"(?<= at )0x[0-9a-fA-F]+",
}


class Ignore:
    def __init__(self, settings: Settings) -> None:
        self._patterns: list[re.Pattern[str]] = []
        self._paths: list[str] = []
        problems = []
        for entry in settings.ignore:
            if mistake := self._add(entry):
                problems.append(settings.problem(("ignore",), f'ignore: "{entry}" {mistake}'))
        if problems:
            raise InvalidInput(problems)

    def __bool__(self) -> bool:
        return bool(self._patterns or self._paths)

    def text(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(IGNORED, text)
        return text

    def body(self, body: Any) -> Any:
        if self._paths and isinstance(body, dict | list):
            body = copy.deepcopy(body)
            # All are found before any is removed, since a filter may test a value that is itself ignored.
            places = [place for path in self._paths for place in jsonpath.places(path, body)]
            for holder, key in places:
                if isinstance(holder, dict):
                    holder.pop(key, None)
                else:
                    holder[key] = IGNORED
        return map_strings(body, self.text) if self._patterns else body

    def _add(self, entry: str) -> str:
        if entry.startswith("$"):
            try:
                self._paths.append(jsonpath.validate(entry, lenient=True))
            except ValueError:
                return f"is not a JSONPath. {jsonpath.HINT}."
        elif entry.startswith("re:") or entry.lower() in PRESETS:
            try:
                self._patterns.append(re.compile(PRESETS.get(entry.lower(), entry[3:])))
            except re.error as error:
                return f"is not a regular expression: {error}."
        else:
            return f'is not a preset, a JSONPath ("$.name") or a regex ("re:…"). {suggestion(entry, PRESETS)}'
        return ""


def remedy(old: str, new: str, path: str) -> str:
    """The entry for `ignore` that would make two values match."""
    for name, pattern in PRESETS.items():
        if re.sub(pattern, "", old) == re.sub(pattern, "", new):
            return name
    return path
