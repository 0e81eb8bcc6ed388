"""The object through which every exchange of one trial passes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from threading import RLock
from typing import Final, Protocol, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.group import TapeGroup
from aes.capture.policy import Live, Refuse, Replay, Send, Serve, ServeNearest, TapePolicy
from aes.core.errors import Abort, Miss
from aes.core.exchange import Channel, Exchange, Request
from aes.core.result import Drift, Key
from aes.core.transcript import BlindSpot, Hidden, ToolRun
from aes.core.unwinding import past_handlers
from aes.recording import drift
from aes.recording.lookup import Lookup, Rules
from aes.recording.match import NearMiss
from aes.recording.take import Take
from aes.redaction.redactor import Redactor

WORKSPACE = "<aes:workspace>"
SECONDS_AFTER_A_MISS = 0.5
"""For an agent to end by itself, before it is stopped."""


class Children(Protocol):
    """The processes that a trial has started."""

    async def finish(self) -> None:
        """Wait for those that should end with the trial, tell the tape what is amiss, and refuse later calls."""


C = TypeVar("C", bound=Children)


class Period(Struct, frozen=True):
    """When a call was under way, on the monotonic clock."""

    start: float
    end: float = math.inf


class Tape:
    """Carries out its policy's decision on each request, and keeps what happened.

    Any thread of the trial may use it. Only its own methods change its state, with one exception: whoever
    makes a real call fills in the exchange that `play` gave it.
    """

    def __init__(
        self,
        rules: Rules,
        policy: TapePolicy,
        *,
        salt: str = "",
        key: Key | None = None,
        group: "TapeGroup[Tape] | None" = None,
        watcher: "Tape | None" = None,
    ) -> None:
        """`watcher` is for a side tape: the trial's own, which must learn of what goes wrong on it."""
        self.rules: Final = rules
        self.recorded: Final = policy.take
        """The take that calls are answered from. It is empty in a plain live run."""
        self.is_offline: Final = not policy.live_channels
        """Whether nothing at all may reach the world."""
        self.changes_model: Final = policy.changes_model
        self.invented: Final = policy.invented
        self._policy = policy
        self._key = key
        self._group = group or TapeGroup()
        self._redactor = rules.redactor(salt)
        self._began = time.time()
        self._lookup = Lookup(policy.take, rules, self._redactor, self._began)
        self._lock = RLock()
        self._turn = 1
        self._exchanges: list[Exchange] = []
        self._paid: list[Exchange] = []
        self._reused: list[Exchange] = []
        self._changed: list[Request] = watcher._changed if watcher and self.changes_model else []
        self._misses: dict[Channel, Sequence[Drift]] = watcher._misses if watcher and self.changes_model else {}
        self._near_misses: list[NearMiss] = []
        self._warnings: list[str] = []
        self._pins: dict[str, str] = {}
        self._answers_only = False
        self._unrecordable = ""
        self._waited = 0.0
        self._in_flight: list[Callable[[], None]] = []
        self._periods: dict[int, Period] = watcher._periods if watcher else {}
        self._blind_spots: list[BlindSpot] = []
        self._tool_runs: list[ToolRun] = []
        self._side_tapes: list[Tape] = []
        self._closed = False
        self._missed_at: float | None = None
        self._refused: Request | None = None
        self._harness_errors: list[str] = watcher._harness_errors if watcher else []
        self._children: Children | None = None

        # What happened, for reading. These follow the collections above, which are never replaced.
        self.exchanges: Final[Sequence[Exchange]] = self._exchanges
        """Every call, in the order made, and not redacted."""
        self.tool_runs: Final[Sequence[ToolRun]] = self._tool_runs
        """The calls of watched tools, in the order begun, and not redacted."""
        self.paid: Final[Sequence[Exchange]] = self._paid
        """The calls that went out."""
        self.reused: Final[Sequence[Exchange]] = self._reused
        """The calls that were served from the take, although they could have gone out."""
        self.changed: Final[Sequence[Request]] = self._changed
        """The requests that the policy sent in place of the agent's, on side tapes too."""
        self.misses: Final[Mapping[Channel, Sequence[Drift]]] = self._misses
        """For each channel that missed, why it first did."""
        self.near_misses: Final[Sequence[NearMiss]] = self._near_misses
        """The requests that did not match, and that were like one which was recorded."""
        self.warnings: Final[Sequence[str]] = self._warnings
        self.recorded_choices: Final[Mapping[str, str]] = self._pins

    # What the tape was made with

    @property
    def redactor(self) -> Redactor:
        return self._redactor

    @property
    def shared(self) -> "Tape | None":
        """The project-wide tape, where there is one."""
        return self._group.shared

    @property
    def started(self) -> datetime:
        return datetime.fromtimestamp(self._began, UTC).astimezone()

    def replays(self, channel: Channel) -> bool:
        return channel not in self._policy.live_channels

    # Calls

    def play(self, channel: Channel, request: Request) -> tuple[Exchange, bool]:
        """The exchange for a request, and whether it is answered already.

        If it is not, the caller makes the real call and fills in the reply. It sends the exchange's request,
        which the policy may have changed. Raises `Miss` or `Abort` where the call must not be made.
        """
        with self._lock:
            if self._closed:
                raise past_handlers(self.refuse_late(drift.describe(request)))
            request = self._lookup.shared(request)
            if self._redactor.patterns:  # A redacted value that the request holds can be put back into replies.
                self._redactor.without(secrets=True).request(request)
            decision = self._policy.decide(channel, request, lambda: self._search(channel, request))
            if isinstance(decision, Refuse | ServeNearest):
                decision = self._unmatched(channel, request, decision)
            if isinstance(decision, Send) and decision.changed:
                request = decision.changed
                self._changed.append(request)
            exchange = Exchange(channel=channel, turn=self._turn, request=request)
            if not self.is_offline:
                exchange.at = datetime.now().astimezone().isoformat(timespec="seconds")
            if isinstance(decision, Serve):
                self._serve(exchange, decision)
            else:
                self._paid.append(exchange)
            if not self.replays(channel):
                now = time.monotonic()
                served = isinstance(decision, Serve)
                self._periods[id(exchange)] = Period(now, now + exchange.seconds) if served else Period(now)
            self._add(exchange)
            return exchange, isinstance(decision, Serve)

    def _search(self, channel: Channel, request: Request) -> Serve | None:
        found = self._lookup.find(channel, request)
        return Serve(found, self._redactor.restore_reply(found.reply)) if found else None

    def _unmatched(self, channel: Channel, request: Request, decision: Refuse | ServeNearest) -> Serve:
        if isinstance(decision, Refuse) and decision.reason:
            raise self.miss(channel, Drift(decision.reason))
        explanation = self._lookup.explain(channel, request)
        nearest = explanation.nearest
        if nearest:
            self._near_misses.append(nearest)
        if nearest is None or isinstance(decision, Refuse):
            if channel is Channel.AGENT and not self.is_stale:
                self._refused = request
            raise past_handlers(self.miss(channel, *explanation.drifts))
        return Serve(nearest.recorded, self._redactor.restore_reply(nearest.recorded.reply))

    def _serve(self, exchange: Exchange, decision: Serve) -> None:
        exchange.reply = decision.reply
        exchange.seconds = decision.recorded.seconds
        exchange.cost = decision.recorded.cost
        self._use_up(decision.recorded)
        if not self.replays(exchange.channel):
            self._reused.append(exchange)
        elif exchange.request.api != decision.recorded.request.api:  # The take is older than its API's decoder.
            exchange.request = replace(exchange.request, api=decision.recorded.request.api)

    def _use_up(self, recorded: Exchange) -> None:
        self._lookup.use_up(recorded)

    def _add(self, exchange: Exchange) -> None:
        self._exchanges.append(exchange)

    def withdraw(self, exchange: Exchange) -> None:
        """Forget a call that raised in place of answering."""
        with self._lock:
            self._exchanges[:] = [other for other in self._exchanges if other is not exchange]

    def wait_for_turn(self) -> float:
        """The seconds that a live model call must wait to keep to `rate_limit`."""
        wait = self.rules.wait_for_turn()
        self._waited += wait
        return wait

    def call_began(self, abandon: Callable[[], None]) -> None:
        """Note a real call that is under way. `abandon` ends it as it stands, and then calls `call_ended`."""
        self._in_flight.append(abandon)

    def call_ended(self, abandon: Callable[[], None], exchange: Exchange) -> None:
        self._periods[id(exchange)] = Period(self._periods[id(exchange)].start, time.monotonic())
        self._in_flight.remove(abandon)

    def settle(self) -> None:
        """End the calls that the agent left unfinished when it answered."""
        for abandon in list(self._in_flight):
            abandon()

    def miss(self, channel: Channel, *drifts: Drift) -> BaseException:
        """Make the trial stale, and return what to raise. Only the agent's first miss is an ordinary exception."""
        with self._lock:
            again = channel in self._misses
            self._misses.setdefault(channel, drifts)
            if channel is Channel.AGENT and not again:
                self._missed_at = time.monotonic()
        message = f"aes has no recorded answer: {drifts[0].cause}"
        return Abort(message) if again and channel is Channel.AGENT else Miss(message)

    def refuse_late(self, what: str) -> BaseException:
        """Lay a call that came after the trial at its case's door, and return what to raise."""
        if self._key and not self.is_stale:  # A stale trial was cut short, so its threads are bound to be late.
            self._group.note_late_call(self._key, self._redactor.text(what))
        return Abort(f"aes refused {what}: its trial has ended")

    # What the trial tells the tape

    def begin_turn(self, number: int) -> None:
        self._turn = number

    def hide_workspace(self, path: str) -> None:
        self._redactor.add_path(WORKSPACE, path)

    def pin(self, name: str, default: str) -> str:
        """A choice that stays as it was when the take was recorded."""
        return self._pins.setdefault(name, self.recorded.recorded_choices.get(name, default))

    def set_pin(self, name: str, value: str) -> None:
        """Record a choice, whatever it was before."""
        self._pins[name] = value

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)

    def note_blind_spot(self, spot: BlindSpot) -> None:
        """Something happened in the current turn that its exchanges do not show."""
        with self._lock:
            self._blind_spots.append(spot)
        if self.changes_model and Hidden.MODEL_CALLS in spot.hides and spot.hides_any_call:
            self.miss(Channel.AGENT, Drift(f"{spot.reason}, and aes cannot change its model. {spot.remedy}"))

    def take_blind_spots(self) -> list[BlindSpot]:
        """Those noted since the last turn's were taken."""
        with self._lock:
            taken = self._blind_spots
            self._blind_spots = []
        return taken

    def note_tool_run(self, run: ToolRun) -> None:
        """A watched tool begins to run. After the trial, that makes the case red."""
        with self._lock:
            if self._closed:
                self.refuse_late(f"a call of tool `{run.call.name}`")
                return
            run.after = self._exchanges[-1] if self._exchanges else None
            self._tool_runs.append(run)

    def refuse_saving(self, reason: str) -> None:
        self._unrecordable = reason

    def fail(self, reason: str) -> None:
        """Make the trial an error, whatever the agent does next."""
        self._harness_errors.append(reason)

    def children(self, make: Callable[["Tape"], C]) -> C:
        """The trial's one record of its processes, which is made when the first starts."""
        with self._lock:
            self._children = self._children or make(self)
            return cast(C, self._children)

    async def finish_children(self) -> None:
        for tape in (*self._side_tapes, self):
            if tape._children:
                await tape._children.finish()

    def remnant(self) -> "Tape":
        """A closed tape that holds nothing. It refuses and reports late calls, as this one would."""
        remnant = Tape(self.rules, Replay(Take()), key=None if self.is_stale else self._key, group=self._group)
        remnant.close()
        return remnant

    def note_answers_only(self) -> None:
        """The agent's answers stand in for its calls."""
        self._answers_only = True

    def side_tape(self, channel: Channel = Channel.AGENT) -> "Tape":
        """A live tape for a channel's calls that are watched but never stored. It closes with this one."""
        changes_model = self.changes_model and channel is Channel.AGENT
        policy = self._policy if changes_model else Live()
        side = Tape(self.rules, policy, key=self._key, group=self._group, watcher=self)
        self._side_tapes.append(side)
        return side

    def count_as_paid(self, exchanges: Sequence[Exchange]) -> None:
        """Take on the cost and the faults of calls that were made on a side tape."""
        self._paid += exchanges

    def close(self) -> None:
        """From now on, a call is refused and makes the case red."""
        self._closed = True
        self.settle()
        while self._side_tapes:
            self._side_tapes.pop().close()
        self._group.remove(self)
        for exchange in list(self._exchanges):  # A thread that was left behind may withdraw one.
            # A model call that replayed holds no credential that the recording did not, but in its URL.
            if not self.is_offline or not exchange.request.api or "?" in exchange.request.url:
                self._redactor.learn(exchange.request, exchange.reply)

    # What happened

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def has_children(self) -> bool:
        return self._children is not None

    def calls_made(self) -> Sequence[Exchange]:
        """The exchanges, with those of side tapes that count as paid."""
        return list({id(exchange): exchange for exchange in (*self._exchanges, *self._paid)}.values())

    def period_of(self, exchange: Exchange) -> Period | None:
        """None for a call that was replayed."""
        return self._periods.get(id(exchange))

    @property
    def refused(self) -> Request | None:
        """The agent's request that made the trial stale, not redacted."""
        return self._refused

    @property
    def is_stale(self) -> bool:
        """Whether a call of the agent's has missed."""
        return self._missed_at is not None

    @property
    def must_stop(self) -> bool:
        """Whether the agent has had its time to end after a miss."""
        return self._missed_at is not None and time.monotonic() - self._missed_at > SECONDS_AFTER_A_MISS

    @property
    def harness_error(self) -> str:
        """The first reason that `fail` was given. Empty where there is none."""
        return self._harness_errors[0] if self._harness_errors else ""

    @property
    def answers_only(self) -> bool:
        return self._answers_only

    @property
    def unrecordable(self) -> str:
        """Why this trial cannot be saved. Empty where it can."""
        return self._unrecordable

    @property
    def waited(self) -> float:
        """Seconds spent on `rate_limit`, which are not the agent's."""
        return self._waited

    def leftovers(self) -> list[Drift]:
        """In replay, the agent's recorded calls that it did not make."""
        return self._lookup.leftovers() if self.replays(Channel.AGENT) else []

    def redacted(self) -> tuple[Exchange, ...]:
        """The exchanges as they may be stored."""
        exchanges = list(self._exchanges)
        redactor = self._redactor
        self.rules.secrets.read_environment()
        for exchange in exchanges:  # A late exchange may reveal that something in an early one is a secret.
            redactor.learn(exchange.request, exchange.reply)
        return tuple(map(redactor.exchange, exchanges))

    def holds_unredacted(self) -> bool:
        """Whether the take is older than a pattern that would have hidden some of it."""
        redactor = Redactor(None, self.rules.patterns, "", {})
        return any(redactor.exchange(exchange) != exchange for exchange in self.recorded.exchanges)
