"""One conversation between a user and the agent, judged turn by turn. A single input is its shortest form."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any

from msgspec.structs import replace

from aes.agents.base import History, Respond, TrialContext
from aes.agents.loading import NO_AGENT
from aes.capture.current import TAPE_CONTEXT, TapeContext, use_tape
from aes.capture.direct import taped
from aes.capture.marking import observed_tools
from aes.capture.tape import Tape
from aes.checks.check import Evidence
from aes.checks.judging import Judging
from aes.checks.plan import Plan, Planned
from aes.core.case import Case
from aes.core.debugger import TERMINAL
from aes.core.exchange import Channel, Kind
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.result import Drift
from aes.core.text import jsonable
from aes.core.transcript import Response, ToolRun, Turn, with_blind_spots
from aes.core.workspace import Workspace
from aes.replay import answer_reply, answer_request
from aes.runner.transcribe import Transcriber
from aes.runner.trial import spans
from aes.runner.trial.deadline import Deadline
from aes.runner.trial.printing import PRINTED, Printed
from aes.runner.trial.resources import Resources
from aes.runner.user import Move, ScriptedUser, User

_NO_RESPONSE = Response("")
_AGENT_FILE = "agent file"
_WATCHED = "watched tools"


class Conversation:
    """`hold` runs it. Afterwards its attributes say what happened."""

    def __init__(self, resources: Resources, case: Case, plan: Plan, tape: Tape) -> None:
        self.resources = resources
        self.case = case
        self.plan = plan
        self.tape = tape
        self._setup = resources.agents.setups[case.key]
        self._observed = observed_tools() if self._setup.runs_here else {}
        self.answers_only = self._setup.answers_only
        self.deadline = Deadline(self._setup.timeout, tape, resources.watchdog)
        self.judging = Judging(self._setup.judges_timeout)
        self.transcriber = Transcriber(self._observed, case.simulate, tape.invented)
        self.printed = Printed()
        self.ending = ""
        self.error: BaseException | None = None
        self.error_channel = Channel.AGENT
        """Whose turn it was when `error` was raised."""
        self._runs_listed = 0
        self._respond: Respond | None = None
        self._opened: list[AbstractAsyncContextManager[Any]] = []

    async def hold(self, workspace: Workspace | None, fixtures: Fixtures = NO_FIXTURES) -> None:
        """Never raises: it runs in a task of its own, where even SystemExit is the agent's error."""
        resources = self.resources
        tape = self.tape
        self._context = TrialContext(
            self.case, resources.settings, tape, resources.models, resources.tools, workspace, tape.warn, fixtures
        )
        TAPE_CONTEXT.set(TapeContext(tape, Channel.AGENT))
        PRINTED.set(self.printed)
        try:
            self._check_agent_file()
            self._check_watched_tools()
            await self._talk()
        except BaseException as error:
            self.error = error
        for opened in reversed(self._opened):
            await self._close(opened)
        if (late := self._unlisted_runs()) and self.error is None:
            tape.fail(f"the watched tool `{late[0].call.name}` ran after the agent's last answer, so no check saw it")
        self.deadline.stop_clock()
        await tape.finish_children()
        self.deadline.end()

    def _unlisted_runs(self) -> Sequence[ToolRun]:
        """The watched calls that no turn has yet. One that began between two turns counts in the later."""
        runs = self._context.tape.tool_runs[self._runs_listed :]
        self._runs_listed += len(runs)
        return runs

    def _check_agent_file(self) -> None:
        """Recorded answers stand in for an agent, so they hold only while its file describes the same one."""
        if definition := self._setup.definition:
            recorded = self.tape.recorded
            has_answers = any(exchange.request.kind is Kind.ANSWER for exchange in recorded.exchanges)
            changed = recorded.recorded_choices.get(_AGENT_FILE, definition) != definition
            if changed and has_answers and self.tape.replays(Channel.AGENT):
                raise self.tape.miss(Channel.AGENT, Drift("the agent's file changed"))
            self.tape.set_pin(_AGENT_FILE, definition)

    def _check_watched_tools(self) -> None:
        """Recorded answers carry the calls of the tools that were watched then, and of no others."""
        watched = self.resources.settings.watched_tools
        if not (watched and self.answers_only) or self.case.agent == NO_AGENT or self._setup.definition:
            return
        if self.tape.replays(Channel.AGENT):
            recorded = self.tape.pin(_WATCHED, "").splitlines()
            for name in (name for name in watched if name not in recorded):
                raise self.tape.miss(Channel.AGENT, Drift(f"the answers were recorded before {name} was watched"))
        else:
            self.tape.set_pin(_WATCHED, "\n".join(watched))

    async def _close(self, opened: AbstractAsyncContextManager[Any]) -> None:
        self.deadline.start_closing()
        cause = self.error
        try:
            if cause is None:
                await opened.__aexit__(None, None, None)
            else:
                await opened.__aexit__(type(cause), cause, cause.__traceback__)
        except BaseException as error:
            self.error = error

    async def _talk(self) -> None:
        turns = self.transcriber.turns
        user = self._user()
        while True:
            move = user.move(turns)
            if not isinstance(move, Move):
                self.error_channel = Channel.SIMULATOR
                with use_tape(TapeContext(self.tape, Channel.SIMULATOR)):
                    move = await move
                self.error_channel = Channel.AGENT
            if move.checks:
                await self._judge(move.checks, turns[-1:], len(turns))
            if move.message is None:
                self.ending = move.ending
                break
            await self._take_turn(move.message)
            if self.deadline.expired or Channel.AGENT in self.tape.misses:
                return
            if checks := self.plan.after_turn(len(turns)):
                await self._judge(checks, turns[-1:], len(turns))
        if self.plan.final:
            await self._judge(self.plan.final, turns, None)

    def _user(self) -> User:
        if self.case.simulate is None:
            return ScriptedUser(self.case)
        from aes.runner.simulation import SimulatedUser

        user = SimulatedUser(self._context, self.resources.planner)
        self._opened.append(aclosing(user))
        return user

    async def _take_turn(self, message: Any) -> None:
        """The turn is added to the transcript however it ends."""
        tape = self.tape
        transcriber = self.transcriber
        tape.begin_turn(len(transcriber.turns) + 1)
        history = transcriber.transcript().messages if transcriber.turns else []
        first = len(tape.exchanges)
        stopwatch = _Stopwatch(tape, len(transcriber.turns))
        watch = spans.Watch() if self.plan.reads_spans else None
        answer = self._recorded_answer if self.answers_only else self._answer
        response = _NO_RESPONSE
        try:
            with self.deadline:
                response = await answer(message, history)
        finally:
            seconds = stopwatch.seconds()
            tape.settle()
            exchanges = [exchange for exchange in tape.exchanges[first:] if exchange.channel is Channel.AGENT]
            notes = self._context.notes.taken()
            spans_seen = watch.end() if watch else ()
            runs = self._unlisted_runs()
            transcriber.add(
                message,
                response,
                exchanges,
                notes,
                seconds,
                spans_seen,
                tape.take_blind_spots(),
                runs,
                has_children=tape.has_children,
                refused=tape.refused,
            )
        if transcriber.turns[-1].model_calls and (warning := transcriber.turns[-1].model_calls[-1].warning):
            tape.warn(warning)

    async def _answer(self, message: Any, history: History) -> Response:
        if self._respond is None:
            opened = self._setup.agent.open(self._context)
            if isinstance(opened, nullcontext):  # A plain function has nothing to close.
                self._respond = opened.enter_result
            else:
                self._respond = await opened.__aenter__()
                self._opened.append(opened)
        return await self._respond(message, history)

    async def _recorded_answer(self, message: Any, history: History) -> Response:
        request = answer_request(message, history, self.case.context)
        exchange = await taped(
            TapeContext(self.tape, Channel.AGENT), request, lambda: self._watched_answer(message, history)
        )
        return Response(**exchange.reply.json)

    async def _watched_answer(self, message: Any, history: History) -> Any:
        """The answer as a recording holds it. The agent's own calls give its tool calls, usage and faults."""
        if self._context.tape is self.tape:
            self._context = replace(self._context, tape=self.tape.side_tape())
        side = self._context.tape
        notes = self._context.notes
        first = len(side.exchanges)
        try:
            with use_tape(TapeContext(side, Channel.AGENT)):
                response = await self._answer(message, history)
        finally:
            side.settle()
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
        usage = jsonable(turn.usage) if turn.usage.calls else None
        response = dataclasses.replace(
            response, tool_calls=jsonable(turn.tool_calls), usage=usage, metadata=turn.metadata
        )
        return answer_reply(with_blind_spots(response, turn.blind_spots))

    async def _judge(self, checks: Sequence[Planned], turns: Sequence[Turn], turn: int | None) -> None:
        context = self._context
        transcript = self.transcriber.transcript()
        evidence = Evidence(
            self.case,
            transcript,
            turns,
            context.settings,
            self.tape,
            context.models,
            context.workspace,
            context.fixtures,
        )
        await self.judging.judge(checks, evidence, turn)


class _Stopwatch:
    """How long a turn takes with a real model: without waits for `rate_limit`, and with reused calls as recorded."""

    def __init__(self, tape: Tape, earlier_turns: int) -> None:
        self._tape = tape
        self._earlier_turns = earlier_turns
        self._earlier_reused = len(tape.reused)
        self._zero = TERMINAL.clock() - tape.waited

    def seconds(self) -> float | None:
        tape = self._tape
        if tape.replays(Channel.AGENT):
            return next(iter(tape.recorded.seconds[self._earlier_turns :]), None)
        seconds = max(TERMINAL.clock() - tape.waited - self._zero, 0)
        for exchange in tape.reused[self._earlier_reused :]:
            seconds += exchange.seconds
        return round(seconds, 3)
