"""Required, forbidden and ordered steps: what the checks on tool calls and on spans share."""

import dataclasses
import difflib
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from aes.checks.check import (
    Bounds,
    Check,
    Evidence,
    Layer,
    agent_did_not_run,
    all_of,
    as_item,
    as_limit,
    hiding_call,
    spelled,
    under,
    unknown,
)
from aes.checks.data import Mismatch, Wanted, differences, mistyped, violations
from aes.checks.text import normalised, parsed
from aes.core.fields import Form, Lowered, Many, Word, typed
from aes.core.jsonpath import MISSING
from aes.core.text import clip, count, dumps, quote
from aes.core.transcript import Span, ToolCall, Turn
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
    void = _void_reasons(wanted, taken)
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


def _void_reasons(wanted: StepForm, taken: Sequence[Any]) -> list[str]:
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
    reason = "; ".join([reason, *_void_reasons(order[first], taken)[:1]])
    return Verdict(False, reason=reason, evidence=f"{order[first].noun}s: {names_of(taken)}", items=items)


def _of(step: StepForm) -> str:
    return f"of {step}" if step.noun == "call" else f"named {step}"


def _one_name(name: str) -> str:
    text = name.strip()
    if re.fullmatch(r"[\w.*-]+( *[,;|\n] *[\w.*-]+)+|[\[({].*[\])}]", text, re.DOTALL):
        names = ", ".join(re.findall(r"[\w.*-]+", text))
        raise ValueError(f"this is not one name. Write a list: [{names}]")
    return name


ToolName = Annotated[Word, AfterValidator(_one_name)]


class ToolCallForm(StepForm):
    noun = "call"
    blank = ToolCall("")
    name: ToolName
    arguments: Wanted = None
    result: Wanted = None
    exact: bool = False
    """The arguments and the result may hold no keys but those given."""

    @model_validator(mode="after")
    def _exact_needs_values(self) -> Self:
        if self.exact and self.arguments is None and "result" not in self.model_fields_set:
            raise ValueError("`exact` compares `arguments` or `result`. Give one, or remove it")
        return self

    def is_breached_by(self, step: ToolCall) -> bool:
        return self.matches(step) or self.matches(_as_run(step))

    def why_void(self, step: ToolCall) -> str:
        is_lost = step.ran_with is not None and self.matches(step) and not self.matches(_as_received(step))
        if step.not_run or is_lost:
            return "it was asked for, but aes did not see the tool run with those arguments"
        return ""

    def doubt(self, step: ToolCall) -> str:
        return self._doubt(step) or self._doubt(_as_run(step))

    def _doubt(self, step: ToolCall) -> str:
        is_result_unseen = "result" in self.model_fields_set and not step.answered
        if is_result_unseen and not self._argument_differences(step):
            return "aes did not see its result, which never went back to a model. Forbid the call by its arguments"
        return "" if self.arguments is None else mistyped(self.arguments, step.arguments, "arguments")

    def differences(self, step: ToolCall) -> list[Mismatch]:
        wrong = self._argument_differences(step)
        if "result" in self.model_fields_set:
            wrong += self._result_differences(step.result if step.answered else MISSING)
        return wrong

    def _argument_differences(self, step: ToolCall) -> list[Mismatch]:
        if self.arguments is None:
            return []
        given = {} if step.arguments is None else step.arguments
        return list(differences(self.arguments, given, "arguments", partial=not self.exact))

    def _result_differences(self, result: Any) -> list[Mismatch]:
        wrong = list(differences(self.result, result, "result", partial=not self.exact))
        # Data reaches a model as text.
        if wrong and isinstance(result, str) and (data := parsed(result)) is not MISSING:
            return list(differences(self.result, data, "result", partial=not self.exact))
        return wrong

    def shown(self, step: ToolCall) -> str:
        return _shown(step if self.matches(step) else _as_run(step))


class ToolsForm(StepsForm[ToolCallForm]):
    forbidden_is_critical = True

    only: Many[ToolName] | None = None
    max_calls: Annotated[int, Field(ge=0)] | None = None
    valid_arguments: bool = False


class Tools(Check):
    """The agent's tool calls are as these keys say. `tools: [a, b]` is short for `required`.

    - `required`: each of these was called. `times` is a count, or `{min, max}`.
    - `forbidden`: none of these was called. It is unknown if only an unseen result or a type keeps a call from
      matching, as with `7` and `"7"`. A name that no case's model was offered draws a warning.
    - `order`: these were called in this order. Other calls may come between.
    - `only`: no other tool was called.
    - `max_calls`: there were at most this many calls.
    - `valid_arguments`: each call fits the schema with which its tool was offered. It is unknown without one.

    A call is a name, or a `name` with `arguments` and `result`. Those may hold more keys than you give, unless
    `exact` is true. A `*` in a name stands for any text.

    A model's request counts as a call, whatever your code then does. To check that the tool ran, mark it or list it
    in `watched_tools`. Then `required` and `order` need a run with the arguments that were asked for, and
    `forbidden` also sees those that defaults fill in. A request that did not run still counts against a limit. An
    argument that the function takes under another name cannot be compared, so there the model's value counts.
    """

    layer = Layer.PROCESS
    tools: ToolsForm

    def evaluate(self, evidence: Evidence) -> Verdict:
        offered = evidence.transcript.tool_schemas
        for name in self.forbidden_tools():
            if name not in offered and (close := difflib.get_close_matches(name, offered, n=1, cutoff=0.85)):
                evidence.tape.warn(
                    f'the forbidden tool "{name}" was never offered to the model. Did you mean "{close[0]}"?'
                )
        verdicts = list(self._verdicts(evidence.tool_calls, offered))
        if any(turn.blind_spots for turn in evidence.turns):
            verdicts = [*map(partial(_unless_hidden, evidence.turns), verdicts), *self._unseen(evidence.turns)]
        return under("tools:", all_of(verdicts))

    def forbidden_tools(self) -> list[str]:
        return [call.name for call in self.tools.forbidden if "*" not in call.name]

    def bans(self) -> Self | None:
        """The part of this check that no later call can mend, if it has one."""
        if not self.tools.forbidden and self.tools.only is None:
            return None
        form = ToolsForm.model_construct(forbidden=self.tools.forbidden, only=self.tools.only)
        return self.model_copy(update={"tools": form})

    def _unseen(self, turns: Sequence[Turn]) -> Iterator[Verdict]:
        """An unknown for each rule that a call in a blind spot could break."""
        form = self.tools
        # A rule's item, what it expects, the names that could break it, and whether it names a tool itself.
        rules: list[tuple[str, str, Callable[[str], bool], bool]] = []
        for banned in form.forbidden:
            expected = f"no call of {banned}"
            rules.append((f"forbidden {banned.words()}", expected, partial(_fits, banned.name), banned.name != "*"))
        for wanted in form.required:
            if wanted.times and wanted.times.max is not None:
                expected = f"{wanted.times} calls of {wanted}"
                rules.append((f"required {wanted.words()}", expected, partial(_fits, wanted.name), False))
        if (allowed := form.only) is not None:
            rules.append(("only", "no other tool", lambda name: not any(_fits(each, name) for each in allowed), False))
        if form.max_calls is not None:
            rules.append((f"max_calls {form.max_calls}", f"at most {count(form.max_calls, 'call')}", bool, False))
        if form.valid_arguments:
            rules.append(("valid_arguments", "valid arguments", bool, False))
        for words, expected, matters, names_a_tool in rules:
            if spot := hiding_call(turns, matters, faint_too=names_a_tool):
                yield as_item(words, unknown(expected, spot))

    def _near_breaches(self, calls: list[ToolCall], offered: dict[str, Any]) -> Iterator[Verdict]:
        """An unknown for a call of a forbidden name in other letter case, or under a prefix that a framework adds."""
        form = self.tools
        allowed = [*(form.only or ()), *(step.name for step in (*form.required, *form.order))]
        for banned in form.forbidden:
            spelling = re.compile(rf"(?i)(.+(__|[./:]))?{re.escape(banned.name)}")
            for number, call in enumerate(calls, 1):
                if banned.names(call) or not spelling.fullmatch(call.name) or banned.differences(call):
                    continue
                are_two_tools = banned.name in offered and call.name in offered
                if not are_two_tools and not any(is_named(name, call) for name in allowed):
                    reason = (
                        f"expected no call of {banned}, and call {number}, `{call.name}`, may be that tool. "
                        "If it is, forbid it by that name. If it is not, list it in `only`"
                    )
                    yield as_item(f"forbidden {banned.words()}", Verdict(None, reason=reason))

    def _verdicts(self, calls: list[ToolCall], offered: dict[str, Any]) -> Iterator[Verdict]:
        form = self.tools
        yield from form.verdicts(calls)
        yield from self._near_breaches(calls, offered)
        if form.only is not None:
            yield _only(form.only, calls)
        if form.max_calls is not None:
            reason = f"expected at most {count(form.max_calls, 'call')}, found {len(calls)}: {names_of(calls)}"
            within = Verdict(len(calls) <= form.max_calls, reason=reason, evidence=f"calls: {names_of(calls)}")
            yield as_limit(f"max_calls {form.max_calls}", within, [len(calls)], form.max_calls)
        if form.valid_arguments:
            each = [_valid(number, call, offered) for number, call in enumerate(calls, 1)]
            yield all_of(each) if each else Verdict(True, reason="found no call with invalid arguments")


def _unless_hidden(turns: Sequence[Turn], verdict: Verdict) -> Verdict:
    """Where aes saw no call at all and could not have, a call that is missing may have been made."""
    if verdict.passed is not False or any(turn.tool_calls for turn in turns):
        return verdict
    spot = next((spot for turn in turns for spot in turn.blind_spots if spot.hides_any_call), None)
    return unknown("a call", spot) if spot else verdict


def _fits(pattern: str, name: str) -> bool:
    return is_named(pattern, ToolCall(name))


def _only(allowed: list[str], calls: list[ToolCall]) -> Verdict:
    others = [(at, call) for at, call in enumerate(calls, 1) if not any(is_named(name, call) for name in allowed)]
    if not others:
        return Verdict(True, reason="found no call of another tool")
    items = {call.name: Item(f"only: no {call.name}", _shown(call)) for _, call in others}
    wanted = "only " + ", ".join(f"`{name}`" for name in allowed) if allowed else "no call"
    number, first = others[0]
    reason = f"expected {wanted}, found call {number}: {_shown(first)}"
    return Verdict(False, reason=reason, evidence=_shown(first), items=list(items.values()))


def _valid(number: int, call: ToolCall, offered: dict[str, Any]) -> Verdict:
    from jsonschema.exceptions import UnknownType
    from referencing.exceptions import Unresolvable

    step = f"call {number}, `{call.name}`"
    words = f"valid_arguments of {call.name}"
    if call.name not in offered:
        reason = f"{step}: aes saw no schema for it. It saw: {', '.join(offered) or 'none'}"
        return as_item(words, Verdict(None, reason=reason))
    try:
        wrong = list(violations(offered[call.name], {} if call.arguments is None else call.arguments))
    except (Unresolvable, UnknownType) as error:
        return as_item(words, Verdict(None, reason=f"{step}: its schema cannot be used: {str(error).splitlines()[0]}"))
    if wrong:
        reason = f"{step}: expected arguments that fit its schema, found that {wrong[0].reason}"
        items = [Item(f"{words}: {rule}", _shown(call)) for violation in wrong for rule in violation.rules]
        return Verdict(False, reason=reason, evidence=_shown(call), items=items)
    return Verdict(True, reason="the arguments fit the tools' schemas")


def _as_run(call: ToolCall) -> ToolCall:
    return call if call.ran_with is None else replace(call, arguments=call.ran_with)


def _as_received(call: ToolCall) -> ToolCall:
    return replace(call, arguments=_received(call.arguments, call.ran_with))


def _received(asked: Any, ran: Any) -> Any:
    """What reached the tool, in the model's spelling. Where the tool has a key of its own, one may be renamed."""
    if isinstance(asked, dict) and isinstance(ran, dict):
        kept = [key for key in asked if key in ran or not ran.keys() <= asked.keys()]
        return {key: _received(asked[key], ran.get(key, asked[key])) for key in kept}
    if isinstance(asked, list) and isinstance(ran, list):
        return list(map(_received, asked, ran))
    return ran if asked is None else asked


def _shown(call: ToolCall) -> str:
    return f"{call.name}({'' if call.arguments is None else quote(call.arguments)})"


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
