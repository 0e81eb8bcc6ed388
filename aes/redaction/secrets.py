"""Which values are credentials."""

import base64
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from aes.data.text import dumps

PLACEHOLDER_KEY = "aes-replay-needs-no-key"
"""Stands in for a credential during replay, since clients refuse to start without one."""
PROVIDER_KEYS = (
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY", "GEMINI_API_KEY"),
    *("GROQ_API_KEY", "MISTRAL_API_KEY", "OPENROUTER_API_KEY"),
)

SECRET_NAME = re.compile(
    r"(?i)(^|[-_])(api_?)?(key|token|secret|password|passwd|pass|pwd|pat|credentials?|auth|authorization"
    r"|cookie|signature)s?([-_]|$)|PGPASSWORD"
)
_ABOUT_A_SECRET = re.compile(
    r"(?i)[-_](file|path|dir|url|uri|endpoint|name|type|model|header|limit|sock|region|host|user|username"
    r"|mode|method|provider|env)$|^(OLD)?PWD$|idempotency|ratelimit|public"
    r"|(prompt|template|cache|partition|sort)[-_]key$"
)
SURE_FIELD = re.compile(
    r"(?i)(x-)?api[-_]?key|(access|refresh|id|auth|authorization|session|x-amz-security)[-_]?token"
    r"|client[-_]?(secret|assertion)|password|(secret([-_]?access)?|private)[-_]?key"
    r"|subscription-key|x-(amz|goog)-(signature|credential)"
)
"""Fields and query keys that hold a credential whatever their value looks like."""
LIKELY_QUERY_KEY = re.compile(r"(?i)key|token|secret|auth|sig|signature|app_?(id|key)")
_LIKELY_FIELD = re.compile(r"(?i)token|secret|auth|bearer|(api|bearer|bot|webhook|signing|app)[-_]?(token|secret)")
_OPAQUE = re.compile(r"(?=.*\d)[\w.~+/=:-]{16,}", re.ASCII)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_WEBHOOK_TOKEN = re.compile(r"https?://[^?#]+/(?=[^/?#]*\d)([^/?#]+)/?(?:[?#].*)?")
"""Whoever has a webhook's URL can post to it. Its last part is the random one."""
_COMMON = re.compile(r"(?i)[a-z]{1,11}|[\d.,]{1,11}|(test|dummy|fake|api|no|not)[-_](key|token|needed|required)")


def looks_secret(value: str) -> bool:
    """False for what is too short or common to hide: hiding it would hide ordinary text."""
    return len(value) >= 8 and not _COMMON.fullmatch(value) and "<aes:" not in value and value != PLACEHOLDER_KEY


def is_secret_field(name: str, value: str) -> bool:
    """A name like `token` is also an ordinary word, so its value must look the part."""
    return bool(SURE_FIELD.fullmatch(name) or (_LIKELY_FIELD.fullmatch(name) and _OPAQUE.fullmatch(value)))


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def _spellings(value: str) -> set[str]:
    """Also in JSON within JSON, as a tool's arguments are in a transcript."""
    found = {value, repr(value)[1:-1], quote(value, safe=""), quote_plus(value), value.replace("/", "\\/")}
    for _ in range(2):
        found |= {json.dumps(text, ensure_ascii=escaped)[1:-1] for text in found for escaped in (True, False)}
    return found


class Secrets:
    """The credentials that this process has seen, in the environment or on the wire."""

    def __init__(self) -> None:
        self.spellings: tuple[str, ...] = ()
        self.traces: tuple[str, ...] = ()
        """The spellings, and each as it looks once the text that holds it is serialised."""
        self.variables: set[str] = set()
        """The environment variables whose values were sent. Replay gives them placeholders."""
        self._values: set[str] = set()
        self._headers: set[tuple[str, str]] = set()
        self._environment: dict[str, str] = {}
        self._raw: object = None

    def add(self, value: str) -> None:
        if value in self._values or not looks_secret(value):
            return
        self._values.add(value)
        self.spellings = tuple({*self.spellings, *(spellings := _spellings(value))})
        self.traces = tuple({*self.traces, *spellings, *(dumps(text)[1:-1] for text in spellings)})

    def never(self, value: str) -> None:
        """Keep a value in view whichever variable holds it. Hidden, a model's name would match any other."""
        self._values.add(value)
        if value in self.spellings:
            self.spellings = tuple(set(self.spellings) - _spellings(value))

    def read_environment(self) -> None:
        """Cheap to call often, which finds what an agent loads from a `.env` file while it runs."""
        # The public mapping decodes every variable, which takes ninety times as long, and this runs for each trial.
        raw = getattr(os.environ, "_data", os.environ)
        if raw == self._raw:
            return
        self._raw = dict(raw)
        for name, value in list(os.environ.items()):
            if is_secret_name(name) and not (os.path.isabs(value) and os.path.exists(value)):
                self.add(value.strip())
                self._environment[name] = value.strip()
            self.read_urls(value)
            if "WEBHOOK" in name.upper() and (hook := _WEBHOOK_TOKEN.fullmatch(value.strip())):
                self.add(hook[1])

    def read_urls(self, text: str) -> None:
        for password in _URL_PASSWORD.findall(text):
            self.add(password)

    def sent(self, value: str) -> None:
        self.add(value)
        self.read_environment()
        self.variables.update(name for name, held in self._environment.items() if held and held == value)

    def read_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            if not is_secret_name(name) or (name, value) in self._headers:
                continue
            self._headers.add((name, value))
            if name.lower().endswith("cookie"):
                pairs = value.split(";")
                for pair in pairs[:1] if name.lower() == "set-cookie" else pairs:
                    self.add(pair.partition("=")[2].strip(' "'))
                continue
            scheme, _, token = value.strip().partition(" ")
            self.sent(token or scheme)
            if scheme.lower() == "basic":
                with contextlib.suppress(ValueError):
                    user, _, password = base64.b64decode(token).decode().partition(":")
                    self.sent(password or user)
