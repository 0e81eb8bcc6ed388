"""Limits on time, tokens, money and steps. A figure that was not reported is unknown, never zero."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from aes.checks.check import Check, Evidence, Layer, all_of, at_most, unknown, why_unseen
from aes.core.fields import Count, Form, Positive, if_text, short_for
from aes.core.text import count
from aes.core.transcript import Hidden, Usage
from aes.core.verdict import Verdict

SLOW_REPLAY = "a replay alone"
_DURATION = re.compile(r"(?i)(\d*\.?\d+) ?(?:(?P<ms>ms|milliseconds?)|(?P<min>m|min|minutes?)|s|secs?|seconds?)?\.?")
_UNCOUNTED = "the agent used a model, and only its answers are seen. Use `replay: calls`, or limit `tools.max_calls`"


def in_seconds(text: str) -> float | str:
    """Read a duration such as `500ms` or `2 minutes`. Any other text is returned as it is."""
    found = _DURATION.fullmatch(text)
    return float(found[1]) * {"ms": 0.001, "min": 60}.get(str(found.lastgroup), 1) if found else text


class _Budget(Check):
    layer = Layer.PROCESS
    survives_redaction = True


class MaxLatency(_Budget):
    """The agent took at most this many seconds. `500ms` and `2min` work too. In replay, that is the recorded time,
    unless the replay alone takes longer than the limit.
    """

    max_latency: Annotated[Positive, if_text(in_seconds)]

    def evaluate(self, evidence: Evidence) -> Verdict:
        seconds = [turn.seconds for turn in evidence.turns]
        replayed = round(sum(evidence.tape.replay_seconds[-len(seconds) :]), 2)
        if replayed > self.max_latency >= sum(filter(None, seconds)):
            reason = f"expected at most {self.max_latency:g} s, and {SLOW_REPLAY} took {replayed:g} s"
            return at_most(self.words(), reason, replayed, self.max_latency, f"{replayed:g} s or more")
        return _within(self.words(), seconds, self.max_latency, "{:g} s".format, "the time was not recorded")


class TokensForm(Form):
    total: Count | None = None
    input: Count | None = None
    output: Count | None = None

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("this sets no limit. Give a number, or limits for `input` and `output`")
        return self


class MaxTokens(_Budget):
    """The agent used at most this many input and output tokens, cached ones included. A number is short for `total`."""

    max_tokens: Annotated[TokensForm, short_for("total")]

    def evaluate(self, evidence: Evidence) -> Verdict:
        used = _usages(evidence)
        read = [usage.input_tokens for usage in used]
        written = [usage.output_tokens for usage in used]
        figures = {"total": read + written, "input": read, "output": written}
        lack = "the tokens were not reported. A stream may need include_usage; an agent can give Response(usage=…)"
        unseen = why_unseen(evidence.turns, Hidden.USAGE)
        verdicts = []
        for key, most in self.max_tokens.model_dump(exclude_none=True).items():
            shown = partial(count, noun="token" if key == "total" else f"{key} token")
            verdicts.append(_within(f"max_tokens: {key} {most}", figures[key], most, shown, lack, unseen))
        return all_of(verdicts)


class MaxCost(_Budget):
    """The agent spent at most this many US dollars, by the price list that was installed at recording."""

    max_cost: Annotated[float, Field(ge=0, allow_inf_nan=False), if_text(lambda text: text.removeprefix("$"))]

    def evaluate(self, evidence: Evidence) -> Verdict:
        lack = "the cost is not known: the model has no listed price, or its tokens were not reported"
        costs = [usage.cost for usage in _usages(evidence)]
        return _within(self.words(), costs, self.max_cost, _in_dollars, lack, why_unseen(evidence.turns, Hidden.USAGE))


class MaxSteps(_Budget):
    """The agent made at most this many model calls and tool calls together."""

    max_steps: Count

    def evaluate(self, evidence: Evidence) -> Verdict:
        asked = sum(len(turn.model_calls) for turn in evidence.turns)
        used = len(evidence.tool_calls)
        seen = any(turn.model_calls or turn.tool_calls for turn in evidence.transcript.turns)
        lack = "aes saw no model call and no tool call"
        unseen = why_unseen(evidence.turns, Hidden.MODEL_CALLS, Hidden.TOOL_CALLS)
        if any(turn.usage.calls and not turn.model_calls for turn in evidence.turns):
            unseen = unseen or _UNCOUNTED
        steps = [asked + used if seen else None]
        verdict = _within(self.words(), steps, self.max_steps, partial(count, noun="step"), lack, unseen)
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
    words: str, figures: Sequence[float | None], most: float, shown: Callable[..., str], lack: str, unseen: str = ""
) -> Verdict:
    """Judge the sum of the figures against a limit. `lack` says why a figure may be None.

    A missing figure, or a blind spot that `unseen` explains, makes the verdict unknown, unless what is known is over
    the limit already.
    """
    total = sum(filter(None, figures))
    known = round(total, 9) if total % 1 else int(total)
    doubt = unseen or (lack if None in figures else "")
    expected = f"expected at most {shown(most)}"
    if known > most:
        found = f"{shown(known)} or more" if doubt else shown(known)
        return at_most(words, f"{expected}, found {found}", total, most, found)
    if doubt:
        return unknown(words, f"{expected}, but {doubt}")
    return Verdict(True, reason=f"found {shown(known)}, within {shown(most)}")
