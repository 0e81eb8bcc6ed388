"""An agent that speaks the Agent Client Protocol. The SDK is imported only when the agent is started."""

import asyncio
import fnmatch
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import IO, Annotated, Any, Literal, Self

from msgspec import Struct
from pydantic import Field, model_validator

from aes.agents.base import Agent, History, Respond, TrialContext
from aes.agents.connection import AgentForm, CommandLine, Connection
from aes.agents.routing import routed
from aes.capture.current import use_tape
from aes.core.errors import AesError
from aes.core.fields import Lowered, Word
from aes.core.processes import end_group, start
from aes.core.text import as_text, clip
from aes.core.transcript import Response
from aes.settings import Settings

_LAST_WORDS_BYTES = 2000


class AcpConnection(Connection):
    """An agent that speaks the Agent Client Protocol. Starting it needs the `acp` extra.

        command: [python, -m, my_agent]     # or transport: tcp, with host and port

    Each trial has its own process, whose start counts in the latency. A tool call goes by its `name`, or else its
    first title. A check may also name its `kind`. aes refuses a permission unless the name matches `allow_tools`.
    This is no sandbox: an agent that does not ask is not stopped.

    Replay starts the agent only if aes saw it call a model. Otherwise, and over `tcp`, it is answers only. If the
    agent also calls a model out of aes's sight, give it `replay: answers`, or replay makes those calls again.
    """

    takes = ("env", "permissions")
    sdk = ("acp", "acp")
    may_hide_calls = True

    transport: Annotated[Literal["stdio", "tcp"], Lowered] = "stdio"
    command: CommandLine | None = None
    host: Word = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | Annotated[str, Field(pattern=r"^\$\{\w+\}$")] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = "port" if self.remote else "command"
        if not getattr(self, needed):
            raise ValueError(f'the transport {self.transport} needs "{needed}". Add it')
        return self

    @property
    def remote(self) -> bool:
        return self.transport == "tcp"

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        return AcpAgent(self, form)


class _Pipes(Struct, frozen=True):
    """The way to an agent. `gone` says whether it has ended, and `why` how."""

    writer: Any
    reader: Any
    gone: Callable[[], bool] = lambda: False
    why: Callable[[], str] = lambda: "it closed the connection."


class AcpAgent(Agent):
    def __init__(self, connection: AcpConnection, form: AgentForm) -> None:
        self._connection = connection
        self._env = form.env
        self._allowed = form.permissions.allow_tools if form.permissions else []

    @asynccontextmanager
    async def open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        import acp
        from acp.schema import TextContentBlock

        client: Any = _AcpClient(self._allowed)

        async def answer(message: Any, history: History) -> Response:
            prompt: list[Any] = [TextContentBlock(type="text", text=trial.as_text(message))]
            done = await _asked(pipes, peer.prompt(session_id=session.session_id, prompt=prompt))
            if done.stop_reason == "cancelled":
                raise AesError("it cancelled its turn.")
            response: Response = client.finish_turn(done, trial)
            return response

        reach = self._dial if self._connection.remote else self._spawn
        async with reach(trial) as pipes:
            peer = acp.connect_to_agent(client, pipes.writer, pipes.reader)
            try:
                await _asked(pipes, peer.initialize(protocol_version=acp.PROTOCOL_VERSION))
                folder = trial.workspace.path if trial.workspace else trial.settings.root
                session = await _asked(pipes, peer.new_session(cwd=str(folder), mcp_servers=[]))
                yield answer
            finally:
                # Closing waits for what is unsent, which a dead or deaf agent never takes.
                if not pipes.writer.is_closing():
                    pipes.writer.transport.abort()
                await asyncio.gather(peer.close(), return_exceptions=True)

    @asynccontextmanager
    async def _dial(self, trial: TrialContext) -> AsyncIterator[_Pipes]:
        host = self._connection.host
        port = self._connection.port
        try:
            with use_tape(None):
                reader, writer = await asyncio.open_connection(host, port)
        except OSError as error:
            raise AesError(f"the connection to {host}:{port} failed ({error}). Check that it is running.") from None
        yield _Pipes(writer, reader)

    @asynccontextmanager
    async def _spawn(self, trial: TrialContext) -> AsyncIterator[_Pipes]:
        command: Sequence[str] = self._connection.command or ()
        with routed(trial, self._env) as env:
            line = trial.workspace.contain(command, env) if trial.workspace else command
            # A file, as a pipe that nobody reads would stop the agent once it is full.
            with tempfile.TemporaryFile() as log:
                pipe = asyncio.subprocess.PIPE
                process = await start(line, trial.settings.root, env, stdin=pipe, stdout=pipe, stderr=log)
                try:
                    yield _Pipes(
                        process.stdin,
                        process.stdout,
                        lambda: process.returncode is not None,
                        lambda: _last_words(process.returncode, log),
                    )
                finally:
                    end_group(process.pid)
                    await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=1)


async def _asked(pipes: _Pipes, request: Awaitable[Any]) -> Any:
    """The process is watched too: a child of it may hold the pipe open after it has died."""
    from acp import RequestError

    reply = asyncio.ensure_future(request)
    try:
        while not reply.done():
            gone = pipes.gone()
            await asyncio.wait([reply], timeout=0.2)
            if gone and not reply.done():
                raise ConnectionError
        return reply.result()
    except ConnectionError:
        await asyncio.sleep(0.2)  # Its exit status comes a moment after its pipe closes.
        raise AesError(pipes.why()) from None
    except RequestError as error:
        details = f": {as_text(error.data)}" if error.data else ""
        raise AesError(clip(f"it answered with the error {error.code}, {error}{details}", 500)) from None
    except ValueError as error:
        raise AesError(f"its reply is not valid ACP: {clip(str(error), 500)}") from None
    finally:
        reply.cancel()


def _last_words(code: int | None, log: IO[bytes]) -> str:
    start = log.seek(max(os.fstat(log.fileno()).st_size - _LAST_WORDS_BYTES, 0))
    tail = log.read(_LAST_WORDS_BYTES).decode(errors="replace")
    if start:  # Half a line may hold half a secret, which would escape redaction.
        tail = tail.partition("\n")[2]
    how = "closed its output" if code is None else f"exited with status {code}"
    return f"it {how} before it answered.\n{tail}".strip()


class _AcpClient:
    """aes's side of the protocol. It offers the agent no files and no terminal."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        self._chunks: dict[str, list[str]] = {"agent_message_chunk": [], "agent_thought_chunk": []}
        self._calls: dict[str, dict[str, Any]] = {}

    async def session_update(self, session_id: str, update: Any, **more: Any) -> None:
        if update.session_update in self._chunks:
            self._chunks[update.session_update].append(getattr(update.content, "text", ""))
        elif update.session_update in ("tool_call", "tool_call_update"):
            self._note(update)

    async def request_permission(self, session_id: str, tool_call: Any, options: list[Any], **more: Any) -> Any:
        from acp.schema import RequestPermissionResponse

        call = self._note(tool_call)
        allowed = any(fnmatch.fnmatchcase(call["name"], glob) for glob in self._allowed)
        kinds = ("allow_once", "allow_always") if allowed else ("reject_once", "reject_always")
        chosen = next((option for kind in kinds for option in options if option.kind == kind), None)
        if not allowed:
            call["result"] = "permission refused"
        outcome = {"outcome": "selected", "optionId": chosen.option_id} if chosen else {"outcome": "cancelled"}
        return RequestPermissionResponse.model_validate({"outcome": outcome})

    def finish_turn(self, done: Any, trial: TrialContext) -> Response:
        text, thought = ("".join(chunks) for chunks in self._chunks.values())
        calls = list(self._calls.values())
        self._calls = {}
        for chunks in self._chunks.values():
            chunks.clear()
        if thought:
            trial.notes.add_reasoning(thought)
        used = getattr(done, "usage", None)
        usage = used and {"input_tokens": used.input_tokens, "output_tokens": used.output_tokens}
        metadata = {} if done.stop_reason == "end_turn" else {"stop_reason": done.stop_reason}
        return Response(text, calls, usage, metadata=metadata)

    def _note(self, update: Any) -> dict[str, Any]:
        """Updates carry only what changed. A title serves as the name, and only the first: later ones are progress."""
        call = self._calls.setdefault(update.tool_call_id, {"name": update.title or update.kind or "tool"})
        call["name"] = getattr(update, "name", None) or call["name"]
        if update.kind:
            call["kind"] = update.kind
        if update.raw_input is not None:
            call["arguments"] = update.raw_input
        texts = [part.content.text for part in update.content or () if hasattr(getattr(part, "content", None), "text")]
        if update.raw_output is not None:
            call["result"] = update.raw_output
        elif update.status in ("completed", "failed") or (texts and update.status is None):
            call["result"] = "\n".join(texts) or call.get("result")
        return call
