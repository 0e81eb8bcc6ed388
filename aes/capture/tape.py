"""The tape: the object through which every exchange of one trial passes, and to which its problems are reported."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from threading import RLock
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.patches import FAILURES
from aes.capture.policy import Live, Refuse, Replay, ReuseTools, Send, Serve, ServeNearest, TapePolicy
from aes.capture.soundness import Period, unanswered
from aes.capture.writes import CallOrder
from aes.core.errors import Abort, Miss
from aes.core.exchange import Channel, Exchange, Kind, Reply, Request
from aes.core.imports import own
from aes.core.problem import Problem, ProblemKind, unseen_tool_call
from aes.core.result import Drift, Key
from aes.core.threads import may_go_on
from aes.core.transcript import BlindSpot, Hidden, ToolRun
from aes.core.unwinding import reraised_if_swallowed
from aes.recording import drift
from aes.recording.headers import Sent, Varied
from aes.recording.lookup import ALIAS_PREFIX, Lookup, Rules, alias_choices, is_identical
from aes.recording.match import MACHINE_PREFIX, NearMiss, machine_choices
from aes.recording.take import Take, may_be_cached, take_id
from aes.redaction.redactor import CHOICE_PREFIX, Redactor

WORKSPACE = "<aes:workspace>"
HAND_OVER_WORK = "Hand work to such a thread through a ThreadPoolExecutor, or with contextvars.copy_context()"
SECONDS_AFTER_A_MISS = 0.5
"""How long an agent has to end by itself after a miss, before it is stopped."""
_SECONDS_FOR_THREADS = 2.0
_FIRST_CALLS = 20
_MISS_OF = {
    Channel.AGENT: ProblemKind.MISS,
    Channel.SIMULATOR: ProblemKind.SIMULATOR_MISS,
    Channel.JUDGE: ProblemKind.JUDGE_MISS,
}


class TrialLog(Struct, frozen=True, kw_only=True):
    """All that happened on a tape. Nothing in it is redacted."""

    problems: tuple[Problem, ...]
    """In the order reported. Blind spots are not among them, as they are in the transcript."""
    exchanges: tuple[Exchange, ...]
    """Every call, in the order made."""
    paid: tuple[Exchange, ...]
    """The calls that went out."""
    reused: tuple[Exchange, ...]
    """The calls that were served from the take, although they could have gone out."""
    changed_calls: int
    """How many requests the policy changed before it sent them."""
    near_misses: tuple[NearMiss, ...]
    varied: Varied
    """In a check replay, the headers that differed."""
    unused: tuple[Exchange, ...]
    """The take's calls that were not made."""
    tool_runs: tuple[ToolRun, ...]
    recorded_choices: Mapping[str, str]
    answers_only: bool
    recorded: Take
    """The take that calls were answered from."""
    is_replay: bool
    """Whether the agent's calls were replayed. The judges' may have been live all the same."""
    is_offline: bool
    started: datetime
    rules: Rules
    redactor: Redactor
    shared: "Tape | None"

    def first(self, kind: ProblemKind) -> Problem | None:
        return next((problem for problem in self.problems if problem.kind is kind), None)

    def take(self) -> Take:
        """The calls as a recording holds them, redacted. What came of the trial is left for the caller to add."""
        exchanges = self.redactor.exchanges(self.exchanges)
        old = self.recorded
        if self.is_replay:  # Only the judges' calls are new. The agent's stay as they were recorded.
            kept = (exchange for exchange in old.exchanges if exchange.channel is not Channel.JUDGE)
            exchanges = (*kept, *(exchange for exchange in exchanges if exchange.channel is Channel.JUDGE))
            prefixes = (MACHINE_PREFIX, ALIAS_PREFIX, CHOICE_PREFIX)
            choices = {name: value for name, value in old.recorded_choices.items() if name.startswith(prefixes)}
            # `aes redact` changes a take's text, and not its id.
            take = replace(old, id=old.id or take_id(exchanges))
        else:
            choices = machine_choices(exchanges, self.rules.settings.root) | self.redactor.choices()
            if self.shared and self.redactor.patterns:
                shared_calls = (*self.shared.recorded.exchanges, *self.shared.exchanges)
                choices |= alias_choices(self.redactor, self.shared.redactor, shared_calls)
            at = self.started.astimezone().isoformat(timespec="seconds")
            since = self.rules.since.isoformat(timespec="seconds")
            take = Take(id=take_id(exchanges), at=at, since=since, saw_children=True, saw_transports=True)
        choices = dict(sorted({**self.recorded_choices, **choices}.items()))
        return replace(take, recorded_choices=choices, exchanges=exchanges)


class Tape:
    """Carries out its policy's decision on each request, and keeps what happened.

    Capture code calls `play` for each request, and `report` or `refuse` for each problem. The runner calls `close`,
    and reads the `TrialLog`. Any thread of the trial may use a tape. Only its own methods change its state, except
    that whoever makes a real call fills in the exchange that `play` returned.
    """

    def __init__(
        self, rules: Rules, policy: TapePolicy, salt: str = "", key: Key | None = None, group: "TapeGroup | None" = None
    ) -> None:
        """`key` names the case against which a late call counts."""
        self.rules: Final = rules
        self.policy: Final = policy
        self.recorded: Final = policy.take
        """The take that calls are answered from. It is empty in a plain live run."""
        self.group: Final = group or TapeGroup(rules)
        self.redactor = rules.redactor(salt, policy.take.recorded_choices)
        self.closed = False
        self.is_stale = False
        """Whether a call of the agent's was refused, so that the trial is cut short."""
        self.refused: Request | None = None
        """The agent's request that first missed."""
        self.answers_only = False
        """Whether the agent's answers are recorded in place of its calls. The agent's adapter sets this."""
        self.must_run_alone = False
        """Whether a call or a connection may have been this trial's, or another's that ran beside it."""
        self.turn = 1
        """The number that new exchanges get. The conversation sets this."""
        self.waited = 0.0
        """Seconds spent waiting for `rate_limit`, which do not count as the agent's."""
        self.replay_seconds: Final[list[float]] = []
        """How long each turn took to replay. The conversation adds them."""
        self.exchanges: Final[list[Exchange]] = []
        """Every call so far, in the order made, and not redacted."""
        self.reused: Final[list[Exchange]] = []
        self.tool_runs: Final[list[ToolRun]] = []
        """The calls of watched tools, in the order begun."""
        self.problems: Final[dict[Problem, None]] = {}
        """An ordered set."""
        self._key = key
        self._salt = salt
        self.started: Final = datetime.now(UTC)
        self.lookup = Lookup(policy.take, rules, self.redactor, self.started.timestamp())
        if policy.is_check:
            self.lookup.varied = {}
        self._order = CallOrder(policy.take, rules.settings.root) if policy.is_plain_replay else None
        self._lock = RLock()
        self._paid: list[Exchange] = []
        self._periods: dict[int, Period] = {}
        """When each live call was under way, by its exchange's id."""
        self._in_flight: list[Callable[[], None]] = []
        self._changed_calls = 0
        self.near_misses: list[NearMiss] = []
        self._choices: dict[str, str] = {}
        self._blind_spots: list[BlindSpot] = []
        self._stop_at = math.inf
        self._side_tapes: list[Tape] = []
        self._trial: Tape | None = None
        """For a side tape, the trial's own."""
        self.routes: Final[list[Any]] = []
        """A `routes.Route` for each process that the trial has started. The proxy adds them."""

    def replays(self, channel: Channel) -> bool:
        return channel not in self.policy.live_channels

    # Calls

    def play(self, channel: Channel, request: Request, sent: Sent | None = None) -> tuple[Exchange, bool]:
        """Return the exchange for a request, and whether it is answered already.

        If it is not, the caller sends the exchange's request, which the policy may have changed, and fills in the
        reply. Raises `Miss` or `Abort` where the call must not be made.
        """
        with self._lock:
            if self.closed:
                raise self.refuse_late(drift.describe(request))
            request = self.lookup.deduplicated(request)
            if self.redactor.patterns:  # A redacted value that the request holds can be put back into replies.
                self.redactor.without(secrets=True).request(request)
            decision = self.policy.decide(channel, request, lambda: self._search(channel, request, sent))
            if isinstance(decision, Refuse | ServeNearest):
                decision = self._unmatched(channel, request, sent, decision)
            exchange = Exchange(channel=channel, turn=self.turn, request=request)
            if isinstance(decision, Serve):
                self._serve(exchange, decision)
            else:
                self._send(exchange, decision)
            if self.policy.live_channels:
                exchange.at = datetime.now().astimezone().isoformat(timespec="seconds")
                exchange.marks = self.rules.marker.marks(sent) if sent else None
            if self.policy.live_channels or not self.policy.is_shared:  # A shared tape lasts for the whole run.
                self.exchanges.append(exchange)
            return exchange, isinstance(decision, Serve)

    def _search(self, channel: Channel, request: Request, sent: Sent | None) -> Serve | None:
        found = self.lookup.find(channel, request, sent)
        if not found and self.policy.reuses_tools and not request.api:
            found = next((each for each in reversed(self.reused) if is_identical(each.request, request)), None)
        return Serve(found, self.redactor.restore_reply(found.reply)) if found else None

    def _unmatched(
        self, channel: Channel, request: Request, sent: Sent | None, decision: Refuse | ServeNearest
    ) -> Serve:
        if isinstance(decision, Refuse) and decision.reason:
            raise self.refuse(channel, Drift(decision.reason))
        explanation = self.lookup.explain(channel, request, sent)
        nearest = explanation.nearest
        if nearest:
            self.near_misses.append(nearest)
        if nearest is None or isinstance(decision, Refuse) or self.is_stale or not explanation.is_edit:
            if channel is Channel.AGENT and not self.is_stale:
                self.refused = request
            raise reraised_if_swallowed(self.refuse(channel, *explanation.drifts))
        self.report(Problem(ProblemKind.CHANGED_CALL, explanation.drifts[0].cause, drift=tuple(explanation.drifts)))
        return Serve(nearest.recorded, self.redactor.restore_reply(nearest.recorded.reply))

    def _serve(self, exchange: Exchange, decision: Serve) -> None:
        exchange.reply = decision.reply
        exchange.seconds = decision.recorded.seconds
        exchange.wait = decision.recorded.wait
        exchange.cost = decision.recorded.cost
        if not self.policy.is_shared:
            self.lookup.use_up(decision.recorded)
        if self._order:
            self._order.note(decision.recorded)
        if exchange.reply.status in (408, 409, 429) or exchange.reply.status >= 500:
            exchange.reply = _without_waiting(exchange.reply, is_retried=self.lookup.is_repeated(decision.recorded))
        if not self.replays(exchange.channel):
            now = time.monotonic()
            self._periods[id(exchange)] = Period(now, now + exchange.seconds)
            self.reused.append(exchange)
        elif exchange.request.api != decision.recorded.request.api:  # The take is older than its API's decoder.
            exchange.request = replace(exchange.request, api=decision.recorded.request.api)

    def _send(self, exchange: Exchange, decision: Send) -> None:
        if decision.changed:
            exchange.request = decision.changed
            self._changed_calls += 1
        self._periods[id(exchange)] = Period(time.monotonic())
        self._paid.append(exchange)
        if len(self.group.first_calls) < _FIRST_CALLS and not self.policy.is_shared and may_be_cached(exchange):
            self.group.first_calls.append(exchange)

    def withdraw(self, exchange: Exchange) -> None:
        """Forget a call that raised in place of answering."""
        with self._lock:
            self.exchanges[:] = [other for other in self.exchanges if other is not exchange]

    def wait_for_turn(self) -> float:
        """Return the seconds that a live model call must wait to keep to `rate_limit`."""
        wait = self.rules.wait_for_turn()
        self.waited += wait
        return wait

    def call_began(self, abandon: Callable[[], None]) -> None:
        """Note a real call that is under way. `abandon` ends it as it stands, and then calls `call_ended`."""
        self._in_flight.append(abandon)

    def call_ended(self, abandon: Callable[[], None], exchange: Exchange) -> None:
        self._periods[id(exchange)].end = time.monotonic()
        self._in_flight.remove(abandon)

    def is_under_way(self, exchange: Exchange) -> bool:
        period = self._periods.get(id(exchange))
        return period is not None and period.end == math.inf

    def abandon_calls(self) -> None:
        """End the real calls that the agent left unfinished when it answered."""
        for abandon in list(self._in_flight):
            abandon()

    def note_tool_run(self, run: ToolRun) -> None:
        """List a watched tool that begins to run. After the trial, that is a late call."""
        self.policy.on_tool_run(run.call.name)
        with self._lock:
            if self.closed:
                self.report_late(f"a call of tool `{run.call.name}`")
            elif not self.policy.is_shared:
                run.after = self.exchanges[-1] if self.exchanges else None
                self.tool_runs.append(run)

    def choice(self, name: str, default: str) -> str:
        """Return a choice as it was when the take was recorded, and record it again."""
        return self._choices.setdefault(name, self.recorded.recorded_choices.get(name, default))

    def record_choice(self, name: str, value: str) -> None:
        self._choices[name] = value

    # Problems

    def report(self, problem: Problem) -> None:
        """Note a problem. This never raises: `runner.conclude` decides what comes of it."""
        kind = problem.kind
        with self._lock:
            if kind is ProblemKind.BLIND_SPOT:
                self._blind_spots.append(problem.as_blind_spot())
            else:
                self.problems[problem] = None
            if kind is ProblemKind.MISS and not self.is_stale:
                self.is_stale = True
                self._stop_at = time.monotonic() + SECONDS_AFTER_A_MISS
        self.policy.on_problem(problem)
        is_refusal = kind is ProblemKind.MISS and (self.policy.changes_model or self.policy.reuses_tools)
        if self._trial and (is_refusal or kind in (ProblemKind.HARNESS, ProblemKind.CRASH)):
            self._trial.report(problem)
        if self.policy.changes_model and {Hidden.MODEL_CALLS, Hidden.TOOL_CALLS} <= set(problem.hides):
            self.refuse(Channel.AGENT, Drift(f"{problem.message}, and aes cannot change its model. {problem.remedy}"))

    def warn(self, warning: str) -> None:
        self.report(Problem(ProblemKind.WARNING, warning))

    def refuse(self, channel: Channel, *changes: Drift) -> BaseException:
        """Report a miss, and return what to raise. After the agent's first miss, that is an `Abort`."""
        must_abort = (
            (self.is_stale or self.policy.reuses_tools) and channel is Channel.AGENT and not self.policy.is_shared
        )
        self.report(Problem(_MISS_OF[channel], changes[0].cause, drift=changes))
        message = f"aes has no recorded answer: {changes[0].cause}"
        return Abort(message) if must_abort else Miss(message)

    def report_late(self, call: str) -> None:
        """Report a call made after the trial ended as a problem of its case."""
        if self._key and not self.is_stale:  # A stale trial was cut short, so its threads are bound to be late.
            message = f"a thread or task of this case made {self.redactor.text(call)} after the case had ended"
            remedy = "Wait for it before answering. If it is a server or a worker, start one in each trial"
            self.group.late_calls.setdefault(self._key, Problem(ProblemKind.LATE_CALL, message, remedy))

    def refuse_late(self, call: str) -> BaseException:
        """Report a late call, and return what to raise."""
        self.report_late(call)
        return reraised_if_swallowed(Abort(f"aes refused {call}: its trial has ended"))

    def has(self, kind: ProblemKind) -> bool:
        return bool(self.problems) and any(problem.kind is kind for problem in list(self.problems))

    @property
    def must_stop(self) -> bool:
        """Whether the agent has had its time to end after a miss."""
        return time.monotonic() > self._stop_at

    def take_blind_spots(self) -> list[BlindSpot]:
        """Return those that were reported since the last call of this."""
        with self._lock:
            taken, self._blind_spots = self._blind_spots, []
        return taken

    # Processes and side tapes

    @property
    def has_children(self) -> bool:
        return bool(self.routes)

    async def finish_children(self) -> None:
        for tape in (*self._side_tapes, self):
            if tape.routes:
                await own("aes.capture.routes:close_routes")(tape)

    def closed_tape(self) -> "Tape":
        """Return an empty tape that refuses and reports late calls as this one would, so that this can be freed."""
        tape = Tape(self.rules, Replay(Take()), key=None if self.is_stale else self._key, group=self.group)
        tape.closed = True
        return tape

    def side_tape(self, channel: Channel = Channel.AGENT) -> "Tape":
        """Return a live tape for calls that aes watches and never stores. It closes with this one.

        Those are the calls of an agent whose answers alone are recorded, and of one that plays the user.
        """
        inner = self.policy if self.policy.changes_model and channel is Channel.AGENT else Live()
        if self.policy.reuses_tools and channel is Channel.AGENT:
            inner = ReuseTools(inner, ())  # No take holds these calls, so no tool may run.
        side = Tape(self.rules, inner, key=self._key, group=self.group)
        side._trial = self
        side._periods = self._periods
        self._side_tapes.append(side)
        return side

    def count_as_paid(self, exchanges: Sequence[Exchange]) -> None:
        """Take on the cost and the failures of calls that were made on a side tape."""
        self._paid += exchanges

    # The end

    def unanswered(self, exchanges: Sequence[Exchange]) -> list[tuple[Exchange, Problem]]:
        """Return those of these calls that got no answer, and that no other call makes up for."""
        calls = {id(exchange): exchange for exchange in (*self.exchanges, *self._paid)}
        return unanswered(exchanges, list(calls.values()), self._periods, self.rules)

    def redacted(self) -> tuple[Exchange, ...]:
        """Return the exchanges so far, as they may be stored."""
        return self.redactor.exchanges(list(self.exchanges))

    def stop(self) -> None:
        """From now on, refuse every call as a late one. Learn the secrets that the calls so far hold."""
        order, self._order = self._order, None  # It holds the agent's frames.
        for swap in order.swaps() if order else ():
            self.report(Problem(ProblemKind.CHANGED_CALL, swap, drift=(Drift(swap),)))
        self.closed = True
        self.abandon_calls()
        while self._side_tapes:
            side = self._side_tapes.pop()
            side.stop()
            self._changed_calls += side._changed_calls
        self.group.running.discard(self)
        for exchange in list(self.exchanges):  # A thread that was left behind may withdraw one.
            # A model call that replayed holds no credential that the recording did not, except in its URL.
            if self.policy.live_channels or not exchange.request.api or "?" in exchange.request.url:
                self.redactor.learn(exchange.request, exchange.reply)

    def close(self) -> TrialLog:
        """Stop the tape, look for unanswered and unused calls, and return all that happened."""
        self.stop()
        is_offline = not self.policy.live_channels
        is_replay = self.replays(Channel.AGENT)
        problems = [*self.problems, *(Problem(ProblemKind.HARNESS, message) for message in sorted(FAILURES))]
        if self._paid:
            problems += [problem for _, problem in self.unanswered(self._paid)]
        if not is_offline and (failure := self.group.shared_failure()):
            problems.append(failure)
        if is_replay and (unused := self.lookup.unused_calls()):
            problems.append(Problem(ProblemKind.UNUSED_CALL, unused[0].cause, drift=tuple(unused)))
        return TrialLog(
            problems=tuple(problems),
            exchanges=tuple(self.exchanges),
            paid=tuple(self._paid),
            reused=tuple(self.reused),
            changed_calls=self._changed_calls,
            near_misses=tuple(self.near_misses),
            varied=self.lookup.varied or {},
            unused=self.lookup.unused,
            tool_runs=tuple(self.tool_runs),
            recorded_choices=self._choices,
            answers_only=self.answers_only,
            recorded=self.recorded,
            is_replay=is_replay,
            is_offline=is_offline,
            started=self.started,
            rules=self.rules,
            redactor=self.redactor,
            shared=self.group.shared,
        )


class TapeGroup(Struct, eq=False):
    """The tapes of one session: the shared one, and those of the trials that are running."""

    rules: Rules
    shared: Tape | None = None
    running: set[Tape] = set()
    late_calls: dict[Key, Problem] = {}
    """For each case that made a call after it had ended, the first such call."""
    inherited: list[Problem] = []
    """The shared tape's problems that count against every later trial too."""
    unfinished: set[object] = set()
    """The running threads and pool jobs of trials."""
    first_calls: list[Exchange] = []
    """The first live calls of trials that a process may make only once."""
    takes_turns: bool = False
    """Whether trials must run one at a time, as a thread of no trial calls a model for them."""
    _checked: int = 0
    _suspects: list[Exchange] = []
    """The shared calls that went out and are not known to have been answered."""

    def open_tape(self, policy: TapePolicy, salt: str = "", key: Key | None = None) -> Tape:
        """Return a trial's tape. Until it is closed, what goes wrong on the shared tape counts against it."""
        tape = Tape(self.rules, policy, salt, key, self)
        self.running.add(tape)
        for problem in self.inherited:
            tape.report(problem)
        return tape

    def caller_of(self, request: Request) -> Tape | None:
        """Return the trial for which a thread of no trial, such as a server's, asks a chat model.

        That is known only of a trial that runs alone, so several that are running must each run again.
        Returns None if no trial is running, or if the recordings are older and keep that call in `shared.json`.
        """
        running = list(self.running)
        holders = [tape for tape in running if not tape.replays(Channel.AGENT) or tape.lookup.holds(request)]
        if not running or (not holders and self.shared and self.shared.lookup.holds(request)):
            return None
        self.takes_turns = True
        caller = (holders or running)[0]
        if len(running) == 1:
            caller.report(unseen_tool_call("a thread that belongs to no trial may have run tools", HAND_OVER_WORK))
            return caller
        for tape in running:
            tape.must_run_alone = True
        spare = Tape(self.rules, caller.policy, caller._salt, group=self)  # It stays open when that trial ends.
        spare._paid, spare._periods = caller._paid, caller._periods
        return spare

    async def wait_for_threads(self) -> None:
        """Give the threads and jobs that trials left running a little time, so that a late call of theirs is seen."""
        limit = time.monotonic() + _SECONDS_FOR_THREADS
        while any(may_go_on(work, _SECONDS_FOR_THREADS) for work in list(self.unfinished)) and time.monotonic() < limit:
            await asyncio.sleep(0.01)
        self.unfinished.clear()

    def report_to_all(self, problem: Problem) -> None:
        for tape in list(self.running):
            tape.report(problem)

    def shared_failure(self) -> Problem | None:
        """Return a shared call that went out and got no answer. Nobody knows which trials needed it."""
        shared = self.shared
        if shared is None or not shared._paid:
            return None
        new = shared._paid[self._checked :]
        self._checked += len(new)
        calls = [exchange for exchange in (*self._suspects, *new) if exchange.request.kind is Kind.HTTP]
        under_way = list(filter(shared.is_under_way, calls))
        failures = shared.unanswered([exchange for exchange in calls if not shared.is_under_way(exchange)])
        self._suspects = [*(exchange for exchange, _ in failures), *under_way]
        if not failures:
            return None
        _, problem = failures[0]
        return replace(problem, kind=ProblemKind.UNANSWERED_CALL, message=f"a shared request failed: {problem.message}")


def _without_waiting(reply: Reply, *, is_retried: bool) -> Reply:
    """Return a failure after which the client makes the same attempts as it did, without the waiting.

    A client that did not try again may have given up for the wait that it was told of, so it is told the same.
    """
    told = reply.headers.keys() & {"retry-after", "retry-after-ms"}
    if told and not is_retried:
        return reply
    return replace(reply, headers=reply.headers | dict.fromkeys(told, "0") | {"retry-after-ms": "1"})
