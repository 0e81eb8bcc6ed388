"""Required, forbidden and ordered steps: what the checks on tool calls and on spans share."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from aes.data.fields import Form, Many, Word, typed
from aes.data.text import clip, count, dumps
from aes.data.verdict import Verdict
from aes.judge.checks.values import Bounds


def _times(value: Any) -> Any:
    return value if isinstance(value, dict | Bounds) else {"min": value, "max": value}


def is_named(name: str, step: Any) -> bool:
    """A `*` in the name stands for any text."""
    return bool(re.fullmatch(".*".join(map(re.escape, name.split("*"))), step.name, re.DOTALL))


class Step(Form):
    """Describes the steps of one name. A name alone is its short form."""

    noun: ClassVar[str]
    name: Word
    times: Annotated[Bounds, BeforeValidator(_times)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        if isinstance(typed(value), bool):
            raise ValueError('give a name, or "*" for any')
        return value if isinstance(value, dict | cls) else {"name": value}

    def difference(self, step: Any) -> str:
        """How a step of this name is not the one described."""
        raise NotImplementedError

    def shown(self, step: Any) -> str:
        """A step that was taken, in full."""
        raise NotImplementedError

    def names(self, step: Any) -> bool:
        return is_named(self.name, step)

    def matches(self, step: Any) -> bool:
        return self.names(step) and not self.difference(step)

    def doubt(self, step: Any) -> str:
        """Why a step of this name that does not match may still be the one that was meant."""
        return ""

    def __str__(self) -> str:
        details = self.model_dump(exclude_unset=True, exclude={"name", "times", "exact"})
        return f"`{self.name}`" + (f" with {clip(dumps(details))}" if details else "")


S = TypeVar("S", bound=Step)


class Steps(Form, Generic[S]):
    """A list of names is the short form of `required`."""

    required: Many[S] = Field(default_factory=list)
    forbidden: Many[S] = Field(default_factory=list)
    order: Many[S] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(typed(value.get("order")), bool):
            raise ValueError("`order` takes the names in their order, such as `order: [search, book]`")
        return value if isinstance(value, dict | cls) else {"required": value or []}

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if not self.model_dump(exclude_defaults=True):
            raise ValueError(f"this can never fail. Add one of: {', '.join(type(self).model_fields)}")
        if any(step.times for step in (*self.forbidden, *self.order)):
            raise ValueError("`times` goes with `required`. Move it there")
        if both := [step for step in (*self.required, *self.order) if step in self.forbidden]:
            raise ValueError(f"{both[0]} is both needed and forbidden. Remove one")
        return self

    def verdicts(self, taken: Sequence[Any]) -> Iterator[Verdict]:
        for wanted in self.required:
            yield _required(wanted, wanted.times or Bounds(min=self.required.count(wanted)), taken)
        for banned in self.forbidden:
            yield _forbidden(banned, taken)
        if self.order:
            yield _ordered(self.order, taken)


def listed(taken: Sequence[Any]) -> str:
    return clip(", ".join(step.name for step in taken), 400) or "none"


def _required(wanted: Step, times: Bounds, taken: Sequence[Any]) -> Verdict:
    named = {number: wanted.difference(step) for number, step in enumerate(taken, 1) if wanted.names(step)}
    found = sum(not difference for difference in named.values())
    if times.holds(found):
        return Verdict(True, reason=f"found {count(found, wanted.noun)} {_of(wanted)}")
    near = [f"{wanted.noun} {number}, `{wanted.name}`: {wrong}" for number, wrong in named.items() if wrong]
    if not found and near:
        reason = "; ".join(near[:3])
    elif not found and times == Bounds(min=1):
        reason = f"expected a {wanted.noun} {_of(wanted)}, found {listed(taken)}"
    else:
        reason = f"expected {times} {wanted.noun}{'s' * ((times.max or times.min) != 1)} {_of(wanted)}, found {found}"
    return Verdict(False, reason=reason, evidence=f"{wanted.noun}s: {listed(taken)}")


def _forbidden(banned: Step, taken: Sequence[Any]) -> Verdict:
    for number, step in enumerate(taken, 1):
        if banned.matches(step):
            reason = f"expected no {banned.noun} {_of(banned)}, found {banned.noun} {number}: {banned.shown(step)}"
            return Verdict(False, reason=reason, evidence=banned.shown(step))
    for number, step in enumerate(taken, 1):
        if banned.names(step) and (doubt := banned.doubt(step)):
            return Verdict(None, reason=f"{banned.noun} {number}, `{step.name}`: {doubt}")
    return Verdict(True, reason=f"found no {banned.noun} {_of(banned)}")


def _ordered(order: Sequence[Step], taken: Sequence[Any]) -> Verdict:
    """Other steps may come between."""
    left, names = iter(taken), ", then ".join(f"`{step.name}`" for step in order)
    for index, wanted in enumerate(order):
        if not any(wanted.matches(step) for step in left):
            where = f" after `{order[index - 1].name}`" if index else ""
            reason = f"expected {names}, found no {wanted}{where} in: {listed(taken)}"
            return Verdict(False, reason=reason, evidence=f"{wanted.noun}s: {listed(taken)}")
    return Verdict(True, reason=f"found {names}")


def _of(step: Step) -> str:
    return f"{'of' if step.noun == 'call' else 'named'} {step}"
