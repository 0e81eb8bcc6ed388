"""What is known of the tool call at hand. `@aes.tool` imports this in production, so it stays light."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from aes.data.exchange import Request
    from aes.data.transcript import ToolRun


class Mark(NamedTuple):
    """What becomes of one call of a function."""

    name: str = ""
    """Empty for the function's own."""
    recorded: bool = False
    watched: bool = False
    by_object: bool = False
    """A setting records this function for one object, or under another name, even if not in this call."""


class MarkedCall(Protocol):
    """A marked tool that is really running. No tape is current inside it, so it is told what a tape would be."""

    def note_tool_run(self, run: "ToolRun") -> None: ...

    def note_model_call(self, address: str, *, converses: bool) -> None: ...

    def keep_request(self, connection: object, head: "Request") -> None: ...

    def take_request(self, connection: object) -> "Request | None": ...


MARKED_CALL: ContextVar[MarkedCall | None] = ContextVar("aes_marked_call", default=None)
