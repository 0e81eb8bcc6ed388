"""What the runner needs of an agent, however it is reached."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct, field

from aes.capture.tape import Tape
from aes.core.case import Case
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.text import as_text
from aes.core.transcript import Response, ToolCall
from aes.core.workspace import Workspace
from aes.llm import Models
from aes.settings import Settings

History = list[dict[str, Any]]
Respond = Callable[[Any, History], Awaitable[Response]]
"""Answers one turn, given its input and the earlier messages."""


class Notes(Struct):
    """What an agent tells aes during a turn. A Python agent gets this as `transcript`."""

    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)

    def add_reasoning(self, text: str) -> None:
        self.reasoning.append(str(text))

    def taken(self) -> "Notes":
        """What has been noted, which is then forgotten here."""
        taken = Notes(self.reasoning[:], self.tool_calls[:])
        self.reasoning.clear()
        self.tool_calls.clear()
        return taken


class TrialContext(Struct, frozen=True):
    """What surrounds an agent in one trial."""

    case: Case
    settings: Settings
    tape: Tape
    models: Models
    tools: Mapping[str, Callable[..., Any]]
    workspace: Workspace | None
    warn: Callable[[str], None]
    """Reaches the trial's result, as the warnings of `tape` do not where only answers are recorded."""
    fixtures: Fixtures = NO_FIXTURES
    notes: Notes = field(default_factory=Notes)

    def own_text(self, message: Any) -> Any:
        """For an agent that prefers text: the case's text for an input that is data, or else the message."""
        text = self.case.text_input
        return message if text is None else text

    def as_text(self, message: Any) -> str:
        """For an agent that takes only text."""
        return as_text(self.own_text(message))


class Agent(ABC):
    answers_only = False
    """Its model calls are hidden, so its answers are recorded, and replay never opens it."""
    timeout: float | None = None
    """For cases that set none."""

    def prepare_live(self) -> None:  # noqa: B027
        """Raise `AesError` for whatever a live run lacks, before anything is paid for."""

    @abstractmethod
    def open(self, trial: TrialContext) -> AbstractAsyncContextManager[Respond]:
        """One conversation. It is entered, used and left in one task, which a timeout cancels.

        Raise `AesError` for a failure that a traceback would not explain, and `ProviderError` for one
        that is worth another trial.
        """
