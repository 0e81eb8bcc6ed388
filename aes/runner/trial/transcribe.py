"""From exchanges, and what the agent reports, to a transcript."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from aes import providers
from aes.agent.base import Notes
from aes.data.exchange import Exchange, Kind, Reply, Request
from aes.data.simulation import Persona, Simulation, in_words
from aes.data.text import as_text, jsonable
from aes.data.transcript import (
    BLIND_SPOTS,
    NO_USAGE,
    BlindSpot,
    Hidden,
    ModelCall,
    Response,
    SentRequest,
    Span,
    ToolCall,
    ToolRun,
    Transcript,
    Turn,
    Usage,
)
from aes.data.values import plain
from aes.errors import AesError
from aes.providers.prompt import Prompt, arguments_of, result_of
from aes.runner.trial.blind_spots import Asked, blind_spots, run_elsewhere, without
from aes.runner.trial.requests import RequestLog


class Transcriber:
    """`in_sight` names the tools whose every run by this agent is seen. `invented` is the tape policy's."""

    def __init__(
        self, simulation: Simulation | None = None, in_sight: Collection[str] = (), invented: Reply | None = None
    ) -> None:
        self._in_sight = in_sight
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
        if exchanges or notes.tool_calls or response.tool_calls:
            tool_calls = _with_those_run(tool_calls, exchanges, notes, response)
        if runs:
            tool_calls = _with_those_watched(tool_calls, runs, asked, exchanges)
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
        if has_children and self._in_sight:
            noted = [*noted, *run_elsewhere(asked, turn, self._in_sight)]
        if asked or noted or metadata:
            turn = _with_blind_spots(turn, asked, response, noted, self._in_sight)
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
    turn: Turn, asked: Sequence[Asked], response: Response, noted: Sequence[BlindSpot], in_sight: Collection[str]
) -> Turn:
    found = [*blind_spots(asked, response, turn.text, in_sight), *noted]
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


def _with_those_run(
    asked: list[ToolCall], exchanges: Sequence[Exchange], notes: Notes, response: Response
) -> list[ToolCall]:
    """The calls that models asked for, and those that were seen to run or that the agent reports."""
    recorded = [_recorded(exchange) for exchange in _last_rounds(exchanges)]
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
    if asked.name != ran.name:
        return False
    return not isinstance(asked.arguments, dict) or _is_passed_as(asked.arguments, ran.arguments)


def _is_passed_as(asked: Any, ran: Any) -> bool:
    """On the way to a function, defaults are filled in, and values are given their declared types."""
    if isinstance(asked, dict) and isinstance(ran, dict):
        return all(_is_passed_as(value, ran.get(name, value)) for name, value in asked.items())
    if isinstance(asked, list) and isinstance(ran, list):
        return len(asked) == len(ran) and all(map(_is_passed_as, asked, ran))
    return bool(asked == ran) or str(asked) == str(ran)


def _add_asked(calls: list[ToolCall], asked: Iterable[ToolCall]) -> None:
    """A provider may report one of its own calls again, once it has run."""
    for call in asked:
        reported = [earlier.id if earlier.by_provider else "" for earlier in calls] if call.by_provider else []
        if call.id and call.id in reported:
            calls[reported.index(call.id)] = call
        else:
            calls.append(call)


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
        if not _is_tool_call(request):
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


def _is_tool_call(request: Request) -> bool:
    """An MCP client also reads resources and prompts."""
    return request.kind is Kind.TOOL and request.body.get("mcp", "tools/call") == "tools/call"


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
    )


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
