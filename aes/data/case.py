"""A case: an input or a conversation, and its checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from aes.data.fields import Form, Fraction, Json, Lowered, Many, Message, Positive, Text, Trials, Word, typed
from aes.data.fixtures import FixtureReference
from aes.data.simulation import Simulation
from aes.data.text import digest, dumps
from aes.data.workspace import WorkspaceForm


class ScriptedTurn(Form):
    user: Message
    expect: Any = None


def _turn(value: Any) -> Any:
    return value if isinstance(value, dict | ScriptedTurn) else {"user": value}


def _skip(value: Any) -> Any:
    """Quoted, or filled in from a row, "false" is text, and would pass for a reason."""
    if isinstance(value, str) and value.strip().lower() in ("false", "no", "n", "off", "0"):
        return False
    return typed(value)


def _asked(expect: Any) -> Any:
    """Checks as they are written, but for `critical`: it changes no pass rate, so history may go on."""
    if isinstance(expect, list | tuple):
        return [_asked(group) for group in expect]
    if isinstance(expect, dict) and "critical" in expect:
        return {key: value for key, value in expect.items() if key != "critical"}
    return expect


def _given(form: Form) -> Any:
    return form.model_dump(exclude_defaults=True)


class Case(Form):
    """One thing to try. It has one of `input`, `turns` and `simulate`, and checks in `expect`."""

    id: Word
    input: Message = None
    text_input: Text | None = None
    """What an agent that takes text gets in place of an `input` that is data."""
    turns: Annotated[list[Annotated[ScriptedTurn, BeforeValidator(_turn)]], Field(min_length=1)] | None = None
    simulate: Simulation | None = None
    expect: Any = None
    policies: Any = None
    description: Text = ""
    category: Text | None = None
    tags: Many[Word] = Field(default_factory=list)
    context: Json = None
    metadata: Annotated[dict[str, Any], BeforeValidator(typed)] = Field(default_factory=dict)
    agent: Word | None = None
    replay: Literal["calls", "answers"] | None = None
    trials: Trials | None = None
    min_pass_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_score: Fraction | None = None
    timeout: Positive | None = None
    workspace: WorkspaceForm | None = None
    fixtures: Many[FixtureReference] = Field(default_factory=list)
    clock: Annotated[Literal["real", "recorded"], Lowered] | None = None
    skip: Annotated[bool | str, BeforeValidator(_skip)] = False
    """True, or the reason."""
    suite: str = Field("cases", exclude=True)
    file: str = Field("", exclude=True)
    line: int | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _has_one_opening(self) -> Self:
        given = [name for name in ("input", "turns", "simulate") if getattr(self, name) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none of them"
            raise ValueError(f'case "{self.id}" needs one of input, turns and simulate, but has {found}')
        return self

    @property
    def key(self) -> tuple[str, str]:
        return self.suite, self.id

    def fingerprint(self) -> str:
        """Changes when the case asks or expects something else, which restarts its history."""
        turns = [[turn.user, _asked(turn.expect)] for turn in self.turns] if self.turns else None
        simulation = self.simulate and _given(self.simulate)
        if simulation:
            goal = simulation["goal"]
            goal.update({key: _asked(goal[key]) for key in ("expect", "each_turn") if key in goal})
        forms = [simulation, self.workspace and _given(self.workspace)]
        if self.fixtures:
            forms.append(self.fixtures)
        return digest(dumps([self.input, turns, forms, self.context, _asked(self.expect), self.min_score]), 8)
