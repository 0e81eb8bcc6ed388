"""From exchanges, and what the agent reports, to a transcript."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import Struct, convert
from msgspec.structs import replace

from aes import providers
from aes.core.case import Persona, Simulation, in_words
from aes.core.errors import AesError
from aes.core.exchange import Exchange, Reply, Request
from aes.core.text import as_text, dumps, jsonable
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
    Response,
    SentRequest,
    Span,
    ToolCall,
    ToolRun,
    Transcript,
    Turn,
    Usage,
    without_binary,
)
from aes.core.values import plain
from aes.providers.api import Prompt, arguments_of, result_of
from aes.recording.drift import address


class Transcriber:
    """`observed` names the tools whose every run by this agent is seen. `invented` is the tape policy's."""

    def __init__(
        self, observed: Mapping[str, str], simulation: Simulation | None = None, invented: Reply | None = None
    ) -> None:
        self._observed = observed
        self._invented = invented
        self.turns: list[Turn] = []
        self._simulation = simulation
        self._requests = RequestLog()
        self._systems: dict[str, int] = {}
        """Each system prompt, and its place among them."""
        self._schemas: dict[str, Any] = {}
        self._transcript: Transcript | None = None

    def transcript(self, printed: str = "") -> Transcript:
        if self._transcript is None:
            self._transcript = self._so_far()
        return replace(self._transcript, printed=printed) if printed else self._transcript

    def _so_far(self) -> Transcript:
        simulation = self._simulation
        return Transcript(
            turns=tuple(self.turns),
            system_prompts=tuple(self._systems),
            tool_schemas=self._schemas,
            tool_lists=self._requests.tool_lists(self._schemas),
            request_options=self._requests.options(),
            persona=_persona_text(simulation.persona) if simulation else "",
            goal=simulation.goal.objective if simulation else "",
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
        """Add a turn. `noted` and `runs` hold the blind spots and the watched calls that its exchanges do not show."""
        self._transcript = None
        metadata = jsonable(response.metadata) if response.metadata else {}
        if not isinstance(metadata, dict):
            raise AesError("Response.metadata is a mapping. Give its value a key.")
        asked, tool_calls = self._model_calls(exchanges)
        refused_prompt = providers.read_prompt(refused) if refused else None
        if refused_prompt:
            self._read(refused_prompt, tool_calls)
        if exchanges or runs or notes.tool_calls or response.tool_calls:
            tool_calls = all_calls(tool_calls, asked, exchanges, notes, response, runs, self._observed)
        turn = Turn(
            input=message,
            output=response.output,
            model_calls=tuple([each.call for each in asked]),
            tool_calls=tuple(tool_calls),
            reasoning=tuple(notes.reasoning),
            usage=Usage.total([each.call.usage for each in asked]) if asked else _reported_usage(response.usage),
            seconds=seconds,
            state=jsonable(response.state),
            metadata=metadata,
            spans=spans,
            refused_request=self._sent(refused_prompt) if refused_prompt else None,
        )
        if has_children and self._observed:
            noted = [*noted, *run_elsewhere(asked, turn, self._observed)]
        if asked or noted or metadata:
            turn = _with_blind_spots(turn, asked, response, noted, self._observed)
        self.turns.append(turn)

    def _model_calls(self, exchanges: Sequence[Exchange]) -> tuple[list[Asked], list[ToolCall]]:
        """The model calls among the exchanges, and the tool calls that they ask for."""
        asked: list[Asked] = []
        tool_calls: list[ToolCall] = []
        invented: Sequence[ToolCall] = ()
        for exchange in exchanges:
            if prompt := providers.read_prompt(exchange.request):
                self._read(prompt, tool_calls)
            call = providers.read_call(exchange)
            if call and not (exchange.request.method == "GET" and _is_fetched_again(call, asked)):
                asked.append(Asked(exchange, replace(call, request=self._sent(prompt)), bool(prompt and prompt.tools)))
                _add_asked(tool_calls, call.tool_calls)
                if exchange.reply is self._invented:
                    invented = call.tool_calls
        if invented:  # One that the agent answered has been replaced by a copy with its result.
            tool_calls = [call for call in tool_calls if not any(call is each for each in invented)]
        return asked, tool_calls

    def _sent(self, prompt: Prompt | None) -> SentRequest | None:
        return self._requests.add(prompt, self._systems.get(as_text(prompt.system)) if prompt else None)

    def _read(self, prompt: Prompt, calls: list[ToolCall]) -> None:
        """A tool's result shows only in the next request to the model."""
        if prompt.system:
            self._systems.setdefault(as_text(prompt.system), len(self._systems))
        self._schemas.update((as_text(name), tool.parameters) for name, tool in prompt.tools.items() if tool.parameters)
        waiting = [index for index, call in enumerate(calls) if not (call.answered or call.by_provider)]
        results = [message for message in prompt.messages if message.role == "tool"] if waiting else []
        # From the end, as some servers give every call the same id, or none.
        for index in reversed(waiting):
            call = calls[index]
            for at in range(len(results) - 1, -1, -1):
                result = results[at]
                if as_text(result.call_id) == call.id if call.id else result.tool == call.name:
                    calls[index] = replace(call, result=results.pop(at).content, answered=True)
                    break


def _persona_text(persona: Persona) -> str:
    facts = {"Manner": persona.traits, "Tells": persona.tells, "Hides": persona.hides}
    return "\n".join([persona.description, *(f"{name}: {in_words(fact)}" for name, fact in facts.items() if fact)])


def _is_fetched_again(call: ModelCall, earlier: list[Asked]) -> bool:
    answer = (call.text, call.tool_calls, call.usage)
    return any(answer == (each.call.text, each.call.tool_calls, each.call.usage) for each in earlier)


def _with_blind_spots(
    turn: Turn, asked: Sequence[Asked], response: Response, noted: Sequence[BlindSpot], observed: Collection[str]
) -> Turn:
    found = [*blind_spots(asked, response, turn.text, observed), *noted]
    if response.usage is not None and any(Hidden.USAGE in spot.hides for spot in found):
        found = without(found, Hidden.USAGE)
        usage = _no_less_than_seen(_reported_usage(response.usage), turn.model_calls)
        turn = replace(turn, usage=usage, reports_usage=True)
    # Those that came with a recorded answer are what was left after the agent's report.
    found += convert(turn.metadata.pop(BLIND_SPOTS, []), list[BlindSpot])
    return replace(turn, blind_spots=tuple(dict.fromkeys(found))) if found else turn


def _no_less_than_seen(reported: Usage, calls: Sequence[ModelCall]) -> Usage:
    figures = {}
    for name in ("input_tokens", "output_tokens", "cost"):
        if (figure := getattr(reported, name)) is not None:
            figures[name] = max(figure, sum(getattr(call.usage, name) or 0 for call in calls))
    return replace(reported, **figures)


def _add_asked(calls: list[ToolCall], asked: Iterable[ToolCall]) -> None:
    """A provider may report one of its own calls again, once it has run."""
    for call in asked:
        reported = [earlier.id if earlier.by_provider else "" for earlier in calls] if call.by_provider else []
        if call.id and call.id in reported:
            calls[reported.index(call.id)] = call
        else:
            calls.append(call)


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
            tokens = [None if figure is None else int(figure) for figure in figures[:2]]
            return Usage(tokens[0], tokens[1], cost=figures[2], calls=1)
    raise AesError('Response.usage holds numbers: {"input_tokens": …, "output_tokens": …, "cost": …}.')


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


_REPORT = "Have the agent report what it did with aes.Response(tool_calls=…, usage=…)"
_WATCH = "List the tools in watched_tools, so that aes sees whether they run"
_UNREPORTED = BlindSpot(
    "this agent does not report its tool calls", "An http agent's file can name them with `tool_calls`"
)
_SEVERAL_CALLS = "multi_tool_use.parallel"
"""A tool that OpenAI's models make up, to wrap their calls of real ones."""
_RECIPIENT = re.compile(r'"recipient_name": ?"(?:functions\.)?([\w-]+)"')


class Asked(Struct, frozen=True):
    """A model call, with the exchange that it was read from."""

    exchange: Exchange
    call: ModelCall
    offers_tools: bool


def blind_spots(asked: Sequence[Asked], response: Response, answer: str, observed: Collection[str]) -> list[BlindSpot]:
    """`observed` names the tools whose every run aes sees: those that are marked or watched."""
    found = [spot for each in asked for spot in _of_call(each, answer, observed)]
    if isinstance(response.tool_calls, list) or response.tool_calls:
        found = [spot for each in found if (spot := _after_report(each))]
    if response.metadata == UNREPORTED_TOOLS:
        found.append(_UNREPORTED)
    return list(dict.fromkeys(found))


def run_elsewhere(asked: Sequence[Asked], turn: Turn, observed: Collection[str]) -> Iterator[BlindSpot]:
    """For an agent that started a process, where the model's code may have called a tool that is watched only here."""
    listed = {call.name for call in turn.tool_calls}
    for each in asked:
        written = written_calls(each.call.text, turn.text, has_native_tools=each.offers_tools)
        if names := sorted(written.sure.intersection(observed) - listed):
            reason = (
                f"the model calls {', '.join(names)} in its text, and the agent started a process that may run that"
            )
            yield BlindSpot(reason, "Run the model's code in the agent's own process", names=tuple(names))


def without(spots: Sequence[BlindSpot], hidden: Hidden) -> list[BlindSpot]:
    """The blind spots that are left once the agent has reported this."""
    narrowed = (replace(spot, hides=tuple(each for each in spot.hides if each is not hidden)) for spot in spots)
    return [spot for spot in narrowed if spot.hides]


def _of_call(asked: Asked, answer: str, observed: Collection[str]) -> Iterator[BlindSpot]:
    call = asked.call
    request = asked.exchange.request
    if call.unread:
        reason = f"aes cannot read the model's response from {address(request)}"
        if not providers.is_chat(request) and providers.is_model_call(request):
            yield BlindSpot(reason, _REPORT, (Hidden.USAGE,))
            return
        yield BlindSpot(reason, _REPORT, (Hidden.TOOL_CALLS, Hidden.USAGE))
        text = b"".join(asked.exchange.reply.chunks()).decode(errors="replace")
        if named := names_in_data(text).difference(observed):
            yield BlindSpot(f"{reason}, which names the tool", _WATCH, names=tuple(sorted(named)), low_confidence=True)
    seen = {*observed, *(tool.name for tool in call.tool_calls)}
    if call.text:
        yield from calls_in_text(call.text, answer, seen, has_native_tools=asked.offers_tools)
    elif call.reasoning and not call.tool_calls:  # Some servers put the whole of a reply there.
        yield from calls_in_text(call.reasoning, answer, seen, has_native_tools=asked.offers_tools)
    for tool in call.tool_calls:
        if tool.name.endswith(_SEVERAL_CALLS):
            reason = f"the model calls tools through {tool.name}, and aes cannot see whether the agent runs them"
            if names := sorted(set(_RECIPIENT.findall(dumps(tool.arguments))) - seen):
                yield BlindSpot(reason, _WATCH, names=tuple(names))


def calls_in_text(text: str, answer: str, seen: set[str], *, has_native_tools: bool) -> Iterator[BlindSpot]:
    """For the tools, other than those `seen`, that a model calls in its text. `answer` is the turn's."""
    written = written_calls(text, answer, has_native_tools=has_native_tools)
    if sure := sorted(written.sure - seen):
        reason = f"the model calls {', '.join(sure)} in its text, and aes cannot see whether the agent runs that"
        yield BlindSpot(reason, _WATCH, names=tuple(sure))
    if possible := sorted(written.possible - seen):
        reason = "the model's text may be a call of it, and aes cannot see whether the agent runs that"
        yield BlindSpot(reason, _WATCH, names=tuple(possible), low_confidence=True)


def _after_report(spot: BlindSpot) -> BlindSpot | None:
    """The agent's own list of its calls is taken as whole, except for a tool that the model is seen to name."""
    if spot.names:
        return replace(spot, low_confidence=True)
    return next(iter(without([spot], Hidden.TOOL_CALLS)), None)


T = TypeVar("T")


class _EarlierCall(Struct, frozen=True):
    number: int
    opening: str
    messages: tuple[Message, ...]


class RequestLog:
    """The requests of one trial. Their system prompts, tools and options are each kept once, and named by place."""

    def __init__(self) -> None:
        self._calls = 0
        self._options: list[dict[str, Any]] = []
        self._tool_lists: list[dict[str, OfferedTool]] = []
        self._previous: _EarlierCall | None = None
        self._latest_by_opening: dict[str, _EarlierCall] = {}
        """The latest call of each conversation. An agent's calls may take turns with its sub-agents'."""

    def add(self, prompt: Prompt | None, system: int | None) -> SentRequest | None:
        """Call it for each model call, with None where the request was not read. `system` is its prompt's place."""
        self._calls += 1
        if prompt is None:
            return None
        opening = as_text(prompt.messages[0].content) if prompt.messages else ""
        earlier = self._latest_by_opening.get(opening, self._previous)
        messages = _as_changes(prompt.messages, earlier.messages if earlier else ())
        continues = 0
        if earlier and any(isinstance(message, tuple) for message in messages):
            continues = earlier.number
            del self._latest_by_opening[earlier.opening]
        self._previous = _EarlierCall(self._calls, opening, prompt.messages)
        self._latest_by_opening[opening] = self._previous
        return SentRequest(
            options=_place_in(self._options, {"model": prompt.model, **prompt.options}),
            system=system,
            tools=_place_in(self._tool_lists, prompt.tools) if prompt.tools else None,
            continues=continues,
            messages=messages,
        )

    def options(self) -> tuple[dict[str, Any], ...]:
        return tuple(map(without_binary, self._options)) if self._options else ()

    def tool_lists(self, schemas: Mapping[str, Any]) -> tuple[dict[str, OfferedTool], ...]:
        """A tool's parameters are left out where they are those in `schemas`, which the transcript has already."""
        if not self._tool_lists:
            return ()
        return tuple(
            {as_text(name): _sent_tool(tool, schemas.get(name)) for name, tool in tools.items()}
            for tools in self._tool_lists
        )


def _place_in(known: list[T], value: T) -> int:
    """The value's index in the list, to which it is added if it is new."""
    for index in reversed(range(len(known))):
        if known[index] == value:
            return index
    known.append(value)
    return len(known) - 1


def _as_changes(messages: Sequence[Message], earlier: Sequence[Message]) -> tuple[Message | tuple[int, int], ...]:
    """The messages, with each stretch that the earlier request had too as its start and end there."""
    changes: list[Message | tuple[int, int]] = []
    position = 0
    if earlier and messages[: len(earlier)] == earlier:
        position = len(earlier)
        changes.append((0, position))
    # Otherwise the agent has dropped or rewritten some of its history.
    for message in messages[position:]:
        try:
            found = earlier.index(message, position)
        except ValueError:
            changes.append(_sent_message(message))
            continue
        position = found + 1
        last = changes[-1] if changes else None
        if isinstance(last, tuple) and last[1] == found:
            changes[-1] = (last[0], position)
        else:
            changes.append((found, position))
    return tuple(changes)


def _sent_message(message: Message) -> Message:
    return Message(
        role=as_text(message.role),
        content=without_binary(message.content),
        tool=as_text(message.tool),
        tool_calls=tuple(ToolCall(as_text(call.name), without_binary(call.arguments)) for call in message.tool_calls),
        attachments=message.attachments,
    )


def _sent_tool(tool: OfferedTool, known_schema: Any) -> OfferedTool:
    parameters = None if tool.parameters == known_schema else tool.parameters or {}
    return OfferedTool(as_text(tool.description), parameters)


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


class WrittenCalls(Struct, frozen=True):
    """The names of tools that a text calls."""

    sure: frozenset[str] = frozenset()
    """It is written as a call, for the agent to run."""
    possible: frozenset[str] = frozenset()
    """It is a call only if a tool has that name: the same form is also code for the user, data or markup."""


def written_calls(text: str, answer: str, *, has_native_tools: bool) -> WrittenCalls:
    """What a model's text calls. `answer` is the agent's: what it passed on to the user, it most likely did not run.

    A model that is offered tools through its API has no call of its own syntax run, unless the agent keeps it back.
    """
    announced = {name for pattern in _ANNOUNCED for name in pattern.findall(text)}
    in_code = set(_CODE.findall(text)) if "(" in text else set()
    possible = {name for pattern in _POSSIBLE for name in pattern.findall(text)}
    is_passed_on = text.strip() in answer
    if not is_passed_on:
        possible.update(name for chosen in _CHOICE.findall(text) for name in re.findall(rf"({_NAME})[\"']", chosen))
    if not is_passed_on and not has_native_tools:
        possible.update(_BARE.findall(text))
    sure = set() if is_passed_on and has_native_tools else set(announced)
    if not has_native_tools:
        is_one_call = bool(_CODE.match(text.strip())) and text.strip().endswith(")") and "\n" not in text.strip()
        defined = {name.strip() for names in _DEFINED.findall(text) for name in names.split(",")}
        sure.update(name for name in in_code - defined if is_one_call or f"{name}(" not in answer)
    sure -= _NO_TOOLS
    return WrittenCalls(frozenset(sure), frozenset((announced | in_code | possible) - sure))


def names_in_data(text: str) -> frozenset[str]:
    """Whatever a reply that no decoder reads may name as a tool."""
    return frozenset(re.findall(rf"""(?i)(?:name|function|tool|action)\\?"\s{{0,9}}:\s{{0,9}}\\?"({_NAME})""", text))
