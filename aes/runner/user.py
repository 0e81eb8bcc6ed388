"""The other side of a conversation."""

from collections.abc import Awaitable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from aes.checks.plan import Planned
from aes.core.case import Case
from aes.core.transcript import Turn


class Move(Struct, frozen=True):
    """What the user does after an answer, or at the start."""

    message: Any = None
    """None ends the conversation."""
    ending: str = ""
    checks: Sequence[Planned] = ()
    """The user's own questions about the answer just given."""


class User(Protocol):
    def move(self, turns: Sequence[Turn]) -> Move | Awaitable[Move]: ...


class ScriptedUser:
    def __init__(self, case: Case) -> None:
        self._messages = [turn.user for turn in case.turns] if case.turns else [case.input]

    def move(self, turns: Sequence[Turn]) -> Move:
        return Move(self._messages[len(turns)] if len(turns) < len(self._messages) else None)
