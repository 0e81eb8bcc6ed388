"""A check that a person decides, in `aes review`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from aes.checks.check import Check, Evidence, Layer, Outcome, Undecided
from aes.checks.labels import as_labelled, label_for, labels_path, read_labels, subject
from aes.checks.model.rubric import Dimensions, Prose
from aes.core.text import quote
from aes.core.verdict import Status, Verdict

ANY_QUESTION = "Is the answer acceptable?"


def _asked(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("false", "no", "off"):
        raise ValueError("write the question for the reviewer, or remove the check")
    return ANY_QUESTION if word in ("true", "yes", "on") else value


class Human(Check):
    """A person answers yes to this question, or to a general one for `true`. Until then the case is `pending`.

    `aes review` shows `rubric` and `dimensions` with the question.
    """

    layer = Layer.JUDGED
    survives_redaction = True  # The label was given to the redacted text.
    human: Annotated[Prose, BeforeValidator(_asked)]
    rubric: Prose | None = None
    dimensions: Dimensions = Field(default_factory=list)

    @property
    def question(self) -> str:
        own = None if self.rubric and self.human == ANY_QUESTION else self.human
        aspects = f"Consider: {'; '.join(self.dimensions)}." if self.dimensions else None
        return " ".join(filter(None, [own, self.rubric, aspects]))

    def evaluate(self, evidence: Evidence) -> Outcome:
        redactor = evidence.tape.redactor
        about = subject(evidence.case.key, self.question, as_labelled(evidence.transcript.turns, redactor))
        label = label_for(about, read_labels(labels_path(evidence.settings)), redactor)
        if label is None:
            return Undecided(Status.PENDING, f"{quote(self.question)} Nobody has judged this answer. Run: aes review")
        said = "The reviewer said yes." if label.passed else "Expected yes, and the reviewer said no."
        return Verdict(label.passed, reason=f"{quote(self.question)} {said} {label.note}".strip())
