"""From exchanges, and what the agent reports, to a transcript."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from aes import providers
from aes.agents.base import Notes
from aes.core.errors import AesError
from aes.core.exchange import Exchange, Reply, Request
from aes.core.simulation import Persona, Simulation, in_words
from aes.core.text import as_text, jsonable
from aes.core.transcript import (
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
from aes.providers.prompt import Prompt
from aes.runner.trial.blind_spots import Asked, blind_spots, run_elsewhere, without
from aes.runner.trial.requests import RequestLog
from aes.runner.trial.tool_calls import all_calls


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
