"""Running one trial: a conversation between a user and the agent, on a tape, judged turn by turn.

A single input, a script of turns and a simulated user are the same loop. Start at `run_trial`.
"""

import asyncio
import bdb
import dataclasses
import io
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from aes.agents.base import History, Respond, TrialContext
from aes.agents.loading import NO_AGENT
from aes.capture import supervision
from aes.capture.current import TAPE_CONTEXT, TapeContext, assigned, use_tape
from aes.capture.direct import taped
from aes.capture.marking import OBSERVED_TOOLS
from aes.capture.offered_tools import WATCH, ToolWatch, no_such_tool
from aes.capture.policy import ReuseTools, TapePolicy
from aes.capture.soundness import expects_stop, unsound_take
from aes.capture.tape import Tape, TrialLog
from aes.checks.budget import SLOW_REPLAY
from aes.checks.check import Evidence
from aes.checks.judging import Judging, Plan, Planned
from aes.core import threads
from aes.core.case import Case
from aes.core.debugger import TERMINAL, examine
from aes.core.errors import Abort, AesError, ProviderError
from aes.core.exchange import Channel, Ending, Exchange, Kind
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.imports import own, user_traceback
from aes.core.problem import Problem, ProblemKind
from aes.core.result import Drift, Source
from aes.core.text import clip, digest, dumps, jsonable, printable, quick_dumps
from aes.core.transcript import Response, ToolRun, Transcript, Turn, with_blind_spots
from aes.core.workspace import Workspace
from aes.history.baseline import readable_recording
from aes.recording.take import Take
from aes.redaction.redactor import Redactor
from aes.replay import answer_reply, answer_request
from aes.runner import spans
from aes.runner.conclude import Conclusion, result_of
from aes.runner.deadline import Deadline
from aes.runner.options import Host
from aes.runner.outcomes import dropped_import_writes, note_import_writes, note_outcomes, other_outcomes
from aes.runner.printing import MOST_CHARACTERS, PRINTED
from aes.runner.resources import Resources
from aes.runner.transcribe import Transcriber

if TYPE_CHECKING:
    from aes.runner.simulation import SimulatedUser

T = TypeVar("T")
_AGENT_FILE = "agent file"
_GIVEN = "tool results"
_WATCHED = "watched tools"
_LONGEST_WAIT = 120.0
"""Seconds. A provider that asks for a longer wait before a retry is not waited for."""
_NOT_THE_AGENTS = (asyncio.CancelledError, KeyboardInterrupt, bdb.BdbQuit, Abort, AesError)
_NEEDS_ANOTHER_THREAD = re.compile(r"(?i)\b(main|same|different|another) thread|event loop in thread")
_ONE_AT_A_TIME = "aes ran this trial on a thread, beside others. For the main thread, set in aes.toml: concurrency = 1"


class OverBudget(Exception):
    """The trial was not started, as `--max-cost` has been spent."""


class Attempt(Conclusion, frozen=True):
    """A trial's result, which is redacted, and what led to it, which is not."""

    log: TrialLog
    transcript: Transcript
    judging: Judging
    error: BaseException | None
    """What the agent or the simulated user raised."""

    def take(self) -> Take:
        """Return the trial as a recording holds it, redacted."""
        turns = self.transcript.turns
        return replace(
            self.log.take(),
            status=self.trial.status,
            failing=self.trial.failing,
            answers=tuple(self.log.redactor.value(turn.output) for turn in turns),
            behaviour=self.trial.behaviour,
            seconds=tuple(turn.seconds for turn in turns),
            passed_unredacted=tuple(sorted(set(self.judging.passed_unredacted))),
        )


async def run_trial(resources: Resources, case: Case, plan: Plan, policy: TapePolicy, salt: str = "") -> Attempt:
    """Run a trial, again after a provider's transient error, and return the last attempt.

    Whatever the agent or a judge does wrong is in the result. Only `OverBudget` is raised.
    """
    ledger = resources.ledger
    if policy.live_channels and ledger.dollars_left is not None and not ledger.has_a_bill:
        async with ledger.first_trial:
            if not ledger.has_a_bill:
                return await _run_with_retries(resources, case, plan, policy, salt)
    return await _run_with_retries(resources, case, plan, policy, salt)


async def _run_with_retries(resources: Resources, case: Case, plan: Plan, policy: TapePolicy, salt: str) -> Attempt:
    paid: list[Exchange] = []
    retries = 0
    on_main_thread = resources.uses_main_thread and resources.agents.setups[case.setup_key].is_blocking
    slots, group = resources.slots, resources.shared.group
    is_alone = False
    while True:
        async with slots.all() if (on_main_thread or is_alone) and slots.number > 1 else slots.one:
            if group.takes_turns and not is_alone:
                is_alone = True
                continue
            if policy.live_channels and not retries and resources.ledger.over_budget:
                raise OverBudget
            tape = group.open_tape(*_with_old_tools(resources, case, policy, salt), case.key)
            with assigned({threads.ON_MAIN_THREAD: on_main_thread}):
                attempt = await _Conversation(resources, case, plan, tape).attempt()
        paid += attempt.log.paid
        # A slow replay may have paid for an import, or waited for other trials.
        is_slow = any(SLOW_REPLAY in verdict.reason for verdict in attempt.trial.verdicts)
        if not is_alone and (is_slow or tape.must_run_alone):
            is_alone = True
            continue
        problem = attempt.problem
        if not (problem and problem.is_transient) or retries == resources.settings.retries:
            break
        wait = 0.5 * 2**retries if problem.retry_after is None else problem.retry_after
        if wait > _LONGEST_WAIT:
            break
        policy = policy.for_retry(tape.redacted())
        await asyncio.sleep(wait)
        retries += 1
    if policy.live_channels and (resources.options.source is Source.RECORD or resources.options.variant):
        reused = tuple(each for each in attempt.log.reused if each.request.api or each.request.kind is Kind.MODEL)
        if retries:  # What an earlier attempt paid for is no saving.
            reused = tuple(each for each in reused if all(each.request != other.request for other in paid))
        resources.ledger.add_calls(case.key, len(reused), paid)
    return attempt


def _with_old_tools(resources: Resources, case: Case, policy: TapePolicy, salt: str) -> tuple[TapePolicy, str]:
    """Return a trial's policy and salt. Under `reuse_tools`, a live one gets the tools' replies in the case's takes."""
    if not resources.options.reuse_tools or Channel.AGENT not in policy.live_channels:
        return policy, salt
    if case.key not in resources.old_recordings:
        resources.old_recordings[case.key] = readable_recording(resources.settings, case.key)
    old = resources.old_recordings[case.key]
    return ReuseTools(policy, old.takes if old else ()), old.salt if old else salt


def reads_the_answer(checks: Sequence[Planned]) -> bool:
    """Whether these checks need an answer. Policies count only where there is no other check."""
    own_checks = [planned for planned in checks if not planned.policy]
    return any(planned.check.reads_the_answer() for planned in own_checks or checks)


class _Conversation:
    """One attempt at a trial. It reports each problem to the tape, and draws no conclusion."""

    def __init__(self, resources: Resources, case: Case, plan: Plan, tape: Tape) -> None:
        self.resources = resources
        self.case = case
        self.plan = plan
        self.tape = tape
        self._setup = resources.agents.setups[case.setup_key]
        self._observed = OBSERVED_TOOLS if self._setup.runs_here else None
        forbidden = {name for planned in plan for name in planned.check.forbidden_tools()}
        self._watch = ToolWatch(tape, resources.agents.functions, forbidden, case.tool_results or {})
        self.deadline = Deadline(self._setup.timeout, tape, resources.watchdog)
        self.judging = Judging(self._setup.judges_timeout)
        self.transcriber = Transcriber(self._observed, case.simulate, tape.policy.invented)
        self.printed = io.StringIO()
        self.ending = ""
        self.error: BaseException | None = None
        self._is_users_turn = False
        self._runs_listed = 0
        self._respond: Respond | None = None
        self._exits = AsyncExitStack()
        """Closes the agent and the simulated user."""

    async def attempt(self) -> Attempt:
        tape = self.tape
        try:
            if tape.redactor.patterns:
                self._prepare_redaction()
            with supervision.running(tape):
                await self._run_with_setup()
        except AesError as error:
            is_teardown_after_a_failure = self.deadline.expired or self.error is not None
            tape.report(
                Problem(ProblemKind.WARNING if is_teardown_after_a_failure else ProblemKind.HARNESS, str(error))
            )
        except BaseException:
            tape.stop()
            raise
        supervision.settle()
        transcript = self.transcriber.transcript(clip(self.printed.getvalue(), MOST_CHARACTERS - 1))
        for problem in self._problems(transcript):
            tape.report(problem)
        tape.answers_only = tape.answers_only or self._setup.answers_only
        log = tape.close()
        options = self.resources.options
        if tape.policy.reuses_tools:
            log = replace(log, problems=tuple(_as_new_call(each, options.stops_at_new_calls) for each in log.problems))
        entry = options.baseline_entry(self.case.key)
        known = entry.failing if entry else ()
        conclusion = result_of(log, transcript, self.judging, self.case.min_score, options.source, known)
        conclusion.trial.ending = self.ending
        return Attempt(conclusion.trial, conclusion.problem, log, transcript, self.judging, self.error)

    def _prepare_redaction(self) -> None:
        """Show the case to the redactor, so that what the case says can be put back into recorded answers."""
        case = self.case
        tape = self.tape
        turns = [[turn.user, turn.expect] for turn in case.turns or ()]
        tape.redactor.value([case.input, case.context, case.expect, turns])
        patterns_only = Redactor(None, tape.rules.patterns, "", {})
        stored = () if tape.policy.live_channels or tape.policy.is_check else tape.recorded.exchanges
        if any(patterns_only.exchange(old) != old for old in stored):
            tape.warn("The recording holds text that `redact` matches. Hide it with: aes redact")

    async def _run_with_setup(self) -> None:
        case = self.case
        settings = self.resources.settings
        fixtures = self._setup.fixtures
        setup: AbstractAsyncContextManager[tuple[Workspace | None, Fixtures]] = nullcontext((None, NO_FIXTURES))
        if case.workspace is not None or fixtures or settings.pick("clock", case.clock) != "real":
            from aes.runner.trial_setup import trial_setup

            setup = trial_setup(case, fixtures, settings, self.tape, self.deadline.seconds)
        async with setup as (workspace, values):
            await self.deadline.watch(self._run(workspace, values))
            if self.error is not None and self.resources.options.debug:
                self._debug(self.error)

    def _debug(self, error: BaseException) -> None:
        """Open the debugger on the agent's crash, while its workspace is there. One from a refused call is skipped."""
        if not (self._is_users_turn or self.tape.is_stale or isinstance(error, _NOT_THE_AGENTS)):
            name = "/".join(self.case.key)
            traceback = self.tape.redactor.text(user_traceback(error, self.resources.settings.root))
            advice = "Type c for the next trial, or q to end the run."
            examine(error.__traceback__, printable(f"\n{name} raised:\n{traceback}\n{advice}"))

    def _problems(self, transcript: Transcript) -> Iterator[Problem]:
        """Yield the problems that show once the conversation is over."""
        tape = self.tape
        if tape.rules.settings.ignore and (warning := tape.rules.ignore.warning_for(tape.exchanges)):
            yield Problem(ProblemKind.WARNING, warning)
        for error in (self.judging.provider_error, self.error):
            if isinstance(error, ProviderError):
                kind = ProblemKind.UNANSWERED_CALL
                yield Problem(kind, str(error), is_transient=error.transient, retry_after=error.retry_after)
        yield from self._problems_of_tools()
        if not tape.replays(Channel.AGENT):
            note_import_writes(tape, self.resources.shared.import_writes)
        elif self.resources.options.host is Host.COMMAND:  # Another host may have imported the agent unseen.
            yield from dropped_import_writes(tape, self.resources.shared.import_writes)
        if self.deadline.expired:
            yield Problem(ProblemKind.TIMEOUT, f"the agent timed out after {self.deadline.seconds:g} s")
        elif self.error is not None:
            yield self._crash(self.error)
        elif self._could_use_main_thread and (found := _wrong_thread(quick_dumps(transcript))):
            yield Problem(ProblemKind.CRASH, f"the agent caught an error ({found})", _ONE_AT_A_TIME)
        if tape.replays(Channel.AGENT) and _has_failed_call(tape, transcript):
            yield from unsound_take(list(tape.exchanges), tape.recorded, tape.rules)

    def _problems_of_tools(self) -> Iterator[Problem]:
        """Note what came of the tools that models asked for, or in replay compare that with the take."""
        tape = self.tape
        watch = self._watch
        # A refused call makes its own crash. Any other says more than an outcome could.
        if not (watch.offered or watch.given) or self.deadline.expired or (self.error and not tape.is_stale):
            return
        for name in watch.given:
            if self._respond and not tape.is_stale and not watch.project.covers(name):
                yield Problem(ProblemKind.HARNESS, no_such_tool(name, watch.offered))
        outcomes = self.transcriber.outcomes(tape.exchanges, tape.tool_runs)
        if tape.replays(Channel.AGENT):
            yield from other_outcomes(watch, outcomes, self.case.id)
        elif self.resources.options.source is Source.RECORD:
            note_outcomes(watch, outcomes)

    def _crash(self, error: BaseException) -> Problem:
        kind = ProblemKind.SIMULATOR_CRASH if self._is_users_turn else ProblemKind.CRASH
        who = "the simulated user" if self._is_users_turn else "the agent"
        if isinstance(error, AesError):
            return Problem(kind, f"{who} failed: {error}")
        message = f"{who} raised {type(error).__name__}: {clip(str(error), 500)}".removesuffix(": ")
        if isinstance(error, bdb.BdbQuit):
            message += ": it reached a breakpoint where nobody can type. Remove it, or run the case in a terminal."
        traceback = user_traceback(error, self.resources.settings.root)
        if self._could_use_main_thread and (_NEEDS_ANOTHER_THREAD.search(message) or _wrong_thread(traceback)):
            return Problem(kind, message.rstrip("."), _ONE_AT_A_TIME, traceback=traceback)
        return Problem(kind, message, traceback=traceback)

    @property
    def _could_use_main_thread(self) -> bool:
        return self._setup.is_blocking and self.resources.watchdog.can_interrupt and not threads.ON_MAIN_THREAD.get()

    async def _run(self, workspace: Workspace | None, fixtures: Fixtures) -> None:
        """Hold the conversation. This never raises: in its own task, even `SystemExit` is the agent's error."""
        resources = self.resources
        tape = self.tape
        self._context = TrialContext(
            self.case, resources.settings, tape, resources.models, resources.tools, workspace, tape.warn, fixtures
        )
        TAPE_CONTEXT.set(TapeContext(tape, Channel.AGENT))
        PRINTED.set(self.printed)
        WATCH.set(self._watch)
        try:
            async with self._exits:
                await self._talk()
        except BaseException as error:
            self.error = error
        late = [run for run in self._unlisted_runs() if not run.call.unasked or run.call.name in self._watch.forbidden]
        if late and self.error is None:
            message = f"the watched tool `{late[0].call.name}` ran after the agent's last answer, so no check saw it"
            tape.report(Problem(ProblemKind.HARNESS, message))
        self.deadline.stop_clock()
        await tape.finish_children()

    def _unlisted_runs(self) -> Sequence[ToolRun]:
        """Return the watched calls that no turn has yet. One that began between two turns counts in the later."""
        runs = self._context.tape.tool_runs[self._runs_listed :]
        self._runs_listed += len(runs)
        return list(filter(self._watch.counts, runs))

    def _changes_since_answers(self) -> Iterator[str]:
        """Record what the answers depend on besides their requests, and yield how that differs from the take's."""
        tape = self.tape
        then = tape.recorded.recorded_choices
        if self._setup.answers_only:
            given = digest(dumps(self.case.tool_results)) if self.case.tool_results else ""
            if then.get(_GIVEN, "") != given:
                yield "the case's tool_results changed"
            if given:
                tape.record_choice(_GIVEN, given)
        if definition := self._setup.definition:
            has_answers = any(exchange.request.kind is Kind.ANSWER for exchange in tape.recorded.exchanges)
            if has_answers and then.get(_AGENT_FILE, definition) != definition:
                yield "the agent's file changed"
            tape.record_choice(_AGENT_FILE, definition)
        elif (
            self._setup.answers_only and self.case.agent != NO_AGENT and (watched := tape.rules.settings.watched_tools)
        ):
            were_watched = tape.choice(_WATCHED, "").splitlines()
            yield from (
                f"the answers were recorded before {name} was watched" for name in watched if name not in were_watched
            )
            if not tape.replays(Channel.AGENT):
                tape.record_choice(_WATCHED, "\n".join(watched))

    async def _talk(self) -> None:
        for change in self._changes_since_answers():
            if self.tape.replays(Channel.AGENT):
                raise self.tape.refuse(Channel.AGENT, Drift(change))
        turns = self.transcriber.turns
        script = iter([turn.user for turn in self.case.turns] if self.case.turns else [self.case.input])
        user = None
        if self.case.simulate:
            from aes.runner.simulation import SimulatedUser

            user = await self._open(aclosing(SimulatedUser(self._context, self.resources.planner)))
        while (message := await self._simulated_message(user) if user else next(script, None)) is not None:
            try:
                await self._take_turn(message)
            except BaseException:
                if not self._is_stopped:
                    raise
            if self._is_stopped:
                for check, turn in bans(self.plan, len(turns)):
                    await self._judge([check], turns[-1:] if turn else turns, turn)
            if self.deadline.expired or self.tape.is_stale:
                return
            if checks := self.plan.after_turn(len(turns)):
                await self._judge(checks, turns[-1:], len(turns))
        if self.plan.final:
            await self._judge(self.plan.final, turns, None)

    @property
    def _is_stopped(self) -> bool:
        """Whether the agent made a call that no take holds, in a trial that is judged as far as it got."""
        return self.tape.is_stale and self.tape.policy.reuses_tools and self.resources.options.stops_at_new_calls

    async def _open(self, opening: AbstractAsyncContextManager[T]) -> T:
        """Enter a context until the conversation ends. It has a time limit to close, and cannot swallow an error."""

        async def close(*raised: Any) -> None:
            self.deadline.start_closing()
            await opening.__aexit__(*raised)

        opened = await opening.__aenter__()
        self._exits.push_async_exit(close)
        return opened

    async def _simulated_message(self, user: "SimulatedUser") -> Any:
        """Return the user's next message, or None at the end. The user's own questions are judged on the way."""
        turns = self.transcriber.turns
        self._is_users_turn = True
        with use_tape(TapeContext(self.tape, Channel.SIMULATOR)):
            move = await user.move(turns)
        self._is_users_turn = False
        if move.checks:
            await self._judge(move.checks, turns[-1:], len(turns))
        self.ending = move.ending
        return move.message

    async def _take_turn(self, message: Any) -> None:
        """Get the agent's answer, and add the turn to the transcript however it ends."""
        tape = self.tape
        transcriber = self.transcriber
        tape.turn = len(transcriber.turns) + 1
        history = transcriber.transcript().messages if transcriber.turns else []
        first = len(tape.exchanges)
        started = _live_clock(tape)
        watch = spans.Watch() if self.plan.reads_spans else None
        answer = self._recorded_answer if self._setup.answers_only else self._answer
        response = Response("")
        try:
            with self.deadline:
                response = await answer(message, history)
        finally:
            took = round(max(_live_clock(tape) - started, 0), 3)
            recorded = next(iter(tape.recorded.seconds[len(transcriber.turns) :]), None)
            seconds = recorded if tape.replays(Channel.AGENT) else took
            if tape.policy.is_plain_replay:
                tape.replay_seconds.append(took)
            tape.abandon_calls()
            supervision.settle()
            exchanges = [exchange for exchange in tape.exchanges[first:] if exchange.channel is Channel.AGENT]
            transcriber.add(
                message,
                response,
                exchanges,
                self._context.notes.taken(),
                seconds,
                watch.end() if watch else (),
                tape.take_blind_spots(),
                self._unlisted_runs(),
                has_children=tape.has_children,
                refused=tape.refused,
            )
        self._warn_of_unfinished(transcriber.turns[-1])

    def _warn_of_unfinished(self, turn: Turn) -> None:
        """Warn of each answer that a model did not finish, unless the agent went on with that conversation."""
        for call, following in itertools.zip_longest(turn.model_calls, turn.model_calls[1:]):
            goes_on = following and following.request and following.request.continues
            if call.warning and not goes_on and not expects_stop(self.tape.rules, call.stop_reason):
                self.tape.warn(call.warning)

    async def _answer(self, message: Any, history: History) -> Response:
        if self._respond is None:
            self._respond = await self._open(self._setup.agent.open(self._context))
        return await self._respond(message, history)

    async def _recorded_answer(self, message: Any, history: History) -> Response:
        request = answer_request(message, history, self.case.context)
        exchange = await taped(
            TapeContext(self.tape, Channel.AGENT), request, lambda: self._watched_answer(message, history)
        )
        return Response(**exchange.reply.json)

    async def _watched_answer(self, message: Any, history: History) -> Any:
        """Return the answer as a recording holds it. The agent's own calls give its tool calls, usage and faults."""
        if self._context.tape is self.tape:
            self._context = replace(self._context, tape=self.tape.side_tape())
        side = self._context.tape
        notes = self._context.notes
        first = len(side.exchanges)
        try:
            with use_tape(TapeContext(side, Channel.AGENT)):
                response = await self._answer(message, history)
        finally:
            side.abandon_calls()
            self.tape.count_as_paid(side.exchanges[first:])
        heard = Transcriber(self._observed)
        noted = [*side.take_blind_spots(), *self.tape.take_blind_spots()]
        heard.add(
            message,
            response,
            side.exchanges[first:],
            notes,
            None,
            noted=noted,
            runs=self._unlisted_runs(),
            has_children=side.has_children,
        )
        notes.tool_calls.clear()
        turn = heard.turns[0]
        self._warn_of_unfinished(turn)
        usage = jsonable(turn.usage) if turn.usage.calls else None
        response = dataclasses.replace(
            response, tool_calls=jsonable((*turn.tool_calls, *turn.unasked_runs)), usage=usage, metadata=turn.metadata
        )
        return answer_reply(with_blind_spots(response, turn.blind_spots))

    async def _judge(self, checks: Sequence[Planned], turns: Sequence[Turn], turn: int | None) -> None:
        lacks_answer = turns and turns[-1].output is None and not self.tape.policy.invented
        if lacks_answer and reads_the_answer(checks) and reads_the_answer(list(self.plan)):
            message = "the agent returned None, and the case checks its answer"
            self.tape.report(Problem(ProblemKind.CRASH, message, 'Return the answer, or "" for none'))
        context = self._context
        transcript = self.tape.policy.as_judged(self.transcriber.transcript())
        evidence = Evidence(
            self.case,
            transcript,
            transcript.turns[-len(turns) :],
            context.settings,
            self.tape,
            context.models,
            context.workspace,
            context.fixtures,
        )
        await self.judging.judge(checks, evidence, turn)


def bans(plan: Plan, last_turn: int) -> Iterator[tuple[Planned, int | None]]:
    """Yield the checks that forbid tools, which no later step could mend: the last turn's, and then the case's."""
    for checks, turn in ((plan.after_turn(last_turn), last_turn), (plan.final, None)) if last_turn else ():
        for planned in checks:
            if isinstance(planned.check, own("aes.checks.tools:Tools")) and (check := planned.check.bans()):
                yield replace(planned, check=check), turn


def _as_new_call(problem: Problem, stops: bool) -> Problem:
    """Return a problem of a trial that reuses tools. There a call that no take holds does not make it stale."""
    if problem.kind is not ProblemKind.MISS:
        return problem
    kind = ProblemKind.STOPPED if stops else ProblemKind.NEW_CALL
    other_way = "add --run-tools" if stops else "record the case without --reuse-tools"
    remedy = f"Give its result in the case's tool_results, or {other_way}"
    return Problem(kind, f"{problem.message}, so it did not run", remedy)


def _wrong_thread(text: str) -> str:
    """Find an error that names this process's threads, and so cannot be a quotation. A tool may have returned it."""
    made_at_import = f"The object was created in thread id {threading.main_thread().ident}"
    return next((sign for sign in (made_at_import, "no current event loop in thread 'aes-worker'") if sign in text), "")


def _has_failed_call(tape: Tape, transcript: Transcript) -> bool:
    """Whether any call failed, as far as that shows without decoding the replies again."""
    replies = [exchange.reply for exchange in tape.exchanges if exchange.request.kind is Kind.HTTP]
    has_outage = any(reply.status >= 400 or reply.ending is Ending.LOST for reply in replies)
    return has_outage or any(call.error for turn in transcript.turns for call in turn.model_calls)


def _live_clock(tape: Tape) -> float:
    """Return the time as it would run with a real model: without waits for `rate_limit`, and with reused calls."""
    return TERMINAL.clock() - tape.waited + sum(exchange.seconds for exchange in tape.reused)
