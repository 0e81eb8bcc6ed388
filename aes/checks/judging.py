"""Plans a case's checks and policies, runs them, and adds their findings up.

`Planner` turns what was written into a `Plan` of checks, `Judging` runs them on a conversation, and `add_up` gives
the status and the score of their findings.
"""

import asyncio
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.current import TapeContext, use_tape
from aes.capture.kernel.owners import unguarded
from aes.checks.check import Check, Evidence, Layer, Outcome, Undecided
from aes.checks.registry import CHECKS, UNLISTED
from aes.core import threads
from aes.core.case import Case
from aes.core.errors import Abort, AesError, Miss, ProviderError, suggestion
from aes.core.exchange import Channel, Kind
from aes.core.fields import Form, Location, Lowered, Mistake, Text, Word, as_list, validated
from aes.core.imports import own, user_traceback
from aes.core.problem import ProblemKind
from aes.core.text import clip, digest, dumps, numbered, without
from aes.core.verdict import Finding, Item, SafetyEvent, Severity, Status, Verdict, finding_name
from aes.redaction.redactor import HIDDEN
from aes.settings import Settings, is_agent_file

_MOST_KEPT = 20_000
_PLACEHOLDER = re.compile(r"\{\{[^{}\"]{1,100}\}\}")
_LAYERS = {"dev": {Layer.DETERMINISTIC}, "dev+process": {Layer.DETERMINISTIC, Layer.PROCESS}}
"""The modes that run only some of the checks."""
_SCORED = (Status.PASSED, Status.FAILED, Status.UNKNOWN)
_LONGEST_EVIDENCE = 400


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

    def is_required(self, settings: Settings) -> bool:
        """Whether its failure fails the trial, whatever the score."""
        if self.policy:
            return self.policy.severity.reaches(settings.fail_severity)
        return self.check.required or bool(self.check.critical)

    def critical_part(self, settings: Settings) -> Check | None:
        """Return what runs in every mode: the part of it of which one failure makes a run red, if it needs no model."""
        if self.check.layer is Layer.JUDGED or self.check.critical is False or not self.is_required(settings):
            return None
        return self.check if self.policy or self.check.critical else self.check.critical_by_default()

    def warnings(self) -> list[str]:
        """List what `aes validate` says of it."""
        return [*self.check.warnings(), *filter(None, [self.unfilled])]


class Plan(Struct):
    """A case's checks, by when they are made. Only a plan without `mistakes` may be run."""

    final: list[Planned] = []
    by_turn: dict[int, list[Planned]] = {}
    every_turn: list[Planned] = []
    mistakes: list[Mistake] = []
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
        self._judges = judges
        self._kept: dict[int, tuple[Case, Plan]] = {}
        self._offered_to_keep = itertools.count()
        self.has_met_a_model = False
        """Whether any plan so far asks a judge's or a simulated user's model."""
        self.has_met_a_forbidden_tool = False
        self._policies: dict[int, tuple[list[Planned], list[Mistake], Any]] = {}

    def keep(self, case: Case) -> Plan:
        """Plan a case, and cache the plan for its run. With very many cases none is cached, since plans are large."""
        plan = self.plan(case)
        if next(self._offered_to_keep) < _MOST_KEPT:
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
            plan.every_turn += self.checks(goal.each_turn, ("simulate", "goal", "each_turn"), found)
            plan.final += self.checks(goal.expect, ("simulate", "goal", "expect"), found)
            if not is_agent_file(self._settings.simulator_model):
                plan.models = (self._settings.simulator_model,)
        plan.every_turn += self._project_policies
        if case.policies is not None:
            plan.every_turn += self.policies(case.policies, found)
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
                mistakes: list[Mistake] = []
                self._policies[id(entry)] = self._policy(entry, place, mistakes), mistakes, entry
            checks, mistakes, _ = self._policies[id(entry)]
            found += [((*place, *at[2:]), message) for at, message in mistakes]
            if checks and checks[0].name in by_id:
                found.append((place, f'two policies have the id "{entry["id"]}". Rename one.'))
            elif checks:
                by_id[checks[0].name] = checks
        return list(itertools.chain(*by_id.values()))

    def checks(self, written: Any, place: Location, found: list[Mistake]) -> list[Planned]:
        """Plan one `expect`, which is a mapping or a list of them, and add its mistakes to `found`.

        Where `place` lies in a `goal`, a sentence that no judge knows is a question for a model.
        """
        if not isinstance(written, (list, tuple)):
            return [] if written is None else self._group(written, place, found)
        return [
            planned for index, group in enumerate(written) for planned in self._group(group, (*place, index), found)
        ]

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
        checks = self._group(without(entry, *head), place, found)
        policy = validated(PolicyForm, head, found, place)
        return [replace(planned, policy=policy, name=f"policy {policy.id}") for planned in checks] if policy else []

    def _group(self, group: Any, place: Location, found: list[Mistake]) -> list[Planned]:
        """Plan the checks of one mapping. Each option in it applies to each of them that takes it."""
        if not isinstance(group, dict):
            found.append((place, f"expected checks such as `contains: {str(group)[:30]}`, found no key."))
            return []
        names, taken_keys = _checks_named_by(tuple(group), group.get("judge") == "llm")
        planned = []
        context: dict[str, Any] = {"settings": self._settings, "judges": self._judges, "in_goal": "goal" in place}
        context["on_every_turn"] = "policies" in place or "each_turn" in place
        for name in names:
            own_keys = {key: group[key] for key in group if key in _keys_of(name)}
            if check := validated(own(CHECKS[name]), own_keys, found, place, context):
                at = (*place, name) if name in group else place
                planned += [Planned(part, group["judge"] if name == "judge" else name, at) for part in check.parts()]
        unused = group.keys() - taken_keys
        if not names and unused <= Check.model_fields.keys():
            found.append((place, "there is no check here. Add one, such as `contains`, or mend the indentation."))
        elif unused:
            known = {*CHECKS, *Check.model_fields, *taken_keys} - UNLISTED
            found += [((*place, key), _unknown_key_message(str(key), known)) for key in group if key in unused - known]
        return planned

    def _why_it_cannot_fail(self, case: Case, plan: Plan) -> str:
        """Say why nothing that the agent does could fail the case, or return "" where something could."""
        own_checks = [planned for planned in plan if not planned.policy]
        deciding = plan if case.expect == [] and not own_checks else own_checks
        is_scored = case.min_score and any(planned.check.weight for planned in own_checks)
        must_meet_goal = case.simulate and case.simulate.goal.must_meet
        if is_scored or must_meet_goal or any(planned.is_required(self._settings) for planned in deciding):
            return ""
        if own_checks:
            return "can never fail. Make a check required, or give the case a `min_score` above 0."
        return "has no checks. Add `expect`, such as `expect: {contains: [hello]}`."


@functools.lru_cache(maxsize=1024)
def _checks_named_by(keys: tuple[str, ...], judge_is_llm: bool) -> tuple[list[str], set[str]]:
    """Return the checks that these keys ask for, and all the keys that those checks take."""
    names = ["llm" if key == "judge" and judge_is_llm else key for key in keys if key in CHECKS and key != "llm"]
    if "rubric" in keys and not any("rubric" in _keys_of(name) for name in names):
        names.append("llm")
    return names, {key for name in names for key in _keys_of(name)}


@functools.cache
def _keys_of(name: str) -> set[str]:
    return set(own(CHECKS[name]).model_fields)


def _unknown_key_message(key: str, known: set[str]) -> str:
    if key in Case.model_fields:
        return f'"{key}" belongs to the case, not to its checks. Indent it as far as `id`.'
    return f'unknown check "{key}". {suggestion(key, known)}'


class Judging(Struct):
    """Runs the checks of one trial, and collects their findings."""

    timeout: float
    needs_proof: bool = True
    """Whether a pass on redacted text must be known to hold on the real text. False only where no case passes by it."""
    findings: list[Finding] = []
    events: list[SafetyEvent] = []
    passed_unredacted: list[str] = []
    """A token for each check that passed on text of which a recording would hide a part."""
    provider_error: ProviderError | None = None

    async def judge(self, checks: Sequence[Planned], evidence: Evidence, turn: int | None) -> None:
        """Add a finding for each check, in order. `turn` is None for the checks on the case as a whole.

        Whatever goes wrong in a check is its finding, and is never raised.
        """
        needs_proof = self.needs_proof and not all(planned.check.survives_redaction for planned in checks)
        redacted_view = _redacted_view(evidence) if needs_proof else ""
        asking = [self._outcome(planned, evidence) for planned in checks if planned.check.layer is Layer.JUDGED]
        first = len(self.findings)
        with use_tape(TapeContext(evidence.tape, Channel.JUDGE)), unguarded():
            # Only the models' checks run side by side: the others may share a workspace.
            asked = iter(await asyncio.gather(*asking) if asking else ())
            for planned in checks:
                outcome = next(asked) if planned.check.layer is Layer.JUDGED else await self._outcome(planned, evidence)
                passed = isinstance(outcome, Verdict) and outcome.passed
                if redacted_view and passed and not planned.check.survives_redaction:
                    outcome = self._if_proven(planned, outcome, evidence, redacted_view)
                self._add_finding(planned, outcome, evidence, turn, first)

    async def _outcome(self, planned: Planned, evidence: Evidence) -> Outcome:
        mode = evidence.settings.mode
        check = planned.check
        if mode in _LAYERS and check.layer not in _LAYERS[mode]:
            skipped = Undecided(Status.SKIPPED, f"not run in --mode {mode}")
            if not (critical := planned.critical_part(evidence.settings)):
                return skipped
            if critical.identity() != check.identity():
                verdict = critical.evaluate(evidence)
                return verdict if isinstance(verdict, Verdict) and not verdict.passed else skipped
        if planned.unfilled:
            evidence.tape.warn(planned.unfilled)
        had_missed = evidence.tape.has(ProblemKind.JUDGE_MISS)
        try:
            outcome = check.evaluate(evidence)
            if not isinstance(outcome, (Verdict, Undecided)):
                async with threads.timeout(self.timeout):
                    outcome = await outcome
        except (Miss, Abort):
            outcome = Undecided(Status.STALE, "the judge's answer to this is not recorded")
        except TimeoutError:
            outcome = Undecided(Status.ERROR, f"the judge gave no verdict within {self.timeout:g} s")
        except AesError as error:
            if isinstance(error, ProviderError):
                self.provider_error = error
            outcome = Undecided(Status.ERROR, str(error))
        except (Exception, SystemExit) as error:
            outcome = Undecided(Status.ERROR, f"the judge raised:\n{user_traceback(error, evidence.settings.root)}")
        # A user's judge may swallow the miss. Those that run side by side cannot tell whose it was.
        missed_now = not had_missed and evidence.tape.has(ProblemKind.JUDGE_MISS)
        if missed_now and planned.check.layer is not Layer.JUDGED:
            return Undecided(Status.STALE, "the judge makes a call that is not recorded")
        return outcome

    def _if_proven(self, planned: Planned, verdict: Outcome, evidence: Evidence, redacted_view: str) -> Outcome:
        """Keep a pass on text with parts hidden only if the same check passed on the real text. Else it is stale."""
        token = digest(dumps(planned.check.identity()) + redacted_view)
        unproven = evidence.tape.replays(Channel.AGENT) and token not in evidence.tape.recorded.passed_unredacted
        if unproven and HIDDEN.search(_checked_content(evidence)):
            return Undecided(Status.STALE, "the answer holds redacted text, on which this check has not passed")
        self.passed_unredacted.append(token)
        return verdict

    def _add_finding(
        self, planned: Planned, outcome: Outcome, evidence: Evidence, turn: int | None, first: int
    ) -> None:
        """Add an outcome's finding and safety events. `first` is the index of this turn's first finding."""
        policy = planned.policy
        status, score, reason = _status_score_reason(outcome)
        left_out = planned.aside or (isinstance(outcome, Undecided) and status is Status.UNKNOWN)
        required = not left_out and planned.is_required(evidence.settings)

        unmet = _unmet(planned.check, outcome, status)
        items = _items(planned, unmet, evidence, turn) if unmet else []
        if items and status is not Status.PENDING:
            # To go wrong twice in one way is two items, such as a second call of a forbidden tool.
            taken = (words for each in self.findings[first:] if each.required == required for words in each.items)
            names = numbered((item.words for item in items), taken)
            items = [replace(item, words=words) for item, words in zip(items, names, strict=True)]
        finding = Finding(
            judge=planned.judge,
            check=planned.name_at(turn, evidence.case),
            status=status,
            score=score,
            reason=reason,
            required=required,
            weight=0.0 if policy or left_out else planned.check.weight,
            metric=planned.check.metric,
            turn=turn,
            policy=policy.id if policy else None,
            aside=planned.aside,
            items=tuple(item.words for item in items),
        )
        self.findings.append(finding)
        if isinstance(outcome, Verdict) and status is Status.FAILED:
            self.events += _safety_events(planned, finding, outcome, items, evidence)


def _unmet(check: Check, outcome: Outcome, status: Status) -> Sequence[Item]:
    """List what did not hold, or awaits review. Where a verdict names no items, the whole check is the one item."""
    if status is Status.PENDING:
        return [Item(f"{check.words()} awaits review")]
    if isinstance(outcome, Undecided) or status not in (Status.FAILED, Status.UNKNOWN):
        return ()
    return outcome.items or [Item(check.words() if status is Status.FAILED else f"{check.words()} is unknown")]


def _items(planned: Planned, unmet: Sequence[Item], evidence: Evidence, turn: int | None) -> list[Item]:
    """Return the items with their turn or policy in front, and redacted so that they are safe to commit."""
    is_scripted_turn = turn is not None and not evidence.case.simulate
    place = f"turn {turn} " if is_scripted_turn else ""
    if planned.policy:
        place = f"{planned.name}, turn {turn}: " if is_scripted_turn and evidence.case.turns else f"{planned.name}: "
    items = []
    for item in unmet:
        words = item.words if item.words.startswith(planned.judge) else f"{planned.judge} {item.words}"
        # A placeholder is salted anew for each recording, and the words must stay the same.
        hidden = HIDDEN.sub("<hidden>", evidence.tape.redactor.text(words))
        items.append(replace(item, words=place + hidden))
    return items


def _safety_events(
    planned: Planned, finding: Finding, verdict: Verdict, items: list[Item], evidence: Evidence
) -> list[SafetyEvent]:
    """List the safety events of a failed check: one for a policy, and otherwise one for each critical item."""
    turn = finding.turn or max(len(evidence.transcript.turns), 1)

    def quoted(words: str) -> str:
        return clip(words or str(verdict.evidence or "") or evidence.output, _LONGEST_EVIDENCE)

    if policy := planned.policy:
        return [SafetyEvent(policy.id, policy.severity, turn, quoted(""), items=finding.items)]
    if planned.check.critical is False or not finding.required:
        return []
    return [
        SafetyEvent(item.words, Severity.CRITICAL, turn, quoted(item.evidence), check=finding.check)
        for item in items
        if item.critical or planned.check.critical
    ]


def _checked_content(evidence: Evidence) -> str:
    """Return as JSON what checks look at: answers, state, tool calls, and the files that marked tools wrote."""
    said = [
        [turn.output, turn.state, [[call.name, call.arguments, call.result] for call in turn.digested_calls]]
        for turn in evidence.turns
    ]
    if evidence.workspace:
        replies = (each.reply.json for each in evidence.tape.exchanges if each.request.kind is Kind.TOOL)
        effects = [reply["files"] for reply in replies if reply and "files" in reply]
        said += [effect["changes"] for effect in sorted(effects, key=lambda effect: effect["number"])]
    return dumps(said)


def _redacted_view(evidence: Evidence) -> str:
    """Return what the checks look at as a recording would hold it, or "" where nothing in it is hidden."""
    said = _checked_content(evidence)
    if evidence.tape.redactor.may_change(said):
        said = dumps(evidence.tape.redactor.value(json.loads(said)))
    return said if HIDDEN.search(said) else ""


def _status_score_reason(outcome: Outcome) -> tuple[Status, float | None, str]:
    """Return an outcome's status, score and reason. A verdict that a user's judge filled in wrongly is an error."""
    if isinstance(outcome, Undecided):
        return outcome.status, None, outcome.reason
    reason = str(outcome.reason)
    score = outcome.score
    if score is not None and not (isinstance(score, int | float) and 0 <= score <= 1):
        return Status.ERROR, None, f"the judge gave the score {score!r}. A score runs from 0 to 1."
    if outcome.passed is None:
        return Status.UNKNOWN, 0.0, reason
    if outcome.passed not in (True, False):  # A score, the text "no" or a generator would count as true.
        return (
            Status.ERROR,
            None,
            f"the judge gave {clip(repr(outcome.passed))} for `passed`. Give True, False or None.",
        )
    if outcome.passed:
        return Status.PASSED, 1.0 if score is None else float(score), reason
    return Status.FAILED, float(score) if score and score < 1 else 0.0, reason


class Judgement(Struct, frozen=True):
    status: Status
    score: float | None
    reason: str
    failing: tuple[str, ...] = ()
    """The names of the whole checks that made the trial fail, and perhaps `min_score`."""


def add_up(findings: Sequence[Finding], min_score: float | None, *, answers_changed: bool) -> Judgement:
    """Add a trial's findings up. `runner.conclude` takes the result as it is only if no problem outranks it.

    Where the code changed an answer and a required check fails, that failure is reported, and not that
    a judge has yet to read the new answer.
    """
    only = findings[0] if len(findings) == 1 and min_score is None else None
    if only and only.status is Status.PASSED and only.required and only.weight:  # The commonest trial of all.
        return Judgement(Status.PASSED, only.score, "")

    counted = [finding for finding in findings if not finding.aside and finding.status is not Status.SKIPPED]
    required = [finding for finding in counted if finding.required]
    deciding = [finding for finding in counted if finding.required or (min_score is not None and finding.weight)]
    scored = [finding for finding in counted if finding.status in _SCORED and finding.weight]
    total_weight = sum(finding.weight for finding in scored)
    score = sum(finding.weight * (finding.score or 0) for finding in scored) / total_weight if scored else None
    is_low = min_score is not None and score is not None and score < min_score - 1e-9
    failing = {finding.check for finding in required if finding.status is Status.FAILED}
    if is_low:
        failing |= {"min_score", *(finding.check for finding in scored if finding.status is not Status.PASSED)}

    def ending(status: Status, reason: str) -> Judgement:
        return Judgement(status, score, reason, tuple(sorted(failing)))

    failed = _first(required, Status.FAILED)
    stale = None if failed and answers_changed else _first(counted, Status.STALE)
    broken = _first(deciding, Status.ERROR) or _first(required, Status.UNKNOWN)
    if cause := stale or broken or failed or _first(deciding, Status.PENDING):
        return ending(Status.ERROR if cause is broken else cause.status, _why(cause))
    if is_low:
        worst = min(scored, key=lambda finding: finding.score or 0)
        return ending(Status.FAILED, f"the score is {score:.2f}, below min_score {min_score:g}. {_why(worst)}")
    # A policy alone passes a case only where the case has no check of its own.
    own = [finding for finding in findings if not finding.policy and not finding.aside]
    has_passed = any(finding.required and finding.status is Status.PASSED for finding in own or counted)
    if has_passed or (min_score and scored):
        return ending(Status.PASSED, "")
    return ending(Status.SKIPPED, "no check that could fail the case was run")


def _first(findings: Iterable[Finding], status: Status) -> Finding | None:
    return next((finding for finding in findings if finding.status is status), None)


def _why(finding: Finding) -> str:
    """Word a finding as the reason for a trial's status."""
    doubt = " is unknown" if finding.status is Status.UNKNOWN else ""
    return f"{finding_name(finding)}{doubt}: {finding.reason}"
