"""Comparing a request with a recorded one that is not identical to it.

`Comparable` leaves out what the `Ignore` setting names, and `Matcher` walks two shapes. It forgives what the agent's
code cannot help: hidden credentials, ids that an SDK invents, the time of the run, and facts about the machine.
"""

import contextlib
import functools
import os
import platform
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import filterfalse, product, zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core import jsonpath
from aes.core.errors import InvalidInput, suggestion
from aes.core.exchange import Exchange, Kind, Request, agent_requests
from aes.core.fields import Location
from aes.core.text import JsonObject, as_text, map_strings, quick_dumps, walk
from aes.providers.environment import PLACEHOLDER_KEY
from aes.recording.repeats import MessageTable, outer_parts
from aes.recording.take import Choices
from aes.redaction.redactor import CREDENTIAL, PROJECT
from aes.settings import Settings

Shape = JsonObject
"""All of a request that counts when it is matched: `to`, `query`, `form` and `body`."""
MachineChanges = Mapping[str, str]
"""Each fact about the machine that a take holds and that is otherwise here, with its value here."""
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "(absent)"})()
ORDER = "(order)"
"""Ends the path of a difference in the order of an object's keys."""

_INVENTED_ID = re.compile(r"(?:[a-z]+[-_]+)*(?:[0-9a-f]{24,32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-\d+)?")
_ID_IN_A_MESSAGE = re.compile(rf"{_INVENTED_ID.pattern}|(?:[a-z]+[-_]+)*[0-9a-f]{{8,23}}")
"""Elsewhere a short id may name what the model is given, such as a stored prompt."""


class Comparable:
    """A request without what is ignored. Those of one table have their equal messages as the same objects."""

    def __init__(self, request: Request, ignore: "Ignore", table: MessageTable | None = None) -> None:
        self._api = providers.api_name(request)
        self._ignore = ignore
        self._table = table or MessageTable()
        self.request = replace(request, body=ignore.body(request.body, self._table))

    @functools.cached_property
    def shape(self) -> Shape:
        """Return the parts of the request that count in matching.

        It is lazy, since identical requests never need it.
        """
        request = self.request
        place, query = destination(request.kind, request.url, self._api)
        return {
            "to": f"{request.method or request.kind} {self._ignore.text(place)}",
            "query": self._ignore.body(query, self._table),
            "form": request.form,
            "body": self._table.share(providers.comparable_body(self._api, request.body)),
        }


@functools.lru_cache(maxsize=256)
def destination(kind: Kind, url: str, api: str) -> tuple[str, JsonObject]:
    """Where a request goes, and its query. For a model's API, the part that a base URL sets is left out."""
    if kind is not Kind.HTTP:
        return url, {}
    parts = urlsplit(url)
    path = unquote(parts.path)
    place = providers.endpoint(api, path) if api else parts.netloc.rpartition("@")[2] + path
    return place, query_fields(parts.query)


def query_fields(text: str) -> JsonObject:
    """The fields of a query or a form. One that is given several times has a list of values."""
    fields = parse_qs(text, keep_blank_values=True, errors="backslashreplace")
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


class Difference(Struct, frozen=True):
    """A place at which two values differ. The side that has nothing there is `ABSENT`."""

    path: Location
    old: Any
    new: Any


class Matcher(Struct, frozen=True):
    """Compares recorded values with ones made now. `then` and `now` are the times that each side may spell."""

    then: Sequence[datetime]
    now: Sequence[datetime]
    model_api: bool
    machine: MachineChanges = {}
    may_stand_in: Callable[[str], bool] = lambda text: True
    """Whether a text may be where the recorded value hides a credential."""

    def differences(self, old: Any, new: Any) -> Iterator[Difference]:
        """The differences that are not forgiven."""
        return filterfalse(self._forgives, self._walk(old, new))

    def credentials(self, old: Shape, new: Shape) -> Iterator[str]:
        """For shapes that match: the texts in `new` that stand where `old` has a credential hidden."""
        for found in self._walk(old, new):
            if isinstance(found.old, str) and isinstance(found.new, str) and CREDENTIAL in found.old:
                yield from _credentials_in(found.old, found.new)

    def same_text(self, old: str, new: str) -> bool:
        """Whether two texts differ only in credentials, the time of the run and facts about the machine."""
        is_same = self._same_text_here(old, new)
        return is_same or bool(self.machine and self._same_text_here(on_this_machine(old, self.machine), new))

    def _walk(self, old: Any, new: Any, path: Location = ()) -> Iterator[Difference]:
        """Every difference, forgiven or not."""
        if old is new:
            return
        match old, new:
            case dict(), dict():
                # The order of a schema's properties is the order in which the model writes them.
                ordered = self.model_api and path[-1:] == ("properties",)
                if ordered and old.keys() == new.keys() and list(old) != list(new):
                    yield Difference((*path, ORDER), ", ".join(old), ", ".join(new))
                for key in old | new:
                    yield from self._walk(old.get(key, ABSENT), new.get(key, ABSENT), (*path, key))
            case list(), list():
                for index, (was, now) in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
                    if was is not now:  # Most messages are the very same objects.
                        yield from self._walk(was, now, (*path, index))
            case _ if old != new or isinstance(old, bool) != isinstance(new, bool):
                yield Difference(path, old, new)

    def _forgives(self, found: Difference) -> bool:
        match found.old, found.new:
            case (int() | float()) as old, (int() | float()) as new:
                return old > 1e9 and both_current(str(old), str(new), self.then, self.now)
            case str(old_text), str(new_text):
                return self._forgives_text(old_text, new_text, found.path)
        return found.old == CREDENTIAL and found.new in (None, ABSENT)

    def _forgives_text(self, old: str, new: str, path: Location) -> bool:
        # SDKs give ids to messages and tool calls. One inside a tool's data is the user's.
        may_be_invented = self.model_api and providers.may_be_invented_id(path[1:])
        form = _ID_IN_A_MESSAGE if "messages" in path else _INVENTED_ID
        is_invented = may_be_invented and form.fullmatch(old) and form.fullmatch(new)
        if new == PLACEHOLDER_KEY or is_invented or self.same_text(old, new):
            return True
        # A field's name may be what shows that a short value is about the machine.
        return bool(self.machine and path and self.same_text(f"{path[-1]}: {old}", f"{path[-1]}: {new}"))

    def _same_text_here(self, old: str, new: str) -> bool:
        hidden = CREDENTIAL in old and _match_but_for_credentials(old, new)
        if old == new or (hidden and all(map(self.may_stand_in, hidden.groups()))):
            return True
        before, after = MOMENT.split(old), MOMENT.split(new)
        if len(before) != len(after) or len(before) == 1:
            return False
        moments = zip(before[1::2], after[1::2], strict=True)
        are_current = all(was == now or both_current(was, now, self.then, self.now) for was, now in moments)
        return are_current and all(map(self.same_text, before[::2], after[::2]))


class NearMiss(Struct, frozen=True):
    """A request paired with a recorded one that is not identical to it. All of it is redacted."""

    recorded: Exchange
    matcher: Matcher
    old: Comparable
    new: Comparable

    def differences(self) -> Iterator[Difference]:
        return self.matcher.differences(self.old.shape, self.new.shape)

    def is_forgiven(self) -> bool:
        """Whether there are no `differences`."""
        return not _differ_in_length(self.old.shape["body"], self.new.shape["body"]) and not any(self.differences())


def _differ_in_length(old: Any, new: Any) -> bool:
    """Whether two bodies have lists of different lengths, which rules out a match. Only a credential may be missing."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    lists = ((was, new[key]) for key, was in old.items() if isinstance(was, list) and isinstance(new.get(key), list))
    return any(len(was) < len(now) or (len(was) > len(now) and was[-1] != CREDENTIAL) for was, now in lists)


# Credentials


def credentials_by_line(old: Any, new: Any) -> Iterator[str]:
    """As `Matcher.credentials`, for bodies that do not match: a line with a credential may have moved anywhere."""
    if CREDENTIAL in quick_dumps(old):
        hidden = [line for line in _lines_in(old) if CREDENTIAL in line]
        for was, now in product(hidden, _lines_in(new)):
            yield from _credentials_in(was, now)


def _lines_in(value: Any) -> set[str]:
    texts = {item for _, item in walk(value) if isinstance(item, str)}
    return {line for text in texts for line in text.split("\n")}


def _credentials_in(old: str, new: str) -> Iterator[str]:
    for was, now in [(old, new), *zip(MOMENT.split(old), MOMENT.split(new), strict=False)]:
        if match := _match_but_for_credentials(was, now):
            yield from match.groups()


def _match_but_for_credentials(old: str, new: str) -> re.Match[str] | None:
    return re.fullmatch(r"""([^\s"'&]*)""".join(map(re.escape, old.split(CREDENTIAL))), new)


# The `ignore` setting

IGNORED = "<aes:ignored>"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"(?<!\d)(?<!\d\.)\d\d?:\d\d(?!\d)(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?"
PRESETS = {
    "uuid": r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])",
    "timestamp": rf"{_DATE}[T ]{_TIME}|\b[12]\d{{9}}(\d{{3}}|\.\d+)?\b",
    "date": _DATE,
    "time": _TIME,
    "port": r"(?:(?<=localhost:)|(?<=127\.0\.0\.1:))\d+",
    "address": r"(?<= at )0x[0-9a-fA-F]+",
}


class Ignore:
    """The `ignore` setting, compiled. Raises `InvalidInput` for an entry that is no preset, JSONPath or regex."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._patterns: list[re.Pattern[str]] = []
        self._paths: list[str] = []
        self.headers: set[str] = set()
        mistakes = [f'ignore: "{entry}" {mistake}' for entry in settings.ignore if (mistake := self._add(entry))]
        if mistakes:
            raise InvalidInput([settings.diagnostic(("ignore",), mistake) for mistake in mistakes])

    def text(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(IGNORED, text)
        return text

    def body(self, body: Any, table: MessageTable) -> Any:
        """The body without what is ignored, as a value of the table. Each message is searched once."""
        body = table.share(body, keep=True)
        if self._paths and isinstance(body, dict | list):
            body = table.share(self._without_paths(body))
        return table.map(body, self.text, self) if self._patterns else body

    def warning_for(self, exchanges: Sequence[Exchange]) -> str:
        """Return a warning if a whole message of the agent's first or last model call is ignored, and otherwise ""."""
        asked = [request for request in agent_requests(exchanges) if request.api]
        request = next(filter(self._hides_a_message, asked[:1] + asked[1:][-1:]), None)
        if request is None:
            return ""
        entries = self._settings.ignore
        alone = {entry: Ignore(self._settings.model_copy(update={"ignore": [entry]})) for entry in entries}
        wide = [entry for entry in entries if alone[entry]._hides_a_message(request)]
        return (
            f"`ignore` hides a whole message from matching ({', '.join(wide or entries)}), so no change to "
            'it makes a case stale. Ignore only the part that varies, with "re:PATTERN", or mark the '
            "function that makes it with @aes.tool."
        )

    def _hides_a_message(self, request: Request) -> bool:
        without_ignored = replace(request, body=self.body(request.body, MessageTable()))
        return _messages_with_text(without_ignored) < _messages_with_text(request)

    def _without_paths(self, body: Any) -> Any:
        # All that the paths can reach is copied, so that no object stands in two places.
        names = set(map(jsonpath.first_name, self._paths))
        if "" in names or isinstance(body, list):
            body = map_strings(body, lambda text: text)
        else:
            body = body | {name: map_strings(body[name], lambda text: text) for name in names if name in body}
        # All are found before any is removed, since a filter may test a value that is itself ignored.
        for holder, key in [place for path in self._paths for place in jsonpath.places(path, body)]:
            if isinstance(holder, dict):
                holder.pop(key, None)
            else:
                holder[key] = IGNORED
        return body

    def _add(self, entry: str) -> str:
        """Add an `ignore` entry. Returns what is wrong with it, or ""."""
        try:
            if entry.startswith("$"):
                self._paths.append(jsonpath.validate(entry, lenient=True))
            elif entry.startswith("header:"):
                self.headers.add(entry.removeprefix("header:").strip().lower())
            elif entry.startswith("re:") or entry.lower() in PRESETS:
                self._patterns.append(re.compile(PRESETS.get(entry.lower(), entry[3:])))
            else:
                return f'is not a preset, "$.path", "re:pattern" or "header:name". {suggestion(entry, PRESETS)}'
        except re.error as error:
            return f"is not a regular expression: {error}."
        except ValueError:
            return f"is not a JSONPath. {jsonpath.HINT}."
        return ""


def has_words(text: str) -> bool:
    """Whether a word is left of a text, beside what is ignored."""
    return bool(re.search(r"[^\W\d_]", text.replace(IGNORED, "")))


def _messages_with_text(request: Request) -> int:
    prompt = providers.read_prompt(request) or providers.Prompt()
    texts = [prompt.system, *(as_text(message.content) for message in prompt.messages if message.content)]
    return sum(has_words(text) if IGNORED in text else bool(text) for text in texts)


# The time of the run

_TOLERANCE = timedelta(minutes=10)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_TIME_OF_DAY = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
MOMENT = re.compile(
    rf"""(?<![\w:])(
      \d{{4}}-\d\d-\d\d[T ]{_TIME_OF_DAY}(?:Z|[-+]\d\d:?\d\d)?(?!\ ?[AP]M)
    | \d{{8}}T\d{{6}}Z?
    | \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.](?:\d{{4}}|\d\d)
    | {_MONTH}\ \ ?\d\d?(?:st|nd|rd|th)?(?:,?\ \d{{4}})? | \d\d?(?:st|nd|rd|th)?\ {_MONTH}(?:,?\ \d{{4}})?
    | {_MONTH}\ \d{{4}}
    | (?<!\d\.){_TIME_OF_DAY}(?:\ ?[APap][Mm])?
    | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{{0,3}}day)?
    | [12]\d{{9}}(?:\d{{3}}|\.\d+)? | 20\d{{6}}
    )(?!\w)""",
    re.VERBOSE,
)
"""A date or a time. It has one group, so that `split` gives plain text and moments in turn."""
_DAY_FORMATS = (
    *(form.replace("_", separator) for separator in "-/." for form in ("%Y_%m_%d", "%d_%m_%Y", "%m_%d_%Y")),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%Y%m%d", "%A", "%a"),
    *(form.replace("_", month) for month in ("%B", "%b") for form in ("_ %d %Y", "%d _ %Y", "_ %d", "%d _", "_ %Y")),
)
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_DAY = timedelta(days=1)


def both_current(old: str, new: str, then: Sequence[datetime], now: Sequence[datetime]) -> bool:
    """Whether `old` spells one of the moments `then`, and `new` one of `now`, in the same format and time zone."""
    return not _spellings(old, then).isdisjoint(_spellings(new, now))


def spells_the_time(text: str) -> bool:
    """Whether a text holds today's date or the present time."""
    return any(_spellings(moment, [datetime.now().astimezone()]) for moment in MOMENT.findall(text))


def _spellings(text: str, moments: Sequence[datetime]) -> set[tuple[str, str]]:
    """Each format and time zone in which the text spells one of the moments."""
    clocks = [clock for moment in moments for clock in (("local", moment), ("utc", moment.astimezone(UTC)))]
    return {(form, zone) for zone, clock in clocks for form in _formats(text, clock)}


def _formats(text: str, clock: datetime) -> Iterator[str]:
    if re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", text):
        if abs(int(text[:10]) - clock.timestamp()) <= _TOLERANCE.total_seconds():
            yield "epoch"
    elif re.match(r"[\d-]{8,10}[T ]\d", text):
        with contextlib.suppress(ValueError):
            written = datetime.fromisoformat(text)
            if abs(written.replace(tzinfo=written.tzinfo or clock.tzinfo) - clock) <= _TOLERANCE:
                yield "iso"
    elif ":" in text:
        yield from (form for form in _TIME_FORMATS if _is_time_of(text, form, clock))
    else:
        for day in (clock - _TOLERANCE, clock + _TOLERANCE):  # Near midnight, either day will do.
            yield from (form for form in _DAY_FORMATS if _plain(day.strftime(form)) == _plain(text))


def _is_time_of(text: str, form: str, clock: datetime) -> bool:
    try:
        time = datetime.strptime(text.replace(" ", ""), form).time()
    except ValueError:
        return False
    ahead = (datetime.combine(clock, time, clock.tzinfo) - clock) % _DAY
    return min(ahead, _DAY - ahead) <= _TOLERANCE


def _plain(day: str) -> str:
    """A date without ordinal endings, commas, leading zeros or double spaces."""
    return " ".join(re.sub(r"(?<=\d)(st|nd|rd|th)|,|\b0(?=\d\b)", "", day).split())


# Facts about the machine, such as its host name. A take keeps its text as it was, and names in its `recorded_choices`
# the facts that its requests hold. Only the step from such a value to today's is forgiven.

MACHINE_PREFIX = "machine "
PATH_LENGTH = "path length"
_DISTINCTIVE = re.compile(r"(?=.*[\d./\\-]).{5,}")
"""Unlike `web` or `ubuntu`, it is no ordinary word."""
_LABEL = r"""(?i:(?:host|machine|node|release|kernel)(?:[ _]?name)?["']?\s*[:=]\s*["']?)|\b(?:Linux|Darwin) |\w@"""
"""What must stand before any other value, for it to be about the machine."""


def _machine_facts() -> Choices:
    """This machine's facts, by their names among a take's choices."""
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


def _surroundings() -> Choices:
    """Further facts that a prompt may hold. An agent may act on them, so they are named and never forgiven."""
    variables = {f"${name}": os.environ.get(name, "") for name in ("SHELL", "USER", "LANG", "TERM", "TZ")}
    facts = variables | {"the system": platform.system(), "Python's version": platform.python_version()}
    return {MACHINE_PREFIX + name: value for name, value in facts.items()}


def other_surroundings(recorded_choices: Choices, root: Path) -> Choices:
    """Return what a take's choices say of its surroundings, where this machine's are otherwise."""
    today = _surroundings() | {MACHINE_PREFIX + PATH_LENGTH: str(len(str(root)))}
    return {
        name.removeprefix(MACHINE_PREFIX): was for name, was in recorded_choices.items() if today.get(name, was) != was
    }


def machine_choices(exchanges: Iterable[Exchange], root: Path) -> Choices:
    """Return the machine's facts that appear in these redacted requests. Storing only those reveals nothing new."""
    parts = {id(part): part for exchange in exchanges for part in outer_parts(exchange.request.body)}
    facts = [
        (name, value, quick_dumps(value)[1:-1])
        for name, value in (_machine_facts() | _surroundings()).items()
        if len(value) > 2
    ]
    facts.append((MACHINE_PREFIX + PATH_LENGTH, str(len(str(root))), PROJECT))
    held = {}
    for text in (quick_dumps([part]) for part in parts.values()):
        for name, value, written in facts:
            if written in text and re.search(rf"(?:\\n|\W){re.escape(written)}(?!\w)", text):
                held[name] = value
    return held


def machine_changes(recorded_choices: Choices) -> MachineChanges:
    """Compare the facts among a take's choices with this machine's."""
    today = _machine_facts()
    return {old: today[name] for name, old in recorded_choices.items() if today.get(name, old) != old}


def on_this_machine(text: str, changes: MachineChanges) -> str:
    """Return a recorded text with the recording machine's facts replaced by this machine's."""

    def translated(match: re.Match[str]) -> str:
        label, value = match.groups("")
        return label + (changes[value] if label or _DISTINCTIVE.fullmatch(value) else value)

    alternatives = "|".join(map(re.escape, sorted(changes, key=len, reverse=True)))
    return re.sub(rf"({_LABEL})?(?<![\w./])({alternatives})(?!\w|\.\w)", translated, text)
