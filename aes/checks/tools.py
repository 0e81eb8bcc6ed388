"""Checks on the steps that an agent took: its tool calls, and its OpenTelemetry spans.

`StepsForm` judges required, forbidden and ordered steps of either kind. `Tools` and `Spans` add what is their own.
"""

import dataclasses
import difflib
import importlib
import itertools
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.alias_generators import to_snake

from aes.checks.check import (
    Bounds,
    Check,
    Evidence,
    Layer,
    agent_did_not_run,
    all_of,
    at_most,
    explained,
    failed,
    prefixed,
    spelled,
    unknown,
    with_items,
)
from aes.checks.data import Mismatch, Wanted, differences, fits, violations, why_incomparable
from aes.checks.text import normalised, parsed
from aes.core.fields import Count, Form, Lowered, Many, Word, typed
from aes.core.jsonpath import MISSING
from aes.core.text import JsonObject, clip, count, dumps, quote
from aes.core.transcript import BlindSpot, Hidden, Span, ToolCall
from aes.core.verdict import Item, Verdict

Steps = Sequence[Any]
"""The tool calls or the spans of the turns under judgement, in order."""
_NO_SPANS = "aes saw no span at all. It sees those of a Python agent with tracing on"
_EXACT_COUNT = BeforeValidator(
    lambda value: value if isinstance(value, dict | Bounds) else {"min": value, "max": value}
)


def is_named(name: str, step: Any) -> bool:
    """Whether a step has this name, or is of this kind. A `*` in the name stands for any text."""
    pattern = ".*".join(map(re.escape, normalised(name).strip().split("*")))
    names = filter(None, (step.name, getattr(step, "kind", "")))
    return any(re.fullmatch(pattern, normalised(each).strip(), re.DOTALL) for each in names)


class StepForm(Form):
    """Describes the steps of one name. A name alone is its short form."""

    noun: ClassVar[str]
    blank: ClassVar[Any]
    """A step that has none of the details that a form can ask for."""
    forbidden_is_critical: ClassVar[bool] = False
    name: Word
    times: Annotated[Bounds, _EXACT_COUNT] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        if isinstance(typed(value), bool):
            raise ValueError('give a name, or "*" for any')
        return value if isinstance(value, dict | cls) else {"name": value}

    @abstractmethod
    def differences(self, step: Any) -> list[Mismatch]:
        """List how a step of this name differs from the one described."""

    @abstractmethod
    def breach(self, step: Any) -> str:
        """Write out the step if it breaks this rule, where the rule forbids. Otherwise return an empty text."""

    def names(self, step: Any) -> bool:
        return is_named(self.name, step)

    def matches(self, step: Any) -> bool:
        return self.names(step) and not self.differences(step)

    def why_not_run(self, step: Any) -> str:
        """Say why a listed step never ran, or return "". Such a step meets no need, but counts against a limit."""
        return ""

    @property
    def phrase(self) -> str:
        """The words that follow `noun` in a reason, as in "a call of `search`"."""
        return f"of {self}" if self.noun == "call" else f"named {self}"

    @abstractmethod
    def doubt(self, step: Any) -> str:
        """Say why a step of this name that does not match may still be the one that was meant, or return ""."""

    def words(self) -> str:
        """Describe the step in full, for an item."""
        return f"{self.name} with {spelled(self._details())}" if self._details() else self.name

    def __str__(self) -> str:
        return f"`{self.name}` with {clip(dumps(self._details()))}" if self._details() else f"`{self.name}`"

    def _details(self) -> JsonObject:
        return self.model_dump(exclude_unset=True, exclude={"name", "times", "exact"})


S = TypeVar("S", bound=StepForm)


class StepsForm(Form, Generic[S]):
    """The rules on one kind of step. A list of names is short for `required`."""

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

    def verdicts(self, taken: Steps) -> Iterator[Verdict]:
        """Yield a verdict for each rule, on the steps that were taken."""
        for wanted in self.required:
            yield _required(wanted, wanted.times or Bounds(min=self.required.count(wanted)), taken)
        for banned in self.forbidden:
            yield _forbidden(banned, taken)
        if self.order:
            yield _ordered(self.order, taken)


def _names_of(taken: Steps) -> str:
    return clip(", ".join(step.name for step in taken), 400) or "none"


def _required(wanted: StepForm, times: Bounds, taken: Steps) -> Verdict:
    named = {
        number: wanted.differences(step)
        for number, step in enumerate(taken, 1)
        if wanted.names(step) and not wanted.why_not_run(step)
    }
    near = {number: mismatches for number, mismatches in named.items() if mismatches}
    found = len(named) - len(near)
    not_run = _not_run(wanted, taken)
    if found >= times.min:
        found += len(not_run)
    if times.holds(found):
        return Verdict(True, reason=f"found {count(found, wanted.noun)} {wanted.phrase}")
    if not found and near:
        misses = [
            f"{wanted.noun} {number}, `{wanted.name}`: {mismatches[0].reason}" for number, mismatches in near.items()
        ]
        reason = "; ".join(misses[:3])
    elif not found and times == Bounds(min=1) and not not_run:
        reason = f"expected a {wanted.noun} {wanted.phrase}, found {_names_of(taken)}"
    else:
        noun = wanted.noun if (times.max or times.min) == 1 else f"{wanted.noun}s"
        reason = f"expected {times} {noun} {wanted.phrase}, found {found}"
    return _not_taken(wanted, taken, reason, _unmet(wanted, times, found, near.values()))


def _not_taken(wanted: StepForm, taken: Steps, reason: str, unmet: Iterable[str]) -> Verdict:
    """Return the failure for a needed step, with these items. The reason also tells if the step was only asked for."""
    reason = "; ".join([reason, *_not_run(wanted, taken)[:1]])
    return Verdict(False, reason=reason, evidence=f"{wanted.noun}s: {_names_of(taken)}", items=list(map(Item, unmet)))


def _not_run(wanted: StepForm, taken: Steps) -> list[str]:
    """List a reason for each step that would be the one wanted, had it run."""
    return [
        f"{wanted.noun} {number}, `{step.name}`: {why}"
        for number, step in enumerate(taken, 1)
        if (why := wanted.why_not_run(step)) and wanted.matches(step)
    ]


def _unmet(wanted: StepForm, times: Bounds, found: int, near: Collection[list[Mismatch]]) -> Iterator[str]:
    """Yield the items of a required step. The further the agent is from it, the more of them fail."""
    if found >= times.min:
        yield f"required {wanted.words()}, at most {count(times.max or 0, 'time')}"
    elif times.min > 1:
        yield f"required {wanted.words()}, at least {count(times.min, 'time')}"
    if not found:
        if not near:
            yield f"required {wanted.name}"
        for mismatches in min(near, key=len, default=wanted.differences(wanted.blank)):
            yield f"required {wanted.name}: {mismatches.item}"


def _forbidden(banned: StepForm, taken: Steps) -> Verdict:
    words = f"forbidden {banned.words()}"
    failures = []
    doubts = []
    for number, step in enumerate(taken, 1):
        if shown := banned.breach(step):
            item = f"{words} ({step.name})" if "*" in banned.name else words
            reason = f"expected no {banned.noun} {banned.phrase}, found {banned.noun} {number}: {shown}"
            failures.append(failed(item, reason, shown, critical=banned.forbidden_is_critical))
        elif banned.names(step) and (doubt := banned.doubt(step)):
            doubts.append(unknown(words, f"{banned.noun} {number}, `{step.name}`: {doubt}"))
    return _first_of(failures + doubts[:1], f"found no {banned.noun} {banned.phrase}")


def _first_of(breaches: list[Verdict], reason_if_none: str) -> Verdict:
    """Return the first breach with the items of them all, or a pass where there is none."""
    items = [item for later in breaches[1:] for item in later.items]
    return with_items(breaches[0], *items) if breaches else Verdict(True, reason=reason_if_none)


def _ordered(order: Sequence[StepForm], taken: Steps) -> Verdict:
    """Judge whether these steps were taken in this order. Other steps may come between."""
    names = ", then ".join(f"`{step.name}`" for step in order)
    failures = []
    last = -1
    for index, wanted in enumerate(order):
        places = [at for at, step in enumerate(taken) if wanted.matches(step) and not wanted.why_not_run(step)]
        if later := [at for at in places if at > last]:
            last = later[0]
            continue
        words = f"order: {wanted.words()}"
        unmet = [] if places else [words]
        missing = str(wanted)
        if index:
            unmet.insert(0, f"{words} after {order[index - 1].name}")
            missing += f" after `{order[index - 1].name}`"
        failures.append(
            _not_taken(wanted, taken, f"expected {names}, found no {missing} in: {_names_of(taken)}", unmet)
        )
    return _first_of(failures, f"found {names}")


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
    forbidden_is_critical = True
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

    def breach(self, step: ToolCall) -> str:
        return next((_shown(call) for call in (step, _as_run(step)) if self.matches(call)), "")

    def why_not_run(self, step: ToolCall) -> str:
        received = replace(step, arguments=_received(step.arguments, step.ran_with))
        is_lost = step.ran_with is not None and self.matches(step) and not self.matches(received)
        reason = "it was asked for, but aes did not see the tool run with those arguments"
        return reason if step.not_run or is_lost else ""

    def doubt(self, step: ToolCall) -> str:
        for call in (step, _as_run(step)):
            is_result_unseen = "result" in self.model_fields_set and not call.answered
            if is_result_unseen and not self._differences_in_arguments(call):
                return "aes did not see its result, which never went back to a model. Forbid the call by its arguments"
            if self.arguments is not None and (why := why_incomparable(self.arguments, call.arguments, "arguments")):
                return why
        return ""

    def differences(self, step: ToolCall) -> list[Mismatch]:
        mismatches = self._differences_in_arguments(step)
        if "result" in self.model_fields_set:
            result = step.result if step.answered else MISSING
            is_other_text = isinstance(result, str) and not fits(self.result, result)
            if is_other_text and (data := parsed(result)) is not MISSING:  # Data reaches a model as text.
                result = data
            mismatches += differences(self.result, result, "result", partial=not self.exact)
        return mismatches

    def _differences_in_arguments(self, step: ToolCall) -> list[Mismatch]:
        given = {} if step.arguments is None else step.arguments
        mismatches = differences(self.arguments, given, "arguments", partial=not self.exact)
        return [] if self.arguments is None else list(mismatches)


class ToolsForm(StepsForm[ToolCallForm]):
    only: Many[ToolName] | None = None
    max_calls: Count | None = None
    valid_arguments: bool = False

    def all_verdicts(self, calls: list[ToolCall], offered: JsonObject) -> Iterator[Verdict]:
        """Yield a verdict for each rule, on the calls that aes saw. `offered` holds each tool's schema."""
        yield from self.verdicts(calls)
        yield from self._near_breaches(calls, offered)
        if self.only is not None:
            yield self._only(calls)
        if (most := self.max_calls) is not None:
            reason = f"expected at most {count(most, 'call')}, found {len(calls)}: {_names_of(calls)}"
            yield at_most(f"max_calls {most}", reason, len(calls), most, f"calls: {_names_of(calls)}")
        if self.valid_arguments:
            each = [_valid(number, call, offered) for number, call in enumerate(calls, 1)]
            yield all_of(each) if each else Verdict(True, reason="found no call with invalid arguments")

    def unasked_breaches(self, runs: list[ToolCall], calls: list[ToolCall], offered: JsonObject) -> Iterator[Verdict]:
        """Yield a failure for each ban that none of the calls breaks, but a run that aes saw unasked does."""
        for banned in self.forbidden:
            if not any(map(banned.breach, calls)) and (shown := next(filter(None, map(banned.breach, runs)), "")):
                reason = f"expected no call of {banned}, but the agent's code ran {shown}"
                yield failed(f"forbidden {banned.words()}", reason, shown, critical=True)
        asked = {call.name for call in calls}
        others = [run for run in runs if run.name in offered and run.name not in asked and self._is_not_allowed(run)]
        for run in others[:1] if self.only is not None else ():
            reason = f"expected no tool but those in `only`, but the agent's code ran {_shown(run)}"
            yield failed(f"only: no {run.name}", reason, _shown(run))

    def hidden_breaches(self, spots: list[BlindSpot]) -> Iterator[Verdict]:
        """Yield an unknown for each rule that a call in one of these blind spots could break."""
        # One of low confidence counts only against a rule that names the tool: else it is most likely no call.
        sure = [spot for spot in spots if not spot.low_confidence]
        for banned in self.forbidden:
            counted = sure if banned.name == "*" else spots
            yield from _if_hidden(f"forbidden {banned.words()}", f"no call of {banned}", counted, banned.names)
        for wanted in self.required:
            if wanted.times and wanted.times.max is not None:
                expected = f"{wanted.times} calls of {wanted}"
                yield from _if_hidden(f"required {wanted.words()}", expected, sure, wanted.names)
        if self.only is not None:
            yield from _if_hidden("only", "no other tool", sure, self._is_not_allowed)
        if self.max_calls is not None:
            yield from _if_hidden(f"max_calls {self.max_calls}", f"at most {count(self.max_calls, 'call')}", sure)
        if self.valid_arguments:
            yield from _if_hidden("valid_arguments", "valid arguments", sure)

    def _near_breaches(self, calls: list[ToolCall], offered: JsonObject) -> Iterator[Verdict]:
        """Yield an unknown for a call of a tool that a forbidden name may mean, unless another rule allows it."""
        allowed = [*(self.only or ()), *(step.name for step in (*self.required, *self.order))]
        for banned, (number, call) in itertools.product(self.forbidden, enumerate(calls, 1)):
            is_near = not banned.names(call) and _may_mean(banned.name, call.name, offered)
            if is_near and not banned.differences(call) and not any(is_named(name, call) for name in allowed):
                reason = (
                    f"expected no call of {banned}, and call {number}, `{call.name}`, may be that tool. "
                    "If it is, forbid it by that name. If it is not, list it in `only`"
                )
                yield unknown(f"forbidden {banned.words()}", reason)

    def _only(self, calls: list[ToolCall]) -> Verdict:
        others = [(number, call) for number, call in enumerate(calls, 1) if self._is_not_allowed(call)]
        if not others:
            return Verdict(True, reason="found no call of another tool")
        items = {call.name: Item(f"only: no {call.name}", _shown(call)) for _, call in others}
        wanted = f"only `{'`, `'.join(self.only)}`" if self.only else "no call"
        number, first = others[0]
        reason = f"expected {wanted}, found call {number}: {_shown(first)}"
        return Verdict(False, reason=reason, evidence=_shown(first), items=list(items.values()))

    def _is_not_allowed(self, call: ToolCall) -> bool:
        return not any(is_named(name, call) for name in self.only or ())


class Tools(Check):
    """The agent's tool calls are as these keys say. `tools: [a, b]` is short for `required`.

    - `required`: each of these was called. `times` is a count, or `{min, max}`.
    - `forbidden`: none of these was called. It is unknown if only an unseen result or a type keeps a call from
      matching, as with `7` and `"7"`, or if a tool of a like name was called in its place. A name that no case's
      model was offered draws a warning.
    - `order`: these were called in this order. Other calls may come between.
    - `only`: no other tool was called.
    - `max_calls`: there were at most this many calls.
    - `valid_arguments`: each call fits the schema with which its tool was offered. It is unknown without one.

    A call is a name, or a `name` with `arguments` and `result`. Those may hold more keys than you give, unless
    `exact` is true. A `*` in a name stands for any text.

    A model's request counts as a call. Replay fails if the tool [no longer runs](replay.md#tools-that-aes-sees-run).
    For a tool that is marked or in `watched_tools`, `required` and `order` need a run with the arguments that were
    asked for, and `forbidden` also sees those that defaults fill in. A request that did not run still counts against
    a limit. Where the function takes an argument under another name, the model's value counts.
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
        verdicts = list(self.tools.all_verdicts(evidence.tool_calls, offered))
        spots = [spot for turn in evidence.turns for spot in turn.blind_spots if Hidden.TOOL_CALLS in spot.hides]
        hiding_all = [spot for spot in spots if not spot.names]
        if hiding_all and not evidence.tool_calls:  # A call that is missing may have been made.
            unseen = Verdict(None, reason=f"expected a call, but {explained(hiding_all[0])}")
            verdicts = [unseen if each.passed is False else each for each in verdicts]
        elif spots:
            verdicts = [self._with_advice(each, spots) for each in verdicts]
        if runs := [run for turn in evidence.turns for run in turn.unasked_runs]:
            verdicts += self.tools.unasked_breaches(runs, evidence.tool_calls, offered)
        return prefixed("tools:", all_of([*verdicts, *self.tools.hidden_breaches(spots)]))

    def _with_advice(self, verdict: Verdict, spots: list[BlindSpot]) -> Verdict:
        """Tell, of a failure for a missing call, that the model may have called that tool in its text."""
        unmet = tuple(
            item.words.partition(" ")[2] for item in verdict.items if item.words.startswith(("required", "order"))
        )
        missing = [
            step
            for step in (*self.tools.required, *self.tools.order)
            if any(words.startswith(step.name) for words in unmet)
        ]
        hiding = (spot for spot in spots for step in missing if any(step.names(ToolCall(name)) for name in spot.names))
        spot = next(hiding, None)
        return dataclasses.replace(verdict, reason=f"{verdict.reason}, but {explained(spot)}") if spot else verdict

    def forbidden_tools(self) -> list[str]:
        return [call.name for call in self.tools.forbidden if "*" not in call.name]

    def critical_by_default(self) -> Self | None:
        form = ToolsForm.model_construct(forbidden=self.tools.forbidden)
        return self.model_copy(update={"tools": form}) if form.forbidden else None

    def bans(self) -> Self | None:
        """Return this check with only `forbidden` and `only`, which no later call can mend. None if it has neither."""
        form = ToolsForm.model_construct(forbidden=self.tools.forbidden, only=self.tools.only)
        return self.model_copy(update={"tools": form}) if form.forbidden or form.only is not None else None


def _may_mean(name: str, called: str, offered: JsonObject) -> bool:
    """Whether a name may mean the tool that was called: in other letter case, or under a framework's prefix.

    Where only the called tool is offered, it may also be that tool renamed, or the name may be a slip for it.
    """
    is_alike = bool(re.fullmatch(rf"(?i)(.+(__|[./:]))?{re.escape(name)}", called))
    if called not in offered or "*" in name:
        return is_alike
    if name in offered:
        return False
    fewer, more = sorted((Counter(name), Counter(called)), key=Counter.total)
    is_a_slip = fewer <= more and more.total() - fewer.total() <= 1 and difflib.get_close_matches(name, [called])
    return is_alike or bool(is_a_slip) or set(to_snake(name).split("_")) <= set(to_snake(called).split("_"))


def _if_hidden(
    words: str, expected: str, spots: list[BlindSpot], breaks_rule: Callable[[ToolCall], bool] = bool
) -> list[Verdict]:
    """Return an unknown for a rule if one of the blind spots could hide a call that breaks it, or else nothing."""
    hiding = [spot for spot in spots if not spot.names or any(breaks_rule(ToolCall(name)) for name in spot.names)]
    return [unknown(words, f"expected {expected}, but {explained(spot)}") for spot in hiding[:1]]


def _valid(number: int, call: ToolCall, offered: JsonObject) -> Verdict:
    """Judge a call's arguments by the schema with which its tool was offered."""
    step = f"call {number}, `{call.name}`"
    words = f"valid_arguments of {call.name}"
    if call.name not in offered:
        return unknown(words, f"{step}: aes saw no schema for it. It saw: {', '.join(offered) or 'none'}")
    try:
        mismatches = list(violations(offered[call.name], {} if call.arguments is None else call.arguments))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        return unknown(words, f"{step}: its schema cannot be used: {cause}")
    if not mismatches:
        return Verdict(True, reason="the arguments fit the tools' schemas")
    reason = f"{step}: expected arguments that fit its schema, found that {mismatches[0][0]}"
    items = [Item(f"{words}: {rule}", _shown(call)) for _, rules in mismatches for rule in rules]
    return Verdict(False, reason=reason, evidence=_shown(call), items=items)


def _as_run(call: ToolCall) -> ToolCall:
    return call if call.ran_with is None else replace(call, arguments=call.ran_with)


def _received(asked: Any, ran: Any) -> Any:
    """Return the arguments that reached the tool, in the model's spelling.

    A key that the tool lacks is dropped, unless the tool has a key of its own, which may be that one renamed.
    """
    if isinstance(asked, dict) and isinstance(ran, dict):
        kept = [key for key in asked if key in ran or not ran.keys() <= asked.keys()]
        return {key: _received(asked[key], ran.get(key, asked[key])) for key in kept}
    if isinstance(asked, list) and isinstance(ran, list):
        return list(map(_received, asked, ran))
    return ran if asked is None else asked


def _shown(call: ToolCall) -> str:
    return f"{call.name}({'' if call.arguments is None else quote(call.arguments)})"


class SpanForm(StepForm):
    noun = "span"
    blank = Span("", status="")
    attributes: dict[Word, Wanted] = Field(default_factory=dict)
    status: Annotated[Literal["ok", "error", "unset"], Lowered] | None = None
    parent: Word | None = None

    def differences(self, step: Span) -> list[Mismatch]:
        found = {"attributes": step.attributes, "status": step.status, "parent": step.parent or MISSING}
        wanted = self.model_dump(include=set(found), exclude_defaults=True)
        return list(differences(wanted, found, "", partial=True))

    def doubt(self, step: Span) -> str:
        is_other = self.status not in (None, step.status) or self.parent not in (None, step.parent)
        return "" if is_other else why_incomparable(self.attributes, step.attributes, "attributes")

    def breach(self, step: Span) -> str:
        shown = f"{step.name} {quote(step.attributes)}" if step.attributes else step.name
        return shown if self.matches(step) else ""


class Spans(Check):
    """As `tools`, for the sampled OpenTelemetry spans of a Python agent. It needs the `tracing` extra.

    A span is a name, or a `name` with `attributes`, `status` (`ok`, `error` or `unset`) and the name of its
    `parent`. Spans are ordered by their start. With no span at all, `forbidden` is unknown.

    Any tracer provider works. If no global one is set when the first such case runs, aes sets one that exports
    nothing.
    """

    layer = Layer.PROCESS
    spans: StepsForm[SpanForm]

    @model_validator(mode="after")
    def _extra_is_installed(self) -> Self:
        try:  # Imported now, it is not counted in the first turn's latency.
            importlib.import_module("opentelemetry.sdk.trace")
        except ImportError:
            raise ValueError('"spans" needs OpenTelemetry. Install aes with its `tracing` extra') from None
        return self

    def evaluate(self, evidence: Evidence) -> Verdict:
        emitted = [span for turn in evidence.turns for span in turn.spans]
        verdict = prefixed("spans:", all_of(list(self.spans.verdicts(emitted))))
        if not any(turn.spans for turn in evidence.transcript.turns):
            if verdict.passed:
                verdict = Verdict(None, reason=_NO_SPANS)
            elif self.spans.forbidden:
                verdict = with_items(verdict, Item("spans: forbidden is unknown"))
        return agent_did_not_run(evidence, "emitted no spans") or verdict
