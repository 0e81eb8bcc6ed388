"""Checks on the tools that an agent called."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Self

from msgspec.structs import replace
from pydantic import AfterValidator, Field, model_validator

from aes.checks.check import Check, Evidence, Layer
from aes.checks.items import all_of, as_item, as_limit, under
from aes.checks.sight import hiding_call, unknown
from aes.checks.steps import StepForm, StepsForm, is_named, names_of
from aes.checks.structure import violations
from aes.checks.values import Mismatch, Wanted, differences, mistyped, parsed
from aes.core.fields import Many, Word
from aes.core.jsonpath import MISSING
from aes.core.text import count, quote
from aes.core.transcript import ToolCall, Turn
from aes.core.verdict import Item, Verdict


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
