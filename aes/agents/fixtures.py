"""A case's fixtures: found before anything runs, and then set up and torn down around each trial."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from contextvars import Context, copy_context
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.capture.current import TAPE_CONTEXT
from aes.core import threads
from aes.core.errors import AesError, suggestion
from aes.core.fixtures import Fixtures, fixture_name, required_parameters
from aes.core.imports import load_object, user_traceback
from aes.core.text import clip

_OWN = ("context", "workspace")
_LEAST_SECONDS = 30.0
"""Setting up and tearing down each get this long, however short the agent's time limit is."""
_GRACE = 1.0
"""Seconds to wait for a thread in which the agent may still be running."""
_UNSET: Any = object()

Submit = Callable[[threads.Job], None]


class Fixture(Struct, frozen=True):
    name: str
    function: Callable[..., Any]
    needs: tuple[str, ...]


def load_fixtures(references: Sequence[str], root: Path) -> list[Fixture]:
    """In the order in which to set them up. Their names differ. Raises `AesError` for any mistake."""
    functions = {fixture_name(reference): _load(reference, root) for reference in references}
    known = [*functions, *_OWN]
    fixtures = {}
    for name, function in functions.items():
        for needed in required_parameters(function):
            if needed not in known:
                hint = suggestion(needed, known) or "List it in `fixtures`."
                raise AesError(f'the fixture "{name}" names "{needed}", which is no fixture. {hint}')
        needs = tuple(parameter for parameter in inspect.signature(function).parameters if parameter in known)
        fixtures[name] = Fixture(name, function, needs)
    try:
        TopologicalSorter({name: fixture.needs for name, fixture in fixtures.items()}).prepare()
    except CycleError as error:
        raise AesError(f"fixtures need each other in a circle: {' → '.join(error.args[1])}. Break it.") from None
    ordered: dict[str, Fixture] = {}

    def add(name: str) -> None:
        if name in fixtures and name not in ordered:
            for needed in fixtures[name].needs:
                add(needed)
            ordered[name] = fixtures[name]

    for name in fixtures:
        add(name)
    return list(ordered.values())


def _load(reference: str, root: Path) -> Any:
    try:
        function = load_object(reference, root)
    except AesError as error:
        raise AesError(f"fixtures: {error}") from None
    except (Exception, SystemExit) as error:
        raise AesError(f'fixtures: importing "{reference}" failed:\n{user_traceback(error, root)}') from None
    if type(function).__module__.startswith("_pytest"):
        raise AesError(f'fixtures: "{reference}" belongs to pytest. Name a function without @pytest.fixture.')
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise AesError(f'fixtures: "{reference}" is a {type(function).__name__}. Name a function or a generator.')
    return function


class _InUse:
    """One fixture in one trial. It has a context of its own, in which no tape is current."""

    def __init__(self, fixture: Fixture, arguments: Mapping[str, Any]) -> None:
        self.name = fixture.name
        self.context = copy_context()
        self.context.run(TAPE_CONTEXT.set, None)
        self._call: Callable[[], Any] = lambda: fixture.function(**arguments)

    async def set_up(self) -> Any:
        raise NotImplementedError

    async def tear_down(self) -> None:
        """Also after a `set_up` that failed, or that was given up and is still running."""
        raise NotImplementedError


class _Sync(_InUse):
    def __init__(self, fixture: Fixture, arguments: Mapping[str, Any], thread: Submit) -> None:
        super().__init__(fixture, arguments)
        self._thread = thread
        self._generator: Any = None
        self._is_set_up = False

    async def set_up(self) -> Any:
        return await threads.run(lambda: self.context.run(self._first_half), self._thread)

    async def tear_down(self) -> None:
        if self._is_set_up and self._generator is None:
            return
        thread: Submit | None = self._thread
        if self._is_set_up:
            try:
                await asyncio.wait_for(threads.run(lambda: None, thread), _GRACE)
            except TimeoutError:  # An agent whose time is up still holds it.
                thread = None
        await threads.run(lambda: self.context.run(self._second_half), thread)

    def _first_half(self) -> Any:
        value = self._call()
        if inspect.isgenerator(value):
            self._generator = value
            value = next(value, _UNSET)
        self._is_set_up = True
        return _yielded(value)

    def _second_half(self) -> None:
        if self._generator is not None:
            _ended(next(self._generator, _UNSET))


class _Async(_InUse):
    """Both halves run in one task, as task groups and the clients built on them require."""

    async def set_up(self) -> Any:
        self._value: asyncio.Future[Any] = asyncio.Future()
        self._released = asyncio.Event()
        self._task = asyncio.create_task(self._hold(), context=self.context)
        await asyncio.wait([self._task, self._value], return_when=asyncio.FIRST_COMPLETED)
        if not self._value.done():
            raise self._task.result() or AesError("it ended early")
        return self._value.result()

    async def tear_down(self) -> None:
        self._released.set()
        if not self._value.done():
            self._task.cancel()
        if (error := await self._task) and self._value.done():
            raise error

    async def _hold(self) -> BaseException | None:
        """Returns what was raised, since SystemExit in a task would end the event loop."""
        try:
            made = self._call()
            if not inspect.isasyncgen(made):
                self._value.set_result(await made)
                return None
            self._value.set_result(_yielded(await anext(made, _UNSET)))
            try:
                await self._released.wait()
            finally:
                _ended(await anext(made, _UNSET))
        except asyncio.CancelledError:
            return AesError("it was cancelled")
        except BaseException as error:
            return error
        return None


def _yielded(value: Any) -> Any:
    if value is _UNSET:
        raise AesError("it ended before its `yield`")
    return value


def _ended(value: Any) -> None:
    if value is not _UNSET:
        raise AesError("it yields twice. A fixture yields once")


@asynccontextmanager
async def open_fixtures(
    fixtures: Sequence[Fixture], context: Any, workspace: Path | None, root: Path, timeout: float
) -> AsyncIterator[Fixtures]:
    """Raises `AesError` where one cannot be set up or torn down. Inside, the context variables that they set hold."""
    seconds = max(timeout, _LEAST_SECONDS)
    own = {"context": deepcopy(context), "workspace": workspace}
    values: dict[str, Any] = {}
    in_use: list[_InUse] = []
    failures: list[str] = []

    async def guarded(fixture: _InUse, half: Callable[[], Awaitable[Any]], done: str) -> Any:
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                return await half()
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            why = f"it took over {seconds:g} s. Raise the case's `timeout`." if limit.expired() else _why(error, root)
            failures.append(f'the fixture "{fixture.name}" could not be {done}: {why}')

    async def close() -> None:
        for fixture in reversed(in_use):
            await guarded(fixture, fixture.tear_down, "torn down")

    with ExitStack() as stack:
        has_sync = not all(threads.is_async(fixture.function) for fixture in fixtures)
        thread = stack.enter_context(threads.one_thread()) if has_sync else None
        try:
            for fixture in fixtures:
                arguments = {name: (own | values)[name] for name in fixture.needs}
                is_sync = thread and not threads.is_async(fixture.function)
                used = _Sync(fixture, arguments, thread) if thread and is_sync else _Async(fixture, arguments)
                in_use.append(used)
                values[fixture.name] = await guarded(used, used.set_up, "set up")
                if failures:
                    break
                _take_over(used.context, stack)
            else:
                yield Fixtures(values, thread)
        finally:
            await threads.to_its_end(close())
    if failures:
        raise AesError("\n".join(failures))


def _take_over(context: Context, stack: ExitStack) -> None:
    """Set here, until the stack closes, the variables that a fixture has set."""
    for variable, value in context.items():
        if variable is not TAPE_CONTEXT and variable.get(_UNSET) is not value:
            stack.callback(variable.reset, variable.set(value))


def _why(error: BaseException, root: Path) -> str:
    if isinstance(error, AesError):
        return f"{error}."
    return f"{type(error).__name__}: {clip(str(error), 500)}\n{user_traceback(error, root)}"
