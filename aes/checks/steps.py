"""Required, forbidden and ordered steps: what the checks on tool calls and on spans share."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from aes.checks.items import as_item, spelled
from aes.checks.normal import normalised
from aes.checks.values import Bounds, Mismatch
from aes.core.fields import Form, Many, Word, typed
from aes.core.text import clip, count, dumps
from aes.core.verdict import Item, Verdict


def _times(value: Any) -> Any:
    return value if isinstance(value, dict | Bounds) else {"min": value, "max": value}


def is_named(name: str, step: Any) -> bool:
    """A `*` in the name stands for any text."""
    pattern = ".*".join(map(re.escape, normalised(name).strip().split("*")))
    names = filter(None, (step.name, getattr(step, "kind", "")))
    return any(re.fullmatch(pattern, normalised(each).strip(), re.DOTALL) for each in names)


class StepForm(Form):
    """Describes the steps of one name. A name alone is its short form."""

    noun: ClassVar[str]
    blank: ClassVar[Any]
    """A step that has none of the details that a form can ask for."""
    name: Word
    times: Annotated[Bounds, BeforeValidator(_times)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        if isinstance(typed(value), bool):
            raise ValueError('give a name, or "*" for any')
        return value if isinstance(value, dict | cls) else {"name": value}

    def differences(self, step: Any) -> list[Mismatch]:
        """How a step of this name is not the one described."""
        raise NotImplementedError

    def shown(self, step: Any) -> str:
        """A step that was taken, in full."""
        raise NotImplementedError

    def names(self, step: Any) -> bool:
        return is_named(self.name, step)

    def matches(self, step: Any) -> bool:
        return self.names(step) and not self.differences(step)

    def is_met_by(self, step: Any) -> bool:
        """For a step that is needed."""
        return self.matches(step) and not self.why_void(step)

    def is_breached_by(self, step: Any) -> bool:
        """For a forbidden step."""
        return self.matches(step)

    def why_void(self, step: Any) -> str:
        """Why a step that is listed was never taken. It then meets no need, but still counts against a limit."""
        return ""

    def doubt(self, step: Any) -> str:
        """Why a step of this name that does not match may still be the one that was meant."""
        return ""

    def words(self) -> str:
        """As it stands in an item."""
        details = self._details()
        return f"{self.name} with {spelled(details)}" if details else self.name

    def __str__(self) -> str:
        details = self._details()
        return f"`{self.name}` with {clip(dumps(details))}" if details else f"`{self.name}`"

    def _details(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"name", "times", "exact"})


S = TypeVar("S", bound=StepForm)


class StepsForm(Form, Generic[S]):
    """A list of names is the short form of `required`."""

    forbidden_is_critical: ClassVar[bool] = False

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
        """One for each rule, on the steps that were taken."""
        for wanted in self.required:
            yield _required(wanted, wanted.times or Bounds(min=self.required.count(wanted)), taken)
        for banned in self.forbidden:
            yield _forbidden(banned, taken, critical=self.forbidden_is_critical)
        if self.order:
            yield _ordered(self.order, taken)


def names_of(taken: Sequence[Any]) -> str:
    return clip(", ".join(step.name for step in taken), 400) or "none"


def _required(wanted: StepForm, times: Bounds, taken: Sequence[Any]) -> Verdict:
    named = {
        number: wanted.differences(step)
        for number, step in enumerate(taken, 1)
        if wanted.names(step) and not wanted.why_void(step)
    }
    near = {number: wrong for number, wrong in named.items() if wrong}
    found = len(named) - len(near)
    void = _void(wanted, taken)
    if found >= times.min:
        found += len(void)
    if times.holds(found):
        return Verdict(True, reason=f"found {count(found, wanted.noun)} {_of(wanted)}")
    if not found and near:
        misses = [f"{wanted.noun} {number}, `{wanted.name}`: {wrong[0].reason}" for number, wrong in near.items()]
        reason = "; ".join(misses[:3])
    elif not found and times == Bounds(min=1) and not void:
        reason = f"expected a {wanted.noun} {_of(wanted)}, found {names_of(taken)}"
    else:
        noun = wanted.noun if (times.max or times.min) == 1 else f"{wanted.noun}s"
        reason = f"expected {times} {noun} {_of(wanted)}, found {found}"
    reason = "; ".join([reason, *void[:1]])
    items = [Item(words) for words in _unmet(wanted, times, found, list(near.values()))]
    return Verdict(False, reason=reason, evidence=f"{wanted.noun}s: {names_of(taken)}", items=items)


def _void(wanted: StepForm, taken: Sequence[Any]) -> list[str]:
    """A reason for each step that would be the one wanted, had it been taken."""
    return [
        f"{wanted.noun} {number}, `{step.name}`: {why}"
        for number, step in enumerate(taken, 1)
        if (why := wanted.why_void(step)) and wanted.matches(step)
    ]


def _unmet(wanted: StepForm, times: Bounds, found: int, near: list[list[Mismatch]]) -> Iterator[str]:
    """The items of a required step. The further the agent is from it, the more of them fail."""
    if found >= times.min:
        yield f"required {wanted.words()}, at most {count(times.max or 0, 'time')}"
        return
    if times.min > 1:
        yield f"required {wanted.words()}, at least {count(times.min, 'time')}"
    if found:
        return
    if not near:
        yield f"required {wanted.name}"
    for wrong in min(near, key=len, default=wanted.differences(wanted.blank)):
        yield f"required {wanted.name}: {wrong.item}"


def _forbidden(banned: StepForm, taken: Sequence[Any], *, critical: bool) -> Verdict:
    words = f"forbidden {banned.words()}"
    breaches = {number: step for number, step in enumerate(taken, 1) if banned.is_breached_by(step)}
    doubts = [
        f"{banned.noun} {number}, `{step.name}`: {doubt}"
        for number, step in enumerate(taken, 1)
        if number not in breaches and banned.names(step) and (doubt := banned.doubt(step))
    ]
    if not breaches and not doubts:
        return Verdict(True, reason=f"found no {banned.noun} {_of(banned)}")
    doubtful = as_item(words, Verdict(None, reason=doubts[0])) if doubts else None
    if doubtful and not breaches:
        return doubtful
    items = [
        Item(f"{words} ({step.name})" if "*" in banned.name else words, banned.shown(step), critical)
        for step in breaches.values()
    ]
    if doubtful:
        items += doubtful.items
    number, first = next(iter(breaches.items()))
    reason = f"expected no {banned.noun} {_of(banned)}, found {banned.noun} {number}: {banned.shown(first)}"
    return Verdict(False, reason=reason, evidence=banned.shown(first), items=items)


def _ordered(order: Sequence[StepForm], taken: Sequence[Any]) -> Verdict:
    """Other steps may come between."""
    names = ", then ".join(f"`{step.name}`" for step in order)
    missed = []
    start = 0
    for index, wanted in enumerate(order):
        at = next((at for at in range(start, len(taken)) if wanted.is_met_by(taken[at])), None)
        if at is None:
            missed.append(index)
        else:
            start = at + 1
    if not missed:
        return Verdict(True, reason=f"found {names}")
    items = []
    for index in missed:
        wanted = order[index]
        if index:
            items.append(Item(f"order: {wanted.words()} after {order[index - 1].name}"))
        if not any(map(wanted.is_met_by, taken)):
            items.append(Item(f"order: {wanted.words()}"))
    first = missed[0]
    where = f" after `{order[first - 1].name}`" if first else ""
    reason = f"expected {names}, found no {order[first]}{where} in: {names_of(taken)}"
    reason = "; ".join([reason, *_void(order[first], taken)[:1]])
    return Verdict(False, reason=reason, evidence=f"{order[first].noun}s: {names_of(taken)}", items=items)


def _of(step: StepForm) -> str:
    return f"of {step}" if step.noun == "call" else f"named {step}"
