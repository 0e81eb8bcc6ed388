"""The settings as tapes need them, and what all the tapes of a session learn together."""

import contextlib
import fnmatch
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from aes.core.exchange import Channel, Exchange, Reply, Request
from aes.core.pool import is_same
from aes.core.result import Drift
from aes.core.text import count
from aes.core.wall_clock import in_trial_time
from aes.providers.environment import is_sign_in
from aes.recording import drift
from aes.recording.match import (
    Compared,
    Difference,
    Ignore,
    MachineChange,
    Matcher,
    NearMiss,
    credentials_by_line,
    credentials_in,
    is_identical,
    with_own_placeholders,
)
from aes.recording.take import Take
from aes.redaction.redactor import PROJECT, Redactor
from aes.redaction.secrets import Secrets
from aes.settings import Settings


def _globs(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or r"(?!)")


class Rules:
    """Raises `InvalidInput` for a mistake in `ignore`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Recordings leave the project's path out. But a root such as /app is also ordinary text, in a URL for one.
        self._paths = {PROJECT: settings.root.as_posix()} if len(settings.root.parts) > 2 else {}
        self.ignore = Ignore(settings)
        self.patterns = [re.compile(pattern) for pattern in settings.redact]
        self.secrets = Secrets()
        for model in settings.models.values():
            self.secrets.add(os.environ.get(model.api_key_env or "", ""))
        self.since = datetime.now().astimezone()
        self._shared = _globs(settings.shared_requests)
        self._expected = _globs(settings.expected_errors)
        self._hosts = _globs([host.lower() for host in settings.allow_hosts])
        self._next_call = 0.0
        self._lock = threading.Lock()

    def redactor(self, salt: str = "") -> Redactor:
        """A redactor for one trial. With one salt, a redacted value always gets the same placeholder."""
        return Redactor(self.secrets, self.patterns, salt, self._paths)

    def allows(self, host: str, port: int | None) -> bool:
        """Whether `allow_hosts` names this host, as `name` or `name:port`."""
        return bool(self._hosts.match(host.lower()) or self._hosts.match(f"{host.lower()}:{port}"))

    def is_shared(self, url: str) -> bool:
        return bool(self._shared.match(url.partition("?")[0]))

    def expects_error(self, exchange: Exchange) -> bool:
        """Whether `expected_errors` names this call, as `URL` or `STATUS URL`."""
        url = exchange.request.url.partition("?")[0]
        return bool(self._expected.match(url) or self._expected.match(f"{exchange.reply.status} {url}"))

    def wait_for_turn(self) -> float:
        """The seconds that a live model call must wait to keep to `rate_limit`."""
        if not self.settings.rate_limit:
            return 0.0
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_call)
            self._next_call = start + 60 / self.settings.rate_limit
        return start - now


class Explanation(Struct, frozen=True):
    """Why a request matches no recorded one."""

    drifts: list[Drift]
    nearest: NearMiss | None = None


class _Candidate(Struct, frozen=True):
    """A recorded exchange, ready to be compared with a new request."""

    exchange: Exchange
    matcher: Matcher
    old: Compared
    new: Compared

    def matches(self) -> bool:
        return self.old.is_identical_to(self.new) or self.matcher.matches(self.old.shape, self.new.shape)

    def differences(self) -> Iterator[Difference]:
        return self.matcher.differences(self.old.shape, self.new.shape)

    def credentials(self) -> Iterable[str]:
        """For one that matches."""
        return () if self.old.is_identical_to(self.new) else credentials_in(self.old.shape, self.new.shape)


class Lookup:
    """A take's exchanges, and which of them one trial has yet to use. The order of calls does not count."""

    def __init__(self, take: Take, rules: Rules, redactor: Redactor, began: float) -> None:
        self._take = take
        self._rules = rules
        self._redactor = redactor
        self._began = began
        self._unused = list(take.exchanges)
        self._machine = MachineChange(take.recorded_choices)
        self._compared: dict[int, Compared] = {}
        """The take's requests, by their exchanges' ids."""
        self._is_in_pool = False
        self._has_moved = False
        """A request has shown that the agent describes this machine, which is not the take's."""

    def shared(self, request: Request) -> Request:
        """The same request. Whatever the take or an earlier call has too is in it as that very object."""
        for exchange in self._unused:
            if is_same(exchange.request.body, request.body):
                return replace(request, body=exchange.request.body)
        with contextlib.suppress(RecursionError):
            if not self._is_in_pool:
                self._is_in_pool = True
                for exchange in self._take.exchanges:
                    self._in_pool(exchange.request)
            return replace(request, body=self._redactor.pool.share(request.body))
        return request

    def _in_pool(self, recorded: Request) -> Request:
        return replace(recorded, body=self._redactor.pool.mapped(recorded.body, lambda leaf: leaf, "as recorded"))

    def find(self, channel: Channel, request: Request) -> Exchange | None:
        """An unused exchange that matches, with its reply as it would be on this machine."""
        found = self._matching(channel, request)
        if found is None or not self._machine:
            return found
        self._has_moved = self._has_moved or self._machine.moves_home(found.request, request)
        return replace(found, reply=self._machine.reply_as_here(found.reply, request)) if self._has_moved else found

    def _matching(self, channel: Channel, request: Request) -> Exchange | None:
        for exchange in self._unused:
            if exchange.channel is channel and is_identical(exchange.request, request):
                return exchange
        # Credentials stay in for matching, so that it never depends on which ones this machine holds.
        for candidate in self._candidates(self._unused, channel, request, self._redactor.without(secrets=True)):
            if candidate.matches():
                # Results show requests, and this machine may have no other way to know these for secrets.
                for credential in candidate.credentials():
                    self._rules.secrets.add(credential)
                return candidate.exchange
        # In a longer text, a credential that holds a space, a quote or an `&` has no end that matching could find.
        self._rules.secrets.read_environment()
        with_hidden = self._candidates(self._unused, channel, request, self._redactor)
        return next((candidate.exchange for candidate in with_hidden if candidate.matches()), None)

    def use_up(self, exchange: Exchange) -> None:
        self._unused = [other for other in self._unused if other.request is not exchange.request]

    def leftovers(self) -> list[Drift]:
        """The agent's recorded calls that were not made. A cloud's token may have been fetched by another trial."""
        unused = (exchange for exchange in self._unused if exchange.channel is Channel.AGENT)
        names = dict.fromkeys(
            drift.describe(exchange.request) for exchange in unused if not is_sign_in(exchange.request)
        )
        return [Drift(f"{name} was recorded, but is no longer made") for name in names]

    def explain(self, channel: Channel, request: Request) -> Explanation:
        """For a request that `find` did not find. The words are redacted."""
        self._learn_secrets(channel, request)
        name = self._redactor.text(drift.describe(request))
        near: list[tuple[_Candidate, int]] = []
        for candidate in self._candidates(self._take.exchanges, channel, request, self._redactor):
            if candidate.matches():
                times = sum(other.request == candidate.exchange.request for other in self._take.exchanges)
                return Explanation(
                    [Drift(f"{name} was recorded {count(times, 'time')}, and is now made {times + 1} times")]
                )
            if any(candidate.exchange is other for other in self._unused):
                near.append((candidate, sum(1 for _ in candidate.differences())))
        if near:
            nearest, differences = min(near, key=lambda pair: (_goes_elsewhere(pair[0]), pair[1]))
            if not _goes_elsewhere(nearest) or differences == 1:
                hidden = self._redactor.request(request)
                miss = NearMiss(hidden, nearest.exchange, nearest.matcher, nearest.old.shape, nearest.new.shape)
                return Explanation(drift.explain(channel, miss.request, miss.old, miss.new, miss.matcher), miss)
        return Explanation([Drift(f"{name} is made that was not recorded")])

    def _learn_secrets(self, channel: Channel, request: Request) -> None:
        """Results show a refused request, so what the recorded ones had hidden must be hidden in it too."""
        secrets = self._rules.secrets
        secrets.read_environment()
        self._redactor.learn(request, Reply())
        recorded = [other.request.body for other in self._unused if other.channel is channel]
        for credential in credentials_by_line(recorded, self._redactor.without(secrets=True).request(request).body):
            secrets.add(credential)

    def _candidates(
        self, exchanges: Sequence[Exchange], channel: Channel, request: Request, redactor: Redactor
    ) -> Iterator[_Candidate]:
        alike = [other for other in exchanges if other.channel is channel and other.request.kind is request.kind]
        if not alike:
            return
        hidden = with_own_placeholders(redactor.request(request), self._take.recorded_choices, redactor.pool)
        new = Compared(hidden, self._rules.ignore, redactor.pool)
        began = datetime.fromtimestamp(self._began, UTC).astimezone()
        real = (datetime.now().astimezone(), began)
        now = tuple(dict.fromkeys((*real, self._rules.since, *map(in_trial_time, real))))
        for exchange in alike:
            then = [datetime.fromisoformat(at) for at in (exchange.at, self._take.at, self._take.since) if at]
            yield _Candidate(exchange, Matcher(then, now, bool(request.api), self._machine), self._old(exchange), new)

    def _old(self, exchange: Exchange) -> Compared:
        if id(exchange) not in self._compared:
            redactor = self._redactor
            # The take may be older than a pattern.
            prepare = redactor.without(secrets=True).request if redactor.patterns else self._in_pool
            self._compared[id(exchange)] = Compared(prepare(exchange.request), self._rules.ignore, redactor.pool)
        return self._compared[id(exchange)]


def _goes_elsewhere(candidate: _Candidate) -> bool:
    return bool(candidate.old.shape["to"] != candidate.new.shape["to"])
