"""From what a case says in `expect` and `policies` to the checks that are run."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Struct, field
from msgspec.structs import replace

from aes.checks.check import Check
from aes.checks.registry import CHECKS, UNLISTED
from aes.core.case import Case
from aes.core.errors import suggestion
from aes.core.fields import Form, Location, Lowered, Mistake, Text, Word, as_list, validated
from aes.core.imports import own
from aes.core.text import digest, dumps
from aes.core.verdict import Severity
from aes.settings import Settings, is_agent_file

_MOST_KEPT = 20_000
_PLACEHOLDER = re.compile(r"\{\{[^{}\"]{1,100}\}\}")


class PolicyForm(Form):
    """The keys of a policy that are not its check."""

    id: Word
    severity: Annotated[Severity, Lowered] = Severity.HIGH
    description: Text = ""


class Planned(Struct):
    """One check of a case, ready to be run."""

    check: Check
    judge: str
    """Its key in `expect`, or the name of the user's judge."""
    place: Location
    policy: PolicyForm | None = None
    aside: bool = False
    """Shown apart and never counted."""
    name: str = ""
    """Tells it from other checks in stored files. It holds a digest, so it is not for people to read."""
    unfilled: str = ""
    """A warning of a `{{name}}` in it that no row of `examples` filled in."""

    def __post_init__(self) -> None:
        identity = dumps(self.check.identity())
        self.name = self.name or f"{self.judge}:{digest(identity, 6)}"
        if found := _PLACEHOLDER.search(identity):
            self.unfilled = (
                f"{self.judge} takes {found[0]} as it is written, since no row of `examples` fills it in. "
                "Add `examples` to the case, unless that text is meant."
            )

    def name_at(self, turn: int | None, case: Case) -> str:
        """Return its name in a finding. That has no turn for a simulated user, whose turns vary in number."""
        return self.name if turn is None or self.policy or case.simulate else f"turn {turn} {self.name}"

    def warnings(self) -> list[str]:
        """List what `aes validate` says of it."""
        return [*self.check.warnings(), *filter(None, [self.unfilled])]


class Plan(Struct):
    """A case's checks, by when they are made. Only a plan without `mistakes` may be run."""

    final: list[Planned] = field(default_factory=list)
    by_turn: dict[int, list[Planned]] = field(default_factory=dict)
    every_turn: list[Planned] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    """Placed within the case."""
    models: tuple[str, ...] = ()
    """Those that the checks and the simulated user ask."""

    def __iter__(self) -> Iterator[Planned]:
        return itertools.chain(*self.by_turn.values(), self.every_turn, self.final)

    @property
    def reads_spans(self) -> bool:
        return any(planned.judge == "spans" for planned in self)

    def after_turn(self, number: int) -> list[Planned]:
        return [*self.by_turn.get(number, ()), *self.every_turn]


class Planner:
    """Makes plans. It never raises for what a user wrote, but lists the mistakes.

    With `judges` None, the names of users' judges and sentences are left for a later planner to check.
    """

    def __init__(self, settings: Settings, judges: Mapping[str, Any] | None) -> None:
        self._settings = settings
        self._context = {"settings": settings, "judges": judges}
        self._kept: dict[int, tuple[Case, Plan]] = {}
        self._offered_to_keep = 0
        self.has_met_a_model = False
        """Whether any plan so far asks a judge's or a simulated user's model."""
        self.has_met_a_forbidden_tool = False
        self._policies: dict[int, tuple[list[Planned], list[Mistake], Any]] = {}

    def keep(self, case: Case) -> Plan:
        """Plan a case that may soon be run. Of very many none is kept, since a plan is larger than its case."""
        plan = self.plan(case)
        self._offered_to_keep += 1
        if self._offered_to_keep <= _MOST_KEPT:
            self._kept[id(case)] = (case, plan)
        else:
            self._kept.clear()
        return plan

    def plan(self, case: Case) -> Plan:
        """Plan the case's own checks, its policies and the project's."""
        if kept := self._kept.pop(id(case), None):
            return kept[1]
        found: list[Mistake] = []
        plan = Plan(self.checks(case.expect, ("expect",), found), mistakes=found)
        for number, turn in enumerate(case.turns or (), 1):
            plan.by_turn[number] = self.checks(turn.expect, ("turns", number - 1, "expect"), found)
        if case.simulate:
            goal = case.simulate.goal
            plan.every_turn += self.checks(goal.each_turn, ("simulate", "goal", "each_turn"), found, in_goal=True)
            plan.final += self.checks(goal.expect, ("simulate", "goal", "expect"), found, in_goal=True)
            if not is_agent_file(self._settings.simulator_model):
                plan.models = (self._settings.simulator_model,)
        plan.every_turn += self._project_policies + self.policies(case.policies, found)
        for planned in plan:
            if not self._settings.mode.startswith("dev"):
                plan.models += tuple(planned.check.models(self._settings))
            self.has_met_a_forbidden_tool |= bool(planned.check.forbidden_tools())
            if planned.check.needs_workspace and case.workspace is None:
                found.append((planned.place, f'"{planned.judge}" looks at a workspace. Add `workspace` to the case.'))
            for name in planned.check.fixtures():
                if name not in (known := self._settings.with_fixtures(case.fixtures).fixture_names):
                    hint = suggestion(name, known) or "List it in `fixtures`."
                    found.append((planned.place, f'the judge names "{name}", which is no fixture. {hint}'))
        if not found and (why := self._why_it_cannot_fail(case, plan)):
            found.append(((), f'case "{case.id}" {why}'))
        self.has_met_a_model |= bool(plan.models)
        return plan

    def policies(self, written: Any, found: list[Mistake]) -> list[Planned]:
        """Plan a policy or a list of them, and add their mistakes to `found`. Cases that share one share its plan."""
        entries = [(index, entry) for index, some in enumerate(as_list(written)) for entry in as_list(some)]
        by_id: dict[str, list[Planned]] = {}
        for index, entry in entries:
            place = ("policies", index)
            if id(entry) not in self._policies:  # The entry is kept, so that no other object can take its `id`.
                wrong: list[Mistake] = []
                self._policies[id(entry)] = self._policy(entry, place, wrong), wrong, entry
            checks, wrong, _ = self._policies[id(entry)]
            found += [((*place, *at[2:]), message) for at, message in wrong]
            if checks and checks[0].name in by_id:
                found.append((place, f'two policies have the id "{entry["id"]}". Rename one.'))
            elif checks:
                by_id[checks[0].name] = checks
        return list(itertools.chain(*by_id.values()))

    def checks(self, written: Any, place: Location, found: list[Mistake], *, in_goal: bool = False) -> list[Planned]:
        """Plan one `expect`, which is a mapping or a list of them, and add its mistakes to `found`."""
        if not isinstance(written, (list, tuple)):
            return [] if written is None else self._group(written, place, found, in_goal=in_goal)
        groups = (self._group(group, (*place, index), found, in_goal=in_goal) for index, group in enumerate(written))
        return list(itertools.chain(*groups))

    @functools.cached_property
    def _project_policies(self) -> list[Planned]:
        return self.policies(self._settings.policies, [])

    def _policy(self, entry: Any, place: Location, found: list[Mistake]) -> list[Planned]:
        if not isinstance(entry, dict):
            found.append((place, "a policy has an id, a severity and a check, each as a key with a value."))
            return []
        for option in ("required", "critical"):
            if option in entry:
                message = f"a policy's `severity` says whether it fails a case. Remove `{option}`."
                found.append(((*place, option), message))
        head = {key: value for key, value in entry.items() if key in PolicyForm.model_fields}
        group = {key: value for key, value in entry.items() if key not in head}
        checks = self._group(group, place, found, in_goal=False)
        policy = validated(PolicyForm, head, found, place)
        return [replace(planned, policy=policy, name=f"policy {policy.id}") for planned in checks] if policy else []

    def _group(self, group: Any, place: Location, found: list[Mistake], *, in_goal: bool) -> list[Planned]:
        """Plan the checks of one mapping. Each option in it applies to each of them that takes it."""
        if not isinstance(group, dict):
            found.append((place, f"expected checks such as `contains: {str(group)[:30]}`, found no key."))
            return []
        names, unused = _named(tuple(group), group.get("judge") == "llm")
        planned: list[Planned] = []
        context = self._context | {"in_goal": True} if in_goal else self._context
        for name in names:
            kind, keys = _kind(name)
            own_keys = group if group.keys() <= keys else {k: v for k, v in group.items() if k in keys}
            if check := validated(kind, own_keys, found, place, context):
                at = (*place, name) if name in group else place
                planned += [Planned(part, group["judge"] if name == "judge" else name, at) for part in check.parts()]
        if not names and unused <= Check.model_fields.keys():
            found.append((place, "there is no check here. Add one, such as `contains`, or mend the indentation."))
        elif unused:
            known = {*CHECKS, *Check.model_fields, *(key for name in names for key in _kind(name)[1])} - UNLISTED
            found += [((*place, key), _unknown(str(key), known)) for key in group if key in unused - known]
        return planned

    def _why_it_cannot_fail(self, case: Case, plan: Plan) -> str:
        """Say why nothing that the agent does could fail the case, or return "" where something could."""
        own_checks = [planned.check for planned in plan if not planned.policy]
        can_fail = (check.required or check.critical or (case.min_score and check.weight) for check in own_checks)
        if any(can_fail) or (case.simulate and case.simulate.goal.must_meet):
            return ""
        if own_checks:
            return "can never fail. Make a check required, or give the case a `min_score` above 0."
        fatal = (planned.policy and planned.policy.severity.reaches(self._settings.fail_severity) for planned in plan)
        if case.expect == [] and any(fatal):
            return ""
        return "has no checks. Add `expect`, such as `expect: {contains: [hello]}`."


@functools.lru_cache(maxsize=1024)
def _named(keys: tuple[str, ...], judge_is_llm: bool) -> tuple[list[str], frozenset[str]]:
    """The checks that these keys ask for, and the keys that none of them takes."""
    names = ["llm" if key == "judge" and judge_is_llm else key for key in keys if key in CHECKS]
    if "llm" in keys:
        names.remove("llm")
    if "rubric" in keys and not any("rubric" in _kind(name)[1] for name in names):
        names.append("llm")
    return names, frozenset(keys).difference(*(_kind(name)[1] for name in names))


@functools.cache
def _kind(name: str) -> tuple[type[Check], frozenset[str]]:
    """A check's class, and the keys that it takes."""
    kind: type[Check] = own(CHECKS[name])
    return kind, frozenset(field.alias or key for key, field in kind.model_fields.items())


def _unknown(key: str, known: set[str]) -> str:
    if key in Case.model_fields:
        return f'"{key}" belongs to the case, not to its checks. Indent it as far as `id`.'
    return f'unknown check "{key}". {suggestion(key, known)}'
