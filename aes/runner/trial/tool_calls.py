"""One turn's tool calls: those that models asked for, set beside those that ran and those that the agent reports."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from aes.agents.base import Notes
from aes.core.errors import AesError
from aes.core.exchange import Exchange, Request
from aes.core.text import jsonable
from aes.core.transcript import Response, ToolCall, ToolRun
from aes.core.values import plain
from aes.providers.prompt import arguments_of, result_of
from aes.runner.trial.blind_spots import Asked


def all_calls(
    requested: list[ToolCall],
    asked: Sequence[Asked],
    exchanges: Sequence[Exchange],
    notes: Notes,
    response: Response,
    runs: Sequence[ToolRun],
    observed: Mapping[str, str],
) -> list[ToolCall]:
    """`requested` are the calls that the models `asked` for, and `observed` is as `observed_tools` gives it."""
    recorded = [_recorded(exchange) for exchange in _last_rounds(exchanges)]
    calls = _with_those_run(requested, recorded, notes, response)
    if runs:
        calls = _with_those_watched(calls, runs, asked, exchanges)
    if not asked:  # An answer that was recorded alone has no runs now, and says itself which calls did not run.
        observed = {}
    seen = [*recorded, *(run.call for run in runs)]
    names = {call.name for call in seen}
    seen += [call for call in notes.tool_calls if call.name not in names]
    return list(_as_they_ran(calls, seen, observed)) if seen or observed else calls


def _as_they_ran(calls: list[ToolCall], seen: list[ToolCall], observed: Mapping[str, str]) -> Iterator[ToolCall]:
    """A model's request proves neither a run nor its arguments. So each call is given what aes saw of its run."""
    runs = {id(run) for run in seen}
    listed = {id(call) for call in calls}
    unclaimed = sorted(seen, key=lambda run: id(run) in listed)  # First those that only a request can tell of.
    for call in calls:
        if call.by_provider or id(call) in runs:
            yield call
            continue
        names = (call.name, observed.get(call.name))
        fitting = (at for at, run in enumerate(unclaimed) if run.name in names and _has_arguments_of(call, run))
        if (at := next(fitting, None)) is None:
            yield replace(call, not_run=True) if call.name in observed else call
        elif (arguments := unclaimed.pop(at).arguments) != (call.arguments or {}):
            yield replace(call, ran_with=arguments)
        else:
            yield call


def _with_those_run(
    asked: list[ToolCall], recorded: list[ToolCall], notes: Notes, response: Response
) -> list[ToolCall]:
    """The calls that models asked for, and those that were seen to run or that the agent reports."""
    reported = [_reported(call) for call in response.tool_calls]
    calls = [call for call in asked if not (call.newly_read or _is_reported_too(call, reported))]
    # Calls that ran keep the place and the arguments that they had when their take was recorded.
    for ran in (notes.tool_calls, recorded, reported, [call for call in asked if call.newly_read]):
        if ran:
            _merge(calls, ran)
    return calls


def _with_those_watched(
    calls: list[ToolCall], runs: Sequence[ToolRun], asked: Sequence[Asked], exchanges: Sequence[Exchange]
) -> list[ToolCall]:
    """The other calls stay as they are, since digests hold them. A run that is not among them goes where it began."""
    places = {id(exchange): place for place, exchange in enumerate(exchanges)}
    origins = [(call.name, places[id(each.exchange)]) for each in asked for call in each.call.tool_calls]
    origins += [(exchange.request.url, places[id(exchange)]) for exchange in _last_rounds(exchanges)]
    placed: list[tuple[ToolCall, float]] = []
    for call in calls:
        origin = next((each for each in origins if each[0] == call.name), None)
        placed.append((call, origins.pop(origins.index(origin))[1] if origin else math.inf))
    unmatched = [call for call in calls if not call.by_provider]
    for run in runs:
        same = next((at for at, call in enumerate(unmatched) if _is_run_of(call, run.call)), None)
        if same is not None:
            del unmatched[same]
            continue
        begun = places.get(id(run.after), -1)
        earlier = [at for at, (_, place) in enumerate(placed) if place <= begun]
        placed.insert(earlier[-1] + 1 if earlier else 0, (run.call, begun))
    return [call for call, _ in placed]


def _is_run_of(asked: ToolCall, ran: ToolCall) -> bool:
    return asked.name == ran.name and _has_arguments_of(asked, ran)


def _has_arguments_of(asked: ToolCall, ran: ToolCall) -> bool:
    return not isinstance(asked.arguments, dict) or _is_passed_as(asked.arguments, ran.arguments)


def _is_passed_as(asked: Any, ran: Any) -> bool:
    """On the way to a function, defaults are filled in, and values are given their declared types."""
    if isinstance(asked, dict) and isinstance(ran, dict):
        return all(_is_passed_as(value, ran.get(name, value)) for name, value in asked.items())
    if isinstance(asked, list) and isinstance(ran, list):
        return len(asked) == len(ran) and all(map(_is_passed_as, asked, ran))
    return asked is None or bool(asked == ran) or str(asked) == str(ran) or _is_respelt(asked, ran)


def _is_respelt(asked: Any, ran: Any) -> bool:
    """Whether they are the same number or time. Text such as "007" is no number."""
    read = datetime.fromisoformat if isinstance(asked, str) else Decimal
    try:
        return read(str(asked)) == read(str(ran))
    except (ArithmeticError, ValueError):
        return False


def _is_reported_too(call: ToolCall, reported: list[ToolCall]) -> bool:
    """An agent's own report of a provider's call is in digests, so it is the one that stays."""
    return call.by_provider and any(_is_same_call(call, other) for other in reported)


def _merge(calls: list[ToolCall], ran: Iterable[ToolCall]) -> None:
    """Add the calls that ran, once each: most are those that the model asked for."""
    unmatched = [index for index, call in enumerate(calls) if not call.by_provider]
    for call in ran:
        index = next((at for at in unmatched if _is_same_call(calls[at], call)), None)
        if index is None:
            calls.append(call)
            continue
        unmatched.remove(index)
        if call.kind:
            calls[index] = replace(calls[index], kind=call.kind)
        if not (calls[index].answered or call.newly_read):
            calls[index] = replace(calls[index], result=call.result, answered=call.answered)


def _is_same_call(asked: ToolCall, ran: ToolCall) -> bool:
    if asked.name != ran.name:
        return False
    if isinstance(asked.arguments, dict) and isinstance(ran.arguments, dict):
        # Defaults and injected arguments are filled in on the way.
        return all(str(ran.arguments.get(name, value)) == str(value) for name, value in asked.arguments.items())
    return ran.arguments is None or asked.arguments == ran.arguments


def _last_rounds(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """One exchange for each tool call. An MCP server may ask for input, and the client then sends the call again."""
    calls: list[Exchange] = []
    for exchange in exchanges:
        request = exchange.request
        if not request.calls_a_tool:
            continue
        goes_on = "inputResponses" in request.body or "requestState" in request.body
        earlier = [at for at, call in enumerate(calls) if _awaits_input(call, request)] if goes_on else []
        if earlier:
            calls[earlier[0]] = exchange
        else:
            calls.append(exchange)
    return calls


def _awaits_input(earlier: Exchange, request: Request) -> bool:
    is_same_call = earlier.request.url == request.url and earlier.request.body["arguments"] == request.body["arguments"]
    result = (earlier.reply.json or {}).get("result") if "mcp" in earlier.request.body else None
    return is_same_call and isinstance(result, dict) and result.get("resultType") == "input_required"


def _recorded(exchange: Exchange) -> ToolCall:
    outcome = exchange.reply.json or {}
    result = plain(next(iter(outcome.values()), None))
    if "mcp" in exchange.request.body and "result" in outcome:
        result = result_of(result.get("content")) or result.get("structuredContent", "")
    elif "raises" in outcome:
        result = f"{outcome['raises']['$type'].rpartition(':')[2]}: {', '.join(map(str, result['args']))}"
    return ToolCall(exchange.request.url, plain(exchange.request.body["arguments"]), result, answered=bool(outcome))


def _reported(call: Any) -> ToolCall:
    data = {"name": call} if isinstance(call, str) else jsonable(call)
    if not isinstance(data, dict) or not isinstance((function := data.get("function", data)).get("name"), str):
        raise AesError('each of Response.tool_calls needs a name: {"name": …, "arguments": …, "result": …}.')
    arguments = arguments_of(function.get("arguments", function.get("input", function.get("args"))))
    answered = bool(data.get("answered", "result" in data))
    by_provider = data.get("by_provider") is True
    return ToolCall(
        function["name"],
        arguments,
        data.get("result"),
        answered=answered,
        by_provider=by_provider,
        watched=data.get("watched") is True,
        kind=str(data.get("kind", "")),
        not_run=data.get("not_run") is True,
        ran_with=data.get("ran_with"),
    )
