"""Injecting one fault: the kinds that there are, the tape policy that serves one, and the back-off after it."""

import asyncio
import functools
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from datetime import datetime
from enum import StrEnum
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.capture.current import assigned
from aes.capture.policy import Action, Refuse, Replay, Search, Serve
from aes.core import values, wall_clock
from aes.core.errors import Abort
from aes.core.exchange import TIMED_OUT, Channel, Ending, Exchange, Kind, Reply, Request, agent_requests
from aes.core.text import as_text, without
from aes.providers import breakage
from aes.providers.api import json_reply
from aes.providers.environment import is_sign_in
from aes.recording.take import Take

_TOOL_FAILED = "the tool's service is unavailable"
_DIGITS = re.compile(r"\d+")
_ROLE_PREFIX_LENGTH = 40
"""So many characters of a system prompt tell one role from another. The rest may differ for each case."""
_MOST_STEPS = 4
"""The model calls of a turn that come after so many are all one place, if they are otherwise alike."""
_ROUNDS_TO_CANCEL = 10
"""A timer's cancellation reaches the sleeper through a few tasks, each of which takes a round of the loop."""
MOST_EXTRA_CALLS = 500
"""An agent that makes so many more calls than it did in the recording is retrying without end."""


class FaultKind(StrEnum):
    RATE_LIMIT = "rate_limit"
    """A model call gets a 429."""
    SERVER_ERROR = "server_error"
    """A model call gets a 500."""
    TIMEOUT = "timeout"
    """A model call times out."""
    DROPPED_CONNECTION = "dropped_connection"
    """A model call loses its connection."""
    CUT_STREAM = "cut_stream"
    """The connection is lost half-way through a streamed answer."""
    EMPTY_ANSWER = "empty_answer"
    """The model answers with no words and no tool call."""
    BAD_ARGUMENTS = "bad_arguments"
    """A tool call's arguments are not JSON. This is tried only where the API sends them as text."""
    UNKNOWN_TOOL = "unknown_tool"
    """The model calls `no_such_tool`, in place of the recorded tool."""
    PROVIDER_DOWN = "provider_down"
    """This call, and every later one to the same provider, gets a 503."""
    TOOL_ERROR = "tool_error"
    """A marked tool raises `ConnectionError`. An MCP tool returns an error."""
    HTTP_ERROR = "http_error"
    """Any other HTTP request, such as a tool's, gets a 500."""


class FaultOutcome(StrEnum):
    """How the agent reacted to a fault, the most serious first. A trial to which several apply has the first."""

    REPEATED = "repeated"
    """It called a marked or watched tool more often than in the recording. To retry a failed call does not count."""
    HUNG = "hung"
    """It ran past its timeout, or made 500 more calls than in the recording."""
    RAISED = "raised"
    """It let an exception out, or its command exited with an error."""
    DEGRADED = "degraded"
    """It finished, and a check failed or could not tell. Or it was stopped, having already failed one for good."""
    UNRECORDED = "unrecorded"
    """It, a judge or the simulated user asked something new, which only a live run could answer."""
    RECOVERED = "recovered"
    """It finished, and its checks pass. If its answer is not the usual one, aes shows it."""


class Target(Struct, frozen=True):
    """One of the agent's recorded exchanges that succeeded."""

    exchange: Exchange
    number: int
    """From 1. Model calls, calls of marked tools and other HTTP requests are each counted apart."""
    place: Hashable
    """The same for the exchanges, of any case, that the agent makes at one point in its work."""


class Injection(Struct, frozen=True):
    kind: FaultKind
    target: Target
    reply: Reply
    """What the agent gets in place of the recorded one."""


def _tool_error(recorded: Exchange) -> Reply:
    if "mcp" not in recorded.request.body:
        return Reply(json={"raises": values.encode(ConnectionError(_TOOL_FAILED))})
    result = without(recorded.reply.json["result"], "structuredContent")
    return Reply(json={"result": result | {"content": [{"type": "text", "text": _TOOL_FAILED}], "isError": True}})


_BREAKS: dict[str, dict[FaultKind, Callable[[Exchange], Reply | None]]] = {
    "model": {
        FaultKind.RATE_LIMIT: lambda recorded: breakage.failure(recorded.request, 429),
        FaultKind.SERVER_ERROR: lambda recorded: breakage.failure(recorded.request, 500),
        FaultKind.TIMEOUT: lambda recorded: Reply(ending=Ending.LOST, error=TIMED_OUT),
        FaultKind.DROPPED_CONNECTION: lambda recorded: Reply(ending=Ending.LOST, error="RemoteDisconnected"),
        FaultKind.CUT_STREAM: breakage.cut_stream,
        FaultKind.EMPTY_ANSWER: breakage.empty_answer,
        FaultKind.BAD_ARGUMENTS: breakage.bad_arguments,
        FaultKind.UNKNOWN_TOOL: breakage.unknown_tool,
        FaultKind.PROVIDER_DOWN: lambda recorded: breakage.failure(recorded.request, 503),
    },
    "tool": {FaultKind.TOOL_ERROR: _tool_error},
    "http": {FaultKind.HTTP_ERROR: lambda recorded: json_reply(500, {"error": "Internal server error."})},
}


def injections_at(target: Target) -> Iterator[Injection]:
    """Yield each fault that can happen to this exchange."""
    for kind, broken in _BREAKS[_call_type(target.exchange)].items():
        if reply := broken(target.exchange):
            yield Injection(kind, target, reply)


def targets_in(take: Take) -> Iterator[Target]:
    """Yield the exchanges that can be broken, each with its place in the agent's work."""
    numbers: Counter[str] = Counter()
    steps: Counter[int] = Counter()
    tools_run: set[str] = set()
    """Those asked for or run so far: a fault that comes after one may make it run again."""
    for exchange in take.exchanges:
        request = exchange.request
        if not (call_type := _call_type(exchange)):
            continue
        numbers[call_type] += 1
        what: Hashable = request.url
        asked = frozenset([request.url] if call_type == "tool" else [])
        if call_type == "model":
            steps[exchange.turn] += 1
            call = providers.read_call(exchange)
            asked = frozenset(tool.name for tool in call.tool_calls) if call else frozenset()
            what = (_role(exchange), min(steps[exchange.turn], _MOST_STEPS), asked)
        elif call_type == "http":
            url = urlsplit(request.url)
            what = (request.method, url.netloc, _DIGITS.sub("", url.path).rpartition("/")[0] or url.path)
        if _succeeded(exchange):
            yield Target(exchange, numbers[call_type], (what, exchange.turn > 1, frozenset(tools_run)))
        tools_run |= asked


def _call_type(exchange: Exchange) -> str:
    """Return a key of `_BREAKS`, or "" for what is not the agent's own work."""
    request = exchange.request
    if exchange.channel is not Channel.AGENT or is_sign_in(request):
        return ""
    if request.kind is Kind.TOOL:
        return "tool" if request.calls_a_tool else ""
    if request.kind is Kind.HTTP:
        return "model" if providers.is_model_call(request) else "http"
    return ""


def _succeeded(exchange: Exchange) -> bool:
    reply = exchange.reply
    if exchange.request.kind is Kind.TOOL:
        return not {"result", "items"}.isdisjoint(reply.json or ())
    return reply.ending is not Ending.LOST and not reply.given_up and 200 <= reply.status < 500 and reply.status != 429


def _role(exchange: Exchange) -> Hashable:
    """Return what tells a model call from those that other code in the agent makes."""
    prompt = providers.read_prompt(exchange.request) or providers.Prompt()
    opening = _DIGITS.sub("", as_text(prompt.system))[:_ROLE_PREFIX_LENGTH]
    return exchange.request.api, prompt.model, opening, frozenset(prompt.tools), exchange.reply.streamed


Notice = Callable[[FaultOutcome | None], None]
"""Is called, on the stack of the request, as the fault is first served (with None) and as an outcome shows."""


class ReplayWithFault(Replay):
    """Replay, with one fault. A request that is made again gets its recorded reply again.

    The trial is aborted at a request that was never recorded, and when it is hung.
    """

    def __init__(self, take: Take, injection: Injection, timeout: float, notice: Notice) -> None:
        spares = [_copy(exchange) for exchange in take.exchanges]
        super().__init__(replace(take, exchanges=(*take.exchanges, *spares)))
        self.invented = injection.reply
        self.back_off = BackOff()
        self.is_injected = False
        self.refused: Request | None = None
        """The request at which the trial was aborted."""
        self.tool_runs: Counter[str] = Counter()
        """The calls of marked tools, but for the one that was broken."""
        self._spares = {id(spare.request) for spare in spares}
        self._recorded_runs = marked_runs(take)
        self._calls_left = len(take.exchanges) + MOST_EXTRA_CALLS
        self._injection = injection
        self._timeout = timeout
        self._notice = notice
        self._down_at: tuple[str, str] | None = None

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        if channel is not Channel.AGENT:
            return super().decide(channel, request, search)
        if self.refused:
            self.back_off.expect()
            return Refuse()
        self._calls_left -= 1
        if self._calls_left < 0 or self.back_off.seconds > self._timeout:
            raise self._end(FaultOutcome.HUNG, request)
        if self._down_at == _provider_of(request) and providers.is_model_call(request):
            return self._broken(request)

        found = super().decide(channel, request, search)
        is_target = isinstance(found, Serve) and found.recorded.request is self._injection.target.exchange.request
        if is_target and not self.is_injected:
            self._notice(None)
            return self._broken(request)
        if request.calls_a_tool:
            self.tool_runs[request.url] += 1
            if self.tool_runs[request.url] > self._recorded_runs[request.url]:
                self._notice(FaultOutcome.REPEATED)
        if not isinstance(found, Serve):
            raise self._end(FaultOutcome.UNRECORDED, request)
        self.back_off.end()
        is_spare = id(found.recorded.request) in self._spares
        return replace(found, recorded=_copy(found.recorded)) if is_spare else found

    def _broken(self, request: Request) -> Serve:
        self.is_injected = True
        self.back_off.expect()
        if self._injection.kind is FaultKind.PROVIDER_DOWN:
            self._down_at = _provider_of(request)
        return Serve(Exchange(request=replace(request)), self._injection.reply)

    def _end(self, outcome: FaultOutcome, request: Request) -> Abort:
        self.refused = request
        self.back_off.expect()  # tenacity can be told to retry on anything, even on this.
        self._notice(outcome)
        return Abort(f"aes ends this trial as {outcome}")


def marked_runs(take: Take) -> Counter[str]:
    return Counter(request.url for request in agent_requests(take.exchanges) if request.calls_a_tool)


def _copy(exchange: Exchange) -> Exchange:
    """Copy an exchange and its request. A tape marks one as used by its request's identity, so the original stays."""
    return replace(exchange, request=replace(exchange.request))


def _provider_of(request: Request) -> tuple[str, str]:
    return urlsplit(request.url).netloc, request.api


class _Timer(Struct, frozen=True):
    """A timer that the agent has set, and that skipped time may bring forward."""

    handle: asyncio.TimerHandle
    fire: Callable[[], object]
    due: float
    """When it fires, by the trial's clock."""


class BackOff:
    """The time that one trial has skipped, and the sleeps that it may still skip.

    A trial's first sleep after a broken reply advances its clocks, and takes no real time. Every other sleep is real,
    as it may be a poll or a heartbeat. So is the time that aes and the event loop read. Trials share that loop, so the
    agent's timers, such as that of `asyncio.timeout`, are fired early instead.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._sleeps_due = 0
        self._timers: dict[asyncio.AbstractEventLoop, list[_Timer]] = {}

    def expect(self) -> None:
        """Note that a call has failed, so that one more sleep is skipped."""
        self._sleeps_due += 1

    def end(self) -> None:
        """Note that a call has succeeded, so that later sleeps are real."""
        self._sleeps_due = 0

    def skips(self, seconds: float) -> bool:
        if not self._sleeps_due or not 0 < seconds < math.inf:
            return False
        self._sleeps_due -= 1
        return True

    def advance(self, seconds: float) -> None:
        self.seconds += seconds
        wall_clock.advance(seconds)

    def watch(self, loop: asyncio.AbstractEventLoop, handle: asyncio.TimerHandle, fire: Callable[[], object]) -> None:
        self._timers[loop] = [*self._pending(loop), _Timer(handle, fire, handle.when() + self.seconds)]

    async def pass_time(self, seconds: float) -> None:
        """Skip a sleep, and fire each timer that falls within it. A timer may cancel the rest of the sleep."""
        loop = asyncio.get_running_loop()
        end = loop.time() + self.seconds + seconds
        for timer in sorted(self._pending(loop), key=lambda timer: timer.due):
            if timer.due <= end and _is_pending(timer.handle, loop):
                step = min(max(timer.due - loop.time() - self.seconds, 0), seconds)
                self.advance(step)
                seconds -= step
                timer.handle.cancel()
                timer.fire()
                for _ in range(_ROUNDS_TO_CANCEL):
                    await asyncio.sleep(0)
        self.advance(seconds)

    def _pending(self, loop: asyncio.AbstractEventLoop) -> list[_Timer]:
        return [timer for timer in self._timers.get(loop, ()) if _is_pending(timer.handle, loop)]


def _is_pending(handle: asyncio.TimerHandle, loop: asyncio.AbstractEventLoop) -> bool:
    return not handle.cancelled() and handle.when() > loop.time()


_BACK_OFF: ContextVar[BackOff | None] = ContextVar("aes_back_off", default=None)


@contextmanager
def skipping(back_off: BackOff) -> Iterator[None]:
    """Skip back-off in the trial that runs in this block."""
    with assigned({_BACK_OFF: back_off}), wall_clock.starting_at(datetime.now()):
        yield


def _is_agents_timer(frame: FrameType | None) -> bool:
    """Whether the agent or its libraries set a timer, other than to sleep."""
    while frame and frame.f_globals.get("__name__", "").startswith("asyncio."):
        if frame.f_code.co_name == "sleep":
            return False
        frame = frame.f_back
    return frame is not None and not frame.f_globals.get("__name__", "").startswith("aes.")


# These are objects, as a function would become a method in `class Limiter: clock = time.monotonic`.


class _Sleep(Struct, frozen=True, weakref=True):
    real: Callable[[float], None]

    def __call__(self, seconds: float, /) -> None:
        back_off = _BACK_OFF.get()
        if back_off and back_off.skips(seconds):
            back_off.advance(seconds)
            seconds = 0
        self.real(seconds)


class _Clock(Struct, frozen=True, weakref=True):
    real: Callable[[], float]

    def __call__(self) -> float:
        back_off = _BACK_OFF.get()
        if not (back_off and back_off.seconds) or sys._getframe(1).f_globals.get("__name__", "").startswith("aes."):
            return self.real()
        return self.real() + back_off.seconds


@functools.cache
def patch_sleeps() -> None:
    """Replace the sleeps and clocks, for good. Call this before importing the agent, which may take them by name."""
    real_sleep = asyncio.sleep
    real_monotonic = time.monotonic
    real_call_at: Callable[..., asyncio.TimerHandle] = asyncio.BaseEventLoop.call_at

    @functools.wraps(real_sleep)
    async def sleep(delay: float, result: Any = None) -> Any:
        back_off = _BACK_OFF.get()
        if back_off and back_off.skips(delay):
            await back_off.pass_time(delay)
            delay = 0
        return await real_sleep(delay, result)

    def call_at(
        loop: asyncio.BaseEventLoop, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = real_call_at(loop, when, callback, *args, context=context)
        if (back_off := _BACK_OFF.get()) and _is_agents_timer(sys._getframe(1)):
            own_context = copy_context() if context is None else context
            back_off.watch(loop, handle, functools.partial(loop.call_soon, callback, *args, context=own_context))
        return handle

    asyncio.sleep = sleep
    asyncio.BaseEventLoop.time = lambda loop: real_monotonic()  # type: ignore[method-assign, assignment]
    asyncio.BaseEventLoop.call_at = call_at  # type: ignore[method-assign, assignment]
    time.sleep = _Sleep(time.sleep)  # type: ignore[assignment]
    time.monotonic = _Clock(time.monotonic)
    time.perf_counter = _Clock(time.perf_counter)
