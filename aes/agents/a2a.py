"""An agent that speaks A2A. The SDK is imported only for a live run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from aes.agents import remote
from aes.agents.base import Agent, History, Respond, TrialContext
from aes.agents.connection import AgentForm, Connection, Header, Url
from aes.capture.current import use_tape
from aes.capture.http import httpx
from aes.core.errors import AesError
from aes.core.fields import Form, Lowered
from aes.core.text import as_text, clip
from aes.core.transcript import UNREPORTED_TOOLS, Response
from aes.settings import Settings

_POLL_SECONDS = 0.25


class Auth(Form):
    type: Annotated[Literal["api_key", "bearer"], Lowered] = "api_key"
    header: Header = "Authorization"
    value: Header


class A2aConnection(Connection):
    """An A2A agent. Only its answers are recorded. Live runs need the `a2a` extra.

        url: https://agent.example    # where its agent card is served from
        auth: {type: bearer, value: "${AGENT_TOKEN}"}   # or type: api_key, with header and value

    A conversation is one context, and a task that asks for input goes on in the next turn. An input that is data is
    sent as a data part. The answer is the task's artifacts, or else its last message. A failed, rejected or
    cancelled task is an error. `auth` and `headers` go only to the host of `url`, whatever the card says.
    """

    sdk = ("a2a.client", "a2a")
    url: Url
    streaming: bool = False
    auth: Auth | None = None
    headers: dict[Header, Header] = Field(default_factory=dict)

    @property
    def remote(self) -> bool:
        return True

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        return A2aAgent(self)


class A2aAgent(Agent):
    def __init__(self, connection: A2aConnection) -> None:
        self._connection = connection
        self._headers = dict(connection.headers)
        if auth := connection.auth:
            bare = auth.type == "bearer" and not auth.value.lower().startswith("bearer ")
            self._headers[auth.header] = f"Bearer {auth.value}" if bare else auth.value

    @asynccontextmanager
    async def open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        from a2a.client import ClientConfig, create_client
        from a2a.utils.errors import A2AError

        url = self._connection.url
        conversation = _A2aConversation()

        async def answer(message: Any, history: History) -> Response:
            try:
                with use_tape(None):
                    conversation.client = conversation.client or await create_client(url, config)
                    return Response(await conversation.send(trial.own_text(message)), metadata=dict(UNREPORTED_TOOLS))
            except (A2AError, ValueError) as error:
                if isinstance(error.__cause__, httpx().RequestError):
                    raise remote.unreachable(url, error.__cause__) from None
                raise AesError(f"{remote.host(url)}: {clip(str(error), 500)}") from None

        async with remote.new_client(self._headers) as http:
            http.event_hooks = {"request": [self._check_address], "response": [_check_status]}
            config = ClientConfig(
                streaming=self._connection.streaming,
                httpx_client=http,
                supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            )
            yield answer

    async def _check_address(self, request: Any) -> None:
        """The agent's card says where messages go, but only the file says where credentials may."""
        if self._headers and _origin(str(request.url)) != _origin(self._connection.url):
            there = f"{request.url.scheme}://{remote.host(str(request.url))}"
            raise AesError(f"its card points to {there}, and credentials go only to `url`. Make the two agree.")


def _origin(url: str) -> tuple[Any, ...]:
    parts = urlsplit(url)
    name = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return parts.scheme, name, parts.port or (443 if parts.scheme == "https" else 80)


async def _check_status(response: Any) -> None:
    if not response.is_success:
        await response.aread()
        raise remote.refusal(str(response.url), response, response.text)


class _A2aConversation:
    """One conversation. A task that asks for input goes on in the next turn; any other is followed by a new one."""

    def __init__(self) -> None:
        self.client: Any = None
        self._id = ""
        """The context id, which the server chooses as it answers the first message."""
        self._task = ""
        self._artifacts: dict[str, list[Any]] = {}
        self._status: Any = None

    async def send(self, message: Any) -> Any:
        from a2a.helpers import new_data_message, new_text_message
        from a2a.types import GetTaskRequest, Role, SendMessageRequest, TaskState

        ids: dict[str, Any] = {"context_id": self._id or None, "task_id": self._task or None, "role": Role.ROLE_USER}
        data = isinstance(message, dict | list)
        sent = new_data_message(message, **ids) if data else new_text_message(as_text(message), **ids)
        earlier = dict(self._artifacts)
        self._status = None
        async for event in self.client.send_message(SendMessageRequest(message=sent)):
            if event.HasField("message"):
                self._id = event.message.context_id or self._id
                return _output([_values(event.message.parts)])
            self._take(event)
        if self._status is None:
            raise AesError("it ended its stream without an answer.")
        while (state := TaskState.Name(self._status.state).removeprefix("TASK_STATE_")) in ("SUBMITTED", "WORKING"):
            await asyncio.sleep(_POLL_SECONDS)
            self._take_task(await self.client.get_task(GetTaskRequest(id=self._task)))
        said = _values(self._status.message.parts)
        made = [values for name, values in self._artifacts.items() if earlier.get(name) != values]
        if state == "INPUT_REQUIRED":
            return _output([*made, said])
        if state != "COMPLETED":
            why = clip(as_text(_output([said])), 500)
            raise AesError(f"its task ended as {state.lower().replace('_', ' ')}{f': {why}' if why else '.'}")
        self._task = ""
        self._artifacts = {}
        return _output(made or [said])

    def _take(self, event: Any) -> None:
        if event.HasField("task"):
            self._take_task(event.task)
        elif event.HasField("status_update"):
            update = event.status_update
            self._note_status(update.status, update.task_id, update.context_id)
        elif event.HasField("artifact_update"):
            artifact = event.artifact_update.artifact
            before = self._artifacts.get(artifact.artifact_id, []) if event.artifact_update.append else []
            self._artifacts[artifact.artifact_id] = before + _values(artifact.parts)

    def _note_status(self, status: Any, task_id: str, context_id: str) -> None:
        self._status = status
        self._task = task_id
        self._id = context_id or self._id

    def _take_task(self, task: Any) -> None:
        self._note_status(task.status, task.id, task.context_id)
        self._artifacts |= {artifact.artifact_id: _values(artifact.parts) for artifact in task.artifacts}


def _values(parts: Any) -> list[Any]:
    return [_value(part) for part in parts]


def _value(part: Any) -> Any:
    from google.protobuf.json_format import MessageToDict

    if part.HasField("text"):
        return part.text
    return _with_integers(MessageToDict(part.data if part.HasField("data") else part))


def _with_integers(value: Any) -> Any:
    """Protobuf makes a float of every number."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _output(groups: list[list[Any]]) -> Any:
    """A lone data part as data. Otherwise text: the parts of an artifact run on, as a stream cuts them anywhere."""
    values = [value for group in groups for value in group]
    if len(values) == 1:
        return values[0]
    return "\n".join("".join(map(as_text, group)) for group in groups if group)
