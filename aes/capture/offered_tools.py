"""Watching, unasked, the project's functions that are named like the tools which a model is offered.

Its key in a module's table counts as a function's name too. It may be held anywhere, as in a closure or a
framework's object. So it is found through the garbage collector, and its code is swapped for code with the same
parameters. So is the code from which a closure is built. Start with `ToolWatch`.
"""

import ast
import builtins
import dataclasses
import difflib
import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from pydantic import BaseModel

from aes import providers
from aes.capture.current import Args, ByName, current, served_trials
from aes.core.case import ToolResult, tool_results
from aes.core.errors import Abort, Miss, suggestion
from aes.core.exchange import Request
from aes.core.imports import IMPORTED, own, project_line
from aes.core.problem import Problem, ProblemKind
from aes.core.text import JsonObject, quick_dumps, quote
from aes.core.transcript import ToolRun
from aes.providers.api import as_object

if TYPE_CHECKING:
    from aes.capture.tape import Tape

Offered = dict[str, frozenset[str]]
"""The names of each offered tool's parameters."""
_TOOL_FIELDS = ("tools", "functions", "toolConfig")
_MOST_LISTS = 256
_COPY = "_aes_copy"
"""An attribute of a function that a hook has built around the real code."""
_ANSWERED_ELSEWHERE: set[str] = set()
"""The functions for which a cache may answer, or a worker that serves several trials. A missing run proves nothing."""
MCP_TOOLS: JsonObject = {}
"""The schema of each listed MCP tool's structured result, or None."""
_HOOK = "<aes:hook>"
_FORWARDERS = {
    0: ("def", "return {}", "run"),
    inspect.CO_COROUTINE: ("async def", "return await {}", "run_async"),
    inspect.CO_GENERATOR: ("def", "return (yield from {})", "iterate"),
    inspect.CO_ASYNC_GENERATOR: ("async def", "async for _aes_item in {}: yield _aes_item", "stream"),
}
"""For each kind of function: its keyword, the statement that passes a call on, and `WatchedCall`'s method for it."""
_KINDS = sum(_FORWARDERS)
_GIVING: "weakref.WeakSet[ToolWatch]" = weakref.WeakSet()
"""The trials whose cases give tools' results."""


class ToolWatch:
    """One trial's tools: those that its models are offered, and those that its case forbids or gives results for."""

    def __init__(
        self, tape: "Tape", project: "ProjectFunctions", forbidden: Collection[str], given: JsonObject
    ) -> None:
        self.tape = tape
        self.project = project
        self.forbidden = forbidden
        self.given = given
        self.offered: Offered = {}
        self.early_runs: list[ToolRun] = []
        if given:
            _GIVING.add(self)
        # Before the agent runs, as a function that is running keeps its old code, and builds closures from that.
        expected = [name for exchange in tape.recorded.exchanges for name in project.offered_in(exchange.request)]
        project.watch({*forbidden, *given, *expected}, project.swaps)
        self._began = project.swaps
        self._complete_at: dict[str, int] = {}
        """For each offered tool: if none of its code was swapped after this count of swaps, no run was missed."""

    def note_request(self, request: Request) -> None:
        """Begin to watch the tools that a request offers. Raises `Abort` where a given result misspells one."""
        offered = self.project.offered_in(request)
        new = offered.keys() - self.offered.keys()
        found = self.project.watch(offered.keys(), self._began if new else self.project.swaps)
        for name in new:
            self.offered[name] = offered[name]
            self._complete_at[name] = self.project.swaps if name in found else self._began
        for name in self.given if new else ():
            if not self.project.covers(name) and difflib.get_close_matches(name, new - self.given.keys(), cutoff=0.8):
                raise self.stop(no_such_tool(name, new))

    def knows_outcomes(self, name: str) -> bool:
        """Whether a tool is a function that really runs, here and for this trial, each time that it is called."""
        is_watched = name in self.project.swapped_at or name in self.project.observed
        functions = {name, *(code.co_name for code in self.project.codes.get(name, {}).values())}
        return is_watched and name not in self.given and functions.isdisjoint(_ANSWERED_ELSEWHERE)

    def saw_every_run(self, name: str) -> bool:
        """Whether no function of an offered tool came to be watched too late. This searches the whole heap."""
        self.project.watch([name], -1)
        return self.project.swapped_at.get(name, 0) <= self._complete_at.get(name, 0)

    def result_for(self, name: str, arguments: ByName) -> ToolResult:
        """Return what the case gives for a call. Raises `Abort` where it gives nothing that fits."""
        fitting = (each for each in tool_results(self.given[name]) if each.fits(arguments))
        if found := next(fitting, None):
            return found
        raise self.stop(f"tool_results: no entry of `{name}` fits the arguments {quote(arguments)}. Add one to $cases.")

    def stop(self, message: str) -> Abort:
        """Make the trial an error, and return what to raise."""
        self.tape.report(Problem(ProblemKind.HARNESS, message))
        return Abort(message)

    def as_offered(self, name: str, arguments: ByName) -> ByName | None:
        """Return a function's arguments as the tool of its name takes them. None if the parameters do not fit."""
        wanted = self.offered.get(name)
        if wanted is None:
            return arguments if name in self.forbidden or name in self.given else None
        if not (wanted <= arguments.keys() if wanted else not arguments):  # They may come as one object.
            bundles = [_fields(value) for value in arguments.values()]
            bundle = next((fields for fields in bundles if wanted & fields.keys()), None)
            if bundle is None:  # A given tool must not run, even if its function names the parameters otherwise.
                return arguments if name in self.given and len(self.project.codes.get(name, ())) == 1 else None
            arguments = arguments | bundle
        return {key: value for key, value in arguments.items() if key in wanted}

    def counts(self, run: ToolRun) -> bool:
        """Whether a run is a tool's. A forbidden one's function may run before an offer shows if its parameters fit."""
        name = run.call.name
        was_early = any(run is early for early in self.early_runs)
        return not was_early or (name in self.offered and self.as_offered(name, run.call.arguments) is not None)

    def tool_of(self, code: CodeType) -> str:
        """Return the name of the tool that a function may be."""
        name, *aliases = self.project.names_of(code)
        return next((each for each in (name, *aliases) if each in self.offered or each in self.forbidden), name)

    def is_the_tool(self, name: str, code: CodeType) -> bool:
        """Whether no other function of this name fits its tool as well. A plain function fits better than a method."""
        own_rank = _rank(code)
        wanted = self.offered.get(name, frozenset()) & _parameters(code)
        others = self.project.codes.get(name, {}).values()
        return sum(wanted <= _parameters(other) and _rank(other) <= own_rank for other in others) <= 1


WATCH: ContextVar[ToolWatch | None] = ContextVar("aes_tool_watch", default=None)


def refuse_if_given_elsewhere(name: str) -> None:
    """Raise `Miss` if a tool may be called for a trial that gives its results, in a thread that is not that trial's."""
    for watch in list(_GIVING) if _GIVING else ():
        if name in watch.given and not watch.tape.closed and watch is not WATCH.get():
            context = current()
            if (context and context.tape.policy.is_shared) or watch.tape in served_trials():
                message = (
                    f"tool_results: `{name}` was called in a thread that is not this trial's own, so it did not run. "
                    "Hand work to a thread through a ThreadPoolExecutor, or with contextvars.copy_context()."
                )
                raise Miss(*watch.stop(message).args)


def no_such_tool(name: str, known: Iterable[str]) -> str:
    hint = suggestion(name, known) or "Mark the tool with @aes.tool, or list it in watched_tools."
    return f'tool_results: "{name}" is no marked, watched or MCP tool, and no function of the project. {hint}'


def _fields(value: Any) -> ByName:
    is_object = isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
    return getattr(value, "__dict__", {}) if is_object else as_object(value)


def _parameters(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _rank(code: CodeType) -> tuple[bool, int]:
    return code.co_varnames[:1] in (("self",), ("cls",)), len(_parameters(code))


class ProjectFunctions:
    """The functions of one session's project. A swap of their code is never undone.

    `observed` holds the names of the marked and watched tools, whose functions are left alone.
    """

    def __init__(self, root: Path, observed: Collection[str]) -> None:
        self.observed = observed
        self.codes: dict[str, dict[tuple[str, str], CodeType]] = {}
        """The code of the functions of each name, by file and qualified name."""
        self.swaps = 0
        self.swapped_at: dict[str, int] = {}
        """For each watched name, the count of `swaps` when code of that name was last swapped."""
        self._is_own = functools.cache(lambda file: bool(project_line(file, 0, root)))
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._aliases: dict[tuple[str, int, str], set[str]] = {}
        """The keys under which tables hold each function, where no function has that name."""
        self._wanted: set[str] = set()
        self._modules = 0
        self._scanned: dict[int, ByName] = {}
        """The variables of the project's modules at the last scan, by their ids."""
        self._lists: dict[str, Offered] = {}
        self._lock = threading.RLock()

    def covers(self, name: str) -> bool:
        """Whether aes can answer in place of a tool of this name."""
        is_a_function = any(code.co_name == name for code in self.codes.get(name, {}).values())
        return name in self.observed or is_a_function or name in MCP_TOOLS

    def names_of(self, code: CodeType) -> tuple[str, ...]:
        """Return a function's name, and then its key in a table if it has just one."""
        aliases = self._aliases.get(_place(code), ())
        return (code.co_name, *aliases) if len(aliases) == 1 else (code.co_name,)

    def offered_in(self, request: Request) -> Offered:
        """Return the tools that a request offers. Reading a whole prompt is slow, so each list is read once."""
        lists = list(filter(None, map(as_object(request.body).get, _TOOL_FIELDS)))
        if not (request.api and lists):
            return {}
        key = quick_dumps(lists)
        if (offered := self._lists.get(key)) is None:
            tools = (providers.read_prompt(request) or providers.Prompt()).tools
            schemas = {str(name): as_object(tool.parameters) for name, tool in tools.items()}
            offered = {name: frozenset(as_object(schema.get("properties"))) for name, schema in schemas.items()}
            self._lists = (self._lists if len(self._lists) < _MOST_LISTS else {}) | {key: offered}
        return offered

    def scan(self) -> None:
        """Find the functions that exist now. Those that `gc.freeze` has hidden are known from an earlier scan."""
        self._modules, self._scanned = len(sys.modules), self._own_modules()
        cache = type(functools.cache(len))
        for found in gc.get_referrers(vars(builtins), cache):  # Every function refers to the built-ins.
            if type(found) is FunctionType and self._is_own(found.__code__.co_filename) and _COPY not in vars(found):
                self._functions.add(found)
            if type(found) in (FunctionType, cache) and hasattr(found, "cache_clear"):
                code = getattr(inspect.unwrap(found), "__code__", None)
                _ANSWERED_ELSEWHERE.update([code.co_name] if code and self._is_own(code.co_filename) else ())
        every = [code for each in list(self._functions) for code in _with_nested(each.__code__) if _is_a_function(code)]
        names = {code.co_name for code in every}
        for key, function in self._table_entries():
            if key not in names:
                self._aliases.setdefault(_place(function.__code__), set()).add(key)
        codes: dict[str, dict[tuple[str, str], CodeType]] = {}
        for code in every:
            for name in self.names_of(code):
                codes.setdefault(name, {})[code.co_filename, code.co_qualname] = code
        self.codes = codes

    def _table_entries(self) -> Iterator[tuple[str, FunctionType]]:
        """Yield the names and functions in the dictionaries that the project's modules hold."""
        for variables in self._scanned.values():
            for table in (value for value in list(variables.values()) if type(value) is dict):
                for key, held in list(table.items()):
                    if type(key) is str and type(held) is FunctionType and inspect.unwrap(held) in self._functions:
                        yield key, inspect.unwrap(held)

    def _own_modules(self) -> dict[int, ByName]:
        return {id(variables): variables for variables in IMPORTED.own() if self._is_own(variables["__file__"])}

    def watch(self, names: Collection[str], since: int) -> set[str]:
        """Swap the code of these names, for a trial that began at this count of `swaps`.

        Where that took a new search, return the names for which a function exists now, and not only its code.
        """
        with self._lock:
            self._wanted.update(name for name in names if name not in self.observed)
            has_grown = False
            if self._wanted and len(sys.modules) > self._modules:
                self._modules = len(sys.modules)
                has_grown = bool(self._own_modules().keys() - self._scanned.keys())
            present = (name for name in names if name in self.codes and name in self._wanted)
            if not has_grown and all(self.swapped_at.get(name, sys.maxsize) <= since for name in present):
                return set()
            self.scan()
            functions = list(self._functions)
            for function in functions:
                if (code := self._swapped(function.__code__)) is not function.__code__:
                    function.__code__ = code
            return {name for function in functions for name in self.names_of(function.__code__)}

    def _swapped(self, code: CodeType) -> CodeType:
        if hook := _hook_of(code):
            hook.code = self._with_nested_swapped(hook.code)
            for name in self.names_of(code):
                self.swapped_at.setdefault(name, self.swaps)  # An earlier session may have swapped it.
            return code
        code = self._with_nested_swapped(code)
        if self._wanted.isdisjoint(self.names_of(code)) or not _is_a_function(code):
            return code
        self.swaps += 1
        self.swapped_at |= dict.fromkeys(self.names_of(code), self.swaps)
        return _forwarding(code)

    def _with_nested_swapped(self, code: CodeType) -> CodeType:
        old = code.co_consts
        new = tuple(self._swapped(each) if type(each) is CodeType else each for each in old)
        return code if all(was is now for was, now in zip(old, new, strict=True)) else code.replace(co_consts=new)


def _is_a_function(code: CodeType) -> bool:
    """Whether this is a function's code, and not a class's."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def _place(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_name


def _hook_of(code: CodeType) -> "_Hook | None":
    return next((each for each in code.co_consts if type(each) is _Hook), None)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    hook = _hook_of(code)
    for each in (hook.code if hook else code).co_consts:
        if type(each) is CodeType:
            yield from _with_nested(each)


class _Hook(Struct, eq=False):
    """The constant through which swapped code runs a function's real code."""

    code: CodeType

    def call(self, scope: FunctionType, args: Args, kwargs: ByName) -> Any:
        """Make the call. `scope` is a function with the real one's globals and closure."""
        function = FunctionType(self.code, scope.__globals__, closure=scope.__closure__)
        live = functools.partial(function, *args, **kwargs)
        vars(function)[_COPY] = True
        watch = WATCH.get()
        refuse_if_given_elsewhere(self.code.co_name)
        if any(watch is None or tape is not watch.tape for tape in served_trials()):
            _ANSWERED_ELSEWHERE.add(self.code.co_name)
        call = watch and own("aes.capture.tools:begin_unasked_call")(watch, function, args, kwargs)
        if not call:
            return live()
        return getattr(call, _FORWARDERS[self.code.co_flags & _KINDS][2])(live)

    def hide_frames(self) -> None:
        """Take aes's frames out of the traceback, which the agent may send to its model."""
        error = sys.exception()
        entry = error and error.__traceback__
        while entry and entry.tb_frame.f_code is not self.code:
            entry = entry.tb_next
        if error and entry:
            error.with_traceback(entry)


def _forwarding(code: CodeType) -> CodeType:
    """Return code that passes each call to a hook, and that looks like the given code to `inspect`."""
    real = FunctionType(code, {}, closure=tuple(CellType() for _ in code.co_freevars))
    signature = inspect.signature(real)
    args, kwargs = [], []
    for name, each in signature.parameters.items():
        if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD):
            kwargs.append(f"{name!r}: {name}" if each.kind is each.KEYWORD_ONLY else str(each))
        else:
            args.append(f"{each},")
    cells = "".join(f"_aes_cell{number:04}," for number in range(len(code.co_freevars)))
    keyword, statement, _ = _FORWARDERS[code.co_flags & _KINDS]
    call = f"{_HOOK!r}.call(lambda: ({cells}), ({''.join(args)}), {{{','.join(kwargs)}}})"
    tree = ast.parse(
        f"def outer({cells}):\n {keyword} inner{signature}:\n  {real.__doc__!r}\n"
        f"  try:\n   {statement.format(call)}\n  except: {_HOOK!r}.hide_frames(); raise"
    )
    for node in ast.walk(tree):  # So that a debugger, or a measure of coverage, sees only the function's first line.
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    outer = compile(tree, code.co_filename, "exec").co_consts[0]
    inner = next(each for each in outer.co_consts if type(each) is CodeType)
    return inner.replace(
        co_consts=tuple(_Hook(code) if each == _HOOK else each for each in inner.co_consts),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
        co_freevars=code.co_freevars,
    )
