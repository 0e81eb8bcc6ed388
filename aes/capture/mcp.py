"""Records MCP clients at their transports, so that replay starts no server and reaches none.

A session may serve many cases, and numbers its messages as they come. So what a client asks once for a session
(the handshake, the lists) goes on the project-wide tape, the rest goes on the caller's, and no id is kept.

A tool's call, such as a log-in, may change a list. So a list that is asked for after one goes on both tapes.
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

from msgspec import Struct
from msgspec.structs import replace
from pydantic import TypeAdapter

from aes.capture.current import Function, TapeContext, current, use_tape
from aes.capture.http import allows_url, check_is_remote
from aes.capture.offered_tools import MCP_TOOLS, WATCH, refuse_if_given_elsewhere
from aes.capture.tape import Tape
from aes.capture.tool_code import imports_of
from aes.core.exchange import AFTER_CALLS, Channel, Exchange, Kind, Reply, Request
from aes.core.problem import Problem, ProblemKind
from aes.core.result import Drift
from aes.core.text import JsonObject, as_text, digest, without
from aes.core.transcript import ToolCall, ToolRun
from aes.providers.api import as_object
from aes.recording.headers import VARIABLE, Sent, sent_with

_HANDSHAKES = ("initialize", "server/discover")
_VOLATILE_META = ("progressToken", "traceparent", "tracestate", "baggage", "io.modelcontextprotocol/", "fastmcp")
_NOTICES = "notifications"
"""In a reply: the server's notices, during that call, that a list has changed."""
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
            if isinstance(server, str):
                check_is_remote(context, Request(url=server))
            tape = context.tape
            streams = await stack.enter_async_context(_TapedStreams(tape, server, kwargs))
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


def _scripts_of(server: Any, root: Path) -> list[Path]:
    """Return the files of the project that a local server's command names."""
    words = [server.command, *server.args]
    names = [word for word in words if word.endswith(_SOURCES)]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1].replace(".", "/")
        names += [f"{module}.py", f"{module}/__main__.py"]
    paths = [Path(server.cwd or ".", name).resolve() for name in names]
    return [path for path in paths if path.is_file() and path.is_relative_to(root)]


def _describe(tape: Tape, server: Any, scripts: list[Path]) -> JsonObject:
    """Return a name for the server that is the same on any machine, and the digest of its scripts."""
    if isinstance(server, str):
        return {"server": tape.redactor.url(server), "code": ""}
    code = "".join(path.read_text(encoding="utf-8", errors="replace") for path in scripts)
    stem = Path(server.command).stem
    program = "python" if stem.startswith("python") else stem
    return {"server": tape.redactor.text(" ".join([program, *server.args])), "code": code and digest(code)}


def _sent_to(server: Any, options: JsonObject) -> Sent:
    """Return a local server's variables, or a remote one's headers and host."""
    if not isinstance(server, str):
        return Sent({VARIABLE + name: str(value) for name, value in (server.env or {}).items()})
    headers = options.get("headers") or getattr(options.get("http_client"), "headers", {})
    return sent_with(Request(url=server), {name.lower(): value for name, value in headers.items()})


class _Pending(Struct, frozen=True):
    """A request that the server has yet to answer."""

    tape: Tape
    exchanges: list[Exchange]
    started: float
    notices: list[JsonObject] = []


class _TapedStreams:
    """The write stream that a session gets in place of its transport's. It also feeds the session's read stream."""

    def __init__(self, tape: Tape, server: Any, options: JsonObject) -> None:
        import anyio

        self.outgoing: Any = None
        self._to_client, self.incoming = anyio.create_memory_object_stream[Any](math.inf)
        self._scripts = [] if isinstance(server, str) else _scripts_of(server, tape.rules.settings.root)
        self._server = _describe(tape, server, self._scripts)
        self._sent = _sent_to(server, options)
        self._pending: dict[Any, _Pending] = {}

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
            request = self._request(method, message.get("params") or {})
            if given := _given_reply(context, request):
                self._to_client.send_nowait(_as_item(type(item), {"id": message["id"], "result": given}))
                return
            self._check_imports(context)
            played = [owner.tape.play(owner.channel, each, self._sent) for owner, each in _places(context, request)]
            exchange, answered = played[0]
            if answered:
                if reply := exchange.reply.json:  # Otherwise the client gave up first, and will again.
                    _note_tools(reply)
                    for each in (*reply.get(_NOTICES, ()), without(reply, _NOTICES) | {"id": message["id"]}):
                        self._to_client.send_nowait(_as_item(type(item), each))
                return
            self._pending[message["id"]] = _Pending(
                context.tape, [exchange for exchange, _ in played], time.monotonic()
            )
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

    def _check_imports(self, context: TapeContext) -> None:
        """Note the modules that the server imports. Raises `Miss` or `Abort` where it is replayed, and one changed."""
        tape = context.tape
        for script in self._scripts:
            for file, now in imports_of(script, tape.rules.settings.root).items():
                name = f"code of {file}"
                if context.serves_tools and tape.choice(name, now) != now:
                    raise tape.refuse(context.channel, Drift(f"an MCP server's code changed in {file}"))
                tape.record_choice(name, now)

    def _request(self, method: str, params: JsonObject) -> Request:
        params = {} if method in _HANDSHAKES else dict(params)
        meta = {key: value for key, value in params.pop("_meta", {}).items() if not key.startswith(_VOLATILE_META)}
        name = params.pop("name") if method == "tools/call" else f"mcp:{method}"
        body = self._server | {"arguments": params.pop("arguments", {}), "mcp": method}
        return Request(Kind.TOOL, url=name, body=body | params | ({"_meta": meta} if meta else {}))

    def _record(self, message: JsonObject) -> None:
        if "method" not in message:
            if waiting := self._pending.pop(message.get("id"), None):
                _note_tools(message)
                reply = {key: message[key] for key in ("result", "error") if key in message}
                for exchange in waiting.exchanges:
                    exchange.seconds = round(time.monotonic() - waiting.started, 3)
                    exchange.reply = Reply(json=reply | ({_NOTICES: waiting.notices} if waiting.notices else {}))
        elif message["method"].endswith("/list_changed"):
            calls = [waiting for waiting in self._pending.values() if waiting.exchanges[0].request.calls_a_tool]
            for waiting in calls[:1]:
                waiting.notices.append({"method": message["method"]})
        elif "id" in message and message["method"] not in ("ping", "roots/list"):
            for waiting in self._pending.values():
                waiting.tape.report(_unrecordable(f"an MCP server's own request ({message['method']})"))


def _places(context: TapeContext, request: Request) -> list[tuple[TapeContext, Request]]:
    """Return the tapes on which a request is recorded, or the one that answers it, each with the request as it has it.

    In a session that trials share, any of them may be the one to ask for a list. So the project-wide tape stands in.
    """
    tape = context.tape
    method = request.body["mcp"]
    is_list = method.endswith("/list")
    if not (tape.group.shared and (is_list or method in (*_HANDSHAKES, "ping", "logging/setLevel"))):
        return [(context, request)]
    shared = TapeContext(tape.group.shared, Channel.AGENT)
    calls = sum("mcp" in each.request.body for each in tape.exchanges if each.request.calls_a_tool)
    if not (is_list and calls) or tape.closed or tape is shared.tape:
        return [(shared, request)]
    places = [
        (owner, replace(request, body=request.body | {AFTER_CALLS: after}))
        for owner, after in ((context, calls), (shared, "any"))
    ]
    if not shared.serves_tools:
        return places[context.serves_tools :]
    held = [(owner, each) for owner, each in places if owner.tape.lookup.find(owner.channel, each)]
    return held[:1] or [(shared, request)]


def _note_tools(reply: JsonObject) -> None:
    listed = as_object(reply.get("result")).get("tools") or ()
    MCP_TOOLS.update((tool["name"], tool.get("outputSchema")) for tool in listed if "name" in tool)


def _given_reply(context: TapeContext, request: Request) -> JsonObject | None:
    """List the call of a tool whose results the case gives, and return its result as a server would. Else None."""
    watch = WATCH.get()
    name = request.url
    refuse_if_given_elsewhere(name)
    if not (watch and context.is_agents and request.calls_a_tool and name in watch.given):
        return None
    arguments = request.body["arguments"] or {}
    given = watch.result_for(name, arguments)
    text = given.raises or as_text(given.result)
    context.tape.note_tool_run(ToolRun(ToolCall(name, arguments, text, answered=True, watched=True)))
    result = {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": bool(given.raises)}
    schema = MCP_TOOLS.setdefault(name, None)
    # Servers wrap a value that is no object.
    is_wrapped = not isinstance(given.result, dict) or as_object(schema).get("required") == ["result"]
    structured = {"result": given.result} if is_wrapped else given.result
    return result if given.raises else result | {"structuredContent": structured}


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
