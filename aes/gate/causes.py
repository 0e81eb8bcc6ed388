"""Why cases were recorded again: what their agent now tells the model that it did not before."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Exchange, Kind, Request
from aes.core.result import Drift, Key
from aes.providers.prompt import Prompt
from aes.recording.drift import code_changed, prompt_drifts
from aes.recording.match import Matcher
from aes.recording.take import Recording, Take

BodyToShow = Callable[[Request], Any]
"""Gives a request's body without what is ignored or must be hidden."""

_ALIKE = 0.5
"""The share of their words by which two later prompts are taken for one that was edited, and not for two agents'."""


class Cause(Struct, frozen=True):
    what: str
    lines: tuple[str, ...]
    """The changed lines, each starting with `- ` or `+ `."""
    cases: tuple[Key, ...]


def causes(old: Mapping[Key, Recording], new: Mapping[Key, Recording], to_show: BodyToShow) -> list[Cause]:
    """Each change to a prompt, a model or a tool once, the one that reaches most cases first.

    Every case of `new` is in `old`. What follows from a model's answer, such as a later message, is no cause.
    """
    cases: dict[Drift, dict[Key, None]] = defaultdict(dict)
    for key, recording in new.items():
        for drift in _drifts(old[key].takes[0], recording.takes[0], to_show):
            cases[Drift(drift.cause, drift.lines)][key] = None
    found = [Cause(drift.cause, drift.lines, tuple(keys)) for drift, keys in cases.items()]
    return sorted(found, key=lambda cause: -len(cause.cases))


def _drifts(old: Take, new: Take, to_show: BodyToShow) -> Iterator[Drift]:
    matcher = Matcher(_times(old), _times(new), model_api=True)
    before = _prompts(old, to_show)
    after = _prompts(new, to_show)
    if before and after:
        yield from prompt_drifts(before[0], after[0], matcher)
    for prompt in after[1:]:
        nearest = max(before[1:], key=lambda was: _likeness(was, prompt), default=None)
        if nearest and _likeness(nearest, prompt) >= _ALIKE:
            yield from prompt_drifts(nearest, prompt, matcher)
    old_code = _tool_code(old)
    for name, code in _tool_code(new).items():
        if old_code.get(name, code) != code:
            yield code_changed(name)


def _prompts(take: Take, to_show: BodyToShow) -> list[Prompt]:
    """The first call with each model, system prompt and set of tools. Only the very first keeps its messages."""
    firsts: dict[tuple[str, ...], Request] = {}
    for exchange in _of_the_agent(take, Kind.HTTP):
        if prompt := providers.read_prompt(exchange.request):
            firsts.setdefault((prompt.model, prompt.system, *prompt.tools), exchange.request)
    is_simulated = any(exchange.channel is Channel.SIMULATOR for exchange in take.exchanges)
    prompts: list[Prompt] = []
    for request in firsts.values():
        if prompt := providers.read_prompt(replace(request, body=to_show(request))):
            messages = () if prompts or is_simulated else prompt.messages
            # The id of the response that a call continues is new in every trial.
            options = {name: value for name, value in prompt.options.items() if not name.startswith("previous_")}
            prompts.append(replace(prompt, messages=messages, options=options))
    return prompts


def _likeness(old: Prompt, new: Prompt) -> float:
    before, after = ([prompt.model, *prompt.system.split(), *prompt.tools] for prompt in (old, new))
    return difflib.SequenceMatcher(None, before, after).quick_ratio()


def _tool_code(take: Take) -> dict[str, object]:
    calls = (exchange.request for exchange in _of_the_agent(take, Kind.TOOL))
    return {call.url: call.body.get("code") for call in calls if isinstance(call.body, dict)}


def _of_the_agent(take: Take, kind: Kind) -> Iterator[Exchange]:
    return (each for each in take.exchanges if each.channel is Channel.AGENT and each.request.kind is kind)


def _times(take: Take) -> list[datetime]:
    return [datetime.fromisoformat(time) for time in (take.at, take.since) if time]
