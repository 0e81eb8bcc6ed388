"""What an agent file says."""

import importlib
import shlex
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from aes.agents.base import Agent
from aes.core.errors import AesError
from aes.core.fields import Form, Json, Lowered, Many, Positive, Text, Word
from aes.settings import Settings, unset_variables


def _url(text: str) -> str:
    parts = urlsplit(text)
    if not unset_variables(text) and not (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise ValueError("write it with its scheme and host, like https://agent.example/chat")
    return text


def _header(text: str) -> str:
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("a header holds one line of ASCII text")
    return text.strip()


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


Url = Annotated[Word, AfterValidator(_url)]
Header = Annotated[Text, AfterValidator(_header)]
CommandLine = Annotated[list[Text], Field(min_length=1), BeforeValidator(_words)]


class Permissions(Form):
    allow_tools: Many[Word] = Field(default_factory=list)
    """Globs for the names of the tools that an ACP agent may use when it asks."""


class AgentForm(Form):
    name: Word = ""
    """Picks this agent among several, as `agents.yaml#name`."""
    description: Text = ""
    """For readers."""
    protocol: Annotated[Word, Lowered]
    """How aes reaches the agent."""
    connection: dict[str, Any]
    """The protocol's own keys."""
    env: dict[str, Text] = Field(default_factory=dict)
    """Variables for a `command` or `acp` process."""
    timeout: Positive | None = None
    """Seconds, for cases that set none."""
    replay: Annotated[Literal["calls", "answers"], Lowered] = "calls"
    """`answers` records only the answers, as `http` and `a2a` always do."""
    permissions: Permissions | None = None
    """For `acp`: `allow_tools` lists globs of the tools that the agent may use when it asks."""
    metadata: Json = None
    """Any data of your own."""


class Connection(Form):
    """One protocol's `connection`."""

    takes: ClassVar[tuple[str, ...]] = ()
    """Which of `env` and `permissions` mean something to it."""
    sdk: ClassVar[tuple[str, str] | None] = None
    """The module that it needs, and the extra that installs it."""
    may_hide_calls: ClassVar[bool] = False
    """Only running it shows whether its model calls can be seen."""

    @property
    def remote(self) -> bool:
        return False

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        """It may import the user's code, but no SDK: replay may never open the agent."""
        raise NotImplementedError

    def import_sdk(self) -> None:
        if self.sdk:
            module, extra = self.sdk
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise AesError(
                    f'this agent needs the "{extra}" extra ({error}). '
                    f"Install aes with it: pip install 'PATH_TO_AES[{extra}]'"
                ) from None
