"""Agent files: YAML that says how to reach an agent."""

import json
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl

from pydantic import ValidationError

from aes.agents.base import Agent, Respond, TrialContext
from aes.agents.connection import AgentForm, CommandLine, Connection
from aes.agents.unseen import answers_if_unseen
from aes.core.errors import AesError, Diagnostic, InvalidInput, suggestion
from aes.core.exchange import Channel
from aes.core.fields import Mistake, mistakes
from aes.core.imports import own
from aes.core.source_file import Document
from aes.core.text import digest, dumps, map_strings
from aes.redaction.secrets import LIKELY_QUERY_KEY, PLACEHOLDER_KEY, SURE_FIELD, is_secret_name
from aes.settings import Settings, expand, unset_variables

PROTOCOLS = {
    "model": "aes.agents.model:ModelConnection",
    "command": "aes.agents.file:CommandConnection",
    "http": "aes.agents.http:HttpConnection",
    "custom": "aes.agents.custom:CustomConnection",
    "a2a": "aes.agents.a2a:A2aConnection",
    "acp": "aes.agents.acp:AcpConnection",
}
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


class CommandConnection(Connection):
    """A command agent, such as `command: [node, agent.js]`."""

    takes = ("env",)
    command: CommandLine

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        from aes.agents.command import CommandAgent

        return CommandAgent(self.command, settings, form.env)


def load_agent_file(reference: str, settings: Settings) -> Agent:
    """The agent in `file.yaml`, or the one that `file.yaml#name` picks among several."""
    path, _, name = reference.partition("#")
    document = Document(settings.root / path)
    if document.problems:
        raise InvalidInput(document.problems)
    return FileAgent(document, _choose(document, path, name), settings)


def definition_of(reference: str, settings: Settings) -> str:
    """A digest of what an agent file says that could change an answer. Variables count by name, not by value."""
    path, _, name = reference.partition("#")
    document = Document(settings.root / path)
    written = document.values[_choose(document, path, name)]
    telling = {key: written.get(key) for key in ("protocol", "connection", "env", "permissions")}
    return digest(json.dumps(_without_credentials(telling), sort_keys=True))


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items() if not _holds_secret(key)}
    return value


class FileAgent(Agent):
    """Adds to a protocol's agent what every file has: variables, secrets and a timeout."""

    def __init__(self, document: Document, number: int, settings: Settings) -> None:
        written = document.values[number]
        expanded = map_strings(written, lambda text: expand(text) if "${" in text else text)
        self._file = document.file
        self._secrets = list(_secrets(written))
        self._unset = unset_variables(dumps([expanded.get("connection"), expanded.get("env")]))
        found: list[Mistake] = []
        read = _read(_for_replay(expanded), found)
        if not read:
            raise InvalidInput(document.problem(at, _unexpanded(message, written), number) for at, message in found)
        form, self._connection = read
        self.timeout = form.timeout
        self.answers_only = self._connection.remote or form.replay == "answers"
        # A model's name is pinned in the recording.
        self._unset_in_replay = unset_variables(dumps({**form.connection, "model": None}))
        try:
            self._agent = None if self._unset_in_replay else self._connection.agent(form, settings)
        except AesError as error:
            raise InvalidInput([document.problem(("connection",), str(error), number)]) from None

    def prepare_live(self) -> None:
        self._require(self._unset)

    def open(self, trial: TrialContext) -> AbstractAsyncContextManager[Respond]:
        if self._connection.may_hide_calls and not self.answers_only:
            return answers_if_unseen(trial, self._open)
        return self._open(trial)

    @asynccontextmanager
    async def _open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        self._require(self._unset_in_replay if trial.tape.replays(Channel.AGENT) else self._unset)
        for secret in self._secrets:
            trial.tape.rules.secrets.add(secret)
        assert self._agent
        async with self._agent.open(trial) as respond:
            yield respond

    def _require(self, unset: list[str]) -> None:
        if unset:
            names = ", ".join(dict.fromkeys(unset))
            message = f"the agent needs the variable {names}. Set it, or write ${{{unset[0]}:-default}}."
            raise InvalidInput([Diagnostic(message, self._file)])
        self._connection.import_sdk()


def _choose(document: Document, path: str, name: str) -> int:
    names = [str(value.get("name", "")) if isinstance(value, dict) else "" for value in document.values]
    chosen = [number for number, other in enumerate(names) if not name or other == name]
    if len(chosen) == 1 and isinstance(document.values[chosen[0]], dict):
        return chosen[0]
    if not names or len(chosen) == 1:
        message = "this is not an agent file. Give it `protocol` and `connection`."
    elif not name:
        message = f"the file holds {len(names)} agents. Name one as {path}#NAME. {suggestion('', filter(None, names))}"
    elif chosen:
        message = f'{len(chosen)} agents are called "{name}". Rename one.'
    else:
        message = f'no agent is called "{name}". {suggestion(name, filter(None, names))}'
    raise InvalidInput([Diagnostic(message.strip(), document.file)])


def _read(values: dict[str, Any], found: list[Mistake]) -> tuple[AgentForm, Connection] | None:
    try:
        form = AgentForm.model_validate(values)
    except ValidationError as error:
        found += mistakes(error, AgentForm)
        return None
    if form.protocol not in PROTOCOLS:
        found.append((("protocol",), f'unknown protocol "{form.protocol}". {suggestion(form.protocol, PROTOCOLS)}'))
        return None
    kind: type[Connection] = own(PROTOCOLS[form.protocol])
    found += [
        ((key,), f'"{key}" does nothing for the protocol {form.protocol}. Remove it.')
        for key in ("env", "permissions")
        if getattr(form, key) and key not in kind.takes
    ]
    try:
        connection = kind.model_validate(form.connection)
    except ValidationError as error:
        found += mistakes(error, kind, ("connection",))
    return None if found else (form, connection)


def _for_replay(value: Any, key: str = "") -> Any:
    """Credentials that are not set get a placeholder, and other such entries of `env` go. Nothing runs live so."""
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


def _secrets(value: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Values under a key that names a credential, variables in headers, and credentials inside a URL."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, keys)
    elif isinstance(value, str):
        text = expand(value).strip()
        sure = _holds_secret(keys[-1]) or keys[-2:] == ("auth", "value")
        if sure or "headers" in keys:
            yield from (os.environ.get(name, "").strip() for name in unset_variables(value))
        if sure:
            yield text.rpartition(" ")[2] if "connection" in keys and text.count(" ") == 1 else text
        yield from _URL_PASSWORD.findall(text)
        if text.startswith(("http://", "https://")):
            yield from (item for key, item in parse_qsl(text.partition("?")[2]) if LIKELY_QUERY_KEY.search(key))


def _unexpanded(message: str, written: Any) -> str:
    """A message that quotes a variable's value, with the variable in its place."""
    for name in unset_variables(dumps(written)):
        if len(value := os.environ.get(name, "")) >= 8:
            message = message.replace(value, f"${{{name}}}")
    return message
