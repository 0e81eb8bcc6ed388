"""One conversation between a user and the agent, judged turn by turn. A single input is its shortest form."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, cast

from msgspec.structs import replace

from aes.agent.base import Notes, Session, Stage
from aes.data.case import Case
from aes.data.exchange import Channel
from aes.data.text import jsonable
from aes.data.transcript import Response, Turn
from aes.data.workspace import Workspace
from aes.imports import own
from aes.judge.check import Evidence
from aes.judge.judging import Judging
from aes.judge.plan import Plan, Planned
from aes.replay.answers import answer_reply, answer_request
from aes.replay.current import TRACK, Track, on
from aes.replay.tape import Tape
from aes.runner import spans
from aes.runner.deadline import Deadline
from aes.runner.harness import Harness
from aes.runner.printing import PRINTED, Printed
from aes.runner.transcribe import Transcriber
from aes.runner.user import ScriptedUser, User


class Conversation:
    def __init__(self, harness: Harness, case: Case, plan: Plan, tape: Tape) -> None:
        self.harness, self.case, self.plan, self.tape = harness, case, plan, tape
        self.answers_only = harness.answers_only(case)
        self.deadline = Deadline(harness.timeout(case), lambda: tape.waited + harness.watchdog.stalled)
        self.judging = Judging(max(self.deadline.seconds, harness.settings.timeout))
        self.transcriber = Transcriber()
        self.printed = Printed()
        self.ending = ""
        self.error: BaseException | None = None
        self.error_channel = Channel.AGENT
        """Whose turn it was when `error` was raised."""
        self._session: Session | None = None

    async def hold(self, workspace: Workspace | None) -> None:
        """Never raises: it runs in a task of its own, where even SystemExit is the agent's error."""
        harness = self.harness
        self._stage = Stage(self.case, harness.settings, self.tape, harness.models, harness.tools, workspace)
        TRACK.set(Track(self.tape, Channel.AGENT))
        PRINTED.set(self.printed)
        task = asyncio.current_task()
        harness.watchdog.listeners[task] = self._on_blocking
        try:
            async with AsyncExitStack() as self._stack:
                await self._talk()
        except BaseException as error:
            self.error = error
        finally:
            del harness.watchdog.listeners[task]

    def _on_blocking(self, seconds: float, place: str) -> bool:
        self.deadline.blocked += seconds
        self.tape.warn(
            f"An async agent blocks the event loop at {place}, so no other case can run meanwhile. "
            "Await an async call there, or make the agent a plain `def`."
        )
        return self.deadline.blocked > self.deadline.seconds

    async def _talk(self) -> None:
        turns, user = self.transcriber.turns, self._user()
        while True:
            self.error_channel = Channel.SIMULATOR
            with on(Track(self.tape, Channel.SIMULATOR)):
                move = await user.move(turns)
            self.error_channel = Channel.AGENT
            if move.checks:
                await self._judge(move.checks, turns[-1:], len(turns))
            if move.message is None:
                self.ending = move.ending
                break
            await self._take_turn(move.message)
            if self.deadline.expired or Channel.AGENT in self.tape.misses:
                return
            await self._judge([*self.plan.by_turn.get(len(turns), ()), *self.plan.every_turn], turns[-1:], len(turns))
        await self._judge(self.plan.final, turns, None)

    def _user(self) -> User:
        if self.case.simulate is None:
            return ScriptedUser(self.case)
        user: Any = own("aes.runner.simulation:SimulatedUser")(self._stage, self.harness.planner)
        self._stack.push_async_callback(user.close)
        return cast(User, user)

    async def _take_turn(self, message: Any) -> None:
        tape, notes = self.tape, self._stage.notes
        tape.turn = len(self.transcriber.turns) + 1
        history = self.transcriber.transcript().messages if self.transcriber.turns else []
        first, reused, waited, started = len(tape.exchanges), len(tape.reused), tape.waited, time.monotonic()
        response = Response("")
        with spans.collected(self.plan) as emitted:
            try:
                with self.deadline:
                    response = await (self._recorded_answer if self.answers_only else self._answer)(message, history)
            finally:
                seconds: float | None
                if tape.replays(Channel.AGENT):
                    seconds = next(iter(tape.recorded.seconds[tape.turn - 1 :]), None)
                else:
                    seconds = time.monotonic() - started - (tape.waited - waited)
                    seconds = round(max(seconds, 0) + sum(e.seconds for e in tape.reused[reused:]), 3)
                tape.settle()
                exchanges = [e for e in tape.exchanges[first:] if e.channel is Channel.AGENT]
                said = Notes(notes.reasoning[:], notes.tool_calls[:])
                notes.reasoning.clear()
                notes.tool_calls.clear()
                self.transcriber.add(message, response, exchanges, said, seconds, tuple(emitted))

    async def _answer(self, message: Any, history: list[dict[str, Any]]) -> Response:
        if self._session is None:
            self._session = await self._stack.enter_async_context(self.harness.agent(self.case).open(self._stage))
        return await self._session(message, history)

    async def _recorded_answer(self, message: Any, history: list[dict[str, Any]]) -> Response:
        async def live() -> Any:
            # The agent's own calls are watched, for its tool calls, usage and faults, but not kept.
            if self._stage.tape is self.tape:
                self._stage = replace(self._stage, tape=Tape(self.tape.rules, key=self.tape.key))
                self.tape.on_close.append(self._stage.tape.close)
            inner, notes = self._stage.tape, self._stage.notes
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
            stage, transcript = self._stage, self.transcriber.transcript()
            evidence = Evidence(self.case, transcript, turns, stage.settings, self.tape, stage.models, stage.workspace)
            await self.judging.judge(checks, evidence, turn)
