"""The ways to reach an agent. Start with `base`, which says what the runner needs of one, and then read `python`."""

from typing import Any

from aes.agents.base import Agent
from aes.agents.python import PythonAgent
from aes.core.errors import AesError
from aes.core.imports import load_object, own
from aes.settings import Settings, is_agent_file


def load_agent(reference: Any, settings: Settings) -> Agent:
    """The agent for a Python object, `module:name`, `path.py:name`, `cmd:COMMAND` or an agent file.

    Raises `AesError` for a mistake in the reference or the file, and whatever importing the agent raises.
    """
    if not isinstance(reference, str):
        return PythonAgent(reference, settings.fixture_names)
    agent: Agent
    if reference.startswith("cmd:"):
        agent = own("aes.agents.command:from_line")(reference.removeprefix("cmd:"), settings)
    elif is_agent_file(reference):
        agent = own("aes.agents.file:load_agent_file")(reference, settings)
    elif ":" in reference:
        agent = PythonAgent(load_object(reference, settings.root), settings.fixture_names)
    else:
        raise AesError(f'"{reference}" names no agent. Use module:name, path.py:name, cmd:COMMAND or an agent file.')
    return agent
