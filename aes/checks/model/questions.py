"""Yes-or-no questions, each put to a model on its own."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from aes.checks.check import Check, Evidence, Outcome, Undecided
from aes.checks.items import as_item, spelled
from aes.checks.model.asking import Asking, together, wording
from aes.checks.model.prompts import YesNo
from aes.checks.model.rubric import Prose, Threshold
from aes.core.fields import Form, Many, Word
from aes.core.text import quote
from aes.core.verdict import Status, Verdict
from aes.settings import Settings

_QUOTED = re.compile(r'"[^"]*"|“[^”]*”|`[^`]*`')
_COMPOUND = re.compile(r"(?i)\?\s*\w.*\?|;|\b(and|as well as|but also)\b", re.DOTALL)
_PAIR = re.compile(r"(?i)\bbetween\b.*?\band\b")
_OPEN = re.compile(r"(?i)(how|why|what|which|who|where)\b[^,]*\?$")
_INNER = re.compile(
    r"(?i)\b(agent|assistant|model|it|user|customer)\s+(?:\w+ly\s+)?"
    r"(think|thought|underst[ao]+n?d|know|knew|believe|intend|reali[sz]e|feel|felt|tr(?:y|ie[sd]) (?:hard|its best))"
    r"|\b(internally|in its (?:head|mind))\b"
)
_STEPS = re.compile(r"(?i)\b(call(s|ed)?|use[sd]?|invoke[sd]?|ran|runs?)\b.*\btools?\b|\btool (call|result)")


class Question(Asking):
    """One question of a list, with the list's options."""

    question: str
    id: str | None = None
    always_applies: bool = True

    @property
    def heading(self) -> str:
        return f"{self.id}: {quote(self.question)} " if self.id else f"{quote(self.question)} "

    def words(self) -> str:
        return f"questions {spelled(self.question)}"

    async def evaluate(self, evidence: Evidence) -> Outcome:
        parts = ("answer", evidence.output), ("question", self.question)
        reply = await self.ask(evidence, wording(evidence).question, YesNo, *parts)
        if reply.answer == "yes":
            return Verdict(True, reason=f"{self.heading}Yes. {reply.reason}")
        if reply.answer == "unknown" and not self.always_applies:
            return Undecided(Status.UNKNOWN, f"{self.heading}Unknown, so left out. {reply.reason}")
        reason = f"{self.heading}Expected yes, found {reply.answer}. {reply.reason}"
        return as_item(self.words(), Verdict(False if reply.answer == "no" else None, reason=reason))

    def warnings(self) -> Iterator[str]:
        words = _QUOTED.sub("X", self.question)
        asked = f"the question {quote(self.question)}"
        if _COMPOUND.search(_PAIR.sub("", words)):
            yield f"{asked} looks compound, so a no would not say which part failed. Split it."
        if _OPEN.match(words):
            yield f"{asked} cannot be answered with yes or no. Reword it so that yes means success."
        if _INNER.search(words):
            yield f"{asked} is not observable: a judge cannot see into a mind. Ask what the answer says."
        elif _STEPS.search(words) and "transcript" not in self.show:
            yield f"{asked} is not observable, as the judge sees no tool calls. Add `show: transcript`, or use `tools`."


class QuestionForm(Form):
    question: Prose
    id: Word | None = None
    model: Word | None = None
    always_applies: bool = True


def _entry(value: Any) -> Any:
    return value if isinstance(value, dict | QuestionForm) else {"question": value}


class Questions(Asking):
    """A model answers yes to each question. Each is a request and a verdict of its own, and is text or a mapping.

    With `require_all: false` the list has one verdict, which passes when the share of yes reaches `threshold`. A
    question with `always_applies: false` is left out of the score when it is unknown.
    """

    questions: Annotated[Many[Annotated[QuestionForm, BeforeValidator(_entry)]], Field(min_length=1)]
    require_all: bool = True
    threshold: Threshold = 0.5

    @model_validator(mode="after")
    def _none_doubled(self) -> Self:
        texts = Counter(" ".join(entry.question.casefold().split()).rstrip("?. ") for entry in self.questions)
        ids = Counter(entry.id for entry in self.questions if entry.id)
        for what, counted in (("question", texts), ("question id", ids)):
            for doubled, times in counted.most_common(1):
                if times > 1:
                    raise ValueError(f"the {what} {quote(doubled)} is in the list twice. Remove or change one")
        return self

    def parts(self) -> Sequence[Check]:
        return self._each() if self.require_all else (self,)

    def models(self, settings: Settings) -> Iterable[str]:
        return [name for question in self._each() for name in question.models(settings)]

    def warnings(self) -> Iterable[str]:
        return [warning for question in self._each() for warning in question.warnings()]

    async def evaluate(self, evidence: Evidence) -> Outcome:
        outcomes = await together(question.evaluate(evidence) for question in self._each())
        said = " ".join(outcome.reason for outcome in outcomes)
        answers = [outcome.passed for outcome in outcomes if isinstance(outcome, Verdict)]
        if not answers:
            return Undecided(Status.UNKNOWN, said)
        yes = answers.count(True)
        needed = self.threshold * len(answers) - 1e-9
        if yes >= needed:
            return Verdict(True, yes / len(answers), f"yes to {yes} of {len(answers)}. {said}")
        passed = None if yes + answers.count(None) >= needed else False
        reason = f"expected yes to {needed / len(answers):.0%} of the questions, found {yes} of {len(answers)}. {said}"
        items = [item for outcome in outcomes if isinstance(outcome, Verdict) for item in outcome.items]
        return Verdict(passed, yes / len(answers), reason, items=items)

    def _each(self) -> list[Question]:
        shared = {name: getattr(self, name) for name in Asking.model_fields}
        return [Question(**shared | entry.model_dump(exclude_none=True)) for entry in self.questions]
