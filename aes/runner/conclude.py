"""What comes of a trial. `conclude` alone sets its status, from its problems and its verdicts.

To add a problem, give it a `ProblemKind` and a row in `_RULES`, and report it to the tape where it is detected.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.tape import TrialLog
from aes.checks.judging import Judgement, Judging, add_up
from aes.core.exchange import Channel, Exchange, Kind
from aes.core.problem import Problem, ProblemKind, warnings_among
from aes.core.result import Drift, ErrorKind, Source, Trial
from aes.core.text import clip, digest, dumps, quick_dumps
from aes.core.transcript import Transcript, Turn, Usage
from aes.core.verdict import Finding, Status, finding_name
from aes.recording.take import asked_models, reusable_share
from aes.redaction.redactor import PROJECT, Redactor, hide_texts, hide_transcript, texts_of

_SALTED = re.compile(r"<aes:redacted:[a-z]+>")


class Effect(Enum):
    """What a problem does to its trial. With any effect but `NONE`, the trial's take is not saved."""

    NONE = auto()
    UNSAVED = auto()
    """The verdicts still decide the status."""
    FAILED = auto()
    STALE = auto()
    ERROR = auto()


class _Rule(Struct, frozen=True):
    replay: Effect
    live: Effect
    record: Effect
    fault: ErrorKind = ErrorKind.HARNESS
    prefix: str = ""


_NONE, _UNSAVED, _FAILED, _STALE, _ERROR = Effect
_RULES = {
    # The first row that a trial has a problem of decides. All of them outrank the verdicts.
    ProblemKind.NO_RECORDING: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.OTHER_OUTCOME: _Rule(_FAILED, _FAILED, _FAILED),
    ProblemKind.NEW_CALL: _Rule(_ERROR, _ERROR, _ERROR),
    ProblemKind.CHANGED_CALL: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.MISS: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.SIMULATOR_MISS: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.UNANSWERED_CALL: _Rule(_ERROR, _ERROR, _ERROR, ErrorKind.PROVIDER, "provider error: "),
    ProblemKind.HARNESS: _Rule(_ERROR, _ERROR, _ERROR),
    ProblemKind.TIMEOUT: _Rule(_ERROR, _ERROR, _ERROR, ErrorKind.TIMEOUT),
    ProblemKind.CRASH: _Rule(_ERROR, _ERROR, _ERROR, ErrorKind.CRASH),
    ProblemKind.SIMULATOR_CRASH: _Rule(_ERROR, _ERROR, _ERROR, ErrorKind.JUDGE),
    ProblemKind.REJECTED_CALL: _Rule(_ERROR, _ERROR, _ERROR, ErrorKind.PROVIDER, "provider error: "),
    ProblemKind.UNUSED_CALL: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.UNSOUND_TAKE: _Rule(_STALE, _STALE, _STALE),
    ProblemKind.LATE_CALL: _Rule(_STALE, _ERROR, _ERROR),
    ProblemKind.LOST_MODEL_CALLS: _Rule(_NONE, _ERROR, _ERROR),
    ProblemKind.LOST_VERDICT: _Rule(_NONE, _NONE, _UNSAVED),
    ProblemKind.STOPPED: _Rule(_NONE, _NONE, _UNSAVED),
    ProblemKind.UNRECORDABLE: _Rule(_NONE, _NONE, _ERROR, prefix="not saved: "),
    # These act through the verdicts: a judge's is stale, and a check that needs to have seen everything is unknown.
    ProblemKind.JUDGE_MISS: _Rule(_NONE, _NONE, _NONE),
    ProblemKind.BLIND_SPOT: _Rule(_NONE, _NONE, _NONE),
    ProblemKind.WARNING: _Rule(_NONE, _NONE, _NONE),
}
_SCORES_ZERO = (ErrorKind.TIMEOUT, ErrorKind.CRASH, ErrorKind.JUDGE)


class Conclusion(Struct, frozen=True):
    trial: Trial
    problem: Problem | None
    """The problem that decided. None where the verdicts did, and nothing stands in the way of saving."""

    @property
    def may_be_saved(self) -> bool:
        return self.problem is None


def conclude(
    trial: Trial, problems: Iterable[Problem], *, judgement: Judgement | None = None, saving: bool = False
) -> Conclusion:
    """Return the trial with its status, and say whether its take may be saved. Nothing is changed in place.

    `judgement` is what its verdicts add up to. Leave it out for a trial that was concluded before and has a further
    problem. `saving` says that the take is about to be saved, which more problems forbid.
    """
    if judgement:
        trial = replace(
            trial,
            status=judgement.status,
            score=judgement.score,
            reason=judgement.reason,
            failing=judgement.failing,
            fault=ErrorKind.JUDGE if judgement.status is Status.ERROR else None,
        )
    ranked = sorted(problems, key=lambda problem: list(_RULES).index(problem.kind))
    for problem in ranked:
        rule = _RULES[problem.kind]
        effect = rule.replay if trial.source is Source.REPLAY else rule.live
        if saving:
            effect = rule.record
        if effect is Effect.NONE:
            continue
        if effect is Effect.FAILED:
            failing = tuple(sorted({*trial.failing, *(f"outcome of {tool}" for tool in problem.tools)}))
            trial = replace(trial, status=Status.FAILED, score=0.0, reason=str(problem), failing=failing, fault=None)
        elif effect is not Effect.UNSAVED:
            is_stale = effect is Effect.STALE
            trial = replace(
                trial,
                status=Status.STALE if is_stale else Status.ERROR,
                score=0.0 if rule.fault in _SCORES_ZERO else None,
                reason=rule.prefix + str(problem),
                failing=(),
                fault=None if is_stale else rule.fault,
                drift=_every_change(problem, ranked) if is_stale else (),
                traceback=problem.traceback,
            )
        return Conclusion(trial, problem)
    return Conclusion(trial, None)


def _every_change(deciding: Problem, problems: Sequence[Problem]) -> tuple[Drift, ...]:
    """Return how a stale trial differs from its take: in each call that it went on past, and in how it ended."""
    if deciding.kind is not ProblemKind.CHANGED_CALL:
        return deciding.drift or (Drift(str(deciding)),)
    changes = [drift for problem in problems if problem.kind is deciding.kind for drift in problem.drift]
    rest = conclude(unjudged(Source.REPLAY), [problem for problem in problems if problem.kind is not deciding.kind])
    return tuple(dict.fromkeys([*changes, *rest.trial.drift]))


def _would_fail(
    log: TrialLog, findings: Sequence[Finding], judgement: Judgement, known: Collection[str]
) -> Iterator[str]:
    """Yield what is wrong with a stale trial besides, and is in neither its take nor the baseline's `known` items."""
    if not (log.first(ProblemKind.MISS) or log.first(ProblemKind.SIMULATOR_MISS)):  # A refusal makes its own crash.
        others = [problem for problem in log.problems if _RULES[problem.kind].replay is not Effect.STALE]
        if (ending := conclude(unjudged(Source.REPLAY), others).trial).counted:
            yield f"{ending.reason}\n{ending.traceback}".rstrip()
    new = set(judgement.failing).difference(log.recorded.failing, known)
    for finding in findings:
        if finding.check in new and any(item not in known for item in finding.items):
            yield f"{finding_name(finding)}: {clip(finding.reason, 2000)}"


def unjudged(source: Source) -> Trial:
    """Return a trial that has no result yet, for `conclude`."""
    return Trial(Status.SKIPPED, source)


def result_of(
    log: TrialLog,
    transcript: Transcript,
    judging: Judging,
    min_score: float | None,
    source: Source,
    known_failures: Collection[str] = (),
) -> Conclusion:
    """Measure, conclude and redact a trial. Every result passes here, so history and reports never see a secret."""
    turns = transcript.turns
    trial = Trial(
        Status.SKIPPED,
        Source.REPLAY if log.is_replay else source,
        verdicts=tuple(judging.findings),
        safety_events=tuple(judging.events),
        warnings=warnings_among(log.problems) if log.problems else (),
        answers_only=log.answers_only,
        changed_calls=log.changed_calls,
        recorded_failing=log.recorded.failing if log.is_replay and log.recorded.status else None,
        detail=quick_dumps(transcript),
    )
    trial.measure(turns)
    if log.exchanges:
        _measure_calls(trial, log, turns)
    answers_changed = False
    if log.is_replay and log.first(ProblemKind.JUDGE_MISS):
        answers_changed = log.redactor.value([turn.output for turn in turns]) != list(log.recorded.answers)
    judgement = add_up(judging.findings, min_score, answers_changed=answers_changed)
    conclusion = conclude(trial, log.problems, judgement=judgement)
    if conclusion.trial.status is Status.STALE:
        conclusion.trial.would_fail = tuple(_would_fail(log, judging.findings, judgement, known_failures))
        if log.first(ProblemKind.CHANGED_CALL):  # A pass on old answers must count nowhere.
            conclusion.trial.verdicts = ()
    log.rules.secrets.read_environment()
    return Conclusion(_redacted(conclusion.trial, log.redactor), conclusion.problem)


def _measure_calls(trial: Trial, log: TrialLog, turns: Sequence[Turn]) -> None:
    trial.reusable_share = reusable_share(log.exchanges, turns)
    if not log.is_replay:
        trial.asked_models = tuple(map(log.redactor.text, asked_models(log.exchanges)))
    if questions := [exchange for exchange in log.exchanges if exchange.request.kind is Kind.MODEL]:
        trial.judge_usage = _usage(questions, Channel.JUDGE)
        trial.simulator_usage = _usage(questions, Channel.SIMULATOR)


def _usage(questions: Sequence[Exchange], channel: Channel) -> Usage:
    asked = (exchange for exchange in questions if exchange.channel is channel)
    return Usage.total(Usage(**exchange.reply.json["usage"]) for exchange in asked if exchange.reply.json)


def _redacted(trial: Trial, redactor: Redactor) -> Trial:
    if redactor.may_change(texts_of(trial) + trial.detail, but_for=PROJECT):
        redactor = redactor.without(path=PROJECT)
        trial = hide_texts(trial, redactor)
        trial.detail = hide_transcript(trial.detail, redactor)
        trial.behaviour = _SALTED.sub("", dumps(redactor.value(json.loads(trial.behaviour))))
    trial.behaviour = digest(trial.behaviour, 8)
    return trial
