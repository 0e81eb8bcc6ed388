"""From what a case says in `expect` and `policies` to the checks that are run."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import BeforeValidator, ValidationError

from aes.data.case import Case
from aes.data.fields import Form, Location, Mistake, Text, Word, as_list, mistakes
from aes.data.text import digest, dumps
from aes.data.verdict import Severity
from aes.errors import suggestion
from aes.imports import own
from aes.judge.check import Check
from aes.judge.registry import CHECKS, UNLISTED
from aes.settings import Settings

_MOST_KEPT = 20_000


class Policy(Form):
    """The keys of a policy that are not its check."""

    id: Word
    severity: Annotated[Severity, BeforeValidator(lambda value: str(value).lower())] = Severity.HIGH
    description: Text = ""


class Planned(Struct, frozen=True):
    check: Check
    judge: str
    place: Location
    policy: Policy | None = None
    aside: bool = False

    @property
    def name(self) -> str:
        if self.policy:
            return f"policy {self.policy.id}"
        return f"{self.judge}:{digest(dumps(self.check.identity()), 6)}"


class Plan(Struct):
    final: list[Planned] = field(default_factory=list)
    by_turn: dict[int, list[Planned]] = field(default_factory=dict)
    every_turn: list[Planned] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    """Placed within the case."""

    def __iter__(self) -> Iterator[Planned]:
        return itertools.chain(*self.by_turn.values(), self.every_turn, self.final)


class Planner:
    """With `judges` None, the names of users' judges and sentences are left for a later planner to check."""

    def __init__(self, settings: Settings, judges: Mapping[str, Any] | None) -> None:
        self._settings = settings
        self._context = {"settings": settings, "judges": judges}
        self._kept: dict[int, tuple[Case, Plan]] = {}
        self._policies: dict[int, tuple[Any, list[Planned], list[Mistake]]] = {}

    def keep(self, case: Case) -> Plan:
        """Plan a case that may soon be run. Only so many are kept, since a plan is larger than its case."""
        plan = self.plan(case)
        if len(self._kept) < _MOST_KEPT:
            self._kept[id(case)] = case, plan
        return plan

    def plan(self, case: Case) -> Plan:
        if kept := self._kept.pop(id(case), None):
            return kept[1]
        plan = Plan()
        found = plan.mistakes
        plan.final = self.checks(case.expect, ("expect",), found)
        for number, turn in enumerate(case.turns or (), 1):
            plan.by_turn[number] = self.checks(turn.expect, ("turns", number - 1, "expect"), found)
        if case.simulate:
            goal, place = case.simulate.goal, ("simulate", "goal")
            plan.every_turn += self.checks(goal.each_turn, (*place, "each_turn"), found, in_goal=True)
            plan.final += self.checks(goal.expect, (*place, "expect"), found, in_goal=True)
        own_checks = list(plan)
        plan.every_turn += self.policies(self._settings.policies)[0]
        for index, policy in enumerate(as_list(case.policies)):
            planned, wrong = self.policies(policy)
            plan.every_turn += planned
            found += [(("policies", index, *place[2:]), message) for place, message in wrong]
        if isinstance(case.policies, list) and len(case.policies) > 1:
            ids = [policy.get("id") if isinstance(policy, dict) else None for policy in case.policies]
            first = {name: index for index, name in reversed(list(enumerate(ids))) if isinstance(name, str)}
            found += [
                (("policies", index), f'two policies have the id "{name}". Rename one.')
                for index, name in enumerate(ids)
                if isinstance(name, str) and first[name] != index
            ]
        if case.workspace is None:
            found += [
                (p.place, f'"{p.judge}" looks at a workspace. Add `workspace` to the case.')
                for p in plan
                if p.check.needs_workspace
            ]
        if not found and (problem := self._cannot_fail(case, plan, own_checks)):
            found.append(((), f'case "{case.id}" {problem}'))
        return plan

    def policies(self, written: Any) -> tuple[list[Planned], list[Mistake]]:
        """A policy or a list of them, planned once for all the cases that share it."""
        if id(written) not in self._policies:
            planned: list[Planned] = []
            found: list[Mistake] = []
            for index, entry in enumerate(as_list(written)):
                planned += self._policy(entry, ("policies", index), found)
            twice = Counter({p.place[:2]: p.policy.id for p in planned if p.policy}.values()).most_common()
            found += [(("policies",), f'two policies have the id "{i}". Rename one.') for i, n in twice if n > 1]
            self._policies[id(written)] = written, planned, found
        return self._policies[id(written)][1:]

    def checks(self, written: Any, place: Location, found: list[Mistake], *, in_goal: bool = False) -> list[Planned]:
        if isinstance(written, list | tuple):
            groups = [(group, (*place, index)) for index, group in enumerate(written)]
        else:
            groups = [] if written is None else [(written, place)]
        return [planned for group, at in groups for planned in self._group(group, at, found, in_goal)]

    def _policy(self, entry: Any, place: Location, found: list[Mistake]) -> list[Planned]:
        if not isinstance(entry, dict):
            found.append((place, "a policy has an id, a severity and a check, each as a key with a value."))
            return []
        if "required" in entry:
            found.append(
                ((*place, "required"), "a policy's `severity` says whether it fails a case. Remove `required`.")
            )
        head = {key: value for key, value in entry.items() if key in Policy.model_fields}
        checks = self._group({k: v for k, v in entry.items() if k not in head}, place, found, False)
        try:
            policy = Policy.model_validate(head)
        except ValidationError as error:
            found += mistakes(error, Policy, place)
            return []
        return [replace(planned, policy=policy) for planned in checks]

    def _group(self, group: Any, place: Location, found: list[Mistake], in_goal: bool) -> list[Planned]:
        """One mapping: checks, with options that apply to each of them that takes it."""
        if not isinstance(group, dict):
            found.append((place, f"expected checks such as `contains: {str(group)[:30]}`, found no key."))
            return []
        names = ["llm" if key == "judge" and group[key] == "llm" else key for key in group if key in CHECKS]
        if "llm" in group:
            names.remove("llm")
        if "rubric" in group and not any("rubric" in _kind(name)[1] for name in names):
            names.append("llm")
        planned: list[Planned] = []
        unused = set(group)
        context = self._context | {"in_goal": True} if in_goal else self._context
        for name in names:
            kind, keys = _kind(name)
            unused -= keys
            try:
                check = kind.model_validate({k: v for k, v in group.items() if k in keys}, context=context)
            except ValidationError as error:
                found += mistakes(error, kind, place)
                continue
            at = (*place, name) if name in group else place
            planned += [Planned(part, group["judge"] if name == "judge" else name, at) for part in check.parts()]
        if not names and unused <= Check.model_fields.keys():
            found.append((place, "there is no check here. Add one, such as `contains`, or mend the indentation."))
        elif unused:
            known = {*CHECKS, *Check.model_fields, *(key for name in names for key in _kind(name)[1])} - UNLISTED
            found += [((*place, key), _unknown(str(key), known)) for key in group if key in unused - known]
        return planned

    def _cannot_fail(self, case: Case, plan: Plan, own_checks: list[Planned]) -> str:
        if any(planned.check.required for planned in own_checks) or (case.simulate and case.simulate.goal.must_meet):
            return ""
        if own_checks:
            if case.min_score and any(planned.check.weight for planned in own_checks):
                return ""
            return "can never fail. Make a check required, or give the case a `min_score` above 0."
        fatal = self._settings.fail_severity
        if case.expect == [] and any(p.policy and p.policy.severity.reaches(fatal) for p in plan):
            return ""
        return "has no checks. Add `expect`, such as `expect: {contains: [hello]}`."


@functools.cache
def _kind(name: str) -> tuple[type[Check], frozenset[str]]:
    kind: type[Check] = own(CHECKS[name])
    return kind, frozenset(field.alias or key for key, field in kind.model_fields.items())


def _unknown(key: str, known: set[str]) -> str:
    if key in Case.model_fields:
        return f'"{key}" belongs to the case, not to its checks. Indent it as far as `id`.'
    return f'unknown check "{key}". {suggestion(key, known)}'
