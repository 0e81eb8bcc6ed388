"""Agent files: YAML that says how to reach an agent.

`AgentForm` has the keys that every file has. Each protocol is a `Connection`, listed in `PROTOCOLS`.
"""

import importlib
import inspect
import json
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, Field

from aes.agents.base import Agent, Conversation, History, Open, Respond, TrialContext
from aes.agents.python import PythonAgent
from aes.core.errors import AesError, InvalidInput, suggestion
from aes.core.exchange import Channel, Exchange, Reply, Request, agent_requests
from aes.core.fields import Data, Form, Json, Lowered, Mistake, Positive, Text, Word, Words, if_text, validated
from aes.core.imports import load_object, own, signature
from aes.core.source_file import SourceFile
from aes.core.text import JsonObject, digest, dumps, map_strings, walk
from aes.core.transcript import Response
from aes.providers.environment import PLACEHOLDER_KEY
from aes.redaction.secrets import LIKELY_QUERY_KEY, SURE_FIELD, is_secret_name
from aes.replay import answer_reply, answer_request
from aes.settings import Settings, expand, unset_variables

PROTOCOLS = {
    "model": "aes.agents.model:ModelConnection",
    "command": "aes.agents.file:CommandConnection",
    "http": "aes.agents.http:HttpConnection",
    "custom": "aes.agents.file:CustomConnection",
    "a2a": "aes.agents.a2a:A2aConnection",
    "acp": "aes.agents.acp:AcpConnection",
}
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def _url(text: str) -> str:
    parts = urlsplit(text)
    if not unset_variables(text) and not (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise ValueError("write it with its scheme and host, like https://agent.example/chat")
    return text


def _header(text: str) -> str:
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("a header holds one line of ASCII text")
    return text.strip()


Url = Annotated[Word, AfterValidator(_url)]
Header = Annotated[Text, AfterValidator(_header)]
CommandLine = Annotated[list[Text], Field(min_length=1), if_text(shlex.split)]


class Permissions(Form):
    allow_tools: Words
    """Globs for the names of the tools that an ACP agent may use when it asks."""


class AgentForm(Form):
    name: Word = ""
    """Picks this agent among several, as `agents.yaml#name`."""
    description: Text = ""
    """For readers."""
    protocol: Annotated[Word, Lowered]
    """How aes reaches the agent."""
    connection: JsonObject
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
    sdk: ClassVar[str] = ""
    """The module that it needs. The extra that installs it has the name of its package."""
    is_remote: ClassVar[bool] = False
    """Whether the agent runs elsewhere, so that only its answers can be recorded."""
    may_hide_calls: ClassVar[bool] = False
    """Whether only running it shows if its model calls can be seen."""

    @abstractmethod
    def opener(self, form: AgentForm, settings: Settings) -> Open:
        """Return what opens a conversation. Raises `AesError` for a mistake that the keys' types do not show.

        It may import the user's code, but no SDK, since replay may never open the agent.
        """


class CommandConnection(Connection):
    """A command agent, such as `command: [node, agent.js]`."""

    takes = ("env",)
    command: CommandLine

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        from aes.agents.command import CommandAgent

        return CommandAgent(self.command, form.env).open


class CustomConnection(Connection):
    """A Python agent that is a class, such as `{module: shop, class: Adapter, config: {region: eu}}`.

    The keys of `config` are its keyword arguments, or it gets them whole if it names `config`.
    """

    module: Word
    name: Word = Field(alias="class")
    config: Data

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        adapter = load_object(f"{self.module}:{self.name}", settings.root)
        if not inspect.isclass(adapter):
            raise AesError(f'{self.name} is not a class. Name a function as agent = "{self.module}:{self.name}".')
        whole = "config" in signature(adapter).parameters
        return PythonAgent(adapter, settings.fixture_names, {"config": self.config} if whole else self.config).open


class FileAgent(Agent):
    """The agent in `file.yaml`, or the one that `file.yaml#name` picks among several. Raises `InvalidInput`.

    It adds to a protocol what every file has: variables, secrets and a timeout.
    """

    def __init__(self, reference: str, settings: Settings) -> None:
        document, number = _choose(reference, settings)
        written = document.values[number]
        expanded = map_strings(written, lambda text: expand(text) if "${" in text else text)
        self._file = document.file
        self._secrets = list(_secrets(written))
        self._unset = unset_variables(dumps([expanded.get("connection"), expanded.get("env")]))
        found: list[Mistake] = []
        form = validated(AgentForm, _for_replay(expanded), found)
        connection = _connection_of(form, found) if form else None
        if found or not (form and connection):
            raise InvalidInput(document.diagnostic(at, _unexpanded(message, written), number) for at, message in found)
        self._connection = connection
        self.timeout = form.timeout
        self.answers_only = connection.is_remote or form.replay == "answers"
        # The recording keeps the model's name.
        self._unset_in_replay = unset_variables(dumps({**form.connection, "model": None}))
        try:
            self._opener = None if self._unset_in_replay else connection.opener(form, settings)
        except AesError as error:
            raise InvalidInput([document.diagnostic(("connection",), str(error), number)]) from None

    def prepare_live(self) -> None:
        self._require(self._unset)

    def open(self, trial: TrialContext) -> Conversation:
        if self._connection.may_hide_calls and not self.answers_only:
            return _answers_if_unseen(trial, self._open)
        return self._open(trial)

    def _open(self, trial: TrialContext) -> Conversation:
        self._require(self._unset_in_replay if trial.tape.replays(Channel.AGENT) else self._unset)
        trial.tape.rules.secrets.add(*self._secrets)
        assert self._opener
        return self._opener(trial)

    def _require(self, unset: list[str]) -> None:
        """Raise `AesError` if any of the variables is listed, or the protocol's SDK is not installed."""
        if unset:
            names = ", ".join(dict.fromkeys(unset))
            message = f"the agent needs the variable {names}. Set it, or write ${{{unset[0]}:-default}}."
            raise InvalidInput.at(self._file, message)
        try:
            if self._connection.sdk:
                importlib.import_module(self._connection.sdk)
        except ImportError as error:
            extra = self._connection.sdk.partition(".")[0]
            raise AesError(
                f'this agent needs the "{extra}" extra ({error}). '
                f"Install aes with it: pip install 'PATH_TO_AES[{extra}]'"
            ) from None


def definition_of(reference: str, settings: Settings) -> str:
    """Return a digest of what an agent file says that could change an answer. Variables count by name, not by value."""
    document, number = _choose(reference, settings)
    relevant = {key: document.values[number].get(key) for key in ("protocol", "connection", "env", "permissions")}
    return digest(json.dumps(_without_credentials(relevant), sort_keys=True))


def _choose(reference: str, settings: Settings) -> tuple[SourceFile, int]:
    """Read an agent file, and return it with the number of the YAML document that the reference picks."""
    path, _, name = reference.partition("#")
    document = SourceFile(settings.root / path)
    if document.diagnostics:
        raise InvalidInput(document.diagnostics)
    names = [str(value.get("name", "")) if isinstance(value, dict) else "" for value in document.values]
    chosen = [number for number, other in enumerate(names) if not name or other == name]
    if len(chosen) == 1 and isinstance(document.values[chosen[0]], dict):
        return document, chosen[0]
    if not names or len(chosen) == 1:
        message = "this is not an agent file. Give it `protocol` and `connection`."
    elif not name:
        message = f"the file holds {len(names)} agents. Name one as {path}#NAME. {suggestion('', filter(None, names))}"
    elif chosen:
        message = f'{len(chosen)} agents are called "{name}". Rename one.'
    else:
        message = f'no agent is called "{name}". {suggestion(name, filter(None, names))}'
    raise InvalidInput.at(document.file, message.strip())


def _connection_of(form: AgentForm, found: list[Mistake]) -> Connection | None:
    """Check the file's `connection` as its protocol says, and add the mistakes to `found`."""
    if form.protocol not in PROTOCOLS:
        found.append((("protocol",), f'unknown protocol "{form.protocol}". {suggestion(form.protocol, PROTOCOLS)}'))
        return None
    kind: type[Connection] = own(PROTOCOLS[form.protocol])
    unused = [key for key in ("env", "permissions") if getattr(form, key) and key not in kind.takes]
    found += [((key,), f'"{key}" does nothing for the protocol {form.protocol}. Remove it.') for key in unused]
    return validated(kind, form.connection, found, ("connection",))


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items() if not _holds_secret(key)}
    return value


def _for_replay(value: Any, key: str = "") -> Any:
    """Give unset credentials a placeholder, and drop other unset entries of `env`. A live run refuses to start."""
    if isinstance(value, dict):
        filled = {name: _for_replay(item, name) for name, item in value.items()}
        return {name: item for name, item in filled.items() if key != "env" or not unset_variables(str(item))}
    if isinstance(value, list):
        return [_for_replay(item, key) for item in value]
    for name in unset_variables(value) if isinstance(value, str) else ():
        if is_secret_name(name) or _holds_secret(key):
            value = value.replace(f"${{{name}}}", PLACEHOLDER_KEY)
    return value


def _holds_secret(key: str) -> bool:
    return is_secret_name(key) or bool(SURE_FIELD.fullmatch(key))


def _secrets(written: JsonObject) -> Iterator[str]:
    """Yield the values under a key that names a credential, variables in headers, and credentials inside a URL."""
    for place, value in walk(written):
        if not isinstance(value, str):
            continue
        keys = [part for part in place if isinstance(part, str)]
        text = expand(value).strip()
        sure = _holds_secret(keys[-1]) or keys[-2:] == ["auth", "value"]
        if sure or "headers" in keys:
            yield from (os.getenv(name, "").strip() for name in unset_variables(value))
        if sure:
            yield text.rpartition(" ")[2] if "connection" in keys and text.count(" ") == 1 else text
        yield from _URL_PASSWORD.findall(text)
        if text.startswith(("http://", "https://")):
            yield from (item for key, item in parse_qsl(text.partition("?")[2]) if LIKELY_QUERY_KEY.search(key))


def _unexpanded(message: str, written: Any) -> str:
    """Put each variable's name in place of its value, where a message quotes that."""
    for name in unset_variables(dumps(written)):
        if len(value := os.getenv(name, "")) >= 8:
            message = message.replace(value, f"${{{name}}}")
    return message


@asynccontextmanager
async def _answers_if_unseen(trial: TrialContext, start: Open) -> AsyncIterator[Respond]:
    """Record only the answers of an agent that made no model call which aes saw, so that replay never starts it.

    It may have reached a model by another way, and would do so again.
    """
    tape = trial.tape
    answers: list[tuple[Request, Response]] = []

    async def replay_answer(message: Any, history: History) -> Response:
        exchange, _ = tape.play(Channel.AGENT, answer_request(message, history, trial.case.context))
        return Response(**exchange.reply.json)

    async def keep_answer(message: Any, history: History) -> Response:
        request = answer_request(message, history, trial.case.context)
        response = await respond(message, history)
        answers.append((request, response))
        return response

    if tape.replays(Channel.AGENT) and not _calls_a_model(tape.recorded.exchanges):
        tape.answers_only = True
        yield replay_answer
        return
    async with start(trial) as respond:
        yield keep_answer
    if not tape.replays(Channel.AGENT) and not _calls_a_model(tape.exchanges):
        tape.answers_only = True
        for exchange in [each for each in tape.exchanges if each.channel is Channel.AGENT]:
            tape.withdraw(exchange)
        for turn, (request, response) in enumerate(answers, 1):
            tape.turn = turn
            exchange, _ = tape.play(Channel.AGENT, request)
            exchange.reply = Reply(json=answer_reply(response))


def _calls_a_model(exchanges: Sequence[Exchange]) -> bool:
    return any(request.api for request in agent_requests(exchanges))
