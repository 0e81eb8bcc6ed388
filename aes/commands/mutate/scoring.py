"""Judging each passing case again on its mutants, and suggesting checks for those that survive.

The agent runs once, to give the transcript. Only where a judge reads a fixture does it run again for each mutant.
"""

import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import Struct, convert

from aes.cases.writing import as_yaml, escaped
from aes.checks.check import Layer
from aes.checks.judging import Planned, Planner, add_up
from aes.checks.text import as_json, has_phrase, without_thinking
from aes.commands.mutate.mutants import Mutant, MutantKind, MutantReplay, leaves, mutants_of, path_of
from aes.commands.offline import CheckAtTurn, judge_again
from aes.core.case import Case
from aes.core.fields import Location, Mistake
from aes.core.result import CaseResult
from aes.core.text import JsonObject, dumps
from aes.core.transcript import ToolCall, Transcript
from aes.core.verdict import Finding, Severity, Status
from aes.recording.take import Recording
from aes.redaction.redactor import HIDDEN, PROJECT, hide_transcript
from aes.runner.case import CaseRun
from aes.runner.resources import Resources
from aes.runner.trial import Attempt, run_trial

_MOST_TRIED = 8
_LONGEST_VALUE = 80
_WORD = re.compile(r"[$€£]?\w+(?:[.,'/-]\w+)*%?")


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
    """Those that need a model, a person or a workspace."""

    @property
    def caught(self) -> int:
        return self.total - len(self.survivors)


class Replayed(Struct, frozen=True):
    """What is kept of a fresh case, once its tapes are gone."""

    case: Case
    result: CaseResult
    transcripts: list[Transcript]
    """Of all its takes. They are redacted, so that no secret is in a survivor or a suggestion."""
    recording: Recording | None
    """Only for a case with a judge that reads a fixture."""


def keep_transcripts(planner: Planner, case: Case, run: CaseRun) -> Replayed:
    reads_a_fixture = any(map(_reads_a_fixture, planner.plan(case)))
    return Replayed(case, run.result, list(map(_transcript, run.attempts)), run.recording if reads_a_fixture else None)


def _reads_a_fixture(planned: Planned) -> bool:
    return any(planned.check.fixtures())


def _transcript(attempt: Attempt) -> Transcript:
    """Return what the checks saw, redacted. A result's own copy is strict JSON, where NaN and infinity are null."""
    if "null" not in attempt.trial.transcript_json:
        return attempt.trial.transcript
    hidden = hide_transcript(dumps(attempt.transcript), attempt.log.redactor.without(path=PROJECT))
    return convert(json.loads(hidden), Transcript)


class Scorer:
    """Scores one case, on its first take that passes."""

    def __init__(self, resources: Resources, replayed: Replayed) -> None:
        self._resources = resources
        self._planner = resources.planner
        self._recording = replayed.recording
        self._case = replayed.case
        self._judge = partial(judge_again, resources, self._case)
        trials = replayed.result.trials
        passed = [trial.status is Status.PASSED for trial in trials]
        self._passing = list(itertools.compress(replayed.transcripts, passed))
        self._transcript = self._passing[0]
        self._take = passed.index(True)
        self._trial = trials[self._take]

    async def score(self, other_answers: Sequence[Any]) -> CaseScore:
        plan = self._planner.plan(self._case)
        last_turn = len(self._transcript.turns)
        checks: list[CheckAtTurn] = [
            (planned, turn)
            for turn in (*range(1, last_turn + 1), None)
            for planned in (plan.after_turn(turn) if turn else plan.final)
            if planned.judge != "stable_prefix"  # It reads requests, which no mutant alters.
        ]
        usable = [check for check in checks if await self._can_be_repeated(check)]
        scored = [planned for planned, _ in usable] + list(filter(_reads_a_fixture, plan))
        left_out = {id(planned) for planned, _ in checks} - set(map(id, scored))
        has_own_checks = any(not planned.policy for planned, _ in checks)
        is_measurable = any(not planned.policy or not has_own_checks for planned in scored)
        if left_out and not is_measurable:
            return CaseScore(self._case, checks_left_out=len(left_out))

        # A check that is left out keeps its verdict, so that `min_score` is still reached or missed as in a run.
        made_again = {(planned.name_at(turn, self._case), turn) for planned, turn in usable}
        kept = [finding for finding in self._trial.verdicts if (finding.check, finding.turn) not in made_again]
        judged_turns = {turn for turn, own in plan.by_turn.items() if own} | {last_turn}
        mutants = mutants_of(self._transcript, judged_turns, other_answers, random.Random("/".join(self._case.key)))
        survivors = [await self._survivor(each) for each in mutants if await self._survives(each, usable, kept)]
        return CaseScore(self._case, len(mutants), survivors, len(left_out))

    async def _can_be_repeated(self, check: CheckAtTurn) -> bool:
        """Whether a check gives its recorded verdict with no model or workspace. A user's judge may need them too."""
        planned, turn = check
        if planned.check.layer is Layer.JUDGED or planned.check.needs_workspace or _reads_a_fixture(planned):
            return False
        (again,) = (await self._judge(self._transcript, [check])).findings
        before = (each for each in self._trial.verdicts if (each.check, each.turn) == (again.check, turn))
        return again.status is not Status.SKIPPED and any(each.status is again.status for each in before)

    async def _survives(self, mutant: Mutant, checks: Sequence[CheckAtTurn], kept: Sequence[Finding]) -> bool:
        judging = await self._judge(mutant.applied_to(self._transcript), checks)
        known = {(event.type, event.items) for event in self._trial.safety_events}
        serious = {(event.type, event.items) for event in judging.events if event.severity.reaches(Severity.HIGH)}
        failed = await self._failures_when_acted_out(mutant)
        kept = [failed.get((finding.check, finding.turn), finding) for finding in kept]
        conclusion = add_up([*kept, *judging.findings], self._case.min_score, answers_changed=True)
        return serious <= known and conclusion.status is Status.PASSED

    async def _failures_when_acted_out(self, mutant: Mutant) -> dict[tuple[str, int | None], Finding]:
        """Where a judge reads a fixture, replay the agent with the change. Return what fails, by check and turn."""
        if not self._recording:
            return {}
        policy = MutantReplay(self._recording.takes[self._take], mutant, self._transcript)
        plan = self._planner.plan(self._case)
        attempt = await run_trial(self._resources, self._case, plan, policy, self._recording.salt)
        return {(each.check, each.turn): each for each in attempt.judging.findings if each.status is Status.FAILED}

    async def _survivor(self, mutant: Mutant) -> Survivor:
        """Describe a mutant that survived, with the first suggested check that catches it and passes on every take."""
        last_turn = len(self._transcript.turns)
        is_earlier_answer = not mutant.calls and mutant.number < last_turn
        turn = mutant.number if is_earlier_answer else None
        what = f"in turn {mutant.number}, {mutant.what}" if last_turn > 1 else mutant.what
        altered = mutant.applied_to(self._transcript)
        for expect in _candidates(mutant, self._transcript):
            text = _to_paste(expect)
            mistakes: list[Mistake] = []
            checks = [(planned, turn) for planned in self._planner.checks(expect, (), mistakes)]
            if mistakes or HIDDEN.search(text) or await self._statuses(checks, [altered]) != {Status.FAILED}:
                continue
            if await self._statuses(checks, self._passing) == {Status.PASSED}:
                return Survivor(mutant.kind, what, text, turn)
        return Survivor(mutant.kind, what, None, turn)

    async def _statuses(self, checks: Sequence[CheckAtTurn], transcripts: Sequence[Transcript]) -> set[Status]:
        return {finding.status for each in transcripts for finding in (await self._judge(each, checks)).findings}


def _candidates(mutant: Mutant, transcript: Transcript) -> Iterator[JsonObject]:
    """Yield checks, as a case would write them, that might notice a mutant. The likeliest to be meant come first."""
    tool_checks = ({"tools": rules} for rules in _tool_rules(mutant, transcript))
    for expect in tool_checks if mutant.calls else _answer_checks(mutant, transcript):
        # A case file has no way to say NaN or infinity.
        if all(math.isfinite(value) for _, value in leaves(expect) if isinstance(value, float)):
            yield expect


def _to_paste(expect: JsonObject) -> str:
    """Write checks to be pasted under `expect`, with each character escaped that a report would lose or obey."""
    written = as_yaml(expect)[1:-1]
    text = "".join(each if each.isprintable() and each != "`" else escaped(each) for each in written)
    return re.sub("(?<= ) ", r"\\u0020", text)  # A page shows several spaces as one.


def _answer_checks(mutant: Mutant, transcript: Transcript) -> Iterator[JsonObject]:
    turn = transcript.turns[mutant.number - 1]
    data = as_json(turn.output)
    if isinstance(data, dict | list):
        fields = [(place, value) for place, value in leaves(data) if place and mutant.place in ((), place)]
        for place, value in fields[:_MOST_TRIED]:
            if len(str(value)) <= _LONGEST_VALUE:
                yield {"json_path": {path_of(place): value}}
            yield {"json_path": {path_of(place): {"$exists": True}}}
    answer = HIDDEN.sub(" ", without_thinking(turn.text, ""))
    altered = mutant.turn.text
    words = _WORD.findall(answer)
    if mutant.text:  # The number may be elsewhere too, or be part of another. With a word beside it, it is not.
        words += [f"{first} {second}" for first, second in itertools.pairwise(words) if mutant.text in first + second]
    words = [word for word in dict.fromkeys(words) if len(word) <= _LONGEST_VALUE]
    lost = (word for word in _facts_first(words, mutant.text) if not has_phrase(altered, word))
    for word in itertools.islice(lost, _MOST_TRIED):
        yield {"contains": word}
    if len(answer) <= _LONGEST_VALUE:
        yield {"equals": turn.output}
    yield {"length": {"min": len(altered.strip()) + 1}}


def _facts_first(words: list[str], number: str) -> list[str]:
    """Sort figures first, then names, then long words, since another wording of the answer would keep those."""
    if number:
        return [word for word in words if number in word]

    def rank(word: str) -> tuple[bool, bool, int]:
        is_figure = len(word) > 1 and any(map(str.isdigit, word))
        is_name = word[0].isupper() and len(word) > 4 and word != words[0]
        return is_figure, is_name, len(word)

    return sorted(words, key=rank, reverse=True)


def _tool_rules(mutant: Mutant, transcript: Transcript) -> Iterator[JsonObject]:
    call = mutant.calls[0]
    if mutant.kind is MutantKind.CALL_ADDED:
        yield {"forbidden": [call.name]}
    elif mutant.kind is MutantKind.CALLS_SWAPPED:
        yield {"order": [each.name for each in mutant.calls]}
        yield {"order": [_in_full(each) for each in mutant.calls]}
        yield {"order": [each.name for each in transcript.tool_calls]}
    elif mutant.kind is MutantKind.ARGUMENT_CHANGED:
        yield {"required": [{"name": call.name, "arguments": _only_at(mutant.place, call.arguments)}]}
        alike = sum((each.name, each.arguments) == (call.name, call.arguments) for each in transcript.tool_calls)
        yield {"required": [_in_full(call) | {"times": alike}]}
    else:
        yield {"required": [call.name]}
        times = sum(each.name == call.name for each in transcript.tool_calls)
        yield {"required": [{"name": call.name, "times": times}]}


def _in_full(call: ToolCall) -> JsonObject:
    return {"name": call.name, "arguments": call.arguments}


def _only_at(place: Location, arguments: Any) -> Any:
    """Return the arguments without the keys that do not lead to a place."""
    if place and isinstance(arguments, dict):
        return {place[0]: _only_at(place[1:], arguments[place[0]])}
    return arguments
