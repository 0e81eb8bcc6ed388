"""Matching what a call carries beside its body: headers, the address, an MCP server's variables and the timeout.

What the project's code wrote counts, and what the machine or an SDK supplied does not. A take never holds such a
value. It holds a mark for each, which says what a replay must send:

| Mark | A replay must send |
|---|---|
| Four hex digits | The value with this digest, or one from a variable |
| `$NAME`, once for each variable that held the value | That variable's value. If it is unset, anything or nothing. |
| Both, for a base URL that the code and a variable hold | As either says |
| `credential` | Any value |
| `*` | Anything, or nothing |
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Exchange, Kind, Request
from aes.core.imports import IMPORTED
from aes.core.text import Variables, digest
from aes.recording.match import spells_the_time
from aes.redaction.secrets import Secrets, is_opaque, is_secret_name
from aes.settings import Settings

ADDRESS = "base URL"
"""The name of a model's base URL among the marks."""
HOST = "host"
"""The name of another service's host and port. They are in its URL too, so only a variable needs a mark."""
TIMEOUT = "the timeout"
VARIABLE = "env "
"""Begins the name of an MCP server's variable."""
_ANY = "*"
_CREDENTIAL = "credential"
_DIGITS = 4
"""So few that a digest cannot single out one guess of a million."""

_NEVER_COUNTS = re.compile(
    r"host|connection|keep-alive|te|expect|cookie|proxy-.*|(transfer|accept)-encoding|.*user-agent"
    r"|content-(length|type|encoding|md5|digest)|baggage|(x-)?b3(-.*)?|x-datadog-.*|.*(trace|span)(parent|state|-.*)?"
    r"|.*((request|correlation)[-_]?id|idempotency|signature|nonce|timestamp).*|(.*-)?date"
    r"|x-stainless-.*|x-server-timeout|x-goog-api-client|amz-sdk-.*|x-amz-(security-token|content-sha256|.*checksum.*)"
)
"""Headers of the transport, of tracing and of signing, whoever sets them."""
_SDKS_URLS = {service.base_url.removeprefix("https://").removesuffix("/v1") + "/v1" for service in providers.SERVICES}
_SDKS_DIGESTS = {digest(url, _DIGITS) for url in _SDKS_URLS}
_SDKS_VARIABLES = {name for service in providers.SERVICES for name in service.base_url_variables}
_ADDED_BY_SDKS = re.compile(r"(/openai|/v\d\w*)*/?$")
_USUAL_ACCEPT = ("*/*", "application/json", "text/event-stream")
_TOO_COMMON = re.compile(r"(?i)\W*|\d{1,3}|v?\d+(\.\d+)+|true|false|yes|no|on|off|none|null")
"""To find such a value in a variable or a file says nothing of where it came from."""
_MADE_FOR_THE_RUN = re.compile(r"(?i)[0-9a-f]{12}|^(/|[a-z]:\\)|^(localhost|127\.[\d.]+|\[::1\]):\d")
"""An id, a path or a local port."""
_URL = re.compile(r"\w+://(?:[^/@]*@)?([^/?#]+)")
_SOURCE_FILE = re.compile(r".*(?<!lock)\.(py|[cm]?[jt]sx?|go|rs|rb|java|kt|cs|php|sh|ya?ml|json|toml|ini|cfg)")
_TEST_FILE = re.compile(r"(/(tests?/|test_|conftest)|\.(test|spec)\.)[^/]*$")
_LARGEST_FILE = 2**19
_NOT_SOURCE = ("node_modules", "site-packages", "dist-packages", "__pycache__")


Varied = dict[int, set[str]]
"""The names under which a second run sent something else, by the position of the call in its take."""


class Sent(Struct, frozen=True):
    """What a call carries beside its body. Nothing in it is redacted, and it is never stored."""

    values: Mapping[str, str]
    timeout: float | None = None
    """The seconds for which the client waits for the server's next bytes."""


def sent_with(request: Request, headers: Mapping[str, str], timeout: float | None = None) -> Sent:
    """Return what may count of a request's headers, whose names are in lower case, and of its address."""
    values = {name: value for name, value in headers.items() if _may_count(name)}
    if values.get("accept", "").startswith(_USUAL_ACCEPT):
        del values["accept"]
    if request.api:
        values = providers.comparable_headers(values)
        values[ADDRESS] = base_url(request.url, request.api)
    else:
        values[HOST] = host_of(request)
    return Sent(values, timeout)


@functools.lru_cache(maxsize=1024)
def _may_count(name: str) -> bool:
    return not _NEVER_COUNTS.fullmatch(name)


@functools.lru_cache(maxsize=256)
def base_url(url: str, api: str) -> str:
    """Return the part of a model call's URL that a base URL sets, without the scheme or a login."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + providers.base_path(api, parts.path)


def host_of(request: Request) -> str:
    """Return the host and port of a service or of a remote MCP server. Empty for any other request."""
    url = request.body.get("server", "") if request.kind is Kind.TOOL else request.url
    found = _URL.match(url)
    return found[1] if found else ""


def at_host(request: Request, host: str) -> Request:
    """Return the same request to another host."""
    if request.kind is Kind.TOOL:
        server = request.body["server"].replace(host_of(request), host, 1)
        return replace(request, body=request.body | {"server": server})
    return replace(request, url=request.url.replace(host_of(request), host, 1))


def with_any(exchange: Exchange, names: Collection[str]) -> Exchange:
    """Return an exchange that matches whatever is sent under these names."""
    if exchange.marks is None or not names:
        return exchange
    return replace(exchange, marks=exchange.marks | {name: _ANY for name in sorted(names) if name != TIMEOUT})


def uncounted(exchange: Exchange) -> list[str]:
    return [name for name, mark in (exchange.marks or {}).items() if mark == _ANY]


def have_same_marks(old: Exchange, new: Exchange) -> bool:
    """Whether two recorded calls may have been sent alike."""
    if old.marks is None or new.marks is None:
        return True
    pairs = [(old.marks.get(name), new.marks.get(name)) for name in old.marks | new.marks]
    return all(was == now or _ANY in (was, now) for was, now in pairs)


class Marker:
    """Tells where a value came from, to mark it in a take, and compares marks with what is sent now.

    The project's files are read only to record, and where a replay sends something that its take does not expect.
    """

    def __init__(self, settings: Settings, secrets: Secrets, saved: Variables, ignored: Collection[str]) -> None:
        """`saved` has the variables of `.env`, and `ignored` the headers that `ignore` names."""
        self._dotenv = saved
        self._settings = settings
        self._secrets = secrets
        self._ignored = ignored
        self._lines_with = functools.lru_cache(maxsize=4096)(self._search)

    def marks(self, sent: Sent) -> dict[str, str]:
        return {name: mark for name in sorted(sent.values) if (mark := self._mark(name, sent.values[name]))}

    def changed(self, recorded: Exchange, sent: Sent) -> list[str]:
        """Return the names under which a call is not sent as it was recorded. `has_moved` judges the host."""
        marks = recorded.marks
        if marks is None:  # The take is older than marks.
            return []
        names = (name for name in {**marks, **sent.values} if name != HOST and name.lower() not in self._ignored)
        changed = [name for name in names if not self._fits(name, marks.get(name, ""), sent.values.get(name))]
        return [*changed, TIMEOUT] if sent.timeout and sent.timeout < recorded.wait else changed

    def has_moved(self, recorded: Exchange, request: Request) -> bool:
        """Whether the machine, and not the code, sends a call to another host than the recorded one."""
        mark = (recorded.marks or {}).get(HOST)
        return self._fits(HOST, mark, host_of(request)) if mark else bool(self._mark(HOST, host_of(request)))

    def _fits(self, name: str, mark: str, value: str | None) -> bool:
        if mark.startswith("$"):
            return self._follows(_variables_in(mark), name, value or "")
        if value is None or mark in (_ANY, _CREDENTIAL):
            return value is not None or mark == _ANY
        if mark.startswith(digest(value, _DIGITS)) or _is_inherited(name, value):
            return True
        now = self._mark(name, value)
        if name == ADDRESS and "$" in mark:
            return now.startswith("$") or value in _SDKS_URLS
        if name == ADDRESS and mark not in _SDKS_DIGESTS and now.startswith("$"):
            # An SDK turns to its own variable only where the code no longer gives an address.
            return any(each not in _SDKS_VARIABLES or self._names(each) for each in _variables_in(now))
        return now.startswith("$") or (not mark and now in (_ANY, _CREDENTIAL))

    def _follows(self, variables: Collection[str], name: str, value: str) -> bool:
        """Whether a value may still come from the variables that held it when it was recorded."""
        held = list(map(self._held_by, variables))
        if any(_is_base(value, each) if name == ADDRESS and "://" in each else _holds(value, each) for each in held):
            return True
        if name != ADDRESS:
            return not all(held)
        if all(held):  # An SDK reads a model's address from several variables.
            return self._mark(name, value).startswith("$")
        # The project may have a default for a variable of its own. For an SDK's, only the SDK has one.
        may_be_default = value in _SDKS_URLS or not _SDKS_VARIABLES.issuperset(variables)
        return may_be_default or not self._spells_out(name, value, but_for=variables)

    def _mark(self, name: str, value: str) -> str:
        """Return the value's mark. Empty where a take need not mention it."""
        if name in providers.COUNTED_HEADERS:
            return digest(value, _DIGITS)
        label = name.removeprefix(VARIABLE)
        if _is_inherited(name, value):
            return f"${label}" if self._names(label) else ""
        variables = self._variables_behind(value)
        # What only `.env` holds gets no stand-in, and may not be sent where there is no such file.
        is_only_in_dotenv = variables and os.environ.keys().isdisjoint(variables)
        if _is_credential(label, value) and not is_only_in_dotenv:
            self._secrets.variables.update(each for each in variables if value.endswith(self._held_by(each)))
            return _CREDENTIAL
        spelled_out = self._spells_out(name, value, but_for=variables)
        if variables and not spelled_out:
            return " ".join(f"${variable}" for variable in variables)
        if name == HOST:
            return ""
        if name == ADDRESS and (same := [each for each in variables if _is_base(value, self._held_by(each))]):
            return " $".join([digest(value, _DIGITS), *same])
        is_literal = spelled_out or (not _TOO_COMMON.fullmatch(value) and self._has_text(value))
        is_machines = _MADE_FOR_THE_RUN.search(value) or spells_the_time(value) or _holds(value, socket.gethostname())
        is_computed = (name == ADDRESS or self._has_text(label, ignore_case=True)) and not is_machines
        return digest(value, _DIGITS) if is_literal or is_computed else _ANY

    def _held_by(self, variable: str) -> str:
        return os.environ.get(variable) or self._dotenv.get(variable, "")

    def _variables_behind(self, value: str) -> list[str]:
        """Return the variables that hold the value. One that holds a part, or a common word, must be the project's."""
        found = []
        for variable, held in sorted({**self._dotenv, **os.environ}.items()):
            is_telling = (held == value and not _TOO_COMMON.fullmatch(held)) or _URL.match(held)
            if _holds(value, held) and (is_telling or variable in providers.VARIABLES or self._names(variable)):
                found.append(variable)
        return found

    def _spells_out(self, name: str, value: str, but_for: Collection[str]) -> bool:
        """Whether a line of the project gives this very value, and not as the default of one of these variables."""
        if name in (ADDRESS, HOST):
            value = re.sub(r"/v\d\w*$", "", value)  # An SDK may have added the version.
            pattern = rf"://{re.escape(value)}" + (r"(?![\w.:-])" if name == HOST else r"(/v\d\w*)?/?(?![\w./:-])")
        else:
            pattern = rf"(?i:{re.escape(name.removeprefix(VARIABLE))})\W+{re.escape(value)}(?![\w.-])"
        lines = self._lines_with(value.lower(), in_tests=not but_for)  # A test may only set such a variable.
        return any(re.search(pattern, line) and not any(each in line for each in but_for) for line in lines)

    def _has_text(self, text: str, *, ignore_case: bool = False) -> bool:
        """Whether the text stands by itself in a line of the project: in quotes, or as a key or a value."""
        pattern = re.compile(rf"""(^\s*|["'`]|[:=] ){re.escape(text)}(["'`:]|\s*$)""", re.I if ignore_case else 0)
        return any(map(pattern.search, self._lines_with(text.lower())))

    def _names(self, variable: str) -> bool:
        return any(re.search(rf"\b{re.escape(variable)}\b", line) for line in self._lines_with(variable.lower()))

    def _search(self, lower_case: str, *, in_tests: bool = True) -> list[str]:
        texts = (text for text, lower, is_test in self._sources if (in_tests or not is_test) and lower_case in lower)
        return [line for text in texts for line in text.splitlines() if lower_case in line.lower()]

    @functools.cached_property
    def _sources(self) -> list[tuple[str, str, bool]]:
        """Each file of code or settings: its text, that in lower case, and whether it is a test."""
        sources = []
        for path in {*_files_under(self._settings.root, self._settings.recordings_path), *_own_modules()}:
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
                    text = Path(path).read_text(encoding="utf-8", errors="replace")
                    sources.append((text, text.lower(), bool(_TEST_FILE.search(Path(path).as_posix()))))
        return sources


def _variables_in(mark: str) -> list[str]:
    return re.findall(r"\$(\S+)", mark)


@functools.lru_cache(maxsize=256)
def _is_base(value: str, url: str) -> bool:
    """Whether a model's base URL is this one, but for what an SDK adds."""
    return _ADDED_BY_SDKS.sub("", value) == _ADDED_BY_SDKS.sub("", url.partition("://")[2])


def _is_inherited(name: str, value: str) -> bool:
    return name.startswith(VARIABLE) and os.environ.get(name.removeprefix(VARIABLE)) == value


def _is_credential(name: str, value: str) -> bool:
    """A key may only select something, as in `X-Routing-Key: blue`, and tokens may be counted."""
    is_plain_key = re.fullmatch(r"(?i)(?!.*(api|secret|access|auth)).*key", name) and not is_opaque(value)
    return is_secret_name(name) and not is_plain_key and not value.isdecimal()


@functools.lru_cache(maxsize=1024)
def _holds(value: str, held: str) -> bool:
    """Whether a value may be made from what a variable holds: all of it, or of a URL the host and port."""
    part = found[1] if (found := _URL.match(held)) else held.strip()
    if part not in value or _TOO_COMMON.fullmatch(part):
        return bool(held) and held == value
    return bool(re.search(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", value))


def _files_under(root: Path, recordings: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(root):
        if "pyvenv.cfg" in names or parent == str(recordings):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_SOURCE]
        yield from (os.path.join(parent, name) for name in names if _SOURCE_FILE.fullmatch(name))


def _own_modules() -> Iterable[str]:
    """Return the files of the imported modules that are not installed libraries, as some may be outside the root."""
    return (variables["__file__"] for variables in IMPORTED.own() if not _TEST_FILE.search(variables["__file__"]))
