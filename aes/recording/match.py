"""The `ignore` setting: what the user says does not count when requests are matched."""

import contextlib
import functools
import os
import platform
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core import jsonpath
from aes.core.errors import InvalidInput, suggestion
from aes.core.exchange import Channel, Exchange, Kind, Reply, Request
from aes.core.pool import Pool, is_same, outer_parts
from aes.core.text import as_text, map_strings, quick_dumps
from aes.redaction.redactor import CREDENTIAL, PLACEHOLDER, Redactor
from aes.redaction.secrets import PLACEHOLDER_KEY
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


TOLERANCE = timedelta(minutes=10)

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_CLOCK_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
MOMENT = re.compile(
    rf"""(?<![\w:])(
      \d{{4}}-\d\d-\d\d[T ]{_CLOCK_TIME}(?:Z|[-+]\d\d:?\d\d)?(?!\ ?[AP]M)
    | \d{{8}}T\d{{6}}Z?
    | \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.](?:\d{{4}}|\d\d)
    | {_MONTH}\ \ ?\d\d?(?:st|nd|rd|th)?(?:,?\ \d{{4}})? | \d\d?(?:st|nd|rd|th)?\ {_MONTH}(?:,?\ \d{{4}})?
    | {_MONTH}\ \d{{4}}
    | {_CLOCK_TIME}(?:\ ?[APap][Mm])?
    | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{{0,3}}day)?
    | [12]\d{{9}}(?:\d{{3}}|\.\d+)? | 20\d{{6}}
    )(?!\w)""",
    re.VERBOSE,
)
"""Has one group, so that `split` gives plain text and moments in turn."""

_NUMBERED_DAYS = ("%Y_%m_%d", "%d_%m_%Y", "%m_%d_%Y")
_NAMED_DAYS = ("_ %d %Y", "%d _ %Y", "_ %d", "%d _", "_ %Y")
_DAYS = (
    *(form.replace("_", separator) for separator in "-/." for form in _NUMBERED_DAYS),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%Y%m%d", "%A", "%a"),
    *(form.replace("_", month) for month in ("%B", "%b") for form in _NAMED_DAYS),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_EPOCH = re.compile(r"\d{10}(\d{3}|\.\d+)?")
_ISO = re.compile(r"[\d-]{8,10}[T ]\d")
_ORNAMENT = re.compile(r"(?<=\d)(st|nd|rd|th)|,|\b0(?=\d\b)")
_DAY = timedelta(days=1)


def both_current(old: str, new: str, then: Sequence[datetime], now: Sequence[datetime]) -> bool:
    """Whether `old` spells one of the moments `then`, and `new` one of `now`, in the same way."""
    return not set(_spellings(old, then)).isdisjoint(_spellings(new, now))


def _spellings(text: str, moments: Sequence[datetime]) -> Iterator[tuple[str, str]]:
    """Each format and time zone in which the text spells one of the moments."""
    for moment in moments:
        if _EPOCH.fullmatch(text):
            if abs(int(text[:10]) - moment.timestamp()) <= TOLERANCE.total_seconds():
                yield "epoch", ""
            continue
        for zone, clock in (("local", moment), ("utc", moment.astimezone(UTC))):
            for spelling in _formats(text, clock):
                yield spelling, zone


def _formats(text: str, clock: datetime) -> list[str]:
    if _ISO.match(text):
        return ["iso"] if _is_iso_of(text, clock) else []
    if ":" in text:
        return [spelling for spelling in _TIMES if _is_time_of(text, spelling, clock)]
    return [spelling for spelling in _DAYS if _is_day_of(text, spelling, clock)]


def _is_iso_of(text: str, clock: datetime) -> bool:
    try:
        written = datetime.fromisoformat(text)
    except ValueError:
        return False
    return abs(written.replace(tzinfo=written.tzinfo or clock.tzinfo) - clock) <= TOLERANCE


def _is_time_of(text: str, spelling: str, clock: datetime) -> bool:
    try:
        time = datetime.strptime(text.replace(" ", ""), spelling).time()
    except ValueError:
        return False
    ahead = (datetime.combine(clock, time, clock.tzinfo) - clock) % _DAY
    return min(ahead, _DAY - ahead) <= TOLERANCE


def _is_day_of(text: str, spelling: str, clock: datetime) -> bool:
    """Near midnight, either day will do."""
    days = (clock - TOLERANCE, clock + TOLERANCE)
    return any(_plain(day.strftime(spelling)) == _plain(text) for day in days)


def _plain(day: str) -> str:
    return " ".join(_ORNAMENT.sub("", day).split())


MACHINE_PREFIX = "machine "
_HOME = f"{MACHINE_PREFIX}home"
_DISTINCTIVE = re.compile(r"(?=.*[\d./\\-]).{5,}")
"""Unlike `web` or `ubuntu`, it is no ordinary word."""
_LABEL = r"""(?i:(?:host|machine|node|release|kernel)(?:[ _]?name)?["']?\s*[:=]\s*["']?)|\b(?:Linux|Darwin) |\w@"""
"""What must stand before any other value, for it to be about the machine."""


def _facts() -> dict[str, str]:
    facts = {
        "host": socket.gethostname(),
        "node": platform.node(),
        "kernel": platform.release(),
        "kernel build": platform.version(),
        "home": os.path.expanduser("~"),
    }
    with contextlib.suppress(AttributeError, ValueError, OSError):  # As `platform.platform()` spells it.
        facts["libc"] = (os.confstr("CS_GNU_LIBC_VERSION") or "").replace(" ", "")
    return {MACHINE_PREFIX + name: value for name, value in facts.items() if value not in ("", "/", "~", "localhost")}


def machine_pins(exchanges: Iterable[Exchange]) -> dict[str, str]:
    """The facts that these redacted requests hold already, so that a pin gives nothing away."""
    parts = {id(part): part for exchange in exchanges for part in outer_parts(exchange.request.body)}
    facts = {name: (value, quick_dumps(value)[1:-1]) for name, value in _facts().items()}
    pins = {}
    for part in parts.values():
        text = quick_dumps([part])
        for name, (value, written) in facts.items():
            if written in text and re.search(rf"(?:\\n|\W){re.escape(written)}(?!\w)", text):
                pins[name] = value
    return pins


def _changes_since(pins: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    pinned = {name: value for name, value in pins.items() if name.startswith(MACHINE_PREFIX)}
    today = _facts() if pinned else {}
    return {name: (old, today[name]) for name, old in pinned.items() if today.get(name, old) != old}


class MachineChange:
    """How this machine differs from the one that a take was recorded on. It is false where nothing does."""

    def __init__(self, pins: Mapping[str, str]) -> None:
        self._changes = _changes_since(pins) if pins else {}

    def __bool__(self) -> bool:
        return bool(self._changes)

    def as_here(self, text: str) -> str:
        """A recorded text as this machine would have written it."""
        today = dict(self._changes.values())
        alternatives = "|".join(map(re.escape, sorted(today, key=len, reverse=True)))

        def translated(match: re.Match[str]) -> str:
            label = match["label"] or ""
            value = match["value"]
            return label + (today[value] if label or _DISTINCTIVE.fullmatch(value) else value)

        return re.sub(rf"(?P<label>{_LABEL})?(?<![\w./])(?P<value>{alternatives})(?!\w|\.\w)", translated, text)

    def moves_home(self, old: Request, new: Request) -> bool:
        """Whether two requests that match differ in the home folder. One that is written in the code does not."""
        if _HOME not in self._changes:
            return False
        home = quick_dumps(self._changes[_HOME][0])[1:-1]
        return quick_dumps(old.body).count(home) != quick_dumps(new.body).count(home)

    def reply_as_here(self, reply: Reply, request: Request) -> Reply:
        """A model names files by the home folder that it was told of, and the agent must find them."""
        if _HOME not in self._changes:
            return reply
        old, new = self._changes[_HOME]
        return Redactor(None, [], "", {new: old}).reply(reply, request)


ALIAS_PREFIX = "shared "


def alias_pins(own: Redactor, shared: Redactor, shared_exchanges: Iterable[Exchange]) -> dict[str, str]:
    """For the values that `own` has hidden. The shared exchanges may be redacted or not."""
    pairs = own.placeholders_in(shared)
    replies = quick_dumps([shared.exchange(exchange).reply for exchange in shared_exchanges]) if pairs else ""
    return {ALIAS_PREFIX + theirs: ours for ours, theirs in pairs.items() if theirs in replies}


def with_own_placeholders(request: Request, pins: Mapping[str, str], pool: Pool) -> Request:
    """The pool must serve one take alone."""
    if not any(name.startswith(ALIAS_PREFIX) for name in pins):
        return request

    def change(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return PLACEHOLDER.sub(lambda match: pins.get(ALIAS_PREFIX + match[0], match[0]), value)

    return replace(request, url=change(request.url), body=pool.mapped(request.body, change, ALIAS_PREFIX))


JsonPath = tuple[str | int, ...]
Shape = dict[str, Any]
"""All of a request that counts when it is matched."""
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "(absent)"})()
ORDER = "(order)"

_INVENTED_ID = re.compile(r"(?:[a-z]+[-_]+)*(?:[0-9a-f]{24,32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-\d+)?")
_ANY_CREDENTIAL = r"[^\s\"'&]*"


def is_identical(old: Request, new: Request) -> bool:
    """The quick test that settles nearly every call."""
    return (
        is_same(old.body, new.body)
        and (old.kind, old.method, old.api, old.form) == (new.kind, new.method, new.api, new.form)
        and (old.url == new.url or _address(old.kind, old.url, old.api) == _address(new.kind, new.url, new.api))
    )


@functools.lru_cache(maxsize=256)
def _address(kind: Kind, whole: str, api: str) -> tuple[str, dict[str, list[str]]]:
    if kind is not Kind.HTTP:
        return whole, {}
    url = urlsplit(whole)
    path = unquote(url.path)
    place = providers.endpoint(api, path) if api else url.netloc.rpartition("@")[2] + path
    return place, parse_qs(url.query, keep_blank_values=True)


def shape(request: Request, ignore: Ignore) -> Shape:
    return _shape(request, ignore, ignore.body(request.body))


def _shape(request: Request, ignore: Ignore, heeded_body: Any) -> Shape:
    api = providers.api_name(request)
    place, query = _address(request.kind, request.url, api)
    query = ignore.body({name: values[0] if len(values) == 1 else values for name, values in query.items()})
    return {
        "to": f"{request.method or request.kind} {ignore.text(place)}",
        "query": query,
        "form": request.form,
        "body": providers.comparable_body(api, heeded_body),
    }


class Compared:
    """A redacted request on its way to a shape. Each step is taken once, and only if a comparison needs it."""

    def __init__(self, request: Request, ignore: Ignore, pool: Pool) -> None:
        self.request = request
        self._ignore = ignore
        self._pool = pool

    @functools.cached_property
    def heeded(self) -> Request:
        """Without what `ignore` names in its body."""
        return replace(self.request, body=self._ignore.shared_body(self.request.body, self._pool))

    @functools.cached_property
    def shape(self) -> Shape:
        shared: Shape = self._pool.share(_shape(self.request, self._ignore, self.heeded.body))
        return shared

    def is_identical_to(self, other: "Compared") -> bool:
        """If it is, their shapes are the same."""
        return is_identical(self.request, other.request) or is_identical(self.heeded, other.heeded)


def credentials_in(old: Any, new: Any) -> Iterator[str]:
    """The texts in a request that stand where the recorded one, which it matches, has a credential hidden."""
    if old is new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from credentials_in(old[key], new.get(key))
    elif isinstance(old, list) and isinstance(new, list):
        for was, now in zip(old, new, strict=False):
            yield from credentials_in(was, now)
    elif isinstance(old, str) and isinstance(new, str) and CREDENTIAL in old:
        for was, now in [(old, new), *zip(MOMENT.split(old), MOMENT.split(new), strict=False)]:
            if match := _but_for_credentials(was, now):
                yield from match.groups()


def credentials_by_line(old: Any, new: Any) -> Iterator[str]:
    """As `credentials_in`, for bodies that do not match: a line with a credential may have moved anywhere."""
    if CREDENTIAL not in quick_dumps(old):
        return
    new_lines = _lines_in(new)
    for was in (line for line in _lines_in(old) if CREDENTIAL in line):
        for now in new_lines:
            yield from credentials_in(was, now)


def _lines_in(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(_lines_in, value.values() if isinstance(value, dict) else value))
    return set(value.split("\n")) if isinstance(value, str) else set()


def _but_for_credentials(old: str, new: str) -> re.Match[str] | None:
    return re.fullmatch(f"({_ANY_CREDENTIAL})".join(map(re.escape, old.split(CREDENTIAL))), new)


def _differ_in_length(old: Any, new: Any) -> bool:
    """A quick sign that two bodies are different calls of a conversation. Only a credential may be left out."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    lists = ((was, now) for key, was in old.items() if isinstance(was, list) and isinstance(now := new.get(key), list))
    return any(len(was) < len(now) or (len(was) > len(now) and was[-1] != CREDENTIAL) for was, now in lists)


class Difference(Struct, frozen=True):
    path: JsonPath
    old: Any
    new: Any


class Matcher(Struct, frozen=True):
    """Compares one recorded request with one made now, forgiving what cannot be helped."""

    then: Sequence[datetime]
    now: Sequence[datetime]
    model_api: bool
    machine: MachineChange | None = None

    def matches(self, old: Shape, new: Shape) -> bool:
        """Whether there are no `differences`."""
        return not _differ_in_length(old["body"], new["body"]) and next(self.differences(old, new), None) is None

    def differences(self, old: Any, new: Any, path: JsonPath = ()) -> Iterator[Difference]:
        if old is new:
            return
        if isinstance(old, dict) and isinstance(new, dict):
            # The order of a schema's properties is the order in which the model writes them.
            ordered = self.model_api and path[-1:] == ("properties",)
            if ordered and old.keys() == new.keys() and list(old) != list(new):
                yield Difference((*path, ORDER), ", ".join(old), ", ".join(new))
            for key in old | new:
                yield from self.differences(old.get(key, ABSENT), new.get(key, ABSENT), (*path, key))
        elif isinstance(old, list) and isinstance(new, list):
            for index, (was, now) in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
                if was is not now:
                    yield from self.differences(was, now, (*path, index))
        elif not self._same(old, new, path):
            yield Difference(path, old, new)

    def same_text(self, old: str, new: str) -> bool:
        if self._same_text_here(old, new):
            return True
        return bool(self.machine and self._same_text_here(self.machine.as_here(old), new))

    def _same_text_here(self, old: str, new: str) -> bool:
        if old == new:
            return True
        if CREDENTIAL in old and _but_for_credentials(old, new):
            return True
        before, after = MOMENT.split(old), MOMENT.split(new)
        if len(before) != len(after) or len(before) == 1:
            return False
        return all(
            a == b or (both_current(a, b, self.then, self.now) if index % 2 else self.same_text(a, b))
            for index, (a, b) in enumerate(zip(before, after, strict=True))
        )

    def _same(self, old: Any, new: Any, path: JsonPath) -> bool:
        if old == new:
            return isinstance(old, bool) == isinstance(new, bool)
        if old == CREDENTIAL and (new is None or new is ABSENT):
            return True
        if isinstance(old, str) and isinstance(new, str):
            if new == PLACEHOLDER_KEY or self._invented(old, new, path) or self.same_text(old, new):
                return True
            # A field's name may be what shows that a short value is about the machine.
            return bool(self.machine and path and self.same_text(f"{path[-1]}: {old}", f"{path[-1]}: {new}"))
        numbers = isinstance(old, int | float) and isinstance(new, int | float)
        return numbers and old > 1e9 and both_current(str(old), str(new), self.then, self.now)

    def _invented(self, old: str, new: str, path: JsonPath) -> bool:
        """Ids that an SDK gives to messages and tool calls. One inside a tool's data is the user's."""
        return (
            self.model_api
            and providers.may_be_invented_id(path[1:])
            and all(_INVENTED_ID.fullmatch(value) for value in (old, new))
        )


class NearMiss(Struct, frozen=True):
    """A request that matches no recorded one, beside the nearest that is unused. All of it is redacted."""

    request: Request
    recorded: Exchange
    matcher: Matcher
    old: Shape
    new: Shape
