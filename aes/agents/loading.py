"""Finding and importing the agent of each case."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from msgspec import Struct

from aes.agents.base import Agent, TrialContext
from aes.agents.fixtures import Fixture, load_fixtures
from aes.agents.python import PythonAgent
from aes.capture.marking import OBSERVED_TOOLS
from aes.capture.offered_tools import ProjectFunctions, no_such_tool
from aes.core import seeded_random, threads
from aes.core.case import Case
from aes.core.errors import Abort, AesError, Diagnostic, InvalidInput
from aes.core.imports import load_object, own
from aes.core.result import Key, Source
from aes.core.text import as_text
from aes.settings import Settings, is_agent_file

NO_AGENT = "none"
"""As a case's agent: its answers were imported, and nothing can give them again."""


def load_agent(reference: Any, settings: Settings) -> Agent:
    """Return the agent for a Python object, `module:name`, `path.py:name`, `cmd:COMMAND` or an agent file.

    Raises `AesError` for a mistake in the reference or the file, and whatever importing the agent raises.
    """
    if not isinstance(reference, str):
        return PythonAgent(reference, settings.fixture_names)
    if reference.startswith("cmd:"):
        from aes.agents.command import CommandAgent

        return CommandAgent.from_line(reference.removeprefix("cmd:"))
    if is_agent_file(reference):
        from aes.agents.file import FileAgent

        return FileAgent(reference, settings)
    if ":" not in reference:
        raise AesError(f'"{reference}" names no agent. Use module:name, path.py:name, cmd:COMMAND or an agent file.')
    return PythonAgent(load_object(reference, settings.root), settings.fixture_names)


class FailedImport(Agent):
    """Stands in for an agent whose import raised. Opening it raises that again, which makes it the trial's error."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self._traceback = error.__traceback__

    def open(self, trial: TrialContext) -> NoReturn:
        raise self.error.with_traceback(self._traceback)


class _RecordedAnswers(Agent):
    """Stands in for an agent that is not imported, since a recording holds all its answers."""

    def open(self, trial: TrialContext) -> NoReturn:
        raise AesError("this case has imported answers and no agent. Replay it, or name an agent for it.")


class AgentSetup(Struct, frozen=True):
    """A case's agent, with the settings and fixtures that apply to it."""

    agent: Agent
    answers_only: bool
    timeout: float
    judges_timeout: float
    definition: str
    """A digest of what the agent's file says, where it has one."""
    fixtures: Sequence[Fixture]
    runs_here: bool
    """Whether it is Python code in this process."""
    is_blocking: bool
    """Whether it is a plain `def` that needs no event loop, as it would to use an async fixture."""


class Agents:
    """The agents of one session, each imported once. `given` is a program's own, which then answers every case."""

    def __init__(self, settings: Settings, source: Source, given: Any = None) -> None:
        self._settings = settings
        self._replaying = source is Source.REPLAY
        self._given = given
        self.functions = ProjectFunctions(settings.root, OBSERVED_TOOLS)
        self._loaded: dict[tuple[str, ...], Agent] = {}
        self.cases: Sequence[Case] = ()
        self.setups: dict[tuple[Any, ...], AgentSetup] = {}
        """The setups of the prepared cases that are not skipped, by `Case.setup_key`."""

    @property
    def openings(self) -> dict[str, Key]:
        """Return the prepared cases by their first message, for finding one case's messages in another's requests."""
        firsts = ((case.turns[0].user if case.turns else case.input, case.key) for case in self.cases)
        return {as_text(message): key for message, key in firsts if message}

    def prepare(self, cases: Sequence[Case]) -> None:
        """Import the agents. Raises `InvalidInput` for what is wrong with any, before anything is paid for."""
        self.cases = cases
        if any(case.clock == "recorded" for case in cases):
            seeded_random.install()
        diagnostics: dict[str, Diagnostic] = {}
        for case in (case for case in cases if not case.skip):
            try:
                self.setups[case.setup_key] = self.setups.get(case.setup_key) or self._set_up(case)
            except AesError as error:
                named_by_case = case.fixtures or (case.agent and self._reference(case) == case.agent)
                diagnostic = Diagnostic(str(error), case.file, case.line) if named_by_case else Diagnostic(str(error))
                diagnostics.setdefault(str(error), diagnostic)
            else:
                for message in self._unusable_results(case) if case.tool_results else ():
                    diagnostics.setdefault(message, Diagnostic(message, case.file, case.line))
        if diagnostics:
            raise InvalidInput(diagnostics.values())

    def _unusable_results(self, case: Case) -> list[str]:
        """Say which of a case's `tool_results` aes could not give. An MCP tool's name shows only in a trial."""
        setup = self.setups[case.setup_key]
        names = case.tool_results or {}
        if isinstance(setup.agent, FailedImport | _RecordedAnswers):
            return []
        if setup.agent.answers_only or not (setup.runs_here or setup.definition):
            return ["tool_results: this agent's tools run in another process, where aes cannot answer for them."]
        self.functions.watch(names, self.functions.swaps)
        unknown = [name for name in names if not self.functions.covers(name) and "mcp" not in sys.modules]
        return [no_such_tool(name, OBSERVED_TOOLS) for name in unknown]

    def _set_up(self, case: Case) -> AgentSetup:
        """Import the case's fixtures, and its agent unless nothing will call it."""
        settings = self._settings.with_fixtures(case.fixtures)
        fixtures = load_fixtures(settings.fixtures, settings.root)
        reference = self._reference(case)
        imported = case.agent == NO_AGENT
        answers_only = imported or settings.pick("replay", case.replay) == "answers"
        never_called = imported or (answers_only and self._replaying)
        agent = _RecordedAnswers() if never_called else self._load(reference, settings)
        if not self._replaying:
            agent.prepare_live()
        timeout = settings.pick("timeout", case.timeout or agent.timeout)
        has_file = not imported and is_agent_file(reference) and not reference.startswith("cmd:")
        is_plain_def = isinstance(agent, PythonAgent) and not agent.is_async
        return AgentSetup(
            agent,
            answers_only=answers_only or agent.answers_only,
            timeout=timeout,
            judges_timeout=max(timeout, settings.timeout),
            definition=own("aes.agents.file:definition_of")(reference, settings) if has_file else "",
            fixtures=fixtures,
            runs_here=isinstance(agent, PythonAgent),
            is_blocking=is_plain_def and not any(threads.is_async(fixture.function) for fixture in fixtures),
        )

    def _reference(self, case: Case) -> str:
        """Return how the settings or the case name the agent. It is empty where none is named, or one is given."""
        return "" if self._given else self._settings.pick("agent", case.agent) or ""

    def _load(self, reference: str, settings: Settings) -> Agent:
        if not (reference or self._given):
            raise AesError('no agent is named. Put agent = "module:function" in aes.toml, or pass --agent.')
        key = (reference, *settings.fixture_names)
        if key not in self._loaded:
            try:
                self._loaded[key] = load_agent(reference or self._given, settings)
            except AesError:
                raise
            except (Exception, SystemExit, Abort) as error:
                self._loaded[key] = FailedImport(error)
        return self._loaded[key]
