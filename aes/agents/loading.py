"""Which agent answers each case. Each is imported once."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any

from msgspec import Struct

from aes.agents import load_agent
from aes.agents.base import Agent
from aes.agents.fixtures import Fixture, load_fixtures
from aes.agents.python import PythonAgent
from aes.core import seeded_random
from aes.core.case import Case
from aes.core.errors import Abort, AesError, Diagnostic, InvalidInput
from aes.core.result import Key, Source
from aes.core.text import as_text
from aes.settings import Settings, is_agent_file

NO_AGENT = "none"
"""As a case's agent: its answers were imported, and nothing can give them again."""


class _FailedImport(Struct, frozen=True):
    error: BaseException
    traceback: TracebackType | None


class AgentSetup(Struct, frozen=True):
    """Who answers a case, and on what terms."""

    loaded: Agent | _FailedImport | None
    answers_only: bool
    timeout: float
    judges_timeout: float
    definition: str
    """A digest of what the agent's file says, where it has one."""
    fixtures: Sequence[Fixture]
    runs_here: bool
    """It is Python code in this process."""

    def agent(self) -> Agent:
        """Raises again whatever importing the agent raised, which makes that the trial's error."""
        if self.loaded is None:
            raise AesError("this case has imported answers and no agent. Replay it, or name an agent for it.")
        if isinstance(self.loaded, _FailedImport):
            raise self.loaded.error.with_traceback(self.loaded.traceback)
        return self.loaded


class Agents:
    """`given` is a program's own agent, which then answers every case."""

    def __init__(self, settings: Settings, source: Source, given: Any = None) -> None:
        self._settings = settings
        self._replaying = source is Source.REPLAY
        self._given = given
        self._loaded: dict[tuple[str | None, ...], Agent | _FailedImport] = {}
        self._setups: dict[tuple[Any, ...], AgentSetup] = {}
        self._cases: Sequence[Case] = ()

    @property
    def openings(self) -> dict[str, Key]:
        """The prepared cases by their first message, to tell whose history an agent has kept."""
        firsts = ((case.turns[0].user if case.turns else case.input, case.key) for case in self._cases)
        return {as_text(message): key for message, key in firsts if message}

    @property
    def least_timeout(self) -> float:
        """Among the prepared cases."""
        return min((setup.timeout for setup in self._setups.values()), default=self._settings.timeout)

    def prepare(self, cases: Sequence[Case]) -> None:
        """Import the agents. Raises `InvalidInput` for what is wrong with any, before anything is paid for."""
        self._cases = cases
        problems: dict[str, Diagnostic] = {}
        if any(case.clock == "recorded" for case in cases):
            seeded_random.install()
        ready = None
        for case in cases:
            if case.skip:
                continue
            try:
                agent = self.setup_of(case).loaded
                if agent is not ready and isinstance(agent, Agent) and not self._replaying:
                    agent.prepare_live()
                ready = agent
            except AesError as error:
                named_by_case = case.fixtures or (case.agent and self._reference(case) == case.agent)
                problem = Diagnostic(str(error), case.file, case.line) if named_by_case else Diagnostic(str(error))
                problems.setdefault(str(error), problem)
        if problems:
            raise InvalidInput(problems.values())

    def setup_of(self, case: Case) -> AgentSetup:
        """Imports the case's agent, unless nothing will call it."""
        asked = case.agent, case.replay, case.timeout, *case.fixtures
        if asked not in self._setups:
            self._setups[asked] = self._new_setup(case)
        return self._setups[asked]

    def _new_setup(self, case: Case) -> AgentSetup:
        settings = self._settings.with_fixtures(case.fixtures)
        fixtures = load_fixtures(settings.fixtures, settings.root)
        imported = case.agent == NO_AGENT
        answers_only = imported or settings.pick("replay", case.replay) == "answers"
        never_called = imported or (answers_only and self._replaying)
        loaded = None if never_called else self._load(case, settings)
        agent = loaded if isinstance(loaded, Agent) else None
        timeout = settings.pick("timeout", case.timeout or (agent and agent.timeout))
        answers_only = answers_only or bool(agent and agent.answers_only)
        judges_timeout = max(timeout, settings.timeout)
        definition = "" if imported else self._definition(case)
        runs_here = isinstance(loaded, PythonAgent)
        return AgentSetup(loaded, answers_only, timeout, judges_timeout, definition, fixtures, runs_here)

    def _definition(self, case: Case) -> str:
        reference = self._reference(case)
        if not reference or reference.startswith("cmd:") or not is_agent_file(reference):
            return ""
        from aes.agents.file import definition_of

        return definition_of(reference, self._settings)

    def _reference(self, case: Case) -> str | None:
        reference: str | None = None if self._given else self._settings.pick("agent", case.agent)
        return reference

    def _load(self, case: Case, settings: Settings) -> Agent | _FailedImport:
        reference = self._reference(case)
        key = (reference, *settings.fixture_names)
        if key not in self._loaded:
            if not (reference or self._given):
                raise AesError('no agent is named. Put agent = "module:function" in aes.toml, or pass --agent.')
            try:
                self._loaded[key] = load_agent(reference or self._given, settings)
            except AesError:
                raise
            except (Exception, SystemExit, Abort) as error:
                self._loaded[key] = _FailedImport(error, error.__traceback__)
        return self._loaded[key]
