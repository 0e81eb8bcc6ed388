"""One conversation between a user and the agent, judged turn by turn. A single input is its shortest form."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any, cast

from msgspec.structs import replace

from aes.agent.base import Respond, TrialContext
from aes.data.case import Case
from aes.data.exchange import Channel
from aes.data.text import jsonable
from aes.data.transcript import Response, Turn
from aes.data.workspace import Workspace
from aes.judge.check import Evidence
from aes.judge.judging import Judging
from aes.judge.plan import Plan, Planned
from aes.replay.answers import answer_reply, answer_request
from aes.replay.current import TRACK, Track, on
from aes.replay.tape import Tape
from aes.runner.trial import spans
from aes.runner.trial.deadline import Deadline
from aes.runner.trial.harness import Harness
from aes.runner.trial.printing import PRINTED, Printed
from aes.runner.trial.transcribe import Transcriber
from aes.runner.trial.user import Move, ScriptedUser, User
from aes.runtime.imports import own

_NO_RESPONSE = Response("")


class Conversation:
    def __init__(self, harness: Harness, case: Case, plan: Plan, tape: Tape) -> None:
        self.harness, self.case, self.plan, self.tape = harness, case, plan, tape
        self._role = harness.role(case)
        self.answers_only = self._role.answers_only
        self.deadline = Deadline(self._role.timeout, tape, harness.watchdog)
        self.judging = Judging(self._role.judges_timeout)
        self.transcriber = Transcriber()
        self.printed = Printed()
        self.ending = ""
        self.error: BaseException | None = None
        self.error_channel = Channel.AGENT
        """Whose turn it was when `error` was raised."""
        self._session: Respond | None = None
        self._opened: list[AbstractAsyncContextManager[Any]] = []

    async def hold(self, workspace: Workspace | None) -> None:
        """Never raises: it runs in a task of its own, where even SystemExit is the agent's error."""
        harness, tape = self.harness, self.tape
        self._trial = TrialContext(
            self.case, harness.settings, tape, harness.models, harness.tools, workspace, tape.warn
        )
        TRACK.set(Track(tape, Channel.AGENT))
        PRINTED.set(self.printed)
        try:
            await self._talk()
        except BaseException as error:
            self.error = error
        for opened in reversed(self._opened):
            self.deadline.start_closing()
            cause = self.error
            try:
                await opened.__aexit__(*(None,) * 3 if cause is None else (type(cause), cause, cause.__traceback__))
            except BaseException as error:
                self.error = error
        self.deadline.end()

    async def _talk(self) -> None:
        turns, plan, user = self.transcriber.turns, self.plan, self._user()
        while True:
            move = user.move(turns)
            if not isinstance(move, Move):
                self.error_channel = Channel.SIMULATOR
                with on(Track(self.tape, Channel.SIMULATOR)):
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
            if checks := [*plan.by_turn.get(len(turns), ()), *plan.every_turn]:
                await self._judge(checks, turns[-1:], len(turns))
        await self._judge(plan.final, turns, None)

    def _user(self) -> User:
        if self.case.simulate is None:
            return ScriptedUser(self.case)
        user: Any = own("aes.runner.trial.simulation:SimulatedUser")(self._trial, self.harness.planner)
        self._opened.append(aclosing(user))
        return cast(User, user)

    async def _take_turn(self, message: Any) -> None:
        tape, notes, transcriber = self.tape, self._trial.notes, self.transcriber
        tape.turn = len(transcriber.turns) + 1
        history = transcriber.transcript().messages if transcriber.turns else []
        first, reused, waited, started = len(tape.exchanges), len(tape.reused), tape.waited, time.monotonic()
        response, watch = _NO_RESPONSE, spans.Watch() if self.plan.reads_spans else None
        try:
            with self.deadline:
                response = await (self._recorded_answer if self.answers_only else self._answer)(message, history)
        finally:
            seconds: float | None
            if Channel.AGENT in tape.live:
                seconds = max(time.monotonic() - started - (tape.waited - waited), 0)
                seconds = round(sum((e.seconds for e in tape.reused[reused:]), seconds) if tape.reused else seconds, 3)
            else:
                seconds = next(iter(tape.recorded.seconds[tape.turn - 1 :]), None)
            tape.settle()
            exchanges = tape.exchanges and [e for e in tape.exchanges[first:] if e.channel is Channel.AGENT]
            transcriber.add(message, response, exchanges, notes.taken(), seconds, watch.end() if watch else ())

    async def _answer(self, message: Any, history: list[dict[str, Any]]) -> Response:
        if self._session is None:
            opened = self._role.agent().open(self._trial)
            if isinstance(opened, nullcontext):  # A plain function has nothing to close.
                self._session = opened.enter_result
            else:
                self._session = await opened.__aenter__()
                self._opened.append(opened)
        return await self._session(message, history)

    async def _recorded_answer(self, message: Any, history: list[dict[str, Any]]) -> Response:
        async def live() -> Any:
            # The agent's own calls are watched, for its tool calls, usage and faults, but not kept.
            if self._trial.tape is self.tape:
                self._trial = replace(self._trial, tape=Tape(self.tape.rules, key=self.tape.key))
                self.tape.on_close.append(self._trial.tape.close)
            inner, notes = self._trial.tape, self._trial.notes
            first, heard = len(inner.exchanges), Transcriber()
            try:
                with on(Track(inner, Channel.AGENT)):
                    response = await self._answer(message, history)
            finally:
                inner.settle()
                self.tape.paid += inner.paid
                inner.paid = []
            heard.add(message, response, inner.exchanges[first:], notes, None)
            notes.tool_calls.clear()
            turn = heard.turns[0]
            usage = jsonable(turn.usage) if turn.usage.calls else None
            return answer_reply(dataclasses.replace(response, tool_calls=jsonable(turn.tool_calls), usage=usage))

        request = answer_request(message, history, self.case.context)
        return Response(**(await self.tape.call(Channel.AGENT, request, live)).reply.json)

    async def _judge(self, checks: Sequence[Planned], turns: Sequence[Turn], turn: int | None) -> None:
        if checks:
            trial, transcript = self._trial, self.transcriber.transcript()
            evidence = Evidence(self.case, transcript, turns, trial.settings, self.tape, trial.models, trial.workspace)
            await self.judging.judge(checks, evidence, turn)
