"""What can go wrong with each exchange of a take, and the place in the agent's work at which it is made."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from urllib.parse import urlsplit

from msgspec import Struct

from aes import providers
from aes.core import values
from aes.core.exchange import TIMED_OUT, Channel, Ending, Exchange, Kind, Reply
from aes.core.faults import FaultKind
from aes.core.text import as_text
from aes.providers import breakage
from aes.providers.api import json_reply
from aes.providers.environment import is_sign_in
from aes.recording.take import Take

_TOOL_FAILED = "the tool's service is unavailable"
_DIGITS = re.compile(r"\d+")
_TELLING_START = 40
"""So many characters of a system prompt tell one role from another. The rest may differ for each case."""
_MOST_STEPS = 4
"""The model calls of a turn that come after so many are all one place, if they are otherwise alike."""


class Target(Struct, frozen=True):
    """One of the agent's recorded exchanges that went well."""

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


_Breaks = dict[FaultKind, Callable[[Exchange], Reply | None]]
_BREAKS: dict[str, _Breaks] = {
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
    """Each fault that can happen to this exchange."""
    for kind, broken in _BREAKS[_sort_of(target.exchange)].items():
        if reply := broken(target.exchange):
            yield Injection(kind, target, reply)


def targets_in(take: Take) -> Iterator[Target]:
    numbers: Counter[str] = Counter()
    steps: Counter[int] = Counter()
    tools_run: set[str] = set()
    """Those asked for or run so far: a fault that comes after one may make it run again."""
    for exchange in take.exchanges:
        request = exchange.request
        if not (sort := _sort_of(exchange)):
            continue
        numbers[sort] += 1
        what: Hashable
        if sort == "model":
            steps[exchange.turn] += 1
            call = providers.read_call(exchange)
            asked = frozenset(tool.name for tool in call.tool_calls) if call else frozenset()
            what = (_role(exchange), min(steps[exchange.turn], _MOST_STEPS), asked)
        elif sort == "tool":
            asked = frozenset([request.url])
            what = request.url
        else:
            asked = frozenset()
            url = urlsplit(request.url)
            what = (request.method, url.netloc, _DIGITS.sub("", url.path).rpartition("/")[0] or url.path)
        if _went_well(exchange):
            yield Target(exchange, numbers[sort], (what, exchange.turn > 1, frozenset(tools_run)))
        tools_run |= asked


def _sort_of(exchange: Exchange) -> str:
    """A key of `_BREAKS`. Empty for what is not the agent's own work."""
    request = exchange.request
    if exchange.channel is not Channel.AGENT or is_sign_in(request):
        return ""
    if request.kind is Kind.TOOL:
        return "tool" if request.calls_a_tool else ""
    if request.kind is Kind.HTTP:
        return "model" if providers.is_model_call(request) else "http"
    return ""


def _went_well(exchange: Exchange) -> bool:
    reply = exchange.reply
    if exchange.request.kind is Kind.TOOL:
        return not {"result", "items"}.isdisjoint(reply.json or ())
    return reply.ending is not Ending.LOST and not reply.given_up and 200 <= reply.status < 500 and reply.status != 429


def _role(exchange: Exchange) -> Hashable:
    """What tells a model call from those that other code in the agent makes."""
    prompt = providers.read_prompt(exchange.request) or providers.Prompt()
    opening = _DIGITS.sub("", as_text(prompt.system))[:_TELLING_START]
    return exchange.request.api, prompt.model, opening, frozenset(prompt.tools), exchange.reply.streamed
