"""What is known of the tool call at hand. `@aes.tool` imports this in production, so it stays light."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol

from aes.capture.current import TapeContext, current

if TYPE_CHECKING:
    from aes.core.exchange import Request
    from aes.core.problem import Problem
    from aes.core.transcript import ToolRun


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

    def note_model_call(self, address: str, *, is_chat: bool) -> None: ...

    def report(self, problem: "Problem") -> None: ...

    def track_for_processes(self) -> TapeContext | None: ...

    def keep_request(self, connection: object, head: "Request") -> None: ...

    def take_request(self, connection: object) -> "Request | None": ...


MARKED_CALL: ContextVar[MarkedCall | None] = ContextVar("aes_marked_call", default=None)


def track_for_processes() -> TapeContext | None:
    """As `current`, except that inside a marked tool it is where that tool's processes send their calls."""
    call = MARKED_CALL.get()
    return current() or (call.track_for_processes() if call else None)
