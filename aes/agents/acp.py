"""An agent that speaks the Agent Client Protocol. The SDK is imported only when the agent is started."""

import asyncio
import fnmatch
import os
import tempfile
from asyncio.subprocess import PIPE
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, Annotated, Any, Literal, Self, cast

from msgspec import Struct
from pydantic import Field, model_validator

from aes.agents.base import History, Open, Respond, TrialContext
from aes.agents.command import proxy_variables
from aes.agents.file import AgentForm, CommandLine, Connection
from aes.capture.current import use_tape
from aes.core.errors import AesError
from aes.core.fields import Lowered, Word
from aes.core.processes import end_group, start
from aes.core.text import JsonObject, Variables, as_text, clip
from aes.core.transcript import Response
from aes.settings import Settings

_LOG_BYTES_SHOWN = 2000


class _Pipes(Struct, frozen=True):
    """The streams to and from an agent."""

    reader: Any
    writer: Any
    has_exited: Callable[[], bool] = lambda: False
    describe_end: Callable[[], str] = lambda: "it closed the connection."


class AcpConnection(Connection):
    """An agent that speaks the Agent Client Protocol. Starting it needs the `acp` extra.

        command: [python, -m, my_agent]     # or transport: tcp, with host and port

    Each trial has its own process, whose start counts in the latency. A tool call goes by its `name`, or else its
    first title. A check may also name its `kind`. aes refuses a permission unless the name matches `allow_tools`.
    This is no sandbox: an agent that does not ask is not stopped.

    Replay starts the agent only if aes saw it call a model. Otherwise, and over `tcp`, it is answers only. If the
    agent also calls a model out of aes's view, give it `replay: answers`, or replay makes those calls again.
    """

    takes = ("env", "permissions")
    sdk = "acp"
    may_hide_calls = True

    transport: Annotated[Literal["stdio", "tcp"], Lowered] = "stdio"
    command: CommandLine | None = None
    host: Word = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | Annotated[str, Field(pattern=r"^\$\{\w+\}$")] | None = None

    @model_validator(mode="after")
    def _has_address(self) -> Self:
        needed = "port" if self.is_remote else "command"
        if not getattr(self, needed):
            raise ValueError(f'the transport {self.transport} needs "{needed}". Add it')
        return self

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.transport == "tcp"

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        return partial(self._open, form)

    @asynccontextmanager
    async def _open(self, form: AgentForm, trial: TrialContext) -> AsyncIterator[Respond]:
        import acp
        from acp.schema import TextContentBlock

        client = _Client(form.permissions.allow_tools if form.permissions else [])

        async def answer(message: Any, history: History) -> Response:
            prompt: list[Any] = [TextContentBlock(type="text", text=trial.as_text(message))]
            done = await _reply_to(pipes, peer.prompt(session_id=session.session_id, prompt=prompt))
            if done.stop_reason == "cancelled":
                raise AesError("it cancelled its turn.")
            return client.finish_turn(done, trial)

        async with self._connect() if self.is_remote else self._spawn(trial, form.env) as pipes:
            peer = acp.connect_to_agent(cast(Any, client), pipes.writer, pipes.reader)
            try:
                await _reply_to(pipes, peer.initialize(protocol_version=acp.PROTOCOL_VERSION))
                folder = trial.workspace.path if trial.workspace else trial.settings.root
                session = await _reply_to(pipes, peer.new_session(cwd=str(folder), mcp_servers=[]))
                yield answer
            finally:
                # Closing waits for what is unsent, which a dead or deaf agent never takes.
                if not pipes.writer.is_closing():
                    pipes.writer.transport.abort()
                await asyncio.gather(peer.close(), return_exceptions=True)

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[_Pipes]:
        try:
            with use_tape(None):
                streams = await asyncio.open_connection(self.host, self.port)
        except OSError as error:
            raise AesError(
                f"the connection to {self.host}:{self.port} failed ({error}). Check that it is running."
            ) from None
        yield _Pipes(*streams)

    @asynccontextmanager
    async def _spawn(self, trial: TrialContext, own_env: Variables) -> AsyncIterator[_Pipes]:
        command = self.command or []
        # The log is a file, as a pipe that nobody reads would stop the agent once it is full.
        with proxy_variables(trial, own_env) as env, tempfile.TemporaryFile() as log:
            line = trial.workspace.contain(command, env) if trial.workspace else command
            process = await start(line, trial.settings.root, env, stdin=PIPE, stdout=PIPE, stderr=log)
            try:
                yield _Pipes(
                    process.stdout,
                    process.stdin,
                    has_exited=lambda: process.returncode is not None,
                    describe_end=lambda: _describe_exit(process.returncode, log),
                )
            finally:
                end_group(process.pid)
                await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=1)


async def _reply_to(pipes: _Pipes, request: Awaitable[Any]) -> Any:
    """Await a request's reply, or raise `AesError`.

    The process is watched too, since a child of it may hold the pipe open after it has died.
    """
    from acp import RequestError

    reply = asyncio.ensure_future(request)
    try:
        while not reply.done():
            had_exited = pipes.has_exited()
            await asyncio.wait([reply], timeout=0.2)
            if had_exited and not reply.done():
                raise ConnectionError
        return reply.result()
    except ConnectionError:
        await asyncio.sleep(0.2)  # Its exit status comes a moment after its pipe closes.
        raise AesError(pipes.describe_end()) from None
    except RequestError as error:
        details = f": {as_text(error.data)}" if error.data else ""
        raise AesError(clip(f"it answered with the error {error.code}, {error}{details}", 500)) from None
    except ValueError as error:
        raise AesError(f"its reply is not valid ACP: {clip(str(error), 500)}") from None
    finally:
        reply.cancel()


def _describe_exit(code: int | None, log: IO[bytes]) -> str:
    start = log.seek(max(os.fstat(log.fileno()).st_size - _LOG_BYTES_SHOWN, 0))
    tail = log.read(_LOG_BYTES_SHOWN).decode(errors="replace")
    if start:  # Half a line may hold half a secret, which would escape redaction.
        tail = tail.partition("\n")[2]
    how = "closed its output" if code is None else f"exited with status {code}"
    return f"it {how} before it answered.\n{tail}".strip()


class _Client:
    """aes's side of the protocol. It offers the agent no files and no terminal."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: dict[str, JsonObject] = {}

    async def session_update(self, session_id: str, update: Any, **more: Any) -> None:
        if update.session_update in ("agent_message_chunk", "agent_thought_chunk"):
            self._texts[update.session_update].append(getattr(update.content, "text", ""))
        elif update.session_update in ("tool_call", "tool_call_update"):
            self._update_call(update)

    async def request_permission(self, session_id: str, tool_call: Any, options: list[Any], **more: Any) -> Any:
        from acp.schema import RequestPermissionResponse

        call = self._update_call(tool_call)
        allowed = any(fnmatch.fnmatchcase(call["name"], glob) for glob in self._allowed)
        kinds = ("allow_once", "allow_always") if allowed else ("reject_once", "reject_always")
        chosen = next((option for kind in kinds for option in options if option.kind == kind), None)
        if not allowed:
            call["result"] = "permission refused"
        outcome = {"outcome": "selected", "optionId": chosen.option_id} if chosen else {"outcome": "cancelled"}
        return RequestPermissionResponse.model_validate({"outcome": outcome})

    def finish_turn(self, done: Any, trial: TrialContext) -> Response:
        text = "".join(self._texts.pop("agent_message_chunk", ()))
        if thought := "".join(self._texts.pop("agent_thought_chunk", ())):
            trial.notes.add_reasoning(thought)
        calls = list(self._calls.values())
        self._calls = {}
        used = getattr(done, "usage", None)
        usage = used and {"input_tokens": used.input_tokens, "output_tokens": used.output_tokens}
        metadata = {} if done.stop_reason == "end_turn" else {"stop_reason": done.stop_reason}
        return Response(text, calls, usage, metadata=metadata)

    def _update_call(self, update: Any) -> JsonObject:
        """Apply an update, which carries only what changed. The first title is a name, and later ones progress."""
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
