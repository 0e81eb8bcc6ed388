"""One trial: a conversation on a tape, and what it comes to."""

import asyncio
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.data.case import Case
from aes.data.exchange import Channel, Kind
from aes.data.result import Drift, Fault, Source, Trial
from aes.data.text import clip, digest, dumps, quick_dumps
from aes.data.transcript import Turn, Usage
from aes.data.verdict import Status
from aes.errors import AesError, ProviderError
from aes.judge.judging import conclude
from aes.judge.plan import Plan
from aes.redaction.redactor import Redactor
from aes.replay.faults import provider_fault, refusal, refused_call
from aes.replay.take import Take, take_id
from aes.replay.tape import EVERYTHING, PROJECT, Tape
from aes.runner.trial.conversation import Conversation
from aes.runner.trial.harness import Harness
from aes.runtime.imports import user_traceback

_LONGEST_WAIT = 120.0
_SALTED = re.compile(r"<aes:redacted:[a-z]+>")


class OverBudget(Exception):
    """The trial was not started, as `--max-cost` has been spent."""


class Attempt(Struct, frozen=True):
    trial: Trial
    conversation: Conversation
    provider_error: ProviderError | None = None

    @property
    def tape(self) -> Tape:
        return self.conversation.tape

    def take(self) -> Take:
        """The trial as a recording would hold it."""
        tape, turns = self.tape, self.conversation.transcriber.turns
        exchanges = tape.redacted()
        live = not tape.replays(Channel.AGENT)
        if not live:  # Only a judge's calls are new, and the agent's stay as they were recorded.
            kept = (e for e in tape.recorded.exchanges if e.channel is not Channel.JUDGE)
            exchanges = (*kept, *(e for e in exchanges if e.channel is Channel.JUDGE))
        return Take(
            id=take_id(exchanges),
            at=tape.started.isoformat(timespec="seconds") if live else tape.recorded.at,
            since=tape.rules.since.isoformat(timespec="seconds") if live else tape.recorded.since,
            status=self.trial.status,
            failing=self.trial.failing,
            answers=tuple(tape.redactor.value(turn.output) for turn in turns),
            behaviour=self.trial.behaviour,
            seconds=tuple(turn.seconds for turn in turns),
            pins=dict(sorted(tape.pins.items())),
            vouched=tuple(sorted(set(self.conversation.judging.vouched))),
            exchanges=exchanges,
        )


async def run_trial(
    harness: Harness,
    case: Case,
    plan: Plan,
    take: Take | None = None,
    live: Collection[Channel] = EVERYTHING,
    salt: str = "",
) -> Attempt:
    """Run a trial, and again after a provider's passing trouble, reusing the calls that had succeeded."""
    paid, retry = [], 0
    while True:
        await harness.slots.acquire()
        try:
            if live and not retry and harness.over_budget:
                raise OverBudget
            attempt = await _attempt(harness, case, plan, tape := Tape(harness.rules, take, live, salt, case.key))
        finally:
            harness.slots.release()
        paid += tape.paid
        if not (error := attempt.provider_error) or not error.transient or retry == harness.settings.retries:
            break
        if (wait := 0.5 * 2**retry if error.retry_after is None else error.retry_after) > _LONGEST_WAIT:
            break
        if Channel.AGENT in live:
            take = replace(tape.recorded, exchanges=(*tape.redacted(), *tape.recorded.exchanges))
        await asyncio.sleep(wait)
        retry += 1
    if harness.job.source is Source.RECORD and live:
        reused = (
            [e for e in tape.reused if not any(e.request == other.request for other in paid)] if retry else tape.reused
        )
        harness.note_spending(case.key, len(reused), paid)
    return attempt


async def _attempt(harness: Harness, case: Case, plan: Plan, tape: Tape) -> Attempt:
    conversation = Conversation(harness, case, plan, tape)
    harness.rules.open_tapes.add(tape)
    if tape.redactor.patterns:  # What the case itself says can be put back into recorded answers.
        tape.redactor.value([case.input, case.context, case.expect, [[t.user, t.expect] for t in case.turns or ()]])
        if not tape.live and tape.holds_unredacted():
            tape.warn("The recording holds text that `redact` matches. Replace it with: aes record --all")
    if import_misses := harness.shared.import_misses:
        tape.misses[Channel.AGENT] = import_misses
    set_up = ""
    try:
        if case.workspace is None:
            await conversation.deadline.watch(conversation.hold(None))
        else:
            from aes.runner.trial.workspace import open_workspace

            async with open_workspace(case, harness.settings, tape, conversation.deadline.seconds) as workspace:
                await conversation.deadline.watch(conversation.hold(workspace))
    except AesError as error:
        set_up = str(error)
    finally:
        tape.close()
    fault = _provider_error(conversation)
    harness.rules.secrets.read_environment()
    trial = _redacted(_result(conversation, fault, set_up), tape.redactor)
    return Attempt(trial, conversation, fault)


def _provider_error(conversation: Conversation) -> ProviderError | None:
    tape, error = conversation.tape, conversation.error
    if tape.paid and (fault := provider_fault(tape)):
        return fault
    # A refusal that the agent lets through is its crash: most likely its request was wrong.
    if tape.paid and error is None and (call := refused_call(tape)):
        # Fallback text passes any check that only forbids. A case that asks for some text may be asking for that.
        if not any(planned.check.required and planned.check.asks_for_text for planned in conversation.plan):
            return refusal(call)
        tape.warn(f"In this trial, {refusal(call)}")
    return conversation.judging.provider_error or (error if isinstance(error, ProviderError) else None)


def _result(conversation: Conversation, provider_error: ProviderError | None, set_up: str) -> Trial:
    tape, judging, turns = conversation.tape, conversation.judging, conversation.transcriber.turns
    replayed = Channel.AGENT not in tape.live
    changed = bool(replayed and tape.misses) and (
        tape.redactor.value([turn.output for turn in turns]) != list(tape.recorded.answers)
    )
    conclusion = conclude(judging.findings, conversation.case.min_score, answers_changed=changed)
    source = Source.REPLAY if replayed else conversation.harness.job.source
    trial = Trial(conclusion.status, source, conclusion.score, conclusion.reason, tuple(judging.findings))
    trial.safety_events, trial.failing, trial.warnings = tuple(judging.events), conclusion.failing, tuple(tape.warnings)
    trial.ending, trial.answers_only = conversation.ending, conversation.answers_only or tape.answers_only
    trial.detail = quick_dumps(conversation.transcriber.transcript(conversation.printed.text()))
    _add_up(trial, turns)
    if tape.exchanges:
        trial.judge_usage, trial.simulator_usage = _usage(tape, Channel.JUDGE), _usage(tape, Channel.SIMULATOR)
    if conclusion.status is Status.ERROR:
        trial.fault = Fault.JUDGE
    if replayed and tape.recorded.status:
        trial.recorded_failing = tape.recorded.failing
    if overruled := _overruling(conversation, provider_error, set_up):
        return replace(trial, **{"score": None, "failing": (), "fault": None, **overruled})
    return trial


def _add_up(trial: Trial, turns: Sequence[Turn]) -> None:
    seconds, usages, acts = 0.0 if turns else None, [], []
    models: set[str] = set()
    for turn in turns:
        seconds = None if seconds is None or turn.seconds is None else seconds + turn.seconds
        acts.append([turn.output, turn.tool_calls and [[call.name, call.arguments] for call in turn.tool_calls]])
        if turn.usage.calls:
            usages.append(turn.usage)
        if turn.model_calls:
            models.update(call.model for call in turn.model_calls if call.model)
    trial.turns, trial.seconds, trial.behaviour = len(turns), seconds and round(seconds, 3), dumps(acts)
    if usages or models:
        trial.usage, trial.models = Usage.total(usages), tuple(sorted(models))


def _overruling(conversation: Conversation, provider_error: ProviderError | None, set_up: str) -> dict[str, Any]:
    """What outranks the verdicts: a miss, then a provider's fault, then a crash, then leftovers."""
    tape, error = conversation.tape, conversation.error
    if tape.misses and (drift := tape.misses.get(Channel.AGENT) or tape.misses.get(Channel.SIMULATOR)):
        return _stale(drift)
    if provider_error:
        return _failure(Fault.PROVIDER, f"provider error: {provider_error}")
    if set_up:
        return _failure(Fault.HARNESS, set_up)
    if conversation.deadline.expired:
        return _failure(Fault.TIMEOUT, f"the agent timed out after {conversation.deadline.seconds:g} s", score=0.0)
    if error is not None:
        whose = Fault.CRASH if conversation.error_channel is Channel.AGENT else Fault.JUDGE
        who = "the agent" if whose is Fault.CRASH else "the simulated user"
        if isinstance(error, AesError):
            return _failure(whose, f"{who} failed: {error}", score=0.0)
        reason = f"{who} raised {type(error).__name__}: {clip(str(error), 500)}"
        return _failure(whose, reason, traceback=user_traceback(error, conversation.harness.settings.root), score=0.0)
    return _stale(drift) if (drift := tape.leftovers()) else {}


def _stale(drift: Sequence[Drift]) -> dict[str, Any]:
    return {"status": Status.STALE, "reason": drift[0].cause, "drift": tuple(drift)}


def _failure(fault: Fault, reason: str, **more: Any) -> dict[str, Any]:
    return {"status": Status.ERROR, "fault": fault, "reason": reason, **more}


def _usage(tape: Tape, channel: Channel) -> Usage:
    asked = (e for e in tape.exchanges if e.channel is channel and e.request.kind is Kind.MODEL)
    return Usage.total(Usage(**exchange.reply.json["usage"]) for exchange in asked if exchange.reply.json)


def _redacted(trial: Trial, redactor: Redactor) -> Trial:
    """Every result passes through here, so history and reports never see a secret."""
    texts = quick_dumps(
        (trial.reason, trial.traceback, trial.warnings, trial.verdicts, trial.safety_events, trial.drift)
    )
    if redactor.may_change(texts + trial.detail, but_for=PROJECT):
        redactor = redactor.without(path=PROJECT)

        def hidden(item: Any, *names: str) -> Any:
            values = {name: redactor.value(getattr(item, name)) for name in names}
            return replace(item, **{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})

        trial = hidden(trial, "reason", "traceback", "warnings")
        trial.verdicts = tuple(hidden(finding, "reason") for finding in trial.verdicts)
        trial.safety_events = tuple(hidden(event, "evidence") for event in trial.safety_events)
        trial.drift = tuple(hidden(drift, "cause", "lines") for drift in trial.drift)
        trial.detail = dumps(redactor.value(json.loads(trial.detail)))
        trial.behaviour = _SALTED.sub("", dumps(redactor.value(json.loads(trial.behaviour))))
    trial.behaviour = digest(trial.behaviour, 8)
    return trial
