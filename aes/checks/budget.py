"""Limits on time, tokens, money and steps. A figure that was not reported is unknown, never zero."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from aes.checks.check import Check, Evidence, Layer, all_of, as_item, as_limit, blind_spot_for, unknown_behind
from aes.core.fields import Count, Form, Positive, if_text, short_for
from aes.core.text import count
from aes.core.transcript import BlindSpot, Hidden, Usage
from aes.core.verdict import Verdict

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0}
_UNCOUNTED = BlindSpot(
    "the agent used a model, and only its answers are seen", "Use `replay: calls`, or limit `tools.max_calls`"
)


def _seconds(text: str) -> Any:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|min)", text.lower())
    return float(match[1]) * _UNITS[match[2]] if match else text


class _Budget(Check):
    layer = Layer.PROCESS
    survives_redaction = True


class MaxLatency(_Budget):
    """The agent took at most this many seconds. `500ms` and `2min` work too."""

    max_latency: Annotated[Positive, if_text(_seconds)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        seconds = [turn.seconds for turn in evidence.turns]
        return _within(self.words(), seconds, self.max_latency, "{:g} s".format, "the time was not recorded")


class TokensForm(Form):
    total: Count | None = None
    input: Count | None = None
    output: Count | None = None

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.total is None and self.input is None and self.output is None:
            raise ValueError("this sets no limit. Give a number, or limits for `input` and `output`")
        return self


class MaxTokens(_Budget):
    """The agent used at most this many input and output tokens, cached ones included. A number is short for `total`."""

    max_tokens: Annotated[TokensForm, short_for("total")]

    def evaluate(self, evidence: Evidence) -> Verdict:
        used = _usages(evidence)
        read = [usage.input_tokens for usage in used]
        written = [usage.output_tokens for usage in used]
        limits = (
            ("total", self.max_tokens.total, read + written, "token"),
            ("input", self.max_tokens.input, read, "input token"),
            ("output", self.max_tokens.output, written, "output token"),
        )
        lack = "the tokens were not reported. A stream may need include_usage; an agent can give Response(usage=…)"
        spot = blind_spot_for(evidence.turns, Hidden.USAGE)
        verdicts = [
            _within(f"max_tokens: {key} {most}", figures, most, partial(count, noun=noun), lack, spot)
            for key, most, figures, noun in limits
            if most is not None
        ]
        return all_of(verdicts)


class MaxCost(_Budget):
    """The agent spent at most this many US dollars, by the price list that was installed at recording."""

    max_cost: Annotated[float, Field(ge=0, allow_inf_nan=False), if_text(lambda text: text.removeprefix("$"))]

    def evaluate(self, evidence: Evidence) -> Verdict:
        lack = "the cost is not known: the model has no listed price, or its tokens were not reported"
        costs = [usage.cost for usage in _usages(evidence)]
        return _within(
            self.words(), costs, self.max_cost, _in_dollars, lack, blind_spot_for(evidence.turns, Hidden.USAGE)
        )


class MaxSteps(_Budget):
    """The agent made at most this many model calls and tool calls together."""

    max_steps: Count

    def evaluate(self, evidence: Evidence) -> Verdict:
        asked = sum(len(turn.model_calls) for turn in evidence.turns)
        used = len(evidence.tool_calls)
        seen = any(turn.model_calls or turn.tool_calls for turn in evidence.transcript.turns)
        lack = "aes saw no model call and no tool call"
        spot = blind_spot_for(evidence.turns, Hidden.MODEL_CALLS, Hidden.TOOL_CALLS)
        if any(turn.usage.calls and not turn.model_calls for turn in evidence.turns):
            spot = spot or _UNCOUNTED
        steps = [asked + used if seen else None]
        verdict = _within(self.words(), steps, self.max_steps, partial(count, noun="step"), lack, spot)
        if verdict.passed is not None:
            verdict.reason += f": {count(asked, 'model call')} and {count(used, 'tool call')}"
        return verdict


def _usages(evidence: Evidence) -> list[Usage]:
    """List each model call's usage. A turn without a call used nothing, if aes can see this agent's calls at all."""
    watched = any(turn.model_calls for turn in evidence.transcript.turns)
    used: list[Usage] = []
    for turn in evidence.turns:
        if turn.model_calls and not turn.reports_usage:
            used += [call.usage for call in turn.model_calls if call.usage.calls or not call.error]
        elif turn.usage.calls or not watched:
            used.append(turn.usage)
    return used


def _in_dollars(number: float) -> str:
    return "$" + f"{number:.9f}".rstrip("0").rstrip(".")


def _within(
    words: str,
    figures: Sequence[float | None],
    most: float,
    shown: Callable[[Any], str],
    lack: str,
    spot: BlindSpot | None = None,
) -> Verdict:
    """Judge the sum of the figures against a limit. `lack` says why a figure may be None.

    A missing figure or a blind spot makes the verdict unknown, unless what is known is over the limit already.
    """
    known = round(sum(filter(None, figures)), 9)
    if known > most:
        found = f"{shown(known)} or more" if spot or None in figures else shown(known)
        excess = Verdict(False, reason=f"expected at most {shown(most)}, found {found}", evidence=found)
        return as_limit(words, excess, known, most)
    if spot:
        return as_item(words, unknown_behind(f"at most {shown(most)}", spot))
    if None in figures:
        return as_item(words, Verdict(None, reason=f"expected at most {shown(most)}, but {lack}"))
    return Verdict(True, reason=f"found {shown(known)}, within {shown(most)}")
