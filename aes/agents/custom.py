"""The user's own adapter: a Python class, built with the file's `config`."""

import inspect
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from aes.agents.base import Agent
from aes.agents.connection import AgentForm, Connection
from aes.agents.python import PythonAgent
from aes.core.errors import AesError
from aes.core.fields import Word, typed
from aes.core.imports import load_object
from aes.settings import Settings


class CustomConnection(Connection):
    """A Python agent that is a class, such as `{module: shop, class: Adapter, config: {region: eu}}`.

    The keys of `config` are its keyword arguments, or it gets them whole if it names `config`.
    """

    module: Word
    name: Word = Field(alias="class")
    config: Annotated[dict[str, Any], BeforeValidator(typed)] = Field(default_factory=dict)

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        adapter = load_object(f"{self.module}:{self.name}", settings.root)
        if not inspect.isclass(adapter):
            raise AesError(f'{self.name} is not a class. Name a function as agent = "{self.module}:{self.name}".')
        whole = "config" in inspect.signature(adapter).parameters
        return PythonAgent(adapter, settings.fixture_names, {"config": self.config} if whole else self.config)
