"""Redacting all that aes stores or shows, and restoring what it can for replay.

A `Redactor` handles texts, JSON values and exchanges. The `hide_…` functions apply one to results.
"""

import base64
import codecs
import contextlib
import copy
import functools
import gzip
import html
import importlib
import io
import itertools
import json
import os
import re
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Exchange, Kind, Reply, Request
from aes.core.result import CaseResult, Drift, RunInfo, Trial
from aes.core.text import Memo, as_text, digest, dumps, map_strings, quick_dumps
from aes.core.verdict import Finding, SafetyEvent
from aes.providers.environment import PLACEHOLDER_KEY
from aes.providers.events import data_of, rewrite_events
from aes.redaction.secrets import SHORTEST_PASSWORD, Secrets, is_secret_query
from aes.redaction.shapes import is_ordinary, long_runs

Regex = re.Pattern[str]

CREDENTIAL = "<aes:credential>"
PROJECT = "<aes:project>"
_ON_WINDOWS = re.compile(r"[A-Za-z]:/")
PLACEHOLDER = re.compile(r"(?:<|&lt;)aes:[a-z]+(?::[a-z]+)?(?:>|&gt;)")
"""In an XML body its brackets are escaped, so that the body can still be parsed."""
HIDDEN = re.compile(r"(?:<|&lt;)aes:(?:credential|redacted:[a-z]+)(?:>|&gt;)")
"""A placeholder for text that replay may not be able to bring back."""
LONG_DIGESTS = "long:"
"""Begins the salt of a recording from before format 3, whose placeholders have digests of 32 bits."""
CHOICE_PREFIX = "hidden "
"""Begins the names of the choices in which a take says what replay must know of its hidden values."""
_WORDS, _ANSWERED, _COLLIDING = (CHOICE_PREFIX + name for name in ("words", "in replies", "alike"))
_DIGEST_LENGTH = 3
"""Twelve bits. Of a million guesses at a hidden value, some 240 fit."""
_BASE64_TEXT = r"(?<![\w+-])(?:[CDI-Za-f][\w+/-]{3}){4}"
"""How base64 begins that holds ASCII text."""
_BASE64 = re.compile(
    rf"(?={_BASE64_TEXT}|\b(?:UEsDB|H4sI|Qlpo)|[/_]Td6WF)(?:[\w+/-]{{60,76}}\r?\n)*[\w+/-]+={{0,2}}", re.ASCII
)
"""Text, a PDF, a zip file or a compressed file in base64, on one line or wrapped."""
_PDF_STREAM = re.compile(rb"(?s)(?<=stream\n)x.*?(?=endstream)|(?<=stream\r\n)x.*?(?=endstream)")
_QUERY_PAIR = re.compile(r"(?<=[?&#])([^=&#]+)=([^&#]+)")
_MOST_NESTED = 4
_URL_LOGIN = re.compile(r"(?<=://)[^/@]*@")
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_MOST_UNPACKED = 64 * 2**20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "lzma"}
"""By a file's first bytes. Each is imported when it is needed, as some builds of Python lack one."""
_UTF16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_JSON_ESCAPE = re.compile(r'\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')
_URL_ESCAPE = re.compile(r"(?i)%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3}")
_FORM_ESCAPE = re.compile(rf"{_URL_ESCAPE.pattern}|\+")
_SPACE_IN_A_QUERY = re.compile(r"=[^\s=&+]*+\+")


class _Span(NamedTuple):
    """A range of a text, with its unescaped content or the placeholder for it."""

    start: int
    end: int
    text: str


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
    already stays as it is. `recorded` has the `choices` of the take that is replayed.
    """

    def __init__(
        self,
        secrets: Secrets | None,
        patterns: Sequence[Regex],
        salt: str,
        paths: Mapping[str, str],
        recorded: Mapping[str, str] | None = None,
    ) -> None:
        self.patterns = patterns
        self._secrets = secrets
        self._salt = salt
        self._paths = paths
        self._originals = dict(paths)
        """What each placeholder stands for, as far as this trial has seen."""
        self._recorded = recorded or {}
        self._credentials: set[str] = set()
        """Those that were hidden."""
        self._in_replies: set[str] = set()
        self._digests: dict[str, str] = {}
        """For each value that a pattern matched."""
        self._by_start: dict[str, dict[str, str]] = defaultdict(dict)
        """The same, by their first letters and then by the whole digest."""
        self._recorded_longer = frozenset(self._recorded.get(_COLLIDING, "").split())
        self._longer: set[str] = set()
        """The digests that were lengthened, to tell apart two values that had the same one."""
        self._learned: dict[int, Any] = {}
        """The messages that `learn` has read, by their ids."""
        self._memos: dict[Hashable, Memo] = defaultdict(dict)
        """For each set of credentials and paths, the parts of requests that were redacted with it."""

    def add_path(self, placeholder: str, path: str) -> None:
        self._originals[placeholder] = path.replace(os.sep, "/")  # A backslash could not be put back into JSON.
        self._paths = {**self._paths, placeholder: self._originals[placeholder]}

    def without(self, *, secrets: bool = False, path: str = "") -> "Redactor":
        """Return a copy that does not hide credentials, or one path. The two share the values that they can restore."""
        other = copy.copy(self)
        other._secrets = None if secrets else self._secrets
        other._paths = {placeholder: each for placeholder, each in self._paths.items() if placeholder != path}
        return other

    def may_change(self, json_text: str, but_for: str = "") -> bool:
        """Whether serialised data may have something to hide, apart from the path `but_for`. False is certain."""
        paths = [path for placeholder, path in self._paths.items() if placeholder != but_for]
        runs = long_runs(json_text) if self._secrets else []
        if self._secrets and self._secrets.search(json_text, runs):
            return True
        if runs and any(_may_hold_base64(json_text[start : min(end, start + 200)]) for start, end in runs):
            return True
        return bool(self.patterns) or any(path in json_text or _ON_WINDOWS.match(path) for path in paths)

    def choices(self) -> dict[str, str]:
        """What a take keeps of the values hidden so far, as short digests, for `may_stand_in` and `restore`."""
        longer = self._longer | self._recorded_longer
        choices = {_COLLIDING: " ".join(sorted(longer))} if longer else {}
        if self._credentials or _WORDS in self._recorded:
            words = {*map(self._short_digest, filter(is_ordinary, self._credentials))}
            choices[_WORDS] = " ".join(sorted(words.union(self._recorded.get(_WORDS, "").split())))
        if len(self._in_replies) == 1:
            choices[_ANSWERED] = self._short_digest(*self._in_replies)
        return choices

    def may_stand_in(self, text: str) -> bool:
        """Whether a request may have this text where the recorded one hides a credential.

        Any key may. Ordinary words must be those that were hidden, or come from the environment. A take from before
        format 3 does not say which were hidden.
        """
        if _WORDS not in self._recorded or "<aes:" in text or not is_ordinary(text):
            return True
        is_supplied = any(value == text or value.endswith((f"/{text}", f" {text}")) for value in os.environ.values())
        return is_supplied or self._short_digest(text) in self._recorded[_WORDS].split()

    def saw_credentials(self, values: Iterable[str]) -> None:
        """Note what a request has where the recorded one hides a credential. The replies may hide the same."""
        for value in filter(self.may_stand_in, values):
            if self._secrets:
                self._secrets.add(value)
            if self._short_digest(value) == self._recorded.get(_ANSWERED) and dumps(value) == f'"{value}"':
                self._originals[CREDENTIAL] = value

    def learn(self, request: Request, reply: Reply) -> None:
        """Note the credentials that an exchange names as such, in its URL or in fields like `access_token`."""
        secrets = self._secrets
        if secrets and request.kind is Kind.ANSWER and reply.json:
            secrets.read_data(reply.json.get("tool_calls"))
        if secrets is None or request.kind not in (Kind.HTTP, Kind.TOOL):
            return
        if "?" in request.url:
            self.url(request.url)
        if not request.api:
            secrets.read_data(request.body)
            with contextlib.suppress(RecursionError):
                secrets.read_data(_readable_body(reply))
        elif isinstance(request.body, dict):
            secrets.read_data([request.body.get(name) for name in providers.CREDENTIAL_FIELDS])
            for result in self._new_tool_results(request):
                secrets.read_tool_result(as_text(result))
            model = request.body.get("model")
            if reply.status == 200 and isinstance(model, str):
                secrets.never(model)

    def _new_tool_results(self, request: Request) -> list[Any]:
        """Return the tools' results in a model request, but for those that earlier requests had."""
        lists = {key: items for key, items in request.body.items() if isinstance(items, list)}
        new = {key: [item for item in items if id(item) not in self._learned] for key, items in lists.items()}
        self._learned.update((id(item), item) for items in new.values() for item in items)
        prompt = providers.read_prompt(replace(request, body=request.body | new)) or providers.Prompt()
        return [message.content for message in prompt.messages if message.role == "tool"]

    def text(self, text: str, *, is_xml: bool = False) -> str:
        return self._across([text], is_xml=is_xml)[0]

    def url(self, url: str) -> str:
        without_login = _URL_LOGIN.sub("", url, count=1)
        return self.text(_QUERY_PAIR.sub(self._query_pair, without_login))

    def value(self, value: Any, memo: Memo | None = None) -> Any:
        """A redacted copy of a JSON value. A whole number that a pattern matches becomes text."""
        return map_strings(value, self._leaf, memo, also=(int,))

    def request(self, request: Request) -> Request:
        """A redacted copy. Each message is searched once, so neither body may be changed in place afterwards.

        Once a new credential is known, all is searched again.
        """
        url = self.url(request.url) if request.kind is Kind.HTTP else request.url
        memo = self._memos[self._secrets and len(self._secrets.spellings), *self._paths.items()]
        return replace(request, url=url, body=self.value(request.body, memo))

    def reply(self, reply: Reply, request: Request) -> Reply:
        """A redacted copy. A stream may split a secret, so a model's text is searched as its client joins it."""
        headers = {name: self.url(value) for name, value in reply.headers.items()}
        if joined := providers.rewrite_reply(request, reply, self._across, self.value):
            return replace(joined, headers=headers)
        is_xml = "xml" in reply.headers.get("content-type", "")
        lines = self.text("".join(reply.text), is_xml=is_xml).splitlines(keepends=True)
        content = self._bytes(base64.b64decode(reply.base64), is_xml)
        return replace(
            reply, headers=headers, json=self.value(reply.json), text=lines, base64=base64.b64encode(content).decode()
        )

    def exchange(self, exchange: Exchange) -> Exchange:
        of_replies = copy.copy(self)
        of_replies._credentials = self._in_replies
        if CREDENTIAL in quick_dumps(exchange.reply):  # It was reused, and hides a value that is no longer known.
            self._in_replies.add(CREDENTIAL)
        reply = of_replies.reply(exchange.reply, exchange.request)
        return replace(exchange, request=self.request(exchange.request), reply=reply)

    def exchanges(self, exchanges: Sequence[Exchange]) -> tuple[Exchange, ...]:
        """Redacted copies. A credential that any of them shows to be one is hidden in all."""
        if self._secrets:
            self._secrets.read_environment()
        for exchange in exchanges:
            self.learn(exchange.request, exchange.reply)
        known = self._secrets and len(self._secrets.spellings)
        hidden = tuple(map(self.exchange, exchanges))
        has_learned = known != (self._secrets and len(self._secrets.spellings))
        return tuple(map(self.exchange, exchanges)) if has_learned else hidden

    def restore(self, text: str) -> str:
        """Replace placeholders with today's paths, and with the redacted values that this trial has seen."""

        def original(match: re.Match[str]) -> str:
            placeholder = html.unescape(match[0])
            known = self._originals.get(placeholder, placeholder)
            return known if placeholder == match[0] else html.escape(known, quote=False)

        return PLACEHOLDER.sub(original, text)

    def restore_reply(self, reply: Reply) -> Reply:
        """Put today's paths and the known redacted values back into all of a recorded reply."""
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
        return {self._placeholder(value): other._placeholder(value) for value in list(self._digests)}

    def _placeholder(self, value: str) -> str:
        """The placeholder for a pattern's match. It has no digits, so no pattern for numbers matches in it."""
        if value not in self._digests:
            whole = digest(self._salt.removeprefix(LONG_DIGESTS) + value, 8).translate(_DIGITS_AS_LETTERS)
            starts = [whole[:length] for length in range(_DIGEST_LENGTH, len(whole) + 1)]
            alike = self._by_start[starts[0]]
            # In replay the values may come in another order. So the take says which digests were lengthened, and only
            # a value that still has another's gets a longer one.
            chosen = max([starts[0], *self._recorded_longer.intersection(starts)], key=len)
            if chosen in alike.values():
                chosen = next((each for each in starts if not any(other.startswith(each) for other in alike)), whole)
            alike[whole] = chosen
            if self._salt.startswith(LONG_DIGESTS):
                chosen = whole
            elif chosen != starts[0]:
                self._longer.add(chosen)
            self._digests[value] = chosen
        return f"<aes:redacted:{self._digests[value]}>"

    def _short_digest(self, value: str) -> str:
        return digest(self._salt + value, _DIGEST_LENGTH)

    def _leaf(self, value: Any) -> Any:
        if type(value) is int and any(pattern.fullmatch(str(value)) for pattern in self.patterns):
            value = str(value)
        return self.text(value) if isinstance(value, str) else value

    def _query_pair(self, pair: re.Match[str]) -> str:
        name = pair[1]
        value = unquote_plus(pair[2])
        if self._secrets and is_secret_query(name, value):
            self._secrets.sent(value)
            self._credentials.add(value)
            return f"{name}={CREDENTIAL}"
        hidden = self.text(value)
        return pair[0] if hidden == value else f"{name}={hidden}"

    def _bytes(self, content: bytes, is_xml: bool = False, depth: int = 0) -> bytes:
        """Redact a body that is not UTF-8, and what is packed in it. With nothing to hide, it stays byte for byte."""
        inner = functools.partial(self._bytes, depth=depth + 1)
        if depth < _MOST_NESTED:
            if held := unpacked(content):
                hidden = inner(held, is_xml)
                return content if hidden == held else _packed_like(content, hidden)
            if content.startswith(b"PK\x03\x04") and (archive := _rewrite_zip(content, inner)):
                return archive
            if content.startswith(b"%PDF"):
                content = _rewrite_pdf(content, inner)
        text, encoding = _decoded(content)
        hidden_text = self.text(text, is_xml=is_xml)
        return content if hidden_text == text else hidden_text.encode(encoding, "replace")

    def _in_base64(self, text: str) -> Iterator[_Span]:
        """Each piece of base64 that holds a credential, encoded again without it, so that it can still be decoded."""
        only_secrets = Redactor(self._secrets, [], "", {})
        for found in _BASE64.finditer(text):
            written = "".join(found[0].split()).rstrip("=")
            content = base64.urlsafe_b64decode(written[: -1 if len(written) % 4 == 1 else None] + "==")
            # Matching cannot see into base64, so replay's stand-in must come out as the real key did.
            hidden = only_secrets._bytes(content.replace(PLACEHOLDER_KEY.encode(), CREDENTIAL.encode()))
            if hidden != content:
                is_for_urls = "-" in written or "_" in written
                yield _Span(*found.span(), base64.b64encode(hidden, b"-_" if is_for_urls else None).decode())

    def _to_hide(self, text: str) -> Iterator[_Span]:
        """Each credential, path and match of a pattern, with its placeholder. They may overlap."""
        if self._secrets and len(text) >= SHORTEST_PASSWORD:
            runs = long_runs(text)
            places = self._secrets.search(text, runs)
            for start, end in places:
                self._credentials.add(text[start:end])
                yield _Span(start, end, CREDENTIAL)
            for span in self._in_base64(text) if runs else ():
                if not any(start < span.end and span.start < end for start, end in places):
                    yield span
        for placeholder, path in self._paths.items():
            if _ON_WINDOWS.match(path):
                yield from _windows_paths(path, text, placeholder)
            elif path in text:
                yield from _spans(rf"{re.escape(path)}(?![\w-])", text, placeholder)
        for pattern in self.patterns:
            for start, end, value in _matches(pattern, text):
                placeholder = self._placeholder(value)
                if dumps(value) == f'"{value}"':  # Other values could not be put back into serialised JSON.
                    self._originals[placeholder] = value
                yield _Span(start, end, placeholder)

    def _across(self, pieces: list[str], *, is_xml: bool = False) -> list[str]:
        """Redact the joined text. A placeholder goes into the piece where its text began."""
        whole = "".join(pieces)
        spans = [span._replace(text=html.escape(span.text)) if is_xml else span for span in self._to_hide(whole)]
        if not spans and "&lt;aes:" not in whole:
            return pieces
        for match in PLACEHOLDER.finditer(whole):  # One that came from an XML body is spelled as usual elsewhere.
            spans.append(_Span(*match.span(), match[0] if is_xml else html.unescape(match[0])))
        remaining = deque(sorted(spans, key=lambda span: (span.start, -span.end)))
        hidden = []
        position = 0
        for piece_end in itertools.accumulate(map(len, pieces)):
            parts = []
            while remaining and max(remaining[0].start, position) < piece_end:
                span = remaining.popleft()
                if span.end > position:  # It does not lie within the last.
                    parts += [whole[position : span.start], span.text]
                    position = span.end
            hidden.append("".join(parts) + whole[position:piece_end])
            position = max(position, piece_end)
        return hidden


def _spans(pattern: Regex | str, text: str, placeholder: str = "") -> list[_Span]:
    """The matches that are not empty, each with the placeholder or else with its own text."""
    return [_Span(*match.span(), placeholder or match[0]) for match in re.finditer(pattern, text) if match[0]]


def _windows_paths(path: str, text: str, placeholder: str) -> Iterator[_Span]:
    """A folder of Windows in any spelling. The separators below it become `/`, so that Linux can replay the call."""
    drive, *folders = map(re.escape, path.split("/"))
    root = drive + r"(/|\\+)" + r"(?:\2)".join(folders)
    for found in re.finditer(rf"(?i)({root})(?![\w-])(?:\2[\w.-]+)*", text):
        yield _Span(*found.span(1), placeholder)
        for separator in re.compile(re.escape(found[2])).finditer(text, found.end(1), found.end()):
            yield _Span(*separator.span(), "/")


def _matches(pattern: Regex, text: str) -> list[_Span]:
    """Where a pattern matches, also through the escapes of a URL, and of JSON in a string, such as a tool's result."""
    found = _spans(pattern, text)
    if "\\" in text and text.lstrip().startswith(("{", "[")):
        inside = _inside_escapes(text, _JSON_ESCAPE)
        found = [span for span in found if span.start not in inside]
        found[:0] = _unescaped_matches(pattern, text, _JSON_ESCAPE, lambda escape: json.loads(f'"{escape}"'))
    if _URL_ESCAPE.search(text):
        found += _unescaped_matches(pattern, text, _URL_ESCAPE, unquote)
    if "+" in text and _SPACE_IN_A_QUERY.search(text):
        found += _unescaped_matches(pattern, text, _FORM_ESCAPE, unquote_plus)
    return found


def _unescaped_matches(pattern: Regex, text: str, escapes: Regex, decode: Callable[[str], str]) -> list[_Span]:
    """The matches once each escape is read as one character, at their places in the text as it is written."""
    unescaped = escapes.sub(lambda escape: decode(escape[0])[0], text)
    found = _spans(pattern, unescaped)
    if not found:
        return []
    inside = _inside_escapes(text, escapes)
    places = [place for place in range(len(text) + 1) if place not in inside]
    return [_Span(places[start], places[end], value) for start, end, value in found]


def _inside_escapes(text: str, escapes: Regex) -> set[int]:
    return {place for escape in escapes.finditer(text) for place in range(escape.start() + 1, escape.end())}


@functools.lru_cache(maxsize=4096)
def _may_hold_base64(run: str) -> bool:
    """Whether a long run of a key's characters has base64 in it that begins with printable text."""
    starts = (base64.urlsafe_b64decode(found[0]) for found in re.finditer(_BASE64_TEXT, run, re.ASCII))
    return any(re.fullmatch(rb"(?!%PDF)[\s -~]+", start) for start in starts)


def _rewrite_zip(content: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """A zip file, such as a .docx, with its members changed. Empty if it is damaged, locked or past the limit."""
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) <= _MOST_UNPACKED:
            members = {member: archive.read(member) for member in archive.infolist()}
            changed = {member: change(held) for member, held in members.items()}
            if changed == members:
                return content
            with zipfile.ZipFile(file := io.BytesIO(), "w") as rewritten:
                for member, held in changed.items():
                    rewritten.writestr(member, held)
            return file.getvalue()
    return b""


def _rewrite_pdf(content: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """A PDF with its compressed streams changed. Each is padded to its old length, so that offsets still hold."""
    room = _MOST_UNPACKED

    def rewritten(stream: re.Match[bytes]) -> bytes:
        nonlocal room
        with contextlib.suppress(zlib.error):
            held = zlib.decompressobj().decompress(stream[0], max(room, 1))
            room -= len(held)
            if (changed := change(held)) != held:
                return zlib.compress(changed, 9).ljust(len(stream[0]), b"\n")
        return stream[0]

    return _PDF_STREAM.sub(rewritten, content)


def _readable_body(reply: Reply) -> Any:
    """A reply's body as JSON data or as text, however it is stored."""
    if reply.base64:
        content = base64.b64decode(reply.base64)
        return _decoded(unpacked(content) or content)[0].removeprefix("\ufeff")
    if reply.streamed:
        return [data_of(event) for event in reply.text]
    return "".join(reply.text) if reply.text else reply.json


def unpacked(content: bytes) -> bytes:
    """What a gzip, bzip2 or xz file holds, as far as it can be read and up to a limit. Empty for anything else."""
    held = bytearray()
    if library := _COMPRESSIONS.get(content[:2]):
        with contextlib.suppress(Exception), importlib.import_module(library).open(io.BytesIO(content)) as file:
            while len(held) < _MOST_UNPACKED and (piece := file.read1(2**20)):
                held += piece
    return bytes(held)


def _packed_like(original: bytes, content: bytes) -> bytes:
    library = importlib.import_module(_COMPRESSIONS[original[:2]])
    return gzip.compress(content, mtime=0) if library is gzip else bytes(library.compress(content))


def _decoded(content: bytes) -> tuple[str, str]:
    """Text to search, and the encoding that gives the bytes back. Latin-1 takes any bytes."""
    encoding = _UTF16_MARKS.get(content[:2], "utf-8")
    try:
        return content.decode(encoding), encoding
    except UnicodeDecodeError:
        return content.decode("latin-1"), "latin-1"


# Results. Only texts and users' data change: never a name, a digest or a figure of aes's own.

S = TypeVar("S", bound=Struct)

_TEXT_FIELDS: dict[type, tuple[str, ...]] = {
    RunInfo: ("warnings", "settings"),
    CaseResult: ("reason",),
    Trial: ("reason", "traceback", "warnings", "verdicts", "safety_events", "drift", "would_fail"),
    Finding: ("reason",),
    SafetyEvent: ("evidence",),
    Drift: ("cause", "lines", "uncut", "removed"),
}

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
    return quick_dumps([getattr(trial, name) for name in _TEXT_FIELDS[Trial]])


def hide_texts(result: S, redactor: Redactor) -> S:
    """A redacted copy of one of the types in `_TEXT_FIELDS`. A case's trials and a trial's transcript are left."""

    def hidden(value: Any) -> Any:
        match value:
            case str():
                return redactor.text(value)
            case tuple() | list():
                return tuple(map(hidden, value))
            case dict():
                return {name: hidden(item) if isinstance(item, str) else item for name, item in value.items()}
        return hide_texts(value, redactor)

    changes = {name: hidden(getattr(result, name)) for name in _TEXT_FIELDS[type(result)]}
    if isinstance(result, Finding | SafetyEvent):
        changes["items"] = hide_items(result.items, redactor)
    if isinstance(result, SafetyEvent) and result.check:
        (changes["type"],) = hide_items([result.type], redactor)
    return replace(result, **changes)


def hide_items(items: Iterable[str], redactor: Redactor) -> tuple[str, ...]:
    """Failed items, redacted as judging would word them today, so that a baseline goes on excusing them."""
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
    """The redacted JSON of a transcript. It is the very same text where there is nothing to hide."""

    def hidden(value: Any) -> Any:
        match value:
            case str():
                return redactor.text(value)
            case list():
                return list(map(hidden, value))
            case dict():
                return {key: redactor.value(value[key]) if key in _USERS_DATA else hidden(value[key]) for key in value}
        return value

    if not redactor.may_change(transcript_json):
        return transcript_json
    transcript = json.loads(transcript_json)
    redacted = hidden(transcript)
    return transcript_json if redacted == transcript else dumps(redacted)
