"""Which tape the running code belongs to, and the decorators with which patches act only in trials.

`@aes.tool` imports this in production, so it stays light.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from aes.core.exchange import Channel, Request

if TYPE_CHECKING:
    from aes.capture.tape import Tape
    from aes.core.transcript import ToolRun

Function = Callable[..., Any]
Args = tuple[Any, ...]
ByName = dict[str, Any]
"""Arguments, options or attributes, by their names."""


class TapeContext(Struct, frozen=True):
    """The tape on which calls go, and the channel that says whose calls they are."""

    tape: "Tape"
    channel: Channel
    is_a_test: bool = False
    """The tape is a hand-written test's. Tests run in turn, so a queue's worker that one starts may serve the next."""

    @property
    def replays(self) -> bool:
        return self.tape.replays(self.channel)

    @property
    def serves_tools(self) -> bool:
        """Whether marked tools, MCP servers and other services answer from a take."""
        return self.replays or (self.is_agents and self.tape.policy.reuses_tools)

    @property
    def is_agents(self) -> bool:
        """Whether the calls are the agent's, and not a judge's or the simulated user's."""
        return self.channel is Channel.AGENT


TAPE_CONTEXT: ContextVar[TapeContext | None] = ContextVar("aes_tape_context")
"""Unset outside trials, and None inside a call that is already being recorded."""
SERVED_QUEUES: ContextVar[frozenset[Any]] = ContextVar("aes_queues_served", default=frozenset())
"""The `QueueUsers` of each queue from which the running thread or task has taken."""
OWN_PORTS: dict[int, bool] = {}
"""The ports that the project's code has taken in this process, and whether it chose each or asked for a free one."""
OWN_PROCESSES: set[int] = set()
"""The processes that the project's code has started."""
_fallback: list[TapeContext] = []


def current() -> TapeContext | None:
    """Return where a call made now belongs. None means that aes leaves it alone."""
    default = _fallback[-1] if _fallback else None
    context = TAPE_CONTEXT.get(default)
    works_for_a_later_test = context and context.is_a_test and context.tape.closed and SERVED_QUEUES.get()
    return default if works_for_a_later_test else context


def served_trials() -> "set[Tape]":
    """Return the running trials that give jobs to a queue from which this thread or task takes them."""
    return {tape for queue in SERVED_QUEUES.get() for tape in queue.dependent_trials()}


def in_project() -> bool:
    """Whether the running code runs in replay too: an agent's, its imports' or a fixture's, not a marked tool's."""
    return bool(_fallback or current()) and not MARKED_CALL.get()


class assigned:
    """Give context variables these values, and their old ones back afterwards."""

    def __init__(self, values: Mapping[ContextVar[Any], Any]) -> None:
        self._values = values

    def __enter__(self) -> None:
        self._tokens = [variable.set(value) for variable, value in self._values.items()]

    def __exit__(self, *error: object) -> None:
        for token in self._tokens:
            token.var.reset(token)


def use_tape(context: TapeContext | None) -> assigned:
    """Send the calls made inside to this tape. With None, aes leaves them alone."""
    return assigned({TAPE_CONTEXT: context})


@contextmanager
def use_tape_by_default(context: TapeContext) -> Iterator[None]:
    """Catch the calls of threads that belong to no trial. Only for a process that aes owns."""
    _fallback.append(context)
    try:
        yield
    finally:
        _fallback.remove(context)


def around(call: Function) -> Function:
    """Make a patch from a function that takes the real one, and then the arguments of each call."""

    def wrap(real: Any, module: Any) -> Any:
        return lambda *args, **kwargs: call(real, *args, **kwargs)

    return wrap


def in_trials(call: Function, find_context: Callable[[], TapeContext | None] = current) -> Function:
    """As `around`, for a function that takes the tape's context first. With no context, the real one is called."""

    def choose(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = find_context()
        return call(context, real, *args, **kwargs) if context else real(*args, **kwargs)

    return around(choose)


class MarkedCall(Protocol):
    """A call of a marked tool that is really running. No tape is current inside it, so it takes a tape's reports."""

    heads: dict[int, Request]
    """For the network guard: the requests whose bodies may still follow, by their connections' ids."""

    def note_tool_run(self, run: "ToolRun") -> None: ...

    def note_model_call(self, address: str, *, is_chat: bool) -> None: ...

    def context_for_processes(self) -> TapeContext | None: ...


MARKED_CALL: ContextVar[MarkedCall | None] = ContextVar("aes_marked_call", default=None)
