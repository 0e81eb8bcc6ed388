"""Who a simulated user is, and what they want."""

from typing import Annotated, Any

from pydantic import Field

from aes.core.fields import Form, Json, Many, Text, Word
from aes.core.text import as_text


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
    goals: Many[Word] = Field(default_factory=list)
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
    """A persona's facts, however they were written, as one line."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {as_text(item)}" for key, item in value.items())
    return "; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value).strip()
