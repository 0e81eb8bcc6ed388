"""A model scores the answer against a rubric."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from aes.checks.check import Evidence
from aes.checks.items import spelled
from aes.checks.model.asking import Asking, together, wording
from aes.checks.model.prompts import Score
from aes.core.fields import Many, Word, listed
from aes.core.verdict import Item, Verdict


def _said(text: str) -> str:
    if not text.strip():
        raise ValueError("there is only white space here. Write it out, or remove it")
    return text.strip()


def _described(value: Any) -> Any:
    """`accuracy: no invented facts` is a mapping to YAML, and one dimension to its author."""
    dimensions = []
    for entry in listed(value):
        if isinstance(entry, dict):
            dimensions += [f"{name}: {meaning}" if meaning else name for name, meaning in entry.items()]
        else:
            dimensions.append(entry)
    return dimensions


Prose = Annotated[Word, AfterValidator(_said)]
Dimensions = Annotated[Many[Prose], BeforeValidator(_described)]
Threshold = Annotated[float, Field(gt=0, le=1)]


class Rubric(Asking):
    """A model scores the answer against this text, from 0 to 1, and the score reaches `threshold`.

    Each of the `dimensions` is a request of its own, and the score is their mean. `judge: llm` may be left out.
    """

    judge: Literal["llm"] = "llm"
    rubric: Prose
    dimensions: Dimensions = Field(default_factory=list)
    threshold: Threshold = 0.7

    async def evaluate(self, evidence: Evidence) -> Verdict:
        system = wording(evidence).rubric
        parts = [("answer", evidence.output), ("rubric", self.rubric)]
        if not self.dimensions:
            marked = await self.ask(evidence, system, Score, *parts)
            return scored(marked.score, self.threshold, marked.reason)
        marks = await together(self.ask(evidence, system, Score, *parts, ("dimension", d)) for d in self.dimensions)
        by_dimension = list(zip(self.dimensions, marks, strict=True))
        reasons = (f"{name.partition(':')[0]} {mark.score:g}: {mark.reason}" for name, mark in by_dimension)
        verdict = scored(sum(mark.score for mark in marks) / len(marks), self.threshold, " ".join(reasons))
        if verdict.passed:
            return verdict
        low = [name for name, mark in by_dimension if mark.score < self.threshold]
        return dataclasses.replace(verdict, items=[Item(f"{self.words()}: {name}") for name in low])

    def words(self) -> str:
        return f"llm {spelled(self.rubric)}, threshold {self.threshold:g}"


def scored(score: float, threshold: float, reason: str) -> Verdict:
    if score >= threshold - 1e-9:
        return Verdict(True, score, f"scored {score:.3g}. {reason}")
    return Verdict(False, score, f"expected a score of {threshold:g} or more, found {score:.3g}. {reason}")
