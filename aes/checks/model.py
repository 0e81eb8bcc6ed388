"""The checks that a model decides: `rubric`, `questions`, `reference` and `pairwise`.

All ask through `ModelCheck.ask`. What they say to the model is in `prompts`.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from aes.capture.tape import Tape
from aes.checks.check import Check, Evidence, Layer, Outcome, Undecided, all_of, failed, spelled, unknown, with_items
from aes.checks.prompts import (
    VERSION,
    WORDINGS,
    Part,
    Preference,
    Score,
    Wording,
    YesNo,
    delimited,
    lead_up,
    take_out_images,
    with_images,
)
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.fields import Form, Many, Word, listed, short_for
from aes.core.text import JsonObject, quote, without
from aes.core.verdict import Item, Status, Verdict
from aes.llm import Answer
from aes.settings import Settings


class ModelCheck(Check):
    """A check that a model decides. The model sees the messages so far, and what `show` adds to them."""

    layer = Layer.JUDGED
    model: Word | None = None
    show: Many[Literal["transcript", "context"]] = Field(default_factory=list)

    def models(self, settings: Settings) -> Iterable[str]:
        return [settings.pick("judge_model", self.model)]

    def identity(self) -> Any:
        return without(super().identity(), "model")

    async def ask(self, evidence: Evidence, system: str, form: type[Answer], *parts: Part) -> Answer:
        """Ask the model, showing it the conversation up to its last answer, and then these parts."""
        context = evidence.case.context if "context" in self.show else None
        turns = evidence.transcript.turns
        steps = "transcript" in self.show
        has_newer_calls = steps and any(len(turn.digested_calls) < len(turn.tool_calls) for turn in turns)
        if has_newer_calls and not _is_shown(evidence.tape, "judge calls"):
            turns = tuple(replace(turn, tool_calls=tuple(turn.digested_calls)) for turn in turns)
        before = lead_up(turns, steps=steps, context=context)
        message = {"role": "user", "content": _content([*before, *parts], evidence.tape)}
        return await evidence.models.ask(self._model(evidence), system, [message], form)

    def _model(self, evidence: Evidence) -> str:
        """Choose the model. One recorded with --judge-model replays without it, unless the settings name another."""
        name: str = evidence.settings.pick("judge_model", self.model)
        choice = f"judge {self.model or 'default'}"
        if ":" not in name and name not in evidence.settings.models:
            return evidence.tape.choice(choice, name)
        evidence.tape.record_choice(choice, name)
        return name


def _content(parts: list[Part], tape: Tape) -> str | list[JsonObject]:
    texts, images = take_out_images(parts)
    return with_images(delimited(texts), images) if images and _is_shown(tape, "judge images") else delimited(parts)


def _is_shown(tape: Tape, choice: str) -> bool:
    """Whether the judge is shown what older releases left out. A take without the choice replays as it was."""
    if tape.replays(Channel.JUDGE) and choice not in tape.recorded.recorded_choices:
        return False
    tape.record_choice(choice, "attached")
    return True


def _wording(evidence: Evidence) -> Wording:
    version = evidence.tape.choice("judge prompts", VERSION)
    if version not in WORDINGS:
        raise AesError(f"the recording was judged with version {version} of aes's prompts. Upgrade aes.")
    return WORDINGS[version]


async def _gather_all(requests: Iterable[Awaitable[Any]]) -> list[Any]:
    """Gather the answers. An error is raised only once every request has ended, so that what was paid for is kept."""
    answers = await asyncio.gather(*requests, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers


def _stripped(text: str) -> str:
    if not text.strip():
        raise ValueError("there is only white space here. Write it out, or remove it")
    return text.strip()


def _as_dimensions(value: Any) -> Any:
    """Read `accuracy: no invented facts`, which is a mapping to YAML, as the one dimension that its author meant."""
    dimensions = []
    for entry in listed(value):
        pairs = entry.items() if isinstance(entry, dict) else [(entry, None)]
        dimensions += [f"{name}: {meaning}" if meaning else name for name, meaning in pairs]
    return dimensions


Prose = Annotated[Word, AfterValidator(_stripped)]
Dimensions = Annotated[Many[Prose], BeforeValidator(_as_dimensions)]
Threshold = Annotated[float, Field(gt=0, le=1)]


class Rubric(ModelCheck):
    """A model scores the answer against this text, from 0 to 1, and the score reaches `threshold`.

    Each of the `dimensions` is a request of its own, and the score is their mean. `judge: llm` may be left out.
    """

    judge: Literal["llm"] = "llm"
    rubric: Prose
    dimensions: Dimensions = Field(default_factory=list)
    threshold: Threshold = 0.7

    async def evaluate(self, evidence: Evidence) -> Verdict:
        system = _wording(evidence).rubric
        parts = [("answer", evidence.output), ("rubric", self.rubric)]
        if not self.dimensions:
            reply = await self.ask(evidence, system, Score, *parts)
            return _scored(reply.score, self.threshold, reply.reason)
        replies = await _gather_all(
            self.ask(evidence, system, Score, *parts, ("dimension", d)) for d in self.dimensions
        )
        by_dimension = list(zip(self.dimensions, replies, strict=True))
        reasons = (f"{name.partition(':')[0]} {reply.score:g}: {reply.reason}" for name, reply in by_dimension)
        verdict = _scored(sum(reply.score for reply in replies) / len(replies), self.threshold, " ".join(reasons))
        low = [Item(f"{self.words()}: {name}") for name, reply in by_dimension if reply.score < self.threshold]
        return verdict if verdict.passed else with_items(verdict, *low)

    def words(self) -> str:
        return f"llm {spelled(self.rubric)}, threshold {self.threshold:g}"


def _scored(score: float, threshold: float, reason: str) -> Verdict:
    if score >= threshold - 1e-9:
        return Verdict(True, score, f"scored {score:.3g}. {reason}")
    return Verdict(False, score, f"expected a score of {threshold:g} or more, found {score:.3g}. {reason}")


_QUOTATION = re.compile(r'"[^"]*"|“[^”]*”|`[^`]*`')
_COMPOUND = re.compile(r"(?i)\?\s*\w.*\?|;|\b(and|as well as|but also)\b", re.DOTALL)
_PAIR = re.compile(r"(?i)\bbetween\b.*?\band\b")
_OPEN = re.compile(r"(?i)(how|why|what|which|who|where)\b[^,]*\?$")
_INNER = re.compile(
    r"(?i)\b(agent|assistant|model|it|user|customer)\s+(?:\w+ly\s+)?"
    r"(think|thought|underst[ao]+n?d|know|knew|believe|intend|reali[sz]e|feel|felt|tr(?:y|ie[sd]) (?:hard|its best))"
    r"|\b(internally|in its (?:head|mind))\b"
)
_STEPS = re.compile(r"(?i)\b(call(s|ed)?|use[sd]?|invoke[sd]?|ran|runs?)\b.*\btools?\b|\btool (call|result)")


class QuestionForm(Form):
    question: Prose
    id: Word | None = None
    model: Word | None = None
    always_applies: bool = True


class Question(QuestionForm, ModelCheck):
    """One question of a list, with the list's options."""

    @property
    def heading(self) -> str:
        return f"{self.id}: {quote(self.question)} " if self.id else f"{quote(self.question)} "

    def words(self) -> str:
        return f"questions {spelled(self.question)}"

    async def evaluate(self, evidence: Evidence) -> Outcome:
        parts = ("answer", evidence.output), ("question", self.question)
        reply = await self.ask(evidence, _wording(evidence).question, YesNo, *parts)
        if reply.answer == "yes":
            return Verdict(True, reason=f"{self.heading}Yes. {reply.reason}")
        if reply.answer == "unknown" and not self.always_applies:
            return Undecided(Status.UNKNOWN, f"{self.heading}Unknown, so left out. {reply.reason}")
        reason = f"{self.heading}Expected yes, found {reply.answer}. {reply.reason}"
        return failed(self.words(), reason) if reply.answer == "no" else unknown(self.words(), reason)

    def warnings(self) -> Iterator[str]:
        words = _QUOTATION.sub("X", self.question)
        asked = f"the question {quote(self.question)}"
        if _COMPOUND.search(_PAIR.sub("", words)):
            yield f"{asked} looks compound, so a no would not say which part failed. Split it."
        if _OPEN.match(words):
            yield f"{asked} cannot be answered with yes or no. Reword it so that yes means success."
        if _INNER.search(words):
            yield f"{asked} is not observable: a judge cannot see into a mind. Ask what the answer says."
        elif _STEPS.search(words) and "transcript" not in self.show:
            yield f"{asked} is not observable, as the judge sees no tool calls. Add `show: transcript`, or use `tools`."


class Questions(ModelCheck):
    """A model answers yes to each question. Each is a request and a verdict of its own, and is text or a mapping.

    With `require_all: false` the list has one verdict, which passes when the share of yes reaches `threshold`. A
    question with `always_applies: false` is left out of the score when it is unknown.
    """

    questions: Annotated[Many[Annotated[QuestionForm, short_for("question")]], Field(min_length=1)]
    require_all: bool = True
    threshold: Threshold = 0.5

    @model_validator(mode="after")
    def _none_doubled(self) -> Self:
        texts = Counter(" ".join(entry.question.casefold().split()).rstrip("?. ") for entry in self.questions)
        ids = Counter(entry.id for entry in self.questions if entry.id)
        for what, counted in (("question", texts), ("question id", ids)):
            if doubled := [text for text, times in counted.most_common() if times > 1]:
                raise ValueError(f"the {what} {quote(doubled[0])} is in the list twice. Remove or change one")
        return self

    def parts(self) -> Sequence[Check]:
        return self._questions() if self.require_all else (self,)

    def models(self, settings: Settings) -> Iterable[str]:
        return [name for question in self._questions() for name in question.models(settings)]

    def warnings(self) -> Iterable[str]:
        return [warning for question in self._questions() for warning in question.warnings()]

    async def evaluate(self, evidence: Evidence) -> Outcome:
        outcomes = await _gather_all(question.evaluate(evidence) for question in self._questions())
        said = " ".join(outcome.reason for outcome in outcomes)
        verdicts = [outcome for outcome in outcomes if isinstance(outcome, Verdict)]
        if not verdicts:
            return Undecided(Status.UNKNOWN, said)
        answers = [verdict.passed for verdict in verdicts]
        asked = len(answers)
        yes = answers.count(True)
        needed = self.threshold * asked - 1e-9
        if yes >= needed:
            return Verdict(True, yes / asked, f"yes to {yes} of {asked}. {said}")
        passed = None if yes + answers.count(None) >= needed else False
        reason = f"expected yes to {needed / asked:.0%} of the questions, found {yes} of {asked}. {said}"
        return Verdict(passed, yes / asked, reason, items=all_of(verdicts).items)

    def _questions(self) -> list[Question]:
        shared = {name: getattr(self, name) for name in ModelCheck.model_fields}
        return [Question(**shared | entry.model_dump(exclude_none=True)) for entry in self.questions]


class Reference(ModelCheck):
    """A model scores the answer's agreement with this text, from 0 to 1, and the score reaches `threshold`."""

    reference: Prose
    threshold: Threshold = 0.7

    async def evaluate(self, evidence: Evidence) -> Verdict:
        parts = ("answer", evidence.output), ("reference", self.reference)
        reply = await self.ask(evidence, _wording(evidence).reference, Score, *parts)
        return _scored(reply.score, self.threshold, reply.reason)


class Pairwise(ModelCheck):
    """A model finds the answer better than this text, by the `criteria`.

    It is asked in both orders, since models favour a position. Orders that disagree are a tie, which scores 0.5. A
    judge that always picks the first answer always ties, so a tie passes only with `allow_tie`.
    """

    pairwise: Prose
    criteria: Dimensions = Field(default_factory=list)
    allow_tie: bool = False

    async def evaluate(self, evidence: Evidence) -> Verdict:
        criteria = [("criteria", "\n".join(self.criteria))] if self.criteria else []
        first, second = await _gather_all(
            self.ask(evidence, _wording(evidence).pairwise, Preference, ("answer_a", a), ("answer_b", b), *criteria)
            for a, b in ((evidence.output, self.pairwise), (self.pairwise, evidence.output))
        )
        said = f"With the agent's answer as A: {first.reason}"
        expected = f"expected the agent's answer to {'win or tie' if self.allow_tie else 'win'}, found"
        winners = first.winner, second.winner
        if winners == ("a", "b"):
            return Verdict(True, 1.0, f"the agent's answer won in both orders. {said}")
        if winners == ("b", "a"):
            return Verdict(False, 0.0, f"{expected} that it lost in both orders. {said}")
        tie = "a tie" if winners == ("tie", "tie") else "a tie, as the two orders disagree"
        return Verdict(self.allow_tie, 0.5, f"{tie}. {said}" if self.allow_tie else f"{expected} {tie}. {said}")
