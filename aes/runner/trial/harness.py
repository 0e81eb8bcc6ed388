"""What the trials of one process share: agents, judges, rules and limits."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Any

from msgspec import Struct, field

from aes import llm
from aes.agent import load_agent
from aes.agent.base import Agent
from aes.capture import hooks
from aes.capture.marking import mark_in_place
from aes.data.case import Case
from aes.data.exchange import Channel, Exchange
from aes.data.result import Key, Source, Spending, Trial
from aes.errors import AesError, InvalidInput, Problem
from aes.judge.plan import Plan, Planner
from aes.judge.registry import new_judges
from aes.llm import Models
from aes.replay.current import Abort, Track, by_default
from aes.replay.rules import Rules
from aes.replay.shared import SharedTape
from aes.runner.job import Job
from aes.runner.trial.watchdog import Watchdog
from aes.runtime.imports import load_module, load_object, user_traceback

NO_AGENT = "none"
"""As a case's agent: its answers were imported, and nothing can give them again."""


class Given(Struct, frozen=True):
    """Objects that a program passes in where the command line names them in the settings."""

    agent: Any = None
    judges: Mapping[str, Any] = field(default_factory=new_judges)
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    judge_function: Callable[..., Any] | None = None


class _Broken(Struct, frozen=True):
    """What importing an agent raised."""

    error: BaseException
    traceback: TracebackType | None


class Role(Struct, frozen=True):
    """Who answers a case, and on what terms."""

    loaded: Agent | _Broken | None
    answers_only: bool
    timeout: float
    judges_timeout: float

    def agent(self) -> Agent:
        """Raises again whatever importing the agent raised."""
        if self.loaded is None:
            raise AesError("this case has imported answers and no agent. Replay it, or name an agent for it.")
        if isinstance(self.loaded, _Broken):
            raise self.loaded.error.with_traceback(self.loaded.traceback)
        return self.loaded


class Harness:
    def __init__(self, job: Job, given: Given | None = None) -> None:
        self.job, self.settings = job, job.settings
        self.given = given or Given()
        self.rules = Rules(job.settings)
        self.shared = SharedTape(self.rules, job.source, job.salt)
        self.planner = Planner(job.settings, self.given.judges)
        self.models = Models(job.settings, self.given.judge_function)
        self.tools = dict(self.given.tools)
        self.slots = asyncio.Semaphore(job.settings.concurrency)
        self.spending: dict[Key, Spending] = {}
        self._dollars = 0.0
        self.watchdog = Watchdog(job.settings.root)
        self.on_trial: Callable[[Key, int, Trial], None] = lambda key, number, trial: None
        self._agents: dict[str | None, Agent | _Broken] = {}
        self._roles: dict[tuple[str | None, str | None, float | None], Role] = {}

    @contextmanager
    def active(self, *, owns_process: bool) -> Iterator[None]:
        """Capture calls, and load the user's plug-ins. A process that aes owns is captured whole."""
        hooks.install()
        track = Track(self.shared.tape, Channel.AGENT)
        placeholders = self.shared.set_placeholder_keys() if self.job.source is Source.REPLAY else []
        try:
            with by_default(track) if owns_process else nullcontext():
                self.watchdog.may_interrupt = owns_process
                self._load_plugins()
                yield
        finally:
            for name in placeholders:
                os.environ.pop(name, None)

    def prepare(self, cases: Sequence[Case]) -> None:
        """Import the agents, so that a mistake is found before anything runs or is paid for."""
        problems: dict[str, Problem] = {}
        live = self.job.source is not Source.REPLAY
        for case in cases:
            try:
                if not case.skip and isinstance(agent := self.role(case).loaded, Agent) and live:
                    agent.prepare_live()
            except AesError as error:
                place = ("", None) if self._reference(case) != case.agent or not case.agent else (case.file, case.line)
                problems.setdefault(str(error), Problem(str(error), *place))
        if problems:
            raise InvalidInput(problems.values())
        self.shared.import_misses = self.shared.tape.misses.get(Channel.AGENT, [])

    @property
    def over_budget(self) -> bool:
        return self.job.max_cost is not None and self._dollars >= self.job.max_cost

    def allow(self, job: Job) -> None:
        """Take on another share of the run, with what is left of its budget."""
        self.job, self._dollars = job, 0.0

    def note_spending(self, key: Key, reused: int, paid: Sequence[Exchange]) -> None:
        answered = (e for e in paid if e.billed)
        costs = [exchange.cost for exchange in answered]
        known = sum(cost or 0 for cost in costs)
        self._dollars += known
        spent = Spending(reused, len(costs), None if None in costs else known)
        self.spending[key] = self.spending.get(key, Spending()) + spent

    def check_models(self, plan: Plan) -> None:
        """Raise `AesError` if one of the plan's models could not be asked, before the agent's calls are paid for."""
        if plan.models and not self.given.judge_function:
            for name in plan.models:
                llm.api_key(llm.resolve(name, self.settings))

    def role(self, case: Case) -> Role:
        """Imports the case's agent, unless nothing will call it."""
        asked = case.agent, case.replay, case.timeout
        if asked not in self._roles:
            pick = self.settings.pick
            recorded = case.agent == NO_AGENT or pick("replay", case.replay) == "answers"
            unneeded = case.agent == NO_AGENT or (recorded and self.job.source is Source.REPLAY)
            loaded = None if unneeded else self._load(case)
            own = loaded if isinstance(loaded, Agent) else None
            timeout = pick("timeout", case.timeout or (own and own.timeout))
            answers_only = recorded or bool(own and own.answers_only)
            self._roles[asked] = Role(loaded, answers_only, timeout, max(timeout, self.settings.timeout))
        return self._roles[asked]

    def _reference(self, case: Case) -> str | None:
        reference: str | None = None if self.given.agent else self.settings.pick("agent", case.agent)
        return reference

    def _load(self, case: Case) -> Agent | _Broken:
        reference = self._reference(case)
        if reference not in self._agents:
            if not (reference or self.given.agent):
                raise AesError('no agent is named. Put agent = "module:function" in aes.toml, or pass --agent.')
            try:
                self._agents[reference] = load_agent(reference or self.given.agent, self.settings)
            except AesError:
                raise
            except (Exception, SystemExit, Abort) as error:
                self._agents[reference] = _Broken(error, error.__traceback__)
        return self._agents[reference]

    def _load_plugins(self) -> None:
        settings, root = self.settings, self.settings.root

        def add_tool(name: str) -> None:
            function = load_object(name, root)
            self.tools.setdefault(getattr(function, "__name__", name), function)

        steps: dict[str, Callable[[str], object]] = {
            "recorded_tools": lambda name: mark_in_place(load_object(name, root), name),
            "plugins": lambda name: load_module(name, root),
            "tools": add_tool,
        }
        problems = []
        for setting, step in steps.items():
            for name in getattr(settings, setting):
                try:
                    step(name)
                except AesError as error:
                    problems.append(settings.problem((setting,), f"{setting}: {error}"))
                except (Exception, SystemExit) as error:
                    message = f'{setting}: importing "{name}" failed:\n{user_traceback(error, root)}'
                    problems.append(settings.problem((setting,), message))
        if problems:
            raise InvalidInput(problems)
