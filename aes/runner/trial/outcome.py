"""What a finished conversation comes to: its verdicts, unless something outranks them."""

import json
import re
from bdb import BdbQuit
from collections.abc import Sequence

from msgspec.structs import replace

from aes import providers
from aes.capture.soundness import unanswered
from aes.checks.judging import conclude
from aes.core.errors import AesError, ProviderError
from aes.core.exchange import Channel, Exchange, Kind
from aes.core.imports import user_traceback
from aes.core.result import Drift, ErrorKind, Source, Trial
from aes.core.text import clip, digest, dumps, quick_dumps
from aes.core.transcript import Turn, Usage
from aes.core.verdict import Status
from aes.recording.prompt_cache import reusable_share
from aes.redaction.redactor import PROJECT, Redactor, hide_texts, hide_transcript, texts_of
from aes.runner.trial.conversation import Conversation

_SALTED = re.compile(r"<aes:redacted:[a-z]+>")


def provider_error_of(conversation: Conversation) -> ProviderError | None:
    """A live call that got no answer. One that the agent may have caused is left to its crash or its timeout."""
    tape = conversation.tape
    error = conversation.error
    agent_failed = error is not None or conversation.deadline.expired
    for failure in unanswered(tape, tape.paid) if tape.paid else ():
        if not (failure.by_agent and agent_failed):
            return failure
    shared = conversation.resources.shared
    if shared.paid and not tape.is_offline and (failed := shared.failure()):
        return ProviderError(f"a shared request failed: {failed}", failed.retry_after, transient=failed.transient)
    return conversation.judging.provider_error or (error if isinstance(error, ProviderError) else None)


def trial_of(conversation: Conversation, provider_error: ProviderError | None, setup_error: str) -> Trial:
    """The trial's result, redacted. Every result passes through here, so history and reports never see a secret."""
    tape = conversation.tape
    tape.rules.secrets.read_environment()
    trial = _overruled(_judged(conversation), conversation, provider_error, setup_error)
    return _redacted(trial, tape.redactor)


def _judged(conversation: Conversation) -> Trial:
    tape = conversation.tape
    judging = conversation.judging
    turns = conversation.transcriber.turns
    replayed = tape.replays(Channel.AGENT)
    answers_changed = bool(replayed and tape.misses) and (
        tape.redactor.value([turn.output for turn in turns]) != list(tape.recorded.answers)
    )
    conclusion = conclude(judging.findings, conversation.case.min_score, answers_changed=answers_changed)
    trial = Trial(
        status=conclusion.status,
        source=Source.REPLAY if replayed else conversation.resources.options.source,
        score=conclusion.score,
        reason=conclusion.reason,
        verdicts=tuple(judging.findings),
        safety_events=tuple(judging.events),
        failing=conclusion.failing,
        fault=ErrorKind.JUDGE if conclusion.status is Status.ERROR else None,
        warnings=tuple(tape.warnings),
        ending=conversation.ending,
        answers_only=conversation.answers_only or tape.answers_only,
        recorded_failing=tape.recorded.failing if replayed and tape.recorded.status else None,
        detail=quick_dumps(conversation.transcriber.transcript(conversation.printed.text())),
    )
    _add_up(trial, turns)
    if tape.exchanges:
        trial.reusable_share = reusable_share(tape.exchanges, turns)
        if questions := [exchange for exchange in tape.exchanges if exchange.request.kind is Kind.MODEL]:
            trial.judge_usage = _usage(questions, Channel.JUDGE)
            trial.simulator_usage = _usage(questions, Channel.SIMULATOR)
    return trial


def _add_up(trial: Trial, turns: Sequence[Turn]) -> None:
    """`behaviour` is left as text here, and becomes a digest once it is redacted."""
    seconds = 0.0 if turns else None
    usages = []
    acts = []
    models: set[str] = set()
    for turn in turns:
        seconds = None if seconds is None or turn.seconds is None else seconds + turn.seconds
        acts.append([turn.output, turn.tool_calls and [[call.name, call.arguments] for call in turn.digested_calls]])
        if turn.usage.calls:
            usages.append(turn.usage)
        if turn.model_calls:
            models.update(call.model for call in turn.model_calls if call.model)
    trial.turns = len(turns)
    trial.seconds = seconds and round(seconds, 3)
    trial.behaviour = dumps(acts)
    if usages or models:
        trial.usage = Usage.total(usages)
        trial.models = tuple(sorted(models))


def _usage(questions: Sequence[Exchange], channel: Channel) -> Usage:
    asked = (exchange for exchange in questions if exchange.channel is channel)
    return Usage.total(Usage(**exchange.reply.json["usage"]) for exchange in asked if exchange.reply.json)


def _overruled(
    trial: Trial, conversation: Conversation, provider_error: ProviderError | None, setup_error: str
) -> Trial:
    """What outranks the verdicts: a miss, then a provider's fault, then a crash, then a call that was not made."""
    tape = conversation.tape
    error = conversation.error
    if tape.misses and (drift := tape.misses.get(Channel.AGENT) or tape.misses.get(Channel.SIMULATOR)):
        return _stale(trial, drift)
    if provider_error:
        return _error(trial, ErrorKind.PROVIDER, f"provider error: {provider_error}")
    if reason := setup_error or tape.harness_error:
        return _error(trial, ErrorKind.HARNESS, reason)
    if conversation.deadline.expired:
        return _error(
            trial, ErrorKind.TIMEOUT, f"the agent timed out after {conversation.deadline.seconds:g} s", score=0.0
        )
    if error is not None:
        by_agent = conversation.error_channel is Channel.AGENT
        fault = ErrorKind.CRASH if by_agent else ErrorKind.JUDGE
        who = "the agent" if by_agent else "the simulated user"
        if isinstance(error, AesError):
            return _error(trial, fault, f"{who} failed: {error}", score=0.0)
        reason = f"{who} raised {type(error).__name__}: {clip(str(error), 500)}".removesuffix(": ")
        if isinstance(error, BdbQuit):
            reason += ": it reached a breakpoint where nobody can type. Remove it, or run the case in a terminal."
        crashed = _error(trial, fault, reason, score=0.0)
        return replace(crashed, traceback=user_traceback(error, conversation.resources.settings.root))
    if tape.replays(Channel.AGENT) and (drift := tape.leftovers() or _unsound(conversation)):
        return _stale(trial, drift)
    return trial


def _unsound(conversation: Conversation) -> list[Drift]:
    """A take may be older than the rule that refuses it, or than the removal of an entry from `expected_errors`."""
    tape = conversation.tape
    calls = (call for turn in conversation.transcriber.turns for call in turn.model_calls)
    if not any(call.error for call in calls):
        return []
    model_calls = (exchange for exchange in tape.exchanges if providers.is_model_call(exchange.request))
    failure = next(unanswered(tape, model_calls), None)
    return [Drift(f"the recording holds a model call that was not answered: {failure}")] if failure else []


def _stale(trial: Trial, drift: Sequence[Drift]) -> Trial:
    reason = drift[0].cause
    return replace(trial, status=Status.STALE, reason=reason, drift=tuple(drift), score=None, failing=(), fault=None)


def _error(trial: Trial, fault: ErrorKind, reason: str, score: float | None = None) -> Trial:
    return replace(trial, status=Status.ERROR, reason=reason, score=score, failing=(), fault=fault)


def _redacted(trial: Trial, redactor: Redactor) -> Trial:
    if redactor.may_change(texts_of(trial) + trial.detail, but_for=PROJECT):
        redactor = redactor.without(path=PROJECT)
        trial = hide_texts(trial, redactor)
        trial.detail = hide_transcript(trial.detail, redactor)
        trial.behaviour = _SALTED.sub("", dumps(redactor.value(json.loads(trial.behaviour))))
    trial.behaviour = digest(trial.behaviour, 8)
    return trial
