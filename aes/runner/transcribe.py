"""Builds a trial's transcript from its exchanges and from what the agent reports. It reads nothing else.

Start with `Transcriber.add`. The sections below it give a turn's usage, stored requests, tool calls and blind spots.
"""

import builtins
import functools
import keyword
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import Struct, convert, field
from msgspec.structs import replace

from aes import providers
from aes.core.case import Persona, Simulation, in_words
from aes.core.errors import AesError
from aes.core.exchange import Exchange, Kind, Reply, Request
from aes.core.text import JsonObject, as_text, dumps, jsonable
from aes.core.transcript import (
    BLIND_SPOTS,
    NO_USAGE,
    UNREPORTED_TOOLS,
    BlindSpot,
    Hidden,
    Message,
    ModelCall,
    Notes,
    OfferedTool,
    OfferedTools,
    Response,
    SentRequest,
    Span,
    StoredMessage,
    ToolCall,
    ToolRun,
    Transcript,
    Turn,
    Usage,
    without_binary,
)
from aes.core.values import plain
from aes.providers.api import Prompt, arguments_of, as_object, dig, has_any, result_of, with_total
from aes.recording.drift import address

T = TypeVar("T")
RETURNED = "returned"
DID_NOT_RUN = "did not run"
Observed = Mapping[str, Collection[str]]
"""The tools whose every run aes sees, each with the other names that its runs may have."""


class _Call(Struct, frozen=True):
    """A model call, with the exchange that it was read from."""

    exchange: Exchange
    answer: ModelCall
    offers_tools: bool


class Transcriber(Struct):
    """Builds one transcript, turn by turn.

    `observed` is None for an agent whose tools aes cannot watch. `invented` is a reply that `aes faults` made up. A
    tool call in it counts only if the agent answered it.
    """

    observed: Observed | None
    simulation: Simulation | None = None
    invented: Reply | None = None
    turns: list[Turn] = []
    _requests: "_RequestLog" = field(default_factory=lambda: _RequestLog())
    _calls: list[_Call] = []

    def transcript(self, printed: str = "") -> Transcript:
        """The transcript of the turns so far."""
        return Transcript(
            turns=tuple(self.turns),
            system_prompts=tuple(self._requests.system_prompts),
            tool_schemas=self._requests.schemas,
            printed=printed,
            tool_lists=self._requests.stored_tool_lists(),
            request_options=tuple(map(without_binary, self._requests.options)),
            persona=_persona_text(self.simulation.persona) if self.simulation else "",
            goal=self.simulation.goal.objective if self.simulation else "",
        )

    def add(
        self,
        message: Any,
        response: Response,
        exchanges: Sequence[Exchange],
        notes: Notes,
        seconds: float | None,
        spans: tuple[Span, ...] = (),
        noted: Sequence[BlindSpot] = (),
        runs: Sequence[ToolRun] = (),
        *,
        has_children: bool = False,
        refused: Request | None = None,
    ) -> None:
        """Add a turn. `noted` and `runs` hold the blind spots and the watched calls that its exchanges do not show.

        `refused` is a request for which no answer was recorded. Raises `AesError` for a mistake in `response`.
        """
        metadata = jsonable(response.metadata) if response.metadata else {}
        if not isinstance(metadata, dict):
            raise AesError("Response.metadata is a mapping. Give its value a key.")
        calls, requested = self._model_calls(exchanges)
        self._calls += calls
        unasked = [run.call for run in runs if run.call.unasked and run.is_listed]
        runs = [run for run in runs if not run.call.unasked]
        refused_prompt = self._read_prompt(refused, requested) if refused else None
        # An answer that was recorded alone has no runs now, and says itself which calls did not run.
        observed = (self.observed if calls else None) or {}
        has_tool_calls = exchanges or runs or notes.tool_calls or response.tool_calls
        turn = Turn(
            input=message,
            output=response.output,
            model_calls=tuple([call.answer for call in calls]),
            tool_calls=_all_tool_calls(requested, calls, exchanges, notes, response, runs, observed)
            if has_tool_calls
            else (),
            reasoning=tuple(notes.reasoning),
            usage=Usage.total([call.answer.usage for call in calls]) if calls else _reported_usage(response.usage),
            seconds=seconds,
            state=jsonable(response.state),
            metadata=metadata,
            spans=spans,
            refused_request=self._requests.add(refused_prompt) if refused_prompt else None,
        )
        if unasked or response.tool_calls:
            turn = _with_unasked_runs(turn, unasked)
        if has_children and observed:
            noted = [*noted, *_spots_of_children(calls, turn, observed)]
        if exchanges and not self._calls and not isinstance(response.tool_calls, list):
            noted = [*noted, *_spots_of_services(exchanges)]
        if calls or noted or metadata:
            turn = _with_blind_spots(turn, calls, response, noted, observed)
        if self.observed is None and turn.blind_spots:
            spots = (replace(spot, remedy=_OFFER) if spot.remedy == _WATCH else spot for spot in turn.blind_spots)
            turn = replace(turn, blind_spots=tuple(spots))
        self.turns.append(turn)

    def outcomes(self, exchanges: Sequence[Exchange], runs: Sequence[ToolRun]) -> dict[str, list[str]]:
        """Say for each tool what came of each of the models' requests for it. That is the first run after the request.

        Marked and MCP tools are left out: their calls are exchanges.
        """
        places = {id(exchange): place for place, exchange in enumerate(exchanges)}
        recorded = {exchange.request.url for exchange in exchanges if exchange.request.calls_a_tool}
        by_name: dict[str, Iterator[ToolRun]] = {}
        found = defaultdict(list)
        for call in self._calls:
            for name in (
                tool.name for tool in call.answer.tool_calls if not tool.by_provider and tool.name not in recorded
            ):
                left = by_name.get(name) or by_name.setdefault(
                    name, iter([run for run in runs if run.call.name == name])
                )
                run = next((run for run in left if places.get(id(run.after), -1) >= places[id(call.exchange)]), None)
                found[name].append(DID_NOT_RUN if run is None else f"raised {run.raised}" if run.raised else RETURNED)
        return found

    def _model_calls(self, exchanges: Sequence[Exchange]) -> tuple[list[_Call], list[ToolCall]]:
        """The model calls among the exchanges, and the tool calls that they ask for."""
        calls: list[_Call] = []
        requested: list[ToolCall] = []
        for exchange in exchanges:
            prompt = self._read_prompt(exchange.request, requested)
            answer = providers.read_call(exchange)
            if answer and not (exchange.request.method == "GET" and _is_fetched_again(answer, calls)):
                answer = replace(answer, request=self._requests.add(prompt))
                calls.append(_Call(exchange, answer, bool(prompt and prompt.tools)))
                _add_requested(requested, answer.tool_calls)
        # An invented call that the agent answered has been replaced by a copy with its result, and so stays.
        invented = {
            id(tool) for call in calls if call.exchange.reply is self.invented for tool in call.answer.tool_calls
        }
        return calls, [tool for tool in requested if id(tool) not in invented]

    def _read_prompt(self, request: Request, requested: list[ToolCall]) -> Prompt | None:
        """Read a request, and give `requested` the results in it. A tool's result shows only in the next request."""
        prompt = providers.read_prompt(request)
        if prompt is None:
            return None
        self._requests.note(prompt)
        waiting = [index for index, call in enumerate(requested) if not (call.answered or call.by_provider)]
        # From the end, as some servers give every call the same id, or none.
        results = [message for message in reversed(prompt.messages) if message.role == "tool"] if waiting else []
        for index in reversed(waiting):
            if result := _pop_first(results, functools.partial(_is_result_of, requested[index])):
                requested[index] = replace(requested[index], result=result.content, answered=True)
        return prompt


def _persona_text(persona: Persona) -> str:
    facts = {"Manner": persona.traits, "Tells": persona.tells, "Hides": persona.hides}
    return "\n".join([persona.description, *(f"{name}: {in_words(fact)}" for name, fact in facts.items() if fact)])


def _is_fetched_again(answer: ModelCall, earlier: list[_Call]) -> bool:
    said = (answer.text, answer.tool_calls, answer.usage)
    return any(said == (call.answer.text, call.answer.tool_calls, call.answer.usage) for call in earlier)


def _is_result_of(call: ToolCall, result: Message) -> bool:
    return as_text(result.call_id) == call.id if call.id else result.tool == call.name


def _add_requested(calls: list[ToolCall], requested: Iterable[ToolCall]) -> None:
    """Append tool calls. Where a provider reports one of its own again, once it has run, that replaces the first."""
    for call in requested:
        reported = [earlier.id if earlier.by_provider else "" for earlier in calls] if call.by_provider else []
        if call.id and call.id in reported:
            calls[reported.index(call.id)] = call
        else:
            calls.append(call)


def _pop_first(items: list[T], matches: Callable[[T], bool]) -> T | None:
    index = next((index for index, item in enumerate(items) if matches(item)), None)
    return None if index is None else items.pop(index)


# Usage


def _reported_usage(usage: Any) -> Usage:
    if usage is None:
        return NO_USAGE
    data = jsonable(usage)
    if isinstance(data, dict):
        figures = [
            data.get("input_tokens", data.get("prompt_tokens")),
            data.get("output_tokens", data.get("completion_tokens")),
            data.get("cost"),
        ]
        if all(figure is None or (type(figure) in (int, float) and 0 <= figure < math.inf) for figure in figures):
            given, output = (None if figure is None else int(figure) for figure in figures[:2])
            return with_total(Usage(given, output, cost=figures[2], calls=1), data.get("total_tokens"))
    raise AesError('Response.usage holds numbers: {"input_tokens": …, "output_tokens": …, "cost": …}.')


def _no_less_than_seen(reported: Usage, calls: Sequence[ModelCall]) -> Usage:
    """Return the agent's reported usage, with each figure at least the sum of the calls that aes saw."""
    figures = {
        name: max(getattr(reported, name), sum(getattr(call.usage, name) or 0 for call in calls))
        for name in ("input_tokens", "output_tokens", "cost")
        if getattr(reported, name) is not None
    }
    return replace(reported, **figures)


# Stored requests


class _EarlierCall(Struct, frozen=True):
    number: int
    opening: str
    messages: tuple[Message, ...]


class _RequestLog(Struct):
    """The requests of one trial. Each stores only what is new in it, so that a transcript grows in linear size.

    System prompts, lists of tools and options are each kept once, and a request names them by index.
    """

    system_prompts: dict[str, int] = {}
    schemas: JsonObject = {}
    options: list[JsonObject] = []
    _tool_lists: list[OfferedTools] = []
    _calls: int = 0
    _latest: dict[str, _EarlierCall] = {}
    """The latest call of each conversation, by its first message. Sub-agents have conversations of their own."""

    def note(self, prompt: Prompt) -> None:
        """Keep a request's system prompt and tool schemas."""
        if prompt.system:
            self.system_prompts.setdefault(as_text(prompt.system), len(self.system_prompts))
        self.schemas.update((as_text(name), tool.parameters) for name, tool in prompt.tools.items() if tool.parameters)

    def add(self, prompt: Prompt | None) -> SentRequest | None:
        """The stored form of the next model call's request. Call it for each, with None for one that was not read."""
        self._calls += 1
        if prompt is None:
            return None
        opening = as_text(prompt.messages[0].content) if prompt.messages else ""
        earlier = self._latest.get(opening) or next(reversed(self._latest.values()), None)
        messages = _as_changes(prompt.messages, earlier.messages if earlier else ())
        continued = earlier if any(isinstance(message, tuple) for message in messages) else None
        if continued:
            del self._latest[continued.opening]
        self._latest.pop(opening, None)  # So that the newest call comes last.
        self._latest[opening] = _EarlierCall(self._calls, opening, prompt.messages)
        return SentRequest(
            options=_index_in(self.options, {"model": prompt.model, **prompt.options}),
            system=self.system_prompts.get(as_text(prompt.system)),
            tools=_index_in(self._tool_lists, prompt.tools) if prompt.tools else None,
            continues=continued.number if continued else 0,
            messages=messages,
        )

    def stored_tool_lists(self) -> tuple[OfferedTools, ...]:
        return tuple(
            {as_text(name): _stored_tool(tool, self.schemas.get(name)) for name, tool in tools.items()}
            for tools in self._tool_lists
        )


def _index_in(known: list[T], value: T) -> int:
    """The value's index in the list, to which it is added if it is new."""
    if value not in known:
        known.append(value)
    return known.index(value)


def _as_changes(messages: Sequence[Message], earlier: Sequence[Message]) -> tuple[StoredMessage, ...]:
    """The messages, with each stretch that the earlier request had too as its start and end there."""
    changes: list[StoredMessage] = []
    position = 0
    if earlier and messages[: len(earlier)] == earlier:
        position = len(earlier)
        changes.append((0, position))
    # Otherwise the agent has dropped or rewritten some of its history.
    for message in messages[position:]:
        try:
            found = earlier.index(message, position)
        except ValueError:
            changes.append(_stored_message(message))
            continue
        position = found + 1
        last = changes[-1] if changes else None
        if isinstance(last, tuple) and last[1] == found:
            changes[-1] = (last[0], position)
        else:
            changes.append((found, position))
    return tuple(changes)


def _stored_message(message: Message) -> Message:
    return Message(
        role=as_text(message.role),
        content=without_binary(message.content),
        tool=as_text(message.tool),
        tool_calls=tuple(ToolCall(as_text(call.name), without_binary(call.arguments)) for call in message.tool_calls),
        attachments=message.attachments,
    )


def _stored_tool(tool: OfferedTool, known_schema: Any) -> OfferedTool:
    parameters = None if tool.parameters == known_schema else tool.parameters or {}
    return OfferedTool(as_text(tool.description), parameters)


# Tool calls


def _all_tool_calls(
    requested: list[ToolCall],
    model_calls: Sequence[_Call],
    exchanges: Sequence[Exchange],
    notes: Notes,
    response: Response,
    runs: Sequence[ToolRun],
    observed: Observed,
) -> tuple[ToolCall, ...]:
    """A turn's tool calls, once each: those that models requested, those seen to run and those the agent reports."""
    recorded = list(map(_recorded_call, _tool_exchanges(exchanges)))
    reported = list(map(_reported_call, response.tool_calls or ()))
    calls = [call for call in requested if not (call.newly_read or _is_reported_too(call, reported))]
    # Calls that ran keep the place and the arguments that they had when their take was recorded.
    for ran in (notes.tool_calls, recorded, reported, [call for call in requested if call.newly_read]):
        _merge(calls, ran)
    if runs:
        calls = _with_watched_runs(calls, runs, model_calls, exchanges)
    seen = [*recorded, *(run.call for run in runs)]
    names = {call.name for call in seen}
    seen += [call for call in notes.tool_calls if call.name not in names]
    return tuple(_as_they_ran(calls, seen, observed))


def _with_unasked_runs(turn: Turn, runs: list[ToolCall]) -> Turn:
    """The turn with those of the runs that add to its calls. An answer that was recorded alone brings its own."""
    calls = tuple(call for call in turn.tool_calls if not call.unasked)
    listed = [(call.name, call.arguments or {}) for call in calls]
    added = (run for run in (*turn.tool_calls, *runs) if run.unasked and (run.name, run.arguments) not in listed)
    return replace(turn, tool_calls=calls, unasked_runs=tuple(added))


def _as_they_ran(calls: list[ToolCall], seen: list[ToolCall], observed: Observed) -> Iterator[ToolCall]:
    """Set `not_run` and `ran_with` from the runs that aes saw, as a request proves neither a run nor its arguments."""
    runs = set(map(id, seen))
    listed = set(map(id, calls))
    unclaimed = sorted(seen, key=lambda run: id(run) in listed)  # First the runs that are not listed themselves.
    for call in calls:
        if call.by_provider or id(call) in runs:
            yield call
        elif run := _pop_first(unclaimed, functools.partial(_is_run_of, call, aliases=observed.get(call.name, ()))):
            yield call if run.arguments == (call.arguments or {}) else replace(call, ran_with=run.arguments)
        else:
            yield replace(call, not_run=True) if call.name in observed else call


def _with_watched_runs(
    calls: list[ToolCall], runs: Sequence[ToolRun], model_calls: Sequence[_Call], exchanges: Sequence[Exchange]
) -> list[ToolCall]:
    """Insert each run that is not among the calls where it began. The calls stay as they are, as digests hold them."""
    places = {id(exchange): place for place, exchange in enumerate(exchanges)}
    origins = defaultdict(list)  # For each tool, the places of the exchanges that asked for it or ran it.
    for model_call in model_calls:
        for tool in model_call.answer.tool_calls:
            origins[tool.name].append(places[id(model_call.exchange)])
    for exchange in _tool_exchanges(exchanges):
        origins[exchange.request.url].append(places[id(exchange)])
    placed = [(call, origins[call.name].pop(0) if origins[call.name] else math.inf) for call in calls]
    unmatched = [call for call in calls if not call.by_provider]
    for run in runs:
        if not _pop_first(unmatched, functools.partial(_is_run_of, ran=run.call)):
            begun = places.get(id(run.after), -1)
            earlier = [at for at, (_, place) in enumerate(placed) if place <= begun]
            placed.insert(earlier[-1] + 1 if earlier else 0, (run.call, begun))
    return [call for call, _ in placed]


def _is_run_of(asked: ToolCall, ran: ToolCall, aliases: Collection[str] = ()) -> bool:
    """Whether a run is of the requested call. `aliases` are the tool's names other than the one the model knows."""
    return ran.name in (asked.name, *aliases) and (
        not isinstance(asked.arguments, dict) or _is_passed_as(asked.arguments, ran.arguments)
    )


def _is_passed_as(asked: Any, ran: Any) -> bool:
    """Whether a requested value became `ran` on its way to a function, which fills in defaults and converts types."""
    if isinstance(asked, dict) and isinstance(ran, dict):
        return all(_is_passed_as(value, ran.get(name, value)) for name, value in asked.items())
    if isinstance(asked, list) and isinstance(ran, list):
        return len(asked) == len(ran) and all(map(_is_passed_as, asked, ran))
    return asked is None or bool(asked == ran) or str(asked) == str(ran) or _is_same_value(asked, ran)


def _is_same_value(asked: Any, ran: Any) -> bool:
    """Whether they are the same number or time. Text such as "007" is no number."""
    read = datetime.fromisoformat if isinstance(asked, str) else Decimal
    try:
        return read(str(asked)) == read(str(ran))
    except (ArithmeticError, ValueError):
        return False


def _is_reported_too(call: ToolCall, reported: list[ToolCall]) -> bool:
    """Whether the agent also reports a provider's call. Digests hold that report, so it is the one that stays."""
    return call.by_provider and any(_is_same_call(call, other) for other in reported)


def _merge(calls: list[ToolCall], ran: Iterable[ToolCall]) -> None:
    """Merge calls that ran into `calls`. One that a model asked for gets its result, and any other is appended."""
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


def _tool_exchanges(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """One exchange for each tool call. An MCP server may ask for input, and the client then sends the call again."""
    calls: list[Exchange] = []
    for exchange in exchanges:
        request = exchange.request
        if not request.calls_a_tool:
            continue
        goes_on = has_any(request.body, "inputResponses", "requestState")
        earlier = [at for at, call in enumerate(calls) if _awaits_input(call, request)] if goes_on else []
        if earlier:
            calls[earlier[0]] = exchange
        else:
            calls.append(exchange)
    return calls


def _awaits_input(earlier: Exchange, request: Request) -> bool:
    """Whether an MCP server answered an earlier sending of the same call by asking for input."""
    sent = earlier.request
    is_same_call = (
        "mcp" in sent.body and sent.url == request.url and sent.body["arguments"] == request.body["arguments"]
    )
    return is_same_call and as_object(dig(earlier.reply.json, "result")).get("resultType") == "input_required"


def _recorded_call(exchange: Exchange) -> ToolCall:
    outcome = exchange.reply.json or {}
    result = plain(next(iter(outcome.values()), None))
    if "mcp" in exchange.request.body and "result" in outcome:
        result = result_of(result.get("content")) or result.get("structuredContent", "")
    elif "raises" in outcome:
        result = f"{outcome['raises']['$type'].rpartition(':')[2]}: {', '.join(map(str, result['args']))}"
    return ToolCall(exchange.request.url, plain(exchange.request.body["arguments"]), result, answered=bool(outcome))


def _reported_call(call: Any) -> ToolCall:
    data = {"name": call} if isinstance(call, str) else as_object(jsonable(call))
    function = as_object(data.get("function")) or data
    if not isinstance(function.get("name"), str):
        raise AesError('each of Response.tool_calls needs a name: {"name": …, "arguments": …, "result": …}.')
    return ToolCall(
        name=function["name"],
        arguments=arguments_of(function.get("arguments", function.get("input", function.get("args")))),
        result=data.get("result"),
        answered=bool(data.get("answered", "result" in data)),
        by_provider=data.get("by_provider") is True,
        watched=data.get("watched") is True,
        kind=str(data.get("kind", "")),
        not_run=data.get("not_run") is True,
        ran_with=data.get("ran_with"),
        unasked=data.get("unasked") is True,
    )


# Blind spots

_REPORT = "Have the agent report what it did with aes.Response(tool_calls=…, usage=…)"
_WATCH = "List the tools in watched_tools, so that aes sees whether they run"
_OFFER = "Offer the tools through the model's API, so that aes sees each call"
_SEVERAL_CALLS = "multi_tool_use.parallel"
"""A tool that OpenAI's models make up, to wrap their calls of real ones."""
_RECIPIENT = re.compile(r'"recipient_name": ?"(?:functions\.)?([\w-]+)"')


def _with_blind_spots(
    turn: Turn, calls: Sequence[_Call], response: Response, noted: Sequence[BlindSpot], observed: Collection[str]
) -> Turn:
    """The turn with the blind spots that the agent's own report leaves. A report of usage may replace the turn's."""
    output = turn.text if calls else ""
    spots = [spot for call in calls for spot in _spots_of_call(call, output, observed)]
    if isinstance(response.tool_calls, list) or response.tool_calls:
        spots = list(_after_report(spots, Hidden.TOOL_CALLS))
    if response.metadata == UNREPORTED_TOOLS:
        spots.append(
            BlindSpot(
                "this agent does not report its tool calls", "An http agent's file can name them with `tool_calls`"
            )
        )
    spots += noted
    if response.usage is not None and any(Hidden.USAGE in spot.hides for spot in spots):
        spots = list(_after_report(spots, Hidden.USAGE))
        usage = _no_less_than_seen(_reported_usage(response.usage), turn.model_calls)
        turn = replace(turn, usage=usage, reports_usage=True)
    # Those that came with a recorded answer are what was left after the agent's report.
    if BLIND_SPOTS in turn.metadata:
        spots += convert(turn.metadata.pop(BLIND_SPOTS), list[BlindSpot])
    return replace(turn, blind_spots=tuple(dict.fromkeys(spots)))


def _after_report(spots: Iterable[BlindSpot], reported: Hidden) -> Iterator[BlindSpot]:
    """The blind spots that are left once the agent has reported this.

    The agent's list of its tool calls counts as complete, except for a tool that the model is seen to name.
    """
    for spot in spots:
        if spot.names and reported is Hidden.TOOL_CALLS:
            yield replace(spot, low_confidence=True)
        elif hides := tuple(each for each in spot.hides if each is not reported):
            yield replace(spot, hides=hides)


def _hiding(tools: Iterable[str], reason: str, remedy: str = _WATCH, *, is_sure: bool = True) -> Iterator[BlindSpot]:
    """The blind spot that hides these tools, if there are any. `{tools}` in the reason stands for their names."""
    names = tuple(sorted(tools))
    if names:
        yield BlindSpot(reason.replace("{tools}", ", ".join(names)), remedy, names=names, low_confidence=not is_sure)


def _spots_of_call(call: _Call, output: str, observed: Collection[str]) -> Iterator[BlindSpot]:
    answer = call.answer
    request = call.exchange.request
    if answer.unread:
        reason = f"aes cannot read the model's response from {address(request)}"
        if not providers.is_chat(request) and providers.is_model_call(request):
            yield BlindSpot(reason, _REPORT, (Hidden.USAGE,))
            return
        yield BlindSpot(reason, _REPORT, (Hidden.TOOL_CALLS, Hidden.USAGE))
        named = _NAME_IN_DATA.findall(b"".join(call.exchange.reply.chunks()).decode(errors="replace"))
        yield from _hiding(set(named).difference(observed), f"{reason}, which names the tool", is_sure=False)
    seen = {*observed, *(tool.name for tool in answer.tool_calls)}
    # Some servers put the whole of a reply in its reasoning.
    if text := answer.text or ("" if answer.tool_calls else answer.reasoning):
        yield from calls_in_text(text, output, seen, has_native_tools=call.offers_tools)
    for tool in answer.tool_calls:
        if tool.name.endswith(_SEVERAL_CALLS):
            reason = f"the model calls tools through {tool.name}, and aes cannot see whether the agent runs them"
            yield from _hiding(set(_RECIPIENT.findall(dumps(tool.arguments))) - seen, reason)


def _spots_of_services(exchanges: Sequence[Exchange]) -> Iterator[BlindSpot]:
    """Yield a blind spot for each post of an agent that has called no model. Its work may be done at the other end."""
    for request in (exchange.request for exchange in exchanges):
        if request.kind is Kind.HTTP and request.method not in ("GET", "HEAD", "OPTIONS"):
            yield BlindSpot(f"aes saw no model call, and the agent may work through {address(request)}", _REPORT)


def _spots_of_children(calls: Sequence[_Call], turn: Turn, observed: Collection[str]) -> Iterator[BlindSpot]:
    """Yield the blind spots for watched tools that the model's code may have called in a child process."""
    unlisted = set(observed).difference(call.name for call in turn.tool_calls)
    for call in calls:
        written, _ = _tools_named_in(call.answer.text, turn.text, has_native_tools=call.offers_tools)
        reason = "the model calls {tools} in its text, and the agent started a process that may run that"
        yield from _hiding(written & unlisted, reason, "Run the model's code in the agent's own process")


def calls_in_text(text: str, answer: str, seen: set[str], *, has_native_tools: bool) -> Iterator[BlindSpot]:
    """The blind spots for tools, other than those `seen`, that a model calls in its text. `answer` is the turn's."""
    sure, possible = _tools_named_in(text, answer, has_native_tools=has_native_tools)
    unseen = "and aes cannot see whether the agent runs that"
    yield from _hiding(sure - seen, f"the model calls {{tools}} in its text, {unseen}")
    yield from _hiding(possible - seen, f"the model's text may be a call of it, {unseen}", is_sure=False)


# Tool calls that a model writes in its text, where no API marks them

_NAME = r"[A-Za-z_][\w-]{0,99}"
_QUALIFIED = rf"(?:\w{{1,99}}[.:]){{0,5}}({_NAME})"
_ANNOUNCED = [
    # ReAct and its kin, as in `Action: refund`.
    re.compile(r"(?im)^[\W\d]{0,6}(?:action|tool|function|tool[ _]call|(?-i:CALL))[*_]{0,2}:"
               rf"[ *`\"']{{0,5}}{_QUALIFIED}"
               r"[*`\"']{0,3}[ \t]{0,9}(?:$|[(\[{:,|]|\w{1,99}=|\d|with\b)"),
    re.compile(rf"(?m)^[\W\d]{{0,6}}(?:CALL|TOOL|RUN|USE|ACTION|INVOKE|EXECUTE)(?:_TOOL)? {_QUALIFIED}"),
    # The tags of chat templates.
    re.compile(rf"<(?:\w{{1,20}}:)?(?:function=|(?:invoke|tool|function|tool_call|tool_use) name=[\"']){_QUALIFIED}"),
    re.compile(rf"(?:<(?:tool_name|tool|action|function|tool_call)>|\[TOOL_CALLS\]|to=functions\.)\s{{0,9}}{_QUALIFIED}"),
    # JSON with a name and arguments, in either order.
    re.compile(rf"""["'](?:name|tool|tool_name|function|action)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']\s{{0,9}},"""
               r"""\s{0,99}["'](?:arguments|args|parameters|params|input|action_input|tool_input)["']"""),
    re.compile(rf"""["'](?:arguments|args|parameters)["']\s{{0,9}}:\s{{0,9}}\{{[^{{}}]{{0,999}}\}}\s{{0,9}},\s{{0,99}}"""
               rf"""["'](?:name|tool)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
    re.compile(rf"""["'](?:tool|tool_name)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
]  # fmt: skip
_CODE = re.compile(r"(?<![\w.])([A-Za-z_]\w{0,99})\((?!e?s\))")
_DEFINED = re.compile(r"\b(?:def|class|function|import|as)[ \t]+(\w+(?:, ?\w+){0,99})")
_POSSIBLE = [
    re.compile(r"\.([A-Za-z_]\w{0,99})\("),
    re.compile(rf"(?<![\w-])({_NAME})(?:\[[^\]\s]| ?\{{| \(\w{{1,99}} ?=)"),
    re.compile(rf"""["'](?:name|function|action|command|call|method|type)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
    re.compile(rf"""\{{\s{{0,99}}["']({_NAME})["']\s{{0,9}}:\s{{0,9}}\{{"""),
    re.compile(rf"<({_NAME})[ />]"),
    re.compile(rf"(?m)^[ \t]{{0,9}}(?:[/!@]|\[\[?|(?:name|tool|action|function|command): ?)({_NAME})"),
]  # fmt: skip
_CHOICE = re.compile(
    r"""(?i)["']\w{0,30}?(?:tool|action|function|step|command|operation)\w{0,30}["']\s{0,9}:\s{0,9}"""
    r"""(["'][\w.-]{1,99}["']|\[[^\[\]{}]{0,999}\])"""
)
"""A field of a structured answer that says what to do next, with one name or a list of them."""
_BARE = re.compile(rf"(?m)^[ \t`$]{{0,9}}({_NAME})(?::?(?: [^\s.!?]{{1,99}}){{0,3}})[ \t`]{{0,9}}$")
"""A short line that starts with a name and is no sentence, as a command or a router's choice is."""
_NO_TOOLS = frozenset((*dir(builtins), *keyword.kwlist, "final_answer", "Final", "Finish", "finish", "none"))
_NAME_IN_DATA = re.compile(rf"""(?i)(?:name|function|tool|action)\\?"\s{{0,9}}:\s{{0,9}}\\?"({_NAME})""")
"""Whatever a reply that no decoder reads may name as a tool."""


def _tools_named_in(text: str, answer: str, *, has_native_tools: bool) -> tuple[set[str], set[str]]:
    """The tools that a model's text surely calls, and those that it possibly calls.

    A possible call has a form that is also code for the user, data or markup, so it counts only if a tool has that
    name. `answer` is the agent's: text that it passed on to the user, it most likely did not run. A model that is
    offered tools through its API has no written call run, unless the agent keeps that text from the user.
    """
    announced = {name for pattern in _ANNOUNCED for name in pattern.findall(text)}
    in_code = set(_CODE.findall(text)) if "(" in text else set()
    possible = {name for pattern in _POSSIBLE for name in pattern.findall(text)}
    stripped = text.strip()
    is_passed_on = stripped in answer
    if not is_passed_on:
        possible.update(name for chosen in _CHOICE.findall(text) for name in re.findall(rf"({_NAME})[\"']", chosen))
        if not has_native_tools:
            possible.update(_BARE.findall(text))
    sure = set() if is_passed_on and has_native_tools else set(announced)
    if in_code and not has_native_tools:
        is_one_call = _CODE.match(stripped) and stripped.endswith(")") and "\n" not in stripped
        defined = {name.strip() for names in _DEFINED.findall(text) for name in names.split(",")}
        sure.update(name for name in in_code - defined if is_one_call or f"{name}(" not in answer)
    sure -= _NO_TOOLS
    return sure, (announced | in_code | possible) - sure
