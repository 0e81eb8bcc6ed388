"""The blind spots of one turn: where the agent may have done something that the transcript lacks."""

import re
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Exchange
from aes.core.text import dumps
from aes.core.transcript import UNREPORTED_TOOLS, BlindSpot, Hidden, ModelCall, Response, Turn
from aes.recording.drift import address
from aes.runner.trial.written_calls import names_in_data, written_calls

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
            yield BlindSpot(f"{reason}, which names the tool", _WATCH, names=tuple(sorted(named)), faint=True)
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
        yield BlindSpot(reason, _WATCH, names=tuple(possible), faint=True)


def _after_report(spot: BlindSpot) -> BlindSpot | None:
    """The agent's own list of its calls is taken as whole, except for a tool that the model is seen to name."""
    if spot.names:
        return replace(spot, faint=True)
    return next(iter(without([spot], Hidden.TOOL_CALLS)), None)
