"""Checks that name their judge: a user's own `judge`, `then` sentences, and a `grade` that a file fixes.

The longest known prefix of a sentence chooses its judge, and the rest of it are the arguments.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar, cast

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from aes.checks.budget import in_seconds
from aes.checks.check import Bounds, Check, Evidence, Outcome, Undecided, spelled
from aes.core import threads
from aes.core.errors import AesError, suggestion
from aes.core.fields import Form, Fraction, Many, Message, Mistake, Text, Word, as_list, typed, validated
from aes.core.fixtures import required_parameters
from aes.core.imports import own, signature
from aes.core.text import JsonObject, as_text, quote
from aes.core.verdict import JUDGED, Status, Verdict


class UserJudge(Check):
    """Your own judge of this name passes the answer. It gets this check, with its `metadata` and `rubric`, as
    `expect`."""

    judge: Word
    rubric: Text | None = None
    _judge: Any = PrivateAttr(None)

    @model_validator(mode="after")
    def _look_up(self, info: ValidationInfo) -> Self:
        if self.metadata is None:
            object.__setattr__(self, "metadata", {})
        if (judges := (info.context or {}).get("judges")) is not None:
            if self.judge not in judges:
                raise ValueError(
                    f'unknown judge "{self.judge}". {suggestion(self.judge, [*judges, "llm"])} '
                    "Your own judges are registered by a module that the setting `plugins` lists"
                )
            self._judge = judges[self.judge]
        return self

    def words(self) -> str:
        return " ".join([self.judge, *(spelled(value) for value in (self.rubric, self.metadata) if value)])

    def fixtures(self) -> Iterable[str]:
        return _fixtures_of(self._judge.evaluate) if self._judge else ()

    async def evaluate(self, evidence: Evidence) -> Verdict:
        return await _call_judge(self._judge.evaluate, f'the judge "{self.judge}"', evidence, self)


def _fixtures_of(judge: Any) -> list[str]:
    return [name for name in required_parameters(judge, after=2) if name not in ("transcript", "context", "workspace")]


async def _call_judge(function: Any, name: str, evidence: Evidence, argument: Any) -> Verdict:
    """Call a user's judge with the answer, one more argument, and whichever extras it names."""
    extras = {
        **evidence.fixtures.values,
        "transcript": evidence.transcript,
        "context": evidence.case.context,
        "workspace": evidence.workspace.path if evidence.workspace else None,
    }
    named = {key: extras[key] for key in list(signature(function).parameters)[2:] if key in extras}
    verdict = await threads.call_with(evidence.fixtures.thread, function, evidence.output, argument, **named)
    if not isinstance(verdict, Verdict):
        raise AesError(f"{name} returned a {type(verdict).__name__}. It must return an aes.judge.Verdict.")
    return verdict


F = TypeVar("F", bound=Callable[..., Any])
_QUOTATION = re.compile(r"""(?<!\S)["'“].*["'”](?![\w"])""")


def _as_text(args: list[Any]) -> str:
    return " ".join(arg if isinstance(arg, str) else as_text(typed(arg)) for arg in args).strip()


def _length_range(args: list[Any]) -> JsonObject:
    text = re.sub(r"(?i)\b(characters?|chars)\b|[\[\].]", "", _as_text(args)).strip()
    if found := re.fullmatch(r"(?i)(?:between |from )?(\d+)\s*(?:,? |,|-|to|and)\s*(?:to |and |- )?(\d+)", text):
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            return {"min": found[1], "max": found[2]}
    elif found := re.fullmatch(r"(?i)at (least|most) (\d+)", text):
        return {"min" if found[1].lower() == "least" else "max": found[2]}
    raise ValueError("give the fewest and the most characters, such as [5, 500]")


def _latency(args: list[Any]) -> JsonObject:
    if isinstance(seconds := in_seconds(_as_text(args)), str):
        raise ValueError("give the seconds, such as 30")
    return {"max_latency": seconds}


def _rubric(subject: str, args: list[Any]) -> JsonObject:
    return {"rubric": f"{subject} should be as follows: {_as_text(args)}", "threshold": 0.501}


_BUILT_IN: dict[str, tuple[str, Callable[[list[Any]], JsonObject]]] = {
    "the answer should mention": ("text:Contains", lambda args: {"contains": args}),
    "response should contain": ("text:Contains", lambda args: {"contains": args}),
    "response should not contain": ("text:NotContains", lambda args: {"not_contains": args}),
    "response should match": ("text:Regex", lambda args: {"regex": args}),
    "response length should be": ("text:Length", lambda args: {"length": _length_range(args)}),
    "conversation length should be": ("sentences:ConversationLength", _length_range),
    "completion time should be under": ("budget:MaxLatency", _latency),
    "response time should be under": ("budget:MaxLatency", _latency),
    "the answer should be": ("model:Rubric", partial(_rubric, "The answer")),
    "the conversation should be": ("model:Rubric", partial(_rubric, "The whole conversation, every turn of it,")),
}
"""For each prefix: its check's class, and a function from the sentence's arguments to the check's keys."""
_METRICS = {
    "the answer should mention": "relevance",
    "completion time should be under": "latency",
    "response time should be under": "latency",
}
registered: dict[str, Callable[..., Any]] = {}


def sentence(prefix: str) -> Callable[[F], F]:
    """Judge the `then` sentences that start with `prefix` by a function of the answer and a list of arguments."""
    if not isinstance(prefix, str) or not prefix.strip():
        raise AesError('@sentence needs the words that its sentences start with: @sentence("the answer should rhyme").')
    key = " ".join(prefix.lower().split()).rstrip(":")

    def register(function: F) -> F:
        try:
            signature(function).bind_partial(None, None)
        except TypeError:
            raise AesError(f'the function for the sentence "{prefix}" must take (response, args).') from None
        first = registered.get(key, function)
        if len({getattr(each, "__qualname__", None) for each in (first, function)}) > 1:
            raise AesError(f'the sentence "{prefix}" already has a function. Remove one, or reword it.')
        registered[key] = function
        return function

    return register


def metric_of(written: Any) -> str:
    """The metric under which a given/when/then file weighs a sentence."""
    text = next(iter(written), "") if isinstance(written, dict) else written
    return _METRICS.get(_match(str(text))[0], "quality")


def _match(text: str) -> tuple[str, str]:
    """The longest known prefix that ends with a word, and the rest."""
    for prefix in sorted({*_BUILT_IN, *registered}, key=len, reverse=True):
        pattern = r"\s+".join(map(re.escape, prefix.split()))
        word_end = r"(?!\w)" if prefix[-1].isalnum() else ""
        if found := re.match(rf"(?i)\s*{pattern}{word_end}\s*:?", text):
            rest = text[found.end() :].strip()
            quoted = re.fullmatch(r"\"([^\"]*)\"\.?|'([^']*)'\.?|“([^”]*)”\.?", rest)
            return prefix, "".join(quoted.groups("")) if quoted else rest
    return "", text


class Then(Check):
    """Each of these sentences holds, such as `the answer should mention Paris`. Each has its own verdict."""

    then: Many[Any] = Field(min_length=1)
    _parts: list[Check] = PrivateAttr()

    @model_validator(mode="after")
    def _choose_judges(self, info: ValidationInfo) -> Self:
        self._parts = []
        mistakes: list[Any] = []
        for index, entry in enumerate(self.then):
            for text, value in entry.items() if isinstance(entry, dict) and entry else [(entry, None)]:
                try:
                    self._parts += self._part(text, value, info.context or {}).parts()
                except ValueError as error:
                    mistakes.append(
                        {"type": "value_error", "loc": ("then", index), "input": text, "ctx": {"error": error}}
                    )
        if mistakes:
            raise ValidationError.from_exception_data("Then", mistakes)
        return self

    def parts(self) -> Sequence[Check]:
        return self._parts

    def _part(self, text: Any, value: Any, context: JsonObject) -> Check:
        if not isinstance(text, str) or not text.strip():
            raise ValueError("expected a sentence, such as `response should contain: hello`")
        options = {name: getattr(self, name) for name in Check.model_fields}
        prefix, rest = _match(text)
        values = as_list(value)
        args = [rest, *values] if rest else values
        if not prefix and context.get("in_goal"):
            return cast(Check, own("aes.checks.model:Questions")(questions=[_as_text(args)], **options))
        if not prefix and context.get("judges") is not None:
            hint = suggestion(" ".join(text.split()[:5]), {*_BUILT_IN, *registered})
            raise ValueError(f"no judge knows the sentence {quote(text, 80)}. {hint} Your own come from @aes.sentence")
        if prefix in registered or not prefix:
            return UserSentence(sentence=prefix, args=args, **options)
        reference, keys_of = _BUILT_IN[prefix]
        said_twice = rest and values and reference.startswith("text")
        if not args or said_twice:
            raise ValueError(f"write what is expected after the sentence, as in `{prefix}: …`")
        is_unquoted = rest and text.rstrip().endswith(rest)
        if reference == "text:NotContains" and is_unquoted:
            if _QUOTATION.search(rest):  # Taken word for word, it would never be found.
                raise ValueError(f"write just the text that must not appear, as in `{prefix}: [one, another]`")
            args = [re.sub(r"(?<=\w)\.$", "", rest)]  # The sentence's own full stop.
        kind: type[Check] = own(f"aes.checks.{reference}")
        found: list[Mistake] = []
        if check := validated(kind, keys_of(args) | options, found, context=context):
            return check
        raise ValueError(found[0][1])


class UserSentence(Check):
    """A sentence that the user's own function judges."""

    sentence: str
    args: list[Message]

    def fixtures(self) -> list[str]:
        return _fixtures_of(registered[self.sentence]) if self.sentence in registered else []

    async def evaluate(self, evidence: Evidence) -> Verdict:
        return await _call_judge(registered[self.sentence], f'the sentence "{self.sentence}"', evidence, self.args[:])


class ConversationLength(Bounds, Check):
    """The characters that both sides have written so far."""

    def evaluate(self, evidence: Evidence) -> Verdict:
        length = sum(len(as_text(turn.input)) + len(turn.text) for turn in evidence.transcript.turns)
        if self.holds(length):
            return Verdict(True, reason=f"the conversation has {length:,} characters")
        return Verdict(False, reason=f"expected a conversation of {self} characters, found {length:,}")


class FixedGrade(Form):
    criterion: Word
    status: Status
    score: Fraction | None = None


class Grade(Check):
    """A score that a given/when/then file fixes in `grades`."""

    survives_redaction = True
    grade: FixedGrade

    def evaluate(self, evidence: Evidence) -> Outcome:
        reason = f"{quote(self.grade.criterion)} is fixed by the case file"
        if self.grade.status in JUDGED:
            return Verdict(self.grade.status is Status.PASSED, self.grade.score, reason)
        return Undecided(self.grade.status, reason)

    def warnings(self) -> Iterator[str]:
        yield "`grades` fixes a score, so the answer is never looked at. Use `then` to judge it."
