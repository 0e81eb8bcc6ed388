"""The one place where text is made fit for disk, and made whole again for replay."""

import base64
import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_plus

from msgspec.structs import replace

from aes.data.exchange import Exchange, Kind, Reply, Request
from aes.data.text import digest, dumps
from aes.data.values import plain
from aes.providers.events import data_of
from aes.redaction.patterns import Span, matches
from aes.redaction.secrets import LIKELY_QUERY_KEY, SURE_FIELD, Secrets, is_secret_field, looks_secret

CREDENTIAL = "<aes:credential>"
PROJECT = "<aes:project>"
PLACEHOLDER = re.compile(r"<aes:[a-z]+(?::[a-z]+)?>")
HIDDEN = re.compile(r"<aes:(?:credential|redacted:[a-z]+)>")
"""A placeholder for text that replay may not be able to bring back."""
_QUERY_PAIR = re.compile(r"(?<=[?&])([^=&#]+)=([^&#]+)")
_DELTA_KEYS = frozenset(
    (
        "content",
        "text",
        "delta",
        "arguments",
        "partial_json",
        "thinking",
        "reasoning",
        "reasoning_content",
        "refusal",
    )
)
_CONNECTIONS = ("mcp_servers", "tools", "data_sources")
"""The parts of a model request that tell the provider how to sign in to another service."""
_TYPED_FIELDS = (("mcp", "authorization"), ("api_key", "key"))
_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")
_LETTERS = str.maketrans("0123456789", "ghijklmnop")


def hides_text(exchanges: Sequence[Exchange]) -> bool:
    """Whether any of the replies holds a placeholder in place of text."""
    return bool(HIDDEN.search(dumps([exchange.reply for exchange in exchanges])))


class Redactor:
    """Hides credentials, `redact` patterns and this machine's paths for one trial."""

    def __init__(
        self,
        secrets: Secrets | None,
        patterns: Sequence[re.Pattern[str]],
        salt: str,
        paths: Mapping[str, str],
    ) -> None:
        self.secrets, self.patterns, self.salt = secrets, patterns, salt
        self.paths = paths
        self.known = dict(paths)
        """What each placeholder stands for, as far as this trial has seen."""

    def add_path(self, placeholder: str, path: str) -> None:
        self.paths = {**self.paths, placeholder: path}
        self.known[placeholder] = path

    def without(self, *, secrets: bool = False, path: str = "") -> "Redactor":
        paths = dict(self.paths)
        paths.pop(path, None)
        other = Redactor(None if secrets else self.secrets, self.patterns, self.salt, paths)
        other.known = self.known
        return other

    def may_change(self, json_text: str, but_for: str = "") -> bool:
        """A quick look at serialised data. False means that there is nothing to hide in it, but for that path."""
        for trace in self.secrets.traces if self.secrets else ():
            if trace in json_text:
                return True
        for name, path in self.paths.items():
            if name != but_for and path in json_text:
                return True
        return bool(self.patterns)

    def text(self, text: str) -> str:
        return self._across([text])[0]

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if type(value) is int and any(pattern.fullmatch(str(value)) for pattern in self.patterns):
            return self.text(str(value))
        return value

    def learn(self, request: Request, reply: Reply) -> None:
        """Note the credentials that an exchange names as such, in its URL or in fields like `access_token`."""
        if request.kind is Kind.ANSWER and reply.json:
            self._fields(reply.json.get("tool_calls"))
        if request.kind not in (Kind.HTTP, Kind.TOOL):
            return
        if "?" in request.url:
            self._url(request.url)
        if request.api and isinstance(request.body, dict):
            self._fields([request.body.get(name) for name in _CONNECTIONS])
            if self.secrets and reply.status == 200 and isinstance(model := request.body.get("model"), str):
                self.secrets.never(model)
        elif not request.api:
            self._fields(request.body)
            with contextlib.suppress(RecursionError):
                self._fields("".join(reply.text) if reply.text else reply.json)

    def request(self, request: Request) -> Request:
        url = self._url(request.url) if request.kind is Kind.HTTP else request.url
        return replace(request, url=url, body=self.value(request.body))

    def reply(self, reply: Reply) -> Reply:
        text = self._stream(reply.text) if reply.streamed else self.text("".join(reply.text)).splitlines(keepends=True)
        binary = base64.b64decode(reply.base64).decode("latin-1")
        return replace(
            reply,
            headers={name: self._url(value) for name, value in reply.headers.items()},
            json=self.value(reply.json),
            text=text,
            base64=base64.b64encode(self.text(binary).encode("latin-1")).decode(),
        )

    def restore(self, text: str) -> str:
        """Put back what is known: today's paths, and redacted values that this trial has seen."""
        return PLACEHOLDER.sub(lambda match: self.known.get(match[0], match[0]), text)

    def _url(self, url: str) -> str:
        def hide(match: re.Match[str]) -> str:
            name, value = match[1], unquote_plus(match[2])
            if self.secrets and (
                SURE_FIELD.fullmatch(name) or (LIKELY_QUERY_KEY.fullmatch(name) and looks_secret(value))
            ):
                self.secrets.sent(value)
                return f"{name}={CREDENTIAL}"
            hidden = self.text(value)
            return match[0] if hidden == value else f"{name}={hidden}"

        return self.text(_QUERY_PAIR.sub(hide, re.sub(r"(?<=://)[^/@]*@", "", url, count=1)))

    def _fields(self, body: Any) -> None:
        if isinstance(body, list):
            for item in body:
                self._fields(item)
        elif self.secrets and isinstance(body, str):
            self.secrets.read_urls(body)
            if body.lstrip()[:1] in ("{", "["):
                with contextlib.suppress(ValueError, RecursionError):
                    self._fields(json.loads(body))
        elif self.secrets and isinstance(body, dict):
            for name, item in body.items():
                if isinstance(item, str):
                    if (
                        is_secret_field(name.lstrip("_"), item)
                        or (body.get("type"), name) in _TYPED_FIELDS
                        or _JWT.fullmatch(item)
                    ):
                        self.secrets.sent(item)
                elif name == "headers" and isinstance(item, dict):
                    self.secrets.read_headers(pair for pair in item.items() if isinstance(pair[1], str))
                elif name == "auth" and isinstance(pair := plain(item), list) and pair and isinstance(pair[-1], str):
                    self.secrets.sent(pair[-1])
                self._fields(item)

    def _spans(self, text: str) -> list[Span]:
        found: list[Span] = []
        for secret in self.secrets.spellings if self.secrets else ():
            if self.secrets and secret in text:
                self.secrets.sent(secret)
                found += [(*match.span(), CREDENTIAL) for match in re.finditer(re.escape(secret), text)]
        for name, path in self.paths.items():
            if path in text:
                found += [(*match.span(), name) for match in re.finditer(rf"{re.escape(path)}(?![\w-])", text)]
        for pattern in self.patterns:
            found += [(start, end, self._name(value)) for start, end, value in matches(pattern, text) if value]
        if not found:
            return found
        found += [(*match.span(), match[0]) for match in PLACEHOLDER.finditer(text)]
        spans: list[Span] = []
        for start, end, name in sorted(found, key=lambda span: (span[0], -span[1])):
            if not spans or start >= spans[-1][1]:
                spans.append((start, end, name))
            elif end > spans[-1][1]:
                spans.append((spans[-1][1], end, name))
        return spans

    def _name(self, value: str) -> str:
        # Letters only, so that a pattern for numbers never matches inside a placeholder.
        name = f"<aes:redacted:{digest(self.salt + value, 8).translate(_LETTERS)}>"
        if dumps(value) == f'"{value}"':  # Other values could not be put back into serialised JSON.
            self.known[name] = value
        return name

    def _across(self, pieces: list[str]) -> list[str]:
        """Hide in the joined text. A placeholder goes into the piece where its text began."""
        whole = "".join(pieces)
        spans = self._spans(whole)[::-1]
        if not spans:
            return pieces
        hidden, position, end = [], 0, 0
        for piece in pieces:
            end += len(piece)
            parts = []
            while spans and spans[-1][0] < end:
                start, stop, name = spans.pop()
                parts += [whole[position:start], name]
                position = stop
            hidden.append("".join(parts) + whole[position:end])
            position = max(position, end)
        return hidden

    def _stream(self, events: list[str]) -> list[str]:
        """A model writes a secret a few characters at a time, so deltas are searched end to end."""
        parsed = [data_of(event) for event in events]
        before = [dumps(data) for data in parsed]
        strands: dict[tuple[Any, ...], list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for data in parsed:
            for strand, holder, key in _deltas(data, ()):
                strands[strand].append((holder, key))
        for places in strands.values():
            for (holder, key), text in zip(places, self._across([h[k] for h, k in places]), strict=True):
                holder[key] = text
        hidden = []
        for event, data, old in zip(events, map(self.value, parsed), before, strict=True):
            if dumps(data) != old:
                kept = [line for line in event.splitlines() if line.startswith(("event:", "id:"))]
                hidden.append("\n".join([*kept, f"data: {json.dumps(data, ensure_ascii=False)}\n\n"]))
            else:
                hidden.append(self.text(event) if data is None else event)
        return hidden


def _deltas(data: Any, strand: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], str]]:
    if isinstance(data, list):
        for item in data:
            yield from _deltas(item, strand)
    elif isinstance(data, dict):
        strand += (str(data.get("type")), str(data.get("index") or data.get("output_index") or 0))
        for key, item in data.items():
            if isinstance(item, str) and key in _DELTA_KEYS:
                yield (*strand, key), data, key
            else:
                yield from _deltas(item, (*strand, key))
