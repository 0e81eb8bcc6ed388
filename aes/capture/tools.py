"""A call of a marked tool, and the choice between that and a watched one."""

import ast
import asyncio
import contextlib
import functools
import inspect
import textwrap
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec import ValidationError, convert, to_builtins

from aes.capture.arguments import comparable, is_users
from aes.capture.children.of_tools import RUNNING, tape_for_processes
from aes.capture.current import TapeContext, current, use_tape
from aes.capture.marks import MARKED_CALL, Mark
from aes.capture.run_state import RunState, is_run_context
from aes.capture.tool_files import FILES, Started
from aes.capture.watching import WatchedUse, is_handed_on, running
from aes.core import values
from aes.core.errors import Abort
from aes.core.exchange import Channel, Ending, Kind, Reply, Request
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.core.seeded_random import SEEDED_RANDOM
from aes.core.text import digest
from aes.core.transcript import BlindSpot, ToolCall, ToolRun

_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_BY_OBJECT = "by_object"
"""In a request's body. Older takes lack it: they hold every call of the function, under the function's name."""


def begin_use(
    function: Any, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> "ToolUse | WatchedUse | None":
    """What deals with this call of a function. None where it is simply made. Raises as making a `ToolUse` does."""
    while isinstance(function, functools.partial):
        args = (*function.args, *args)
        kwargs = function.keywords | kwargs
        function = function.func
    track = current()
    if track and mark.by_object and _is_replayed_by_function(track, function):
        mark = Mark(recorded=True)
    name = mark.name or _name(function)
    if track and mark.recorded:
        return ToolUse(track, function, name, _by_name(function, args, kwargs), by_object=mark.by_object)
    listener = track.tape if track and track.channel is Channel.AGENT else MARKED_CALL.get()
    if listener is None or not (mark.recorded or mark.watched) or is_handed_on(name, function):
        return None
    try:
        arguments = _by_name(function, args, kwargs)
    except TypeError:  # The function has its own words for this, or a decorator fills in the rest.
        arguments = ({"args": args} if args else {}) | kwargs
    return WatchedUse(
        function, name, _without_contexts(arguments), listener.note_tool_run, functools.partial(_learn_secrets, track)
    )


def _learn_secrets(track: TapeContext | None, data: Any) -> None:
    """Inside a marked tool there is no track. The call is then in that tool's reply, which is read for secrets."""
    if track:
        with contextlib.suppress(RecursionError):
            track.tape.rules.secrets.read_data(data)


def _by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name not in ("self", "cls")}


def _without_contexts(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not is_run_context(value)}


def _is_replayed_by_function(track: TapeContext, function: Any) -> bool:
    if not track.tape.replays(track.channel):
        return False
    name = _name(function)
    requests = (exchange.request for exchange in track.tape.recorded.exchanges)
    bodies = (request.body for request in requests if request.kind is Kind.TOOL and request.url == name)
    return any(_BY_OBJECT not in body and body.get("code") == _code(function) for body in bodies)


class ToolUse:
    """One call of a marked tool. Making one puts it on the tape, and raises `Miss` or `Abort` if that refuses it.

    `run` or `run_async` then gives the recorded outcome, or calls the tool and keeps its outcome.

    The reply's first key is that outcome: `result`, `items` or `raises`. What else the call did follows, where it
    did any: `files` in the workspace, the session's `state`, `calls` of other tools, and `blind_spots`.
    """

    keeps_items = True

    def __init__(
        self, track: TapeContext, function: Any, name: str, arguments: dict[str, Any], *, by_object: bool
    ) -> None:
        self._track = track
        self._function = function
        self._name = name
        self._state = RunState(arguments.values())
        self._files = FILES.get()
        self._inner_runs: list[ToolRun] = []
        self._blind_spots: list[BlindSpot] = []
        self._for_processes: TapeContext | None = None
        body: dict[str, Any] = {"arguments": {}, "code": _code(function)}
        if by_object:
            body[_BY_OBJECT] = True
        try:
            body["arguments"] = comparable(_without_contexts(arguments))
        except values.Unrecordable as error:
            track.tape.report(
                Problem(ProblemKind.UNRECORDABLE, f"an argument of tool `{name}` cannot be compared: {error}.")
            )
        self._exchange, self._answered = track.tape.play(track.channel, Request(Kind.TOOL, url=name, body=body))
        self._started = time.monotonic()
        self._heads: dict[int, Request] = {}

    def run(self, live: Callable[[], Any]) -> Any:
        if self._answered:
            return self._replayed()
        found = self._files.begin() if self._files else None
        try:
            with self._really_running():
                result = live()
                outcome = "items" if isinstance(result, Iterator) else "result"
                if outcome == "items":
                    result = list(result)
        except Exception as error:
            self._keep("raises", error, found)
            raise
        self._keep(outcome, result, found)
        return iter(result) if outcome == "items" else result

    async def run_async(self, live: Callable[[], Awaitable[Any]]) -> Any:
        await asyncio.sleep(0)
        if self._answered:
            if self._exchange.reply.ending is Ending.CANCELLED:
                await asyncio.Future()  # As when it was recorded, it does not end before the caller gives up.
            return self._replayed()
        found = await asyncio.to_thread(self._files.begin) if self._files else None
        try:
            with self._really_running():
                result = await live()
        except Exception as error:
            self._keep("raises", error, found)
            raise
        self._keep("result", result, found)
        return result

    def note_tool_run(self, run: ToolRun) -> None:
        """Another tool, marked or watched, is called inside this one."""
        self._inner_runs.append(run)
        if self._track.channel is Channel.AGENT:
            self._track.tape.note_tool_run(run)

    def keep_request(self, connection: object, head: Request) -> None:
        """For the network guard: the tool has sent a request's head, and its body may follow."""
        self._heads[id(connection)] = head

    def take_request(self, connection: object) -> Request | None:
        return self._heads.pop(id(connection), None)

    def note_model_call(self, address: str, *, is_chat: bool) -> None:
        """A model is called inside the tool, where no tape takes the call."""
        reason = f"the marked tool `{self._name}` calls a model at {address}, and that call is in no transcript"
        remedy = "Mark only the part of the tool that calls no model, or list the tool in watched_tools instead"
        self.report(unseen_model_call(reason, remedy, is_chat=is_chat))

    def track_for_processes(self) -> TapeContext | None:
        """None for a tool that is not the agent's, whose processes aes leaves alone."""
        if self._for_processes is None and self._track.channel is Channel.AGENT:
            self._for_processes = TapeContext(tape_for_processes(self._name, self, self._track.tape), Channel.AGENT)
        return self._for_processes

    def report(self, problem: Problem) -> None:
        """Keep a blind spot with the tool's reply, so that replay reports it too."""
        spot = problem.as_blind_spot()
        if self._track.channel is Channel.AGENT and spot not in self._blind_spots:
            self._blind_spots.append(spot)
            self._track.tape.report(problem)

    @contextlib.contextmanager
    def _really_running(self) -> Iterator[None]:
        """It draws none of the trial's random numbers, since it will not in replay."""
        call = MARKED_CALL.set(self)
        seeded = SEEDED_RANDOM.set(None)
        RUNNING[self] = self._track.tape
        try:
            with use_tape(None), running(self._name, self._function):
                yield
        finally:
            del RUNNING[self]
            SEEDED_RANDOM.reset(seeded)
            MARKED_CALL.reset(call)

    def _keep(self, outcome: str, value: Any, found: Started | None) -> None:
        self._exchange.seconds = round(time.monotonic() - self._started, 3)
        effects = {
            "files": self._changed_files(found),
            "state": self._state.changes(),
            "calls": to_builtins([run.call for run in self._inner_runs]),
            "blind_spots": to_builtins(self._blind_spots),
        }
        try:
            kept = {outcome: values.encode(value)} | {name: effect for name, effect in effects.items() if effect}
            self._exchange.reply = Reply(json=kept)
        except (values.Unrecordable, RecursionError) as error:
            self._track.tape.report(
                Problem(ProblemKind.UNRECORDABLE, f"the result of tool `{self._name}` cannot be recorded: {error}.")
            )
        # Checks must know now what the recording will hide in the result and the files.
        self._track.tape.redactor.learn(self._exchange.request, self._exchange.reply)

    def _changed_files(self, found: Started | None) -> Any:
        if not (self._files and found):
            return None
        self._track.tape.rules.secrets.read_environment()
        try:
            return self._files.end(found)
        except values.Unrecordable as error:
            self._track.tape.report(
                Problem(
                    ProblemKind.UNRECORDABLE, f"the files that tool `{self._name}` changes cannot be recorded: {error}."
                )
            )
            return None

    def _replayed(self) -> Any:
        kept = self._exchange.reply.json or {"unfinished": None}
        try:
            outcome, data = next(iter(kept.items()))
            value = values.decode(data)
            self._repeat_effects(kept)
        except (values.Unrecordable, LookupError, ValueError, TypeError, AttributeError, ValidationError) as error:
            drift = Drift(f"the result of tool `{self._name}` cannot be restored: {error}")
            raise self._track.tape.refuse(self._track.channel, drift) from None
        if outcome == "unfinished":
            raise Abort(f"tool `{self._name}` had not returned when the recorded trial ended")
        if outcome == "raises":
            raise value
        return iter(value) if outcome == "items" else value

    def _repeat_effects(self, kept: dict[str, Any]) -> None:
        if self._files and "files" in kept:
            self._files.apply(kept["files"])
        if "state" in kept:
            self._state.apply(kept["state"])
        for call in convert(kept.get("calls", []), list[ToolCall]):
            self.note_tool_run(ToolRun(call))
        for spot in convert(kept.get("blind_spots", []), list[BlindSpot]):
            self.report(Problem(ProblemKind.BLIND_SPOT, spot.reason, spot.remedy, spot.hides, spot.names))


def _name(function: Any) -> str:
    """A wrapper that only passes its arguments on goes by the name of what it wraps."""
    inner = inspect.unwrap(function)
    code = getattr(inner, "__code__", None)
    only_passes_on = code is not None and not code.co_argcount and code.co_flags & _PASSES_ON
    if inner is function and only_passes_on:
        held = _enclosed(inner)
        if len(held) == 1 and held[0] is not inner:
            return _name(held[0])
    return getattr(function, "__name__", type(function).__name__)


def _code(function: Any) -> str:
    """Also that of the functions which it encloses, as a decorator does that has no `functools.wraps`."""
    inner = inspect.unwrap(function)
    layers = [inner if hasattr(inner, "__name__") else type(inner).__call__]
    for layer in layers:
        layers += [held for held in _enclosed(layer) if held not in layers]
    own = filter(is_users, layers[1:])
    return _code_digest(layers[0]) + "".join(f" {layer.__name__}:{_code_digest(layer)}" for layer in own)


def _enclosed(function: Any) -> list[Any]:
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if inspect.isfunction(cell.cell_contents):
                found.append(inspect.unwrap(cell.cell_contents))
    return found


@functools.cache
def _code_digest(function: Any) -> str:
    """The same for any formatting, comments and docstring, and on every version of Python."""
    try:
        lines = inspect.getsource(function)
    except (OSError, TypeError):
        return ""
    try:
        # Unlike dedenting, a block around the source leaves its multi-line strings alone.
        tree: Any = ast.parse(f"if 1:\n{lines}").body[0] if lines[0].isspace() else ast.parse(lines)
    except SyntaxError:  # A lambda in the middle of a longer statement.
        return digest("".join(textwrap.dedent(lines).split()))
    node = tree.body[0]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        statements = node.body if ast.get_docstring(node) is None else node.body[1:]
        return digest(repr(_outline(statements)))
    return digest(repr(_outline(node)))


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, ast.JoinedStr):  # Some versions of Python put empty texts between its parts.
        return ["JoinedStr", *(_outline(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, ast.AST):  # Later versions add fields, which are empty in code that earlier ones can read.
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        return [type(node).__name__, fields]
    return node
