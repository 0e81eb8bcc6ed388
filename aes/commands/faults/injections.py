"""The kinds of fault and of outcome, and which faults can happen to each exchange of a take."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from enum import StrEnum
from urllib.parse import urlsplit

from msgspec import Struct

from aes import providers
from aes.core import values
from aes.core.exchange import TIMED_OUT, Channel, Ending, Exchange, Kind, Reply
from aes.core.text import as_text
from aes.providers import breakage
from aes.providers.api import json_reply
from aes.providers.environment import is_sign_in
from aes.recording.take import Take

_TOOL_FAILED = "the tool's service is unavailable"
_DIGITS = re.compile(r"\d+")
_ROLE_PREFIX_LENGTH = 40
"""So many characters of a system prompt tell one role from another. The rest may differ for each case."""
_MOST_STEPS = 4
"""The model calls of a turn that come after so many are all one place, if they are otherwise alike."""


class FaultKind(StrEnum):
    RATE_LIMIT = "rate_limit"
    """A model call gets a 429."""
    SERVER_ERROR = "server_error"
    """A model call gets a 500."""
    TIMEOUT = "timeout"
    """A model call times out."""
    DROPPED_CONNECTION = "dropped_connection"
    """A model call loses its connection."""
    CUT_STREAM = "cut_stream"
    """The connection is lost half-way through a streamed answer."""
    EMPTY_ANSWER = "empty_answer"
    """The model answers with no words and no tool call."""
    BAD_ARGUMENTS = "bad_arguments"
    """A tool call's arguments are not JSON. This is tried only where the API sends them as text."""
    UNKNOWN_TOOL = "unknown_tool"
    """The model calls `no_such_tool`, in place of the recorded tool."""
    PROVIDER_DOWN = "provider_down"
    """This call, and every later one to the same provider, gets a 503."""
    TOOL_ERROR = "tool_error"
    """A marked tool raises `ConnectionError`. An MCP tool returns an error."""
    HTTP_ERROR = "http_error"
    """Any other HTTP request, such as a tool's, gets a 500."""


class FaultOutcome(StrEnum):
    """What the agent did, from the gravest. A trial to which several apply has the first."""

    REPEATED = "repeated"
    """It called a marked or watched tool more often than in the recording. To retry a failed call does not count."""
    HUNG = "hung"
    """It ran past its timeout, or made 500 more calls than in the recording."""
    RAISED = "raised"
    """It let an exception out, or its command exited with an error."""
    DEGRADED = "degraded"
    """It finished, and a check failed or could not tell. Or it was stopped, having already failed one for good."""
    UNRECORDED = "unrecorded"
    """It, a judge or the simulated user asked something new, which only a live run could answer."""
    RECOVERED = "recovered"
    """It finished, and its checks pass. If its answer is not the usual one, aes shows it."""


class Target(Struct, frozen=True):
    """One of the agent's recorded exchanges that succeeded."""

    exchange: Exchange
    number: int
    """From 1. Model calls, calls of marked tools and other HTTP requests are each counted apart."""
    place: Hashable
    """The same for the exchanges, of any case, that the agent makes at one point in its work."""


class Injection(Struct, frozen=True):
    kind: FaultKind
    target: Target
    reply: Reply
    """What the agent gets in place of the recorded one."""


def _tool_error(recorded: Exchange) -> Reply:
    if "mcp" not in recorded.request.body:
        return Reply(json={"raises": values.encode(ConnectionError(_TOOL_FAILED))})
    result = {key: value for key, value in recorded.reply.json["result"].items() if key != "structuredContent"}
    return Reply(json={"result": result | {"content": [{"type": "text", "text": _TOOL_FAILED}], "isError": True}})


_BREAKS: dict[str, dict[FaultKind, Callable[[Exchange], Reply | None]]] = {
    "model": {
        FaultKind.RATE_LIMIT: lambda recorded: breakage.failure(recorded.request, 429),
        FaultKind.SERVER_ERROR: lambda recorded: breakage.failure(recorded.request, 500),
        FaultKind.TIMEOUT: lambda recorded: Reply(ending=Ending.LOST, error=TIMED_OUT),
        FaultKind.DROPPED_CONNECTION: lambda recorded: Reply(ending=Ending.LOST, error="RemoteDisconnected"),
        FaultKind.CUT_STREAM: breakage.cut_stream,
        FaultKind.EMPTY_ANSWER: breakage.empty_answer,
        FaultKind.BAD_ARGUMENTS: breakage.bad_arguments,
        FaultKind.UNKNOWN_TOOL: breakage.unknown_tool,
        FaultKind.PROVIDER_DOWN: lambda recorded: breakage.failure(recorded.request, 503),
    },
    "tool": {FaultKind.TOOL_ERROR: _tool_error},
    "http": {FaultKind.HTTP_ERROR: lambda recorded: json_reply(500, {"error": "Internal server error."})},
}


def injections_at(target: Target) -> Iterator[Injection]:
    """Yield each fault that can happen to this exchange."""
    for kind, broken in _BREAKS[_call_type(target.exchange)].items():
        if reply := broken(target.exchange):
            yield Injection(kind, target, reply)


def targets_in(take: Take) -> Iterator[Target]:
    """Yield the exchanges that can be broken, each with its place in the agent's work."""
    numbers: Counter[str] = Counter()
    steps: Counter[int] = Counter()
    tools_run: set[str] = set()
    """Those asked for or run so far: a fault that comes after one may make it run again."""
    for exchange in take.exchanges:
        request = exchange.request
        if not (call_type := _call_type(exchange)):
            continue
        numbers[call_type] += 1
        what: Hashable = request.url
        asked = frozenset([request.url] if call_type == "tool" else [])
        if call_type == "model":
            steps[exchange.turn] += 1
            call = providers.read_call(exchange)
            asked = frozenset(tool.name for tool in call.tool_calls) if call else frozenset()
            what = (_role(exchange), min(steps[exchange.turn], _MOST_STEPS), asked)
        elif call_type == "http":
            url = urlsplit(request.url)
            what = (request.method, url.netloc, _DIGITS.sub("", url.path).rpartition("/")[0] or url.path)
        if _succeeded(exchange):
            yield Target(exchange, numbers[call_type], (what, exchange.turn > 1, frozenset(tools_run)))
        tools_run |= asked


def _call_type(exchange: Exchange) -> str:
    """Return a key of `_BREAKS`, or "" for what is not the agent's own work."""
    request = exchange.request
    if exchange.channel is not Channel.AGENT or is_sign_in(request):
        return ""
    if request.kind is Kind.TOOL:
        return "tool" if request.calls_a_tool else ""
    if request.kind is Kind.HTTP:
        return "model" if providers.is_model_call(request) else "http"
    return ""


def _succeeded(exchange: Exchange) -> bool:
    reply = exchange.reply
    if exchange.request.kind is Kind.TOOL:
        return not {"result", "items"}.isdisjoint(reply.json or ())
    return reply.ending is not Ending.LOST and not reply.given_up and 200 <= reply.status < 500 and reply.status != 429


def _role(exchange: Exchange) -> Hashable:
    """Return what tells a model call from those that other code in the agent makes."""
    prompt = providers.read_prompt(exchange.request) or providers.Prompt()
    opening = _DIGITS.sub("", as_text(prompt.system))[:_ROLE_PREFIX_LENGTH]
    return exchange.request.api, prompt.model, opening, frozenset(prompt.tools), exchange.reply.streamed
