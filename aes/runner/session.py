"""The one way to run cases. Every command, worker, the pytest plug-in and `Runner` opens a `Session`."""

import asyncio
import gc
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import mode
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from aes.agents.loading import Agents, FailedImport
from aes.capture import patches, supervision
from aes.capture.current import TapeContext, use_tape, use_tape_by_default
from aes.capture.guard import keys_withheld
from aes.capture.named_tools import intercept
from aes.capture.policy import TapePolicy
from aes.capture.shared import SharedCalls
from aes.cases.load import load
from aes.checks.judging import Planner
from aes.core import seeded_random, threads
from aes.core.case import Case
from aes.core.debugger import TERMINAL
from aes.core.errors import AesError, InvalidInput
from aes.core.exchange import Channel
from aes.core.imports import IMPORTED, load_module, load_object, user_traceback
from aes.core.problem import Problem, ProblemKind
from aes.core.result import CaseResult, Key, Source
from aes.core.signals import noting_ctrl_c
from aes.core.verdict import Status
from aes.history.baseline import baseline_path, read_baseline
from aes.history.database import History
from aes.history.runs import find_baseline, following_renames, is_commit
from aes.llm import Models
from aes.providers.environment import fill_in
from aes.recording.file import recording_files
from aes.recording.lookup import Rules
from aes.runner import printing
from aes.runner.case import CaseRun, run_live, run_replay, skipped, unrun, with_problem
from aes.runner.deadline import Watchdog
from aes.runner.options import Host, ProgramObjects, SessionOptions
from aes.runner.resources import Ledger, OnTrial, Resources, Slots
from aes.runner.trial import Attempt, run_trial
from aes.settings import Settings

T = TypeVar("T")
Work = Iterable[tuple[int, Case]]
"""Cases, each with its position among all that were loaded."""
Deliver = Callable[[CaseResult], Awaitable[None]]
"""Receives each case's result as the case ends. A later result for a case replaces an earlier one.

A slow one holds the work back. If it raises, no further case is started, and the run raises the same.
"""
_UNTIL_EXIT = ExitStack()


def usual_source(settings: Settings) -> Source:
    """Return how `aes run` runs a project by default: replayed if it has a recording or its baseline names one."""
    if any(recording_files(settings.recordings_path)):
        return Source.REPLAY
    baseline = read_baseline(baseline_path(settings))
    return Source.REPLAY if baseline and any(entry.takes for entry in baseline.cases.values()) else Source.LIVE


class Session:
    """A project, set up to run cases.

        with Session(options) as session:
            cases = session.load()
            session.prepare(cases)
            await session.run(enumerate(cases), deliver)

    Calls are captured, and the user's code may be run, only inside `with`, which first loads the plug-ins.
    A host that runs other code between cases, as pytest does, enters the session again for each.
    """

    def __init__(self, options: SessionOptions, given: ProgramObjects | None = None) -> None:
        """Install capture. Raises `AesError` for a mistake in the settings or in `shared.json`."""
        given = given or ProgramObjects()
        patches.install()
        if options.settings.clock == "recorded":  # Before any of the project's code takes hold of a function.
            seeded_random.install()
        if options.debug:
            options = replace(options, settings=options.settings.model_copy(update={"concurrency": 1}))
        self.settings = settings = options.settings
        watchdog = Watchdog(settings.root, may_interrupt=options.host is not Host.PROGRAM, keeps_time=not options.debug)
        self.resources = Resources(
            options=options,
            settings=settings,
            shared=SharedCalls(Rules(settings), options.source, options.salt, reuses_tools=options.reuse_tools),
            agents=Agents(settings, options.source, given.agent),
            planner=Planner(settings, given.judges),
            models=Models(settings, given.judge_function),
            tools=dict(given.tools),
            slots=Slots(settings.concurrency),
            watchdog=watchdog,
            ledger=Ledger(options.max_cost),
        )
        if options.is_check:
            self.resources.shared.tape.lookup.varied = {}
        self.guard_warning = supervision.start(self.resources.shared.group) if options.host is Host.COMMAND else ""
        """What the network guard misses. The kernel's cannot be removed, so only aes's own process gets it."""
        self._entries: list[ExitStack] = []
        self._load_plugins = cache(partial(_load_plugins, settings, self.resources.tools))
        self.own_output: Callable[[], AbstractContextManager[None]] = nullcontext
        """Gives a context in which standard output is aes's own, and not captured."""

    def __enter__(self) -> Self:
        shared = self.resources.shared
        with ExitStack() as stack:
            if self.options.host is Host.COMMAND:
                stack.enter_context(TERMINAL.attached(in_use=self.options.debug))
                self.own_output = stack.enter_context(printing.captured())
            if self.options.source is Source.REPLAY:
                stack.enter_context(keys_withheld(shared.rules))
                for name in fill_in(shared.placeholders):
                    stack.callback(os.environ.pop, name, None)
            if self.options.host is not Host.PROGRAM:
                # What the agent's threads and exit handlers send after a replay must not go out either.
                lasts = self.options.host is Host.COMMAND and self.options.source is Source.REPLAY
                scope = _UNTIL_EXIT if lasts else stack
                scope.enter_context(use_tape_by_default(TapeContext(shared.tape, Channel.AGENT)))
            self._load_plugins()
            self._entries.append(stack.pop_all())
        return self

    def __exit__(self, *error: object) -> None:
        self._entries.pop().close()

    @property
    def options(self) -> SessionOptions:
        return self.resources.options

    @cached_property
    def history(self) -> History:
        return History(self.settings.database_path)

    def load(self, paths: Sequence[Path] = ()) -> list[Case]:
        """Return the cases in these files and folders, or else the project's. `InvalidInput` lists every mistake."""
        return load(paths, self.settings, self.resources.planner)

    def use_baseline(self, name: str | None, cases: Sequence[Case], shards: int = 1) -> None:
        """Compare results with the baseline of this name. None means the project's baseline file, if there is one."""
        fingerprints = {case.key: case.fingerprint() for case in cases} if name == "history" else None
        with use_tape(None):
            baseline = find_baseline(name, self.settings, fingerprints, heal=self.options.source is not Source.REPLAY)
        if baseline and is_commit(name):
            baseline = following_renames(baseline, (case.key for case in cases), self.settings)
        takes = [entry.sample.trials for entry in baseline.cases.values() if entry.takes] if baseline else []
        options = replace(self.options, baseline=baseline, cases=len(cases) * shards, usual_takes=mode(takes or [1]))
        self.resources = replace(self.resources, options=options)

    def count_trials(self, cases: Sequence[Case]) -> None:
        """Note whether the whole run, which has these cases, is a single trial. Call it before `prepare`."""
        trials = sum(self.settings.pick("trials", case.trials) or 1 for case in cases if not case.skip)
        if trials == 1 and "concurrency" not in self.settings.model_fields_set:
            self.resources = replace(self.resources, options=replace(self.options, has_one_trial=True))

    def take_on(self, options: SessionOptions) -> None:
        """Set a worker's options for another batch, with that batch's part of the baseline and of the budget."""
        self.resources = replace(self.resources, options=options, ledger=Ledger(options.max_cost))

    def prepare(self, cases: Sequence[Case]) -> None:
        """Import the agents and fixtures. `InvalidInput` lists what is wrong with them, before anything runs."""
        self.resources.agents.prepare(cases)
        supervision.settle()
        self.resources.shared.end_imports()
        setups = (self.resources.agents.setups[case.setup_key] for case in cases if not case.skip)
        is_serial = self.resources.uses_main_thread and all(setup.is_blocking for setup in setups)
        self.resources = replace(self.resources, slots=Slots(1 if is_serial else self.settings.concurrency))

    def tune_interpreter(self) -> None:
        """Collect garbage and switch threads less often. Call it in a process of aes's own, once all is loaded.

        Raises `NeedsNewInterpreter` in a fork of the warm parent that differs from a new process.
        """
        is_red_anyway = any(isinstance(setup.agent, FailedImport) for setup in self.resources.agents.setups.values())
        self._require_as_new_process(is_loaded=not is_red_anyway)
        IMPORTED.has_loaded = True
        self.resources.agents.functions.scan()  # A search cannot see what is frozen.
        gc.freeze()
        gc.set_threshold(10_000, 10, 50)
        gc.enable()
        sys.setswitchinterval(0.05)

    def _require_as_new_process(self, *, is_loaded: bool = False) -> None:
        warm = sys.modules.get("aes.runner.warm")  # Without it this is no fork.
        if warm and warm.differs_from_new_process(self.settings.root, is_loaded=is_loaded):
            raise warm.NeedsNewInterpreter

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None:
        """Run prepared cases side by side. What goes wrong in a case is its result, and is never raised.

        With `reruns`, each case only gets so many more live trials.
        """
        self.resources = replace(self.resources, on_trial=on_trial)
        delivered: list[CaseResult] = []

        async def run_and_deliver(item: tuple[int, Case]) -> None:
            position, case = item
            result = (await self.run_case(case, reruns[case.key] if reruns else None)).result
            result = replace(result, position=position)
            delivered.append(result)
            await deliver(result)
            if not (result.trials and result.trials[0].turns):  # It waited for nothing, so a signal could not get in.
                await asyncio.sleep(0)

        await self.for_each(work, run_and_deliver)
        for result in self.with_late_calls(delivered):
            await deliver(result)

    async def run_case(self, case: Case, reruns: int | None = None) -> CaseRun:
        """Replay, run or record one case, inside `for_each`. What goes wrong is in its result, and is never raised.

        With `reruns`, the case only gets so many more live trials: see `run_live`.
        """
        resources = self.resources
        source = resources.options.source
        if case.skip:
            return CaseRun(skipped(case, source))
        plan = resources.planner.plan(case)
        try:
            if source is Source.LIVE or reruns is not None:
                return CaseRun(await run_live(resources, case, plan, reruns))
            if source is Source.REPLAY:
                return await run_replay(resources, case, plan)
        except AesError as error:
            return CaseRun(unrun(case, Problem(ProblemKind.HARNESS, str(error)), source))
        from aes.runner.record.recorder import record_case

        return CaseRun(await record_case(resources, case, plan))

    async def run_trial(self, case: Case, policy: TapePolicy, salt: str) -> Attempt:
        """Run one trial with a command's own policy."""
        return await run_trial(self.resources, case, self.resources.planner.plan(case), policy, salt)

    def with_late_calls(self, results: Iterable[CaseResult]) -> list[CaseResult]:
        """Return a new, red result for each of these cases that made a call after it had ended."""
        late_calls = self.resources.shared.group.late_calls
        latest = {result.key: result for result in results if result.key in late_calls} if late_calls else {}
        green = (result for result in latest.values() if result.status not in (Status.ERROR, Status.STALE))
        return [with_problem(result, late_calls[result.key]) for result in green]

    async def run_all(self, cases: Sequence[Case]) -> list[CaseResult]:
        """Run the cases, and return the final result of each, in order."""
        by_key: dict[Key, CaseResult] = {}
        await self.run(enumerate(cases), into(by_key))
        return [by_key[case.key] for case in cases]

    async def for_each(self, items: Iterable[T], handle: Callable[[T], Awaitable[None]]) -> None:
        """Handle `concurrency` items at a time, and wait for trials' threads. None is begun once one has raised."""
        remaining = (item for item in items)

        async def serve() -> None:
            with closing(remaining):
                for item in remaining:
                    await handle(item)

        tasks = [asyncio.create_task(serve()) for _ in range(self.resources.slots.number)]
        try:
            await asyncio.gather(*tasks)
            await self.resources.shared.group.wait_for_threads()
            supervision.settle()
            if self.options.source is Source.REPLAY:
                self._require_as_new_process()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.resources.models.close()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of a host that has none. All cases share it: an async client is bound to its first loop."""
        return asyncio.new_event_loop()

    def complete(self, work: Awaitable[T]) -> T:
        """Run the work on `loop`, with trials' deadlines watched. Call it on the main thread."""
        with self.resources.watchdog.running(self.loop), noting_ctrl_c(self.loop):
            return threads.MAIN_THREAD.complete(self.loop, work)

    def close(self) -> None:
        """Close the event loop, in a host that lives on."""
        if "loop" in vars(self):
            self.loop.close()


def _load_plugins(settings: Settings, tools: dict[str, Callable[..., Any]]) -> None:
    """Import what the settings name, and add their `tools` to these. `InvalidInput` lists every failure."""

    def add_tool(name: str, root: Path) -> None:
        function = load_object(name, root)
        tools.setdefault(getattr(function, "__name__", name), function)

    loaders: dict[str, Callable[[str, Path], object]] = {
        "recorded_tools": partial(intercept, recorded=True),
        "watched_tools": partial(intercept, recorded=False),
        "plugins": load_module,
        "tools": add_tool,
    }
    diagnostics = []
    for setting, load_one in loaders.items():
        for name in getattr(settings, setting):
            try:
                load_one(name, settings.root)
            except AesError as error:
                diagnostics.append(settings.diagnostic((setting,), f"{setting}: {error}"))
            except (Exception, SystemExit) as error:
                message = f'{setting}: importing "{name}" failed:\n{user_traceback(error, settings.root)}'
                diagnostics.append(settings.diagnostic((setting,), message))
    if diagnostics:
        raise InvalidInput(diagnostics)


def into(results: dict[Key, CaseResult]) -> Deliver:
    """Return a `Deliver` that keeps the latest result of each case."""

    async def deliver(result: CaseResult) -> None:
        results[result.key] = result

    return deliver
