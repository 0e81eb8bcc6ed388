"""A case: an input, a scripted conversation or a simulated user, and the checks on the agent's answers."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from aes.core.fields import (
    Form,
    Fraction,
    Json,
    Lowered,
    Many,
    Message,
    Mistake,
    Positive,
    Text,
    Trials,
    Word,
    Words,
    listed,
    short_for,
    typed,
    validated,
)
from aes.core.fixtures import FixtureReference
from aes.core.text import JsonObject, as_text, digest, dumps, without
from aes.core.workspace import WorkspaceForm

INPUT_KEYS = ("input", "turns", "simulate")
_NO_SKIP = re.compile(
    r"(?i)f|false|falsch|fals[oa]|faux|onwaar|ложь|n|no|non|nein|nee|n[ãa]o|нет|否|off|-?0*[.,]?0+%?"
    r"|#?n/?a|n\.a\.|<na>|na[nt]|\\n|none|\(?null\)?|nil|undefined|[-–—−_.?~/☐]*"
)


class Persona(Form):
    id: Word = "user"
    """The name by which cases choose it."""
    description: Word
    """Who the user is."""
    traits: Json = None
    """How the user behaves."""
    tells: Json = None
    """Facts that the user offers freely."""
    hides: Json = None
    """Facts that the user gives only when asked."""
    goals: Words
    """The ids of its goals. A persona that lists some takes no other by id."""


class Goal(Form):
    id: Word = "goal"
    """The name by which cases and personas choose it."""
    objective: Word
    """What the user wants."""
    opening: Text | None = None
    """The first message, word for word. Without it the simulated user writes one."""
    max_turns: Annotated[int, Field(ge=1, le=1000)] = 10
    """The conversation ends after this many turns, at most 1,000."""
    max_questions: Annotated[int, Field(ge=0, le=3)] = 3
    """How many yes-or-no questions of its own the user may put to the judge about each answer, up to 3. Each costs a
    call. They are shown apart and never count. With no judge model, it asks none."""
    must_meet: bool = False
    """The case fails unless the simulated user finds the goal met. It is off, as some goals should be refused."""
    each_turn: Any = None
    """Checks on every answer, written as in `expect`."""
    expect: Any = None
    """Checks at the finish, beside the case's own."""


class Simulation(Form):
    """A case's `simulate`, once its persona and goal have been looked up."""

    persona: Persona
    goal: Goal


def in_words(value: Any) -> str:
    """Return a persona's facts as one line, whether they were written as text, a list or a mapping."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {as_text(item)}" for key, item in value.items())
    return "; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value).strip()


class ScriptedTurn(Form):
    user: Message
    expect: Any = None


class ToolResult(Form):
    """What a case gives in place of running a tool."""

    arguments: JsonObject = Field(default_factory=dict)
    """The call must have these, and may have more."""
    result: Any = None
    raises: Word | None = None
    """An exception's class and message, as in `TimeoutError: no answer`."""

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if ("result" in self.model_fields_set) == bool(self.raises):
            raise ValueError("give either `result` or `raises`")
        return self

    def fits(self, arguments: JsonObject) -> bool:
        return _holds(arguments, self.arguments)


def _holds(given: Any, wanted: Any) -> bool:
    """Whether a value has all that is wanted. A number and its text are the same, as YAML does not show which it is."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return all(key in given and _holds(given[key], value) for key, value in wanted.items())
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_holds, given, wanted))
    return bool(given == wanted) or as_text(given) == as_text(wanted)


class ResultsByCall(Form):
    cases: list[ToolResult] = Field(alias="$cases", min_length=1)
    """The first that fits a call answers it."""


def tool_results(written: Any) -> list[ToolResult]:
    """Read what `tool_results` gives for one tool. Raises `ValueError` for a mistake."""
    keys = list(written) if isinstance(written, dict) else []
    if not any(key.lower().startswith("$case") for key in keys):
        return [ToolResult.model_validate(written if keys == ["raises"] else {"result": written})]
    found: list[Mistake] = []
    if by_call := validated(ResultsByCall, written, found):
        return by_call.cases
    raise ValueError(found[-1][1])  # An unknown key comes last, and explains a missing one.


def _skip(value: Any) -> Any:
    """Read "no", zero and a table's marks for an empty cell as false. As text, they would pass for a reason."""
    return False if _NO_SKIP.fullmatch(str(value).strip()) else typed(value)


def _without_critical(expect: Any) -> Any:
    """Return checks as written, less `critical`: it changes no pass rate, so the case keeps its history."""
    if isinstance(expect, (list, tuple)):
        return [_without_critical(group) for group in expect]
    return without(expect, "critical") if isinstance(expect, dict) and "critical" in expect else expect


class Case(Form):
    """One thing to try. It has one of `input`, `turns` and `simulate`, and checks in `expect`."""

    id: Word
    """Unique in the suite. It names the recording and the history."""
    input: Message = None
    """One message: text, or any JSON."""
    text_input: Text | None = None
    """What an agent that takes text gets in place of an `input` that is data."""
    turns: Annotated[list[Annotated[ScriptedTurn, short_for("user")]], Field(min_length=1)] | None = None
    """A scripted conversation. Each turn is a message, or has `user` and its own `expect`."""
    simulate: Simulation | None = None
    """A `persona` and a `goal`, for a conversation in which a model plays the user."""
    expect: Any = None
    """The checks. A case needs a required one, or a `min_score`."""
    policies: Any = None
    """Checks on every turn, each with an `id` and a `severity`."""
    description: Text = ""
    """For readers."""
    category: Text | None = None
    """Groups cases in reports."""
    tags: Many[Word] = Field(default_factory=list)
    """For `--tag`, and for groups in reports."""
    context: Json = None
    """Data for the agents, judges and fixtures that ask for it."""
    metadata: Annotated[JsonObject, BeforeValidator(typed)] = Field(default_factory=dict)
    """Any data of your own."""
    agent: Word | None = None
    """As in the settings."""
    replay: Literal["calls", "answers"] | None = None
    """As in the settings."""
    trials: Trials | None = None
    """As in the settings."""
    min_pass_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the trials that must pass."""
    min_score: Fraction | None = None
    """The weighted mean of a trial's verdicts must reach this too."""
    timeout: Positive | None = None
    """As in the settings."""
    workspace: WorkspaceForm | None = None
    """A temporary folder for each trial. `true` or `{}` is an empty one."""
    fixtures: Annotated[tuple[FixtureReference, ...], BeforeValidator(listed)] = ()
    """Fixtures beside those of the settings. Of two with one name, the nearer to the case wins."""
    tool_results: dict[Word, Annotated[Json, AfterValidator(lambda given: tool_results(given) and given)]] | None = None
    """For each tool's name, [its result](replay.md#give-a-tools-results). That tool never runs."""
    clock: Annotated[Literal["real", "recorded"], Lowered] | None = None
    """As in the settings."""
    skip: Annotated[bool | str, BeforeValidator(_skip)] = False
    """`true`, or the reason. `no`, `0`, `-`, `nan` and the like skip nothing, so a column of `examples` can decide."""
    suite: str = Field("cases", exclude=True)
    file: str = Field("", exclude=True)
    line: int | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _has_one_kind_of_input(self) -> Self:
        if (self.input is None) + (self.turns is None) + (self.simulate is None) != 2:
            found = " and ".join(key for key in INPUT_KEYS if getattr(self, key) is not None) or "none of them"
            raise ValueError(f'case "{self.id}" needs one of input, turns and simulate, but has {found}')
        return self

    @property
    def key(self) -> tuple[str, str]:
        return self.suite, self.id

    @property
    def setup_key(self) -> tuple[Any, ...]:
        """What its agent's setup depends on. Cases with the same key share one."""
        return self.agent, self.replay, self.timeout, *self.fixtures

    def prefer_text(self, message: Any) -> Any:
        """Return the case's `text_input` if it has one, and otherwise the message."""
        return message if self.text_input is None else self.text_input

    def fingerprint(self) -> str:
        """Return a digest of what the case asks and expects. When it changes, the case's history starts anew."""
        turns = [[turn.user, _without_critical(turn.expect)] for turn in self.turns] if self.turns else None
        simulation = self.simulate and self.simulate.model_dump(exclude_defaults=True)
        if simulation:
            goal = simulation["goal"]
            goal |= {key: _without_critical(goal[key]) for key in ("expect", "each_turn") if key in goal}
        forms: list[Any] = [simulation, self.workspace and self.workspace.model_dump(exclude_defaults=True)]
        if self.fixtures:
            forms.append(self.fixtures)
        if self.tool_results:
            forms.append(sorted(self.tool_results.items()))
        return digest(
            dumps([self.input, turns, forms, self.context, _without_critical(self.expect), self.min_score]), 8
        )


SET_BY_AES = [name for name, field in Case.model_fields.items() if field.exclude]
"""The fields of a case that no file may give."""
