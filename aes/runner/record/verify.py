"""The check replay of each new take, and why a take did not pass it.

It runs in a new process, as `aes run` will, so whatever differs between two processes shows while recording.
"""

import asyncio
import atexit
from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.policy import LenientReplay, Replay
from aes.core import threads
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Exchange, Kind
from aes.core.problem import ProblemKind
from aes.core.result import Source, Trial
from aes.core.text import dumps
from aes.core.verdict import Status
from aes.recording.drift import advise, leaked_case
from aes.recording.headers import Varied, with_any
from aes.recording.match import NearMiss
from aes.recording.take import Recording, Take, may_be_cached, take_id
from aes.redaction.redactor import HIDDEN
from aes.runner.options import Host
from aes.runner.outcomes import forget_outcomes
from aes.runner.resources import Resources
from aes.runner.trial import Attempt, run_trial
from aes.runner.warm import note_libraries
from aes.runner.worker_process import Batch, Job, WorkerProcess

_SECONDS_TO_IMPORT = 30
"""The least time that the other process gets, where `timeout` is shorter."""
_MAY_VARY = (ProblemKind.OTHER_OUTCOME, ProblemKind.UNUSED_CALL)
_MARKED = (
    "A tool that is marked gives back only its result or exception, and what it did to the workspace: "
    "not a change to its arguments, nor a library's object that the exception holds."
)
_MARK_IT = "Mark the tool that varies with @aes.tool, or list it in recorded_tools."
_STOP_CACHING = "If the agent caches that call, turn the cache off under aes, or list its URL in shared_requests."


class Checked(Struct, frozen=True):
    """What a check replay found."""

    why: str = ""
    """Why the take must not be saved. Empty if it may be."""
    crash: str = ""
    """Why the replay could not run, if that is the cause."""
    warning: str = ""
    varied: tuple[str, ...] = ()
    """The tools that ended otherwise than in the live trial, as one behind a cache does."""
    headers: Varied = {}
    """The headers that differed in the take's calls."""
    shared_headers: Varied = {}
    unmade: frozenset[int] = frozenset()
    """The positions of the take's calls that the process had cached, so that it did not make them."""
    needed: tuple[Exchange, ...] = ()
    """The calls that the process had yet to cache, and that another live trial had made."""


class Checker:
    """Checks a session's new takes in one other process. Under pytest, which owns the process, it does so here."""

    def __init__(self, resources: Resources) -> None:
        options = resources.options
        # Given a `concurrency`, plain functions are replayed on threads, as they were recorded.
        settings = options.settings.model_copy(update={"concurrency": options.settings.concurrency})
        self._options = replace(
            options, settings=settings, source=Source.REPLAY, baseline=None, max_cost=None, is_check=True
        )
        self._worker = WorkerProcess()
        self._lock = asyncio.Lock()
        self._is_started = False
        self._failure = ""
        """Why the other process is of no use."""
        self._waiting: list[tuple[Job, list[Checked]]] = []
        self._shared: Recording | None = None
        self._urls: set[str] = set()
        self._varied: set[str] = set()

    async def start(self, resources: Resources) -> None:
        """Have the other process import the project. Await it before a live trial: an import may reset a database."""
        async with self._lock:
            if not self._is_started and self._options.host is Host.COMMAND:
                self._is_started = True
                resources.shared.save()
                note_libraries(resources.settings.root)
                atexit.register(self._worker.stop)
                seconds = max(resources.settings.timeout, _SECONDS_TO_IMPORT)
                try:
                    await asyncio.wait_for(self._ask(resources.agents.cases, []), seconds)
                except TimeoutError:  # It may be waiting for a port or a lock that this process holds.
                    self._failure = f"it had not imported the agent after {seconds:g} seconds"
                    await threads.call(self._worker.stop)

    async def check(self, resources: Resources, case: Case, take: Take, salt: str, live: Trial) -> tuple[Checked, Take]:
        """Replay a take, and return it too, as it is to be saved.

        One that cannot run beside this process, which may hold a lock or a port, is replayed here.
        """
        resources.shared.save()
        job = partial(check_take, case=case, take=take, salt=salt, live=live)
        # A cache or a memory shows only on a second run in one process, and most likely where a URL is first called.
        urls = {exchange.request.url for exchange in take.exchanges if exchange.request.kind is Kind.HTTP}
        here = None if self._is_started and urls <= self._urls else await job(resources)
        if here:
            take = _amended(take, here, resources)
            if here.why or not self._is_started:
                return here, take
        self._urls |= urls
        found: list[Checked] = []
        self._waiting.append((partial(job, take=take, spare=resources.shared.spare_calls()), found))
        async with self._lock:
            await self._check_waiting(resources.shared.saved)
        there = found[0] if found else Checked(self._failure, crash=self._failure)
        self._varied.update(there.varied, here.varied if here else ())
        forget_outcomes(take, self._varied)
        if there.why and (here := here or await job(resources)).why:
            return here, take
        if there.crash:
            return Checked(
                warning=f"The take was checked in the process that recorded it, since a second one failed: "
                f"{there.crash}. Make sure that it replays with: aes run"
            ), take
        if there.why:
            return replace(
                there,
                why=f"{there.why}\nThis shows only in a new process. "
                "Look for what is made at import, or for the order of a set.",
            ), take
        return there, _amended(take, there, resources)

    async def _check_waiting(self, shared: Recording) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting and shared is not self._shared:
            waiting.insert(0, (partial(_follow_shared_calls, shared), []))
            self._shared = shared
        answers = await self._ask([], [job for job, _ in waiting]) if waiting else ()
        for (_, found), answer in zip(waiting, answers, strict=False):
            found.append(answer)

    async def _ask(self, cases: Sequence[Case], jobs: Sequence[Job]) -> Sequence[Checked]:
        batch = Batch(self._options, list(enumerate(cases)), jobs=jobs)
        try:
            return () if self._failure else await self._worker.ask(batch)
        except AesError as error:
            self._failure = str(error)
            return ()


_checkers: WeakKeyDictionary[object, Checker] = WeakKeyDictionary()


def checker_of(resources: Resources) -> Checker:
    """Return the one checker of the session that these resources belong to."""
    return _checkers.get(resources.agents) or _checkers.setdefault(resources.agents, Checker(resources))


def _amended(take: Take, checked: Checked, resources: Resources) -> Take:
    """Return the take without the headers that vary. Move the calls that a process makes once to the shared file."""
    calls = [with_any(exchange, checked.headers.get(at, ())) for at, exchange in enumerate(take.exchanges)]
    cached = [*(calls[at] for at in sorted(checked.unmade)), *checked.needed]
    resources.shared.follow_check([replace(exchange, cached=True) for exchange in cached], checked.shared_headers)
    kept = tuple(exchange for at, exchange in enumerate(calls) if at not in checked.unmade)
    return replace(take, id=take_id(kept) if checked.unmade else take.id, exchanges=kept)


async def _follow_shared_calls(saved: Recording, resources: Resources) -> None:
    """Have the checking process answer from the shared calls as they now stand."""
    resources.shared.answer_from(saved.takes[0])


async def check_take(
    resources: Resources, case: Case, take: Take, salt: str, live: Trial, spare: Sequence[Exchange] = ()
) -> Checked:
    """Replay a take in the process that calls this, and compare that with the live trial.

    The trial may also make the `spare` calls, which are other trials', and may leave out those that it can have cached.
    """
    if case.setup_key not in resources.agents.setups:  # A worker's later batches may bring other agents.
        resources.agents.prepare([case])
    run = partial(run_trial, resources, case, resources.planner.plan(case), salt=salt)
    own = [replace(exchange, cached=may_be_cached(exchange)) for exchange in take.exchanges]
    spare = [replace(exchange, cached=True) for exchange in spare]
    take = replace(take, exchanges=(*own, *spare))
    strict, going_on = Replay(take), LenientReplay(take)
    strict.is_check = going_on.is_check = True
    replay = await run(strict)
    varied = tuple(each.tools[0] for each in replay.log.problems if each.tools and each.kind in _MAY_VARY)
    if varied:
        forget_outcomes(take, varied)
        replay = await run(strict)
    lenient = await run(going_on) if replay.log.near_misses else None
    if why := _why_it_cannot_replay(resources, case, live, replay, lenient):
        return Checked(why, replay.trial.reason if replay.trial.fault and not replay.trial.drift else "", varied=varied)
    headers = replay.log.varied
    unused = set(map(id, replay.log.unused))
    needed = [with_any(each, headers.get(at, ())) for at, each in enumerate(spare, len(own)) if id(each) not in unused]
    return Checked(
        varied=varied,
        headers=headers,
        shared_headers=resources.shared.tape.lookup.varied or {},
        unmade=frozenset(at for at, exchange in enumerate(own) if exchange.cached and id(exchange) in unused),
        needed=tuple(needed),
    )


def _why_it_cannot_replay(
    resources: Resources, case: Case, live: Trial, replay: Attempt, lenient: Attempt | None
) -> str:
    """Say why a take must not be saved. Return "" where its replay came to the verdicts that the live trial had.

    `lenient` is a further replay with the policy `LenientReplay`, for a take whose replay missed.
    """
    trial = replay.trial
    exchanges = replay.log.recorded.exchanges
    hidden = HIDDEN.search(dumps([exchange.reply for exchange in exchanges]))
    also = f" The recording hides {hidden[0]}: narrow `redact`, or keep secrets out of answers." if hidden else ""
    if any(exchange.request.kind is Kind.TOOL for exchange in exchanges):
        also += f"\n{_MARKED}"
    if any(exchange.request.kind is Kind.HTTP and not exchange.request.api for exchange in exchanges):
        also += "\nIf the agent reads a header of a service's reply, list its name in keep_headers."
    if misses := (lenient and lenient.log.near_misses) or replay.log.near_misses:
        return _what_varies(resources, case, misses) + also
    if trial.drift:
        lines = "".join(f"\n  {line}" for line in trial.drift[0].lines)
        advice = _MARK_IT if replay.log.first(ProblemKind.MISS) else _STOP_CACHING
        return f"on a second run {trial.drift[0].cause}.{lines}\n{advice}{also}"
    if trial.fault and trial.fault is not live.fault:
        return f"on a second run {trial.reason}\nMark tools that cannot run twice with @aes.tool.{also}"
    for was, now in zip(live.verdicts, trial.verdicts, strict=False):
        if (was.judge, was.status) != (now.judge, now.status) and was.status is not Status.ERROR:
            advice = "" if hidden else " Mark what varies between runs, such as chance or a clock, with @aes.tool."
            change = f"{was.judge} {was.status} live but {now.status} in replay"
            return f"{change} ({now.reason or was.reason}).{advice}{also}"
    return ""


def _what_varies(resources: Resources, case: Case, misses: Sequence[NearMiss]) -> str:
    leaked = leaked_case(misses, case, resources.agents.openings)
    if leaked is None:
        return advise(misses, resources.settings)
    origin = "an earlier trial of this case" if leaked == case.key else f"the case {'/'.join(leaked)}"
    return (
        f"its requests hold messages of {origin}.\n"
        "The agent object is shared between trials, and keeps its history. Make a new agent, or a new thread or "
        "session id for its memory, in each trial, and take earlier turns from the `history` parameter. If its memory "
        "is in a database or a file, that has survived the first run: give each trial its own with `fixtures`."
    )
