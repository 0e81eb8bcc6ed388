"""An agent that speaks A2A. The SDK is imported only for a live run."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from aes.agents.base import History, Open, Respond, TrialContext
from aes.agents.file import AgentForm, Connection, Header, Url
from aes.agents.http import connection_error, host, new_client, status_error
from aes.capture.current import use_tape
from aes.capture.http import httpx, port_of
from aes.core.errors import AesError
from aes.core.fields import Form, Lowered
from aes.core.text import JsonObject, as_text, clip
from aes.core.transcript import UNREPORTED_TOOLS, Response
from aes.settings import Settings

_POLL_SECONDS = 0.25


class Auth(Form):
    type: Annotated[Literal["api_key", "bearer"], Lowered] = "api_key"
    header: Header = "Authorization"
    value: Header

    def as_headers(self) -> dict[str, str]:
        is_bare = self.type == "bearer" and not self.value.lower().startswith("bearer ")
        return {self.header: f"Bearer {self.value}" if is_bare else self.value}


class A2aConnection(Connection):
    """An A2A agent. Only its answers are recorded. Live runs need the `a2a` extra.

        url: https://agent.example    # where its agent card is served from
        auth: {type: bearer, value: "${AGENT_TOKEN}"}   # or type: api_key, with header and value

    A conversation is one context, and a task that asks for input goes on in the next turn. An input that is data is
    sent as a data part. The answer is the task's artifacts, or else its last message. A failed, rejected or
    cancelled task is an error. `auth` and `headers` go only to the host of `url`, whatever the card says.
    """

    sdk = "a2a.client"
    is_remote = True

    url: Url
    streaming: bool = False
    auth: Auth | None = None
    headers: dict[Header, Header] = Field(default_factory=dict)

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        return self._open

    @asynccontextmanager
    async def _open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        from a2a.client import ClientConfig, create_client
        from a2a.utils.errors import A2AError

        async def answer(message: Any, history: History) -> Response:
            try:
                with use_tape(None):
                    conversation.client = conversation.client or await create_client(self.url, config)
                    output = await conversation.send(trial.case.prefer_text(message))
            except (A2AError, ValueError) as error:
                if isinstance(error.__cause__, httpx().RequestError):
                    raise connection_error(self.url, error.__cause__) from None
                raise AesError(f"{host(self.url)}: {clip(str(error), 500)}") from None
            return Response(output, metadata=dict(UNREPORTED_TOOLS))

        conversation = _Conversation()
        async with new_client(self.headers | (self.auth.as_headers() if self.auth else {})) as http:
            http.event_hooks = {"request": [self._check_address], "response": [_check_status]}
            bindings = ["JSONRPC", "HTTP+JSON"]
            config = ClientConfig(streaming=self.streaming, httpx_client=http, supported_protocol_bindings=bindings)
            yield answer

    async def _check_address(self, request: Any) -> None:
        """Refuse to send credentials anywhere but to `url`, whatever address the agent's card gives."""
        if (self.headers or self.auth) and _origin(str(request.url)) != _origin(self.url):
            there = f"{request.url.scheme}://{host(str(request.url))}"
            raise AesError(f"its card points to {there}, and credentials go only to `url`. Make the two agree.")


def _origin(url: str) -> tuple[Any, ...]:
    parts = urlsplit(url)
    name = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return parts.scheme, name, port_of(parts)


async def _check_status(response: Any) -> None:
    if not response.is_success:
        await response.aread()
        raise status_error(str(response.url), response, response.text)


@dataclass
class _Conversation:
    """One A2A context. A task that asks for input goes on in the next turn; any other is followed by a new one."""

    client: Any = None
    context_id: str = ""
    """The server chooses it as it answers the first message."""
    task_id: str = ""
    artifacts: dict[str, list[Any]] = field(default_factory=dict)

    async def send(self, message: Any) -> Any:
        from a2a.helpers import new_data_message, new_text_message
        from a2a.types import GetTaskRequest, Role, SendMessageRequest, TaskState

        keys: JsonObject = {
            "role": Role.ROLE_USER,
            "context_id": self.context_id or None,
            "task_id": self.task_id or None,
        }
        sent = (
            new_data_message(message, **keys)
            if isinstance(message, dict | list)
            else new_text_message(as_text(message), **keys)
        )
        earlier = dict(self.artifacts)
        status = None
        async for event in self.client.send_message(SendMessageRequest(message=sent)):
            if event.HasField("message"):
                self.context_id = event.message.context_id or self.context_id
                return _output([_values(event.message.parts)])
            if event.HasField("task"):
                status = self._take_task(event.task)
            elif event.HasField("status_update"):
                update = event.status_update
                status, self.task_id = update.status, update.task_id
                self.context_id = update.context_id or self.context_id
            elif event.HasField("artifact_update"):
                artifact = event.artifact_update.artifact
                before = self.artifacts.get(artifact.artifact_id, []) if event.artifact_update.append else []
                self.artifacts[artifact.artifact_id] = before + _values(artifact.parts)
        if status is None:
            raise AesError("it ended its stream without an answer.")
        while (state := TaskState.Name(status.state).removeprefix("TASK_STATE_")) in ("SUBMITTED", "WORKING"):
            await asyncio.sleep(_POLL_SECONDS)
            status = self._take_task(await self.client.get_task(GetTaskRequest(id=self.task_id)))
        said = _values(status.message.parts)
        made = [values for name, values in self.artifacts.items() if earlier.get(name) != values]
        if state == "INPUT_REQUIRED":
            return _output([*made, said])
        if state != "COMPLETED":
            why = clip(as_text(_output([said])), 500)
            raise AesError(f"its task ended as {state.lower().replace('_', ' ')}{f': {why}' if why else '.'}")
        self.task_id = ""
        self.artifacts = {}
        return _output(made or [said])

    def _take_task(self, task: Any) -> Any:
        """Keep the task's ids and artifacts, and return its status."""
        self.task_id = task.id
        self.context_id = task.context_id or self.context_id
        self.artifacts |= {artifact.artifact_id: _values(artifact.parts) for artifact in task.artifacts}
        return task.status


def _values(parts: Any) -> list[Any]:
    return [part.text if part.HasField("text") else _data(part) for part in parts]


def _data(part: Any) -> Any:
    """Return a part as JSON data with sorted keys. Protobuf makes a float of every number, so that is undone."""
    from google.protobuf.json_format import MessageToDict

    text = json.dumps(MessageToDict(part.data if part.HasField("data") else part), sort_keys=True)
    return json.loads(text, parse_float=_number)


def _number(digits: str) -> float:
    return int(float(digits)) if float(digits).is_integer() else float(digits)


def _output(groups: list[list[Any]]) -> Any:
    """Return a lone part as it is, and several as text. A stream cuts anywhere, so an artifact's parts run on."""
    values = [value for group in groups for value in group]
    if len(values) == 1:
        return values[0]
    return "\n".join("".join(map(as_text, group)) for group in groups if group)
