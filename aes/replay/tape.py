"""The per-trial object through which every exchange passes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from datetime import UTC, datetime
from threading import RLock
from typing import Any, NoReturn

from msgspec.structs import replace

from aes import providers
from aes.data.exchange import Channel, Ending, Exchange, Kind, Reply, Request
from aes.data.result import Drift, Key
from aes.data.text import count, dumps, quick_dumps
from aes.redaction.redactor import HIDDEN, Redactor
from aes.replay import drift
from aes.replay.current import Abort, Miss, on
from aes.replay.match import Comparison, Difference, is_identical, shape
from aes.replay.rules import Rules
from aes.replay.take import Take

EVERYTHING = frozenset(Channel)
PROJECT, WORKSPACE = "<aes:project>", "<aes:workspace>"
_NO_TAKE = Take()
_UNOWNED = (
    "A thread that belongs to no trial called a model, so that call is in no transcript and no check sees it. "
    "Hand work to such a thread through a ThreadPoolExecutor, or with contextvars.copy_context()."
)


class Tape:
    """Answers calls from a take, or lets them go live and keeps what came back.

    A channel that is not in `live` is replayed strictly. On a live one, model calls that still match
    the take are reused. A plain live run is a tape with no take.
    """

    def __init__(
        self,
        rules: Rules,
        take: Take | None = None,
        live: Collection[Channel] = EVERYTHING,
        salt: str = "",
        key: Key | None = None,
    ) -> None:
        self.rules, self.recorded, self.live, self.key = rules, take or _NO_TAKE, live, key
        self.redactor = Redactor(rules.secrets, rules.patterns, salt, {PROJECT: rules.root} if rules.root else {})
        self._began = time.time()
        self.turn = 1
        self.exchanges: list[Exchange] = []
        self.paid: list[Exchange] = []
        self.reused: list[Exchange] = []
        self.misses: dict[Channel, list[Drift]] = {}
        self.volatile: Difference | None = None
        """The first value that kept a request from matching."""
        self.warnings: list[str] = []
        self.answers_only = False
        """The agent gave answers from a `Replayer`."""
        self.unrecordable = ""
        """Why this trial cannot be saved, if it cannot."""
        self.pins: dict[str, str] = {}
        self.waited = 0.0
        """Seconds spent on `rate_limit`, which are not the agent's."""
        self.in_flight: list[Callable[[], None]] = []
        """For each live call that has not ended, what ends it as it stands."""
        self.on_close: list[Callable[[], None]] = []
        self.closed = False
        self._unused = list(self.recorded.exchanges)
        self._lock = RLock()

    @property
    def is_shared(self) -> bool:
        return self.rules.shared is self

    @property
    def started(self) -> datetime:
        return datetime.fromtimestamp(self._began, UTC).astimezone()

    def replays(self, channel: Channel) -> bool:
        return channel not in self.live

    def hide_workspace(self, path: str) -> None:
        self.redactor.paths = {**self.redactor.paths, WORKSPACE: path}
        self.redactor.known[WORKSPACE] = path

    def pin(self, name: str, default: str) -> str:
        """A choice that stays as it was when the take was recorded."""
        return self.pins.setdefault(name, self.recorded.pins.get(name, default))

    def play(self, channel: Channel, request: Request) -> tuple[Exchange, bool]:
        """The exchange for a request, and whether it is answered already.

        If it is not, the caller makes the real call and fills in the reply. Raises `Miss` or `Abort`
        where the call must not be made.
        """
        with self._lock:
            if self.closed:
                self._refuse_late(drift.describe(request))
            replaying = self.replays(channel)
            if self.is_shared and request.api in providers.DECODERS and not self.rules.is_shared(request.url):
                for tape in list(self.rules.open_tapes):
                    tape.warn(_UNOWNED)
            if self.redactor.patterns:
                self.redactor.without(secrets=True).request(request)
            found = self._find(channel, request) if replaying or _is_reusable(request) else None
            reply = found and self._restored(found.reply)
            if found and reply and (replaying or _is_sound(found, reply)):
                if not self.is_shared:
                    self._unused = [exchange for exchange in self._unused if exchange is not found]
                exchange = Exchange(seconds=found.seconds, cost=found.cost, request=request, reply=reply)
                if not replaying:
                    self.reused.append(exchange)
            elif replaying:
                raise self.miss(channel, *self._explain(channel, request))
            else:
                found, exchange = None, Exchange(request=request)
                self.paid.append(exchange)
            exchange.channel, exchange.turn = channel, self.turn
            if self.live:
                exchange.at = datetime.now().astimezone().isoformat(timespec="seconds")
            if self.live or not self.is_shared:
                self.exchanges.append(exchange)
            return exchange, found is not None

    async def call(self, channel: Channel, request: Request, live: Callable[[], Awaitable[Any]]) -> Exchange:
        """Record or replay a call that is not HTTP. `live` returns JSON, and is not recorded inside."""
        exchange, answered = self.play(channel, request)
        await asyncio.sleep(0 if answered or request.kind is not Kind.MODEL else self.wait_for_turn())
        if not answered:
            started = time.monotonic()
            try:
                with on(None):
                    exchange.reply = Reply(json=await live())
            except BaseException:
                self.exchanges = [other for other in self.exchanges if other is not exchange]
                raise
            exchange.seconds = round(time.monotonic() - started, 3)
        return exchange

    def wait_for_turn(self) -> float:
        wait = self.rules.wait_for_turn()
        self.waited += wait
        return wait

    def miss(self, channel: Channel, *drifts: Drift) -> BaseException:
        """Make the trial stale, and return what to raise. Only the first miss is an ordinary exception."""
        with self._lock:
            again = channel in self.misses
            self.misses.setdefault(channel, list(drifts))
        if self.is_shared:  # Nobody knows whose call it was.
            for tape in list(self.rules.open_tapes):
                tape.misses.setdefault(Channel.AGENT, list(drifts))
        message = f"aes has no recorded answer: {drifts[0].cause}"
        return Abort(message) if again and channel is Channel.AGENT and not self.is_shared else Miss(message)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def leftovers(self) -> list[Drift]:
        if not self._unused or not self.replays(Channel.AGENT):
            return []
        names = dict.fromkeys(drift.describe(e.request) for e in self._unused if e.channel is Channel.AGENT)
        return [Drift(f"{name} was recorded, but is no longer made") for name in names]

    def settle(self) -> None:
        """End the calls that the agent left unfinished when it answered."""
        for abandon in list(self.in_flight):
            abandon()

    def close(self) -> None:
        self.closed = True
        self.settle()
        while self.on_close:
            self.on_close.pop()()
        self.rules.open_tapes.discard(self)
        for exchange in self.exchanges:
            # A model call that replayed holds no credential that the recording did not, but in its URL.
            if self.live or not exchange.request.api or "?" in exchange.request.url:
                self.redactor.learn(exchange.request, exchange.reply)

    def redacted(self) -> tuple[Exchange, ...]:
        """The exchanges as they may be stored."""
        exchanges, redactor = list(self.exchanges), self.redactor
        self.rules.secrets.read_environment()
        for exchange in exchanges:  # A late exchange may reveal that something in an early one is a secret.
            redactor.learn(exchange.request, exchange.reply)
        return tuple(replace(e, request=redactor.request(e.request), reply=redactor.reply(e.reply)) for e in exchanges)

    def holds_unredacted(self) -> bool:
        """Whether the take is older than a pattern that would have hidden some of it."""
        redactor = Redactor(None, self.rules.patterns, "", {})
        return any(
            redactor.request(e.request) != e.request or redactor.reply(e.reply) != e.reply
            for e in self.recorded.exchanges
        )

    def _refuse_late(self, what: str) -> NoReturn:
        if self.key:
            self.rules.late.setdefault(self.key, self.redactor.text(what))
        raise Abort(f"aes refused {what}: its trial has ended")

    def _restored(self, reply: Reply) -> Reply:
        text = "".join([*reply.text, *reply.headers.values(), quick_dumps(reply.json)])
        if "<aes:" not in text:
            return reply
        restore = self.redactor.restore
        return replace(
            reply,
            json=json.loads(restore(dumps(reply.json))),
            text=[restore(piece) for piece in reply.text],
            headers={name: restore(value) for name, value in reply.headers.items()},
        )

    def _find(self, channel: Channel, request: Request) -> Exchange | None:
        for exchange in self._unused:
            if exchange.channel is channel and is_identical(exchange.request, request):
                return exchange
        for exchange, comparison, old, new in self._compared(self._unused, channel, request):
            if next(comparison.differences(old, new), None) is None:
                return exchange
        return None

    def _compared(
        self, exchanges: Collection[Exchange], channel: Channel, request: Request, *, shown: bool = False
    ) -> Iterator[tuple[Exchange, Comparison, dict[str, Any], dict[str, Any]]]:
        candidates = [e for e in exchanges if e.channel is channel and e.request.kind is request.kind]
        if not candidates:
            return
        # Credentials stay in for matching, so that it never depends on which ones this machine holds.
        new = shape(self.redactor.without(secrets=not shown).request(request), self.rules.ignore)
        now = (datetime.now().astimezone(), self.started, self.rules.since)
        for exchange in candidates:
            then = [datetime.fromisoformat(at) for at in (exchange.at, self.recorded.at, self.recorded.since) if at]
            old = shape(exchange.request, self.rules.ignore)
            yield exchange, Comparison(then, now, bool(request.api)), old, new

    def _explain(self, channel: Channel, request: Request) -> list[Drift]:
        self.rules.secrets.read_environment()
        name = self.redactor.text(drift.describe(request))
        ranked = []
        for exchange, comparison, old, new in self._compared(self.recorded.exchanges, channel, request, shown=True):
            found = list(comparison.differences(old, new))
            if not found:
                times = sum(e.request == exchange.request for e in self.recorded.exchanges)
                return [Drift(f"{name} was recorded {count(times, 'time')}, and is now made {times + 1} times")]
            if any(exchange is other for other in self._unused):
                ranked.append(((old["to"] != new["to"], len(found)), found[0], old, new, comparison))
        if ranked:
            (elsewhere, changes), first, old, new, comparison = min(ranked, key=lambda entry: entry[0])
            if not elsewhere or changes == 1:
                self.volatile = self.volatile or first
                return drift.explain(self.redactor.request(request), old, new, comparison)
        return [Drift(f"{name} is made that was not recorded")]


def _is_reusable(request: Request) -> bool:
    """Only model calls: tools must all run for real, so that they see a consistent world."""
    return request.kind is Kind.MODEL or request.api in providers.DECODERS


def _is_sound(exchange: Exchange, reply: Reply) -> bool:
    call = providers.read_call(exchange)
    return reply.ending is Ending.WHOLE and not (call and call.error) and not HIDDEN.search(dumps(reply))
