"""Limits on time, tokens, money and steps. A figure that was not reported is unknown, never zero."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from aes.checks.check import Check, Evidence, Layer, all_of, as_limit, hiding, unknown
from aes.core.fields import Form, Positive
from aes.core.text import count
from aes.core.transcript import BlindSpot, Hidden, Usage
from aes.core.verdict import Verdict

Count = Annotated[int, Field(ge=0)]
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0}
_UNCOUNTED = BlindSpot(
    "the agent used a model, and only its answers are seen", "Use `replay: calls`, or limit `tools.max_calls`"
)


def _seconds(value: Any) -> Any:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|min)", value.lower()) if isinstance(value, str) else None
    return float(match[1]) * _UNITS[match[2]] if match else value


def _dollars(value: Any) -> Any:
    return value.removeprefix("$") if isinstance(value, str) else value


class _Budget(Check):
    layer = Layer.PROCESS
    survives_redaction = True


class MaxLatency(_Budget):
    """The agent took at most this many seconds. `500ms` and `2min` work too."""

    max_latency: Annotated[Positive, BeforeValidator(_seconds)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        figures = [turn.seconds for turn in evidence.turns]
        verdict = _within(figures, self.max_latency, lambda n: f"{n:g} s", "the time was not recorded")
        return as_limit(self.words(), verdict, figures, self.max_latency)


class TokensForm(Form):
    total: Count | None = None
    input: Count | None = None
    output: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"total": value}

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.total is None and self.input is None and self.output is None:
            raise ValueError("this sets no limit. Give a number, or limits for `input` and `output`")
        return self


class MaxTokens(_Budget):
    """The agent used at most this many input and output tokens, cached ones included. A number is short for `total`."""

    max_tokens: TokensForm

    def evaluate(self, evidence: Evidence) -> Verdict:
        form = self.max_tokens
        used = _usages(evidence)
        read = [usage.input_tokens for usage in used]
        written = [usage.output_tokens for usage in used]
        limits = (
            ("total", form.total, read + written, "token"),
            ("input", form.input, read, "input token"),
            ("output", form.output, written, "output token"),
        )
        lack = "the tokens were not reported. A stream may need include_usage; an agent can give Response(usage=…)"
        spot = hiding(evidence.turns, Hidden.USAGE)
        verdicts = [
            as_limit(f"max_tokens: {key} {most}", _within(figures, most, _of(noun), lack, spot), figures, most)
            for key, most, figures, noun in limits
            if most is not None
        ]
        return all_of(verdicts)


class MaxCost(_Budget):
    """The agent spent at most this many US dollars, by the price list that was installed at recording."""

    max_cost: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_dollars)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        lack = "the cost is not known: the model has no listed price, or its tokens were not reported"
        costs = [usage.cost for usage in _usages(evidence)]
        verdict = _within(costs, self.max_cost, _in_dollars, lack, hiding(evidence.turns, Hidden.USAGE))
        return as_limit(self.words(), verdict, costs, self.max_cost)


class MaxSteps(_Budget):
    """The agent made at most this many model calls and tool calls together."""

    max_steps: Count

    def evaluate(self, evidence: Evidence) -> Verdict:
        asked = sum(len(turn.model_calls) for turn in evidence.turns)
        used = len(evidence.tool_calls)
        seen = any(turn.model_calls or turn.tool_calls for turn in evidence.transcript.turns)
        lack = "aes saw no model call and no tool call"
        spot = hiding(evidence.turns, Hidden.MODEL_CALLS, Hidden.TOOL_CALLS)
        if any(turn.usage.calls and not turn.model_calls for turn in evidence.turns):
            spot = spot or _UNCOUNTED
        verdict = _within([asked + used if seen else None], self.max_steps, _of("step"), lack, spot)
        parts = "" if verdict.passed is None else f": {count(asked, 'model call')} and {count(used, 'tool call')}"
        verdict = Verdict(verdict.passed, reason=verdict.reason + parts, evidence=verdict.evidence)
        return as_limit(self.words(), verdict, [asked + used], self.max_steps)


def _usages(evidence: Evidence) -> list[Usage]:
    """One for each model call. A turn without any used nothing, if aes can see this agent's calls at all."""
    watched = any(turn.model_calls for turn in evidence.transcript.turns)
    used: list[Usage] = []
    for turn in evidence.turns:
        if turn.model_calls and not turn.reports_usage:
            used += [call.usage for call in turn.model_calls if call.usage.calls or not call.error]
        elif turn.usage.calls or not watched:
            used.append(turn.usage)
    return used


def _of(noun: str) -> Callable[[float], str]:
    return lambda number: count(int(number), noun)


def _in_dollars(number: float) -> str:
    return "$" + f"{number:.9f}".rstrip("0").rstrip(".")


def _within(
    figures: Sequence[float | None],
    most: float,
    shown: Callable[[float], str],
    lack: str,
    spot: BlindSpot | None = None,
) -> Verdict:
    """What is known may be over the limit already."""
    known = round(sum(filter(None, figures)), 9)
    if known > most:
        found = f"{shown(known)} or more" if spot or None in figures else shown(known)
        return Verdict(False, reason=f"expected at most {shown(most)}, found {found}", evidence=found)
    if spot:
        return unknown(f"at most {shown(most)}", spot)
    if None in figures:
        return Verdict(None, reason=f"expected at most {shown(most)}, but {lack}")
    return Verdict(True, reason=f"found {shown(known)}, within {shown(most)}")
