"""The simulated user, whom a model or another agent plays."""

import asyncio
import functools
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, StringConstraints, create_model, model_validator

from aes import llm
from aes.agents.base import Respond, TrialContext
from aes.agents.loading import load_agent
from aes.checks.check import Check, Evidence
from aes.checks.judging import Planned, Planner
from aes.core.case import Simulation, in_words
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.text import as_text
from aes.core.transcript import Notes, Turn
from aes.core.verdict import Verdict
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
    """Ask the model for every key, although reading its reply is more lenient."""
    schema["required"] = list(schema["properties"])
    for field in schema["properties"].values():
        field.pop("default", None)


class _Reply(BaseModel):
    model_config = ConfigDict(json_schema_extra=_strict, title="Reply")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if getattr(self, "message", None) == "" and getattr(self, "status", "continue") == "continue":
            raise ValueError("the message is empty")
        return self


_REPLY_FIELDS: dict[str, Any] = {
    "status": (Literal["continue", "goal", "gave_up"], ...),
    "message": (Annotated[str, StringConstraints(strip_whitespace=True)], ""),
    "questions": (list[str], []),
}


@functools.cache
def _reply_form(**wanted: bool) -> type[_Reply]:
    """Return the form of a reply with these fields. Its schema is in recorded requests, so it must never change."""
    fields = {name: field for name, field in _REPLY_FIELDS.items() if wanted.get(name)}
    return create_model("Reply", __base__=_Reply, **fields)


class _GoalMet(Check):
    survives_redaction = True
    ending: str

    def evaluate(self, evidence: Evidence) -> Verdict:
        found = {"goal": "it was", "gave_up": "the user gave up", "max_turns": "the turns ran out"}[self.ending]
        return Verdict(self.ending == "goal", reason=f"expected the goal to be met, and {found}")

    def identity(self) -> Any:
        return "must_meet"


class Move(Struct, frozen=True):
    """What the user does after an answer, or at the start."""

    message: Any = None
    """None ends the conversation."""
    ending: str = ""
    checks: Sequence[Planned] = ()
    """The user's own questions about the answer just given."""


class SimulatedUser:
    """Plays the user of one trial. It sees the agent's answers, and no prompt, tool call or reasoning."""

    def __init__(self, trial: TrialContext, planner: Planner) -> None:
        assert trial.case.simulate
        self._trial, self._planner, self._goal = trial, planner, trial.case.simulate.goal
        version = trial.tape.choice("simulator prompt", max(PROMPTS, key=int))
        if version not in PROMPTS:
            raise AesError(f"it was recorded with prompt version {version}, which this aes lacks. Upgrade aes.")
        self._prompt = PROMPTS[version]
        self._asks = (
            bool(self._goal.max_questions) and trial.tape.choice("simulator questions", _judge_switch(trial)) == "on"
        )
        self._system_prompt = _system_prompt(self._prompt, trial.case.simulate, asks=self._asks)
        self._player = _player(trial)
        self._models = llm.Models(trial.settings, self._ask_agent) if is_agent_file(self._player) else trial.models
        self._stack = AsyncExitStack()
        self._respond: Respond | None = None

    async def move(self, turns: Sequence[Turn]) -> Move:
        if not turns:
            return Move(self._goal.opening or (await self._ask(turns, _reply_form(message=True))).message)
        last = len(turns) >= self._goal.max_turns
        reply = await self._ask(turns, _reply_form(status=True, message=not last, questions=self._asks))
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
                return await self._models.ask(self._player, self._system_prompt, messages, form)
        except TimeoutError:
            raise AesError(f"it gave no reply within {seconds:g} s. Raise `timeout` in the settings.") from None

    async def _ask_agent(self, prompt: str) -> Any:
        """Ask the user's agent. A prompt holds the whole conversation, since earlier replies may be recorded ones."""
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


def _system_prompt(prompt: dict[str, str], simulation: Simulation, *, asks: bool) -> str:
    persona, goal = simulation.persona, simulation.goal
    facts = {name: getattr(persona, name) for name in ("description", "traits", "tells", "hides")}
    facts["objective"] = goal.objective
    lines = [prompt[name].format(in_words(value)) for name, value in facts.items() if value not in (None, "", [], {})]
    return "\n".join(
        [prompt["role"], *lines, prompt["reply"], *[prompt["questions"].format(goal.max_questions)] * asks]
    )


def _judge_switch(trial: TrialContext) -> str:
    try:
        llm.api_key(llm.resolve(trial.settings.judge_model, trial.settings))
    except AesError:
        return "off"
    return "on"


def _player(trial: TrialContext) -> str:
    """Return the model or agent file that plays the user. Replay takes it from the recording, if none is named."""
    tape, name = trial.tape, trial.settings.simulator_model
    named = name in trial.settings.models or ":" in name or is_agent_file(name)
    if not named and tape.replays(Channel.SIMULATOR):
        name = tape.recorded.recorded_choices.get("simulator", name)
    tape.record_choice("simulator", name)
    return name
