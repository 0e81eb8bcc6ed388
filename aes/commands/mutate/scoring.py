"""Judging each passing case again on its mutants. The agent runs only once, to give the transcript."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import replace

from aes.capture.policy import Replay
from aes.checks.check import Evidence, Layer
from aes.checks.judging import Judging, conclude
from aes.checks.plan import Plan, Planned
from aes.checks.tools import Tools, is_named
from aes.commands.mutate import suggestions
from aes.commands.mutate.mutants import Mutant, MutantKind, mutants_of
from aes.commands.offline import FreshCase, offline_session, study_fresh
from aes.core.case import Case
from aes.core.fields import Mistake
from aes.core.result import CaseResult
from aes.core.text import dumps
from aes.core.transcript import ToolCall, Transcript
from aes.core.verdict import Finding, Severity, Status
from aes.recording.take import Take
from aes.redaction.redactor import HIDDEN, PROJECT, hide_transcript
from aes.runner.selection import Filters
from aes.runner.session import Session
from aes.runner.trial.attempt import Attempt
from aes.settings import Settings

CheckAtTurn = tuple[Planned, int | None]
"""A check, and the turn on which it is made. None is the case as a whole."""


class Survivor(Struct, frozen=True):
    """A mutant with which the case still passes."""

    kind: MutantKind
    what: str
    suggestion: str | None
    """A check, as YAML, that passes on every passing take and fails on the mutant."""
    turn: int | None
    """The turn under which that check goes. None is the case's own `expect`."""


class CaseScore(Struct, frozen=True):
    case: Case
    total: int = 0
    survivors: Sequence[Survivor] = ()
    checks_left_out: int = 0
    """Those that need a model, a person, a workspace or a fixture."""

    @property
    def caught(self) -> int:
        return self.total - len(self.survivors)


class Scores(Struct, frozen=True):
    cases: list[CaseScore]
    """The passing ones. One with a `total` of 0 is not measured."""
    not_passing: list[CaseResult]
    left_out: list[CaseResult]
    never_called: list[str]
    never_checked: list[str]

    @property
    def caught(self) -> int:
        return sum(case.caught for case in self.cases)

    @property
    def total(self) -> int:
        return sum(case.total for case in self.cases)

    @property
    def score(self) -> float | None:
        return self.caught / self.total if self.total else None


class _Replayed(Struct, frozen=True):
    """What is kept of a fresh case, once its tapes are gone."""

    case: Case
    plan: Plan
    result: CaseResult
    transcripts: list[Transcript]
    """Of all its takes. They are redacted, so that no secret is in a survivor or a suggestion."""


def score_checks(settings: Settings, filters: Filters) -> Scores:
    """The same files give the same scores. Raises `AesError` for a mistake, and where no case is fresh."""
    with offline_session(settings, filters) as (session, cases):
        return session.complete(_score(session, cases))


async def _score(session: Session, cases: list[Case]) -> Scores:
    studied = await study_fresh(session, cases, _keep)
    transcripts = [transcript for each in studied.found for transcript in each.transcripts]
    answers = [each.transcripts[0].turns[-1].output for each in studied.found]
    scores = [await _Scorer(session, each).score(answers) for each in studied.found if each.result.passed]

    offered = {name for transcript in transcripts for name in transcript.tool_schemas}
    called = {call.name for transcript in transcripts for call in transcript.tool_calls}
    stale = {result.key for result in studied.left_out}
    plans = [each.plan for each in studied.found]
    plans += [session.resources.planner.plan(case) for case in cases if case.key in stale]
    mentioned = set(_tool_names(plans))
    return Scores(
        cases=scores,
        not_passing=[each.result for each in studied.found if not each.result.passed],
        left_out=studied.left_out,
        never_called=sorted(offered - called),
        never_checked=sorted(
            tool for tool in offered | called if not any(is_named(name, ToolCall(tool)) for name in mentioned)
        ),
    )


async def _keep(fresh: FreshCase) -> _Replayed:
    return _Replayed(fresh.case, fresh.plan, fresh.result, list(map(_transcript, fresh.attempts)))


def _transcript(attempt: Attempt) -> Transcript:
    """As the checks saw it, but redacted. A result's own is strict JSON, in which NaN and infinity are null."""
    if "null" not in attempt.trial.transcript_json:
        return attempt.trial.transcript
    hidden = hide_transcript(
        dumps(attempt.conversation.transcriber.transcript()), attempt.tape.redactor.without(path=PROJECT)
    )
    return convert(json.loads(hidden), Transcript)


def _tool_names(plans: Sequence[Plan]) -> Iterator[str]:
    for plan in plans:
        for planned in plan:
            if isinstance(planned.check, Tools):
                rules = planned.check.tools
                yield from (call.name for call in (*rules.required, *rules.forbidden, *rules.order))
                yield from rules.only or ()


class _Scorer:
    """Scores one case, on its first take that passes."""

    def __init__(self, session: Session, replayed: _Replayed) -> None:
        self._resources = session.resources
        self._case = replayed.case
        self._plan = replayed.plan
        trials = replayed.result.trials
        passing = [at for at, trial in enumerate(trials) if trial.status is Status.PASSED]
        self._trial = trials[passing[0]]
        self._transcript = replayed.transcripts[passing[0]]
        self._passing = [replayed.transcripts[at] for at in passing]

    async def score(self, other_answers: Sequence[Any]) -> CaseScore:
        # It reads requests, which no mutant alters.
        checks = [check for check in self._checks() if check[0].judge != "stable_prefix"]
        usable = [check for check in checks if await self._can_be_made_again(check)]
        left_out = {id(planned) for planned, _ in checks} - {id(planned) for planned, _ in usable}
        has_own_checks = any(not planned.policy for planned, _ in checks)
        if left_out and not any(not planned.policy or not has_own_checks for planned, _ in usable):
            return CaseScore(self._case, checks_left_out=len(left_out))

        # A check that is left out keeps its verdict, so that `min_score` is still reached or missed as in a run.
        made_again = {(planned.name_at(turn, self._case), turn) for planned, turn in usable}
        kept = [finding for finding in self._trial.verdicts if (finding.check, finding.turn) not in made_again]
        judged_turns = {turn for turn, own in self._plan.by_turn.items() if own} | {len(self._transcript.turns)}
        chance = random.Random("/".join(self._case.key))
        mutants = mutants_of(self._transcript, judged_turns, other_answers, chance)
        survivors = [await self._survivor(each) for each in mutants if await self._survives(each, usable, kept)]
        return CaseScore(self._case, len(mutants), survivors, len(left_out))

    def _checks(self) -> Iterator[CheckAtTurn]:
        for turn in range(1, len(self._transcript.turns) + 1):
            yield from ((planned, turn) for planned in self._plan.after_turn(turn))
        yield from ((planned, None) for planned in self._plan.final)

    async def _can_be_made_again(self, check: CheckAtTurn) -> bool:
        """A user's judge may need a model or a workspace too. Without it, its verdict is not what it was."""
        planned, turn = check
        if planned.check.layer is Layer.JUDGED or planned.check.needs_workspace:
            return False
        (again,) = (await self._judge([check], self._transcript)).findings
        before = (each for each in self._trial.verdicts if (each.check, each.turn) == (again.check, turn))
        return again.status is not Status.SKIPPED and any(each.status is again.status for each in before)

    async def _survives(self, mutant: Mutant, checks: Sequence[CheckAtTurn], kept: Sequence[Finding]) -> bool:
        judging = await self._judge(checks, mutant.applied_to(self._transcript))
        known = {(event.type, event.items) for event in self._trial.safety_events}
        serious = (event for event in judging.events if event.severity.reaches(Severity.HIGH))
        if any((event.type, event.items) not in known for event in serious):
            return False
        conclusion = conclude([*kept, *judging.findings], self._case.min_score, answers_changed=True)
        return conclusion.status is Status.PASSED

    async def _survivor(self, mutant: Mutant) -> Survivor:
        is_earlier_answer = not mutant.calls and mutant.number < len(self._transcript.turns)
        turn = mutant.number if is_earlier_answer else None
        what = f"in turn {mutant.number}, {mutant.what}" if len(self._transcript.turns) > 1 else mutant.what
        return Survivor(mutant.kind, what, await self._suggestion(mutant, turn), turn)

    async def _suggestion(self, mutant: Mutant, turn: int | None) -> str | None:
        altered = mutant.applied_to(self._transcript)
        for expect in suggestions.candidates(mutant, self._transcript):
            text = suggestions.as_yaml(expect)
            mistakes: list[Mistake] = []
            checks = [(planned, turn) for planned in self._resources.planner.checks(expect, (), mistakes)]
            if mistakes or HIDDEN.search(text) or await self._statuses(checks, [altered]) != {Status.FAILED}:
                continue
            if await self._statuses(checks, self._passing) == {Status.PASSED}:
                return text
        return None

    async def _statuses(self, checks: Sequence[CheckAtTurn], transcripts: Sequence[Transcript]) -> set[Status]:
        return {finding.status for each in transcripts for finding in (await self._judge(checks, each)).findings}

    async def _judge(self, checks: Sequence[CheckAtTurn], transcript: Transcript) -> Judging:
        """On a tape with nothing on it, which refuses any call that a judge makes."""
        resources = self._resources
        judging = Judging(resources.agents.setups[self._case.key].judges_timeout, vouches=False)
        with closing(resources.shared.open_trial(Replay(Take()), "", None)) as tape:
            for turn, group in itertools.groupby(checks, key=lambda check: check[1]):
                so_far = transcript if turn is None else replace(transcript, turns=transcript.turns[:turn])
                turns = so_far.turns if turn is None else so_far.turns[-1:]
                evidence = Evidence(
                    case=self._case,
                    transcript=so_far,
                    turns=turns,
                    settings=resources.settings,
                    tape=tape,
                    models=resources.models,
                    workspace=None,
                )
                await judging.judge([planned for planned, _ in group], evidence, turn)
        return judging
