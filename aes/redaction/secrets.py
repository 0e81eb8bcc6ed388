"""Finding credentials in the environment, headers and data, by their names and their form."""

import base64
import contextlib
import functools
import html
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from aes.core.text import JsonObject, Variables, dumps
from aes.core.values import plain
from aes.providers.environment import PLACEHOLDER_KEY
from aes.redaction.shapes import TextIndex, is_ordinary, is_words, issued_keys, passwords

_SECRET_NAME = re.compile(
    r"(?i)(^|[-_])(key|pass|pwd|pat|credentials?|auth|authorization|cookie|signature)s?\d*([-_]|$)"
    r"|((api|access|secret|private|account|license)_?key|token|secret|password|passwd|passphrase)s?\d*([-_]|$)"
)
"""The short words must stand alone, as they also end ordinary ones. The long ones may be joined on: SERPAPIKEY."""
_SURE_NAME = re.compile(
    r"(?i)api|access|secret|private|account|licen[sc]e|sign|crypt|master|auth|token|pass|pwd|(^|_)pat|credential|cookie"
)
"""Without one of these, a variable such as SONAR_PROJECT_KEY may well hold a name."""
_LIKELY_NAME = re.compile(r"(?i)(key|pass|pwd)\d*$")
"""Such as OPENAIKEY, but also HOTKEY, so the value must look like a key too."""
_ABOUT_A_SECRET = re.compile(
    r"(?i)[-_](file|path|dir|url|uri|endpoint|name|type|model|header|limit|sock|region|host|user|username"
    r"|mode|method|provider|env)$|^(OLD)?PWD$|idempotency|ratelimit|public"
    r"|(prompt|template|cache|partition|sort)[-_]?key$"
)
SURE_FIELD = re.compile(
    r"(?i)(x-)?api[-_]?key|(access|refresh|id|auth|authorization|session|subject|actor|x-amz-security)[-_]?token"
    r"|client[-_]?(secret|assertion)|pass(word|wd|phrase)|(secret([-_]?access)?|private)[-_]?key"
    r"|account[-_]?key|shared[-_]?access[-_]?(key|signature)"
    r"|subscription-key|x-(amz|goog)-(signature|credential)"
)
"""Fields and query keys that hold a credential whatever their value looks like."""
LIKELY_QUERY_KEY = re.compile(r"(?i)key|token|secret|auth|sig|signature|app_?(id|key)")
_LIKELY_FIELD = re.compile(
    r"(?i)token|auth|bearer|assertion|(proxy-)?authorization"
    r"|[\w-]*(secret|(api|secret|private|license|signing|secret[-_]?access)[-_]?key"
    r"|(api|bearer|bot|webhook|signing|app|access|refresh|auth)[-_]?token)"
)
"""Not any name that ends in `token` or `key`: a page's token and a row's key must still be matched."""
_PASSWORD_FIELD = re.compile(r"(?i)[\w-]*(password|passwd|passphrase)")
_SCHEME = re.compile(r"(?i)^(bearer|basic|token) +")
_OPAQUE = re.compile(r"(?=.*\d)[\w.~+/=:-]{16,}", re.ASCII)
_TYPED_FIELDS = (("mcp", "authorization"), ("api_key", "key"))
"""An object's `type`, and the field that then holds a credential."""
_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")
_URL_LOGIN = re.compile(r"://([^/\s:@]*)(?::([^/\s@]+))?@")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([A-Za-z][\w-]*+) ?= ?("[^"]*"|'[^']*'|\{[^{}]*\}|[^\s;&,"'<>]+)""")
"""A part of a connection string, a query or a form, or an XML attribute."""
_END_OF_A_LABEL = r"(?:pass\w{0,6}|secret|key|token|auth\w{0,9})"
_MAY_LABEL_A_SECRET = re.compile(rf"""(?i){_END_OF_A_LABEL}["']?:""")
_LABELLED = re.compile(
    rf"""(?i)(?<![\w-])([\w-]{{0,60}}?{_END_OF_A_LABEL})["']?: ?"""
    r"""("[^"\n]*"|'[^'\n]*'|(?:(?:bearer|basic|token) )?[^\s;&,"'<>]+)"""
)
"""An entry of YAML, GraphQL, a printed dictionary or a list of headers."""
_BESIDE_A_LABEL = re.compile(
    r"""(?<![\w-])(?=([\w-]++)(?<=[YyNnTtDdEeGgHhLl])\\*["']? ?[=:] ?(?:\{\\*"value\\*": ?)?\\*(["']?)"""
    r"""(?:(?i:bearer|basic|token) )?([\w.~+/%-]{8,}+=*))""",
    re.ASCII,
)
"""A name and a value that could be a key, in any text, serialised or not. The matches may overlap."""
_DOTENV_LINE = re.compile(r"""(?m)^[ \t]*(?:export +)?(\w+)[ \t]*=[ \t]*("[^"]*"|'[^']*'|(?:(?! #).)*)""")
SHORTEST = 8
"""To hide a shorter value everywhere would hide ordinary text too."""
SHORTEST_PASSWORD = 6
"""For one that is not made of words and numbers, and so is no ordinary text."""
_LONGEST_LABEL = 48
_LONGEST_KEY = 8192
"""A longer run of a key's characters is an image or the like."""
_BETWEEN_PARTS = re.compile(r"""[\s,;"'\[\]]+|\\n""")
_UP_TO_A_SEMICOLON = re.compile(r"(?:^|;) ?([A-Za-z][\w -]*+)=([^;]+)")
_XML_ELEMENT = re.compile(r"<(?:[\w.-]++:)?([\w.-]++)(?:\s[^<>]*+)?>\s*+(?:<!\[CDATA\[([^\[\]]*+)\]\]>|([^<]++)</)")
_LITERAL = re.compile(r"(?=.*\d)[^\s()\[\]]+")
"""Tools return source code too, in which `password=settings.password` holds no secret."""
_PASSPHRASE = re.compile(r"(?![A-Z]\S* )[\w .-]{16,}")
"""Several words. One may be a status, and a sentence a message about a password."""
_QUOTED_FIELD = re.compile(r"""["']([\w-]++)["']: ?["']([^"'\\]++)["']""")
_WEBHOOK_TOKEN = re.compile(r"https?://[^?#]+/(?=[^/?#]*\d)([^/?#]+)/?(?:[?#].*)?")
"""Whoever has a webhook's URL can post to it. Its last part is the random one."""
_DEFAULT_PASSWORDS = " postgresql rabbitmq minioadmin database localhost"
_COMMON = re.compile(r"(?i)[a-z]{1,11}|[\d.,]{1,11}|(test|dummy|fake|api|no|not)[-_](key|token|needed|required)")


def looks_secret(value: str) -> bool:
    """Whether a value can be hidden. To hide a short or common one would hide ordinary text too."""
    return len(value) >= SHORTEST and not _COMMON.fullmatch(value) and "<aes:" not in value and value != PLACEHOLDER_KEY


def is_opaque(value: str) -> bool:
    """Whether a value looks like a key, whatever it is called."""
    return bool(_OPAQUE.fullmatch(value))


def is_secret_field(name: str, value: str) -> bool:
    """Whether a field holds a credential. Under an ordinary word such as `token`, the value must look like a key."""
    if SURE_FIELD.fullmatch(name):
        return True
    if _PASSWORD_FIELD.fullmatch(name):
        return bool(_LITERAL.fullmatch(value) or _PASSPHRASE.fullmatch(value))
    return bool(_LIKELY_FIELD.fullmatch(name) and (is_opaque(value) or _is_random(value)))


def _is_random(value: str) -> bool:
    is_a_long_word = re.fullmatch("[A-Z]?[a-z]+", value) and 3 * len(re.findall("[aeiouy]", value)) >= len(value)
    return bool(re.fullmatch(r"[\w.~+/=-]{8,}", value, re.ASCII)) and not (is_words(value) or is_a_long_word)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable or header of this name holds a credential, and not a fact about one, such as its file."""
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def _is_secret_setting(name: str, value: str) -> bool:
    """Whether a variable of the environment holds a credential."""
    if (os.path.isabs(value) and os.path.exists(value)) or (not _SURE_NAME.search(name) and is_ordinary(value)):
        return False
    is_likely = _LIKELY_NAME.search(name) and is_opaque(value) and not _ABOUT_A_SECRET.search(name)
    has_a_scheme = _SCHEME.match(value) and is_opaque(_SCHEME.sub("", value))
    return is_secret_name(name) or bool(is_likely or has_a_scheme) or value in issued_keys(value)


def is_secret_query(name: str, value: str) -> bool:
    """Whether a field of a URL's query holds a credential. A row's `key` may be a name."""
    if LIKELY_QUERY_KEY.fullmatch(name):
        return looks_secret(value) and not (name.lower() == "key" and is_ordinary(value))
    return is_secret_field(name, value) or bool(_LIKELY_FIELD.fullmatch(name) and looks_secret(value))


@functools.lru_cache(maxsize=4096)
def _secrets_in(excerpt: str) -> tuple[str, ...]:
    """The credentials in a long run and the text just before it, by their shape or by their label.

    This reads prompts and answers too, so it asks more of a value than `Secrets.read_data` does.
    """
    excerpt = excerpt.replace("\\n", "\n")
    found = list(issued_keys(excerpt))
    for pair in _BESIDE_A_LABEL.finditer(excerpt):
        name, quote_mark, value = pair.groups()
        is_written_out = bool(quote_mark or name.isupper()) or not is_words(value)
        if excerpt.endswith(("?", "&", "#", "&amp;"), 0, pair.start()):
            is_secret = is_secret_query(name, value) and (is_opaque(unquote(value)) or is_secret_field(name, value))
        elif name.isupper():
            is_secret = is_opaque(value) and _is_secret_setting(name, value)
        else:  # A bare `token` may be a coin's address, or a page's.
            is_secret = is_written_out and is_opaque(value) and name != "token" and is_secret_field(name, value)
        if is_secret:
            found += [value, unquote(value)]
    return tuple(found)


def _parts(value: str) -> list[str]:
    """Return the parts of a secret that may be used alone: a list's item, a token after its scheme, a key's line."""
    if value.startswith("{"):  # Its fields say which of them are secret.
        return []
    return [_unquoted(value), *filter(is_opaque, _BETWEEN_PARTS.split(value))]


def _spellings(value: str) -> set[str]:
    """Each way to write a value, also in JSON within JSON, as a tool's arguments are in a transcript."""
    found = {value, repr(value)[1:-1], quote(value, safe=""), quote_plus(value), value.replace("/", "\\/")}
    found |= {html.escape(value), html.escape(value, quote=False)}
    for _ in range(2):
        found |= {json.dumps(text, ensure_ascii=escaped)[1:-1] for text in found for escaped in (True, False)}
    return found


def dotenv(root: Path) -> dict[str, str]:
    """The variables in a project's `.env` and `.env.local`. An agent may read those without setting any."""
    lines = []
    for path in filter(Path.is_file, (root / ".env", root / ".env.local")):
        with contextlib.suppress(OSError):
            lines += _DOTENV_LINE.findall(path.read_text("utf-8-sig", "replace"))
    return {name: _unquoted(value.strip()) for name, value in lines}


def _places(part: str, text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each occurrence. Compiling a regex for each credential would take far longer."""
    end = 0
    while (start := text.find(part, end)) >= 0:
        end = start + len(part)
        yield start, end


def _unquoted(value: str) -> str:
    is_quoted = value[:1] + value[-1:] in ('""', "''", "{}")
    return value[1:-1] if is_quoted else value


class Secrets:
    """The credentials that this process has seen, in the environment or on the wire.

    Each `read_…` method notes those that it finds. A value that is too short or common to hide is never noted.
    Any thread may call one, and what it found is known when it returns.
    """

    def __init__(self) -> None:
        self.spellings: dict[str, str] = {}
        """Each way that a program may write a credential, with that credential."""
        self.variables: set[str] = set()
        """The environment variables whose values were sent. Replay gives them placeholders."""
        self._values: set[str] = set()
        self._index = TextIndex()
        self._headers: set[tuple[str, str]] = set()
        self._secret_variables: dict[str, str] = {}
        self._environment_as_read: object = None
        self._lock = threading.Lock()

    def add(self, *values: str) -> None:
        for value in filter(looks_secret, set(values) - self._values):
            self._add(value)

    def _add_password(self, value: str, around: str) -> None:
        """Add even a short value or one word, unless that is also in the text around it, as a user's name may be."""
        is_own_word = len(value) >= SHORTEST and is_ordinary(value) and value not in around + _DEFAULT_PASSWORDS
        is_odd = SHORTEST_PASSWORD <= len(value) < SHORTEST and not is_words(value)
        if value not in self._values and (looks_secret(value) or is_own_word or is_odd):
            self._add(value)

    def _add(self, value: str) -> None:
        spellings = _spellings(value)
        spellings |= {dumps(text)[1:-1] for text in spellings}  # For a text that is searched once it is serialised.
        with self._lock:
            if value not in self._values:
                for spelling in spellings.difference(self.spellings):
                    self.spellings[spelling] = value
                    self._index.add(spelling)
                self._values.add(value)

    def search(self, text: str, runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Note the credentials that a text shows to be such, and return the start and end of each known one in it.

        `runs` are the text's `long_runs`.
        """
        for start, end in runs:
            if end - start <= _LONGEST_KEY and (found := _secrets_in(text[max(start - _LONGEST_LABEL, 0) : end])):
                self.add(*found)
        places = []
        for place in passwords(text):
            places.append(place.span(1))
            around = text[max(place.start() - _LONGEST_LABEL, 0) : place.start(1)].lower()
            self.add(unquote(place[1]))
            self._add_password(place[1], around)
        for spelling in self._index.found_in(text, runs):
            if value := self.spellings.get(spelling):
                self.sent(value)
                places += _places(spelling, text)
        return places

    def sent(self, value: str) -> None:
        """Add a credential that the agent has used, so that replay stands in for the variable that holds it."""
        self.add(value)
        self.read_environment()
        self.variables.update(name for name, held in list(self._secret_variables.items()) if held and held == value)

    def never(self, value: str) -> None:
        """Never hide this value, whichever variable has it. If hidden, a model's name would match any other."""
        with self._lock:
            self._values.add(value)
            if value in self.spellings:
                self.spellings = {spelling: held for spelling, held in self.spellings.items() if held != value}

    def read_environment(self) -> None:
        """Read the environment. It is cheap to call often, and so finds what an agent loads from a `.env` file."""
        # The public mapping decodes every variable, which takes ninety times as long, and this runs for each trial.
        undecoded = getattr(os.environ, "_data", os.environ)
        if undecoded == self._environment_as_read:
            return
        as_read = dict(undecoded)
        for name, value in list(os.environ.items()):
            self._read_variable(name, value.strip())
        self._environment_as_read = as_read  # Only now may another thread skip the reading.

    def read_variables(self, environment: Variables) -> None:
        """Note the credentials in those of a child process's variables that differ from aes's own."""
        for name, value in environment.items():
            if os.environ.get(name) != value:
                self._read_variable(name, value.strip())

    def _read_variable(self, name: str, value: str) -> None:
        if _is_secret_setting(name, value):
            self.add(value, *_parts(value))
            self._secret_variables[name] = value
            if _PASSWORD_FIELD.fullmatch(name):
                self._add_password(value, f"{name.lower()} disabled required optional")
        self.read_data(value)
        for part, held in [*_ASSIGNMENT.findall(value), *_UP_TO_A_SEMICOLON.findall(value)]:
            held = _unquoted(held)
            decoded = unquote(held)
            is_likely = LIKELY_QUERY_KEY.fullmatch(part) or _LIKELY_NAME.search(part)
            if name.upper().endswith("HEADERS") and (is_secret_name(part) or is_opaque(decoded)):
                self.add(_SCHEME.sub("", decoded))
            if is_secret_field(part, held) or part.lower() == "pwd" or (is_likely and is_opaque(decoded)):
                self.add(held, decoded)
        if "WEBHOOK" in name.upper() and (webhook := _WEBHOOK_TOKEN.fullmatch(value)):
            self.add(webhook[1])

    def read_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            if is_secret_name(name) and (name, value) not in self._headers:
                self._read_header(name.lower(), value)
                self._headers.add((name, value))

    def _read_header(self, name: str, value: str) -> None:
        if name.endswith("cookie"):
            pairs = value.split(";")[: 1 if name == "set-cookie" else None]  # There the rest are its attributes.
            self.add(*(pair.partition("=")[2].strip(' "') for pair in pairs))
            return
        scheme, _, token = value.strip().partition(" ")
        self.sent(token or scheme)
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(token).decode().partition(":")
                self.sent(password or user)

    def read_data(self, data: Any) -> None:
        """Note what a JSON value names as a credential, in its fields or in the JSON, XML or pairs of its texts."""
        match data:
            case list():
                for item in data:
                    self.read_data(item)
            case dict():
                for name, item in data.items():
                    self._read_field(data, name, item)
                    self.read_data(item)
            case str():
                self._read_text(data)

    def read_tool_result(self, text: str) -> None:
        """Note what a result that a model is sent surely names as a credential. A `token` there may be a coin."""
        for name, value in _QUOTED_FIELD.findall(text):
            if (SURE_FIELD.fullmatch(name) or _PASSWORD_FIELD.fullmatch(name)) and is_secret_field(name, value):
                self.add(value)

    def _read_field(self, holder: JsonObject, name: str, value: Any) -> None:
        match name, value:
            case _, str():
                value = _SCHEME.sub("", value)
                is_typed = (holder.get("type"), name) in _TYPED_FIELDS
                if name in ("value", "content") and isinstance(holder.get("name"), str):  # A form's part, or a setting.
                    name = holder["name"]
                if is_typed or is_secret_field(name.lstrip("_"), value) or _JWT.fullmatch(value):
                    self.sent(value)
            case "headers", dict():
                self.read_headers(pair for pair in value.items() if isinstance(pair[1], str))
            case _, {"value": str(held)}:
                self._read_field(holder, name, held)
            case "auth", _:
                match plain(value):
                    case [*_, str(password)]:
                        self.sent(password)

    def _read_text(self, text: str) -> None:
        for user, password in _URL_LOGIN.findall(text):
            if password or is_opaque(user):  # A token may stand alone, in the user's place.
                self.add(password or user, unquote(password or user))
        if text.lstrip()[:1] in ("{", "["):
            with contextlib.suppress(ValueError, RecursionError):
                self.read_data(json.loads(text))
                return
        pairs = _ASSIGNMENT.findall(text) if "=" in text else []
        if ":" in text and _MAY_LABEL_A_SECRET.search(text):
            pairs += _LABELLED.findall(text)
        for name, value in pairs:
            value = _SCHEME.sub("", _unquoted(value))
            signs_a_url = name == "sig" and is_opaque(unquote(value))
            if signs_a_url or (is_secret_field(name, value) and _LITERAL.fullmatch(value)):
                self.add(value, unquote(value))
        if "</" in text:
            for name, verbatim, escaped in _XML_ELEMENT.findall(text):
                value = verbatim or escaped.strip()
                if is_secret_field(name, value):
                    self.add(value, html.unescape(value))
