"""What the runner needs of an agent, however it is reached."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct, field

from aes.capture.tape import Tape
from aes.core.case import Case
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.text import JsonObject, as_text
from aes.core.transcript import Notes, Response
from aes.core.workspace import Workspace
from aes.llm import Models
from aes.settings import Settings

History = list[JsonObject]
Respond = Callable[[Any, History], Awaitable[Response]]
"""Answers one turn, given its input and the earlier messages."""
Conversation = AbstractAsyncContextManager[Respond]


class TrialContext(Struct, frozen=True):
    """What an agent may use in one trial."""

    case: Case
    settings: Settings
    tape: Tape
    models: Models
    tools: Mapping[str, Callable[..., Any]]
    workspace: Workspace | None
    warn: Callable[[str], None]
    """Adds a warning to the trial's result. Where only answers are recorded, the warnings of `tape` do not reach it."""
    fixtures: Fixtures = NO_FIXTURES
    notes: Notes = field(default_factory=Notes)

    def as_text(self, message: Any) -> str:
        """Return the message for an agent that takes only text."""
        return as_text(self.case.prefer_text(message))


Open = Callable[[TrialContext], Conversation]
"""Opens one conversation, as `Agent.open` does."""


class Agent(ABC):
    answers_only = False
    """Whether its model calls are hidden. Then its answers are recorded, and replay never opens it."""
    timeout: float | None = None
    """The time limit for cases that set none."""

    def prepare_live(self) -> None:  # noqa: B027
        """Raise `AesError` for whatever a live run lacks, before anything is paid for."""

    @abstractmethod
    def open(self, trial: TrialContext) -> Conversation:
        """Open one conversation. It is entered, used and left in one task, which a timeout cancels.

        Raise `AesError` for a failure that a traceback would not explain, and `ProviderError` for one
        that is worth another trial.
        """
