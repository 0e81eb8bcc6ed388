"""Checks on the OpenTelemetry spans that an agent emits."""

import dataclasses
import importlib
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from aes.checks.check import Check, Evidence, Layer
from aes.checks.items import all_of, under
from aes.checks.steps import StepForm, StepsForm
from aes.checks.values import Mismatch, Wanted, agent_did_not_run, differences, mistyped
from aes.core.fields import Lowered, Word
from aes.core.text import quote
from aes.core.transcript import Span
from aes.core.verdict import Item, Verdict

_NO_SPANS = "aes saw no span at all. It sees those of a Python agent with tracing on"


class SpanForm(StepForm):
    noun = "span"
    blank = Span("", status="")
    attributes: dict[Word, Wanted] = Field(default_factory=dict)
    status: Annotated[Literal["ok", "error", "unset"], Lowered] | None = None
    parent: Word | None = None

    def differences(self, step: Span) -> list[Mismatch]:
        wanted = self.model_dump(include={"attributes", "status", "parent"}, exclude_defaults=True)
        found = {"attributes": step.attributes, "status": step.status}
        if step.parent:
            found["parent"] = step.parent
        return list(differences(wanted, found, "", partial=True))

    def doubt(self, step: Span) -> str:
        if self.status not in (None, step.status) or self.parent not in (None, step.parent):
            return ""
        return mistyped(self.attributes, step.attributes, "attributes")

    def shown(self, step: Span) -> str:
        return f"{step.name} {quote(step.attributes)}" if step.attributes else step.name


class SpansForm(StepsForm[SpanForm]):
    pass


class Spans(Check):
    """As `tools`, for the sampled OpenTelemetry spans of a Python agent. It needs the `tracing` extra.

    A span is a name, or a `name` with `attributes`, `status` (`ok`, `error` or `unset`) and the name of its
    `parent`. Spans are ordered by their start. With no span at all, `forbidden` is unknown.

    Any tracer provider works. If no global one is set when the first such case runs, aes sets one that exports
    nothing.
    """

    layer = Layer.PROCESS
    spans: SpansForm

    @model_validator(mode="after")
    def _extra_is_installed(self) -> Self:
        try:  # Imported now, it is not counted in the first turn's latency.
            importlib.import_module("opentelemetry.sdk.trace")
        except ImportError:
            raise ValueError('"spans" needs OpenTelemetry. Install aes with its `tracing` extra') from None
        return self

    def evaluate(self, evidence: Evidence) -> Verdict:
        emitted = [span for turn in evidence.turns for span in turn.spans]
        verdict = under("spans:", all_of(list(self.spans.verdicts(emitted))))
        if not any(turn.spans for turn in evidence.transcript.turns):
            if verdict.passed:
                verdict = Verdict(None, reason=_NO_SPANS)
            elif self.spans.forbidden:
                verdict = dataclasses.replace(verdict, items=[*verdict.items, Item("spans: forbidden is unknown")])
        return agent_did_not_run(evidence, "emitted no spans") or verdict
