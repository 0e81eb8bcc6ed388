"""The one place where text is made fit for disk, and made whole again for replay."""

import base64
import codecs
import contextlib
import functools
import gzip
import html
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Exchange, Kind, Reply, Request
from aes.core.pool import Pool
from aes.core.result import CaseResult, RunInfo, Trial
from aes.core.text import digest, dumps, map_strings, object_of, quick_dumps
from aes.core.verdict import SafetyEvent
from aes.providers.events import data_of, rewrite_events
from aes.redaction.secrets import LIKELY_QUERY_KEY, SURE_FIELD, Secrets, looks_secret

CREDENTIAL = "<aes:credential>"
PROJECT = "<aes:project>"
PLACEHOLDER = re.compile(r"(?:<|&lt;)aes:[a-z]+(?::[a-z]+)?(?:>|&gt;)")
"""In an XML body its brackets are escaped, so that the body can still be parsed."""
HIDDEN = re.compile(r"(?:<|&lt;)aes:(?:credential|redacted:[a-z]+)(?:>|&gt;)")
"""A placeholder for text that replay may not be able to bring back."""
_QUERY_PAIR = re.compile(r"(?<=[?&])([^=&#]+)=([^&#]+)")
_URL_LOGIN = re.compile(r"(?<=://)[^/@]*@")
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_GZIP_START = b"\x1f\x8b"
_MOST_UNPACKED = 64 * 2**20
_UTF16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class _Cover(NamedTuple):
    """A stretch of text, and the placeholder that takes its place."""

    start: int
    end: int
    placeholder: str


def hides_text(exchanges: Sequence[Exchange]) -> bool:
    """Whether any of the replies holds a placeholder in place of text."""
    return bool(HIDDEN.search(dumps([exchange.reply for exchange in exchanges])))


def is_undecoded(reply: Reply) -> bool:
    """Whether a reply's compression could not be undone. No secret in it could be found, so it is never stored."""
    return bool(reply.base64) and "content-encoding" in reply.headers


class Redactor:
    """Hides credentials, `redact` patterns and this machine's paths for one trial.

    Every credential becomes one placeholder. A pattern's match becomes a digest of the salt and the value, so
    two values stay two. `paths` maps each placeholder to the path that it stands for. Text that is redacted
    already stays as it is.
    """

    def __init__(
        self,
        secrets: Secrets | None,
        patterns: Sequence[re.Pattern[str]],
        salt: str,
        paths: Mapping[str, str],
    ) -> None:
        self.patterns = patterns
        self.pool = Pool()
        """Holds the requests that it is given and those that it returns, so that each message is searched once."""
        self._secrets = secrets
        self._salt = salt
        self._paths = paths
        self._originals = dict(paths)
        """What each placeholder stands for, as far as this trial has seen."""

    def add_path(self, placeholder: str, path: str) -> None:
        self._paths = {**self._paths, placeholder: path}
        self._originals[placeholder] = path

    def without(self, *, secrets: bool = False, path: str = "") -> "Redactor":
        """One that leaves credentials, or one path, in view. What either has seen, both can put back."""
        paths = {placeholder: each for placeholder, each in self._paths.items() if placeholder != path}
        other = Redactor(None if secrets else self._secrets, self.patterns, self._salt, paths)
        other.pool = self.pool
        other._originals = self._originals
        return other

    def may_change(self, json_text: str, but_for: str = "") -> bool:
        """A quick look at serialised data. False means that there is nothing to hide in it, but for that path."""
        for trace in self._secrets.traces if self._secrets else ():
            if trace in json_text:
                return True
        for placeholder, path in self._paths.items():
            if placeholder != but_for and path in json_text:
                return True
        return bool(self.patterns)

    def learn(self, request: Request, reply: Reply) -> None:
        """Note the credentials that an exchange names as such, in its URL or in fields like `access_token`."""
        secrets = self._secrets
        if secrets is None:
            return
        if request.kind is Kind.ANSWER and reply.json:
            secrets.read_data(reply.json.get("tool_calls"))
        if request.kind not in (Kind.HTTP, Kind.TOOL):
            return
        if "?" in request.url:
            self._url(request.url)
        if not request.api:
            secrets.read_data(request.body)
            with contextlib.suppress(RecursionError):
                secrets.read_data(_readable_body(reply))
        elif isinstance(request.body, dict):
            secrets.read_data([request.body.get(name) for name in providers.CREDENTIAL_FIELDS])
            model = request.body.get("model")
            if reply.status == 200 and isinstance(model, str):
                secrets.never(model)

    def text(self, text: str) -> str:
        return self._across([text])[0]

    def value(self, value: Any) -> Any:
        """A copy of a JSON value. A whole number that a pattern matches becomes text."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return object_of(list(map(self.text, value)), list(map(self.value, value.values())))
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if type(value) is int and any(pattern.fullmatch(str(value)) for pattern in self.patterns):
            return self.text(str(value))
        return value

    def request(self, request: Request) -> Request:
        """Neither body may be changed in place afterwards. Once a new credential is known, all is searched again."""
        url = self._url(request.url) if request.kind is Kind.HTTP else request.url
        hidden = (self._secrets and self._secrets.spellings, *self._paths.items())
        return replace(request, url=url, body=self.pool.mapped(request.body, self.value, hidden))

    def reply(self, reply: Reply, request: Request) -> Reply:
        """A model writes a secret a few characters at a time, so its text is searched as the API's client joins it."""
        headers = {name: self._url(value) for name, value in reply.headers.items()}
        if joined := providers.rewrite_reply(request, reply, self._across, self.value):
            return replace(joined, headers=headers)
        is_xml = "xml" in reply.headers.get("content-type", "")
        return replace(
            reply,
            headers=headers,
            json=self.value(reply.json),
            text=self._across(["".join(reply.text)], is_xml=is_xml)[0].splitlines(keepends=True),
            base64=base64.b64encode(self._bytes(base64.b64decode(reply.base64), is_xml)).decode(),
        )

    def exchange(self, exchange: Exchange) -> Exchange:
        request = exchange.request
        return replace(exchange, request=self.request(request), reply=self.reply(exchange.reply, request))

    def restore(self, text: str) -> str:
        """Put back what is known: today's paths, and redacted values that this trial has seen."""

        def original(match: re.Match[str]) -> str:
            placeholder = html.unescape(match[0])
            known = self._originals.get(placeholder, placeholder)
            return known if placeholder == match[0] else html.escape(known, quote=False)

        return PLACEHOLDER.sub(original, text)

    def restore_reply(self, reply: Reply) -> Reply:
        """As `restore`, for all of a recorded reply."""
        if reply.base64:  # AWS's frames, whose lengths and checksums must follow.
            reply = rewrite_events(reply, functools.partial(map_strings, change=self.restore), self.restore) or reply
        text = "".join([*reply.text, *reply.headers.values(), quick_dumps(reply.json)])
        if "aes:" not in text:
            return reply
        return replace(
            reply,
            json=json.loads(self.restore(dumps(reply.json))),
            text=[self.restore(piece) for piece in reply.text],
            headers={name: self.restore(value) for name, value in reply.headers.items()},
        )

    def placeholders_in(self, other: "Redactor") -> dict[str, str]:
        """For each value that a pattern has matched here, its placeholder and the one that `other` would give it."""
        hidden = {placeholder: value for placeholder, value in self._originals.items() if HIDDEN.fullmatch(placeholder)}
        return {placeholder: _salted(value, other._salt) for placeholder, value in hidden.items()}

    def _url(self, url: str) -> str:
        without_login = _URL_LOGIN.sub("", url, count=1)
        return self.text(_QUERY_PAIR.sub(self._query_pair, without_login))

    def _query_pair(self, pair: re.Match[str]) -> str:
        name = pair[1]
        value = unquote_plus(pair[2])
        is_credential = SURE_FIELD.fullmatch(name) or (LIKELY_QUERY_KEY.fullmatch(name) and looks_secret(value))
        if self._secrets and is_credential:
            self._secrets.sent(value)
            return f"{name}={CREDENTIAL}"
        hidden = self.text(value)
        return pair[0] if hidden == value else f"{name}={hidden}"

    def _bytes(self, content: bytes, is_xml: bool) -> bytes:
        """A body that is not UTF-8. It stays byte for byte where there is nothing to hide."""
        if unpacked := _unpacked(content):
            hidden = self._bytes(unpacked, is_xml)
            return content if hidden == unpacked else gzip.compress(hidden, mtime=0)
        text, encoding = _decoded(content)
        hidden_text = self._across([text], is_xml=is_xml)[0]
        return content if hidden_text == text else hidden_text.encode(encoding, "replace")

    def _covers(self, text: str, is_xml: bool) -> list[_Cover]:
        """In order, and with no overlap."""
        found = [*self._credentials_in(text), *self._paths_in(text), *self._pattern_matches_in(text)]
        if is_xml:
            found = [cover._replace(placeholder=html.escape(cover.placeholder)) for cover in found]
        if not found and "&lt;aes:" not in text:
            return found
        for match in PLACEHOLDER.finditer(text):  # One that came from an XML body is spelled as usual elsewhere.
            found.append(_Cover(*match.span(), match[0] if is_xml else html.unescape(match[0])))
        covers: list[_Cover] = []
        for cover in sorted(found, key=lambda cover: (cover.start, -cover.end)):
            covered_to = covers[-1].end if covers else 0
            if cover.end > covered_to:
                covers.append(cover._replace(start=max(cover.start, covered_to)))
        return covers

    def _credentials_in(self, text: str) -> Iterator[_Cover]:
        if self._secrets is None:
            return
        for secret in self._secrets.spellings:
            if secret in text:
                self._secrets.sent(secret)
                yield from (_Cover(*match.span(), CREDENTIAL) for match in re.finditer(re.escape(secret), text))

    def _paths_in(self, text: str) -> Iterator[_Cover]:
        for placeholder, path in self._paths.items():
            if path in text:
                for match in re.finditer(rf"{re.escape(path)}(?![\w-])", text):
                    yield _Cover(*match.span(), placeholder)

    def _pattern_matches_in(self, text: str) -> Iterator[_Cover]:
        for pattern in self.patterns:
            for start, end, value in occurrences(pattern, text):
                if value:
                    yield _Cover(start, end, self._placeholder_for(value))

    def _placeholder_for(self, value: str) -> str:
        placeholder = _salted(value, self._salt)
        if dumps(value) == f'"{value}"':  # Other values could not be put back into serialised JSON.
            self._originals[placeholder] = value
        return placeholder

    def _across(self, pieces: list[str], *, is_xml: bool = False) -> list[str]:
        """Hide in the joined text. A placeholder goes into the piece where its text began."""
        whole = "".join(pieces)
        remaining = self._covers(whole, is_xml)[::-1]
        if not remaining:
            return pieces
        hidden = []
        position = 0
        piece_end = 0
        for piece in pieces:
            piece_end += len(piece)
            parts = []
            while remaining and remaining[-1].start < piece_end:
                cover = remaining.pop()
                parts += [whole[position : cover.start], cover.placeholder]
                position = cover.end
            hidden.append("".join(parts) + whole[position:piece_end])
            position = max(position, piece_end)
        return hidden


def _salted(value: str, salt: str) -> str:
    """Letters only, so that a pattern for numbers never matches inside a placeholder."""
    return f"<aes:redacted:{digest(salt + value, 8).translate(_DIGITS_AS_LETTERS)}>"


def _readable_body(reply: Reply) -> Any:
    """A reply's body as JSON data or as text, however it is stored."""
    if reply.base64:
        content = base64.b64decode(reply.base64)
        return _decoded(_unpacked(content) or content)[0].removeprefix("\ufeff")
    if reply.streamed:
        return [data_of(event) for event in reply.text]
    return "".join(reply.text) if reply.text else reply.json


def _unpacked(content: bytes) -> bytes:
    """What a gzip file holds. Empty for anything else, and for one that is damaged or unpacks past the limit."""
    if content.startswith(_GZIP_START):
        with contextlib.suppress(OSError, EOFError, zlib.error), gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
            unpacked = file.read(_MOST_UNPACKED + 1)
            return unpacked if len(unpacked) <= _MOST_UNPACKED else b""
    return b""


def _decoded(content: bytes) -> tuple[str, str]:
    """Text to search, and the encoding that gives the bytes back. Latin-1 takes any bytes."""
    encoding = _UTF16_MARKS.get(content[:2], "utf-8")
    try:
        return content.decode(encoding), encoding
    except UnicodeDecodeError:
        return content.decode("latin-1"), "latin-1"


_JSON_ESCAPE = re.compile(r'(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])')
_URL_ESCAPE = re.compile(r"(?i)(%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})")
_FORM_ESCAPE = re.compile(r"(?i)(\+|%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})")
_SPACE_IN_A_QUERY = re.compile(r"=[^\s=&+]*+\+")


class Occurrence(NamedTuple):
    """Where a pattern matched in the text as it is written."""

    start: int
    end: int
    value: str
    """What matched, with its escapes read."""


def occurrences(pattern: re.Pattern[str], text: str) -> list[Occurrence]:
    """It sees through the escapes of a URL, and those of JSON inside a string, as tool results often are."""
    found = [Occurrence(*match.span(), match[0]) for match in pattern.finditer(text)]
    if "\\" in text and text.lstrip().startswith(("{", "[")):
        unescaped = _Unescaped(text, _JSON_ESCAPE, lambda escape: json.loads(f'"{escape}"'))
        outside_escapes = [each for each in found if each.start not in unescaped.inside_escapes]
        found = unescaped.occurrences(pattern) + outside_escapes
    if _URL_ESCAPE.search(text):
        found += _Unescaped(text, _URL_ESCAPE, lambda escape: unquote(escape)[0]).occurrences(pattern)
    if "+" in text and _SPACE_IN_A_QUERY.search(text):
        found += _Unescaped(text, _FORM_ESCAPE, lambda escape: unquote_plus(escape)[0]).occurrences(pattern)
    return found


class _Unescaped:
    """A text with each escape read as its one character, and the way back to places in the written text."""

    def __init__(self, written: str, escapes: re.Pattern[str], character_of: Callable[[str], str]) -> None:
        self.inside_escapes: set[int] = set()
        self._places: list[int] = []
        pieces = []
        start = 0
        for index, part in enumerate(escapes.split(written)):
            end = start + len(part)
            is_escape = index % 2 == 1
            if is_escape:
                pieces.append(character_of(part))
                self._places.append(start)
                self.inside_escapes.update(range(start + 1, end))
            else:
                pieces.append(part)
                self._places += range(start, end)
            start = end
        self._places.append(len(written))
        self._text = "".join(pieces)

    def occurrences(self, pattern: re.Pattern[str]) -> list[Occurrence]:
        places = self._places
        return [Occurrence(places[m.start()], places[m.end()], m[0]) for m in pattern.finditer(self._text)]


S = TypeVar("S", bound=Struct)

_ITEM = re.compile(r"(?s)(?P<place>(?:policy .*?: |turn \d+ )?)(?P<words>.*?)(?P<end>(?: \(#\d+\)|:[0-9a-f]{6})?)")
"""Its end is its number among equal items, or in the first baseline format its check's digest."""
_USERS_DATA = frozenset(
    (
        *("input", "output", "arguments", "result", "state", "metadata", "content", "attributes"),
        *("options", "request_options", "tool_schemas", "parameters", "ran_with"),
    )
)
"""The fields of a transcript whose keys and numbers are the user's too."""


def texts_of(trial: Trial) -> str:
    """All that `hide_texts` may change, serialised, for `Redactor.may_change`."""
    return quick_dumps(
        (trial.reason, trial.traceback, trial.warnings, trial.verdicts, trial.safety_events, trial.drift)
    )


def hide_texts(trial: Trial, redactor: Redactor) -> Trial:
    """A copy, with all but its transcript redacted."""
    return replace(
        _hide_fields(trial, redactor, "reason", "traceback", "warnings"),
        verdicts=tuple(
            replace(finding, reason=redactor.text(finding.reason), items=hide_items(finding.items, redactor))
            for finding in trial.verdicts
        ),
        safety_events=tuple(hide_event(event, redactor) for event in trial.safety_events),
        drift=tuple(_hide_fields(drift, redactor, "cause", "lines", "uncut") for drift in trial.drift),
    )


def hide_event(event: SafetyEvent, redactor: Redactor) -> SafetyEvent:
    (kind,) = hide_items([event.type], redactor) if event.check else [event.type]
    return replace(event, type=kind, evidence=redactor.text(event.evidence), items=hide_items(event.items, redactor))


def hide_items(items: Iterable[str], redactor: Redactor) -> tuple[str, ...]:
    """Items in the words that judging would give them today, so that a baseline goes on excusing them."""
    hidden: list[str] = []
    for item in items:
        parts = _ITEM.fullmatch(item)
        assert parts
        words = parts["place"] + HIDDEN.sub("<hidden>", redactor.text(parts["words"]))
        numbered = words + parts["end"]
        times = 1
        while numbered in hidden:
            times += 1
            numbered = f"{words} (#{times})"
        hidden.append(numbered)
    return tuple(hidden)


def hide_transcript(transcript_json: str, redactor: Redactor) -> str:
    """The very same text where there is nothing to hide."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: redactor.value(item) if key in _USERS_DATA else hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [hidden(item) for item in value]
        return redactor.text(value) if isinstance(value, str) else value

    if not redactor.may_change(transcript_json):
        return transcript_json
    transcript = json.loads(transcript_json)
    redacted = hidden(transcript)
    return transcript_json if redacted == transcript else dumps(redacted)


def hide_reason(case: CaseResult, redactor: Redactor) -> CaseResult:
    """The case's own text. Its trials stay as they are."""
    return _hide_fields(case, redactor, "reason")


def hide_run_info(info: RunInfo, redactor: Redactor) -> RunInfo:
    settings = {
        name: redactor.text(value) if isinstance(value, str) else value for name, value in info.settings.items()
    }
    return replace(_hide_fields(info, redactor, "warnings"), settings=settings)


def _hide_fields(item: S, redactor: Redactor, *names: str) -> S:
    """Each of the fields holds a text, or a tuple of texts."""
    changes: dict[str, Any] = {}
    for name in names:
        held = getattr(item, name)
        changes[name] = redactor.text(held) if isinstance(held, str) else tuple(map(redactor.text, held))
    return replace(item, **changes)
