"""A case's fixtures: loaded before anything runs, and then set up and torn down around each trial."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from contextvars import Context, copy_context
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.capture.current import TAPE_CONTEXT, use_tape
from aes.capture.kernel.owners import unguarded
from aes.core import threads
from aes.core.errors import AesError, suggestion
from aes.core.fixtures import Fixtures, Submit, fixture_name, required_parameters
from aes.core.imports import load_object, signature, user_traceback
from aes.core.text import clip

_BUILT_IN = ("context", "workspace")
"""What a fixture may name besides other fixtures."""
_LEAST_SECONDS = 30.0
"""Setting up and tearing down each get this long, however short the agent's time limit is."""
_GRACE = 1.0
"""Seconds to wait for a thread in which the agent may still be running."""
_UNSET: Any = object()

_OnExit = Callable[[Callable[[], Awaitable[None]]], object]
"""Registers a teardown. It runs also after a setup that failed, or that was given up and is still running."""


class Fixture(Struct, frozen=True):
    name: str
    function: Callable[..., Any]
    needs: tuple[str, ...]


def load_fixtures(references: Sequence[str], root: Path) -> list[Fixture]:
    """Return the fixtures as listed, but each after those that it needs. Raises `AesError` for any mistake."""
    functions = {fixture_name(reference): _load(reference, root) for reference in references}
    known = [*functions, *_BUILT_IN]
    ordered: dict[str, Fixture] = {}

    def add(name: str, needed_by: tuple[str, ...]) -> None:
        if name in needed_by:
            circle = (*needed_by[needed_by.index(name) :], name)
            raise AesError(f"fixtures need each other in a circle: {' → '.join(circle)}. Break it.")
        if name in ordered or name in _BUILT_IN:
            return
        for needed in required_parameters(functions[name]):
            if needed not in known:
                hint = suggestion(needed, known) or "List it in `fixtures`."
                raise AesError(f'the fixture "{name}" names "{needed}", which is no fixture. {hint}')
        needs = tuple(parameter for parameter in signature(functions[name]).parameters if parameter in known)
        for needed in needs:
            add(needed, (*needed_by, name))
        ordered[name] = Fixture(name, functions[name], needs)

    for name in functions:
        add(name, ())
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


@asynccontextmanager
async def open_fixtures(
    fixtures: Sequence[Fixture], context: Any, workspace: Path | None, root: Path, timeout: float
) -> AsyncIterator[Fixtures]:
    """Set the fixtures up for one trial. Raises `AesError` where one cannot be set up or torn down.

    Each runs in a context of its own, in which no tape is current. The context variables that it sets hold inside.
    """
    seconds = max(timeout, _LEAST_SECONDS)
    values = {"context": deepcopy(context), "workspace": workspace}
    failures: list[str] = []
    teardowns = AsyncExitStack()

    async def attempt(name: str, done: str, step: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with threads.timeout(seconds) as limit:
                with use_tape(None), unguarded():
                    return await step()
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            why = f"it took over {seconds:g} s. Raise the case's `timeout`." if limit.expired() else _why(error, root)
            failures.append(f'the fixture "{name}" could not be {done}: {why}')

    with ExitStack() as stack:
        has_sync = not all(threads.is_async(fixture.function) for fixture in fixtures)
        thread = stack.enter_context(threads.one_thread()) if has_sync else None
        try:
            for fixture in fixtures:
                own_context = copy_context()
                own_context.run(TAPE_CONTEXT.set, None)
                call = partial(fixture.function, **{name: values[name] for name in fixture.needs})
                on_exit = partial(teardowns.push_async_callback, attempt, fixture.name, "torn down")  # type: ignore[call-arg]
                set_up = _set_up_async if threads.is_async(fixture.function) else partial(_set_up_sync, thread)
                values[fixture.name] = await attempt(
                    fixture.name, "set up", partial(set_up, call, own_context, on_exit)
                )
                if failures:
                    break
                for variable, value in own_context.items():
                    if variable is not TAPE_CONTEXT and variable.get(_UNSET) is not value:
                        stack.callback(variable.reset, variable.set(value))
            else:
                yield Fixtures({fixture.name: values[fixture.name] for fixture in fixtures}, thread)
        finally:
            await threads.to_its_end(teardowns.aclose())
    if failures:
        raise AesError("\n".join(failures))


async def _set_up_sync(thread: Submit | None, call: Callable[[], Any], context: Context, on_exit: _OnExit) -> Any:
    """Return a sync fixture's value. Both halves run on `thread`, unless an agent whose time is up still holds it."""
    is_set_up = False

    def halves() -> Iterator[Any]:
        made = call()
        generator = made if inspect.isgenerator(made) else iter([made])
        yield _first_value(next(generator, _UNSET))
        _check_ended(next(generator, _UNSET))

    async def tear_down() -> None:
        free_thread = thread
        if is_set_up:
            try:
                await asyncio.wait_for(threads.run(lambda: None, thread), _GRACE)
            except TimeoutError:
                free_thread = None
        await threads.run(lambda: context.run(next, running, None), free_thread)

    running = halves()
    on_exit(tear_down)
    value = await threads.run(lambda: context.run(next, running), thread)
    is_set_up = True
    return value


async def _set_up_async(call: Callable[[], Any], context: Context, on_exit: _OnExit) -> Any:
    """Return an async fixture's value. Both halves run in one task, as task groups and their clients require."""
    value: asyncio.Future[Any] = asyncio.Future()
    released = asyncio.Event()

    async def halves() -> BaseException | None:
        """Return what was raised, since SystemExit in a task would end the event loop."""
        try:
            made = call()
            if inspect.isasyncgen(made):
                value.set_result(_first_value(await anext(made, _UNSET)))
                try:
                    await released.wait()
                finally:
                    _check_ended(await anext(made, _UNSET))
            else:
                value.set_result(await made)
        except BaseException as error:
            return AesError("it was cancelled") if isinstance(error, asyncio.CancelledError) else error
        return None

    async def tear_down() -> None:
        released.set()
        if not value.done():
            task.cancel()
        if (error := await task) and value.done():
            raise error

    task = asyncio.create_task(halves(), context=context)
    on_exit(tear_down)
    await asyncio.wait([task, value], return_when=asyncio.FIRST_COMPLETED)
    if not value.done():
        raise task.result() or AesError("it ended early")
    return value.result()


def _first_value(value: Any) -> Any:
    if value is _UNSET:
        raise AesError("it ended before its `yield`")
    return value


def _check_ended(value: Any) -> None:
    if value is not _UNSET:
        raise AesError("it yields twice. A fixture yields once")


def _why(error: BaseException, root: Path) -> str:
    if isinstance(error, AesError):
        return f"{error}."
    return f"{type(error).__name__}: {clip(str(error), 500)}\n{user_traceback(error, root)}"
