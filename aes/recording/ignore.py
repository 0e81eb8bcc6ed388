"""The `ignore` setting: what the user says does not count when requests are matched."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from aes import providers
from aes.core import jsonpath
from aes.core.errors import InvalidInput, suggestion
from aes.core.exchange import Channel, Exchange, Request
from aes.core.pool import Pool
from aes.core.text import as_text, map_strings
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
    """Raises `InvalidInput` for an entry that is not a preset, a JSONPath or a regex."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        body = self._without_paths(body)
        return map_strings(body, self.text) if self._patterns else body

    def shared_body(self, body: Any, pool: Pool) -> Any:
        """As `body`, as a value of the pool. A text that the pool has met is not searched again."""
        body = pool.share(self._without_paths(body))
        return pool.mapped(body, self._leaf, self) if self._patterns else body

    def _leaf(self, value: Any) -> Any:
        return self.text(value) if isinstance(value, str) else value

    def _without_paths(self, body: Any) -> Any:
        if self._paths and isinstance(body, dict | list):
            body = self._copy_to_change(body)
            # All are found before any is removed, since a filter may test a value that is itself ignored.
            places = [place for path in self._paths for place in jsonpath.places(path, body)]
            for holder, key in places:
                if isinstance(holder, dict):
                    holder.pop(key, None)
                else:
                    holder[key] = IGNORED
        return body

    def _copy_to_change(self, body: Any) -> Any:
        """A copy of all that the paths can reach, in which no object stands in two places."""
        names = set(map(jsonpath.first_name, self._paths))
        if "" in names or isinstance(body, list):
            return map_strings(body, lambda text: text)
        return body | {name: map_strings(body[name], lambda text: text) for name in names if name in body}

    def warning_for(self, exchanges: Sequence[Exchange]) -> str:
        """What to say if a whole message of the agent's first or last model call is ignored. Empty if none is."""
        asked = [each.request for each in exchanges if each.channel is Channel.AGENT and each.request.api]
        for request in asked[:1] + asked[1:][-1:]:
            if self._hides_a_message(request):
                entries = self._settings.ignore
                alone = [Ignore(self._settings.model_copy(update={"ignore": [entry]})) for entry in entries]
                wide = [entry for entry, each in zip(entries, alone, strict=True) if each._hides_a_message(request)]
                return (
                    f"`ignore` hides a whole message from matching ({', '.join(wide or entries)}), so no change to "
                    'it makes a case stale. Ignore only the part that varies, with "re:PATTERN", or mark the '
                    "function that makes it with @aes.tool."
                )
        return ""

    def _hides_a_message(self, request: Request) -> bool:
        return _messages_in_view(replace(request, body=self.body(request.body))) < _messages_in_view(request)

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


def says_something(text: str) -> bool:
    """Whether a word is left of a text, beside what is ignored."""
    return bool(re.search(r"[^\W\d_]", text.replace(IGNORED, "")))


def _messages_in_view(request: Request) -> int:
    prompt = providers.read_prompt(request)
    if prompt is None:
        return 0
    texts = [prompt.system, *(as_text(message.content) for message in prompt.messages if message.content)]
    return sum(says_something(text) if IGNORED in text else bool(text) for text in texts)
