"""Finding a request among a take's exchanges, or saying why it is not there.

An identical request is found here. Only for one that is not does `Lookup` turn to `match`, and then to `drift`.
"""

import contextlib
import fnmatch
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.exchange import Channel, Exchange, Reply, Request, agent_requests
from aes.core.result import Drift
from aes.core.text import count, quick_dumps
from aes.core.wall_clock import in_trial_time
from aes.providers import COUNTED_HEADERS
from aes.providers.environment import is_sign_in
from aes.recording import drift
from aes.recording.headers import Marker, Sent, Varied, at_host, host_of
from aes.recording.match import (
    MACHINE_PREFIX,
    Comparable,
    Ignore,
    MachineChanges,
    Matcher,
    NearMiss,
    credentials_by_line,
    destination,
    machine_changes,
    other_surroundings,
)
from aes.recording.repeats import MessageTable, is_same, outer_parts
from aes.recording.take import Choices, Take
from aes.redaction.redactor import CREDENTIAL, PLACEHOLDER, PROJECT, Redactor
from aes.redaction.secrets import Secrets, dotenv
from aes.settings import Settings

ALIAS_PREFIX = "shared "
"""Among a take's choices, it begins a placeholder of `shared.json`. The value is the take's own for the same text."""
_MOST_SCANNED = 24
"""A take with more exchanges is searched through an index, once a call has missed."""
_FEW = 3
_how_sent = attrgetter("kind", "method", "api", "form")


class Rules:
    """The settings as tapes need them, and what all the tapes of a session learn together.

    Raises `InvalidInput` for a mistake in `ignore`.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Recordings leave the project's path out. But a root such as /app is also ordinary text, in a URL for one.
        root = settings.root
        self._paths = {PROJECT: root.as_posix()} if root.drive or len(root.parts) > 2 else {}
        self.ignore = Ignore(settings)
        self.patterns = [re.compile(pattern) for pattern in settings.redact]
        self.secrets = Secrets()
        saved = dotenv(settings.root)
        self.secrets.read_variables(saved)
        for model in settings.models.values():
            self.secrets.add(os.environ.get(model.api_key_env or "", ""))
        self.marker = Marker(settings, self.secrets, saved, self.ignore.headers)
        self.since = datetime.now().astimezone()
        self._next_call = 0.0
        self._lock = threading.Lock()

    def redactor(self, salt: str = "", recorded: Choices | None = None) -> Redactor:
        """A redactor for one trial. With one salt, a redacted value always gets the same placeholder."""
        return Redactor(self.secrets, self.patterns, salt, self._paths, recorded)

    def allows(self, host: str, port: int | None) -> bool:
        """Whether `allow_hosts` names this host, as `name` or `name:port`."""
        host = host.lower()
        return _any_fits(map(str.lower, self.settings.allow_hosts), host, f"{host}:{port}")

    def is_shared(self, url: str) -> bool:
        """Whether `shared_requests` names this URL."""
        return _any_fits(self.settings.shared_requests, url.partition("?")[0])

    def expects_error(self, exchange: Exchange) -> bool:
        """Whether `expected_errors` names this call, as `URL` or `STATUS URL`."""
        url = exchange.request.url.partition("?")[0]
        return _any_fits(self.settings.expected_errors, url, f"{exchange.reply.status} {url}")

    def wait_for_turn(self) -> float:
        """The seconds that a live model call must wait to keep to `rate_limit`."""
        if not self.settings.rate_limit:
            return 0.0
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_call)
            self._next_call = start + 60 / self.settings.rate_limit
        return start - now


def _any_fits(globs: Iterable[str], *names: str) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs for name in names)


class Explanation(Struct, frozen=True):
    """Why a request matches no recorded one."""

    drifts: list[Drift]
    nearest: NearMiss | None = None
    """Beside the unused recorded request that is most like it, if one is."""
    is_edit: bool = False
    """It is that request with changes, and not another call, so the old answer should suit the code."""


class _Index:
    """The few exchanges of a long take that may be a request's own, so that no miss is compared with them all."""

    def __init__(self, exchanges: Sequence[Exchange], table: MessageTable) -> None:
        self._table = table
        self._by_key: dict[int, list[Exchange]] = defaultdict(list)
        last: list[int] = []
        for exchange in exchanges:
            parts = self._parts(exchange.request)
            for key in (hash(tuple(parts)), *set(parts).difference(last)):
                self._by_key[key].append(exchange)
            last = parts

    def alike(self, request: Request) -> Iterator[list[Exchange]]:
        """Yield the exchanges with this very body, and then those that brought each of its rarest messages."""
        parts = self._parts(request)
        yield self._by_key.get(hash(tuple(parts)), [])
        yield from sorted(filter(None, map(self._by_key.get, reversed(parts))), key=len)[:_FEW]

    def _parts(self, request: Request) -> list[int]:
        return list(map(id, self._table.share(["" if request.api else request.url, *outer_parts(request.body)])))


class Lookup:
    """A take's exchanges, and which of them one trial has yet to use. The order of calls does not count."""

    def __init__(self, take: Take, rules: Rules, redactor: Redactor, began: float) -> None:
        self._take = take
        self._rules = rules
        self._redactor = redactor
        self._began = began
        self._unused = {id(exchange.request): exchange for exchange in take.exchanges}
        self._cached = [exchange for exchange in take.exchanges if exchange.cached]
        self.varied: Varied | None = None
        """Set in a check replay, where a header that differs is noted and makes no miss."""
        self._calls = 0
        self._missed: set[Channel] = set()
        self._explained: drift.Explained = {}
        self._recorded: dict[int, Comparable] = {}
        """The take's requests, by their exchanges' ids."""
        self._to_this_home: Redactor | None = None
        """Puts this machine's home folder in place of the take's, once a request has shown that the agent uses it."""

    def deduplicated(self, request: Request) -> Request:
        """Return an equal request that shares its message objects with the take and earlier calls, to save memory."""
        for exchange in islice(self._unused.values(), _MOST_SCANNED if self._missed else None):
            if is_same(exchange.request.body, request.body):
                return replace(request, body=exchange.request.body)
        with contextlib.suppress(RecursionError):
            return replace(request, body=self._table.share(request.body))
        return request

    def find(self, channel: Channel, request: Request, sent: Sent | None = None) -> Exchange | None:
        """An unused exchange that matches, with its reply as it would be on this machine."""
        self._calls += 1
        unused = self._candidates(channel, request)
        found = self._first_match(unused, channel, request)
        if found and sent and (changed := self._rules.marker.changed(found, sent)):
            sent_alike = [each for each in unused if not self._rules.marker.changed(each, sent)]
            found = self._first_match(sent_alike, channel, request) or self._noting(changed, found)
        if not found and not is_sign_in(request):
            self._missed.add(channel)
        if found and self._to_this_home:  # A model names files by the home folder that it was told of.
            return replace(found, reply=self._to_this_home.reply(found.reply, request))
        return found

    def holds(self, request: Request) -> bool:
        """Whether an unused call of the agent's matches. Unlike `find`, this notes no miss."""
        return self._first_match(self.unused, Channel.AGENT, request) is not None

    def is_cached(self, request: Request) -> bool:
        """Whether this is a call that a process makes once, for whichever trial comes first."""
        return bool(self._cached and not request.api and self._first_match(self._cached, Channel.AGENT, request))

    def is_repeated(self, exchange: Exchange) -> bool:
        """Whether the same request was recorded again, and has yet to be made."""
        return any(other.request == exchange.request for other in self._unused.values())

    @property
    def unused(self) -> tuple[Exchange, ...]:
        return tuple(self._unused.values())

    def use_up(self, exchange: Exchange) -> None:
        self._unused.pop(id(exchange.request), None)

    def unused_calls(self) -> list[Drift]:
        """The agent's recorded calls that were not made. A token may have been fetched by another trial."""
        unused = agent_requests(exchange for exchange in self._unused.values() if not exchange.cached)
        names = dict.fromkeys(
            drift.describe(request) for request in unused if not (is_sign_in(request) or request.is_optional)
        )
        return [Drift(f"{name} was recorded, but is no longer made") for name in names]

    def explain(self, channel: Channel, request: Request, sent: Sent | None = None) -> Explanation:
        """Why `find` did not find a request. The words are redacted."""
        self._learn_secrets(request)
        recorded = self._candidates(channel, request, used=True)
        name = self._redactor.text(drift.describe(request))
        pairs = list(self._compare(self._candidates(channel, request), channel, request, self._redactor))
        same = next(filter(_matches, pairs), None)
        if sent and same and (changed := self._rules.marker.changed(same.recorded, sent)):
            return Explanation([drift.of_header(each, same, sent) for each in changed], same, is_edit=True)
        if used := next(filter(_matches, self._compare(recorded, channel, request, self._redactor)), None):
            times = sum(other.request == used.recorded.request for other in self._take.exchanges)
            return Explanation(
                [Drift(f"{name} was recorded {count(times, 'time')}, and is now made {times + 1} times")]
            )
        nearest = self._nearest(pairs) if pairs else None
        # It goes to the same place, or differs in nothing else.
        if nearest and (not drift.differ_in_destination(nearest) or len(list(islice(nearest.differences(), 2))) == 1):
            drifts, is_edit = drift.explain(channel, nearest, self._explained)
            elsewhere = other_surroundings(self._take.recorded_choices, self._rules.settings.root)
            drifts = [drift.with_machine(each, nearest, elsewhere) for each in drifts]
            return Explanation(drifts or [Drift(f"{name} changed")], nearest, is_edit)
        return Explanation([Drift(f"{name} is made that was not recorded")])

    def _candidates(self, channel: Channel, request: Request, *, used: bool = False) -> Collection[Exchange]:
        """The exchanges to compare a request with. They are narrowed only after a miss, so no verdict depends on it."""
        exchanges = self._take.exchanges
        if channel not in self._missed or len(exchanges) <= _MOST_SCANNED:
            return exchanges if used else self._unused.values()
        in_order = exchanges[max(self._calls - 2, 0) : self._calls + _FEW]
        found: dict[int, Exchange] = {}
        for group in (*self._index.alike(request), () if used else self._unused.values(), in_order):
            fitting = (each for each in group if each.channel is channel and (id(each.request) in self._unused) != used)
            found |= {id(each): each for each in islice(fitting, _FEW)}
        return found.values()

    def _nearest(self, pairs: Sequence[NearMiss]) -> NearMiss:
        """The pair that goes to the same place and has the fewest messages and fields, and then words, apart."""

        def parts(side: Comparable) -> dict[int, Any]:
            shared = self._table.share([side.shape["to"], side.shape["query"], *outer_parts(side.shape["body"])])
            return {id(part): part for part in shared}

        def distance(pair: NearMiss) -> tuple[bool, int, int]:
            old = parts(pair.old)
            gone = [old[key] for key in old.keys() - new.keys()]
            added = [new[key] for key in new.keys() - old.keys()]
            return drift.differ_in_destination(pair), len(gone) + len(added), len(_words(gone) ^ _words(added))

        new = parts(pairs[0].new)
        return min(pairs, key=distance) if len(pairs) > 1 else pairs[0]

    @cached_property
    def _machine(self) -> MachineChanges:
        return machine_changes(self._take.recorded_choices)

    @cached_property
    def _index(self) -> _Index:
        return _Index(self._take.exchanges, self._table)

    @cached_property
    def _with_credentials(self) -> list[Any]:
        """The recorded messages and fields in which a credential is hidden."""
        parts = {id(part): part for each in self._take.exchanges for part in outer_parts(each.request.body)}
        return [part for part in parts.values() if CREDENTIAL in quick_dumps([part])]

    @cached_property
    def _table(self) -> MessageTable:
        table = MessageTable()
        for exchange in self._take.exchanges:
            table.share(exchange.request.body, keep=True)
        return table

    def _first_match(self, exchanges: Collection[Exchange], channel: Channel, request: Request) -> Exchange | None:
        identical = (each for each in exchanges if each.channel is channel and is_identical(each.request, request))
        return next(identical, None) or self._find_similar(exchanges, channel, request)

    def _noting(self, changed: Sequence[str], exchange: Exchange) -> Exchange | None:
        """Return the exchange in a check replay, and note what varies. Some headers count even so."""
        if self.varied is None or not COUNTED_HEADERS.isdisjoint(changed):
            return None
        position = next(at for at, other in enumerate(self._take.exchanges) if other is exchange)
        self.varied.setdefault(position, set()).update(changed)
        return exchange

    def _find_similar(self, unused: Collection[Exchange], channel: Channel, request: Request) -> Exchange | None:
        # Credentials stay in for matching, so that it never depends on which ones this machine holds.
        with_credentials = self._compare(unused, channel, request, self._redactor.without(secrets=True))
        if found := next(filter(_matches, with_credentials), None):
            # Results show requests, and this machine may have no other way to know these for secrets.
            if not is_identical(found.old.request, found.new.request):
                self._redactor.saw_credentials(found.matcher.credentials(found.old.shape, found.new.shape))
        else:
            # In a longer text, a credential that holds a space, a quote or an `&` has no end that matching could find.
            self._rules.secrets.read_environment()
            self._redactor.learn(request, Reply())
            found = next(filter(_matches, self._compare(unused, channel, request, self._redactor)), None)
        if found and not self._to_this_home:
            self._note_home(found, request)
        return found.recorded if found else None

    def _note_home(self, match: NearMiss, request: Request) -> None:
        """Note whether two requests that match differ in the home folder. One that is written in the code does not."""
        was = self._take.recorded_choices.get(f"{MACHINE_PREFIX}home", "")
        if now := match.matcher.machine.get(was):
            written = quick_dumps(was)[1:-1]
            if quick_dumps(match.recorded.request.body).count(written) != quick_dumps(request.body).count(written):
                self._to_this_home = Redactor(None, [], "", {now: was})

    def _learn_secrets(self, request: Request) -> None:
        """Learn the secrets in a refused request from what the recorded ones hid, since results show that request."""
        self._rules.secrets.read_environment()
        self._redactor.learn(request, Reply())
        with_credentials = self._redactor.without(secrets=True).request(request)
        self._redactor.saw_credentials(credentials_by_line(self._with_credentials, with_credentials.body))

    def _compare(
        self, exchanges: Iterable[Exchange], channel: Channel, request: Request, redactor: Redactor
    ) -> Iterator[NearMiss]:
        """Yield the redacted request paired with each of the exchanges that has its channel and its kind."""
        alike = [other for other in exchanges if other.channel is channel and other.request.kind is request.kind]
        if not alike:
            return
        new = Comparable(self._with_own_placeholders(redactor.request(request)), self._rules.ignore, self._table)
        real = (datetime.now().astimezone(), datetime.fromtimestamp(self._began, UTC).astimezone())
        now = tuple(dict.fromkeys((*real, self._rules.since, *map(in_trial_time, real))))
        host = "" if request.api else host_of(new.request)
        for exchange in alike:
            old = self._comparable(exchange)
            if host and host_of(old.request) not in ("", host) and self._rules.marker.has_moved(exchange, request):
                old = Comparable(at_host(old.request, host), self._rules.ignore, self._table)
            then = [datetime.fromisoformat(at) for at in (exchange.at, self._take.at, self._take.since) if at]
            matcher = Matcher(then, now, bool(request.api), self._machine, may_stand_in=self._redactor.may_stand_in)
            yield NearMiss(exchange, matcher, old, new)

    def _comparable(self, exchange: Exchange) -> Comparable:
        if id(exchange) not in self._recorded:
            request = exchange.request
            if self._redactor.patterns:  # The take may be older than a pattern.
                request = self._redactor.without(secrets=True).request(request)
            self._recorded[id(exchange)] = Comparable(request, self._rules.ignore, self._table)
        return self._recorded[id(exchange)]

    def _with_own_placeholders(self, request: Request) -> Request:
        """The request with the take's placeholders in place of those that came from a shared reply."""
        choices = self._take.recorded_choices
        if not any(name.startswith(ALIAS_PREFIX) for name in choices):
            return request

        def own(text: str) -> str:
            return PLACEHOLDER.sub(lambda match: choices.get(ALIAS_PREFIX + match[0], match[0]), text)

        return replace(request, url=own(request.url), body=self._table.map(request.body, own, ALIAS_PREFIX))


def is_identical(old: Request, new: Request) -> bool:
    """Whether two requests are the same, but for a model's base URL. This quick test settles nearly every call."""
    if not is_same(old.body, new.body) or _how_sent(old) != _how_sent(new):
        return False
    return old.url == new.url or destination(old.kind, old.url, old.api) == destination(new.kind, new.url, new.api)


def _matches(pair: NearMiss) -> bool:
    return is_identical(pair.old.request, pair.new.request) or pair.is_forgiven()


def _words(value: Any) -> set[str]:
    return set(quick_dumps(value).replace("\\n", " ").replace('"', " ").split())


def alias_choices(own: Redactor, shared: Redactor, shared_exchanges: Iterable[Exchange]) -> Choices:
    """A take's choices for the values that `own` has hidden and that a shared reply, redacted or not, holds too.

    Each file has its own salt, so a value that the agent passes on from a shared reply has two placeholders.
    """
    pairs = own.placeholders_in(shared)
    replies = quick_dumps([shared.exchange(exchange).reply for exchange in shared_exchanges]) if pairs else ""
    return {ALIAS_PREFIX + theirs: ours for ours, theirs in pairs.items() if theirs in replies}
