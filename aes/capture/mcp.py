"""Records MCP clients at their transports, so that replay starts no server and reaches none.

A session may serve many cases, and numbers its messages as they come. So what a client asks once for a session
(the handshake, the lists) goes on the project-wide tape, the rest goes on the caller's, and no id is kept.
"""

import asyncio
import contextlib
import copy
import functools
import math
import time
from collections.abc import AsyncIterator
from pathlib import Path
from types import ModuleType
from typing import Any, Self, cast

from pydantic import TypeAdapter

from aes.capture.current import Function, TapeContext, current, use_tape
from aes.capture.http import allows_url
from aes.capture.tape import Tape
from aes.core.exchange import Channel, Exchange, Kind, Reply, Request
from aes.core.problem import Problem, ProblemKind
from aes.core.text import JsonObject, digest

_HANDSHAKES = ("initialize", "server/discover")
_VOLATILE_META = ("progressToken", "traceparent", "tracestate", "baggage", "io.modelcontextprotocol/", "fastmcp")
_SOURCES = (".py", ".js", ".mjs", ".cjs", ".ts")


def wrap_transport(transport: Function, module: ModuleType) -> Function:
    # In mcp 1, the streamable HTTP transport also yields a function that tells the session's id.
    extra = (lambda: None,) if hasattr(module, "GetSessionIdCallback") else ()

    @contextlib.asynccontextmanager
    async def connect(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        server = args[0] if args else kwargs.get("url", kwargs.get("server"))
        context = current()
        async with contextlib.AsyncExitStack() as stack:
            if context is None or _is_allowed(context.tape, server):
                with use_tape(None):  # An allowed server's own traffic is no more recorded than its answers.
                    unrecorded = await stack.enter_async_context(transport(*args, **kwargs))
                yield unrecorded
                return
            tape = context.tape
            streams = await stack.enter_async_context(_TapedStreams(tape, server))
            if TapeContext(tape.group.shared or tape, Channel.AGENT).serves_tools:
                yield streams.incoming, streams, *extra
                return
            with use_tape(None):
                opened = transport(*args, **kwargs)
                read, streams.outgoing, *rest = await opened.__aenter__()
                listening = asyncio.ensure_future(streams.listen(read))

            @stack.push_async_exit
            async def disconnect(*error: Any) -> Any:
                listening.cancel()
                with use_tape(None):
                    return await opened.__aexit__(*error)

            yield streams.incoming, streams, *rest

    return connect


def _is_allowed(tape: Tape, server: Any) -> bool:
    return allows_url(tape.rules, server) if isinstance(server, str) else tape.rules.allows("stdio", None)


def _describe(tape: Tape, server: Any) -> JsonObject:
    """Return a name for the server that is the same on any machine, and the digest of its script in the project."""
    if isinstance(server, str):
        request = tape.redactor.request(Request(method="POST", url=server))
        return {"server": request.url, "code": ""}
    root = tape.rules.settings.root
    folder = Path(server.cwd or ".")
    words = [server.command, *server.args]
    names = [word for word in words if word.endswith(_SOURCES)]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1].replace(".", "/")
        names += [f"{module}.py", f"{module}/__main__.py"]
    paths = [(folder / name).resolve() for name in names]
    files = [path for path in paths if path.is_file() and path.is_relative_to(root)]
    code = "".join(path.read_text(encoding="utf-8", errors="replace") for path in files)
    stem = Path(server.command).stem
    program = "python" if stem.startswith("python") else stem
    return {"server": tape.redactor.text(" ".join([program, *server.args])), "code": code and digest(code)}


class _TapedStreams:
    """The write stream that a session gets in place of its transport's. It also feeds the session's read stream."""

    def __init__(self, tape: Tape, server: Any) -> None:
        import anyio

        self.outgoing: Any = None
        self._to_client, self.incoming = anyio.create_memory_object_stream[Any](math.inf)
        self._server = _describe(tape, server)
        self._pending: dict[Any, tuple[Tape, Exchange, float]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._to_client.close()
        self.incoming.close()

    async def send(self, item: Any) -> None:
        await asyncio.sleep(0)
        message = _as_json(item)
        context = current()
        if context and "method" in message and "id" in message:
            method = message["method"]
            if method == "subscriptions/listen":
                context.tape.report(_unrecordable("an MCP subscription"))
            is_per_session = method in (*_HANDSHAKES, "ping", "logging/setLevel") or method.endswith("/list")
            shared = context.tape.group.shared
            owner = TapeContext(shared, Channel.AGENT) if is_per_session and shared else context
            exchange, answered = owner.tape.play(owner.channel, self._request(method, message.get("params") or {}))
            if answered:
                if exchange.reply.json:  # Otherwise the client gave up first, and will again.
                    self._to_client.send_nowait(_as_item(type(item), exchange.reply.json | {"id": message["id"]}))
                return
            self._pending[message["id"]] = context.tape, exchange, time.monotonic()
        if self.outgoing:
            with use_tape(None):
                await self.outgoing.send(item)

    async def listen(self, read: Any) -> None:
        import anyio

        with self._to_client, contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for item in read:
                if not isinstance(item, Exception):
                    self._record(_as_json(item))
                self._to_client.send_nowait(item)

    def _request(self, method: str, params: JsonObject) -> Request:
        params = {} if method in _HANDSHAKES else dict(params)
        meta = {key: value for key, value in params.pop("_meta", {}).items() if not key.startswith(_VOLATILE_META)}
        name = params.pop("name") if method == "tools/call" else f"mcp:{method}"
        body = self._server | {"arguments": params.pop("arguments", {}), "mcp": method}
        return Request(Kind.TOOL, url=name, body=body | params | ({"_meta": meta} if meta else {}))

    def _record(self, message: JsonObject) -> None:
        if "method" not in message:
            if waiting := self._pending.pop(message.get("id"), None):
                _, exchange, started = waiting
                exchange.seconds = round(time.monotonic() - started, 3)
                exchange.reply = Reply(json={key: message[key] for key in ("result", "error") if key in message})
        elif "id" in message and message["method"] not in ("ping", "roots/list"):
            for tape, _, _ in self._pending.values():
                tape.report(_unrecordable(f"an MCP server's own request ({message['method']})"))


def _unrecordable(what: str) -> Problem:
    return Problem(ProblemKind.UNRECORDABLE, f"{what} cannot be recorded. List the server in allow_hosts.")


def _as_json(item: Any) -> JsonObject:
    return cast(JsonObject, item.message.model_dump(by_alias=True, mode="json", exclude_unset=True))


def _as_item(kind: Any, message: JsonObject) -> Any:
    from mcp.types import JSONRPCMessage

    # The client may change what it is given, and the project-wide tape gives the same reply again.
    return kind(_validator(JSONRPCMessage)(copy.deepcopy(message) | {"jsonrpc": "2.0"}))


@functools.cache
def _validator(kind: Any) -> Function:
    return TypeAdapter(kind).validate_python
