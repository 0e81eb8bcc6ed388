"""A user whom a model or another agent plays."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from aes import llm
from aes.agents import load_agent
from aes.agents.base import Notes, Respond, TrialContext
from aes.checks.check import Check, Evidence
from aes.checks.plan import Planned, Planner
from aes.core.case import Simulation, in_words
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.text import as_text
from aes.core.transcript import Turn
from aes.core.verdict import Verdict
from aes.runner.user import Move
from aes.settings import is_agent_file

PROMPTS = {
    "1": {
        "role": "You play a user who is chatting with an agent. Write only the user's words, in one or two sentences.",
        "description": "Who you are: {}",
        "traits": "Your manner: {}",
        "tells": "Facts you offer freely: {}",
        "hides": "Facts you keep back until the agent asks for them: {}",
        "objective": "Your goal: {}",
        "reply": (
            'Reply in JSON. "status" is "goal" once the agent has met your goal, "gave_up" if it never will, '
            'and otherwise "continue". "message" is what you say next, or empty when you stop.'
        ),
        "questions": 'In "questions" you may list up to {} yes/no questions on the last answer, where yes is good.',
        "open": "Write your first message.",
        "answer": "The agent answers: {}",
    }
}
"""A recording replays with the version that it was made with, so a new wording is a new entry."""


def _strict(schema: dict[str, Any]) -> None:
    """The model is asked for every key. Reading its reply is more lenient."""
    schema["required"] = list(schema["properties"])
    for field in schema["properties"].values():
        field.pop("default", None)


class _Reply(BaseModel):
    model_config = ConfigDict(json_schema_extra=_strict, title="Reply")


class _Opening(_Reply):
    message: Annotated[str, StringConstraints(strip_whitespace=True)] = ""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.message and getattr(self, "status", "continue") == "continue":
            raise ValueError("the message is empty")
        return self


class _Last(_Reply):
    status: Literal["continue", "goal", "gave_up"]


class _Next(_Opening, _Last):
    pass


class _Asking(_Reply):
    questions: list[str] = []


class _LastAsking(_Asking, _Last):
    pass


class _NextAsking(_Asking, _Next):
    pass


class _GoalMet(Check):
    survives_redaction = True
    ending: str

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = {"goal": "it was", "gave_up": "the user gave up", "max_turns": "the turns ran out"}[self.ending]
        return Verdict(self.ending == "goal", reason=f"expected the goal to be met, and {found}")

    def identity(self) -> Any:
        return "must_meet"


class SimulatedUser:
    """It is shown the agent's answers and nothing else of the agent: no prompt, tool call or reasoning."""

    def __init__(self, trial: TrialContext, planner: Planner) -> None:
        assert trial.case.simulate
        self._trial, self._planner, self._goal = trial, planner, trial.case.simulate.goal
        version = trial.tape.pin("simulator prompt", max(PROMPTS, key=int))
        if version not in PROMPTS:
            raise AesError(f"it was recorded with prompt version {version}, which this aes lacks. Upgrade aes.")
        self._prompt = PROMPTS[version]
        self._asks = bool(self._goal.max_questions) and trial.tape.pin("simulator questions", _has_judge(trial)) == "on"
        self._system = _system(self._prompt, trial.case.simulate, asks=self._asks)
        self._player = _player(trial)
        self._models = llm.Models(trial.settings, self._ask_agent) if is_agent_file(self._player) else trial.models
        self._stack = AsyncExitStack()
        self._respond: Respond | None = None

    async def move(self, turns: Sequence[Turn]) -> Move:
        if not turns:
            return Move(self._goal.opening or (await self._ask(turns, _Opening)).message)
        last = len(turns) >= self._goal.max_turns
        plain, asking = (_Last, _LastAsking) if last else (_Next, _NextAsking)
        reply = await self._ask(turns, asking if self._asks else plain)
        checks = self._checks(reply.questions) if self._asks else []
        if reply.status == "continue" and not last:
            return Move(reply.message, checks=checks)
        ending = "max_turns" if reply.status == "continue" else reply.status
        if self._goal.must_meet:
            checks.append(Planned(_GoalMet(ending=ending, weight=0), "goal", ("simulate", "goal", "must_meet")))
        return Move(ending=ending, checks=checks)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _ask(self, turns: Sequence[Turn], form: type[_Reply]) -> Any:
        messages = [{"role": "user", "content": self._prompt["open"]}]
        for turn in turns:
            said = {"status": "continue", "message": turn.input}
            messages += [
                {"role": "assistant", "content": as_text(said)},
                {"role": "user", "content": self._prompt["answer"].format(json.dumps(turn.text, ensure_ascii=False))},
            ]
        seconds = max(self._trial.settings.timeout, self._trial.case.timeout or 0)
        try:
            async with asyncio.timeout(seconds):
                return await self._models.ask(self._player, self._system, messages, form)
        except TimeoutError:
            raise AesError(f"it gave no reply within {seconds:g} s. Raise `timeout` in the settings.") from None

    async def _ask_agent(self, prompt: str) -> Any:
        """Each prompt holds the whole conversation, since earlier replies may have come from a recording."""
        if self._respond is None:
            trial = self._trial
            tape = trial.tape.side_tape(Channel.SIMULATOR)
            apart = replace(trial, tape=tape, tools={}, workspace=None, notes=Notes())
            self._respond = await self._stack.enter_async_context(load_agent(self._player, trial.settings).open(apart))
        return (await self._respond(prompt, [])).output

    def _checks(self, questions: list[str]) -> list[Planned]:
        asked = list(dict.fromkeys(filter(None, map(str.strip, questions))))[: self._goal.max_questions]
        planned = self._planner.checks([{"questions": [question]} for question in asked], ("simulate",), [])
        return [replace(check, aside=True) for check in planned]


def _system(prompt: dict[str, str], simulation: Simulation, *, asks: bool) -> str:
    persona, goal = simulation.persona, simulation.goal
    facts = {name: getattr(persona, name) for name in ("description", "traits", "tells", "hides")}
    facts["objective"] = goal.objective
    lines = [prompt[name].format(in_words(value)) for name, value in facts.items() if value not in (None, "", [], {})]
    return "\n".join(
        [prompt["role"], *lines, prompt["reply"], *[prompt["questions"].format(goal.max_questions)] * asks]
    )


def _has_judge(trial: TrialContext) -> str:
    try:
        llm.api_key(llm.resolve(trial.settings.judge_model, trial.settings))
    except AesError:
        return "off"
    return "on"


def _player(trial: TrialContext) -> str:
    """The model or agent file that plays the user. Replay needs no flag that the recording was made with."""
    tape, name = trial.tape, trial.settings.simulator_model
    named = name in trial.settings.models or ":" in name or is_agent_file(name)
    if not named and tape.replays(Channel.SIMULATOR):
        name = tape.recorded.recorded_choices.get("simulator", name)
    tape.set_pin("simulator", name)
    return name
