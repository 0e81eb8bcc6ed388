"""One call of a tool in a trial. A marked tool's is recorded and replayed; a watched tool's runs, and is only listed.

Start with `begin_call`. A recorded call is matched by the tool's name, by its code (see `tool_code`), and by its
arguments, which the last part of the file makes comparable.
"""

import asyncio
import contextlib
import functools
import hashlib
import io
import itertools
import time
import types
import weakref
from collections.abc import AsyncIterator, Awaitable, Generator, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from msgspec import convert, to_builtins
from msgspec.structs import replace

from aes.capture.current import MARKED_CALL, TAPE_CONTEXT, Args, ByName, Function, TapeContext, assigned, current
from aes.capture.given_results import digest_of_given, given_result
from aes.capture.kernel.owners import unguarded
from aes.capture.offered_tools import WATCH, ToolWatch, refuse_if_given_elsewhere
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.capture.tool_code import helpers, is_users, own_code, tool_name
from aes.capture.tool_files import FILES, TemporaryFiles
from aes.core import values
from aes.core.errors import Abort
from aes.core.exchange import Channel, Ending, Kind, Reply, Request
from aes.core.fields import listed
from aes.core.imports import signature
from aes.core.problem import Problem, ProblemKind, unseen_model_call
from aes.core.result import Drift
from aes.core.seeded_random import SEEDED_RANDOM
from aes.core.text import JsonObject, digest, without
from aes.core.transcript import BlindSpot, Hidden, ToolCall, ToolRun
from aes.recording.file import DAMAGE
from aes.recording.lookup import Rules

_BY_OBJECT = "by_object"
"""In a request's body. Older takes lack it: they hold every call of the function, under the function's name."""
_HELPERS = "helpers of "
"""Among a take's choices, it comes before a tool's name. Arguments of other types may give a tool several entries."""
_RUN_CONTEXTS = frozenset(("RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime"))
_DEPTH = 3
"""How far objects inside a tool's argument are followed. They may hold each other."""
_INNERMOST: ContextVar[tuple[str, Any]] = ContextVar("aes_running_tool", default=("", None))
"""The name and the function of the innermost tool that is running."""
_running: dict["RecordedCall", Tape] = {}
"""The calls of marked tools that are really running, each with its trial's tape."""


def begin_call(
    function: Any,
    args: Args,
    kwargs: ByName,
    *,
    name: str = "",
    recorded: bool = False,
    watched: bool = False,
    by_object: bool = False,
) -> "RecordedCall | WatchedCall | None":
    """Return the object whose `run` or `run_async` makes this call, or None where aes leaves it alone.

    `name` replaces the function's own. `by_object` says that a setting records the function for one object or under
    another name, even if not in this call. Raises `Miss` or `Abort` if the tape refuses the call.
    """
    while isinstance(function, functools.partial):
        args = (*function.args, *args)
        kwargs = function.keywords | kwargs
        function = function.func
    context = current()
    if context and by_object and _is_replayed_by_function(context, function):
        name, recorded, by_object = "", True, False
    elif context and by_object and args and _is_replayed_by_class(context, type(args[0]).__name__, name):
        name = type(args[0]).__name__
    name = name or tool_name(function)
    watch = WATCH.get()
    refuse_if_given_elsewhere(name)
    is_given = watch and name in watch.given and (context is None or context.is_agents)
    if context and recorded and not is_given:
        return RecordedCall(context, function, name, args, kwargs, by_object=by_object)
    listener = context.tape if context and context.is_agents else MARKED_CALL.get()
    outer_name, outer_function = _INNERMOST.get()
    is_handed_on = outer_name == name and outer_function is not function  # As from an async method to a sync one.
    if listener is None or not (recorded or watched) or is_handed_on:
        return None
    try:
        arguments = _by_name(function, args, kwargs)
    except TypeError:  # The function has its own message for this, or a decorator fills in the rest.
        arguments = ({"args": args} if args else {}) | kwargs
    kind = GivenCall if is_given else WatchedCall
    call = kind(context, function, name, _without_run_contexts(arguments))
    listener.note_tool_run(call.listed)  # Now, so that a call which never ends is listed too.
    return call


def begin_unasked_call(watch: ToolWatch, function: Any, args: Args, kwargs: ByName) -> "WatchedCall | None":
    """As `begin_call`, for a function that is watched only because a tool has its name."""
    name = watch.tool_of(function.__code__)
    context = current()
    listener = context.tape if context and context.is_agents else MARKED_CALL.get()
    outer, _ = _INNERMOST.get()
    if listener is None or name == outer or name in watch.project.observed:
        return None
    arguments = watch.as_offered(name, _without_run_contexts(_by_name(function, args, kwargs)))
    if arguments is None:
        return None
    is_listed = watch.is_the_tool(name, function.__code__) and (name in watch.forbidden or not outer)
    is_in_trial = context and context.tape.group is watch.tape.group and not context.tape.closed
    if name in watch.given:
        call: WatchedCall = GivenCall(context, function, name, arguments)
    elif is_in_trial or (is_listed and name in watch.forbidden):
        call = WatchedCall(context, function, name, arguments, unasked=True)
        call.listed.is_listed = is_listed
        watch.early_runs += [] if name in watch.offered else [call.listed]
    else:
        return None
    listener.note_tool_run(call.listed)
    return call


class WatchedCall(contextlib.AbstractContextManager["WatchedCall"]):
    """One call of a watched tool. It always runs, and `listed` is what the transcript shows of it.

    As a context manager, it notes the error that its block raises.
    """

    is_recorded = False

    def __init__(
        self, context: TapeContext | None, function: Any, name: str, arguments: ByName, *, unasked: bool = False
    ) -> None:
        self._context = context
        self._function = function
        shown = {key: _as_shown(value) for key, value in arguments.items()}
        self._learn_secrets(shown)
        self.listed = ToolRun(ToolCall(name, shown, watched=True, unasked=unasked))

    def run(self, live: Function) -> Any:
        with self, assigned({_INNERMOST: (self.listed.call.name, self._function)}):
            return self._keep(self._as_policy_wants(live)())

    async def run_async(self, live: Function) -> Any:
        with self, assigned({_INNERMOST: (self.listed.call.name, self._function)}):
            return self._keep(await self._as_policy_wants(live)())

    def iterate(self, live: Function) -> Generator[Any, Any, Any]:
        """Run a generator. Its caller runs between the items, so it does not count as the innermost tool."""
        with self:
            return (yield from self.run(live))

    async def stream(self, live: Function) -> AsyncIterator[Any]:
        """As `iterate`, for an async generator. Given results are a plain iterator."""
        with self:
            items = self.run(live)
            for item in items if self.is_recorded else ():
                yield item
            if not self.is_recorded:
                async for item in items:
                    yield item

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._keep(f"{type(error).__name__}: {error}")
            if not (self._context and self._context.tape.is_stale):  # Otherwise a refused call may be the cause.
                self.listed.raised = type(error).__name__

    def _as_policy_wants(self, live: Function) -> Function:
        is_real = not self.is_recorded and self.listed.is_listed
        return self._context.tape.policy.tool_run(self.listed.call, live) if self._context and is_real else live

    def _keep(self, result: Any) -> Any:
        if not (self.listed.call.unasked or isinstance(result, Iterator | Awaitable)):
            self.listed.call = replace(self.listed.call, result=_as_shown(result), answered=True)
            self._learn_secrets(self.listed.call.result)
        return result

    def _learn_secrets(self, data: Any) -> None:
        """Note credentials before the agent can pass them on. Inside a marked tool, that tool's reply is read."""
        if self._context:
            with contextlib.suppress(RecursionError):
                self._context.tape.rules.secrets.read_data(data)


class GivenCall(WatchedCall):
    """One call of a tool whose results the case gives. It never runs, and is listed as a watched call is."""

    is_recorded = True

    def run(self, live: Function) -> Any:
        return super().run(lambda: given_result(self.listed.call, self._function))

    async def run_async(self, live: Function) -> Any:
        await asyncio.sleep(0)
        return self.run(live)


def _as_shown(value: Any) -> Any:
    """Return a value as JSON data, as it is now. This never raises, since watching must not break the tool."""
    try:
        return values.plain(values.encode(value, _likeness))
    except Exception:
        return f"({type(value).__name__})"


class RecordedCall:
    """One call of a marked tool. Making one puts it on the tape, and raises `Miss` or `Abort` if that refuses it.

    `run` or `run_async` then returns the recorded outcome, or calls the tool and keeps its outcome.

    The reply's first key is that outcome: `result`, `items` or `raises`. What else the call did follows, where it
    did any: `files` in the workspace, `temporary_files`, the session's `state`, `calls` of other tools, a
    digest of the results that were `given` to those, and `blind_spots`.
    """

    is_recorded = True

    def __init__(
        self, context: TapeContext, function: Any, name: str, args: Args, kwargs: ByName, *, by_object: bool
    ) -> None:
        arguments = _by_name(function, args, kwargs)
        self.name = name
        self.heads: dict[int, Request] = {}
        self._context = context
        self._tape = context.tape
        self._identity = (name, function)
        states = (getattr(value, "state", None) for value in arguments.values() if _is_run_context(value))
        self._state: Any = next((state for state in states if hasattr(state, "__setitem__")), None)
        self._state_before = _encode_state(self._state)
        self._files = FILES.get()
        self._inner_runs: list[ToolRun] = []
        self._blind_spots: list[BlindSpot] = []
        self._for_processes: TapeContext | None = None
        is_older = _is_older(context, name)
        body: JsonObject = {"arguments": {}, "code": own_code(function, with_local_names=is_older)}
        body |= {_BY_OBJECT: True} if by_object else {}
        with self._unless_unrecordable(f"an argument of tool `{name}` cannot be compared"):
            body["arguments"] = values.encode(_without_run_contexts(arguments), _likeness)
        self._temporary = TemporaryFiles(None if is_older else body["arguments"], self._tape.redactor)
        body |= {"temporary_files": texts} if (texts := self._temporary.texts()) else {}
        self._exchange, self._answered = self._tape.play(context.channel, Request(Kind.TOOL, url=name, body=body))
        if not is_older:
            objects = (getattr(function, "__self__", None), *args, *kwargs.values())
            _check_helpers(context, name, helpers(function, objects, self._tape.rules.settings.root))
        self._started = time.monotonic()

    def run(self, live: Function) -> Any:
        if self._answered:
            return self._replay()
        self._workspace = self._files.begin() if self._files else None
        with self, unguarded(), self._off_the_tape():
            result = live()
            items = list(itertools.islice(result, values.MOST_PIECES)) if isinstance(result, Iterator) else None
        if items and len(items) == values.MOST_PIECES:
            message = f"tool `{self.name}` yields up to the limit of {len(items):,} items"
            self._tape.report(Problem(ProblemKind.UNRECORDABLE, message, "Have it yield only what is needed"))
            return itertools.chain(items, result)
        if items is not None:
            return iter(self._keep("items", items))
        return self._keep("result", result)

    async def run_async(self, live: Function) -> Any:
        await asyncio.sleep(0)
        if self._answered:
            if self._exchange.reply.ending is Ending.CANCELLED:
                await asyncio.Future()  # As when it was recorded, it does not end before the caller gives up.
            return self._replay()
        self._workspace = await asyncio.to_thread(self._files.begin) if self._files else None
        with self, unguarded(), self._off_the_tape():
            result = await live()
        return self._keep("result", result)

    def note_tool_run(self, run: ToolRun) -> None:
        """Note that another tool, marked or watched, is called inside this one."""
        self._inner_runs.append(run)
        if self._context.is_agents:
            self._tape.note_tool_run(run)

    def note_model_call(self, address: str, *, is_chat: bool) -> None:
        """Report that a model is called inside the tool, where no tape takes the call."""
        reason = f"the marked tool `{self.name}` calls a model at {address}, and that call is in no transcript"
        remedy = "Mark only the part of the tool that calls no model, or list the tool in watched_tools instead"
        self.report(unseen_model_call(reason, remedy, is_chat=is_chat))

    def report(self, problem: Problem) -> None:
        """Report a blind spot, and keep it with the tool's reply, so that replay reports it too."""
        spot = problem.as_blind_spot()
        if self._context.is_agents and spot not in self._blind_spots:
            self._blind_spots.append(spot)
            self._tape.report(problem)

    def context_for_processes(self) -> TapeContext | None:
        """Return where the tool's processes send their calls. None unless the tool is the agent's."""
        if self._for_processes is None and self._context.is_agents:
            tape = Tape(_allowing_all(self._tape.rules), _ForProcesses(self, self._tape))
            self._for_processes = TapeContext(tape, Channel.AGENT)
        return self._for_processes

    def _off_the_tape(self) -> assigned:
        """Return the tool's own context. It draws none of the trial's random numbers, since it will not in replay."""
        return assigned({TAPE_CONTEXT: None, SEEDED_RANDOM: None, MARKED_CALL: self, _INNERMOST: self._identity})

    # Not a generator's context manager, which cannot pass on an exception that is a frozen dataclass.
    def __enter__(self) -> None:
        _running[self] = self._tape

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        del _running[self]
        if isinstance(error, Exception):
            self._keep("raises", error)

    @contextlib.contextmanager
    def _unless_unrecordable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (values.Unrecordable, RecursionError) as error:
            self._tape.report(Problem(ProblemKind.UNRECORDABLE, f"{what}: {error}."))

    def _keep(self, outcome: str, value: Any) -> Any:
        """Put the outcome and the call's effects into the exchange, and return the value."""
        self._exchange.seconds = round(time.monotonic() - self._started, 3)
        files = temporary = None
        with self._unless_unrecordable(f"the files that tool `{self.name}` changes cannot be recorded"):
            self._tape.rules.secrets.read_environment()
            files = self._files.end(self._workspace) if self._files and self._workspace else None
            temporary = self._temporary.changes()
        before = self._state_before.items()
        state = {key: held for key, held in _encode_state(self._state).items() if (key, held) not in before}
        effects = {
            "files": files,
            "temporary_files": temporary,
            "state": state,
            "calls": to_builtins([run.call for run in self._inner_runs]),
            "given": digest_of_given(run.call for run in self._inner_runs),
            "blind_spots": to_builtins(self._blind_spots),
        }
        with self._unless_unrecordable(f"the result of tool `{self.name}` cannot be recorded"):
            kept = {outcome: values.encode(value)} | {name: effect for name, effect in effects.items() if effect}
            self._exchange.reply = Reply(json=kept)
        # Checks must know now what the recording will hide in the result and the files.
        self._tape.redactor.learn(self._exchange.request, self._exchange.reply)
        return value

    def _replay(self) -> Any:
        kept = self._exchange.reply.json
        if not kept:
            raise Abort(f"tool `{self.name}` had not returned when the recorded trial ended")
        try:
            outcome, data = next(iter(kept.items()))
            value = values.decode(data)
            self._repeat_effects(kept)
        except (values.Unrecordable, OSError, *DAMAGE) as error:
            drift = Drift(f"the result of tool `{self.name}` cannot be restored: {error}")
            raise self._tape.refuse(self._context.channel, drift) from None
        if outcome == "raises":
            raise value
        return iter(value) if outcome == "items" else value

    def _repeat_effects(self, kept: JsonObject) -> None:
        if self._files and "files" in kept:
            self._files.apply(kept["files"])
        self._temporary.apply(kept.get("temporary_files", ()))
        for key, held in kept.get("state", {}).items():
            if self._state is None:
                raise values.Unrecordable("it changed the session's state, and is no longer given one")
            self._state[key] = values.decode(held)
        calls = convert(kept.get("calls", []), list[ToolCall])
        if kept.get("given", "") != digest_of_given(calls):
            raise values.Unrecordable("the case's tool_results changed for a tool that it calls")
        for call in calls:
            self.note_tool_run(ToolRun(call))
        for spot in convert(kept.get("blind_spots", []), list[BlindSpot]):
            self.report(Problem(ProblemKind.BLIND_SPOT, spot.reason, spot.remedy, spot.hides, spot.names))


class _ForProcesses(Live):
    """The policy for a marked tool's processes. Nothing is recorded or refused, but model calls are noticed."""

    def __init__(self, call: RecordedCall, trial: Tape) -> None:
        super().__init__()
        self._name = call.name
        # Routes are kept for the whole run, and trials must not be.
        self._call = weakref.ref(call)
        self._trial = weakref.ref(trial)

    def on_problem(self, problem: Problem) -> None:
        """Pass a blind spot on to the tool's recorded reply, since replay starts no process."""
        if problem.kind is not ProblemKind.BLIND_SPOT:
            return
        if Hidden.MODEL_CALLS in problem.hides:
            reason = f"a process of the marked tool `{self._name}` calls a model, and that call is in no transcript"
            remedy = "List the tool in watched_tools instead, so that aes records the calls of its processes"
            problem = Problem(ProblemKind.BLIND_SPOT, reason, remedy, problem.hides)
        running = _running.copy()
        starter, trial = self._call(), self._trial()
        # A process may live on, as a shell's session does. Then any running call may be using it.
        for call in [starter] if starter and starter in running else running:
            call.report(problem)
        if trial and not trial.closed and trial not in running.values():
            trial.report(problem)
            message = f"{problem.message}. The tool had returned by then. {problem.remedy}."
            trial.report(Problem(ProblemKind.UNRECORDABLE, message))


@functools.cache
def _allowing_all(rules: Rules) -> Rules:
    return Rules(rules.settings.model_copy(update={"allow_hosts": ["*"]}))


def _is_run_context(value: Any) -> bool:
    """Whether this is what a framework passes to a tool beside its arguments. Such an object holds the whole run."""
    kind = type(value)
    is_adks = kind.__name__ == "Context" and kind.__module__.startswith("google.adk.")
    return kind.__name__ in _RUN_CONTEXTS or is_adks or kind.__name__.endswith("CallbackManagerForToolRun")


def _encode_state(state: Any) -> ByName:
    """Return the entries of a run context's session state that can be stored."""
    held = state.to_dict() if hasattr(state, "to_dict") else state
    items = list(held.items()) if isinstance(held, Mapping) else []
    return {key: values.encode(value) for key, value in items if type(key) is str and values.is_recordable(value)}


# How a call is matched: the tool's name and code


def _is_replayed_by_function(context: TapeContext, function: Any) -> bool:
    """Whether an older take is being replayed, which holds every call of this function under the function's name."""
    if not context.serves_tools:
        return False
    name = tool_name(function)
    requests = (exchange.request for exchange in context.tape.recorded.exchanges)
    bodies = (request.body for request in requests if request.kind is Kind.TOOL and request.url == name)
    code = own_code(function, with_local_names=_is_older(context, name))
    return any(_BY_OBJECT not in body and body.get("code") == code for body in bodies)


def _is_replayed_by_class(context: TapeContext, kind: str, name: str) -> bool:
    """Whether an older take is being replayed, which holds an object's calls under the name of its class."""
    names = {exchange.request.url for exchange in context.tape.recorded.exchanges}
    return kind in names and name not in names and _is_older(context, kind)


def _is_older(context: TapeContext, name: str) -> bool:
    """Whether a tool's calls are matched as before format 3. The shared tape's always are, as it keeps no choices."""
    return context.tape.policy.is_shared or (context.serves_tools and not _recorded_helpers(context.tape, name))


def _recorded_helpers(tape: Tape, name: str) -> list[str]:
    choices = tape.recorded.recorded_choices
    return [choices[key] for key in choices if key.rpartition(" ")[0] == _HELPERS + name]


def _check_helpers(context: TapeContext, name: str, now: str) -> None:
    """Note the functions that a tool calls. Raises `Miss` or `Abort` where it is replayed, and they have changed."""
    recorded = _recorded_helpers(context.tape, name)
    if context.serves_tools and now not in recorded:
        names = {f"`{each.partition(':')[0]}`" for each in set(recorded[0].split()) ^ set(now.split())}
        drift = Drift(f"tool `{name}`: code that it calls changed ({', '.join(sorted(names))})")
        raise context.tape.refuse(context.channel, drift)
    context.tape.record_choice(f"{_HELPERS}{name} {digest(now, 4)}", now)


# How a call is matched: its arguments


def _by_name(function: Any, args: Args, kwargs: ByName) -> ByName:
    bound = signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return without(bound.arguments, "self", "cls")


def _without_run_contexts(arguments: ByName) -> ByName:
    return {name: value for name, value in arguments.items() if not _is_run_context(value)}


def _likeness(value: Any) -> Any:
    """Return comparable data for an argument that cannot be stored. Raises `Unrecordable` if reading consumes it."""
    kind = type(value)
    match value:
        case type() | types.FunctionType() | types.MethodType():
            return getattr(value, "__qualname__", "")
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case io.BytesIO() | io.StringIO():
            return value.getvalue()
        case io.IOBase() if not is_users(kind):
            name = getattr(value, "name", None)
            return name if isinstance(name, str) else None
        case Iterator() | AsyncIterator() if kind.__module__ in ("builtins", "itertools"):
            raise values.Unrecordable(f"a {kind.__name__} can be read only once. Pass a list")
    if hasattr(kind, "get_payload"):  # An email, whose parts are divided by a random boundary.
        boundary = value.get_boundary()
        headers = [[name, str(text).replace(boundary or "", "")] for name, text in value.items()]
        return {"headers": headers, "body": value.get_payload()}
    if hasattr(kind, "makeelement"):
        return {"tag": value.tag, "attributes": dict(value.attrib), "text": [value.text, value.tail], "in": list(value)}
    if hasattr(kind, "to_csv"):  # A long table's text leaves out its middle.
        return value.to_csv()
    if hasattr(kind, "tolist"):
        return value.tolist()
    if hasattr(kind, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return _object_state(value, _DEPTH)


def _object_state(value: Any, depth: int) -> Any:
    """Return an object's state for matching: its public attributes and repr, or else its private attributes.

    A property may show a private attribute, so where the user's class has one, they all count.
    """
    own = is_users(type(value))
    state = _attributes(value, depth)
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    shows_private = own and any(isinstance(member, property) for member in members)
    public = {name: item for name, item in state.items() if not name.startswith("_") or shows_private}
    text = repr(value)
    if " at 0x" not in text:
        return public | {"(text)": text} if public else text
    return public or (state if own else None)


def _attributes(value: Any, depth: int) -> ByName:
    """Return the attributes that are data, and the state of any of the user's objects that the user's object holds."""
    own = is_users(type(value))
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())] if own else []
    held = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    state = {}
    for name, item in held.items():
        if values.is_recordable(item):
            state[name] = item
        elif own and depth:
            members = item.values() if isinstance(item, dict) else listed(item)
            if inner := [_object_state(part, depth - 1) for part in members if is_users(type(part))]:
                state[name] = inner
    return state
